"""The `npz` format: images and labels as arrays in one NumPy archive."""

import re
from pathlib import Path

from launcher.core.errors import InputError
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats.arrays import Pair, from_arrays
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import LABEL
from launcher.dataflows.formats.arrays import read_npz

IMAGE_WORDS = ("x", "images", "image", "imgs", "data")
LABEL_WORDS = ("y", "labels", "label", "targets")
_SPLIT_WORDS = "train(ing)?|eval|val(id(ation)?)?|test(ing)?|dev|set"


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, one .npz file, or one for each split.

    The guess leaves a folder that also holds images or other folders to `folders`.
    """
    files = npz_files(location)
    if len(files) > 1:
        by_split = location.by_split(files)
        if "" in by_split or len(by_split) < len(files):
            return False
    if files and location.guessing and location.path.is_dir():
        return len(location.files) == len(walk.entries(location.path))
    return bool(files)


def open_splits(location: Location) -> DatasetSplits:
    """Read arrays named like x_train and y_test, train_images and val_labels, or images."""
    files = npz_files(location)
    location.ledger.use(*files)
    if len(files) == 1:
        pairs = _pairs(files[0], location)
    else:
        by_split = location.by_split(files).items()
        pairs = {split: next(iter(_pairs(file, location).values())) for split, (file,) in by_split}
    name = str(files[0] if len(files) == 1 else location.path)
    return from_arrays("an .npz file", name, pairs, location.dataset)


def _pairs(path: Path, location: Location) -> dict[str, Pair]:
    """Return the images and labels in a file, by split."""
    arrays = read_npz(path)
    splits = split_names.resolve_split_names({key: split_names.split_word(key) for key in arrays})

    def find(words: tuple[str, ...], split: str) -> str | None:
        keys = [key for key in arrays if splits.get(key, "") == split]
        keys = [key for key in keys if split or not split_names.split_word(key)]
        return next((key for word in words for key in keys if _subject(key) == word), None)

    chosen: dict[str, tuple[str, str | None]] = {}
    for split in (*split_names.SPLITS, ""):
        if images := find(IMAGE_WORDS, split):
            chosen.setdefault(split or split_names.TRAIN, (images, find(LABEL_WORDS, split)))
    if not chosen:
        if len(arrays) != 1 and set(arrays) != {"arr_0", "arr_1"}:
            raise InputError(
                f"{path}: has the arrays {', '.join(arrays) or '(none)'}. Name them x_train, "
                "y_train, x_val and y_val, or images and labels."
            )
        chosen[split_names.TRAIN] = min(arrays), "arr_1" if len(arrays) > 1 else None
    for key in set(arrays) - {key for pair in chosen.values() for key in pair}:
        location.ledger.leave(path / key, "this array is neither images nor labels, by its name")
    return {
        split: (arrays[images], arrays[labels] if labels else None)
        for split, (images, labels) in chosen.items()
    }


def _subject(key: str) -> str:
    """Return the word beside the split in an array's name: x for X_train and for trainx."""
    words = re.findall("[a-z0-9]+", re.sub(_SPLIT_WORDS, "_", key.lower()))
    telling = [word for word in words if word not in ("data", "images")]  # y_train_data
    return "_".join(telling or words[-1:])


def npz_files(location: Location) -> list[Path]:
    """Return the location's .npz files."""
    return [file for file in location.files if file.name.lower().endswith(".npz")]


FORMAT = DatasetFormat(
    name="npz",
    target=LABEL,
    expects="one .npz file, or one for each split",
    detect=detect,
    open=open_splits,
    clues=r"\.(npz|npy|h5|hdf5|pkl)$",
)
