"""The `yolo` format: a text file for each image, and data.yaml for the classes and the splits."""

import collections
import itertools
import os
import re
from pathlib import Path
from typing import Any

import yaml

from launcher.core import limits
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.files import read_text
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.box_formats import annotations
from launcher.dataflows.datasets.box_formats.annotations import (
    AnnotatedImage,
    Box,
    assemble,
    number,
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
_SNIFFED = 64  # files


def detect(location: Location) -> bool:
    """Return whether there is a data.yaml, or text files of boxes and the names of the classes."""
    if _yaml_file(location):
        return True
    if not (location.path.is_dir() and (_name_list(location) or _yaml_above(location))):
        return False
    return not location.guessing or _has_text_files(location)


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
    if file:
        classes = _classes(settings, file)
    else:
        file = _name_list(location)
        assert file
        classes = [line.strip() for line in read_text(file, _MOST_BYTES).strip().split("\n")]
    location.ledger.use(file)
    classes = [walk.normalize_nfc(name) for name in classes]
    if repeated := [name for name, count in collections.Counter(classes).items() if count > 1]:
        raise InputError(f"{file}: these names are given twice. Rename one:{listing(repeated)}")
    entries = settings if own else {path.stem: path.name for path in _split_lists(location)}
    images = _listed_images(location, entries, own or location.path) or _all_images(location)
    splits = {
        split: [_annotated(image, classes, "kpt_shape" in settings) for image in images[split]]
        for split in annotations.wanted_splits(location, images)
    }
    if not any(annotated.file for split in splits.values() for annotated in split):
        raise InputError(
            f"{location.path}: no image has a text file of boxes. Put that of images/N.jpg at "
            "labels/N.txt, or beside it."
        )
    return assemble("YOLO's text files", location, splits, classes)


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
    return next(filter(Path.is_file, files), None)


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
    return any(
        _A_LINE.search(annotations.ends_of(file, 256)) for file in itertools.islice(files, _SNIFFED)
    )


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
    bases = [location.folder, *([location.folder / base] if isinstance(base, str) else [])]
    keys = split_names.resolve_split_names(
        {key: split_names.split_word(key) for key in entries if not split_names.other_words(key)}
    )
    found: dict[str, list[str]] = {}
    for key in sorted(keys, key=lambda key: keys[key] == split_names.TRAIN):
        split, given = keys[key], entries[key]
        if split == split_names.TRAIN and not location.with_train and found.get(split_names.VAL):
            continue
        for entry in given if isinstance(given, list) else [given]:
            if not isinstance(entry, str):
                raise InputError(f"{source}: {key} should be a path, or a list of paths.")
            if entry in _NULLS:
                continue
            if path := _found(entry, bases):
                location.ledger.use(path)
                found.setdefault(split, []).extend(_images_at(path, bases, split))
            elif split == split_names.TRAIN and location.with_train:
                raise InputError(f"{source}: {key} is {entry}, which does not exist. Correct it.")
            else:  # Roboflow names all three, whichever it exports.
                log.warning("%s: %s is %s, which does not exist.", source, key, entry)
    return {split: list(dict.fromkeys(images)) for split, images in found.items() if images}


def _found(entry: str, bases: list[Path]) -> Path | None:
    """Find a path that may be another machine's, or start with the ../ that Roboflow adds.

    What lies beside data.yaml comes first, so a copy of a data set reads its own files.
    """
    given = Path(entry.replace("\\", "/"))
    parts = [part for part in given.parts if part not in ("..", "/")]
    tails = [bases[0].joinpath(*parts[start:]) for start in range(len(parts))]
    # A tail without the split's folder, such as images/, would be all splits together.
    splits = {*filter(split_names.split_word, parts[-2:])}
    tails = [tail for start, tail in enumerate(tails) if splits <= {*parts[start:]}]
    tried = [*tails[:1], *(base / given for base in bases[::-1]), *tails[1:]]
    if given.is_absolute():
        tried = [*tails, given]
    return next((path for path in tried if os.path.exists(path)), None)  # noqa: PTH110  (Path raises for too long a name)


def _images_at(path: Path, bases: list[Path], split: str) -> list[str]:
    if path.is_dir():
        return [str(path / name) for name, _ in walk.images_below(path)]
    lines = [line.strip() for line in read_text(path, limits.TABLE_BYTES).split("\n")]
    found = {line: _found(line, [path.parent, *bases]) for line in lines if line}
    if split == split_names.TEST and not any(found.values()):  # COCO's are a download of their own.
        log.warning("%s: none of its images is there, so it is unused.", path)
        return []
    annotations.refuse_missing(path, [line for line in found if not found[line]])
    return list(map(str, found.values()))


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
        *(Path(*parts[:at], name, *parts[at + 1 :]) for name in ("labels", "Labels") if at),
        beside,
    ]


def _annotated(image: str, classes: list[str], has_keypoints: bool) -> AnnotatedImage:
    paths = _label_paths(Path(image))
    file = next(
        filter(Path.is_file, (path.with_suffix(end) for end in (".txt", ".TXT") for path in paths)),
        None,
    )
    annotated = AnnotatedImage(image, file, in_fractions=True)
    for line, text in enumerate(read_text(file, _MOST_BYTES).split("\n") if file else (), 1):
        if cells := text.partition("#")[0].split():
            try:
                annotated.boxes.append(_box(cells, classes, has_keypoints, f"line {line}"))
            except ValueError as error:
                raise InputError(f"{file}, line {line}: {error}. Correct or remove it.") from None
    return annotated


def _box(cells: list[str], classes: list[str], has_keypoints: bool, place: str) -> Box:
    """Read a class with a polygon, or with a box that a confidence or keypoints may follow."""
    is_polygon = len(cells) > 6 and not has_keypoints
    if len(cells) < 5 or (is_polygon and len(cells) % 2 == 0):
        raise ValueError("should be a class, and a box's centre x, centre y, width and height")
    if not re.fullmatch(r"[0-9]{1,9}(\.0*)?", cells[0]) or float(cells[0]) >= len(classes):
        raise ValueError(f"the class is {cells[0][:40]}, but should be 0 to {len(classes) - 1}")
    values = list(map(number, cells[1:]))
    if is_polygon:
        corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        x, y, width, height = values[:4]
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return Box(corners, classes[int(float(cells[0]))], place)


FORMAT = DatasetFormat(
    name="yolo",
    target=BOXES,
    expects="data.yaml or classes.txt, and a text file for each image, beside it or in labels/",
    detect=detect,
    open=open_splits,
    hints=shows_boxes,
    clues=r"yolo|^data\.ya?ml$|^labels$|^classes\.txt$",
)
