"""Draws boxes over images."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from launcher.callbacks.mask_pictures import coloured
from launcher.core.arrays import Array, viewable

_LEAST_SIDE = 256  # smaller images can be enlarged, to make room for captions
_LONGEST_CAPTION = 40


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
    zoom = max(_LEAST_SIDE // max(image.shape[:2]), 1) if enlarge else 1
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
