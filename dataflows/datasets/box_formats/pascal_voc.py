"""The `pascal-voc` format for boxes: an XML file for each image."""

import itertools
from pathlib import Path
from xml.etree.ElementTree import Element

from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.box_formats import annotations, per_image
from launcher.dataflows.datasets.box_formats.annotations import (
    AnnotatedImage,
    Box,
    Corners,
    number,
)
from launcher.dataflows.datasets.box_formats.xml_files import LINE, parse_xml
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import BOXES, DIFFICULT, PLAIN

_SNIFFED = 8  # files


def detect(location: Location) -> bool:
    """Return whether the location has XML files of annotations, if only in its class folders."""
    if not location.path.is_dir():
        return False
    return not location.guessing or shows_boxes(location)


def shows_boxes(location: Location) -> bool:
    """Return whether there are such files near the top."""
    files = annotations.files_near(location.path, ".xml") if location.path.is_dir() else ()
    return any(map(_is_voc, itertools.islice(files, _SNIFFED)))


def open_splits(location: Location) -> DatasetSplits:
    """Pair each XML file with its image. The splits are those of ImageSets/Main, or of folders."""
    return per_image.assembled("Pascal VOC", location, per_image.read(location, ".xml", read_xml))


def read_xml(file: Path) -> AnnotatedImage | None:
    """Return the boxes in a file, with the image's name as it has it; None for other XML."""
    tree = parse_xml(file)
    if tree.tag != "annotation":
        return None
    # Roboflow adds 1 to both corners. In VOC, the last pixel's number is the right edge already.
    shift = int("roboflow" in tree.findtext("source/database", ""))
    boxes = [_box(element, file) for element in tree.iterfind("object")]
    if shift or all(edge.is_integer() for box in boxes for edge in box.corners):
        boxes = [box._replace(corners=_edges(box.corners, shift)) for box in boxes]
    try:
        height, width = (int(number(tree.findtext(f"size/{side}"))) for side in ("height", "width"))
    except ValueError:
        height = width = 0  # Tools leave it out, or empty, and the image has it anyway.
    size = (height, width) if min(height, width) > 0 else None
    return AnnotatedImage(tree.findtext("filename", "").strip(), file, boxes, size)


def _box(element: Element, file: Path) -> Box:
    place = f"line {element.get(LINE)}"
    texts = [element.findtext(f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    name = walk.normalize_nfc(element.findtext("name", "").strip())
    try:
        if not name or None in texts:
            raise ValueError("an <object> needs a <name>, and a <bndbox> of xmin, ymin, xmax, ymax")
        left, top, right, bottom = map(number, texts)
    except ValueError as error:
        raise InputError(f"{file}, {place}: {error}. Correct or remove that object.") from None
    if left - 1 == right or top - 1 == bottom:  # no pixel, and not two that were drawn backwards
        right, bottom = left, top
    corners = (min(left, right), min(top, bottom), max(left, right), max(top, bottom))
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true", "yes")
    return Box(corners, name, place, DIFFICULT if is_difficult else PLAIN)


def _edges(pixels: Corners, shift: int) -> Corners:
    """Return a box's edges, given its first and last pixels. Corners with fractions are edges."""
    left, top, right, bottom = pixels
    if right == left or bottom == top:  # a stray click, and not an object of one pixel
        return left, top, left, top
    # Tools that count from 0 write 0 for the image's edge.
    return left and left - 1, top and top - 1, right - shift, bottom - shift


def _is_voc(file: Path) -> bool:
    start = annotations.ends_of(file, 4096)
    return b"<annotation>" in start or b"<annotation " in start


FORMAT = DatasetFormat(
    name="pascal-voc",
    target=BOXES,
    expects="an XML file for each image, beside it or in Annotations/",
    detect=detect,
    open=open_splits,
    hints=shows_boxes,
    clues=r"jpegimages|imagesets|^voc|\.xml$",
)
