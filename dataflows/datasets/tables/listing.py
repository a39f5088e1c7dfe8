"""Makes splits of the images that tables and lists name."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows import questions
from launcher.dataflows.datasets import folders, labels, split_names, walk
from launcher.dataflows.datasets.finder import Finder
from launcher.dataflows.datasets.format import Location, sampled_classes
from launcher.dataflows.datasets.sources.file_index import FileSource, index_files
from launcher.dataflows.datasets.split_names import SPLITS, TEST, TRAIN
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables.parsing import LIST_MARK, is_image_name
from launcher.dataflows.datasets.tables.sheet import Sheet, one_for_each_split

_TRIED_ROWS = 20


class TableEntry(NamedTuple):
    """One row of a table, with its file found."""

    file: str  # relative to the data's folder
    label: str
    split: str | None = None  # a word for it
    table: str = ""
    line: int = 0


def label_sheets(location: Location, sheets: Iterable[Sheet], finder: Finder) -> list[Sheet]:
    """Return the sheets that label the data: one for each split, or else those for all of it."""
    usable = [sheet for sheet in sheets if sheet.roles.labels]
    usable = [sheet for sheet in usable if sheet.roles.is_certain or is_about(sheet, finder)]
    per_split = one_for_each_split((sheet for sheet in usable if sheet.split), location.ledger)
    for train in (sheet for sheet in per_split[:] if sheet.split == TRAIN):
        # A column that is no label in train.csv is none in test.csv.
        others = set(train.parsed.header.titles) - set(train.target_names)
        is_one_hot = not train.target_names
        per_split = [
            sheet
            for sheet in per_split
            if is_one_hot or sheet.roles.is_certain or others.isdisjoint(sheet.target_names)
        ]
    general = [sheet for sheet in usable if not sheet.split]
    general = [sheet for sheet in general if sheet.roles.is_certain] or general
    if any(sheet.split == TRAIN for sheet in per_split) or not general:
        return per_split
    if len(general) > 1:
        general = [sheet for sheet in general if is_about(sheet, finder)] or general
    if len(general) > len({sheet.folder for sheet in general}):
        if not general[0].roles.is_certain:
            for sheet in general:
                location.ledger.leave(
                    sheet.path, "several may hold the labels; give one with --data"
                )
            return []
        raise InputError(
            f"{location.path}: has the label tables {general[0].path.name} and "
            f"{general[1].path.name}. Give one with --data."
        )
    return general + per_split


def is_about(sheet: Sheet, finder: Finder) -> bool:
    """Return whether any of a sheet's first rows names one of the finder's files."""
    cells = (row[sheet.file_column] for row in sheet.parsed.sample[:_TRIED_ROWS])
    return any(finder.find(cell, sheet.folder, sheet.split) for cell in cells if cell)


def entries_of(sheet: Sheet, finder: Finder) -> list[TableEntry]:
    """Return a sheet's rows. A missing file raises `InputError`, unless the config accepts it."""
    entries, missing, table = [], [], str(sheet.path)
    written_as: dict[str, str] = {}
    for (line, _), cell, label, split in zip(
        sheet.rows, sheet.files(), sheet.labels(), sheet.splits()
    ):
        file = finder.find(cell, sheet.folder, split)
        if not file or _in_other_folders(written_as.setdefault(file, cell), cell):
            missing.append(f"line {line}: {cell}")
        else:
            entries.append(TableEntry(file, label, split, table, line))
    what = f"{table}: {len(missing):,} of its images are missing, or match several files."
    if missing and not entries:
        raise InputError(f"{what} Correct its paths:{listing(missing)}")
    if missing:
        questions.missing(sheet.dataset, what, listing(missing))
    return entries


def open_sheets(location: Location, sheets: Sequence[Sheet], layout: str) -> DatasetSplits:
    """Index the files on the disk that some label sheets name."""
    entries = [entry for sheet in sheets for entry in entries_of(sheet, location.finder)]
    name_unlisted(location, entries)
    return from_entries(location, with_class_folders(location, entries), layout, sheets)


def name_unlisted(location: Location, entries: Sequence[TableEntry]) -> None:
    """Note the images that lie in a folder with listed ones, but are in no row."""
    listed = {entry.file for entry in entries}
    for folder in set(map(split_names.folder_of, listed)) if location.path.is_dir() else ():
        prefix = f"{folder}/" if folder else ""
        found = (entry.name for entry in walk.entries(location.path / folder))
        if left := [name for name in found if prefix + name not in listed and is_image_name(name)]:
            more = f", like {len(left) - 1:,} more beside it" if left[1:] else ""
            location.ledger.leave(location.path / folder / left[0], f"it is in no row{more}")


def with_class_folders(location: Location, entries: list[TableEntry]) -> list[TableEntry]:
    """Add the images of each split that has class folders, and that no entry is in."""
    touched = {entry.file.partition("/")[0] for entry in entries}
    listed = {entry.split for entry in entries}
    added = []
    for split, folder in location.split_folders.items():
        if folder.name not in touched and split not in listed and sampled_classes(folder, split):
            files = folders.index_folder(folder).names()
            places = split_names.folder_roles(map(split_names.folder_of, files), split)
            classes = (
                places.get(split_names.folder_of(file), split_names.FolderRole()).classes
                for file in files
            )
            added += [
                TableEntry(f"{folder.name}/{file}", "".join(found[:1]), split, str(folder))
                for file, found in zip(files, classes)
            ]
    named = sorted({entry.label for entry in added if entry.split == TRAIN})
    numbers = {entry.label for entry in entries}
    if named and not named[0].isdecimal() and numbers <= set(map(str, range(len(named)))):
        log.warning(
            "%s: its labels are taken to count the sorted class folders from 0 (%s, ...).",
            *(entries[0].table, named[0]),
        )
        entries = [entry._replace(label=named[int(entry.label)]) for entry in entries]
    return entries + added


def from_entries(
    location: Location,
    entries: Sequence[TableEntry],
    layout: str,
    sheets: Sequence[Sheet] = (),
    classes: Sequence[str] = (),
    index: Callable[[list[str]], FileSource] | None = None,
) -> DatasetSplits:
    """Return the splits of some entries, each sorted by file.

    Args:
        location: The data.
        entries: Its labelled files. Those without a split get that of their folder, or train.
        layout: What was found, for the log.
        sheets: The tables that they are from.
        classes: The classes in their published order, if there is one.
        index: Indexes some of the files. By default they are on the disk.
    """
    is_multi_label = location.dataset.task == "multi-label"
    by_split = collections.defaultdict(list)
    merged = _merged(_with_splits(location, entries), is_multi_label)
    for file in sorted(merged, key=walk.normalize_nfc):
        by_split[merged[file].split].append(merged[file])
    if len(by_split) > 1 and TEST in by_split and not any(entry.label for entry in by_split[TEST]):
        log.warning(
            "The test images of %s have no labels, and are unused.", by_split.pop(TEST)[0].table
        )
    splits = {}
    for split, rows in by_split.items():
        files = [row.file for row in rows]
        source = index(files) if index else index_files(location.folder, files)
        splits[str(split)] = labels.Labelled.of(source, (row.label for row in rows))
        location.ledger.use(*(location.folder / top for top in {_top(file) for file in files}))
    for sheet in sheets:
        location.ledger.use(sheet.path)
        sheet.is_applied = True
    columns = sheets[0].target_names if sheets else []
    if any(sheet.target_names != columns for sheet in sheets) and len(columns) > 1:
        raise InputError(f"{sheets[0].path}: other splits have other columns. Order them alike.")
    return labels.with_labels(layout, splits, location.dataset, entries[0].table, columns, classes)


def _with_splits(location: Location, entries: Sequence[TableEntry]) -> list[TableEntry]:
    """Return the entries with a split each. Beside a val, trainval is one more word for train."""
    places = split_names.folder_roles(
        split_names.folder_of(entry.file) for entry in entries if not entry.split
    )
    if not location.path.is_dir() and len({place.split for place in places.values()}) == 1:
        places = {}  # a table that is given by itself is all the data
    meaning = split_names.resolve_split_names({entry.split: entry.split for entry in entries})

    def split_of(entry: TableEntry) -> str:
        if entry.split:
            return meaning.get(entry.split, TRAIN)
        return (
            places.get(split_names.folder_of(entry.file), split_names.FolderRole()).split or TRAIN
        )

    return [entry._replace(split=split_of(entry)) for entry in entries]


def _merged(entries: Sequence[TableEntry], is_multi_label: bool) -> dict[str, TableEntry]:
    """Return one entry for each file. A file in training and in another split is not trained on."""
    merged: dict[str, TableEntry] = {}
    in_two = []
    for entry in entries:
        first = merged.setdefault(entry.file, entry)
        if first is entry:
            continue
        if first.label != entry.label and not is_multi_label:
            other = "" if first.table == entry.table else f" of {entry.table}"
            raise InputError(
                f"{first.table}, lines {first.line} and {entry.line}{other}: give {entry.file} "
                "different labels. Keep one, or set dataset.task to multi-label."
            )
        label = first.label if first.label == entry.label else first.label + LIST_MARK + entry.label
        split = max(first.split, entry.split, key=SPLITS.index)
        merged[entry.file] = first._replace(label=label, split=split)
        if first.split != entry.split:
            in_two.append(entry)
    if in_two:
        warn_of_overlap(len(in_two), in_two[0].file)
    return merged


def warn_of_overlap(count: int, example: str) -> None:
    """Say that some images are listed in two splits."""
    log.warning(
        "%d images, such as %s, are listed in two splits. They are not trained on.", count, example
    )


def _in_other_folders(first: str, second: str) -> bool:
    """Return whether two cells that led to one file differ in more than how much they leave out."""
    if first == second:
        return False
    ends = (cell.replace("\\", "/").casefold().split("/")[-2::-1] for cell in (first, second))
    return any(one != other and "." not in (one, other) for one, other in zip(*ends))


def _top(file: str) -> str:
    return file.partition("/")[0] if "/" in file else "."
