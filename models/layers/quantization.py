"""Quantisation-aware training (Jacob et al. 2018): 8-bit rounding, passed straight through.

The rounding is made of plain ops, because TensorFlow's fake-quant gradients have no deterministic
GPU kernel. Outside training nothing is rounded, so scores and float exports are those of the float
network. An int8 export takes the ranges from the marks that `marking_ranges` leaves in its graph.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

from launcher.models.base.tower import Assignments, current_tower
from launcher.models.layers.variables import filled_variable

RANGE = "int8_range"  # ends the name of each variable that holds [-lowest, highest]

_MOMENTUM = 0.99
# A range follows a power mean of the examples' extremes. Unlike the batch's maximum, that is a sum,
# which does not depend on how the batch is divided.
_POWER = 4
_TINY = 1e-8

_is_marking = contextvars.ContextVar("is_marking", default=False)


@contextlib.contextmanager
def marking_ranges() -> Iterator[None]:
    """Inside the block, a graph of constants gets a FakeQuant op for each learned range."""
    token = _is_marking.set(True)
    try:
        yield
    finally:
        _is_marking.reset(token)


def quantize_activation(name: str, x: tf.Tensor, is_on: bool = True) -> tf.Tensor:
    """In training, round `x` to 256 levels of a range that is kept in NAME/int8_range."""
    if not is_on:
        return x
    tower, extent = current_tower(), filled_variable(f"{name}/{RANGE}", [2], trainable=False)
    if not tower.training:
        if not _is_marking.get():
            return x
        below, above = tf.get_static_value(extent).tolist()
        return tf.quantization.fake_quant_with_min_max_args(x, -below, max(above, _TINY))

    values = tf.cast(x, tf.float32)
    rows = tf.reshape(tf.stop_gradient(values), [tf.shape(x)[0], -1])
    extremes = tf.nn.relu(tf.stack([-tf.reduce_min(rows, 1), tf.reduce_max(rows, 1)]))

    def assignments(total: tf.Tensor) -> Assignments:
        seen = (total / tower.num_microbatches) ** (1 / _POWER)
        # It widens at once, so that clipping never holds back the activations that it follows.
        return [(extent, tf.maximum(seen, _MOMENTUM * extent + (1 - _MOMENTUM) * seen))]

    tower.after_step([tf.reduce_mean(extremes**_POWER, 1)], assignments)
    step = tf.maximum(tf.reduce_sum(extent) / 255, _TINY)
    lowest = -tf.round(extent[0] / step) * step
    unbounded = tf.where(tf.equal(tf.reduce_sum(extent), 0), 1 / _TINY, 0.0)  # at the first step
    clipped = tf.clip_by_value(values, lowest - unbounded, lowest + 255 * step + unbounded)
    return tf.cast(_rounded(clipped, step), x.dtype)


def quantize_kernel(kernel: tf.Tensor) -> tf.Tensor:
    """In training, round each output channel of a kernel to 255 levels around 0.

    Folding a BatchNorm in only scales each channel, so an export rounds to the same levels.
    """
    if not current_tower().training:
        return kernel
    largest = tf.reduce_max(tf.abs(kernel), list(range(kernel.shape.rank - 1)))
    return _rounded(kernel, tf.maximum(largest / 127, _TINY))


def _rounded(x: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    return x + tf.stop_gradient(tf.round(x / step) * step - x)
