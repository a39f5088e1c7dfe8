"""What the name of a folder, a file or a table's cell says: a split, a part, images or masks."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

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
