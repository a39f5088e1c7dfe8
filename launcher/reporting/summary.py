"""Summaries of runs, and the table that `status` prints.

They come from the runs' small JSON files alone, so they need no TensorFlow and are safe on a live
run.
"""

import dataclasses
import json
import os
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from launcher.checkpoint import migrations
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.bucket.index import in_parallel
from launcher.checkpoint.bucket.lease import live_index
from launcher.checkpoint.folder import CONFIG, STATS, RunFolder
from launcher.checkpoint.names import PROGRESS
from launcher.checkpoint.records import ForkPoint, Manifest, Row, Start, Status
from launcher.config.trees import flatten
from launcher.core.bucket import Bucket
from launcher.core.console import duration
from launcher.core.environment import Place, below
from launcher.core.errors import InputError

_SEARCH_DEPTH = 4  # how many levels of folders below a given one are searched for runs
_SILENT_SECONDS = 60  # after which a run's progress is no sign of life

_MAX_REASON_LENGTH = 60
_HEADER = ("run", "experiment", "state", "epochs", "step", "best", "images/s", "left")
_STATE = _HEADER.index("state")


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a run's JSON files say about it. `rows` holds stats.json, one row for each epoch."""

    path: Place
    state: str  # running, stopped, failed or finished
    reason: str
    manifest: Manifest | None  # None if it is damaged
    status: Status
    config: dict[str, Any]  # by dotted name
    rows: list[Row]
    progress: dict[str, Any]  # what a live run last reported

    @property
    def experiment(self) -> str:
        return self.manifest.experiment if self.manifest else ""

    @property
    def starts(self) -> list[Start]:
        return self.manifest.starts if self.manifest else []

    @property
    def slurm_jobs(self) -> list[str]:
        """The ids of the Slurm jobs that have started the run."""
        return list(dict.fromkeys(start.slurm_job for start in self.starts if start.slurm_job))

    @property
    def lineage(self) -> list[ForkPoint]:
        """The forks that led to this run, the oldest first."""
        return self.manifest.fork.lineage if self.manifest and self.manifest.fork else []

    def record(self) -> dict[str, Any]:
        """Return the flat fields that `status --json` and `--csv` print for this run."""
        parent, best = self.lineage[-1] if self.lineage else None, self.status.best
        position = self.status.stored() | self.progress
        last_speed = self.rows[-1].get("images_per_second") if self.rows else None
        return {
            "run": str(self.path),
            "experiment": self.experiment.rpartition(":")[2],
            "state": self.state,
            "reason": self.reason,
            **{name: position.get(name) for name in ("epochs", "max_epochs", "global_step")},
            "best_metric": best and best.stat,
            "best_value": best and best.value,
            "best_epoch": best and best.epoch_num,
            "images_per_second": self.progress.get("images_per_second") or last_speed,
            "seconds_left": self.progress.get("seconds_left"),
            "saved_step": self.status.global_step,
            "forked_from": parent and parent.run,
            "forked_at_step": parent and parent.global_step,
        }


def summarise(place: Place) -> Summary:
    """Summarise the run at `place`. A run that says "running" but has no process was killed."""
    is_live, progress = _signs_of_life(place)
    silence = time.time() - progress.get("time", 0)

    def read(opened: reading.Opened) -> Summary:
        folder = RunFolder(opened.path)
        status = folder.status()
        try:
            manifest: Manifest | None = folder.manifest()
            state, reason = status.state, status.reason
        except InputError as error:
            manifest, state, reason = None, "failed", opened.renamed(str(error))
        if is_live or (is_live is None and state == "running" and silence < _SILENT_SECONDS):
            is_silent = progress and silence > _SILENT_SECONDS and isinstance(place, Path)
            state, reason = "running", f"silent for {silence:.0f} s" if is_silent else ""
        elif state == "running" and "crash" in progress:
            state, reason = "failed", progress["crash"]
        elif state == "running" and is_live is None:
            reason = "or killed: no flock here to tell"
        elif state == "running":
            state, reason = "stopped", "killed"
        config, rows = (
            flatten(migrations.upgrade_config(folder.read(CONFIG, {}))),
            folder.read(STATS, []),
        )
        live = progress if state == "running" else {}
        return Summary(place, state, reason, manifest, status, config, rows, live)

    return reading.read(place, read)


def summarise_all(places: Iterable[Place]) -> list[Summary]:
    """Summarise each run once. Each place is a run, or has runs below it."""
    found: dict[Place, Place] = {}
    for place in places:
        runs = list(_runs_below(place, _SEARCH_DEPTH))
        if not runs:
            is_missing = isinstance(place, Path) and not place.exists()
            problem = "does not exist" if is_missing else "holds no runs"
            raise InputError(f"{place}: {problem}. Give a run or its parent.")
        for run in runs:
            found.setdefault(run.resolve() if isinstance(run, Path) else run, run)
    is_local = all(isinstance(run, Path) for run in found)  # Threads would only wait for the GIL.
    return list((map if is_local else in_parallel)(summarise, found.values()))


def differing_keys(summaries: Sequence[Summary]) -> list[str]:
    """Return the dotted config keys whose values differ between the runs.

    A key that only some experiments or releases have is compared among those. An entry of a
    section's mapping or list differs from its absence.
    """
    values: dict[str, set[str]] = {}
    for summary in summaries:
        for name, value in summary.config.items():
            values.setdefault(name, set()).add(repr(value))
    by_experiment: dict[str, list[set[str]]] = {}
    for summary in summaries:
        by_experiment.setdefault(summary.experiment, []).append(set(summary.config))
    partial = {
        name
        for keys in by_experiment.values()
        for name in set.union(*keys) - set.intersection(*keys)
        if name.count(".") > 1
    }
    return [name for name, seen in values.items() if len(seen) > 1 or name in partial]


def as_text(value: Any) -> str:
    """Format a value for a table's cell: None as nothing, and a float to 5 digits."""
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:.5g}" if isinstance(value, float) else json.dumps(value)


def _signs_of_life(place: Place) -> tuple[bool | None, dict[str, Any]]:
    """Return whether a process holds the run, if that can be known, and return its progress."""
    if isinstance(place, Path):
        folder = RunFolder(place)
        return folder.is_live(), folder.read(PROGRESS, {})
    index = live_index(Bucket(place))
    return bool(index), (index and index.progress) or {}


def _runs_below(place: Place, depth: int) -> Iterator[Place]:
    if reading.is_run(place):
        yield place
    elif depth:
        for name in sorted(_folders_in(place)):
            if not name.startswith("."):
                yield from _runs_below(below(place, name), depth - 1)


def _folders_in(place: Place) -> list[str]:
    if not isinstance(place, Path):
        return Bucket(place).top_level()[1]
    is_readable = os.access(place, os.R_OK) and place.is_dir()
    return [child.name for child in place.iterdir() if child.is_dir()] if is_readable else []


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """Return `rows` as left-aligned columns. Control characters are shown as spaces."""
    cells = [[printable(as_text(cell)) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", disable_numparse=True)


def printable(text: str) -> str:
    """Return `text` with spaces for its control characters."""
    return "".join(char if char.isprintable() else " " for char in text)


def status_table(summaries: Sequence[Summary], width: int, may_cut_paths: bool) -> str:
    """Return a row for each run, with the keys that differ between the runs of its experiment.

    If that is wider than `width`, the keys and the reasons go below their rows.
    """
    records = [summary.record() for summary in summaries]
    names = [record["experiment"] for record in records]
    keys_of = {
        name: differing_keys([run for run, its in zip(summaries, names) if its == name])
        for name in dict.fromkeys(names)
    }
    configs = [
        {key: summary.config.get(key) for key in keys_of[name]}
        for summary, name in zip(summaries, names)
    ]
    for config, record in zip(configs, records):
        if record["forked_from"]:
            config["forked_from"] = f"{_short(record['forked_from'])}@{record['forked_at_step']}"
    rows = [list(_HEADER), *map(_cells, records)]
    if not any(record["seconds_left"] for record in records):
        rows = [row[:-1] for row in rows]

    keys = list(dict.fromkeys(key for config in configs for key in config))
    wide = [[*rows[0], *keys]]
    for row, record, config in zip(rows[1:], records, configs):
        wide.append([*row, *map(config.get, keys)])
        if reason := record["reason"]:
            is_long = len(reason) > _MAX_REASON_LENGTH
            wide[-1][_STATE] += f" ({reason[:_MAX_REASON_LENGTH]}{'...' if is_long else ''})"
    table = text_table(wide)
    if _width(table) <= width:
        return table

    header, *lines = (_fitted(rows, width) if may_cut_paths else text_table(rows)).splitlines()
    parts = [header]
    for line, record, config in zip(lines, records, configs):
        values = " ".join(f"{key}={as_text(value) or 'null'}" for key, value in config.items())
        parts += [line, *_indented(record["reason"], width), *_indented(values, width)]
    return "\n".join(parts)


def _cells(record: dict[str, Any]) -> list[Any]:
    """Shorten a run's record to the columns of `_HEADER`."""
    epochs = f"{record['epochs'] or 0}/{record['max_epochs'] or '?'}"
    metric, best = record["best_metric"], None
    if metric:
        best = f"{metric.removeprefix('validation_')} {as_text(record['best_value'])}"
    if speed := record["images_per_second"]:
        speed = round(speed) if speed >= 10 else round(speed, 2)
    left = record["seconds_left"] and duration(record["seconds_left"])
    about = [record[name] for name in ("run", "experiment", "state")]
    return [*about, epochs, record["global_step"], best, speed, left]


def _short(location: str) -> str:
    """Return a path below the working folder as a relative one."""
    return location.removeprefix(f"{Path.cwd()}/")


def _fitted(rows: list[list[Any]], width: int) -> str:
    """Return the table, with the starts of the runs' paths cut off as far as `width` demands."""
    longest = max(len(row[0]) for row in rows)
    room = max(longest - (_width(text_table(rows)) - width), 12)
    return text_table(
        [[run if len(run) <= room else "..." + run[3 - room :], *rest] for run, *rest in rows]
    )


def _indented(text: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text), width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )


def _width(table: str) -> int:
    return max(map(len, table.splitlines()))
