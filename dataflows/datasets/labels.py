"""Turns the text that labels each image into targets that mean the same in every split."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from launcher.config.schema import DatasetSettings, Task
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.datasets import wnids
from launcher.dataflows.datasets.split_names import TEST, TRAIN, VAL
from launcher.dataflows.datasets.splits import DatasetSplits, ImageSource, Subset, numbered
from launcher.dataflows.datasets.tables.parsing import LIST_MARK

_WHOLE_NUMBER = re.compile(r"([0-9]{1,9})([.,]0{1,2}|\.0+)?")
_PLACEHOLDERS = ("-1", "?", "unknown", "unlabeled", "unlabelled", "none", "nan", "na")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


class Labelled(NamedTuple):
    """The images of one split. `texts[indices[row]]` labels a row, if there are any texts."""

    source: ImageSource
    texts: Sequence[str]
    indices: Array

    @classmethod
    def of(cls, source: ImageSource, texts: Iterable[str]) -> "Labelled":
        """Return the images with one text each, or with none at all."""
        seen: dict[str, int] = {}
        indices = np.array([seen.setdefault(text, len(seen)) for text in texts], np.int32)
        return cls(source, list(seen), indices)

    @classmethod
    def all_or_none(cls, source: ImageSource, texts: Sequence[str]) -> "Labelled":
        """Do what `of` does where an empty text is no label. Either all have one, or none."""
        if any(texts) and not all(texts):
            raise InputError(f"{source.where(texts.index(''))}: has no label. Add or remove it.")
        return cls.of(source, texts if any(texts) else ())


def with_labels(
    layout: str,
    splits: Mapping[str, Labelled],
    dataset: DatasetSettings,
    table: str = "",
    columns: Sequence[str] = (),
    classes: Sequence[str] = (),
) -> DatasetSplits:
    """Return the splits with the targets that dataset.task, or else the texts, call for.

    Args:
        layout: What was found, for the log.
        splits: The images of each split.
        dataset: The config's `dataset` section.
        table: The file that the texts are cells of. Empty if they are names of folders.
        columns: The name of each number in a text, for regression.
        classes: The classes in their published order, if there is one.
    """
    splits = _without_placeholders(splits)
    texts = {text for split in splits.values() for text in split.texts}
    task = dataset.task or (_task_of(texts, columns) if table and not classes else "single-label")
    if task != "single-label":
        data = by_text(layout, splits, classes)
        return with_task(data, task, dataset.label_separator, table or layout, columns)
    if lists := sorted(text for text in texts if LIST_MARK in text):
        raise InputError(
            f"{table}: has rows with no label or several ({lists[0].replace(LIST_MARK, ' ')}), but "
            "dataset.task is single-label. Set it to multi-label."
        )
    spelling = _spellings(texts, table) if table and not classes else _as_indices(texts)
    if table and not dataset.task:
        _warn_if_several(texts, table)
    if not classes:
        splits = {
            name: split._replace(texts=[spelling[text] for text in split.texts])
            for name, split in splits.items()
        }
    return _single_labels(layout, splits, classes)


def by_text(layout: str, splits: Mapping[str, Labelled], classes: Sequence[str]) -> DatasetSplits:
    """Return data whose classes are `classes`, and then each split's new texts, sorted."""
    indices = {name: index for index, name in enumerate(classes)}
    known = len(indices)
    for name in (TRAIN, VAL, TEST):
        for text in sorted(set(splits[name].texts) - set(indices)) if name in splits else ():
            indices[text] = len(indices)
        if name != TEST or VAL not in splits:
            known = len(indices)

    def subset(split: Labelled) -> Subset:
        table = np.array([indices[text] for text in split.texts], np.int32)
        return Subset.whole(split.source, table[split.indices] if split.texts else None)

    names = tuple(indices)
    data = DatasetSplits.of(layout, {name: subset(split) for name, split in splits.items()})
    return dataclasses.replace(data, class_names=names[:known], test_only_classes=names[known:])


def _single_labels(
    layout: str, splits: Mapping[str, Labelled], classes: Sequence[str]
) -> DatasetSplits:
    """Return data with a class for each text. ImageNet's wnids get their true indices."""
    texts = {text for split in splits.values() for text in split.texts}
    if texts and not classes and texts <= set(wnids.all_wnids()):
        layout = layout.replace("class folders", "ILSVRC12 wnid folders")
        return by_text(layout, splits, wnids.all_wnids())
    known = set(splits[TRAIN].texts) if TRAIN in splits else set()
    validation = splits.get(VAL) or splits.get(TEST)
    extra = sorted(set(validation.texts) - known) if validation and known else []
    if validation and extra and known.isdisjoint(validation.texts):
        raise InputError(
            f"{validation.source.where(0)}: its split has classes such as {extra[0]}, and none of "
            f"the training classes, such as {min(known)}. Name them alike."
        )
    if extra:
        log.warning(
            "%d classes, such as %s, are in validation but not in training.", len(extra), extra[0]
        )
    if not classes and texts and _are_indices(texts):
        classes = numbered(max(map(int, known.union(extra) or texts)) + 1)
    return by_text(layout, splits, classes)


def _spellings(labels: set[str], table: str) -> dict[str, str]:
    """Map each label to one spelling for its class: a spreadsheet writes the label 3 as 3.0."""
    numbers = {label: _WHOLE_NUMBER.fullmatch(label) for label in labels}
    if all(numbers.values()):
        return {label: str(int(match[1])) for label, match in numbers.items() if match}
    seen: dict[str, str] = {}
    for label in sorted(labels):
        # "A" and "a" may be two letters.
        key = _plain(label).casefold().rstrip(".")
        if len(label) > 2 and seen.setdefault(key, label) != label:
            raise InputError(
                f"{table}: the labels {seen[key]} and {label} differ only in case or in form. Use "
                "one."
            )
    return {label: label for label in labels}


def with_task(
    data: DatasetSplits, task: Task, separator: str | None, where: str, columns: Sequence[str] = ()
) -> DatasetSplits:
    """Return single-label data with its class names read as several labels, or as numbers."""
    texts = data.class_names + data.test_only_classes
    if not texts:
        return data
    test_only: tuple[str, ...] = ()
    if task == "regression":
        table = _numbers(texts, where)
        names = tuple(columns) if len(columns) == table.shape[1] else numbered(table.shape[1])
        names = ("value",) if names == ("0",) else names
    else:
        lists = _label_lists(texts, separator, where)
        known = {label for labels in lists[: len(data.class_names)] for label in labels}
        are_indices = known and _are_indices(known)
        names = numbered(max(map(int, known)) + 1) if are_indices else tuple(sorted(known))
        test_only = tuple(sorted({label for labels in lists for label in labels} - set(names)))
        indices = {name: index for index, name in enumerate(names + test_only)}
        table = np.zeros((len(texts), len(indices)), np.uint8)
        for row, labels in zip(table, lists):
            row[[indices[label] for label in labels]] = 1

    def convert(split: Subset) -> Subset:
        width = len(names + test_only) if split is data.test else len(names)
        rows = None if split.labels is None else table[:, :width][split.labels]
        return dataclasses.replace(split, labels=rows)

    return dataclasses.replace(
        data.map(convert), class_names=names, test_only_classes=test_only, task=task
    )


def _without_placeholders(splits: Mapping[str, Labelled]) -> Mapping[str, Labelled]:
    """Leave out a test split whose one label, such as -1 or unknown, stands for none."""
    train, test = splits.get(TRAIN), splits.get(TEST)
    if not (train and test and len(test.texts) == 1 < len(train.texts)):
        return splits
    is_placeholder = test.texts[0].lower() in _PLACEHOLDERS and test.texts[0] not in train.texts
    if is_placeholder or len(test.source) > len(train.texts):
        log.warning(
            "Every test image, such as %s, has the label %s%s",
            *(test.source.where(0), test.texts[0]),
            ", so they are unused." if is_placeholder else ". Is that a placeholder?",
        )
    return {name: split for name, split in splits.items() if name != TEST or not is_placeholder}


def _task_of(texts: set[str], columns: Sequence[str]) -> Task:
    if len(columns) > 1:
        return "regression"
    if any(LIST_MARK in text for text in texts):
        return "multi-label"
    is_whole = re.compile(r"[-+]?[0-9]+([.,]0*)?").fullmatch
    numbers = list(filter(_NUMBER.fullmatch, map(_plain, texts)))
    if 2 * len(numbers) > len(texts) and not all(map(is_whole, numbers)):
        return "regression"  # which refuses the other cells
    return "single-label"


def _plain(text: str) -> str:
    """Return text with ordinary digits, letters and minus signs."""
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def _are_indices(names: set[str]) -> bool:
    """Return whether classes are indices, and not years or product numbers."""
    if not all(re.fullmatch("0|[1-9][0-9]{0,8}", name) for name in names):
        return False
    return max(map(int, names)) < max(1000, 2 * len(names))


def _as_indices(folders: set[str]) -> dict[str, str]:
    bare = {name: name.lstrip("0") or "0" for name in folders}
    return bare if bare and _are_indices(set(bare.values())) else {name: name for name in folders}


def _numbers(texts: Sequence[str], where: str) -> Array:
    rows = [_plain(text).split(LIST_MARK) for text in texts]
    cells = [cell for row in rows for cell in row]
    if wrong := [cell for cell in cells if not _NUMBER.fullmatch(cell)]:
        raise InputError(
            f"{where}: {wrong[0]!r} is not a plain number. Fix it or, if the cells are classes, "
            "set dataset.task to single-label."
        )
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)):
        raise InputError(
            f"{where}: the comma in {with_comma[0]} may mark decimals or thousands. Write the "
            "numbers with a decimal point, and without separators of thousands."
        )
    if len(set(map(len, rows))) > 1:
        raise InputError(f"{where}: the images differ in how many numbers they have.")
    values = np.array([float(cell.replace(",", ".")) for cell in cells])
    if abs(values).max() > np.finfo(np.float32).max:
        raise InputError(f"{where}: has numbers too large for float32. Scale them.")
    return values.astype(np.float32).reshape(len(rows), -1)


def _label_lists(texts: Sequence[str], separator: str | None, where: str) -> list[list[str]]:
    separator = _separator(texts, separator)
    lists = [list(filter(None, map(str.strip, text.split(separator)))) for text in texts]
    spelling = _spellings({label for labels in lists for label in labels}, where)
    return [[spelling[label] for label in labels] for labels in lists]


def _separator(texts: Iterable[str], given: str | None = None) -> str:
    joined = "".join(texts)
    if LIST_MARK in joined:
        return LIST_MARK
    return given or next((mark for mark in "|;," if mark in joined), " ")


def _warn_if_several(texts: set[str], table: str) -> None:
    """Warn if a cell is made of words that all occur in other cells too."""
    separator = _separator(texts)
    lists = {text: set(map(str.strip, text.split(separator))) for text in texts}
    words, counts = np.unique(
        [word for each in lists.values() for word in each], return_counts=True
    )
    common = set(words[counts > 1].tolist())
    mixed = [text for text, each in lists.items() if len(each) > 1 and each <= common]
    if mixed:
        log.warning(
            "%s: cells such as %r look like several labels, but each different cell is one class. "
            "Set dataset.task to multi-label or, if that is right, to single-label.",
            *(table, min(mixed)),
        )
