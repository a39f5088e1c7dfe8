"""Deciding what follows a step that is not finite, or that runs out of memory."""

import contextlib
import math
from collections.abc import Iterator
from typing import Protocol

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.utils.naming import MOVING_SUMMARY_OPS_KEY

from launcher.callbacks.base import TrainerContext
from launcher.callbacks.inference_runner import OUT_OF_MEMORY
from launcher.checkpoint.records import Decisions
from launcher.config.trainer import TrainerSettings
from launcher.core.arrays import Weights, first_not_finite
from launcher.core.console import log
from launcher.core.errors import Failure
from launcher.distributed.determinism import needed_ops
from launcher.engine.graph.step import Step, written_by

_CALLING_FUNCTIONS = ("If", "While", "Case", "StatefulPartitionedCall")


class NeedsRollback(Failure):
    """The run must go back to the start of its epoch, because of `step`.

    Without a step, it goes back to undo the rollbacks that a bad batch has caused.
    """

    def __init__(self, problem: str, step: int | None = None) -> None:
        super().__init__(problem)
        self.step = step


class NeedsSmallerBatches(Failure):
    """A step ran out of memory. The variables are as they were before it."""


class Guarded(TrainerContext, Protocol):
    step: Step
    sess: tfv1.Session


class StepGuard:
    """Applies trainer.on_non_finite and `accumulation_steps: auto` to a trainer's steps.

    It sees only reduced values, so all hosts decide alike. Make it when the step's graph is built.
    """

    def __init__(self, trainer: Guarded, settings: TrainerSettings, decisions: Decisions) -> None:
        self._trainer, self._settings, self._decisions = trainer, settings, decisions
        may_undo = settings.on_non_finite != "fail" or settings.accumulation_steps == "auto"
        self._changed_early = _changed_before_the_update(trainer.step) if may_undo else []
        self._before: Weights = {}

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Mark the work of one step. Raises `NeedsSmallerBatches` if those could help."""
        trainer = self._trainer
        if self._changed_early:
            self._before = trainer.variables(self._changed_early)
        try:
            yield
        except OUT_OF_MEMORY as error:
            last_update = trainer.step.last_update
            if last_update is None or trainer.sess.run(last_update) == self._number:
                raise
            log.debug("%s", error)
            self._undo()
            raise NeedsSmallerBatches(f"Out of memory at step {self._number}.") from None

    def skip_or_raise(self) -> None:
        """Count the step that was not finite as skipped, or raise `Failure` or `NeedsRollback`."""
        settings, decisions, problem = self._settings, self._decisions, self._problem()
        if settings.on_non_finite == "fail":
            raise Failure(
                f"{problem} No checkpoint was touched. Lower model.learning_rate, or set "
                "trainer.clip_norm or trainer.on_non_finite, and resume with --allow-changes."
            )
        if settings.on_non_finite == "rollback":
            if self._number not in decisions.rolled_back_from:
                raise NeedsRollback(problem, self._number)
            if self._number not in decisions.bad_batches:
                decisions.suspects.append(self._number)
        if decisions.skipped_steps >= settings.max_skipped_steps:
            raise Failure(
                f"{problem} The run has already skipped {decisions.skipped_steps} updates. Raise "
                "trainer.max_skipped_steps, or lower model.learning_rate and resume with "
                "--allow-changes."
            )
        decisions.skipped_steps += 1
        decisions.skipped_in_epoch += 1
        self._undo()
        log.warning("%s Its update is skipped.", problem)

    def clear_suspects(self) -> None:
        """Note that the weights are sound, so a step that failed at two rates had a bad batch.

        Raises `NeedsRollback` if the epoch has run at a rate that was lowered for such a batch.
        """
        decisions = self._decisions
        if not decisions.suspects:
            return
        steps = ", ".join(map(str, decisions.suspects))
        decisions.bad_batches += decisions.suspects
        decisions.rollbacks -= len(decisions.suspects)
        factor = self._settings.rollback_factor ** len(decisions.suspects)
        decisions.rate_factor /= factor
        decisions.suspects = []
        if factor != 1:
            raise NeedsRollback(f"The batch of step {steps} is at fault, and not the rate.")

    def check_weights(self) -> None:
        """At an epoch's end, raise `NeedsRollback` if a weight has overflowed."""
        if self._settings.on_non_finite != "rollback":
            return
        trainer = self._trainer
        names = trainer.hosts.gather_json(first_not_finite(trainer.variables()))
        if name := next(filter(None, names), None):
            step = trainer.train_state.global_step
            raise NeedsRollback(f"{name} is not finite at step {step}.", step)
        self.clear_suspects()

    @property
    def _number(self) -> int:
        return self._trainer.train_state.global_step + 1

    def _problem(self) -> str:
        loss, norm = self._trainer.step_metrics["loss"], self._trainer.gradient_norm
        if not math.isfinite(loss):
            return f"The loss is {loss} at step {self._number}."
        if not math.isfinite(norm):
            return f"The gradient's norm is {norm} at step {self._number}."
        return f"A statistic, such as BatchNorm's, is not finite at step {self._number}."

    def _undo(self) -> None:
        if self._before:
            self._trainer.assign(self._before)


def _changed_before_the_update(step: Step) -> list[str]:
    """Name the variables that a stock BatchNorm, a moving summary or a user's op may assign to."""
    averages = [
        getattr(found, "op", found) for found in tfv1.get_collection(MOVING_SUMMARY_OPS_KEY)
    ]
    ops = needed_ops([*step.ends_of_the_towers, *averages])
    passed_on = {
        tensor.op.name
        for op in ops
        if op.type in _CALLING_FUNCTIONS
        for tensor in op.inputs
        if tensor.dtype == tf.resource
    }
    trainable = {variable.op.name for variable in tfv1.trainable_variables()}
    return sorted(written_by(ops) | (passed_on - trainable))
