"""Callbacks that steer training: hyperparameters as functions of the step, and early stopping."""

import math
from collections.abc import Callable
from typing import Any

import tensorpack

from launcher.callbacks.base import Callback
from launcher.callbacks.savers import current_stat
from launcher.core.console import log
from launcher.core.errors import InputError


class ScheduledHyperParamSetter(Callback, tensorpack.ScheduledHyperParamSetter):
    """Sets a variable before each step, from the step alone, so a resumed run needs no history.

    Args:
        variable_name: The scalar variable to set.
        value_at: Gives the value for the number of steps done in the phase, or None to leave it.
    """

    def __init__(self, variable_name: str, value_at: Callable[[int], float | None]) -> None:
        super().__init__(variable_name, [], step_based=True)
        self._value_at = value_at
        self._value: float | None = None

    def _setup_graph(self) -> None:
        try:
            super()._setup_graph()
        except ValueError:
            raise InputError(
                "model.learning_rate and trainer.schedule need the model's optimizer() to make a "
                "variable called learning_rate. Add it, or leave those keys out or null."
            ) from None

    def _get_value_to_set(self) -> float | None:
        state, steps = self.trainer.train_state, self.trainer.steps_per_epoch
        # After an epoch's last step the value stays, so the epoch reports what it used.
        value = self._value_at(state.epochs_in_phase * steps + min(state.step_in_epoch, steps - 1))
        is_new, self._value = value != self._value, value
        return value if is_new else None

    def _before_train(self) -> None:
        self.trigger()

    def _before_epoch(self) -> None:
        self.trigger()

    def _trigger_step(self) -> None:
        self.trigger()


class EarlyStopping(Callback):
    """Ends the phase when a statistic has stopped improving.

    Args:
        stat: The statistic's name in stats.json.
        maximise: Whether higher is better.
        patience: The number of evaluations in a row without improvement that ends the phase.
        min_delta: The least change that counts as an improvement.
    """

    _chief_only = False
    state_name = "early_stopping"

    def __init__(self, stat: str, maximise: bool, patience: int, min_delta: float) -> None:
        self._stat = stat
        self._sign = -1 if maximise else 1
        self._patience = patience
        self._min_delta = min_delta
        self._state: dict[str, Any] = {"phase": None}

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        self._state = dict(state)

    def _setup_graph(self) -> None:
        if not self.trainer.selects_best:
            raise InputError(
                "trainer.early_stopping needs a metric that ranks the checkpoints, and this model "
                "has none. Remove it, or give the model one, such as model.fid or a best_metric."
            )

    def _trigger(self) -> None:
        value, phase = current_stat(self.trainer, self._stat), self.trainer.train_state.phase
        if value is None:
            return
        if self._state["phase"] != phase:
            self._state = {"phase": phase, "best": None, "waited": 0}
        best = self._state["best"]
        if math.isfinite(value) and (best is None or self._sign * (best - value) > self._min_delta):
            self._state |= {"best": value, "waited": 0}
            return
        self._state["waited"] += 1
        if self._state["waited"] >= self._patience:
            log.info(
                "Stopping early: %s has not improved in %d evaluations.", self._stat, self._patience
            )
            self.trainer.train_state.stopped_early = True
