"""Gradient checkpointing: a block's activations are dropped, and recomputed for its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorpack.tfutils.collection import backup_collection, restore_collection

from launcher.compat.tensorflow_internals import is_random, replace_uses
from launcher.models.base.tower import current_tower
from launcher.models.layers.variables import scope

RecomputedBlock = Callable[[tf.Tensor], tf.Tensor]

RECOMPUTED_COLLECTION = "recomputed_blocks"
_RUN_ONCE = (tfv1.GraphKeys.UPDATE_OPS, tfv1.GraphKeys.SUMMARIES)


def recompute_grad(name: str, block: RecomputedBlock, x: tf.Tensor) -> tf.Tensor:
    """Return `block(x)`, built in the scope `name`.

    Under trainer.recompute its activations are not kept for the backward pass: only `x`, the other
    tensors that it reads, and the noise that it draws.
    """
    tower, graph = current_tower(), tfv1.get_default_graph()
    with scope(name) as block_scope:
        if not tower.recompute:
            return block(x)
        tfv1.add_to_collection(RECOMPUTED_COLLECTION, block_scope.name)
        variables: dict[str, tf.Variable] = {}

        def record(getter: Any, name: str, *args: Any, **kwargs: Any) -> tf.Variable:
            variables[name] = getter(name, *args, **kwargs)
            return variables[name]

        keras_states, first = dict(tower.keras_states), graph.version
        with tfv1.variable_scope(block_scope, custom_getter=record, auxiliary_name_scope=False):
            output = block(x)
        ops = _ops_behind(output, graph.get_operations()[first:])
        output = tf.stop_gradient(output)

    inside = set(ops)
    read = {t.ref(): t for op in ops for t in op.inputs if t.op not in inside and t is not x}
    trainable = [
        variable
        for variable in tfv1.trainable_variables()
        if variable.handle.ref() in read and not tower.is_frozen(variable)
    ]
    others = [tensor for tensor in read.values() if tensor.dtype.is_floating]
    # Where each draw is read. The step later gives that place a tensor that depends on the step.
    draws = [_first_use(op.outputs[0], inside) for op in ops if is_random(op.type)]

    @tf.custom_gradient
    def bridge(output: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def gradients(upstream: tf.Tensor) -> list[tf.Tensor | None]:
            # Without this, the second computation would run beside the first.
            with tf.control_dependencies([upstream]):
                again = tf.identity(x)
            replay = tfv1.VariableScope(
                True, block_scope.name, custom_getter=lambda getter, name, **rest: variables[name]
            )
            collections, first = backup_collection(_RUN_ONCE), graph.version
            # Updates of statistics go to lists that nobody reads, so they happen once.
            with tower.blank(keras_states=dict(keras_states)).active(), tfv1.variable_scope(replay):
                repeated = block(again)
            restore_collection(collections)
            new_ops = _ops_behind(repeated, graph.get_operations()[first:])
            redrawn = [op.outputs[0] for op in new_ops if is_random(op.type)]
            for draw, (reader, place) in zip(redrawn, draws, strict=True):
                replace_uses(draw, reader.inputs[place])
            # A block that also names `x` from outside reads it in place of `again`.
            inputs = [again, x, *others]
            found = tf.gradients(repeated, [*inputs, *trainable], upstream, stop_gradients=inputs)
            # Finish this block's gradients before the next block starts, so that its activations
            # are freed.
            with tf.control_dependencies([gradient for gradient in found if gradient is not None]):
                of_x = [tf.identity(gradient) for gradient in found[:2] if gradient is not None]
                return [None, sum(of_x[1:], of_x[0]) if of_x else None, *found[2:]]

        return tf.identity(output), gradients

    return bridge(output, x, *others, *map(tf.convert_to_tensor, trainable))


def _ops_behind(output: tf.Tensor, ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """Return those of `ops`, which are in the order of their making, that compute `output`."""
    needed = {output.op}
    for op in reversed(ops):
        if op in needed:
            needed.update(tensor.op for tensor in op.inputs)
    return [op for op in ops if op in needed and op.type != "VarHandleOp"]


def _first_use(tensor: tf.Tensor, ops: set[tf.Operation]) -> tuple[tf.Operation, int]:
    reader = next(op for op in tensor.consumers() if op in ops)
    return reader, next(place for place, read in enumerate(reader.inputs) if read is tensor)
