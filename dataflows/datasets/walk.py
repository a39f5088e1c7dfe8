"""Lists folders in an order that does not depend on the file system, without system files."""

import contextlib
import contextvars
import functools
import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.checkpoint.names import (
    INDEX,
    LOCK,
    MANIFEST,
    PICTURE,
    PICTURES,
    SWEEP_FILES,
    copy_of,
    read_manifest,
)
from launcher.core import paths
from launcher.core.errors import InputError
from launcher.core.paths import as_path
from launcher.dataflows.formats.images import IMAGE_SUFFIXES, looks_like_image

_SYSTEM_FILES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "lost+found",
}
_REMEMBERED = 24
_listing = contextvars.ContextVar[Callable[[str], list[os.DirEntry[str]]]]("listing")


def normalize_nfc(name: str) -> str:
    """Return a name with its accents composed, as they are everywhere but on macOS."""
    return unicodedata.normalize("NFC", name)


def is_system_file(name: str) -> bool:
    """Return whether a name is hidden, or one that an operating system or a tool leaves behind."""
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Within the block, list each of the folders that were looked at last only once."""
    token = _listing.set(functools.lru_cache(_REMEMBERED)(_list))
    try:
        yield
    finally:
        _listing.reset(token)


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Return a folder's entries, sorted by name, without runs and their pictures."""
    return _listing.get(_list)(os.fspath(folder))


def _list(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        with paths.scandir(folder) as found:
            every = list(found)
            kept = [entry for entry in every if not is_system_file(entry.name)]
            if not paths.in_bucket(folder):
                kept = [entry for entry in kept if not _is_of_a_run(entry)]
            elif any(entry.name in (INDEX, copy_of(MANIFEST)) for entry in every):
                kept = []  # A run counts as empty, since a look into each folder takes a request.
            return sorted(kept, key=lambda entry: normalize_nfc(entry.name))
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be listed ({error.strerror}). Check the path and its rights."
        ) from error


def subfolders(folder: Path) -> list[Path]:
    """Return the folders among `entries(folder)`."""
    return [as_path(entry.path) for entry in entries(folder) if entry.is_dir()]


def other_files(folder: Path) -> list[Path]:
    """Return the files among `entries(folder)` that are not images."""
    return [
        as_path(entry.path) for entry in entries(folder) if not (entry.is_dir() or is_image(entry))
    ]


def named(among: list[Path], names: tuple[str, ...]) -> Path | None:
    """Return the path that has the earliest of the lower-case `names`, ignoring case."""
    for name in names:
        if matches := [path for path in among if path.name.lower() == name]:
            if len(matches) > 1:
                raise InputError(f"{matches[0]} and {matches[1]} differ only in case. Keep one.")
            return matches[0]
    return None


def is_image(entry: os.DirEntry[str]) -> bool:
    """Return whether a file is an image, by its extension or else by its content."""
    if entry.name[entry.name.rfind(".") :].lower() in IMAGE_SUFFIXES:
        return True
    try:
        return entry.is_file() and looks_like_image(paths.read_range(entry.path, 0, 16)[0])
    except OSError:
        return False


def images_below(
    folder: Path,
    visit: Callable[[Path], None] | None = None,
    also: str | tuple[str, ...] = "",
    above: tuple[Path, ...] = (),
) -> Iterator[tuple[str, int]]:
    """Yield the relative path and size of each image, or file that ends in `also`, at any depth.

    Links are followed, but not in a cycle. `visit` is called with each folder before it is listed.
    """
    real = folder.resolve()
    if real in above:
        return
    if visit:
        visit(folder)
    for entry in _list(folder) if visit else entries(folder):
        if entry.is_dir():
            for name, size in images_below(as_path(entry.path), visit, also, (*above, real)):
                yield f"{entry.name}/{name}", size
        elif (also and entry.name.lower().endswith(also)) or is_image(entry):
            yield entry.name, size_of(entry.path)


def size_of(path: Path | str | bytes) -> int:
    """Return a file's size, or 0 for a broken link, which is reported when it is read."""
    try:
        return paths.status(path).st_size
    except OSError:
        return 0


def _is_of_a_run(entry: os.DirEntry[str]) -> bool:
    if entry.is_dir():
        return holds_only_runs(as_path(entry.path))
    return entry.name.startswith("epoch-") and is_runs_picture(
        as_path(entry.path).parent, entry.name
    )


def holds_only_runs(folder: Path, depth: int = 3) -> bool:
    """Return whether a folder is a run, a sweep, or nothing but a parent of those."""
    if paths.in_bucket(folder):
        return (folder / INDEX).is_file()
    if read_manifest(folder):
        return True
    found = False
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                found |= entry.name == LOCK
            elif entry.is_dir() and depth and holds_only_runs(as_path(entry.path), depth - 1):
                found = True
            elif entry.is_dir() or not (entry.name.endswith(".log") or entry.name in SWEEP_FILES):
                return False
    return found


def is_runs_picture(folder: Path, name: str) -> bool:
    """Return whether a file in `folder` is a picture that a run wrote."""
    if not PICTURE.fullmatch(name):
        return False
    real = folder.resolve()
    return real.name == PICTURES and bool(read_manifest(real.parent))
