"""The tower that a graph is being built for, its objectives, and its stateless noise."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorpack.tfutils import get_current_tower_context

from launcher.compat.tensorflow_internals import (
    comparing_elements,
    is_random,
    nested_random_ops,
    replace_uses,
)
from launcher.core.arrays import derive_seed
from launcher.core.errors import InputError, listing
from launcher.core.variables import BATCH_NOISE, matches, plain_name
from launcher.distributed.collectives import Group
from launcher.distributed.determinism import needed_ops

NoiseSampler = Callable[[Sequence[int], tf.Tensor], tf.Tensor]  # (shape, seed), as stateless_normal
Assignments = list[tuple[tf.Variable, tf.Tensor]]

_active: list["Tower"] = []

# The first input of each of these is the shape of its result.
_BY_SHAPE = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformInt,
    # Keras's, which are stateless already, but draw for a whole batch
    "StatelessRandomUniformV2": tf.raw_ops.StatelessRandomUniform,
    "StatelessRandomNormalV2": tf.raw_ops.StatelessRandomNormal,
    "StatelessTruncatedNormalV2": tf.raw_ops.StatelessTruncatedNormal,
    "StatelessRandomUniformIntV2": tf.raw_ops.StatelessRandomUniformInt,
}
_OF_A_CROP = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")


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
    single_images: bool = False  # whether those kernels should expect batches of one large image
    hyperparameters: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)

    # What the model has given
    outputs: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    tracked: dict[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    updates: list[Update] = dataclasses.field(default_factory=list)
    added_losses: list[AddedLoss] = dataclasses.field(default_factory=list)
    keras_states: dict[Any, Any] = dataclasses.field(default_factory=dict)  # by KerasModel

    def blank(self, **changes: Any) -> "Tower":
        """Return a copy, with `changes`, to which the model has given nothing yet."""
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
        """Return whether the current phase freezes a variable, or the variable of this name."""
        name = variable if isinstance(variable, str) else variable.op.name
        return matches(plain_name(name), self.frozen)

    def step_seed(self, name: str) -> tf.Tensor:
        """Return a seed for stateless ops that is new at each step, and the same on all towers."""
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
        """Return the sum of `tensor` over the towers of all hosts. Gradients flow back to each."""
        group = self.group
        if group.size == 1:
            return tensor

        @tf.custom_gradient
        def summed(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            forward, backward = next(group.instance_keys), next(group.instance_keys)
            return group.sum(value, forward), lambda gradient: group.sum(gradient, backward)

        return summed(tensor)

    def all_gather(self, tensor: tf.Tensor) -> tf.Tensor:
        """Return all towers' float rows, in the batch's order. Gradients flow back to each."""
        if self.count == 1:
            return tensor
        rows = tensor.shape[0]
        before, after = self.index * rows, (self.count - 1 - self.index) * rows
        return self.all_sum(tf.pad(tensor, [[before, after]] + [[0, 0]] * (tensor.shape.rank - 1)))

    def _seed_of(self, name: str) -> tf.Tensor:
        return tf.constant(derive_seed(self.seed, name), tf.int64)


def current_tower() -> Tower:
    """Return the `Tower` whose graph is being built. Call it inside `build_graph`.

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
        """Return whether `variables` names a variable, of whichever tower."""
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
    """Return `loss`, the sum of all, and NAME_loss for each objective that has a name."""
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


def stateless(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    """Return outputs like those of a random op that depend on `seed` alone, or () if none can."""
    first, *others = op.inputs
    dtype = op.outputs[0].dtype
    match op.type:
        case kind if kind in _BY_SHAPE:
            return [_draw(op, first, seed)]
        case "RandomShuffle":
            return [tf.random.experimental.stateless_shuffle(first, seed)]
        case "Multinomial":
            return [tf.random.stateless_categorical(first, *others, seed, dtype)]
        case "RandomGamma" | "RandomPoissonV2":
            shape = tf.concat([first, tf.shape(others[0], first.dtype)], 0)
            if op.type == "RandomGamma":
                return [tf.random.stateless_gamma(shape, seed, *others, dtype=dtype)]
            return [tf.random.stateless_poisson(shape, seed, *others, dtype=dtype)]
        case "SampleDistortedBoundingBoxV2":
            options = {name: op.get_attr(name) for name in _OF_A_CROP}
            return tf.image.stateless_sample_distorted_bounding_box(
                first, others[0], seed, others[1], **options
            )
    return ()


def draws_by_shape(op: tf.Operation) -> bool:
    """Return whether `op` fills a given shape with independent random numbers."""
    return op.type in _BY_SHAPE


def keyed_by_example(
    outputs: Mapping[str, tf.Tensor], tower: Tower, strict: bool
) -> dict[str, tf.Tensor]:
    """Return evaluation's `outputs`, with each example's noise made to depend on its number alone.

    With `strict`, noise that cannot be keyed so raises `InputError`: its scores would depend on
    the batch size.
    """
    outputs = {name: tf.identity(value) for name, value in outputs.items()}
    needed = needed_ops(tensor.op for tensor in outputs.values())
    of_keras, left = set(tf.compat.v1.get_collection(BATCH_NOISE)), []
    for op in sorted(needed, key=lambda op: op.name):
        name = op.name.partition("/")[2]
        if not (is_random(op.type) or op in of_keras):
            left += nested_random_ops(op)
        elif draws_by_shape(op) and op.outputs[0].shape[:1].as_list() == [None]:
            with tf.device(op.device):
                replace_uses(op.outputs[0], _by_example(op, derive_seed(tower.seed, name), tower))
        else:
            left.append(name)
    if left and strict:
        raise InputError(
            "These ops draw random numbers in evaluation that belong to no single example, so the "
            "scores would depend on the batch size. Use current_tower().noise, build them only "
            f"if self.training, or accept that with trainer.deterministic=false:{listing(left)}"
        )
    return outputs


def _by_example(op: tf.Operation, seed: int, tower: Tower) -> tf.Tensor:
    """Draw the rows of `op`'s result in equal parts, one for each example."""
    shape, (output,) = tf.cast(op.inputs[0], tf.int32), op.outputs
    own = tf.concat([[-(-shape[0] // tf.size(tower.example_ids))], shape[1:]], 0)
    parts = tf.map_fn(
        lambda example: _draw(op, own, tf.stack([tf.constant(seed, tf.int64), example])),
        tower.example_ids,
        fn_output_signature=output.dtype,
    )
    rows = tf.reshape(parts, tf.concat([[-1], shape[1:]], 0))[: shape[0]]
    return tf.ensure_shape(rows, output.shape)


def _draw(op: tf.Operation, shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    extra = {"dtype": op.outputs[0].dtype}
    if "Int" in op.type:
        extra = dict(zip(("minval", "maxval"), op.inputs[-2:]))
    return _BY_SHAPE[op.type](shape=shape, seed=seed, **extra)
