"""Checks arrays of images and labels, and makes splits of them, for IDX, npz and CIFAR-10."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from launcher.config.schema import DatasetSettings, Task
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows import questions
from launcher.dataflows.datasets.splits import ArraySource, DatasetSplits, Subset, numbered
from launcher.dataflows.formats import samples
from launcher.dataflows.formats.samples import Decoding

_MOST_CLASSES = 1 << 20
_MOST_BANDS = 16  # a longer last axis is a width, if the second could be the channels
_AT_ONCE = 1 << 22  # samples that are scaled at a time

Pair = tuple[Array, Array | None]  # images and labels


def from_arrays(
    layout: str, name: str, pairs: Mapping[str, Pair], dataset: DatasetSettings | None = None
) -> DatasetSplits:
    """Return the splits of some images and labels. Errors start with `name`."""
    dataset = dataset or DatasetSettings()
    images = {split: _as_images(pair[0], name) for split, pair in pairs.items()}
    scale = _scale_of(list(images.values()), name, Decoding.of(dataset))
    images = _scaled(images, name, scale, is_given=bool(dataset.bit_depth or dataset.pixel_range))
    sources = {split: ArraySource(array, scale=scale) for split, array in images.items()}
    given = {split: pair[1] for split, pair in pairs.items() if pair[1] is not None}
    task = dataset.task or _task_of(list(given.values()))
    are_rows = task != "single-label" and all(_are_rows(each, task) for each in given.values())
    convert = _as_rows if are_rows else _as_labels
    labels = {split: convert(array, len(images[split]), name) for split, array in given.items()}
    if "test" in images and "test" not in labels and "val" in labels:
        del sources["test"]
    if are_rows and labels:
        return _with_rows(layout, name, sources, labels, task)
    if any(column.dtype.kind == "U" for column in labels.values()):
        class_names = tuple(sorted({str(label) for column in labels.values() for label in column}))
        labels = {
            key: np.searchsorted(class_names, each.astype(str)) for key, each in labels.items()
        }
    else:
        class_names = numbered(max((int(each.max()) + 1 for each in labels.values()), default=0))
    splits = {key: Subset.whole(each, labels.get(key)) for key, each in sources.items()}
    for key in (key for key in splits if key in labels and (labels[key] == -1).any()):
        log.info(
            "%s: %d %s images with the label -1 are left out.", name, (labels[key] == -1).sum(), key
        )
        splits[key] = splits[key].take(np.flatnonzero(labels[key] >= 0))
    return DatasetSplits.of(layout, splits, class_names)


def _with_rows(
    layout: str,
    name: str,
    sources: Mapping[str, ArraySource],
    rows: Mapping[str, Array],
    task: Task,
) -> DatasetSplits:
    width, *others = {each.shape[1] for each in rows.values()}
    dtype = np.uint8 if task == "multi-label" else np.float32
    if task == "multi-label" and not all(np.isin(each, (0, 1)).all() for each in rows.values()):
        raise InputError(f"{name}: for multi-label, the labels should be rows of 0 and 1.")
    if others:
        raise InputError(f"{name}: the splits differ in how many targets an image has.")
    splits = {
        split: Subset(
            each, np.arange(len(each)), rows[split].astype(dtype) if split in rows else None
        )
        for split, each in sources.items()
    }
    names = ("value",) if task == "regression" and width == 1 else numbered(width)
    return dataclasses.replace(DatasetSplits.of(layout, splits, names), task=task)


def _task_of(columns: list[Array]) -> Task:
    numbers = [array for array in columns if array.dtype.kind in "buif"]
    for array in numbers:
        is_binary = array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all()
        if is_binary and (array.sum(1) != 1).any():
            return "multi-label"
        if array.dtype.kind == "f" and (array != np.rint(array)).any():
            return "regression"
    return "single-label"


def _are_rows(array: Array, task: Task) -> bool:
    return array.dtype.kind in "buif" and (
        task == "regression" or array.shape[1:] not in ((), (1,))
    )


def _as_rows(array: Array, count: int, name: str) -> Array:
    if array.ndim > 2 or array.shape[:1] != (count,) or not np.isfinite(array).all():
        raise InputError(
            f"{name}: {count} images need a finite number or a row of them each, but the labels "
            f"have shape {list(array.shape)}."
        )
    return array.reshape(count, -1)


def _as_images(array: Array, name: str) -> Array:
    images = array[..., None] if array.ndim == 3 else array
    if images.ndim != 4 or not images.size or images.dtype.kind not in "buif":
        raise InputError(
            f"{name}: images should be numbers of shape [count, height, width] or [count, height, "
            f"width, bands], but are {array.dtype} of shape {list(array.shape)}."
        )
    _, first, _, last = images.shape
    is_channels_first = first in (1, 3) or first <= _MOST_BANDS < last
    return images.transpose(0, 2, 3, 1) if is_channels_first and last not in (1, 3) else images


def _scale_of(arrays: list[Array], name: str, given: Decoding) -> Decoding:
    """Return one range for all floats and one depth for all whole numbers, unless given."""
    floats = [array for array in arrays if array.dtype.kind == "f"]
    whole = [array for array in arrays if _is_deep(array) and array.dtype.kind != "f"]
    depth, ends = given.bit_depth, given.pixel_range
    try:
        if floats and not ends:
            ends = samples.float_range(map(samples.extent, floats), depth)
        if whole and not given.range_of_whole_numbers:
            needed = max(map(samples.least_depth, whole))
            depth = depth or (needed if needed > 8 or floats else None)
    except ValueError as error:
        raise InputError(f"{name}: {error}.") from error
    return Decoding(depth, ends)


def _scaled(
    images: Mapping[str, Array], name: str, scale: Decoding, is_given: bool
) -> dict[str, Array]:
    """Return the images of all splits as uint8. Only 0 and 1 are black and white."""
    whole = [array for array in images.values() if array.dtype.kind != "f"]
    is_binary = (
        max((array.max() for array in whole), default=0) == 1 and not scale.range_of_whole_numbers
    )
    scaled = {}
    for split, array in images.items():
        if is_binary and array.dtype.kind != "f":
            pixels = array.astype(np.uint8) * np.uint8(255)
        elif _is_deep(array):
            parts = np.array_split(array.ravel(), -(-array.size // _AT_ONCE))
            pixels = np.concatenate([scale.to_bytes(part, name) for part in parts])
            if pixels.max() <= 1 and array.any() and not is_given:
                questions.ask(
                    f"{name}: {split} is black on the scale of the data as a whole. Save all "
                    "splits on one scale, or set dataset.pixel_range or dataset.bit_depth."
                )
        else:
            pixels = array.astype(np.uint8, copy=False)
        scaled[split] = np.ascontiguousarray(pixels.reshape(array.shape))
    return scaled


def _is_deep(array: Array) -> bool:
    return array.dtype not in (np.uint8, np.bool_)


def _as_labels(array: Array, count: int, name: str) -> Array:
    labels = array[:, 0] if array.shape[1:] == (1,) else array
    is_number = labels.dtype.kind in "buif"
    if (
        is_number
        and labels.ndim == 2
        and labels.size
        and np.isin(labels, (0, 1)).all()
        and (labels.sum(1) == 1).all()
    ):
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise InputError(
            f"{name}: {count} images need one label each, but the labels have shape "
            f"{list(array.shape)}."
        )
    if labels.dtype.kind in "SU":
        return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
    lowest = 0 if set(np.unique(labels).tolist()) == {-1, 1} else -1  # which marks no label
    if not is_number or not (labels.min() >= lowest and float(labels.max()) < _MOST_CLASSES):
        raise InputError(
            f"{name}: labels should be names, or whole numbers from 0 to {_MOST_CLASSES - 1:,}."
        )
    if (labels != labels.astype(np.int32)).any():
        raise InputError(
            f"{name}: labels should be names or whole numbers, but some are fractions."
        )
    return labels.astype(np.int32)
