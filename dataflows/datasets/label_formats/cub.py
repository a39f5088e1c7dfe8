"""The `cub` format of CUB-200-2011: lists that give each image's id a file, a split and a class."""

from pathlib import Path

from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.split_names import TEST, TRAIN
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.datasets.tables.parsing import read_fields
from launcher.dataflows.examples import LABEL

_LISTS = ("images.txt", "train_test_split.txt", "image_class_labels.txt", "classes.txt")
_SPLITS = {"1": TRAIN, "0": TEST}


def detect(location: Location) -> bool:
    """Return whether the location has images.txt and train_test_split.txt."""
    return all(walk.named(location.files, (name,)) for name in _LISTS[:2])


def open_splits(location: Location) -> DatasetSplits:
    """Index the listed images. Without lists of classes, an image's folder is its class."""
    paths = [walk.named(location.files, (name,)) for name in _LISTS]
    files, splits, labels, names = (_by_id(path) if path else {} for path in paths)
    entries = []
    for line, (number, name) in enumerate(files.items(), 1):
        file = location.finder.find(name, "images")
        split = _SPLITS.get(splits.get(number, ""))
        label = names.get(labels.get(number, "")) if names and labels else Path(name).parent.name
        if not (file and split and label):
            lacking = "file" if not file else "class" if split else f"0 or 1 in {_LISTS[1]}"
            raise InputError(f"{paths[0]}: image {number}, {name}, has no {lacking}. Add it.")
        entries.append(
            listing.TableEntry(file, walk.normalize_nfc(label), split, str(paths[0]), line)
        )
    location.ledger.use(*filter(None, paths if names and labels else paths[:2]))
    return listing.from_entries(location, entries, "CUB's lists")


def _by_id(path: Path) -> dict[str, str]:
    return {key: value for _, (key, value) in read_fields(path, "an id and a value", True)}


FORMAT = DatasetFormat(
    name="cub",
    target=LABEL,
    expects="images/, images.txt and train_test_split.txt",
    detect=detect,
    open=open_splits,
    clues=r"^(train_test_split|images|image_class_labels)\.txt$",
)
