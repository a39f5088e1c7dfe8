"""Files of a mirrored run that are downloaded only when they are read.

Until then a stub stands in their place, which can be listed, linked, moved and removed.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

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
    """Give `path`, with its content in place of any stub. Call it before reading a run's file."""
    for folder, fetch in list(_fetchers.items()):
        if path.is_relative_to(folder):
            fetch(path)
    return path


def pinned(path: Path) -> Path | None:
    """Give a path to the content of `path` that never becomes a stub, or None if there is none."""
    for folder in filter(path.is_relative_to, list(_fetchers)):
        link = folder.with_name("pinned") / path.name
        link.parent.mkdir(exist_ok=True)
        with swapping, contextlib.suppress(FileNotFoundError):
            link.unlink(missing_ok=True)
            os.link(fetched(path), link)
        path = link
    return path.absolute() if path.exists() else None
