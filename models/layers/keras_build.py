"""Making a user's Keras 3 model, the same in every process, and naming its variables."""

import contextlib
import dataclasses
import random
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from launcher.compat.keras_internals import all_layers
from launcher.compat.tensorflow_internals import eager_thread
from launcher.core.arrays import derive_seed
from launcher.core.errors import InputError

_UNNAMED = re.compile(r"(functional|sequential)(_[0-9]+)?")


@dataclasses.dataclass(frozen=True)
class Built:
    """An eager Keras model. It is only the recipe of the graph, and the source of first values.

    Attributes:
        model: What `build` returned.
        name: The scope of its variables.
        weights: Its weights, by their names within that scope.
        seed_generator: Stands in for Keras's global one.
        seed_states: The state of that, and of each of the model's own seed generators.
        seed: Seeds the weights that a later call may add.
    """

    model: keras.Layer
    name: str
    weights: dict[str, keras.Variable]
    seed_generator: keras.random.SeedGenerator
    seed_states: list[keras.Variable]
    seed: int


def build_eagerly(build: Callable[[], Any], name: str | None, seed: int, dtype: tf.DType) -> Built:
    """Call the user's `build`, with initialisers seeded by `seed`, for `dtype` activations."""
    if keras.backend.backend() != "tensorflow":
        raise InputError("launcher.KerasModel needs KERAS_BACKEND=tensorflow. Set that.")
    policy = keras.config.dtype_policy() if dtype == tf.float32 else f"mixed_{dtype.name}"

    def make() -> Built:
        model = _checked(build())
        scope, generator = _valid(name or _name_of(model, build)), keras.random.SeedGenerator(0)
        return _described(Built(model, scope, {}, generator, [], seed))

    return _in_a_thread(make, seed, policy)


def with_weights_for(built: Built, args: Any, kwargs: Any) -> Built:
    """Return `built`, after creating any weights that a call with these arguments would."""
    if all(layer.built for layer in all_layers(built.model)):
        return built
    values = keras.tree.flatten((args, kwargs))
    specs = [_spec(value) for value in values if tf.is_tensor(value)]

    def call(*tensors: tf.Tensor) -> None:
        given = iter(tensors)
        flat = [next(given) if tf.is_tensor(value) else value for value in values]
        own_args, own_kwargs = keras.tree.pack_sequence_as((args, kwargs), flat)
        built.model(*own_args, **own_kwargs)

    def trace() -> Built:
        with keras.StatelessScope():  # which creates the weights, eagerly, as it ends
            tf.function(call, autograph=False).get_concrete_function(*specs)
        return _described(built)

    seed = derive_seed(built.seed, len(built.weights))
    return _in_a_thread(trace, seed, built.model.dtype_policy)


def _in_a_thread(work: Callable[[], Built], seed: int, policy: Any) -> Built:
    """A new thread has no default graph, and Keras numbers its layers there from 0."""

    def eagerly() -> Built:
        with eager_thread(seed), _seeded(seed), tf.device("/device:CPU:0"):
            keras.config.set_dtype_policy(policy)
            return work()

    with ThreadPoolExecutor(1, thread_name_prefix="keras") as thread:
        return thread.submit(eagerly).result()


def _spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else [], tensor.dtype)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed Python's generator, from which Keras draws its seeds, and NumPy's, for a while."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _checked(model: Any) -> keras.Layer:
    if not isinstance(model, keras.Layer):
        raise InputError(
            f"The build function of a KerasModel returned a {type(model).__module__}."
            f"{type(model).__name__}. Return a Keras 3 model: use `import keras`, since tf.keras "
            "is tf_keras here."
        )
    if not all(tf.is_tensor(weight.value) and _is_eager(weight) for weight in model.weights):
        raise InputError(
            f"The Keras model {model.name} was made in graph mode, and so has no values. Make it "
            "inside the build function of its KerasModel."
        )
    return model


def _is_eager(weight: keras.Variable) -> bool:
    return not tf.is_symbolic_tensor(getattr(weight.value, "handle", weight.value))


def _name_of(model: keras.Layer, build: Callable[[], Any]) -> str:
    function = getattr(getattr(build, "func", build), "__name__", "").lstrip("_")
    return function if _UNNAMED.fullmatch(model.name) and function.isidentifier() else model.name


def _described(built: Built) -> Built:
    """Return `built` with a name for each weight that has none yet."""
    model, weights = built.model, dict(built.weights)
    named = set(map(id, weights.values()))
    for weight in (weight for weight in model.weights if id(weight) not in named):
        path = unique = _valid(weight.path.removeprefix(f"{built.name}/"))
        for number in range(1, len(weights) + 1):  # nested models may repeat a layer's name
            if unique not in weights:
                break
            unique = f"{path}_{number}"
        weights[unique] = weight
    known = set(map(id, model.weights))
    states = [variable for variable in model.variables if id(variable) not in known]
    return dataclasses.replace(
        built, weights=weights, seed_states=[built.seed_generator.state, *states]
    )


def _valid(path: str) -> str:
    return re.sub(r"[^\w./-]", "_", path, flags=re.ASCII).lstrip("_-/") or "keras"
