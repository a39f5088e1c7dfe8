"""The mask of one object: polygons, run lengths or a model's probabilities.

A mask keeps the form that it came in, and a matrix that says where it is now. It becomes pixels
only after all transforms, and only within the box around it. Points are (x, y) along the last axis,
and (0, 0) is the image's top left corner.
"""

import abc
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Self

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from launcher.core.arrays import Array

Size = tuple[int, int]  # height, width
Window = tuple[slice, slice]  # rows, columns

LONGEST_OUTLINE = 1 << 20  # pixels; pycocotools takes memory for each

_IDENTITY = np.eye(3)
_LONGEST_SIDE = 1 << 30
_MOST_DIGITS = 12  # of 5 bits, in one number of a compressed RLE


def affine(scale: Any = (1, 1), shift: Any = (0, 0)) -> Array:
    """Return the 3x3 matrix that multiplies x and y by `scale`, and then adds `shift`."""
    return np.array([[scale[0], 0, shift[0]], [0, scale[1], shift[1]], [0, 0, 1]], float)


def moved_points(points: Array, matrix: Array) -> Array:
    """Apply a 3x3 matrix to points."""
    return points[..., :1] * matrix[:2, 0] + points[..., 1:2] * matrix[:2, 1] + matrix[:2, 2]


def box_around(points: Array) -> Array:
    """Return the left, top, right and bottom of at least one point."""
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def corners_of(box: Any) -> Array:
    """Return a box's four corners, clockwise."""
    return np.asarray(box, float)[[[0, 1], [2, 1], [2, 3], [0, 3]]]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class InstanceMask(abc.ABC):
    """A mask in an image. `matrix` leads from the coordinates that it came in to the image's."""

    matrix: Array = dataclasses.field(default_factory=lambda: _IDENTITY, kw_only=True)

    @abc.abstractmethod
    def content(self) -> Sequence[Array]:
        """Return the arrays that define it, for a checksum."""

    @abc.abstractmethod
    def _hull(self) -> Array:
        """Return points, in its first coordinates, whose convex hull holds it."""

    @abc.abstractmethod
    def pixels(self, size: Size) -> tuple[Window, Array]:
        """Return a window of an image of this size that holds the mask, and its bools there."""

    def moved(self, matrix: Array) -> Self:
        """Return the mask after one more transform."""
        is_first = self.matrix is _IDENTITY  # An image's objects then share one matrix.
        return dataclasses.replace(self, matrix=matrix if is_first else matrix @ self.matrix)

    def box(self) -> Array:
        """Return the left, top, right and bottom of a box that holds it."""
        return box_around(moved_points(self._hull(), self.matrix))

    def reach(self) -> float:
        """Return how far it is from the origin and then around it, as rasterising must go."""
        return 0.0

    def rle(self, size: Size) -> dict[str, Any]:
        """Return the mask in an image of this size, as pycocotools' compressed RLE."""
        (rows, columns), inside = self.pixels(size)
        x, y = np.nonzero(np.diff(inside.T, prepend=False, append=False))
        places = (x + columns.start) * size[0] + y + rows.start
        places, times = np.unique(places, return_counts=True)  # A run may go on in the next column.
        ends = places[(times == 1) & (places < size[0] * size[1])]
        counts = np.diff(ends, prepend=0, append=size[0] * size[1]).tolist()
        return coco_mask.frPyObjects({"size": list(size), "counts": counts}, *size)

    def _window(self, size: Size) -> Window:
        box = self.box().clip(0, size[::-1] * 2)
        (left, top), (right, bottom) = np.floor(box[:2]), np.ceil(box[2:])
        return slice(int(top), int(bottom)), slice(int(left), int(right))


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Polygons(InstanceMask):
    """The union of polygons of at least three points each. pycocotools rasterises them."""

    parts: tuple[Array, ...]

    def content(self) -> Sequence[Array]:
        return self.parts

    def _hull(self) -> Array:
        return np.concatenate(self.parts)

    def reach(self) -> float:
        parts = [moved_points(part, self.matrix) for part in self.parts]
        return sum(np.abs(np.diff(part, axis=0, prepend=0)).sum() for part in parts)

    def rle(self, size: Size) -> dict[str, Any]:
        parts = [moved_points(part, self.matrix).ravel() for part in self.parts]
        return coco_mask.merge(coco_mask.frPyObjects(parts, *size))

    def pixels(self, size: Size) -> tuple[Window, Array]:
        return Runs.of_counts(self.rle(size)["counts"], size).pixels(size)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Runs(InstanceMask):
    """Where each run of 0s or 1s ends, column by column, in an image of `size`.

    Pixels are looked up in the runs, so that size takes no memory.
    """

    ends: Array
    size: Size

    @classmethod
    def of_counts(cls, counts: str | bytes | Iterable[Any], size: Size) -> Self:
        """Return the mask of COCO's compressed or plain RLE, or raise `ValueError`."""
        text = counts.encode() if isinstance(counts, str) else counts
        lengths = _decompressed(text) if isinstance(text, bytes) else np.array(text, float)
        is_sound = lengths.ndim == 1 and (lengths >= 0).all() and not (lengths % 1).any()
        is_sound = is_sound and 0 < min(size) <= max(size) < _LONGEST_SIDE
        if not (is_sound and lengths.sum(dtype=float) == float(size[0] * size[1])):
            raise ValueError(f"its RLE does not add up to {size[1]}x{size[0]} pixels")
        return cls(np.cumsum(lengths.astype(np.int64)), size)

    @classmethod
    def of_pixels(cls, inside: Array, left: float = 0, top: float = 0) -> Self:
        """Return the mask whose bools these are, with their corner at this place."""
        changes = np.flatnonzero(np.diff(inside.T.ravel(), prepend=False))
        return cls(np.append(changes, inside.size), inside.shape).moved(affine(shift=(left, top)))

    @property
    def is_empty(self) -> bool:
        """Whether it has no pixel."""
        return not np.diff(self.ends)[::2].any()

    def content(self) -> Sequence[Array]:
        return self.ends, np.array(self.size)

    def _hull(self) -> Array:
        starts, ends = self.ends[:-1:2], self.ends[1::2]
        x, y = np.divmod([starts[ends > starts], ends[ends > starts] - 1], self.size[0])
        if not x.size:
            return np.zeros((1, 2))
        top, bottom = (y.min(), y.max() + 1) if (x[0] == x[1]).all() else (0, self.size[0])
        return corners_of([x.min(), top, x.max() + 1, bottom])

    def pixels(self, size: Size) -> tuple[Window, Array]:
        window, (height, width) = self._window(size), self.size
        rows, columns = (places + 0.5 for places in np.ogrid[window])
        x, y = (np.floor(a * columns + b * rows + c) for a, b, c in np.linalg.inv(self.matrix)[:2])
        places = x.astype(np.int64) * height + y.astype(np.int64)
        is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        return window, is_inside & (np.searchsorted(self.ends, places, "right") % 2 == 1)


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Union(InstanceMask):
    """The pixels of several masks of any form, without those of `holes`."""

    parts: tuple[InstanceMask, ...]
    holes: tuple[InstanceMask, ...] = ()

    @classmethod
    def of(cls, parts: Sequence[InstanceMask], holes: Sequence[InstanceMask] = ()) -> InstanceMask:
        """Return the union of at least one mask."""
        return cls(tuple(parts), tuple(holes)) if parts[1:] or holes else parts[0]

    def content(self) -> Sequence[Array]:
        each = (*self.parts, *self.holes)
        return [array for part in each for array in (part.matrix, *part.content())]

    def _hull(self) -> Array:
        return np.concatenate([corners_of(part.box()) for part in self.parts])

    def reach(self) -> float:
        return sum(part.moved(self.matrix).reach() for part in (*self.parts, *self.holes))

    def pixels(self, size: Size) -> tuple[Window, Array]:
        whole = np.zeros(size, bool)
        for parts, value in ((self.parts, True), (self.holes, False)):
            for window, inside in (part.moved(self.matrix).pixels(size) for part in parts):
                whole[window][inside] = value
        return (window := self._window(size)), whole[window]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Probabilities(InstanceMask):
    """The pixels at which a grid of probabilities, resized bilinearly, is above a half."""

    grid: Array

    @classmethod
    def over(cls, grid: Array, box: Array) -> Self:
        """Return the mask whose grid is stretched over a box."""
        scale = np.maximum(box[2:] - box[:2], 1e-6) / grid.shape[::-1]
        return cls(grid, matrix=affine(scale, box[:2]))

    def content(self) -> Sequence[Array]:
        return (self.grid,)

    def _hull(self) -> Array:
        return corners_of([0, 0, *self.grid.shape[::-1]])

    def pixels(self, size: Size) -> tuple[Window, Array]:
        rows, columns = window = self._window(size)
        shape = (columns.stop - columns.start, rows.stop - rows.start)
        if not min(shape):
            return window, np.zeros(shape[::-1], bool)
        from_window = affine(shift=(columns.start + 0.5, rows.start + 0.5))
        to_grid = affine(shift=(-0.5, -0.5)) @ np.linalg.inv(self.matrix) @ from_window
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return window, cv2.warpAffine(self.grid, to_grid[:2], shape, flags=flags) > 0.5


def _decompressed(text: bytes) -> Array:
    """Return the run lengths in COCO's text, or none if it is broken.

    A character holds 5 bits of a signed number, and a bit that says whether more follow. From the
    fourth on, a number is the difference from the last run of its kind. pycocotools reads this only
    into a whole image, and trusts it.
    """
    digits = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if not (digits.size and ((digits >= 0) & (digits < 64)).all() and digits[-1] < 32):
        return digits[:0]
    last = np.flatnonzero(digits < 32)
    widths = np.diff(last, prepend=-1)
    if widths.max() > _MOST_DIGITS:
        return digits[:0]
    first = last - widths + 1
    shifts = 5 * (np.arange(len(digits)) - np.repeat(first, widths))
    numbers = np.add.reduceat((digits & 31) << shifts, first) - (digits[last] >> 4 << 5 * widths)
    for start in (1, 2):
        numbers[start::2] = np.cumsum(numbers[start::2])
    return numbers
