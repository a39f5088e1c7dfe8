"""What the launcher's callbacks see of the trainer."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import tensorpack

from launcher.checkpoint.records import TrainState
from launcher.core.arrays import Array, Weights
from launcher.distributed.hosts import Hosts


class TrainerContext(Protocol):
    """A trainer, as `self.trainer` of a callback.

    The hooks run in this order:

        before_train
        for each epoch:
            before_epoch
            trigger_step, after each step
            after_epoch
            trigger_epoch, which by default calls trigger
        after_train

    A resumed run enters its first epoch at the step where it stopped.
    """

    # As in tensorpack
    global_step: int
    epoch_num: int
    steps_per_epoch: int
    monitors: tensorpack.Monitors

    hosts: Hosts
    train_state: TrainState
    callbacks: Sequence[tensorpack.Callback]
    selects_best: bool  # false if no metric sees what the model is trained for
    stopped_between_steps: bool  # true in after_train if the run was interrupted, and can be saved

    # About the last step
    step_metrics: dict[str, float]  # the loss, and what the model tracks
    gradient_norm: float  # over all trained variables, before clipping
    was_skipped: bool  # whether it changed nothing, because it was not finite
    replaced_examples: int  # that stood in for unreadable ones
    input_wait_seconds: float

    def evaluation_is_due(self) -> bool:
        """Tell whether the current epoch ends with an evaluation."""

    def variables(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        """Copy the saved variables that have these names, or all of them."""

    def assign(self, values: Weights) -> None:
        """Give variables new values, by name, on every tower."""

    def evaluation_weights(self, from_chief: bool = False) -> Weights:
        """Give the weights that `eval` would load. With `from_chief`, all hosts must call it."""


class Callback(tensorpack.Callback):
    """A tensorpack callback whose `trainer` is typed."""

    trainer: TrainerContext


class Monitor(tensorpack.MonitorBase):
    """A tensorpack monitor whose `trainer` is typed. It runs on the chief, after all callbacks."""

    _chief_only = True
    trainer: TrainerContext
