"""Refusing the variables of a tower that are not made by `get_variable`.

Other towers could not share them, nor could evaluation and export give them their values.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from launcher.compat.keras_internals import failed_in_a_built_layer, variable_maker
from launcher.core.errors import InputError
from launcher.models.layers.keras_model import was_inside_a_keras_model

_BARE_LAYER = (
    "{}.build_graph calls a bare Keras layer, whose variables the launcher cannot keep. Wrap the "
    "layers in launcher.KerasModel(build), where build() makes a Keras 3 model (import keras)."
)
_BARE_OPTIMIZER = (
    "{}.build_graph makes a Keras optimiser, and so one for each tower. Give Objective a function "
    "that makes it, such as lambda: keras.optimizers.Adam()."
)
_BARE_RANDOM_OP = (
    "{}.build_graph uses keras.random outside a launcher.KerasModel, where its state is not kept. "
    "Use tf.random or current_tower().noise."
)
_BARE_VARIABLE = (
    "{}.build_graph makes a trainable tf.Variable, which towers cannot share, and eval and export "
    "cannot load. Use tf.compat.v1.get_variable."
)


@contextlib.contextmanager
def refusing_stray_variables(model_name: str) -> Iterator[None]:
    """Raise `InputError` if the block, a call of `build_graph`, makes or uses such variables."""
    problems: list[str] = []

    def create(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        maker, problem = variable_maker(), None
        if maker is None and arguments.get("trainable") is not False:
            problem = _BARE_VARIABLE.format(model_name)
        elif maker not in (None, "get_variable"):
            problem = _advice(maker).format(model_name)
        if problem:
            problems.append(problem)
            raise InputError(problem)
        return next_creator(**arguments)

    try:
        with tf.variable_creator_scope(create):
            yield
    except Exception as error:
        if problems:  # Keras has added its own words to the error
            raise InputError(problems[0]) from error
        if failed_in_a_built_layer(error) and not was_inside_a_keras_model(error):
            raise InputError(_BARE_LAYER.format(model_name)) from error
        raise


def _advice(module: str) -> str:
    if ".optimizers" in module:
        return _BARE_OPTIMIZER
    return _BARE_RANDOM_OP if ".random" in module else _BARE_LAYER
