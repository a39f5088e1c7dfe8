"""Decides which of a table's columns hold the labels, the split and the fold."""

import re
from collections.abc import Sequence

from launcher.config.schema import DatasetSettings
from launcher.core.errors import InputError
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.datasets.tables.parsing import (
    TableHeader,
    column_of,
    is_image_name,
    title_key,
)

FILE_TITLES = (
    *("file", "filename", "path", "image", "filepath", "imagepath", "imagename", "imageid", "img"),
    *("imagefile", "imgpath", "imgname", "imgid", "fname", "idcode", "id", "name"),
)
LABEL_TITLES = (
    *("label", "class", "category", "target", "classname", "labels", "labelname", "classlabel"),
    *("classid", "labelid", "categoryid", "classes", "tags", "choice"),
)
TRUTHS = {"1": True, "1.0": True, "true": True, "yes": True}
TRUTHS |= {"0": False, "0.0": False, "false": False, "no": False}

_SPLIT_TITLES = ("split", "set", "subset", "partition")
_FOLD_TITLES = ("fold", "kfold", "cvfold")
_NO_LABEL = re.compile(
    r"|unnamed:?[0-9]*|index|idx|row|width|height|text|captions?|prompt|description|.*url|source"
    r"|(patient|subject|case|study|lesion|user|group|video|slide)(id)?|license|notes?|comments?"
)


class Roles:
    """The columns of one table by their role.

    Attributes:
        split: The column of splits, if there is one.
        flags: The columns such as is_valid, each with the split that true stands for.
        fold: The column of fold numbers, if there is one.
        labels: One column of labels, or several of 0 and 1 or of numbers, or none.
        is_certain: Whether a title or a key names the labels, so that they are no guess.
        doubt: Why there are no labels although there are other columns.
    """

    def __init__(
        self,
        table: str,
        header: TableHeader,
        sample: Sequence[Sequence[str]],
        taken: Sequence[int],
        dataset: DatasetSettings,
    ) -> None:
        self._table, self._header = table, header
        self._values = [{row[column] for row in sample} for column in range(len(header.titles))]
        self._free = [column for column in range(len(header.titles)) if column not in taken]
        self.doubt, self._rows = "", len(sample)
        given = dataset.label_column or ()
        wanted = [given] if isinstance(given, str) else list(given)
        found = [self._take([title_key(title)]) for title in wanted] or [self._take(LABEL_TITLES)]
        self.labels = [] if None in found else [column for column in found if column is not None]
        self.is_certain = bool(self.labels)
        self.group = self._take([title_key(dataset.group_column)]) if dataset.group_column else None
        self.split = self._split_column(dataset.split_column)
        self.flags = self._flag_columns(dataset.split_column)
        self.fold = self._take(_FOLD_TITLES)
        if wanted and not self.labels:
            self.doubt = f"dataset.label_column should be among its columns: {self._titles()}"
        elif not self.labels:
            self.labels = self._guess_labels(dataset)

    def are_binary(self, columns: Sequence[int]) -> bool:
        """Return whether the first rows of these columns hold only 0 and 1."""
        values = {value.lower() for column in columns for value in self._values[column]}
        return values - {""} <= TRUTHS.keys()

    def make_one_hot(self, columns: list[int]) -> None:
        """Take each of these columns for a class, whatever its title."""
        self.labels, self.is_certain, self.doubt = columns, True, ""
        self.split, self.flags, self.fold = None, {}, None

    def _take(self, keys: Sequence[str]) -> int | None:
        free = {title_key(self._header.titles[column]) for column in self._free}
        column = column_of(self._header, (key for key in keys if key in free), self._table)
        if column is not None:
            self._free.remove(column)
        return column

    def _split_column(self, given: str | None) -> int | None:
        if given:
            keys = list(map(title_key, self._header.titles))
            is_flag = title_key(given) in keys and names.split_word(given)
            return None if is_flag else self._take([title_key(given)])
        for column in self._free:
            values = self._values[column] - {""}
            splits = {names.split_word(value) for value in values if _is_split(value)}
            is_mixed = names.TRAIN in splits and len(splits) > 1  # the others are refused by line
            if is_mixed or (values and all(map(_is_split, values))):
                self._free.remove(column)
                return column
        return self._take(_SPLIT_TITLES)

    def _flag_columns(self, given: str | None) -> dict[int, str]:
        flags = {}
        for column in self._free:
            title = self._header.titles[column]
            # Among one-hot columns, train is a vehicle.
            is_question = names.words(title)[:1] == ("is",) or title_key(title) == title_key(
                given or "-"
            )
            is_flag = is_question or (self.is_certain and not names.other_words(title))
            if is_flag and (word := names.split_word(title)) and self.are_binary([column]):
                flags[column] = word
        self._free = [column for column in self._free if column not in flags]
        return names.resolve_split_names(flags)

    def _guess_labels(self, dataset: DatasetSettings) -> list[int]:
        titles = self._header.titles
        others = [
            column
            for column in self._free
            if title_key(titles[column]) not in FILE_TITLES[:-1]
            and not any(map(is_image_name, self._values[column]))
            and self._values[column] != {""}
        ]
        named = [column for column in others if title_key(titles[column])]
        if len(named) > 1 and self.are_binary(named):
            return named
        likely = [column for column in others if not _NO_LABEL.fullmatch(title_key(titles[column]))]
        if len(likely) > 1 and (self.are_binary(likely) or dataset.task == "regression"):
            return likely
        if len(likely) == 1 and not self._is_free_text(likely[0]):
            return likely
        if others:
            self.doubt = f"set dataset.label_column to its column of labels: {self._titles(others)}"
        return []

    def _is_free_text(self, column: int) -> bool:
        values = self._values[column]
        return len(values) == self._rows > 2 and all(value.count(" ") > 2 for value in values)

    def _titles(self, columns: Sequence[int] | None = None) -> str:
        titles = self._header.titles
        return ", ".join(titles if columns is None else (titles[column] for column in columns))


def file_column(
    table: str, header: TableHeader, sample: Sequence[Sequence[str]], given: str | None
) -> int | None:
    """Return the column that names the images: by the key, by its content, or by its title."""
    if given:
        return column_of(header, [title_key(given)], table)
    keys = list(map(title_key, header.titles))
    naming = [
        column
        for column in range(len(keys))
        if any(is_image_name(row[column]) for row in sample) and not names.names_masks(keys[column])
    ]
    titles = [key for key in FILE_TITLES if not naming or key in (keys[at] for at in naming)]
    column = column_of(header, titles, table)
    return naming[0] if column is None and naming else column


def _is_split(cell: str) -> bool:
    return bool(names.split_word(cell)) and set(names.other_words(cell)) <= {"public", "private"}


def unknown_split(where: str, cell: str) -> InputError:
    """Return the error for a cell that should name a split."""
    return InputError(
        f"{where}: the split should be train, val or test, but is {cell!r}. For 0, 1 and 2 in that "
        "order, name the column in dataset.split_column."
    )
