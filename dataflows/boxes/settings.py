"""The keys of `dataset` for images with boxes."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from launcher.config.schema import DatasetSettings
from launcher.config.settings import MUTABLE_ON_RESUME, TRAINING_ONLY, Fraction, Natural, Positive


class BoxDataset(DatasetSettings):
    """The keys of `dataset` for images with boxes."""

    box_orientation: Literal["auto", "upright", "stored"] = "auto"
    """For an image with an EXIF orientation: whether its boxes were drawn on it upright or as
    stored. auto: by the width and height in the annotation, and else upright, with a warning.
    """
    category_ids: Annotated[tuple[Natural, ...], MUTABLE_ON_RESUME] = ()
    """Each class's category_id in the results that predict writes. []: those of COCO's JSON, or
    else 1, 2, 3 and so on.
    """
    scale: Annotated[tuple[Positive, Positive], TRAINING_ONLY] = (0.75, 1.33)
    """[min, max] of the random factor by which training scales an image that it has fitted to
    model.image_shape. What then sticks out is cropped at random.
    """
    flip: Annotated[Literal["none", "horizontal", "both"], TRAINING_ONLY] = "horizontal"
    """Random flips: none; horizontal; or both, with quarter turns, for images that have no top."""
    colour_jitter: Annotated[Fraction, TRAINING_ONLY] = 0.2
    """Brightness, contrast and saturation vary by up to this fraction."""
    mosaic: Annotated[float, Field(ge=0, le=1), TRAINING_ONLY] = 0.0
    """The probability that a training example is put together from crops of four images."""

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if not 0.01 <= self.scale[0] <= self.scale[1] <= 16:
            raise ValueError("dataset.scale should be [min, max], in that order, within 0.01 to 16")
        return self
