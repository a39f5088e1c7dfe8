"""Checks arrays of images and labels, and makes splits of them, for IDX, npz and CIFAR-10."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from launcher.config.schema import DatasetSettings, Task
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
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
    if dataset.reader_version == 1:
        images = {split: _scaled_alone(array, name) for split, array in images.items()}
    else:
        images = _scaled(images, name, Decoding.of(dataset))
    given = {split: pair[1] for split, pair in pairs.items() if pair[1] is not None}
    task = dataset.task or _task_of(list(given.values()))
    are_rows = task != "single-label" and all(_are_rows(each, task) for each in given.values())
    convert = _as_rows if are_rows else _as_labels
    labels = {split: convert(array, len(images[split]), name) for split, array in given.items()}
    if "test" in images and "test" not in labels and "val" in labels:
        del images["test"]
    if are_rows and labels:
        return _with_rows(layout, name, images, labels, task)
    if any(column.dtype.kind == "U" for column in labels.values()):
        class_names = tuple(sorted({str(label) for column in labels.values() for label in column}))
        labels = {
            key: np.searchsorted(class_names, each.astype(str)) for key, each in labels.items()
        }
    else:
        class_names = numbered(max((int(each.max()) + 1 for each in labels.values()), default=0))
    splits = {key: Subset.whole(ArraySource(each), labels.get(key)) for key, each in images.items()}
    return DatasetSplits.of(layout, splits, class_names)


def _with_rows(
    layout: str, name: str, images: Mapping[str, Array], rows: Mapping[str, Array], task: Task
) -> DatasetSplits:
    width, *others = {each.shape[1] for each in rows.values()}
    dtype = np.uint8 if task == "multi-label" else np.float32
    if task == "multi-label" and not all(np.isin(each, (0, 1)).all() for each in rows.values()):
        raise InputError(f"{name}: for multi-label, the labels should be rows of 0 and 1.")
    if others:
        raise InputError(f"{name}: the splits differ in how many targets an image has.")
    splits = {
        split: Subset(
            ArraySource(array),
            np.arange(len(array)),
            rows[split].astype(dtype) if split in rows else None,
        )
        for split, array in images.items()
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


def _scaled(images: Mapping[str, Array], name: str, decoding: Decoding) -> dict[str, Array]:
    """Return the images of all splits as uint8: floats on one scale, and whole numbers on one."""
    scaled = {split: np.ascontiguousarray(array) for split, array in images.items()}
    for is_float in (False, True):
        alike = {key: each for key, each in scaled.items() if (each.dtype.kind == "f") == is_float}
        try:
            ends = alike and (decoding.pixel_range or _range(list(alike.values()), decoding))
        except ValueError as error:
            raise InputError(f"{name}: {error}.") from error
        for split, array in alike.items():
            if ends and (array.dtype != np.uint8 or ends != (0, 255)):
                scale = Decoding(pixel_range=ends)
                parts = np.array_split(array.ravel(), -(-array.size // _AT_ONCE))
                pixels = np.concatenate([scale.to_bytes(part, name) for part in parts])
                scaled[split] = pixels.reshape(array.shape)
                if pixels.max() <= 1 and array.any():
                    log.warning(
                        "%s: %s is black on the data's scale of %g to %g.", name, split, *ends
                    )
    return scaled


def _range(arrays: list[Array], decoding: Decoding) -> samples.Range:
    if arrays[0].dtype.kind == "f":
        return samples.float_range(map(samples.extent, arrays), decoding.bit_depth)
    ends = np.array([end for array in arrays for end in (array.min(), array.max())])
    depth = samples.least_depth(ends)
    if ends.max() == 1:
        return 0, 1
    is_deep = any(array.dtype.itemsize > 1 for array in arrays)
    return 0, 2 ** ((is_deep and decoding.bit_depth) or depth) - 1


def _scaled_alone(images: Array, name: str) -> Array:
    """Return one split's images as uint8, as dataset.reader_version 1 does."""
    high = images.max()
    if images.dtype != np.uint8 or high == 1:
        if not (images.min() >= 0 and high <= 255):
            raise InputError(f"{name}: pixels run from {images.min()} to {high}, and not to 255.")
        images = np.rint(images * 255.0 if high <= 1 else images).astype(np.uint8)
    return np.ascontiguousarray(images)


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
    if not is_number or not (labels.min() >= 0 and float(labels.max()) < _MOST_CLASSES):
        raise InputError(
            f"{name}: labels should be names, or whole numbers from 0 to {_MOST_CLASSES - 1:,}."
        )
    if (labels != labels.astype(np.int32)).any():
        raise InputError(
            f"{name}: labels should be names or whole numbers, but some are fractions."
        )
    return labels.astype(np.int32)
