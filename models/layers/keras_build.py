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

from launcher.compat.tensorflow_internals import eager_thread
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
    """

    model: keras.Layer
    name: str
    weights: dict[str, keras.Variable]
    seed_generator: keras.random.SeedGenerator
    seed_states: list[keras.Variable]


def build_eagerly(
    build: Callable[[], Any], name: str | None, seed: int, dtype: tf.DType, arguments: Any
) -> Built:
    """Call `build`, and create the model's weights if it has none yet.

    It runs in a thread of its own. That has no default graph, and Keras numbers its layers there
    from 0, whatever was built before.

    Args:
        build: The user's function.
        name: The name that the user gave, if any.
        seed: Seeds the initialisers.
        dtype: That of the activations.
        arguments: The (args, kwargs) of the first call.
    """
    if keras.backend.backend() != "tensorflow":
        raise InputError("launcher.KerasModel needs KERAS_BACKEND=tensorflow. Set that.")
    policy = keras.config.dtype_policy() if dtype == tf.float32 else f"mixed_{dtype.name}"
    args, kwargs = keras.tree.map_structure(_symbolic, arguments)

    def work() -> Built:
        with eager_thread(seed), _seeded(seed), tf.device("/device:CPU:0"):
            keras.config.set_dtype_policy(policy)
            model = _checked(build())
            if not model.built:
                model(*args, **kwargs)
            return _described(model, name or _name_of(model, build))

    with ThreadPoolExecutor(1, thread_name_prefix="keras") as thread:
        return thread.submit(work).result()


def _symbolic(value: Any) -> Any:
    if not tf.is_tensor(value):
        return value
    shape = value.shape.as_list()
    return keras.KerasTensor([None, *shape[1:]] if shape else [], value.dtype.name)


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


def _described(model: keras.Layer, name: str) -> Built:
    weights: dict[str, keras.Variable] = {}
    for weight in model.weights:
        path = unique = _valid(weight.path.removeprefix(f"{name}/"))
        for number in range(1, len(weights) + 1):  # nested models may repeat a layer's name
            if unique not in weights:
                break
            unique = f"{path}_{number}"
        weights[unique] = weight
    generator, known = keras.random.SeedGenerator(0), set(map(id, model.weights))
    states = [variable for variable in model.variables if id(variable) not in known]
    return Built(model, _valid(name), weights, generator, [generator.state, *states])


def _valid(path: str) -> str:
    return re.sub(r"[^\w./-]", "_", path, flags=re.ASCII).lstrip("_-/") or "keras"
