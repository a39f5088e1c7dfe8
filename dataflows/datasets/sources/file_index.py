"""A compact index of image files, loose or inside archives, and its cache."""

import array
import contextlib
import dataclasses
import functools
import itertools
import json
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from launcher.core import paths, signals
from launcher.core.arrays import Array, digest
from launcher.core.environment import usable_cpus
from launcher.core.objects import Fetch, ObjectChanged, as_requests, packed, unpacked
from launcher.dataflows.cache import cache_path, read_cached, remembered, write_cached
from launcher.dataflows.datasets.splits import (
    EditedFile,
    EncodedSource,
    checksum,
    evenly_spaced,
    md5_checksum,
)
from launcher.dataflows.datasets.walk import normalize_nfc, size_of
from launcher.dataflows.formats import images

CACHE_FROM_FILES = 10_000
_CACHE_VERSION = "2"
_FILES_A_PROCESS = 100_000  # whose sizes are worth a fork
_SAMPLED_FILES, _SAMPLED_BYTES = 256, 1 << 16  # how much content goes into a fingerprint
# A file or folder younger than this could change again without its time changing.
_SETTLED_SECONDS = 2
_SAMPLED_ETAGS, _MD5_DIGITS = 8, 32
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
            content, whole = paths.read_range(
                self._file(row), int(self.offsets[row]), min(size, most or size)
            )
            if self.archive[row] >= 0 or whole == size:
                return content
        except ObjectChanged:
            pass
        except OSError as error:
            raise images.UnreadableImage(self.where(row), str(error.strerror)) from error
        if self.expected is not None:
            raise EditedFile(self.where(row))
        reason = "it has changed while the data was in use"
        raise images.UnreadableImage(self.where(row), reason, "Start again to rebuild the index.")

    def reader_of(self, rows: Sequence[int], most: int) -> Callable[[int], bytes]:
        """Return `read` for some small files, which a bucket gives together and only once."""
        if not self._is_remote:
            return functools.partial(self.read, most=most)
        key, places = digest(self._identity, np.array(rows)), dict(zip(rows, itertools.count()))
        pack = remembered(
            "members", key, lambda: packed(as_requests(lambda row: self.read(row, most), rows))
        )
        return lambda row: unpacked(pack, places[row])

    def open(self, row: int) -> BinaryIO:
        if self.archive[row] >= 0:
            return super().open(row)
        return paths.as_path(self._file(row)).open("rb")

    def fetches(self, row: int) -> Sequence[Fetch]:
        if not self._is_remote:
            return ()
        return paths.fetches(self._file(row), int(self.offsets[row]), int(self.sizes[row]))

    def listed_checksums(self, rows: Array) -> Array:
        has_some = self._is_remote and not self.archives
        return self._listed_checksums[rows] if has_some else super().listed_checksums(rows)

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
        if paths.in_bucket(self.root):  # whose listing stays as it is
            return self._listed_version
        return version_of(self._files())

    def has_its_sizes(self) -> bool:
        """Return whether each loose file still has its indexed size.

        An edit in place does not change its folder's time.
        """
        if self.archives:
            return True
        parts = min(usable_cpus(), len(self) // _FILES_A_PROCESS + 1)
        agrees = mmap.mmap(-1, parts)  # shared with the children. Threads would wait for the GIL.

        def compare(part: int) -> None:
            start, end = (len(self) * at // parts for at in (part, part + 1))
            folder = os.open(self.root, os.O_RDONLY)  # Each lookup is then far shorter.
            with contextlib.suppress(OSError):
                sizes = (os.stat(name, dir_fd=folder).st_size for name in self._names(start, end))
                agrees[part] = np.array_equal(np.fromiter(sizes, np.int64), self.sizes[start:end])
            os.close(folder)

        children = [signals.fork(functools.partial(compare, part)) for part in range(1, parts)]
        compare(0)
        for child in children:
            os.waitpid(child, 0)
        return all(agrees[:])

    def _names(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        text, edges = self.text.tobytes(), np.append(0, self.ends)[start : end and end + 1]
        return (text[first:last] for first, last in itertools.pairwise(edges.data))

    def _files(self) -> Iterator[str]:
        return (_joined(self.root, name) for name in self.archives or self.names())

    @functools.cached_property
    def _is_remote(self) -> bool:
        return paths.in_bucket(self.root) or (not self.root.parts and b"://" in self.text.tobytes())

    @functools.cached_property
    def _listed_version(self) -> str | None:
        return version_of(self._files())

    @property
    def _identity(self) -> str:
        """A digest of which bytes of which objects these are."""
        return digest(str(self.version()), self.text, self.sizes, self.archive, self.offsets)

    @functools.cached_property
    def _listed_checksums(self) -> Array:
        etags = map(paths.listed_md5, self._files())
        found = (checksum(etag.encode()) if len(etag) == _MD5_DIGITS else 0 for etag in etags)
        listed = np.fromiter(found, np.uint64)

        def compare() -> dict[str, Array]:  # An encrypted object's ETag only looks like an MD5.
            rows = np.flatnonzero(listed)
            sample = self.fetched(rows[evenly_spaced(len(rows), _SAMPLED_ETAGS)].tolist())
            same = images.skip_unreadable(
                lambda at: md5_checksum(self.read(at)) == listed[at], sample
            )
            return {"agree": np.array(all(same))}

        return listed * remembered("etags", self._identity, compare)["agree"]

    @functools.cached_property
    def _fingerprint(self) -> str:
        def start(row: int) -> list[bytes]:
            return list(images.skip_unreadable(lambda at: self.read(at, _SAMPLED_BYTES), [row]))

        def make() -> dict[str, Array]:
            sample = itertools.chain(*as_requests(start, evenly_spaced(len(self), _SAMPLED_FILES)))
            names = normalize_nfc(os.fsdecode(self.text.tobytes()))
            return {"text": np.array(digest(names, self.sizes, *sample))}

        key = self._identity if paths.in_bucket(self.root) else None
        return str(remembered("fingerprints", key, make)["text"])

    def _file(self, row: int) -> str:
        archive = self.archive[row]
        return _joined(self.root, self.archives[archive] if archive >= 0 else self.name(row))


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
        self.stamps[str(path)] = stamp_of(str(path))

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


def version_of(files: Iterable[str]) -> str | None:
    """Return a digest of the times, size and inode of some files, or None if one is too new.

    No tool can edit a file and keep its ctime.
    """
    stamps = np.fromiter(map(stamp_of, files), np.dtype((np.int64, 4)))
    return digest(stamps) if _is_settled(stamps[:, 0]) else None


def index_files(root: Path, names: Iterable[str]) -> FileSource:
    """Return an index of the files with these paths relative to `root`."""
    index = IndexBuilder(root)
    for name in names:
        index.add(name, size_of(_joined(root, name)))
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
            all(stamp_of(path) == stamp for path, stamp in stamps.items())
            and image_source.has_its_sizes()
        ):
            return image_source
        del image_source
    builder = IndexBuilder(root)
    fill(builder)
    image_source = builder.finish()
    is_settled = _is_settled(np.array([stamp[0] for stamp in builder.stamps.values()]))
    is_long = len(image_source) >= CACHE_FROM_FILES and not paths.in_bucket(root)
    if is_settled and (is_long or image_source.archives):
        about = np.frombuffer(
            json.dumps([builder.stamps, image_source.classes, image_source.archives]).encode(),
            np.uint8,
        )
        write_cached(
            cache, {"about": about} | {name: getattr(image_source, name) for name in _COLUMNS}
        )
    return image_source


def _joined(root: Path, name: str) -> str:
    """Return a file's path. A URL is one only in a bucket's data, or on the command line."""
    if paths.in_bucket(name) and (paths.in_bucket(root) or not root.parts):
        return name
    return os.path.join(root, name)  # noqa: PTH118


def stamp_of(path: str) -> list[int]:
    """Return numbers that change with each edit of a file."""
    try:
        status = paths.status(path)
    except OSError:
        return [0, 0, 0, 0]
    return [status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino % (1 << 63)]


def _is_settled(modified: Array) -> bool:
    """Return whether none of these times, in nanoseconds, is within moments of now."""
    return bool((abs(time.time() - modified / 1e9) > _SETTLED_SECONDS).all())
