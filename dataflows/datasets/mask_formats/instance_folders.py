"""The `instance-folders` format of the Data Science Bowl: a folder of masks for each image."""

import itertools

import numpy as np

from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.mask_formats import pairing
from launcher.dataflows.datasets.sources.file_index import index_files
from launcher.dataflows.datasets.sources.mask_sources import PairedFiles
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import MASK


def detect(location: Location) -> bool:
    """Return whether the location is one split, of folders with one image in `images/`."""
    if location.mask_split_folders or walk.named(location.subfolders, pairing.IMAGE_FOLDERS):
        return False
    folders = (
        walk.named(walk.subfolders(case), pairing.IMAGE_FOLDERS) for case in location.subfolders
    )
    counts = (len(list(itertools.islice(walk.images_below(each), 2))) for each in folders if each)
    return set(counts) == {1} and any(
        walk.named(walk.subfolders(case), pairing.MASK_FOLDERS) for case in location.subfolders
    )


def open_splits(location: Location) -> DatasetSplits:
    """Pair the image of each folder with its mask files, of which each is one instance."""
    images: list[str] = []
    masks: list[str] = []
    starts = [0]
    for case in location.subfolders:
        pair = pairing.image_and_mask_folders(case)
        found = [name for name, _ in walk.images_below(pair[0])] if pair else []
        if not pair or len(found) != 1:
            raise InputError(f"{case}: should have images/ with one image, and masks/.")
        image_folder, mask_folder = pair
        images.append(f"{case.name}/{image_folder.name}/{found[0]}")
        masks += [
            f"{case.name}/{mask_folder.name}/{name}" for name, _ in walk.images_below(mask_folder)
        ]
        starts.append(len(masks))
    if not masks:
        raise InputError(f"{location.path}: no image has a mask.")
    location.ledger.use(*location.subfolders)
    files = PairedFiles(
        index_files(location.path, images),
        index_files(location.path, masks),
        np.array(starts),
        file_per_instance=True,
    )
    return DatasetSplits(
        "a folder of instance masks for each image", Subset.whole(files, None), None
    )


FORMAT = DatasetFormat(
    name="instance-folders",
    target=MASK,
    expects="a folder for each image, with its own images/ and masks/ (Data Science Bowl)",
    detect=detect,
    open=open_splits,
    clues="^stage1",
)
