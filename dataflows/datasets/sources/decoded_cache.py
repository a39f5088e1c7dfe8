"""dataset.cache: decoded images in one memory-mapped file, which runs share.

`pixels` holds the images end to end, and `index` a row for each. A block of rows is appended only
once its pixels are on the disk, so a build that was killed resumes after its last block. An
image is checked against its row's checksum whenever it is read.
"""

import contextlib
import dataclasses
import mmap
import os
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import cv2
import filelock
import numpy as np
import xxhash

from launcher.core import signals
from launcher.core.arrays import Array, digest
from launcher.core.console import Progress, log
from launcher.core.environment import cache_folder, usable_cpus
from launcher.core.errors import Failure, InputError
from launcher.core.objects import Fetch
from launcher.core.paths import as_path, normalised
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import ImageSource, Subset, evenly_spaced
from launcher.dataflows.examples import by_bands
from launcher.dataflows.formats.images import Header, UnreadableImage
from launcher.dataflows.formats.masks import Annotation
from launcher.dataflows.formats.samples import Decoding

_FORMAT = "2"
_COLUMNS = 5  # offset, height, width, channels and checksum; all 0 for an unreadable image
_ROW_BYTES = _COLUMNS * 8
_BLOCK_BYTES = 64 << 20  # about this much is decoded, and then synced, at a time
_STAMP = "version"
_SAMPLED = 64  # images that the size is estimated from
_SETTLING_SECONDS = 2.5


class CachedSource(ImageSource):
    """The images of a split, with a short side of at most `side`.

    Until `fill` is called it decodes each image when asked, which gives the same pixels.
    """

    def __init__(self, split: Subset, side: int | None) -> None:
        self.original, self._side = split.image_source, side
        self._rows, self._decoding, self._contents = split.rows, split.decoding, split.contents
        self._pixels: mmap.mmap | None = None
        self._index = np.zeros((0, _COLUMNS), np.int64)  # by the original's row
        self._stamp: Path | None = None  # the file that says what the cache holds

    def __len__(self) -> int:
        return len(self.original)

    def image(self, row: int, decoding: Decoding) -> Array:
        if self._pixels is not None:
            offset, *shape, checksum = self._index[row].tolist()
            if all(shape):
                image = np.ndarray(shape, np.uint8, self._pixels, offset)
                if _checksum(image, row) == checksum:
                    return image
                self._note_damage()
        image = self.original.image(row, decoding)
        size = self._reduced(*image.shape[:2])
        if size == image.shape[:2]:
            return image
        return by_bands(image, cv2.resize, size[::-1], interpolation=cv2.INTER_AREA)

    def header(self, row: int) -> Header:
        header = self.original.header(row)
        height, width = self._reduced(header.height, header.width)
        return header._replace(height=height, width=width)

    def fingerprint(self) -> str:
        return self.original.fingerprint()

    def version(self) -> str | None:
        version = self.original.version()
        return None if version is None else digest(version, str(self._side))

    def name(self, row: int) -> str:
        return self.original.name(row)

    def where(self, row: int) -> str:
        return self.original.where(row)

    def fetches(self, row: int) -> Sequence[Fetch]:
        return self.original.fetches(row) if self._pixels is None else ()

    def fill(self, check: Callable[[], None] = signals.check) -> None:
        """Decode what the cache lacks, and read from it from now on. `check` may raise to stop."""
        place = normalised(as_path(self.where(int(self._rows[0]))).absolute())
        # The name stays across formats, so that a new one takes the place of the old.
        name = digest("1", os.fsencode(place), self._rows, f"{self._side} {self._decoding}")
        folder = cache_folder() / "decoded" / name
        version = self._settled_version()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder, check):
                _drop_if_stale(folder, version)
                with (
                    (folder / "pixels").open("a+b") as pixels,
                    (folder / "index").open("a+b") as index,
                ):
                    self._build(folder, pixels, index, check)
                    rows = _sound_rows(pixels, index)
                    if pixels.seek(0, os.SEEK_END):
                        self._pixels = mmap.mmap(pixels.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise Failure(
                f"dataset.cache: {folder} cannot be written ({error.strerror}). Free some space, "
                "or set LAUNCHER_CACHE to another folder."
            ) from error
        self._index = np.zeros((len(self), _COLUMNS), np.int64)
        self._index[self._rows], self._stamp = rows, folder / _STAMP

    def _note_damage(self) -> None:
        """Have the next start build the cache again."""
        stamp, self._stamp = self._stamp, None
        if stamp:
            log.warning("%s is damaged. Its bad images are decoded from their files.", stamp.parent)
            with contextlib.suppress(OSError):
                stamp.unlink()

    def _reduced(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self._side / min(height, width), 1) if self._side else 1
        return round(height * scale), round(width * scale)

    def _settled_version(self) -> bytes:
        if (version := self.version()) is None:
            time.sleep(_SETTLING_SECONDS)
            version = self.version()
        if version is None:
            raise InputError(
                "dataset.cache: the data is still being changed. Start when it is done."
            )
        return digest(_FORMAT, self.fingerprint(), self._contents, version).encode()

    def _build(
        self, folder: Path, pixels: BinaryIO, index: BinaryIO, check: Callable[[], None]
    ) -> None:
        sound = _sound_rows(pixels, index)
        missing = self._rows[len(sound) :].tolist()
        if not missing:
            return
        offset = int(_ends(sound).max(initial=0))
        pixels.truncate(offset)
        index.truncate(len(sound) * _ROW_BYTES)
        each = self._mean_bytes(missing)
        _check_space(folder, each * len(missing))
        log.info(
            "Caching %s decoded images, about %.1f GB, in %s",
            *(f"{len(missing):,}", each * len(missing) / 1e9, folder),
        )
        block = max(int(_BLOCK_BYTES / each), usable_cpus())
        progress = Progress("caching", len(self._rows), len(sound))
        with contextlib.closing(progress), ThreadPoolExecutor(usable_cpus()) as threads:
            for start in range(0, len(missing), block):
                check()
                rows, wanted = [], missing[start : start + block]
                for row, image in zip(wanted, threads.map(self._decoded, self.fetched(wanted))):
                    entry = (offset, *image.shape, _checksum(image, row))
                    rows.append(entry if image.size else (0,) * _COLUMNS)
                    offset += pixels.write(image.tobytes())
                pixels.flush()
                os.fsync(pixels.fileno())
                index.write(np.array(rows, np.int64).tobytes())
                index.flush()
                progress.advance(len(rows))

    def _decoded(self, row: int) -> Array:
        """Return no pixels for an unreadable image. It is reported when training asks for it."""
        try:
            return self.image(row, self._decoding)
        except UnreadableImage:
            return np.zeros(0, np.uint8)

    def _mean_bytes(self, rows: list[int]) -> float:
        headers = filter(
            None, self.headers([rows[at] for at in evenly_spaced(len(rows), _SAMPLED)])
        )
        sizes = [header.height * header.width * header.channels for header in headers]
        return float(np.mean(sizes or [1]))


class _CachedWithMasks(CachedSource, AnnotatedSource):
    """Images from the cache, and their masks from the original."""

    original: AnnotatedSource

    def __init__(self, split: Subset) -> None:
        super().__init__(split, side=None)
        self.holds_instances, self.void = self.original.holds_instances, self.original.void

    def annotation(self, row: int) -> Annotation:
        return self.original.annotation(row)

    def mask_where(self, row: int) -> str:
        return self.original.mask_where(row)

    def fetches(self, row: int) -> Sequence[Fetch]:
        return self.original.fetches(row)


def cached(split: Subset, setting: bool | int) -> Subset:
    """Return `split` as this value of dataset.cache has it. Images in memory stay as they are."""
    source = split.image_source
    if source.is_decoded:
        return split
    if isinstance(source, AnnotatedSource):
        return dataclasses.replace(split, image_source=_CachedWithMasks(split))
    side = None if setting is True else setting
    return dataclasses.replace(split, image_source=CachedSource(split, side))


def _drop_if_stale(folder: Path, version: bytes) -> None:
    """Empty a cache of other versions of the files. A run that has it mapped keeps its copy."""
    stamp = folder / _STAMP
    if not stamp.exists() or stamp.read_bytes() != version:
        for name in ("index", "pixels"):
            (folder / name).unlink(missing_ok=True)
        stamp.write_bytes(version)


def _checksum(image: Array, row: int) -> int:
    """Return 63 bits that follow from the pixels, their shape and the example they belong to."""
    state = xxhash.xxh3_64(f"{row} {image.shape}".encode())
    state.update(np.ascontiguousarray(image).data)
    return state.intdigest() >> 1


def _ends(rows: Array) -> Array:
    return rows[:, 0] + rows[:, 1:4].prod(axis=1)


def _sound_rows(pixels: BinaryIO, index: BinaryIO) -> Array:
    """Read the index as far as each image begins where the last ended, and is all there."""
    index.seek(0)
    content = index.read()
    rows = np.frombuffer(content, np.int64, len(content) // _ROW_BYTES * _COLUMNS)
    rows = rows.reshape(-1, _COLUMNS)
    sizes = rows[:, 1:4].prod(axis=1, dtype=np.float64)  # Damage could make integers overflow.
    ends = np.cumsum(sizes)
    is_sound = (sizes == 0) | ((_ends(rows) == ends) & (ends <= pixels.seek(0, os.SEEK_END)))
    return rows[: int(np.cumprod(is_sound & (rows >= 0).all(axis=1)).sum())]


def _check_space(folder: Path, needed: float) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"dataset.cache needs about {needed / 1e9:.1f} GB in {folder}, where {free / 1e9:.1f} "
            "GB are free. Give it a short side in pixels, such as 256, or set LAUNCHER_CACHE to "
            "a larger disk."
        )


def _locked(folder: Path, check: Callable[[], None]) -> contextlib.AbstractContextManager:
    lock = filelock.FileLock(folder / "lock")
    with contextlib.suppress(filelock.Timeout):
        return lock.acquire(timeout=1)
    log.info("Waiting for another run, which is filling %s", folder)
    while True:
        check()
        with contextlib.suppress(filelock.Timeout):
            return lock.acquire(timeout=1)
