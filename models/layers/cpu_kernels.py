"""Other ways to compute a convolution, for the cases in which oneDNN is slow on a CPU.

All give the plain convolution's result up to rounding, and only linear.py chooses between them.
They consist of plain ops, so TensorFlow derives their gradients.

Winograd: Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016. A 4x4 tile of
outputs of a 3x3 kernel takes 36 products for each pair of channels, in place of 144. GPU libraries
do this themselves; oneDNN does not.

Patches: a transposed convolution to fewer channels than oneDNN's vector width is many times slower
than need be. This form is used on GPUs too.

Padding first: without AVX-512, oneDNN has only its reference kernel for the filter's gradient on a
map that is smaller than the filter, as ResNet-18's last are for images of up to 64 pixels.
"""

import functools

import numpy as np
import tensorflow as tf

from launcher.compat import single_images
from launcher.core.arrays import Array
from launcher.models.base.tower import current_tower

FEW_CHANNELS = 4  # up to which `conv_transpose_by_patches` is the faster

_TILE = 4
_POINTS = (0, 1, -1, 2, -0.5)  # and infinity. Small points lose the least precision.
_ONE_PRODUCT_UP_TO = 100  # pixels, for which both axes are transformed at once


def conv_transpose_by_patches(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Return the transposed convolution of stride 2 of NHWC `x` with a [4, 4, out, in] kernel.

    Each input pixel gives a 4x4 patch, which is four 2x2 blocks. Neighbours' blocks overlap, and
    are summed.
    """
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
    return tf.nn.depth_to_space(summed, 2)[:, 1:-1, 1:-1]


def padding_first_is_faster(x: tf.Tensor, kernel: tf.Tensor) -> bool:
    """Return whether a SAME convolution should be a VALID one of `padded`."""
    if not (current_tower().training and x.shape[1:3].is_fully_defined()) or "GPU" in x.device:
        return False
    is_small = any(side < size for side, size in zip(x.shape[1:3], kernel.shape))
    return is_small and single_images.are_slow()


def padded(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """Return `x` with the zeros of SAME padding."""
    totals = [size - 1 - (side - 1) % stride for side, size in zip(x.shape[1:3], kernel.shape)]
    sides = [[total // 2, total - total // 2] for total in np.maximum(totals, 0).tolist()]
    return tf.pad(x, [[0, 0], *sides, [0, 0]])


def winograd_is_faster(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> bool:
    """Return whether `winograd_conv` can compute this convolution, and should.

    That is in float32 training on a CPU, if the products saved outweigh the transforms, whose cost
    grows with the image's side.
    """
    if stride != 1 or kernel.shape[:3] != (3, 3, x.shape[3]) or "GPU" in x.device:
        return False
    if not (current_tower().training and x.dtype == tf.float32 and x.shape.is_fully_defined()):
        return False
    batch, height, width, inputs = x.shape
    return (
        min(height, width) >= 4
        and batch * height * width >= 512
        and min(inputs, kernel.shape[3]) >= max(64, 2 * max(height, width))
    )


def winograd_conv(x: tf.Tensor, kernel: tf.Tensor, padding: int) -> tf.Tensor:
    """Convolve NHWC `x` of known shape with a 3x3 kernel, at stride 1, with `padding` zeros."""
    (batch, height, width, channels), (size, _, _, outputs) = x.shape, kernel.shape
    (rows_in, rows_out), (columns_in, columns_out) = (
        _axis_transforms(side, size, padding) for side in (height, width)
    )
    points = _TILE + size - 1

    to_points = _evaluation(points, size).astype(np.float32)
    kernels = tf.matmul(
        np.kron(to_points, to_points), tf.reshape(kernel, [size * size, channels * outputs])
    )
    pixels = tf.reshape(tf.transpose(x, [1, 2, 0, 3]), [height * width, batch * channels])
    tiles = _spread(pixels, rows_in, columns_in)
    products = tf.matmul(
        tf.reshape(tiles, [points**2, -1, channels]), tf.reshape(kernels, [-1, channels, outputs])
    )
    y = _collect(tf.reshape(products, [-1, batch * outputs]), rows_out, columns_out)
    return tf.transpose(
        tf.reshape(y, [rows_out.shape[2], columns_out.shape[2], batch, outputs]), [2, 0, 1, 3]
    )


def _spread(pixels: tf.Tensor, rows: Array, columns: Array) -> tf.Tensor:
    """Transform pixels to Winograd tiles.

    The first dimension goes from [row, column] to [row point, column point, row tile, column tile].
    """
    (points, row_tiles, height), width = rows.shape, columns.shape[2]
    if height * width <= _ONE_PRODUCT_UP_TO:
        return tf.matmul(_both_axes(rows, columns), pixels)
    x = tf.matmul(rows.reshape(-1, height), tf.reshape(pixels, [height, -1]))
    x = tf.matmul(columns.reshape(1, -1, width), tf.reshape(x, [points * row_tiles, width, -1]))
    return tf.transpose(tf.reshape(x, [points, row_tiles, points, -1]), [0, 2, 1, 3])


def _collect(tiles: tf.Tensor, rows: Array, columns: Array) -> tf.Tensor:
    """Transform Winograd tiles back to pixels; the counterpart of `_spread`."""
    (points, row_tiles, height), (_, column_tiles, width) = rows.shape, columns.shape
    if height * width <= _ONE_PRODUCT_UP_TO:
        return tf.matmul(_both_axes(rows, columns).T, tiles)
    x = tf.transpose(tf.reshape(tiles, [points, points, row_tiles, -1]), [0, 2, 1, 3])
    x = tf.matmul(
        columns.reshape(-1, width).T[None],
        tf.reshape(x, [points * row_tiles, points * column_tiles, -1]),
    )
    return tf.matmul(rows.reshape(-1, height).T, tf.reshape(x, [points * row_tiles, -1]))


def _both_axes(rows: Array, columns: Array) -> Array:
    return np.einsum("aiy,bjx->abijyx", rows, columns).reshape(-1, rows.shape[2] * columns.shape[2])


def _evaluation(points: int, coefficients: int) -> Array:
    """Return the matrix that takes a polynomial's coefficients to its values at the points."""
    return np.vstack(
        [np.vander(_POINTS[: points - 1], coefficients, increasing=True), np.eye(coefficients)[-1]]
    )


@functools.cache
def _axis_transforms(length: int, size: int, padding: int) -> tuple[Array, Array]:
    """Return the paper's B and A for a whole axis, padding included.

    Their shapes are [point, tile, input] and [point, tile, output].
    """
    points, outputs = _TILE + size - 1, length + 2 * padding - size + 1
    tiles = -(-outputs // _TILE)
    inward, outward = np.zeros((2, points, tiles, tiles * _TILE + size - 1), np.float32)
    for tile in range(tiles):
        inward[:, tile, tile * _TILE : tile * _TILE + points] = np.linalg.inv(
            _evaluation(points, points)
        ).T
        outward[:, tile, tile * _TILE : (tile + 1) * _TILE] = _evaluation(points, _TILE)
    return inward[..., padding : padding + length], outward[..., :outputs]
