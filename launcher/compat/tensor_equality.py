"""`==` and `!=` on a graph's tensors, which TensorFlow takes to compare the Python objects.

So `tokens != 0` is simply True. TensorFlow's and tensorpack's own code relies on that, and so does
`in`; those comparisons are left alone.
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

from launcher.core.console import log

_OPERATORS = {"__eq__": tf.math.equal, "__ne__": tf.math.not_equal}
_STOCK = {name: getattr(tf.Tensor, name) for name in _OPERATORS}
_MEAN_OBJECTS = ("tensorflow", "tensorpack", "tf_keras")
_VALUES = (numbers.Number, str, bytes, np.ndarray, np.generic, tf.Tensor, tf.Variable)

_Handler = Callable[[str, tf.Tensor, Any, FrameType], Any]


def comparing_elements() -> contextlib.AbstractContextManager[None]:
    """Make the operators compare values inside the block, as code for Keras 3 expects."""
    return _handled_by(lambda name, tensor, other, _: _OPERATORS[name](tensor, other))


@contextlib.contextmanager
def naming_comparisons() -> Iterator[None]:
    """Warn of each line in the block that uses the operators. They still compare objects."""
    places: dict[str, None] = {}

    def note(name: str, tensor: tf.Tensor, other: Any, caller: FrameType) -> Any:
        result = _STOCK[name](tensor, other)
        if isinstance(result, bool):
            places[f"{caller.f_code.co_filename}, line {caller.f_lineno}"] = None
        return result

    with _handled_by(note):
        yield
    for place in places:
        log.warning(
            "%s: in build_graph, == and != on a tensor give one Python bool, whatever its values. "
            "Use tf.equal or tf.not_equal.",
            place,
        )


@contextlib.contextmanager
def _handled_by(handler: _Handler) -> Iterator[None]:
    def operator(name: str) -> Callable[[tf.Tensor, Any], Any]:
        def compare(tensor: tf.Tensor, other: Any) -> Any:
            frame = inspect.currentframe()
            caller = frame and frame.f_back
            is_of_values = tf.is_symbolic_tensor(tensor) and isinstance(other, _VALUES)
            if is_of_values and caller and _wrote_the_operator(caller):
                return handler(name, tensor, other, caller)
            return _STOCK[name](tensor, other)

        return compare

    before = {name: getattr(tf.Tensor, name) for name in _OPERATORS}
    for name in _OPERATORS:
        setattr(tf.Tensor, name, operator(name))
    try:
        yield
    finally:
        for name, method in before.items():
            setattr(tf.Tensor, name, method)


def _wrote_the_operator(caller: FrameType) -> bool:
    if caller.f_globals.get("__name__", "").partition(".")[0] in _MEAN_OBJECTS:
        return False
    return dis.opname[caller.f_code.co_code[caller.f_lasti]] == "COMPARE_OP"
