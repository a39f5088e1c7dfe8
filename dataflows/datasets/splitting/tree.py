"""Reads the split and the class of images from the folders that they are in."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from launcher.core.errors import InputError
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.datasets.walk import normalize_nfc


class FolderRole(NamedTuple):
    """What the path of a folder says about the images directly in it."""

    split: str | None = None
    classes: tuple[str, ...] = ()  # its folders that are no split, part or wrapper, outermost first


def places(folders: Iterable[str], split: str | None = None) -> dict[str, FolderRole]:
    """Return the place of each folder. Those that lie beside splits or parts are left out.

    Args:
        folders: The relative paths of all folders that directly hold images; "" is the top.
        split: The split that the top is known to be.
    """
    found: dict[str, FolderRole] = {}
    paths = [(folder, folder.split("/") if folder else []) for folder in sorted(set(folders))]
    _descend(paths, 0, FolderRole(split), found, among_folds=False)
    return found


def _descend(
    paths: list[tuple[str, list[str]]],
    depth: int,
    place: FolderRole,
    found: dict[str, FolderRole],
    among_folds: bool,
) -> None:
    below = collections.defaultdict(list)
    for folder, parts in paths:
        if len(parts) > depth:
            below[parts[depth]].append((folder, parts))
    nested = [name for name in below if any(len(parts) > depth + 1 for _, parts in below[name])]
    splits = _splits_at(list(below), nested, place, [parts[depth + 1 :][:1] for _, parts in paths])
    folds = {names.other_words(name) for name in splits if "fold" in names.words(name)}
    if len(set(splits.values())) > 1 and (among_folds or len(folds) > 1):
        raise InputError(
            f"{paths[0][0]}: is in one of several folds that each have their own splits. Give one "
            "of them with --data."
        )
    if not splits:
        found.update((folder, place) for folder, parts in paths if len(parts) == depth)
    skipped = [] if splits else _parts_at(list(below), nested, place)
    is_repeated = place.split and all(names.split_word(name) == place.split for name in below)
    subjects = {name: names.subject_of(name) for name in splits}
    by_subject = collections.Counter(subjects.values())
    has_classes = sum(count > 1 for count in by_subject.values()) > 1  # cats_train, dogs_test
    for name in splits or skipped or below:
        split, classes = place
        if splits:
            split = splits[name] if split in (None, names.TRAIN) else split
            classes += (subjects[name],) * has_classes
        elif not (skipped or (len(below) == 1 and names.is_generic(name))):
            bare = names.subject_of(name) if is_repeated and len(below) > 1 else name  # train_cat
            classes += (normalize_nfc(bare or name),)
        is_fold = len(skipped) > 1 and not {"fold", "split"}.isdisjoint(names.words(name))
        _descend(below[name], depth + 1, FolderRole(split, classes), found, among_folds or is_fold)


def _splits_at(
    folders: list[str], nested: list[str], place: FolderRole, next_level: list[list[str]]
) -> dict[str, str]:
    """Return the split of those sibling folders that are one, given what is above and below."""
    splits = names.splits_among(folders, nested)
    kinds = set(splits.values())
    if place.split and len(kinds) == 1 and place.split not in kinds:
        return {}  # val/train/ holds pictures of trains
    if all(map(names.split_word, folders)):
        return splits
    if all(inner and names.split_word(inner[0]) for inner in next_level):
        return {}  # train/val/ beside bus/val/
    is_top = not (place.split or place.classes)
    return splits if is_top or (not place.split and len(kinds) > 1) else {}


def _parts_at(folders: list[str], nested: list[str], place: FolderRole) -> list[str]:
    """Return those sibling folders that only divide the data up. The others are then left out."""
    parts = list(filter(names.is_part, folders))
    if len(parts) > 1 or parts == folders:
        return parts
    is_wrapper = len(nested) == 1 and names.is_generic(nested[0])  # images/cat/ beside samples/
    return nested if is_wrapper and not (place.split or place.classes) else []


def folder_of(path: str) -> str:
    """Return the folder of a relative path, as `places` takes it."""
    return path.rpartition("/")[0]
