"""The objects of buckets as one command sees them: listed once, and read through the cache.

A read asks for the ETag that was listed, and the cache's keys hold it. So a command sees one
version of each object, or fails. `paths.py` is the interface that data formats use.
"""

import collections
import contextlib
import errno
import functools
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.core.bucket import Bucket, Conflict, Listed
from launcher.core.environment import BucketUrl
from launcher.core.errors import Failure, InputError
from launcher.core.object_cache import ObjectCache
from launcher.core.threads import in_parallel

REQUESTS = 64  # at a time

_FOLDER = -1  # in the place of a size
_HEADER_BYTES, _BLOCK_BYTES, _LONGEST_READ = 1 << 15, 1 << 18, 1 << 23
_LARGEST_WHOLE = 1 << 26  # object that is looked up whole in the cache to read a part of it
_MAGIC_BYTES = 16  # that tell what a file is
_MOST_TEXT_BYTES = 1 << 28  # of one folder's small text files, which are kept with a run
_LONE_LOOKUPS = 16  # in one folder, after which it is listed
_WALKED_SIBLINGS = 3  # listed, after which the next ones are listed together
_IMAGE = re.compile(rb"(?i).*\.(jpe?g|png|tiff?|bmp|webp|gif)")
_TEXT = re.compile(rb"(?i).*\.(txt|xml|json|csv|ya?ml)")

T = TypeVar("T")
R = TypeVar("R")


class ObjectChanged(OSError):
    """An object is no longer the one that was listed."""


class Fetch(NamedTuple):
    """The work that brings `size` bytes into the cache."""

    size: int
    run: Callable[[], object]


class Folder:
    """The objects and folders directly under a URL, in about 80 bytes each."""

    def __init__(self, found: dict[str, Listed]) -> None:
        names = sorted(name.encode() for name in found)
        self.names = np.array(names, bytes)
        self.sizes = np.array([found[name.decode()].size for name in names], np.int64)
        self.etags = np.array([found[name.decode()].etag.encode() for name in names], bytes)

    def place(self, name: str) -> int | None:
        wanted = os.fsencode(name)
        at = int(self.names.searchsorted(wanted[: self.names.itemsize]))
        return at if at < len(self.names) and self.names[at] == wanted else None

    def entry(self, at: int) -> Listed:
        return Listed(int(self.sizes[at]), self.etags[at].decode())

    def subfolders(self) -> list[str]:
        return [name.decode() for name in self.names[self.sizes == _FOLDER]]

    @functools.cached_property
    def version(self) -> str:
        return digest(self.names, self.sizes, self.etags)


class Objects:
    """What has been seen of all buckets. A URL has no `..` and no slash at its end.

    Attributes:
        scans: Results that took many reads, by keys that depend on the objects' ETags. A run keeps
            them, so that its next machine need not read those objects.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start again, as each command does."""
        self.scans: dict[str, dict[str, Array]] = {}
        self._gigabytes: float | None = None
        self._cache: ObjectCache | None = None
        self._buckets: dict[str, Bucket] = {}
        self._folders: dict[str, Folder] = {}
        self._lone: dict[str, dict[str, Listed | None]] = collections.defaultdict(dict)
        self._listed_inside: collections.Counter[str] = collections.Counter()
        self._process = os.getpid()

    @property
    def in_use(self) -> bool:
        """Whether any bucket has been looked at."""
        return bool(self._buckets)

    @property
    def cache(self) -> ObjectCache:
        self._cache = self._cache or ObjectCache(self._gigabytes)
        return self._cache

    def limit_cache(self, gigabytes: float | None) -> None:
        """Apply dataset.cache_gb."""
        self._gigabytes, self._cache = gigabytes, None

    def bucket_and_key(self, url: str) -> tuple[Bucket, str]:
        if os.getpid() != self._process:  # obstore would wait for ever for its parent's threads.
            raise Failure(f"{url}: a forked process cannot reach a bucket. Load it in a thread.")
        scheme, _, name, key = f"{url}/".split("/", 3)
        if (root := f"{scheme}//{name}") not in self._buckets:
            self._buckets[root] = Bucket(BucketUrl(root))
        return self._buckets[root], key[:-1]

    # Listing

    def find(self, url: str) -> Listed | None:
        """Return an object's size and ETag, a negative size for a folder, or None."""
        parent, _, name = url.rpartition("/")
        if parent not in self._folders and url not in self._lone[parent]:
            is_root = url.count("/") == 2
            is_known = len(self._lone[parent]) >= _LONE_LOOKUPS or self._has_listed_above(parent)
            if is_root or not (is_known and len(self.folder(parent).names)):
                self._lone[parent][url] = None if is_known and not is_root else self._alone(url)
        if url in self._lone.get(parent, ()):
            return self._lone[parent][url]
        at = self._folders[parent].place(name)
        return None if at is None else self._folders[parent].entry(at)

    def folder(self, url: str) -> Folder:
        """Return a folder, which is empty if there is none."""
        parent = url.rpartition("/")[0]
        if url in self._folders:
            return self._folders[url]
        if self._has_listed_above(url) and (self.find(url) or Listed(0, "")).size != _FOLDER:
            self._folders[url] = Folder({})
        elif parent in self._folders and self._listed_inside[parent] >= _WALKED_SIBLINGS:
            siblings = (f"{parent}/{name}" for name in self._folders[parent].subfolders())
            later = [each for each in siblings if each > url and each not in self._folders]
            for found in as_requests(self._list_tree, [url, *later[: 16 * REQUESTS]]):
                self._folders |= found
        else:
            self._folders[url] = self._list(url)
            self._listed_inside[parent] += 1
        return self._folders.setdefault(url, Folder({}))

    def _has_listed_above(self, url: str) -> bool:
        while url.count("/") > 2:
            url = url.rpartition("/")[0]
            if url in self._folders and len(self._folders[url].names):
                return True
        return False

    def _alone(self, url: str) -> Listed | None:
        """Look one place up, since its folder may be huge, or not be ours to list."""
        bucket, key = self.bucket_and_key(url)
        if len(self.folder(url).names) or not key:
            return Listed(_FOLDER, "")
        try:
            return bucket.find(key)
        except InputError:
            if self._is_outside(url):
                return None
            raise

    def _is_outside(self, url: str) -> bool:
        """Return whether a refusal concerns only a look around data that can be listed."""
        root = "/".join(url.split("/")[:3])
        has_data = any(len(found.names) for at, found in self._folders.items() if root in at)
        return has_data and not self._has_listed_above(url)

    def _list(self, url: str) -> Folder:
        bucket, key = self.bucket_and_key(url)
        try:
            found, folders = bucket.listing(key, is_deep=False)
        except InputError:
            if not self._is_outside(url):
                raise
            found, folders = {}, []
        return Folder(found | dict.fromkeys(folders, Listed(_FOLDER, "")))

    def _list_tree(self, url: str) -> dict[str, Folder]:
        bucket, key = self.bucket_and_key(url)
        tree: dict[str, dict[str, Listed]] = collections.defaultdict(dict)
        for path, listed in bucket.listing(key, is_deep=True)[0].items():
            folder, name = posixpath.split(path)
            tree[folder].setdefault(name, listed)  # Some tools mark a folder with an empty object.
            while folder:
                folder, name = posixpath.split(folder)
                tree[folder][name] = Listed(_FOLDER, "")
        return {f"{url}/{folder}".rstrip("/"): Folder(found) for folder, found in tree.items()}

    # Reading

    def read(self, url: str, start: int, size: int) -> bytes:
        """Return up to `size` bytes of an object. Exactly those are fetched, unless cached."""
        listed = self.object(url)
        if (size := min(size, listed.size - start)) <= 0:
            return b""
        if start + size <= len(head := self._head(url)):
            return head[start : start + size]
        return self._cached(url, listed, start, size) or self._fetch(url, listed, start, size)

    def fetches(self, url: str, start: int, size: int) -> list[Fetch]:
        """Return the work after which `read` of these bytes makes no request."""
        listed, renew = self.find(url), self.cache.renew
        if not listed or (size := min(size, listed.size - start)) <= 0:
            return []
        if renew(_key(url, listed, start, size)) or all(
            renew(_key(url, listed, *block)) for block in _blocks(listed, start, size)
        ):
            return []
        return [Fetch(size, functools.partial(self._fetch, url, listed, start, size))]

    def read_on(self, url: str, start: int, most: int) -> bytes:
        """Return the bytes at `start`. A miss fetches up to `most`, in blocks that reads share."""
        listed = self.object(url)
        if start >= listed.size or len(head := self._head(url)) == listed.size:
            return self.read(url, start, listed.size)
        if start < _HEADER_BYTES and len(head) < _HEADER_BYTES:
            return self.read(url, start=0, size=_HEADER_BYTES)[start:]
        first, size = next(_blocks(listed, start, 1))
        if not (content := self._cached(url, listed, first, size)):
            size = min(max(most, _BLOCK_BYTES), listed.size - first)
            content = self.download(url, first, size)
            for at, length in _blocks(listed, first, size):
                block = content[at - first : at - first + length]
                self.cache.put(_key(url, listed, at, length), block)
        return content[start - first :]

    def download(self, url: str, start: int, size: int) -> bytes:
        """Return bytes of the listed version of an object, past the cache."""
        (bucket, key), listed = self.bucket_and_key(url), self.object(url)
        try:
            content = bucket.get(key, (start, start + size), listed.etag)
        except Conflict:
            content = b""
        if content is None:
            raise _missing(url)
        if len(content) != size:
            raise ObjectChanged(errno.ESTALE, "it has changed while it was in use", url)
        return content

    def object(self, url: str) -> Listed:
        """Return an object's size and ETag, or raise `OSError`."""
        if not (listed := self.find(url)):
            raise _missing(url)
        if listed.size == _FOLDER:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), url)
        return listed

    def _fetch(self, url: str, listed: Listed, start: int, size: int) -> bytes:
        content = self.download(url, start, size)
        self.cache.put(_key(url, listed, start, size), content)
        return content

    def _cached(self, url: str, listed: Listed, start: int, size: int) -> bytes | None:
        """Return bytes that are cached as they are, in their whole object, or in its blocks."""
        if content := self.cache.get(_key(url, listed, start, size)):
            return content
        may_be_whole = size < listed.size <= _LARGEST_WHOLE
        if may_be_whole and (whole := self.cache.get(_key(url, listed, 0, listed.size))):
            return whole[start : start + size]
        parts = []
        for at, length in _blocks(listed, start, size):
            if not (block := self.cache.get(_key(url, listed, at, length))):
                return None
            parts.append(block[max(start - at, 0) : start + size - at])
        return b"".join(parts)

    def _head(self, url: str) -> bytes:
        """Return a small text file whole, nothing of an image, and the first bytes of the rest.

        Formats look at all such files in turn, so a folder's are fetched together, and kept.
        """
        parent, _, name = url.rpartition("/")
        if _IMAGE.fullmatch(os.fsencode(name)) or parent not in self._folders:
            return b""
        folder = self._folders[parent]
        if (at := folder.place(name)) is None:
            return b""
        if (key := f"heads/{folder.version}") not in self.scans:
            wanted = list(_heads(parent, folder))
            found = as_requests(self._read_head, (each for each in wanted if each[1] > 0))
            self.scans[key] = packed(next(found) if size > 0 else b"" for _, size in wanted)
        return unpacked(self.scans[key], at)

    def _read_head(self, wanted: tuple[str, int]) -> bytes:
        url, size = wanted
        with contextlib.suppress(InputError, OSError):  # It is reported if that file is read.
            listed = self.object(url)
            return self._cached(url, listed, 0, size) or self._fetch(url, listed, 0, size)
        return b""


OBJECTS = Objects()


class Reader(io.RawIOBase):
    """An object as a file. The longer it is read in order, the more it fetches at a time."""

    def __init__(self, url: str) -> None:
        self.name, self._listed = url, OBJECTS.object(url)
        self._position, self._start, self._buffer, self._ahead = 0, 0, b"", _BLOCK_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._listed.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, target: Any) -> int:
        content = self._bytes_at(self._position, len(target))
        target[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _bytes_at(self, start: int, size: int) -> bytes:
        if not 0 <= start - self._start < len(self._buffer):
            goes_on = 0 <= start - self._start - len(self._buffer) < _BLOCK_BYTES
            self._ahead = min(2 * self._ahead, _LONGEST_READ) if goes_on else _BLOCK_BYTES
            self._start, self._buffer = start, OBJECTS.read_on(self.name, start, self._ahead)
        return self._buffer[start - self._start : start - self._start + size]


class RangeReader(Reader):
    """Fetches exactly what is read, past the cache. With `keeps`, that is one of the scans."""

    def __init__(self, url: str, keeps: bool) -> None:
        super().__init__(url)
        key = f"ranges/{digest(url, self._listed.etag)}"
        self._kept = OBJECTS.scans.setdefault(key, {}) if keeps else {}
        self._keeps = keeps

    def _bytes_at(self, start: int, size: int) -> bytes:
        if (size := min(size, self._listed.size - start)) <= 0:
            return b""
        if (name := f"{start}+{size}") in self._kept:
            return self._kept[name].tobytes()
        content = OBJECTS.download(self.name, start, size)
        if self._keeps:
            self._kept[name] = np.frombuffer(content, np.uint8)
        return content


def as_requests(work: Callable[[T], R], items: Iterable[T], most: int = REQUESTS) -> Iterator[R]:
    """Yield `work` of each item in order, with `most` under way at a time if a bucket is in use."""
    return in_parallel(work, items, most) if OBJECTS.in_use else map(work, items)


def packed(contents: Iterable[bytes]) -> dict[str, Array]:
    """Return some byte strings as two arrays."""
    parts = list(contents)
    ends = np.cumsum([0, *map(len, parts)])
    return {"bytes": np.frombuffer(b"".join(parts), np.uint8), "ends": ends}


def unpacked(pack: dict[str, Array], at: int) -> bytes:
    """Return one of the strings that `packed` was given."""
    return pack["bytes"][pack["ends"][at] : pack["ends"][at + 1]].tobytes()


def _heads(url: str, folder: Folder) -> Iterator[tuple[str, int]]:
    room = _MOST_TEXT_BYTES
    for name, size in zip(folder.names.tolist(), folder.sizes.tolist()):
        if not (_TEXT.fullmatch(name) and size <= min(_BLOCK_BYTES, room)):
            size = 0 if _IMAGE.fullmatch(name) else min(size, _MAGIC_BYTES)
        room -= size
        yield f"{url}/{name.decode()}", size


def _key(url: str, listed: Listed, start: int, size: int) -> str:
    return f"{url} {listed.etag} {listed.size} {start} {size}"


def _blocks(listed: Listed, start: int, size: int) -> Iterator[tuple[int, int]]:
    for at in range(start - start % _BLOCK_BYTES, start + size, _BLOCK_BYTES):
        yield at, min(_BLOCK_BYTES, listed.size - at)


def _missing(url: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)
