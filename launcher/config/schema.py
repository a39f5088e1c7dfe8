"""The three sections of a config.

An experiment extends `dataset` and `model`; `trainer` is the same for all.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, WrapValidator, model_validator

from launcher.config.settings import (
    MUTABLE_ON_RESUME,
    TRAINING_ONLY,
    Alias,
    Count,
    DataPath,
    Fraction,
    FromData,
    Natural,
    Positive,
    Settings,
)
from launcher.config.trainer import TrainerSettings

Task = Literal["single-label", "multi-label", "regression"]
Byte = Annotated[int, Field(ge=0, le=255)]


def _two_or_three_sizes(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) not in (2, 3):
        raise ValueError("should be [height, width] or [height, width, channels]")
    return shape


def _ascending(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("should be [black, white], with the lower value first")
    return ends


def _switch_or_side(value: Any, validate: Callable[[Any], bool | int]) -> bool | int:
    with contextlib.suppress(ValidationError):
        if isinstance(found := validate(value), bool) or found >= 16:
            return found
    raise ValueError("should be false, true, or a short side of at least 16 pixels")


ImageShape = Annotated[tuple[Count, ...], AfterValidator(_two_or_three_sizes)]


class DatasetSettings(Settings):
    """The keys of `dataset` that every experiment has."""

    name: Annotated[str | None, MUTABLE_ON_RESUME] = None
    """The name of a built-in data set. null, with no path: the experiment's default data."""
    path: Annotated[DataPath | None, MUTABLE_ON_RESUME] = None
    """A folder or a file of data, or its s3://, gs:// or az:// URL; --data sets it."""
    more_paths: Annotated[tuple[DataPath, ...], MUTABLE_ON_RESUME] = ()
    """More data in any format, joined to that by class name. A repeated --data sets it."""
    format: Annotated[str | None, MUTABLE_ON_RESUME] = None
    """The format of the data at dataset.path, such as folders, table or pascal-voc. The manual's
    page of data formats lists them. null: guessed from the path.
    """
    train_val_split: Annotated[Fraction, Alias("val_fraction")] = 0.1
    """The fraction that is held out for validation when the data has no validation split."""
    watch_test: bool = False
    """For a benchmark with only a training and a test split: train on all of the first, and show
    the scores on the second. They choose no best checkpoint and stop no run.
    """
    prevent_leaks: bool = True
    """Keep copies of an image, and rows with one patient_id or the like, on one side of a split.
    Never train on a copy of a validation or test image, or on its dataset.group_column.
    """
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Cross-validate: divide the training split into this many folds. sweep runs them all."""
    fold: Natural | None = None
    """The fold that validates, counted from 0, of dataset.folds or of the data's own. null: 0."""
    group_column: str | None = None
    """A column of a table beside the images, such as patient. Examples with one value stay on one
    side of every split. null: columns such as patient_id, for the splits that the launcher makes.
    """
    file_column: str | None = None
    """The table's column of image files. null: found by its name or its content."""
    label_column: str | tuple[str, ...] | None = None
    """The table's column of labels, or a list of columns of 0 and 1 or of numbers. null: found by
    its name, or the only other one.
    """
    split_column: str | None = None
    """The table's column of splits. null: found by its name or its content."""
    task: Task | None = None
    """single-label, multi-label or regression. null: multi-label for lists of labels, for cells
    such as cat;dog and for rows of 0 and 1 that have not exactly one 1; regression for fractions.
    """
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What separates the labels in a cell, for multi-label. null: | ; or a comma, else spaces."""
    missing_labels: tuple[str, ...] = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "?", "-1")
    """Cells that stand for no label, in any case. Their rows are left out, like those with an empty
    label. -1 is a label beside other negative numbers, or if the labels are only -1 and 1.
    """
    class_folders: Literal["auto", "outer", "inner"] = "auto"
    """Which folders are the classes in a layout such as PATIENT/CLASS/N.png. With inner, each outer
    folder is a group. auto: outer, but data whose folders all hold the same names is refused.
    """
    accept_missing: Annotated[bool, MUTABLE_ON_RESUME] = False
    """Go on without the shards, splits and images that the data names but lacks."""
    limit_train: Annotated[Count | None, TRAINING_ONLY] = None
    """Use only this many training examples, drawn from the whole split."""
    limit_val: Count | None = None
    """Use only this many validation examples, drawn from the whole split."""
    bit_depth: Literal[8, 10, 12, 14, 16] | None = None
    """How many bits of a 16-bit image are in use. null: inferred from the files."""
    pixel_range: Annotated[tuple[float, float], AfterValidator(_ascending)] | None = None
    """The values of black and white in float images and, without bit_depth, in all of more than 8
    bits. Values beyond them are clipped. null: inferred from the files.
    """
    bands: tuple[Natural, ...] = ()
    """The bands to use as channels, counted from 0. Alpha then counts as a band. []: all."""
    tiff_pages: Literal["auto", "bands", "slices"] = "auto"
    """What the pages of a TIFF are if it does not say: bands of one image, or slices that are an
    example each. auto: slices if the mask has as many or, without masks, if there are more than 16.
    """
    cache: Annotated[bool | int, WrapValidator(_switch_or_side), TRAINING_ONLY] = False
    """Keep the decoded training images in a file that runs share. true: at full size. A number:
    reduced to a short side of at most that many pixels.
    """
    cache_gb: Annotated[Annotated[float, Field(gt=0)] | None, MUTABLE_ON_RESUME] = None
    """The most disk space for what is fetched from buckets and unpacked from Parquet, in all runs
    on a machine together. null: half of the free space.
    """
    on_unreadable: Annotated[Literal["stop", "replace"], MUTABLE_ON_RESUME] = "stop"
    """What to do with an unreadable training image: stop the run, or replace it and count it."""

    @property
    def paths(self) -> list[Path]:
        """All folders and files of data."""
        return [self.path, *self.more_paths] if self.path else []

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.name and self.path:
            raise ValueError("dataset.name and dataset.path are both given; keep one")
        if self.more_paths and not self.path:
            raise ValueError("dataset.more_paths adds to dataset.path, so give that too")
        if self.folds and (self.fold or 0) >= self.folds:
            raise ValueError(f"dataset.fold counts from 0, so it should be below {self.folds}")
        return self


class ObjectFiles(DatasetSettings):
    """The keys of `dataset` that say how to read boxes, polygons and keypoints."""

    box_orientation: Literal["auto", "upright", "stored"] = "auto"
    """For an image with an EXIF orientation: whether its objects were drawn on it upright or as
    stored. auto refuses the data unless the width and height in the annotations decide it.
    """


class MaskFiles(DatasetSettings):
    """The keys of `dataset` that say how to read a mask's file."""

    colours: Annotated[tuple[tuple[Byte, Byte, Byte], ...], Alias("colors")] = ()
    """For colour masks: [red, green, blue] of each label, from 0."""
    mask_values: Literal["auto", "index", "grey", "alpha"] = "auto"
    """Where a mask file keeps its labels: in the pixels' values or palette indices, in the grey of
    the palette, or in alpha. auto looks at all masks.
    """
    mask_orientation: Literal["auto", "upright", "stored"] = "auto"
    """For an image with an EXIF orientation and a mask without: whether the mask matches the image
    upright or as stored. auto refuses the pair unless their sizes decide it.
    """


class MaskDataset(MaskFiles, ObjectFiles):
    """The keys of `dataset` for images with masks."""

    class_names: tuple[str, ...] = ()
    """The name of each label, from 0. []: the labels' numbers."""
    scale: Annotated[tuple[Positive, Positive], TRAINING_ONLY] = (0.8, 1.25)
    """[min, max] of the random factor by which training scales an image."""
    rotation: Annotated[float, Field(ge=0, le=180), TRAINING_ONLY] = 0.0
    """The largest random rotation in training, in degrees."""
    flip: Annotated[Literal["none", "horizontal", "both"], TRAINING_ONLY] = "horizontal"
    """Random flips: none; horizontal; or both, with quarter turns, for images that have no top."""
    colour_jitter: Annotated[Fraction, TRAINING_ONLY] = 0.2
    """Brightness, contrast and saturation vary by up to this fraction."""

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        if self.scale[0] > self.scale[1]:
            raise ValueError("scale should be [min, max], in that order")
        if not isinstance(self.cache, bool):
            raise ValueError("dataset.cache cannot reduce images that have masks; set it to true")
        for name in ("colours", "class_names"):
            if len(set(getattr(self, name))) < len(getattr(self, name)):
                raise ValueError(f"{name} gives two labels the same value")
        return self


class ModelSettings(Settings):
    """The keys of `model` that every experiment has, and the base of an experiment's `Settings`.

    Declare each key as a typed field with a default. The string under a field documents it, and
    the `config` command prints that as a comment:

        class MySettings(ModelSettings):
            width: int = 32
            "Channels of the first layer."

    The launcher builds the instance from the config, and the experiment reads it as
    `self.settings`. It is frozen. An unknown key or a value of the wrong type is reported as bad
    input before the run starts.

    Args:
        learning_rate: The base learning rate. Redeclare the field to change its default.
        image_shape: (height, width) or (height, width, channels) of the model's input, or None to
            infer it from the data.
    """

    learning_rate: Positive = 1e-3
    """The base learning rate, which trainer.schedule varies."""
    image_shape: ImageShape | FromData = None
    """[height, width, channels] of the model's input. null: inferred from the data."""


class Config(Settings):
    """A whole config. `dataset` and `model` are instances of the experiment's own classes."""

    dataset: Any
    model: Any
    trainer: TrainerSettings


class BoxDataset(ObjectFiles):
    """The keys of `dataset` for images with boxes."""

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

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if not 0.01 <= self.scale[0] <= self.scale[1] <= 16:
            raise ValueError("dataset.scale should be [min, max], in that order, within 0.01 to 16")
        return self
