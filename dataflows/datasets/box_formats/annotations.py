"""What the box formats share: finding annotations and their images, and checking boxes."""

import collections
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows.boxes import Size, box_factors
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.finder import is_plain_folder, split_of
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.sources.box_sources import BoxSource, CocoIds
from launcher.dataflows.datasets.sources.file_index import index_files
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import PLAIN, Objects, areas
from launcher.dataflows.formats.images import Header, UnreadableImage

_MOST_FOLDERS = 64  # that `folders_near` gives

# The faults that are named, but do not stop a run.
NO_AREA = "boxes of no area, left out"
OUTSIDE = "boxes outside their image, left out"
PARTLY_OUTSIDE = "boxes that stick out of their image, cut to it in training"
RESIZED = "images annotated at another size, whose boxes are scaled to fit"
OTHER_SIZE = "images whose annotation gives another shape, which is ignored"
TURNED = "images with an EXIF orientation, whose boxes count as upright (dataset.box_orientation)"
UNANNOTATED = "images with no annotation file, which count as having no object"

_SLACK = 1.0  # pixels by which rounding, or counting from 0 or 1, may push a box out


def folders_near(root: Path) -> Iterator[Path]:
    """Yield `root`, and the folders of splits, images and annotations below it.

    It enters no class folder, so it is quick on a large set of labelled images.
    """
    waiting = collections.deque([root])
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        yield (folder := waiting.popleft())
        inside = walk.subfolders(folder)
        waiting += (
            each
            for each in inside
            if len(inside) == 1
            or is_plain_folder(each.name)
            or split_names.split_word(each.name)
            or each.name.lower().startswith("voc")
        )


def files_near(root: Path, *endings: str) -> Iterator[Path]:
    """Yield the files in `folders_near(root)` whose lower-case names have one of these endings."""
    for folder in folders_near(root):
        for entry in walk.entries(folder):
            if entry.name.lower().endswith(endings) and not entry.is_dir():
                yield Path(entry.path)


def ends_of(file: Path, count: int) -> bytes:
    """Return a file's first and last bytes without UTF-16's zeros; none if it cannot be read."""
    try:
        with file.open("rb") as opened:
            start = opened.read(count)
            opened.seek(max(walk.size_of(file) - count, len(start)))
            return (start + opened.read(count)).replace(b"\0", b"")
    except OSError:
        return b""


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


def refuse_missing(source: Path, missing: Sequence[str]) -> None:
    """Raise `InputError` if any of the images that `source` annotates or lists are missing."""
    if missing:
        raise InputError(
            f"{source}: these {len(missing):,} images are missing. Add them, or remove their "
            f"entries:{listing(missing, 8)}"
        )


class Box(NamedTuple):
    """One object, as a file gives it."""

    corners: tuple[float, float, float, float]  # left, top, right, bottom
    name: str  # of its class
    place: str  # in the file, such as "line 3"
    kind: int = PLAIN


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
    """

    image: str
    file: Path | None
    boxes: list[Box] = dataclasses.field(default_factory=list)
    size: Size | None = None
    in_fractions: bool = False
    id: int | str = 0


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
    category_ids: Mapping[str, int] | None = None,
) -> DatasetSplits:
    """Return the data set, with each split in the order of its images' paths.

    Args:
        layout: What was found, for the log.
        location: Where it is.
        splits: The images of train, val and test.
        class_names: The classes, among which is that of each box.
        category_ids: COCO's id of each class.
    """
    labels = {name: label for label, name in enumerate(class_names)}
    orientation = getattr(location.dataset, "box_orientation", "auto")
    found = {}
    for split, given in splits.items():
        images = sorted(given, key=lambda annotated: walk.normalize_nfc(annotated.image))
        if split != split_names.TRAIN and not any(annotated.file for annotated in images):
            for folder in {Path(annotated.image).parent for annotated in images}:
                location.ledger.leave(folder, "its images have no annotations")
        elif images:
            source = _source(location.folder, images, labels, orientation)
            if category_ids:
                source.ids = CocoIds([annotated.id for annotated in images], category_ids)
            found[split] = Subset.whole(source, None)
            location.ledger.use(*{annotated.file for annotated in images if annotated.file})
            location.ledger.use(*map(Path, {each.image.rpartition("/")[0] for each in images}))
    uses = collections.Counter(annotated.image for split in found for annotated in splits[split])
    if repeated := [image for image, count in uses.items() if count > 1]:
        log.warning(
            "%d images, such as %s, are annotated twice, or are in two splits.",
            len(repeated),
            repeated[0],
        )
    if not (found and class_names):
        raise InputError(f"{location.path}: has no image with a box. Give annotated images.")
    return DatasetSplits.of(layout, found, class_names)


def _source(
    root: Path, images: Sequence[AnnotatedImage], labels: Mapping[str, int], orientation: str
) -> BoxSource:
    inside = os.path.join(root, "")  # noqa: PTH118
    paths = (annotated.image for annotated in images)
    files = index_files(root, (path.removeprefix(inside) for path in paths))
    faults: dict[str, list[str]] = collections.defaultdict(list)
    sizes, objects = [], []
    for row, annotated in enumerate(images):
        try:
            header = files.header(row)
        except UnreadableImage:  # It is reported when it is loaded.
            header = Header(*(annotated.size or (1, 1)), 3, False)
        corners = _upright_corners(annotated, header, orientation, faults)
        own = Objects(
            corners,
            np.array([labels[box.name] for box in annotated.boxes], np.int32),
            np.array([box.kind for box in annotated.boxes], np.int32),
        )
        sizes.append(header[:2])
        objects.append(own.take(_sound(annotated, corners, header, faults)))
        if not annotated.file:
            faults[UNANNOTATED].append(annotated.image)
    return dataclasses.replace(BoxSource.of(files, sizes, objects), faults=dict(faults))


def _upright_corners(
    annotated: AnnotatedImage, header: Header, orientation: str, faults: dict[str, list[str]]
) -> Array:
    """Return the boxes in the pixels of the image as it is decoded."""
    corners = np.array([box.corners for box in annotated.boxes], float).reshape(-1, 4)
    upright, exif, given = header[:2], header.orientation, annotated.size
    if not len(corners):
        return corners
    stored = upright[::-1] if exif > 4 else upright
    if orientation == "auto" and exif != 1:
        if stored == upright or not given:
            faults[TURNED].append(annotated.image)
        elif (given[0] > given[1]) == (stored[0] > stored[1]):
            orientation = "stored"
    size = stored if orientation == "stored" else upright
    if annotated.in_fractions:
        corners *= size[::-1] * 2
    elif given and max(abs(given[0] - size[0]), abs(given[1] - size[1])) > _SLACK:
        factors = box_factors(given, size)
        is_resized = math.isclose(factors[0], factors[1], rel_tol=0.01)
        corners *= factors if is_resized else 1
        faults[RESIZED if is_resized else OTHER_SIZE].append(
            f"{annotated.image} is {size[1]}x{size[0]}, not {given[1]}x{given[0]}"
        )
    return _turned(corners, exif, upright) if orientation == "stored" else corners


def _turned(corners: Array, exif: int, upright: Size) -> Array:
    """Move boxes as `upright` in formats/images.py moves pixels."""
    left, top, right, bottom = corners.T[[1, 0, 3, 2]] if exif > 4 else corners.T
    if exif in (3, 4, 7, 8):
        top, bottom = upright[0] - bottom, upright[0] - top
    if exif in (2, 3, 6, 7):
        left, right = upright[1] - right, upright[1] - left
    return np.column_stack([left, top, right, bottom])


def _sound(
    annotated: AnnotatedImage, corners: Array, header: Header, faults: dict[str, list[str]]
) -> Array:
    """Return which boxes have some area within the image, and note the faults of all."""
    inside = corners.clip(0, (header.width, header.height) * 2)
    has_area, is_seen = areas(corners) > 0, areas(inside) > 0
    sticks_out = np.abs(corners - inside).max(axis=1, initial=0) > _SLACK
    for index in np.flatnonzero(sticks_out | ~is_seen):
        fault = PARTLY_OUTSIDE if is_seen[index] else OUTSIDE if has_area[index] else NO_AREA
        faults[fault].append(f"{annotated.file}, {annotated.boxes[index].place}")
    return is_seen
