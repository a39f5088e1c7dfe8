"""Decides which examples train and which validate, so that none leaks from one to the other."""

import re
from collections.abc import Mapping

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.arrays import Array, generator
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.datasets import checksums
from launcher.dataflows.datasets.split_names import SPLITS, TEST, TRAIN, VAL
from launcher.dataflows.datasets.splits import DatasetSplits, Subset, hold_out

# An example's side. The first three are the places in SPLITS.
TRAINS, VALIDATES, TESTS, UNUSED = range(4)
# The keys of `dataset` that decide the sides.
SPLITTING_KEYS = (
    *("train_val_split", "watch_test", "prevent_leaks", "folds", "fold", "group_column"),
    "split_column",
)

# Up to this much data is decoded to find copies. In more, only equal files are copies.
_DECODED_IMAGES, _DECODED_BYTES = 10_000, 1 << 30
_ROBOFLOW = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")

BySplit = Mapping[str, Array]  # a value for each example of each published split


def divide(
    data: DatasetSplits, dataset: DatasetSettings, images: BySplit, kept: BySplit | None = None
) -> tuple[dict[str, Array], str]:
    """Return the side of each published example, and where validation comes from, for the log.

    Args:
        data: The splits as they are published.
        dataset: The config's `dataset` section.
        images: The checksum of each image. Without them, no copies are looked for.
        kept: The side that each example has had in a run so far, or -1. It never gets another.
    """
    splits = data.by_name
    sides = {name: np.full(len(splits[name]), SPLITS.index(name), np.int8) for name in splits}
    if (train := data.train) is None:
        return sides, data.split_note
    if dataset.group_column and train.groups is None:
        raise InputError(
            f"dataset.group_column: no table of {dataset.path or data.layout} has the column "
            f"{dataset.group_column}. Put one beside the images, with a column of their files."
        )
    related = _related(data, dataset, images) if dataset.prevent_leaks and images else {}
    if kept and related:  # What the run has learnt from stays, and a new relative is not scored.
        trained = related[TRAIN][kept[TRAIN] == TRAINS]
        for name in sides.keys() - {TRAIN}:
            sides[name][
                (kept[name] != VALIDATES) & (kept[name] != TESTS) & np.isin(related[name], trained)
            ] = UNUSED
    _leave_out_leaks(data, sides, related)
    indices, note = np.flatnonzero(sides[TRAIN] == TRAINS), data.split_note
    was_divided = bool(kept and VALIDATES in kept[TRAIN] and VALIDATES not in kept.get(VAL, ()))
    if was_divided or _is_divided(data, dataset):
        units = _units(train, related.get(TRAIN))
        is_held, note = _held(data, dataset, train.take(indices), units[indices])
        sides[TRAIN][indices[is_held]] = VALIDATES
        if kept:  # A new example joins its group.
            for side in (VALIDATES, TRAINS):
                joins = np.isin(units, units[kept[TRAIN] == side]) & (sides[TRAIN] != UNUSED)
                sides[TRAIN][joins] = side
            sides[TRAIN][(kept[TRAIN] == VALIDATES) & (sides[TRAIN] == TRAINS)] = VALIDATES
        if VAL in sides:
            sides[VAL][sides[VAL] == VALIDATES] = UNUSED if TEST in sides else TESTS
            note += ", the data's validation split " + ("unused" if TEST in sides else "as test")
    elif VAL not in sides:
        note = "all of it trains, and the test split is watched (dataset.watch_test)"
    for name, before in kept.items() if kept else ():
        sides[name][(before >= 0) & (before != sides[name])] = UNUSED
    _leave_out_leaks(data, sides, related)
    return sides, note


def _is_divided(data: DatasetSplits, dataset: DatasetSettings) -> bool:
    """Return whether validation is taken out of the training split."""
    assert data.train is not None
    if dataset.folds or dataset.fold is not None:
        return True
    is_watched = dataset.watch_test and data.test is not None and data.train.folds is None
    return data.val is None and not is_watched


def _held(
    data: DatasetSplits, dataset: DatasetSettings, train: Subset, units: Array
) -> tuple[Array, str]:
    """Return whether each example validates, as part of a fold or a share, and that in words."""
    _, first, units = np.unique(units, return_index=True, return_inverse=True)
    strata = train.labels
    if strata is not None and strata.ndim > 1:
        strata = np.unique(strata, axis=0, return_inverse=True)[1].ravel()
    strata = None if strata is None else strata[first]
    is_grouped = len(first) < len(train)
    if is_grouped and len(first) == 1 and dataset.train_val_split and dataset.prevent_leaks:
        raise InputError(
            f"{dataset.path}: all of its examples are one group, so none can be held out. Add a "
            "validation split, or set dataset.train_val_split=0 or dataset.prevent_leaks=false."
        )
    if is_grouped:
        has_groups = train.groups is not None and len(np.unique(train.groups)) < len(train)
        log.info(
            "The %s training examples form %s groups, by %s. Each stays on one side (dataset.%s).",
            *(f"{len(train):,}", f"{len(first):,}"),
            data.grouped_by or "file" if has_groups else "copies of an image",
            "group_column" if dataset.group_column else "prevent_leaks",
        )
    if dataset.folds or dataset.fold is not None or train.folds is not None:
        return _in_fold(train, dataset, units, strata)
    is_held = np.zeros(len(first), bool)
    is_held[hold_out(len(first), dataset.train_val_split, strata)[1]] = True
    whole = f" of the groups ({is_held.sum():,} of {len(first):,})" * is_grouped
    return is_held[units], f"{dataset.train_val_split:.0%}{whole} held out"


def _in_fold(
    train: Subset, dataset: DatasetSettings, units: Array, strata: Array | None
) -> tuple[Array, str]:
    fold, whose = dataset.fold or 0, ""
    published = np.zeros(0) if train.folds is None else np.unique(train.folds)
    if train.folds is not None and dataset.folds in (None, len(published)):
        count, folds, whose = len(published), np.searchsorted(published, train.folds), "the data's "
        if dataset.group_column and train.groups is not None and _spans(train.groups, folds):
            raise InputError(
                "dataset.group_column: some groups lie in several of the data's folds. Put each "
                f"group in one fold, or set dataset.folds to a number other than {count}."
            )
    elif dataset.folds:
        if len(published):
            log.warning("The data's own %d folds are not used: see dataset.folds.", len(published))
        count, folds = dataset.folds, _deal(units, strata, dataset.folds)
    else:
        raise InputError("dataset.fold is set, but the data has no folds. Set dataset.folds too.")
    if fold >= count:
        raise InputError(f"dataset.fold is {fold}, but the data's folds are 0 to {count - 1}.")
    return folds == fold, f"fold {fold} of {whose}0 to {count - 1} held out"


def _deal(units: Array, strata: Array | None, count: int) -> Array:
    """Deal out the groups class by class, the largest first, each to the smallest fold."""
    sizes = np.bincount(units)
    if len(sizes) < count:
        kind = "examples" if len(sizes) == len(units) else "groups"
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


def _units(train: Subset, related: Array | None) -> Array:
    """Return a number that the examples which must stay together share."""
    groups = np.arange(len(train)) if train.groups is None else train.groups
    return joined(groups, *([] if related is None else [related]))


def joined(*keys: Array) -> Array:
    """Return a number for each example, equal for those that a chain of equal keys connects.

    The numbers are in the order of the first key.
    """
    from scipy import sparse

    first, *others = (np.unique(key, return_inverse=True) for key in keys)
    found, count = first[1], len(first[0])
    for values, key in others:
        if len(values) < len(key):
            size = count + len(values)  # The graph links each number so far to its keys.
            links = sparse.coo_array((np.ones(len(key)), (found, count + key)), (size, size))
            count, components = sparse.csgraph.connected_components(links, directed=False)
            found = components[found]
    return found


def _related(data: DatasetSplits, dataset: DatasetSettings, images: BySplit) -> dict[str, Array]:
    """Return a number that copies share in all splits, as does a group that the user has named."""
    splits = list(data.by_name.values())
    keys = [np.concatenate([images[name] for name in data.by_name])]
    size = sum(int(checksums.sizes(split).sum()) for split in splits)
    if len(keys[0]) <= _DECODED_IMAGES and size <= _DECODED_BYTES:
        keys.append(
            np.concatenate(
                [checksums.of_pixels(each, images[name]) for name, each in data.by_name.items()]
            )
        )
    own = np.arange(len(keys[0]), dtype=np.uint64)
    keys = [np.where(key == checksums.UNREADABLE, own, key) for key in keys]
    if any(b".rf." in checksums.names(split).tobytes() for split in splits):
        keys.append(np.array([name for split in splits for name in _sources(split)]))
    if dataset.group_column:
        keys.append(np.concatenate([_groups(name, each) for name, each in data.by_name.items()]))
    ends = np.cumsum(list(map(len, splits)))[:-1]
    return dict(zip(data.by_name, np.split(joined(*keys), ends)))


def _sources(split: Subset) -> list[str]:
    """Return the upload that each of Roboflow's files was made from, and else the file's place."""
    labels = split.labels if split.labels is not None and split.labels.ndim == 1 else None
    places = map(split.image_source.where, split.rows.tolist())
    return [
        f"{match[1]}/{'' if labels is None else labels[index]}"
        if (match := _ROBOFLOW.search(place))
        else f"{id(split)}/{index}"
        for index, place in enumerate(places)
    ]


def _groups(name: str, split: Subset) -> Array:
    if split.groups is not None and split.groups.dtype.kind == "U":
        return split.groups
    return np.array([f"{name}/{index}" for index in range(len(split))])


def _leave_out_leaks(data: DatasetSplits, sides: dict[str, Array], related: BySplit) -> None:
    """Train on nothing that is related to a validation or test example."""
    if not related:
        return
    assert data.train is not None
    held = [related[name][np.isin(sides[name], (VALIDATES, TESTS))] for name in sides]
    leaks = (sides[TRAIN] == TRAINS) & np.isin(related[TRAIN], np.concatenate(held))
    if not leaks.any():
        return
    sides[TRAIN][leaks] = UNUSED
    what = f"such as {data.train.name(int(leaks.argmax()))}, have a copy or their group"
    if TRAINS not in sides[TRAIN]:
        raise InputError(
            f"All training images, {what} in validation or test. Give other validation data or, "
            "to train on them anyway, set dataset.prevent_leaks=false."
        )
    log.info(
        "%s training images, %s in validation or test. They are left out (dataset.prevent_leaks).",
        *(f"{leaks.sum():,}", what),
    )
