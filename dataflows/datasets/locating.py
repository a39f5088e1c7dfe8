"""A first look at a path: where in it the data begins, and whether it has masks."""

from pathlib import Path

from launcher.config.schema import DatasetSettings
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
from launcher.dataflows.datasets.version_1.location import OldLocation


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
    if walk.named(folders, (*pascal_voc.DEVKIT_FOLDERS, "segmentationclass", "segmentationobject")):
        return True
    if cityscapes.detect(location) or oxford_pets.detect(location):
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


def locate(
    path: Path, dataset: DatasetSettings, with_train: bool = True, instances: bool = False
) -> Location:
    """Return the location of the data at a path, under the rules of dataset.reader_version."""
    if dataset.reader_version == 1:
        return OldLocation(path, not dataset.format, with_train, instances, dataset=dataset)
    return Location(_unwrapped(path), not dataset.format, with_train, instances, dataset=dataset)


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
