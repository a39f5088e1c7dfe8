"""The ResNet family as a backbone, and its weights from other libraries.

He et al. 2015 and 2016 (resnet, preact), Hu et al. 2018 (se), Xie et al. 2017 (resnext), Zagoruyko
and Komodakis 2016 (wide), He et al. 2019 (ResNet-D).
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.models.backbones.hub_files import from_pytorch_layout, require, with_hub_files
from launcher.models.backbones.settings import BLOCKS, BOTTLENECK_DEPTHS, BackboneSettings, Block
from launcher.models.base.context import Pretrained
from launcher.models.layers.batch_norm import batch_norm, conv_bn
from launcher.models.layers.linear import Padding, convolve, dense, to_float
from launcher.models.layers.quantization import quantize_activation
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.regularization import drop_path, drop_probabilities
from launcher.models.layers.variables import Initializer, random_variable, scope

_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "mean/EMA",
    "running_var": "variance/EMA",
}
_LAYER = {"weight": "W", "bias": "b"}
_PYTORCH_NAME = re.compile(
    r"(?:layer([1-4])\.([0-9]+)\.)?(conv[1-3]|bn[1-3]|downsample\.[0-2]|se\.fc[12]|fc)\.(\w+)"
)
_TRANSFORMERS_NAME = re.compile(
    r"(?:embedder\.embedder|encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:layer\.(\d)|shortcut))"
    r"\.(convolution|normalization)\.(\w+)"
)
# The modules of timm's ResNet-D stem.
_DEEP_STEM = {
    "conv1.0": "conv0",
    "conv1.1": "conv0/bn",
    "conv1.3": "conv0/middle",
    "conv1.4": "conv0/middle/bn",
    "conv1.6": "conv0/last",
    "bn1": "conv0/last/bn",
}

_ZOO = {
    "padding": "same",
    "channel_order": "bgr",
    "interpolation": "opencv-cubic",
    "crop_share": 0.875,
}
_TORCHVISION = {
    "padding": "even",
    "channel_order": "rgb",
    "interpolation": "bilinear",
    "crop_share": 0.875,
}


class ResNetBackbone:
    """A `Backbone` whose feature maps are the stem's and each group's.

    The depths for small images leave out the stem's, which has the stride of their first group.
    Beyond model.output_stride, a group dilates its convolutions in the place of its stride (Yu and
    Koltun 2016), and its map replaces the one before.
    """

    side_multiple = 1
    pretrained_on_colour: ClassVar[bool] = True

    def __init__(self, settings: BackboneSettings) -> None:
        self._settings, self._blocks = settings, BLOCKS[settings.depth]
        self._width = settings.resnet_width or (16 if settings.for_small_images else 64)
        expansion, convs_3x3 = (4, 1) if settings.depth in BOTTLENECK_DEPTHS else (1, 2)
        groups = range(len(self._blocks))
        first_stride = 1 + settings.stem_pool if settings.for_small_images else 4
        strides = [first_stride << group for group in groups]
        limit = getattr(settings, "output_stride", None) or strides[-1]  # a key of masks
        self._dilations = [max(stride // limit, 1) for stride in strides]
        channels = [expansion * self._width << group for group in groups]
        self.receptive_field = convs_3x3 * sum(
            blocks * stride for blocks, stride in zip(self._blocks, strides)
        )
        strides = [min(stride, limit) for stride in strides]
        maps = ({} if settings.for_small_images else {2: self._width}) | dict(
            zip(strides, channels)
        )
        self.strides, self.channels = list(maps), list(maps.values())
        self.sees_whole_image = settings.mode == "se"
        self.blocks = [Block(("conv0/",), self.strides[0])]
        for group, (count, stride) in enumerate(zip(self._blocks, strides)):
            *inner, last = (f"group{group}/block{number}/" for number in range(count))
            self.blocks += [Block((own,), stride) for own in inner]
            self.blocks.append(Block((last, f"group{group}/bnlast/"), stride))

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Return the feature maps. The variables start with conv0/ and groupN/."""
        settings, features = self._settings, []
        x = _rounded("input", x, settings)
        for conv in _stem(settings, self._width):
            x = tf.nn.relu(_conv_bn(settings)(conv.name, x, conv.channels, conv.size, conv.stride))
            x = _rounded(conv.name, x, settings)
        if not settings.for_small_images:
            features.append(x)
        if settings.stem_pool or not settings.for_small_images:
            x = _max_pool(x, settings.padding)
        drops = iter(drop_probabilities(settings.stochastic_depth, sum(self._blocks)))
        for group, length in enumerate(self._blocks):
            if (dilation := self._dilations[group]) > 1:
                features.pop()  # This group's map has the same stride.
            elif len(features) == count:
                break
            with scope(f"group{group}"):
                own_drops = list(itertools.islice(drops, length))
                x = _group(
                    x, settings, own_drops, self._width << group, 2 if group else 1, dilation
                )
            features.append(x)
        return features

    def pooled(self, x: tf.Tensor) -> tf.Tensor:
        """Return the mean of the last feature map."""
        return _rounded(
            "pool", tf.reduce_mean(to_float(self.features(x)[-1]), [1, 2]), self._settings
        )


class _Conv(NamedTuple):
    name: str
    channels: int
    size: int
    stride: int = 1
    groups: int = 1
    dilation: int = 1


def _stem(settings: BackboneSettings, width: int) -> list[_Conv]:
    if settings.for_small_images:
        return [_Conv("conv0", width, 3)]
    if not settings.resnet_d:
        return [_Conv("conv0", width, 7, 2)]
    half = max(width // 2, 1)
    return [
        _Conv("conv0", half, 3, 2),
        _Conv("conv0/middle", half, 3),
        _Conv("conv0/last", width, 3),
    ]


def _is_quantized(settings: BackboneSettings) -> bool:
    return getattr(settings, "quantization_aware", False)  # Models of masks lack the key.


def _rounded(name: str, x: tf.Tensor, settings: BackboneSettings) -> tf.Tensor:
    """Pass on a tensor that an int8 export keeps in 8 bits."""
    return quantize_activation(name, x, _is_quantized(settings))


def _conv_bn(settings: BackboneSettings) -> Callable[..., tf.Tensor]:
    return functools.partial(
        conv_bn,
        padding=settings.padding,
        initializer=settings.initializer,
        quantized=_is_quantized(settings),
    )


def _group(
    x: tf.Tensor,
    settings: BackboneSettings,
    drops: list[float],
    width: int,
    stride: int,
    dilation: int,
) -> tf.Tensor:
    """Apply a block for each probability of stochastic depth. The first has the stride."""
    is_preact = settings.mode == "preact"
    for number, drop in enumerate(drops):
        build = functools.partial(_preact_block, first=number == 0) if is_preact else _block
        convs = _convolutions(settings, width, 1 if number else stride, dilation)
        block = functools.partial(build, settings=settings, convs=convs, drop=drop)
        x = recompute_grad(f"block{number}", block, x)
    if is_preact:
        with scope("bnlast"):
            x = tf.nn.relu(batch_norm(x))
    return x


def _max_pool(x: tf.Tensor, padding: Padding) -> tf.Tensor:
    if padding == "same":
        return tf.nn.max_pool2d(x, 3, 2, "SAME")
    # Zeros will do as padding, because x comes from a ReLU.
    return tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")


def _convolutions(
    settings: BackboneSettings, width: int, stride: int, dilation: int
) -> list[_Conv]:
    """Return the layers of a block. Its first 3x3 convolution has the stride, unless dilated."""
    first = dilation
    if dilation > 1:
        first, stride = dilation // stride, 1  # That layer still reads the group before.
    if settings.depth not in BOTTLENECK_DEPTHS:
        return [
            _Conv("conv1", width, 3, stride, 1, first),
            _Conv("conv2", width, 3, 1, 1, dilation),
        ]
    inner, groups = (2 * width, 32) if settings.mode == "resnext" else (width, 1)
    return [
        _Conv("conv1", inner * settings.widen_factor, 1),
        _Conv("conv2", inner * settings.widen_factor, 3, stride, groups, first),
        _Conv("conv3", 4 * width, 1),
    ]


def _block(x: tf.Tensor, settings: BackboneSettings, convs: list[_Conv], drop: float) -> tf.Tensor:
    layer = _conv_bn(settings)
    (*inner, last), stride = convs, max(conv.stride for conv in convs)
    y = x
    for conv in inner:
        y = layer(
            conv.name,
            y,
            conv.channels,
            conv.size,
            conv.stride,
            groups=conv.groups,
            dilation=conv.dilation,
        )
        y = _rounded(conv.name, tf.nn.relu(y), settings)
    first_scale = 0.0 if settings.zero_init_residual else 1.0
    y = layer(
        last.name, y, last.channels, last.size, first_scale=first_scale, dilation=last.dilation
    )
    y = _rounded(last.name, y, settings)
    if settings.mode == "se":
        squeezed = tf.nn.relu(dense("fc1", tf.reduce_mean(y, [1, 2]), max(last.channels // 16, 4)))
        y *= tf.sigmoid(dense("fc2", squeezed, last.channels))[:, None, None]
    if x.shape[-1] != last.channels:
        if settings.resnet_d and stride > 1:
            x, stride = tf.nn.avg_pool2d(x, stride, stride, "SAME"), 1
        x = _rounded("convshortcut", layer("convshortcut", x, last.channels, 1, stride), settings)
    return _rounded("output", tf.nn.relu(drop_path("branch", y, drop) + x), settings)


def _preact_block(
    x: tf.Tensor, settings: BackboneSettings, convs: list[_Conv], drop: float, first: bool
) -> tf.Tensor:
    """Apply a pre-activation block. The `first` of a group gets an input that is activated."""
    layer = _conv_bn(settings)
    (*inner, last), stride = convs, max(conv.stride for conv in convs)
    y = x
    if not first:
        with scope("preact"):
            y = tf.nn.relu(batch_norm(y))
    for conv in inner:
        y = tf.nn.relu(
            layer(conv.name, y, conv.channels, conv.size, conv.stride, dilation=conv.dilation)
        )
    y = _plain_conv(y, last, settings.initializer)
    if x.shape[-1] != last.channels:
        x = _plain_conv(x, _Conv("convshortcut", last.channels, 1, stride), settings.initializer)
    return drop_path("branch", y, drop) + x


def _plain_conv(x: tf.Tensor, conv: _Conv, initializer: Initializer) -> tf.Tensor:
    shape = [conv.size, conv.size, x.shape[-1], conv.channels]
    kernel = random_variable(f"{conv.name}/W", shape, initializer)
    return convolve(x, kernel, conv.stride, dilation=conv.dilation)


def convert_resnet_weights(pretrained: Pretrained) -> Pretrained | None:
    """Convert a ResNet's weights, or return None if these are another network's.

    An .npz or a bare checkpoint is read as tensorpack's zoo's, and a .safetensors as timm's,
    torchvision's or transformers'.
    """
    weights, model = pretrained.weights, _ZOO
    if pretrained.format == "safetensors":
        bare = {name.removeprefix("module."): array for name, array in weights.items()}
        is_d = "conv1.0.weight" in bare
        weights = dict(
            _from_pytorch(_as_in_torchvision(name), array, is_d)
            for name, array in bare.items()
            if "num_batches" not in name
        )
        model = _TORCHVISION
    if not (architecture := _architecture(weights)):
        return None
    require(
        pretrained,
        hidden_act="relu",
        downsample_in_first_stage=False,
        downsample_in_bottleneck=False,
    )
    return with_hub_files(pretrained, weights, architecture | model, architecture["image_shape"][2])


def _as_in_torchvision(name: str) -> str:
    """Return torchvision's name for a parameter of transformers' ResNet. Others keep theirs."""
    if not (match := _TRANSFORMERS_NAME.fullmatch(name.removeprefix("resnet."))):
        return name.replace("classifier.1.", "fc.")
    stage, block, layer, module, kind = match.groups()
    is_norm = module == "normalization"
    own = f"{'bn' if is_norm else 'conv'}{int(layer or 0) + 1}"
    if stage is None:
        return f"{own}.{kind}"
    inner = f"downsample.{int(is_norm)}" if layer is None else own
    return f"layer{int(stage) + 1}.{block}.{inner}.{kind}"


def _from_pytorch(name: str, array: Array, is_d: bool) -> tuple[str, Array]:
    """Return our name for a PyTorch parameter, and its array in TensorFlow's layout."""
    module, _, kind = name.rpartition(".")
    if is_d and (place := _DEEP_STEM.get(module)):
        kinds = _NORM if place.endswith("bn") else _LAYER
        return f"{place}/{kinds.get(kind, kind)}", from_pytorch_layout(array)
    if not (match := _PYTORCH_NAME.fullmatch(name)):
        return name, array
    group, block, layer, kind = match.groups()
    is_norm = layer.startswith("bn") or layer == f"downsample.{1 + is_d}"  # after the pooling
    if group:
        inner = (
            "convshortcut"
            if layer.startswith("downsample")
            else layer.replace("bn", "conv").removeprefix("se.")
        )
        place = f"group{int(group) - 1}/block{block}/{inner}"
    else:
        place = "linear" if layer == "fc" else "conv0"
    is_dense = layer.startswith("se.") and array.ndim > 1
    array = from_pytorch_layout(array.reshape(len(array), -1) if is_dense else array)
    if is_norm:
        return f"{place}/bn/{_NORM.get(kind, kind)}", array
    return f"{place}/{_LAYER.get(kind, kind)}", array


def _architecture(weights: Weights) -> dict[str, Any]:
    """Return the keys of the nearest ResNet, so that its missing variables can be listed later."""
    found = filter(None, (re.match(r"group(\d+)/block(\d+)/", key) for key in weights))
    blocks = [(int(match[1]), int(match[2])) for match in found]
    if not blocks:
        return {}
    counts = [
        max((block + 1 for group, block in blocks if group == number), default=0)
        for number in range(4)
    ]
    bottleneck = any("/conv3/" in key for key in weights)
    depth = min(
        (depth for depth in BLOCKS if (depth in BOTTLENECK_DEPTHS) == bottleneck),
        key=lambda depth: sum(abs(have - need) for have, need in zip(counts, (*BLOCKS[depth], 0))),
    )
    middle, first = (weights.get(key) for key in ("group0/block0/conv2/W", "conv0/W"))
    marks = {
        "preact": any("/bnlast/" in key for key in weights),
        "se": any("/fc1/" in key for key in weights),
        "resnext": bottleneck and middle is not None and middle.shape[2:3] != middle.shape[3:],
    }
    side = 224 if len(BLOCKS[depth]) == 4 else 32
    channels = 1 if first is not None and first.shape[2:3] == (1,) else 3
    mode = next((mode for mode in marks if marks[mode]), "resnet")
    model = {"depth": depth, "mode": mode, "image_shape": [side, side, channels]}
    if "conv0/last/W" in weights:
        model["resnet_d"] = True
    if bottleneck and middle is not None and middle.ndim:
        model["widen_factor"] = max(middle.shape[-1] // (128 if mode == "resnext" else 64), 1)
    return model
