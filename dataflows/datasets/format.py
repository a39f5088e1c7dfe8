"""The interface of a dataset format, and the location that a format is asked about."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core.errors import InputError
from launcher.core.paths import as_path
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.finder import Finder
from launcher.dataflows.datasets.ledger import Ledger
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables.sheet import Sheet, find_sheets
from launcher.dataflows.examples import BOXES, Boxes, TargetType

_SAMPLED_FOLDERS = 3


class NothingFound(InputError):
    """A place holds nothing that the format can read. The registry adds what it does hold."""


class OnlyBoxes(InputError):
    """The annotations have boxes, but not the masks or the keypoints that are wanted."""


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or folder of data, and how it is to be read.

    Listings are made on first use, and shared by all formats that look at the location.

    Attributes:
        path: An existing file or folder.
        guessing: False if `dataset.format` names the format. A format then accepts a path that it
            would otherwise leave to another one.
        with_train: False if a training split beside a validation split need not be listed.
        instances: True if masks of instances are wanted, where a format has two kinds of mask.
        is_one_split: True if `path` is the `train/` or `val/` folder of a data set with masks.
        dataset: The config's `dataset` section.
        ledger: Where a format notes the files and folders that it reads.
        objects: What is to be read of each object, in a format with boxes.
        doubts: Why each table that has been read so far cannot be used, by its path.
    """

    path: Path
    guessing: bool = True
    with_train: bool = True
    instances: bool = False
    is_one_split: bool = False
    dataset: DatasetSettings = dataclasses.field(default_factory=DatasetSettings)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    objects: Boxes = BOXES
    doubts: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def folder(self) -> Path:
        """The path if it is a folder, and otherwise the folder that holds it."""
        return self.path if self.path.is_dir() else self.path.parent

    @functools.cached_property
    def files(self) -> list[Path]:
        """The path if it is a file, and otherwise the files directly in it that are not images."""
        return walk.other_files(self.path) if self.path.is_dir() else [self.path]

    @functools.cached_property
    def subfolders(self) -> list[Path]:
        """The folders directly in the path."""
        return walk.subfolders(self.path) if self.path.is_dir() else []

    @functools.cached_property
    def sheets(self) -> list[Sheet]:
        """The tables and lists of images that the path is, or holds."""
        found = find_sheets(self.path, self.dataset, self.ledger)
        self.doubts.update({str(each.path): each.roles.doubt for each in found if each.roles.doubt})
        return found

    @functools.cached_property
    def finder(self) -> Finder:
        """Finds the images that those name."""
        return Finder.below(self.folder)

    @functools.cached_property
    def split_folders(self) -> dict[str, Path]:
        """The folder of each split. Empty if there is none, or if a split has several."""
        folders = [folder for folder in self.subfolders if "devkit" not in folder.name.lower()]
        worded = [folder for folder in folders if split_names.split_word(folder.name)]
        if not worded:
            return {}
        others = (folder for folder in folders if folder not in worded)
        other = next((folder for folder in others if next(walk.images_below(folder), None)), None)
        inner = [each.name for each in walk.subfolders(other)] if other else []
        if len(inner) > 1 and all(map(split_names.split_word, inner)):
            return {}  # bus/train/ and bus/val/, so train/ beside bus/ is a class
        nested = [folder.name for folder in worded if walk.subfolders(folder)]
        siblings = [folder.name for folder in (*worded, other) if folder]
        splits = split_names.splits_among(siblings, nested)
        found = {split: self.path / name for name, split in splits.items()}
        return found if len(found) == len(splits) else {}

    @functools.cached_property
    def mask_split_folders(self) -> dict[str, Path]:
        """The folder of each split of images with masks."""
        return {} if self.is_one_split else self.split_folders

    @functools.cached_property
    def has_class_folders(self) -> bool:
        """Whether the images are in class folders, in training and in validation alike."""
        if not self.path.is_dir():
            return False
        splits = self.split_folders
        wanted = [split for split in split_names.SPLITS if split in splits][:2]
        found = [sampled_classes(splits[split], split) for split in wanted]
        if wanted[1:] == [split_names.TEST] and not any(
            sheet.split == split_names.TEST for sheet in self.sheets
        ):
            found.pop()  # which may have no labels
        found = found or [sampled_classes(self.path, None)]
        return all(found) and len(set().union(*found)) > 1

    @property
    def prefers_image_folders(self) -> bool:
        """Whether the guess takes the folders of images here rather than an archive beside them."""
        return self.guessing and (bool(self.split_folders) or self.has_class_folders)

    def by_split(self, files: Iterable[Path]) -> dict[str, list[Path]]:
        """Return files by the split that their name or folder gives, and the rest under ""."""
        said = {
            file: split_names.split_word(file.name)
            or (split_names.split_word(file.parent.name) if file.parent != self.folder else None)
            for file in files
        }
        splits, found = split_names.resolve_split_names(said), dict[str, list[Path]]()
        for file in said:
            if file in splits or not said[file]:
                found.setdefault(splits.get(file, ""), []).append(file)
        return found

    def archives(self, matches: Callable[[Path], object]) -> list[Path]:
        """Return the files that match: those in the path or else, if no image is, just below it."""
        if found := list(filter(matches, self.files)):
            return [] if self.prefers_image_folders and self._has_images else found
        if not self.subfolders or (self.guessing and self._has_images):
            return []
        return [
            file for folder in self.subfolders for file in walk.other_files(folder) if matches(file)
        ]

    @functools.cached_property
    def _has_images(self) -> bool:
        return any(next(walk.images_below(folder), None) for folder in self.subfolders)


def sampled_classes(folder: Path, split: str | None) -> set[str]:
    """Return the classes of the first few folders of images below a folder."""
    places = split_names.folder_roles(_some_image_folders(folder, depth=4), split).values()
    return {place.classes[0] for place in places if place.classes}


def _some_image_folders(folder: Path, depth: int) -> Iterator[str]:
    entries, count = walk.entries(folder), 0
    if any(not entry.is_dir() and walk.is_image(entry) for entry in entries):
        yield ""
    for entry in entries if depth else ():
        if entry.is_dir() and (found := list(_some_image_folders(as_path(entry.path), depth - 1))):
            yield from (f"{entry.name}/{inner}".rstrip("/") for inner in found)
            if (count := count + 1) == _SAMPLED_FOLDERS:
                return


@dataclasses.dataclass(frozen=True)
class DatasetFormat:
    """One way to lay out a data set on disk. `registry.FORMATS` lists them all.

    Attributes:
        name: The value of `dataset.format` that chooses it.
        target: The type of target that its images have.
        expects: What a path must hold, as a noun phrase for error messages.
        detect: Takes a location, and returns whether it holds this format. It decodes no image.
        open: Takes a location that `detect` accepted, and returns the splits found there. It raises
            `InputError` if the data is damaged or ambiguous.
        clues: A pattern of the lower-case names of files and folders that suggest this format.
        hints: Takes a location, and returns whether it shows this format so clearly that the data
            must have this target. `guess_target` asks it.
    """

    name: str
    target: TargetType
    expects: str
    detect: Callable[[Location], bool]
    open: Callable[[Location], DatasetSplits]
    clues: str = ""
    hints: Callable[[Location], bool] = lambda _: False
