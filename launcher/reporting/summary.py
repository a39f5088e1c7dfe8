"""Summarises runs from their small JSON files alone.

It needs no TensorFlow, and is safe on a live run.
"""

import dataclasses
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.checkpoint.bucket import reading
from launcher.checkpoint.bucket.client import Bucket
from launcher.checkpoint.bucket.lease import live_index
from launcher.checkpoint.bucket.transfer import in_parallel
from launcher.checkpoint.folder import CONFIG, STATS, STATUS, RunFolder
from launcher.checkpoint.names import PROGRESS
from launcher.config.trees import flatten
from launcher.core.errors import InputError
from launcher.core.paths import Place, below

_SEARCH_DEPTH = 4  # how many levels of folders below a given one are searched for runs
_SILENT_SECONDS = 60  # after which a run's progress is no sign of life


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a run's JSON files say about it. `rows` holds stats.json, one row for each epoch."""

    path: Place
    state: str  # running, stopped, failed or finished
    reason: str
    manifest: dict[str, Any]
    status: dict[str, Any]
    config: dict[str, Any]  # by dotted name
    rows: list[dict[str, Any]]
    progress: dict[str, Any]  # what a live run has last said of itself

    @property
    def best(self) -> dict[str, Any]:
        """The best score's `stat`, `value` and `epoch_num`, or {} before the first evaluation."""
        return self.status.get("best") or {}

    @property
    def slurm_jobs(self) -> list[str]:
        """The ids of the Slurm jobs that have started the run."""
        jobs = (start.get("slurm_job") for start in self.manifest.get("starts", []))
        return list(dict.fromkeys(filter(None, jobs)))

    @property
    def lineage(self) -> list[dict[str, Any]]:
        """The `run` and the `global_step` of each fork that led to this run, its own last."""
        links = self.manifest.get("fork", {}).get("lineage", [])
        return [{name: link[name] for name in ("run", "global_step")} for link in links]

    def record(self) -> dict[str, Any]:
        """Return the flat fields that `status --json` and `--csv` print for this run."""
        parent = self.lineage[-1] if self.lineage else {}
        position = self.status | self.progress
        last_speed = self.rows[-1].get("images_per_second") if self.rows else None
        return {
            "run": str(self.path),
            "experiment": self.manifest.get("experiment", "").rpartition(":")[2],
            "state": self.state,
            "reason": self.reason,
            **{name: position.get(name) for name in ("epochs", "max_epochs", "global_step")},
            "best_metric": self.best.get("stat"),
            "best_value": self.best.get("value"),
            "best_epoch": self.best.get("epoch_num"),
            "images_per_second": self.progress.get("images_per_second") or last_speed,
            "seconds_left": self.progress.get("seconds_left"),
            "saved_step": self.status.get("global_step"),
            "forked_from": parent.get("run"),
            "forked_at_step": parent.get("global_step"),
        }


def summarise(place: Place) -> Summary:
    """Summarise the run at `place`. A run that says "running" but has no process was killed."""
    is_live, progress = _signs_of_life(place)
    silence = time.time() - progress.get("time", 0)

    def read(opened: reading.Opened) -> Summary:
        folder = RunFolder(opened.path)
        status = folder.read(STATUS, {})
        try:
            manifest = folder.manifest()
            state, reason = status.get("state", "running"), status.get("reason", "")
        except InputError as error:
            manifest, state, reason = {}, "failed", opened.renamed(str(error))
        if is_live or (is_live is None and state == "running" and silence < _SILENT_SECONDS):
            is_silent = progress and silence > _SILENT_SECONDS and isinstance(place, Path)
            state, reason = "running", f"silent for {silence:.0f} s" if is_silent else ""
        elif state == "running" and "crash" in progress:
            state, reason = "failed", progress["crash"]
        elif state == "running" and is_live is None:
            reason = "or killed: no flock here to tell"
        elif state == "running":
            state, reason = "stopped", "killed"
        config, rows = flatten(folder.read(CONFIG, {})), folder.read(STATS, [])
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
    return list(in_parallel(summarise, found.values()))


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
        by_experiment.setdefault(summary.manifest.get("experiment", ""), []).append(
            set(summary.config)
        )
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
    """Tell whether a process holds the run, if that can be known, and give its progress."""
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
