"""Detections as a table, and in the results format of COCO's evaluation."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from launcher.config.schema import BoxDataset
from launcher.core.arrays import Array
from launcher.core.console import quietly
from launcher.core.errors import InputError
from launcher.dataflows.datasets.box_formats import coco
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.sources.box_sources import CocoIds


class Detections(NamedTuple):
    """What was found in one image, the best first. The boxes are in its pixels."""

    boxes: Array
    scores: Array
    classes: Array

    @classmethod
    def first_of(cls, served: Mapping[str, Array]) -> "Detections":
        """Return those of the first image of a served batch."""
        return cls(*(served[name][0] for name in cls._fields))

    def above(self, score: float) -> "Detections":
        """Return those that have at least this score, without padding."""
        wanted = (self.scores >= score) & (self.classes >= 0)
        return Detections(*(column[wanted] for column in self))


def detections_table(
    files: Sequence[str], found: Sequence[Detections], names: Sequence[str]
) -> list[list]:
    """Return a header, and a row for each detection."""
    rows: list[list] = [["file", "class", "score", "left", "top", "right", "bottom"]]
    for file, detections in zip(files, found):
        for box, score, label in zip(*(column.tolist() for column in detections)):
            rows.append([file, names[label], round(score, 4), *(round(edge, 2) for edge in box)])
    return rows


def coco_results(
    files: Sequence[str], found: Sequence[Detections], names: Sequence[str], dataset: BoxDataset
) -> list[dict[str, Any]]:
    """Return an entry for each detection, as pycocotools' loadRes takes them."""
    ids = _ids_in_the_data(files, dataset) or [CocoIds(number, {}) for number in _numbers(files)]
    own = dataset.category_ids or range(1, len(names) + 1)
    return [
        {
            "image_id": image_id,
            "category_id": _category_id(names[label], own[label], categories),
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
            "file_name": file,
        }
        for file, (image_id, categories), detections in zip(files, ids, found)
        for (left, top, right, bottom), score, label in zip(*(each.tolist() for each in detections))
    ]


def _category_id(name: str, own: int, categories: Mapping[str, int]) -> int:
    """Return a class's id in the image's file. A class that it lacks gets a free id."""
    if name in categories:
        return categories[name]
    return own + max(categories.values()) + 1 if own in categories.values() else own


def _ids_in_the_data(files: Sequence[str], dataset: BoxDataset) -> list[CocoIds] | None:
    """Return the ids that the run's COCO data has, if it has all of these files."""
    if not dataset.path:
        return None
    root = dataset.path.resolve().parents[1] if dataset.path.is_file() else dataset.path.resolve()
    if not all(Path(file).parent.resolve().is_relative_to(root) for file in files):
        return None
    wanted = list(map(os.path.realpath, files))
    for with_train in (False, True):  # The training split takes far longer to read.
        with contextlib.suppress(InputError), quietly():
            location = Location(
                dataset.path.absolute(),
                False,
                with_train,
                dataset=dataset.replace(accept_missing=True),
            )
            ids = {
                os.path.realpath(each.image): CocoIds(each.id, each.category_ids or {})
                for images in coco.read_splits(location)[0].values()
                for each in images
            }
            if ids.keys() >= set(wanted):
                return [ids[path] for path in wanted]
    return None


def _numbers(files: Sequence[str]) -> list[int]:
    """Return the number that each file's name ends in if those differ, or else count from 1."""
    found = (re.search("[0-9]{1,15}$", Path(file).stem) for file in files)
    numbers = [int(match[0]) for match in found if match]
    return numbers if len(set(numbers)) == len(files) else list(range(1, len(files) + 1))
