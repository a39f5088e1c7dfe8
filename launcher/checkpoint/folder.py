"""The run folder: its JSON files, its lock, and what its file system must be able to do."""

import contextlib
import errno
import fcntl
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import pydantic

from launcher.checkpoint import journal, migrations
from launcher.checkpoint.names import (
    EXAMPLES,
    INDEX,
    LOCK,
    MANIFEST,
    PROGRESS,
    copy_of,
    examples_file,
    read_manifest,
)
from launcher.checkpoint.records import FORMAT, Manifest, Status
from launcher.config.trees import Tree
from launcher.core.console import log
from launcher.core.errors import Failure, InputError
from launcher.core.files import NO_ROOM, sync, to_json, write_file

CONFIG, STATS, STATUS, LOG = "config.json", "stats.json", "status.json", "log.log"
# The files that have a second copy, each with a key that it must have.
COPIED = {MANIFEST: "launcher_format", CONFIG: "trainer"}

_PROGRESS_DRAFT = ".partial-progress"
_LOCK_PATIENCE_SECONDS = 1  # `status` holds the lock for an instant

_CURE = "Choose a --dir on another disk or, for a mounted bucket, give its URL: s3://BUCKET/PATH."
_MOUNTED_BUCKETS = ("s3fs", "gcsfuse", "rclone", "blobfuse", "goofys", "geesefs", "mountpoint-s3")
_PROBE = ".probe"


class RunFolder:
    """The JSON files and the lock of the folder at `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: filelock.BaseFileLock | None = None

    def is_run(self) -> bool:
        manifest = read_manifest(self.path / journal.COMMIT) or read_manifest(self.path)
        return bool(manifest) or self.is_packed()

    def is_packed(self) -> bool:
        """Return whether the folder was copied from a bucket, and still has a bucket's layout."""
        try:
            return bool(json.loads(journal.read(self.path, INDEX))["files"])
        except OSError:
            return False
        except (ValueError, KeyError, TypeError, RecursionError):
            return True  # and reading it will name the damage

    def manifest(self) -> Manifest:
        """Return the manifest. Raises `InputError` if there is none, or its format is newer."""
        if not self.is_run():
            self.refuse_if_stranded()
            raise InputError(
                f"{self.path}: is not a run folder, as it has no readable {MANIFEST}. Check the "
                "path."
            )
        stored = self.read(MANIFEST)
        if stored["launcher_format"] not in range(1, FORMAT + 1):
            raise InputError(
                f"{self.path}: has format {stored['launcher_format']}, not {FORMAT}. Upgrade "
                "launcher."
            )
        try:
            return migrations.upgrade_manifest(stored, self.read(CONFIG, {}))
        except (KeyError, TypeError, AttributeError, pydantic.ValidationError) as error:
            raise InputError(
                f"{self.path / MANIFEST}: has a missing or wrong key. Restore it from a copy."
            ) from error

    def config(self) -> Tree:
        """Return the config of the run's latest start."""
        return migrations.upgrade_config(self.read(CONFIG))

    def status(self) -> Status:
        """Return status.json. Its `global_step` is None if the file is missing or damaged."""
        try:
            status = Status.model_validate(self.read(STATUS, {}))
        except pydantic.ValidationError:
            status = Status()
        return migrations.upgrade_status(status, self.read(MANIFEST, {}))

    def examples(self, digest: str | None) -> bytes:
        """Return the file of a list of examples, or no bytes if it is not there."""
        if digest and EXAMPLES.fullmatch(name := examples_file(digest)):
            with contextlib.suppress(OSError):
                return journal.read(self.path, name)
        return b""

    def read(self, name: str, missing: Any = None) -> Any:
        """Return one of the folder's JSON files or, if it is given, `missing` for a bad one."""
        kind = dict if missing is None else type(missing)
        try:
            if whole := self._whole(name):
                return whole
            return self._parsed(copy_of(name) if self.is_lost(name) else name, kind)
        except (OSError, ValueError) as error:
            if missing is not None:
                return missing
            raise InputError(
                f"{self.path / name}: cannot be read ({error}). Restore it from a copy."
            ) from error

    def is_lost(self, name: str) -> bool:
        """Return whether a file cannot be read, and has a second copy."""
        is_damaged = name in COPIED and not self._whole(name)
        return is_damaged and copy_of(name) in journal.names(self.path)

    def _whole(self, name: str) -> Tree | None:
        """Return a file of `COPIED`, unless it is damaged."""
        with contextlib.suppress(OSError, ValueError):
            if name in COPIED and COPIED[name] in (content := self._parsed(name, dict)):
                return content
        return None

    def refuse_if_stranded(self) -> None:
        """Raise `InputError` for a folder that has a run's checkpoints, but no manifest."""
        if states := sorted(self.path.glob("model-*.state.json"), key=lambda p: (len(p.name), p)):
            prefix = str(states[-1]).removesuffix(".state.json")
            raise InputError(
                f"{self.path / MANIFEST}: is damaged or missing, and the run has no copy of it. "
                f"Restore it, or take the weights with --load {prefix} --config "
                f"{self.path / CONFIG} and, to train, another --dir."
            )

    def _parsed(self, name: str, kind: type) -> Any:
        content = json.loads(journal.read(self.path, name))
        if not isinstance(content, kind):
            raise ValueError("it is not what the run wrote")
        return content

    @contextlib.contextmanager
    def changing(self) -> Iterator[journal.Transaction]:
        """Change several files, all or none."""
        try:
            with journal.transaction(self.path) as change:
                yield change
        except OSError as error:
            raise Failure(f"{self.path}: cannot be written ({error.strerror or error}).") from error

    def write(self, name: str, value: Any) -> None:
        try:
            write_file(self.path / name, to_json(value))
        except OSError as error:
            raise Failure(f"{self.path / name}: cannot be written ({error.strerror}).") from error

    def claim(self, lock: bool = True) -> None:
        """Take the lock if this is a run.

        Refuse a folder that holds anything else. Make nothing.
        """
        if self.is_run():
            if lock:
                self._acquire()
        elif self.path.exists() and (
            not self.path.is_dir()
            or any(not path.name.startswith(".") for path in self.path.iterdir())
        ):
            self.refuse_if_stranded()
            raise InputError(
                f"{self.path}: is neither empty nor a run folder, so it is left alone. Choose "
                "another --dir."
            )

    def create(self) -> None:
        """Make the folder and take its lock, unless `claim` has."""
        if self._lock:
            return
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot be made ({error.strerror}). Choose another --dir."
            ) from error
        self._acquire()
        if self.is_run():
            raise InputError(
                f"{self.path}: another launch has just taken this folder. Start again, or change "
                "--dir."
            )

    def release(self) -> None:
        if self._lock:
            self._forget_progress()
            self._lock.release()
        self._lock = None

    def is_live(self) -> bool | None:
        """Return whether a process holds the lock, which the system frees however it dies.

        None where this machine cannot lock files there.
        """
        try:
            with (self.path / LOCK).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return None
        return False

    def set_status(self, state: str, reason: str = "", **others: Any) -> None:
        """Update status.json. It never raises, so a full disk cannot hide the failure."""
        status = self.status().replace(state=state, reason=reason, time=time.time(), **others)
        with contextlib.suppress(Failure):
            self.write(STATUS, status.stored())

    def show_progress(self, progress: dict[str, Any]) -> None:
        """Replace the file of live progress. It need not survive a crash, so nothing is synced."""
        with contextlib.suppress(OSError):
            (draft := self.path / _PROGRESS_DRAFT).write_bytes(to_json(progress))
            draft.replace(self.path / PROGRESS)

    def _forget_progress(self) -> None:
        for name in (PROGRESS, _PROGRESS_DRAFT):
            with contextlib.suppress(OSError):
                (self.path / name).unlink()

    def _acquire(self) -> None:
        lock = filelock.FileLock(self.path / LOCK, thread_local=False)
        try:
            check_locking(self.path)
            lock.acquire(timeout=_LOCK_PATIENCE_SECONDS)
        except filelock.Timeout:
            raise InputError(
                f"{self.path}: another process is running it. Stop that one, or change --dir."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot be locked ({error.strerror}). Choose another --dir."
            ) from error
        self._lock = lock
        self._forget_progress()  # that a killed start has left
        check_commits(self.path)


def check_locking(folder: Path) -> None:
    """Refuse a file system without `flock`. A lock file would outlive a killed process."""
    with (
        (folder / LOCK).open("ab+") as file,
        _needing(folder, "lock a file with flock"),
        contextlib.suppress(BlockingIOError),
    ):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


def check_commits(folder: Path) -> None:
    """Refuse a file system on which a commit would fail, or not last. It needs the lock."""
    probe = folder / _PROBE
    shutil.rmtree(probe, ignore_errors=True)
    try:
        with _needing(folder, "write and sync a file"):
            (probe / "first").mkdir(parents=True)
            for name in ("old", "new"):
                (probe / "first" / name).write_bytes(b"probe")
                sync(probe / "first" / name)
        with _needing(folder, "rename a file over another"):
            (probe / "first/new").replace(probe / "first/old")
        with _needing(folder, "sync a folder"):
            sync(probe / "first")
        with _needing(folder, "rename a folder"):
            (probe / "first").rename(probe / "second")
    except OSError:
        pass  # the disk is full, which the first save reports
    finally:
        shutil.rmtree(probe, ignore_errors=True)
    if kind := mounted_bucket(folder):
        log.warning(
            "%s is on a bucket that %s has mounted. Its lock holds on this machine only, and a "
            "kill may cost a checkpoint. Give the bucket's URL as --dir.",
            folder,
            kind,
        )


def mounted_bucket(folder: Path, mounts: Path = Path("/proc/self/mounts")) -> str | None:
    """Name the program that has mounted a bucket where `folder` is, if one has."""
    found, place = {}, folder.resolve()
    with contextlib.suppress(OSError):
        for line in mounts.read_text(errors="replace").splitlines():
            device, point, kind = line.split()[:3]
            if place.is_relative_to(point.replace("\\040", " ")):
                found[len(point)] = f"{kind} {device}" if kind.startswith("fuse") else ""
    nearest = found.get(max(found, default=0), "")
    return next((name for name in _MOUNTED_BUCKETS if name in nearest), None)


@contextlib.contextmanager
def _needing(folder: Path, ability: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise InputError(f"{folder}: cannot {ability} ({error.strerror}). {_CURE}") from error
