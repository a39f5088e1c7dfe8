"""Opens a path in the format of boxes that fits it."""

import dataclasses
import os
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core.errors import InputError
from launcher.dataflows.datasets import registry
from launcher.dataflows.datasets.box_formats import coco, finding, pascal_voc, yolo
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.files.survey import survey
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.splitting import names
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
    """Return whether data has boxes, and neither masks nor a folder for each class."""
    formats = registry.formats_named(format_name) if format_name else registry.FORMATS
    if all(entry.target is BOXES for entry in formats):
        return True
    if not path.exists() or all(entry.target is not BOXES for entry in formats):
        return False
    location = Location(path.absolute())
    if not any(module.shows_boxes(location) for module in (yolo, coco, pascal_voc)):
        return False
    return not (path.is_dir() and (location.has_class_folders or _has_masks(path)))


def _has_masks(root: Path) -> bool:
    """Return whether a folder near the top is named for masks or annotations, and has images."""
    for folder in finding.folders_near(root):
        for inner in walk.subfolders(folder):
            is_named = names.names_masks(inner.name) or inner.name.lower().startswith(
                "segmentation"
            )
            if is_named and next(walk.images_below(inner), None):
                return True
    return any((folder / "CLS-LOC").is_dir() for folder in finding.folders_near(root))  # ILSVRC12
