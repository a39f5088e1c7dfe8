"""Tells run folders from data, so that `--data .` does not train on a run's own pictures."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoint.names import LOCK, PICTURE, PICTURES, RANKING, read_manifest

_data_before: contextvars.ContextVar[float] = contextvars.ContextVar("data_before", default=0.0)


@contextlib.contextmanager
def as_data_if_begun_before(time: float) -> Iterator[None]:
    """Treat the pictures of runs that started before `time` as data, as release 0.1.0 did."""
    token = _data_before.set(time)
    try:
        yield
    finally:
        _data_before.reset(token)


def rule() -> str:
    """Return the setting that this module's answers depend on, for a cache key."""
    return repr(_data_before.get())


def holds_only_runs(folder: Path, depth: int = 3) -> bool:
    """Return whether a folder is a run, a sweep, or nothing but a parent of those."""
    if _is_run(folder):
        return True
    found = False
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                found |= entry.name == LOCK
            elif entry.is_dir() and depth and holds_only_runs(Path(entry.path), depth - 1):
                found = True
            elif entry.is_dir() or not (entry.name.endswith(".log") or entry.name == RANKING):
                return False
    return found


def is_runs_picture(folder: Path, name: str) -> bool:
    """Return whether a file in `folder` is a picture that a run wrote."""
    if not PICTURE.fullmatch(name):
        return False
    real = folder.resolve()
    return real.name == PICTURES and _is_run(real.parent)


def _is_run(folder: Path) -> bool:
    if not (manifest := read_manifest(folder)):
        return False
    return (
        not _data_before.get()
        or (manifest.get("starts") or [{"time": 0}])[0]["time"] >= _data_before.get()
    )
