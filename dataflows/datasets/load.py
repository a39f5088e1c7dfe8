"""Turns the `dataset` section of a config into the splits that a run uses."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.arrays import Array, generator
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets import builtin, labels, wnids
from launcher.dataflows.datasets.opening import open_dataset
from launcher.dataflows.datasets.sources.box_sources import faults_of
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose, Subset, hold_out, limited
from launcher.dataflows.examples import BOXES, LABEL, MASK, TargetType

# The keys that say how to read the data and how to split it, beside dataset.name and dataset.path.
READING_KEYS = (
    *("format", "file_column", "label_column", "split_column", "group_column", "folds", "fold"),
    *("pixel_range", "bands", "tiff_pages"),
)


def load_dataset(
    dataset: DatasetSettings,
    target: TargetType,
    purpose: Purpose,
    instances: bool = False,
    class_order: Sequence[str] = (),
) -> DatasetSplits:
    """Return the splits that `purpose` needs, cut to dataset.limit_train and dataset.limit_val.

    Args:
        dataset: The config's `dataset` section.
        target: What each image must come with.
        purpose: Decides which splits are needed, and whether validation data is held out.
        instances: True for masks of instances, where the data also has masks of classes.
        class_order: The classes as a run has stored them. Numbered classes keep that order.
    """
    if purpose is Purpose.EVAL_EXTERNAL:
        dataset = dataset.replace(folds=None, fold=None, group_column=None)
    wants_folds = dataset.folds is not None or dataset.fold is not None
    with_train = wants_folds or purpose in (Purpose.TRAIN, Purpose.EVAL_TRAIN)
    data = _in_order(whole_dataset(dataset, target, with_train, instances), class_order)
    if data.val is not None and _is_incomplete_ilsvrc12(data, data.val):
        log.warning("Found %s validation images; ILSVRC12 has 50,000.", f"{len(data.val):,}")
    if data.unused:
        lines = [f"{path}: {reason}" for path, reason in data.unused.items()]
        log.warning("These are not used:%s", listing(lines, 8))
    data = _for_purpose(_with_validation(data, dataset, purpose), dataset, purpose)
    for fault, places in faults_of(data).items() if target is BOXES else ():
        log.warning("%s %s:%s", f"{len(places):,}", fault, listing(places, 5))
    return data


def whole_dataset(
    dataset: DatasetSettings, target: TargetType, with_train: bool = True, instances: bool = False
) -> DatasetSplits:
    """Return the data of dataset.path or dataset.name, with nothing held out and no limit."""
    if dataset.format and not dataset.path:
        raise InputError(
            f"dataset.format: is {dataset.format}, but built-in data has no format. Give a path "
            "with --data, or set dataset.format=null."
        )
    if target is not LABEL and (dataset.name or "synthetic") != "synthetic":
        raise InputError(
            f"dataset.name: {dataset.name} has no {target.plural}. Use synthetic, or give a folder "
            "with --data."
        )
    if target is not LABEL and dataset.task:
        raise InputError(f"dataset.task is for labels, and not for {target.plural}. Leave it out.")
    if dataset.path:
        data = open_dataset(dataset.path, target, dataset, with_train, instances)
    elif target is LABEL:
        data = builtin.open_builtin(dataset.name or "photos")
    else:
        data = builtin.synthetic_shapes() if target is MASK else builtin.synthetic_boxes()
    if dataset.task and dataset.task != data.task:
        source = str(dataset.path or data.layout)
        return labels.with_task(data, dataset.task, dataset.label_separator, source)
    return data


def _in_order(data: DatasetSplits, order: Sequence[str]) -> DatasetSplits:
    """Relabel numbered classes before a share is held out, as that depends on their order."""
    columns = [split.labels for split in data.by_name.values() if split.labels is not None]
    is_numbered = all(name.isdecimal() for name in (*order, *data.class_names))
    if not (order and columns and is_numbered and data.task == "single-label"):
        return data
    names = data.class_names + data.test_only_classes
    used = [names[label] for label in np.unique(np.concatenate(columns))]
    are_same = {name.lstrip("0") for name in used} == {name.lstrip("0") for name in order}
    return data.relabelled(order) if are_same else data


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
        is_held, what = in_fold(train, dataset)
        if data.val is not None and data.val is not data.test:
            what += ", the data's validation split " + ("unused" if data.test else "as test")
    elif data.val is None:
        is_held = held_out(train, dataset.train_val_split)
        whole = "" if train.groups is None else " of the groups"
        what = f"{dataset.train_val_split:.0%}{whole} held out"
    else:
        return data
    return dataclasses.replace(
        data,
        split_note=what,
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


def held_out(train: Subset, fraction: float) -> Array:
    """Return whether each example is held out. Groups are held out whole."""
    units, strata = _units(train)
    is_held = np.zeros(units.max() + 1, bool)
    is_held[hold_out(len(is_held), fraction, strata)[1]] = True
    return is_held[units]


def in_fold(train: Subset, dataset: DatasetSettings) -> tuple[Array, str]:
    """Return whether each example is in the fold that validates, and that fold in words."""
    fold, whose = dataset.fold or 0, ""
    published = np.zeros(0) if train.folds is None else np.unique(train.folds)
    if train.folds is not None and dataset.folds in (None, len(published)):
        count, folds, whose = len(published), np.searchsorted(published, train.folds), "the data's "
        if train.groups is not None and _spans(train.groups, folds):
            raise InputError(
                "dataset.group_column: some groups lie in several of the data's folds. Put each "
                f"group in one fold, or set dataset.folds to a number other than {count}."
            )
    elif dataset.folds:
        if len(published):
            log.warning("The data's own %d folds are not used: see dataset.folds.", len(published))
        count, folds = dataset.folds, _folds(train, dataset.folds)
    else:
        raise InputError("dataset.fold is set, but the data has no folds. Set dataset.folds too.")
    if fold >= count:
        raise InputError(f"dataset.fold is {fold}, but the data's folds are 0 to {count - 1}.")
    return folds == fold, f"fold {fold} of {whose}0 to {count - 1} held out"


def _units(split: Subset) -> tuple[Array, Array | None]:
    """Return the number of each example's group, and the class of each group's first example."""
    strata = split.labels
    if strata is not None and strata.ndim > 1:
        strata = np.unique(strata, axis=0, return_inverse=True)[1].ravel()
    if split.groups is None:
        return np.arange(len(split)), strata
    _, first, units = np.unique(split.groups, return_index=True, return_inverse=True)
    return units, None if strata is None else strata[first]


def _folds(split: Subset, count: int) -> Array:
    """Deal out the groups class by class, the largest first, each to the smallest fold."""
    units, strata = _units(split)
    sizes = np.bincount(units)
    if len(sizes) < count:
        kind = "examples" if split.groups is None else "groups"
        raise InputError(f"dataset.folds is {count}, but there are only {len(sizes)} {kind}.")
    order = generator("folds").permutation(len(sizes))
    order = order[np.lexsort((-sizes[order], order * 0 if strata is None else strata[order]))]
    totals, folds = [0] * count, np.zeros(len(sizes), np.int32)
    for unit, size in zip(order.tolist(), sizes[order].tolist()):
        folds[unit] = smallest = totals.index(min(totals))
        totals[smallest] += size
    return folds[units]


def _spans(groups: Array, folds: Array) -> bool:
    return len(set(zip(groups.tolist(), folds.tolist()))) > len(set(groups.tolist()))
