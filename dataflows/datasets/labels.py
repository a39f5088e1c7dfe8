"""Turns the text that labels each image into targets that mean the same in every split."""

import collections
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from launcher.config.schema import DatasetSettings, Task
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows import questions
from launcher.dataflows.datasets import wnids
from launcher.dataflows.datasets.split_names import TEST, TRAIN, VAL
from launcher.dataflows.datasets.splits import DatasetSplits, ImageSource, Subset, numbered
from launcher.dataflows.datasets.tables.parsing import LIST_MARK, title_key

_WHOLE_NUMBER = re.compile(r"([0-9]{1,9})([.,]0{1,2}|\.0+)?")
_IS_WHOLE = re.compile(r"[-+]?[0-9]+([.,]0*)?").fullmatch
_ZERO_DECIMALS = re.compile(r"(?<=[0-9])[.,]0+$")
_FEW_CLASSES = 10
_OF_CLASSES = re.compile("class|categor|(id|idx|index|code)$")  # titles
_OF_ANY_LABEL = ("", "label", "labels", "target", "y", "rest")  # A list's column is called rest.
_PLACEHOLDERS = ("-1", "?", "unknown", "unlabeled", "unlabelled", "none", "nan", "na")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


class Labelled(NamedTuple):
    """The images of one split. `texts[indices[row]]` labels a row, if there are any texts.

    A row with the index -1 is left out.
    """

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
    def of_any(cls, source: ImageSource, texts: Sequence[str]) -> "Labelled":
        """Do what `of` does, for images that may have no labels at all."""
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
    absent = _absent(texts, dataset) if table else set()
    is_guessed = table and not classes
    task = dataset.task or (_task_of(texts - absent, columns) if is_guessed else "single-label")
    absent -= {""} if task == "multi-label" else set()
    splits, texts = _without(splits, absent, table), texts - absent
    if task != "single-label":
        data = by_text(layout, splits, classes)
        return with_task(data, task, dataset.label_separator, table or layout, columns)
    if lists := sorted(text for text in texts if LIST_MARK in text):
        raise InputError(
            f"{table}: has rows with no label or several ({lists[0].replace(LIST_MARK, ' ')}), but "
            "dataset.task is single-label. Set it to multi-label."
        )
    spelling = _spellings(texts, table) if is_guessed else _as_indices(texts)
    if is_guessed and not dataset.task:
        _ask_if_several(texts, table)
        _ask_if_quantities(splits, columns, table)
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
        whole = Subset.whole(split.source, table[split.indices] if split.texts else None)
        return whole.take(np.flatnonzero(split.indices >= 0)) if split.texts else whole

    names = tuple(indices)
    data = DatasetSplits.of(layout, {name: subset(split) for name, split in splits.items()})
    return dataclasses.replace(data, class_names=names[:known], test_only_classes=names[known:])


def _single_labels(
    layout: str, splits: Mapping[str, Labelled], classes: Sequence[str]
) -> DatasetSplits:
    """Return data with a class for each text. ImageNet's wnids get their true indices."""
    if (as_wnids := wnids.from_english(classes)) != tuple(classes):
        return dataclasses.replace(by_text(layout, splits, classes), class_names=as_wnids)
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
    if (text := test.texts[0]).lower() not in _PLACEHOLDERS or text in train.texts:
        return splits
    log.warning(
        "Every test image, such as %s, has the label %s, so they are unused.",
        *(test.source.where(0), text),
    )
    return {name: split for name, split in splits.items() if name != TEST}


def _absent(texts: set[str], dataset: DatasetSettings) -> set[str]:
    """Return the texts that stand for no label. A row of numbers does if one of them does."""
    marks = {"", *(text.casefold() for text in dataset.missing_labels)}
    cells = {text: _plain(text).casefold().split(LIST_MARK) for text in texts}
    plain = {_ZERO_DECIMALS.sub("", cell) for row in cells.values() for cell in row}
    others = plain - marks
    if others == {"1"} or any(cell[0] == "-" and _NUMBER.fullmatch(cell) for cell in others):
        marks.discard("-1")
    return {
        text
        for text, row in cells.items()
        if any(_ZERO_DECIMALS.sub("", cell) in marks and (cell or len(row) == 1) for cell in row)
    }


def _without(
    splits: Mapping[str, Labelled], absent: set[str], table: str
) -> Mapping[str, Labelled]:
    """Leave out the examples with these texts."""
    kept = dict(splits)
    for name, split in splits.items():
        is_kept = np.array([text not in absent for text in split.texts], bool)
        if is_kept.all():
            continue
        indices = np.where(is_kept, np.cumsum(is_kept) - 1, -1)[split.indices]
        example = split.source.where(int(indices.argmin()))
        if not is_kept.any() and name != TEST:
            raise InputError(
                f"{table}: no {name} image, such as {example}, has a label. Fill them in, or see "
                "dataset.label_column and dataset.missing_labels."
            )
        log.info(
            "%s: %s %s images with no label, such as %s, are left out (dataset.missing_labels).",
            *(table, f"{(indices < 0).sum():,}", name, example),
        )
        kept[name] = Labelled(split.source, list(itertools.compress(split.texts, is_kept)), indices)
        if not is_kept.any():
            del kept[name]
    return kept


def _task_of(texts: set[str], columns: Sequence[str]) -> Task:
    if len(columns) > 1:
        return "regression"
    if any(LIST_MARK in text for text in texts):
        return "multi-label"
    if _separator(texts) in "|;" and _with_several(texts) and questions.task_is_open():
        return "multi-label"
    numbers = list(filter(_NUMBER.fullmatch, map(_plain, texts)))
    if 2 * len(numbers) > len(texts) and not all(map(_IS_WHOLE, numbers)):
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


def _with_several(texts: set[str]) -> list[str]:
    """Return the cells that are made of words which all occur in other cells too."""
    separator = _separator(texts)
    lists = {text: set(map(str.strip, text.split(separator))) for text in texts}
    counts = collections.Counter(word for each in lists.values() for word in each)
    return [
        text
        for text, each in lists.items()
        if len(each) > 1 and min(map(counts.__getitem__, each)) > 1
    ]


def _ask_if_several(texts: set[str], table: str) -> None:
    separator = _separator(texts)
    mixed = (
        [text for text in texts if separator in text] if separator in "|;" else _with_several(texts)
    )
    # Names such as "red oak" and "white pine" share words too, but have none of them by itself.
    if separator not in "|;":
        mixed = [
            text for text in mixed if not texts.isdisjoint(map(str.strip, text.split(separator)))
        ]
    if mixed:
        questions.ask_about_labels(
            f"{table}: a cell such as {min(mixed)!r} may hold several labels, or one class. Set "
            "dataset.task to multi-label or to single-label."
        )


def _ask_if_quantities(splits: Mapping[str, Labelled], columns: Sequence[str], table: str) -> None:
    """Ask about many different whole numbers, unless a title or their use makes them classes."""
    train = splits.get(TRAIN)
    if not (train and len(train.texts) > _FEW_CLASSES and all(map(_IS_WHOLE, train.texts))):
        return
    title = title_key(columns[0]) if columns else ""
    if _OF_CLASSES.search(title):
        return
    lowest = min(float(text.replace(",", ".")) for text in train.texts)
    is_like_classes = lowest in (0, 1) or len(train.source) >= 3 * len(train.texts)
    if not (title in _OF_ANY_LABEL and is_like_classes):
        questions.ask_about_labels(
            f"{table}: its labels are {len(train.texts):,} different whole numbers, such as "
            f"{train.texts[0]}. Set dataset.task to regression if they are quantities, or to "
            "single-label if they are classes."
        )
