"""The config keys that `classifier` and `resnet` share."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from launcher.config.schema import DatasetSettings
from launcher.config.settings import (
    MUTABLE_ON_RESUME,
    NOT_LOADED,
    TRAINING_ONLY,
    Count,
    Fraction,
    FromData,
    Natural,
    NonNegative,
    Positive,
)
from launcher.dataflows.transforms.policies import STRONGEST
from launcher.models.backbones.settings import BackboneSettings
from launcher.models.layers.class_weights import ClassWeights


class ClassificationDataset(DatasetSettings):
    augmentation: Annotated[Literal["auto", "none", "shift", "resized-crop"], TRAINING_ONLY] = (
        "auto"
    )
    """none; shift (pad and crop); or resized-crop (Szegedy et al. 2015). auto: shift for a ResNet
    of the small-image depths, and for another backbone on images of up to 64 pixels.
    """
    flip: Annotated[bool, TRAINING_ONLY] = True
    """With shift and resized-crop, mirror half of the images."""
    max_shift: Annotated[Natural, TRAINING_ONLY] = 4
    """How many pixels shift may move an image."""
    min_crop_area: Annotated[float, Field(gt=0, le=1), TRAINING_ONLY] = 0.08
    """The smallest fraction of the image that resized-crop keeps."""
    colour_jitter: Annotated[Fraction, TRAINING_ONLY] = 0.0
    """Brightness, contrast and saturation vary by up to this fraction."""
    lighting: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The standard deviation of AlexNet's noise along the principal colours."""
    policy: Annotated[Literal["none", "trivial-augment", "rand-augment"], TRAINING_ONLY] = "none"
    """Random operations on each image, after the crop: none, trivial-augment or rand-augment."""
    rand_augment: Annotated[
        tuple[Annotated[int, Field(ge=1, le=14)], Annotated[int, Field(ge=0, le=STRONGEST)]],
        TRAINING_ONLY,
    ] = (2, 9)
    """[operations for each image, their magnitude from 0 to 30] of rand-augment."""
    random_erasing: Annotated[float, Field(ge=0, le=1), TRAINING_ONLY] = 0.0
    """The probability that a rectangle of a training image is replaced by noise."""
    balanced_sampling: Annotated[bool, TRAINING_ONLY] = False
    """Draw each class equally often in training, by repeating the examples of rare classes."""
    target_mean: tuple[float, ...] | None = None
    """For regression: subtracted from each target in the loss. null: the training split's mean."""
    target_std: tuple[Positive, ...] | None = None
    """For regression: what each target is then divided by. null: its standard deviation there."""

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        is_given = self.rand_augment != type(self).model_fields["rand_augment"].default
        if is_given and self.policy != "rand-augment":
            raise ValueError("dataset.rand_augment needs dataset.policy rand-augment")
        return self


class ClassificationSettings(BackboneSettings):
    learning_rate: Positive = 0.02
    """The base learning rate, which trainer.schedule varies."""
    num_labels: Count | FromData = None
    """The number of classes, or of regression's targets. null: what the data has."""
    label_smoothing: Annotated[Fraction, TRAINING_ONLY] = 0.0
    """The fraction of each label that is spread over all classes."""
    mixup: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """Mix each training image with its neighbour in the batch. 0: off.

    The weights are drawn from Beta(mixup, mixup).
    """
    cutmix: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """Paste a box of that neighbour into each image, with an area drawn from Beta(cutmix, cutmix).
    0: off. With mixup too, each image gets one of the two.
    """
    class_weights: Annotated[ClassWeights, NOT_LOADED, TRAINING_ONLY] = ()
    """A weight for each class in the training loss; or auto, for its share of the training examples
    to the power -0.5; or balanced, for the power -1. []: all 1.
    """
    linear_probe: Annotated[bool, NOT_LOADED, TRAINING_ONLY] = False
    """Train only the last layer, on a backbone that is frozen and runs as in evaluation."""
    quantization_aware: bool = False
    """Train with 8-bit rounding, and learn the ranges that export --int8 then uses. For a resnet of
    mode resnet or resnext.
    """
    class_figures: Annotated[bool | None, MUTABLE_ON_RESUME, NOT_LOADED] = None
    """Also score each class, and draw the confusion matrix. null: for up to 100 classes."""
    resize: Literal["crop", "crop-floor", "stretch"] = "crop"
    """How evaluation brings an image to its shape: crop, from the middle; crop-floor, which rounds
    the corner down as transformers does; or stretch, which gives up the aspect ratio.
    """
    crop_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of the short side that evaluation's centre crop keeps.

    null: 0.875 after resized-crop, else 1.
    """
    interpolation: Literal["bilinear", "bicubic", "opencv-linear", "opencv-cubic"] = "bilinear"
    """How evaluation resizes: bilinear or bicubic (antialiased), opencv-linear or opencv-cubic."""

    @model_validator(mode="after")
    def _can_be_quantized(self) -> Self:
        if not self.quantization_aware:
            return self
        if self.backbone != "resnet" or self.mode not in ("resnet", "resnext"):  # type: ignore[attr-defined]
            raise ValueError(
                "model.quantization_aware needs the backbone resnet, with model.mode resnet or "
                "resnext. For others, export --int8 calibrates after training"
            )
        if self.linear_probe:
            raise ValueError("model.linear_probe needs model.quantization_aware set to false")
        return self
