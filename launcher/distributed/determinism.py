"""What a run needs to repeat its results: ordered sums, deterministic GPU ops, and care with TF32.

Training may use TF32, and evaluation never does. It is one switch for the whole process, and
TensorFlow remembers the cuDNN kernel that it chose for each shape, but not how the switch stood. So
evaluation must never meet a shape of training: whichever came first would choose the kernel for
both, and after a resume that can be either.
"""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat.tensorflow_internals import (
    determinism_is_on,
    error_reason,
    function_nodes,
    is_random,
    keep_unmerged,
    replace_uses,
)
from launcher.core.arrays import Numbered
from launcher.core.console import log
from launcher.core.errors import InputError, listing

# Each op, and what to do instead. From the kernels of TensorFlow 2.22.
_REFUSED = {
    "ResizeNearestNeighborGrad": "resize bilinearly, or use tf.repeat",
    "CropAndResizeGradImage": "",
    "CropAndResizeGradBoxes": "",
    "Bincount": "sum tf.one_hot",
    "DenseBincount": "sum tf.one_hot",
    "SoftmaxCrossEntropyWithLogits": "use tf.nn's function",
    "SparseSoftmaxCrossEntropyWithLogits": "use tf.nn's function",
    "MaxPoolGradWithArgmax": "use tf.nn.max_pool",
    "AdjustContrast": "",
    "AdjustContrastv2": "",
    "Dilation2DBackpropInput": "",
    "Dilation2DBackpropFilter": "",
    "FakeQuantWithMinMaxVarsGradient": "",
    "FakeQuantWithMinMaxVarsPerChannelGradient": "",
    "SparseTensorDenseMatMul": "",
    **{
        f"Scatter{name}": "use a resource variable"
        for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update")
    },
}
_CURE = "set trainer.deterministic=false, which gives up resuming bit for bit"


def order_sums(graph: tf.Graph) -> None:
    """Have each sum of three or more floats add them two at a time, from the first to the last.

    AddN starts with an input that no other op still holds. Where ops run at the same time, as on a
    GPU or on several towers, its rounding would depend on which of them has finished.
    """
    for op in graph.get_operations():
        is_long = op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype.is_floating
        if is_long and "_XlaCompile" not in op.node_def.attr:
            after = tf.control_dependencies(op.control_inputs)
            with tf.device(op.device), tf.name_scope(f"{op.name}_ordered/"), after:
                replace_uses(op.outputs[0], functools.reduce(tf.add, op.inputs))
    for op in graph.get_operations():
        if op.type in ("Add", "AddV2", "AddN"):
            keep_unmerged(op)


def check_graph(ends: Iterable[tf.Operation]) -> None:
    """Raise `InputError` if running `ends` needs an op that has no deterministic GPU kernel."""
    if not determinism_is_on():
        return
    found: dict[str, str] = {}  # the first place of each problem
    for op in sorted(needed_ops(ends), key=lambda op: op.name):
        if "GPU" not in op.device:
            continue
        for node in (op.node_def, *function_nodes(op)):
            if "CPU" not in node.device and (problem := _problem(node)):
                found.setdefault(problem, node.name)
    if found:
        lines = [f"{name}: {problem}" for problem, name in found.items()]
        raise InputError(
            "The model has ops with no deterministic GPU kernel. Replace them, build them under "
            f"tf.device('/cpu:0'), or {_CURE}:{listing(lines)}"
        )


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn TensorFlow's refusal of an op that `check_graph` does not know into an `InputError`."""
    try:
        yield
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        if refusal := explain(error):
            raise refusal from error
        raise


def explain(error: Exception) -> InputError | None:
    """Return the message for `error` if determinism caused it."""
    reason = error_reason(error) if isinstance(error, tf.errors.OpError) else str(error)
    if not (determinism_is_on() and "determinis" in reason.lower()):
        return None
    log.debug("%s", error)
    node = getattr(error, "node_def", None)
    what = f"{node.name} ({node.op})" if node else "An op"
    return InputError(f"{what} cannot run deterministically. Replace it, or {_CURE}:\n  {reason}")


def compiles(node: tfv1.NodeDef) -> bool:
    """Return whether XLA may take an op.

    Under determinism XLA has no gradient for max-pooling, and would leave all of the cluster
    around it uncompiled. A gradient is compiled only if its forward op is.
    """
    return not (determinism_is_on() and node.op.startswith("MaxPool"))


def _problem(node: tfv1.NodeDef) -> str | None:
    if node.op.startswith("FusedBatchNormGrad"):
        is_frozen = "is_training" in node.attr and not node.attr["is_training"].b
        return f"{node.op} of a frozen BatchNorm; use it unfused" if is_frozen else None
    if node.op in _REFUSED:
        return f"{node.op}; {_REFUSED[node.op]}" if _REFUSED[node.op] else node.op
    return None


def needed_ops(ends: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Return `ends`, and all the ops that they wait for."""
    seen, waiting = set(), list(ends)
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return seen


def random_ops(ends: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Return the stateful random ops that `ends` wait for, in the order of their names."""
    return sorted((op for op in needed_ops(ends) if is_random(op.type)), key=lambda op: op.name)


def tf32_for_training(
    microbatch_size: int, wanted: bool
) -> contextlib.AbstractContextManager[None]:
    """Use TF32 inside the block if it is `wanted`, except at a size that evaluation needs too."""
    return tf32_switched(wanted and microbatch_size > 1)


@contextlib.contextmanager
def tf32_switched(on: bool) -> Iterator[None]:
    """Set the switch inside the block."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(on)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def unlike_training(batches: Iterable[Numbered], sizes: Container[int]) -> Iterator[Numbered]:
    """Yield `batches`, with each that has one of training's `sizes` cut in halves."""
    for numbers, arrays in batches:
        if len(numbers) == 1 or len(numbers) not in sizes:
            yield numbers, arrays
            continue
        halves = slice(len(numbers) // 2), slice(len(numbers) // 2, None)
        parts = ((numbers[half], [array[half] for array in arrays]) for half in halves)
        yield from unlike_training(parts, sizes)
