"""Looking inside a step's graph: its layers, and the first op whose value is not finite.

Nothing here changes a variable.
"""

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from launcher.compat import tracebacks
from launcher.core.arrays import Array
from launcher.core.variables import plain_name
from launcher.distributed.determinism import needed_ops

Fetch = Callable[[Any], Any]  # runs the step's forward and backward pass, for these fetches

# A layer's output is taken after these, so that its share of zeros shows dead units.
_ACTIVATIONS = {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Identity", "Cast"}
_OF_SHAPES = {"Shape", "ShapeN", "Size", "Rank"}
_NOISE = re.compile("Random|TruncatedNormal")
_FINITE, _INFINITE, _NAN = range(3)


class Layer(NamedTuple):
    """The trainable variables of one scope, and the tensors that enter and leave their ops."""

    name: str
    variables: list[tf.Variable]
    input: tf.Tensor | None
    output: tf.Tensor | None


def find_layers(
    loss: tf.Tensor, inputs: Sequence[tf.Tensor], variables: Sequence[tf.Variable]
) -> list[Layer]:
    """Return the layers of the forward pass that ends in `loss`.

    A layer's ops combine its variables with a batch that depends on the `inputs` or on noise. One
    that the loss does not need, or that lies in a loop, has no input and no output.
    """
    needed = needed_ops([loss.op])
    ops = [op for op in loss.graph.get_operations() if op in needed]  # in the order of their making
    scopes: dict[str, list[tf.Variable]] = collections.defaultdict(list)
    weights: dict[tf.Operation, set[str]] = {}  # the scopes behind each op that sees no data
    for variable in variables:
        scope = variable.op.name.rpartition("/")[0] or variable.op.name
        scopes[scope].append(variable)
        weights[variable.op] = {scope}
    of_data = {tensor.op for tensor in inputs} | {op for op in ops if _NOISE.search(op.type)}
    first: dict[str, tf.Tensor] = {}
    last: dict[str, tf.Tensor] = {}
    for op in ops:
        used = set().union(*(weights.get(tensor.op, ()) for tensor in op.inputs))
        data = [tensor for tensor in op.inputs if tensor.op in of_data]
        if not data:
            weights.setdefault(op, used)
        elif op.outputs and op.type not in _OF_SHAPES:
            of_data.add(op)
            if op.outputs[0].shape.rank in (0, 1):  # such as BatchNorm's offset for each channel
                weights[op] = used if _is_float(op.outputs[0]) else set()
                continue
            for scope in used if _is_float(op.outputs[0]) else ():
                first.setdefault(scope, data[0])
                last[scope] = op.outputs[0]
    for scope, output in last.items():
        while len(readers := [op for op in output.consumers() if op in of_data]) == 1:
            if readers[0].type not in _ACTIVATIONS:
                break
            last[scope] = output = readers[0].outputs[0]
    return [Layer(name, own, first.get(name), last.get(name)) for name, own in scopes.items()]


def statistics_of(tensor: tf.Tensor) -> dict[str, tf.Tensor]:
    """Build the shape, the mean, the standard deviation and the share of zeros of a tensor."""
    with tf.device(tensor.device):
        x = tf.cast(tensor, tf.float64)
        moments = {"mean": tf.reduce_mean(x), "std": tf.math.reduce_std(x)}
        return moments | {"zeros": tf.math.zero_fraction(x), "shape": tf.shape(x)}


class Fault(NamedTuple):
    """A tensor that is not finite, although the inputs of its op are, and its value."""

    tensor: tf.Tensor
    value: Array

    def rows(self, batch_size: int) -> list[int]:
        """Return the examples at fault, which are all if the tensor has no row for each."""
        if self.value.shape[:1] != (batch_size,):
            return list(range(batch_size))
        return np.flatnonzero(~np.isfinite(self.value).reshape(batch_size, -1).all(1)).tolist()

    def __str__(self) -> str:
        op, bad = self.tensor.op, self.value[~np.isfinite(self.value)]
        kinds = " and ".join(map(str, np.unique(bad)))
        found = f"{kinds} in {bad.size:,} of {self.value.size:,} values"
        if op.type == "ReadVariableOp":
            name = plain_name(op.inputs[0].op.name)
            return f"The variable {name} has {found}, from an earlier step's gradient or rate."
        if all(source.op.type == "Unstage" for source in op.inputs):
            return f"The {'constant' if op.type == 'Const' else 'input'} {op.name} has {found}."
        makers = "".join(f"\n{tracebacks.place(frame)}" for frame in tracebacks.makers_of(op)[-1:])
        return f"The first op at fault is {op.name} ({op.type}), which gives {found}.{makers}"


def first_fault(ends: Iterable[tf.Tensor], fed: Iterable[tf.Tensor], fetch: Fetch) -> Fault | None:
    """Return the origin of the first of `ends` that is not finite, or None if all are.

    The search goes backwards, so it passes over an infinity that does no harm, such as a mask's.
    It stops at the tensors that `fetch` has `fed`.
    """
    ends = list(ends)
    ops = needed_ops(end.op for end in ends) - needed_ops(tensor.op for tensor in fed)
    sources = (tensor for op in ops for tensor in op.inputs)
    tensors = {tensor.name: tensor for tensor in (*ends, *sources) if _is_float(tensor)}
    states = fetch({name: _state(tensor) for name, tensor in tensors.items()})
    tensor = next((end for end in ends if states.get(end.name)), None)
    while tensor is not None:
        worst = max(tensor.op.inputs, key=lambda source: states.get(source.name, 0), default=None)
        if worst is None or not states.get(worst.name):
            return Fault(tensor, np.asarray(fetch(tensor), np.float64))
        tensor = worst
    return None


def _state(tensor: tf.Tensor) -> tf.Tensor:
    """Build `_NAN` if the tensor holds one, `_INFINITE` if it holds an infinity, else `_FINITE`."""
    with tf.device(tensor.device):
        has_nan, has_inf = (
            tf.reduce_any(test(tensor)) for test in (tf.math.is_nan, tf.math.is_inf)
        )
        return tf.where(has_nan, _NAN, tf.where(has_inf, _INFINITE, _FINITE))


def _is_float(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating and tensor.graph.is_fetchable(tensor.op)
