"""Caches arrays that are slow to make outside the data folder, which may be read-only."""

from pathlib import Path

import numpy as np

from launcher.core.arrays import Array, Weights, digest
from launcher.core.console import log
from launcher.core.environment import cache_folder
from launcher.core.errors import InputError
from launcher.core.files import replacing
from launcher.dataflows.formats.arrays import read_npz


def cache_path(kind: str, *made_from: str) -> Path:
    """Return the cache file for a result of this kind that depends on `made_from`."""
    return cache_folder() / kind / f"{digest(*made_from)}.npz"


def read_cached(path: Path) -> dict[str, Array] | None:
    """Return the arrays in a cache file, or None if it is missing or damaged."""
    try:
        return read_npz(path)
    except InputError:
        return None


def write_cached(path: Path, arrays: Weights) -> None:
    """Write a cache file atomically. A failure is only a warning."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            np.savez(temporary, **arrays)  # type: ignore[arg-type]
    except OSError as error:
        log.warning(
            "%s cannot be written (%s), so each start is slower. Set LAUNCHER_CACHE.",
            path.parent,
            error.strerror,
        )


def receipt(path: Path) -> Path:
    """Return the marker file that exists if `path` is an unchanged output of an earlier command.

    The marker distinguishes such an output from the data around it.
    """
    status = path.stat()
    return (
        cache_folder()
        / "outputs"
        / digest(str(path.resolve()), f"{status.st_size} {status.st_mtime_ns}")
    )
