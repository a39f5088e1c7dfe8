"""The config keys of models with a backbone: which ResNet, and how pixels are normalised."""

from typing import Annotated, Literal, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator

from launcher.config.schema import ModelSettings
from launcher.config.settings import Positive
from launcher.core.errors import InputError
from launcher.models.layers.linear import Padding, to_float

Depth = Literal[18, 34, 50, 101, 152, 8, 20, 32, 56, 110]

# The number of blocks in each group of a ResNet, by its depth.
BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    **{6 * n + 2: (n, n, n) for n in (1, 3, 5, 9, 18)},  # for small images
}
BOTTLENECK_DEPTHS = (50, 101, 152)


class BackboneSettings(ModelSettings):
    depth: Depth = 20
    """18, 34, 50, 101 or 152; or, for small images, 8, 20, 32, 56 or 110."""
    mode: Literal["resnet", "preact", "se", "resnext"] = "resnet"
    """resnet, preact, se, or resnext (32x4d, from depth 50)."""
    initializer: Literal["he", "xavier", "truncated-normal"] = "he"
    """The initialiser of the convolutions: he, xavier or truncated-normal."""
    zero_init_residual: bool = True
    """Start each block's last BatchNorm scale at 0, so that the block starts as the identity."""
    padding: Padding = "same"
    """How strided layers pad: same (TensorFlow's, with more at the end) or even (PyTorch's)."""
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """The order in which the first convolution takes colours. Images are always given as RGB."""
    pixel_mean: Annotated[tuple[float, ...], Field(min_length=1)] = (0.485, 0.456, 0.406)
    """Subtracted from each channel of 0 to 1; check-data measures it. Images with another number
    of channels use the mean of these values.
    """
    pixel_std: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.229, 0.224, 0.225)
    """Each channel is divided by its value, after pixel_mean is subtracted."""

    @model_validator(mode="after")
    def _resnext_has_bottlenecks(self) -> Self:
        if self.mode == "resnext" and self.depth not in BOTTLENECK_DEPTHS:
            raise ValueError(
                f"model.mode resnext needs model.depth 50, 101 or 152, not {self.depth}"
            )
        return self

    @property
    def for_small_images(self) -> bool:
        """Whether the depth is one of CIFAR's, with three groups and no strided stem."""
        return len(BLOCKS[self.depth]) == 3


def normalise(images: tf.Tensor, settings: BackboneSettings) -> tf.Tensor:
    """Convert pixels of 0 to 255 to the input of a backbone."""

    def for_channels(key: str) -> np.ndarray:
        values = 255 * np.array(getattr(settings, key), np.float32)
        if len(values) not in (1, 3, images.shape[-1]):
            raise InputError(
                f"model.{key} has {len(values)} values, but the images have {images.shape[-1]} "
                "channels. Give one for each."
            )
        return values if len(values) == images.shape[-1] else values.mean()

    mean, std = for_channels("pixel_mean"), for_channels("pixel_std")
    x = (to_float(images) - mean) * (1 / std)
    return tf.reverse(x, [3]) if settings.channel_order == "bgr" else x
