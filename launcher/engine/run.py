"""What was asked for, and the state of a run that has passed every check."""

import contextlib
import dataclasses
import gc
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from launcher.callbacks.schedules import EarlyStopping
from launcher.checkpoint import provenance
from launcher.checkpoint.history import RunHistory
from launcher.checkpoint.resume_state import ResumeState
from launcher.checkpoint.store import RunStore, Start
from launcher.compat.tensorflow_internals import determinism_is_on, seeded_random_ops
from launcher.compat.tensorpack_internals import logger_dir
from launcher.config.trees import Tree
from launcher.core.arrays import derive_seed
from launcher.core.console import log
from launcher.core.decisions import DECISIONS
from launcher.core.train_state import TRAIN_STATE, Snapshot, TrainState
from launcher.engine.changes import (
    check_changes,
    check_fork,
    check_gpus_are_not_shared,
    check_hosts_agree,
    check_upstream_code,
)
from launcher.engine.fork import Fork
from launcher.engine.job import Job
from launcher.engine.manifest import new_manifest
from launcher.engine.trainers.choice import TrainerChoice


@dataclasses.dataclass(frozen=True)
class RunRequest:
    """The arguments of `run`, with the config's files already read."""

    name: str  # as `registry.canonical` gives it
    layers: list[Tree]  # the user's config; each layer overrides those before it
    load: str | Path | None = None
    gpus: tuple[int, ...] | None = None
    fake: bool = False
    force: bool = False
    allow_changes: bool = False
    dry_run: bool = False
    fork: str | Path | None = None


@dataclasses.dataclass
class Run:
    """One start of a run. `train_state` and `latest` advance as it trains."""

    job: Job
    trainer: TrainerChoice
    location: str
    start: Start
    train_state: TrainState
    latest: Snapshot  # what the next phase starts from; empty for a new run
    is_new_fork: bool

    def hand_over_state(self) -> dict[str, Any]:
        """Give the callbacks' latest state, and drop the arrays, which a TrainConfig holds now."""
        self.latest = Snapshot({}, self.latest.state)
        return self.latest.state

    def has_work_left(self) -> bool:
        return self.job.plan.next_phase(dataclasses.replace(self.train_state)) is not None

    def seconds_left(self, state: TrainState, images_per_second: float) -> float:
        """Estimate the time from `state` to the end, with evaluations as long as the latest."""
        plan, latest = self.job.plan, self.rows()[-self.job.settings.eval_every_epochs :]
        an_epoch = statistics.fmean([row.get("evaluation_seconds", 0) for row in latest] or [0])
        evaluating = an_epoch * (plan.max_epochs - state.epochs)
        return plan.examples_left(state) / images_per_second + evaluating

    def rows(self) -> list[dict[str, Any]]:
        """Give the rows of stats.json so far."""
        return self.start.history.rows


def check_run(
    request: RunRequest,
    job: Job,
    trainer: TrainerChoice,
    previous: ResumeState,
    location: str,
    fork: Fork,
) -> Run:
    """Compare `job` with the other hosts' and with the earlier starts, and give the run.

    Raises `InputError` for a difference that is not allowed.
    """
    check_hosts_agree(job, trainer)
    check_gpus_are_not_shared(job)
    check_upstream_code(job, request.allow_changes)
    if plain := job.train.plain:
        may_differ = request.allow_changes or fork.is_new
        plain.must_repeat = job.settings.deterministic and not may_differ
    if fork.is_new:
        changes = check_fork(job, trainer, dataclasses.replace(previous, config=fork.config))
    else:
        changes = check_changes(job, trainer, previous, location, request.allow_changes)
    manifest = new_manifest(job, trainer, previous, changes) | fork.for_manifest()
    config = job.model.config.model_dump(mode="json")
    state = previous.state
    if state and not provenance.scores_still_count(state, manifest, config):
        if state["best"]:
            log.info("A change may alter what a score means, so the best score starts anew.")
        state = state | {"best": None}
        if job.settings.early_stopping.patience:
            state.pop(EarlyStopping.state_name, None)
    history, inherited = RunHistory(state), fork.parent.files if fork.parent else None
    start = Start(manifest, config, job.plan.max_epochs, state, history, request.force, inherited)
    train_state = TrainState(**state.get(TRAIN_STATE, {}))
    return Run(
        job, trainer, location, start, train_state, Snapshot(previous.arrays, state), fork.is_new
    )


@contextlib.contextmanager
def phase_graph(run: Run, store: RunStore) -> Iterator[None]:
    """Give a phase a graph of its own, with static shapes and no gradients for what is frozen."""
    if run.train_state.phase or DECISIONS in run.latest.state:
        gc.collect()  # the graph that came before
    random_state = random.getstate()
    random.seed(run.job.settings.seed)  # Keras's initialisers draw their seeds from it
    try:
        with tf.Graph().as_default(), logger_dir(store.workspace), _seeded_if_need_be(run):
            yield
    finally:
        random.setstate(random_state)


def _seeded_if_need_be(run: Run) -> contextlib.AbstractContextManager[None]:
    """Give random ops the seed that determinism demands.

    Nearly all are then replaced by stateless ones. The rest must not repeat on another host, or
    after a resume.
    """
    if not determinism_is_on():
        return contextlib.nullcontext()
    job = run.job
    seed = derive_seed("graph", job.settings.seed, job.hosts.rank, run.train_state.global_step)
    return seeded_random_ops(seed)
