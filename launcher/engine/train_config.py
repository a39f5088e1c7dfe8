"""The one place where a TrainConfig is put together."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorpack import Callback, HyperParamSetter, ProxyCallback, TrainConfig

from launcher.assembly.data_loader import stock_loader
from launcher.assembly.weights import upstream_arrays
from launcher.callbacks import stock
from launcher.callbacks.heartbeat import Heartbeat
from launcher.callbacks.history import History
from launcher.callbacks.image_summary import ImageSummary
from launcher.callbacks.inference_runner import ExtraEvaluation, InferenceRunner, stat_name
from launcher.callbacks.machine import GPUUse, Profiler
from launcher.callbacks.notifications import EpochNotifier, Webhook
from launcher.callbacks.precise_batch_norm import PreciseBatchNorm
from launcher.callbacks.progress import EpochStats, TerminalReport
from launcher.callbacks.recovery import RecoveryRecord
from launcher.callbacks.savers import MaxSaver, MinSaver, ModelSaver
from launcher.callbacks.schedules import EarlyStopping, ScheduledHyperParamSetter
from launcher.callbacks.state import (
    CheckpointMetadata,
    DataFlowPosition,
    check_state_names,
    unwrapped,
)
from launcher.callbacks.step_curves import StepCurves
from launcher.checkpoint import provenance
from launcher.checkpoint.store import RunStore
from launcher.config.recipes import Schedule
from launcher.config.trees import Tree
from launcher.core.errors import InputError
from launcher.core.train_state import TRAIN_STATE
from launcher.core.variables import OPTIMIZER, is_optimizer_state
from launcher.engine.graph.inputs import StagedTowerInput, TowerInput
from launcher.engine.graph.session import (
    FromCheckpoint,
    FromParent,
    FromScratch,
    FromWeights,
    SessionCreator,
)
from launcher.engine.graph.step import hyperparameter_variable
from launcher.engine.job import Job
from launcher.engine.moments import batch_moments
from launcher.engine.plan import ResolvedPhase
from launcher.engine.run import Run
from launcher.models.base.experiment import has_own_optimizer


def build_train_config(
    run: Run, phase: ResolvedPhase, store: RunStore, webhook: Webhook
) -> TrainConfig:
    """Give tensorpack's TrainConfig for what is left of `phase`."""
    job, notifications = run.job, run.job.settings.notifications
    history = History(run.start.history)
    own = stock.with_runners_replaced(job.model.callbacks(), functools.partial(_in_place_of, job))
    stock.adapt(own, job.model.input_names[0], has_trained=run.train_state.global_step > 0)
    epoch_stats = _epoch_stats(job, phase)
    facts = provenance.current_facts(run.start.manifest, run.start.config)
    # After a step or an epoch, the callbacks run in this order.
    callbacks = [
        CheckpointMetadata(provenance.MADE_UNDER, facts),
        Heartbeat(store.show_progress, run.seconds_left),
        *_step_curves(job, phase, history),
        epoch_stats.before_setters(),
        *_schedule_setters(job, phase, own),
        *_evaluation(job, phase),
        *(callback for callback in own if _is_wanted(callback, job)),
        *_judging(job, history, own),
        *_measuring(job),
        epoch_stats,
        *([DataFlowPosition(job.train.plain.marks)] if job.train.plain else []),
        _recovery_record(job, phase),
        _model_saver(run, store),
    ]
    check_state_names([history, *(callback for callback in callbacks if callback not in own), *own])
    return TrainConfig(
        model=job.model,
        data=_input_source(run, phase),
        callbacks=callbacks,
        extra_callbacks=[],
        monitors=[
            history,
            TerminalReport(history, phase.batch_size, job.plan.max_epochs),
            EpochNotifier(webhook, history, notifications.every_epochs, notifications.stats),
        ],
        session_creator=SessionCreator(job.model.devices, job.hosts),
        session_init=_session_init(run, phase),
        steps_per_epoch=phase.steps_per_epoch,
        starting_epoch=run.train_state.epochs + 1,
        max_epoch=job.plan.last_epoch(run.train_state),
    )


def _schedule_setters(job: Job, phase: ResolvedPhase, own: Sequence[Callback]) -> list[Callback]:
    """Give a setter for each hyperparameter that none of the model's `own` callbacks sets."""
    theirs = [callback for callback in unwrapped(own) if isinstance(callback, HyperParamSetter)]
    taken = {setter.param.readable_name for setter in theirs}
    setters = []
    for name, hyperparameter in phase.hyperparameters.items():
        variable, is_rate = hyperparameter_variable(name), name == "learning_rate"
        if is_rate and not phase.sets_learning_rate:
            continue
        if variable not in taken:
            factor = job.decisions.rate_factor if is_rate else 1.0
            value_at = functools.partial(phase.value, name, factor=factor)
            setters.append(ScheduledHyperParamSetter(variable, value_at))
        elif hyperparameter.schedule != Schedule():
            key = "trainer.schedule" if is_rate else f"trainer.schedules.{name}"
            raise InputError(
                f"{key} and one of the model's callbacks both set {name}. Remove one of them."
            )
        elif is_rate and has_own_optimizer(type(job.model)) and not job.as_0_1_0:
            # The model's optimiser made the variable, so the config's rate must be put in, once.
            setters.append(ScheduledHyperParamSetter(variable, {0: hyperparameter.base}.get))
    return setters


def _evaluation(job: Job, phase: ResolvedPhase) -> list[Callback]:
    callbacks: list[Callback] = []
    if job.settings.precise_batch_norm_steps:
        callbacks.append(PreciseBatchNorm(functools.partial(batch_moments, job, phase)))
    if val := job.val:
        metrics = job.model.metrics()
        callbacks.append(InferenceRunner(val.outputs, metrics, val.size, val.shrink_batches))
    return callbacks


def _in_place_of(job: Job, runner: Any) -> ExtraEvaluation:
    loader = stock_loader(job.model, runner)
    return ExtraEvaluation(loader.outputs, loader.stock_metrics, loader.size)


def _is_wanted(callback: Callback, job: Job) -> bool:
    draws = bool(job.settings.num_examples_to_generate) and not job.fake
    return draws or not isinstance(callback, ImageSummary)


def _judging(job: Job, history: History, own: Sequence[Callback]) -> list[Callback]:
    """Give the callbacks that act on the model's best metric."""
    stat, maximise = stat_name(job.model.best_metric or "loss"), job.model.best_mode == "max"
    stopping = job.settings.early_stopping
    saver = MaxSaver if maximise else MinSaver
    # A callback in a wrapper, such as PeriodicTrigger, may log the metric in only some epochs.
    expected = bool(job.val) and not any(isinstance(found, ProxyCallback) for found in own)
    callbacks: list[Callback] = [saver(stat, history.rows, expected)]
    if stopping.patience:
        callbacks.append(EarlyStopping(stat, maximise, stopping.patience, stopping.min_delta))
    return callbacks


def _measuring(job: Job) -> list[Callback]:
    callbacks: list[Callback] = []
    if job.settings.profile_steps:
        callbacks.append(Profiler(*job.settings.profile_steps))
    if job.model.devices.gpus:
        callbacks.append(GPUUse([gpu.uuid for gpu in job.model.devices.hardware]))
    return callbacks


def _step_curves(job: Job, phase: ResolvedPhase, history: History) -> list[Callback]:
    if not (every := job.settings.log_every_steps):
        return []
    return [StepCurves(history, every, phase.batch_size, _reported_variables(job, phase))]


def _epoch_stats(job: Job, phase: ResolvedPhase) -> EpochStats:
    counts_replaced = job.model.config.dataset.on_unreadable == "replace"
    return EpochStats(phase.batch_size, _reported_variables(job, phase), counts_replaced)


def _reported_variables(job: Job, phase: ResolvedPhase) -> dict[str, str]:
    reported = {name: hyperparameter_variable(name) for name in phase.hyperparameters}
    if job.settings.precision == "float16":
        reported |= {name: OPTIMIZER + name for name in ("loss_scale", "updates")}
    return reported


def _recovery_record(job: Job, phase: ResolvedPhase) -> RecoveryRecord:
    is_chosen = job.settings.accumulation_steps == "auto"
    steps = job.layout(phase).accumulation_steps if is_chosen else None
    return RecoveryRecord(job.decisions, job.settings.on_non_finite, steps)


def _model_saver(run: Run, store: RunStore) -> ModelSaver:
    job = run.job
    may_roll_back = job.settings.on_non_finite == "rollback"
    frozen = {role: upstream.pretrained for role, upstream in job.model.upstream.items()}
    return ModelSaver(
        store,
        run.start.history.note_commit,
        job.settings.checkpoint_every_steps,
        job.settings.checkpoint_every_seconds,
        constants=upstream_arrays(frozen),
        # Once that save is made, the run needs no other folder, and has a step to go back to.
        save_first=not run.latest.state and bool(job.start_from or frozen or may_roll_back),
        may_roll_back=may_roll_back,
    )


def _input_source(run: Run, phase: ResolvedPhase) -> TowerInput:
    job, layout = run.job, run.job.layout(phase)
    staged = job.settings.prefetch_to_device
    if staged is None:
        staged = bool(job.model.devices.gpus)
    batches = functools.partial(job.train.batches, layout, run.train_state.examples, job.fake)
    return StagedTowerInput(batches, layout) if staged else TowerInput(batches, layout)


def _session_init(run: Run, phase: ResolvedPhase) -> FromScratch:
    job, (arrays, state) = run.job, run.latest
    if not arrays:
        return FromWeights(job.start_from, job.model) if job.start_from else FromScratch()
    facts = state.get(provenance.MADE_UNDER, {})
    optimizer = facts.get("optimizer", job.settings.optimizer)
    if state[TRAIN_STATE]["phase"] != phase.index or optimizer != job.settings.optimizer:
        arrays = {name: array for name, array in arrays.items() if not is_optimizer_state(name)}
    if _rate_keys(facts.get("config", run.start.config), phase) != _rate_keys(
        run.start.config, phase
    ):
        # The saved rate must go, because no setter of ours may be there to replace it.
        arrays = {name: array for name, array in arrays.items() if name != "learning_rate"}
        if phase.sets_learning_rate:
            arrays["learning_rate"] = np.array(phase.value("learning_rate", 0), np.float32)
    optional = run.job.model.optional_weights
    if run.is_new_fork:
        return FromParent(arrays, optional, facts.get("optimizer_state", ()))
    return FromCheckpoint(arrays, optional)


def _rate_keys(config: Tree, phase: ResolvedPhase) -> list[Any]:
    """Give the values in a stored config that decide the learning rate of `phase`."""
    own = config["trainer"]["phases"][phase.index : phase.index + 1]
    rates = [config["model"]["learning_rate"], config["trainer"]["schedule"]]
    return rates + [found[key] for found in own for key in ("learning_rate", "schedule")]
