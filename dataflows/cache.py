"""Caches arrays that are slow to make outside the data folder, which may be read-only.

What was made from a bucket is also kept with the run.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from launcher.core.arrays import Array, Weights, digest
from launcher.core.console import log
from launcher.core.environment import cache_folder
from launcher.core.errors import InputError
from launcher.core.files import replacing
from launcher.core.objects import OBJECTS
from launcher.dataflows.formats.arrays import read_npz

_LARGEST_SCAN = 1 << 28


def cache_path(kind: str, *made_from: str) -> Path:
    """Return the cache file for a result of this kind that depends on `made_from`."""
    return cache_folder() / kind / f"{digest(*made_from)}.npz"


def read_cached(path: Path, is_scan: bool = True) -> dict[str, Array] | None:
    """Return the arrays in a cache file, or None if it is missing or damaged."""
    if kept := OBJECTS.scans.get(_scan_name(path)):
        return dict(kept)
    try:
        return _kept_with_run(path, read_npz(path)) if is_scan else read_npz(path)
    except InputError:
        return None


def write_cached(path: Path, arrays: Weights, is_scan: bool = True) -> None:
    """Write a cache file atomically. A failure is only a warning."""
    if is_scan:
        _kept_with_run(path, dict(arrays))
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


def remembered(
    kind: str, key: str | None, make: Callable[[], dict[str, Array]], is_scan: bool = True
) -> dict[str, Array]:
    """Return what `make` returns, from the cache if there is a key and the cache has it.

    A run in a bucket keeps a copy of a small scan of its data.
    """
    if not key:
        return make()
    if not (found := read_cached(path := cache_path(kind, key), is_scan)):
        write_cached(path, found := make(), is_scan)
    return found


def is_slow_to_read(count: int = 0, least: float = 1) -> bool:
    """Return whether a pass over `count` files is worth a cache: from `least`, or in a bucket."""
    return count >= least or OBJECTS.in_use


def _scan_name(path: Path) -> str:
    return f"{path.parent.name}/{path.stem}"


def _kept_with_run(path: Path, arrays: dict[str, Array]) -> dict[str, Array]:
    if OBJECTS.in_use and sum(array.nbytes for array in arrays.values()) <= _LARGEST_SCAN:
        OBJECTS.scans[_scan_name(path)] = dict(arrays)
    return arrays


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
