"""The one place where a TrainConfig is put together."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorpack import Callback, HyperParamSetter, Inferencer, ProxyCallback, TrainConfig

from launcher.assembly.weights import upstream_arrays
from launcher.callbacks import stock
from launcher.callbacks.base import (
    DataFlowPosition,
    ProvenanceRecord,
    RecoveryRecord,
    TunedSettings,
    check_state_names,
    unwrapped,
)
from launcher.callbacks.histograms import Histograms
from launcher.callbacks.history import History
from launcher.callbacks.image_summary import ImageSummary
from launcher.callbacks.inference_runner import (
    ExtraEvaluation,
    InferenceRunner,
    PreciseBatchNorm,
    stat_name,
)
from launcher.callbacks.machine import GPUUse, Profiler
from launcher.callbacks.metrics.base import exact
from launcher.callbacks.notifications import EpochNotifier, Webhook
from launcher.callbacks.progress import EpochStats, Heartbeat, StepCurves, TerminalReport
from launcher.callbacks.savers import MaxSaver, MinSaver, ModelSaver
from launcher.callbacks.schedules import EarlyStopping, ScheduledHyperParamSetter
from launcher.checkpoint.records import Provenance
from launcher.config.trainer import Schedule
from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError
from launcher.core.variables import BATCH_MOMENTS, OPTIMIZER
from launcher.engine.graph.inputs import StagedTowerInput, TowerInput
from launcher.engine.graph.session import SessionCreator
from launcher.engine.graph.step import hyperparameter_variable
from launcher.engine.plan import ResolvedPhase
from launcher.engine.resume import session_init
from launcher.engine.run import Run
from launcher.inference.evaluator import stock_evaluator
from launcher.inference.mistakes import drawing_in_training, why_not_drawn
from launcher.models.base.experiment import has_custom_optimizer, watches_test
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower


def build_train_config(run: Run, phase: ResolvedPhase, webhook: Webhook) -> TrainConfig:
    """Return tensorpack's TrainConfig for what is left of `phase`."""
    notifications = run.settings.notifications
    history = History(run.launch.history)
    own = stock.with_runners_replaced(run.model.callbacks(), functools.partial(_in_place_of, run))
    stock.adapt(own, run.model.input_names[0], has_trained=run.train_state.global_step > 0)
    metrics = exact(run.model.metrics()) if run.val else []
    epoch_stats = _epoch_stats(run, phase)
    # After a step or an epoch, the callbacks run in this order.
    callbacks = [
        ProvenanceRecord(Provenance.of(run.launch.manifest, run.launch.config)),
        Heartbeat(run.store.show_progress, run.seconds_left),
        *_step_curves(run, phase, history),
        epoch_stats.before_setters(),
        *_schedule_setters(run, phase, own),
        *_evaluation(run, phase, metrics),
        *(callback for callback in own if _draws(run) or not isinstance(callback, ImageSummary)),
        *_judging(run, history, own, metrics),
        *_measuring(run),
        epoch_stats,
        *([DataFlowPosition(run.train.plain.marks)] if run.train.plain else []),
        _recovery_record(run, phase),
        _model_saver(run),
    ]
    check_state_names([history, *(callback for callback in callbacks if callback not in own), *own])
    unshown = [stat_name(name) for name in run.model.uninformative_metrics()]
    return TrainConfig(
        model=run.model,
        data=_input_source(run, phase),
        callbacks=callbacks,
        extra_callbacks=[],
        monitors=[
            history,
            TerminalReport(history, phase.batch_size, run.plan.max_epochs, unshown),
            EpochNotifier(webhook, history, notifications.every_epochs, notifications.stats),
        ],
        session_creator=SessionCreator(run.model, run.hosts),
        session_init=session_init(run, phase),
        steps_per_epoch=phase.steps_per_epoch,
        starting_epoch=run.train_state.epochs + 1,
        max_epoch=run.plan.last_epoch(run.train_state),
    )


def _schedule_setters(run: Run, phase: ResolvedPhase, own: Sequence[Callback]) -> list[Callback]:
    """Return a setter for each hyperparameter that none of the model's `own` callbacks sets."""
    theirs = [callback for callback in unwrapped(own) if isinstance(callback, HyperParamSetter)]
    taken = {setter.param.readable_name for setter in theirs}
    setters = []
    for name, hyperparameter in phase.hyperparameters.items():
        variable, is_rate = hyperparameter_variable(name), name == "learning_rate"
        if is_rate and not phase.sets_learning_rate:
            continue
        if variable not in taken:
            factor = run.decisions.rate_factor if is_rate else 1.0
            value_at = functools.partial(phase.value, name, factor=factor)
            setters.append(ScheduledHyperParamSetter(variable, value_at))
        elif hyperparameter.schedule != Schedule():
            key = "trainer.schedule" if is_rate else f"trainer.schedules.{name}"
            raise InputError(
                f"{key} and one of the model's callbacks both set {name}. Remove one of them."
            )
        elif is_rate and has_custom_optimizer(type(run.model)):
            # The model's optimiser made the variable, so the config's rate must be put in, once.
            setters.append(ScheduledHyperParamSetter(variable, {0: hyperparameter.base}.get))
    return setters


def _evaluation(run: Run, phase: ResolvedPhase, metrics: list[Inferencer]) -> list[Callback]:
    callbacks: list[Callback] = []
    if run.settings.precise_batch_norm_steps:
        callbacks.append(PreciseBatchNorm(functools.partial(batch_moments, run, phase)))
    if val := run.val:
        headline, shrink = run.model.best_metric, val.shrink_batches
        callbacks.append(
            InferenceRunner(val.outputs, metrics, val.size, shrink, headline, _draws(run))
        )
        if run.model.tuned_settings():
            callbacks.append(TunedSettings(run.model.tuned_settings))
    return callbacks


def _in_place_of(run: Run, runner: Any) -> ExtraEvaluation:
    loader = stock_evaluator(run.model, runner)
    return ExtraEvaluation(loader.outputs, loader.stock_metrics, loader.size)


def _draws(run: Run) -> bool:
    return bool(run.settings.num_examples_to_generate) and not run.request.fake


def _judging(
    run: Run, history: History, own: Sequence[Callback], metrics: list[Inferencer]
) -> list[Callback]:
    """Return the callbacks that act on the model's best metric."""
    stat, maximise = stat_name(run.model.best_metric or "loss"), run.model.best_mode == "max"
    stopping = run.settings.early_stopping
    saver = MaxSaver if maximise else MinSaver
    # A callback in a wrapper, such as PeriodicTrigger, may log the metric in only some epochs.
    expected = bool(run.val) and not any(isinstance(found, ProxyCallback) for found in own)
    keeper = saver(stat, history.rows, expected)
    callbacks: list[Callback] = [keeper]
    if (val := run.val) and _draws(run) and not why_not_drawn(run.model, val):
        draw = drawing_in_training(run.model, val, metrics)
        callbacks.append(ImageSummary("mistakes", draw, keeper.stands_for_the_run))
    if stopping.patience and not watches_test(run.model):
        callbacks.append(EarlyStopping(stat, maximise, stopping.patience, stopping.min_delta))
    return callbacks


def _measuring(run: Run) -> list[Callback]:
    callbacks: list[Callback] = []
    if run.settings.histogram_every_steps:
        callbacks.append(Histograms(run.settings.histogram_every_steps))
    if run.settings.profile_steps:
        callbacks.append(Profiler(*run.settings.profile_steps))
    if run.model.devices.gpus:
        callbacks.append(GPUUse([gpu.uuid for gpu in run.model.devices.hardware]))
    return callbacks


def _step_curves(run: Run, phase: ResolvedPhase, history: History) -> list[Callback]:
    if not (every := run.settings.log_every_steps):
        return []
    return [StepCurves(history, every, phase.batch_size, _reported_variables(run, phase))]


def _epoch_stats(run: Run, phase: ResolvedPhase) -> EpochStats:
    counts_replaced = run.model.config.dataset.on_unreadable == "replace"
    return EpochStats(phase.batch_size, _reported_variables(run, phase), counts_replaced)


def _reported_variables(run: Run, phase: ResolvedPhase) -> dict[str, str]:
    reported = {name: hyperparameter_variable(name) for name in phase.hyperparameters}
    if run.settings.precision == "float16":
        reported |= {name: OPTIMIZER + name for name in ("loss_scale", "updates")}
    return reported


def _recovery_record(run: Run, phase: ResolvedPhase) -> RecoveryRecord:
    is_chosen = run.settings.accumulation_steps == "auto"
    steps = run.layout(phase).accumulation_steps if is_chosen else None
    return RecoveryRecord(run.decisions, run.settings.on_non_finite, steps)


def _model_saver(run: Run) -> ModelSaver:
    may_roll_back = run.settings.on_non_finite == "rollback"
    frozen = {role: upstream.pretrained for role, upstream in run.model.upstream.items()}
    return ModelSaver(
        run.store,
        run.launch.history.note_commit,
        run.settings.checkpoint_every_steps,
        run.settings.checkpoint_every_seconds,
        constants=upstream_arrays(frozen),
        # Save at step 0, so that a resume or a rollback needs no --load source.
        save_first=run.latest.state.is_empty and bool(run.start_from or frozen or may_roll_back),
        may_roll_back=may_roll_back,
    )


def _input_source(run: Run, phase: ResolvedPhase) -> TowerInput:
    layout = run.layout(phase)
    staged = run.settings.prefetch_to_device
    if staged is None:
        staged = bool(run.model.devices.gpus)
    batches = functools.partial(
        run.train.batches, layout, run.train_state.examples, run.request.fake
    )
    return StagedTowerInput(batches, layout) if staged else TowerInput(batches, layout)


def batch_moments(
    run: Run, phase: ResolvedPhase, weights: Weights, position: int
) -> Iterator[dict[str, Array]]:
    """Yield each BatchNorm's [mean, variance] for this host's micro-batches after `position`."""
    model, layout = run.model, run.layout(phase)
    size = layout.microbatch_size

    def moments(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        tf.compat.v1.get_default_graph().clear_collection(BATCH_MOMENTS)  # another device's
        model.build_graph(*(tf.ensure_shape(x, [size, *x.shape[1:]]) for x in inputs))
        return dict(tf.compat.v1.get_collection(BATCH_MOMENTS))

    def microbatches() -> Iterator[tuple[Array, list[Array]]]:
        batches = run.train.batches(layout, position, aside=True)
        count = layout.accumulation_steps * layout.towers
        for number, batch in enumerate(
            itertools.islice(batches, run.settings.precise_batch_norm_steps)
        ):
            columns = [number * layout.batch_size + layout.batch_indices(), *batch]
            for numbers, *arrays in zip(*(np.split(column, count) for column in columns)):
                yield numbers, arrays

    tower = Tower(seed=run.settings.seed, training=True, size=size, frozen=phase.freeze)
    predictor = Predictor(moments, weights, model.devices, tower, model.get_input_signature())
    try:
        yield from (found for _, found in predictor.map(microbatches()))
    finally:
        predictor.close()
