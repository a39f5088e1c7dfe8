"""The ResNet family up to its last feature map, with the variable names of tensorpack's model zoo.

He et al. 2015 and 2016 (resnet, preact), Hu et al. 2018 (se), Xie et al. 2017 (resnext).
"""

import functools
import itertools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import tensorflow as tf

from launcher.models.backbones.base import Block
from launcher.models.backbones.settings import BLOCKS, BOTTLENECK_DEPTHS, BackboneSettings
from launcher.models.layers.batch_norm import batch_norm, conv_bn
from launcher.models.layers.linear import Padding, convolve, dense, to_float
from launcher.models.layers.quantization import quantize_activation
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.regularization import drop_path, drop_probabilities
from launcher.models.layers.variables import Initializer, random_variable, scope


class ResNetBackbone:
    """A `Backbone` whose feature maps are the stem's and each group's.

    The depths for small images leave out the stem's, which has the stride of their first group.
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
        channels = [expansion * self._width << group for group in groups]
        self.receptive_field = convs_3x3 * sum(
            blocks * stride for blocks, stride in zip(self._blocks, strides)
        )
        self.strides = strides if settings.for_small_images else [2, *strides]
        self.channels = channels if settings.for_small_images else [self._width, *channels]
        self.sees_whole_image = settings.mode == "se"
        self.blocks = [Block(("conv0/",), self.strides[0])]
        for group, (count, stride) in enumerate(zip(self._blocks, strides)):
            *inner, last = (f"group{group}/block{number}/" for number in range(count))
            self.blocks += [Block((own,), stride) for own in inner]
            self.blocks.append(Block((last, f"group{group}/bnlast/"), stride))

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Return the feature maps. The variables start with conv0/ and groupN/."""
        settings, features = self._settings, []
        size, stride = (3, 1) if settings.for_small_images else (7, 2)
        x = _rounded("input", x, settings)
        x = tf.nn.relu(_conv_bn(settings)("conv0", x, self._width, size, stride))
        x = _rounded("conv0", x, settings)
        if not settings.for_small_images:
            features.append(x)
        if settings.stem_pool or not settings.for_small_images:
            x = _max_pool(x, settings.padding)
        drops = iter(drop_probabilities(settings.stochastic_depth, sum(self._blocks)))
        for group, length in enumerate(self._blocks):
            if len(features) == count:
                break
            with scope(f"group{group}"):
                own_drops = list(itertools.islice(drops, length))
                x = _group(x, settings, own_drops, self._width << group, stride=2 if group else 1)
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


def _is_quantized(settings: BackboneSettings) -> bool:
    return getattr(settings, "quantization_aware", False)  # Only a classifier has the key.


def _rounded(name: str, x: tf.Tensor, settings: BackboneSettings) -> tf.Tensor:
    """Pass on a tensor that an int8 export keeps in 8 bits."""
    return quantize_activation(name, x) if _is_quantized(settings) else x


def _conv_bn(settings: BackboneSettings) -> Callable[..., tf.Tensor]:
    return functools.partial(
        conv_bn,
        padding=settings.padding,
        initializer=settings.initializer,
        quantized=_is_quantized(settings),
    )


def _group(
    x: tf.Tensor, settings: BackboneSettings, drops: list[float], width: int, stride: int
) -> tf.Tensor:
    """Apply a block for each probability of stochastic depth. The first has the stride."""
    is_preact = settings.mode == "preact"
    for number, drop in enumerate(drops):
        build = functools.partial(_preact_block, first=number == 0) if is_preact else _block
        block = functools.partial(
            build, settings=settings, width=width, stride=1 if number else stride, drop=drop
        )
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


def _convolutions(settings: BackboneSettings, width: int, stride: int) -> list[_Conv]:
    """Return the layers of a block. Its first 3x3 convolution has the stride."""
    if settings.depth not in BOTTLENECK_DEPTHS:
        return [_Conv("conv1", width, 3, stride), _Conv("conv2", width, 3)]
    inner, groups = (2 * width, 32) if settings.mode == "resnext" else (width, 1)
    return [
        _Conv("conv1", inner, 1),
        _Conv("conv2", inner, 3, stride, groups),
        _Conv("conv3", 4 * width, 1),
    ]


def _block(
    x: tf.Tensor, settings: BackboneSettings, width: int, stride: int, drop: float
) -> tf.Tensor:
    layer = _conv_bn(settings)
    *inner, last = _convolutions(settings, width, stride)
    y = x
    for conv in inner:
        y = layer(conv.name, y, conv.channels, conv.size, conv.stride, groups=conv.groups)
        y = _rounded(conv.name, tf.nn.relu(y), settings)
    first_scale = 0.0 if settings.zero_init_residual else 1.0
    y = layer(last.name, y, last.channels, last.size, first_scale=first_scale)
    y = _rounded(last.name, y, settings)
    if settings.mode == "se":
        squeezed = tf.nn.relu(dense("fc1", tf.reduce_mean(y, [1, 2]), max(last.channels // 16, 4)))
        y *= tf.sigmoid(dense("fc2", squeezed, last.channels))[:, None, None]
    if x.shape[-1] != last.channels:
        x = _rounded("convshortcut", layer("convshortcut", x, last.channels, 1, stride), settings)
    return _rounded("output", tf.nn.relu(drop_path("branch", y, drop) + x), settings)


def _preact_block(
    x: tf.Tensor, settings: BackboneSettings, width: int, stride: int, drop: float, first: bool
) -> tf.Tensor:
    """Apply a pre-activation block. The `first` of a group gets an input that is activated."""
    layer = _conv_bn(settings)
    *inner, last = _convolutions(settings, width, stride)
    y = x
    if not first:
        with scope("preact"):
            y = tf.nn.relu(batch_norm(y))
    for conv in inner:
        y = tf.nn.relu(layer(conv.name, y, conv.channels, conv.size, conv.stride))
    y = _plain_conv(last.name, y, last.channels, last.size, 1, settings.initializer)
    if x.shape[-1] != last.channels:
        x = _plain_conv("convshortcut", x, last.channels, 1, stride, settings.initializer)
    return drop_path("branch", y, drop) + x


def _plain_conv(
    name: str, x: tf.Tensor, channels: int, size: int, stride: int, initializer: Initializer
) -> tf.Tensor:
    return convolve(
        x, random_variable(f"{name}/W", [size, size, x.shape[-1], channels], initializer), stride
    )
