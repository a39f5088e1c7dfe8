"""Other ways to compute a layer where oneDNN is slow on a CPU, and the choice among them.

All give the plain op's result up to rounding. None is used on a GPU, or with
trainer.fast_cpu_kernels off. The limits come from timing single layers.

Winograd: see winograd.py. It wins where the products saved outweigh its passes through memory.

Patches: a transposed convolution to fewer channels than oneDNN's vector width is many times slower
than need be.

Padding first: without AVX-512, oneDNN has only its reference kernel for the filter's gradient on a
map that is smaller than the filter, as ResNet-18's last are for images of up to 64 pixels.

The bias apart: TensorFlow fuses a matrix product with its bias, and unless the matrix is a constant
of the graph, the fused op can take 1.8 times as long as the two.
"""

import numpy as np
import tensorflow as tf

from launcher.compat import onednn
from launcher.models.base.predictor import is_slot
from launcher.models.base.tower import current_tower
from launcher.models.layers import winograd

_FEW_CHANNELS = 4  # up to which `_transposed_by_patches` is the faster
_LARGE_MATRIX = 256 * 256  # elements, from which the bias is added apart
_LARGEST_TILE = 7  # beyond it, Winograd's method loses too much precision
_CACHED_PAIRS = 128 * 128  # of channels, up to which a kernel for that tile stays in the cache


def faster_conv(x: tf.Tensor, kernel: tf.Tensor, stride: int, is_same: bool) -> tf.Tensor | None:
    """Return the convolution of NHWC `x`, or None if oneDNN's is best.

    `is_same` tells that the padding is TensorFlow's SAME.
    """
    if not (_is_allowed(x) and is_same and x.shape[1:].is_fully_defined()):
        return None
    (_, height, width, channels), sides = x.shape, kernel.shape[:2]
    if x.dtype == tf.float32 and kernel.shape[2] == channels:
        if stride == 1 and sides == (3, 3) and (tile := _tile(x, kernel)):
            return winograd.conv(x, kernel, tile)
        halves = stride == 2 and sides == (4, 4) and not (height % 2 or width % 2)
        if halves and (tile := _strided_tile(x.shape[0], height // 2, width // 2, kernel)):
            return winograd.strided_conv(x, kernel, tile)
    is_small = height < sides[0] or width < sides[1]
    if is_small and current_tower().training and onednn.single_images_are_slow():
        return tf.nn.conv2d(_padded(x, kernel, stride), kernel, stride, "VALID")
    return None


def faster_conv_transpose(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor | None:
    """Return the transposed convolution of stride 2 with a [4, 4, out, in] kernel, or None."""
    if not _is_allowed(x):
        return None
    if kernel.shape[2] <= _FEW_CHANNELS:
        return _transposed_by_patches(x, kernel)
    batch, height, width, _ = x.shape
    if x.dtype == tf.float32 and (tile := _strided_tile(batch, height, width, kernel)):
        return winograd.transposed_conv(x, kernel, tile)
    return None


def faster_dense(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor | None:
    """Return x @ kernel + bias, or None if TensorFlow's fused op is best."""
    if not (_is_allowed(x) and x.shape.rank == 2 and kernel.shape.num_elements() >= _LARGE_MATRIX):
        return None
    if not (current_tower().training or is_slot(kernel)):  # The matrix is a constant.
        return None
    # The extra dimension keeps the graph optimiser from fusing them.
    return tf.squeeze(tf.nn.bias_add(tf.expand_dims(tf.matmul(x, kernel), 0), bias), 0)


def _is_allowed(x: tf.Tensor) -> bool:
    return current_tower().fast_cpu_kernels and "GPU" not in x.device


def _fewest_channels() -> int:
    """Give the width from which Winograd's method can win. AVX-512 makes products cheaper."""
    return 64 if onednn.has_avx512() else 32


def _tile(x: tf.Tensor, kernel: tf.Tensor) -> int | None:
    """Give the side of Winograd's tile for a 3x3 kernel, or None if the plain way is faster."""
    (batch, height, width, _), (inputs, outputs) = x.shape, kernel.shape[2:]
    narrower, fewest = min(inputs, outputs), _fewest_channels()
    if min(height, width) < 4 or narrower < fewest or not current_tower().winograd:
        return None
    is_small = height * width <= winograd.WHOLE_MAP_UP_TO
    least_padded = min((4, 5), key=lambda tile: (height + -height % tile) * (width + -width % tile))
    tile = 4 if is_small else least_padded
    if not current_tower().training:  # An export has constants, and keeps the plain op.
        return tile if is_slot(kernel) and narrower >= 2 * fewest else None

    pixels = (batch or 0) * height * width
    if pixels < 512:  # Transforming the kernel takes most of the time, and least for small tiles.
        return 2 if pixels >= 256 and narrower >= 256 else None
    if height == width <= _LARGEST_TILE and inputs * outputs <= _CACHED_PAIRS:
        return height
    return tile if inputs * outputs >= 2 * fewest**2 else None


def _strided_tile(batch: int | None, height: int, width: int, kernel: tf.Tensor) -> int | None:
    """Do as `_tile` does for a 4x4 kernel of stride 2, whose coarser map has these sides."""
    if not (current_tower().training and (batch or 0) >= 32 and height == width):
        return None
    if min(kernel.shape[2:]) < 2 * _fewest_channels():
        return None
    return {_LARGEST_TILE: _LARGEST_TILE, 8: 4}.get(height)


def _transposed_by_patches(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Make a 4x4 patch of each pixel, as four 2x2 blocks, and sum the blocks that overlap."""
    channels, inputs = kernel.shape[2:]
    by_block = tf.transpose(tf.reshape(kernel, [2, 2, 2, 2, channels, inputs]), [5, 0, 2, 1, 3, 4])
    patches = tf.matmul(tf.reshape(x, [-1, inputs]), tf.reshape(by_block, [inputs, 16 * channels]))
    blocks = tf.split(tf.reshape(patches, [-1, x.shape[1], x.shape[2], 16 * channels]), 4, axis=3)
    shifts = [
        [[0, 0], [row, 1 - row], [column, 1 - column], [0, 0]]
        for row in (0, 1)
        for column in (0, 1)
    ]
    summed = tf.add_n([tf.pad(block, shift) for block, shift in zip(blocks, shifts)])
    return winograd.crop(tf.nn.depth_to_space(summed, 2), 1, 2 * x.shape[1], 2 * x.shape[2])


def _padded(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """Return `x` with the zeros of SAME padding."""
    totals = [size - 1 - (side - 1) % stride for side, size in zip(x.shape[1:3], kernel.shape)]
    sides = [[total // 2, total - total // 2] for total in np.maximum(totals, 0).tolist()]
    return tf.pad(x, [[0, 0], *sides, [0, 0]])
