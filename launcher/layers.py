"""The public building blocks, for a model that is to follow all of the `trainer` section.

They compute in `trainer.precision`, and `sync_batch_norm`, `precise_batch_norm_steps` and
`recompute` act on them. Images are NHWC, and variables have tensorpack's names.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pydantic
import tensorflow as tf

from launcher.core.errors import InputError
from launcher.models.backbones.resnet import ResNetBackbone
from launcher.models.backbones.settings import BackboneSettings
from launcher.models.backbones.unet import UNetEncoder
from launcher.models.layers import batch_norm as normalisation
from launcher.models.layers import linear
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import scope

__all__ = ["batch_norm", "conv", "conv_bn", "dense", "recomputed", "resnet", "unet_encoder"]


def conv(name: str, x: tf.Tensor, channels: int, size: int = 3, stride: int = 1) -> tf.Tensor:
    """Apply a convolution with "same" padding, and a bias. The variables are NAME/W and NAME/b."""
    return linear.conv(name, x, channels, size, stride)


def dense(name: str, x: tf.Tensor, units: int) -> tf.Tensor:
    """Apply a fully connected layer to the last axis. The variables are NAME/W and NAME/b."""
    return linear.dense(name, x, units)


def batch_norm(name: str, x: tf.Tensor) -> tf.Tensor:
    """Normalise each channel, the last of 2 to 4 axes. The variables are under NAME/bn/."""
    if not 2 <= x.shape.rank <= 4:
        raise InputError(f"batch_norm {name} takes 2 to 4 axes, not the shape {x.shape}.")
    added = list(range(1, 5 - x.shape.rank))
    for axis in added:
        x = tf.expand_dims(x, axis)
    with scope(name):
        y = normalisation.batch_norm(x)
    return tf.squeeze(y, added) if added else y


def conv_bn(name: str, x: tf.Tensor, channels: int, size: int = 3, stride: int = 1) -> tf.Tensor:
    """Apply a convolution and its BatchNorm, which evaluation and export fold into one."""
    return normalisation.conv_bn(name, x, channels, size, stride)


def recomputed(name: str, block: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Return `block(x)`, built in the scope `name`.

    Under trainer.recompute, its activations are computed again for the backward pass, and not kept.
    """
    return recompute_grad(name, block, x)


def resnet(name: str, x: tf.Tensor, depth: int = 18, mode: str = "resnet") -> list[tf.Tensor]:
    """Return a ResNet's feature maps for normalised images, the finest first.

    `depth` and `mode` take the values of the `resnet` experiment's keys.
    """
    values: dict[str, Any] = {"depth": depth, "mode": mode}
    try:
        settings = BackboneSettings(**values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise InputError(f"resnet {name}, depth {depth} and mode {mode}: {problem}.") from None
    with scope(name):
        return ResNetBackbone(settings).features(x)


def unet_encoder(name: str, x: tf.Tensor, channels: int = 16, levels: int = 4) -> list[tf.Tensor]:
    """Return a U-Net encoder's feature maps. Each has half the size and twice the channels."""
    settings = SimpleNamespace(num_hiddens=channels, num_layers=levels, stem_stride=1)
    with scope(name):
        return UNetEncoder(settings).features(x)
