"""Avoiding oneDNN's convolution of a batch of one image, on a CPU without AVX-512.

TensorFlow 2.22 leaves the filter of such a batch in its plain layout, for which oneDNN has only its
reference kernel there. That is over a hundred times slower than convolving the image twice.
"""

import functools

import tensorflow as tf
from numpy._core._multiarray_umath import __cpu_features__
from tensorflow.python.util import _pywrap_util_port

from launcher.compat.onednn import has_avx512
from launcher.compat.tensorflow_internals import replace_uses


@functools.cache
def are_slow() -> bool:
    """Tell whether this process's CPU convolutions have that fault."""
    lacks_avx512 = __cpu_features__.get("AVX2") and not has_avx512()
    return bool(_pywrap_util_port.IsMklEnabled() and lacks_avx512)


def slow_convolutions(graph: tf.Graph) -> list[tf.Operation]:
    """Give the convolutions of a graph that would be slow on a single image."""
    ops = graph.get_operations() if are_slow() else ()
    return [op for op in ops if op.type == "Conv2D" and "GPU" not in op.device]


def double_known_ones(graph: tf.Graph) -> None:
    """Make each convolution whose batch is known to be one image take that image twice."""
    for conv in slow_convolutions(graph):
        x, kernel = conv.inputs
        if x.shape.rank and x.shape[0] == 1:
            names = ("strides", "padding", "explicit_paddings", "data_format", "dilations")
            options = {name: conv.get_attr(name) for name in names}
            with tf.device(conv.device), tf.name_scope(f"{conv.name}_twice/"):
                twice = tf.raw_ops.Conv2D(input=tf.concat([x, x], 0), filter=kernel, **options)
                replace_uses(conv.outputs[0], twice[:1])
