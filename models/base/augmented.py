"""The keys of `dataset` that augment whole images, and the augmentation that they describe."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from launcher.config.schema import DatasetSettings
from launcher.config.settings import TRAINING_ONLY, Fraction, Natural, NonNegative
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.augmentation import (
    STRONGEST,
    Colour,
    Policy,
    RandomResizedCrop,
    RandomShift,
)
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import Warp
from launcher.dataflows.images import Augmentation, CentreCrop

RESIZED_CROP_SHARE = 0.875  # of the short side, which evaluation keeps after training on such crops


class AugmentedDataset(DatasetSettings):
    augmentation: Literal["none", "shift", "resized-crop"] = "none"
    """none; shift (pad and crop); or resized-crop (Szegedy et al. 2015), after which evaluation
    keeps the middle 0.875 of the short side.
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

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        is_given = self.rand_augment != type(self).model_fields["rand_augment"].default
        if is_given and self.policy != "rand-augment":
            raise ValueError("dataset.rand_augment needs dataset.policy rand-augment")
        return self


def augmentation_of(dataset: AugmentedDataset, crop: CentreCrop, kind: str) -> Augmentation | None:
    """Return the augmentation that begins with the cropping `kind`, or None if there is none."""
    colour = Colour(dataset.colour_jitter, dataset.lighting)
    croppings: dict[str, Augmentation] = {
        "none": RandomShift(crop, 0, False, Colour()),
        "shift": RandomShift(crop, dataset.max_shift, dataset.flip, colour),
        "resized-crop": RandomResizedCrop(crop.shape, dataset.min_crop_area, dataset.flip, colour),
    }
    if dataset.policy != "none" or dataset.random_erasing:
        count, magnitude = dataset.rand_augment
        return Policy(croppings[kind], dataset.policy, count, magnitude, dataset.random_erasing)
    return None if kind == "none" else croppings[kind]


def followed_by(
    first: Augmentation | None,
    crop: CentreCrop,
    hook: Callable[[Array, np.random.Generator], Array],
) -> Augmentation:
    """Return `first`, or else the plain crop, with a user's `augment_example` after it."""
    cropped = first or RandomShift(crop, 0, False, Colour())

    def augment(split: Subset, index: int, rng: np.random.Generator) -> tuple[Array, Warp]:
        image, warp = cropped(split, index, rng)
        changed = np.asarray(hook(image.copy(), rng))
        if changed.shape == image.shape[:2]:  # OpenCV drops a single channel's axis.
            changed = changed[..., None]
        if (changed.dtype, changed.shape) != (image.dtype, image.shape):
            raise InputError(
                f"augment_example returned {changed.dtype} of shape {changed.shape}. It should "
                f"return what it takes: uint8 of shape {image.shape}."
            )
        return changed, warp

    return augment
