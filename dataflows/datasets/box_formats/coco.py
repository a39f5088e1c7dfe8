"""The `coco` format: a JSON file of images, categories and annotations for each split."""

import collections
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows import questions
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.box_formats import annotations
from launcher.dataflows.datasets.box_formats.annotations import (
    NO_POLYGON,
    UNREAD_KEYPOINTS,
    UNREAD_MASK,
    AnnotatedImage,
    Box,
    Keypoints,
    assemble,
    coordinates,
    number,
    parse_json,
)
from launcher.dataflows.datasets.finder import Finder, is_plain_folder, split_of
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits, numbered
from launcher.dataflows.examples import BOXES, CROWD, DIFFICULT, KEYPOINTS, PLAIN, Boxes
from launcher.dataflows.instance_masks import InstanceMask, Polygons, Runs, box_around
from launcher.dataflows.keypoints import Skeleton

LABELLED_BY = "labelled_by"  # the key of `info` in which predict names its model

_OTHER_TASKS = re.compile("captions_|stuff_|panoptic_|.*image_info_")
_SNIFFED_BYTES = 1 << 20
_A_LIST = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]')


class Coco(NamedTuple):
    """What one file holds. Each image has its `file_name` in place of a path."""

    images: list[AnnotatedImage]
    categories: dict[str, int]  # the id of each class, in their order


def detect(location: Location) -> bool:
    """Return whether the location is, or has, a JSON file like COCO's."""
    return next(_files(location), None) is not None


def shows_boxes(location: Location) -> bool:
    """Return whether such a file has boxes, and not only images and their classes."""
    return any(b'"bbox"' in annotations.ends_of(file, _SNIFFED_BYTES) for file in _files(location))


def open_splits(location: Location) -> DatasetSplits:
    """Read the files of each split, and find their images at any depth."""
    splits, classes = read_splits(location)
    if len(splits) > 1 and not any(each.boxes for each in splits.get(split_names.TEST, ())):
        for file in {each.file for each in splits.pop(split_names.TEST, ()) if each.file}:
            location.ledger.drop(file, "it has no annotations")
    return assemble("COCO's JSON", location, splits, classes)


def read_splits(location: Location) -> tuple[dict[str, list[AnnotatedImage]], list[str]]:
    """Return the images of each split, with their paths, and the classes of all files."""
    near = _folders_above(location.path) if location.path.is_file() else [location.path]
    root = next((folder for folder in near if next(walk.images_below(folder), None)), near[0])
    files, finder = _by_split(location), Finder.below(root)
    splits, classes = collections.defaultdict(list), dict[str, int]()
    for split in annotations.wanted_splits(location, files):
        for file in files[split]:
            images, own = read_coco(file, location.objects)
            location.ledger.use(file)
            is_labelled = split != split_names.TEST or any(each.boxes for each in images)
            classes |= own if is_labelled else {}
            relative, missing = file.relative_to(root).as_posix(), []
            for annotated in images:
                if found := finder.find_annotated(annotated.image, relative, file):
                    annotated.image, annotated.category_ids = str(root / found), own
                    splits[split].append(annotated)
                else:
                    missing.append(annotated.image)
            questions.missing_images(location.dataset, file, missing if is_labelled else [])
            splits.setdefault(split, [])
    return splits, list(classes)


def _folders_above(file: Path) -> list[Path]:
    """Return a file's folder and the next, and one more above annotations_2014/annotations/."""
    return list(file.parents[: 3 if split_names.names_masks(file.parent.parent.name) else 2])


def read_coco(file: Path, target: Boxes = BOXES) -> Coco:
    """Read one file, without looking at any image."""
    tree, reader = _parse(file, target), _CocoReader(file, target)
    lists = {
        "categories": reader.add_class,
        "images": reader.add_image,
        "annotations": reader.add_box,
    }
    for key, add in lists.items():
        for position, entry in enumerate(tree[key], 1):
            has_id = isinstance(entry, dict) and "id" in entry
            place = f"id {str(entry['id'])[:40]}" if has_id else f"entry {position}"
            with annotations.named_faults(file, f"{key}, {place}"):
                add(entry, f"{key}, {place}")
    if any("neg_category_ids" in entry for entry in tree["images"][:1]):
        log.info("%s is scored by COCO's rules, and not by LVIS's federated ones.", file.name)
    if isinstance(info := tree.get("info"), dict) and LABELLED_BY in info:
        log.info("%s is model-labelled, so scores on it measure agreement with that model.", file)
    return Coco(list(reader.images.values()), reader.categories())


class _CocoReader:
    """Takes the entries of a file's three lists. A faulty one raises `ValueError` or the like."""

    def __init__(self, file: Path, target: Boxes) -> None:
        self.images: dict[int | str, AnnotatedImage] = {}
        self._file, self._target = file, target
        self._skeletons: dict[int | str, Skeleton] = {}
        self._names: dict[int | str, str] = {}
        self._with_boxes: set[int | str] = set()
        self._supercategories: set[str] = set()

    def add_class(self, entry: dict, _: str) -> None:
        if (key := _id(entry["id"])) in self._names:
            raise ValueError("another category has this id")
        self._names[key] = name = _name(entry["name"])
        self._supercategories |= {_name(entry.get("supercategory"))} - {name}
        if self._target.has_keypoints and entry.get("keypoints"):
            self._skeletons[key] = _skeleton(entry)

    def add_image(self, entry: dict, _: str) -> None:
        if (key := _id(entry["id"])) in self.images:
            raise ValueError("another image has this id")
        height, width = (int(number(entry.get(side) or 0)) for side in ("height", "width"))
        size = (height, width) if min(height, width) > 0 else None
        is_lvis = "file_name" not in entry and "coco_url" in entry
        name = "/".join(entry["coco_url"].split("/")[-2:]) if is_lvis else str(entry["file_name"])
        self.images[key] = AnnotatedImage(name, self._file, size=size, id=entry["id"])

    def add_box(self, entry: dict, place: str) -> None:
        image, category = _id(entry["image_id"]), _id(entry["category_id"])
        if image not in self.images:
            raise ValueError(f"no image has the id {image}")
        if category not in self._names:
            raise ValueError(f"no category has the id {category}")
        mask, keypoints = self._mask(entry, self.images[image], place), self._keypoints(entry)
        bbox = entry.get("bbox") or _box_around(mask, keypoints) or entry["bbox"]
        if not isinstance(bbox, list) or len(bbox) not in (0, 4):
            raise ValueError("its bbox should be [x, y, width, height]")
        left, top, width, height = map(number, bbox or [0] * 4)
        is_crowd, is_ignored = (entry.get(key) in (1, "1") for key in ("iscrowd", "ignore"))
        kind = CROWD if is_crowd else DIFFICULT if is_ignored else PLAIN
        corners = (left, top, left + width, top + height)
        area = max(number(entry.get("area") or 0), 0) if self._target.has_keypoints else 0
        box = Box(corners, self._names[category], place, kind, mask, keypoints, area)
        self.images[image].boxes.append(box)
        self._with_boxes.add(category)

    def _mask(self, entry: dict, annotated: AnnotatedImage, place: str) -> InstanceMask | None:
        if not (given := entry.get("segmentation")):
            return None
        if not self._target.has_masks:
            return UNREAD_MASK
        if isinstance(given, dict):
            height, width = (int(number(side)) for side in given["size"])
            runs = Runs.of_counts(given["counts"], (height, width))
            annotated.size = size = annotated.size or runs.size
            if runs.size != size:
                raise ValueError(f"its RLE is {width}x{height}, and its image {size[1]}x{size[0]}")
            return None if runs.is_empty else runs
        lists = given if isinstance(given[0], list) else [given]  # Some tools leave out a level.
        parts = [coordinates(part, 2, "polygon") for part in lists]
        annotated.faults += [(NO_POLYGON, place) for part in parts if 0 < len(part) < 3]
        parts = [part for part in parts if len(part) >= 3]
        return Polygons(tuple(parts)) if parts else None

    def _keypoints(self, entry: dict) -> Keypoints | None:
        if not entry.get("keypoints"):
            return None
        if not self._target.has_keypoints:
            return UNREAD_KEYPOINTS
        rows = coordinates(entry["keypoints"], 3, "keypoints")
        key = _id(entry["category_id"])
        skeleton = self._skeletons.get(key) or Skeleton(numbered(len(rows)))
        if len(rows) != len(self._skeletons.setdefault(key, skeleton).names):
            raise ValueError(f"has {len(rows)} keypoints, and its category {len(skeleton.names)}")
        return Keypoints(skeleton, rows)

    def categories(self) -> dict[str, int]:
        """Return the classes by the order of their ids.

        Roboflow adds a category with no box, of which the others are subcategories. It is left out.
        """
        taken = {self._names[key] for key in self._with_boxes} | self._supercategories
        found: dict[str, int] = {}
        for place, key in enumerate(
            sorted(self._names, key=lambda key: (isinstance(key, str), key)), 1
        ):
            name = self._names[key]
            if key in self._with_boxes and name in found:
                raise InputError(f"{self._file}: two categories are called {name}. Rename one.")
            if key in self._with_boxes or name not in taken:
                found[name] = key if isinstance(key, int) and key >= 0 else place
        return found


def _skeleton(category: dict) -> Skeleton:
    """Return a category's keypoints. Its edges count from 1, unless one has a 0."""
    names = tuple(map(_name, category["keypoints"]))
    names = names if len(set(names)) == len(names) else numbered(len(names))
    pairs = [pair for pair in category.get("skeleton") or () if len(pair) == 2]
    known = dict(enumerate(names, int(all(0 not in pair for pair in pairs))))
    return Skeleton(names, tuple((known[a], known[b]) for a, b in pairs if {a, b} <= known.keys()))


def _box_around(mask: InstanceMask | None, keypoints: Keypoints | None) -> list[float]:
    """Return the bbox of an annotation that has none, from as much as was read of it."""
    if mask and mask is not UNREAD_MASK:
        box = mask.box()
    elif keypoints and keypoints.rows.any():
        box = box_around(keypoints.rows[keypoints.rows[:, 2] > 0, :2])
    else:
        return []
    return [*box[:2], *(box[2:] - box[:2])]


def _parse(file: Path, target: Boxes) -> dict[str, list]:
    def without_outline(entry: dict) -> dict:
        if "segmentation" in entry:  # which is most of the file
            entry["segmentation"] = bool(entry["segmentation"]) and entry["segmentation"] != [[]]
        return entry

    tree = parse_json(file, None if target.has_masks else without_outline)
    tree = {"annotations": []} | tree if isinstance(tree, dict) else {}
    for key in ("images", "categories", "annotations"):
        if not isinstance(tree.get(key), list):
            raise InputError(f"{file}: has no list called {key}. Give COCO's annotations of boxes.")
    return tree


def _id(value: Any) -> int | str:
    """Return an id. Tools write the same one as 7, 7.0 and "7"."""
    text = str(value).removesuffix(".0")
    return int(text) if re.fullmatch("0|-?[1-9][0-9]{0,17}", text) else text


def _name(value: Any) -> str:
    return walk.normalize_nfc(str(value).strip())


def _files(location: Location) -> Iterator[Path]:
    if location.path.is_file():
        yield from [location.path] if location.path.suffix.lower() == ".json" else ()
        return
    near = list(annotations.files_near(location.path, ".json"))
    tasks = ("instances_", "person_keypoints_")
    wanted, other = tasks[::-1] if location.objects is KEYPOINTS else tasks
    for file in near:
        better = file.with_name(file.name.replace(other, wanted))
        if _OTHER_TASKS.match(file.name) or (better != file and better in near):
            location.ledger.leave(file, "it is for another of COCO's tasks")
        elif _A_LIST.search(annotations.ends_of(file, _SNIFFED_BYTES)):
            yield file


def _by_split(location: Location) -> dict[str, list[Path]]:
    """Return the file of each split, or the files if its class folders have one each."""
    files = dict.fromkeys(_files(location))
    if usual := [file for file in files if not _is_class_folder(location, file.parent)]:
        for file in files.keys() - usual:
            location.ledger.leave(file, f"the annotations are those like {usual[0].name}")
        files = dict.fromkeys(usual)
    is_class = functools.partial(_is_class_folder, location)
    for above in dict.fromkeys(file.parent.parent for file in files if is_class(file.parent)):
        beside = filter(is_class, walk.subfolders(above))
        files |= dict.fromkeys(found for each in beside for found in _files(Location(each)))
    said = {
        file: split_names.split_word(file.stem)
        or split_of(file.relative_to(location.folder).as_posix())
        for file in files
    }
    splits = split_names.resolve_split_names(said) if location.path.is_dir() else {}
    by_split = collections.defaultdict(list)
    for file, split in (splits or dict.fromkeys(said, split_names.TRAIN)).items():
        by_split[split].append(file)
    for split, own in by_split.items():
        if len(own) > max(len({f.parent for f in own if _is_class_folder(location, f.parent)}), 1):
            raise InputError(
                f"{location.path}: has several files for the split {split}. Keep one, or give it "
                f"with --data:{listing(list(map(str, own)), 8)}"
            )
    for file in said.keys() - splits.keys() if splits else ():
        location.ledger.leave(file, "other files give the splits")
    return by_split


def _is_class_folder(location: Location, folder: Path) -> bool:
    is_special = is_plain_folder(folder.name) or split_names.split_word(folder.name)
    return folder != location.folder and not is_special


FORMAT = DatasetFormat(
    name="coco",
    target=BOXES,
    expects="COCO's JSON for each split, beside the images or in annotations/",
    detect=detect,
    open=open_splits,
    hints=shows_boxes,
    clues=r"coco|^instances_|\.json$",
)
