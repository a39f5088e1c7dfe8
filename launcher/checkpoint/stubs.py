"""Files of a mirrored run that are downloaded only when they are read.

Until then a stub stands in their place, which can be listed, linked, moved and removed.
"""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

_fetchers: dict[Path, Callable[[Path], None]] = {}  # by the mirror's folder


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
