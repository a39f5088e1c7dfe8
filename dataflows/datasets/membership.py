"""Tells whether a file is part of a data set, without reading any image."""

import contextlib
import functools
import os
import re
from pathlib import Path

from launcher.core.errors import InputError
from launcher.core.paths import as_path
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.label_formats import tfrecord
from launcher.dataflows.datasets.tables import sheet
from launcher.dataflows.formats.images import IMAGE_SUFFIXES, looks_like_image

_DATA_SUFFIXES = IMAGE_SUFFIXES | {
    ".npz",
    ".npy",
    ".mat",
    ".tar",
    ".gz",
    ".bin",
    ".xml",
    ".yaml",
    *sheet.SUFFIXES,
}
_LABEL_FILE = re.compile(  # these are read from beside or above the data
    r"(?i).*[-._]idx[0-9][-._]ubyte(\.gz)?|.*devkit.*\.tar(\.gz)?|meta\.mat|loc_val_solution\.csv"
    r"|(val|synsets|synset_words|ilsvrc2012_validation_ground_truth)\.txt"
)


class DataFiles:
    """The files that are read for the data at `path`, or that would be if they were there."""

    def __init__(self, path: Path) -> None:
        self.path, self._real = path, path.resolve()

    def holds(self, file: Path) -> bool:
        """Return whether the existing `file` is one of them."""
        real = file.resolve()
        if real == self._real or (_LABEL_FILE.fullmatch(file.name) and self._is_near(real)):
            return True
        if not _may_be_data(real):
            return False
        folders, files = self._places
        return real.parent in folders or real in files

    def would_take(self, file: Path) -> bool:
        """Return whether a new image of this name would be read as an example."""
        real = file.resolve()
        if real.suffix.lower() not in IMAGE_SUFFIXES or not real.is_relative_to(self._real):
            return False
        below = [folder for folder in real.parents if self._real in folder.parents]
        return not any(
            walk.is_system_file(folder.name) or walk.holds_only_runs(folder) for folder in below
        )

    def _is_near(self, real: Path) -> bool:
        return any(real.is_relative_to(folder) for folder in self._real.parents[:4])

    @functools.cached_property
    def _places(self) -> tuple[set[Path], set[Path]]:
        """The real paths of the data's folders, and of the files that links and tables name."""
        folders: set[Path] = set()
        files: set[Path] = set()
        waiting = [self._real] if self._real.is_dir() else []
        while waiting:
            folders.add(folder := waiting.pop())
            for entry in _listed(folder):
                if entry.is_dir():
                    waiting += {as_path(entry.path).resolve()} - folders
                elif entry.is_symlink():
                    files.add(as_path(entry.path).resolve())
        with contextlib.suppress(InputError):
            location = Location(self.path)
            for table in location.sheets:
                found = (
                    location.finder.find(cell, table.folder, table.split) for cell in table.files()
                )
                files |= {(location.folder / file).resolve() for file in found if file}
        return folders, files


def _listed(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return walk.entries(folder)
    except InputError:
        return []


def _may_be_data(file: Path) -> bool:
    if file.suffix.lower() in _DATA_SUFFIXES or tfrecord.SHARD.fullmatch(file.name):
        return True
    try:
        with file.open("rb") as opened:
            return looks_like_image(opened.read(16))
    except OSError:
        return False
