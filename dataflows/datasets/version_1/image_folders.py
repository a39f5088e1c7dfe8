"""`folders`: every folder in a split is a class, and classes are sorted as text."""

import dataclasses
from pathlib import Path

from launcher.dataflows.datasets import folders, imagenet_labels
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.label_formats import image_folders, tfrecord
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.version_1.location import TEST_NAMES, has_class_folders


def open_dataset(location: Location) -> DatasetSplits:
    """Index the images below the location."""

    def index(folder: Path) -> FileSource:
        shards = tfrecord.shards_in(folder) if location.guessing else []
        return tfrecord.index_shards(shards) if shards else folders.index_folder(folder)

    train, val = (location.split_folders.get(split) for split in ("train", "val"))
    if not (train or val):
        source, label_file = imagenet_labels.attach_labels(
            index(location.path), location.path, True
        )
        return folders.from_sources(
            location, {"val" if label_file else "train": source}, label_file
        )
    sources, label_file = {}, ""
    if val:
        sources["val"], label_file = imagenet_labels.attach_labels(index(val), val, True)
        is_flat_test = val.name.lower() in TEST_NAMES and not walk.subfolders(val)
        if train and is_flat_test and not sources["val"].classes and has_class_folders([train]):
            sources = {}
    if train and (location.with_train or not sources):
        sources["train"] = index(train)
    return folders.from_sources(location, sources, label_file)


FORMAT = dataclasses.replace(image_folders.FORMAT, open=open_dataset)
