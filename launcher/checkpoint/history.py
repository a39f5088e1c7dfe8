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

from launcher.checkpoint import events, journal
from launcher.checkpoint.folder import STATS, RunFolder, progress_of
from launcher.checkpoint.names import EVENTS, HISTORY
from launcher.checkpoint.segments import Appender, Mark, Segments
from launcher.checkpoint.stubs import fetched
from launcher.core.console import log
from launcher.core.decisions import Decisions
from launcher.core.files import to_json
from launcher.core.train_state import TRAIN_STATE, TrainState

Row = dict[str, Any]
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

    def __init__(self, state: dict[str, Any]) -> None:
        self.rows: list[Row] = []
        self.is_open = False
        self._texts: list[bytes] = []  # of the rows, as stats.json has them
        self._checksum = 0
        for row in state.get("history", {}).get("rows", ()):
            self._keep(row)
        self._rows_in_stats = len(self.rows)
        self.rewind(state)
        self.note_commit(state)

    def rewind(self, state: dict[str, Any]) -> None:
        """Go on from a checkpoint of the current epoch. Call `open` next."""
        marks, step = _marks(state), progress_of(state)["global_step"]
        self._entries = Appender(LOGS["history"], marks["history"], step, lambda _: b"")
        self._events = Appender(LOGS["events"], marks["events"], step, events.header)

    def open(self, folder: Path, segment_bytes: int) -> None:
        """Write into `folder`, whose logs end where the checkpoint says."""
        has_history = bool(LOGS["history"].names(folder))
        for appender in (self._entries, self._events):
            appender.open(folder, segment_bytes)
        if not has_history:  # the run is of format 1, or the files were deleted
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

    def position(self) -> dict[str, Any]:
        """Give what a checkpoint records of the history so far."""
        ends = {"history": self._entries.mark, "events": self._events.mark}
        return {"epochs": len(self.rows), "checksum": self._checksum, "ends": ends}

    def files_for_commit(self, state: dict[str, Any]) -> dict[str, bytes]:
        """Make the logs durable, and give stats.json as of `state` if it has a new row."""
        self._entries.sync()
        self._events.sync()
        count = state["history"]["epochs"]
        if count == self._rows_in_stats:
            return {}
        self._rows_in_stats = count
        return {STATS: b"[\n%s\n]\n" % b",\n".join(self._texts[:count])}

    def note_commit(self, state: dict[str, Any]) -> None:
        """Note that the checkpoint with `state` is safe in the store."""
        position = TrainState(**state.get(TRAIN_STATE, {}))
        epoch_start = Decisions.of(state).epoch_start
        self.picture_names: list[str] = state.get("history", {}).get("pictures", [])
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


def with_rows(folder: RunFolder, state: dict[str, Any]) -> dict[str, Any]:
    """Give a checkpoint's state with the rows of its epochs, which format 1 kept inside it.

    stats.json and the history each have a copy.
    """
    recorded = state["history"]
    if "rows" in recorded:
        return state
    count = recorded["epochs"]
    rows = in_stats = folder.read(STATS, [])[:count]
    if _checksum(rows) != recorded["checksum"]:
        entries = HistoryReader(folder.path).entries(progress_of(state)["global_step"])
        rows = [entry["row"] for entry in entries if "row" in entry][:count]
    if _checksum(rows) != recorded["checksum"]:
        log.warning(
            "%s and launcher-history-*.jsonl are both damaged, so figures of earlier epochs may be "
            "missing or wrong. The weights are whole.",
            folder.path / STATS,
        )
        last_epoch = progress_of(state)["epochs"]
        readable = (row for row in (*in_stats, *rows) if _is_a_row(row))
        by_epoch = {row["epoch_num"]: row for row in readable if row["epoch_num"] <= last_epoch}
        rows = [by_epoch[epoch] for epoch in sorted(by_epoch)]
    return state | {"history": recorded | {"rows": rows}}


def goes_beyond(folder: Path, state: dict[str, Any]) -> bool:
    """Tell whether anything was logged after the checkpoint with `state`."""
    return any(LOGS[name].beyond(folder, mark) for name, mark in _marks(state).items())


def withdraw(change: journal.Change, state: dict[str, Any]) -> None:
    """Remove all that was logged after the checkpoint with `state`."""
    for name, mark in _marks(state).items():
        LOGS[name].withdraw(change, mark)


def copy_logs(folder: Path, state: dict[str, Any], target: Path) -> None:
    """Copy into `target` what was logged up to the checkpoint with `state`."""
    for log_name, mark in _marks(state).items():
        for number, name in LOGS[log_name].names(folder).items():
            if number <= mark.number:
                size = mark.size if number == mark.number else None
                (target / name).write_bytes(journal.read(folder, name)[:size])


def _marks(state: dict[str, Any]) -> dict[str, Mark]:
    ends = state.get("history", {}).get("ends", {})
    return {name: Mark(*ends.get(name, ())) for name in LOGS}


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
