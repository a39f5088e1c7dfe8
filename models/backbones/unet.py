"""The contracting half of a U-Net (Ronneberger et al. 2015), with padding and BatchNorm."""

import functools
from typing import ClassVar, Protocol

import tensorflow as tf

from launcher.models.backbones.settings import Block
from launcher.models.layers.batch_norm import conv_bn
from launcher.models.layers.linear import to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import scope


class UNetSettings(Protocol):
    """The keys of the `model` section that the encoder reads."""

    num_hiddens: int
    num_layers: int
    stem_stride: int


class UNetEncoder:
    """A `Backbone` whose every level halves the resolution and doubles the channels."""

    side_multiple = 1
    sees_whole_image = False
    pretrained_on_colour: ClassVar[bool] = False

    def __init__(self, settings: UNetSettings) -> None:
        levels = range(settings.num_layers)
        self.strides = [settings.stem_stride << level for level in levels]
        self.channels = [settings.num_hiddens << level for level in levels]
        self.receptive_field = 2 * sum(self.strides)  # two 3x3 convolutions a level
        self.blocks = [Block((f"encoder/level{level}/",), self.strides[level]) for level in levels]

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Return the output of each level. The variables start with encoder/."""
        features = []
        with scope("encoder"):
            for level, channels in enumerate(self.channels[:count]):
                if level:
                    x = tf.nn.max_pool2d(x, 2, 2, "VALID")
                stride = 1 if level else self.strides[0]
                block = functools.partial(double_conv, channels=channels, stride=stride)
                x = recompute_grad(f"level{level}", block, x)
                features.append(x)
        return features

    def pooled(self, x: tf.Tensor) -> tf.Tensor:
        """Return the mean of the last feature map."""
        return tf.reduce_mean(to_float(self.features(x)[-1]), [1, 2])


def double_conv(x: tf.Tensor, channels: int, stride: int = 1) -> tf.Tensor:
    """Apply one level of a U-Net: two convolutions, each with BatchNorm and ReLU."""
    x = tf.nn.relu(conv_bn("conv0", x, channels, 2 + stride, stride))
    return tf.nn.relu(conv_bn("conv1", x, channels, 3))
