"""A run from start to end."""

import contextlib
import gc
import math
import random
from collections.abc import Iterator

import tensorflow as tf
from tensorpack import TrainConfig

from launcher.assembly.request import Request
from launcher.callbacks.inference_runner import out_of_memory_in_evaluation
from launcher.callbacks.notifications import Webhook
from launcher.checkpoint.records import CheckpointState, Row, Snapshot
from launcher.checkpoint.store import RunStore
from launcher.compat.tensorflow_internals import determinism_is_on, seeded_random_ops
from launcher.compat.tensorpack_internals import logger_dir
from launcher.core.arrays import derive_seed
from launcher.core.console import log
from launcher.distributed import determinism
from launcher.engine.open_run import open_run
from launcher.engine.outcome import Outcome, header, size_and_plan
from launcher.engine.plan import ResolvedPhase
from launcher.engine.recovery import check_rollback, train_or_recover, with_examples
from launcher.engine.run import Run
from launcher.engine.train_config import build_train_config
from launcher.engine.trainers.base import (
    NeedsRollback,
    NeedsSmallerBatches,
    NotFinite,
    ResumableTrainer,
)
from launcher.models.base.source import is_built_in


def train(name: str, request: Request, store: RunStore) -> list[Row]:
    """Train the experiment `name`, or resume it, until the run is finished.

    Returns the rows of stats.json. Raises `InputError`, `Failure`, or `Stopped` after saving.
    """
    with contextlib.ExitStack() as held:
        held.enter_context(store.claim(lock=not request.dry_run))
        outcome = held.enter_context(Outcome(name, request, store))
        held.enter_context(determinism.explained())

        run = open_run(name, request, store, held)
        if request.dry_run:
            _dry_run(run)
            return run.rows

        outcome.watch(run)
        if run.next_phase():
            run.start_loading(held)
        elif run.is_new_fork:
            _keep_finished_fork(run)
        while phase := run.next_phase():
            with built_trainer(run, phase, outcome.webhook) as (train_config, trainer):
                trainer.restore(train_config, run.latest.state)
                run.latest = Snapshot({}, run.latest.state)  # The session holds the arrays now.
                _check_evaluation(run, trainer)
                outcome.begin_phase(run)
                run.continue_from(train_or_recover(run, trainer, train_config))
            del train_config, trainer  # so that the next phase's graph can take their memory
            if run.train_state.epochs >= (request.until_epoch or math.inf):
                break

        outcome.end(run)
        return run.rows


@contextlib.contextmanager
def built_trainer(
    run: Run, phase: ResolvedPhase, webhook: Webhook | None = None
) -> Iterator[tuple[TrainConfig, ResumableTrainer]]:
    """Move `run` to `phase`, and yield its TrainConfig and its trainer, whose graph is built.

    Each phase has a graph of its own, with static shapes and no gradients for what is frozen.
    """
    run.train_state = run.latest.state.cursor.in_phase(phase.index)
    if phase.index or not run.latest.state.is_empty:
        gc.collect()  # the graph that came before
    with tf.Graph().as_default(), logger_dir(run.store.workspace), _seeded(run):
        train_config = build_train_config(run, phase, webhook or Webhook("", enabled=False))
        kind = run.trainer.trainer_class
        with kind(run.model, phase, run.hosts, run.train_state, run.decisions) as trainer:
            trainer.build(train_config)
            check_rollback(trainer, train_config)
            yield train_config, trainer


def _dry_run(run: Run) -> None:
    """Build each phase that is left, take one step and evaluate one batch, and print the plan."""
    current = run.next_phase() or run.plan.phases[-1]
    check_graphs(run, run.plan.phases[current.index + 1 :])
    with built_trainer(run, current) as (train_config, trainer):
        trainer.restore(train_config, CheckpointState())
        lines = [*header(run), "", *size_and_plan(run, trainer.selects_best)]
        train_config.data.reset_state()
        try:
            trainer.run_step()
        except (NeedsRollback, NeedsSmallerBatches) as cause:
            log.warning("%s The run would try to recover.", cause)
        except NotFinite as cause:
            raise with_examples(run, trainer, cause) from None
        if run.val:
            outputs = run.val.outputs(trainer.evaluation_weights(), _evaluated_outputs(run))
            with out_of_memory_in_evaluation(), contextlib.closing(outputs):
                next(outputs, None)
    verdict = "The config, the data and the graph are in order. Nothing was written."
    print("\n".join([*lines, "", verdict]))


def _keep_finished_fork(run: Run) -> None:
    """Write a fork that has no step left to take, so that a larger max_epochs can extend it."""
    check_graphs(run, run.plan.phases[-1:])
    with run.hosts.propagate_errors():
        run.store.begin(run.launch)
        run.store.confirm_first_step()


def check_graphs(run: Run, phases: list[ResolvedPhase]) -> bool:
    """Build the graph of each phase, and check that the weights that it starts from fit.

    Returns whether a validation score ranks the run's checkpoints.
    """
    is_ranked = run.val is not None
    for phase in phases:
        with built_trainer(run, phase) as (train_config, trainer):
            train_config.session_init.first_values()
            is_ranked &= trainer.selects_best
    return is_ranked


def _check_evaluation(run: Run, trainer: ResumableTrainer) -> None:
    """Build evaluation's graph now, so that a mistake in it costs no epoch.

    A built-in model on a CPU is known to be right, and takes its first step sooner without this.
    """
    if run.val and (run.model.devices.gpus or not is_built_in(type(run.model))):
        with run.hosts.propagate_errors():
            run.val.predictor(trainer.evaluation_weights(), _evaluated_outputs(run)).close()


def _evaluated_outputs(run: Run) -> list[str]:
    metrics = run.model.metrics()
    return [name.removesuffix(":0") for metric in metrics for name in metric.get_fetches()]


@contextlib.contextmanager
def _seeded(run: Run) -> Iterator[None]:
    """Seed Python's generator, from which Keras's initialisers draw, and the graph's random ops.

    Op determinism demands the latter. Nearly all such ops are then replaced by stateless ones. The
    rest must not repeat on another host, or after a resume.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(run.settings.seed)
        if determinism_is_on():
            step = run.train_state.global_step
            seed = derive_seed("graph", run.settings.seed, run.hosts.rank, step)
            stack.enter_context(seeded_random_ops(seed))
        yield
