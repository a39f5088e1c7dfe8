"""The `npz` format: images and labels as arrays in one NumPy archive."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.groups import is_group_title, with_groups
from launcher.dataflows.datasets.label_formats.arrays import Pair, from_arrays
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables.parsing import title_key
from launcher.dataflows.datasets.tables.sheet import (
    BY_NUMBER,
    FOLD_TITLES,
    SPLIT_TITLES,
    unknown_split,
)
from launcher.dataflows.examples import LABEL
from launcher.dataflows.formats.arrays import read_npz

IMAGE_WORDS = ("x", "images", "image", "imgs", "data")
LABEL_WORDS = ("y", "labels", "label", "targets")
_INDEX_WORDS = ("", "idx", "idxs", "ind", "inds", "index", "indices", "ids", "mask", "is")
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
    name = str(files[0] if len(files) == 1 else location.path)
    if len(files) > 1:
        by_split = location.by_split(files).items()
        pairs = {
            split: next(iter(_pairs(file, read_npz(file), location).values()))
            for split, (file,) in by_split
        }
        return from_arrays("an .npz file", name, pairs, location.dataset)
    arrays = read_npz(files[0])
    data = from_arrays("an .npz file", name, _pairs(files[0], arrays, location), location.dataset)
    return (
        _with_columns(data, files[0], arrays, location)
        if len(data.by_name) == 1 and data.train
        else data
    )


def _pairs(path: Path, arrays: dict[str, Array], location: Location) -> dict[str, Pair]:
    """Return the images and labels in a file, by split."""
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


def _with_columns(
    data: DatasetSplits, path: Path, arrays: dict[str, Array], location: Location
) -> DatasetSplits:
    """Apply the arrays of splits, folds and groups that a file has beside one array of images."""
    assert data.train is not None
    whole, count, dataset = data.train, len(data.train.image_source), location.dataset
    columns = {key: array.astype(str) for key, array in arrays.items() if array.shape == (count,)}
    for key in (key for key in columns if title_key(key) in FOLD_TITLES):
        folds = np.unique(arrays[key], return_inverse=True)[1][whole.rows]
        whole = dataclasses.replace(whole, folds=folds if folds.any() else None)
        location.ledger.use(path / key)
    parts = {split_names.TRAIN: whole}
    if said := _splits_of_rows(path, arrays, count, location):
        keys, where = said
        parts = {
            name: whole.take(np.flatnonzero(where[whole.rows] == name))
            for name in split_names.SPLITS
        }
        for name in (name for name in set(where.tolist()) - {""} if not parts[name]):
            raise InputError(f"{path}: no {name} image has a label. Correct {keys[0]}.")
        data = dataclasses.replace(data, split_note=f"split by its {' and '.join(keys)}")
        location.ledger.use(*(path / key for key in keys))
    splits: dict[str, Any] = {name: part or None for name, part in parts.items()}
    data = dataclasses.replace(data, **splits)
    rows = np.concatenate([split.rows for split in data.by_name.values()])
    groups = {
        key: cells[rows].tolist() for key, cells in columns.items() if is_group_title(key, dataset)
    }
    location.ledger.use(*(path / key for key in groups))
    return with_groups(data, groups, dataset, str(path))


def _splits_of_rows(
    path: Path, arrays: dict[str, Array], count: int, location: Location
) -> tuple[list[str], Array] | None:
    """Return the arrays that give the splits, and each row's split, which is empty if it has none.

    One array names each row's split. Or arrays such as train_idx list or mark a split's rows.
    """
    given = location.dataset.split_column
    for key in (
        key for key in arrays if title_key(key) in ([title_key(given)] if given else SPLIT_TITLES)
    ):
        cells, rows = np.unique(arrays[key].astype(str), return_inverse=True)
        if arrays[key].shape != (count,):
            raise InputError(f"{path}: {key} should have a split for each of the {count} images.")
        words = {
            cell: split_names.split_word(cell) or (BY_NUMBER.get(cell) if given else None)
            for cell in cells.tolist()
        }
        for cell in (cell for cell in words if not words[cell]):
            raise unknown_split(f"{path}: {key}", cell)
        meaning = split_names.resolve_split_names(words)
        return [key], np.array([meaning.get(cell, split_names.TRAIN) for cell in words])[rows]
    lists = split_names.resolve_split_names(
        {key: split_names.split_word(key) for key in arrays if _subject(key) in _INDEX_WORDS}
    )
    where = np.full(count, "" if split_names.TRAIN in lists.values() else split_names.TRAIN, "U5")
    for key in sorted(lists, key=lambda key: split_names.SPLITS.index(lists[key])):
        indices = arrays[key].ravel()
        is_mask = len(indices) == count and np.isin(indices, (0, 1)).all()
        if not (
            is_mask
            or (
                indices.dtype.kind in "iu"
                and len(indices)
                and 0 <= indices.min() <= indices.max() < count
            )
        ):
            raise InputError(f"{path}: {key} should list some of the rows 0 to {count - 1}.")
        where[indices.astype(bool) if is_mask else indices] = lists[key]
    return (list(lists), where) if lists else None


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
