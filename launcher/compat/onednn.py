"""Changes to a graph that keep oneDNN's convolutions fast, and away from a faulty kernel.

Without AVX-512, TensorFlow 2.22 leaves the filter for a batch of one image in its plain layout, for
which oneDNN has only its reference kernel. That is over a hundred times slower than convolving the
image twice.
"""

import functools

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from numpy._core._multiarray_umath import __cpu_features__
from tensorflow.python.util import _pywrap_util_port

from launcher.compat.tensorflow_internals import replace_uses

NEVER_SINGLE = "of_halves"  # the name of a convolution whose batch has at least two rows

_WIDEST_VECTOR = 16  # float32 values


def has_avx512() -> bool:
    """Return whether this CPU has the instructions of oneDNN's widest kernels."""
    return bool(__cpu_features__.get("AVX512F"))


def has_bfloat16() -> bool:
    """Return whether oneDNN is on, and this CPU multiplies bfloat16 values in hardware."""
    return bool(_pywrap_util_port.IsMklEnabled() and __cpu_features__.get("AVX512BF16"))


def avoid_narrow_strided_gradients(graph: tf.Graph) -> None:
    """Take the filter gradient of each narrow, strided 1x1 convolution at a stride of 1.

    With fewer input channels than a vector holds, 8 under AVX2 and 16 under AVX-512, oneDNN's
    kernel writes past its buffer: it crashes, hangs or gives a wrong gradient.
    """
    for op in graph.get_operations():
        if op.type != "Conv2DBackpropFilter" or "GPU" in op.device:
            continue
        (x, sizes, upstream), shape = op.inputs, op.outputs[0].shape
        strides = op.get_attr("strides")
        if shape[:2] != (1, 1) or (shape[2] or 0) >= _WIDEST_VECTOR or max(strides) == 1:
            continue
        with tf.device(op.device), tf.name_scope(f"{op.name}_unstrided/"):
            if paddings := op.get_attr("explicit_paddings"):
                x = tf.pad(x, list(zip(paddings[::2], paddings[1::2])))
            gradient = tf.raw_ops.Conv2DBackpropFilter(
                input=x[tuple(slice(None, None, stride) for stride in strides)],
                filter_sizes=sizes,
                out_backprop=upstream,
                strides=[1] * 4,
                padding="VALID",
                data_format=op.get_attr("data_format"),
            )
        replace_uses(op.outputs[0], gradient)


def keep_filter(conv: tf.Operation) -> None:
    """Have `conv` keep its first filter for the life of a session, if a bias follows it.

    oneDNN copies a filter into a layout of its own at every call, unless TensorFlow has seen that
    it is a constant of the graph. That is 6% of ResNet-50's evaluation at batch 8. The only other
    way to say so is to build the fused op that TensorFlow's optimiser would have built. The bias,
    and any residual sum and ReLU after it, become part of that op.
    """
    x, kernel = conv.inputs
    is_plain = x.dtype == tf.float32 and x.shape[3] == kernel.shape[2]
    bias = _only_reader(conv, "BiasAdd")
    if not (_pywrap_util_port.IsMklEnabled() and is_plain and bias):
        return
    last, fused, arguments = bias, [b"BiasAdd"], [bias.inputs[1]]
    if add := _only_reader(last, "AddV2"):
        (other,) = (tensor for tensor in add.inputs if tensor.op is not bias)
        shape = bias.outputs[0].shape
        if shape[1:].is_fully_defined() and other.shape.as_list() == shape.as_list():
            last, fused, arguments = add, [*fused, b"Add"], [*arguments, other]
    if relu := _only_reader(last, "Relu"):
        last, fused = relu, [*fused, b"Relu"]

    value, values = tfv1.AttrValue, tfv1.AttrValue.ListValue
    attributes = {
        **{name: conv.node_def.attr[name] for name in ("T", "strides", "padding", "dilations")},
        "TArgs": value(list=values(type=[x.dtype.as_datatype_enum] * len(arguments))),
        "num_args": value(i=len(arguments)),
        "num_host_args": value(i=0),
        "fused_ops": value(list=values(s=fused)),
        "is_filter_const": value(b=True),
        "_kernel": value(s=b"MklNameChangeOp"),
    }
    with conv.graph.as_default(), tf.device(conv.device):
        op = conv.graph._create_op_internal(
            "_MklNativeFusedConv2D", [x, kernel, *arguments], name=conv.name, attrs=attributes
        )
    op.outputs[0].set_shape(last.outputs[0].shape)
    replace_uses(last.outputs[0], op.outputs[0])


def _only_reader(op: tf.Operation, kind: str) -> tf.Operation | None:
    readers = op.outputs[0].consumers()
    return readers[0] if len(readers) == 1 and readers[0].type == kind else None


@functools.cache
def single_images_are_slow() -> bool:
    """Return whether this process's CPU convolutions have that fault."""
    lacks_avx512 = __cpu_features__.get("AVX2") and not has_avx512()
    return bool(_pywrap_util_port.IsMklEnabled() and lacks_avx512)


def slow_convolutions(graph: tf.Graph) -> list[tf.Operation]:
    """Return the convolutions of a graph that would be slow on a single image."""
    ops = graph.get_operations() if single_images_are_slow() else ()
    return [
        op
        for op in ops
        if op.type == "Conv2D" and "GPU" not in op.device and NEVER_SINGLE not in op.name
    ]


def double_single_images(graph: tf.Graph) -> None:
    """Make each convolution whose batch is known to be one image take that image twice."""
    for conv in slow_convolutions(graph):
        x, kernel = conv.inputs
        if x.shape.rank and x.shape[0] == 1:
            names = ("strides", "padding", "explicit_paddings", "data_format", "dilations")
            options = {name: conv.get_attr(name) for name in names}
            with tf.device(conv.device), tf.name_scope(f"{conv.name}_twice/"):
                twice = tf.raw_ops.Conv2D(input=tf.concat([x, x], 0), filter=kernel, **options)
                replace_uses(conv.outputs[0], twice[:1])
