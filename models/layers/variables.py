"""Variables whose first value depends on the seed and their name alone."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.config.settings import Positive
from launcher.core.arrays import derive_seed
from launcher.core.variables import plain_name
from launcher.models.base.tower import current_tower

Distribution = Literal["truncated-normal", "normal", "uniform"]
InitializerName = Literal["he", "xavier", "fan-in", Distribution]
Initializer = InitializerName | tuple[Distribution, Positive]  # with a deviation or a bound

_USUAL_SCALE = 0.01


def random_variable(
    name: str,
    shape: Sequence[int],
    initializer: Initializer,
    fan_in: int | None = None,
    trainable: bool = True,
) -> tf.Variable:
    """Get or make a float32 variable with a random initial value.

    Args:
        name: Its name in the current scope.
        shape: Its shape, whose last two dimensions are inputs and outputs.
        initializer: he is normal by fan-out (He et al. 2015); xavier is uniform (Glorot and Bengio
            2010); fan-in is uniform within 1 / sqrt(fan-in). normal and truncated-normal have the
            standard deviation 0.01, and uniform has that bound, unless a pair gives another.
        fan_in: The number of inputs of a unit, where `shape` does not give it.
        trainable: Whether the optimiser changes it.

    Returns:
        The variable or, outside training, a constant with its value.
    """
    seed = derive_seed(
        current_tower().seed, plain_name(f"{tfv1.get_variable_scope().name}/{name}".lstrip("/"))
    )
    inputs, outputs = fan_in or math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]

    kind, scale = (initializer, _USUAL_SCALE) if isinstance(initializer, str) else initializer
    squares = {"he": 2 / outputs, "xavier": 6 / (inputs + outputs), "fan-in": 1 / inputs}
    scale = math.sqrt(squares[kind]) if kind in squares else scale

    def first_value(*_: Any, **__: Any) -> tf.Tensor:
        seeds = tf.constant([seed, 0], tf.int64)
        if kind in ("he", "normal"):
            return tf.random.stateless_normal(shape, seeds, stddev=scale)
        if kind == "truncated-normal":
            return tf.random.stateless_truncated_normal(shape, seeds, stddev=scale)
        return tf.random.stateless_uniform(shape, seeds, -scale, scale)

    return tfv1.get_variable(name, shape, tf.float32, first_value, trainable=trainable)


def filled_variable(
    name: str, shape: Sequence[int], value: float = 0.0, trainable: bool = True
) -> tf.Variable:
    """Get or make a float32 variable whose elements all start at `value`."""
    return tfv1.get_variable(
        name, shape, tf.float32, tfv1.constant_initializer(value), trainable=trainable
    )


def scope(name: str) -> Any:
    """Return a context in which the names of variables start with `name/`."""
    return tfv1.variable_scope(name)
