"""`npz`: one file, whose arrays have a few exact names."""

import dataclasses

import numpy as np

from launcher.core.arrays import Array
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.label_formats import npz
from launcher.dataflows.datasets.label_formats.arrays import Pair, from_arrays
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.version_1.location import TRAIN_NAMES, VAL_NAMES
from launcher.dataflows.formats.arrays import read_npz


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, exactly one .npz file."""
    return len(npz.npz_files(location)) == 1 and npz.detect(location)


def open_dataset(location: Location) -> DatasetSplits:
    """Read arrays named like x_train and y_test, train_images and val_labels, or images."""
    (path,) = npz.npz_files(location)
    arrays = {name.lower(): array for name, array in read_npz(path).items()}

    def find(words: tuple[str, ...], splits: tuple[str, ...]) -> Array | None:
        names = (
            f"{first}_{second}".strip("_")
            for split in splits
            for word in words
            for first, second in ((word, split), (split, word))
        )
        return next((arrays[name] for name in names if name in arrays), None)

    pairs: dict[str, Pair] = {}
    for split, spellings in (("train", (*TRAIN_NAMES, "")), ("val", VAL_NAMES)):
        if (images := find(npz.IMAGE_WORDS, spellings)) is not None:
            pairs[split] = images, find(npz.LABEL_WORDS, spellings)
    unnamed = {
        "train": (
            next(iter(arrays.values()), np.zeros(0)),
            arrays.get("arr_1") if len(arrays) > 1 else None,
        )
    }
    return from_arrays("an .npz file", str(path), pairs or unnamed, location.dataset)


FORMAT = dataclasses.replace(npz.FORMAT, detect=detect, open=open_dataset)
