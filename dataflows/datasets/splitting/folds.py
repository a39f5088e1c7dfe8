"""Takes validation examples from the training split: a held-out share, or one of k folds."""

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.arrays import Array, generator
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.datasets.splits import Subset, hold_out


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
            log.warning("Some groups of dataset.group_column lie in several of the data's folds.")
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
