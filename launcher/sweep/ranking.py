"""A sweep's ranking, and the table that shows it while the trials run."""

import math
import shutil
import statistics
import sys
from collections.abc import Mapping
from typing import Any

from launcher.reporting.summary import text_table
from launcher.sweep.scheduler import END, WORST, Curve, Scheduler
from launcher.sweep.space import FOLD, Trial, Values

_LINES_AROUND = 4  # of the terminal, that the live table leaves free


def ranking(scheduler: Scheduler, metric: str | None, sign: int) -> dict[Values, dict[str, Any]]:
    """Return a row for each candidate, the best first.

    A later rung ranks first, then fewer failed trials, then a better mean over the seeds and folds.
    A candidate with a trial that has diverged, or with no score, has no rank.
    """
    rows, order = {}, {}
    for candidate, trials in scheduler.candidates.items():
        rung, curves = scheduler.rung_of(candidate), list(map(scheduler.curve_of, trials))
        found = {trial: curve.score(rung) for trial, curve in zip(trials, curves)}
        done = {trial: sign * s for trial, s in found.items() if s is not None and s < WORST}
        ended = [curve.state for curve in curves if curve.score(rung) == WORST]
        mean = statistics.fmean(done.values()) if done and "diverged" not in ended else None
        row = dict(candidate) | {"metric": metric if done else None, "mean": mean}
        row["std"] = statistics.stdev(done.values()) if mean is not None and len(done) > 1 else None
        row["seeds"] = len({trial.seed for trial in done})
        if FOLD in dict(trials[0].values):
            row["folds"] = len({trial.values for trial in done})
        if len(scheduler.rungs) > 1:
            row["epochs"] = min(rung, max(curve.epochs for curve in curves))
        rows[candidate] = row | {state: ended.count(state) for state in ("diverged", "failed")}
        order[candidate] = (math.inf, 0, 0.0) if mean is None else (-rung, len(ended), sign * mean)
    return {
        candidate: {"rank": None if rows[candidate]["mean"] is None else rank} | rows[candidate]
        for rank, candidate in enumerate(sorted(rows, key=order.__getitem__), 1)
    }


def live_rows(scheduler: Scheduler, running: Mapping[Trial, Curve], sign: int) -> list[list[Any]]:
    """Return a row for each trial: first those that run, and then the furthest and best."""
    rows = []
    for candidate, trials in scheduler.candidates.items():
        rung = scheduler.rung_of(candidate)
        for trial in trials:
            curve = running.get(trial) or scheduler.curve_of(trial)
            state = "waiting" if curve.has_work_before(rung) else curve.state
            cells = [
                "running" if trial in running else state,
                f"{scheduler.rungs.index(rung) + 1}/{len(scheduler.rungs)}",
                curve.epochs if rung == END else f"{curve.epochs}/{rung}",
                None if curve.best == WORST else sign * curve.best,
                trial.name,
            ]
            rows.append(((trial not in running, -rung, curve.best), cells))
    return [cells for _, cells in sorted(rows, key=lambda row: row[0])]


class LiveTable:
    """A table at the bottom of the terminal, which is redrawn in place."""

    def __init__(self) -> None:
        self.is_shown = sys.stderr.isatty()
        self._height = 0

    def show(self, rows: list[list[Any]], metric: str | None) -> None:
        width, height = shutil.get_terminal_size()
        header = ["state", "rung", "epochs", metric or "score", "trial"]
        lines = text_table([header, *rows]).splitlines()
        if len(lines) > (room := max(height - _LINES_AROUND, 2)):
            lines[room:] = [f"and {len(lines) - room} more"]
        self.clear()
        print("\n".join(line[: width - 1] for line in lines), file=sys.stderr, flush=True)
        self._height = len(lines)

    def clear(self) -> None:
        if self._height:
            print(f"\x1b[{self._height}F\x1b[J", end="", file=sys.stderr, flush=True)
        self._height = 0
