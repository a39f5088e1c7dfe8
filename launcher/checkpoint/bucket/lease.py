"""Holding a run in a bucket. Every write of the index is conditional on the one before.

So a holder that has been replaced can never write again, whatever it believes. The holder rewrites
the index at each beat. Others count it as dead once they have watched the index stay the same for
the length of the lease, each by its own stopwatch.
"""

import contextlib
import dataclasses
import threading
import time
import uuid
from typing import Any

from launcher.checkpoint.bucket.index import Files, Index
from launcher.checkpoint.names import INDEX
from launcher.core import signals
from launcher.core.bucket import (
    Bucket,
    Conflict,
    Version,
    seconds_from,
    without_conditional_writes,
)
from launcher.core.console import log
from launcher.core.errors import Failure, InputError

_BEATS_A_LEASE = 8
_LOOKS_A_BEAT = 4
_MOST_CONFLICTS = 10


@dataclasses.dataclass(frozen=True)
class Seen:
    """The index as it was read. `version` is None where there is none."""

    index: Index
    version: Version | None


def read_index(bucket: Bucket, key: str = INDEX) -> Seen:
    if not (found := bucket.get_with_version(key)):
        return Seen(Index(), None)
    return Seen(Index.parse(found[0], f"{bucket.url}/{key}"), found[1])


def live_index(bucket: Bucket) -> Index | None:
    """Return the index if the run has a live holder, by watching it for up to three beats."""
    if not (seen := read_index(bucket)).index.holder:
        return None
    later = _next_change(bucket, INDEX, seen, 3 * seen.index.lease_seconds / _BEATS_A_LEASE)
    return later.index if later and later.index.holder else None


class Lease:
    """The right to write the index `key`, from `acquire` to `release`.

    Attributes:
        index: What was written last.
        progress: What the next write says of the holder's progress.
        failure: Why the lease is lost, once it is.
    """

    def __init__(self, bucket: Bucket, key: str = INDEX) -> None:
        self._bucket, self._key = bucket, key
        self._seconds = seconds_from("LAUNCHER_LEASE_SECONDS", 16)
        self._id = uuid.uuid4().hex
        self._version: Version | None = None
        self._lock, self._is_over = threading.Lock(), threading.Event()
        self.index = Index()
        self.is_held = False
        self.progress: dict[str, Any] | None = None
        self.failure: Failure | None = None

    def acquire(self, seen: Seen) -> None:
        """Take the lease from the index `seen`, after any dead holder's has run out.

        Raises:
            InputError: A live process holds it, another start was faster, or the server would
                not keep two holders apart.
        """
        seen = self._wait_until_free(seen)
        self.index = Index(seen.index.files, self._id, self._seconds)
        self._version = seen.version
        if not self._swap(self.index):
            raise self._taken()
        self.is_held = True
        self._check_conditions()
        threading.Thread(target=self._beat, name="lease", daemon=True).start()

    def write(self, files: Files | None = None, releases: bool = False) -> None:
        """Renew the lease, and make `files` the run's. Raises `Failure` if that did not land."""
        with self._lock:
            if self.failure:
                raise self.failure
            index = dataclasses.replace(self.index, progress=self.progress)
            if files is not None:
                index = dataclasses.replace(index, files=files)
            if releases:
                index = dataclasses.replace(index, holder="", progress=None)
            try:
                if self.is_held and not self._swap(index):
                    raise Failure(
                        f"{self._bucket.url}: another process has taken the run over, because this "
                        "one was silent for too long. This one has saved nothing since."
                    )
            except Failure as error:
                # A write may still be on its way, so what the index holds is unknown from here on.
                self.failure = Failure(str(error))
                raise self.failure from None
            self.index, self.is_held = index, self.is_held and not releases

    def release(self) -> None:
        """Let the next start begin at once. If that fails, it waits for the lease to run out."""
        self._is_over.set()
        with contextlib.suppress(Failure):
            self.write(releases=True)

    def _wait_until_free(self, seen: Seen) -> Seen:
        holder, changes = seen.index.holder, 0
        if holder:
            seconds = seen.index.lease_seconds
            log.info("%s is held. Waiting up to %g s for its lease.", self._bucket.url, seconds)
        while seen.index.holder:
            # One change may be a dead holder's last write, which was still on its way.
            if seen.index.holder != holder or changes > 1:
                raise self._taken()
            if not (later := _next_change(self._bucket, self._key, seen, seen.index.lease_seconds)):
                break
            seen, changes = later, changes + 1
        return seen

    def _swap(self, index: Index) -> bool:
        """Write `index` over the version that this knows. False if another process came first."""
        content = index.serialise()
        for attempt in range(_MOST_CONFLICTS):
            try:
                self._version = self._bucket.put_if(self._key, content, self._version)
                return True
            except Conflict:
                found, version = self._bucket.get_with_version(self._key) or (None, None)
            if found == content:  # it had landed, and the reply was lost
                self._version = version
                return True
            if version != self._version:
                return False
            time.sleep(0.05 * attempt)  # it met a rival's write, which failed too
        raise without_conditional_writes(self._bucket.url)

    def _check_conditions(self) -> None:
        """Try two writes that must fail. Some servers accept the conditions, and ignore them."""
        outdated = self._version
        self.write()
        for version in (outdated, None):
            with contextlib.suppress(Conflict):
                self._version = self._bucket.put_if(self._key, self.index.serialise(), version)
                raise without_conditional_writes(self._bucket.url)

    def _beat(self) -> None:
        with contextlib.suppress(Failure):  # it is kept in `failure`
            while not self._is_over.wait(self._seconds / _BEATS_A_LEASE):
                self.write()

    def _taken(self) -> InputError:
        return InputError(
            f"{self._bucket.url}: another process is running it. Stop that one, or change --dir."
        )


def _next_change(bucket: Bucket, key: str, seen: Seen, seconds: float) -> Seen | None:
    """Return the index as soon as it differs from `seen`, or None if it does not in `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        is_last_look = time.monotonic() >= deadline
        if (now := read_index(bucket, key)).version != seen.version:
            return now
        if is_last_look:
            return None
        signals.check()
        time.sleep(min(seen.index.lease_seconds / _BEATS_A_LEASE / _LOOKS_A_BEAT, 0.5))
