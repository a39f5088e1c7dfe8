"""Reading the layout of a model of keras.applications, and replacing some of its layers.

Keras's BatchNorm and dropout see one tower's examples, so that a run would depend on its number of
devices. Ours take their place.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import layers

from launcher.compat.keras_internals import all_layers
from launcher.models.backbones.keras_applications import SCOPE, Variant
from launcher.models.layers.batch_norm import batch_norm
from launcher.models.layers.regularization import drop_path, drop_probabilities
from launcher.models.layers.variables import scope

PROBE_SIDE = 64  # The last map is then 2x2, and so differs from what is pooled.

_LEFT_OUT = (layers.Rescaling, layers.Normalization, layers.Dropout)
_CONVOLUTIONS = (layers.Conv2D, layers.DepthwiseConv2D)


class Layout(NamedTuple):
    """What a `Backbone` must say about a Keras model."""

    outputs: dict[int, str]  # by stride, the last layer that has it
    channels: list[int]
    pooled: tuple[str, str]  # the global pooling, and what comes right before the last layer
    blocks: list[tuple[list[str], float]]  # the names of layers with weights, and their stride
    receptive_field: int
    pools_inside: bool


def layout_of(model: keras.Model) -> Layout:
    """Describe a classifier that was made for images of `PROBE_SIDE`."""
    steps = model.operations
    poolings = [step for step in steps if isinstance(step, layers.GlobalAveragePooling2D)]
    body = steps[: steps.index(last_layer(model))]
    outputs: dict[int, Any] = {}
    blocks: list[tuple[list[str], float]] = []
    stride, reach, is_closed, is_pooled = 1, 0, True, False
    for step in body:
        inner, shape = all_layers(step) if isinstance(step, keras.Layer) else [], step.output.shape
        kernels = (layer.kernel_size[0] for layer in inner if isinstance(layer, _CONVOLUTIONS))
        reach += stride * sum(size - 1 for size in kernels)
        # Not a map that is padded for a strided layer, or pooled for squeeze-and-excitation.
        if len(shape) == 4 and 1 < shape[1] < PROBE_SIDE and not PROBE_SIDE % shape[1]:
            stride = PROBE_SIDE // shape[1]
            outputs[stride] = step
        is_pooled |= step is poolings[-1]
        if inner and step.weights and not isinstance(step, _LEFT_OUT):
            own_stride = math.inf if is_pooled else stride
            if is_closed or blocks[-1][1] != own_stride:
                blocks.append(([], own_stride))
            blocks[-1][0].append(step.name)
            is_closed = False
        is_closed |= _is_residual(step)
    return Layout(
        {stride: step.name for stride, step in outputs.items()},
        [step.output.shape[-1] for step in outputs.values()],
        (poolings[-1].name, body[-1].name),
        blocks,
        reach,
        len(poolings) > 1,
    )


def last_layer(model: keras.Model) -> keras.Layer:
    """Return the layer that gives a classifier's logits."""
    return [layer for layer in model.layers if layer.weights][-1]


def adapted(model: keras.Model, outputs: list[str], variant: Variant) -> keras.Model:
    """Return the model up to some of its layers, without its preprocessing, and with our layers.

    Args:
        model: One of keras.applications.
        outputs: The names of the layers whose outputs are wanted.
        variant: How to change it further.
    """
    steps = {step.name: step for step in model.operations}
    residuals = [name for name, step in steps.items() if _is_residual(step)]
    drops = dict(zip(residuals, drop_probabilities(variant.stochastic_depth, len(residuals))))
    made: list[int] = []

    def replaced(step: Any, *args: Any, **kwargs: Any) -> Any:
        is_even = variant.padding == "even"
        if isinstance(step, _LEFT_OUT) or (is_even and isinstance(step, layers.ZeroPadding2D)):
            return args[0]
        if is_even and isinstance(step, _CONVOLUTIONS) and step.strides[0] > 1:
            step.padding = "valid"
            return step(layers.ZeroPadding2D(step.kernel_size[0] // 2)(args[0]))
        if isinstance(step, layers.BatchNormalization):
            name, epsilon = f"{SCOPE}/{step.name}", variant.batch_norm_epsilon or step.epsilon
            return _Ours(functools.partial(_batch_norm, name, epsilon))(args[0])
        if isinstance(step, layers.Conv2D) and step.groups > 1:
            return _Depthwise(step)(args[0])
        if drops.get(step.name):
            shortcut, branch = sorted(keras.tree.flatten(args), key=lambda x: made.index(id(x)))
            return shortcut + _Ours(lambda x: drop_path(step.name, x, drops[step.name]))(branch)
        return step(*args, **kwargs)

    def call(step: Any, *args: Any, **kwargs: Any) -> Any:
        made.append(id(output := replaced(step, *args, **kwargs)))
        return output

    cut = keras.Model(model.input, [steps[name].output for name in outputs])
    any_size = keras.Input((None, None, model.input.shape[-1]))
    return keras.models.clone_model(cut, any_size, lambda step: step, call)


def _is_residual(step: Any) -> bool:
    """Return whether a layer or an op adds two tensors, and not a tensor and a number."""
    return type(step).__name__ == "Add" and len(keras.tree.flatten(step.input)) == 2


def _batch_norm(name: str, epsilon: float, x: tf.Tensor) -> tf.Tensor:
    with scope(name):
        return batch_norm(x, epsilon=epsilon)


class _Ours(keras.Layer):
    """Applies a function of ours that keeps the shape. It is called only inside a tower."""

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor]) -> None:
        super().__init__()
        self._function = function

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._function(x)


class _Depthwise(keras.Layer):
    """ConvNeXt's convolution with a group for each channel, which Keras would compile with XLA."""

    def __init__(self, grouped: layers.Conv2D) -> None:
        super().__init__()
        self._grouped = grouped

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def call(self, x: tf.Tensor) -> tf.Tensor:
        kernel, bias = (tf.cast(weight, x.dtype) for weight in self._grouped.weights)
        y = tf.nn.depthwise_conv2d(x, tf.transpose(kernel, [0, 1, 3, 2]), [1] * 4, "SAME")
        return tf.nn.bias_add(y, bias)
