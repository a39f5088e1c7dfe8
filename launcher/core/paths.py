"""One interface to data on a disk and in a bucket: `Path`, and a few functions that take text.

Code that reads data makes paths with `as_path`, opens them with their own `open`, and never hands
one to `os` or to a library.
"""

import contextlib
import io
import os
import posixpath
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import IO, Any, NamedTuple

from launcher.core.arrays import derive_seed
from launcher.core.environment import cache_folder, place_of
from launcher.core.objects import OBJECTS, Fetch, RangeReader, Reader

_SCHEMES = ("s3://", "gs://", "az://")


class _Status(NamedTuple):
    """What `os.stat` would say. The time of the last change stands for the ETag."""

    st_mode: int
    st_size: int
    st_ctime_ns: int
    st_mtime_ns: int = 0
    st_ino: int = 0


class _Entry(NamedTuple):
    """What `os.scandir` would yield."""

    name: str
    path: str
    size: int

    def is_dir(self) -> bool:
        return self.size < 0

    def is_file(self) -> bool:
        return self.size >= 0

    def is_symlink(self) -> bool:
        return False


class BucketPath(PosixPath):
    """The URL of an object or a folder, which can be read as a file or a folder on a disk can."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def __truediv__(self, other: Any) -> Any:
        return self.joinpath(other)

    def joinpath(self, *others: Any) -> Any:
        joined = Path(self).joinpath(*others)
        return joined if joined.is_absolute() else BucketPath(joined)

    @property
    def parent(self) -> Any:
        return super().parent if len(self.parts) > 2 else self

    @property
    def parents(self) -> Any:
        return [BucketPath(*self.parts[:end]) for end in range(len(self.parts) - 1, 1, -1)]

    def relative_to(self, *other: Any, **_: Any) -> Any:
        return Path(self).relative_to(Path(*other))

    def absolute(self) -> Any:
        return self

    def resolve(self, strict: bool = False) -> Any:
        return BucketPath(_url(self))

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return status(self)

    def exists(self, **_: Any) -> bool:
        return OBJECTS.find(_url(self)) is not None

    def is_dir(self, **_: Any) -> bool:
        return self.exists() and not is_file(self)

    def is_file(self, **_: Any) -> bool:
        return is_file(self)

    def open(self, mode: str = "r", *_: Any, **__: Any) -> Any:
        if mode != "rb":
            raise ValueError(f"{self}: an object can only be opened with the mode rb.")
        return io.BufferedReader(Reader(_url(self)))


def in_bucket(path: object) -> bool:
    """Return whether a path, or its text, is the URL of something in a bucket."""
    return isinstance(path, BucketPath) or (isinstance(path, str) and path.startswith(_SCHEMES))


def as_path(path: Path | str) -> Path:
    """Return the path that `str` made this text of."""
    return BucketPath(path) if in_bucket(path) else Path(path)


def given_path(given: Path | str, flag: str) -> Path:
    """Return the path or the URL that a user wrote. Errors name `flag`."""
    return as_path(place_of(given, flag))


def normalised(path: Path) -> Path:
    """Return a path without `..`, and with its links."""
    return path.resolve() if in_bucket(path) else Path(os.path.normpath(path))


def status(path: Path | str | bytes) -> Any:
    """Do as `os.stat` does."""
    if not in_bucket(path):
        return os.stat(path)  # noqa: PTH116
    if not is_file(path) and OBJECTS.find(_url(path)):  # type: ignore[arg-type]
        return _Status(stat.S_IFDIR, 0, 0)
    listed = OBJECTS.object(_url(path))
    return _Status(stat.S_IFREG, listed.size, derive_seed(listed.etag))


def is_file(path: Path | str) -> bool:
    """Do as `os.path.isfile` does, which unlike `Path.is_file` takes a name of any length."""
    if not in_bucket(path):
        return os.path.isfile(path)  # noqa: PTH113
    return (listed := OBJECTS.find(_url(path))) is not None and listed.size >= 0


def is_dir(path: Path) -> bool:
    """Do as `os.path.isdir` does."""
    return path.is_dir() if in_bucket(path) else os.path.isdir(path)  # noqa: PTH112


def exists(path: Path) -> bool:
    """Do as `os.path.exists` does."""
    return path.exists() if in_bucket(path) else os.path.exists(path)  # noqa: PTH110


def scandir(folder: Path | str) -> contextlib.AbstractContextManager[Any]:
    """Do as `os.scandir` does."""
    if not in_bucket(folder):
        return os.scandir(folder)
    found = OBJECTS.folder(_url(folder))
    pairs = zip(map(bytes.decode, found.names.tolist()), found.sizes.tolist())
    return contextlib.nullcontext(_Entry(name, f"{folder}/{name}", size) for name, size in pairs)


def read_range(path: str, start: int, size: int) -> tuple[bytes, int]:
    """Return up to `size` bytes of a file, and the size of all of it."""
    if in_bucket(path):
        return OBJECTS.read(url := _url(path), start, size), OBJECTS.object(url).size
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return os.pread(file.fileno(), size, start), os.fstat(file.fileno()).st_size


def fetches(path: str, start: int, size: int) -> list[Fetch]:
    """Return the work that would make `read_range` quick. A file on a disk needs none."""
    return OBJECTS.fetches(_url(path), start, size) if in_bucket(path) else []


def listed_md5(path: str) -> str:
    """Return an object's ETag, which most stores make the MD5 of its content. A file has none."""
    listed = OBJECTS.find(_url(path)) if in_bucket(path) else None
    return listed.etag.strip('"').lower() if listed else ""


def open_ranges(path: Path, is_index: bool) -> IO[bytes]:
    """Open a file for a reader that knows what it needs. A run keeps what is read of an index."""
    return RangeReader(_url(path), is_index) if in_bucket(path) else path.open("rb")  # type: ignore[return-value]


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Yield the path of a file, or of a temporary copy of an object, for a library."""
    if not in_bucket(path):
        yield path
        return
    cache_folder().mkdir(parents=True, exist_ok=True)
    with path.open("rb") as source, tempfile.TemporaryFile(dir=cache_folder()) as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        yield Path(f"/dev/fd/{copy.fileno()}")


def _url(path: Path | str | bytes) -> str:
    """Return a URL without `..`, which cannot leave its bucket."""
    scheme, _, bucket, key = f"{os.fsdecode(path)}/".split("/", 3)
    return f"{scheme}//{bucket}{posixpath.normpath('/' + key.lstrip('/'))}".rstrip("/")
