"""What the launcher needs from Keras 3 and tf_keras, and that has no public name there."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from typing import Any

_PACKAGES = ("keras", "tf_keras")
_GLOBAL_SEED_GENERATOR = "global_seed_generator"


def is_of_keras(kind: Any) -> bool:
    """Return whether a class or a function is one of Keras 3 or of tf_keras."""
    return getattr(kind, "__module__", "").partition(".")[0] in _PACKAGES


def variable_maker() -> str | None:
    """Say, inside a variable creator, who makes the variable.

    That is "get_variable", the outermost module of Keras that is at work, or None.
    """
    maker, frame = None, inspect.currentframe()
    while frame := frame and frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("tensorflow.") and frame.f_code.co_name == "get_variable":
            return "get_variable"
        if module.partition(".")[0] in _PACKAGES:
            maker = module
    return maker


def failed_in_a_built_layer(error: Exception) -> bool:
    """Return whether `error` passed through a call of a Keras layer that has variables."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
            layer = next(iter(frame.f_locals.get("args", ())), None)
            kinds = [kind.__module__ for kind in type(layer).__mro__ if is_of_keras(kind)]
            if kinds and not any("legacy_tf_layers" in module for module in kinds):
                return bool(getattr(layer, "built", False) and getattr(layer, "variables", ()))
    return False


@contextlib.contextmanager
def as_global_seed_generator(generator: Any) -> Iterator[None]:
    """Make Keras 3's random ops that are given no seed draw from `generator`."""
    from keras.src.backend.common import global_state

    before = global_state.get_global_attribute(_GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(_GLOBAL_SEED_GENERATOR, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(_GLOBAL_SEED_GENERATOR, before)


def all_layers(model: Any) -> list[Any]:
    """Return a Keras 3 model and the layers in it, however deeply nested."""
    return model._flatten_layers()


def with_mask_of(source: Any, tensor: Any) -> Any:
    """Return `tensor`, with the mask that Keras 3 has attached to `source`."""
    from keras.src.backend.common import masking

    masking.set_keras_mask(tensor, masking.get_keras_mask(source))
    return tensor


def as_keras_variable(variable: Any) -> Any:
    """Return a Keras 3 variable whose value is the `tf.Variable` itself, under the same path."""
    import keras

    wrapped = keras.Variable(variable, name=variable.op.name.replace("/", "_"))
    wrapped._path, wrapped._constraint = variable.op.name, variable.constraint
    assert wrapped.value is variable
    return wrapped
