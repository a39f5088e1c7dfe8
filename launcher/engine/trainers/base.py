"""The main loop that the three trainers share. It can stop, and resume, at any step."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
import tensorpack
from tensorpack.callbacks.group import Callbacks
from tensorpack.utils.naming import MOVING_SUMMARY_OPS_KEY

from launcher.callbacks.base import TrainerContext, stateful, take_snapshot
from launcher.callbacks.inference_runner import OUT_OF_MEMORY, out_of_memory_in_evaluation
from launcher.callbacks.savers import ModelSaver
from launcher.checkpoint.records import CheckpointState, Decisions, Snapshot, TrainState
from launcher.compat import startup
from launcher.compat.tensorflow_internals import CALLING_FUNCTIONS, comparing_elements
from launcher.compat.tensorpack_internals import SeekableTrainer
from launcher.config.trainer import TrainerSettings
from launcher.core import signals
from launcher.core.arrays import Array, Weights, first_not_finite
from launcher.core.bucket import Outage, Refusal
from launcher.core.console import log
from launcher.core.errors import Diverged, Failure, Stopped
from launcher.core.variables import GLOBAL_STEP, MOVING_SUMMARY, evaluation_weights
from launcher.dataflows.formats.images import UnreadableImage
from launcher.dataflows.workers import WorkerDied
from launcher.distributed import determinism
from launcher.distributed.determinism import needed_ops
from launcher.distributed.hosts import Hosts
from launcher.engine.graph.inputs import TowerInput
from launcher.engine.graph.inspection import first_fault
from launcher.engine.graph.session import initializer_feeds, model_shapes
from launcher.engine.graph.step import VOTE_SIZE, Step, TowerGraph, written_by
from launcher.engine.plan import ResolvedPhase, check_patterns
from launcher.models.base.experiment import Experiment, selects_best

_WARM_STEPS = 2  # after which a step has all the memory that it needs


class ResumableTrainer(SeekableTrainer):
    """Trains one phase, from `train_state` on: call `build`, `restore` and `train_phase`.

    To its callbacks it is a `TrainerContext`, and to the step a `Placement`, whose methods a
    subclass defines. Leaving its `with` block closes the session.
    """

    def __init__(
        self,
        model: Experiment,
        phase: ResolvedPhase,
        hosts: Hosts,
        train_state: TrainState,
        decisions: Decisions,
    ) -> None:
        super().__init__()
        self.model, self.phase, self.hosts, self.train_state = model, phase, hosts, train_state
        self.decisions = decisions
        self.is_chief = hosts.is_chief
        self.uses_gpus = bool(model.devices.gpus)
        self.tower_devices = [hosts.device_prefix + name for name in model.devices.names]
        self.devices = list(range(len(self.tower_devices)))
        self.cpu = hosts.device_prefix + "/device:CPU:0"
        self.step_metrics: dict[str, float] = {}
        self.gradient_norm = 0.0
        self.was_skipped = False
        self.replaced_examples = 0
        self.input_wait_seconds = 0.0
        self.stopped_between_steps = False
        self._voted_to_stop = False
        self._asked_to_stop = False  # by a callback that raised StopTraining
        self._warm_at = train_state.global_step + _WARM_STEPS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.sess:
            self.input.close()
            self.sess.close()

    # The three stages of a phase

    def build(self, config: tensorpack.TrainConfig) -> None:
        """Build the step and the callbacks' ops in the default graph."""
        model = config.model
        signature = model.get_input_signature()
        self.setup_graph(signature, config.data, model.build_graph, model.get_optimizer)
        with comparing_elements():  # a stock callback may build a tower
            self.setup_callbacks(config.callbacks, config.monitors)
        determinism.check_graph([self.train_op])
        check_patterns(self.model.config.trainer, list(model_shapes()))
        self.saved = {variable.op.name: variable for variable in tfv1.global_variables()}
        self._guard = StepGuard(self, self.model.config.trainer, self.decisions)
        # The saver runs last, so that a snapshot includes what every other hook has done.
        self._last = [found for found in self.callbacks if isinstance(found, ModelSaver)]
        self._first = [found for found in self.callbacks if found not in self._last]

    def restore(self, config: tensorpack.TrainConfig, state: CheckpointState) -> None:
        """Create the session, and give the variables and the callbacks their values."""
        self.use_session(config.session_creator.create_session())
        config.session_init.init(self.sess)
        self.sync_replicas()
        self.input.use_session(self.sess)
        stored = state.stored()
        for callback in stateful(self.callbacks):
            if callback.state_name in stored:
                callback.set_state(stored[callback.state_name])
        self.loop.config(config.steps_per_epoch, config.starting_epoch, config.max_epoch)
        self.seek(self.train_state.global_step, self.train_state.epochs, -1)

    def train_phase(self, config: tensorpack.TrainConfig, until_epoch: float) -> Snapshot:
        """Train to the end of the phase or of `until_epoch`, and return the snapshot there."""
        state, last_epoch = self.train_state, min(config.max_epoch, until_epoch)
        with self.sess.as_default(), contextlib.ExitStack() as ending:
            wants_tf32 = self.uses_gpus and self.model.config.trainer.tf32
            ending.enter_context(
                determinism.tf32_for_training(self.input.layout.microbatch_size, wants_tf32)
            )
            ending.callback(Callbacks(self._first).after_train)  # this one only logs errors
            for callback in self._last:
                ending.callback(callback.after_train)
            try:
                Callbacks(self._first + self._last).before_train()
                while state.epochs < last_epoch and not state.phase_was_ended:
                    self._run_epoch()
            except (Stopped, UnreadableImage, WorkerDied, Outage, Refusal):
                # These come between steps, or before an evaluation has logged anything.
                self.stopped_between_steps = True
                raise
        return take_snapshot(self)

    # The loop

    def _run_epoch(self) -> None:
        state = self.train_state
        self._show_position()
        for callback in self.callbacks:
            callback.before_epoch()
        while state.step_in_epoch < self.steps_per_epoch and not state.stopped_early:
            self._stop_if_signalled()
            self.run_step()
            self._trigger(self._first, "trigger_step")
            if self.hosts.count == 1:
                state.stopped_early |= self._asked_to_stop
            self._trigger(self._last, "trigger_step")
        self._stop_if_signalled()
        self._guard.check_weights()
        for callback in self.callbacks:
            callback.after_epoch()
        with out_of_memory_in_evaluation():
            self._trigger(self._first, "trigger_epoch")
        # The callback that asks may run on the chief alone.
        state.stopped_early |= any(self.hosts.gather_json(self._asked_to_stop))
        state.finish_epoch()
        self._trigger(self._last, "trigger_epoch")

    def run_step(self) -> None:
        """Take one total batch, and update the variables."""
        step, state, options = self.step, self.train_state, self.hosts.run_options()
        self.seek(state.global_step, state.epochs + 1, state.step_in_epoch)
        self.stopped_between_steps = True  # if the input fails
        feeds, self.replaced_examples = self.input.next_feeds()
        self.stopped_between_steps = False
        self.input_wait_seconds = self.input.wait_seconds
        for micro_step, feed in enumerate(feeds):
            feed |= {step.step: state.global_step, step.micro_step: micro_step}
        if self.hosts.count > 1:
            feeds[-1][step.vote] = np.full(VOTE_SIZE, bool(signals.received()))
        with self._guard.step(), self.hosts.collective_timeout(), self._explaining_the_loss():
            for feed in feeds[:-1]:
                self.sess.run(step.accumulate, feed, options)
            fetches = [
                step.train_op,
                step.step_metrics,
                step.gradient_norm,
                step.is_finite,
                step.votes,
            ]
            _, metrics, norm, is_finite, votes = self.hooked_sess.run(fetches, feeds[-1], options)
        self.step_metrics = dict(zip(step.metric_names, metrics.tolist()))
        self.gradient_norm = float(norm)
        self._voted_to_stop = bool(votes.any())
        self.was_skipped = not is_finite
        if self.was_skipped:
            self._guard.skip_or_raise()
        else:
            self._guard.clear_suspects()
        state.finish_step(self.phase.batch_size)
        self._show_position()
        if state.global_step == self._warm_at and not self.uses_gpus:
            startup.use_huge_pages()

    def fetch_again(self, fetches: Any, micro_step: int | None = None) -> Any:
        """Compute `fetches` on the latest batch, or on one micro-step of it, without an update."""
        step, feeds = self.step, self._feeds_again(self.train_state.global_step)
        if micro_step is not None:
            feeds = [feeds[micro_step]]
        for feed in feeds[:-1]:
            self.sess.run(step.additions, feed)
        return self.sess.run([fetches, step.without_update], feeds[-1])[0]

    def train_again(self, steps_since: int) -> float:
        """Update the variables by the latest batch, with no callback, and return its loss."""
        step, feeds = self.step, self._feeds_again(self.train_state.global_step + steps_since)
        with self._explaining_the_loss(in_detail=False):
            for feed in feeds[:-1]:
                self.sess.run(step.additions, feed)
            metrics = self.sess.run([step.update, step.step_metrics], feeds[-1])[1]
        return float(metrics[step.metric_names.index("loss")])

    def _feeds_again(self, global_step: int) -> list[dict]:
        """Return the latest batch as feeds of the towers' inputs, which bypass any staging."""
        step = self.step
        return [
            dict(zip(step.inputs, arrays)) | {step.step: global_step, step.micro_step: micro_step}
            for micro_step, arrays in enumerate(self.input.current_batch())
        ]

    @contextlib.contextmanager
    def _explaining_the_loss(self, in_detail: bool = True) -> Iterator[None]:
        """Turn the failure of the step's `finite_check` into `NotFinite`, with the op at fault."""
        try:
            yield
        except tf.errors.InvalidArgumentError as error:
            step = self.step
            if step.finite_check is None or error.op is not step.finite_check:
                raise
            values = self.fetch_again(step.step_metrics).tolist()
            self.step_metrics = dict(zip(step.metric_names, values))
            cause, places = self._find_fault() if in_detail else ("", [])
            raise NotFinite(self._guard.problem(), cause, places) from None

    def _find_fault(self) -> tuple[str, list[int]]:
        """Return the op that spoils the latest batch's loss, and the examples' places in it."""
        step, size = self.step, self.input.layout.microbatch_size
        losses, cause, places = [built.loss for built in step.towers], "", []
        for micro_step in range(self.input.layout.accumulation_steps):
            fetch = functools.partial(self.fetch_again, micro_step=micro_step)
            for tower in np.flatnonzero(~np.isfinite(fetch(losses))).tolist():
                if fault := first_fault([losses[tower]], step.inputs, fetch):
                    first, cause = (micro_step * len(losses) + tower) * size, cause or str(fault)
                    places += [first + row for row in fault.rows(size)]
        return cause, places

    def _show_position(self) -> None:
        """Make tensorpack's counters name the step that was finished last."""
        state = self.train_state
        self.seek(state.global_step, state.epochs + 1, state.step_in_epoch - 1)

    def _stop_if_signalled(self) -> None:
        """Raise `Stopped`. Hosts vote in each step's reduction, so all stop at the same one."""
        if self.hosts.count == 1:
            signals.check()
        elif self._voted_to_stop:
            raise Stopped(max(self.hosts.gather_json(signals.received())))

    def _trigger(self, callbacks: list[tensorpack.Callback], hook: str) -> None:
        for callback in callbacks:
            try:
                getattr(callback, hook)()
            except tensorpack.StopTraining:
                self._asked_to_stop = True

    def _setup_graph(
        self, source: TowerInput, get_cost: Callable, _get_optimizer: Callable
    ) -> list[tensorpack.Callback]:
        """Build the step, and return the stock callbacks that the model's summaries need."""
        self.input = source
        self.step = Step(self.model, self.phase, self, source, get_cost)
        self.train_op = self.step.train_op
        self.selects_best = selects_best(self.model, self.step.num_objectives)
        _save_moving_summaries()
        stock = {
            MOVING_SUMMARY_OPS_KEY: tensorpack.MovingAverageSummary,
            tfv1.GraphKeys.SUMMARIES: tensorpack.MergeAllSummaries,
        }
        return [make() for collection, make in stock.items() if tfv1.get_collection(collection)]

    # TrainerContext

    def evaluation_is_due(self) -> bool:
        every = self.model.config.trainer.eval_every_epochs
        return self.epoch_num % every == 0 or self.epoch_num == self.max_epoch

    def variables(self, names: Iterable[str] | None = None) -> dict[str, Array]:
        wanted = self.saved if names is None else filter(self.saved.__contains__, names)
        values = self.sess.run({name: self.saved[name] for name in wanted})
        return {name: np.asarray(value) for name, value in values.items()}

    def assign(self, values: Weights) -> None:
        variables = [self.saved[name] for name in values]
        initializers = [variable.initializer for variable in variables]
        self.sess.run(initializers, initializer_feeds(variables, values))
        self.sync_replicas()

    def evaluation_weights(self, from_chief: bool = False) -> Weights:
        arrays = self.variables()
        weights = evaluation_weights(arrays) | {GLOBAL_STEP: arrays[GLOBAL_STEP]}
        # Only a stock BatchNorm's statistics differ between hosts.
        if from_chief and self.step.has_stock_updates:
            return self.hosts.broadcast(weights)
        return weights

    # Placement

    def variable_devices(self) -> list[str]:
        raise NotImplementedError

    def variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def build_towers(self, build_tower: Callable[[], TowerGraph]) -> list[TowerGraph]:
        raise NotImplementedError

    def reduce(self, towers: list[TowerGraph]) -> list[list[tf.Tensor]]:
        raise NotImplementedError

    def sync_replicas(self) -> None:
        """Copy the saved variables to their other copies, if there are any."""


def _save_moving_summaries() -> None:
    """Make the averages of `add_moving_summary` part of checkpoints. Tensorpack saves none."""
    local = tfv1.get_collection_ref(tfv1.GraphKeys.LOCAL_VARIABLES)
    for variable in local:
        if variable.op.name.startswith(MOVING_SUMMARY):
            tfv1.add_to_collection(tfv1.GraphKeys.GLOBAL_VARIABLES, variable)
    local[:] = [variable for variable in local if not variable.op.name.startswith(MOVING_SUMMARY)]


class NotFinite(Diverged):
    """The loss of a step is not finite, and the run is not to recover.

    Attributes:
        cause: The op at fault, if it is known.
        places: The examples at fault, by their places in the total batch, if they are known.
    """

    def __init__(self, problem: str, cause: str = "", places: Sequence[int] = ()) -> None:
        super().__init__(problem)
        self.cause, self.places = cause, places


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
        settings, decisions, problem = self._settings, self._decisions, self.problem()
        if settings.on_non_finite == "fail":
            raise NotFinite(problem)
        if settings.on_non_finite == "rollback":
            if self._number not in decisions.rolled_back_from:
                raise NeedsRollback(problem, self._number)
            if self._number not in decisions.bad_batches:
                decisions.suspects.append(self._number)
        if decisions.skipped_steps >= settings.max_skipped_steps:
            raise Diverged(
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

    def problem(self) -> str:
        """Say what is not finite in the current step."""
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
        if op.type in CALLING_FUNCTIONS
        for tensor in op.inputs
        if tensor.dtype == tf.resource
    }
    trainable = {variable.op.name for variable in tfv1.trainable_variables()}
    return sorted(written_by(ops) | (passed_on - trainable))
