"""Indexes folders of image files, and gives their classes the same labels in both splits."""

from pathlib import Path

import numpy as np

from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk, wnids
from launcher.dataflows.datasets.file_index import FileSource, IndexBuilder, indexed
from launcher.dataflows.datasets.splits import DatasetSplits, Subset


def split_folders(subfolders: list[Path]) -> tuple[Path | None, Path | None]:
    """Return the training and the validation folder among `subfolders`, each None if missing."""
    folders = [folder for folder in subfolders if "devkit" not in folder.name.lower()]
    train, val = walk.named(folders, walk.TRAIN_NAMES), walk.named(folders, walk.VAL_NAMES)
    only = None if train and val else train or val
    if only and not walk.subfolders(only):
        others = (
            folder
            for folder in folders
            if folder.name.lower() not in walk.TRAIN_NAMES + walk.VAL_NAMES
        )
        if any(next(walk.images_below(folder), None) for folder in others):
            return None, None  # a class called "train", beside "bus" and "car"
    return train, val


def has_class_folders(roots: list[Path]) -> bool:
    """Return whether at least two folders directly in `roots` hold images."""
    subfolders = (folder for root in roots for folder in walk.subfolders(root))
    with_images = (folder for folder in subfolders if next(walk.images_below(folder), None))
    return all(next(with_images, None) for _ in range(2))


def index_folder(folder: Path) -> FileSource:
    """Index the images below a folder, labelled by the subfolder that they are in."""

    def fill(index: IndexBuilder) -> None:
        for name, size in walk.images_below(folder, index.watch):
            label, slash, _ = name.partition("/")
            index.add(name, size, walk.normalize_nfc(label) if slash else None)

    image_source = indexed(folder, "folder", fill)
    if not len(image_source):
        raise InputError(
            f"{folder}: holds no images. Give the folder with the images or their class folders."
        )
    if image_source.classes and image_source.labels.min() < 0:
        raise InputError(
            f"{folder}: has both class folders ({image_source.classes[0]}) and loose images "
            f"({image_source.name(int(image_source.labels.argmin()))}). Move the loose ones into "
            "a class, or out of the folder."
        )
    return image_source


def from_sources(layout: str, train: FileSource | None, val: FileSource | None) -> DatasetSplits:
    """Return splits whose labels mean the same in both. ImageNet's wnids get their true indices."""
    known = sorted(train.classes) if train is not None else []
    extra = sorted(set(val.classes) - set(known)) if val is not None else []
    names = tuple(known + extra)
    if names and set(names) <= set(wnids.all_wnids()):
        names, layout = wnids.all_wnids(), layout.replace("class folders", "ILSVRC12 wnid folders")
    elif (
        train is not None
        and val is not None
        and known
        and extra
        and not set(known) & set(val.classes)
    ):
        raise InputError(
            f"{val.root}: has classes such as {extra[0]}, and none of the training classes, such "
            f"as {known[0]}. Name them alike."
        )
    elif known and extra:
        log.warning(
            "%d classes, such as %s, are in validation but not in training.", len(extra), extra[0]
        )
    indices = {name: place for place, name in enumerate(names)}

    def labelled(image_source: FileSource | None) -> Subset | None:
        if image_source is None:
            return None
        table = np.array([indices[name] for name in image_source.classes], np.int32)
        return Subset.whole(
            image_source, table[image_source.labels] if image_source.classes else None
        )

    return DatasetSplits(layout, labelled(train), labelled(val), names)
