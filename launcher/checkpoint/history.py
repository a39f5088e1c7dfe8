"""What a run has logged: the rows of stats.json, the step curves and TensorBoard's events.

A checkpoint holds none of it, but only how far it went, so its size does not grow with the run.
"""

import contextlib
import json
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from launcher.checkpoint import events, journal, migrations
from launcher.checkpoint.folder import STATS, RunFolder
from launcher.checkpoint.names import EVENTS, HISTORY
from launcher.checkpoint.records import CheckpointState, HistoryPosition, Row
from launcher.checkpoint.segments import Appender, Mark, Segments
from launcher.checkpoint.stubs import fetched
from launcher.core.console import log
from launcher.core.files import to_json

# A line of the history: `step`, `time`, and either an epoch's `row` or a step's `values`.
Entry = dict[str, Any]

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
        self._events = Appender(LOGS["events"], marks["events"], step, events.header)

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
        self._events.append(step, events.records(serialised))

    def position(self) -> HistoryPosition:
        """Return what a checkpoint records of the history so far."""
        ends: dict[str, tuple[int, int]] = {
            "history": self._entries.mark,
            "events": self._events.mark,
        }
        return HistoryPosition(epochs=len(self.rows), checksum=self._checksum, ends=ends)

    def files_for_commit(self, state: CheckpointState) -> dict[str, bytes]:
        """Make the logs durable, and give stats.json as of `state` if it has a new row."""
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

    def entries(self, last_step: float = float("inf")) -> Iterator[Entry]:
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
    """Tell whether anything was logged after the checkpoint with `state`."""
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


def _parse(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
        is_whole = _is_a_row(entry.get("row")) or isinstance(entry.get("values"), dict)
        return entry if is_whole and entry["step"] >= 0 and entry["time"] >= 0 else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def _is_a_row(row: Any) -> bool:
    keys = ("epoch_num", "global_step")
    return isinstance(row, dict) and all(isinstance(row.get(key), int) for key in keys)
