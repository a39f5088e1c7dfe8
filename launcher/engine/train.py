"""A run from start to end."""

import contextlib
import dataclasses
from typing import Any

from launcher.assembly.loading import configure
from launcher.checkpoint.resume_state import ResumeState
from launcher.checkpoint.store import RunStore
from launcher.distributed import determinism
from launcher.distributed.cluster import join_cluster
from launcher.distributed.devices import choose_devices
from launcher.distributed.hosts import Hosts
from launcher.engine.changes import check_experiment
from launcher.engine.dry_run import built_trainer, check_evaluation, check_graphs, dry_run
from launcher.engine.fork import Fork, open_fork
from launcher.engine.job import prepare
from launcher.engine.outcome import Outcome
from launcher.engine.recovery import train_or_recover
from launcher.engine.run import Run, RunRequest, check_run, phase_graph
from launcher.engine.train_config import build_train_config
from launcher.engine.trainers.choice import choose_trainer
from launcher.models import registry


def train(request: RunRequest, store: RunStore) -> list[dict[str, Any]]:
    """Train the experiment that `request` names, or resume it, until the run is finished.

    Returns the rows of stats.json. Raises `InputError`, `Failure`, or `Stopped` after saving.
    """
    with contextlib.ExitStack() as held:
        held.enter_context(store.claim(lock=not request.dry_run))
        outcome = held.enter_context(Outcome(request, store))
        held.enter_context(determinism.explained())

        run = _open_run(request, store, held)
        job = run.job
        if request.dry_run:
            dry_run(run, store)
            return run.rows()

        outcome.watch(run)
        if run.has_work_left():
            job.start_loading(held)
        elif run.is_new_fork:
            _keep_finished_fork(run, store)
        while phase := job.plan.next_phase(run.train_state):
            with phase_graph(run, store):
                train_config = build_train_config(run, phase, store, outcome.webhook)
                with built_trainer(run, phase, train_config) as trainer:
                    trainer.restore(train_config, run.hand_over_state())
                    check_evaluation(job, trainer)
                    _begin(run, store, outcome)
                    run.latest = train_or_recover(run, store, trainer, train_config)
            del train_config, trainer  # so that the next phase's graph can take their memory

        outcome.finish(run)
        return run.rows()


def has_work_left(request: RunRequest, store: RunStore) -> bool:
    """Make every check that `train` makes, but write nothing and take no step."""
    with store.claim(lock=False), contextlib.ExitStack() as held:
        run = _open_run(dataclasses.replace(request, dry_run=True), store, held)
        phase = run.job.plan.next_phase(run.train_state)
        check_graphs(run, store, run.job.plan.phases[phase.index :] if phase else [])
        return phase is not None


def _open_run(request: RunRequest, store: RunStore, held: contextlib.ExitStack) -> Run:
    """Resolve the config, join the other hosts, restore, open the data, and check it all."""
    name, experiment = request.name, registry.find(request.name)
    fork = open_fork(name, request.fork, request.force, store, held)
    config = configure(experiment, [fork.config, *request.layers])
    devices = choose_devices(config.trainer, request.gpus)
    timeout = config.trainer.cluster_timeout_seconds
    hosts = held.enter_context(join_cluster(devices, timeout, alone=request.dry_run))

    fork = fork.shared(hosts)
    layers = [fork.config, *request.layers]
    if fork.lineage:
        config = configure(experiment, layers)
    previous = _restore(request, fork, store, hosts)
    with hosts.propagate_errors():
        load, fake = request.load, request.fake
        job = prepare(name, experiment, config, layers, load, previous, devices, hosts, fake)
    choice = choose_trainer(job.settings, devices, hosts.count)
    return check_run(request, job, choice, previous, store.location, fork)


def _restore(request: RunRequest, fork: Fork, store: RunStore, hosts: Hosts) -> ResumeState:
    """Give every host what earlier starts left in the chief's store, or else a fork's parent."""
    with hosts.propagate_errors():
        if fork.parent:
            previous = fork.parent.resume_state
        else:
            previous = ResumeState() if request.force else store.restore(not request.dry_run)
        check_experiment(request.name, previous, store.location)
    return previous.shared(hosts)


def _keep_finished_fork(run: Run, store: RunStore) -> None:
    """Write a fork that has no step left to take, so that a larger max_epochs can extend it."""
    check_graphs(run, store, run.job.plan.phases[-1:])
    with run.job.hosts.propagate_errors():
        store.begin(run.start)
        store.confirm_first_step()


def _begin(run: Run, store: RunStore, outcome: Outcome) -> None:
    """Make this start's first write, now that everything has been checked, and announce a phase."""
    if outcome.has_begun:
        outcome.announce_phase(run)
        return
    outcome.begin()
    with run.job.hosts.propagate_errors():
        store.begin(run.start)
    outcome.announce_start(run)
    outcome.start_tracking(run)
