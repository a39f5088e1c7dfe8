"""What a user puts into `build_graph` to look inside it: `launcher.breakpoint` and `tf.print`."""

import contextlib
import inspect
import pdb
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import IO, Any, NamedTuple

import tensorflow as tf

from launcher.compat.tensorflow_internals import (
    CALLING_FUNCTIONS,
    function_nodes,
    keep_in_function,
    replacing_prints,
)
from launcher.core.console import log

BREAKPOINTS = "launcher_breakpoints"  # the graph collection
_PRINT = "launcher_print"


class Breakpoint(NamedTuple):
    """One call of `launcher.breakpoint`: its arguments, and its caller's code, line and names."""

    tensors: dict[str, Any]
    code: CodeType
    line: int
    names: dict[str, Any]

    def open(self, values: Mapping[str, Any], output: IO[str] | None) -> None:
        """Run pdb as if it had stopped at the call, with `values` in place of the tensors."""
        stop = compile("\n" * (self.line - 1) + "pass", self.code.co_filename, "exec")
        debugger = pdb.Pdb(stdout=output, nosigint=True, readrc=False)
        debugger.run(stop.replace(co_name=self.code.co_name), self.names | dict(values))


def breakpoint(**tensors: Any) -> None:
    """Under the command `debug`, open pdb here. Any other command passes over it.

    Args:
        **tensors: Each is a NumPy array in pdb, under its name here. The caller's other variables
            are there too, with symbolic tensors.
    """
    frame = inspect.currentframe()
    if not (frame and (caller := frame.f_back)) or tf.executing_eagerly():
        return
    point = Breakpoint(tensors, caller.f_code, caller.f_lineno, caller.f_globals | caller.f_locals)
    with tf.init_scope():
        if not tf.executing_eagerly():
            tf.compat.v1.add_to_collection(BREAKPOINTS, point)


@contextlib.contextmanager
def printing() -> Iterator[list[tf.Operation]]:
    """Make each `tf.print` in the block write to the terminal and the log.

    Yields a list that gets their ops. The caller must run those, since a graph drops an op that
    nothing waits for. For a print inside a cond, a loop or a tf.function, it gets the op of that.
    """
    ops: list[tf.Operation] = []
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations())

    def show(text: bytes) -> None:
        log.info("%s", text.decode(errors="backslashreplace"))

    def build(stock: Any, text: tf.Tensor, output_stream: str = "stderr", **rest: Any) -> Any:
        with tf.device("/device:CPU:0"):
            if output_stream == "stderr":  # which holds TensorFlow's chatter, and goes to the log
                op = tf.numpy_function(show, [text], [], name=_PRINT)
            else:
                op = stock(text, output_stream=output_stream, **rest)
        if tf.inside_function():
            keep_in_function(op)
        else:
            ops.append(op)
        return op

    with replacing_prints(build):
        yield ops
    calls = (op for op in graph.get_operations()[before:] if op.type in CALLING_FUNCTIONS)
    ops += (op for op in calls if any(map(_prints, function_nodes(op))))


def _prints(node: tf.compat.v1.NodeDef) -> bool:
    return node.op == "PrintV2" or (node.op == "PyFunc" and _PRINT in node.name)
