"""The `labelme` format: a JSON file of shapes for each image."""

import base64
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core.errors import InputError
from launcher.dataflows.datasets.box_formats import annotations, per_image, shapes
from launcher.dataflows.datasets.box_formats.annotations import AnnotatedImage, coordinates
from launcher.dataflows.datasets.box_formats.shapes import Shape
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import BOXES, DIFFICULT, PLAIN, Boxes
from launcher.dataflows.formats.images import decode
from launcher.dataflows.instance_masks import Polygons, Runs, Union, box_around, corners_of
from launcher.dataflows.keypoints import VISIBLE

_SHAPES = re.compile(rb'"shapes"\s*:\s*\[|"imagePath"\s*:')
_SNIFFED = 8  # files
_AREAS = ("polygon", "rotation", "oriented_rectangle")
_POINTS = {"rectangle": (2, 4), "circle": (2,), "mask": (2,), "point": (1,)}  # that each may have
_BACKGROUND = "_background_"


def detect(location: Location) -> bool:
    """Return whether there are such files near the top."""
    files = annotations.files_near(location.path, ".json") if location.path.is_dir() else ()
    starts = (annotations.ends_of(file, 4096) for file in itertools.islice(files, _SNIFFED))
    return any(map(_SHAPES.search, starts)) or (location.path.is_dir() and not location.guessing)


def open_splits(location: Location) -> DatasetSplits:
    """Pair each file with its image. Among polygons, a rectangle is a mask too, as in labelme."""
    found = per_image.read(location, ".json", lambda file: read_labelme(file, location.objects))
    images = [annotated for split in found.values() for annotated in split]
    if any(box.mask for annotated in images for box in annotated.boxes):
        for annotated in images:
            annotated.boxes = [
                box._replace(mask=Polygons((corners_of(box.corners),)))
                if box.kind == PLAIN and not box.mask
                else box
                for box in annotated.boxes
            ]
    elif location.objects.has_masks and not location.with_train:  # The polygons may be there.
        return open_splits(dataclasses.replace(location, with_train=True))
    return per_image.assembled("labelme's JSON", location, found)


def read_labelme(file: Path, target: Boxes) -> AnnotatedImage | None:
    """Return the objects in a file, with the image's name as it has it; None for other JSON."""
    tree = annotations.parse_json(file)
    if not (isinstance(tree, dict) and isinstance(tree.get("shapes"), list)):
        return None
    size = shapes.size_of(tree.get("imageHeight"), tree.get("imageWidth"))
    annotated, found = AnnotatedImage(str(tree.get("imagePath") or ""), file, size=size), []
    for number, entry in enumerate(tree["shapes"], 1):
        with annotations.named_faults(file, place := f"shape {number}"):
            if not (shape := _shape(entry, place, file)):
                annotated.faults.append((annotations.NO_POLYGON, place))
            else:
                found.append(shape._replace(kind=DIFFICULT) if entry.get("difficult") else shape)
    shapes.add_objects(annotated, list(_with_holes(found)), target)
    return annotated


def _with_holes(found: Sequence[Shape]) -> Iterator[Shape]:
    """Yield the shapes, without those called _background_, which erase the masks before them."""
    holes = {
        at: shape.mask or Polygons((corners_of(shape.box),))
        for at, shape in enumerate(found)
        if shape.label == _BACKGROUND
    }
    for at, shape in ((at, shape) for at, shape in enumerate(found) if at not in holes):
        later = [hole for place, hole in holes.items() if place > at]
        yield shape._replace(mask=Union.of([shape.mask], later)) if shape.mask else shape


def _shape(entry: dict[str, Any], place: str, file: Path) -> Shape | None:
    """Return a shape, or None if it is neither an area nor a point."""
    kind, group = entry.get("shape_type") or "polygon", entry.get("group_id")
    shape = Shape(shapes.label_of(entry["label"]), place, "" if group is None else str(group))
    points = coordinates(entry["points"], 2, "points")
    if len(points) not in _POINTS.get(kind, [len(points)]):
        raise ValueError(f"a {kind} should have {_POINTS[kind][0]} points")
    if kind == "rectangle":
        return shape._replace(box=box_around(points))
    if kind == "point":
        return shape._replace(label="", keypoints={shape.label: (*points[0], VISIBLE)})
    if kind == "circle":
        radius = float(np.linalg.norm(points[1] - points[0]))
        return shape._replace(mask=shapes.ellipse(points[0], radius))
    if kind == "mask":  # a PNG of the box
        try:
            inside = decode(base64.b64decode(entry["mask"]), f"{file}, {place}")[..., 0] > 0
        except InputError:
            raise ValueError("its mask is no readable image") from None
        return shape._replace(mask=Runs.of_pixels(inside, *np.floor(points.min(axis=0))))
    return shape._replace(mask=Polygons((points,))) if kind in _AREAS and len(points) > 2 else None


FORMAT = DatasetFormat(
    name="labelme",
    target=BOXES,
    expects="labelme's JSON file for each image, beside it or in annotations/",
    detect=detect,
    open=open_splits,
    hints=detect,
    clues="labelme",
)
