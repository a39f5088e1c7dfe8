"""Giving a model its trained weights outside training: as constants, or as refillable slots."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat import onednn
from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError, listing
from launcher.core.variables import GLOBAL_STEP

Recipe = Callable[[Weights], Array]  # makes a slot's value from the weights

_SLOTS = "launcher_weight_slots"  # the graph collection


@dataclasses.dataclass(frozen=True)
class _Slot:
    """A buffer on one device. It is in no collection of variables."""

    recipe: Recipe
    value: tf.Tensor
    feed: tf.Tensor
    fill: tf.Operation
    is_precomputed: bool


def constant_weights(weights: Weights) -> contextlib.AbstractContextManager[set[str]]:
    """Make `get_variable` return constants from `weights`, by names relative to this scope.

    Yields:
        The set of names that have been asked for, which grows as the graph is built.

    Raises:
        InputError: At the end, if a variable was missing or had another shape.
    """
    return _given(weights, lambda name: tf.constant(weights[name], name=name))


def slot_weights(weights: Weights) -> contextlib.AbstractContextManager[set[str]]:
    """Do as `constant_weights` does, but keep the values out of the graph. See `fill_slots`."""
    return _given(weights, lambda name: _add_slot(lambda found: found[name], weights[name], name))


def fill_slots(session: tfv1.Session, weights: Weights) -> None:
    """Give the values that follow from `weights` to the slots that the session's graph reads."""
    slots = [slot for slot in session.graph.get_collection(_SLOTS) if slot.value.consumers()]
    if slots:
        feeds = {slot.feed: slot.recipe(weights) for slot in slots}
        session.run([slot.fill for slot in slots], feeds)


def keep_precomputed_filters() -> None:
    """Let oneDNN keep the precomputed filters of the default graph. A session then fills once."""
    for slot in tfv1.get_collection(_SLOTS):
        for op in slot.value.consumers() if slot.is_precomputed else ():
            if op.type == "Conv2D" and op.inputs[1] is slot.value:
                onednn.keep_filter(op)


def is_slot(weight: tf.Tensor | tf.Variable) -> bool:
    """Tell whether `slot_weights` gave this weight, or `precomputed` did from such weights."""
    return any(slot.value is weight for slot in tfv1.get_collection(_SLOTS))


def precomputed(
    function: Callable[..., Any], *weights: Any, shape: Sequence[int] | None = None
) -> Any:
    """Give `function(*weights)`, computed once by NumPy where the weights cannot change.

    Args:
        function: Arithmetic that works on arrays and on tensors. Its result has the dtype of its
            first argument.
        weights: What `get_variable` or this function returned.
        shape: That of the result, if it is not the first argument's.
    """
    if any(isinstance(weight, tf.Variable) for weight in weights):
        return function(*weights)
    recipes = {slot.value.ref(): slot.recipe for slot in tfv1.get_collection(_SLOTS)}
    if all(weight.ref() in recipes for weight in weights):
        parts = [recipes[weight.ref()] for weight in weights]
        spec = tf.TensorSpec(shape or weights[0].shape, weights[0].dtype)
        with tf.init_scope():
            return _add_slot(lambda found: function(*(part(found) for part in parts)), spec)
    values = [tf.get_static_value(weight) for weight in weights]
    if any(value is None for value in values):
        return function(*weights)
    return tf.constant(function(*values))


def mismatch(name: str, shape: Sequence[int], weights: Weights) -> str:
    """Return a line that says why `weights` cannot give the variable `name` of this shape."""
    found = f"has shape {list(weights[name].shape)}" if name in weights else "is missing"
    return f"{name} {found}; the model needs {list(shape)}"


@contextlib.contextmanager
def _given(weights: Weights, make: Callable[[str], tf.Tensor]) -> Iterator[set[str]]:
    tensors: dict[str, tf.Tensor] = {}
    asked: set[str] = set()
    problems: list[str] = []

    def getter(
        getter: Any, name: str, shape: Any = None, initializer: Any = None, **rest: Any
    ) -> Any:
        if name not in tensors:
            asked.add(name)
            if shape is None and not callable(initializer):
                shape = getattr(initializer, "shape", None)
            wanted = tf.TensorShape(shape)
            with tf.init_scope():
                if name in weights and wanted.is_compatible_with(weights[name].shape):
                    tensors[name] = make(name)
                else:
                    problems.append(mismatch(name, wanted.as_list() if wanted else [], weights))
                    tensors[name] = tf.zeros(wanted.as_list() if wanted else [])
        return tensors[name]

    # All of TensorFlow's and tensorpack's getters of the global step look in this collection.
    if GLOBAL_STEP in weights and not tfv1.get_collection(tfv1.GraphKeys.GLOBAL_STEP):
        tensors[GLOBAL_STEP] = make(GLOBAL_STEP)
        tfv1.add_to_collection(tfv1.GraphKeys.GLOBAL_STEP, tensors[GLOBAL_STEP])
    scope = tfv1.VariableScope(False, custom_getter=getter)
    try:
        with tfv1.variable_scope(scope, auxiliary_name_scope=False):
            yield asked
    except AttributeError as error:
        used = [name for name, tensor in tensors.items() if tensor is error.obj]
        if not used:
            raise
        raise InputError(
            f"Outside training, the variable {used[0]} is a plain tensor. Call its methods, such "
            "as assign, only under `if self.training:`."
        ) from error
    if problems:
        raise InputError(f"The weights do not fit the model. Check its config:{listing(problems)}")


def _add_slot(recipe: Recipe, like: Array | tf.TensorSpec, name: str | None = None) -> tf.Tensor:
    dtype, shape = tf.as_dtype(like.dtype), like.shape
    shared_name = tfv1.get_default_graph().unique_name("slot")
    handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=shared_name)
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype, name=name)
    feed = tfv1.placeholder(dtype, shape)
    fill = tf.raw_ops.AssignVariableOp(resource=handle, value=feed)
    tfv1.add_to_collection(_SLOTS, _Slot(recipe, value, feed, fill, is_precomputed=name is None))
    return value
