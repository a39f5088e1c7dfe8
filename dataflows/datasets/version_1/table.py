"""`table`: one CSV or TSV with the columns file, label and, optionally, split."""

import dataclasses
import re
from pathlib import Path

from launcher.core import limits
from launcher.core.errors import InputError
from launcher.core.files import read_first_lines, read_text
from launcher.dataflows.datasets import labels
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.label_formats import table
from launcher.dataflows.datasets.sources.file_index import index_files
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables.finder import Finder
from launcher.dataflows.datasets.version_1.location import TEST_NAMES, TRAIN_NAMES
from launcher.dataflows.formats.tables import find_header, read_table

_COLUMNS = {
    "file": (
        *("file", "filename", "path", "image", "filepath", "imagepath", "imagename", "imageid"),
        *("img", "id"),
    ),
    "label": ("label", "class", "category", "target", "classname", "labels"),
}
_SPLIT = {"split": ("split", "set", "subset", "partition")}


def detect(location: Location) -> bool:
    """Return whether the location is a label table, or holds one and no class folders."""
    return bool(_tables(location)) and not (location.guessing and location.has_class_folders)


def open_dataset(location: Location) -> DatasetSplits:
    """Index the files that the table names, sorted by name."""
    path = _tables(location)[0]
    finder, by_split = Finder.below(path.parent), dict[str, dict[str, str]]()
    for line, cells in read_table(read_text(path, limits.TABLE_BYTES), str(path), _COLUMNS, _SPLIT):
        word = cells.get("split", "train").lower()
        split = "train" if word in TRAIN_NAMES else "test" if word in TEST_NAMES else "val"
        if not (file := finder.find(cells["file"])):
            raise InputError(f"{path}, line {line}: {cells['file']} is missing. Put it back.")
        written = (cells["file"], cells["file"].replace("\\", "/"))
        file = next(
            (Path(each).as_posix() for each in written if (path.parent / each).is_file()), file
        )
        by_split.setdefault(split, {})[file] = walk.normalize_nfc(cells["label"])
    texts = {label for rows in by_split.values() for label in rows.values()}
    numbers = {text: re.fullmatch(r"([0-9]{1,9})([.,]0+)?", text) for text in texts}
    are_numbers = all(numbers.values())
    spelling = {
        text: str(int(match[1])) if match and are_numbers else text
        for text, match in numbers.items()
    }
    splits = {}
    for split in ("train", "val" if "val" in by_split else "test"):
        if rows := by_split.get(split):
            files = sorted(rows, key=walk.normalize_nfc)
            source = index_files(path.parent, files)
            splits[split] = labels.Labelled.of(source, (spelling[rows[file]] for file in files))
    return labels.single_labels(f"the label table {path.name}", splits, (), as_indices=True)


def _tables(location: Location) -> list[Path]:
    if location.path.is_dir():
        named = (file for file in location.files if file.suffix.lower() in (".csv", ".tsv"))
        return list(filter(_has_header, named))
    name = location.path.name.lower()
    is_table = name.endswith((".csv", ".tsv", ".txt")) and name != "loc_val_solution.csv"
    return [location.path] if is_table else []


def _has_header(path: Path) -> bool:
    try:
        return bool(find_header(read_first_lines(path, 1 << 16), _COLUMNS.values()))
    except InputError:
        return False


FORMAT = dataclasses.replace(table.FORMAT, detect=detect, open=open_dataset)
