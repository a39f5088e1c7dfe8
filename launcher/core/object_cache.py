"""The bounded cache of fetched bytes, which all processes on a machine share.

Each piece is one file that starts with a checksum of its key and its content, so a kill or damage
can only cause a miss. Writers take turns, and remove the pieces that were wanted longest ago.
"""

import contextlib
import fcntl
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash

from launcher.core.console import log
from launcher.core.environment import cache_folder

_CHECKSUM_BYTES, _DISK_BLOCK = 16, 4096
_DEFAULT_SHARE = 0.5  # of the free disk, the cache's own bytes included
FULL_SHARE = 0.8  # of the limit, which an eviction leaves


class ObjectCache:
    """Pieces by key, in at most `limit` bytes. A key must change whenever its content does."""

    def __init__(self, gigabytes: float | None = None) -> None:
        self._folder, self._gigabytes = cache_folder() / "objects", gigabytes
        self._has_warned = False

    @functools.cached_property
    def limit(self) -> float:
        if self._gigabytes is not None:
            return self._gigabytes * 1e9
        with contextlib.suppress(OSError), self._ledger() as ledger:
            return _DEFAULT_SHARE * (shutil.disk_usage(self._folder).free + self._used(ledger))
        return 0

    def get(self, key: str) -> bytes | None:
        """Return a piece, or None if it is missing or damaged."""
        with contextlib.suppress(OSError), open(self._file(key), "rb", buffering=0) as file:  # noqa: PTH123
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
            return content if checksum == _checksum(key, content) else None
        return None

    def renew(self, key: str) -> bool:
        """Return whether a piece is there, and if so make it the last to be removed."""
        try:
            os.utime(self._file(key))
        except OSError:
            return False
        return True

    def put(self, key: str, content: bytes) -> None:
        """Keep a piece, if it fits. A failure is only a warning."""
        size, file = _on_disk(_CHECKSUM_BYTES + len(content)), Path(self._file(key))
        checksum, limit = _checksum(key, content), self.limit
        try:
            with self._ledger() as ledger:
                if size > FULL_SHARE * limit:
                    return
                if (used := self._used(ledger)) + size > limit:
                    used = self._evict(FULL_SHARE * limit - size)
                os.pwrite(ledger, b"%020d" % (used + size), 0)  # first, so a kill overcounts
                with (draft := self._folder / "draft").open("wb") as opened:
                    opened.writelines([checksum, content])
                file.parent.mkdir(exist_ok=True)
                draft.replace(file)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "%s cannot be written (%s), so loading is slower. Set LAUNCHER_CACHE.",
                    *(self._folder, error.strerror),
                )

    def _file(self, key: str) -> str:
        name = xxhash.xxh3_128_hexdigest(os.fsencode(key))
        return f"{self._folder}/{name[:2]}/{name[2:]}"

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        """Yield the locked file that counts the bytes in use."""
        self._folder.mkdir(parents=True, exist_ok=True)
        ledger = os.open(self._folder / "used", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            fcntl.flock(ledger, fcntl.LOCK_UN)  # A forked process may hold the descriptor too.
            os.close(ledger)

    def _used(self, ledger: int) -> int:
        text = os.pread(ledger, 20, 0)
        return int(text) if len(text) == 20 and text.isdigit() else self._evict(float("inf"))

    def _evict(self, most_bytes: float) -> int:
        """Remove the oldest pieces until at most this much is left, and return how much is."""
        pieces = sorted(
            (status.st_mtime_ns, _on_disk(status.st_size), entry.path)
            for folder in self._folder.glob("??")
            for entry in os.scandir(folder)
            if (status := entry.stat())
        )
        used = sum(size for _, size, _ in pieces)
        for _, size, path in pieces:
            if used <= most_bytes:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used


def _on_disk(size: int) -> int:
    return size + -size % _DISK_BLOCK


def _checksum(key: str, content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(content, seed=xxhash.xxh3_64_intdigest(os.fsencode(key)))
