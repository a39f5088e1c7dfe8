"""What survives a resume.

A resume restores all of its checkpoint: the variables, the position in the run and in the data, the
launcher's decisions, and each callback's state. `records.CheckpointState` lists them. A new phase
and a rollback continue from a snapshot in the same way. The exceptions are:

    After                                    What starts anew
    a change to what a score means           the best score, and early stopping's count
    a new phase, or another optimiser        the optimiser's state
    a change to the rate or its schedule     the variable learning_rate
    the loss of the best checkpoint's files  the best score (`checkpoint/repair.py` finds that)

A rollback keeps the decisions and the scores that the run has now, and restores the rest.
"""

import dataclasses
from typing import Any

import numpy as np

from launcher.callbacks.savers import MinSaver
from launcher.callbacks.schedules import EarlyStopping
from launcher.checkpoint.records import CheckpointState, Manifest, ResumeState, Snapshot
from launcher.config.trees import Tree
from launcher.core.console import log
from launcher.core.variables import is_optimizer_state
from launcher.distributed.hosts import Hosts
from launcher.engine.graph.session import FromCheckpoint, FromParent, FromScratch, FromWeights
from launcher.engine.plan import ResolvedPhase
from launcher.engine.run import Run


def shared(previous: ResumeState, hosts: Hosts) -> ResumeState:
    """Return the chief's resume state on every host. The others never touch the run's store."""
    if hosts.count == 1:
        return previous
    own = [previous.manifest and previous.manifest.stored(), previous.config, previous.is_new_fork]
    manifest, config, is_new_fork = hosts.gather_json(own)[0]
    arrays, state = shared_snapshot(Snapshot(previous.arrays, previous.state), hosts)
    manifest = manifest and Manifest.model_validate(manifest)
    examples = hosts.broadcast({"list": np.frombuffer(previous.examples, np.uint8)})["list"]
    return ResumeState(
        manifest,
        config,
        state,
        arrays,
        previous.run_id,
        is_new_fork,
        previous.inherited,
        bytes(examples),
    )


def shared_snapshot(snapshot: Snapshot, hosts: Hosts) -> Snapshot:
    """Return the chief's snapshot on every host."""
    state = CheckpointState.model_validate(hosts.gather_json(snapshot.state.stored())[0])
    return Snapshot(hosts.broadcast(snapshot.arrays), state)


def surviving_state(state: CheckpointState, manifest: Manifest, config: Tree) -> CheckpointState:
    """Return a checkpoint's state without the scores that this start's changes make meaningless."""
    if state.is_empty or state.made_under.scores_compare_with(manifest, config):
        return state
    if state.best:
        log.info("A change may alter what a score means, so the best score starts anew.")
    stored = state.stored() | {MinSaver.state_name: None}
    if config["trainer"]["early_stopping"]["patience"]:
        stored.pop(EarlyStopping.state_name, None)
    return CheckpointState.model_validate(stored)


def session_init(run: Run, phase: ResolvedPhase) -> FromScratch:
    """Return what initialises the variables of `phase`: the latest snapshot, --load, or nothing."""
    (arrays, state), config = run.latest, run.launch.config
    if not arrays:
        return (
            FromWeights(run.start_from, run.model, run.hosts) if run.start_from else FromScratch()
        )
    made_under = state.made_under  # empty in the snapshots of hosts other than the chief
    before = made_under.config or config
    has_other_optimizer = _optimizer(before, phase) != _optimizer(config, phase)
    if state.cursor.phase != phase.index or has_other_optimizer:
        arrays = {name: array for name, array in arrays.items() if not is_optimizer_state(name)}
    if _rate_keys(before, phase) != _rate_keys(config, phase):
        # A custom optimiser may have no setter that would replace the saved rate.
        arrays = {name: array for name, array in arrays.items() if name != "learning_rate"}
        if phase.sets_learning_rate:
            arrays["learning_rate"] = np.array(phase.value("learning_rate", 0), np.float32)
    if run.is_new_fork:
        return FromParent(arrays, run.model.optional_weights, made_under.optimizer_state)
    return FromCheckpoint(arrays, run.model.optional_weights)


def rolled_back(then: CheckpointState, now: CheckpointState) -> CheckpointState:
    """Return the state with which a run goes back from `now` to the checkpoint with `then`."""
    decisions = dataclasses.replace(  # The steps that were skipped since then come again.
        now.decisions,
        skipped_steps=then.decisions.skipped_steps,
        skipped_in_epoch=then.decisions.skipped_in_epoch,
    )
    # Only an epoch's end changes the scores, but a start may have reset them since.
    names, current = (MinSaver.state_name, EarlyStopping.state_name), now.stored()
    scores = {name: current[name] for name in names if name in current}
    return CheckpointState.model_validate(then.stored() | scores).replace(decisions=decisions)


def _optimizer(config: Tree, phase: ResolvedPhase) -> str:
    """Return the optimiser of `phase` in a stored config."""
    own = config["trainer"]["phases"][phase.index : phase.index + 1]
    return (own and own[0].get("optimizer")) or config["trainer"]["optimizer"]


def _rate_keys(config: Tree, phase: ResolvedPhase) -> list[Any]:
    """Return the values in a stored config that decide the learning rate of `phase`."""
    own = config["trainer"]["phases"][phase.index : phase.index + 1]
    rates = [config["model"]["learning_rate"], config["trainer"]["schedule"]]
    return rates + [found[key] for found in own for key in ("learning_rate", "schedule")]
