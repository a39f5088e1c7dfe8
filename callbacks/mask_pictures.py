"""Draws masks as colour images."""

import colorsys

import numpy as np

from launcher.core.arrays import Array, viewable

_GOLDEN_RATIO = 0.618033988749895  # Steps of this size keep nearby labels' hues far apart.
_ROWS_AT_ONCE = 256


def _colour_of(label: int) -> list[int]:
    hue, saturation, value = label * _GOLDEN_RATIO % 1, 0.9 - label % 3 / 5, 1 - label % 2 / 4
    return [round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value)]


_PALETTE = np.array([_colour_of(label) for label in range(256)], np.uint8)


def coloured(mask: Array) -> Array:
    """Return a uint8 RGB image with a colour for each label: 0 is black, and ignored is white."""
    picture = _PALETTE[mask.astype(np.uint8)]
    picture[mask == 0], picture[mask < 0] = 0, 255
    return picture


def overlay(image: Array, mask: Array) -> Array:
    """Return an RGB copy of `image` with the mask's colours blended over its labelled pixels."""
    picture = np.array(np.broadcast_to(viewable(image), (*mask.shape, 3)))
    for top in range(0, len(mask), _ROWS_AT_ONCE):
        rows, part = picture[top : top + _ROWS_AT_ONCE], mask[top : top + _ROWS_AT_ONCE]
        rows[part > 0] = rows[part > 0] // 2 + coloured(part)[part > 0] // 2
    return picture
