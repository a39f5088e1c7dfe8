"""Applies the splits, folds and groups that tables, lists and file names give, for any format."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows import questions
from launcher.dataflows.datasets import split_names
from launcher.dataflows.datasets.finder import Finder
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.groups import with_groups
from launcher.dataflows.datasets.split_names import SPLITS, TEST, TRAIN, VAL
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.datasets.tables.listing import warn_of_overlap
from launcher.dataflows.datasets.tables.parsing import title_key
from launcher.dataflows.datasets.tables.sheet import Sheet, one_for_each_split


def with_published_splits(data: DatasetSplits, location: Location) -> DatasetSplits:
    """Move training examples to the splits that the data lacks, but that its sheets list."""
    if data.train is None or data.train.image_source.is_decoded:
        return data
    sheets = location.sheets
    if sheets:
        data = with_columns(data, location, sheets)
    lists = [sheet for sheet in sheets if sheet.has_splits and not sheet.is_applied]
    assert data.train is not None
    said, source = _listed_splits(data, location, lists) if lists else ({}, "")
    for sheet in lists:
        is_known = sheet.split in (*data.by_name, "trainval")
        reason = "the data has that split already" if is_known else "it names no labelled images"
        location.ledger.leave(sheet.path, reason)
    if not said and data.val is None and data.test is None:
        said, source = _named_splits(data.train), "the files' names"
    if not said:
        return data
    rest = None if TRAIN in said.values() else TRAIN
    where = np.array([said.get(index, rest) for index in range(len(data.train))], object)
    if left := np.flatnonzero(np.equal(where, np.array(None))).tolist():
        log.warning(
            "%d images, such as %s, are in no split of %s, and are unused.",
            *(len(left), data.train.name(left[0]), source),
        )
    parts = {split: data.train.take(np.flatnonzero(where == split)) or None for split in SPLITS}
    return dataclasses.replace(
        data,
        split_note=f"split by {source}",
        train=parts[TRAIN],
        val=data.val or parts[VAL],
        test=data.test or parts[TEST],
    )


class _Matcher:
    """Matches the rows of sheets to the examples of all splits, which are numbered end to end."""

    def __init__(self, data: DatasetSplits, location: Location) -> None:
        self._root = f"{location.folder}/"
        places = [
            split.image_source.where(row).replace(": ", "/").removeprefix(self._root)
            for split in data.by_name.values()
            for row in split.rows.tolist()
        ]
        self._indices = {place: index for index, place in reversed(list(enumerate(places)))}
        self._finder = Finder(self._indices.keys)
        self._found: dict[Sheet, list[int | None]] = {}

    def indices(self, sheet: Sheet) -> list[int | None]:
        """Return the example that each row names, or None."""
        if sheet in self._found:
            return self._found[sheet]
        found = self._found[sheet] = list[int | None]()
        folder = f"{sheet.path.parent}/".removeprefix(self._root).rstrip("/")
        for file, split, (_, cells) in zip(sheet.files(), sheet.splits(), sheet.rows):
            is_cut = sheet.parsed.is_list and cells[1]  # a name without extension may have spaces
            tried = (" ".join(cells), file) if is_cut else (file,)
            matches = (self._finder.find(name, folder, split) for name in tried)
            found.append(self._indices.get(next(filter(None, matches), "")))
        return found

    def examples(self, sheet: Sheet) -> list[list[int]]:
        """Return the examples that each row names: one image, or all in a folder."""
        pairs = zip(self.indices(sheet), sheet.files())
        return [
            self._in_folder.get(file.strip("/"), []) if at is None else [at] for at, file in pairs
        ]

    @functools.cached_property
    def _in_folder(self) -> dict[str, list[int]]:
        found = collections.defaultdict(list)
        for place, index in self._indices.items():
            for name in set(place.split("/")[:-1]):
                found[name].append(index)
        return found

    def is_ambiguous(self, file: str) -> bool:
        """Return whether a name fits several examples."""
        return len(self._finder.ending_like(file)) > 1


def _listed_splits(
    data: DatasetSplits, location: Location, sheets: list[Sheet]
) -> tuple[dict[int, str], str]:
    """Return the split of each listed training example, and the lists that say so."""
    assert data.train is not None
    lacking = {VAL, TEST} - set(data.by_name) - set(location.split_folders)
    by_column = [sheet for sheet in sheets if sheet.roles.flags or sheet.roles.split is not None]
    by_name = one_for_each_split(
        (each for each in sheets if each not in by_column), location.ledger
    )
    if (
        not by_column
        and lacking.isdisjoint(sheet.split for sheet in by_name)
        and (data.val or data.test)
    ):
        return {}, ""
    matcher, used = (
        _Matcher(dataclasses.replace(data, val=None, test=None), location),
        list[Sheet](),
    )
    said: dict[int, str] = {}
    in_two = []
    for sheet in by_column + by_name:
        if sheet not in by_column and sheet.split not in lacking | {TRAIN}:
            continue
        indices, splits = (
            matcher.examples(sheet),
            split_names.resolve_split_names(dict(enumerate(sheet.splits()))),
        )
        wanted = [row for row, split in splits.items() if split in lacking | {TRAIN}]
        is_foreign = not any(indices[row] for row in wanted)
        if is_foreign and not matcher.is_ambiguous(sheet.files()[0]) and not _is_needed(sheet):
            continue
        if unmatched := [row for row in wanted if not indices[row]]:
            _report_unmatched(sheet, unmatched, matcher, location)
        used.append(sheet)
        for index, split in [(index, splits[row]) for row in wanted for index in indices[row]]:
            if said.setdefault(index, split) != split:
                in_two.append(index)
            said[index] = max(said[index], split, key=SPLITS.index)
    if in_two and not any("trainval" in split_names.words(sheet.path.stem) for sheet in used):
        warn_of_overlap(len(in_two), data.train.name(in_two[0]))
    location.ledger.use(*(sheet.path for sheet in used))
    return said, " and ".join(sheet.path.name for sheet in used)


def _is_needed(sheet: Sheet) -> bool:
    """Return whether a sheet is plainly the list of validation images, as val.txt is."""
    return sheet.split == VAL and not split_names.other_words(sheet.path.stem)


def _report_unmatched(sheet: Sheet, rows: list[int], matcher: _Matcher, location: Location) -> None:
    """Refuse listed files that are missing, or that may be one of several."""
    files = sheet.files()
    if doubtful := [files[row] for row in rows if matcher.is_ambiguous(files[row])]:
        raise InputError(
            f"{sheet.path}: these match several images. Give their folders too:{listing(doubtful)}"
        )
    questions.missing_images(location.dataset, sheet.path, [files[row] for row in rows])


def _named_splits(train: Subset) -> dict[int, str]:
    """Return each example's split if all files name one, as train_1.png and 2_test.png do."""
    said = {}
    for index in range(len(train)):
        if not (
            word := split_names.split_word(train.name(index).rpartition("/")[2].partition("#")[0])
        ):
            return {}
        said[index] = word
    splits = split_names.resolve_split_names(said)
    return splits if TRAIN in splits.values() and len(set(splits.values())) > 1 else {}


def with_columns(data: DatasetSplits, location: Location, sheets: Sequence[Sheet]) -> DatasetSplits:
    """Return the data with the sheets' groups, and with their folds on its training split."""
    grouping = [sheet for sheet in sheets if sheet.roles.groups]
    folding = [sheet for sheet in sheets if sheet.roles.fold is not None]
    if (train := data.train) is None or not (grouping or folding):
        return data
    matcher = _Matcher(data, location)
    folds = {
        index: fold
        for sheet in folding
        for index, fold in zip(matcher.indices(sheet), sheet.folds() or ())
    }
    own = [folds.get(index) for index in range(len(train))]
    if None not in own and len(set(own)) > 1:
        data = dataclasses.replace(data, train=dataclasses.replace(train, folds=np.array(own)))
        location.ledger.use(*(sheet.path for sheet in folding))
    columns, titles = dict[str, list[str]](), dict[str, str]()
    for sheet in sorted(grouping, key=lambda sheet: sheet.split == TRAIN):
        for column in sheet.roles.groups:
            title = sheet.parsed.header.titles[column]
            cells = columns.setdefault(
                titles.setdefault(title_key(title), title),
                [""] * sum(map(len, data.by_name.values())),
            )
            given = sheet.column(column, "group", may_be_empty=not location.dataset.group_column)
            for index, cell in zip(matcher.indices(sheet), given):
                if index is not None:
                    cells[index] = cell
    grouped = with_groups(data, columns, location.dataset, str((grouping or sheets)[0].path))
    used = (sheet for sheet in grouping if set(matcher.indices(sheet)) - {None})
    location.ledger.use(*(sheet.path for sheet in used if grouped.grouped_by))
    return grouped
