"""Reads the names, the sizes and the checksums by which a run knows its examples."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.core.console import Progress
from launcher.core.environment import usable_cpus
from launcher.dataflows.cache import cache_path, read_cached, write_cached
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import DatasetSplits, ImageSource, Subset, checksum
from launcher.dataflows.formats.images import UnreadableImage, read_samples, upright
from launcher.dataflows.formats.samples import Decoding

UNREADABLE = 1  # in the place of a checksum

_CACHE_FROM_ROWS = 200
_CHUNK = 128  # rows that a thread takes at a time


def names(split: Subset) -> Array:
    """Return the bytes of the examples' names, with a zero after each."""
    source = split.image_source.pixel_source
    if isinstance(source, FileSource) and np.array_equal(split.rows, np.arange(len(source))):
        return np.insert(source.text, source.ends, 0)
    joined = "".join(f"{source.name(row)}\0" for row in split.rows.tolist())
    return np.frombuffer(os.fsencode(joined), np.uint8)


def sizes(split: Subset) -> Array:
    """Return the size of each example's file, modulo 4 GiB, or 0 if it has no file."""
    return split.image_source.pixel_source.file_sizes(split.rows).astype(np.uint32)


def of_images(split: Subset) -> Array:
    """Return the checksum of each image as it is stored."""
    source = split.image_source.pixel_source
    return _each("images", source, split.rows, lambda row: checksum(source.content(row)))


def of_pixels(split: Subset, images: Array) -> Array:
    """Return a checksum that copies of an image share, whatever their format and metadata.

    `images` are the checksums of `of_images`, which for arrays are that already.
    """
    source = split.image_source.pixel_source
    if source.is_decoded:
        return images

    def of_row(row: int) -> int:
        if (file := source.encoded(row)) is None:  # an array among joined files
            return checksum(source.content(row))
        found = read_samples(file, source.where(row), Decoding())
        planes = (plane for plane in (found.colour, found.alpha) if plane is not None)
        return checksum(*(upright(plane, found.orientation) for plane in planes))

    return _each("pixels", source, split.rows, of_row)


def of_targets(split: Subset, data: DatasetSplits) -> Array:
    """Return the checksum of each example's label, boxes or masks. A class counts by its name."""
    source, labels = split.image_source, split.labels
    if isinstance(source, AnnotatedSource):
        return _each("masks", source, split.rows, lambda row: checksum(*source.mask_content(row)))
    classes = _of_texts(data.class_names + data.test_only_classes)
    if isinstance(source, BoxSource):
        objects = map(source.objects, split.rows.tolist())
        found = (
            checksum(own.boxes, classes[own.labels], own.kinds, *source.details(own))
            for own in objects
        )
        return np.fromiter(found, np.uint64)
    if labels is None:
        return np.zeros(len(split), np.uint64)
    if data.task == "regression":
        return np.fromiter(map(checksum, labels), np.uint64)
    return classes[labels] if labels.ndim == 1 else labels @ classes[: labels.shape[1]]


def _of_texts(texts: Sequence[str]) -> Array:
    return np.array([checksum(os.fsencode(text)) for text in texts], np.uint64)


def _each(kind: str, source: ImageSource, rows: Array, of_row: Callable[[int], int]) -> Array:
    """Return `of_row` of each row, from the cache if no file has been touched since."""
    version = source.version() if len(rows) >= max(_CACHE_FROM_ROWS, len(source) / 10) else None
    cache = version and cache_path("checksums", kind, version, digest(source.fingerprint(), rows))
    if cache and (saved := read_cached(cache)):
        return saved["checksums"]

    def of_chunk(start: int) -> list[int]:
        found = []
        for row in rows[start : start + _CHUNK].tolist():
            try:
                found.append(of_row(row))
            except UnreadableImage:  # It is reported when it is loaded.
                found.append(UNREADABLE)
        return found

    checksums, starts = np.zeros(len(rows), np.uint64), range(0, len(rows), _CHUNK)
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(usable_cpus())
        stack.callback(pool.shutdown, cancel_futures=True)
        progress = stack.enter_context(contextlib.closing(Progress(f"reading {kind}", len(rows))))
        for start, found in zip(starts, pool.map(of_chunk, starts)):
            checksums[start : start + _CHUNK] = found
            progress.advance(len(found))
    if cache:
        write_cached(cache, {"checksums": checksums})
    return checksums
