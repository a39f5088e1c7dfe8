"""Replacements for the parts of tensorpack 0.11, and one of TensorFlow, that fail or race."""

import io
from typing import Any

import tensorflow as tf
from PIL import Image
from tensorflow.python.framework.ops import _EagerTensorBase
from tensorpack.callbacks import hooks, monitor, prof
from tensorpack.dataflow import imgaug, parallel
from tensorpack.input_source import input_source
from tensorpack.predict import base as predict_base
from tensorpack.tfutils import gradproc, optimizer, symbolic_functions

from launcher.compat.dataflow_seeds import patch_get_rng
from launcher.core.console import log

# These use names that TensorFlow 2 has only under compat.v1.
_WRITTEN_FOR_V1 = (gradproc, hooks, input_source, optimizer, predict_base, prof, symbolic_functions)
_eager_to_tensor = _EagerTensorBase.__tf_tensor__
_stock_accumulate = optimizer.AccumGradOptimizer.apply_gradients


def patch_libraries() -> None:
    """Mend `put_image`, `Affine`, `AccumGradOptimizer`, the v1 modules and eager constants."""
    monitor.create_image_summary = _image_summary
    imgaug.Affine._rand_range = _scalar_range
    optimizer.AccumGradOptimizer.apply_gradients = _accumulate_in_order
    for module in _WRITTEN_FOR_V1:
        module.tf = _WithV1Names()
    _EagerTensorBase.__tf_tensor__ = _as_constant_in_a_graph
    patch_get_rng()
    parallel.print = log.debug  # its DataFlows say goodbye on stdout, where `eval --json` prints


class _WithV1Names:
    """Stands in for the module `tensorflow`: compat.v1, but with a `Variable` that all are."""

    Variable = tf.Variable

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.compat.v1, name)


def _accumulate_in_order(*arguments: Any, **options: Any) -> tf.Operation:
    """Have `AccumGradOptimizer` test its counter after the increment. The stock method races."""
    graph = tf.compat.v1.get_default_graph()
    before = len(graph.get_operations())
    update = _stock_accumulate(*arguments, **options)
    made = graph.get_operations()[before:]
    additions = (op for op in made if op.type == "AssignAddVariableOp")
    increment = next(op for op in additions if op.get_attr("dtype") == tf.int32)
    remainder = next(op for op in made if op.type == "FloorMod")
    remainder.inputs[0].op._add_control_input(increment)
    return update


def _as_constant_in_a_graph(tensor: Any, dtype: Any = None, name: Any = None) -> tf.Tensor:
    """Let a graph read an eager tensor, as a tf.function can. Keras's layers keep some."""
    if tf.executing_eagerly() or tf.inside_function() or tensor.dtype in (tf.resource, tf.variant):
        return _eager_to_tensor(tensor, dtype, name)
    return tf.convert_to_tensor(tf.constant(tensor.numpy(), tensor.dtype), dtype, name=name)


def _image_summary(name: str, images: Any) -> Any:
    """Encode images as a summary. The stock function calls `tostring`, which NumPy removed."""
    summary = tf.compat.v1.Summary()
    count, height, width, channels = images.shape
    for index, image in enumerate(images.astype("uint8")):
        png = io.BytesIO()
        pixels = image[..., 0] if channels == 1 else image
        Image.fromarray(pixels).save(png, "PNG", compress_level=3)
        encoded = summary.Image(
            height=height, width=width, colorspace=channels, encoded_image_string=png.getvalue()
        )
        summary.value.add(tag=name if count == 1 else f"{name}/{index}", image=encoded)
    return summary


def _scalar_range(augmentor: Any, low: float, high: float) -> float:
    """Draw a float. The stock method gives a 0-d array, which OpenCV rejects as an angle."""
    return float(augmentor.rng.uniform(low, high))
