"""Reads the names, the sizes and the checksums by which a run knows its examples."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.core.console import Progress
from launcher.core.threads import in_parallel
from launcher.dataflows.cache import (
    is_slow_to_read,
    remembered,
)
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import (
    DatasetSplits,
    ImageSource,
    Subset,
    checksum,
    md5_checksum,
)
from launcher.dataflows.fetching import fetched_ahead
from launcher.dataflows.formats.images import UnreadableImage, read_samples, upright
from launcher.dataflows.formats.samples import Decoding

UNREADABLE = 1  # in the place of a checksum

_CACHE_FROM_ROWS = 200
_CHUNK = 32  # rows that a thread takes at a time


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


def are_listed(splits: Iterable[Subset]) -> bool:
    """Return whether a bucket's listing has the MD5 of images, so that `by_md5` saves downloads."""
    sources = ((split.image_source.pixel_source, split.rows) for split in splits)
    return any(source.listed_checksums(rows).any() for source, rows in sources)


def of_images(split: Subset, by_md5: bool = False) -> Array:
    """Return the `checksum`, or else the `md5_checksum`, of each image as it is stored."""
    source, rows = split.image_source.pixel_source, split.rows
    if not by_md5:
        return _each("images", source, rows, lambda row: checksum(source.content(row)))
    found = source.listed_checksums(rows)
    if len(unlisted := rows[found == 0]):
        found[found == 0] = _each(
            "files", source, unlisted, lambda row: md5_checksum(source.content(row))
        )
    return found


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

    def of_chunk(chunk: list[int]) -> list[int]:
        found = []
        for row in chunk:
            try:
                found.append(of_row(row))
            except UnreadableImage:  # It is reported when it is loaded.
                found.append(UNREADABLE)
        return found

    def read() -> dict[str, Array]:
        fetches = (
            source.mask_fetches
            if isinstance(source, AnnotatedSource) and kind == "masks"
            else source.fetches
        )
        checksums, ready = list[int](), fetched_ahead(rows.tolist(), fetches)
        chunks = iter(lambda: list(itertools.islice(ready, _CHUNK)), [])
        with contextlib.closing(Progress(f"reading {kind}", len(rows))) as progress:
            for found in in_parallel(of_chunk, chunks):
                checksums += found
                progress.advance(len(found))
        return {"checksums": np.array(checksums, np.uint64)}

    is_slow = is_slow_to_read(len(rows), max(_CACHE_FROM_ROWS, len(source) / 10))
    version = source.version() if is_slow else None
    key = version and digest(kind, version, source.fingerprint(), rows)
    return remembered("checksums", key, read)["checksums"]
