"""The `images-and-masks` format: files that are paired by name, in one folder or in two."""

import collections
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location, NothingFound
from launcher.dataflows.datasets.mask_formats import pairing
from launcher.dataflows.datasets.sources.file_index import index_files
from launcher.dataflows.datasets.sources.mask_sources import PairedFiles
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import MASK
from launcher.dataflows.formats.masks import ARRAY_SUFFIXES

# Names of mask folders that, as one word of a longer name, would say too little (seg_train).
_MASK_NAME = re.compile(
    r"([0-9] (st|nd) )?(manual( [0-9])?|seg(s|mentations?)?|semantic)|y(?= train| val| test)"
)
_MOST_TRIED = 16  # folders, each against each
NO_MASKS = "its images have no masks"
# A plain `mask` is often the field of view, beside the truth.
_PREFERENCE = ("manual", "masks", "groundtruth", "gt", *split_names.MASK_WORDS)


class _Folder(NamedTuple):
    """A folder that directly holds images or masks."""

    path: str
    files: list[str]
    holds_masks: bool
    rest: str  # the path without the words for images and masks


class _Pair(NamedTuple):
    """A folder of images and its folder of masks, which may be the same."""

    images: _Folder
    masks: _Folder
    matched: dict[str, str]

    @property
    def rest(self) -> str:
        return max(
            self.images.rest, self.masks.rest, key=lambda rest: bool(split_names.split_word(rest))
        )


def detect(location: Location) -> bool:
    """Return whether the location may hold pairs. Splits that each hold their own do not count."""
    if any(_is_of_masks(each.name) for each in location.subfolders):
        return True
    if location.mask_split_folders:
        return False
    return not location.guessing or any(
        pairing.is_named_as_mask(name) or any(map(_is_of_masks, name.split("/")[:-1]))
        for name, _ in walk.images_below(location.path, also=ARRAY_SUFFIXES)
    )


def open_splits(location: Location) -> DatasetSplits:
    """Pair each image with its mask. A file without a partner raises `InputError`."""
    root = location.path
    folders = _folders(name for name, _ in walk.images_below(root, also=ARRAY_SUFFIXES))
    pairs = _pairs(root, folders)
    if not pairs:
        raise NothingFound(f"{root}: holds no images with masks: no two files are named alike.")
    _check_all_are_paired(location, pairs)
    places = split_names.folder_roles(pair.rest for pair in pairs)
    by_split: dict[str, dict[str, str]] = {}
    for pair in pairs:
        if place := places.get(pair.rest):
            split = split_names.TRAIN if location.is_one_split else place.split or split_names.TRAIN
            by_split.setdefault(split, {}).update(
                (f"{pair.images.path}/{image}", f"{pair.masks.path}/{mask}")
                for image, mask in pair.matched.items()
            )
            location.ledger.use(root / pair.images.path, root / pair.masks.path)
    for folder in folders:
        taken = f"the masks are those in {root / pairs[0].masks.path}"
        location.ledger.leave(root / folder.path, taken if folder.holds_masks else NO_MASKS)
    splits = {split: paired(root, files) for split, files in by_split.items()}
    return DatasetSplits.of("images and masks", splits)


def has_mask_folder(folder: Path) -> bool:
    """Return whether two folders in a folder are named like a pair, and both hold images."""
    inside = [_described(each.name, [""]) for each in walk.subfolders(folder)]
    of_images = {each.rest for each in inside if not each.holds_masks}
    return any(
        each.holds_masks
        and not of_images.isdisjoint((each.rest, ""))
        and next(walk.images_below(folder / each.path, also=ARRAY_SUFFIXES), None)
        for each in inside
    )


def _is_of_masks(name: str) -> bool:
    return bool(_words_for_masks(name))


def _words_for_masks(name: str) -> set[str]:
    words = " ".join(split_names.words(name))
    if (match := _MASK_NAME.match(words)) and match[0] in (words, "y"):
        return set(match[0].split())
    return set(split_names.MASK_WORDS).intersection(split_names.words(name))


def _folders(files: Iterable[str]) -> list[_Folder]:
    by_folder = collections.defaultdict(list)
    for file in files:
        folder, _, name = file.rpartition("/")
        by_folder[folder].append(name)
    folders = (
        _without_other_arrays(_described(folder, found)) for folder, found in by_folder.items()
    )
    return [folder for folder in folders if folder.files]


def _without_other_arrays(folder: _Folder) -> _Folder:
    """Take .npy files for masks only where no other masks are, unlike Cellpose's N_seg.npy."""
    masks = [file for file in folder.files if folder.holds_masks or pairing.is_named_as_mask(file)]
    kept = set(masks) if all(file.lower().endswith(".npy") for file in masks) else set()
    files = [file for file in folder.files if file in kept or not file.lower().endswith(".npy")]
    return folder._replace(files=files)


def _described(path: str, files: list[str]) -> _Folder:
    """Return a folder with its role, which the outermost name that says images or masks gives."""
    holds_masks, rest = None, []
    for name in filter(None, path.split("/")):
        dropped = split_names.IMAGE_WORDS
        if holds_masks is None and _is_of_masks(name):
            holds_masks = True
            dropped = dropped | _words_for_masks(name)
        elif holds_masks is None and split_names.IMAGE_WORDS.issuperset(split_names.words(name)):
            holds_masks = False
        rest.append("_".join(word for word in split_names.words(name) if word not in dropped))
    return _Folder(path, files, bool(holds_masks), "/".join(filter(None, rest)))


def _pairs(root: Path, folders: list[_Folder]) -> list[_Pair]:
    of_images = [folder for folder in folders if not folder.holds_masks]
    masks_by_rest, masks_by_split = collections.defaultdict(list), collections.defaultdict(list)
    for folder in sorted((each for each in folders if each.holds_masks), key=_rank):
        masks_by_rest[_canonical(folder.rest)].append(folder)
        masks_by_split[split_names.split_word(folder.rest)].append(folder)
    found = (
        _best(root, folder, masks_by_rest[_canonical(folder.rest)]) or _within(root, folder)
        for folder in of_images
    )
    by_masks: dict[str, _Pair] = {}
    for pair in filter(None, found):  # of two folders of images for the same masks, one counts
        other = by_masks.setdefault(pair.masks.path, pair)
        by_masks[pair.masks.path] = max(
            other, pair, key=lambda each: (len(each.matched), "im" in each.images.path.lower())
        )
    if by_masks or len(folders) > _MOST_TRIED:
        return list(by_masks.values())
    # The names differ in more, as ISIC's do, or only one kind is divided into splits.
    pairs = []
    for images in of_images:
        own = split_names.split_word(images.rest)
        tried = (own, None) if own else list(masks_by_split)
        found = (_best(root, images, masks_by_split[split], only_one=True) for split in tried)
        pairs += list(filter(None, found))[: 1 if own else None]
    return pairs


def _canonical(rest: str) -> tuple[str, ...]:
    return tuple(split_names.split_word(word) or word for word in split_names.words(rest))


def _rank(folder: _Folder) -> int:
    words = split_names.words(folder.path)
    return next(
        (place for place, word in enumerate(_PREFERENCE) if word in words), len(_PREFERENCE)
    )


def _best(
    root: Path, images: _Folder, choices: list[_Folder], only_one: bool = False
) -> _Pair | None:
    """Return the images with the folder of masks that fits the most of them."""
    for folder in (images, *choices) if choices else ():
        pairing.check_stems(root / folder.path, folder.files)
    found = [_Pair(images, masks, pairing.match(images.files, masks.files)) for masks in choices]
    found = [pair for pair in found if pair.matched]
    if only_one and len(found) > 1:
        raise InputError(
            f"{root}: both {found[0].masks.path} and {found[1].masks.path} may be the masks of "
            f"{images.path}. Name the right one masks."
        )
    return max(found, key=lambda pair: len(pair.matched), default=None)


def _within(root: Path, folder: _Folder) -> _Pair | None:
    """Return the images of a folder with the masks that lie beside them."""
    masks = [file for file in folder.files if pairing.is_named_as_mask(file)]
    images = [file for file in folder.files if not pairing.is_named_as_mask(file)]
    if not (images and masks):
        return None
    return _best(root, folder._replace(files=images), [folder._replace(files=masks)])


def _check_all_are_paired(location: Location, pairs: list[_Pair]) -> None:
    """Refuse an image or a mask without its partner. Extras such as 1_flows.tif are only named."""
    root, unpaired = location.path, {}
    images = {(pair.images.path, file) for pair in pairs for file in pair.matched}
    masks = {(pair.masks.path, file) for pair in pairs for file in pair.matched.values()}
    if len(masks) < sum(len(pair.matched) for pair in pairs):
        raise InputError(f"{root}: images in several folders are named like one mask. Keep one.")
    for pair in pairs:
        lonely = [file for file in pair.images.files if (pair.images.path, file) not in images]
        stems = set(map(pairing.bare_stem, pair.matched)) if lonely else set()
        for file in lonely:
            stem, _, ending = file.rpartition(".")[0].rpartition("_")
            if (stem in stems and ending.isalpha()) or split_names.split_word(
                file
            ) == split_names.TEST:
                location.ledger.leave(root / pair.images.path / file, "it has no mask")
            else:
                unpaired[root / pair.images.path / file] = "mask"
        for file in pair.masks.files:
            if (pair.masks.path, file) not in masks:
                unpaired[root / pair.masks.path / file] = "image"
    if unpaired:
        lines = [f"{file} has no {lacking}" for file, lacking in unpaired.items()]
        raise InputError(
            f"Images and masks are paired by file stem. Add or remove these:{listing(lines)}"
        )


def paired(root: Path, files: Mapping[str, str], relabel: np.ndarray | None = None) -> Subset:
    """Return images with their masks, each named from the folder that holds all of its kind."""
    sources = []
    for paths in ([path.lstrip("/") for path in each] for each in (files, files.values())):
        shared = os.path.commonpath(list(set(map(split_names.folder_of, paths))))
        sources.append(
            index_files(root / shared, (path[len(shared) :].lstrip("/") for path in paths))
        )
    images, masks = sources
    return Subset.whole(
        PairedFiles(images, masks, np.arange(len(files) + 1), relabel=relabel), None
    )


FORMAT = DatasetFormat(
    name="images-and-masks",
    target=MASK,
    expects="images/ and masks/, train/ and trainannot/, or N.jpg and N_mask.png",
    detect=detect,
    open=open_splits,
    clues=r"mask|annot|^labels?$|^gt|truth",
)
