"""The `tiny-imagenet` format: train/WNID/images/, and val/images/ with val_annotations.txt."""

from pathlib import Path

from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.split_names import VAL
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.datasets.tables.parsing import read_fields
from launcher.dataflows.examples import LABEL


def detect(location: Location) -> bool:
    """Return whether the location, or its validation folder, has val_annotations.txt."""
    return _annotations(location) is not None and not location.has_class_folders


def open_splits(location: Location) -> DatasetSplits:
    """Index both splits. The classes are the set's own wnids, and not ILSVRC12's 1,000."""
    path = _annotations(location)
    assert path is not None
    folder, entries = "" if path.parent == location.path else path.parent.name, []
    for line, (name, wnid) in read_fields(path, "a file and its wnid"):
        file = location.finder.find(f"images/{name}", folder) or location.finder.find(name, folder)
        if not file:
            raise InputError(f"{path}, line {line}: {name} is missing. Put it back.")
        entries.append(listing.TableEntry(file, wnid, VAL, str(path), line))
    entries = listing.with_class_folders(location, entries)
    location.ledger.use(path)
    classes = sorted({entry.label for entry in entries})
    return listing.from_entries(location, entries, "Tiny ImageNet", classes=classes)


def _annotations(location: Location) -> Path | None:
    folder = location.split_folders.get(VAL, location.path)
    return (
        walk.named(walk.other_files(folder), ("val_annotations.txt",)) if folder.is_dir() else None
    )


FORMAT = DatasetFormat(
    name="tiny-imagenet",
    target=LABEL,
    expects="train/WNID/, and val/ with val_annotations.txt",
    detect=detect,
    open=open_splits,
    clues=r"^(val_annotations|wnids)\.txt$",
)
