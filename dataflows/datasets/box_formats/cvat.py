"""The `cvat` format: "CVAT for images 1.1", an XML file with the shapes of many images."""

import collections
import itertools
import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from launcher.core import limits
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows import questions
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.box_formats import annotations, shapes
from launcher.dataflows.datasets.box_formats.annotations import AnnotatedImage, coordinates, number
from launcher.dataflows.datasets.box_formats.shapes import Shape
from launcher.dataflows.datasets.box_formats.xml_files import LINE, parse_xml
from launcher.dataflows.datasets.finder import Finder, split_of
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import BOXES, Boxes, rotation
from launcher.dataflows.instance_masks import Polygons, Runs, corners_of
from launcher.dataflows.keypoints import HIDDEN, VISIBLE

_ROOT = re.compile(rb"<annotations>\s*<(version|meta|image)\b")
_SNIFFED = 64  # files


def detect(location: Location) -> bool:
    """Return whether the location is, or has, such a file."""
    near = (
        annotations.files_near(location.path, ".xml") if location.path.is_dir() else location.files
    )
    return any(map(_is_cvat, itertools.islice(near, _SNIFFED)))


def open_splits(location: Location) -> DatasetSplits:
    """Read all files. An image's split is its subset, or else that of its file or its folder."""
    root = location.folder
    root = root if next(walk.images_below(root), None) else root.parent
    finder, said, images, listed = Finder.below(root), {}, list[AnnotatedImage](), list[str]()
    for file in filter(_is_cvat, _xml_files(location.path)):
        tree, relative = parse_xml(file, limits.TABLE_BYTES), file.relative_to(root).as_posix()
        if tree.find("track") is not None:
            raise InputError(f"{file}: has the tracks of a video. Export it as CVAT for images.")
        location.ledger.use(file)
        listed += (shapes.label_of(name.text or "?") for name in tree.iterfind(".//label/name"))
        missing = []
        for element in tree.iterfind("image"):
            annotated, subset = _read_image(element, file, location.objects), element.get("subset")
            hint = f"{subset}/{relative}" if split_names.split_word(subset or "") else relative
            if not (found := finder.find_annotated(annotated.image, hint, file)):
                missing.append(annotated.image)
                continue
            words = (split_names.split_word(word or "") for word in (subset, file.stem))
            said[len(images)] = next(filter(None, words), split_of(relative) or split_of(found))
            annotated.image = str(root / found)
            images.append(annotated)
        questions.missing_images(location.dataset, file, missing)
    resolved, splits = split_names.resolve_split_names(said), collections.defaultdict(list)
    for at, annotated in enumerate(images):
        splits[resolved.get(at, split_names.TRAIN)].append(annotated)
    if len(splits) > 1 and not any(each.boxes for each in splits.get(split_names.TEST, ())):
        splits.pop(split_names.TEST, None)
    used = {box.name for annotated in images for box in annotated.boxes} - {""}
    classes = [name for name in dict.fromkeys([*listed, *sorted(used)]) if name in used]
    wanted = {split: splits[split] for split in annotations.wanted_splits(location, splits)}
    return annotations.assemble("CVAT's XML", location, wanted, classes)


def _xml_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    below = walk.images_below(path, also=".xml")
    return [path / name for name, _ in below if name.lower().endswith(".xml")]


def _is_cvat(file: Path) -> bool:
    return bool(_ROOT.search(annotations.ends_of(file, 1024)))


def _read_image(image: Element, file: Path, target: Boxes) -> AnnotatedImage:
    size = shapes.size_of(image.get("height"), image.get("width"))
    annotated, found = AnnotatedImage(image.get("name", ""), file, size=size), []
    for element in image:
        if element.tag != "tag" and element.get("outside") != "1":
            with annotations.named_faults(file, place := f"line {element.get(LINE)}"):
                if shape := _shape(element, place):
                    found.append(shape)
                else:
                    annotated.faults.append((annotations.NO_POLYGON, place))
    shapes.add_objects(annotated, found, target)
    return annotated


def _shape(element: Element, place: str) -> Shape | None:
    """Return a shape, or None if it is neither an area nor keypoints."""

    def numbers(*names: str) -> Array:
        return np.array([number(element.attrib[name]) for name in names])

    group, degrees = element.get("group_id", "0"), number(element.get("rotation", 0)) % 360
    shape = Shape(shapes.label_of(element.get("label")), place, "" if group == "0" else group)
    if element.tag == "box":
        box = numbers("xtl", "ytl", "xbr", "ybr")
        centre = (box[:2] + box[2:]) / 2
        turned = Polygons(((corners_of(box) - centre) @ rotation(degrees).T + centre,))
        return shape._replace(mask=turned) if degrees else shape._replace(box=box)
    if element.tag == "ellipse":
        return shape._replace(
            mask=shapes.ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees)
        )
    if element.tag == "mask":  # Its runs go row by row through its box.
        left, top, width, height = numbers("left", "top", "width", "height")
        counts = list(map(number, element.attrib["rle"].split(",")))
        runs = Runs.of_counts(counts, (int(width), int(height)))
        return shape._replace(mask=runs.moved(np.array([[0, 1, left], [1, 0, top], [0, 0, 1]])))
    if element.tag == "polygon" and len(points := _points(element)) > 2:
        return shape._replace(mask=Polygons((points[:, :2],)))
    if element.tag == "skeleton" and (inner := element.findall("points")):
        named = {shapes.label_of(each.get("label")): _points(each)[0] for each in inner}
        return shape._replace(keypoints=named)
    if element.tag == "points" and len(points := _points(element)) > 1:
        return shape._replace(keypoints={str(at): point for at, point in enumerate(points)})
    if element.tag == "points":
        return shape._replace(label="", keypoints={shape.label: points[0]})
    return None


def _points(element: Element) -> Array:
    """Return the x, y and visibility of an element's points."""
    points = coordinates(re.split("[,;]", element.attrib["points"]), 2, "points")
    visibility = HIDDEN if element.get("occluded") == "1" else VISIBLE
    return np.insert(points, 2, visibility, axis=1) * (element.get("outside") != "1")


FORMAT = DatasetFormat(
    name="cvat",
    target=BOXES,
    expects="the annotations.xml of CVAT for images, with the images beside it or below",
    detect=detect,
    open=open_splits,
    hints=detect,
    clues=r"cvat|^annotations\.xml$",
)
