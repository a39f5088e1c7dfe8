"""The `pascal-voc` format for boxes: an XML file for each image."""

import collections
import contextlib
import dataclasses
import itertools
import re
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from launcher.core import limits
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.dataflows import questions
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.box_formats import annotations
from launcher.dataflows.datasets.box_formats.annotations import (
    AnnotatedImage,
    Box,
    Corners,
    assemble,
    number,
)
from launcher.dataflows.datasets.finder import Finder
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import BOXES, DIFFICULT, PLAIN
from launcher.dataflows.formats.images import IMAGE_SUFFIXES

_MOST_BYTES = 16 << 20
_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w-]+)""")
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
    root = location.path
    files = [name for name, _ in walk.images_below(root, also=".xml")]
    xmls = [name for name in files if name.lower().endswith(".xml")]
    images = [name for name in files if not name.lower().endswith(".xml")]
    finder, listed = Finder(images.copy), _listed(location, xmls)
    splits, present = listed or annotations.by_folder_split(location, xmls), set(xmls)
    found = {}
    for split in annotations.wanted_splits(location, splits):
        if split != split_names.TEST or not present.isdisjoint(
            splits[split]
        ):  # VOC 2012 keeps those
            found[split] = _read_split(location, splits[split], present, finder)
    if location.with_train:
        _warn_of_unused(root, images, found, bool(listed))
    classes = {box.name for split in found.values() for each in split for box in each.boxes}
    return assemble("Pascal VOC", location, found, sorted(classes))


def _read_split(
    location: Location, xmls: list[str], present: set[str], finder: Finder
) -> list[AnnotatedImage]:
    """Read the files that are `present`. An image is found by their name, or by <filename>."""
    found, missing = [], []
    for xml in xmls:
        file = location.path / xml
        annotated = read_xml(file) if xml in present else AnnotatedImage("", None)
        if annotated is None:
            location.ledger.leave(file, "it is no annotation")
        elif image := finder.find_annotated(xml, xml, file) or finder.find_annotated(
            annotated.image, xml, file
        ):
            found.append(dataclasses.replace(annotated, image=str(location.path / image)))
        else:
            missing.append(xml[:-4])
    questions.missing_images(location.dataset, location.path, missing)
    return found


def read_xml(file: Path) -> AnnotatedImage | None:
    """Return the boxes in a file, with the image's name as it has it; None for other XML."""
    tree = _parse(file)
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
    place = f"line {element.get('line')}"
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


def _text(file: Path) -> str:
    """Return a file's text. An encoding that it declares holds, unless that is a kind of UTF."""
    declared = _ENCODING.match(annotations.ends_of(file, 256))
    encoding = declared[1].decode() if declared else "utf"
    if not encoding.lower().startswith("utf") and walk.size_of(file) <= _MOST_BYTES:
        with contextlib.suppress(LookupError, ValueError):  # It was saved again in another.
            return file.read_bytes().decode(encoding)
    return read_text(file, _MOST_BYTES)


def _parse(file: Path) -> Element:
    """Return the file's root, in which each element has its `line`."""
    parser, builder = expat.ParserCreate(), TreeBuilder()

    def refuse_entity(name: str, *_: object) -> None:
        raise InputError(
            f"{file}, line {parser.CurrentLineNumber}: has the XML entity {name[:40]}, and those "
            "are never expanded. Write its text in its place."
        )

    def start(tag: str, _: object) -> None:
        builder.start(tag, {"line": str(parser.CurrentLineNumber)})

    parser.StartElementHandler, parser.EndElementHandler = start, builder.end
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    text = _text(file)
    try:
        parser.Parse(text.lstrip() if text.lstrip().startswith("<?xml") else text, True)
    except expat.ExpatError as error:
        raise InputError(
            f"{file}, line {error.lineno}: is not valid XML ({expat.ErrorString(error.code)}). "
            "Correct or remove the file."
        ) from None
    return builder.close()


def _is_voc(file: Path) -> bool:
    start = annotations.ends_of(file, 4096)
    return b"<annotation>" in start or b"<annotation " in start


def _listed(location: Location, xmls: list[str]) -> dict[str, list[str]]:
    """Return the XML files that the lists of each ImageSets/ name, whether they exist or not."""
    root = location.path
    found: dict[str, list[str]] = collections.defaultdict(list)
    by_folder = collections.defaultdict(list)
    for xml in xmls:
        by_folder[_above_annotations(xml)].append(xml)
    for folder, files in by_folder.items():
        own = _by_ending(files)
        lists = _read_lists(location, root / folder)
        for split, stems in lists.items():
            lists[split] = [
                own.get(f"{split}/{stem}") or own.get(stem, f"{folder}{stem}.xml") for stem in stems
            ]
        held = {*lists.get(split_names.VAL, ()), *lists.get(split_names.TEST, ())}
        if lists:
            lists[split_names.TRAIN] = [
                xml for xml in lists.get(split_names.TRAIN, files) if xml not in held
            ]
        for split, listed in lists.items():
            found[split] += dict.fromkeys(listed)
    return {split: files for split, files in found.items() if files or split == split_names.VAL}


def _by_ending(xmls: list[str]) -> dict[str, str]:
    """Return each file by every ending of its path that no other has, without the extension."""
    found = collections.defaultdict(list)
    for xml in xmls:
        parts = walk.normalize_nfc(xml[:-4]).split("/")
        for start in range(len(parts)):
            found["/".join(parts[start:])].append(xml)
    return {ending: files[0] for ending, files in found.items() if len(files) == 1}


def _above_annotations(xml: str) -> str:
    """Return the path, with its slash, of the folder that holds the file's Annotations/."""
    parts = xml.split("/")[:-1]
    at = next((at for at, part in enumerate(parts) if split_names.names_masks(part)), 0)
    return "".join(f"{part}/" for part in parts[:at])


def _read_lists(location: Location, folder: Path) -> dict[str, list[str]]:
    sets = walk.named(walk.subfolders(folder), ("imagesets",))
    inner = (walk.named(walk.subfolders(sets), ("main",)) or sets) if sets else folder
    texts = [file for file in walk.other_files(inner) if file.suffix.lower() == ".txt"]
    if sets:  # also cat_train.txt and the lists of other tasks, which need no mention
        folders = [sets, *walk.subfolders(sets)]
        location.ledger.use(*(file for each in folders for file in walk.other_files(each)))
    said = {
        file: split_names.split_word(file.stem)
        for file in texts
        if not split_names.other_words(file.stem)
    }
    location.ledger.use(*filter(said.get, said))
    lists: dict[str, list[str]] = {}
    for file, split in split_names.resolve_split_names(said).items():
        lines = walk.normalize_nfc(read_text(file, limits.TABLE_BYTES)).split("\n")
        lists.setdefault(split, []).extend(_stem_in(line.strip()) for line in lines if line.strip())
    return lists


def _stem_in(line: str) -> str:
    path = Path(line.replace("\\", "/"))
    return path.stem if path.suffix.lower() in {*IMAGE_SUFFIXES, ".xml"} else line


def _warn_of_unused(
    root: Path, images: list[str], found: dict[str, list[AnnotatedImage]], by_lists: bool
) -> None:
    """Name the images that are left out of a folder from which others are taken."""
    used = {annotated.image for split in found.values() for annotated in split}
    folders = {image.rpartition("/")[0] for image in used}
    paths = (str(root / image) for image in images)
    if left := [path for path in paths if path not in used and path.rpartition("/")[0] in folders]:
        reason = "are in no split's list" if by_lists else "have no XML file"
        log.warning("%d images, such as %s, %s, and are unused.", len(left), left[0], reason)


FORMAT = DatasetFormat(
    name="pascal-voc",
    target=BOXES,
    expects="an XML file for each image, beside it or in Annotations/",
    detect=detect,
    open=open_splits,
    hints=shows_boxes,
    clues=r"jpegimages|imagesets|^voc|\.xml$",
)
