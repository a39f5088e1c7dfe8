"""--dry-run: every check that a start makes, with nothing written."""

import contextlib
import itertools
from collections.abc import Iterator

from tensorpack import TrainConfig

from launcher.callbacks.notifications import Webhook
from launcher.callbacks.out_of_memory import out_of_memory_in_evaluation
from launcher.checkpoint.store import RunStore
from launcher.core.console import log
from launcher.engine.description import header, size_and_plan
from launcher.engine.job import Job
from launcher.engine.plan import ResolvedPhase
from launcher.engine.recovery import check_rollback
from launcher.engine.run import Run, phase_graph
from launcher.engine.train_config import build_train_config
from launcher.engine.trainers.base import ResumableTrainer
from launcher.engine.trainers.guard import NeedsRollback, NeedsSmallerBatches
from launcher.models.base.source import is_built_in


def dry_run(run: Run, store: RunStore) -> None:
    """Build each phase that is left, take one step and evaluate one batch, and print the plan."""
    phases = run.job.plan.phases
    current = run.job.plan.next_phase(run.train_state) or phases[-1]
    check_graphs(run, store, phases[current.index + 1 :])
    with built_phase(run, store, current) as (train_config, trainer):
        trainer.restore(train_config, {})
        lines = [*header(run), "", *size_and_plan(run.job, trainer.selects_best)]
        train_config.data.reset_state()
        try:
            trainer.run_step()
        except (NeedsRollback, NeedsSmallerBatches) as cause:
            log.warning("%s The run would try to recover.", cause)
        if validation := run.job.val:
            names = _evaluated_outputs(run.job)
            with out_of_memory_in_evaluation():
                list(itertools.islice(validation.outputs(trainer.evaluation_weights(), names), 1))
    verdict = "The config, the data and the graph are in order. Nothing was written."
    print("\n".join([*lines, "", verdict]))


@contextlib.contextmanager
def built_phase(
    run: Run, store: RunStore, phase: ResolvedPhase
) -> Iterator[tuple[TrainConfig, ResumableTrainer]]:
    """Move `run` to `phase`, and yield its TrainConfig and a trainer whose graph is built."""
    run.train_state.phase = phase.index
    with phase_graph(run, store):
        train_config = build_train_config(run, phase, store, Webhook("", enabled=False))
        with built_trainer(run, phase, train_config) as trainer:
            yield train_config, trainer


@contextlib.contextmanager
def built_trainer(
    run: Run, phase: ResolvedPhase, train_config: TrainConfig
) -> Iterator[ResumableTrainer]:
    """Yield the trainer of `phase`, with its graph built and checked."""
    job, kind = run.job, run.trainer.trainer_class
    with kind(job.model, phase, job.hosts, run.train_state, job.decisions) as trainer:
        trainer.build(train_config)
        check_rollback(trainer, train_config)
        yield trainer


def check_graphs(run: Run, store: RunStore, phases: list[ResolvedPhase]) -> None:
    """Build the graph of each phase, and check that the weights that it starts from fit."""
    for phase in phases:
        with built_phase(run, store, phase) as (train_config, _):
            train_config.session_init.first_values()


def check_evaluation(job: Job, trainer: ResumableTrainer) -> None:
    """Build evaluation's graph now, so that a mistake in it costs no epoch.

    A built-in model on a CPU is known to be right, and takes its first step sooner without this.
    """
    if job.val and (job.model.devices.gpus or not is_built_in(type(job.model))):
        with job.hosts.propagate_errors():
            job.val.predictor(trainer.evaluation_weights(), _evaluated_outputs(job)).close()


def _evaluated_outputs(job: Job) -> list[str]:
    metrics = job.model.metrics()
    return [name.removesuffix(":0") for metric in metrics for name in metric.get_fetches()]
