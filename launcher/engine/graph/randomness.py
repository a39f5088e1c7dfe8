"""Making ordinary random ops, such as dropout's, functions of the seed and the step."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from launcher.compat.tensorflow_internals import is_random, nodes_in_functions, replace_uses
from launcher.core.arrays import derive_seed
from launcher.core.console import log
from launcher.core.variables import plain_name
from launcher.distributed.determinism import random_ops
from launcher.models.base.tower import Tower

_STATELESS = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformInt,
}
_INEXACT = (
    "%s (%s) has random state that is not saved, so resuming will not be exact. Use "
    "current_tower().noise."
)


def key_by_step(results: Sequence[tf.Tensor | tf.Operation], tower: Tower) -> None:
    """Replace the stateful random ops behind `results`. Their hidden state is in no checkpoint."""
    _key(random_ops(getattr(result, "op", result) for result in results), tower)


@contextlib.contextmanager
def keying_new_ops(tower: Tower) -> Iterator[None]:
    """Do as `key_by_step` does for the ops that the block makes, such as an optimiser's noise."""
    graph = tf.compat.v1.get_default_graph()
    before = graph.version
    yield
    _key([op for op in graph.get_operations()[before:] if is_random(op.type)], tower)


def warn_of_nested_ops(graph: tf.Graph) -> None:
    """Name the random ops that cannot be replaced, because they are inside functions."""
    nested = {node.name: node.op for node in nodes_in_functions(graph) if is_random(node.op)}
    for name, kind in nested.items():
        log.warning(_INEXACT, f"{name}, inside a cond, a loop or a tf.function,", kind)


def _key(ops: Sequence[tf.Operation], tower: Tower) -> None:
    for op in ops:
        name = plain_name(op.name)
        if op.type in _STATELESS:
            seed = tower.step_seed(name) + tf.stack([tf.cast(tower.offset, tf.int64), 0])
            _replace(op, seed)
        elif tower.index == 0:
            log.warning(_INEXACT, name, op.type)


def key_by_name(variables: Sequence[tf.Variable], seed: int) -> None:
    """Replace the random ops in initialisers, whose seeds would depend on the graph's size."""
    for variable in variables:
        own_seed = derive_seed(seed, plain_name(variable.name))
        for number, op in enumerate(random_ops([variable.initializer])):
            if op.type in _STATELESS:
                _replace(op, tf.constant([own_seed, number], tf.int64))


def _replace(op: tf.Operation, seed: tf.Tensor) -> None:
    (output,) = op.outputs
    extra = dict(zip(("minval", "maxval"), op.inputs[1:])) or {"dtype": output.dtype}
    replace_uses(output, _STATELESS[op.type](shape=op.inputs[0], seed=seed, **extra))
