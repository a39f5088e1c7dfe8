"""The `table` format: a table with a row for each image, or such a table for each split."""

import collections
from collections.abc import Callable

from launcher.core.errors import InputError
from launcher.dataflows.datasets import split_names
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.datasets.tables.sheet import Sheet, is_named_as_table, open_sheet
from launcher.dataflows.examples import LABEL


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, a label table that has a header."""
    if location.path.is_dir():
        return bool(chosen(location, _has_header))
    return is_named_as_table(location.path)


def open_splits(location: Location) -> DatasetSplits:
    """Index the files that the location's tables name."""
    sheets = chosen(location, _has_header) if location.path.is_dir() else [_given_table(location)]
    tables = ", ".join(dict.fromkeys(sheet.path.name for sheet in sheets))
    return listing.open_sheets(location, sheets, f"the label table {tables}")


def chosen(location: Location, is_wanted: Callable[[Sheet], bool]) -> list[Sheet]:
    """Return the wanted sheets that label the data, unless the guess prefers its class folders.

    It prefers those to a sheet that agrees with them, or whose labels are only a guess. A table
    that disagrees with them raises `InputError`.
    """
    wanted = list(filter(is_wanted, location.sheets))
    if not wanted:
        return []
    if not (location.guessing and location.has_class_folders) or location.dataset.label_column:
        return listing.label_sheets(location, wanted, location.finder)
    relevant = [sheet for sheet in wanted if listing.is_about(sheet, location.finder)]
    sheets = listing.label_sheets(location, relevant, location.finder)
    classes = _classes_by_label(location, sheets)
    folders = set().union(*classes.values())
    if len(folders) == 1 < len(classes):  # the other folders hold something else
        return sheets
    if sum(map(len, classes.values())) == len(classes) == len(folders):
        for sheet in sheets:
            location.ledger.leave(sheet.path, "the class folders give the same classes")
        return []
    if all(sheet.parsed.is_list and sheet.split for sheet in sheets):
        return sheets
    for sheet in sheets:
        cure = "set dataset.format to table or folders"
        if sheet.roles.is_certain or sheet.split:
            raise InputError(
                f"{sheet.path}: gives other classes than the folders beside it do. Give the table "
                f"itself with --data, or {cure}."
            )
        location.ledger.leave(sheet.path, f"the folders beside it are the classes; {cure}")
    return []


def _has_header(sheet: Sheet) -> bool:
    return not sheet.parsed.is_list


def _classes_by_label(location: Location, sheets: list[Sheet]) -> dict[str, set[tuple[str, ...]]]:
    """Return the class folders that the images of each label are in."""
    found = {
        (split_names.folder_of(file), label)
        for sheet in sheets
        for cell, label in zip(sheet.files(), sheet.labels())
        if label and (file := location.finder.find(cell, sheet.folder, sheet.split))
    }
    places, classes = (
        split_names.folder_roles(folder for folder, _ in found),
        collections.defaultdict(set),
    )
    for folder, label in found:
        classes[label].add(places.get(folder, split_names.FolderRole()).classes[:1])
    return classes


def _given_table(location: Location) -> Sheet:
    path = location.path
    sheet = next(iter(location.sheets), None) or open_sheet(
        path, "", None, location.dataset, None, True
    )
    if sheet and sheet.parsed.is_list and not listing.is_about(sheet, location.finder):
        sheet = None
    if not sheet:
        raise InputError(
            f"{path}: has no header row with a column of image files. Add one, or name that column "
            "with dataset.file_column."
        )
    if not sheet.roles.labels:
        raise InputError(f"{path}: has no labels: {sheet.roles.doubt or 'add a column of them'}.")
    return sheet


FORMAT = DatasetFormat(
    name="table",
    target=LABEL,
    expects="a CSV or TSV with a column of files and one of labels",
    detect=detect,
    open=open_splits,
    clues=r"\.(csv|tsv|xlsx?|json)$",
)
