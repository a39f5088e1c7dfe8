"""Estimating the size, channels and scale of a data set's images, or of `predict`'s."""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from launcher.config.schema import Config
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows import questions
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.sources.file_index import IndexBuilder
from launcher.dataflows.datasets.sources.stacks import with_slices
from launcher.dataflows.datasets.splits import ImageSource, Subset, evenly_spaced
from launcher.dataflows.fetching import fetched_ahead
from launcher.dataflows.formats import samples
from launcher.dataflows.formats.images import (
    Header,
    opacity_of,
    read_samples,
    skip_unreadable,
)
from launcher.dataflows.formats.samples import Decoding, Range, StoredPixels

_HEADERS = 512
_DECODED = 256  # images of a sample that decide the scale
_WITH_ALPHA = 8
_DRAWN = (".png", ".gif", ".webp")  # whose alpha is opacity


class ImageInfo(NamedTuple):
    """What the sampled images have in common."""

    size: tuple[int, int] | None  # None if they differ
    channels: int
    bit_depth: int | None  # None if no image has whole numbers of more than 8 bits
    pixel_range: Range | None = None  # None if no image has floats
    short_side: int = 0  # the median


class _Image(NamedTuple):
    source: ImageSource
    row: int
    header: Header


def probe_images(splits: Sequence[Subset], decoding: Decoding, in_full: bool = False) -> ImageInfo:
    """Return the size and channels of the first split, and one scale that holds for all splits.

    The parts of the scale that `decoding` already gives are kept. The others come from a sample or,
    with `in_full`, from every image if the sample has one of more than 8 bits.
    """
    first = _sample(splits[0])
    sizes = {(image.header.height, image.header.width) for image in first}
    size = sizes.pop() if len(sizes) == 1 else None
    sample = first + [image for split in splits[1:] for image in _sample(split)]
    if decoding.bands:
        next(skip_unreadable(with_decoding(splits[0], decoding).image, range(len(splits[0]))), None)
    else:
        _check_alpha(first)
    channels = len(decoding.bands) or _channels(first)
    short_side = statistics.median_low(
        [min(image.header.height, image.header.width) for image in first] or [0]
    )
    if scale := splits[0].image_source.scale:  # scaled when it was opened
        pixel_range = scale.pixel_range or decoding.pixel_range
        return ImageInfo(size, channels, scale.bit_depth, pixel_range, short_side)
    deep = [image for image in sample if image.header.deep]
    deep = [deep[index] for index in evenly_spaced(len(deep), _DECODED)]
    if deep and in_full and not (decoding.bit_depth or decoding.pixel_range):
        deep = [
            image for split in splits for image in _sample(split, len(split)) if image.header.deep
        ]
    return ImageInfo(size, channels, *_scale(deep, decoding), short_side)


def with_decoding(split: Subset, decoding: Decoding) -> Subset:
    """Return the split with its images decoded in this way."""
    return dataclasses.replace(split, decoding=decoding)


def probed_decoding(splits: Sequence[Subset], decoding: Decoding) -> Decoding:
    """Return `decoding` with the scale that the images have, where it gives none."""
    found = probe_images(splits, decoding)
    return dataclasses.replace(
        decoding, bit_depth=decoding.bit_depth or found.bit_depth, pixel_range=found.pixel_range
    )


def _sample(split: Subset, most: int = _HEADERS) -> list[_Image]:
    source, rows = split.image_source, split.rows[evenly_spaced(len(split), most)].tolist()
    return [_Image(source, row, own) for row, own in zip(rows, source.headers(rows)) if own]


def _read(
    images: list[_Image], most: int, decoding: Decoding
) -> Iterable[tuple[str, StoredPixels]]:
    def read(index: int) -> tuple[str, StoredPixels]:
        source, row, _ = images[index]
        where = source.where(row)
        return where, read_samples(source.encoded(row) or b"", where, decoding)

    chosen = evenly_spaced(len(images), most)
    ready = fetched_ahead(chosen, lambda at: images[at].source.fetches(images[at].row))
    return skip_unreadable(read, ready)


def _scale(images: list[_Image], decoding: Decoding) -> tuple[int | None, Range | None]:
    if decoding.range_of_whole_numbers or (decoding.pixel_range and decoding.bit_depth):
        return decoding.bit_depth, decoding.pixel_range
    depths, extents, where = [], {}, ""
    try:
        for where, found in _read(images, len(images), decoding):
            if found.colour.dtype.kind != "f":
                depths.append(samples.least_depth(found.colour))
            elif not decoding.pixel_range:
                extents[where] = samples.extent(found.colour)
        where = min(extents, key=extents.__getitem__, default="")
        of_floats = samples.float_range(extents.values(), decoding.bit_depth) if extents else None
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from error
    if of_floats:
        log.info("Floats of %g to %g are black to white (dataset.pixel_range).", *of_floats)
    if depths and not decoding.bit_depth:
        log.info("Samples are scaled from %d bits (dataset.bit_depth).", max(depths))
    return max(depths, default=None), decoding.pixel_range or of_floats


def _channels(images: list[_Image]) -> int:
    examples = {image.header.channels: image.source.where(image.row) for image in images}
    fewest, most = min(examples, default=3), max(examples, default=3)
    if fewest != most and set(examples) != {1, 3}:
        raise InputError(
            f"{examples[most]} has {most} bands, but {examples[fewest]} has {fewest}. Choose those "
            "that all images have with dataset.bands."
        )
    return most


def _check_alpha(images: list[_Image]) -> None:
    """Ask if a TIFF's alpha is nowhere opaque: programs tag a band such as infrared as alpha."""
    with_alpha = [
        image
        for image in images
        if image.header.has_alpha and not image.source.name(image.row).lower().endswith(_DRAWN)
    ]
    suspect = None
    for where, found in _read(with_alpha, _WITH_ALPHA, Decoding()):
        # A real band saturates here and there, but is not opaque in whole areas.
        if found.alpha is None or (opacity_of(found.alpha) >= 1).mean() > 0.01:
            return
        suspect = where, list(range(found.colour.shape[2] + 1))
    if suspect:
        where, bands = suspect
        questions.ask(
            f"{where}: has an alpha band that is hardly anywhere opaque. If it is data, such as "
            f"infrared, set dataset.bands to {bands} to train on it, or to {bands[:-1]} to drop it."
        )


def index_inputs(paths: Iterable[Path]) -> Subset:
    """Return the files and folders named on the command line as one unlabelled split."""
    index = IndexBuilder(Path())
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        if not path.is_dir():
            index.add(str(path), walk.size_of(path))
        elif found := list(walk.images_below(path, also=".svs")):
            for name, size in found:
                index.add(str(path / name), size)
        else:
            raise InputError(f"{path}: holds no images.")
    return Subset.whole(index.finish(), None)


def as_trained_on(inputs: Subset, config: Config) -> Subset:
    """Return the inputs decoded as the data of a model with this config was."""
    dataset, shape = config.dataset, list(config.model.image_shape or ())
    pages = dataset.tiff_pages
    if pages == "auto" and not dataset.bands and shape[2:]:
        pages = "slices" if shape[2] == 1 else "bands"
    inputs = with_slices(inputs, pages)
    decoding, deep = Decoding.of(dataset), [x for x in _sample(inputs) if x.header.deep]
    depth, ends = _scale([deep[at] for at in evenly_spaced(len(deep), _DECODED)], decoding)
    scale: dict[str, Any] = {"bit_depth": decoding.bit_depth or depth, "pixel_range": ends}
    return with_decoding(inputs, dataclasses.replace(decoding, **scale))
