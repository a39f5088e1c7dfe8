"""A compact index of image files, loose or inside archives, and its cache."""

import array
import dataclasses
import functools
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.dataflows.cache import cache_path, read_cached, write_cached
from launcher.dataflows.datasets.splits import EditedFile, EncodedSource, evenly_spaced
from launcher.dataflows.datasets.walk import normalize_nfc, size_of
from launcher.dataflows.formats import images

CACHE_FROM_FILES = 10_000
_CACHE_VERSION = "2"
_SAMPLED_FILES, _SAMPLED_BYTES = 256, 1 << 16  # how much content goes into a fingerprint
# A file or folder younger than this could change again without its time changing.
_SETTLED_SECONDS = 2
_COLUMNS = ("text", "ends", "sizes", "labels", "archive", "offsets")


@dataclasses.dataclass
class FileSource(EncodedSource):
    """Files below `root`, each with an index into `classes` or -1.

    It takes 32 bytes a file, and the name.
    """

    root: Path
    classes: list[str]
    archives: list[str]  # relative to root
    text: Array  # all names, end to end
    ends: Array
    sizes: Array
    labels: Array
    archive: Array  # an index into archives, or -1 for a loose file
    offsets: Array

    def __len__(self) -> int:
        return len(self.sizes)

    def file_sizes(self, rows: Array) -> Array:
        return self.sizes[rows]

    def name(self, row: int) -> str:
        return os.fsdecode(self.text[self.ends[row - 1] if row else 0 : self.ends[row]].tobytes())

    def where(self, row: int) -> str:
        return f"{self._file(row)}: {self.name(row)}" if self.archive[row] >= 0 else self._file(row)

    def read(self, row: int, most: int | None = None) -> bytes:
        size = int(self.sizes[row])
        try:
            with open(self._file(row), "rb", buffering=0) as file:  # noqa: PTH123
                if self.archive[row] < 0 and os.fstat(file.fileno()).st_size != size:
                    if self.expected is not None:
                        raise EditedFile(self.where(row))
                    reason = "it has changed while the data was in use"
                    raise images.UnreadableImage(
                        self.where(row), reason, "Start again to rebuild the index."
                    )
                return os.pread(file.fileno(), min(size, most or size), int(self.offsets[row]))
        except OSError as error:
            raise images.UnreadableImage(self.where(row), str(error.strerror)) from error

    def open(self, row: int) -> BinaryIO:
        if self.archive[row] >= 0:
            return super().open(row)
        return open(self._file(row), "rb")  # noqa: PTH123

    def names(self) -> list[str]:
        """Return the name of every file."""
        return list(map(os.fsdecode, self._names()))

    def select(
        self, rows: Iterable[int], labels: Iterable[str | None] | None = None
    ) -> "FileSource":
        """Return an index of these rows alone, with these labels."""
        index = IndexBuilder(self.root)
        for row, label in zip(rows, itertools.repeat(None) if labels is None else labels):
            index.copy(self, row, label)
        return index.finish()

    def fingerprint(self) -> str:
        return self._fingerprint

    def version(self) -> str | None:
        return version_of(self._paths(self.archives or self._names()))

    def has_its_sizes(self) -> bool:
        """Return whether each loose file still has its indexed size.

        An edit in place does not change its folder's time.
        """
        if self.archives:
            return True
        folder = os.open(self.root, os.O_RDONLY)  # Each lookup is then far shorter.
        try:
            sizes = (os.stat(name, dir_fd=folder).st_size for name in self._names())
            return np.array_equal(np.fromiter(sizes, np.int64), self.sizes)
        except OSError:
            return False
        finally:
            os.close(folder)

    def _names(self) -> Iterator[bytes]:
        text = self.text.tobytes()
        return (
            text[start:end]
            for start, end in itertools.pairwise(itertools.chain([0], self.ends.data))
        )

    def _paths(self, names: Iterable[str | bytes]) -> Iterator[bytes]:
        root = os.fsencode(self.root) + b"/"
        return (name if name.startswith(b"/") else root + name for name in map(os.fsencode, names))

    @functools.cached_property
    def _fingerprint(self) -> str:
        sample = images.skip_unreadable(
            lambda row: self.read(row, _SAMPLED_BYTES), evenly_spaced(len(self), _SAMPLED_FILES)
        )
        return digest(normalize_nfc(os.fsdecode(self.text.tobytes())), self.sizes, *sample)

    def _file(self, row: int) -> str:
        archive = self.archive[row]
        return os.path.join(self.root, self.archives[archive] if archive >= 0 else self.name(row))  # noqa: PTH118


class IndexBuilder:
    """Collects files in order, and notes which folders and files the index was made from."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.stamps: dict[str, list[int]] = {}
        self._classes: dict[str, int] = {}
        self._archives: dict[str, int] = {}
        self._text = bytearray()
        self._numbers = array.array("q")

    def watch(self, path: Path) -> None:
        """Make the cached index stale when this file or folder changes."""
        self.stamps[str(path)] = _stamp(str(path))

    def add(
        self, name: str, size: int, label: str | None = None, archive: str = "", offset: int = 0
    ) -> None:
        """Append a file, which is at `offset` in `archive` if that is given."""
        self._text += os.fsencode(name)
        label_index = -1 if label is None else self._classes.setdefault(label, len(self._classes))
        archive_index = self._archives.setdefault(archive, len(self._archives)) if archive else -1
        self._numbers.extend((len(self._text), size, label_index, archive_index, offset))

    def copy(self, source: FileSource, row: int, label: str | None = None) -> None:
        """Append a file of another index with the same root."""
        archive = source.archives[source.archive[row]] if source.archive[row] >= 0 else ""
        self.add(source.name(row), int(source.sizes[row]), label, archive, int(source.offsets[row]))

    def finish(self) -> FileSource:
        """Return the index of all files added."""
        ends, sizes, labels, archive, offsets = (
            np.frombuffer(self._numbers, np.int64).reshape(-1, 5).T
        )
        columns = (
            ends.copy(),
            sizes.copy(),
            labels.astype(np.int32),
            archive.astype(np.int32),
            offsets.copy(),
        )
        text = np.frombuffer(self._text, np.uint8)
        return FileSource(self.root, list(self._classes), list(self._archives), text, *columns)


def version_of(paths: Iterable[str | bytes]) -> str | None:
    """Return a digest of the times, size and inode of some files, or None if one is too new.

    No tool can edit a file and keep its ctime.
    """
    stamps = np.fromiter(map(_stamp, paths), np.dtype((np.int64, 4)))
    return digest(stamps) if _is_settled(stamps[:, 0]) else None


def index_files(root: Path, names: Iterable[str]) -> FileSource:
    """Return an index of the files with these paths relative to `root`."""
    index = IndexBuilder(root)
    for name in names:
        index.add(name, size_of(os.path.join(root, name)))  # noqa: PTH118
    return index.finish()


def indexed(root: Path, kind: str, fill: Callable[[IndexBuilder], None]) -> FileSource:
    """Return the index that `fill` makes, from the cache if nothing that it watched has changed."""
    cache = cache_path("index", _CACHE_VERSION, kind, str(root.absolute()))
    if saved := read_cached(cache):
        stamps, classes, archives = json.loads(saved["about"].tobytes())
        image_source = FileSource(
            root, classes, archives, **{name: saved.pop(name) for name in _COLUMNS}
        )
        if (
            all(_stamp(path) == stamp for path, stamp in stamps.items())
            and image_source.has_its_sizes()
        ):
            return image_source
        del image_source
    builder = IndexBuilder(root)
    fill(builder)
    image_source = builder.finish()
    is_settled = _is_settled(np.array([stamp[0] for stamp in builder.stamps.values()]))
    if is_settled and (len(image_source) >= CACHE_FROM_FILES or image_source.archives):
        about = np.frombuffer(
            json.dumps([builder.stamps, image_source.classes, image_source.archives]).encode(),
            np.uint8,
        )
        write_cached(
            cache, {"about": about} | {name: getattr(image_source, name) for name in _COLUMNS}
        )
    return image_source


def _stamp(path: str | bytes) -> list[int]:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return [0, 0, 0, 0]
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino % (1 << 63)]


def _is_settled(modified: Array) -> bool:
    """Return whether none of these times, in nanoseconds, is within moments of now."""
    return bool((abs(time.time() - modified / 1e9) > _SETTLED_SECONDS).all())
