"""Target types: what goes with an image, how it follows a warp, and how it is batched.

A new type, such as keypoints, is one more class with the members of `TargetType`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from launcher.core.arrays import Array
from launcher.dataflows.warp import Warp

IGNORED = -1  # the label of a pixel that counts in no loss and no metric

# The kinds of box. Finding a crowd or a difficult object, and missing it, both count for nothing.
# A crowd takes any number of detections inside it, and a difficult object only one that fits it.
PLAIN, CROWD, DIFFICULT = range(3)

_LEAST_VISIBLE = 0.3  # of its area; an object that a crop leaves less of becomes difficult


class TargetType(Protocol):
    """A kind of value that a model learns to predict from an image."""

    plural: str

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

    plural = "labels"

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Array]:
        return targets

    def batch(self, values: Sequence[Array]) -> Array:
        return np.array(values)


class Mask:
    """A value for each pixel. A warp takes the nearest pixel's, and so never invents a label."""

    plural = "masks"

    def follow(self, targets: Sequence[Array], warp: Warp) -> Sequence[Array]:
        rows, columns = np.ogrid[: warp.size[0], : warp.size[1]]
        x, y = (np.floor(a * columns + b * rows + c + 0.5).astype(int) for a, b, c in warp.matrix)
        height, width = targets[0].shape
        inside = warp.reflect or ((x >= 0) & (x < width) & (y >= 0) & (y < height))
        nearest = _reflected(y, height) * width + _reflected(x, width)
        return [np.where(inside, mask.take(nearest), IGNORED) for mask in targets]

    def batch(self, values: Sequence[Array]) -> Array:
        return np.stack(values)


class Objects(NamedTuple):
    """The objects of one image.

    Attributes:
        boxes: float64 rows of left, top, right and bottom. (0, 0) is the image's top left corner,
            so a box around all of it is (0, 0, width, height).
        labels: The int32 class of each.
        kinds: PLAIN, CROWD or DIFFICULT for each, as int32.
    """

    boxes: Array
    labels: Array
    kinds: Array

    @classmethod
    def joined(cls, parts: Sequence[Sequence[Array]]) -> Self:
        """Return the objects of all `parts`, of which there is at least one."""
        return cls(*map(np.concatenate, zip(*parts)))

    def take(self, which: Array | slice) -> "Objects":
        """Return some of the objects."""
        return Objects(*(column[which] for column in self))


class Boxes:
    """The three arrays of `Objects`. A batch pads each with rows of `IGNORED`."""

    plural = "boxes"

    def follow(self, targets: Sequence[Array], warp: Warp) -> Objects:
        """Move each box, cut it to the new image, and drop those that are outside."""
        boxes, labels, kinds = targets
        moved = moved_boxes(boxes, warp)
        inside = moved.clip(0, warp.size[::-1] * 2)
        is_cut_off = (areas(inside) < _LEAST_VISIBLE * areas(moved)) & (kinds == PLAIN)
        kinds = np.where(is_cut_off, np.int32(DIFFICULT), kinds)
        return Objects(inside, labels, kinds).take(areas(inside) > 0)

    def batch(self, values: Sequence[Array]) -> Array:
        most = max(1, *map(len, values))
        return np.stack([padded(value, most) for value in values])


LABEL: TargetType = Label()
MASK: TargetType = Mask()
BOXES = Boxes()


def areas(boxes: Array) -> Array:
    """Return the area of each box. It is 0 where left and right, or top and bottom, are swapped."""
    return np.maximum(boxes[:, 2:] - boxes[:, :2], 0).prod(axis=1)


def moved_boxes(boxes: Array, warp: Warp) -> Array:
    """Return the smallest boxes in a warp's new image that hold those of its source."""
    matrix = np.array(warp.matrix)
    corners = boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - 0.5  # a warp counts pixels' centres
    moved = (corners - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T + 0.5
    return np.hstack([moved.min(axis=1), moved.max(axis=1)])


def padded(rows: Array, count: int) -> Array:
    """Return `count` rows: these, and then rows of `IGNORED`."""
    filling = np.full((count - len(rows), *rows.shape[1:]), IGNORED, rows.dtype)
    return np.concatenate([rows, filling])


def _reflected(coordinates: Array, size: int) -> Array:
    period = max(2 * size - 2, 1)
    return np.minimum(coordinates % period, -coordinates % period)
