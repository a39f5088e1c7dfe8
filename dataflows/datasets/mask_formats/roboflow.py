"""The `roboflow` format for masks: N.jpg beside N_mask.png, with the classes in _classes.csv."""

import dataclasses
from pathlib import Path

from launcher.core import limits
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.mask_formats import images_and_masks
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables.parsing import find_header, read_table
from launcher.dataflows.examples import MASK

_COLUMNS = {"value": ("pixelvalue",), "class": ("class",)}
_MOST_CLASSES = 256


def detect(location: Location) -> bool:
    """Return whether the location is one split, with a _classes.csv of pixel values."""
    table = _table(location)
    return bool(table and find_header(read_text(table, limits.TABLE_BYTES), _COLUMNS.values()))


def open_splits(location: Location) -> DatasetSplits:
    """Pair the files, and name the classes."""
    table, by_value = _table(location), dict[int, str]()
    assert table is not None
    for line, cells in read_table(read_text(table, limits.TABLE_BYTES), str(table), _COLUMNS):
        value = cells["value"].removesuffix(".0")
        if (
            not value.isdecimal()
            or len(value) > 3
            or int(value) >= _MOST_CLASSES
            or int(value) in by_value
        ):
            raise InputError(f"{table}, line {line}: should have a new pixel value of 0 to 255.")
        by_value[int(value)] = cells["class"]
    names = [by_value.get(value, str(value)) for value in range(max(by_value, default=0) + 1)]
    # Roboflow keeps 0 for the background even if a project has a class of that name.
    names = [f"{name} {at}" if name in names[:at] else name for at, name in enumerate(names)]
    location.ledger.use(table)
    data = images_and_masks.open_splits(location)
    return dataclasses.replace(data, layout="a Roboflow export", class_names=tuple(names))


def _table(location: Location) -> Path | None:
    return walk.named(location.files, ("_classes.csv",))


FORMAT = DatasetFormat(
    name="roboflow",
    target=MASK,
    expects="N.jpg, N_mask.png and _classes.csv in each split",
    detect=detect,
    open=open_splits,
    clues=r"^_classes\.csv$|roboflow",
)
