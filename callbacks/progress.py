"""Measuring a run's progress, and showing it in the terminal and to `status`."""

import collections
import resource
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorpack

from launcher.callbacks.base import Callback, Monitor, TrainerContext
from launcher.callbacks.history import History
from launcher.checkpoint.records import TrainState, is_detail
from launcher.core.console import Progress, duration, log

_SLOW_INPUT_SHARE, _SLOW_INPUT_SECONDS = 0.2, 2
_NOTE_SECONDS = 0.2

_BEAT_SECONDS = 1
_BEATS_A_SPEED = 30
_SECONDS_TO_ESTIMATE = 10


class EpochStats(Callback):
    """Logs the epoch's mean of each step metric, its speed, and where its time went.

    The means leave out the steps that were skipped.

    Args:
        batch_size: The examples of a step.
        variables: The scalars to log as the epoch's last step had them, by name in stats.json.
        count_replaced: Whether to log how many unreadable examples were replaced.
    """

    state_name = "epoch_figures"

    def __init__(self, batch_size: int, variables: dict[str, str], count_replaced: bool) -> None:
        self._batch_size = batch_size
        self._variables = variables
        self._count_replaced = count_replaced
        self._sums: dict[str, float] = {}
        self._warned = False

    def get_state(self) -> Any:
        return self._sums

    def set_state(self, state: Any) -> None:
        self._sums = dict(state)

    def before_setters(self) -> tensorpack.Callback:
        """Return a callback to run ahead of those that set the variables for the next epoch."""
        return _AtLastStep(self._read_variables)

    def _read_variables(self) -> None:
        for stat, value in read_scalars(self.trainer, self._variables).items():
            self._sums.setdefault(f"last/{stat}", value)

    def _before_epoch(self) -> None:
        self._clock = time.perf_counter()

    def _after_epoch(self) -> None:
        self._read_variables()  # for an epoch that was cut short

    def _trigger_step(self) -> None:
        now = time.perf_counter()
        step = {
            "steps": 1,
            "seconds": now - self._clock,
            "waited": self.trainer.input_wait_seconds,
            "replaced": self.trainer.replaced_examples,
        }
        if self.trainer.was_skipped:
            step["skipped"] = 1
        else:
            step |= {f"mean/{name}": value for name, value in self.trainer.step_metrics.items()}
        for name, value in step.items():
            self._sums[name] = self._sums.get(name, 0) + value
        self._clock = now

    def _trigger_epoch(self) -> None:
        sums, self._sums, put = self._sums, {}, self.trainer.monitors.put_scalar
        for stat in self._variables:
            if f"last/{stat}" in sums:
                put(stat, sums[f"last/{stat}"])
        if "steps" not in sums:
            return
        for name, total in sums.items():
            if name.startswith("mean/"):
                put(name.removeprefix("mean/"), total / (sums["steps"] - sums.get("skipped", 0)))
        if self._count_replaced:
            put("replaced_images", int(sums["replaced"]))
        share = sums["waited"] / sums["seconds"]
        put("images_per_second", sums["steps"] * self._batch_size / sums["seconds"])
        put("train_seconds", sums["seconds"])
        put("evaluation_seconds", time.perf_counter() - self._clock)
        put("input_wait_share", share)
        put("peak_memory_mb", _peak_memory_mb())
        if share > _SLOW_INPUT_SHARE and sums["waited"] > _SLOW_INPUT_SECONDS and not self._warned:
            self._warned = True
            log.warning(
                "%.0f%% of the epoch was spent waiting for input. Raise trainer.num_parallel if "
                "CPUs are idle; otherwise put the data on a faster disk, or set dataset.cache.",
                100 * share,
            )


class _AtLastStep(Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def _trigger_step(self) -> None:
        if self.trainer.train_state.step_in_epoch == self.trainer.steps_per_epoch:
            self._action()


class TerminalReport(Monitor):
    """Shows a progress bar during the epoch, and a line after it. It must follow `history`.

    The statistics in `unshown` stay out of that line.
    """

    def __init__(
        self, history: History, batch_size: int, last_epoch: int, unshown: Sequence[str]
    ) -> None:
        self._unshown = unshown
        self._history, self._batch_size, self._last_epoch = history, batch_size, last_epoch
        self._bar: Progress | None = None

    def _before_epoch(self) -> None:
        title = f"epoch {self.epoch_num}/{self._last_epoch}"
        self._bar = Progress(
            title, self.trainer.steps_per_epoch, self.trainer.train_state.step_in_epoch
        )
        self._started = self._noted = time.perf_counter()
        self._first_step = self._noted_step = self.global_step

    def _trigger_step(self) -> None:
        if self._bar and (now := time.perf_counter()) - self._noted > _NOTE_SECONDS:
            speed = (self.global_step - self._first_step) * self._batch_size / (now - self._started)
            note = f"loss {self.trainer.step_metrics['loss']:.4g}, {shown_speed(speed)} images/s"
            self._bar.advance(self.global_step - self._noted_step, note)
            self._noted, self._noted_step = now, self.global_step

    def _after_epoch(self) -> None:
        if self._bar:
            self._bar.close()

    _after_train = _after_epoch

    def _trigger_epoch(self) -> None:
        row = self._history.rows[-1]
        training: list[str] = []
        validation: list[str] = []
        for name, value in headline(row).items():
            if name not in self._unshown:
                short = name.removeprefix("validation_")
                (training if short == name else validation).append(f"{short} {value:.4g}")
        if "images_per_second" in row:
            training.append(f"{shown_speed(row['images_per_second'])} images/s")
        figures = ", ".join(training) + ("; validation: " if validation else "")
        log.info(
            "epoch %d/%d: %s", self.epoch_num, self._last_epoch, figures + ", ".join(validation)
        )


def read_scalars(trainer: TrainerContext, variables: dict[str, str]) -> dict[str, float]:
    """Return the values of those scalar `variables` that exist, under their keys."""
    arrays = trainer.variables(variables.values())
    # Through text, so that it is 0.0003, and not the float32's 0.00030000001.
    return {key: float(str(arrays[name])) for key, name in variables.items() if name in arrays}


def headline(row: dict[str, Any]) -> dict[str, float]:
    """Return the main figures of a row of stats.json: no timings, intervals, classes or sizes."""
    shown = ("loss", "updates")
    return {
        name: row[name]
        for name in row
        if name in shown or (name.startswith("validation_") and not is_detail(name, row))
    }


def shown_speed(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"


def _peak_memory_mb() -> float:
    unit = 1 << 20 if sys.platform == "darwin" else 1 << 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


class _Work(NamedTuple):
    examples: int
    seconds: float  # of training alone


class Heartbeat(Callback):
    """Shows the step, the speed and the time left each second, from a thread of its own.

    It also logs the time that it expects, once the speed is known.

    Args:
        show: Publishes them.
        seconds_left: Gives the time to the run's end, from a state and the images a second.
    """

    def __init__(
        self,
        show: Callable[[dict[str, Any]], None],
        seconds_left: Callable[[TrainState, float], float],
    ) -> None:
        self._show, self._seconds_left = show, seconds_left
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._work: _Work | None = None
        self._has_estimated = False
        self._samples: collections.deque[_Work] = collections.deque(maxlen=_BEATS_A_SPEED)

    def _before_train(self) -> None:
        self._thread.start()

    def _before_epoch(self) -> None:
        self._clock = time.perf_counter()

    def _trigger_step(self) -> None:
        now, examples = time.perf_counter(), self.trainer.train_state.examples
        if self._work:
            self._work = _Work(examples, self._work.seconds + now - self._clock)
        else:  # the first step also compiles the graph, so the speed counts from its end
            self._samples.append(_Work(examples, 0.0))
            self._work = self._first = self._samples[0]
        if self._work.seconds > _SECONDS_TO_ESTIMATE and not self._has_estimated:
            self._has_estimated = True
            speed = (examples - self._first.examples) / self._work.seconds
            left = self._seconds_left(self.trainer.train_state, speed)
            log.info("At %s images/s, about %s is left.", shown_speed(speed), duration(left))
        self._clock = now

    def _after_train(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()

    def _beat(self) -> None:
        while not self._is_over.wait(_BEAT_SECONDS):
            state, speed = self.trainer.train_state, self._speed()
            self._show(
                {
                    "time": time.time(),
                    "global_step": state.global_step,
                    "epochs": state.epochs,
                    "images_per_second": speed,
                    "seconds_left": speed and round(self._seconds_left(state, speed), 1),
                }
            )

    def _speed(self) -> float | None:
        if not (last := self._work) or not last.seconds:
            return None
        if last != self._samples[-1]:
            self._samples.append(last)
        first = self._samples[0]
        return (last.examples - first.examples) / (last.seconds - first.seconds)


class StepCurves(Callback):
    """Logs one step's figures at an interval. It must run ahead of the hyperparameters' setters.

    Args:
        history: Takes the points.
        every: The interval, in steps.
        batch_size: The examples of a step.
        variables: The scalar variables to log too, by the names of their curves.
    """

    def __init__(
        self, history: History, every: int, batch_size: int, variables: dict[str, str]
    ) -> None:
        self._history, self._every = history, every
        self._batch_size, self._variables = batch_size, variables
        self._steps, self._seconds = 0, 0.0  # of training since the last point

    def _before_epoch(self) -> None:
        self._clock = time.perf_counter()

    def _trigger_step(self) -> None:
        now, trainer = time.perf_counter(), self.trainer
        self._steps, self._seconds = self._steps + 1, self._seconds + now - self._clock
        self._clock = now
        if self.global_step % self._every == 0:
            measured = {
                "gradient_norm": trainer.gradient_norm,
                "images_per_second": self._steps * self._batch_size / self._seconds,
            }
            scalars = read_scalars(trainer, self._variables)
            self._history.add_step_values(scalars | measured | trainer.step_metrics)
            self._steps, self._seconds = 0, 0.0
