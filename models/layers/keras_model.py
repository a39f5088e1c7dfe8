"""A Keras 3 model inside `build_graph`."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat.keras_internals import all_layers, as_global_seed_generator
from launcher.compat.tensorflow_internals import eager_value
from launcher.core.arrays import derive_seed
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.graph_keys import FIRST_VALUES
from launcher.core.variables import plain_name
from launcher.models.base.tower import AddedLoss, Assignments, Tower, current_tower

if TYPE_CHECKING:
    from launcher.models.layers.keras_build import Built


@dataclasses.dataclass(frozen=True)
class _State:
    """A KerasModel in one tower. The dicts are by the names of `built.weights`."""

    built: "Built"
    scope: str  # without the tower's prefix
    variables: dict[str, tf.Variable]  # or, outside training, their values
    values: dict[str, tf.Tensor]  # as the calls so far have left them
    calls: int = 0


class KerasModel:
    """Puts a Keras 3 model into `build_graph`, where it is called on tensors.

        def network():
            return keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])

        logits = KerasModel(network)(x)

    Its weights become the run's variables, NAME/PATH, and start from Keras's values. Its
    regularisers and added losses are added to the loss. Calls of one instance share their weights.

    Args:
        build: Makes the model, or a layer. It runs eagerly, and may load weights.
        name: The scope of the variables. By default it is the model's name or, for a Sequential or
            functional model that was given none, the name of `build`.
    """

    def __init__(self, build: Callable[[], Any], name: str | None = None) -> None:
        if not callable(build) or hasattr(build, "trainable_weights"):
            raise InputError(
                "KerasModel takes a function that makes the model, as in KerasModel(lambda: "
                "keras.Sequential(...))."
            )
        self._build, self._name = build, name
        self._built: dict[tuple[int, tf.DType], Built] = {}

    def __call__(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """Build the model's ops in the current tower.

        Args:
            *args: The model's inputs.
            training: Keras's flag for dropout and BatchNorm. By default, the tower's.
            **kwargs: Passed to the model.

        Returns:
            The model's outputs. Under trainer.precision they are cast back to float32.
        """
        import keras

        tower = current_tower()
        is_training = tower.training if training is None else training
        state = tower.keras_states.get(self) or self._enter(tower, (args, kwargs))
        built = state.built
        given = [(built.weights[name], value) for name, value in state.values.items()]
        given += zip(built.seed_states, _seeds(state, tower))
        with (
            as_global_seed_generator(built.seed_generator),
            _frozen_layers(state, tower),
            keras.StatelessScope(given, collect_losses=True, initialize_variables=False) as scope,
        ):
            before = {name: scope.get_current_value(w) for name, w in built.weights.items()}
            outputs = built.model(*args, training=is_training, **kwargs)
            after = {name: scope.get_current_value(w) for name, w in built.weights.items()}
            losses = [*scope.losses, *(_penalties(state) if not state.calls else ())]
        changed = {name: value for name, value in after.items() if value is not before[name]}
        changed = _register_updates(changed, state, tower) if tower.training else {}
        tower.keras_states[self] = dataclasses.replace(
            state, values=state.values | changed, calls=state.calls + 1
        )
        if losses:
            total = tf.add_n([tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses])
            names = [f"{state.scope}/{name}" for name in built.weights]
            tower.added_losses.append(AddedLoss(total, names))
        return keras.tree.map_structure(lambda x: _as_float32(x, tower), outputs)

    def _enter(self, tower: Tower, arguments: Any) -> _State:
        """Make the model if need be, and its variables in this tower."""
        from launcher.models.layers.keras_build import build_eagerly

        if (key := (tower.seed, tower.dtype)) not in self._built:
            seed = derive_seed("keras", tower.seed, self._name or len(tower.keras_states))
            self._built[key] = build_eagerly(self._build, self._name, seed, tower.dtype, arguments)
        built, reuses = self._built[key], tfv1.get_variable_scope().reuse
        with tfv1.variable_scope(built.name, auxiliary_name_scope=False) as scope:
            name = plain_name(scope.name)
            if not reuses and any(other.scope == name for other in tower.keras_states.values()):
                raise InputError(
                    f"Two KerasModels are called {name}. Name each, as in KerasModel(build, "
                    'name="critic"), or call one twice to share its weights.'
                )
            trainable = set(map(id, built.model.trainable_weights))
            variables = {
                path: _variable(path, weight, id(weight) in trainable)
                for path, weight in built.weights.items()
            }
        if tower.index == 0 and tower.count > 1:
            _warn_if_synchronized(built)
        values = {path: tf.convert_to_tensor(variable) for path, variable in variables.items()}
        return _State(built, name, variables, values)


def was_inside_a_keras_model(error: Exception) -> bool:
    """Tell whether `error` has come out of a call of a `KerasModel`."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is KerasModel.__call__.__code__ for frame, _ in frames)


def _variable(name: str, weight: Any, trainable: bool) -> tf.Variable:
    """Make a weight's variable. Its first value is fed, so that the graph does not hold it."""
    shape, dtype = tuple(weight.shape), tf.as_dtype(weight.dtype)
    zeros = tfv1.zeros_initializer(dtype)
    variable = tfv1.get_variable(
        name, shape, dtype, zeros, trainable=trainable, constraint=weight.constraint
    )
    if isinstance(variable, tf.Variable) and plain_name(variable.name) == variable.op.name:
        with tf.init_scope():
            tfv1.add_to_collection(FIRST_VALUES, (variable, functools.partial(eager_value, weight)))
    return variable


def _seeds(state: _State, tower: Tower) -> list[tf.Tensor]:
    """Give each seed generator a state that follows from the step and the place in the batch."""
    place = tower.offset if tower.example_ids is None else tf.reduce_min(tower.example_ids)
    seed = tower.step_seed(f"{state.scope} {state.calls}") + tf.stack([tf.cast(place, tf.int64), 0])
    # Hashed, because a generator counts up, and would next draw what the next step draws first.
    shape = [len(state.built.seed_states), 2]
    return tf.unstack(tf.random.stateless_uniform(shape, seed, 0, 1 << 30, tf.int64))


@contextlib.contextmanager
def _frozen_layers(state: _State, tower: Tower) -> Iterator[None]:
    """Make a BatchNormalization that the phase freezes use its stored statistics, as ours does."""
    import keras

    weights = state.built.weights
    frozen = {id(weights[name]) for name in weights if tower.is_frozen(f"{state.scope}/{name}")}
    layers = [
        layer
        for layer in (all_layers(state.built.model) if frozen else ())
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        if any(id(weight) in frozen for weight in layer.weights if weight is not layer.beta)
    ]
    for layer in layers:
        layer.trainable = False
    try:
        yield
    finally:
        for layer in layers:
            layer.trainable = True


def _penalties(state: _State) -> list[tf.Tensor]:
    trainable = set(map(id, state.built.model.trainable_weights))
    return [
        weight.regularizer(state.values[name])
        for name, weight in state.built.weights.items()
        if weight.regularizer is not None and id(weight) in trainable
    ]


def _register_updates(
    changed: dict[str, tf.Tensor], state: _State, tower: Tower
) -> dict[str, tf.Tensor]:
    """Have the step assign the mean, over all micro-batches, of each value that a call changed."""
    kept = {}
    for name, value in changed.items():
        if state.built.weights[name].trainable:
            raise InputError(
                f"A Keras layer assigns to its trainable weight {state.scope}/{name} as it is "
                "called, as SpectralNormalization does. Only an optimiser may change that. Compute "
                "with a changed copy, or use a constraint."
            )
        if not tower.is_frozen(f"{state.scope}/{name}"):
            kept[name] = tf.stop_gradient(tf.ensure_shape(value, state.values[name].shape))
    variables = [state.variables[name] for name in kept]

    def assignments(*sums: tf.Tensor) -> Assignments:
        means = (total / tower.num_microbatches for total in sums)
        return [
            (v, tf.cast(mean, v.dtype) if v.dtype.is_floating else v + _rounded(mean, v.dtype))
            for v, mean in zip(variables, means)
        ]

    if kept:
        # Of an integer only the change is summed, since float32 cannot hold a large one.
        summed = [x if v.dtype.is_floating else x - v for v, x in zip(variables, kept.values())]
        tower.after_step([tf.cast(x, tf.float32) for x in summed], assignments)
    return kept


def _rounded(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.round(value), dtype)


def _as_float32(value: Any, tower: Tower) -> Any:
    is_reduced = tf.is_tensor(value) and value.dtype == tower.dtype != tf.float32
    return tf.cast(value, tf.float32) if is_reduced else value


def _warn_if_synchronized(built: "Built") -> None:
    for layer in all_layers(built.model):
        if getattr(layer, "synchronized", False):
            log.warning(
                "%s is not synchronized: it normalises each tower's examples alone. "
                "launcher.layers.batch_norm follows trainer.sync_batch_norm.",
                layer.name,
            )
            return
