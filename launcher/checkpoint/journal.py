"""Changing several files of a folder at once, so that a kill leaves all of the change or none.

The files are written to .staging/, which is then renamed .commit/: that is the moment at which the
change counts. They are then linked into place. If that is cut short, the next start does it again.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.checkpoint.stubs import fetched
from launcher.core.files import link, sync

STAGING, COMMIT = ".staging", ".commit"
# Goes into place last, so that other programs never follow it to files that are not there yet.
POINTER = "checkpoint"

REMOVALS = ".removals.json"


class Transaction:
    """The files that one transaction writes and removes. Names are relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.staging = folder, folder / STAGING
        self.removals: set[str] = set()

    def write(self, name: str, content: bytes) -> None:
        (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
        (self.staging / name).write_bytes(content)

    def remove(self, names: Iterable[str]) -> None:
        """Remove these files, except those that the change also writes."""
        self.removals.update(names)

    def move(self, name: str, new_name: str) -> None:
        link(self.folder / name, self.staging / new_name)
        self.remove([name])


@contextlib.contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """Yield an empty change, which is applied to `folder` if the block succeeds."""
    recover(folder)
    change = Transaction(folder)
    staging = change.staging
    staging.mkdir()
    try:
        yield change
        if removals := sorted(name for name in change.removals if not (staging / name).exists()):
            change.write(REMOVALS, json.dumps(removals).encode())
        for path in [*sorted(staging.rglob("*"), reverse=True), staging]:
            sync(path)
    except Exception:
        shutil.rmtree(staging, ignore_errors=True)  # on a full disk, give the space back
        raise
    staging.rename(folder / COMMIT)
    sync(folder)
    recover(folder)


def recover(folder: Path) -> None:
    """Finish a change that counts, and drop one that does not.

    Only the holder of the run's lock may call it.
    """
    staging, commit = folder / STAGING, folder / COMMIT
    shutil.rmtree(staging, ignore_errors=True)
    if not commit.is_dir():
        return
    staging.mkdir()
    changed = {folder}
    for name in _pending_removals(folder):
        (folder / name).unlink(missing_ok=True)
        changed.add((folder / name).parent)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):  # it holds other files
                (folder / parent).rmdir()
    sources = (path for path in commit.rglob("*") if path.is_file() and path.name != REMOVALS)
    for source in sorted(sources, key=lambda path: (path.name == POINTER, path)):
        target = folder / source.relative_to(commit)
        target.parent.mkdir(parents=True, exist_ok=True)
        link(source, staging / source.name)
        (staging / source.name).replace(target)
        changed.update(folder / parent for parent in source.relative_to(commit).parents)
    for parent in filter(Path.is_dir, changed):
        sync(parent)
    shutil.rmtree(staging)
    commit.rename(staging)
    shutil.rmtree(staging, ignore_errors=True)


def read(folder: Path, name: str) -> bytes:
    """Return a file as it will be once a change that was cut short is finished."""
    if os.access(f"{folder}/{COMMIT}", os.F_OK):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return fetched(folder / COMMIT / name).read_bytes()
        if name in _pending_removals(folder):
            raise FileNotFoundError(f"{folder / name} has been removed")
    return fetched(folder / name).read_bytes()


def names(folder: Path) -> set[str]:
    """Return the names in `folder` as they will be once a change that was cut short is finished."""
    found: set[str] = set()
    for place in (folder / COMMIT, folder):
        with contextlib.suppress(OSError):
            found.update(path.name for path in place.iterdir())
    return found - _pending_removals(folder)


def _pending_removals(folder: Path) -> set[str]:
    try:
        listed = json.loads((folder / COMMIT / REMOVALS).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return set()
    return {
        name for name in listed if not Path(name).is_absolute() and ".." not in Path(name).parts
    }
