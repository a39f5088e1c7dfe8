"""The `cityscapes` format: leftImg8bit/SPLIT/CITY/ and gtFine/SPLIT/CITY/, with the train ids."""

import re
from pathlib import Path

import numpy as np

from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.mask_formats.images_and_masks import paired
from launcher.dataflows.datasets.sources.mask_sources import PairedFiles
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import MASK

_IGNORED = 255
_CLASSES = {  # the label id of each class, in the order of the train ids
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
_FIRST_INSTANCE = 1000  # lower values of instanceIds are stuff and crowds
_ENDING = re.compile(r"(?i)_(leftImg8bit|gt(?:Fine|Coarse)_(\w+))\.\w+$")


def detect(location: Location) -> bool:
    """Return whether the location has leftImg8bit/ and gtFine/ or gtCoarse/."""
    return all(_folders(location))


def open_splits(location: Location) -> DatasetSplits:
    """Pair each image with its train ids, its label ids turned into those, or its instances."""
    image_root, mask_root = _folders(location)
    assert image_root and mask_root
    inside = [folder.name for folder in walk.subfolders(image_root)]
    splits = {}
    for name, split in (
        split_names.splits_among(inside, inside) or {"": split_names.TRAIN}
    ).items():
        images, masks = image_root / name, mask_root / name
        found = (
            _open_split(location, images, masks)
            if masks.is_dir() or split != split_names.TEST
            else None
        )
        if found and (split != split_names.TEST or _has_labels(found)):
            splits[split] = found
            location.ledger.use(images, masks)
    for name in inside:
        location.ledger.leave(image_root / name, "it is no split with published labels")
    if not splits.keys() - {split_names.TEST}:
        raise InputError(f"{image_root}: has no train/ or val/. Unpack those too.")
    return DatasetSplits.of("Cityscapes", splits, () if location.instances else tuple(_CLASSES))


def _folders(location: Location) -> tuple[Path | None, Path | None]:
    """Return both folders, which may each be in the folder that its archive unpacks to."""
    wrappers = [
        each for each in location.subfolders if re.match("(?i)(leftimg8bit|gtfine)_", each.name)
    ]
    found = location.subfolders + [inner for each in wrappers for inner in walk.subfolders(each)]
    return walk.named(found, ("leftimg8bit", "images")), walk.named(found, ("gtfine", "gtcoarse"))


def _open_split(location: Location, image_folder: Path, mask_folder: Path) -> Subset:
    images, masks = _by_kind(image_folder).get("", {}), _by_kind(mask_folder)
    wanted = ["instanceids"] if location.instances else ["labeltrainids", "labelids"]
    kind = max(wanted, key=lambda kind: len(masks.get(kind, {})))
    missing = [file for key, file in images.items() if key not in masks.get(kind, {})]
    if missing or not images:
        raise InputError(
            f"{mask_folder}: should have a *_{wanted[-1].replace('ids', 'Ids')}.png for each "
            f"*_leftImg8bit.png in {image_folder}.{listing(missing)}"
        )
    relabel = None
    if kind == "labelids":
        relabel = np.full(_IGNORED + 1, _IGNORED, np.int32)
        relabel[list(_CLASSES.values())] = range(len(_CLASSES))
    elif kind == "instanceids":
        relabel = np.arange(1 << 16, dtype=np.int32)
        relabel[:_FIRST_INSTANCE] = 0
    of_images, of_masks = (each.relative_to(location.path) for each in (image_folder, mask_folder))
    files = {
        f"{of_images}/{file}": f"{of_masks}/{masks[kind][key]}" for key, file in images.items()
    }
    return paired(location.path, files, relabel)


def _by_kind(folder: Path) -> dict[str, dict[str, str]]:
    """Return the files below a folder by their kind of mask, and then by their scene."""
    found: dict[str, dict[str, str]] = {}
    for file, _ in walk.images_below(folder):
        if ending := _ENDING.search(file):
            found.setdefault((ending[2] or "").lower(), {})[file[: ending.start()]] = file
    return found


def _has_labels(test: Subset) -> bool:
    """Return False for the published test split, whose masks mark only the car's own bonnet."""
    source = test.image_source
    assert isinstance(source, PairedFiles)
    values = np.unique(source.annotation(0).values).tolist()
    return bool(set(values) - {_IGNORED}) and values != [0]


FORMAT = DatasetFormat(
    name="cityscapes",
    target=MASK,
    expects="leftImg8bit/ and gtFine/",
    detect=detect,
    open=open_splits,
    hints=detect,
    clues=r"leftimg8bit|gtfine|gtcoarse",
)
