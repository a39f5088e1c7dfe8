"""Pairs a file of annotations with each image, in the splits of ImageSets/, lists or folders."""

import collections
import dataclasses
from collections.abc import Callable
from pathlib import Path

from launcher.core import limits
from launcher.core.console import log
from launcher.core.files import read_text
from launcher.dataflows import questions
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.box_formats import annotations
from launcher.dataflows.datasets.box_formats.annotations import (
    AnnotatedImage,
    assemble,
)
from launcher.dataflows.datasets.finder import Finder
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.formats.images import IMAGE_SUFFIXES

Reader = Callable[[Path], AnnotatedImage | None]  # None for a file that is no annotation
Splits = dict[str, list[AnnotatedImage]]


def read(location: Location, suffix: str, read_file: Reader) -> Splits:
    """Return the images of each split, from the files that end in `suffix`."""
    root = location.path
    files = [name for name, _ in walk.images_below(root, also=suffix)]
    paths = [name for name in files if name.lower().endswith(suffix)]
    images = [name for name in files if not name.lower().endswith(suffix)]
    finder, listed = Finder(images.copy), _listed(location, paths, suffix)
    splits, present = listed or annotations.by_folder_split(location, paths), set(paths)
    found = {}
    for split in annotations.wanted_splits(location, splits):
        if split != split_names.TEST or not present.isdisjoint(
            splits[split]
        ):  # VOC 2012 keeps those
            found[split] = _read_split(location, splits[split], present, finder, read_file)
    if location.with_train:
        _warn_of_unused(
            root,
            images,
            found,
            "are in no split's list" if listed else f"have no {suffix[1:].upper()} file",
        )
    return found


def assembled(layout: str, location: Location, found: Splits) -> DatasetSplits:
    """Return the data set, with its classes in the order of their names."""
    classes = {box.name for split in found.values() for each in split for box in each.boxes}
    return assemble(layout, location, found, sorted(classes - {""}))


def _read_split(
    location: Location, paths: list[str], present: set[str], finder: Finder, read_file: Reader
) -> list[AnnotatedImage]:
    """Read the files that are `present`. An image is found by their name, or by the one in them."""
    found, missing = [], []
    for path in paths:
        file = location.path / path
        annotated = read_file(file) if path in present else AnnotatedImage("", None)
        if annotated is None:
            location.ledger.leave(file, "it is no annotation")
        elif image := finder.find_annotated(path, path, file) or finder.find_annotated(
            annotated.image, path, file
        ):
            found.append(dataclasses.replace(annotated, image=str(location.path / image)))
        else:
            missing.append(path.rpartition(".")[0])
    questions.missing_images(location.dataset, location.path, missing)
    return found


def _listed(location: Location, paths: list[str], suffix: str) -> dict[str, list[str]]:
    """Return the files that the lists of each ImageSets/ name, whether they exist or not."""
    root = location.path
    found: dict[str, list[str]] = collections.defaultdict(list)
    by_folder = collections.defaultdict(list)
    for path in paths:
        by_folder[_above_annotations(path)].append(path)
    for folder, files in by_folder.items():
        own = _by_ending(files)
        lists = _read_lists(location, root / folder)
        for split, stems in lists.items():
            lists[split] = [
                own.get(f"{split}/{stem}") or own.get(stem, f"{folder}{stem}{suffix}")
                for stem in stems
            ]
        held = {*lists.get(split_names.VAL, ()), *lists.get(split_names.TEST, ())}
        if lists:
            lists[split_names.TRAIN] = [
                path for path in lists.get(split_names.TRAIN, files) if path not in held
            ]
        for split, listed in lists.items():
            found[split] += dict.fromkeys(listed)
    return {split: files for split, files in found.items() if files or split == split_names.VAL}


def _by_ending(paths: list[str]) -> dict[str, str]:
    """Return each file by every ending of its path that no other has, without the extension."""
    found = collections.defaultdict(list)
    for path in paths:
        parts = walk.normalize_nfc(path.rpartition(".")[0]).split("/")
        for start in range(len(parts)):
            found["/".join(parts[start:])].append(path)
    return {ending: files[0] for ending, files in found.items() if len(files) == 1}


def _above_annotations(path: str) -> str:
    """Return the path, with its slash, of the folder that holds the file's Annotations/."""
    parts = path.split("/")[:-1]
    at = next((at for at, part in enumerate(parts) if split_names.names_masks(part)), 0)
    return "".join(f"{part}/" for part in parts[:at])


def _read_lists(location: Location, folder: Path) -> dict[str, list[str]]:
    sets = walk.named(walk.subfolders(folder), ("imagesets",))
    inner = (walk.named(walk.subfolders(sets), ("main",)) or sets) if sets else folder
    texts = [file for file in walk.other_files(inner) if file.suffix.lower() == ".txt"]
    if sets:  # also cat_train.txt and the lists of other tasks, which need no mention
        folders = [sets, *walk.subfolders(sets)]
        location.ledger.use(*(file for each in folders for file in walk.other_files(each)))
    said = {
        file: split_names.split_word(file.stem)
        for file in texts
        if not split_names.other_words(file.stem)
    }
    location.ledger.use(*filter(said.get, said))
    lists: dict[str, list[str]] = {}
    for file, split in split_names.resolve_split_names(said).items():
        lines = walk.normalize_nfc(read_text(file, limits.TABLE_BYTES)).split("\n")
        lists.setdefault(split, []).extend(_stem_in(line.strip()) for line in lines if line.strip())
    return lists


def _stem_in(line: str) -> str:
    path = Path(line.replace("\\", "/"))
    return path.stem if path.suffix.lower() in {*IMAGE_SUFFIXES, ".xml", ".json"} else line


def _warn_of_unused(root: Path, images: list[str], found: Splits, reason: str) -> None:
    """Name the images that are left out of a folder from which others are taken."""
    used = {annotated.image for split in found.values() for annotated in split}
    folders = {image.rpartition("/")[0] for image in used}
    paths = (str(root / image) for image in images)
    if left := [path for path in paths if path not in used and path.rpartition("/")[0] in folders]:
        log.warning("%d images, such as %s, %s, and are unused.", len(left), left[0], reason)
