"""A feature pyramid (Lin et al. 2017), with BatchNorm and bilinear upsampling."""

import functools

import tensorflow as tf

from launcher.models.layers.batch_norm import conv_bn
from launcher.models.layers.recompute import recompute_grad


def feature_pyramid(features: list[tf.Tensor], channels: int) -> list[tf.Tensor]:
    """Return a map of `channels` for each of `features`, from the coarser ones and its own.

    Each of `features` has half the height and width of the one before it.
    """
    *finer, coarsest = features
    pyramid = [tf.nn.relu(conv_bn(f"lateral{len(finer)}", coarsest, channels, 1))]
    for level in reversed(range(len(finer))):
        joined = conv_bn(f"lateral{level}", finer[level], channels, 1) + upsample(pyramid[0], 2)
        smooth = functools.partial(_smooth, channels=channels)
        pyramid.insert(0, recompute_grad(f"level{level}", smooth, joined))
    return pyramid


def upsample(x: tf.Tensor, factor: int) -> tf.Tensor:
    """Enlarge NHWC `x` bilinearly, which has a deterministic gradient on GPUs."""
    if factor == 1:
        return x
    is_known = x.shape[1:3].is_fully_defined()
    size = [side * factor for side in x.shape[1:3]] if is_known else tf.shape(x)[1:3] * factor
    return tf.cast(tf.image.resize(x, size), x.dtype)


def _smooth(x: tf.Tensor, channels: int) -> tf.Tensor:
    return tf.nn.relu(conv_bn("conv", x, channels, 3))
