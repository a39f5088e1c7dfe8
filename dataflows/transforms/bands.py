"""Lets image functions that take only a few channels work on any number of bands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from launcher.core.arrays import Array


def by_bands(image: Array, function: Callable[..., Array], *arguments: Any, **named: Any) -> Array:
    """Return `function` of a grey or RGB image, or else of each band, with a channel axis."""
    if image.shape[2] == 3:
        return function(image, *arguments, **named)
    planes = (np.ascontiguousarray(band) for band in image.transpose(2, 0, 1))
    return np.dstack([function(plane, *arguments, **named) for plane in planes])
