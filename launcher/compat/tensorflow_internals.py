"""What the launcher needs from TensorFlow and that has no public name there.

In a graph, TensorFlow compares tensors as Python objects, so `tokens != 0` is simply True.
`comparing_elements` changes that, except for TensorFlow, tensorpack and `in`, which rely on it.
"""

import contextlib
import dis
import inspect
import numbers
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.client import device_lib
from tensorflow.python.distribute.cluster_resolver import slurm_cluster_resolver
from tensorflow.python.eager import context
from tensorflow.python.framework import config as tf_config
from tensorflow.python.framework import op_callbacks, random_seed
from tensorflow.python.ops import control_flow_v2_func_graphs as func_graphs
from tensorflow.python.ops import gen_logging_ops
from tensorflow.python.ops.data_flow_ops import StagingArea
from tensorflow.python.training.monitored_session import _HookedSession

CALLING_FUNCTIONS = ("If", "While", "Case", "StatefulPartitionedCall")  # that may have effects

_RANDOM_OPS = {
    "Multinomial",
    "ParameterizedTruncatedNormal",
    "RandomGamma",
    "RandomPoissonV2",
    "RandomShuffle",
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "SampleDistortedBoundingBoxV2",
    "TruncatedNormal",
}
_REPLACED = "_launcher_replaced"  # an attribute of a random op whose result nothing reads

_OPERATORS = {"__eq__": tf.math.equal, "__ne__": tf.math.not_equal}
_MEAN_OBJECTS = ("tensorflow", "tensorpack", "tf_keras")
_ARRAYS = (list, tuple, np.ndarray, np.generic, tf.Tensor, tf.Variable)


def is_random(op_type: str) -> bool:
    """Return whether ops of a type draw from a hidden state. TensorFlow has no such attribute."""
    return op_type in _RANDOM_OPS


def free_name(name: str) -> bool:
    """Let the next variable have this very name, unless an op has it. Return whether it can.

    TensorFlow would number it if a name scope has the name, or an op has it in another case.
    """
    with tf.init_scope():
        graph = tfv1.get_default_graph()
    with contextlib.suppress(KeyError):
        graph.get_operation_by_name(name)
        return False
    graph._names_in_use.pop(name.lower(), None)
    return True


def set_eager(on: bool) -> None:
    """Switch eager execution for this thread alone, which `disable_eager_execution` cannot."""
    context.context()._thread_local_data.is_eager = on


@contextlib.contextmanager
def eager_thread(seed: int) -> Iterator[None]:
    """Run a new thread eagerly, even after `disable_eager_execution`, with seeded random ops."""
    eager = context.context()
    before = eager._seed, getattr(eager, "_rng", None)
    eager.context_switches.push(False, context.eager_mode, None)
    with context.eager_mode():
        context.set_global_seed(seed)
        try:
            yield
        finally:
            eager._seed, eager._rng = before


def eager_value(variable: Any) -> Any:
    """Read an eager variable into an array, although a graph is the default."""
    with context.eager_mode():
        return variable.numpy()


def staging_area(like: Sequence[tf.Tensor]) -> StagingArea:
    """Make a buffer on the current device, with `put` and `get`, for tensors like these."""
    return StagingArea([tensor.dtype for tensor in like], [tensor.shape for tensor in like])


def hooked_session(session: tfv1.Session, hooks: Sequence[tfv1.train.SessionRunHook]) -> Any:
    """Wrap `session` so that `run` calls `hooks`. Unlike a MonitoredSession, it never retries."""
    return _HookedSession(session, hooks)


def fast_callable(
    session: tfv1.Session, feeds: Sequence[tf.Tensor], fetches: Sequence[tf.Tensor]
) -> Callable[..., list]:
    """Make a function from arrays for `feeds` to `fetches`, without `session.run`'s overhead."""
    options = CallableOptions(
        feed=[tensor.name for tensor in feeds], fetch=[tensor.name for tensor in fetches]
    )
    return session._make_callable_from_options(options)


def initial_value_input(variable: tf.Variable) -> tf.Tensor:
    """Return the tensor to feed so that `variable.initializer` assigns another value."""
    return variable.initializer.inputs[1]


def replace_uses(old: tf.Tensor, new: tf.Tensor) -> None:
    """Make every op that reads `old` read `new`."""
    for consumer in old.consumers():
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                consumer._update_input(index, new)


def keep_unmerged(addition: tf.Operation) -> None:
    """Keep the graph optimiser from merging an addition with its neighbours into one AddN."""
    addition._set_attr("_grappler_ArithmeticOptimizer_AddOpsRewriteStage", tfv1.AttrValue(b=True))


def move_op(op: tf.Operation, device: str) -> None:
    """Place an existing op on `device`."""
    op._set_device(device)


def forward_op(op: tf.Operation) -> tf.Operation:
    """Return the op whose gradient `op` computes, or else `op` itself."""
    return op._original_op or op


@contextlib.contextmanager
def replacing_prints(build: Callable[..., tf.Operation]) -> Iterator[None]:
    """Have `tf.print` call `build`, with the stock op's function and then that one's arguments."""
    stock = gen_logging_ops.print_v2

    def in_a_graph(text: Any, **options: Any) -> Any:
        if tf.executing_eagerly():
            return stock(text, **options)
        text = tf.convert_to_tensor(text)
        if text.op.type in ("StringFormat", "Const"):  # which have no GPU kernel
            with tf.device("/device:CPU:0"):
                move_op(text.op, tf.no_op().device)
        return build(stock, text, **options)

    gen_logging_ops.print_v2 = in_a_graph
    try:
        yield
    finally:
        gen_logging_ops.print_v2 = stock


def keep_in_function(op: tf.Operation) -> None:
    """Make an op run whenever the cond, the loop or the tf.function that it is in does."""
    if not op.graph._add_control_dependencies:  # A tf.function keeps all ops with effects.
        op.graph.control_outputs.append(op)


def function_nodes(op: tf.Operation) -> Iterator[tfv1.NodeDef]:
    """Yield the nodes that `op` runs if it is a cond, a loop or a call, however deeply nested."""
    waiting = [op.node_def]
    while waiting:
        for value in waiting.pop().attr.values():
            for called in (value.func, *value.list.func):
                if function := op.graph._functions.get(called.name):
                    waiting += function.cached_definition.node_def
                    yield from function.cached_definition.node_def


def nested_random_ops(op: tf.Operation) -> list[str]:
    """Name the random ops in a cond, a loop or a call that `replacing_nested_draws` has left."""
    nodes = function_nodes(op)
    return [node.name for node in nodes if is_random(node.op) and _REPLACED not in node.attr]


@contextlib.contextmanager
def replacing_nested_draws(
    replace: Callable[[tf.Operation, list[tf.Tensor]], Sequence[tf.Tensor]],
) -> Iterator[None]:
    """Offer `replace` each random op that the block builds inside a cond or a loop.

    It also gets the counters of the loops around the op, and returns outputs to use in place of
    the op's, or none. This must happen at once, as a finished function cannot be changed. The
    trace of a tf.function serves all its calls, so its ops are not offered.
    """

    def on_op(kind: str, _inputs: Any, _attrs: Any, outputs: Any, **_: Any) -> Any:
        if tf.executing_eagerly() or not (is_random(kind) and tf.inside_function()):
            return None
        op, counters = outputs[0].op, []
        graph = op.graph
        while graph.building_function:
            if not isinstance(graph, func_graphs.ControlFlowFuncGraph):
                return None
            if not isinstance(graph, func_graphs.CondBranchFuncGraph):
                counters.append(graph.get_operations()[0].outputs[0])
            graph = graph.outer_graph
        if not (replacements := replace(op, counters)):
            return None
        op._set_attr(_REPLACED, tfv1.AttrValue(b=True))
        return list(replacements)

    op_callbacks.add_op_callback(on_op)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(on_op)


def error_reason(error: tf.errors.OpError) -> str:
    """Return a kernel's own words, without the Python stacks that a session wraps them in."""
    original = error.__context__ if isinstance(error.__context__, tf.errors.OpError) else error
    while isinstance(original.__context__, tf.errors.OpError):
        original = original.__context__
    lines = [line.strip() for line in original.message.splitlines()]
    noise = ("[[", "From /job", "root error(s) found.")
    told = [line for line in lines if line and not any(part in line for part in noise)]
    return told[0] if told else type(error).__name__


@contextlib.contextmanager
def seeded_random_ops(seed: int) -> Iterator[None]:
    """Seed the default graph, and give each random op that is built in the block its own stream.

    TensorFlow numbers the ops of each cond, loop and function from 0, so they would draw alike.
    """
    tfv1.set_random_seed(seed)
    counters, random_seed._graph_to_seed_dict = random_seed._graph_to_seed_dict, _OneCounter()
    try:
        yield
    finally:
        random_seed._graph_to_seed_dict = counters


class _OneCounter:
    """Stands in for TensorFlow's mapping from each graph to its number of random ops."""

    _count = 0

    def __getitem__(self, _graph: tf.Graph) -> int:
        return self._count

    def __setitem__(self, _graph: tf.Graph, count: int) -> None:
        self._count = count

    def setdefault(self, _graph: tf.Graph, _default: int) -> int:
        return self._count


def set_determinism(on: bool) -> None:
    """Switch op determinism, for the whole process."""
    if on:
        tf_config.enable_op_determinism()
    else:
        tf_config.disable_op_determinism()


def determinism_is_on() -> bool:
    """Return whether op determinism is on."""
    return tf_config.is_op_determinism_enabled()


def gpu_descriptions(config: tfv1.ConfigProto) -> list[str]:
    """Return TensorFlow's line on each GPU of a session, with its name and its PCI address."""
    devices = device_lib.list_local_devices(config)
    return [device.physical_device_desc for device in devices if device.device_type == "GPU"]


def fold_batch_norms(graph: tfv1.GraphDef) -> tfv1.GraphDef:
    """Return a graph of constants with each BatchNorm folded into the convolution before it."""
    from tensorflow.python.tools import optimize_for_inference_lib

    return optimize_for_inference_lib.fold_batch_norms(graph)


def expand_hostlist(hostlist: str) -> list[str]:
    """Expand Slurm's notation, such as `n[9-10]`, into host names in that order."""
    return slurm_cluster_resolver.expand_hostlist(hostlist)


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
