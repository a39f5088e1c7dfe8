"""Indexes folders of image files, and makes splits of such indexes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from launcher.core.errors import InputError
from launcher.dataflows.datasets import labels, walk, wnids
from launcher.dataflows.datasets.format import Location, NothingFound
from launcher.dataflows.datasets.sources.file_index import FileSource, IndexBuilder, indexed
from launcher.dataflows.datasets.split_names import TEST, TRAIN, VAL
from launcher.dataflows.datasets.splits import DatasetSplits


def index_folder(folder: Path) -> FileSource:
    """Index the images below a folder, labelled by the subfolder that they are in."""

    def fill(index: IndexBuilder) -> None:
        for name, size in walk.images_below(folder, index.watch):
            label, slash, _ = name.partition("/")
            index.add(name, size, walk.normalize_nfc(label) if slash else None)

    image_source = indexed(folder, "folder", fill)
    if not len(image_source):
        raise NothingFound(
            f"{folder}: holds no images. Give the folder with the images or their class folders."
        )
    return image_source


def from_sources(
    location: Location, sources: Mapping[str, FileSource], label_file: str = ""
) -> DatasetSplits:
    """Return the splits of indexes that are labelled by folder, or by ILSVRC12's `label_file`.

    A test split without labels beside labelled data is left out.
    """
    sources = dict(sources)
    if TEST in sources and any(source.classes for source in sources.values()):
        test = sources[TEST]
        if not test.classes or (VAL in sources and test.labels.min() < 0):
            is_folder = not test.archives and test.root != location.path
            place = test.root if is_folder else test.root / (test.archives or [test.name(0)])[0]
            location.ledger.drop(place, "its test images have no labels")
            del sources[TEST]
    for source in sources.values():
        if source.classes and source.labels.min() < 0:
            raise InputError(
                f"{source.root}: has both class folders ({source.classes[0]}) and loose images "
                f"({source.name(int(source.labels.argmin()))}). Move the loose ones into a class, "
                "or out of the folder."
            )
    layout = _describe(sources.get(VAL) or sources.get(TRAIN) or sources[TEST], label_file)
    splits = {
        name: labels.Labelled(source, source.classes, source.labels)
        for name, source in sources.items()
    }
    data = labels.with_labels(layout, splits, location.dataset)
    folder = location.split_folders.get(VAL) or location.split_folders.get(TEST)
    if folder and (VAL in sources or TEST in sources):
        return dataclasses.replace(data, split_note=f"validation in {folder.name}/")
    return data


def _describe(image_source: FileSource, label_file: str) -> str:
    if not image_source.archives:
        kind = "class folders" if image_source.classes and not label_file else "a flat folder"
    elif image_source.archives[0].lower().endswith(".tar"):
        kind = "tar files"
    else:
        is_ilsvrc12 = set(image_source.classes) <= set(wnids.all_wnids())
        kind = "ILSVRC12 TFRecord shards" if is_ilsvrc12 else "TFRecord shards"
    return f"ILSVRC12 as {kind} with {label_file}" if label_file else kind
