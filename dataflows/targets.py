"""Target types: what goes with an image, how it follows a warp, and how it is batched.

A new type, such as boxes, is one more class with the members of `TargetType`.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from launcher.core.arrays import Array
from launcher.dataflows.transforms.warp import Warp

IGNORED = -1  # the label of a pixel that counts in no loss and no metric


class TargetType(Protocol):
    """A kind of value that a model learns to predict from an image."""

    name: str

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Array]:
        """Move one example's targets as its image was moved.

        Args:
            targets: The targets of the source image. They are not modified.
            warp: The geometric transform that made the new image from the source.

        Returns:
            The targets of the new image, in the same order.
        """

    def batch(self, values: Sequence[Array]) -> Array:
        """Join the values that one target has in several examples.

        Args:
            values: One value for each example. The examples' images have the same shape.

        Returns:
            One array whose first axis is the example.
        """


class Label:
    """The whole image's class, row of labels or row of numbers, which no warp changes."""

    name = "label"

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Array]:
        return targets

    def batch(self, values: Sequence[Array]) -> Array:
        return np.array(values)


class Mask:
    """A value for each pixel. A warp takes the nearest pixel's, and so never invents a label."""

    name = "mask"

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Array]:
        rows, columns = np.ogrid[: warp.size[0], : warp.size[1]]
        x, y = (np.floor(a * columns + b * rows + c + 0.5).astype(int) for a, b, c in warp.matrix)
        height, width = targets[0].shape
        inside = warp.reflect or ((x >= 0) & (x < width) & (y >= 0) & (y < height))
        nearest = _reflected(y, height) * width + _reflected(x, width)
        return [np.where(inside, mask.take(nearest), IGNORED) for mask in targets]

    def batch(self, values: Sequence[Array]) -> Array:
        return np.stack(values)


LABEL: TargetType = Label()
MASK: TargetType = Mask()


def _reflected(coordinates: Array, size: int) -> Array:
    period = max(2 * size - 2, 1)
    return np.minimum(coordinates % period, -coordinates % period)
