"""Convolutions and dense layers, with tensorpack's variable names.

They compute in the tower's precision.
"""

from typing import Literal

import tensorflow as tf

from launcher.models.base.tower import current_tower
from launcher.models.layers import cpu_kernels
from launcher.models.layers.quantization import quantize_kernel
from launcher.models.layers.variables import Initializer, filled_variable, random_variable, scope

# The same on both sides, as in PyTorch; or TensorFlow's, with more at the end.
Padding = Literal["even", "same"]


def convolve(
    x: tf.Tensor, kernel: tf.Tensor, stride: int = 1, padding: Padding = "same", dilation: int = 1
) -> tf.Tensor:
    """Convolve NHWC `x`. A kernel with fewer input channels than `x` works in groups."""
    if dilation > 1 and kernel.shape[0] > 1:
        return _dilated(x, kernel, dilation)
    dtype = current_tower().dtype
    x, kernel = tf.cast(x, dtype), tf.cast(kernel, dtype)
    is_same = padding == "same" or stride == 1
    if (y := cpu_kernels.faster_conv(x, kernel, stride, is_same)) is not None:
        return y
    if is_same:
        return tf.nn.conv2d(x, kernel, stride, "SAME")
    rows, columns = (size // 2 for size in kernel.shape[:2])
    padded = tf.pad(x, [[0, 0], [rows, rows], [columns, columns], [0, 0]]) if rows or columns else x
    return tf.nn.conv2d(padded, kernel, stride, "VALID")


def _dilated(x: tf.Tensor, kernel: tf.Tensor, dilation: int) -> tf.Tensor:
    """Convolve at a stride of 1, with the kernel's taps `dilation` apart.

    That is a plain convolution of each sub-grid, which has the fast kernels on every device.
    """
    sides = [side_of(x, at) for at in (1, 2)]
    extra = [[0, (dilation - side % dilation) % dilation] for side in sides]
    grids = tf.space_to_batch(x, [dilation] * 2, extra)
    grids = tf.ensure_shape(grids, [None, None, None, x.shape[3]])
    y = tf.batch_to_space(convolve(grids, kernel), [dilation] * 2, extra)
    return tf.ensure_shape(y, [*x.shape[:3], kernel.shape[3]])


def conv(
    name: str,
    x: tf.Tensor,
    channels: int,
    size: int,
    stride: int = 1,
    initializer: Initializer = "fan-in",
    quantized: bool = False,
) -> tf.Tensor:
    """Apply a `size` x `size` convolution and a bias, with the variables NAME/W and NAME/b."""
    with scope(name):
        kernel = random_variable("W", [size, size, x.shape[-1], channels], initializer)
        return add_bias(convolve(x, quantize_kernel(kernel) if quantized else kernel, stride))


def conv_transpose(name: str, x: tf.Tensor, channels: int) -> tf.Tensor:
    """Apply a 4x4 transposed convolution of stride 2, which doubles height and width."""
    dtype, inputs = current_tower().dtype, x.shape[-1]
    with scope(name):
        x = tf.cast(x, dtype)
        kernel = tf.cast(
            random_variable("W", [4, 4, channels, inputs], "fan-in", fan_in=4 * inputs), dtype
        )
        if (y := cpu_kernels.faster_conv_transpose(x, kernel)) is not None:
            return add_bias(y)
        shape = [side_of(x, 0), 2 * x.shape[1], 2 * x.shape[2], channels]
        return add_bias(tf.nn.conv2d_transpose(x, kernel, shape, 2))


def dense(
    name: str,
    x: tf.Tensor,
    units: int,
    initializer: Initializer = "fan-in",
    quantized: bool = False,
) -> tf.Tensor:
    """Apply a fully connected layer, with the variables NAME/W and NAME/b."""
    dtype = current_tower().dtype
    with scope(name):
        kernel = random_variable("W", [x.shape[-1], units], initializer)
        if quantized:
            kernel = quantize_kernel(kernel)
        x, kernel = tf.cast(x, dtype), tf.cast(kernel, dtype)
        bias = tf.cast(filled_variable("b", [units]), dtype)
        if (y := cpu_kernels.faster_dense(x, kernel, bias)) is not None:
            return y
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)


def add_bias(x: tf.Tensor) -> tf.Tensor:
    """Add the variable b of the current scope to each channel."""
    return tf.nn.bias_add(x, tf.cast(filled_variable("b", [x.shape[-1]]), x.dtype))


def side_of(x: tf.Tensor, axis: int) -> tf.Tensor | int:
    """Return the length of an axis: a number if it is known, and else a tensor."""
    return x.shape[axis] or tf.shape(x)[axis]


def flatten(x: tf.Tensor) -> tf.Tensor:
    """Reshape to one row an example."""
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def to_float(x: tf.Tensor) -> tf.Tensor:
    """Cast to float32, in which losses and statistics are computed at any precision."""
    return tf.cast(x, tf.float32)


def to_pixels(x: tf.Tensor) -> tf.Tensor:
    """Convert values of 0 to 1 to uint8."""
    return tf.cast(tf.round(tf.clip_by_value(x, 0, 1) * 255), tf.uint8)
