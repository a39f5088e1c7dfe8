"""A log that only grows, kept in a few numbered files.

It is written at once, so that others can follow it. A checkpoint records where the log ended, and
a run that goes back to that checkpoint withdraws the rest.
"""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from launcher.checkpoint import journal
from launcher.checkpoint.stubs import fetched
from launcher.core.errors import Failure
from launcher.core.files import sync


class Mark(NamedTuple):
    """The end of a log: the number of its last segment, counted from 1, and that one's size."""

    number: int = 0
    size: int = 0


class Segments(NamedTuple):
    """How a log's files are named.

    Attributes:
        pattern: Matches a name, with the group `number` and perhaps `stamp`.
        template: Makes a name of those two. A later file has a higher stamp.
    """

    pattern: re.Pattern[str]
    template: str

    def names(self, folder: Path) -> dict[int, str]:
        """Give the names of the segments in `folder` by number, in order."""
        return dict(sorted((int(match["number"]), match[0]) for match in self._matches(folder)))

    def new_name(self, folder: Path, number: int) -> str:
        stamps = (int(match.groupdict().get("stamp", 0)) + 1 for match in self._matches(folder))
        return self.template.format(number=number, stamp=max([int(time.time()), *stamps]))

    def beyond(self, folder: Path, mark: Mark) -> dict[int, str]:
        """Give the segments that hold anything after `mark`."""
        return {
            number: name
            for number, name in self.names(folder).items()
            if number > mark.number or (number == mark.number and _size(folder / name) > mark.size)
        }

    def withdraw(self, change: journal.Transaction, mark: Mark) -> None:
        """Remove all that follows `mark`.

        The segment that is cut gets a new stamp, so a reader that is past the cut starts it again.
        """
        folder = change.folder
        names = self.beyond(folder, mark)
        change.remove(names.values())
        if cut := names.get(mark.number):
            kept = journal.read(folder, cut)[: mark.size]
            change.write(self.new_name(folder, mark.number), kept)

    def _matches(self, folder: Path) -> list[re.Match[str]]:
        return list(filter(None, map(self.pattern.fullmatch, journal.names(folder))))


class Appender:
    """Appends to a log. What comes before `open` waits for it.

    Args:
        segments: The log's names.
        mark: Where it ends.
        step: The run's step at `mark`.
        header: Gives the first bytes of a segment that follows the given step.
    """

    def __init__(
        self, segments: Segments, mark: Mark, step: int, header: Callable[[int], bytes]
    ) -> None:
        self.mark = mark
        self._segments, self._step, self._header = segments, step, header
        self._folder: Path | None = None
        self._waiting: list[tuple[int, bytes]] = []
        self._unsynced: set[Path] = set()

    def open(self, folder: Path, segment_bytes: int) -> None:
        self._folder, self._segment_bytes = folder, segment_bytes
        self._name = self._segments.names(folder).get(self.mark.number)
        while self._waiting:
            self.append(*self._waiting.pop(0))

    def append(self, step: int, content: bytes) -> None:
        if self._folder is None:
            self._waiting.append((step, content))
            return
        number, size = self.mark
        is_full = size >= self._segment_bytes and step > self._step
        # The user may have deleted the segment, or a copy may have cut it short.
        if is_full or not self._name or _size(self._folder / self._name) != size:
            number, size, content = number + 1, 0, self._header(self._step) + content
            self._name = self._segments.new_name(self._folder, number)
        path = self._folder / self._name
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError as error:
            raise _cannot_write(path, error) from error
        self._unsynced.add(path)
        self.mark, self._step = Mark(number, size + len(content)), max(step, self._step)

    def sync(self) -> None:
        """Wait until all that was appended is on the disk. Another thread may append meanwhile."""
        for path in list(self._unsynced):
            self._unsynced.discard(path)
            try:
                sync(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise _cannot_write(path, error) from error


def _size(path: Path) -> int:
    try:
        return fetched(path).stat().st_size
    except FileNotFoundError:
        return 0


def _cannot_write(path: Path, error: OSError) -> Failure:
    return Failure(
        f"{path}: cannot be written ({error.strerror}). Earlier checkpoints are whole. Make room, "
        "and start the same command again."
    )
