"""What the box formats share: finding annotations and their images, and checking objects."""

import collections
import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.core import limits
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.files import read_text
from launcher.core.paths import as_path
from launcher.dataflows import questions
from launcher.dataflows.boxes import box_factors
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.finder import is_plain_folder, split_of
from launcher.dataflows.datasets.format import Location, OnlyBoxes
from launcher.dataflows.datasets.sources.box_sources import BoxSource, CocoIds
from launcher.dataflows.datasets.sources.file_index import index_files
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import (
    ANY_OBJECTS,
    DIFFICULT,
    INSTANCES,
    PLAIN,
    Boxes,
    Objects,
    areas,
    mask_column,
)
from launcher.dataflows.formats.images import Header
from launcher.dataflows.instance_masks import (
    LONGEST_OUTLINE,
    InstanceMask,
    Polygons,
    Size,
    affine,
    corners_of,
)
from launcher.dataflows.keypoints import Skeleton

_MOST_FOLDERS = 64  # that `folders_near` gives
_MOST_CLASS_FOLDERS = 3  # that it enters in one place

# The faults that are named, but do not stop a run.
NO_AREA = "boxes of no area, left out"
OUTSIDE = "boxes outside their image, left out"
PARTLY_OUTSIDE = "boxes that stick out of their image, cut to it in training"
RESIZED = "images annotated at another size, whose boxes are scaled to fit"
OTHER_SIZE = "images whose annotation gives another shape, which is ignored"
UNANNOTATED = "images with no annotation file, which count as having no object"
NO_MASK = "objects with no mask, which only detection learns and scores"
NO_POLYGON = "lines, loose points and polygons of under 3 points, left out"

_TURNED = "images whose EXIF orientation leaves open how their boxes lie"

_SLACK = 1.0  # pixels by which rounding, or counting from 0 or 1, may push a box out


def folders_near(root: Path) -> Iterator[Path]:
    """Yield `root`, and the folders of splits, images and annotations below it.

    It enters only the first few class folders, so it is quick on a large set of labelled images.
    """
    waiting = collections.deque([root])
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        yield (folder := waiting.popleft())
        inside = walk.subfolders(folder)
        waiting += (
            each
            for number, each in enumerate(inside)
            if number < _MOST_CLASS_FOLDERS
            or is_plain_folder(each.name)
            or split_names.split_word(each.name)
            or each.name.lower().startswith("voc")
        )


def files_near(root: Path, *endings: str) -> Iterator[Path]:
    """Yield the files in `folders_near(root)` whose lower-case names have one of these endings."""
    for folder in folders_near(root):
        for entry in walk.entries(folder):
            if entry.name.lower().endswith(endings) and not entry.is_dir():
                yield as_path(entry.path)


def ends_of(file: Path, count: int) -> bytes:
    """Return a file's first and last bytes without UTF-16's zeros; none if it cannot be read."""
    try:
        with file.open("rb") as opened:
            start = opened.read(count)
            opened.seek(max(walk.size_of(file) - count, len(start)))
            return (start + opened.read(count)).replace(b"\0", b"")
    except OSError:
        return b""


def parse_json(file: Path, hook: Callable[[dict], dict] | None = None) -> Any:
    """Return what a JSON file holds, with `hook` applied to each of its objects."""
    try:
        return json.loads(read_text(file, limits.TABLE_BYTES), object_hook=hook)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{file}, line {error.lineno}: is not valid JSON ({error.msg}, column {error.colno}). "
            "Correct it, or export it again."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{file}: has a value too deep or too long. Is it the right file?"
        ) from None


@contextlib.contextmanager
def named_faults(file: Path, place: str) -> Iterator[None]:
    """Turn what a faulty entry raises in the block into an `InputError` that says where it is."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = str(error) if isinstance(error, ValueError) else "is not as the format has it"
        problem = f"has no {error}" if isinstance(error, KeyError) else problem
        raise InputError(f"{file}, {place}: {problem}. Correct or remove it.") from None


def by_folder_split(location: Location, files: Iterable[str]) -> dict[str, list[str]]:
    """Return relative paths by the split of their folders. With no such folder, all train."""
    said = {file: split_of(file) for file in files}
    if not any(said.values()):
        return {split_names.TRAIN: list(said)}
    splits, found = split_names.resolve_split_names(said), collections.defaultdict(list)
    for file in said:
        if split := splits.get(
            file, None if split_names.TRAIN in said.values() else split_names.TRAIN
        ):
            found[split].append(file)
        else:
            location.ledger.leave(location.folder / file, "it is in no split's folder")
    return found


def wanted_splits(location: Location, present: Iterable[str]) -> list[str]:
    """Return the splits to read: training is left out where evaluation does not need it."""
    splits = [split for split in split_names.SPLITS if split in set(present)]
    return (
        splits
        if location.with_train or split_names.VAL not in splits
        else [split for split in splits if split != split_names.TRAIN]
    )


Corners = tuple[float, float, float, float]  # left, top, right, bottom


class Keypoints(NamedTuple):
    """One object's keypoints, as rows of x, y and visibility."""

    skeleton: Skeleton
    rows: Array


class Box(NamedTuple):
    """One object, as a file gives it."""

    corners: Corners
    name: str  # of its class
    place: str  # in the file, such as "line 3"
    kind: int = PLAIN
    mask: InstanceMask | None = None
    keypoints: Keypoints | None = None
    area: float = 0.0  # if the file gives one


@dataclasses.dataclass
class AnnotatedImage:
    """An image and its boxes.

    Attributes:
        image: The path of its file.
        file: That of its annotations, or None if it has none.
        boxes: Its objects.
        size: The height and width that the annotation gives, if it does.
        in_fractions: Whether the corners are fractions of the width and the height, not pixels.
        id: Its id in COCO's JSON.
        category_ids: The id that each class has in that file.
        faults: What its reader has left out, each with its place in the file.
    """

    image: str
    file: Path | None
    boxes: list[Box] = dataclasses.field(default_factory=list)
    size: Size | None = None
    in_fractions: bool = False
    id: int | str = 0
    category_ids: Mapping[str, int] | None = None
    faults: list[tuple[str, str]] = dataclasses.field(default_factory=list)


# Stand for a mask and for keypoints that are not there, or were not asked for.
UNREAD_MASK, UNREAD_KEYPOINTS = Polygons(()), Keypoints(Skeleton(), np.zeros((0, 3)))


def coordinates(values: object, width: int, what: str) -> Array:
    """Return numbers, flat or in rows, as rows of `width`, or raise `ValueError`."""
    try:
        rows = np.array(values, float).reshape(-1, width)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its {what} should be numbers, {width} for each point") from None
    if width == 3:  # Tools write anything for the place of a keypoint that is not labelled.
        rows = np.where(rows[:, 2:] > 0, rows, 0)
    if not (np.abs(rows) < 1e12).all():
        raise ValueError(f"its {what} should be finite numbers")
    return rows


def number(value: object) -> float:
    """Return a coordinate, which may be text with a decimal comma, or raise `ValueError`."""
    try:
        found = float(value.replace(",", ".") if isinstance(value, str) else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if not abs(found) < 1e12:
        raise ValueError(f"{str(value)[:40]!r} is not a coordinate")
    return found


def assemble(
    layout: str,
    location: Location,
    splits: Mapping[str, Sequence[AnnotatedImage]],
    class_names: Sequence[str],
) -> DatasetSplits:
    """Return the data set, with each split in the order of its images' paths.

    Args:
        layout: What was found, for the log.
        location: Where it is.
        splits: The images of train, val and test.
        class_names: The classes, among which is that of each box but an ignored region.
    """
    labels = {name: label for label, name in enumerate(class_names)}
    orientation = getattr(location.dataset, "box_orientation", "auto")
    found = {}
    target, skeleton = _what_there_is(location, splits)
    is_annotated = any(each.file for images in splits.values() for each in images)
    for split, given in splits.items():
        images = _each_once(sorted(given, key=lambda each: walk.normalize_nfc(each.image)))
        if not any(annotated.file for annotated in images):
            if is_annotated and not (split == split_names.TEST and images):
                lacks = "annotated image" if images else "image"
                questions.missing(location.dataset, f"{location.path}: {split} has no {lacks}.")
            for folder in {as_path(annotated.image).parent for annotated in images}:
                location.ledger.leave(folder, "its images have no annotations")
            continue
        source = _source(location.folder, images, labels, orientation, target, skeleton)
        if images[0].category_ids:
            source.ids = [CocoIds(each.id, each.category_ids or {}) for each in images]
        found[split] = Subset.whole(source, None)
        location.ledger.use(*{annotated.file for annotated in images if annotated.file})
        location.ledger.use(*map(as_path, {each.image.rpartition("/")[0] for each in images}))
    if not (found and class_names):
        raise InputError(f"{location.path}: has no image with a box. Give annotated images.")
    return DatasetSplits.of(layout, found, class_names)


def _what_there_is(
    location: Location, splits: Mapping[str, Sequence[AnnotatedImage]]
) -> tuple[Boxes, Skeleton]:
    """Return as much of the wanted target as the objects have, and their keypoints' names."""
    boxes = [box for images in splits.values() for each in images for box in each.boxes]
    skeleton = Skeleton.union(box.keypoints.skeleton for box in boxes if box.keypoints)
    has_masks, wanted = any(box.mask for box in boxes), location.objects
    has_keypoints = any(box.keypoints for box in boxes)
    if wanted is ANY_OBJECTS:
        return dataclasses.replace(
            wanted, has_masks=has_masks, has_keypoints=has_keypoints
        ), skeleton
    if boxes and (wanted.has_masks > has_masks or wanted.has_keypoints > has_keypoints):
        raise OnlyBoxes(
            f"{location.path}: its objects have no {wanted.plural}. Use detection, or export the "
            "data with them." + " YOLO's data.yaml needs kpt_shape." * wanted.has_keypoints
        )
    if location.with_train and has_masks > wanted.has_masks:
        log.info("The objects also have masks, which the experiment instances learns.")
    if location.with_train and has_keypoints > wanted.has_keypoints:
        log.info("The objects also have keypoints, which the experiment pose learns.")
    return wanted, skeleton


def _each_once(images: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Drop an entry that repeats another. Two that give one image different boxes are refused."""
    first: dict[str, AnnotatedImage] = {}
    for annotated in images:
        other = first.setdefault(annotated.image, annotated)
        if other is not annotated and [box[:2] for box in other.boxes] != [
            box[:2] for box in annotated.boxes
        ]:
            files = " and ".join(map(str, dict.fromkeys((other.file, annotated.file))))
            raise InputError(f"{annotated.image}: is annotated twice, in {files}. Keep one entry.")
    return list(first.values())


def _source(
    root: Path,
    images: Sequence[AnnotatedImage],
    labels: Mapping[str, int],
    orientation: str,
    target: Boxes,
    skeleton: Skeleton,
) -> BoxSource:
    inside = os.path.join(root, "")  # noqa: PTH118
    paths = (annotated.image for annotated in images)
    files = index_files(root, (path.removeprefix(inside) for path in paths))
    faults: dict[str, list[str]] = collections.defaultdict(list)
    sizes, objects = [], []
    for annotated, found in zip(images, files.headers(range(len(files)))):
        # An unreadable image is reported when it is loaded.
        header = found or Header(*(annotated.size or (1, 1)), 3, False)
        own = _as_written(annotated, labels, target, skeleton)
        own = _upright(own, annotated, header, orientation, faults)
        sizes.append(header[:2])
        objects.append(own.take(_sound(annotated, own, header, faults)))
        if not annotated.file:
            faults[UNANNOTATED].append(annotated.image)
    source = BoxSource.of(files, sizes, objects)
    if turned := faults.pop(_TURNED, None):
        questions.ask(
            f"{len(turned):,} images, such as {turned[0]}, have an EXIF orientation, and their "
            "annotations do not show which way they were drawn. Set dataset.box_orientation: "
            "upright if that was on the image as shown, or stored. check-data --sheet draws them."
        )
    boxes = source.everything.boxes
    if len(boxes) and (boxes[:, 2:] - boxes[:, :2] < 1).all(axis=1).mean() > 0.9:
        raise InputError(
            f"{next(each.file for each in images if each.boxes)}: its boxes are smaller than a "
            "pixel. If they are fractions of the image, write them in pixels."
        )
    return dataclasses.replace(source, faults=dict(faults), skeleton=skeleton)


def _as_written(
    annotated: AnnotatedImage, labels: Mapping[str, int], target: Boxes, skeleton: Skeleton
) -> Objects:
    boxes = annotated.boxes
    corners = np.array([box.corners for box in boxes], float).reshape(-1, 2, 2)
    objects = Objects(
        np.sort(corners, axis=1).reshape(-1, 4),  # if drawn backwards
        np.array([labels.get(box.name, 0) for box in boxes], np.int32),
        np.array([box.kind for box in boxes], np.int32),
    )
    if target.has_masks:
        masks = mask_column(box.mask or UNREAD_MASK for box in boxes)
        for at, box in ((at, box) for at, box in enumerate(boxes) if not box.mask):
            annotated.faults += [(NO_MASK, box.place)] * (box.kind == PLAIN)
            if target is INSTANCES:  # and not a survey of what the data has
                masks[at] = Polygons((corners_of(box.corners),))
                objects.kinds[at] = DIFFICULT if box.kind == PLAIN else box.kind
        objects = objects._replace(masks=masks)
    if target.has_keypoints:
        keypoints = np.zeros((len(boxes), len(skeleton.names), 3))
        for row, own in zip(keypoints, (box.keypoints for box in boxes)):
            if own:
                row[list(map(skeleton.names.index, own.skeleton.names))] = own.rows
        stated = np.array([box.area for box in boxes], float)
        objects = objects._replace(keypoints=keypoints, stated_areas=stated)
    return objects


def _upright(
    objects: Objects,
    annotated: AnnotatedImage,
    header: Header,
    orientation: str,
    faults: dict[str, list[str]],
) -> Objects:
    """Return the objects in the pixels of the image as it is decoded."""
    upright, exif, given = header[:2], header.orientation, annotated.size
    if not annotated.boxes:
        return objects
    stored = upright[::-1] if exif > 4 else upright
    if orientation == "auto" and exif != 1:
        if stored == upright or not given:
            faults[_TURNED].append(annotated.image)
        elif (given[0] > given[1]) == (stored[0] > stored[1]):
            orientation = "stored"
    size = stored if orientation == "stored" else upright
    if annotated.in_fractions:
        objects = objects.scaled(np.array(size[::-1] * 2))
    elif given and max(abs(given[0] - size[0]), abs(given[1] - size[1])) > _SLACK:
        factors = box_factors(given, size)
        is_resized = math.isclose(factors[0], factors[1], rel_tol=0.01)
        objects = objects.scaled(factors) if is_resized else objects
        if is_resized and objects.stated_areas is not None:
            objects.stated_areas[:] *= factors[0] * factors[1]
        faults[RESIZED if is_resized else OTHER_SIZE].append(
            f"{annotated.image} is {size[1]}x{size[0]}, not {given[1]}x{given[0]}"
        )
    return _turned(objects, exif, upright) if orientation == "stored" else objects


def _turned(objects: Objects, exif: int, upright: Size) -> Objects:
    """Move objects as `upright` in formats/images.py moves pixels."""
    left, top, right, bottom = objects.boxes.T[[1, 0, 3, 2]] if exif > 4 else objects.boxes.T
    matrix = np.eye(3)[[1, 0, 2]] if exif > 4 else np.eye(3)
    if exif in (3, 4, 7, 8):
        top, bottom = upright[0] - bottom, upright[0] - top
        matrix = affine((1, -1), (0, upright[0])) @ matrix
    if exif in (2, 3, 6, 7):
        left, right = upright[1] - right, upright[1] - left
        matrix = affine((-1, 1), (upright[1], 0)) @ matrix
    return objects.moved(np.column_stack([left, top, right, bottom]), matrix)


def _sound(
    annotated: AnnotatedImage, objects: Objects, header: Header, faults: dict[str, list[str]]
) -> Array:
    """Return which boxes have some area within the image, and note the faults of all."""
    for fault, place in annotated.faults:
        faults[fault].append(f"{annotated.file}, {place}")
    for box, mask in zip(annotated.boxes, () if objects.masks is None else objects.masks):
        if mask.reach() > LONGEST_OUTLINE:
            raise InputError(
                f"{annotated.file}, {box.place}: its outline is over {LONGEST_OUTLINE:,} pixels "
                "long, or that far outside the image. Correct or remove it."
            )
    corners = objects.boxes
    inside = corners.clip(0, (header.width, header.height) * 2)
    has_area, is_seen = areas(corners) > 0, areas(inside) > 0
    sticks_out = np.abs(corners - inside).max(axis=1, initial=0) > _SLACK
    for index in np.flatnonzero(sticks_out | ~is_seen):
        fault = PARTLY_OUTSIDE if is_seen[index] else OUTSIDE if has_area[index] else NO_AREA
        faults[fault].append(f"{annotated.file}, {annotated.boxes[index].place}")
    return is_seen
