"""The `RunStore` of a prefix in a bucket."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from launcher.checkpoint.bucket.index import Files, is_own_key, keys_of
from launcher.checkpoint.bucket.lease import Lease, read_index
from launcher.checkpoint.bucket.mirror import Mirror, is_bulky
from launcher.checkpoint.bucket.reading import is_record, run_files
from launcher.checkpoint.contents import is_segment
from launcher.checkpoint.names import INDEX, MANIFEST, OBJECTS, PICTURES
from launcher.checkpoint.records import Best, Manifest, ResumeState, Snapshot
from launcher.checkpoint.store import LaunchRecord, LocalStore
from launcher.core.bucket import Bucket
from launcher.core.console import log
from launcher.core.environment import BucketUrl
from launcher.core.errors import Failure, InputError

_SEGMENT_BYTES = 2 << 20  # small, because each commit uploads the last segment again
_READERS_SECONDS = 10  # for which a dropped object stays, since `status` may be about to read it


class BucketStore:
    """Keeps a run under `url`. `RunStore` documents the methods.

    A `LocalStore` changes a mirror of the run. Each change is then published: new files go to
    objects that nothing names yet, and one conditional write of the index makes them the run's.
    """

    def __init__(self, url: BucketUrl) -> None:
        self.location = self.workspace = str(url)
        self._bucket = Bucket(url)
        self._lease, self._mirror = Lease(self._bucket), Mirror(self._bucket, url)
        self._local: LocalStore | None = None
        self._dropped: list[tuple[float, set[str]]] = []  # when, and which keys
        self._has_failed = False

    @contextlib.contextmanager
    def claim(self, lock: bool) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            held.callback(self._release)
            self._seen = read_index(self._bucket)
            files = run_files(self._bucket, self._seen.index)
            if not files:
                self._refuse_other_objects()
            if lock and (files or self._seen.version):
                self._lease.acquire(self._seen)
                files = run_files(self._bucket, self._lease.index)  # as its last holder left them
                self._clear_up(files)
            self._files = files
            folder = held.enter_context(self._mirror.open(files))
            # A callback may read or append to a file of its own, which must then be no stub.
            self._mirror.fetch_all(_is_needed_at_once if lock else is_record)
            self._local, self.workspace = LocalStore(folder, _SEGMENT_BYTES), str(folder)
            with self._local.claim(lock):
                yield

    def holds_a_run(self) -> bool:
        return bool(self._local and self._files)

    def manifest(self) -> Manifest | None:
        return self._folder.manifest()

    def restore(self, repair: bool) -> ResumeState:
        return self._folder.restore(repair)

    def begin(self, launch: LaunchRecord) -> None:
        if not self._lease.is_held:
            self._lease.acquire(self._seen)
        self._folder.begin(launch)
        self._publish()

    def confirm_first_step(self) -> None:
        if not self._folder.is_open:
            self._folder.confirm_first_step()
            self._publish()

    def check(self) -> None:
        if self._lease.failure:
            raise Failure(f"{self._lease.failure} Its last checkpoint is whole.")

    def commit(self, snapshot: Snapshot, files: dict[str, bytes]) -> None:
        self._folder.commit(snapshot, files)
        self._publish_checkpoint(snapshot)

    def checkpoint_from(self, step: int) -> Snapshot:
        return self._folder.checkpoint_from(step)

    def roll_back(self, snapshot: Snapshot) -> None:
        self._folder.roll_back(snapshot)
        self._publish_checkpoint(snapshot)

    def show_progress(self, progress: dict[str, Any]) -> None:
        if self._folder.is_open:
            self._lease.progress = progress

    def best(self) -> Best | None:
        return self._folder.best()

    def keep_one_checkpoint(self) -> None:
        self._folder.keep_one_checkpoint()  # `finish` or `abort` publishes it

    def finish(self, launch: LaunchRecord) -> bool:
        if self._folder.is_open:
            self._mirror.fetch_all(lambda name: name.startswith(f"{PICTURES}/"))  # to zip them
        was_unfinished = self._folder.finish(launch)
        self._publish()
        return was_unfinished

    def abort(self, state: str, reason: str) -> bool:
        has_written = bool(self._local) and self._folder.abort(state, self._mirror.renamed(reason))
        if has_written and not self._has_failed:
            with contextlib.suppress(Failure):  # which must not hide the reason
                self._publish()
        return has_written

    @property
    def _folder(self) -> LocalStore:
        assert self._local, "The run is not claimed."
        return self._local

    def _publish_checkpoint(self, snapshot: Snapshot) -> None:
        try:
            self._publish()
        except Failure as error:
            step = snapshot.state.step
            raise Failure(
                f"The upload of step {step} did not land, or was not confirmed. {error} The last "
                "checkpoint there is whole, and the same command resumes."
            ) from None

    def _publish(self) -> None:
        self._has_failed = True
        if self._lease.failure:
            raise self._lease.failure
        files = self._mirror.upload(self._bucket)
        if files != self._lease.index.files:
            self._lease.write(files)
            self._dropped.append((time.monotonic(), keys_of(self._files) - keys_of(files)))
            self._files = files
        self._has_failed = False
        self._delete_dropped(before=time.monotonic() - _READERS_SECONDS)

    def _release(self) -> None:
        if self._lease.is_held:
            self._lease.release()
            if not self._lease.failure:
                self._delete_dropped(before=time.monotonic())

    def _clear_up(self, files: Files) -> None:
        """Drop what earlier holders have uploaded and never committed.

        The list is made before a write that proves the lease, so a process that was frozen and
        replaced cannot take its successor's uploads for those.
        """
        listed = set(filter(is_own_key, self._bucket.sizes(OBJECTS)))
        if orphans := listed - keys_of(files):
            self._lease.write()
            self._dropped.append((time.monotonic(), orphans))
        named = keys_of(self._lease.index.files)
        if named and MANIFEST not in named and self._bucket.get(MANIFEST):
            log.warning(
                "%s also has the files of a run folder, which are ignored. To resume from those, "
                "delete %s there.",
                self.location,
                INDEX,
            )

    def _delete_dropped(self, before: float) -> None:
        due = [key for when, keys in self._dropped if when <= before for key in keys]
        self._dropped = [(when, keys) for when, keys in self._dropped if when > before]
        try:
            self._bucket.delete(due)
        except Failure as error:
            log.warning("Old objects were not deleted, and the next start tries again. %s", error)

    def _refuse_other_objects(self) -> None:
        sizes, folders = self._bucket.top_level()
        ours = (INDEX, OBJECTS) if INDEX in sizes else ()  # a rival may have just begun
        if any(not name.startswith(".") and name not in ours for name in (*sizes, *folders)):
            raise InputError(
                f"{self.location}: is neither empty nor a run, so it is left alone. Choose another "
                "--dir."
            )


def _is_needed_at_once(name: str) -> bool:
    return not is_bulky(name) and not is_segment(name)
