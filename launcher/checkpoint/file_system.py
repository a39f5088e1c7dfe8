"""Checking that a folder's file system can do what a run's lock and commits need."""

import contextlib
import fcntl
import shutil
from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoint.names import LOCK
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.files import NO_ROOM, sync

_CURE = "Choose a --dir on another disk or, for a mounted bucket, give its URL: s3://BUCKET/PATH."
_MOUNTED_BUCKETS = ("s3fs", "gcsfuse", "rclone", "blobfuse", "goofys", "geesefs", "mountpoint-s3")
_PROBE = ".probe"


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
