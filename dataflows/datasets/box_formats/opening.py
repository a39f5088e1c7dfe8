"""Opens a path in the format of boxes that fits it."""

import dataclasses
import os
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core.errors import InputError
from launcher.dataflows.datasets import registry
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.files.survey import survey
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.mask_formats import oxford_pets
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.splitting.published import with_columns
from launcher.dataflows.targets import BOXES


@walk.remembering()
def open_boxes(path: Path, with_train: bool, dataset: DatasetSettings) -> DatasetSplits:
    """Open images that have boxes.

    Args:
        path: The data's folder, a JSON file of COCO's, or YOLO's data.yaml.
        with_train: False if a training split beside a validation split need not be read.
        dataset: The config's `dataset` section, of which the path is not looked at.

    Returns:
        The splits as they are published. The image source of each is a `BoxSource`.
    """
    formats = registry.candidates(BOXES, dataset.format)
    if not path.exists():
        raise InputError(
            f"dataset.path: {path} does not exist. Give the data's folder or file with --data."
        )
    whole = Path(os.path.abspath(path))  # noqa: PTH100  (without .. and with its links)
    location = Location(whole, not dataset.format, with_train, dataset=dataset)
    found = next((entry for entry in formats if entry.detect(location)), None)
    if not found:
        raise InputError(f"{path}: holds no images with boxes.{survey(path, formats)}")
    data = dataclasses.replace(found.open(location), format=found.name)
    if dataset.group_column:
        data = with_columns(data, location, location.sheets)
    unused = location.ledger.unused(location.path, with_folders=True) if with_train else {}
    return dataclasses.replace(data.with_validation(), unused=unused)


@walk.remembering()
def is_for_boxes(path: Path, format_name: str | None) -> bool:
    """Return whether data has boxes, and is not a set that is known for its masks or labels."""
    formats = registry.formats_named(format_name) if format_name else registry.FORMATS
    if all(entry.target is BOXES for entry in formats):
        return True
    of_boxes: list[DatasetFormat] = [entry for entry in formats if entry.target is BOXES]
    location = Location(path)
    if not (path.exists() and any(entry.detect(location) for entry in of_boxes)):
        return False
    return not (path.is_dir() and (oxford_pets.detect(location) or _has_other_targets(path)))


def _has_other_targets(folder: Path, depth: int = 2) -> bool:
    folders = walk.subfolders(folder)
    if walk.named(folders, ("segmentationclass", "segmentationobject", "masks", "ilsvrc")):
        return True
    inner = (each for each in folders if each.name.lower().startswith(("voc", "train")))
    is_imagenet = (folder / "Annotations" / "CLS-LOC").is_dir()
    return is_imagenet or (depth > 0 and any(_has_other_targets(each, depth - 1) for each in inner))
