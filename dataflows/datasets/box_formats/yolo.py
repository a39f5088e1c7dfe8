"""The `yolo` format: a text file for each image, and data.yaml for the classes and the splits."""

import collections
import os
import re
from pathlib import Path
from typing import Any

import yaml

from launcher.core import limits
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.core.files import read_text
from launcher.dataflows.datasets.box_formats import finding
from launcher.dataflows.datasets.box_formats.annotations import Annotated, Box, assemble, number
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.splits import DatasetSplits, numbered
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.targets import BOXES

_YAML = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_KEYS = {"train": names.TRAIN, "val": names.VAL, "valid": names.VAL, "test": names.TEST}
_NULLS = ("", "~", "null", "None")
_MOST_BYTES = 16 << 20
_A_LINE = re.compile(rb"\d+([ \t]+[01]?\.\d+){4}")


def detect(location: Location) -> bool:
    """Return whether there is a data.yaml, or text files of boxes with a list of the classes."""
    if _yaml_file(location):
        return True
    if not (location.path.is_dir() and _name_list(location)):
        return False
    files = zip(range(64), finding.files_near(location.path, ".txt"))
    return not location.guessing or any(
        _A_LINE.search(finding.start_of(file, 256)) for _, file in files
    )


def open_dataset(location: Location) -> DatasetSplits:
    """Read the splits that data.yaml names, or else those of the folders."""
    file = _yaml_file(location)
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
    images = _listed_images(location, settings, file) or _all_images(location)
    splits = {
        split: [_annotated(image, classes, "kpt_shape" in settings) for image in images[split]]
        for split in finding.wanted_splits(location, images)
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
    files = [file for file in files if key.search(finding.start_of(file, 1 << 16))]
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} both name classes. Give one with --data.")
    return next(iter(files), None)


def _name_list(location: Location) -> Path | None:
    files = [*location.files]
    for folder in location.subfolders:
        if finding.is_plain_folder(folder.name) or names.split_word(folder.name):
            files += [folder / name for name in _NAME_LISTS if (folder / name).is_file()]
    return next((file for file in files if file.name.lower() in _NAME_LISTS), None)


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
    location: Location, settings: dict[str, Any], file: Path
) -> dict[str, list[str]]:
    """Return the images of each split that data.yaml names, by folders or by lists."""
    base = settings.get("path")
    bases = [file.parent, *([file.parent / base] if isinstance(base, str) else [])]
    found: dict[str, list[str]] = {}
    for key, split in _KEYS.items():
        given = settings.get(key) or settings.get(key.capitalize()) or []
        for entry in given if isinstance(given, list) else [given]:
            if not isinstance(entry, str):
                raise InputError(f"{file}: {key} should be a path, or a list of paths.")
            if entry in _NULLS:
                continue
            if path := _found(entry, bases):
                location.ledger.use(path)
                found.setdefault(split, []).extend(_images_at(path, bases))
            elif split == names.TRAIN and location.with_train:
                raise InputError(f"{file}: {key} is {entry}, which does not exist. Correct it.")
            elif split != names.TRAIN:  # Roboflow names all three, whichever it exports.
                log.warning("%s: %s is %s, which does not exist.", file, key, entry)
    found = {split: list(dict.fromkeys(images)) for split, images in found.items() if images}
    if shared := set(found.get(names.TRAIN, ())) & set(found.get(names.VAL, ())):
        log.warning("%s: %d images are in training and in validation.", file, len(shared))
    return found


def _found(entry: str, bases: list[Path]) -> Path | None:
    """Find a path that may be another machine's, or start with the ../ that Roboflow adds.

    What lies beside data.yaml comes first, so a copy of a data set reads its own files.
    """
    given = Path(entry.replace("\\", "/"))
    parts = [part for part in given.parts if part not in ("..", "/")]
    tails = [bases[0].joinpath(*parts[start:]) for start in range(len(parts))]
    # A tail without the split's folder, such as images/, would be all splits together.
    splits = {*filter(names.split_word, parts[-2:])}
    tails = [tail for start, tail in enumerate(tails) if splits <= {*parts[start:]}]
    tried = [*tails[:1], *(base / given for base in bases[::-1]), *tails[1:]]
    if given.is_absolute():
        tried = [*tails, given]
    return next((path for path in tried if os.path.exists(path)), None)  # noqa: PTH110  (Path raises for too long a name)


def _images_at(path: Path, bases: list[Path]) -> list[str]:
    if path.is_dir():
        return [str(path / name) for name, _ in walk.images_below(path)]
    lines = [line.strip() for line in read_text(path, limits.TABLE_BYTES).split("\n")]
    found = {line: _found(line, [path.parent, *bases]) for line in lines if line}
    finding.refuse_missing(path, [line for line in found if not found[line]])
    return list(map(str, found.values()))


def _all_images(location: Location) -> dict[str, list[str]]:
    root = location.folder
    splits = finding.by_folder_split(location, (name for name, _ in walk.images_below(root)))
    return {split: [str(root / name) for name in files] for split, files in splits.items()}


def _annotated(image: str, classes: list[str], has_keypoints: bool) -> Annotated:
    beside = Path(image).with_suffix(".txt")
    parts = list(beside.absolute().parts)
    at = max((at for at, part in enumerate(parts) if part.lower() == "images"), default=0)
    apart = (Path(*parts[:at], name, *parts[at + 1 :]) for name in ("labels", "Labels") if at)
    file = next((path for path in (*apart, beside) if path.is_file()), None)
    annotated = Annotated(image, file, in_fractions=True)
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
    open=open_dataset,
    clues=r"yolo|^data\.ya?ml$|^labels$|^classes\.txt$",
)
