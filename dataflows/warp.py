"""The geometry of a crop or an augmentation, which targets follow, for any number of bands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from launcher.core.arrays import Array

MatrixRow = tuple[float, float, float]
WarpWindow = tuple[float, float, float, float]  # top, left, height, width


class Warp(NamedTuple):
    """An affine map from the pixels of a new image to those of its source.

    Attributes:
        matrix: Two rows, which give the source's x and y from the new image's (x, y, 1). Whole
            numbers are the centres of pixels.
        size: The height and width of the new image.
        reflect: True if the source is mirrored beyond its edges; False if nothing is there.
    """

    matrix: tuple[MatrixRow, MatrixRow]
    size: tuple[int, int]
    reflect: bool = False


def window_warp(window: WarpWindow, size: tuple[int, int], flipped: bool = False) -> Warp:
    """Return the warp that resizes a window of the source to `size`, and perhaps mirrors it."""
    top, left, height, width = window
    step_y, step_x = height / size[0], width / size[1]
    if flipped:
        left, step_x = left + width, -step_x
    matrix = (step_x, 0.0, left + (step_x - 1) / 2), (0.0, step_y, top + (step_y - 1) / 2)
    return Warp(matrix, size)


def randomly_flipped(linear: Array, flip: str, rng: np.random.Generator) -> Array:
    """Return a warp's 2x2 matrix after the random flip and turns that dataset.flip allows."""
    if flip == "both":
        linear = linear @ np.linalg.matrix_power([[0, -1], [1, 0]], rng.integers(4))
    if flip != "none" and rng.random() < 0.5:
        linear = linear * [-1, 1]
    return linear


def by_bands(image: Array, function: Callable[..., Array], *arguments: Any, **named: Any) -> Array:
    """Return `function` of a grey or RGB image, or else of each band, with a channel axis."""
    if image.shape[2] == 3:
        return function(image, *arguments, **named)
    planes = (np.ascontiguousarray(band) for band in image.transpose(2, 0, 1))
    return np.dstack([function(plane, *arguments, **named) for plane in planes])
