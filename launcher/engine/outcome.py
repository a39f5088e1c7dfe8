"""Telling the terminal, the store, the trackers and the webhook how a run begins and ends."""

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import tensorflow as tf

from launcher.assembly.data_loader import DataLoader
from launcher.assembly.request import Request
from launcher.callbacks.inference_runner import stat_name
from launcher.callbacks.notifications import Webhook, summary
from launcher.callbacks.trackers.base import About, Point
from launcher.callbacks.trackers.process import Feed
from launcher.checkpoint.contents import own_pictures
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.history import LOGS, HistoryEntry, HistoryReader
from launcher.checkpoint.names import STEP_CURVE, picture_path
from launcher.checkpoint.records import DIVERGED, PAUSED, Best, interval_in
from launcher.checkpoint.store import RunStore
from launcher.checkpoint.stubs import pinned
from launcher.compat import tracebacks
from launcher.config.trainer import TrainerSettings
from launcher.core import signals
from launcher.core.console import log
from launcher.core.errors import Diverged, Failure, Stopped
from launcher.distributed.hosts import membership
from launcher.engine.plan import ResolvedPhase
from launcher.engine.run import Run
from launcher.models import registry
from launcher.models.base.dataset_experiment import DatasetExperiment

_WEBHOOK_SECONDS = 2  # that the last message may delay the exit

_CLASSES_SHOWN = 20
_FAST_GAIN = 0.1  # of what was left to gain, at the last evaluation

_PATIENCE_SECONDS = 30  # for each answer, once the run is finished
_HURRIED_SECONDS = 3  # for all, when it is stopped or has failed


class Outcome:
    """A context manager around a start, which records and announces the error that ends it."""

    def __init__(self, name: str, request: Request, store: RunStore) -> None:
        title = f"{registry.short_name(name)} in {store.location}"
        self.webhook = Webhook(title, membership().rank == 0 and not request.dry_run)
        self._phase: int | None = None  # the last one that was announced
        self._store = store
        self._run: Run | None = None
        self._deferring = contextlib.ExitStack()
        self._tracking: Tracking | None = None
        self._state = "finished"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type | None, error: BaseException | None, __: TracebackType | None
    ) -> None:
        failure = self._out_of_memory(error)
        try:
            with self._deferring:
                if error:
                    self._record(failure or error)
        finally:
            if self._tracking:
                self._tracking.end(self._state, self._store.best(), is_hurried=bool(error))
            self.webhook.close(_WEBHOOK_SECONDS)
        if failure:
            raise failure from error

    def watch(self, run: Run) -> None:
        """Name `run`'s step in every later message, and say so if it has nothing left to do."""
        self._run, state = run, run.train_state
        if not run.next_phase():
            why = "raise trainer.max_epochs to extend it"
            if state.stopped_early:
                why = "it stopped early"
            log.info("%s is finished after %d epochs; %s.", run.store.location, state.epochs, why)

    def begin_phase(self, run: Run) -> None:
        """Announce the phase. Before the first, make this start's first write to the store."""
        phase = run.train_state.phase
        if self._phase is None:
            # From here on there is progress to save, so a signal waits for the end of the step.
            self._deferring.enter_context(signals.deferred())
            with run.hosts.propagate_errors():
                self._store.begin(run.launch)
            for line in header(run) if run.hosts.is_chief else ():
                log.info("%s", line)
            self._tracking = Tracking(run)
        elif phase != self._phase:  # After a recovery, the same phase is built again.
            log.info("Phase %d of %d", phase + 1, len(run.plan.phases))
        self._phase = phase

    def end(self, run: Run) -> None:
        """Mark the run as paused or as finished. A sweep's trial then keeps one checkpoint."""
        if run.request.until_epoch and "max_to_keep" not in run.settings.model_fields_set:
            self._store.keep_one_checkpoint()
        if run.next_phase():
            self._state = "stopped"
            self._store.abort(self._state, PAUSED)
            log.info("Paused after epoch %d.", run.train_state.epochs)
        else:
            self._finish(run)

    def _finish(self, run: Run) -> None:
        was_unfinished = self._store.finish(run.launch)
        self._tracking = self._tracking or Tracking(run)  # also if it was finished already
        if not was_unfinished:
            return
        result = ""
        if best := self._store.best():
            result = f" The best {best.stat} is {best.value:.5g}, from epoch {best.epoch_num}."
            row = next((row for row in run.rows if row["epoch_num"] == best.epoch_num), {})
            if interval := interval_in(row, best.stat):
                result += f" Its 95% interval is {interval}."
        log.info("Finished.%s", result)
        if advice := _advice(run):
            log.info("%s", advice)
        figures = summary(run.rows[-1])
        self.webhook.send(f"finished after {run.train_state.epochs} epochs: {figures}.{result}")

    def _out_of_memory(self, error: BaseException | None) -> Failure | None:
        if not (self._run and isinstance(error, tf.errors.ResourceExhaustedError)):
            return None
        log.debug("%s", error)
        return Failure(
            f"Out of memory at step {self._run.train_state.global_step + 1}. Lower "
            "trainer.batch_size, or use trainer.accumulation_steps (a number, or auto) or "
            "trainer.recompute."
        )

    def _record(self, error: BaseException) -> None:
        is_stop = isinstance(error, Stopped)
        self._state, reason = "stopped" if is_stop else "failed", str(error)
        if not isinstance(error, Stopped | Failure):
            found = tracebacks.in_user_code(error)
            reason = found.line() if found else f"{type(error).__name__}: {error}"
        elif isinstance(error, Diverged):
            reason = DIVERGED + reason.partition("\n")[0]
        step = self._run.train_state.global_step if self._run else None
        log.debug("The run ends", exc_info=error)
        if self._store.abort(self._state, reason) and is_stop:
            log.info("Saved step %d. The same command resumes from there.", step)
        # A restart that cannot begin is news too; a typing mistake in a new run is not.
        if self._store.holds_a_run():
            when = "" if step is None else f" at step {step}"
            self.webhook.send(f"{'preempted' if is_stop else 'failed'}{when}: {reason}")


def _advice(run: Run) -> str | None:
    """Say what to type if the finished run has learned nothing, or was still improving fast."""
    model = run.model
    stat, is_max = stat_name(model.best_metric or "loss"), model.best_mode == "max"
    scores = [row[stat] for row in run.rows if row.get(stat) is not None]
    if not (scores and model.best_metric):
        return None
    if advice := model.advice(max(scores) if is_max else min(scores)):
        return advice
    # What is left to gain: a loss or an error, or what a score of at most 1 lacks.
    *earlier, last = (1 - score if is_max else score for score in scores)
    is_over = run.train_state.stopped_early or not earlier
    if is_over or not 0 < last < (1 - _FAST_GAIN) * min(earlier):
        return None
    line = "the same line, without --force," if run.request.force else "the same line"
    return (
        f"{stat} was still improving fast, from {scores[-2]:.3g} to {scores[-1]:.3g}. To train on, "
        f"type {line} with --set trainer.max_epochs={2 * run.plan.max_epochs}"
    )


def header(run: Run, is_written: bool = True) -> list[str]:
    """Describe the model in the default graph, its data, its trainer and where it starts."""
    state = run.train_state
    phase = run.plan.phases[state.phase]
    parameters = sum(_parameters().values())
    validation = _count(run.val) if run.val else "no"
    sizes = f"{_count(run.train)} training and {validation} validation examples"
    data = run.model.data if isinstance(run.model, DatasetExperiment) else None
    if data and "test" in data.by_name:
        sizes += f"; {len(data.by_name['test']):,} test examples, kept apart"
    count = phase.steps_per_epoch
    steps = f"batch {phase.batch_size}, {count:,} step{'s' * (count != 1)} per epoch"
    if (precision := run.model.devices.precision(run.settings)) != "float32":
        steps += f", in {precision}"
    place = f", in {run.store.location}" if is_written else ""
    lines = [
        f"{registry.short_name(run.name)}: {parameters:,} parameters{place}",
        "data: constant input (--fake)"
        if run.request.fake
        else f"data: {run.model.data_layout}; {sizes}",
        *_classes(run),
        f"trainer: {run.trainer.name}, on {run.trainer.devices}; {steps}",
    ]
    lines += [f"{name}: {text}" for name, text in run.model.score_notes().items()]
    if run.is_new_fork and (origin := run.launch.manifest.fork):
        parent = origin.lineage[-1].run
        lines.append(f"forking {parent} at step {state.global_step:,}, in epoch {state.epochs + 1}")
    elif state.global_step:
        lines.append(f"resuming at step {state.global_step:,}, in epoch {state.epochs + 1}")
    elif run.start_from:
        lines.append(f"starting from {run.start_from.name}")
    return lines


def size_and_plan(run: Run, selects_best: bool) -> list[str]:
    """List the parameters of the model in the default graph, and each phase of the run."""
    extreme = "highest" if run.model.best_mode == "max" else "lowest"
    keeps = f"best checkpoint: {extreme} validation {run.model.best_metric}"
    if not selects_best:
        keeps = "no best checkpoint"
    return [
        "parameters:",
        *(f"  {scope:<24}{count:>14,}" for scope, count in _parameters().items()),
        "",
        "plan:",
        *(_describe_phase(phase, run.settings) for phase in run.plan.phases),
        f"  ends after epoch {run.plan.max_epochs}; {keeps}",
    ]


def _classes(run: Run) -> list[str]:
    names, task = run.model.class_names, run.model.config.dataset.task
    if run.request.fake or not names:
        return []
    shown = [
        *names[:_CLASSES_SHOWN],
        *(["...", names[-1]] if names[_CLASSES_SHOWN + 1 :] else names[_CLASSES_SHOWN:]),
    ]
    title = {"regression": "regression targets", "multi-label": "classes, multi-label"}
    return [f"{title.get(task, 'classes')} ({len(names):,}): {', '.join(map(str, shown))}"]


def _describe_phase(phase: ResolvedPhase, settings: TrainerSettings) -> str:
    line = f"  {phase.epochs} epochs of {phase.steps_per_epoch:,} steps at batch {phase.batch_size}"
    if phase.sets_learning_rate:
        steps = phase.epochs * phase.steps_per_epoch
        first, middle, last = (
            phase.value("learning_rate", at) for at in (0, steps // 2, steps - 1)
        )
        optimizer = settings.in_phase(phase.index).optimizer
        schedule = phase.hyperparameters["learning_rate"].schedule.type
        line += (
            f"; {optimizer}, {schedule} rate: {first:.3g}, halfway {middle:.3g}, last {last:.3g}"
        )
    if phase.freeze:
        line += f"; frozen: {', '.join(phase.freeze)}"
    return line


def _parameters() -> dict[str, int]:
    """Count the trainable values in each outermost scope, without the towers' copies."""
    counts: dict[str, int] = collections.Counter()
    for variable in tf.compat.v1.trainable_variables():
        if not variable.op.name.startswith("tower"):
            counts[variable.op.name.split("/")[0]] += variable.shape.num_elements()
    return counts


def _count(data: DataLoader) -> str:
    if data.size is None:
        return "an unknown number of"
    return f"{data.size:,}" if data.size_is_exact else f"up to {data.size:,}"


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

    def end(self, state: str, best: Best | None, is_hurried: bool) -> None:
        """Send what is left, with the best score, and wait for that a limited time."""
        scores = {}
        if best and state == "finished":
            scores = {f"best_{best.stat}": best.value, "best_epoch": best.epoch_num}
        for feed in self._feeds:
            feed.end(state, scores)
        deadline = time.monotonic() + _HURRIED_SECONDS if is_hurried else math.inf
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
