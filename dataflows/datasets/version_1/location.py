"""Which folders and files are splits and classes."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import Location

_ENDINGS = ("", "_set", "_data", "_images")
TRAIN_NAMES = (
    *(word + ending for ending in _ENDINGS for word in ("train", "training")),
    "ilsvrc2012_img_train",
)
TEST_NAMES = tuple(word + ending for ending in _ENDINGS for word in ("test", "testing"))
VAL_NAMES = (  # the first one found counts
    *(word + ending for ending in _ENDINGS for word in ("val", "valid", "validation")),
    "ilsvrc2012_img_val",
    *TEST_NAMES,
)

_IS_VAL = re.compile(r"(?i)(?<![a-z])(val|valid|validation)(?![a-z])")
_IS_TEST = re.compile(r"(?i)(?<![a-z])test(?![a-z])")


class OldLocation(Location):
    """A location that knows a few names of splits, and has no test split."""

    @functools.cached_property
    def split_folders(self) -> dict[str, Path]:
        folders = [folder for folder in self.subfolders if "devkit" not in folder.name.lower()]
        found = _splits(folders, TRAIN_NAMES)
        if len(found) == 1 and not walk.subfolders(*found.values()):
            others = (each for each in folders if each.name.lower() not in TRAIN_NAMES + VAL_NAMES)
            if any(next(walk.images_below(folder), None) for folder in others):
                return {}  # a class called "train", beside "bus" and "car"
        return found

    @functools.cached_property
    def mask_split_folders(self) -> dict[str, Path]:
        return {} if self.is_one_split else _splits(self.subfolders, (*TRAIN_NAMES, "stage1_train"))

    @functools.cached_property
    def has_class_folders(self) -> bool:
        roots = list(self.split_folders.values()) or [self.path]
        return self.path.is_dir() and has_class_folders(roots)

    def by_split(self, files: Iterable[Path]) -> dict[str, list[Path]]:
        files = list(files)
        val = [file for file in files if _IS_VAL.search(file.name)]
        test = [file for file in files if _IS_TEST.search(file.name)]
        found = {"train": [file for file in files if file not in val + test], "val": val or test}
        return {split: files for split, files in found.items() if files}


def has_class_folders(roots: list[Path]) -> bool:
    """Return whether at least two folders directly in `roots` hold images."""
    subfolders = (folder for root in roots for folder in walk.subfolders(root))
    with_images = (folder for folder in subfolders if next(walk.images_below(folder), None))
    return all(next(with_images, None) for _ in range(2))


def _splits(folders: list[Path], train_names: tuple[str, ...]) -> dict[str, Path]:
    found = {"train": walk.named(folders, train_names), "val": walk.named(folders, VAL_NAMES)}
    return {split: folder for split, folder in found.items() if folder}
