"""A first look at a path: where in it the data begins, and which target it seems to have."""

import os
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.dataflows.datasets import imagenet_labels, registry
from launcher.dataflows.datasets.box_formats import finding
from launcher.dataflows.datasets.files import ledger, walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.mask_formats import (
    cityscapes,
    images_and_masks,
    oxford_pets,
    pairing,
    pannuke,
    parquet,
    pascal_voc,
)
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.datasets.tables.parsing import is_image_name
from launcher.dataflows.targets import BOXES, LABEL, MASK, TargetType


def locate(path: Path, target: TargetType) -> Path:
    """Return where the data begins in an existing path, past the folders that only wrap it."""
    if target is BOXES:
        return Path(os.path.abspath(path))  # noqa: PTH100  (without .. and with its links)
    if target is LABEL:
        return _unwrapped(imagenet_labels.skip_kaggle_folders(path))
    return _unwrapped(pascal_voc.skip_devkit_folders(path) if path.is_dir() else path)


@walk.remembering()
def guess_target(dataset: DatasetSettings) -> TargetType:
    """Return the target type that data seems to have, for a command that names no experiment."""
    if not (path := dataset.path):
        return LABEL
    formats = registry.formats_named(dataset.format) if dataset.format else registry.FORMATS
    targets = list(dict.fromkeys(entry.target for entry in formats))
    if len(targets) > 1 and BOXES in targets:
        if _has_only_boxes(path):
            return BOXES
        targets.remove(BOXES)
    if len(targets) == 1:
        return targets[0]
    return MASK if not dataset.task and has_masks(path) else LABEL


def has_masks(root: Path, beside_images: bool = True, depth: int = 2) -> bool:
    """Return whether a path, or a folder up to `depth` levels below it, seems to hold masks.

    It looks at a few folders only, so it is quick on a large set of labelled images. Without
    `beside_images`, masks count only where the images cannot be read apart from them.
    """
    location = Location(root)
    if beside_images and parquet.detect(location):
        return True
    if not root.is_dir():
        return False
    folders = location.subfolders
    if any(entry.hints(location) for entry in registry.candidates(MASK, None)):
        return True
    if images_and_masks.has_mask_folder(root) and (beside_images or not location.split_folders):
        return True
    files = [entry.name for entry in walk.entries(root) if not entry.is_dir()]
    if beside_images and pairing.masks_beside_images(name for name in files if is_image_name(name)):
        return True
    inner = next(iter(location.split_folders.values()), None) or next(iter(folders), None)
    if inner is not None:
        return (depth > 0 and has_masks(inner, beside_images, depth - 1)) or (
            depth == 2 and pannuke.detect(location)
        )
    arrays = [name for name in files if name.lower().endswith(".npy")]
    has_labels = any({"y", "labels"} & set(names.words(name)) for name in arrays)
    return bool(arrays) and not has_labels and not next(walk.images_below(root), None)


def _has_only_boxes(path: Path) -> bool:
    """Return whether data has boxes, and neither masks nor a folder for each class."""
    location, formats = Location(path.absolute()), registry.candidates(BOXES, None)
    if not (path.exists() and any(entry.hints(location) for entry in formats)):
        return False
    return not (path.is_dir() and (location.has_class_folders or _has_mask_images(path)))


def _has_mask_images(root: Path) -> bool:
    """Return whether a folder near the top is named for masks or annotations, and has images."""
    for folder in finding.folders_near(root):
        for inner in walk.subfolders(folder):
            is_named = names.names_masks(inner.name) or inner.name.lower().startswith(
                "segmentation"
            )
            if is_named and next(walk.images_below(inner), None):
                return True
    return any((folder / "CLS-LOC").is_dir() for folder in finding.folders_near(root))  # ILSVRC12


def _unwrapped(path: Path) -> Path:
    """Return the folder inside the one that an archive was unpacked to, if that is all it holds."""
    inner = path
    for _ in range(4):
        folders = walk.subfolders(inner) if inner.is_dir() else []
        if len(folders) != 1 or (
            names.split_word(folders[0].name) and not walk.subfolders(folders[0])
        ):
            break
        has_data = any(file.parent == inner for file in ledger.data_files(inner))
        if has_data or len(walk.entries(inner)) > len(walk.other_files(inner)) + 1:
            break
        inner = folders[0]
        if _is_a_whole_data_set(inner):
            return inner
    return path


def _is_a_whole_data_set(folder: Path) -> bool:
    """Return whether a folder has splits, tables or the like, which a class or a split has not."""
    location = Location(folder)
    if (
        len(location.split_folders) > 1
        or cityscapes.detect(location)
        or oxford_pets.detect(location)
    ):
        return True
    if names.split_word(folder.name):
        return False
    files = [file for file in ledger.data_files(folder) if file.suffix.lower() != ".json"]
    has_tables = any(file.suffix.lower() != ".txt" or names.split_word(file.stem) for file in files)
    is_voc = walk.named(location.subfolders, ("segmentationclass", "segmentationobject"))
    return (
        bool(is_voc or location.split_folders)
        or (has_tables and len(files) < 100)
        or (folder / "images.txt").is_file()
    )
