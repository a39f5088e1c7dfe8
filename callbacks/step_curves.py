"""The curves that grow during an epoch."""

import time

from launcher.callbacks.context import Callback
from launcher.callbacks.history import History
from launcher.callbacks.progress import read_scalars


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
