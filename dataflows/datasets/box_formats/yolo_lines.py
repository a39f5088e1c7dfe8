"""The lines of YOLO's text files: boxes, which keypoints may follow, or polygons."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.dataflows.datasets.box_formats.annotations import Box, Keypoints, coordinates, number
from launcher.dataflows.datasets.splits import evenly_spaced, numbered
from launcher.dataflows.instance_masks import Polygons
from launcher.dataflows.keypoints import VISIBLE, Skeleton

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


def skeleton_of(settings: Mapping[str, Any], file: Path, label: int) -> tuple[Skeleton, int]:
    """Return a class's keypoints by data.yaml, and how many numbers a line has for each."""
    shape, flips, names = (settings.get(key) for key in ("kpt_shape", "flip_idx", "kpt_names"))
    if not (
        isinstance(shape, list) and re.fullmatch("[1-9][0-9]{0,3} [23]", " ".join(map(str, shape)))
    ):
        raise InputError(f"{file}: kpt_shape should be [keypoints, 2 or 3]. Correct it.")
    count, width = map(int, shape)
    if isinstance(names, dict):
        names = names.get(str(label), next(iter(names.values()), None))
    names = names or list(numbered(count))
    if not (isinstance(names, list) and len(names) == len(set(map(str, names))) == count):
        raise InputError(f"{file}: kpt_names should give {count} different names. Correct it.")
    if flips and sorted(map(str, flips)) != sorted(numbered(count)):
        raise InputError(f"{file}: flip_idx should have each of 0 to {count - 1} once. Correct it.")
    names = tuple(map(str, names))
    return Skeleton(names, (), tuple(zip(names, (names[int(at)] for at in flips or ())))), width


def with_keypoints(box: Box, file: Path, line: Line, skeleton: Skeleton, width: int) -> Box:
    """Add the keypoints that follow a line's box. Without visibility, 0 or less is no label."""
    values, count = line.values[4:], len(skeleton.names)
    if not values:
        return box
    if len(values) != count * width:
        raise _fault(
            file,
            line.number,
            f"should have {count * width} numbers after its box, as kpt_shape says",
        )
    rows = np.reshape(values, (count, width))
    if width == 2:
        rows = np.column_stack([rows, VISIBLE * ((rows >= 0).all(axis=1) & rows.any(axis=1))])
    return box._replace(keypoints=Keypoints(skeleton, coordinates(rows, 3, "keypoints")))


def boxes(file: Path, lines: Sequence[Line], classes: Sequence[str], polygons: bool) -> list[Box]:
    """Return the box of each line. With `polygons`, a line of three points or more is a mask."""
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
        mask = Polygons((np.reshape(values, (-1, 2)),)) if is_polygon else None
        found.append(Box(corners, classes[label], f"line {line}", mask=mask))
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
