"""The vision transformer (Dosovitskiy et al. 2021), and DINOv2's (Oquab et al. 2024).

DINOv2 adds a learned scale to each residual branch. Both load transformers' weights.
"""

import functools
import math
import re
from typing import ClassVar

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.models.backbones.settings import AnyBackboneSettings, Block
from launcher.models.backbones.transformers_files import from_transformers, require
from launcher.models.base.context import Pretrained
from launcher.models.base.tower import current_tower
from launcher.models.layers.linear import add_bias, dense, to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.regularization import drop_path, drop_probabilities
from launcher.models.layers.variables import filled_variable, random_variable, scope

_CUBIC = -0.75  # the parameter of PyTorch's bicubic kernel
_FIRST_LAYER_SCALE = 0.1

# transformers' names, and ours.
_RENAMES = {
    r"embeddings\.cls_token": "vit/class_token",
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
            Block(("vit/patches/", "vit/class_token", "vit/positions"), patch),
            *(Block((own,), patch) for own in inner),
            Block((last, "vit/norm/"), patch),
        ]

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Return the patches' tokens, as one feature map."""
        patches = tf.cast(self._tokens(x)[:, 1:], current_tower().dtype)
        return [tf.reshape(patches, [_side(x, 0), *self._grid(x), self._size.width])]

    def pooled(self, x: tf.Tensor) -> tf.Tensor:
        """Return the class token and, if model.vit.pooling says so, the patches' mean."""
        if self._size.pooling == "class":
            return self._tokens(x, only_first=True)[:, 0]
        tokens = self._tokens(x)
        return tf.concat([tokens[:, 0], tf.reduce_mean(tokens[:, 1:], 1)], 1)

    def _grid(self, x: tf.Tensor) -> list[tf.Tensor | int]:
        return [_side(x, axis) // self._size.patch_size for axis in (1, 2)]

    def _tokens(self, x: tf.Tensor, only_first: bool = False) -> tf.Tensor:
        """Return [batch, 1 + patches, width]. The residual stream is float32 at any precision.

        With `only_first`, the last block computes and returns the class token alone.
        """
        with scope("vit"):
            tokens = self._embed(x)
            for number, drop in enumerate(self._drops):
                is_last = number == len(self._drops) - 1
                block = functools.partial(self._block, drop=drop, only_first=only_first and is_last)
                tokens = recompute_grad(f"block{number}", block, tokens)
            return _layer_norm("norm", tokens, self._size.epsilon)

    def _embed(self, x: tf.Tensor) -> tf.Tensor:
        patch, width, side = self._size.patch_size, self._size.width, self._size.grid
        (rows, columns), dtype, inputs = self._grid(x), current_tower().dtype, x.shape[3]
        with scope("patches"):
            kernel = random_variable("W", [patch, patch, inputs, width], "fan-in")
            flat = tf.reshape(tf.nn.space_to_depth(x, patch), [-1, patch * patch * inputs])
            matrix = tf.reshape(kernel, [-1, width])
            patches = add_bias(tf.matmul(tf.cast(flat, dtype), tf.cast(matrix, dtype)))
        patches = tf.reshape(to_float(patches), [_side(x, 0), rows * columns, width])
        positions = random_variable("positions", [1 + side * side, width], "truncated-normal")
        first = random_variable("class_token", [width], "truncated-normal", fan_in=1) + positions[0]
        grid = tf.matmul(_bicubic(side, rows), tf.reshape(positions[1:], [side, side * width]))
        grid = tf.reshape(tf.transpose(tf.reshape(grid, [-1, side, width]), [1, 0, 2]), [side, -1])
        grid = tf.reshape(tf.matmul(_bicubic(side, columns), grid), [columns, rows, width])
        patches += tf.reshape(tf.transpose(grid, [1, 0, 2]), [-1, width])
        return tf.concat([tf.tile(first[None, None], [_side(x, 0), 1, 1]), patches], 1)

    def _block(self, x: tf.Tensor, drop: float, only_first: bool) -> tf.Tensor:
        def add(number: int, x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
            y = tf.reshape(to_float(rows), [_side(x, 0), _side(x, 1), self._size.width])
            if self.has_layer_scale:
                y *= filled_variable(f"scale{number}", y.shape[-1:], _FIRST_LAYER_SCALE)
            return x + drop_path(f"branch{number}", y, drop)

        asking = seen = _layer_norm("norm1", x, self._size.epsilon)
        if only_first:
            x, asking = x[:, :1], seen[:, :1]
        x = add(1, x, self._attention(asking, seen))
        return add(2, x, self._mlp(_layer_norm("norm2", x, self._size.epsilon)))

    def _attention(self, asking: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
        """Return a row for each of the tokens `asking`, which attend to those `seen`."""
        width, heads = self._size.width, self._size.heads

        def by_head(name: str, tokens: tf.Tensor) -> tf.Tensor:
            projected = dense(name, tf.reshape(tokens, [-1, width]), width, "xavier")
            split = tf.reshape(projected, [-1, _side(tokens, 1), heads, width // heads])
            return tf.transpose(split, [0, 2, 1, 3])

        queries = by_head("query", asking)
        keys, values = by_head("key", seen), by_head("value", seen)
        scores = tf.matmul(queries * (width // heads) ** -0.5, keys, transpose_b=True)
        mixed = tf.matmul(tf.cast(tf.nn.softmax(to_float(scores)), values.dtype), values)
        joined = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width])
        return dense("projection", joined, width, "xavier")

    def _mlp(self, tokens: tf.Tensor) -> tf.Tensor:
        width = self._size.width
        rows = tf.reshape(tokens, [-1, width])
        hidden = dense("fc1", rows, self._size.mlp_width or 4 * width, "xavier")
        return dense("fc2", tf.nn.gelu(hidden), width, "xavier")


class DINOv2(ViT):
    """A ViT with LayerScale (Touvron et al. 2021)."""

    has_layer_scale: ClassVar[bool] = True


def _side(x: tf.Tensor, axis: int) -> tf.Tensor | int:
    return x.shape[axis] or tf.shape(x)[axis]


def _layer_norm(name: str, x: tf.Tensor, epsilon: float) -> tf.Tensor:
    with scope(name):
        gamma, beta = (
            filled_variable("gamma", x.shape[-1:], 1),
            filled_variable("beta", x.shape[-1:]),
        )
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + epsilon) * gamma + beta


def _bicubic(old: int, new: tf.Tensor | int) -> tf.Tensor:
    """Return the [new, old] matrix that resizes an axis as PyTorch's bicubic interpolation does.

    TensorFlow's own has another kernel and other edges.
    """
    taps = np.arange(-2, old + 2)
    centres = (to_float(tf.range(new)) + 0.5) * (old / to_float(new)) - 0.5
    distance = tf.minimum(tf.abs(centres[:, None] - taps.astype(np.float32)), 2)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    far = _CUBIC * (((distance - 5) * distance + 8) * distance - 4)
    repeating_edges = np.eye(old, dtype=np.float32)[taps.clip(0, old - 1)]
    return tf.matmul(tf.where(distance <= 1, near, far), repeating_edges)


def convert_vit_weights(pretrained: Pretrained) -> Pretrained | None:
    """Convert transformers' ViT or DINOv2, or return None if these weights are neither."""
    config = pretrained.hub_config
    if (kind := config.get("model_type")) not in ("vit", "dinov2"):
        return None
    require(pretrained, hidden_act="gelu", qkv_bias=True, use_swiglu_ffn=False)
    bare = {name.removeprefix(f"{kind}."): array for name, array in pretrained.weights.items()}
    weights = dict(
        _renamed(name, bare[name]) for name in bare if not name.startswith(_FOR_PRETRAINING)
    )
    try:
        patch, _, channels, width = weights["vit/patches/W"].shape
        size = {
            "patch_size": patch,
            "width": width,
            "depth": sum(name.endswith("/fc1/W") for name in weights),
            "heads": config["num_attention_heads"],
            "mlp_width": weights["vit/block0/fc1/W"].shape[1],
            "grid": math.isqrt(len(weights["vit/positions"]) - 1),
            "epsilon": config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
            "pooling": "class+mean" if len(weights.get("linear/W", ())) == 2 * width else "class",
        }
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{pretrained.name}: its config.json names a {kind}, but it lacks {error}. Fetch both "
            "files again."
        ) from error
    model = {"backbone": kind, "vit": size}
    return from_transformers(pretrained, weights, model, channels)


def _renamed(name: str, array: Array) -> tuple[str, Array]:
    """Return our name for a parameter of transformers, and its array in our layout."""
    for theirs, ours in _RENAMES.items():
        if match := re.fullmatch(rf"{theirs}(?:\.(?P<kind>weight|bias))?", name):
            place, kind = match.expand(ours), match["kind"]
            if kind is None:
                return place, array[0] if place == "vit/positions" else array.ravel()
            if "norm" in place:
                return f"{place}/{'gamma' if kind == 'weight' else 'beta'}", array
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
            return f"{place}/{'W' if kind == 'weight' else 'b'}", np.ascontiguousarray(array)
    return name, array
