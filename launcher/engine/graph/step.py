"""The graph of one training step: towers, then one reduction, then the update."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.tower import get_current_tower_context

from launcher.compat import onednn
from launcher.compat.tensorpack_internals import collected_summaries
from launcher.core.variables import HYPERPARAMETER, matches, plain_name
from launcher.distributed import determinism
from launcher.distributed.collectives import ALL_TOWERS, Group
from launcher.engine.graph import randomness
from launcher.engine.graph.checks import (
    drop_idle_rate,
    refusing_stray_variables,
    warn_of_idle_options,
)
from launcher.engine.graph.custom_optimizer import model_variables
from launcher.engine.graph.inputs import TowerInput
from launcher.engine.graph.objectives import ObjectiveVariables, Optimizers, with_teacher_loss
from launcher.engine.graph.optimizer import MovingAverages, all_finite, only_if, state_variable
from launcher.engine.plan import ResolvedPhase
from launcher.models.base.debugging import printing
from launcher.models.base.experiment import Experiment, has_custom_optimizer
from launcher.models.base.source import is_built_in
from launcher.models.base.tower import Objective, Tower, Update, named_losses, objectives_of

# One element would do, but a reduction's length decides the order of its sums, and so the last bits
# of a released run.
VOTE_SIZE = 3

# A server remembers the shape of each collective, so each phase's graph needs new keys.
_KEYS_A_PHASE = 1_000_000

_NOT_FINITE = "The loss is not finite."

_WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign")


def hyperparameter_variable(name: str) -> str:
    """Return the name of the variable that holds a hyperparameter."""
    return name if name == "learning_rate" else HYPERPARAMETER + name


@dataclasses.dataclass
class TowerGraph:
    """What one tower contributes to a step."""

    tower: Tower
    device: str
    trained: list[ObjectiveVariables]
    metric_names: list[str]
    stock_updates: list[tf.Operation]  # its UPDATE_OPS
    # The gradients of `trained`, the statistics of the tower's updates, and the metrics and vote.
    tensors_to_reduce: list[tf.Tensor]
    inputs: list[tf.Tensor]
    loss: tf.Tensor

    @property
    def num_gradients(self) -> int:
        return sum(len(variables) for _, variables in self.trained)


class Placement(Protocol):
    """What a trainer decides about a step."""

    tower_devices: list[str]
    cpu: str

    def variable_devices(self) -> list[str]:
        """Return the device of each copy of the variables. The first copy is saved."""

    def variable_scope(self) -> contextlib.AbstractContextManager[Any]:
        """Return the scope in which a tower makes its variables."""

    def build_towers(self, build_tower: Callable[[], TowerGraph]) -> list[TowerGraph]:
        """Call `build_tower` in each tower's context, on its device."""

    def reduce(self, towers: list[TowerGraph]) -> list[list[tf.Tensor]]:
        """Sum `tensors_to_reduce` over all towers and hosts, for each copy of the variables."""


class Step:
    """Builds the ops of a step in the default graph.

    Feed `step` and `micro_step`. Run `accumulate` for each micro-step but the last, and then
    `train_op`, with `step_metrics`, `gradient_norm`, `is_finite` and `votes`.
    """

    def __init__(
        self,
        model: Experiment,
        phase: ResolvedPhase,
        placement: Placement,
        source: TowerInput,
        get_cost: Callable[..., tf.Tensor],
    ) -> None:
        self._model, self._phase, self._placement = model, phase, placement
        self._source, self._get_cost = source, get_cost
        self._settings = model.config.trainer
        self._has_custom_optimizer = has_custom_optimizer(type(model))

        with tf.device(placement.cpu):
            self._add_inputs()
        rate = self._hyperparameters.get("learning_rate")
        self._optimizers = Optimizers(model, phase.index, placement.variable_devices(), rate)
        towers = self.towers = placement.build_towers(self._build_tower)
        self.inputs = [tensor for built in towers for tensor in built.inputs]
        warn_of_idle_options(self._settings, towers[0].tower)
        if rate is not None and not rate.consumers():
            drop_idle_rate(model, phase)
        # Only the first tower's run, as for tensorpack's BatchNorm. Several would race, or leave
        # the copies of a variable different.
        others = {op for built in towers[1:] for op in built.stock_updates}
        stock_updates = [op for op in _stock_updates() if op not in others]
        self._stock_updates = [op for op in stock_updates if not self._is_frozen(op)]
        self.has_stock_updates = bool(self._stock_updates)
        variables = model_variables()

        resets = self._accumulate(towers)
        sums = self._sums = placement.reduce(towers)
        # What a pass that only looks must run too: a collective waits for all of its towers.
        self.without_update = [*resets, *(x.op for own in sums for x in own if len(towers) > 1)]
        self.reduced_bytes = sum(4 * tensor.shape.num_elements() for tensor in sums[0])
        self.metric_names = towers[0].metric_names
        self.step_metrics, self.votes = sums[0][-1][:-VOTE_SIZE], sums[0][-1][-VOTE_SIZE:]

        self.gradient_norm = self._gradient_norm(0, towers[0], sums[0])
        self.is_finite = self._is_finite(0, towers[0], sums[0])
        self.finite_check = self._finite_check()
        self.ends_of_the_towers = [towers[0].tensors_to_reduce[-1].op, *self._stock_updates]
        self.follows_the_rate = all(own.optimizer is None for own, _ in towers[0].trained)

        self._averages = None
        if self._settings.moving_average_decay is not None:
            # Skip optional weights: a fork would start their moving average at 0.
            optional = model.optional_weights
            floats = [
                variable
                for variable in variables
                if variable.dtype.is_floating and not matches(variable.op.name, optional)
            ]
            self._averages = MovingAverages(floats, self._settings.moving_average_decay)
        with randomness.keying_new_ops(towers[0].tower.blank(offset=0)):  # alike on all hosts
            updates = [self._update(copy, towers[copy], sums[copy]) for copy in range(len(sums))]
        with tf.control_dependencies(updates), tf.device(placement.cpu):
            resets += self._copy_custom_updates(towers[: len(sums)])
            if len(sums) > 1:
                resets += copies_of_written(determinism.needed_ops(self.ends_of_the_towers))
            counted = self.global_step.assign(self.step + 1)
            self.update = tf.group(counted, resets)  # for a batch that is fed to `inputs`
            self.train_op = tf.group(counted, resets, source.with_each_micro_step, name="train_op")
        with tf.device(placement.cpu):
            randomness.key_by_name(variables, self._settings.seed)
        if self._settings.deterministic and not is_built_in(type(model)):
            randomness.refuse_hidden_state(self.train_op)
        determinism.order_sums(tfv1.get_default_graph())
        onednn.avoid_narrow_strided_gradients(tfv1.get_default_graph())
        if self._settings.fast_cpu_kernels:
            onednn.double_single_images(tfv1.get_default_graph())

    def gradients(self) -> dict[str, tf.Tensor]:
        """Build the total batch's gradient of each variable that has one, before any clipping."""
        found: dict[str, tf.Tensor] = {}
        sums = iter(self._sums[0])
        with tf.device(self._placement.variable_devices()[0]):
            for objective, variables in self.towers[0].trained:
                scale = self._optimizers.loss_scale(objective, 0)
                for name, gradient in zip((variable.op.name for variable in variables), sums):
                    found[name] = found.get(name, 0.0) + tf.cast(gradient, tf.float32) / scale
        return found

    def _finite_check(self) -> tf.Operation | None:
        """Build an op that fails the step before its update, so that the cause can be found.

        Among several hosts it would cancel the reduction that the others are waiting for.
        """
        if self._settings.on_non_finite != "fail" or self._source.layout.hosts > 1:
            return None
        with tf.device(self._placement.cpu):
            return tf.raw_ops.Assert(condition=self.is_finite, data=[_NOT_FINITE], name="is_finite")

    def _add_inputs(self) -> None:
        # Tensorpack's getter of the global step would keep every graph alive.
        self.global_step = tfv1.train.get_or_create_global_step()
        # The step is fed, because a read of the variable would race with its increment.
        self.step = tfv1.placeholder(tf.int64, [], "step")
        self.micro_step = tfv1.placeholder(tf.int32, [], "round")
        self.vote = tfv1.placeholder_with_default(tf.zeros(VOTE_SIZE), [VOTE_SIZE], "stop_vote")
        self.last_update = None  # the step whose update began last
        if self._settings.accumulation_steps == "auto":
            self.last_update = state_variable("last_update", dtype=tf.int64, saved=False)
        self._hyperparameters = {}
        for name in self._phase.hyperparameters:
            if name != "learning_rate" or not self._has_custom_optimizer:
                first = self._phase.value(name, 0)
                variable = state_variable(hyperparameter_variable(name), value=first)
                self._hyperparameters[name] = variable.read_value()

    def _build_tower(self) -> TowerGraph:
        index = get_current_tower_context().index
        tower = self._make_tower(index)
        earlier_updates = set(_stock_updates())
        inputs = self._source.get_input_tensors()
        with printing() as prints:
            objectives = self._build_objectives(tower, inputs)
        self.num_objectives = len(objectives)
        updates = [op for op in _stock_updates() if op not in earlier_updates]
        metrics = named_losses(objectives)
        names, values = [*metrics, *tower.tracked], [*metrics.values(), *tower.tracked.values()]
        values = [tf.cast(value, tf.float32) for value in values]
        statistics = [statistic for update in tower.updates for statistic in update.statistics]
        randomness.key_by_step([*values, *statistics, *updates, *prints], tower)
        with randomness.keying_new_ops(tower), printing() as backward_prints:
            trained, gradients = self._optimizers.gradients(objectives, tower)
        with tf.control_dependencies(prints + backward_prints):
            metrics_and_vote = tf.concat([tf.stack(values) / tower.num_microbatches, self.vote], 0)
        device = self._placement.tower_devices[index]
        to_reduce = [*gradients, *statistics, metrics_and_vote]
        return TowerGraph(
            tower, device, trained, names, updates, to_reduce, inputs, metrics["loss"]
        )

    def _build_objectives(self, tower: Tower, inputs: list[tf.Tensor]) -> list[Objective]:
        model = self._model
        is_ours = is_built_in(type(model))
        compiled: Any = contextlib.nullcontext()
        if self._settings.xla:
            compiled = tf.xla.experimental.jit_scope(determinism.compiles)
        with tower.active(), self._placement.variable_scope(), compiled:
            with (
                refusing_stray_variables(type(model).__name__),
                collected_summaries(),
                contextlib.nullcontext() if is_ours else randomness.keying_nested_ops(tower),
            ):
                result = self._get_cost(*inputs)
            model.check_graph(inputs)
            return with_teacher_loss(model, objectives_of(result, model, tower), inputs)

    def _make_tower(self, local_index: int) -> Tower:
        layout, settings = self._source.layout, self._settings
        index, count = layout.rank * layout.towers + local_index, layout.hosts * layout.towers
        offset = index * layout.microbatch_size
        if layout.accumulation_steps > 1:
            offset += self.micro_step * (count * layout.microbatch_size)
        instance_keys = itertools.count((self._phase.index + 1) * _KEYS_A_PHASE)
        return Tower(
            seed=settings.seed,
            training=True,
            dtype=tf.as_dtype(self._model.devices.precision(settings)),
            group=Group(count, ALL_TOWERS, instance_keys, bool(self._model.devices.gpus)),
            index=index,
            num_microbatches=count * layout.accumulation_steps,
            size=layout.microbatch_size,
            step=self.step,
            offset=offset,
            frozen=self._phase.freeze,
            sync_batch_norm=settings.syncs_batch_norm(layout.microbatch_size),
            recompute=settings.recompute,
            fast_cpu_kernels=settings.fast_cpu_kernels,
            hyperparameters=self._hyperparameters,
        )

    def _is_frozen(self, update: tf.Operation) -> bool:
        """Return whether one of a stock BatchNorm's UPDATE_OPS would change a frozen variable."""
        names = (plain_name(tensor.name) for tensor in update.inputs if tensor.dtype == tf.resource)
        return any(matches(name, self._phase.freeze) for name in names)

    def _accumulate(self, towers: list[TowerGraph]) -> list[tf.Operation]:
        """Add earlier micro-steps' sums to each tower's tensors. Return ops that clear those."""
        if self._source.layout.accumulation_steps == 1:
            return []
        additions, resets = [], []
        for built in towers:
            with tf.device(built.device):
                for place, tensor in enumerate(built.tensors_to_reduce):
                    name = f"accumulator/{built.tower.index}/{place}"
                    total = state_variable(name, tensor, saved=False)
                    additions.append(total.assign_add(tensor, read_value=False))
                    built.tensors_to_reduce[place] = total + tensor
                    with tf.control_dependencies([built.tensors_to_reduce[place]]):
                        resets.append(total.assign(tf.zeros(tensor.shape), read_value=False))
        self.additions = additions
        self.accumulate = tf.group(
            additions, self._stock_updates, self._source.with_each_micro_step
        )
        return resets

    def _gradient_norm(self, copy: int, built: TowerGraph, sums: list[tf.Tensor]) -> tf.Tensor:
        gradients = [tf.cast(found, tf.float32) for found in sums[: built.num_gradients]]
        with tf.device(self._placement.variable_devices()[copy]):
            scale = self._optimizers.loss_scale(built.trained[0].objective, copy)
            return tf.linalg.global_norm(gradients) / scale

    def _is_finite(self, copy: int, built: TowerGraph, sums: list[tf.Tensor]) -> tf.Tensor:
        """Judge the loss and, if the run is to recover, all that the update is made of.

        The gradients of float16 are left to its loss scale.
        """
        settings = self._settings
        with tf.device(self._placement.variable_devices()[copy]):
            judged = [sums[-1][built.metric_names.index("loss")]]
            if settings.on_non_finite != "fail":
                judged += sums[built.num_gradients : -1]
                if settings.precision != "float16":
                    judged.append(self._gradient_norm(copy, built, sums))
            return all_finite(judged)

    def _update(self, copy: int, built: TowerGraph, sums: list[tf.Tensor]) -> tf.Operation:
        """Update one copy of the variables: by the optimiser, and then by the tower's updates."""
        gradients, statistics = sums[: built.num_gradients], sums[built.num_gradients : -1]
        is_saved = copy == 0

        def afterwards() -> tf.Operation:
            with tf.control_dependencies([_apply_updates(built.tower.updates, iter(statistics))]):
                if is_saved and self._averages:
                    return self._averages.update(self.step)
                return tf.no_op()

        def update() -> tf.Operation:
            return self._optimizers.apply(copy, built.trained, gradients, self.step, afterwards)

        with tf.device(self._placement.variable_devices()[copy]):
            # Nothing changes until every tower has read everything.
            ahead = [self._stock_updates, self.gradient_norm] if is_saved else []
            barrier = tf.group(sums, ahead, self.finite_check or [])
            if self.last_update is not None:
                with tf.control_dependencies([barrier]), tf.device(self._placement.cpu):
                    barrier = self.last_update.assign(self.step + 1, read_value=False)
            with tf.control_dependencies([barrier]):
                if self._settings.on_non_finite == "fail":
                    return update()
                is_finite = self.is_finite if is_saved else self._is_finite(copy, built, sums)
                return only_if(is_finite, update).op

    def _copy_custom_updates(self, copies: list[TowerGraph]) -> list[tf.Operation]:
        """Copy a custom optimiser's updates from replica 0 to the others."""
        return [
            copy.assign(original, read_value=False)
            for target in copies[1:]
            for (objective, originals), (_, own) in zip(copies[0].trained, target.trained)
            for copy, original in zip(own, originals)
            if self._optimizers.is_custom(objective)
        ]


def _stock_updates() -> list[tf.Operation]:
    return [getattr(found, "op", found) for found in tfv1.get_collection(tfv1.GraphKeys.UPDATE_OPS)]


def _apply_updates(updates: Sequence[Update], statistics: Iterator[tf.Tensor]) -> tf.Operation:
    """Apply the updates one after the other, because two may change the same variable."""
    done = tf.no_op()
    for update in updates:
        with tf.control_dependencies([done]):
            pairs = update.assignments(*itertools.islice(statistics, len(update.statistics)))
            with tf.control_dependencies([value for _, value in pairs]):
                done = tf.group(
                    [variable.assign(value, read_value=False) for variable, value in pairs]
                )
    return done


def written_by(ops: Iterable[tf.Operation]) -> set[str]:
    """Return the names of the variables that `ops` assign to."""
    return {op.inputs[0].op.name for op in ops if op.type.startswith(_WRITES) and op.inputs}


def copies_of_written(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Return ops that copy, to the other towers, each saved variable that one of `ops` changes."""
    written = written_by(ops)
    variables = tfv1.global_variables() + tfv1.local_variables()  # the copies are local
    by_name = {variable.op.name: variable for variable in variables}
    written &= by_name.keys()
    return [
        copy.assign(by_name[plain_name(name)], read_value=False)
        for name, copy in by_name.items()
        if plain_name(name) != name and plain_name(name) in written
    ]
