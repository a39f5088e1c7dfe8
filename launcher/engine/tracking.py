"""Feeding the trackers of trainer.trackers from a run's history."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.callbacks.trackers.base import About, Point
from launcher.callbacks.trackers.feed import Feed
from launcher.checkpoint.contents import own_pictures
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.history import LOGS, HistoryEntry, HistoryReader
from launcher.checkpoint.names import STEP_CURVE, picture_path
from launcher.checkpoint.records import Best
from launcher.checkpoint.stubs import pinned
from launcher.engine.run import Run
from launcher.models import registry

_PATIENCE_SECONDS = 30  # for each answer, once the run is finished
_HURRIED_SECONDS = 3  # for all, when it is stopped or has failed


class Tracking:
    """Starts a `Feed` for each of a run's trackers. They get a step once it cannot be withdrawn."""

    def __init__(self, run: Run) -> None:
        self._history, self._folder = run.launch.history, Path(run.store.workspace)
        self._replaces_a_run = run.launch.force
        self._began = run.launch.manifest.starts[0].time
        about = About(
            id=run.launch.manifest.run_id,
            name=run.store.location,
            experiment=registry.short_name(run.name),
            config=run.launch.config,
        )
        names = dict.fromkeys(run.settings.trackers if run.hosts.is_chief else ())
        self._feeds = [Feed(name, about, self._follow) for name in names]

    def end(self, state: str, best: Best | None) -> None:
        """Send what is left, with the best score, and wait for that a limited time."""
        scores = {}
        if best and state == "finished":
            scores = {f"best_{best.stat}": best.value, "best_epoch": best.epoch_num}
        for feed in self._feeds:
            feed.end(state, scores)
        deadline = math.inf if state == "finished" else time.monotonic() + _HURRIED_SECONDS
        for feed in self._feeds:
            feed.wait(_PATIENCE_SECONDS, deadline)

    def _follow(self, last_sent: int) -> Callable[[], Iterator[Point]]:
        # The folder may have pictures that no checkpoint names, and rows without a history file.
        self._earlier_names = {match[2] for match in own_pictures(RunFolder(self._folder))}
        has_log = self._history.is_open or LOGS["history"].names(self._folder)
        rows = () if has_log else tuple(self._history.rows)
        unlogged = ({"step": row["global_step"], "time": self._began, "row": row} for row in rows)
        return functools.partial(self._new_points, unlogged, HistoryReader(self._folder), last_sent)

    def _new_points(
        self, unlogged: Iterator[HistoryEntry], reader: HistoryReader, last_sent: int
    ) -> Iterator[Point]:
        if self._replaces_a_run and not self._history.is_open:  # the folder still has the old one
            return
        entries = itertools.chain(unlogged, reader.entries(self._history.settled_step))
        for step, of_the_step in itertools.groupby(entries, lambda entry: entry["step"]):
            if step > last_sent:
                yield self._point(list(of_the_step))

    def _point(self, entries: list[HistoryEntry]) -> Point:
        point = Point(step=entries[0]["step"], time=entries[0]["time"], values={}, pictures={})
        for entry in entries:
            values, row = entry.get("values", {}), entry.get("row", {})
            point["values"] |= {STEP_CURVE + name: value for name, value in values.items()}
            point["values"] |= {name: row[name] for name in row if row[name] is not None}
            for name in sorted({*self._earlier_names, *self._history.picture_names}) if row else ():
                if path := pinned(self._folder / picture_path(row["epoch_num"], name)):
                    point["pictures"][name] = str(path)
        point["values"].pop("global_step", None)
        return point
