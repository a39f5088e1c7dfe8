"""Reads the labels of a flat ILSVRC12 validation folder: the devkit's, Caffe's or Kaggle's."""

import contextlib
import dataclasses
import io
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from launcher.core import limits
from launcher.core.errors import InputError, listing
from launcher.core.files import decode_text, read_first_lines, read_text
from launcher.core.paths import as_path
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.tables.parsing import read_table
from launcher.dataflows.datasets.wnids import all_wnids

LABEL_FILE = re.compile(
    r"(?i).*devkit.*|meta\.mat|loc_.*"
    r"|(val|synsets|synset_words|ilsvrc2012_validation_ground_truth)\.txt"
)

_KAGGLE = Path("ILSVRC/Data/CLS-LOC")
_GROUND_TRUTH = "ilsvrc2012_validation_ground_truth.txt"
_DEVKIT_FILE_BYTES = 1 << 24
_WNID = re.compile(r"n[0-9]{8}")
_GAP = r"""[\s,;|"']"""
_CAFFE_LINE = re.compile(
    rf"{_GAP}*+(.+?\.[A-Za-z]{{3,4}}|[^\s,;|\"']+){_GAP}++([0-9]{{1,9}})(?:\.0+)?{_GAP}*+"
)
_DEVKIT_LINE = re.compile(rf"{_GAP}*+([0-9]{{1,9}})(?:\.0+)?{_GAP}*+")

Labels = dict[str, str]  # the wnid, by the image's lower-case name without folder or extension


def skip_kaggle_folders(path: Path) -> Path:
    """Return Kaggle's `ILSVRC/Data/CLS-LOC` if `path` is above it, or else `path` itself."""
    for skipped in range(len(_KAGGLE.parts)):
        inner = path.joinpath(*_KAGGLE.parts[skipped:])
        if inner.is_dir():
            return skip_kaggle_folders(inner)
    return path


def has_caffes_lists(folder: Path) -> bool:
    """Return whether the val.txt and train.txt in a folder are ImageNet's, and not the user's."""

    def start(name: str) -> str:
        with contextlib.suppress(InputError):
            return read_first_lines(folder / name, 4096).lower()
        return ""

    if _WNID.search(start("synsets.txt") + start("synset_words.txt")):
        return True
    train = start("train.txt")
    return "ilsvrc2012_val" in start("val.txt") and (not train or train.startswith("n01440764/"))


def attach_labels(image_source: FileSource, folder: Path) -> tuple[FileSource, str]:
    """Label unlabelled images from a label file in `folder` or, for validation images, above it.

    Returns:
        The images, and a description of the label file, which is empty if none was used.
    """
    if image_source.classes:
        return image_source, ""
    searched = [folder]
    is_val_image = image_source.name(0).lower().startswith("ilsvrc2012_val")
    if is_val_image or split_names.split_word(folder.name) in (split_names.VAL, split_names.TEST):
        parents = folder.absolute().parents
        searched += parents[: 4 if folder.absolute().parent.name == _KAGGLE.name else 1]
    elif not any("synset" in entry.name.lower() for entry in walk.entries(folder)):
        return image_source, ""
    found = find_labels(searched, is_val_image)
    if not found:
        return image_source, ""
    description, labels = found
    return with_labels(image_source, description, labels), description


def find_labels(folders: list[Path], any_val_txt: bool) -> tuple[str, Labels] | None:
    """Return the description and the labels of the first label file in `folders`, if any."""
    for folder in folders:
        paths = [
            as_path(entry.path)
            for entry in walk.entries(folder)
            if not entry.name.lower().endswith(".jpeg")
        ]
        if kaggle := walk.named(paths, ("loc_val_solution.csv",)):
            return f"Kaggle's {kaggle.name}", read_kaggle(kaggle)
        devkits = [
            path
            for path in paths
            if "devkit" in path.name.lower() and "t3" not in path.name.lower()
        ]
        if devkits or walk.named(paths, (_GROUND_TRUTH,)):
            return "the devkit's ground truth", read_devkit(devkits[0] if devkits else folder)
        if (caffe := walk.named(paths, ("val.txt",))) and (any_val_txt or has_caffes_lists(folder)):
            return f"Caffe's {caffe.name}", read_caffe(
                caffe, walk.named(paths, ("synsets.txt", "synset_words.txt"))
            )
    return None


def with_labels(image_source: FileSource, description: str, labels: Labels) -> FileSource:
    """Return the images with their labels. An image without one raises `InputError`."""
    found = [labels.get(_stem(image_source.name(row))) for row in range(len(image_source))]
    if missing := [image_source.name(row) for row, wnid in enumerate(found) if wnid is None]:
        raise InputError(
            f"{image_source.root}: {description} has no label for these. Remove or rename "
            f"them:{listing(missing)}"
        )
    classes, indices = np.unique(np.array(found), return_inverse=True)
    return dataclasses.replace(
        image_source, classes=classes.tolist(), labels=indices.astype(np.int32)
    )


def read_kaggle(path: Path) -> Labels:
    """Return the labels in Kaggle's LOC_val_solution.csv."""
    labels: Labels = {}
    columns = {"image": ("imageid",), "wnid": ("predictionstring",)}
    for line, cells in read_table(read_text(path, limits.TABLE_BYTES), str(path), columns):
        if not (wnid := _WNID.match(cells["wnid"].lower())):
            raise InputError(
                f"{path}, line {line}: should start with a wnid such as n01440764: "
                f"{cells['wnid'][:40]!r}."
            )
        _record(labels, cells["image"], wnid[0], f"{path}, line {line}")
    return labels


def read_caffe(path: Path, synsets: Path | None) -> Labels:
    """Return the labels in Caffe's val.txt. Without `synsets`, they index the sorted wnids."""
    wnids = (
        _WNID.findall(read_text(synsets, limits.TABLE_BYTES).lower()) if synsets else all_wnids()
    )
    if len(set(wnids)) != len(wnids):
        raise InputError(
            f"{synsets}: names a wnid twice. It should list each class once, in the order of the "
            "labels."
        )
    labels: Labels = {}
    for line, match in _rows(
        read_text(path, limits.TABLE_BYTES), str(path), _CAFFE_LINE, "a file and its label"
    ):
        if int(match[2]) >= len(wnids):
            raise InputError(
                f"{path}, line {line}: the label {match[2]} is not among the {len(wnids)} "
                "synsets, from 0."
            )
        _record(labels, match[1], wnids[int(match[2])], f"{path}, line {line}")
    return labels


def read_devkit(path: Path) -> Labels:
    """Read the devkit's labels. Line n has image n's class id, and `meta.mat` has its wnid."""
    import scipy.io

    files = dict(_devkit_files(path))
    if missing := {_GROUND_TRUTH, "meta.mat"} - set(files):
        raise InputError(
            f"{path}: lacks the devkit's {missing.pop()}. The ground truth means nothing without "
            "meta.mat."
        )
    try:
        synsets = scipy.io.loadmat(io.BytesIO(files["meta.mat"]), squeeze_me=True)["synsets"]
        wnids = {
            int(number): str(wnid)
            for number, wnid in zip(synsets["ILSVRC2012_ID"], synsets["WNID"])
        }
    except Exception as error:  # SciPy raises all kinds on damaged files
        raise InputError(
            f"{path}: meta.mat is not that of the ILSVRC2012 devkit ({error}). Download it again."
        ) from error
    name = f"{path}: {_GROUND_TRUTH}"
    labels: Labels = {}
    for line, match in _rows(
        decode_text(files[_GROUND_TRUTH], name), name, _DEVKIT_LINE, "one class id"
    ):
        if int(match[1]) not in wnids or int(match[1]) > 1000:
            raise InputError(f"{name}, line {line}: {match[1]} is not a class id from 1 to 1000.")
        labels[f"ilsvrc2012_val_{len(labels) + 1:08d}"] = wnids[int(match[1])]
    return labels


def _devkit_files(path: Path) -> Iterator[tuple[str, bytes]]:
    wanted = (_GROUND_TRUTH, "meta.mat")
    try:
        if path.is_dir():
            for folder in (path, path / "data", path / path.name / "data"):
                for entry in walk.entries(folder) if folder.is_dir() else ():
                    if entry.name.lower() in wanted:
                        with as_path(entry.path).open("rb") as loose:
                            yield entry.name.lower(), loose.read(_DEVKIT_FILE_BYTES)
            return
        with path.open("rb") as packed, tarfile.open(fileobj=packed) as archive:
            for member in archive:
                if (name := Path(member.name).name.lower()) in wanted and (
                    file := archive.extractfile(member)
                ):
                    yield name, file.read(_DEVKIT_FILE_BYTES)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read as the ILSVRC2012 devkit ({error}). Download it again."
        ) from error


def _rows(
    text: str, name: str, pattern: re.Pattern[str], expected: str
) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the matching lines with their numbers, skipping a title and empty lines."""
    started = False
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) < 4096 and not line.startswith("#") and (match := pattern.fullmatch(line)):
            started = True
            yield number, match
        elif started and not line.startswith("#") and re.sub(_GAP, "", line):
            raise InputError(f"{name}, line {number}: should be {expected}, but is {line[:60]!r}.")
    if not started:
        raise InputError(f"{name}: no line is {expected}. Is it the right file?")


def _record(labels: Labels, image: str, wnid: str, where: str) -> None:
    if labels.setdefault(_stem(image), wnid) != wnid:
        raise InputError(f"{where}: gives {image} a second, different label. Keep one.")


def _stem(name: str) -> str:
    return re.sub(
        r"\.[a-z]{3,4}$", "", walk.normalize_nfc(name).replace("\\", "/").rpartition("/")[2].lower()
    )
