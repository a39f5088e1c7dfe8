"""Other ways to compute a layer where oneDNN is slow on a CPU, and the choice among them.

All give the plain op's result up to rounding. None is used on a GPU, or with
trainer.fast_cpu_kernels off. The limits come from timing single layers.
benchmarks/cpu_kernels.py measures what each way gains in a whole step.

Winograd (Lavin and Gray 2016): a tile of t x t outputs of a k x k kernel takes (t + k - 1)^2
products for each pair of channels, in place of (t k)^2. It wins where that outweighs its passes
through memory. It is made of plain ops, so TensorFlow derives the gradients. All of an input's
shape but the batch must be known. GPU libraries do this themselves; oneDNN does not.

Patches: a transposed convolution to fewer channels than oneDNN's vector width is many times slower
than need be.

Padding first: without AVX-512, oneDNN has only its reference kernel for the filter's gradient on a
map that is smaller than the filter, as ResNet-18's last are for images of up to 64 pixels.

In halves: where oneDNN is slow on a single image, as compat/onednn.py tells, the image's upper and
lower half make a batch of two. That takes half the work of convolving it twice.

The bias apart: TensorFlow fuses a matrix product with its bias, and unless the matrix is a constant
of the graph, the fused op can take 1.8 times as long as the two.

Fusion: each element-wise op is a pass through memory, and LayerNorm or GELU with its gradient has
some twenty. XLA compiles them into a few. It gets no matrix products, where oneDNN is faster.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from launcher.compat import onednn
from launcher.core.arrays import Array
from launcher.models.base.predictor import is_slot, precomputed
from launcher.models.base.tower import current_tower

_FEW_CHANNELS = 4  # up to which `_transposed_by_patches` is the faster
_LARGE_MATRIX = 256 * 256  # elements, from which the bias is added apart
_LARGEST_TILE = 7  # beyond it, Winograd's method loses too much precision
_WORTH_COMPILING = 1 << 18  # elements. A compilation takes about half a second.
_CACHED_PAIRS = 128 * 128  # of channels, up to which a kernel for that tile stays in the cache

_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2, -0.25)  # and infinity. These lose the least precision.
WHOLE_MAP_UP_TO = 100  # pixels, for which one product cuts and transforms all tiles


def faster_conv(x: tf.Tensor, kernel: tf.Tensor, stride: int, is_same: bool) -> tf.Tensor | None:
    """Return the convolution of NHWC `x`, or None if oneDNN's is best.

    `is_same` tells that the padding is TensorFlow's SAME.
    """
    if _is_allowed(x) and current_tower().single_images and is_slot(kernel):
        is_even = stride == 1 or not is_same
        return (
            _in_halves(x, kernel, stride) if is_even and onednn.single_images_are_slow() else None
        )
    if not (_is_allowed(x) and is_same and x.shape[1:].is_fully_defined()):
        return None
    (_, height, width, channels), sides = x.shape, kernel.shape[:2]
    is_plain = x.dtype == tf.float32 and kernel.shape[2] == channels
    if is_plain and stride == 1 and sides == (3, 3) and (tile := _tile(x, kernel)):
        return winograd_conv(x, kernel, tile)
    is_small = height < sides[0] or width < sides[1]
    if is_small and current_tower().training and onednn.single_images_are_slow():
        return tf.nn.conv2d(_padded(x, kernel, stride), kernel, stride, "VALID")
    return None


def faster_conv_transpose(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor | None:
    """Return the transposed convolution of stride 2 with a [4, 4, out, in] kernel, or None."""
    if _is_allowed(x) and kernel.shape[2] <= _FEW_CHANNELS:
        return _transposed_by_patches(x, kernel)
    return None


def faster_dense(x: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor | None:
    """Return x @ kernel + bias, or None if TensorFlow's fused op is best."""
    if not (_is_allowed(x) and x.shape.rank == 2 and kernel.shape.num_elements() >= _LARGE_MATRIX):
        return None
    if not (current_tower().training or is_slot(kernel)):  # The matrix is a constant.
        return None
    # The extra dimension keeps the graph optimiser from fusing them.
    return tf.squeeze(tf.nn.bias_add(tf.expand_dims(tf.matmul(x, kernel), 0), bias), 0)


def fused(function: Callable[..., tf.Tensor], x: tf.Tensor, *others: Any) -> tf.Tensor:
    """Return `function(x, *others)`, which is made of element-wise ops and reductions.

    In training it is compiled, and so is its gradient, which computes it again. `function` must be
    defined at a module's top level, so that all layers share one compilation.
    """
    is_large = (x.shape.num_elements() or 0) >= _WORTH_COMPILING
    if not (_is_allowed(x) and current_tower().training and is_large):
        return function(x, *others)
    return _compiled(function)(x, *map(tf.convert_to_tensor, others))


@functools.cache
def _compiled(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    compiled = tf.function(jit_compile=True, autograph=False)
    forward = compiled(function)

    @compiled
    def backward(upstream: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        return tf.gradients(function(*inputs), list(inputs), upstream)

    @tf.custom_gradient
    def both(*inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[..., list[tf.Tensor]]]:
        return forward(*inputs), lambda upstream: backward(upstream, *inputs)

    return both


def _is_allowed(x: tf.Tensor) -> bool:
    return current_tower().fast_cpu_kernels and "GPU" not in x.device


def _fewest_channels() -> int:
    """Return the width from which Winograd's method can win. AVX-512 makes products cheaper."""
    return 64 if onednn.has_avx512() else 32


def _tile(x: tf.Tensor, kernel: tf.Tensor) -> int | None:
    """Return the side of Winograd's tile for a 3x3 kernel, or None if the plain way is faster."""
    (batch, height, width, _), (inputs, outputs) = x.shape, kernel.shape[2:]
    narrower, fewest = min(inputs, outputs), _fewest_channels()
    if min(height, width) < 4 or narrower < fewest or not current_tower().winograd:
        return None
    is_small = height * width <= WHOLE_MAP_UP_TO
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
    return crop(tf.nn.depth_to_space(summed, 2), 1, 2 * x.shape[1], 2 * x.shape[2])


def _in_halves(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """Convolve images of any size with even padding, never as a batch of one."""
    (size, _, _, outputs), channels = kernel.shape, x.shape[3]
    count, height, width, _ = tf.unstack(tf.shape(x))
    rows, columns = ((side - 1) // stride + 1 for side in (height, width))
    if size == 1 and kernel.shape[2] == channels:
        pixels = tf.reshape(x[:, ::stride, ::stride] if stride > 1 else x, [-1, channels])
        return tf.reshape(pixels @ kernel[0, 0], [count, rows, columns, outputs])
    half, margin = (rows + 1) // 2, size // 2
    x = tf.pad(x, [[0, 0], [margin, margin + stride], [margin, margin], [0, 0]])
    span = (half - 1) * stride + size
    halves = tf.stack([x[:, :span], x[:, half * stride : half * stride + span]], 1)
    halves = tf.reshape(halves, [-1, span, width + 2 * margin, channels])
    y = tf.nn.conv2d(halves, kernel, stride, "VALID", name=onednn.NEVER_SINGLE)
    return tf.reshape(y, [count, 2 * half, columns, outputs])[:, :rows]


def _padded(x: tf.Tensor, kernel: tf.Tensor, stride: int) -> tf.Tensor:
    """Return `x` with the zeros of SAME padding."""
    totals = [size - 1 - (side - 1) % stride for side, size in zip(x.shape[1:3], kernel.shape)]
    sides = [[total // 2, total - total // 2] for total in np.maximum(totals, 0).tolist()]
    return tf.pad(x, [[0, 0], *sides, [0, 0]])


class _Transforms(NamedTuple):
    """Matrices that take pixels to the points: the paper's B transposed, and its A."""

    inputs: Array
    outputs: Array


def winograd_conv(x: tf.Tensor, kernel: tf.Tensor, tile: int) -> tf.Tensor:
    """Convolve NHWC `x` with a 3x3 kernel, at stride 1, with SAME padding."""
    kernels = _transform_kernel(kernel, tile)
    if x.shape[1] * x.shape[2] > WHOLE_MAP_UP_TO:
        return _by_gathered_tiles(x, kernels, tile)
    return _by_whole_map(x, kernels, *_map_transforms(x.shape[1:3], tile, padding=1))


def crop(x: tf.Tensor, start: int, height: int, width: int) -> tf.Tensor:
    """Cut a window from NHWC `x`. The gradient is ten times as fast as that of x[...]."""
    return tf.slice(x, [0, start, start, 0], [-1, height, width, -1])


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

    transforms = _map_transforms((tile + 2, tile + 2), tile, padding=0)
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
    """Return [point, input channel, output channel]."""
    channels, outputs = kernel.shape[2:]
    along_axis = _evaluation(tile + 2, 3)
    to_points = np.kron(along_axis, along_axis).astype(np.float32)
    shape = [len(to_points), channels, outputs]

    def transform(values: Any) -> Any:
        library = np if isinstance(values, np.ndarray) else tf
        flat = library.reshape(values, [3 * 3, -1])
        return library.reshape(library.matmul(to_points, flat), shape)

    return precomputed(transform, kernel, shape=shape) if is_slot(kernel) else transform(kernel)


def _map_transforms(sides: Any, tile: int, padding: int) -> _Transforms:
    """Return the transforms of all tiles of a map, as [point x tile, row, column]."""
    both = []
    for rows, columns in zip(*(_axis_transforms(side, tile, padding) for side in sides)):
        product = np.einsum("aiy,bjx->abijyx", rows, columns).astype(np.float32)
        both.append(product.reshape(-1, *product.shape[4:]))
    return _Transforms(*both)


def _axis_transforms(length: int, tile: int, padding: int) -> _Transforms:
    """Return the transforms of all tiles of an axis, padding included, as [point, tile, pixel]."""
    points, outputs = tile + 2, length + 2 * padding - 2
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
