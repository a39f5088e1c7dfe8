"""`images-and-masks`: `images/` and `masks/`, whose files have the same stems."""

import dataclasses
from pathlib import Path

from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.mask_formats import images_and_masks, pairing
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.datasets.version_1.location import TRAIN_NAMES, VAL_NAMES

_LAYOUT = "images and masks"

FolderPair = tuple[Path, Path]  # of images and of masks


def detect(location: Location) -> bool:
    """Return whether the location holds `images/` and `masks/`."""
    return any(_folder_pairs(location))


def open_dataset(location: Location) -> DatasetSplits:
    """Pair each image with its mask. A file without a partner raises `InputError`."""
    train, val = (_open_split(*pair) if pair else None for pair in _folder_pairs(location))
    return DatasetSplits(_LAYOUT, train, val)


def _folder_pairs(location: Location) -> list[FolderPair | None]:
    """Return the folders of training and of validation, each None if missing."""
    images = walk.named(location.subfolders, pairing.IMAGE_FOLDERS)
    masks = walk.named(location.subfolders, pairing.MASK_FOLDERS)
    if images and masks and not location.is_one_split:  # perhaps images/train/ with masks/train/
        inside = walk.subfolders(masks)
        splits = [walk.named(inside, names) for names in (TRAIN_NAMES, VAL_NAMES)]
        if any(splits):
            return [(images / split.name, split) if split else None for split in splits]
    if location.mask_split_folders:
        return [None, None]
    return [pairing.image_and_mask_folders(location.path), None]


def _open_split(image_folder: Path, mask_folder: Path) -> Subset:
    images, masks = pairing.FilesByStem(image_folder), pairing.FilesByStem(mask_folder, ".mat")
    unpaired = [f"{file} has no mask" for file in images.not_in(masks)]
    unpaired += [f"{file} has no image" for file in masks.not_in(images)]
    if unpaired:
        raise InputError(
            f"Images and masks are paired by file stem. Add or remove these:{listing(unpaired)}"
        )
    return Subset.whole(pairing.pair_files(images, masks, list(images.names)), None)


FORMAT = dataclasses.replace(images_and_masks.FORMAT, detect=detect, open=open_dataset)
