"""Saving the launcher's own decisions with the weights, and counting them in stats.json."""

import dataclasses
from typing import Any

from launcher.callbacks.context import Callback
from launcher.checkpoint.records import DECISIONS, Decisions


class RecoveryRecord(Callback):
    """Puts `decisions` into each checkpoint, and logs what the epoch needed.

    Args:
        decisions: The run's, which it has already restored.
        policy: The value of trainer.on_non_finite.
        accumulation_steps: The number to log, if the launcher chooses it.
    """

    _chief_only = False
    state_name = DECISIONS

    def __init__(self, decisions: Decisions, policy: str, accumulation_steps: int | None) -> None:
        self._decisions, self._policy = decisions, policy
        self._accumulation_steps = accumulation_steps

    def get_state(self) -> Any:
        state = self.trainer.train_state
        start = None
        if self._policy == "rollback":
            start = max(state.global_step - state.step_in_epoch, self._decisions.epoch_start or 0)
        return dataclasses.asdict(self._decisions) | {"epoch_start": start}

    def set_state(self, state: Any) -> None:
        pass

    def _before_train(self) -> None:
        # Under another policy, which checkpoints of the epoch are left depends on their cadence.
        if self._policy == "rollback" and self._decisions.epoch_start is None:
            self._decisions.epoch_start = self.trainer.train_state.global_step

    def _trigger_epoch(self) -> None:
        decisions, put = self._decisions, self.trainer.monitors.put_scalar
        if self._policy != "fail" or decisions.skipped_in_epoch or decisions.rolled_back_from:
            put("skipped_steps", decisions.skipped_in_epoch)
            put("rollbacks", len(decisions.rolled_back_from))
        if self._accumulation_steps:
            put("accumulation_steps", self._accumulation_steps)
        decisions.skipped_in_epoch, decisions.rolled_back_from, decisions.bad_batches = 0, [], []
