"""Making ordinary random ops, such as dropout's, functions of the seed and the step."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from launcher.compat.tensorflow_internals import (
    is_random,
    nested_random_ops,
    replace_uses,
    replacing_nested_draws,
)
from launcher.core.arrays import derive_seed
from launcher.core.errors import InputError, listing
from launcher.core.variables import plain_name
from launcher.distributed.determinism import needed_ops, random_ops
from launcher.models.base.tower import Tower, stateless


def key_by_step(results: Sequence[tf.Tensor | tf.Operation], tower: Tower) -> None:
    """Replace the stateful random ops behind `results`. Their hidden state is in no checkpoint."""
    for op in random_ops(getattr(result, "op", result) for result in results):
        _replace(op, _seed(op.name, tower))


@contextlib.contextmanager
def keying_new_ops(tower: Tower) -> Iterator[None]:
    """Do as `key_by_step` does for the ops that the block makes, such as an optimiser's noise."""
    graph = tf.compat.v1.get_default_graph()
    before = graph.version
    yield
    for op in graph.get_operations()[before:]:
        if is_random(op.type):
            _replace(op, _seed(op.name, tower))


def keying_nested_ops(tower: Tower) -> contextlib.AbstractContextManager[None]:
    """Key the random ops that the block makes in a cond or a loop, with new noise for each turn."""
    numbers = itertools.count()  # Names repeat from one function to the next.

    def replace(op: tf.Operation, counters: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        seed = _seed(f"nested {next(numbers)}", tower)
        for counter in counters:
            seed = tf.random.fold_in(seed, tf.cast(counter, tf.int64))
        return stateless(op, seed)

    return replacing_nested_draws(replace)


def refuse_hidden_state(train_op: tf.Operation) -> None:
    """Raise `InputError` if the step still needs a stateful random op."""
    left = {
        plain_name(name)
        for op in needed_ops([train_op])
        for name in ([op.name] if is_random(op.type) else nested_random_ops(op))
    }
    if left:
        raise InputError(
            "These ops have random state that cannot be saved, so a resumed run would differ. Use "
            "current_tower().noise, move them out of any tf.function, or accept that with "
            f"trainer.deterministic=false:{listing(sorted(left))}"
        )


def key_by_name(variables: Sequence[tf.Variable], seed: int) -> None:
    """Replace the random ops in initialisers, whose seeds would depend on the graph's size."""
    for variable in variables:
        own_seed = derive_seed(seed, plain_name(variable.name))
        for number, op in enumerate(random_ops([variable.initializer])):
            _replace(op, tf.constant([own_seed, number], tf.int64))


def _seed(name: str, tower: Tower) -> tf.Tensor:
    return tower.step_seed(plain_name(name)) + tf.stack([tf.cast(tower.offset, tf.int64), 0])


def _replace(op: tf.Operation, seed: tf.Tensor) -> None:
    for output, replacement in zip(op.outputs, stateless(op, seed)):
        replace_uses(output, replacement)
