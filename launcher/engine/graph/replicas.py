"""Keeping the towers' copies of a variable equal when a user's own op assigns to it."""

from collections.abc import Iterable

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.core.variables import plain_name

_WRITES = ("Assign", "ResourceScatter", "ResourceApply", "ResourceStridedSliceAssign")


def written_by(ops: Iterable[tf.Operation]) -> set[str]:
    """Give the names of the variables that `ops` assign to."""
    return {op.inputs[0].op.name for op in ops if op.type.startswith(_WRITES) and op.inputs}


def copies_of_written(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Give ops that copy, to the other towers, each saved variable that one of `ops` changes."""
    written = written_by(ops)
    variables = tfv1.global_variables() + tfv1.local_variables()  # the copies are local
    by_name = {variable.op.name: variable for variable in variables}
    written &= by_name.keys()
    return [
        copy.assign(by_name[plain_name(name)], read_value=False)
        for name, copy in by_name.items()
        if plain_name(name) != name and plain_name(name) in written
    ]
