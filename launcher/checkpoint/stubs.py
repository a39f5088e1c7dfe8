"""Files of a mirrored run that are downloaded only when they are read.

Until then a stub stands in their place, which can be listed, linked, moved and removed.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.core.files import link

_fetchers: dict[Path, Callable[[Path], None]] = {}  # by the mirror's folder
swapping = threading.RLock()  # held while stubs and contents take each other's places


@contextlib.contextmanager
def fetching(folder: Path, fetch: Callable[[Path], None]) -> Iterator[None]:
    """Have `fetched` call `fetch` for the files in `folder`."""
    _fetchers[folder] = fetch
    try:
        yield
    finally:
        del _fetchers[folder]


def fetched(path: Path) -> Path:
    """Return `path`, with its content in place of any stub. Call it before reading a run's file."""
    for folder, fetch in list(_fetchers.items()):
        if path.is_relative_to(folder):
            fetch(path)
    return path


def pinned(path: Path) -> Path | None:
    """Return a path to the same content that never becomes a stub, or None without a file."""
    for folder in filter(path.is_relative_to, list(_fetchers)):
        pin = folder.with_name("pinned") / path.name
        with swapping, contextlib.suppress(FileNotFoundError):
            link(fetched(path), pin)
        path = pin
    return path.absolute() if path.exists() else None
