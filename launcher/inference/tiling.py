"""Cuts an image that is too large for a network into tiles, so that each object is found once."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from launcher.core.arrays import Array
from launcher.dataflows.box_results import Detections
from launcher.dataflows.examples import areas
from launcher.dataflows.instance_masks import Size, Window

WIDEST_MARGIN = 512  # around a tile, in which an instance is followed

_FIRST_MARGIN = 32
_SLACK = 0.03  # of a tile's side, by which two tiles may disagree about an object's centre
_SAME_OBJECT = 0.5  # the IoU of two tiles' boxes

Outputs = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Grid:
    """Cells of the size `cell` that cover an image of `size`, numbered row by row."""

    size: Size
    cell: Size

    @property
    def columns(self) -> int:
        return math.ceil(self.size[1] / self.cell[1])

    def __len__(self) -> int:
        return math.ceil(self.size[0] / self.cell[0]) * self.columns

    def window(self, number: int, margin: int = 0) -> Window:
        """Return a cell with a margin, as far as that is in the image."""
        rows, columns = (
            slice(max(at * side - margin, 0), min((at + 1) * side + margin, whole))
            for at, side, whole in zip(divmod(number, self.columns), self.cell, self.size)
        )
        return rows, columns

    def under(self, window: Window) -> list[int]:
        """Return the cells that a window touches."""
        rows, columns = (
            range(span.start // side, (span.stop - 1) // side + 1)
            for span, side in zip(window, self.cell)
        )
        return [row * self.columns + column for row in rows for column in columns]


def within(window: Window, outer: Window) -> Window:
    """Return the part of `window` that is in `outer`, counted from the corner of `outer`."""
    rows, columns = (
        slice(max(own.start, of.start) - of.start, min(own.stop, of.stop) - of.start)
        for own, of in zip(window, outer)
    )
    return rows, columns


def size_of(window: Window) -> Size:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


class Instance(NamedTuple):
    """An object's pixels within a window of the image, and its class or else -1."""

    window: Window
    pixels: Array
    label: int


def instances_of_cell(
    grid: Grid,
    number: int,
    outputs_of: Callable[[int], Outputs | None],
    segment: Callable[[Outputs], tuple[Array, Array | None]],
) -> Iterator[Instance]:
    """Yield the instances whose first pixel, row by row, is in a cell.

    `segment` treats each connected piece of foreground apart. The window grows until it holds all
    pieces that reach the cell, so the instances are those of the whole image.

    Args:
        grid: The tiles.
        number: The cell.
        outputs_of: Returns a cell's outputs, or None for an empty one. The first is the foreground.
        segment: Returns the instance ids for outputs, and each id's type.
    """
    own, margin = outputs_of(number), _FIRST_MARGIN
    if own is None or not next(iter(own.values())).any():
        return
    while True:
        window = grid.window(number, margin)
        outputs = {k: np.zeros((*size_of(window), *x.shape[2:]), x.dtype) for k, x in own.items()}
        for other in grid.under(window):
            cell = grid.window(other)
            for name, found in (outputs_of(other) or {}).items():
                outputs[name][within(cell, window)] = found[within(window, cell)]
        foreground, core = next(iter(outputs.values())), within(grid.window(number), window)
        pieces, _ = ndimage.label(foreground)
        foreground *= np.isin(pieces, np.unique(pieces[core]))
        if margin >= WIDEST_MARGIN or not _reaches_out(foreground, window, grid.size):
            break
        margin *= 4
    ids, types = segment(outputs)
    for at, (rows, columns) in enumerate(ndimage.find_objects(ids), 1):
        pixels = ids[rows, columns] == at
        first = rows.start, columns.start + int(pixels[0].argmax())
        if all(span.start <= place < span.stop for place, span in zip(first, core)):
            y, x = window[0].start, window[1].start
            place = slice(y + rows.start, y + rows.stop), slice(x + columns.start, x + columns.stop)
            yield Instance(place, pixels, -1 if types is None else int(types[at]))


def _reaches_out(foreground: Array, window: Window, size: Size) -> bool:
    """Return whether the foreground touches an edge of the window that is not the image's."""
    return any(
        (span.start > 0 and lines[0].any()) or (span.stop < whole and lines[-1].any())
        for lines, span, whole in zip((foreground, foreground.T), window, size)
    )


class OverlappingTiles:
    """Tiles of the size `tile` for a detector, each around a cell of half its sides.

    So an object of up to half a tile lies whole in the tile whose cell has its centre.
    """

    def __init__(self, size: Size, tile: Size) -> None:
        height, width = (whole if whole <= own else -(-own // 2) for whole, own in zip(size, tile))
        self._cells, self._tile = Grid(size, (height, width)), tile

    def __len__(self) -> int:
        return len(self._cells)

    def window(self, number: int) -> Window:
        """Return a tile. At the image's edge it is moved inwards, so that all have one scale."""
        spans = []
        for cell, side, whole in zip(self._cells.window(number), self._tile, self._cells.size):
            start = max(min(cell.start - side // 4, whole - side), 0)
            spans.append(slice(start, min(start + side, whole)))
        return spans[0], spans[1]

    def owned(self, number: int, found: Detections) -> Detections:
        """Return a tile's detections whose centres are at its cell, in the image's pixels."""
        left, top, *_ = _corners(self.window(number))
        found, cell = found.shifted(left, top), _corners(self._cells.window(number))
        centres, slack = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2, _SLACK * max(self._tile)
        return found.take(((centres > cell[:2] - slack) & (centres < cell[2:] + slack)).all(axis=1))

    def merged(self, tiles: Iterable[Detections]) -> Iterator[Detections]:
        """Yield each tile's `owned` detections, less those that a neighbour sees further inside."""
        reach, near, remaining = self._cells.columns + 1, dict[int, Detections](), enumerate(tiles)
        near.update(itertools.islice(remaining, reach))
        for number in range(len(self)):
            near.update(itertools.islice(remaining, 1))
            own = near[number]
            is_kept = np.ones(len(own.boxes), bool)
            for other in set(self._cells.under(self._cells.window(number, 1))) - {number}:
                theirs = near[other]
                is_same = _ious(own.boxes, theirs.boxes) > _SAME_OBJECT
                is_same &= own.classes[:, None] == theirs.classes
                lead = self._depth(other, theirs) - self._depth(number, own)[:, None]
                is_kept &= ~(is_same & (lead >= 0 if other < number else lead > 0)).any(axis=1)
            yield own.take(is_kept)
            near.pop(number - reach, None)

    def _depth(self, number: int, found: Detections) -> Array:
        """Return how far each box is from the nearest edge that its tile cuts into the image."""
        edges, image = _corners(self.window(number)), (0, 0, *self._cells.size[::-1])
        return np.where(edges == image, max(image), np.abs(found.boxes - edges)).min(axis=1)


def _corners(window: Window) -> Array:
    return np.array([window[1].start, window[0].start, window[1].stop, window[0].stop])


def _ious(first: Array, second: Array) -> Array:
    low = np.maximum(first[:, None, :2], second[:, :2])
    shared = (np.minimum(first[:, None, 2:], second[:, 2:]) - low).clip(0).prod(axis=2)
    return shared / np.maximum(areas(first)[:, None] + areas(second) - shared, 1e-9)
