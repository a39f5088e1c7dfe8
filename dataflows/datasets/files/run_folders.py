"""Tells run folders from data, so that `--data .` does not train on a run's own pictures."""

import contextlib
import os
from pathlib import Path

from launcher.checkpoint.names import LOCK, PICTURE, PICTURES, RANKING, read_manifest


def holds_only_runs(folder: Path, depth: int = 3) -> bool:
    """Return whether a folder is a run, a sweep, or nothing but a parent of those."""
    if read_manifest(folder):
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
    return real.name == PICTURES and bool(read_manifest(real.parent))
