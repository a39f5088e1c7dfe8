"""Convolution by Winograd's method, in plain ops, so that TensorFlow derives the gradients.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016. A tile of t x t outputs
of a k x k kernel takes (t + k - 1)^2 products for each pair of channels, in place of (t k)^2. GPU
libraries do this themselves; oneDNN does not.

All of an input's shape but the batch must be known.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array
from launcher.models.base.predictor import is_slot, precomputed

_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2, -0.25)  # and infinity. These lose the least precision.
WHOLE_MAP_UP_TO = 100  # pixels, for which one product cuts and transforms all tiles


class _Transforms(NamedTuple):
    """Matrices that take pixels to the points: the paper's B transposed, and its A."""

    inputs: Array
    outputs: Array


def conv(x: tf.Tensor, kernel: tf.Tensor, tile: int) -> tf.Tensor:
    """Convolve NHWC `x` with a 3x3 kernel, at stride 1, with SAME padding."""
    kernels = _transform_kernel(kernel, tile)
    if x.shape[1] * x.shape[2] > WHOLE_MAP_UP_TO:
        return _by_gathered_tiles(x, kernels, tile)
    return _by_whole_map(x, kernels, *_map_transforms(x.shape[1:3], tile, size=3, padding=1))


def strided_conv(x: tf.Tensor, kernel: tf.Tensor, tile: int) -> tf.Tensor:
    """Convolve a small `x` of even sides with a 4x4 kernel, at stride 2, with SAME padding.

    That is a 2x2 convolution of the map whose pixels are 2x2 blocks.
    """
    blocks = tf.nn.space_to_depth(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 2)
    transforms = _map_transforms(blocks.shape[1:3], tile, size=2, padding=0)
    return _by_whole_map(blocks, _transform_kernel(_by_block(kernel), tile), *transforms)


def transposed_conv(x: tf.Tensor, kernel: tf.Tensor, tile: int) -> tf.Tensor:
    """Return the transposed convolution of stride 2 of a small `x` with a [4, 4, out, in] kernel.

    That is `strided_conv` with each of its steps transposed, in reverse order.
    """
    _, height, width, _ = x.shape
    blocks, pixels = _map_transforms((height + 1, width + 1), tile, size=2, padding=0)
    kernels = _transform_kernel(tf.transpose(_by_block(kernel), [0, 1, 3, 2]), tile)
    y = tf.nn.depth_to_space(_by_whole_map(x, kernels, pixels, blocks), 2)
    return crop(y, 1, 2 * height, 2 * width)


def crop(x: tf.Tensor, start: int, height: int, width: int) -> tf.Tensor:
    """Cut a window from NHWC `x`. The gradient is ten times as fast as that of x[...]."""
    return tf.slice(x, [0, start, start, 0], [-1, height, width, -1])


def _by_block(kernel: tf.Tensor) -> tf.Tensor:
    blocks = tf.transpose(tf.reshape(kernel, [2, 2, 2, -1]), [0, 2, 1, 3])
    return tf.reshape(blocks, [2, 2, -1, kernel.shape[3]])


def _by_whole_map(x: tf.Tensor, kernels: tf.Tensor, inward: Array, outward: Array) -> tf.Tensor:
    pixels = tf.reshape(tf.transpose(x, [1, 2, 0, 3]), [inward[0].size, -1])
    y = _multiply(pixels, kernels, inward, outward)
    return tf.transpose(tf.reshape(y, [*outward.shape[1:], -1, kernels.shape[2]]), [2, 0, 1, 3])


def _by_gathered_tiles(x: tf.Tensor, kernels: tf.Tensor, tile: int) -> tf.Tensor:
    (batch, height, width, channels), (points, _, outputs) = x.shape, kernels.shape
    rows, columns = -(-height // tile), -(-width // tile)
    x = tf.pad(x, [[0, 0], [1, 1 + -height % tile], [1, 1 + -width % tile], [0, 0]])

    places = np.arange(x.shape[1] * x.shape[2], dtype=np.int32).reshape(x.shape[1:3])
    windows = np.lib.stride_tricks.sliding_window_view(places, (tile + 2, tile + 2))
    in_image = windows[::tile, ::tile].reshape(-1, 1, points).T
    in_batch = in_image + places.size * tf.range(batch or tf.shape(x)[0])[:, None]
    tiles = tf.gather(tf.reshape(x, [-1, channels]), tf.reshape(in_batch, [-1]))

    transforms = _map_transforms((tile + 2, tile + 2), tile, size=3, padding=0)
    y = _multiply(tf.reshape(tiles, [points, -1]), kernels, *transforms)
    y = tf.transpose(tf.reshape(y, [tile, tile, -1, columns, outputs]), [2, 0, 3, 1, 4])
    y = tf.reshape(y, [-1, rows * tile, columns * tile, outputs])
    return crop(y, 0, height, width) if height % tile or width % tile else y


def _multiply(pixels: tf.Tensor, kernels: tf.Tensor, inward: Array, outward: Array) -> tf.Tensor:
    """Take [pixel, anything x channel] to the points, multiply by the kernel there, and go back."""
    (points, channels, _), count = kernels.shape, len(inward)
    tiles = tf.matmul(inward.reshape(count, -1), pixels)
    products = tf.matmul(tf.reshape(tiles, [points, -1, channels]), kernels)
    return tf.matmul(outward.reshape(count, -1).T, tf.reshape(products, [count, -1]))


def _transform_kernel(kernel: tf.Tensor, tile: int) -> tf.Tensor:
    """Give [point, input channel, output channel]."""
    size, _, channels, outputs = kernel.shape
    along_axis = _evaluation(tile + size - 1, size)
    to_points = np.kron(along_axis, along_axis).astype(np.float32)
    shape = [len(to_points), channels, outputs]

    def transform(values: Any) -> Any:
        library = np if isinstance(values, np.ndarray) else tf
        flat = library.reshape(values, [size * size, -1])
        return library.reshape(library.matmul(to_points, flat), shape)

    return precomputed(transform, kernel, shape=shape) if is_slot(kernel) else transform(kernel)


def _map_transforms(sides: Any, tile: int, size: int, padding: int) -> _Transforms:
    """Return the transforms of all tiles of a map, as [point x tile, row, column]."""
    both = []
    for rows, columns in zip(*(_axis_transforms(side, tile, size, padding) for side in sides)):
        product = np.einsum("aiy,bjx->abijyx", rows, columns).astype(np.float32)
        both.append(product.reshape(-1, *product.shape[4:]))
    return _Transforms(*both)


def _axis_transforms(length: int, tile: int, size: int, padding: int) -> _Transforms:
    """Return the transforms of all tiles of an axis, padding included, as [point, tile, pixel]."""
    points, outputs = tile + size - 1, length + 2 * padding - size + 1
    inward, outward = np.zeros((2, points, -(-outputs // tile), outputs + points))
    tile_in, tile_out = np.linalg.inv(_evaluation(points, points)).T, _evaluation(points, tile)
    for number, start in enumerate(range(0, outputs, tile)):
        inward[:, number, start : start + points] = tile_in
        outward[:, number, start : start + tile] = tile_out
    return _Transforms(inward[..., padding : padding + length], outward[..., :outputs])


def _evaluation(points: int, coefficients: int) -> Array:
    """Return the matrix that takes a polynomial's coefficients to its values at the points."""
    finite = np.vander(_POINTS[: points - 1], coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])
