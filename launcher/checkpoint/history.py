"""What a run has logged: the rows of stats.json, the step curves and TensorBoard's events.

Each log only grows, in a few numbered files, and is written at once so that others can follow it. A
checkpoint records only where each log ended. A run that goes back to it withdraws the rest.
"""

import contextlib
import json
import re
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from launcher.checkpoint import journal, migrations
from launcher.checkpoint.folder import STATS, RunFolder
from launcher.checkpoint.names import EVENTS, HISTORY
from launcher.checkpoint.records import CheckpointState, HistoryPosition, Row
from launcher.checkpoint.stubs import fetched
from launcher.compat.startup import start_tensorflow
from launcher.core.console import log
from launcher.core.errors import Failure
from launcher.core.files import sync, to_json

# A line of the history: `step`, `time`, and either an epoch's `row` or a step's `values`.
HistoryEntry = dict[str, Any]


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
        """Return the names of the segments in `folder` by number, in order."""
        return dict(sorted((int(match["number"]), match[0]) for match in self._matches(folder)))

    def new_name(self, folder: Path, number: int) -> str:
        stamps = (int(match.groupdict().get("stamp", 0)) + 1 for match in self._matches(folder))
        return self.template.format(number=number, stamp=max([int(time.time()), *stamps]))

    def beyond(self, folder: Path, mark: Mark) -> dict[int, str]:
        """Return the segments that hold anything after `mark`."""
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


LOGS = {
    "history": Segments(HISTORY, "launcher-history-{number:04d}.jsonl"),
    "events": Segments(EVENTS, "events.out.tfevents.{stamp:010d}.launcher-{number:04d}"),
}


class RunHistory:
    """Records what a run logs, from the checkpoint with `state` on. `with_rows` gives that state.

    Nothing is written before `open`.

    Attributes:
        rows: Those of stats.json.
        settled_step: The last step to which nothing will be added, and that no kill withdraws.
        picture_names: Those of the pictures up to there.
    """

    def __init__(self, state: CheckpointState) -> None:
        self.rows: list[Row] = []
        self.is_open = False
        self._texts: list[bytes] = []  # of the rows, as stats.json has them
        self._checksum = 0
        for row in state.history.rows or ():
            self._keep(row)
        self._rows_in_stats = len(self.rows)
        self.rewind(state)
        self.note_commit(state)

    def rewind(self, state: CheckpointState) -> None:
        """Go on from a checkpoint of the current epoch. Call `open` next."""
        marks, step = _marks(state), state.step
        self._entries = Appender(LOGS["history"], marks["history"], step, lambda _: b"")
        self._events = Appender(LOGS["events"], marks["events"], step, event_file_header)

    def open(self, folder: Path, segment_bytes: int) -> None:
        """Write into `folder`, whose logs end where the checkpoint says."""
        has_history = bool(LOGS["history"].names(folder))
        for appender in (self._entries, self._events):
            appender.open(folder, segment_bytes)
        if not has_history:  # they may have been deleted
            for row in self.rows:
                self._add_entry(row["global_step"], row=row)
        self.is_open = True

    def add_values(self, step: int, values: dict[str, float]) -> None:
        self._add_entry(step, values=values)

    def add_row(self, row: Row) -> None:
        self._add_entry(row["global_step"], row=row)
        self._keep(row)

    def add_events(self, step: int, serialised: list[bytes]) -> None:
        self._events.append(step, event_records(serialised))

    def position(self) -> HistoryPosition:
        """Return what a checkpoint records of the history so far."""
        ends: dict[str, tuple[int, int]] = {
            "history": self._entries.mark,
            "events": self._events.mark,
        }
        return HistoryPosition(epochs=len(self.rows), checksum=self._checksum, ends=ends)

    def files_for_commit(self, state: CheckpointState) -> dict[str, bytes]:
        """Make the logs durable, and return stats.json as of `state` if it has a new row."""
        self._entries.sync()
        self._events.sync()
        count = state.history.epochs
        if count == self._rows_in_stats:
            return {}
        self._rows_in_stats = count
        return {STATS: b"[\n%s\n]\n" % b",\n".join(self._texts[:count])}

    def note_commit(self, state: CheckpointState) -> None:
        """Note that the checkpoint with `state` is safe in the store."""
        position, epoch_start = state.cursor, state.decisions.epoch_start
        self.picture_names = state.history.pictures
        # Within an epoch, the step may still get that epoch's row.
        last_whole = position.global_step - bool(position.step_in_epoch)
        self.settled_step = last_whole if epoch_start is None else min(last_whole, epoch_start)

    def _keep(self, row: Row) -> None:
        self.rows.append(row)
        self._texts.append(to_json([row]).strip(b"[]\n"))
        self._checksum = _checksum([row], self._checksum)

    def _add_entry(self, step: int, **content: Any) -> None:
        entry = {"step": step, "time": round(time.time(), 3)} | content
        self._entries.append(step, json.dumps(entry).encode() + b"\n")


class HistoryReader:
    """Reads the history in `folder` in order, and can go on as it grows."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._read = folder, Mark()

    def entries(self, last_step: float = float("inf")) -> Iterator[HistoryEntry]:
        """Yield the entries up to `last_step` that were not yet given, and pass over damage."""
        for number, name in LOGS["history"].names(self._folder).items():
            if number < self._read.number:
                continue
            self._read = max(self._read, Mark(number, 0))
            with contextlib.suppress(OSError), fetched(self._folder / name).open("rb") as file:
                file.seek(self._read.size)
                for line in file:
                    if not line.endswith(b"\n"):  # it is being written
                        break
                    entry = _parse(line)
                    if entry and entry["step"] > last_step:
                        return
                    self._read = Mark(number, self._read.size + len(line))
                    if entry:
                        yield entry


def with_rows(folder: RunFolder, state: CheckpointState) -> CheckpointState:
    """Return a checkpoint's state with its epochs' rows, from stats.json or else the history."""
    recorded = state.history
    if recorded.rows is not None:
        return state
    rows = in_stats = folder.read(STATS, [])[: recorded.epochs]
    if _checksum(rows) != recorded.checksum:
        entries = HistoryReader(folder.path).entries(state.step)
        rows = [entry["row"] for entry in entries if "row" in entry][: recorded.epochs]
    if _checksum(rows) != recorded.checksum:
        log.warning(
            "%s and launcher-history-*.jsonl are both damaged, so figures of earlier epochs may be "
            "missing or wrong. The weights are whole.",
            folder.path / STATS,
        )
        last_epoch = state.cursor.epochs
        readable = (row for row in (*in_stats, *rows) if _is_a_row(row))
        by_epoch = {row["epoch_num"]: row for row in readable if row["epoch_num"] <= last_epoch}
        rows = [by_epoch[epoch] for epoch in sorted(by_epoch)]
    return state.replace(history=recorded.replace(rows=rows))


def goes_beyond(folder: Path, state: CheckpointState) -> bool:
    """Return whether anything was logged after the checkpoint with `state`."""
    return any(LOGS[name].beyond(folder, mark) for name, mark in _marks(state).items())


def withdraw(change: journal.Transaction, state: CheckpointState) -> None:
    """Remove all that was logged after the checkpoint with `state`."""
    for name, mark in _marks(state).items():
        LOGS[name].withdraw(change, mark)


def commit_events_after(folder: Path, state: CheckpointState) -> dict[str, bool]:
    """Return, for each event file that holds a single commit, whether it follows `state`."""
    found = migrations.commit_events(journal.names(folder))
    return {name: at > (state.step, state.cursor.epochs) for name, at in found.items()}


def copy_logs(folder: Path, state: CheckpointState, target: Path) -> None:
    """Copy into `target` what was logged up to the checkpoint with `state`."""
    for log_name, mark in _marks(state).items():
        for number, name in LOGS[log_name].names(folder).items():
            if number <= mark.number:
                size = mark.size if number == mark.number else None
                (target / name).write_bytes(journal.read(folder, name)[:size])
    for name, is_later in commit_events_after(folder, state).items():
        if not is_later:
            (target / name).write_bytes(journal.read(folder, name))


def _marks(state: CheckpointState) -> dict[str, Mark]:
    return {name: Mark(*state.history.ends.get(name, ())) for name in LOGS}


def _checksum(rows: Iterable[Row], checksum: int = 0) -> int:
    for row in rows:
        checksum = zlib.crc32(json.dumps(row).encode(), checksum)
    return checksum


def _parse(line: bytes) -> HistoryEntry | None:
    try:
        entry = json.loads(line)
        is_whole = _is_a_row(entry.get("row")) or isinstance(entry.get("values"), dict)
        return entry if is_whole and entry["step"] >= 0 and entry["time"] >= 0 else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _is_a_row(row: Any) -> bool:
    keys = ("epoch_num", "global_step")
    return isinstance(row, dict) and all(isinstance(row.get(key), int) for key in keys)


def event_file_header(after_step: int) -> bytes:
    """Return the start of a file that holds the steps after `after_step`.

    It tells a TensorBoard that is watching to drop what it has of those steps.
    """
    start_tensorflow()
    import tensorflow.compat.v1 as tfv1

    restart = tfv1.SessionLog(status=tfv1.SessionLog.START)
    events = [
        tfv1.Event(wall_time=time.time(), file_version="brain.Event:2"),
        tfv1.Event(wall_time=time.time(), step=after_step + 1, session_log=restart),
    ]
    return event_records(event.SerializeToString() for event in events)


def event_records(events: Iterable[bytes]) -> bytes:
    """Return serialised events with the lengths and checksums that they have in a file."""
    start_tensorflow()
    import tensorflow as tf

    try:
        with tempfile.NamedTemporaryFile() as file:  # TensorFlow writes records only to a path
            with tf.io.TFRecordWriter(file.name) as writer:
                for event in events:
                    writer.write(event)
            return Path(file.name).read_bytes()
    except (OSError, tf.errors.OpError) as error:
        raise Failure(
            f"Cannot write in {tempfile.gettempdir()} ({error}). Free some space, and start again."
        ) from error
