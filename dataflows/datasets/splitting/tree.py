"""Reads the split and the class of images from the folders that they are in."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from launcher.core.errors import InputError
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.datasets.walk import normalize_nfc


class Place(NamedTuple):
    """What the path of a folder says about the images directly in it."""

    split: str | None = None
    classes: tuple[str, ...] = ()  # its folders that are no split, part or wrapper, outermost first


def places(folders: Iterable[str], split: str | None = None) -> dict[str, Place]:
    """Return the place of each folder. Those that lie beside splits or parts are left out.

    Args:
        folders: The relative paths of all folders that directly hold images; "" is the top.
        split: The split that the top is known to be.
    """
    found: dict[str, Place] = {}
    paths = [(folder, folder.split("/") if folder else []) for folder in sorted(set(folders))]
    _descend(paths, 0, Place(split), found, among_folds=False)
    return found


def _descend(
    paths: list[tuple[str, list[str]]],
    depth: int,
    place: Place,
    found: dict[str, Place],
    among_folds: bool,
) -> None:
    below = collections.defaultdict(list)
    for folder, parts in paths:
        if len(parts) > depth:
            below[parts[depth]].append((folder, parts))
    nested = [name for name in below if any(len(parts) > depth + 1 for _, parts in below[name])]
    splits = names.splits_among(below, nested)
    is_inner = bool(place.split or place.classes)
    is_repeated = place.split and all(names.split_word(name) == place.split for name in below)
    has_both = not place.split and len(set(splits.values())) > 1  # cat/train/, cat/val/, cat/extra/
    if is_inner and not has_both and not all(map(names.split_word, below)):
        splits = {}
    if place.split and len(set(splits.values())) == 1 and place.split not in splits.values():
        splits = {}  # val/train/ holds pictures of trains
    if not all(map(names.split_word, below)) and all(
        len(parts) > depth + 1 and names.split_word(parts[depth + 1]) for _, parts in paths
    ):
        splits = {}  # train/val/ beside bus/val/
    folds = {names.other_words(name) for name in splits if "fold" in names.words(name)}
    if len(set(splits.values())) > 1 and (among_folds or len(folds) > 1):
        raise InputError(
            f"{paths[0][0]}: is in one of several folds that each have their own splits. Give one "
            "of them with --data."
        )
    if not splits:
        found.update((folder, place) for folder, parts in paths if len(parts) == depth)
    parts_ = [] if splits else list(filter(names.is_part, below))
    if len(parts_) == 1 and len(below) > 1:
        parts_ = []
    if not (splits or parts_) and len(nested) == 1 and names.is_generic(nested[0]) and not is_inner:
        parts_ = nested  # images/ with the classes in it, beside samples/
    subjects = {name: names.subject_of(name) for name in splits}
    by_subject = collections.Counter(subjects.values())
    has_classes = sum(count > 1 for count in by_subject.values()) > 1  # cats_train, dogs_test
    for name in splits or parts_ or below:
        split, classes = place
        if splits:
            split = splits[name] if split in (None, names.TRAIN) else split
            classes += (subjects[name],) * has_classes
        elif not (parts_ or (len(below) == 1 and names.is_generic(name))):
            bare = names.subject_of(name) if is_repeated and len(below) > 1 else name  # train_cat
            classes += (normalize_nfc(bare or name),)
        is_fold = len(parts_) > 1 and not {"fold", "split"}.isdisjoint(names.words(name))
        _descend(below[name], depth + 1, Place(split, classes), found, among_folds or is_fold)


def folder_of(path: str) -> str:
    """Return the folder of a relative path, as `places` takes it."""
    return path.rpartition("/")[0]
