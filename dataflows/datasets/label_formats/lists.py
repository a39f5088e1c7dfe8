"""The `lists` format: train.txt and val.txt, with a file and its label on each line."""

from launcher.core import limits
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats import table
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.datasets.tables.sheet import Sheet
from launcher.dataflows.examples import LABEL

_NAME_FILES = ("classes.txt", "class_names.txt", "classnames.txt", "labels.txt")


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, a list of files with labels."""
    return bool(_lists(location))


def open_splits(location: Location) -> DatasetSplits:
    """Index the listed files. Numbered classes get the names of classes.txt or of their folders."""
    sheets = _lists(location)
    entries = [entry for sheet in sheets for entry in listing.entries_of(sheet, location.finder)]
    listing.name_unlisted(location, entries)
    names = {}
    if all(entry.label.isascii() and entry.label.isdecimal() for entry in entries):
        names = _listed_names(location, sheets, entries) or _folder_names(entries)
    if names:
        entries = [entry._replace(label=names[int(entry.label)]) for entry in entries]
    entries = listing.with_class_folders(location, entries)
    layout = f"the lists {', '.join(sheet.path.name for sheet in sheets)}"
    return listing.from_entries(location, entries, layout, sheets, list(names.values()))


def _lists(location: Location) -> list[Sheet]:
    return table.chosen(location, lambda sheet: sheet.parsed.is_list)


def _listed_names(
    location: Location, sheets: list[Sheet], entries: list[listing.TableEntry]
) -> dict[int, str]:
    """Return the name of each label from a file with a class on each line, if there is one."""
    path = walk.named(walk.other_files(sheets[0].path.parent), _NAME_FILES)
    if not path or any(sheet.path == path for sheet in location.sheets):
        return {}
    lines = list(filter(None, map(str.strip, read_text(path, limits.TABLE_BYTES).split("\n"))))
    numbers = {int(entry.label) for entry in entries}
    parts = [line.split(maxsplit=1) for line in lines]
    if all(len(part) == 2 and part[0].isdecimal() for part in parts):
        names = dict(sorted((int(number), name) for number, name in parts))
        if 0 in numbers and min(names) == 1:  # the labels count from 0, and the lines from 1
            names = {number - 1: name for number, name in names.items()}
    else:
        names = dict(enumerate(lines, int(min(numbers) > 0 and max(numbers) == len(lines))))
    if not numbers <= names.keys() or len(set(names.values())) < len(names):
        raise InputError(f"{path}: should name each label of {sheets[0].path.name} once.")
    location.ledger.use(path)
    return {number: walk.normalize_nfc(name) for number, name in names.items()}


def _folder_names(entries: list[listing.TableEntry]) -> dict[int, str]:
    """Return the name of each label if the labels count from 0, and each has its own folder."""
    places = split_names.folder_roles(split_names.folder_of(entry.file) for entry in entries)
    pairs = {
        (int(entry.label), place.classes[-1])
        for entry in entries
        if (place := places.get(split_names.folder_of(entry.file))) and place.classes
    }
    names = dict(sorted(pairs))
    is_one_to_one = len(pairs) == len(names) == len(set(names.values()))
    are_all_named = list(names) == list(
        range(max(int(entry.label) for entry in entries) + 1)[: len(names) + 1]
    )
    return names if is_one_to_one and are_all_named else {}


FORMAT = DatasetFormat(
    name="lists",
    target=LABEL,
    expects="train.txt and val.txt, with a file and its label on each line",
    detect=detect,
    open=open_splits,
    clues=r"(train|val|test|list).*\.(txt|lst)$",
)
