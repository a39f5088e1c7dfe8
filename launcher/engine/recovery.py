"""Going on after a step that was not finite, or that ran out of memory.

Each way commits its decision, and gives the snapshot from which the phase is built again.
"""

import math
import re

from tensorpack import HyperParamSetter, TrainConfig

from launcher.callbacks.base import take_snapshot, unwrapped
from launcher.callbacks.savers import ModelSaver
from launcher.callbacks.schedules import ScheduledHyperParamSetter
from launcher.checkpoint.records import CheckpointState, Snapshot
from launcher.core.console import log
from launcher.core.errors import Diverged, Failure, InputError
from launcher.engine.graph.session import model_shapes
from launcher.engine.resume import rolled_back, shared_snapshot
from launcher.engine.run import Run
from launcher.engine.trainers.base import (
    NeedsRollback,
    NeedsSmallerBatches,
    NotFinite,
    ResumableTrainer,
)

_MOST_NAMED = 8  # examples, on the terminal
_OF_BATCH_NORM = re.compile(r"(moving_variance|variance/EMA)$")


def train_or_recover(run: Run, trainer: ResumableTrainer, config: TrainConfig) -> Snapshot:
    """Train until the phase ends or must be built again, and return the snapshot to go on from."""
    try:
        return trainer.train_phase(config, run.request.until_epoch or math.inf)
    except NeedsRollback as cause:
        return _roll_back(run, trainer, cause)
    except NeedsSmallerBatches as cause:
        return _split_batches(run, trainer, cause)
    except NotFinite as cause:
        raise with_examples(run, trainer, cause) from None


def with_examples(run: Run, trainer: ResumableTrainer, cause: NotFinite) -> NotFinite:
    """Return `cause` with the names of the batch's examples, and the cure."""
    names = run.train.names_at(trainer.train_state.examples, trainer.phase.batch_size)
    log.debug("The examples of the batch: %s", ", ".join(names))
    at_fault = [names[place] for place in cause.places]
    is_some = 0 < len(at_fault) < len(names)
    shown = at_fault if is_some else names
    more = f", and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    lines = [
        f"{cause} No checkpoint was touched.",
        cause.cause,
        f"The examples {'at fault' if is_some else 'of the batch'}: "
        f"{', '.join(shown[:_MOST_NAMED])}{more}",
        "Mend that, lower model.learning_rate, or set trainer.clip_norm or trainer.on_non_finite. "
        "Then resume with --allow-changes.",
    ]
    return NotFinite("\n".join(filter(None, lines)))


def check_rollback(trainer: ResumableTrainer, config: TrainConfig) -> None:
    """Refuse `on_non_finite: rollback` where the launcher does not set the learning rate."""
    settings = trainer.model.config.trainer
    if settings.on_non_finite != "rollback" or settings.rollback_factor == 1:
        return
    setters = [
        callback
        for callback in unwrapped(config.callbacks)
        if isinstance(callback, HyperParamSetter)
        and callback.param.readable_name == "learning_rate"
    ]
    is_ours = [isinstance(setter, ScheduledHyperParamSetter) for setter in setters]
    if not (is_ours and all(is_ours) and trainer.step.follows_the_rate):
        raise InputError(
            "trainer.on_non_finite rollback lowers the learning rate, but the model's own "
            "optimiser or callback sets it. Let model.learning_rate set it, set "
            "trainer.rollback_factor to 1, or choose skip."
        )


def _roll_back(run: Run, trainer: ResumableTrainer, cause: NeedsRollback) -> Snapshot:
    settings, decisions, hosts = run.settings, run.decisions, run.hosts
    if cause.step is not None:
        if decisions.rollbacks >= settings.max_rollbacks:
            raise Diverged(
                f"{cause} The run has already gone back {decisions.rollbacks} times. Raise "
                "trainer.max_rollbacks, or lower model.learning_rate and resume with "
                "--allow-changes."
            )
        decisions.rollbacks += 1
        decisions.rolled_back_from.append(cause.step)
        decisions.rate_factor *= settings.rollback_factor
        decisions.suspects = []
    now, target = take_snapshot(trainer).state, Snapshot({}, CheckpointState())
    run.store.confirm_first_step()
    with hosts.propagate_errors():
        if hosts.is_chief:
            first_step = now.decisions.epoch_start or 0
            arrays, then = run.store.checkpoint_from(first_step)
            if then.step != first_step:
                log.warning("The checkpoint of step %d is damaged or gone.", first_step)
            run.store.roll_back(target := Snapshot(arrays, rolled_back(then, now)))
    target = shared_snapshot(target, hosts)
    log.warning(
        "%s The run goes back to step %d, at %g times the scheduled learning rate.",
        cause,
        target.state.step,
        decisions.rate_factor,
    )
    return target


def _split_batches(run: Run, trainer: ResumableTrainer, cause: NeedsSmallerBatches) -> Snapshot:
    phase = trainer.phase
    before = run.layout(phase)
    if before.microbatch_size == 1:
        raise Failure(
            f"{cause} A tower takes only one example at a time already. Set trainer.recompute, or "
            "use a smaller model or smaller images."
        )
    run.decisions.accumulation_steps = 2 * before.accumulation_steps
    run.decisions.accumulation_phase = phase.index
    layout = run.layout(phase)
    try:
        run.model.check_batch(layout.batch_size, layout.microbatch_size)
    except InputError as error:
        raise Failure(f"{cause} The batch cannot be split further: {error}") from error
    effect = ""
    if any(map(_OF_BATCH_NORM.search, model_shapes())):
        effect = (
            f" BatchNorm now sees {layout.microbatch_size} examples of a tower at a time, not "
            f"{before.microbatch_size}, which changes the result."
        )
    log.warning(
        "%s Each batch is now taken in %d parts.%s", cause, layout.accumulation_steps, effect
    )
    next(found for found in trainer.callbacks if isinstance(found, ModelSaver)).save_now()
    return take_snapshot(trainer)
