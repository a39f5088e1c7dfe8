"""Makes `==` and `!=` compare the values of a graph's tensors and variables.

TensorFlow compares the Python objects there, so `tokens != 0` is simply True. Its own code and
tensorpack's rely on that, and so does `in`; those comparisons are left alone.
"""

import contextlib
import dis
import inspect
import numbers
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

_OPERATORS = {"__eq__": tf.math.equal, "__ne__": tf.math.not_equal}
_MEAN_OBJECTS = ("tensorflow", "tensorpack", "tf_keras")
_ARRAYS = (list, tuple, np.ndarray, np.generic, tf.Tensor, tf.Variable)


@contextlib.contextmanager
def comparing_elements() -> Iterator[None]:
    """Make the operators compare values inside the block."""
    before = {(kind, name): getattr(kind, name) for kind, name in _COMPARING}
    for (kind, name), method in _COMPARING.items():
        setattr(kind, name, method)
    try:
        yield
    finally:
        for (kind, name), method in before.items():
            setattr(kind, name, method)


def _operator(kind: type, name: str) -> Callable[[Any, Any], Any]:
    stock = getattr(kind, name)

    def compare(tensor: Any, other: Any) -> Any:
        frame = inspect.currentframe()
        caller = frame and frame.f_back
        is_of_values = isinstance(other, (numbers.Number, str, bytes, *_ARRAYS))
        if is_of_values and not tf.executing_eagerly() and caller and _wrote_the_operator(caller):
            return _OPERATORS[name](tensor, other)
        return stock(tensor, other)

    return compare


def _wrote_the_operator(caller: FrameType) -> bool:
    if caller.f_globals.get("__name__", "").partition(".")[0] in _MEAN_OBJECTS:
        return False
    return dis.opname[caller.f_code.co_code[caller.f_lasti]] == "COMPARE_OP"


_COMPARING = {
    (kind, name): _operator(kind, name) for kind in (tf.Tensor, tf.Variable) for name in _OPERATORS
}
