"""Each epoch's pictures."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from launcher.callbacks.context import Callback
from launcher.callbacks.out_of_memory import out_of_memory
from launcher.core.arrays import Array, Weights, viewable

_GAP = 2
_LEAST_SIDE = 64  # smaller images are enlarged, pixel by pixel
_COLUMNS = 16


class ImageSummary(Callback):
    """With each evaluation, puts `draw(weights)`, a uint8 image, into images/ and TensorBoard."""

    def __init__(self, name: str, draw: Callable[[Weights], Array]) -> None:
        self._name, self._draw = name, draw

    def _trigger(self) -> None:
        if self.trainer.evaluation_is_due():
            with out_of_memory("while drawing pictures", "Lower trainer.num_examples_to_generate."):
                picture = self._draw(self.trainer.evaluation_weights())
            self.trainer.monitors.put_image(self._name, picture[None])


def grid(rows: Sequence[Sequence[Array]]) -> Array:
    """Lay out rows of [height, width, channels] uint8 images on white. An empty row is a gap."""
    rows = [list(map(viewable, row)) for row in rows]
    images = [image for row in rows for image in row]
    height, width, channels = np.max([image.shape for image in images], axis=0)
    zoom = max(1, _LEAST_SIDE // max(height, width))
    tops = np.cumsum([_GAP] + [height * zoom + _GAP if len(row) else 4 * _GAP for row in rows])
    canvas = np.full(
        (tops[-1], max(map(len, rows)) * (width * zoom + _GAP) + _GAP, channels), 255, np.uint8
    )
    for top, row in zip(tops, rows):
        for column, image in enumerate(row):
            left, zoomed = (
                _GAP + column * (width * zoom + _GAP),
                image.repeat(zoom, 0).repeat(zoom, 1),
            )
            canvas[top : top + zoomed.shape[0], left : left + zoomed.shape[1]] = zoomed
    return canvas


def square_grid(images: Array) -> Array:
    """Lay out uint8 images in about as many rows as columns."""
    columns = math.ceil(math.sqrt(len(images)))
    return grid([list(images[start : start + columns]) for start in range(0, len(images), columns)])


def reconstruction_grid(groups: Sequence[Array], reconstruct: Callable[[Array], Array]) -> Array:
    """Lay out each group's images above what `reconstruct` makes of them, in 0 to 1."""
    rows: list[list[Array]] = []
    for images in groups:
        made = np.rint(reconstruct(images) * 255).astype(np.uint8)
        for start in range(0, len(images), _COLUMNS):
            rows += [list(images[start : start + _COLUMNS]), list(made[start : start + _COLUMNS])]
        rows.append([])
    return grid(rows[:-1])
