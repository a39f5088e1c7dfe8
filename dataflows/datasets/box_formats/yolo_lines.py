"""The lines of YOLO's text files: boxes, which more numbers may follow, or polygons."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.dataflows.datasets.box_formats.annotations import Box, number
from launcher.dataflows.datasets.splits import evenly_spaced

_MOST_BYTES = 16 << 20
_SAMPLED = 200  # lines that decide what long lines are
_NEARLY_ALL = 0.9
_SHAPE = "should be a class, and a box's centre x, centre y, width and height"


class Line(NamedTuple):
    """One object."""

    number: int  # counted from 1
    label: int
    values: list[float]


def read(file: Path) -> list[Line]:
    """Return the objects in a text file."""
    lines = []
    for line, text in enumerate(read_text(file, _MOST_BYTES).split("\n"), 1):
        if cells := text.partition("#")[0].split():
            try:
                if len(cells) < 5:
                    raise ValueError(_SHAPE)
                if not re.fullmatch(r"[0-9]{1,5}(\.0*)?", cells[0]):
                    raise ValueError(f"the class is {cells[0][:40]}, but should be a number from 0")
                lines.append(Line(line, int(float(cells[0])), list(map(number, cells[1:]))))
            except ValueError as error:
                raise _fault(file, line, str(error)) from None
    return lines


def count_classes(lines: Mapping[Path, Sequence[Line]]) -> int:
    """Return one more than the highest class."""
    return max((line.label + 1 for each in lines.values() for line in each), default=0)


def boxes(file: Path, lines: Sequence[Line], classes: Sequence[str], polygons: bool) -> list[Box]:
    """Return the box of each line. With `polygons`, a line of three points or more is one."""
    found = []
    for line, label, values in lines:
        is_polygon = polygons and len(values) > 5
        if is_polygon and len(values) % 2:
            raise _fault(file, line, f"{_SHAPE}, or a polygon's points")
        if label >= len(classes):
            raise _fault(file, line, f"the class is {label}, but should be 0 to {len(classes) - 1}")
        if is_polygon:
            corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            x, y, width, height = values[:4]
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        found.append(Box(corners, classes[label], f"line {line}"))
    return found


def depend_on_the_rest(lines: Mapping[Path, Sequence[Line]], settings: Mapping[str, Any]) -> bool:
    """Return whether `are_polygons` may say otherwise of these lines when it sees more."""
    lengths = {len(line.values) for each in lines.values() for line in each} - {4, 5}
    return len(lengths) == 1 and "kpt_shape" not in settings


def are_polygons(lines: Mapping[Path, Sequence[Line]], settings: Mapping[str, Any]) -> bool:
    """Return whether long lines are polygons, by data.yaml or else by all of them together.

    Raises:
        InputError: They fit both a polygon and a box with landmarks, or neither.
    """
    if "kpt_shape" in settings:
        return False
    long = [(file, line) for file, each in lines.items() for line in each if len(line.values) > 5]
    lengths = {len(line.values) for _, line in long}
    if settings.get("task") in ("segment", "obb") or len(lengths) != 1:
        return True
    if lengths.pop() % 2:
        return False
    sample = np.array([long[at][1].values for at in evenly_spaced(len(long), _SAMPLED)])
    points = sample.reshape(len(sample), -1, 2)
    is_inside = (np.abs(points - points[:, :1]) <= 0.6 * points[:, 1:2]).all(axis=2)
    is_hidden = (points <= 0).all(axis=2)
    fits_landmarks = (is_inside | is_hidden)[:, 2:].all(axis=1).mean() >= _NEARLY_ALL
    fits_polygons = np.mean(list(map(_is_outline, points))) >= _NEARLY_ALL
    # A small polygon lies in the box that its first two points would be, but with its second too.
    if fits_polygons and (not fits_landmarks or is_inside[:, 1].mean() >= _NEARLY_ALL):
        return True
    if (fits_landmarks and not fits_polygons) or settings.get("task") in ("detect", "pose"):
        return False
    file, line = long[0]
    raise InputError(
        f"{file}, line {line.number}: may be a polygon, or a box and more numbers. Say which in "
        "data.yaml: add task: segment for polygons, or kpt_shape or task: detect for boxes."
    )


def _is_outline(points: Array) -> bool:
    """Return whether points lie in the image, and the edges between them do not cross."""
    points = points[evenly_spaced(len(points), 64)]
    edges = np.roll(points, -1, axis=0) - points
    offsets = points[None] - points[:, None]  # from each edge's start to each point
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    is_straddled = sides * np.roll(sides, -1, axis=1) < -1e-12
    return bool(np.abs(points - 0.5).max() <= 0.75 and not (is_straddled & is_straddled.T).any())


def _fault(file: Path, line: int, problem: str) -> InputError:
    return InputError(f"{file}, line {line}: {problem}. Correct or remove it.")
