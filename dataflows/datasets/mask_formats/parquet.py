"""The `parquet` format for masks: shards with a column of images and a column of masks."""

import numpy as np

from launcher.core.errors import InputError
from launcher.dataflows.datasets import split_names
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats import parquet
from launcher.dataflows.datasets.sources.mask_sources import PairedFiles
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import MASK


def detect(location: Location) -> bool:
    """Return whether the location has Parquet files with at least two columns of images."""
    return len(parquet.image_columns(location)) > 1


def open_splits(location: Location) -> DatasetSplits:
    """Pair the two columns. dataset.file_column and dataset.label_column may name them."""
    found, dataset = parquet.image_columns(location), location.dataset
    masks = [each for each in found if each == dataset.label_column] or list(
        filter(_names_masks, found)
    )
    images = [each for each in found if each not in masks and dataset.file_column in (None, each)]
    if len(images) != 1 or len(masks) != 1:
        raise InputError(
            f"{location.path}: has the image columns {', '.join(found)}. Name the images with "
            "dataset.file_column and the masks with dataset.label_column."
        )
    splits = {}
    for split, files in parquet.shards(location).items():
        pixels, labels = (parquet.open_source(location, files, each[0]) for each in (images, masks))
        splits[split] = Subset.whole(PairedFiles(pixels, labels, np.arange(len(pixels) + 1)), None)
    return DatasetSplits.of("Parquet shards with masks", splits)


def _names_masks(column: str) -> bool:
    return split_names.names_masks(column) or "seg" in column.lower()


FORMAT = DatasetFormat(
    name="parquet",
    target=MASK,
    expects="Parquet shards with a column of images and one of masks",
    detect=detect,
    open=open_splits,
    clues=r"\.parquet$",
)
