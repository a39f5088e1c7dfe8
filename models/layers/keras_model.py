"""A Keras 3 model inside `build_graph`."""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat.keras_internals import all_layers, as_global_seed_generator, with_mask_of
from launcher.compat.tensorflow_internals import comparing_elements, eager_value
from launcher.core.arrays import derive_seed
from launcher.core.errors import InputError
from launcher.core.variables import BATCH_NOISE, FIRST_VALUES, plain_name
from launcher.distributed.determinism import needed_ops
from launcher.models.base.tower import AddedLoss, Assignments, Tower, current_tower, draws_by_shape

if TYPE_CHECKING:
    from launcher.models.layers.keras_build import Built


@dataclasses.dataclass(frozen=True)
class _State:
    """A KerasModel in one tower. The dicts are by the names of `built.weights`."""

    built: "Built"
    variable_scope: tfv1.VariableScope
    variables: dict[str, tf.Variable]  # or, outside training, their values
    values: dict[str, tf.Tensor]  # as the calls so far have left them
    calls: int = 0

    @property
    def scope(self) -> str:
        """The start of the variables' names, without the tower's prefix."""
        return plain_name(self.variable_scope.name)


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
        if not callable(build) or hasattr(type(build), "trainable_weights"):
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
        kwargs["training"] = tower.training if training is None else training
        state = self._state_for(tower, args, kwargs)
        outputs, losses, changed = _call(state, tower, args, kwargs)
        changed = _register_updates(changed, state, tower) if tower.training else {}
        tower.keras_states[self] = dataclasses.replace(
            state, values=state.values | changed, calls=state.calls + 1
        )
        if losses:
            total = tf.add_n([tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in losses])
            names = [f"{state.scope}/{name}" for name in state.variables]
            tower.added_losses.append(AddedLoss(total, names))
        return keras.tree.map_structure(lambda x: _as_float32(x, tower), outputs)

    def _state_for(self, tower: Tower, args: Any, kwargs: Any) -> _State:
        """Make the model if need be, and in this tower the variables that the call may use."""
        from launcher.models.layers.keras_build import build_eagerly, with_weights_for

        if (key := (tower.seed, tower.dtype)) not in self._built:
            # Twins from one function must start apart, whatever other models the tower has.
            twins = sum(other._label() == self._label() for other in tower.keras_states)
            seed = derive_seed("keras", tower.seed, self._label(), twins)
            self._built[key] = build_eagerly(self._build, self._name, seed, tower.dtype)
        built = self._built[key] = with_weights_for(self._built[key], args, kwargs)
        state = tower.keras_states.get(self) or _first_state(built, tower)
        trainable = set(map(id, built.model.trainable_weights))
        with tfv1.variable_scope(state.variable_scope, auxiliary_name_scope=False):
            new = {
                name: _variable(name, weight, id(weight) in trainable)
                for name, weight in built.weights.items()
                if name not in state.variables
            }
        values = {name: tf.convert_to_tensor(variable) for name, variable in new.items()}
        return dataclasses.replace(
            state, built=built, variables=state.variables | new, values=state.values | values
        )

    def _label(self) -> object:
        """Return what tells this model from the others before it is built."""
        build = getattr(self._build, "func", self._build)
        name = getattr(build, "__name__", "")
        if self._name or name != "<lambda>":
            return self._name or name
        plain = [
            value for value in build.__code__.co_consts if isinstance(value, str | int | float)
        ]
        return build.__code__.co_names, plain


def _first_state(built: "Built", tower: Tower) -> _State:
    reuses = tfv1.get_variable_scope().reuse
    with tfv1.variable_scope(built.name, auxiliary_name_scope=False) as scope:
        state = _State(built, scope, {}, {})
    own = set(map(id, built.weights.values()))
    for other in tower.keras_states.values():
        if other.scope == state.scope and not reuses:
            raise InputError(
                f"Two KerasModels are called {state.scope}. Name each, as in KerasModel(build, "
                'name="critic"), or call one twice to share its weights.'
            )
        if other.scope != state.scope and own & set(map(id, other.built.weights.values())):
            raise InputError(
                f"The KerasModels {other.scope} and {state.scope} share a layer, whose weights "
                "would drift apart. Make that layer a KerasModel of its own, and call it twice."
            )
    if tower.index == 0 and tower.count > 1:
        _refuse_synchronized(built)
    return state


def _call(
    state: _State, tower: Tower, args: Any, kwargs: Any
) -> tuple[Any, list[tf.Tensor], dict[str, tf.Tensor]]:
    """Call the Keras model on our values. Return its outputs, losses, and the values it changed."""
    import keras

    built, model = state.built, state.built.model
    given = [(built.weights[name], value) for name, value in state.values.items()]
    seeds, graph = _seeds(state, tower), tfv1.get_default_graph()
    given += zip(built.seed_states, seeds)
    first_op = graph.version
    given += [(found, tf.zeros(found.shape, found.dtype)) for found in model.metrics_variables]
    with (
        as_global_seed_generator(built.seed_generator),
        _frozen_layers(state, tower),
        keras.StatelessScope(given, collect_losses=True, initialize_variables=False) as scope,
        _normalising_by_weights(model),
        _refusing_other_state(state),
        comparing_elements(),
    ):
        before = {id(variable): scope.get_current_value(variable) for variable, _ in given}
        outputs = model(*args, **kwargs)
        after = {id(variable): scope.get_current_value(variable) for variable, _ in given}
        losses = [*scope.losses, *(() if state.calls else _penalties(state))]
    changed = {key: value for key, value in after.items() if value is not before[key]}
    if not tower.training and any(id(found) in changed for found in built.seed_states):
        for op in filter(draws_by_shape, graph.get_operations()[first_op:]):
            if seeds[0].op in needed_ops([op]):
                graph.add_to_collection(BATCH_NOISE, op)
    weights = built.weights.items()
    return outputs, losses, {name: changed[id(w)] for name, w in weights if id(w) in changed}


@contextlib.contextmanager
def _refusing_other_state(state: _State) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "capture an EagerTensor" not in str(error):
            raise
        raise InputError(
            f"The KerasModel {state.scope} keeps state outside its weights, as a lookup layer, a "
            "stateful RNN or a tf.Variable does. Use add_weight, and look tokens up in "
            "Examples.load or with a tf.lookup.StaticHashTable in build_graph."
        ) from error
    if len(state.built.model.weights) > len(state.built.weights):
        raise InputError(
            f"The KerasModel {state.scope} creates weights in a call after it was built. Create "
            "them in __init__ or build."
        )


@contextlib.contextmanager
def _normalising_by_weights(model: Any) -> Iterator[None]:
    """Make each Normalization read our values. It has cached those that it was adapted to."""
    import keras

    layers = [found for found in all_layers(model) if isinstance(found, keras.layers.Normalization)]
    cached = [(layer, layer.mean, layer.variance) for layer in layers if layer.built]
    try:
        for layer, _, _ in cached:
            layer.finalize_state()
        yield
    finally:
        for layer, mean, variance in cached:
            layer.mean, layer.variance = mean, variance


def was_inside_a_keras_model(error: Exception) -> bool:
    """Return whether `error` has come out of a call of a `KerasModel`."""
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
    if not (tf.is_tensor(value) and value.dtype == tower.dtype != tf.float32):
        return value
    return with_mask_of(value, tf.cast(value, tf.float32))


def _refuse_synchronized(built: "Built") -> None:
    for layer in all_layers(built.model):
        if getattr(layer, "synchronized", False):
            raise InputError(
                f"{layer.name} has synchronized=True, but would normalise each tower's examples "
                "alone. Leave that out, or use launcher.layers.batch_norm and "
                "trainer.sync_batch_norm."
            )
