"""What the name of a folder, a file or a table's cell says: a split, a part, images or masks."""

import collections
import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from launcher.core.errors import InputError
from launcher.dataflows.datasets.walk import normalize_nfc

TRAIN, VAL, TEST = SPLITS = ("train", "val", "test")

IMAGE_WORDS = frozenset(("images", "image", "imgs", "img", "jpeg", "jpg", "png", "dir"))
MASK_WORDS = (  # in order of preference
    *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "ann"),
    *("gt", "groundtruth"),
)

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev"), VAL),
    **dict.fromkeys(("test", "testing", "t10k", "holdout"), TEST),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    "trainval": "trainval",
}
_FILLERS = IMAGE_WORDS | {"set", "sets", "data", "dataset", "split", "list", "files", "folder"}
_PART_WORDS = {"part", "batch", "shard", "chunk", "fold", "volume", "vol", "disk", "subset"}
_JOINABLE = "|".join(sorted(_FILLERS | {*MASK_WORDS, "public", "private"}, key=len, reverse=True))
_JOINED = re.compile(f"({_JOINABLE})?({'|'.join(_SPLIT_WORDS)})({_JOINABLE})?")
_PHRASES = re.compile(r"(?i)(train)(?:ing)?[-_+ ]?(val)(?:id|idation)?|(ground)[-_ ]?(truth)")

Key = TypeVar("Key")


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Return a name's lower-case words and numbers: `seg_TrainSet2` gives seg, train, set, 2."""
    found: list[str] = []
    joined = _PHRASES.sub(lambda match: "".join(filter(None, match.groups())).lower(), name)
    for word in re.findall(r"(?i)t10k|[0-9]+|[^\W0-9_]+", joined):
        lower = word.lower()
        if match := _JOINED.fullmatch(lower):
            found += filter(None, match.groups())
        elif lower in _FILLERS or lower in MASK_WORDS or lower in _PART_WORDS:
            found.append(lower)
        else:
            found += (
                re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", word).lower().split()
            )
    return tuple(found)


def split_word(name: str) -> str | None:
    """Return the one split that a name mentions, which may also be trainval or eval."""
    found = {_SPLIT_WORDS[word] for word in words(name) if word in _SPLIT_WORDS}
    if found == {TEST} and "public" in words(name):
        return "eval"  # Kaggle's public test split, beside a private one
    return found.pop() if len(found) == 1 else None


def other_words(name: str) -> tuple[str, ...]:
    """Return a name's words without its split and without fillers such as set and images."""
    return tuple(word for word in words(name) if word not in _SPLIT_WORDS and word not in _FILLERS)


def resolve_split_names(split_words: Mapping[Key, str | None]) -> dict[Key, str]:
    """Return the split of each key that has one, given the others.

    eval is validation unless there is a val. trainval is training, and is left out beside a train.
    """
    present = set(split_words.values())
    meaning = {
        "eval": TEST if VAL in present else VAL,
        "trainval": "" if TRAIN in present else TRAIN,
    }
    splits = {key: meaning.get(word or "", word) for key, word in split_words.items()}
    return {key: split for key, split in splits.items() if split}


def is_generic(name: str) -> bool:
    """Return whether a name says nothing but, for instance, images or data."""
    return bool(words(name)) and _FILLERS.issuperset(words(name))


def is_part(name: str) -> bool:
    """Return whether a name is like images_part_1, batch-02 or images_003."""
    *_, kind, number = ("", "", *words(name))
    if number.isdigit():
        return kind in _PART_WORDS or kind in _FILLERS
    return kind == "part" and len(number) == 1


def names_masks(name: str) -> bool:
    """Return whether a name is like masks, trainannot or val_labels."""
    return not set(MASK_WORDS).isdisjoint(words(name))


def splits_among(folders: Iterable[str], with_subfolders: Iterable[str]) -> dict[str, str]:
    """Return the split of each of some sibling folders of images that is one, and not a class.

    `train` beside `bus` is a class, and so are `bullet_train` and `test_tube`. `seg_train` beside
    `seg_test` is a split.
    """
    names, nested = sorted(folders, key=lambda name: (len(name), name)), set(with_subfolders)
    short = {name: {*words(name)} & {"tr", "te", "ts"} for name in names}
    if len(names) == 2 and sorted(map(sorted, short.values())) in (
        [["te"], ["tr"]],
        [["tr"], ["ts"]],
    ):
        return {name: TRAIN if "tr" in short[name] else TEST for name in names}
    names = [name for name in names if not (split_word(name) and names_masks(name))]
    worded = resolve_split_names({name: split_word(name) for name in names})
    stem = {name: subject_of(name) for name in worded}
    kinds = {
        subject: {worded[n] for n in worded if stem[n] == subject} for subject in stem.values()
    }
    only_splits = all(map(split_word, names))
    accepted = [
        name
        for name in worded
        if len(kinds[stem[name]]) > 1 or (not stem[name] and (only_splits or name in nested))
    ]
    if only_splits and len(set(worded.values())) == 1 and len(kinds) > 1 and not nested:
        return {}  # train and bullet_train
    if accepted or (
        only_splits and nested >= set(worded) and len(set(worded.values())) == len(worded)
    ):
        missing = set(SPLITS) - {worded[name] for name in accepted}
        accepted += [name for name in worded if worded[name] in missing]
    first: dict[tuple, str] = {}  # of val and valid, or train and train_images, one counts
    for name in accepted:
        first.setdefault((worded[name], other_words(name)), name)
    return {name: worded[name] for name in first.values()}


def subject_of(name: str) -> str:
    """Return what a split's name says beside the split and the number of a part."""
    kept = (word for word in other_words(name) if word not in _PART_WORDS)
    return "_".join(word for word in kept if not (word.isdigit() and len(word) < 4))


class FolderRole(NamedTuple):
    """What the path of a folder says about the images directly in it."""

    split: str | None = None
    classes: tuple[str, ...] = ()  # its folders that are no split, part or wrapper, outermost first


def folder_roles(folders: Iterable[str], split: str | None = None) -> dict[str, FolderRole]:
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
    folds = {other_words(name) for name in splits if "fold" in words(name)}
    if len(set(splits.values())) > 1 and (among_folds or len(folds) > 1):
        raise InputError(
            f"{paths[0][0]}: is in one of several folds that each have their own splits. Give one "
            "of them with --data."
        )
    if not splits:
        found.update((folder, place) for folder, parts in paths if len(parts) == depth)
    skipped = [] if splits else _parts_at(list(below), nested, place)
    is_repeated = place.split and all(split_word(name) == place.split for name in below)
    subjects = {name: subject_of(name) for name in splits}
    by_subject = collections.Counter(subjects.values())
    has_classes = sum(count > 1 for count in by_subject.values()) > 1  # cats_train, dogs_test
    for name in splits or skipped or below:
        split, classes = place
        if splits:
            split = splits[name] if split in (None, TRAIN) else split
            classes += (subjects[name],) * has_classes
        elif not (skipped or (len(below) == 1 and is_generic(name))):
            bare = subject_of(name) if is_repeated and len(below) > 1 else name  # train_cat
            classes += (normalize_nfc(bare or name),)
        is_fold = len(skipped) > 1 and not {"fold", "split"}.isdisjoint(words(name))
        _descend(below[name], depth + 1, FolderRole(split, classes), found, among_folds or is_fold)


def _splits_at(
    folders: list[str], nested: list[str], place: FolderRole, next_level: list[list[str]]
) -> dict[str, str]:
    """Map each of these sibling folders that is a split, and not a class, to its split."""
    splits = splits_among(folders, nested)
    kinds = set(splits.values())
    if place.split and len(kinds) == 1 and place.split not in kinds:
        return {}  # val/train/ holds pictures of trains
    if all(map(split_word, folders)):
        return splits
    if all(inner and split_word(inner[0]) for inner in next_level):
        return {}  # train/val/ beside bus/val/
    is_top = not (place.split or place.classes)
    return splits if is_top or (not place.split and len(kinds) > 1) else {}


def _parts_at(folders: list[str], nested: list[str], place: FolderRole) -> list[str]:
    """Return those sibling folders that only divide the data up. The others are then left out."""
    parts = list(filter(is_part, folders))
    if len(parts) > 1 or parts == folders:
        return parts
    is_wrapper = len(nested) == 1 and is_generic(nested[0])  # images/cat/ beside samples/
    return nested if is_wrapper and not (place.split or place.classes) else []


def folder_of(path: str) -> str:
    """Return the folder of a relative path, as `folder_roles` takes it."""
    return path.rpartition("/")[0]
