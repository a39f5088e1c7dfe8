"""Checking a sweep's trials before they start, and reading what they have done."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from launcher.assembly.loading import configure
from launcher.assembly.request import Request
from launcher.checkpoint.bucket import reading
from launcher.checkpoint.folder import STATS, RunFolder
from launcher.checkpoint.places import store_at
from launcher.checkpoint.records import DIVERGED, PAUSED, Row, Status
from launcher.config.resolve import result_affecting_values
from launcher.config.trees import flatten
from launcher.core import console
from launcher.core.environment import Place, below
from launcher.core.errors import InputError
from launcher.engine.open_run import open_run
from launcher.engine.run import Run
from launcher.engine.train import check_graphs
from launcher.models import registry
from launcher.sweep.scheduler import Curve
from launcher.sweep.space import Trial

# A number in one of these keys changes neither the data, nor the graph's shape, nor the length.
_ONLY_A_NUMBER = re.compile(
    r"(model\.learning_rate"
    r"|trainer\.(seed|weight_decay|momentum|beta1|beta2|clip_norm))=[0-9.e+-]+"
)


class Prospect(NamedTuple):
    """What a check finds out about a trial."""

    max_epochs: int
    eval_every: int
    criterion: str | None  # the validation score that selects its best checkpoint, if one does
    has_test_split: bool


class Trials:
    """The runs of the experiment `name` under `root`.

    With `keep_length`, a started run is refused if its max_epochs has changed.

    Attributes:
        metric: The statistic that ranks them, once one has it.
        sign: -1 if a higher one is better. Curves hold the scores times this.
    """

    def __init__(self, name: str, request: Request, root: Place, keep_length: bool) -> None:
        self._name, self._request, self._root = name, request, root
        self._keep_length = keep_length
        self._mended: dict[Trial, float] = {}  # the time of a status that no longer holds
        self.metric: str | None = None
        self.sign = 1
        self._curves: dict[Trial, Curve] = {}
        self._prospects: dict[tuple[str, ...], Prospect] = {}

    def place(self, trial: Trial) -> Place:
        return below(self._root, trial.name)

    def check(self, trial: Trial) -> Prospect:
        """Check the trial's config, and its data and graph unless a like trial has the same."""
        kind = tuple(text for text in trial.assignments if not _ONLY_A_NUMBER.fullmatch(text))
        with self._blaming(trial):
            configure(registry.find(self._name), self._request_of(trial).layers)
        if kind not in self._prospects:
            with self._opened(trial) as run:
                self._note_curve(trial, run)
                phases = run.plan.phases[run.train_state.phase :]
                criterion = f"{run.model.best_mode} {run.model.best_metric}"
                self._prospects[kind] = Prospect(
                    run.plan.max_epochs,
                    run.settings.eval_every_epochs,
                    criterion if check_graphs(run, phases) else None,
                    bool(run.data and "test" in run.data.by_name),
                )
        return self._prospects[kind]

    def curve(self, trial: Trial) -> Curve:
        """Return what `refresh` has read. The first call checks that a started run can resume."""
        if trial not in self._curves:
            self._curves[trial] = Curve()
            if reading.is_run(self.place(trial)):
                with self._opened(trial) as run:
                    self._note_curve(trial, run)
        return self._curves[trial]

    def refresh(self, trial: Trial, has_failed: bool) -> None:
        """Read the curve of a trial whose process has ended."""
        curve = self.read(trial)
        if has_failed and curve.state != "diverged":
            curve = dataclasses.replace(curve, state="failed")
        self._curves[trial] = curve

    def status(self, trial: Trial) -> Status:
        return self._records(trial)[0]

    def read(self, trial: Trial) -> Curve:
        """Return the curve of the trial's last commit."""
        return self._curve_from(trial, *self._records(trial))

    def _curve_from(self, trial: Trial, status: Status, rows: list[Row]) -> Curve:
        scores = {}
        if best := status.best:
            self.metric = best.stat
            # Rows that beat the best checkpoint were scored on other data, by an earlier release.
            found = {row["epoch_num"]: self.sign * _number(row, best.stat) for row in rows}
            least = found[best.epoch_num] = self.sign * best.value
            scores = {epoch: score for epoch, score in found.items() if least <= score < math.inf}
        epochs = status.epochs or 0
        if status.state == "finished":
            return Curve("finished", epochs, scores)
        if status.reason.startswith(DIVERGED) and status.time != self._mended.get(trial):
            return Curve("diverged", epochs, scores)
        return Curve("paused" if status.reason == PAUSED else "waiting", epochs, scores)

    def _records(self, trial: Trial) -> tuple[Status, list[Row]]:
        def read(opened: reading.Opened) -> tuple[Status, list[Row]]:
            folder = RunFolder(opened.path)
            return folder.status(), folder.read(STATS, [])

        place = self.place(trial)
        return reading.read(place, read) if reading.is_run(place) else (Status(), [])

    def _note_curve(self, trial: Trial, run: Run) -> None:
        """Read the curve, whose end no longer holds if the run is extended or has been mended."""
        if run.model.best_metric:
            self.sign = -1 if run.model.best_mode == "max" else 1
        status, rows = self._records(trial)
        curve = self._curve_from(trial, status, rows)
        if self._keep_length and status.global_step and status.max_epochs != run.plan.max_epochs:
            raise InputError(
                f"It began with a schedule of {status.max_epochs} epochs, so --halving cannot "
                "compare it with new trials. Restore trainer.max_epochs, or choose another --dir."
            )
        is_extended = curve.state == "finished" and run.next_phase()
        if is_extended or (curve.state == "diverged" and self._has_changed(trial, run)):
            curve, self._mended[trial] = dataclasses.replace(curve, state="waiting"), status.time
        self._curves[trial] = curve

    def _has_changed(self, trial: Trial, run: Run) -> bool:
        """A run without a checkpoint starts over under any config, so `open_run` allows that."""

        def differs(opened: reading.Opened) -> bool:
            folder, now = RunFolder(opened.path), run.launch.manifest
            stored, then = flatten(folder.config()), folder.manifest()
            values = result_affecting_values(run.model.config).items()
            is_same = all(stored.get(key, value) == value for key, value in values)
            return not is_same or (then.source, then.data) != (now.source, now.data)

        return reading.read(self.place(trial), differs)

    def _request_of(self, trial: Trial) -> Request:
        assignments = [*self._request.set, *trial.assignments]
        return dataclasses.replace(self._request, set=assignments, dry_run=True)

    @contextlib.contextmanager
    def _opened(self, trial: Trial) -> Iterator[Run]:
        """Make the checks that `run` makes before it builds a graph, and write nothing."""
        store = store_at(self.place(trial))
        with self._blaming(trial), store.claim(lock=False), contextlib.ExitStack() as held:
            yield open_run(self._name, self._request_of(trial), store, held)

    @contextlib.contextmanager
    def _blaming(self, trial: Trial) -> Iterator[None]:
        try:
            with console.quietly():
                yield
        except InputError as error:
            raise InputError(f"The trial {trial.name} cannot run: {error}") from error


def _number(row: Row, stat: str) -> float:
    return math.nan if row.get(stat) is None else row[stat]
