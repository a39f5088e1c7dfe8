"""Turns the `dataset` section of a config into the splits that a run uses."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from launcher.config.schema import DatasetSettings, MaskDataset
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows.boxes.settings import BoxDataset
from launcher.dataflows.datasets import builtin, labels, opening, registry, wnids
from launcher.dataflows.datasets.box_formats.opening import open_boxes
from launcher.dataflows.datasets.locating import has_masks
from launcher.dataflows.datasets.sources.box_sources import faults_of
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose, Subset, limited
from launcher.dataflows.datasets.splitting import folds, names
from launcher.dataflows.targets import BOXES, MASK, TargetType

# The keys that say how to read the data and how to split it, beside dataset.name and dataset.path.
READING_KEYS = (
    *("format", "file_column", "label_column", "split_column", "group_column", "folds", "fold"),
    *("pixel_range", "bands", "tiff_pages", "reader_version"),
)

Settings = TypeVar("Settings", bound=DatasetSettings)


def load_images(dataset: DatasetSettings, purpose: Purpose) -> DatasetSplits:
    """Open images, with their labels if they have any.

    Args:
        dataset: The config's `dataset` section.
        purpose: Decides which splits are needed, and whether validation data is held out.

    Returns:
        The splits for that purpose, cut to `dataset.limit_train` and `dataset.limit_val`.
    """

    def open_images(dataset: DatasetSettings, with_train: bool) -> DatasetSplits:
        if dataset.path:
            data = opening.open_path(dataset.path, with_train, dataset)
        else:
            data = builtin.open_builtin(dataset.name or "photos")
        if dataset.task and dataset.task != data.task:
            source = str(dataset.path or data.layout)
            data = labels.with_task(data, dataset.task, dataset.label_separator, source)
        if data.val is not None and _is_incomplete_ilsvrc12(data, data.val):
            log.warning("Found %s validation images; ILSVRC12 has 50,000.", f"{len(data.val):,}")
        return data

    return _load(dataset, purpose, open_images)


def load_masks(dataset: MaskDataset, purpose: Purpose, instances: bool) -> DatasetSplits:
    """Open images with their masks.

    Args:
        dataset: The config's `dataset` section.
        purpose: Decides which splits are needed, and whether validation data is held out.
        instances: True for masks of instances, where the data also has masks of classes.

    Returns:
        The splits for that purpose. The image source of each is an `AnnotatedSource`.
    """
    _check_keys_for(MASK, dataset)

    def open_masks(dataset: MaskDataset, with_train: bool) -> DatasetSplits:
        if not dataset.path:
            return builtin.synthetic_shapes()
        return opening.open_annotated(dataset.path, instances, dataset)

    return _load(dataset, purpose, open_masks)


def load_boxes(dataset: BoxDataset, purpose: Purpose) -> DatasetSplits:
    """Open images with their boxes, and warn of the faults that their annotations have.

    Args:
        dataset: The config's `dataset` section.
        purpose: Decides which splits are needed, and whether validation data is held out.

    Returns:
        The splits for that purpose. The image source of each is a `BoxSource`.
    """
    _check_keys_for(BOXES, dataset)
    data = _load(dataset, purpose, _open_boxes)
    for fault, places in faults_of(data).items():
        log.warning("%s %s:%s", f"{len(places):,}", fault, listing(places, 5))
    return data


def _open_boxes(dataset: BoxDataset, with_train: bool) -> DatasetSplits:
    if not dataset.path:
        return builtin.synthetic_boxes()
    return open_boxes(dataset.path, with_train, dataset)


def _check_keys_for(target: TargetType, dataset: DatasetSettings) -> None:
    if (dataset.name or "synthetic") != "synthetic":
        raise InputError(
            f"dataset.name: {dataset.name} has no {target.plural}. Use synthetic, or give a folder "
            "with --data."
        )
    if dataset.task:
        raise InputError(f"dataset.task is for labels, and not for {target.plural}. Leave it out.")


def load_whole(dataset: MaskDataset | BoxDataset) -> DatasetSplits:
    """Open data of any format for `check-data`, with nothing held out and no limit applied."""
    if not (dataset.name or dataset.path):
        raise InputError("Give the data to check: check-data PATH.")
    _check_format_has_path(dataset)
    if isinstance(dataset, BoxDataset):
        _check_keys_for(BOXES, dataset)
        return _open_boxes(dataset, True)
    if not dataset.path:
        return builtin.open_builtin(str(dataset.name))
    targets = (
        {entry.target for entry in registry.formats_named(dataset.format)} - {BOXES}
        if dataset.format
        else set()
    )
    if targets == {MASK} or (len(targets) != 1 and not dataset.task and has_masks(dataset.path)):
        return opening.open_annotated(dataset.path, False, dataset)
    return opening.open_path(dataset.path, True, dataset)


def _load(
    dataset: Settings, purpose: Purpose, open_data: Callable[[Settings, bool], DatasetSplits]
) -> DatasetSplits:
    _check_format_has_path(dataset)
    if purpose is Purpose.EVAL_EXTERNAL:
        dataset = dataset.replace(folds=None, fold=None, group_column=None)
    wants_folds = dataset.folds is not None or dataset.fold is not None
    with_train = wants_folds or purpose in (Purpose.TRAIN, Purpose.EVAL_TRAIN)
    if purpose is Purpose.EVAL_EXTERNAL and dataset.reader_version == 1:
        data = _other_data_of_an_old_run(dataset, open_data)
    else:
        data = open_data(dataset, with_train)
    if data.unused:
        lines = [f"{path}: {reason}" for path, reason in data.unused.items()]
        log.warning("These are not used:%s", listing(lines, 8))
    if purpose is Purpose.TEST and data.test is None and dataset.reader_version == 1:
        data = _with_test_split(
            open_data(dataset, True), open_data(dataset.replace(reader_version=2), True)
        )
    return _for_purpose(_with_validation(data, dataset, purpose), dataset, purpose)


def _other_data_of_an_old_run(
    dataset: Settings, open_data: Callable[[Settings, bool], DatasetSplits]
) -> DatasetSplits:
    """Read data as the run's own was read, unless that finds no classes or clearly wrong ones."""
    today = dataset.replace(reader_version=2)
    try:
        old = open_data(dataset, False)
    except InputError:
        return open_data(today, False)
    are_wrong = all(names.split_word(name) or names.is_part(name) for name in old.class_names)
    if (are_wrong or "Caffe" in old.layout) and not isinstance(dataset, MaskDataset):
        with contextlib.suppress(InputError):
            new = open_data(today, False)
            is_same_split = old.class_names or len(new.splits[-1]) == len(old.splits[-1])
            if new.class_names and new.task == old.task and is_same_split:
                return new
    return old


def _with_test_split(old: DatasetSplits, new: DatasetSplits) -> DatasetSplits:
    """Return the data with the test split that 0.1.0 did not read, if it did not train on it."""
    return new if len(old.train or ()) == len(new.train or ()) else old


def _check_format_has_path(dataset: DatasetSettings) -> None:
    if dataset.format and not dataset.path:
        raise InputError(
            f"dataset.format: is {dataset.format}, but built-in data has no format. Give a path "
            "with --data, or set dataset.format=null."
        )


def _is_incomplete_ilsvrc12(data: DatasetSplits, val: Subset) -> bool:
    return data.class_names == wnids.all_wnids() and len(val) != wnids.VALIDATION_IMAGES


def _with_validation(
    data: DatasetSplits, dataset: DatasetSettings, purpose: Purpose
) -> DatasetSplits:
    """Take the validation split out of the training split: a fold, or a share if it has none."""
    train = data.train
    if train is None:
        return data
    if purpose is Purpose.EVAL_EXTERNAL:
        if data.val is None and _is_incomplete_ilsvrc12(data, train):
            log.warning("Found %s images; ILSVRC12's validation set has 50,000.", f"{len(train):,}")
        return dataclasses.replace(data, val=data.val or train)
    if dataset.group_column and train.groups is None:
        raise InputError(
            f"dataset.group_column: no table of {dataset.path or data.layout} has the column "
            f"{dataset.group_column}. Put one beside the images, with a column of their files."
        )
    has_own_folds = train.folds is not None and (data.val is None or data.val is data.test)
    if dataset.folds or dataset.fold is not None or has_own_folds:
        is_held, what = folds.in_fold(train, dataset)
        if data.val is not None and data.val is not data.test:
            what += ", the data's validation split " + ("unused" if data.test else "as test")
    elif data.val is None:
        is_held = folds.held_out(train, dataset.train_val_split)
        whole = "" if train.groups is None else " of the groups"
        what = f"{dataset.train_val_split:.0%}{whole} held out"
    else:
        return data
    return dataclasses.replace(
        data,
        layout=f"{data.layout.partition(', validation in')[0]}, {what}",
        train=train.take(np.flatnonzero(~is_held)),
        val=train.take(np.flatnonzero(is_held)) or None,
        test=data.test or data.val,
    )


def _for_purpose(data: DatasetSplits, dataset: DatasetSettings, purpose: Purpose) -> DatasetSplits:
    source = dataset.path or data.layout
    if data.train is None and purpose in (Purpose.TRAIN, Purpose.EVAL_TRAIN):
        raise InputError(
            f"{source}: has validation data only. Add a training split or, to train on those "
            "images, give their own folder with --data."
        )
    train, val = _limited(data.train, dataset.limit_train), data.val
    if purpose is Purpose.TRAIN:
        val = _limited(val, dataset.limit_val)
        return dataclasses.replace(
            data, train=train, val=val, test=val if data.test is data.val else data.test
        )
    if purpose is Purpose.TEST:
        if data.test is None:
            raise InputError(
                f"--split test: {source} has no test split with labels. Use train or val."
            )
        data = dataclasses.replace(data, val=None).with_validation()
    val = train if purpose is Purpose.EVAL_TRAIN else data.val
    if val is None:
        raise InputError(
            f"{source}: has no validation split, and dataset.train_val_split holds nothing out."
        )
    return dataclasses.replace(data, train=None, val=_limited(val, dataset.limit_val), test=None)


def _limited(split: Subset | None, limit: int | None) -> Subset | None:
    return None if split is None else split.take(limited(len(split), limit))
