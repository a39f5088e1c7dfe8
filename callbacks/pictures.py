"""The pictures of each epoch: grids of images, masks, boxes and the confusion matrix."""

import colorsys
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from launcher.callbacks.base import Callback
from launcher.callbacks.inference_runner import out_of_memory
from launcher.core.arrays import Array, Weights, viewable

_GAP = 2
_LEAST_SIDE = 64  # smaller images are enlarged, pixel by pixel
_COLUMNS = 16

_GOLDEN_RATIO = 0.618033988749895  # Steps of this size keep nearby labels' hues far apart.
_ROWS_AT_ONCE = 256

_LEAST_SIDE_WITH_BOXES = 256  # smaller images can be enlarged, to make room for captions
_LONGEST_CAPTION = 40

_MOST_NUMBERED, _MOST_NAMED, _LONGEST_NAME = 20, 100, 24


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


def with_boxes(
    image: Array, boxes: Array, labels: Array, captions: Sequence[str] = (), enlarge: bool = False
) -> Array:
    """Return an RGB copy of `image` with boxes in their classes' colours, the first on top.

    Args:
        image: uint8 pixels.
        boxes: Rows of left, top, right and bottom.
        labels: The class of each. One below 0 is drawn in white.
        captions: The text above each box, or none.
        enlarge: Whether to enlarge a small image by a whole factor.
    """
    zoom = max(_LEAST_SIDE_WITH_BOXES // max(image.shape[:2]), 1) if enlarge else 1
    pixels = np.broadcast_to(viewable(image), (*image.shape[:2], 3))
    picture = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    draw, unit = ImageDraw.Draw(picture), max(max(picture.size) / 640, 0.75)
    font = _font(round(12 * unit))
    colours = coloured(np.where(labels < 0, -1, labels % 255 + 1))
    for index in reversed(range(len(boxes))):
        colour, (left, top, right, bottom) = tuple(colours[index]), boxes[index] * zoom
        corners = (left, top, max(right - 1, left), max(bottom - 1, top))
        draw.rectangle(corners, outline=colour, width=round(2 * unit))
        if captions:
            text = " ".join(captions[index].split())[-_LONGEST_CAPTION:]
            width, height = draw.textlength(text, font) + 2, 1.2 * font.size
            x, y = max(min(left, picture.width - width), 0), max(top - height, 0)
            draw.rectangle((x, y, x + width, y + height), fill=colour)
            is_dark = np.dot(colour, (0.299, 0.587, 0.114)) < 128
            draw.text((x + 1, y), text, "white" if is_dark else "black", font)
    return np.asarray(picture)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Return Matplotlib's font, which has more scripts than Pillow's own."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def confusion_picture(matrix: Array, names: Sequence[str]) -> Array:
    """Draw the counts, with a row for each true class, shaded by their share of the row."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    count = len(names)
    inches = min(3 + 0.3 * count, 12)
    figure = Figure(figsize=(inches, inches), dpi=90, layout="constrained")
    axes, shares = figure.subplots(), matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xlabel="predicted", ylabel="true")
    if count <= _MOST_NAMED:
        # The label tells classes apart whose names are cut off, or in a script that the font lacks.
        labels = [
            name if name == str(label) else f"{label} {name[:_LONGEST_NAME]}"
            for label, name in enumerate(names)
        ]
        size = 8 if count <= 50 else 6
        axes.set_xticks(range(count), labels, rotation=90, fontsize=size, parse_math=False)
        axes.set_yticks(range(count), labels, fontsize=size, parse_math=False)
    for row, column in np.argwhere(matrix) if count <= _MOST_NUMBERED else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        number = f"{matrix[row, column]:.0f}"
        axes.text(column, row, number, color=colour, ha="center", va="center", fontsize=7)
    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of missing glyphs
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
