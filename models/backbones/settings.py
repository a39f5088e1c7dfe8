"""The interface of a backbone, and the config keys that choose one."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator

from launcher.config.schema import ModelSettings
from launcher.config.settings import TRAINING_ONLY, Count, Fraction, Natural, Positive, Settings
from launcher.core.errors import InputError
from launcher.models.layers.linear import Padding, to_float
from launcher.models.layers.variables import Initializer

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


class Block(NamedTuple):
    """One step of a backbone's depth, such as its stem or a residual block."""

    scopes: tuple[str, ...]  # how the names of its variables start
    stride: float  # of its output; infinite after global pooling


class Backbone(Protocol):
    """A network from images to feature maps, the finest first, or to one vector an image.

    An instance only describes the network. `features` or `pooled` builds it, in the current graph
    and scope.

    Attributes:
        strides: For each feature map, the side in pixels of one of its cells.
        channels: For each feature map, its number of channels.
        blocks: Its parts from input to output, for layer-wise learning rates and for a model that
            takes only the first feature maps.
        side_multiple: The height and the width of its input must be multiples of this.
        receptive_field: An upper bound on how many pixels outside its cell a feature depends on.
        sees_whole_image: Whether attention or global pooling inside it makes that bound void.
        pretrained_on_colour: Whether its published weights take three channels. As an encoder it
            is then given three, even for grey data.
    """

    strides: list[int]
    channels: list[int]
    blocks: list[Block]
    side_multiple: int
    receptive_field: int
    sees_whole_image: bool
    pretrained_on_colour: ClassVar[bool]

    def __init__(self, settings: Any) -> None:
        """Describe the network that the config's `model` section asks for."""

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Build the network up to a feature map.

        Args:
            x: Normalised NHWC images.
            count: How many feature maps are wanted, or None for all.

        Returns:
            One NHWC feature map for each of the first `count` strides.
        """

    def pooled(self, x: tf.Tensor) -> tf.Tensor:
        """Build the whole network. Return the float32 vectors that a linear classifier takes."""


class BackboneSettings(ModelSettings):
    """The keys of a ResNet, and those that all backbones share."""

    depth: Depth = 20
    """The ResNet's depth: 18, 34, 50, 101 or 152; or, for small images, 8, 20, 32, 56 or 110."""
    resnet_width: Count | None = None
    """Channels of the ResNet's first group, which double with each group. null: 64, or 16 at the
    depths for small images.
    """
    stem_pool: bool = False
    """At a depth for small images, max-pool after the first convolution, as the others always do.
    That leaves a quarter of the work.
    """
    mode: Literal["resnet", "preact", "se", "resnext"] = "resnet"
    """resnet, preact, se, or resnext (32x4d, from depth 50)."""
    widen_factor: Count = 1
    """Multiplies the inner channels of each bottleneck, from depth 50. 2 gives Wide ResNet, or
    ResNeXt 32x8d.
    """
    resnet_d: bool = False
    """ResNet-D: three 3x3 convolutions as the stem, and average pooling in strided shortcuts."""
    initializer: Initializer = "he"
    """The initialiser of the convolutions: he, xavier, fan-in, normal, truncated-normal or uniform.
    The last three have a deviation or a bound of 0.01, or another as in [normal, 0.02].
    """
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
    stochastic_depth: Annotated[Fraction, TRAINING_ONLY] = 0.0
    """The probability that training skips the last residual block for an example. It rises to this
    linearly over the blocks.
    """
    backbone_rate: Annotated[Positive, TRAINING_ONLY] = 1.0
    """Multiplies the learning rate of the backbone, and not that of the head or the decoder."""
    layer_decay: Annotated[float, Field(gt=0, le=1), TRAINING_ONLY] = 1.0
    """Layer-wise rate decay: multiplies the learning rate again for each block from the head
    towards the input.
    """

    @model_validator(mode="after")
    def _variant_fits_depth(self) -> Self:
        if self.mode == "resnext" and self.depth not in BOTTLENECK_DEPTHS:
            raise ValueError(
                f"model.mode resnext needs model.depth 50, 101 or 152, not {self.depth}"
            )
        if self.mode == "resnext" and (self.resnet_width or 0) % 16:
            raise ValueError(
                "model.mode resnext needs a model.resnet_width that is a multiple of 16"
            )
        if self.widen_factor > 1 and self.depth not in BOTTLENECK_DEPTHS:
            raise ValueError(
                f"model.widen_factor needs model.depth 50, 101 or 152. At depth {self.depth}, use "
                "model.resnet_width"
            )
        if self.resnet_d and (self.for_small_images or self.mode == "preact"):
            raise ValueError(
                "model.resnet_d needs model.depth 18, 34, 50, 101 or 152, and no model.mode preact"
            )
        return self

    @property
    def for_small_images(self) -> bool:
        """Whether the depth is one of CIFAR's, with three groups and no strided stem."""
        return len(BLOCKS[self.depth]) == 3


class ViTSettings(Settings):
    """The size of a vit or a dinov2. The defaults are ViT-S/16's, and --load sets them all."""

    patch_size: Annotated[int, Field(ge=2, le=256)] = 16
    """The side of a patch, in pixels."""
    width: Count = 384
    """The channels of a token."""
    depth: Count = 12
    """The number of blocks."""
    heads: Count = 6
    """The number of attention heads. It must divide the width."""
    mlp_width: Count | None = None
    """The hidden units of each block's MLP. null: four times the width."""
    grid: Count = 14
    """The side of the grid of learned position embeddings, which is resized to each image's."""
    epsilon: Positive = 1e-6
    """What LayerNorm adds to the variance."""
    antialias: bool = False
    """Whether the position embeddings are resized with antialiasing, as timm does."""
    registers: Natural = 0
    """Learned tokens after the class token: DINOv2's registers, or DeiT's distillation token."""
    pooling: Literal["class", "class+mean", "class+registers"] = "class"
    """An image's features: its class token; or that followed by the mean of its patches, or by its
    registers.
    """

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide the width {self.width}")
        return self


class AnyBackboneSettings(BackboneSettings):
    """The keys of a model that takes any backbone. A subclass has its name as `backbone`."""

    vit: ViTSettings = ViTSettings()
    """The size of a vit or a dinov2, in a section of its own."""

    batch_norm_epsilon: Positive | None = None
    """What a MobileNet's or an EfficientNet's BatchNorm adds to the variance. null: 0.001."""

    # How the names of the backbones that each key describes start. A unet accepts a ResNet's.
    _OWNERS: ClassVar[dict[str, tuple[str, ...]]] = {
        "vit": ("vit", "dinov2"),
        "padding": ("resnet", "unet", "mobilenet", "efficientnet"),
        "batch_norm_epsilon": ("mobilenet", "efficientnet"),
        **dict.fromkeys(
            (
                "depth",
                "resnet_width",
                "stem_pool",
                "mode",
                "initializer",
                "zero_init_residual",
                "widen_factor",
                "resnet_d",
            ),
            ("resnet", "unet"),
        ),
    }

    @model_validator(mode="after")
    def _keys_fit_backbone(self) -> Self:
        backbone, fields = self.backbone, type(self).model_fields  # type: ignore[attr-defined]
        for key, owners in self._OWNERS.items():
            if not backbone.startswith(owners) and getattr(self, key) != fields[key].default:
                raise ValueError(
                    f"model.{key} describes a {owners[0]}, but the backbone is {backbone}. Remove "
                    "it, or leave the choice of the backbone to --load"
                )
        if (self.resnet_width or self.stem_pool or self.resnet_d) and backbone == "unet":
            raise ValueError(
                "model.resnet_width, model.stem_pool and model.resnet_d are a resnet's. For a "
                "unet, use model.num_hiddens and model.stem_stride"
            )
        if self.stochastic_depth and backbone == "unet":
            raise ValueError("model.stochastic_depth needs residual blocks, and a unet has none")
        return self


def check_quantizable(settings: Any) -> None:
    """Raise `ValueError` if model.quantization_aware is set for a backbone that cannot round."""
    is_plain = settings.backbone == "resnet" and settings.mode in ("resnet", "resnext")
    if settings.quantization_aware and (not is_plain or settings.resnet_d):
        raise ValueError(
            "model.quantization_aware needs the backbone resnet, with model.mode resnet or resnext "
            "and without model.resnet_d. For others, export --int8 calibrates after training"
        )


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

    def as_row(values: np.ndarray) -> tf.Tensor:  # which runtimes broadcast faster than a pixel
        return tf.broadcast_to(values, [images.shape[2] or 1, images.shape[-1]])

    mean, std = for_channels("pixel_mean"), for_channels("pixel_std")
    x = (to_float(images) - as_row(mean)) * as_row(1 / std)
    return tf.reverse(x, [3]) if settings.channel_order == "bgr" else x
