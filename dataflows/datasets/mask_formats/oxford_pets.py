"""The `oxford-pets` format for masks: images/, and annotations/trimaps/ with the values 1 to 3."""

from pathlib import Path

import numpy as np

from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.mask_formats import pairing
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import MASK

_CLASSES = ("background", "pet", "border")
_LABELS = np.array([255, 1, 0, 2, 255], np.int32)  # by a trimap's value


def folders(location: Location) -> tuple[Path | None, Path | None]:
    """Return images/ and annotations/trimaps/, each None if missing."""
    annotations = walk.named(location.subfolders, ("annotations",))
    trimaps = annotations and walk.named(walk.subfolders(annotations), ("trimaps",))
    return walk.named(location.subfolders, ("images",)), trimaps


def detect(location: Location) -> bool:
    """Return whether the location has both folders."""
    return all(folders(location))


def open_splits(location: Location) -> DatasetSplits:
    """Pair the files. annotations/trainval.txt and test.txt split them, as they do any data."""
    images, masks = (pairing.FilesByStem(folder) for folder in folders(location) if folder)
    if unpaired := images.not_in(masks):
        raise InputError(
            f"{masks.folder}: has no trimap for these:{listing(list(map(str, unpaired)))}"
        )
    files = pairing.pair_files(images, masks, list(images.names))
    files.relabel = _LABELS
    location.ledger.use(images.folder, masks.folder)
    return DatasetSplits("Oxford-IIIT Pet's trimaps", Subset.whole(files, None), None, _CLASSES)


FORMAT = DatasetFormat(
    name="oxford-pets",
    target=MASK,
    expects="images/ and annotations/trimaps/",
    detect=detect,
    open=open_splits,
    hints=detect,
    clues=r"^trimaps$",
)
