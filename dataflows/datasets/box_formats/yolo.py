"""The `yolo` format: a text file for each image, and data.yaml for the classes and the splits."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from launcher.core import limits
from launcher.core.errors import InputError, listing
from launcher.core.files import read_text
from launcher.core.paths import as_path, exists, is_dir, is_file, normalised
from launcher.dataflows import questions
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.box_formats import annotations, coco, pascal_voc, yolo_lines
from launcher.dataflows.datasets.box_formats.annotations import (
    AnnotatedImage,
    assemble,
)
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits, numbered
from launcher.dataflows.examples import BOXES

_YAML = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_NULLS = ("", "~", "null", "None")
_MOST_BYTES = 16 << 20
_A_LINE = re.compile(rb"(?m)^\W*\d+(?=.*\.)([ \t]+[-.e\d]+){4}")
_IMAGE_FOLDERS = ("images", "jpegimages")
# Roboflow names all three splits like this, whichever it exports.
_ROBOFLOWS = re.compile(r"\.\./(valid|test)/images")
_SNIFFED = 64  # files


def detect(location: Location) -> bool:
    """Return whether there is a data.yaml, or text files of boxes."""
    if _yaml_file(location):
        return True
    if not location.path.is_dir():
        return False
    if not location.guessing:
        return bool(_name_list(location) or _yaml_above(location)) or _has_text_files(location)
    is_named = _name_list(location) or _yaml_above(location)
    return _has_text_files(location) and bool(
        is_named or not (coco.shows_boxes(location) or pascal_voc.shows_boxes(location))
    )


def shows_boxes(location: Location) -> bool:
    """Return whether it is more than some other data set that has a YAML file."""
    if location.path.is_file():
        return bool(_yaml_file(location))
    if _has_text_files(location):
        return detect(location)
    return (
        not location.subfolders
        and not next(walk.images_below(location.path), None)
        and detect(location)
    )


def open_splits(location: Location) -> DatasetSplits:
    """Read the splits of data.yaml, or else of lists such as train.txt, or else of the folders."""
    own = _yaml_file(location)
    file = own or (None if _name_list(location) else _yaml_above(location))
    settings = _read_yaml(file) if file else {}
    location.ledger.use(*filter(None, [file]))
    entries = settings if own else {path.stem: path.name for path in _split_lists(location)}
    images = _listed_images(location, entries, own or location.path) or _all_images(location)
    files = {
        split: {image: _label_file(image) for image in images[split]}
        for split in annotations.wanted_splits(location, images)
    }
    lines = {
        text: yolo_lines.read(text) for each in files.values() for text in each.values() if text
    }
    if not lines:
        raise InputError(
            f"{location.path}: no image has a text file of boxes. Put that of images/N.jpg at "
            "labels/N.txt, or beside it."
        )
    if not location.with_train and yolo_lines.depend_on_the_rest(lines, settings):
        with contextlib.suppress(InputError):  # The training split may be gone.
            return open_splits(dataclasses.replace(location, with_train=True))
    for split_files in files.values():
        _check_strays(location, split_files)
    stated = _checked(_classes(settings, file), file) if file else []
    classes, by_folder = _class_lists(location, stated, lines)
    are_polygons = yolo_lines.are_polygons(lines, settings)

    skeleton_of = functools.cache(
        functools.partial(yolo_lines.skeleton_of, settings, file or location.path)
    )

    def annotated(image: str, text: Path | None) -> AnnotatedImage:
        if not text:
            return AnnotatedImage(image, None, in_fractions=True)
        boxes = yolo_lines.boxes(text, lines[text], by_folder[text.parent], are_polygons)
        for at, line in enumerate(lines[text] if "kpt_shape" in settings else ()):
            boxes[at] = (
                yolo_lines.with_keypoints(boxes[at], text, line, *skeleton_of(line.label))
                if location.objects.has_keypoints
                else boxes[at]._replace(keypoints=annotations.UNREAD_KEYPOINTS)
            )
        return AnnotatedImage(image, text, boxes, in_fractions=True)

    splits = {
        split: list(itertools.starmap(annotated, each.items())) for split, each in files.items()
    }
    return assemble("YOLO's text files", location, splits, classes)


def _class_lists(
    location: Location, stated: list[str], lines: Mapping[Path, list[yolo_lines.Line]]
) -> tuple[list[str], dict[Path, list[str]]]:
    """Return the data's classes, and those that the numbers in each folder of text files mean.

    The nearest list of names counts. data.yaml's `stated` names may be others for the same numbers,
    so they yield only to a list that has them in another order.
    """

    @functools.cache
    def nearest(folder: Path) -> list[str]:
        if found := next(filter(is_file, (folder / name for name in _NAME_LISTS)), None):
            return read(found)
        return nearest(folder.parent) if location.folder in folder.parents else []

    def read(file: Path) -> list[str]:
        location.ledger.use(file)
        return _checked(
            [line.strip() for line in read_text(file, _MOST_BYTES).strip().split("\n")], file
        )

    own = {folder: nearest(folder) for folder in dict.fromkeys(text.parent for text in lines)}
    if stated:
        return stated, {
            key: names if set(names) == set(stated) else stated for key, names in own.items()
        }
    other = _name_list(location)
    default = read(other) if other else list(numbered(yolo_lines.count_classes(lines)))
    own = {folder: names or default for folder, names in own.items()}
    return list(dict.fromkeys(name for names in own.values() for name in names)), own


def _checked(classes: list[str], file: Path) -> list[str]:
    classes = [walk.normalize_nfc(name) for name in classes]
    if repeated := [name for name, count in collections.Counter(classes).items() if count > 1]:
        raise InputError(f"{file}: these names are given twice. Rename one:{listing(repeated)}")
    return classes


def _check_strays(location: Location, files: Mapping[str, Path | None]) -> None:
    """Refuse text files of no image beside images with no text file: their names have parted."""
    for folder, image in {
        as_path(image).parent: image for image in files if not files[image]
    }.items():
        stems = {Path(entry.name).stem for entry in walk.entries(folder) if walk.is_image(entry)}
        for labels in filter(is_dir, (path.parent for path in _label_paths(as_path(image)))):
            texts = (text for text in walk.other_files(labels) if text.suffix.lower() == ".txt")
            strays = [str(text) for text in texts if text.stem not in stems and _has_boxes(text)]
            if strays:
                what = f"{image} has no text file, and {len(strays):,} in {labels} match no image."
                questions.missing(location.dataset, what, listing(strays, 3))


def _yaml_file(location: Location) -> Path | None:
    files = [file for file in location.files if file.suffix.lower() in _YAML]
    if location.path.is_file():
        return next(iter(files), None)
    if usual := walk.named(files, ("data.yaml", "data.yml", "dataset.yaml")):
        return usual
    key = re.compile(rb"(?m)^\W*(names|nc)\W*:")
    files = [file for file in files if key.search(annotations.ends_of(file, 1 << 16))]
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} both name classes. Give one with --data.")
    return next(iter(files), None)


def _yaml_above(location: Location) -> Path | None:
    """Return the data.yaml of the set whose split, such as test/ or images/val/, this is."""
    above = location.path.parents[:2]
    files = (folder / name for folder in above for name in ("data.yaml", "dataset.yaml"))
    return next(filter(is_file, files), None)


def _name_list(location: Location) -> Path | None:
    files = annotations.files_near(location.path, *_NAME_LISTS)
    return next((file for file in files if file.name.lower() in _NAME_LISTS), None)


def _split_lists(location: Location) -> list[Path]:
    """Return darknet's train.txt, test.txt and the like, but no image's text file."""
    texts = (file for file in location.files if file.suffix.lower() == ".txt")
    return [
        file
        for file in texts
        if split_names.split_word(file.stem) and not split_names.other_words(file.stem)
    ]


def _has_text_files(location: Location) -> bool:
    labels = _label_paths(location.path / "any.jpg")[0].parent  # beside images/val/
    folders = [location.path, *([labels] if labels.is_dir() else [])]
    files = (file for folder in folders for file in annotations.files_near(folder, ".txt"))
    return any(map(_has_boxes, itertools.islice(files, _SNIFFED)))


def _has_boxes(file: Path) -> bool:
    return bool(_A_LINE.search(annotations.ends_of(file, 256)))


def _read_yaml(file: Path) -> dict[str, Any]:
    """Read every value as text, so that a class called no or 007 keeps its name."""
    try:
        settings = yaml.load(read_text(file, limits.CONFIG_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", "it cannot be parsed")
        raise InputError(
            f"{file}, line {mark.line + 1 if mark else 1}: is not valid YAML ({problem}). "
            "Correct it."
        ) from None
    return settings if isinstance(settings, dict) else {}


def _classes(settings: dict[str, Any], file: Path) -> list[str]:
    given, count = settings.get("names"), settings.get("nc")
    has_count = isinstance(count, str) and re.fullmatch("[0-9]{1,5}", count)
    if not given and has_count:
        given = list(numbered(int(str(count))))
    if isinstance(given, dict) and set(given) == set(numbered(len(given))):
        given = [given[key] for key in numbered(len(given))]
    if not (isinstance(given, list) and given and all(isinstance(name, str) for name in given)):
        raise InputError(f"{file}: names should list the classes, or number them from 0.")
    if has_count and int(str(count)) != len(given):
        raise InputError(
            f"{file}: nc is {count}, but there are {len(given)} names. Make them agree."
        )
    return given


def _listed_images(
    location: Location, entries: dict[str, Any], source: Path
) -> dict[str, list[str]]:
    """Return the images of each split that `entries` has a key for, from folders or lists."""
    base = entries.get("path")
    root = _root(location.folder, base) if isinstance(base, str) else location.folder
    keys = split_names.resolve_split_names(
        {key: split_names.split_word(key) for key in entries if not split_names.other_words(key)}
    )
    paths, found = _Paths([root]), dict[str, list[str]]()
    for key in sorted(keys, key=lambda key: keys[key] == split_names.TRAIN):
        split, given = keys[key], entries[key]
        if split == split_names.TRAIN and not location.with_train and found.get(split_names.VAL):
            continue
        for entry in given if isinstance(given, list) else [given]:
            if not isinstance(entry, str):
                raise InputError(f"{source}: {key} should be a path, or a list of paths.")
            if entry in _NULLS:
                continue
            if path := paths.find(entry):
                location.ledger.use(path)
                found.setdefault(split, []).extend(_images_at(location, path, root))
            elif split == split_names.TRAIN and location.with_train:
                raise InputError(f"{source}: {key} is {entry}, which does not exist. Correct it.")
            elif split != split_names.TRAIN and not _ROBOFLOWS.fullmatch(entry):
                what = f"{source}: {key} is {entry}, which does not exist."
                questions.missing(location.dataset, what)
    return {split: list(dict.fromkeys(images)) for split, images in found.items()}


def _root(folder: Path, written: str) -> Path:
    """Return the folder that data.yaml's `path` means. Another machine's is found by its end."""
    given = Path(written.replace("\\", "/"))
    parts = [part for part in given.parts if part not in ("..", "/")]
    tried = [folder / given, *(folder.joinpath(*parts[start:]) for start in range(len(parts)))]
    return normalised(next(filter(is_dir, tried), folder))


class _Paths:
    """Finds the paths in one file: as they are written or, if they do not exist, by their ends.

    An end lies below the first of `bases`, which stands for the folder that is cut off. That folder
    must not exist here, and unless it has the same name, it must be the only one in the file.
    """

    def __init__(self, bases: list[Path]) -> None:
        self._bases = bases
        self._stands_for: tuple[str, ...] | None = None

    def find(self, entry: str) -> Path | None:
        given, base = Path(entry.replace("\\", "/")), self._bases[0]
        if found := next(filter(exists, (each / given for each in self._bases)), None):
            return normalised(found)
        parts = given.parts
        # An end without the split's folder, such as images/, would be all splits together.
        splits = {*filter(split_names.split_word, parts[-2:])}
        for start in range(1, len(parts)):
            head, tail = parts[:start], parts[start:]
            if ".." in tail or not (splits <= {*tail} and exists(base.joinpath(*tail))):
                continue
            if head[-1] not in ("..", "/", base.name):
                if is_dir(base.joinpath(*head)) or self._stands_for not in (None, head):
                    return None
                self._stands_for = head
            return base.joinpath(*tail)
        return None


def _images_at(location: Location, path: Path, root: Path) -> list[str]:
    if path.is_dir():
        return [str(path / name) for name, _ in walk.images_below(path)]
    lines = [line.strip() for line in read_text(path, limits.TABLE_BYTES).split("\n")]
    paths = _Paths([path.parent, root, location.folder])
    found = {line: paths.find(line) for line in lines if line}
    questions.missing_images(location.dataset, path, [line for line in found if not found[line]])
    return [str(image) for image in found.values() if image]


def _all_images(location: Location) -> dict[str, list[str]]:
    root = location.folder
    splits = annotations.by_folder_split(location, (name for name, _ in walk.images_below(root)))
    return {split: [str(root / name) for name in files] for split, files in splits.items()}


def _label_paths(image: Path) -> list[Path]:
    """Return where an image's text file may be: in labels/ in place of images/, or beside it."""
    beside = image.with_suffix(".txt")
    parts = beside.parts
    at = max((at for at, part in enumerate(parts) if part.lower() in _IMAGE_FOLDERS), default=0)
    return [
        *(type(image)(*parts[:at], name, *parts[at + 1 :]) for name in ("labels", "Labels") if at),
        beside,
    ]


def _label_file(image: str) -> Path | None:
    paths = _label_paths(as_path(image))
    files = (path.with_suffix(end) for end in (".txt", ".TXT") for path in paths)
    return next(filter(is_file, files), None)


FORMAT = DatasetFormat(
    name="yolo",
    target=BOXES,
    expects="a text file for each image, beside it or in labels/, and perhaps data.yaml",
    detect=detect,
    open=open_splits,
    hints=shows_boxes,
    clues=r"yolo|^data\.ya?ml$|^labels$|^classes\.txt$",
)
