"""The `pannuke` format: images.npy and masks.npy with all examples of a fold, read in place."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.core.errors import InputError
from launcher.core.paths import as_path
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.sources.file_index import version_of
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import DatasetSplits, Subset, evenly_spaced, verify
from launcher.dataflows.examples import MASK
from launcher.dataflows.formats.arrays import map_npy
from launcher.dataflows.formats.images import Header
from launcher.dataflows.formats.masks import Annotation, whole_numbers
from launcher.dataflows.formats.samples import Decoding, extent, float_range

_TYPES = ("background", "neoplastic", "inflammatory", "connective", "dead", "epithelial")
_DEPTH = 3  # Fold 1/images/fold1/images.npy
_SAMPLED = 16


class StackedArrays(AnnotatedSource):
    """Pairs of arrays of [count, height, width, ...].

    A mask with six channels has the instances of each type, and last the background.
    """

    is_decoded = True

    def __init__(self, pairs: list[tuple[Path, Path]], root: Path) -> None:
        self._pairs, self._root = pairs, root
        self._arrays = [(map_npy(images), map_npy(masks)) for images, masks in pairs]
        for (path, _), (images, masks) in zip(pairs, self._arrays):
            fits = images.ndim in (3, 4) and images.shape[:3] == masks.shape[:3] and images.size
            if (
                not fits
                or masks.shape[3:] not in ((), (1,), (len(_TYPES),))
                or images.dtype.kind not in "uif"
            ):
                raise InputError(
                    f"{path}: has the shape {list(images.shape)}, and its masks "
                    f"{list(masks.shape)}. Both should be [count, height, width, ...], the masks "
                    "with 1 or 6 channels."
                )
        self.counts = [len(images) for images, _ in self._arrays]
        self._starts = np.cumsum([0, *self.counts])
        self.holds_instances = self._arrays[0][1].shape[3:] == (len(_TYPES),)
        self.decoding = Decoding()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def sample(self) -> list[Array]:
        """Return a few images as they are stored."""
        return [self._read(row)[0] for row in evenly_spaced(len(self), _SAMPLED)]

    def image(self, row: int, decoding: Decoding) -> Array:
        pixels = self.content(row)
        verify(self.expected, row, self.where, pixels)
        return self.decoding.to_bytes(pixels.astype(np.float64), self.where(row))

    def content(self, row: int) -> Array:
        return self._read(row)[0]

    def mask_content(self, row: int) -> Sequence[Array]:
        return [self._read(row)[1]]

    def header(self, row: int) -> Header:
        height, width, channels = self._read(row)[0].shape
        return Header(height, width, channels, False)

    def annotation(self, row: int) -> Annotation:
        (stored,) = self.mask_content(row)
        verify(self.expected_masks, row, self.mask_where, stored)
        planes = stored.transpose(2, 0, 1)[: len(_TYPES) - 1]
        if len(planes) == 1:
            return Annotation(whole_numbers(planes[0], self.mask_where(row)))
        instances, types = np.zeros((2, *planes.shape[1:]), np.int32)
        for kind, plane in enumerate(planes, 1):
            ids = whole_numbers(plane, self.mask_where(row))
            instances[ids > 0] = (
                instances.max() + 1 + np.unique(ids[ids > 0], return_inverse=True)[1]
            )
            types[ids > 0] = kind
        return Annotation(instances, types)

    def name(self, row: int) -> str:
        return self.where(row).removeprefix(f"{self._root}/")

    def where(self, row: int) -> str:
        pair, inner = self._place(row)
        return f"{self._pairs[pair][0]}#{inner}"

    def mask_where(self, row: int) -> str:
        pair, inner = self._place(row)
        return f"{self._pairs[pair][1]}#{inner}"

    def fingerprint(self) -> str:
        rows = evenly_spaced(len(self), _SAMPLED)
        return digest(self._starts, *(np.array(part) for row in rows for part in self._read(row)))

    def version(self) -> str | None:
        return version_of(str(path) for pair in self._pairs for path in pair)

    def _place(self, row: int) -> tuple[int, int]:
        pair = int(np.searchsorted(self._starts, row, side="right")) - 1
        return pair, row - int(self._starts[pair])

    def _read(self, row: int) -> tuple[Array, Array]:
        pair, inner = self._place(row)
        images, masks = self._arrays[pair]
        return np.atleast_3d(images[inner]), np.atleast_3d(masks[inner])


def detect(location: Location) -> bool:
    """Return whether there is an images.npy a few folders down."""
    return next(_arrays(location.path, "images", _DEPTH), None) is not None


def open_splits(location: Location) -> DatasetSplits:
    """Map the arrays. Several folds are the data's own, for dataset.fold to choose from."""
    root, masks = location.path, {}
    for file in _arrays(root, "masks", _DEPTH):
        masks[_key(file.relative_to(root))] = file
    by_split: dict[str, list[tuple[Path, Path]]] = {}
    files = {file: _key(file.relative_to(root)) for file in _arrays(root, "images", _DEPTH)}
    splits = split_names.resolve_split_names(
        {file: split_names.split_word(key) for file, key in files.items()}
    )
    for file, key in files.items():
        if key not in masks:
            raise InputError(f"{file}: has no masks.npy. Put it beside it, or under masks/.")
        by_split.setdefault(splits.get(file, split_names.TRAIN), []).append((file, masks[key]))
    sources = {split: StackedArrays(pairs, root) for split, pairs in by_split.items()}
    try:
        extents = (extent(image) for source in sources.values() for image in source.sample())
        scale = location.dataset.pixel_range or float_range(extents, location.dataset.bit_depth)
    except ValueError as error:
        raise InputError(f"{next(iter(files))}: {error}.") from error
    found = {}
    for split, source in sources.items():
        source.decoding, found[split] = Decoding(pixel_range=scale), Subset.whole(source, None)
        if len(source.counts) > 1 and all("fold" in files[file] for file, _ in by_split[split]):
            folds = np.repeat(np.arange(len(source.counts)), source.counts)
            found[split] = dataclasses.replace(found[split], folds=folds)
    has_types = all(source.holds_instances for source in sources.values())
    return DatasetSplits.of("stacked .npy arrays", found, _TYPES if has_types else ())


def _arrays(folder: Path, kind: str, depth: int) -> Iterator[Path]:
    entries = walk.entries(folder)
    for entry in entries if len(entries) < 100 else ():
        if entry.is_dir():
            yield from _arrays(as_path(entry.path), kind, depth - 1) if depth else ()
        elif entry.name.lower().endswith(".npy") and kind in split_names.words(entry.name[:-4]):
            yield as_path(entry.path)


def _key(path: Path) -> str:
    return re.sub("images|masks", "", str(path).lower())


FORMAT = DatasetFormat(
    name="pannuke",
    target=MASK,
    expects="images.npy and masks.npy, as in Fold 1/images/fold1/",
    detect=detect,
    open=open_splits,
    clues=r"^(images|masks|types)\.npy$|^fold",
)
