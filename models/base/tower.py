"""The tower that a graph is being built for, and the objectives that it returns."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorpack.tfutils import get_current_tower_context

from launcher.compat.tensor_equality import comparing_elements
from launcher.core.arrays import derive_seed
from launcher.core.errors import InputError
from launcher.core.variables import matches, plain_name
from launcher.distributed.collectives import Group

NoiseSampler = Callable[[Sequence[int], tf.Tensor], tf.Tensor]  # (shape, seed), as stateless_normal
Assignments = list[tuple[tf.Variable, tf.Tensor]]

_active: list["Tower"] = []


class Update(NamedTuple):
    """The arguments of one call of `Tower.after_step`."""

    statistics: list[tf.Tensor]
    assignments: Callable[..., Assignments]


class AddedLoss(NamedTuple):
    """A Keras model's regularisers or added losses, and the names of the model's variables."""

    loss: tf.Tensor
    variables: Sequence[str]


@dataclasses.dataclass
class Tower:
    """One device's share of a step, which a model gets from `current_tower()`.

    A model that uses its methods gives the same result on any number of devices.
    """

    seed: int = 0
    training: bool = False
    dtype: tf.DType = tf.float32  # of activations

    # Its place in the total batch
    group: Group = dataclasses.field(default_factory=Group)  # the towers of all hosts
    index: int = 0  # in that group
    num_microbatches: int = 1  # towers times accumulation steps
    size: int = 0  # of a micro-batch
    step: tf.Tensor | int = 0
    offset: tf.Tensor | int = 0  # of the micro-batch's first example
    example_ids: tf.Tensor | None = None  # outside training, these key the noise

    # The recipe
    frozen: tuple[str, ...] = ()
    sync_batch_norm: bool = False
    recompute: bool = False
    fast_cpu_kernels: bool = True
    winograd: bool = True  # the one among those kernels that loses precision
    hyperparameters: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)

    # What the model has given
    outputs: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    tracked: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    updates: list[Update] = dataclasses.field(default_factory=list)
    added_losses: list[AddedLoss] = dataclasses.field(default_factory=list)
    keras_states: dict[Any, Any] = dataclasses.field(default_factory=dict)  # by KerasModel

    def blank(self, **changes: Any) -> "Tower":
        """Give a copy, with `changes`, to which the model has given nothing yet."""
        given: dict[str, Any] = {"outputs": {}, "tracked": {}, "keras_states": {}}
        return dataclasses.replace(self, updates=[], added_losses=[], **given | changes)

    @property
    def count(self) -> int:
        """The number of towers on all hosts."""
        return self.group.size

    @contextlib.contextmanager
    def active(self) -> Iterator["Tower"]:
        """Make this the `current_tower()` inside the block, in which `==` compares values."""
        _active.append(self)
        try:
            with comparing_elements():
                yield self
        finally:
            _active.pop()

    def report(self, **outputs: tf.Tensor) -> None:
        """Name tensors that have a row for each example, for metrics, predictions and export."""
        self.outputs.update(outputs)

    def track(self, **scalars: tf.Tensor) -> None:
        """Name scalars of a training step, whose mean over the epoch goes into stats.json."""
        self.tracked.update(scalars)

    def after_step(
        self, statistics: Sequence[tf.Tensor], assignments: Callable[..., Assignments]
    ) -> None:
        """Change variables after the optimiser has run.

        Args:
            statistics: float32 tensors of this micro-batch.
            assignments: Takes their sums over the total batch, and gives (variable, value) pairs.
        """
        self.updates.append(Update(list(statistics), assignments))

    def is_frozen(self, variable: tf.Variable | str) -> bool:
        """Tell whether the current phase freezes a variable, or the variable of this name."""
        name = variable if isinstance(variable, str) else variable.op.name
        return matches(plain_name(name), self.frozen)

    def step_seed(self, name: str) -> tf.Tensor:
        """Give a seed for stateless ops that is new at each step, and the same on all towers."""
        return tf.stack([self._seed_of(name), tf.cast(self.step, tf.int64)])

    def noise(
        self, name: str, shape: Sequence[int], sampler: NoiseSampler = tf.random.stateless_normal
    ) -> tf.Tensor:
        """Draw noise that a resumed run draws again.

        In training it depends on the step and the place in the batch; otherwise on the example.

        Args:
            name: Tells this draw from the model's others.
            shape: The shape for one example.
            sampler: A stateless random op.

        Returns:
            A float32 tensor of shape [examples, *shape].
        """
        if self.example_ids is None:
            whole = sampler([self.num_microbatches * self.size, *shape], self.step_seed(name))
            own = whole[self.offset : self.offset + self.size]
            return tf.ensure_shape(own, [self.size, *shape])
        seed = self._seed_of(name)

        def draw(example: tf.Tensor) -> tf.Tensor:
            counter = example + tf.cast(self.step, tf.int64) * (1 << 32)
            return sampler(shape, tf.stack([seed, counter]))

        signature = tf.TensorSpec(shape, tf.float32)
        return tf.map_fn(draw, self.example_ids, fn_output_signature=signature)

    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Give the sum of `tensor` over the towers of all hosts. Gradients flow back to each."""
        group = self.group
        if group.size == 1:
            return tensor

        @tf.custom_gradient
        def summed(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            forward, backward = next(group.instance_keys), next(group.instance_keys)
            return group.sum(value, forward), lambda gradient: group.sum(gradient, backward)

        return summed(tensor)

    def all_gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """Give the float rows of all towers, in the batch's order. Gradients flow back to each."""
        if self.count == 1:
            return tensor
        rows = tensor.shape[0]
        before, after = self.index * rows, (self.count - 1 - self.index) * rows
        return self.all_sum(tf.pad(tensor, [[before, after]] + [[0, 0]] * (tensor.shape.rank - 1)))

    def _seed_of(self, name: str) -> tf.Tensor:
        return tf.constant(derive_seed(self.seed, name), tf.int64)


def current_tower() -> Tower:
    """Give the `Tower` whose graph is being built. Call it inside `build_graph`.

    A stock tensorpack callback that builds a tower of its own gets a plain one, whose reports and
    updates nobody reads.
    """
    if _active:
        return _active[-1]
    context = get_current_tower_context()
    return Tower(training=bool(context and context.is_training))


@dataclasses.dataclass(frozen=True)
class Objective:
    """One of several losses. `build_graph` returns a list of them in place of its one loss.

    All gradients are taken at the weights with which the step began. The updates then follow in
    the list's order.

    Args:
        name: Names its loss, as NAME_loss, and its optimiser's state.
        loss: The mean over the tower's examples, as a scalar.
        variables: A regular expression, or several, for the names of the variables that it trains.
        optimizer: A `tf.compat.v1.train.Optimizer`, or a function that makes one or a Keras
            optimiser. By default it gets its own copy of the model's or the config's.
        every: It updates at the steps `every`, 2 `every`, and so on, counted from 1.
    """

    name: str
    loss: tf.Tensor
    variables: str | Sequence[str] = ""
    optimizer: Any = None
    every: int = 1

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.variables,) if isinstance(self.variables, str) else tuple(self.variables)

    def trains(self, variable_name: str) -> bool:
        """Tell whether `variables` names a variable, of whichever tower."""
        return matches(plain_name(variable_name), self.patterns)


def objectives_of(result: Any, model: object, tower: Tower) -> list[Objective]:
    """Check what `build_graph` returned, and add the losses that its Keras models have added.

    A single loss becomes an objective whose name is "".
    """
    where = f"{type(model).__name__}.build_graph"
    if _is_scalar(result):
        return [Objective("", _sum([result, *(added.loss for added in tower.added_losses)]))]
    is_list = isinstance(result, list | tuple) and result
    if not is_list or not all(isinstance(item, Objective) for item in result):
        raise InputError(
            f"{where} must return the loss as a scalar tensor, or a list of launcher.Objective."
        )
    objectives: list[Objective] = []
    for objective in result:
        if problem := _problem(objective, [other.name for other in objectives]):
            raise InputError(f"{where}: the Objective {objective.name!r} {problem}.")
        own = [added for added in tower.added_losses if any(map(objective.trains, added.variables))]
        loss = _sum([objective.loss, *(added.loss for added in own)])
        objectives.append(dataclasses.replace(objective, loss=loss))
    return objectives


def named_losses(objectives: Sequence[Objective]) -> dict[str, tf.Tensor]:
    """Give `loss`, the sum of all, and NAME_loss for each objective that has a name."""
    each = {f"{objective.name}_loss": objective.loss for objective in objectives if objective.name}
    return {"loss": _sum([objective.loss for objective in objectives])} | each


def _problem(objective: Objective, taken: Sequence[str]) -> str | None:
    if not isinstance(objective.name, str) or not re.fullmatch(
        r"[A-Za-z]\w*", objective.name, re.A
    ):
        return "needs a name of letters, digits and underscores"
    if objective.name in taken:
        return "is there twice. Give each its own name"
    if not _is_scalar(objective.loss):
        return "needs its loss as a scalar tensor"
    if type(objective.every) is not int or objective.every < 1:
        return f"has every={objective.every!r}. Make it a whole number from 1"
    try:
        for pattern in objective.patterns:
            re.compile(pattern)
    except (TypeError, re.error):
        return 'needs its variables as regular expressions, such as "^generator/"'
    return None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0


def _sum(losses: Sequence[tf.Tensor]) -> tf.Tensor:
    return losses[0] if len(losses) == 1 else tf.add_n([tf.cast(x, tf.float32) for x in losses])
