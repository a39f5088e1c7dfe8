"""Tensorpack's savers, made to commit the weights together with all other state."""

import dataclasses
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import tensorpack

from launcher.callbacks.base import Callback, TrainerContext, WritesFiles, take_snapshot
from launcher.checkpoint.records import Best, CheckpointState, Snapshot, TrainState
from launcher.checkpoint.store import RunStore
from launcher.core.arrays import Weights, first_not_finite
from launcher.core.console import log
from launcher.core.errors import Diverged, InputError

# An evaluation waits for a save that takes at most this fraction of the unsaved steps' time.
_WAITING_FRACTION = 0.1
_TIE_BREAKER = "validation_loss"
_SHARE_FOR_SAVING = 0.01  # of the time
_SHARE_FOR_WRITING = 0.25  # of the time, in which the disk or the network is busy
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 15, 600  # seconds


def automatic_interval(cost: float, duration: float) -> float:
    """Return the seconds between saves.

    Args:
        cost: The seconds that the last save took from training: its stall and its CPU time.
        duration: The seconds until it was safe, most of which training does not wait for.
    """
    allowed = max(cost / _SHARE_FOR_SAVING, duration / _SHARE_FOR_WRITING)
    return min(max(allowed, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)


class ModelSaver(Callback, tensorpack.ModelSaver):
    """Commits snapshots to a store in the background, so training waits only for a copy in memory.

    It saves after each epoch, before an evaluation, on a stop, and at the given intervals.

    Args:
        store: Where the snapshots go.
        on_commit: Is given the state of each, once it is safe there.
        every_steps: Also save whenever the step is a multiple of this.
        every_seconds: Also save when the last save is this old, or as `automatic_interval` says.
        constants: Arrays that every checkpoint holds beside the variables.
        save_first: Whether to save before the first step.
        may_roll_back: Whether weights that are not finite are just left unsaved, and end no run.
    """

    def __init__(
        self,
        store: RunStore,
        on_commit: Callable[[CheckpointState], None],
        every_steps: int | None = None,
        every_seconds: float | Literal["auto"] | None = None,
        constants: Weights | None = None,
        save_first: bool = False,
        may_roll_back: bool = False,
    ) -> None:
        self._store, self._on_commit = store, on_commit
        self._every_steps = every_steps
        self._every_seconds = every_seconds
        self._constants = dict(constants or {})
        self._save_first, self._may_roll_back = save_first, may_roll_back
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future | None = None
        self._saved: TrainState | None = None
        self._saved_at = time.monotonic()
        self._seconds_a_save = self._cost_of_a_save = 0.0
        self._has_stepped = self._has_evaluated = False

    def save(self) -> None:
        """Start writing a snapshot, unless nothing has happened since the last one."""
        if self.trainer.train_state != self._saved:
            self._start_saving()

    def save_now(self) -> None:
        """Commit a snapshot, even of a step that is saved already, and wait for that."""
        self._start_saving()
        self.wait()

    def _start_saving(self) -> None:
        self.wait()
        started = time.monotonic()
        arrays, state = take_snapshot(self.trainer)
        if self._may_roll_back and first_not_finite(arrays):
            return
        files: dict[str, bytes] = {}
        for callback in self.trainer.callbacks:
            if isinstance(callback, WritesFiles):
                files |= callback.take_files()
        snapshot = Snapshot({**arrays, **self._constants}, state)
        self._writing = self._writer.submit(self._write, snapshot, files, started)
        self._mark_as_saved()

    def wait(self) -> None:
        """Wait until the last snapshot is committed, and raise what kept it from being so."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _setup_graph(self) -> None:
        """Add no ops. The stock class adds a `tf.train.Saver`, which blocks training to write."""

    def _before_train(self) -> None:
        if self._save_first:
            self.save()
        self._mark_as_saved()

    def _trigger_step(self) -> None:
        if not self._has_stepped:
            self.wait()
            self._store.confirm_first_step()
            self._has_stepped = True
        elif self._writing and self._writing.done():
            self.wait()
        self._store.check()
        state = self.trainer.train_state
        if state.stopped_early or state.step_in_epoch == self.trainer.steps_per_epoch:
            if self.trainer.evaluation_is_due():
                self._save_before_evaluation()
            return
        by_steps = self._every_steps and state.global_step % self._every_steps == 0
        if by_steps or time.monotonic() - self._saved_at >= self._interval():
            self.save()

    def _interval(self) -> float:
        if self._every_seconds != "auto":
            return self._every_seconds or math.inf
        if self._writing:  # Its cost is not known yet, and another save would wait for it.
            return _LONGEST_INTERVAL
        return automatic_interval(self._cost_of_a_save, self._seconds_a_save)

    def _trigger(self) -> None:
        self.save()

    def _after_train(self) -> None:
        if self.trainer.stopped_between_steps and self._saved:
            self.save()
        self.wait()

    def _save_before_evaluation(self) -> None:
        """Save the steps that a crash in evaluation would lose, unless redoing them is cheaper.

        It waits for the disk where that costs little, and at a start's first evaluation, which may
        be killed for its memory every time.
        """
        at_risk = time.monotonic() - self._saved_at
        if not self._has_evaluated or at_risk > self._seconds_a_save:
            self.save()
        if not self._has_evaluated or at_risk * _WAITING_FRACTION > self._seconds_a_save:
            self.wait()
        self._has_evaluated = True

    def _mark_as_saved(self) -> None:
        self._saved = dataclasses.replace(self.trainer.train_state)
        self._saved_at = time.monotonic()

    def _write(self, snapshot: Snapshot, files: dict[str, bytes], started: float) -> None:
        step, stall, cpu_time = snapshot.state.step, time.monotonic() - started, time.thread_time()
        if name := first_not_finite(snapshot.arrays):
            raise Diverged(
                f"{name} is not finite at step {step}, so it was not saved. Lower the learning "
                "rate, or find a gradient at fault with the command debug."
            )
        self._store.commit(snapshot, files)
        self._on_commit(snapshot.state)
        self._seconds_a_save = time.monotonic() - started
        self._cost_of_a_save = stall + time.thread_time() - cpu_time
        log.debug("Saved step %d", step)


class MinSaver(Callback, tensorpack.MinSaver):
    """Records the lowest finite value that a statistic has had in the whole run.

    A tie goes to the lower validation loss, and then to the later step. The record is part of every
    snapshot. A store keeps a copy of the snapshot that set it.

    Args:
        monitor_stat: The statistic's name in stats.json.
        rows: The run's rows of stats.json, which grow as it trains.
        expected: Whether an evaluation that does not log the statistic is an error.
    """

    state_name = "best"
    reverse = False

    def __init__(self, monitor_stat: str, rows: list[dict[str, Any]], expected: bool) -> None:
        self.monitor_stat = monitor_stat
        self.filename = f"{'max' if self.reverse else 'min'}-{monitor_stat.replace('/', '-')}"
        self.best: tuple[int, float] | None = None  # the step and the value, as in tensorpack
        self._rows, self._expected = rows, expected
        self._record: Best | None = None

    def get_state(self) -> Any:
        return self._record and self._record.stored()

    def set_state(self, state: Any) -> None:
        record = state and Best.model_validate(state)
        if record and record.name == self.filename and self.trainer.selects_best:
            self._record, self.best = record, (record.global_step, record.value)

    def _before_train(self) -> None:
        if self._expected and not self.trainer.selects_best:
            log.info("No validation score selects a best checkpoint, so eval uses the newest.")

    def _trigger(self) -> None:
        trainer = self.trainer
        if not trainer.selects_best:
            return
        value = current_stat(trainer, self.monitor_stat)
        if value is None and self._expected and trainer.evaluation_is_due():
            raise InputError(
                f"The evaluation gave no {self.monitor_stat}, so there is no best checkpoint. Set "
                "the model's best_metric to one of its scores, and resume with --allow-changes."
            )
        if value is None or not math.isfinite(value):
            return
        if self.best:
            step, best = self.best
            row = next((row for row in self._rows if row["global_step"] == step), {})
            loss = current_stat(trainer, _TIE_BREAKER)
            if self._rank(value, loss) > self._rank(best, row.get(_TIE_BREAKER)):
                return
        self.best = trainer.global_step, value
        self._save()

    def stands_for_the_run(self) -> bool:
        """Return whether this step is the best so far or, in a run without a best, the last."""
        if self.best:
            return self.best[0] == self.global_step
        return self.epoch_num == self.trainer.max_epoch

    def _rank(self, value: float, loss: float | None) -> tuple[float, float]:
        """Return a key that is lower for the better checkpoint."""
        loss = loss if loss is not None and math.isfinite(loss) else math.inf
        return -value if self.reverse else value, loss

    def _save(self) -> None:
        assert self.best
        self._record = Best(
            name=self.filename,
            stat=self.monitor_stat,
            value=self.best[1],
            global_step=self.best[0],
            epoch_num=self.trainer.epoch_num,
        )


class MaxSaver(MinSaver, tensorpack.MaxSaver):
    """Records the highest finite value of a statistic, as `MinSaver` does the lowest."""

    reverse = True


def current_stat(trainer: TrainerContext, name: str) -> float | None:
    """Return the scalar that was logged under `name` at this very step, or None."""
    history = trainer.monitors.get_history(name)
    return history[-1][1] if history and history[-1][0] == trainer.global_step else None
