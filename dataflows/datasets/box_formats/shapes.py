"""Joins the shapes that labelme and CVAT save into objects."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.box_formats.annotations import (
    NO_POLYGON,
    AnnotatedImage,
    Box,
    Keypoints,
)
from launcher.dataflows.examples import DIFFICULT, PLAIN, Boxes, rotation
from launcher.dataflows.instance_masks import InstanceMask, Polygons, Size, Union, box_around
from launcher.dataflows.keypoints import Skeleton

_ELLIPSE = np.stack([wave(np.linspace(0, 2 * np.pi, 64, False)) for wave in (np.cos, np.sin)], 1)
_IGNORED_REGION = "__ignore__"
_NO_CLASS = "object"  # of keypoints that have no box


class Shape(NamedTuple):
    """One drawn shape: a box, a mask, or keypoints.

    Attributes:
        label: Its class. A single keypoint has none.
        place: Where it is in its file.
        group: What it shares with the other shapes of its object, if it has any.
        box: The left, top, right and bottom of a rectangle.
        mask: That of any other area.
        keypoints: The x, y and visibility of each, by name.
        kind: That of its object.
    """

    label: str
    place: str
    group: str = ""
    box: Array | None = None
    mask: InstanceMask | None = None
    keypoints: dict[str, Sequence[float]] | None = None
    kind: int = PLAIN


def size_of(height: object, width: object) -> Size | None:
    """Return the size that a file gives its image, or None if it gives none."""
    sides = [str(side).removesuffix(".0") for side in (height, width)]
    is_given = all(side.isdecimal() and len(side) < 12 and int(side) for side in sides)
    return (int(sides[0]), int(sides[1])) if is_given else None


def label_of(text: object) -> str:
    """Return the name of a class or a keypoint, or raise `ValueError`."""
    if text is None or not (label := walk.normalize_nfc(str(text).strip())):
        raise ValueError("has no label")
    return label


def ellipse(centre: Array, radii: Array | float, degrees: float = 0) -> Polygons:
    """Return an ellipse that is turned clockwise."""
    return Polygons(((_ELLIPSE * radii) @ rotation(degrees).T + centre,))


def add_objects(annotated: AnnotatedImage, shapes: Sequence[Shape], target: Boxes) -> None:
    """Give an image one object for the areas of each label in a group, with the group's keypoints.

    A point of no group belongs to the image's only object, or to the only one that holds it. A
    skeleton of no group belongs to the only object of its label that holds it, or else is its own.
    """
    groups: dict[object, list[Shape]] = collections.defaultdict(list)
    for number, shape in enumerate(shapes):
        if not shape.keypoints:
            groups[(shape.group, shape.label) if shape.group else number].append(shape)
    found = list(groups.values())
    boxes = [_box_of(parts) for parts in found]
    for shape in (shape for shape in shapes if shape.keypoints):
        if not (shape.label or target.has_keypoints):
            annotated.faults += [(NO_POLYGON, shape.place)] * (not boxes)
            continue
        centre = _box_of([shape]).reshape(2, 2).mean(axis=0)
        owners = [at for at, parts in enumerate(found) if parts[0].group == shape.group]
        around = [at for at, box in enumerate(boxes) if _holds(box, centre)]
        if shape.label and not shape.group:
            owners = [at for at in around if [each.label for each in found[at]] == [shape.label]]
            owners = owners if len(owners) == 1 else []
        elif boxes and not shape.group and len(owners := around if boxes[1:] else [0]) != 1:
            raise _unowned(annotated.file, shape)
        if owners:
            found[owners[0]].append(shape)
        else:
            found.append([shape])
    annotated.boxes = [_joined(parts, annotated.file, target) for parts in found]


def _box_of(parts: Sequence[Shape]) -> Array:
    """Return the box around an object's rectangles, or else its masks, or else its keypoints."""
    rectangles = [part.box for part in parts if part.box is not None]
    around = rectangles or [part.mask.box() for part in parts if part.mask]
    points = [point[:2] for part in parts for point in (part.keypoints or {}).values() if point[2]]
    return box_around(np.reshape(around or points or [0, 0], (-1, 2)))


def _holds(box: Array, point: Array) -> bool:
    return bool(((box[:2] <= point) & (box[2:] >= point)).all())


def _joined(parts: Sequence[Shape], file: Path | None, target: Boxes) -> Box:
    masks, points = [part.mask for part in parts if part.mask], dict[str, Sequence[float]]()
    for part in parts:
        if target.has_keypoints and points.keys() & (part.keypoints or {}).keys():
            raise _unowned(file, part)
        points |= part.keypoints or {}
    box = Box(
        tuple(_box_of(parts).tolist()),
        parts[0].label or _NO_CLASS,
        parts[0].place,
        parts[0].kind,
        mask=Union.of(masks) if masks else None,
        keypoints=Keypoints(Skeleton(tuple(points)), np.array([*points.values()]))
        if points
        else None,
    )
    return box._replace(name="", kind=DIFFICULT) if box.name == _IGNORED_REGION else box


def _unowned(file: Path | None, shape: Shape) -> InputError:
    return InputError(
        f"{file}, {shape.place}: it is unclear which object this keypoint belongs to. Give each "
        "object and its keypoints a group id of their own."
    )
