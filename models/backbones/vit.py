"""The vision transformer (Dosovitskiy et al. 2021), and DINOv2's (Oquab et al. 2024).

DINOv2 adds a learned scale to each residual branch. Both load the weights of timm and transformers.
"""

import math
import re
from typing import ClassVar

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError
from launcher.models.backbones.hub_files import from_pytorch_layout, require, with_hub_files
from launcher.models.backbones.published import TIMM_VIT, TRANSFORMERS_VITS, timm_architecture
from launcher.models.backbones.settings import AnyBackboneSettings, Block
from launcher.models.base.context import Pretrained
from launcher.models.base.tower import current_tower
from launcher.models.layers.attention import TransformerBlock, layer_norm
from launcher.models.layers.linear import add_bias, side_of, to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.regularization import drop_probabilities
from launcher.models.layers.variables import filled_variable, random_variable, scope

_CUBIC, _ANTIALIASED_CUBIC = -0.75, -0.5  # the parameter of PyTorch's bicubic kernels
_TIMM_HEAD_WIDTH = 64
_FIRST_LAYER_SCALE = 0.1

# transformers' names, then timm's, and ours.
_RENAMES = {
    r"embeddings\.cls_token": "vit/class_token",
    r"embeddings\.register_tokens": "vit/registers",
    r"embeddings\.position_embeddings": "vit/positions",
    r"embeddings\.patch_embeddings\.projection": "vit/patches",
    r"encoder\.layer\.(\d+)\.attention\.attention\.(query|key|value)": r"vit/block\1/\2",
    r"encoder\.layer\.(\d+)\.attention\.output\.dense": r"vit/block\1/projection",
    r"encoder\.layer\.(\d+)\.(layernorm_before|norm1)": r"vit/block\1/norm1",
    r"encoder\.layer\.(\d+)\.(layernorm_after|norm2)": r"vit/block\1/norm2",
    r"encoder\.layer\.(\d+)\.(intermediate\.dense|mlp\.fc1)": r"vit/block\1/fc1",
    r"encoder\.layer\.(\d+)\.(output\.dense|mlp\.fc2)": r"vit/block\1/fc2",
    r"encoder\.layer\.(\d+)\.layer_scale([12])\.lambda1": r"vit/block\1/scale\2",
    "layernorm": "vit/norm",
    "classifier": "linear",
    "cls_token": "vit/class_token",
    "(reg|dist)_token": "vit/registers",
    "pos_embed": "vit/positions",
    r"patch_embed\.proj": "vit/patches",
    r"blocks\.(\d+)\.(?:attn\.|mlp\.)?(qkv|norm[12]|fc[12])": r"vit/block\1/\2",
    r"blocks\.(\d+)\.attn\.proj": r"vit/block\1/projection",
    r"blocks\.(\d+)\.ls([12])\.gamma": r"vit/block\1/scale\2",
    "norm": "vit/norm",
    "head": "linear",
    "head_dist": "distilled",
}
_FOR_PRETRAINING = ("embeddings.mask_token", "pooler.")  # Nothing reads these afterwards.


class ViT:
    """A `Backbone` with one feature map, the last block's patches. Its variables are under vit/."""

    receptive_field = 0
    sees_whole_image = True
    pretrained_on_colour: ClassVar[bool] = True
    has_layer_scale: ClassVar[bool] = False

    def __init__(self, settings: AnyBackboneSettings) -> None:
        self._size = size = settings.vit
        self._drops = drop_probabilities(settings.stochastic_depth, size.depth)
        self.side_multiple = patch = size.patch_size
        self.strides, self.channels = [patch], [size.width]
        *inner, last = (f"vit/block{number}/" for number in range(size.depth))
        self.blocks = [
            Block(("vit/patches/", "vit/class_token", "vit/registers", "vit/positions"), patch),
            *(Block((own,), patch) for own in inner),
            Block((last, "vit/norm/"), patch),
        ]

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Return the patches' tokens, as one feature map."""
        patches = tf.cast(self._tokens(x)[:, 1 + self._size.registers :], current_tower().dtype)
        return [tf.reshape(patches, [side_of(x, 0), *self._grid(x), self._size.width])]

    def pooled(self, x: tf.Tensor) -> tf.Tensor:
        """Return the class token and, as model.vit.pooling says, the patches' mean or registers."""
        if self._size.pooling == "class":
            return self._tokens(x, only_first=True)[:, 0]
        tokens, leading = self._tokens(x), 1 + self._size.registers
        if self._size.pooling == "class+registers":
            return tf.reshape(tokens[:, :leading], [-1, leading * self._size.width])
        return tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, leading:], 1)], 1)

    def _grid(self, x: tf.Tensor) -> list[tf.Tensor | int]:
        return [side_of(x, axis) // self._size.patch_size for axis in (1, 2)]

    def _tokens(self, x: tf.Tensor, only_first: bool = False) -> tf.Tensor:
        """Return [batch, 1 + registers + patches, width], in float32 at any precision.

        With `only_first`, the last block computes and returns the class token alone.
        """
        with scope("vit"):
            tokens = self._embed(x)
            for number, drop in enumerate(self._drops):
                is_last = number == len(self._drops) - 1
                block = self._block(drop, only_first and is_last)
                tokens = recompute_grad(f"block{number}", block, tokens)
            return layer_norm("norm", tokens, self._size.epsilon)

    def _embed(self, x: tf.Tensor) -> tf.Tensor:
        patch, width, side = self._size.patch_size, self._size.width, self._size.grid
        (rows, columns), dtype, inputs = self._grid(x), current_tower().dtype, x.shape[3]
        with scope("patches"):
            kernel = random_variable("W", [patch, patch, inputs, width], "fan-in")
            flat = tf.reshape(tf.nn.space_to_depth(x, patch), [-1, patch * patch * inputs])
            matrix = tf.reshape(kernel, [-1, width])
            patches = add_bias(tf.matmul(tf.cast(flat, dtype), tf.cast(matrix, dtype)))
        patches = tf.reshape(to_float(patches), [side_of(x, 0), rows * columns, width])
        positions = random_variable("positions", [1 + side * side, width], "truncated-normal")
        first = random_variable("class_token", [width], "truncated-normal", fan_in=1) + positions[0]
        resizing = _antialiased_bicubic if self._size.antialias else _bicubic
        grid = tf.matmul(resizing(side, rows), tf.reshape(positions[1:], [side, side * width]))
        grid = tf.reshape(tf.transpose(tf.reshape(grid, [-1, side, width]), [1, 0, 2]), [side, -1])
        grid = tf.reshape(tf.matmul(resizing(side, columns), grid), [columns, rows, width])
        patches += tf.reshape(tf.transpose(grid, [1, 0, 2]), [-1, width])
        leading = [first[None, None]]
        if count := self._size.registers:
            leading.append(random_variable("registers", [count, width], "truncated-normal")[None])
        return tf.concat([*(tf.tile(each, [side_of(x, 0), 1, 1]) for each in leading), patches], 1)

    def _block(self, drop: float, only_first: bool) -> TransformerBlock:
        size = self._size

        def scaled(suffix: str, y: tf.Tensor) -> tf.Tensor:
            if not self.has_layer_scale:
                return y
            return y * filled_variable(f"scale{suffix}", [size.width], _FIRST_LAYER_SCALE)

        return TransformerBlock(
            heads=size.heads,
            mlp_width=size.mlp_width or 4 * size.width,
            norm=lambda suffix, x: layer_norm(f"norm{suffix}", x, size.epsilon),
            gate=scaled,
            drop=drop,
            only_first=only_first,
        )


class DINOv2(ViT):
    """A ViT with LayerScale (Touvron et al. 2021)."""

    has_layer_scale: ClassVar[bool] = True


def _bicubic(old: int, new: tf.Tensor | int) -> tf.Tensor:
    """Return the [new, old] matrix that resizes an axis as PyTorch's bicubic interpolation does.

    TensorFlow's own has another kernel and other edges.
    """
    taps = np.arange(-2, old + 2)
    centres = (to_float(tf.range(new)) + 0.5) * (old / to_float(new)) - 0.5
    weights = _cubic(centres[:, None] - taps.astype(np.float32), _CUBIC)
    repeating_edges = np.eye(old, dtype=np.float32)[taps.clip(0, old - 1)]
    return tf.matmul(weights, repeating_edges)


def _antialiased_bicubic(old: int, new: tf.Tensor | int) -> tf.Tensor:
    """Do as `_bicubic` does, for PyTorch's antialias=True, whose kernel widens as it shrinks."""
    step = old / to_float(new)
    offsets = (to_float(tf.range(new))[:, None] + 0.5) * step - 0.5 - np.arange(old, dtype="f4")
    weights = _cubic(offsets / tf.maximum(step, 1), _ANTIALIASED_CUBIC)
    return weights / tf.reduce_sum(weights, 1, keepdims=True)


def _cubic(offsets: tf.Tensor, a: float) -> tf.Tensor:
    """Return the cubic convolution kernel with the parameter `a` (Keys 1981)."""
    distance = tf.minimum(tf.abs(offsets), 2)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return tf.where(distance <= 1, near, far)


def convert_vit_weights(pretrained: Pretrained) -> Pretrained | None:
    """Convert a ViT, a DeiT or a DINOv2, or return None if these weights are none of them."""
    config = pretrained.hub_config
    kind, timm = config.get("model_type"), timm_architecture(config)
    if not (kind in TRANSFORMERS_VITS or TIMM_VIT.fullmatch(timm)):
        return None
    require(pretrained, hidden_act="gelu", qkv_bias=True, use_swiglu_ffn=False)
    bare = {name.removeprefix(f"{kind}."): array for name, array in pretrained.weights.items()}
    weights = dict(
        _renamed(name, bare[name]) for name in bare if not name.startswith(_FOR_PRETRAINING)
    )
    try:
        patch, _, channels, width = weights["vit/patches/W"].shape
        pooling = "class+mean" if len(weights.get("linear/W", ())) == 2 * width else "class"
        weights = _with_one_head(_with_positions_of_class_and_grid(_with_qkv_split(weights)))
        size = {
            "patch_size": patch,
            "width": width,
            "depth": sum(name.endswith("/fc1/W") for name in weights),
            "heads": width // _TIMM_HEAD_WIDTH if timm else config["num_attention_heads"],
            "mlp_width": weights["vit/block0/fc1/W"].shape[1],
            "grid": math.isqrt(len(weights["vit/positions"]) - 1),
            "epsilon": config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
            "antialias": kind not in ("vit", "dinov2"),
            "registers": len(weights.get("vit/registers", ())),
            "pooling": "class+registers" if "distilled" in timm else pooling,
        }
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{pretrained.name}: its config.json names a {timm or kind}, but it lacks {error}. "
            "Fetch both files again."
        ) from error
    model = {"backbone": "dinov2" if "vit/block0/scale1" in weights else "vit", "vit": size}
    return with_hub_files(pretrained, weights, model, channels)


def _renamed(name: str, array: Array) -> tuple[str, Array]:
    """Return our name for a parameter of timm or transformers, and its array in our layout."""
    for theirs, ours in _RENAMES.items():
        if match := re.fullmatch(rf"{theirs}(?:\.(?P<kind>weight|bias))?", name):
            place, kind = match.expand(ours), match["kind"]
            if kind is None:
                has_rows = place in ("vit/positions", "vit/registers")
                return place, array[0] if has_rows else array.ravel()
            if "norm" in place:
                return f"{place}/{'gamma' if kind == 'weight' else 'beta'}", array
            return f"{place}/{'W' if kind == 'weight' else 'b'}", from_pytorch_layout(array)
    return name, array


def _with_qkv_split(weights: Weights) -> dict[str, Array]:
    split = {
        name.replace("qkv", part): np.ascontiguousarray(third)
        for name, array in weights.items()
        if "/qkv/" in name
        for part, third in zip(("query", "key", "value"), np.split(array, 3, axis=-1))
    }
    return {name: array for name, array in weights.items() if "/qkv/" not in name} | split


def _with_positions_of_class_and_grid(weights: dict[str, Array]) -> dict[str, Array]:
    """In timm, the class token may lack a position, and the distillation token has one."""
    positions = weights["vit/positions"]
    leading = len(positions) - math.isqrt(len(positions)) ** 2
    first = positions[:1] if leading else np.zeros_like(positions[:1])
    changed = {"vit/positions": np.concatenate([first, positions[leading:]])}
    if leading > 1:
        changed["vit/registers"] = weights["vit/registers"] + positions[1:leading]
    return weights | changed


def _with_one_head(weights: dict[str, Array]) -> dict[str, Array]:
    """A distilled DeiT averages two heads, which equals one head on both of their tokens."""
    if "distilled/W" not in weights:
        return weights
    joined = {
        "linear/W": np.concatenate([weights["linear/W"], weights["distilled/W"]]) / 2,
        "linear/b": (weights["linear/b"] + weights["distilled/b"]) / 2,
    }
    return {name: weights[name] for name in weights if not name.startswith("distilled/")} | joined
