"""Pictures: grids of images, masks and objects, and plots of scores."""

import colorsys
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from launcher.core.arrays import Array, viewable
from launcher.dataflows.box_results import Detections
from launcher.dataflows.examples import Objects, areas
from launcher.dataflows.instance_masks import affine

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GAP = 2
_LEAST_SIDE = 64  # smaller images are enlarged, pixel by pixel
_COLUMNS = 16

_GOLDEN_RATIO = 0.618033988749895  # Steps of this size keep nearby labels' hues far apart.
_ROWS_AT_ONCE, _LEAST_SIDE_WITH_LEGEND = 256, 128

_LEAST_SIDE_WITH_BOXES = 256  # smaller images can be enlarged, to make room for captions
_LONGEST_CAPTION, _MOST_CAPTIONED = 40, 12
_OPACITY = 0.4  # of an object's mask

_SHEET_WIDTH, _MARGIN, _LINE = 1560, 10, 16  # in pixels
_LONGEST_FILE_NAME, _MOST_IN_LEGEND, _MOST_CURVES = 26, 40, 10

_MOST_NUMBERED, _MOST_NAMED, _LONGEST_NAME = 20, 100, 24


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


def sample_grid(images: Array, labels: Array | None, names: Sequence[str]) -> Array:
    """Lay out uint8 images in a named row for each label or, without several, in a square."""
    if labels is not None and len(shown := np.unique(labels).tolist()) > 1:
        picture = grid([list(images[labels == label]) for label in shown])
        titles = [(names[x] if x < len(names) else str(x))[:_LONGEST_NAME] for x in shown]
        left = math.ceil(max(_font(12).getlength(_one_line(title)) for title in titles)) + _MARGIN
        canvas = Image.new("RGB", (left + picture.shape[1], len(picture)), "white")
        canvas.paste(_as_image(picture), (left, 0))
        for row, title in enumerate(titles):
            middle = (_MARGIN // 2, (row + 0.5) * len(picture) / len(titles))
            ImageDraw.Draw(canvas).text(middle, _one_line(title), "black", _font(12), "lm")
        return np.asarray(canvas)
    columns = math.ceil(math.sqrt(len(images)))
    return grid([list(images[start : start + columns]) for start in range(0, len(images), columns)])


class Cell(NamedTuple):
    """uint8 images that stand side by side, and the lines of text below them."""

    panels: Sequence[Array]
    caption: str


Legend = Sequence[tuple[int, str]]  # the label whose colour a class has, and the class's name


def captioned_grid(cells: Sequence[Cell], side: int, legend: Legend = ()) -> Array:
    """Lay out cells in rows, with each panel's long side at `side` pixels, above a legend."""
    strips = [[_fitted(panel, side) for panel in cell.panels] for cell in cells]
    width = max(side, *(sum(panel.width + _GAP for panel in strip) for strip in strips))
    tallest = max(panel.height for strip in strips for panel in strip)
    height = tallest + _LINE * max(cell.caption.count("\n") + 1 for cell in cells) + 2 * _MARGIN
    columns = max(_SHEET_WIDTH // (width + _MARGIN), 1)
    rows = math.ceil(len(cells) / columns)
    columns = math.ceil(len(cells) / rows)
    canvas = Image.new("RGB", (columns * (width + _MARGIN) + _MARGIN, rows * height), "white")
    for number, (cell, strip) in enumerate(zip(cells, strips)):
        left, top = _MARGIN + number % columns * (width + _MARGIN), number // columns * height
        text = Image.new("RGB", (width, height - tallest - _MARGIN), "white")  # cuts a long line
        for row, line in enumerate(cell.caption.split("\n")):
            ImageDraw.Draw(text).text((0, _GAP + row * _LINE), _one_line(line), "black", _font(12))
        canvas.paste(text, (left, top + _MARGIN + max(panel.height for panel in strip)))
        for panel in strip:
            canvas.paste(panel, (left, top + _MARGIN))
            left += panel.width + _GAP
    return stacked([np.asarray(canvas), *([_legend(legend, canvas.width)] if legend else [])])


def short_name(file: str) -> str:
    """Return the end of a file's name, for a caption."""
    return file if len(file) <= _LONGEST_FILE_NAME else f"...{file[3 - _LONGEST_FILE_NAME :]}"


def stacked(pictures: Sequence[Array], axis: int = 0) -> Array:
    """Put RGB pictures below each other or, along axis 1, side by side, on white."""
    most, padding = max(picture.shape[1 - axis] for picture in pictures), np.zeros((3, 2), int)
    parts = []
    for picture in pictures:
        padding[1 - axis, 1] = most - picture.shape[1 - axis]
        parts.append(np.pad(picture, padding, constant_values=255))
    return np.concatenate(parts, axis)


def _legend(entries: Legend, width: int) -> Array:
    entries, room = [*entries[:_MOST_IN_LEGEND], (-1, "(ignored)")], 180
    columns = max(width // room, 1)
    canvas = Image.new("RGB", (width, math.ceil(len(entries) / columns) * _LINE + _MARGIN), "white")
    draw = ImageDraw.Draw(canvas)
    for number, (label, name) in enumerate(entries):
        x, y = _MARGIN + number % columns * room, number // columns * _LINE
        draw.rectangle((x, y + 2, x + 12, y + 13), tuple(coloured(np.array([label]))[0]), "grey")
        draw.text((x + 18, y), _one_line(name)[:_LONGEST_NAME], "black", _font(12))
    return np.asarray(canvas)


def _fitted(panel: Array, side: int) -> Image.Image:
    image = _as_image(panel)
    method = Image.Resampling.NEAREST if 2 * max(image.size) <= side else Image.Resampling.BILINEAR
    size = (max(round(length * side / max(image.size)), 1) for length in image.size)
    return image.resize((next(size), next(size)), method)


def _as_image(pixels: Array) -> Image.Image:
    return Image.fromarray(np.broadcast_to(viewable(pixels), (*pixels.shape[:2], 3)))


def _one_line(text: str) -> str:
    return " ".join(text.split())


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


def with_legend(image: Array, entries: Legend) -> Array:
    """Return an RGB image with the classes' colours and names in its corner, if it has room."""
    if min(image.shape[:2]) < _LEAST_SIDE_WITH_LEGEND:
        return image
    picture, size = _as_image(image), max(min(image.shape[:2]) // 40, 10)
    for row, (label, name) in enumerate(entries[:_MOST_IN_LEGEND]):
        top, draw = size // 2 + row * (size + _GAP), ImageDraw.Draw(picture)
        colour = tuple(coloured(np.array([label]))[0])
        draw.rectangle((size // 2, top, size // 2 + size, top + size), colour, "black")
        text = _one_line(name)[:_LONGEST_NAME]
        draw.text((2 * size, top), text, "white", _font(size), stroke_width=1, stroke_fill="black")
    return np.asarray(picture)


def with_caption(image: Array, text: str) -> Array:
    """Return an RGB copy of `image` with a line of text in its corner."""
    picture, size = _as_image(image), max(min(image.shape[:2]) // 20, 10)
    ImageDraw.Draw(picture).text(
        (size // 2,) * 2, _one_line(text), "white", _font(size), stroke_width=2, stroke_fill="black"
    )
    return np.asarray(picture)


def with_objects(
    image: Array,
    objects: Objects | Detections,
    labels: Array,
    captions: Sequence[str] = (),
    edges: Sequence[Sequence[int]] = (),
    enlarge: bool = False,
) -> Array:
    """Return an RGB copy of `image` with objects in their classes' colours, the first on top.

    A mask is drawn in the place of its box. Among many masks, only a class's first has a caption.

    Args:
        image: uint8 pixels.
        objects: Their boxes, masks and keypoints. A keypoint needs a confidence of a half.
        labels: The class of each. One below 0 is drawn in white.
        captions: The text above each box, or none.
        edges: The pairs of keypoints to join.
        enlarge: Whether to enlarge a small image by a whole factor.
    """
    zoom = max(_LEAST_SIDE_WITH_BOXES // max(image.shape[:2]), 1) if enlarge else 1
    pixels = np.broadcast_to(viewable(image), (*image.shape[:2], 3)).repeat(zoom, 0).repeat(zoom, 1)
    masks = np.zeros(0) if objects.masks is None else objects.masks
    boxes, unit = objects.boxes, max(max(pixels.shape[:2]) / 640, 0.75)
    colours = coloured(np.where(labels < 0, -1, labels % 255 + 1))
    for index in np.argsort(-areas(boxes), kind="stable") if len(masks) else ():
        window, inside = masks[index].moved(affine((zoom, zoom))).pixels(pixels.shape[:2])
        part, colour = pixels[window], colours[index]
        part[inside] = part[inside] * (1 - _OPACITY) + colour * _OPACITY
        part[inside & ~ndimage.binary_erosion(inside, iterations=round(unit))] = colour
    picture = Image.fromarray(pixels)
    draw, font = ImageDraw.Draw(picture), _font(round(12 * unit))
    is_crowded = len(masks) > _MOST_CAPTIONED
    for index in reversed(range(len(boxes))):
        colour, (left, top, right, bottom) = tuple(colours[index]), boxes[index] * zoom
        if not len(masks):
            corners = (left, top, max(right - 1, left), max(bottom - 1, top))
            draw.rectangle(corners, outline=colour, width=round(2 * unit))
        if objects.keypoints is not None:
            _draw_keypoints(draw, objects.keypoints[index] * [zoom, zoom, 1], edges, colour, unit)
        if captions and not (is_crowded and labels[index] in labels[:index]):
            text = _one_line(captions[index])[-_LONGEST_CAPTION:]
            width, height = draw.textlength(text, font) + 2, 1.2 * font.size
            x, y = max(min(left, picture.width - width), 0), max(top - height, 0)
            draw.rectangle((x, y, x + width, y + height), fill=colour)
            is_dark = np.dot(colour, (0.299, 0.587, 0.114)) < 128
            draw.text((x + 1, y), text, "white" if is_dark else "black", font)
    return np.asarray(picture)


def _draw_keypoints(
    draw: ImageDraw.ImageDraw,
    points: Array,
    edges: Sequence[Sequence[int]],
    colour: tuple,
    unit: float,
) -> None:
    """Draw the edges in the object's colour, and each keypoint in one of its own."""
    is_shown, places = points[:, 2] >= 0.5, (points[:, :2] - 0.5).tolist()
    for start, end in edges:
        if is_shown[start] and is_shown[end]:
            draw.line([*places[start], *places[end]], colour, round(2 * unit))
    for at in np.flatnonzero(is_shown).tolist():
        draw.circle(places[at], 3.5 * unit, tuple(_PALETTE[at % 255 + 1]), "black")


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    """Return Matplotlib's font, which has more scripts than Pillow's own."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)


def confusion_picture(matrix: Array, names: Sequence[str]) -> Array:
    """Draw the counts, with a row for each true class, shaded by their share of the row.

    Large counts, such as those of pixels, are given as that share.
    """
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
        value = matrix[row, column]
        number = f"{value:.0f}" if matrix.max() < 10_000 else f"{shares[row, column]:.0%}"
        axes.text(column, row, number, color=colour, ha="center", va="center", fontsize=7)
    return _rendered(figure)


def precision_recall_picture(curves: Array, names: Sequence[str]) -> Array:
    """Draw each class's precision at evenly spaced recalls. A curve below 0 is left out."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), dpi=90)
    axes, recalls = figure.add_axes((0.1, 0.12, 0.6, 0.8)), np.linspace(0, 1, curves.shape[1])
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    known = np.flatnonzero(curves[:, 0] >= 0).tolist()
    for label in known:
        named = {"label": f" {names[label][:_LONGEST_NAME]}"}  # A label with _ first is left out.
        style = named if len(known) <= _MOST_CURVES else {"color": "lightgrey"}
        axes.plot(recalls, curves[label], linewidth=1, **style)  # type: ignore[arg-type]
    if known:
        axes.plot(recalls, curves[known].mean(axis=0), "k", linewidth=2, label=" mean")
        for text in axes.legend(loc=(1.02, 0), fontsize=8, frameon=False).get_texts():
            text.set_parse_math(False)
    return _rendered(figure)


def _rendered(figure: "Figure") -> Array:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of missing glyphs
        canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
