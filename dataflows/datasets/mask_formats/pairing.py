"""Finds image and mask files and pairs them, for the formats with masks."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.sources.file_index import FileSource, index_files
from launcher.dataflows.datasets.sources.mask_sources import PairedFiles

IMAGE_FOLDERS = ("images", "image", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations")

_MASK_WORD = "masks?|labels?|gt|groundtruth|seg|segmentation|anno|annot|annotation"
_MASK_AFFIX = re.compile(rf"(?i)[-_. ]({_MASK_WORD})$|^({_MASK_WORD})[-_. ]")
_IMAGE_AFFIX = re.compile(r"(?i)[-_. ](images?|imgs?|sat|raw|rgb|volume)$|^(images?|imgs?)[-_. ]")
_IN_ANY_NAME = re.compile(rf"(?i)[-_. ]({_MASK_WORD})\.|({_MASK_WORD})[-_. ]".encode())


def image_and_mask_folders(folder: Path) -> tuple[Path, Path] | None:
    """Return a folder's `images/` and `masks/`, or None if it has no `images/`."""
    inside = walk.subfolders(folder)
    images, masks = walk.named(inside, IMAGE_FOLDERS), walk.named(inside, MASK_FOLDERS)
    if images and not masks:
        raise InputError(f"{folder}: has {images.name}/ but no masks/. Add it.")
    return (images, masks) if images and masks else None


class FilesByStem:
    """The images below a folder, and the files that end in `also`, by path without extension."""

    def __init__(self, folder: Path, also: str = "") -> None:
        self.folder = folder
        self.names: dict[str, str] = {}
        for name, _ in walk.images_below(folder, also=also):
            stem = walk.normalize_nfc(str(PurePosixPath(name).with_suffix("")))
            first = self.names.setdefault(stem, name)
            if first != name:
                raise InputError(f"{folder}: {first} and {name} have the same stem. Keep one.")
        if not self.names:
            raise InputError(f"{folder}: holds no images.")

    def not_in(self, other: "FilesByStem") -> list[Path]:
        """Return the files whose stem `other` lacks."""
        return [self.folder / name for stem, name in self.names.items() if stem not in other.names]


def pair_files(
    images: FilesByStem, masks: FilesByStem, stems: list[str], void: int | None = None
) -> PairedFiles:
    """Return the image and the mask of each stem, in that order."""
    return PairedFiles(
        index_files(images.folder, (images.names[stem] for stem in stems)),
        index_files(masks.folder, (masks.names[stem] for stem in stems)),
        np.arange(len(stems) + 1),
        void=void,
    )


def is_named_as_mask(file: str) -> bool:
    """Return whether a file's name is like 1_mask.png or mask_1.png, or it is a .mat."""
    return bool(_MASK_AFFIX.search(_stem(file))) or file.lower().endswith(".mat")


def may_have_masks(source: FileSource) -> bool:
    """Return False, quickly, for most indexes in which no file `is_named_as_mask`."""
    return bool(_IN_ANY_NAME.search(source.text[: 1 << 20].tobytes()))


def masks_beside_images(files: Iterable[str]) -> set[str]:
    """Return the files that are named as a mask, perhaps numbered, of an image in their folder."""
    images, masks = set(), {}
    for file in files:
        folder, stem = file.rpartition("/")[0], _stem(file)
        unnumbered = re.sub(r"(?i)(?<=mask)[-_][0-9]+$", "", stem) if stem[:4] != "mask" else stem
        if _MASK_AFFIX.search(unnumbered):
            masks[file] = folder, _bare(unnumbered)
        else:
            images.add((folder, _bare(stem)))
    return {file for file, key in masks.items() if key in images}


def match(images: Sequence[str], masks: Sequence[str]) -> dict[str, str]:
    """Return the mask of each image that has one, by the way of naming that pairs the most."""
    best: dict[str, str] = {}
    for image_keys, mask_keys, is_sure in _keys(list(map(_stem, images)), list(map(_stem, masks))):
        by_key, is_unique = dict(zip(mask_keys, masks)), len(set(image_keys)) == len(images)
        found = {image: by_key[key] for image, key in zip(images, image_keys) if key in by_key}
        is_likely = is_sure or 2 * len(found) > len(images)
        if is_unique and len(by_key) == len(masks) and is_likely and len(found) > len(best):
            best = found
        if len(best) == min(len(images), len(masks)):
            break
    return best


def _keys(images: list[str], masks: list[str]) -> Iterator[tuple[list[str], list[str], bool]]:
    """Yield ways to compare stems, and whether a single match is to be trusted."""
    yield images, masks, True
    yield [stem.removesuffix("_0000") for stem in images], masks, True  # nnU-Net's first channel
    bare_images, bare_masks = list(map(_bare, images)), list(map(_bare, masks))
    yield bare_images, bare_masks, True
    yield list(map(str.casefold, bare_images)), list(map(str.casefold, bare_masks)), True
    yield list(map(_without_zeros, bare_images)), list(map(_without_zeros, bare_masks)), False
    yield images, _without_ending(masks), False
    yield _without_ending(images), _without_ending(masks), False


def bare_stem(file: str) -> str:
    """Return a file's stem without a word such as mask or img."""
    return _bare(_stem(file))


def check_stems(folder: Path, files: Iterable[str]) -> None:
    """Raise `InputError` if two files of a folder differ only in their extension."""
    seen: dict[str, str] = {}
    for file in files:
        if (first := seen.setdefault(_stem(file), file)) != file:
            raise InputError(f"{folder}: {first} and {file} have the same stem. Keep one.")


def _stem(file: str) -> str:
    name = file.rpartition("/")[2]
    return walk.normalize_nfc(name.rpartition(".")[0] or name)


def _bare(stem: str) -> str:
    return _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", stem))


def _without_zeros(stem: str) -> str:
    return re.sub(r"(?<![0-9])0+(?=[0-9])", "", stem)


def _without_ending(stems: list[str]) -> list[str]:
    """Return the stems without an ending that all share, such as _L or _manual1."""
    shared = os.path.commonprefix([stem[::-1] for stem in stems])[::-1]  # noqa: RUF071
    ending = re.search(r"[-_. ][^-_. 0-9].*|[-_. ][0-9]+[^-_. 0-9].*", shared)
    return [stem.removesuffix(ending[0]) for stem in stems] if ending else stems
