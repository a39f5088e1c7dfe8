"""`tar`: one file a split, in which an image's class is the folder that it is directly in."""

import dataclasses
from pathlib import Path, PurePosixPath

from launcher.dataflows.datasets import folders, imagenet_labels
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.label_formats import tar
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.wnids import all_wnids


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, a tar file."""
    return any(map(tar.is_tar, location.files)) and not location.prefers_image_folders


def open_dataset(location: Location) -> DatasetSplits:
    """Index the location's tar files. A file's name says which split it is."""
    files = location.by_split(filter(tar.is_tar, location.files))
    sources, label_file = {}, ""
    if "train" in files and (location.with_train or "val" not in files):
        sources["train"] = _index(files["train"][0])
    if "val" in files:
        val = _index(files["val"][0])
        sources["val"], label_file = imagenet_labels.attach_labels(val, location.folder, True)
    return folders.from_sources(location, sources, label_file)


def _index(path: Path) -> FileSource:
    members = tar.index_members(path.parent, [path])
    rows = tar.image_rows(members)
    parents = [PurePosixPath(members.name(row)).parent for row in rows]
    labels = [walk.normalize_nfc(parent.name) for parent in parents]
    has_classes = len(set(parents)) > 1 or labels[0] in all_wnids()
    return members.select(rows, (label if has_classes else None for label in labels))


FORMAT = dataclasses.replace(tar.FORMAT, detect=detect, open=open_dataset)
