"""Networks that give a value for each pixel: a backbone, and a U-Net's decoder on top of it."""

import functools
from typing import Annotated, Literal

import tensorflow as tf
from pydantic import Field

from launcher.config.schema import ImageShape
from launcher.config.settings import MUTABLE_ON_RESUME, Count, Natural
from launcher.models.backbones.base import Backbone
from launcher.models.backbones.registry import BACKBONES
from launcher.models.backbones.settings import BackboneSettings, Depth, normalise
from launcher.models.backbones.unet import double_conv
from launcher.models.layers.linear import conv, to_float
from launcher.models.layers.recompute import recompute_grad

_WIDEST_DECODER = 256


class EncoderDecoderSettings(BackboneSettings):
    image_shape: ImageShape | None = None
    """[height, width, channels] of the training crops.

    Evaluation takes whole images. null: the data's, up to 256.
    """
    encoder: Literal["unet", "resnet"] = "unet"
    """unet, or resnet, which depth, mode, padding and --load describe."""
    depth: Depth = 18
    """The ResNet's depth: 18, 34, 50, 101 or 152; for small images, 8, 20, 32, 56 or 110."""
    num_hiddens: Count = 16
    """Channels of the U-Net's finest level, and of the decoder's. They double with each level."""
    num_layers: Annotated[int, Field(ge=2, le=8)] = 4
    """Levels of the U-Net."""
    stem_stride: Literal[1, 2] = 1
    """2 runs the U-Net at half the resolution, with a quarter of the work.

    It still predicts every pixel.
    """
    tile_size: Annotated[Count, MUTABLE_ON_RESUME] = 768
    """The side of the part of an image that evaluation and predict compute at a time."""
    tile_margin: Annotated[Natural | None, MUTABLE_ON_RESUME] = None
    """The context around each tile of predict.

    null: the network's whole receptive field, so that tiles leave no seam.
    """


def encoder_of(settings: EncoderDecoderSettings) -> Backbone:
    """Return the backbone that `model.encoder` names."""
    return BACKBONES[settings.encoder](settings)


def receptive_field(settings: EncoderDecoderSettings) -> int:
    """Return how far away a pixel can be and still change an output of the decoder.

    This does not hold for an encoder that `sees_whole_image`.
    """
    encoder = encoder_of(settings)
    return encoder.receptive_field + 2 * sum(encoder.strides)


def encode(images: tf.Tensor, settings: EncoderDecoderSettings) -> list[tf.Tensor]:
    """Return the encoder's feature maps of the images, padded to a multiple of its last stride."""
    encoder, x = encoder_of(settings), normalise(images, settings)
    last = encoder.strides[-1]
    # tf2onnx gets -side % last wrong.
    below, right = ((last - side % last) % last for side in _size(images))
    x = tf.pad(x, [[0, 0], [0, below], [0, right], [0, 0]])
    return encoder.features(tf.ensure_shape(x, [None, None, None, images.shape[3]]))


def decode(features: list[tf.Tensor], settings: EncoderDecoderSettings) -> list[tf.Tensor]:
    """Return feature maps at the encoder's strides, each from the coarser ones and its own."""
    decoded = [features[-1]]
    for level in reversed(range(len(features) - 1)):
        channels = min(settings.num_hiddens << level, _WIDEST_DECODER)
        # This equals a 2x2 transposed convolution.
        upsampled = tf.nn.depth_to_space(conv(f"up{level}", decoded[0], 4 * channels, 1), 2)
        joined = tf.concat([upsampled, features[level]], axis=3)
        block = functools.partial(double_conv, channels=channels)
        decoded.insert(0, recompute_grad(f"level{level}", block, joined))
    return decoded


def pixel_head(name: str, x: tf.Tensor, channels: int, stride: int, images: tf.Tensor) -> tf.Tensor:
    """Return `channels` values for each pixel of `images`, from a feature map at `stride`."""
    x = conv(name, x, channels * stride**2, 1)
    height, width = _size(images)
    return to_float(tf.nn.depth_to_space(x, stride) if stride > 1 else x)[:, :height, :width]


def _size(images: tf.Tensor) -> tuple[tf.Tensor | int, tf.Tensor | int]:
    return images.shape[1] or tf.shape(images)[1], images.shape[2] or tf.shape(images)[2]
