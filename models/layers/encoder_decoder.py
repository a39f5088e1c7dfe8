"""Networks that give a value for each pixel: a backbone, and a decoder on top of it."""

import functools
import re
from typing import Annotated, Literal, Self

import tensorflow as tf
from pydantic import Field, model_validator

from launcher.config.schema import ImageShape
from launcher.config.settings import MUTABLE_ON_RESUME, Alias, Count, FromData, Natural
from launcher.core.errors import InputError
from launcher.models.backbones.registry import BackboneName, backbone_of
from launcher.models.backbones.settings import AnyBackboneSettings, Depth, normalise
from launcher.models.backbones.unet import double_conv
from launcher.models.layers.detection import feature_pyramid, upsample
from launcher.models.layers.linear import conv, side_of, to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import scope

_FINEST_ADDED_STRIDE = 4
_WIDEST_DECODER = 256


class EncoderSettings(AnyBackboneSettings):
    """The keys of a model that takes a backbone's feature maps."""

    encoder: Annotated[BackboneName, Alias("backbone")] = "unet"
    """unet, or any backbone of the classifier. --load chooses it."""
    max_stride: Count | None = None
    """Leave out the encoder's stages that are coarser than this, such as 16. null: use all."""
    depth: Depth = 18
    """The ResNet's depth: 18, 34, 50, 101 or 152; for small images, 8, 20, 32, 56 or 110."""
    num_hiddens: Count = 16
    """Channels of the U-Net's finest level, and of the decoder's. They double with each level,
    except in an fpn.
    """
    num_layers: Annotated[int, Field(ge=2, le=8)] = 4
    """Levels of the U-Net."""
    stem_stride: Literal[1, 2] = 1
    """2 runs the U-Net at half the resolution, with a quarter of the work.

    It still predicts every pixel.
    """

    @property
    def backbone(self) -> str:
        """The encoder's name."""
        return self.encoder


class EncoderDecoderSettings(EncoderSettings):
    image_shape: ImageShape | FromData = None
    """[height, width, channels] of the training crops.

    Evaluation takes whole images. null: the data's, up to 256.
    """
    output_stride: Literal[8, 16] | None = None
    """Dilate a ResNet's stages beyond this stride, as DeepLab does, for finer maps at more cost."""
    decoder: Literal["unet", "fpn"] = "unet"
    """unet, or fpn: a feature pyramid with bilinear upsampling, for a pretrained encoder."""
    tile_size: Annotated[Count, MUTABLE_ON_RESUME] = 768
    """The side of the part of an image that evaluation and predict compute at a time."""
    tile_margin: Annotated[Natural | None, MUTABLE_ON_RESUME] = None
    """The context around each tile of predict.

    null: as in evaluation, so that tiles change no pixel.
    """

    @model_validator(mode="after")
    def _check_dilation(self) -> Self:
        if self.output_stride and self.encoder != "resnet":
            raise ValueError(
                f"model.output_stride is for a resnet, not {self.encoder}; leave it out"
            )
        return self


def encoder_strides(settings: EncoderSettings) -> list[int]:
    """Return the strides of the backbone's feature maps that model.max_stride keeps."""
    strides = backbone_of(settings).strides
    if (limit := settings.max_stride or strides[-1]) < strides[0]:
        raise InputError(
            f"model.max_stride is {limit}, below the encoder's finest, {strides[0]}. Raise it."
        )
    return [stride for stride in strides if stride <= limit]


def decoder_strides(settings: EncoderSettings) -> list[int]:
    """Return the strides that `encode` gives. Finer maps are made from a ViT's only one."""
    strides = encoder_strides(settings)
    if len(strides) == 1:
        while strides[0] % 2 == 0 and strides[0] // 2 >= _FINEST_ADDED_STRIDE:
            strides.insert(0, strides[0] // 2)
    return strides


def unused_stages(settings: EncoderSettings) -> tuple[str, ...]:
    """Return patterns for the variables of the backbone's stages beyond model.max_stride."""
    last = encoder_strides(settings)[-1]
    beyond = (block for block in backbone_of(settings).blocks if block.stride > last)
    return tuple(f"^{re.escape(name)}" for block in beyond for name in block.scopes)


def receptive_field(settings: EncoderDecoderSettings) -> int:
    """Return how far away a pixel can be and still change an output of the decoder.

    This does not hold for an encoder that `sees_whole_image`.
    """
    return backbone_of(settings).receptive_field + 2 * sum(decoder_strides(settings))


def encode(images: tf.Tensor, settings: EncoderSettings) -> list[tf.Tensor]:
    """Return the feature maps of the images, which are padded to a multiple of the last stride."""
    strides, x = encoder_strides(settings), normalise(images, settings)
    last = strides[-1]
    # tf2onnx gets -side % last wrong.
    below, right = ((last - side % last) % last for side in _size(images))
    x = tf.pad(x, [[0, 0], [0, below], [0, right], [0, 0]])
    # This keeps the number of channels known, also for TFLite's converter.
    x = tf.reshape(x, [images.shape[0] or tf.shape(x)[0], *_size(x), images.shape[3]])
    features = backbone_of(settings).features(x, len(strides))
    for level in reversed(range(len(decoder_strides(settings)) - len(strides))):
        with scope("decoder"):  # as in ViTDet (Li et al. 2022)
            features.insert(0, _transposed(f"finer{level}", features[0], _width(level, settings)))
    return features


def decode(features: list[tf.Tensor], settings: EncoderDecoderSettings) -> list[tf.Tensor]:
    """Return feature maps at the encoder's strides, each from the coarser ones and its own."""
    if settings.decoder == "fpn":
        return feature_pyramid(features, settings.num_hiddens)
    decoded = [features[-1]]
    for level in reversed(range(len(features) - 1)):
        channels = _width(level, settings)
        upsampled = _transposed(f"up{level}", decoded[0], channels)
        joined = tf.concat([upsampled, features[level]], axis=3)
        block = functools.partial(double_conv, channels=channels)
        decoded.insert(0, recompute_grad(f"level{level}", block, joined))
    return decoded


def decoder_head(
    name: str, x: tf.Tensor, channels: int, settings: EncoderDecoderSettings, images: tf.Tensor
) -> tf.Tensor:
    """Return `channels` values for each pixel of `images`, from the decoder's finest map."""
    stride = decoder_strides(settings)[0]
    if settings.decoder == "unet":
        return pixel_head(name, x, channels, stride, images)
    height, width = _size(images)
    return upsample(to_float(conv(name, x, channels, 1)), stride)[:, :height, :width]


def pixel_head(name: str, x: tf.Tensor, channels: int, stride: int, images: tf.Tensor) -> tf.Tensor:
    """Return `channels` values for each pixel of `images`, from a feature map at `stride`."""
    x = conv(name, x, channels * stride**2, 1)
    height, width = _size(images)
    return to_float(tf.nn.depth_to_space(x, stride) if stride > 1 else x)[:, :height, :width]


def _width(level: int, settings: EncoderSettings) -> int:
    return min(settings.num_hiddens << level, _WIDEST_DECODER)


def _transposed(name: str, x: tf.Tensor, channels: int) -> tf.Tensor:
    """Apply what equals a 2x2 transposed convolution of stride 2."""
    return tf.nn.depth_to_space(conv(name, x, 4 * channels, 1), 2)


def _size(images: tf.Tensor) -> tuple[tf.Tensor | int, tf.Tensor | int]:
    return side_of(images, 1), side_of(images, 2)
