"""The `idx` format: MNIST's files, plain or gzipped."""

import re
import string
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core.errors import InputError
from launcher.core.paths import as_path
from launcher.dataflows.datasets import split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats.arrays import Pair, from_arrays
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import LABEL
from launcher.dataflows.formats.arrays import read_idx

_IMAGE_FILE = re.compile(r"(?i)(.*)images([-._]idx)[34]([-._]ubyte(?:\.gz)?)")


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, an IDX file of images."""
    return bool(_image_files(location)) and not location.prefers_image_folders


def open_splits(location: Location) -> DatasetSplits:
    """Read the location's IDX files into memory."""
    return open_idx(_image_files(location), location.dataset)


def open_idx(image_files: list[Path], dataset: DatasetSettings | None = None) -> DatasetSplits:
    """Read IDX image files, each with the label file of the same name if there is one."""
    by_stem = {path.name.lower().removesuffix(".gz"): path for path in reversed(image_files)}
    pairs, folder = {}, image_files[0].parent
    for name, path in by_stem.items():
        split = split_names.resolve_split_names({name: split_names.split_word(name)}).get(
            name, "train"
        )
        if split in pairs:
            raise InputError(
                f"{folder}: holds the IDX files of several data sets. Give each a folder."
            )
        pairs[split] = _read_pair(path)
    if not all(name.startswith("emnist") for name in by_stem):
        return from_arrays("IDX files", str(folder), pairs, dataset)
    # EMNIST's images are stored column by column, and its letters count from 1.
    first = int(all("letters" in name for name in by_stem))
    for split, (images, labels) in pairs.items():
        pairs[split] = images.swapaxes(1, 2), None if labels is None else labels.astype(int) - first
    data = from_arrays("EMNIST's IDX files", str(folder), pairs, dataset)
    return data.relabelled(string.ascii_lowercase) if first and data.class_names else data


def _image_files(location: Location) -> list[Path]:
    return [file for file in location.files if _IMAGE_FILE.fullmatch(file.name)]


def _read_pair(images: Path) -> Pair:
    wanted = _IMAGE_FILE.sub(r"\1labels\g<2>1\3", images.name).lower().removesuffix(".gz")
    labels = walk.named(
        [as_path(entry.path) for entry in walk.entries(images.parent)], (wanted, f"{wanted}.gz")
    )
    return read_idx(images), read_idx(labels) if labels else None


FORMAT = DatasetFormat(
    name="idx",
    target=LABEL,
    expects="files named like train-images-idx3-ubyte",
    detect=detect,
    open=open_splits,
    clues="ubyte",
)
