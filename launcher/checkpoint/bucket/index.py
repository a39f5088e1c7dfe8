"""How a run's files map to objects: the index, and uploading and downloading a file.

Each file is uploaded in parts, under keys that are never used again. The index lists the files and
names the run's holder. It is the only object that a commit replaces.
"""

import collections
import dataclasses
import json
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol, Self

from launcher.checkpoint.names import NO_INDEX, OBJECTS
from launcher.core.arrays import digest
from launcher.core.bucket import Bucket
from launcher.core.errors import InputError

PART_BYTES = 8 << 20
_FORMAT = 1
_OWN_KEY = re.compile(rf"{OBJECTS}/[^/]+\.[0-9a-f]{{16}}-[0-9]+")

AT_ONCE = 8  # requests, and so parts in memory


class Entry(NamedTuple):
    """Where a file's content is.

    A file that the launcher uploaded is the objects KEY-0, KEY-1, ..., with a digest for each. One
    that another tool copied in is the object `key`, and has no digests.
    """

    key: str
    size: int
    digests: tuple[str, ...] = ()

    @classmethod
    def of_json(cls, values: list) -> Self:
        key, size, digests = values
        return cls(key, size, tuple(digests))

    def objects(self) -> list[str]:
        return [f"{self.key}-{number}" for number in range(len(self.digests))] or [self.key]


Files = Mapping[str, Entry]  # by the path within the run folder


@dataclasses.dataclass(frozen=True)
class Index:
    """The content of the index.

    Attributes:
        files: The run's files, or None where the objects are laid out as a run folder is.
        holder: The id of the start that holds the lease, or "".
        lease_seconds: For how long an unchanged index must be watched before its holder is dead.
        progress: How far the holder has trained, for `status`.
    """

    files: Files | None = None
    holder: str = ""
    lease_seconds: float = 0.0
    progress: dict[str, Any] | None = None

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        """Read an index. `name` is for messages."""
        if content == NO_INDEX:
            return cls()
        try:
            record = json.loads(content)
            if record["format"] != _FORMAT:
                raise InputError(f"{name}: has format {record['format']}. Upgrade launcher.")
            if record.pop("checksum") != digest(json.dumps(record)):
                raise ValueError("its checksum is wrong")
            files = record["files"] and {n: Entry.of_json(e) for n, e in record["files"].items()}
            paths = [path for n, entry in (files or {}).items() for path in (n, entry.key)]
            if not all(map(stays_inside, paths)):
                raise ValueError("it names a file outside the run")
            return cls(
                files, record["holder"], float(record["lease_seconds"]), record.get("progress")
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{name}: is damaged ({error}). Restore it from a copy or an earlier version."
            ) from error

    def serialise(self) -> bytes:
        """Return bytes that no other write has had, since S3's ETag is a hash of them."""
        record = {"format": _FORMAT, "nonce": uuid.uuid4().hex, **vars(self)}
        return json.dumps({"checksum": digest(json.dumps(record))} | record).encode()


def new_key(name: str) -> str:
    """Return a unique key. It begins with the file's name, for people and tools."""
    readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-150:]
    return f"{OBJECTS}/{readable}.{uuid.uuid4().hex[-16:]}"


def is_own_key(key: str) -> bool:
    """Tell a part that a launcher has uploaded from any other object."""
    return bool(_OWN_KEY.fullmatch(key))


def keys_of(files: Files | None) -> set[str]:
    return {key for entry in (files or {}).values() for key in entry.objects()}


def stays_inside(name: str) -> bool:
    """Return whether a relative path names a file inside its folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


class Source(Protocol):
    """A bucket, or a local copy of one."""

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None: ...


class FolderSource(NamedTuple):
    """Objects that a tool has copied into a folder."""

    folder: Path

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        try:
            with (self.folder / key).open("rb") as file:
                start, end = span or (0, None)
                file.seek(start)
                return file.read(end and end - start)
        except (FileNotFoundError, NotADirectoryError):
            return None


def download(source: Source, entry: Entry, target: Path) -> tuple[str, ...] | None:
    """Write a file's content to `target`, and return its parts' digests. None if it is damaged."""

    def get(number: int) -> bytes | None:
        if entry.digests:
            return source.get(entry.objects()[number])
        start = number * PART_BYTES
        return source.get(entry.key, (start, min(start + PART_BYTES, entry.size)))

    digests = []
    with target.open("wb") as file:
        for part in in_parallel(get, range(len(entry.digests) or -(-entry.size // PART_BYTES))):
            if part is None:
                return None
            digests.append(digest(part))
            file.write(part)
    return tuple(digests) if entry.digests in ((), tuple(digests)) else None


def upload(
    bucket: Bucket, paths: Mapping[str, Path], known: Mapping[str, tuple[str, ...]]
) -> dict[str, Entry]:
    """Upload the files whose digests are not the `known` ones, and return their entries by name.

    Files of the same content, such as a checkpoint and its copy as the best, share their objects.
    """
    entries: dict[str, Entry] = {}
    by_content: dict[tuple[str, ...], Entry] = {}
    tasks: list[tuple[str, Callable[[], bytes]]] = []
    for name, path in sorted(paths.items(), reverse=True):  # model-N names what its copy shares
        size = path.stat().st_size
        readers = _part_readers(path, size)
        digests = tuple(digest(read()) for read in readers)
        if digests != known.get(name):
            if digests not in by_content:
                by_content[digests] = Entry(new_key(name), size, digests)
                tasks += zip(by_content[digests].objects(), readers)
            entries[name] = by_content[digests]
    collections.deque(in_parallel(lambda task: bucket.put(task[0], task[1]()), tasks), 0)
    return entries


def in_parallel(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Yield the results in order, with at most `AT_ONCE` under way. An error drops the rest."""
    with ThreadPoolExecutor(AT_ONCE, thread_name_prefix="bucket") as pool:
        pending: collections.deque[Future] = collections.deque()
        for item in items:
            if len(pending) == AT_ONCE:
                yield pending.popleft().result()
            pending.append(pool.submit(work, item))
        while pending:
            yield pending.popleft().result()


def _part_readers(path: Path, size: int) -> list[Callable[[], bytes]]:
    """Return a function for each part. Each gives the same bytes twice, even if the file grows."""
    if size <= PART_BYTES:
        content = path.read_bytes()[:size]
        return [lambda: content]

    def reader(start: int) -> Callable[[], bytes]:
        span = (start, min(start + PART_BYTES, size))
        return lambda: FolderSource(path.parent).get(path.name, span) or b""

    return [reader(start) for start in range(0, size, PART_BYTES)]
