"""Moving a file to and from objects, in parts, several at a time."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from launcher.checkpoint.bucket.client import Bucket
from launcher.checkpoint.bucket.index import PART_BYTES, Entry, new_key
from launcher.core.arrays import digest

AT_ONCE = 8  # requests, and so parts in memory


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
    """Write a file's content to `target`, and give its parts' digests. None if it is damaged."""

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
    """Upload the files whose digests are not the `known` ones, and give their entries by name.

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
    """Give a function for each part. Each gives the same bytes twice, even if the file grows."""
    if size <= PART_BYTES:
        content = path.read_bytes()[:size]
        return [lambda: content]

    def reader(start: int) -> Callable[[], bytes]:
        span = (start, min(start + PART_BYTES, size))
        return lambda: FolderSource(path.parent).get(path.name, span) or b""

    return [reader(start) for start in range(0, size, PART_BYTES)]
