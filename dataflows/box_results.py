"""Detections as a table, as the results that COCO's evaluation takes, and as a COCO data set."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from pycocotools import mask as coco_mask

from launcher.config.schema import BoxDataset
from launcher.core.arrays import Array
from launcher.core.console import quietly
from launcher.core.errors import InputError
from launcher.core.paths import as_path, in_bucket
from launcher.dataflows.datasets.box_formats import coco
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.sources.box_sources import CocoIds
from launcher.dataflows.examples import Boxes, mask_column
from launcher.dataflows.instance_masks import Probabilities, Size, affine


class Detections(NamedTuple):
    """What was found in one image, the best first, in its pixels.

    `masks` are `InstanceMask`s, and `keypoints` have rows of x, y and a confidence.
    """

    boxes: Array
    scores: Array
    classes: Array
    masks: Array | None = None
    keypoints: Array | None = None

    @classmethod
    def of(cls, served: Mapping[str, Array], row: int = 0, factors: Any = (1.0,) * 4) -> Self:
        """Return those of one image of a batch, before a resize by a box's four `factors`."""
        is_real, factors = served["classes"][row] >= 0, np.asarray(factors, float)
        own = {name: x[row][is_real] for name, x in served.items() if np.ndim(x) > 1}
        masks = keypoints = None
        if "masks" in own:
            masks = mask_column(map(Probabilities.over, own["masks"], own["mask_boxes"] / factors))
        if "keypoints" in own:
            keypoints = own["keypoints"] / np.array([*factors[:2], 1])
        return cls(own["boxes"] / factors, own["scores"], own["classes"], masks, keypoints)

    def above(self, score: float) -> "Detections":
        """Return those that have at least this score."""
        return self.take(self.scores >= score)

    def take(self, which: Array) -> "Detections":
        """Return some of them."""
        return Detections._make(None if each is None else each[which] for each in self)

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> Self:
        """Return those of all `parts`, of which there is at least one."""
        return cls._make(None if each[0] is None else np.concatenate(each) for each in zip(*parts))

    def shifted(self, x: int, y: int) -> "Detections":
        """Return them in a larger image, in which theirs has its corner at x and y."""
        masks, keypoints, matrix = self.masks, self.keypoints, affine(shift=(x, y))
        return self._replace(
            boxes=self.boxes + np.array([x, y, x, y]),
            masks=None if masks is None else mask_column(mask.moved(matrix) for mask in masks),
            keypoints=None if keypoints is None else keypoints + np.array([x, y, 0]),
        )

    def stored(self) -> dict[str, Array]:
        """Return them as plain arrays, and no arrays for no detections."""
        arrays = {
            key: each for key, each in self._asdict().items() if each is not None and len(each)
        }
        if (masks := arrays.pop("masks", None)) is not None:
            arrays["grids"] = np.stack([mask.grid for mask in masks])
            arrays["matrices"] = np.stack([mask.matrix for mask in masks])
        return arrays

    @classmethod
    def restored(cls, arrays: Mapping[str, Array]) -> Self:
        """Undo `stored`."""
        if "boxes" not in arrays:
            return cls(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
        pairs = zip(arrays.get("grids", ()), arrays.get("matrices", ()))
        masks = mask_column(Probabilities(grid, matrix=matrix) for grid, matrix in pairs)
        columns = {key: arrays[key] for key in cls._fields if key in arrays}
        return cls(**columns, masks=masks if len(masks) else None)

    def results(self, size: Size) -> list["Result"]:
        """Return each as plain values, in an image of this size. They take little memory."""
        none = [None] * len(self.scores)
        rles = none if self.masks is None else [_as_text(mask.rle(size)) for mask in self.masks]
        keypoints = none if self.keypoints is None else self.keypoints.tolist()
        return list(map(Result, *(each.tolist() for each in self[:3]), rles, keypoints))


class Result(NamedTuple):
    """One detection, in values that JSON can hold."""

    box: list[float]
    score: float
    label: int
    rle: dict[str, Any] | None
    keypoints: list[list[float]] | None


def detections_table(
    found: Iterable[tuple[str, Result]], names: Sequence[str], more: Sequence[str]
) -> Iterator[list]:
    """Yield a header, and a row for each detection in a file.

    `more` are the titles of a mask's area, or of each keypoint's x, y and confidence.
    """
    yield ["file", "class", "score", "left", "top", "right", "bottom", *more]
    for file, (box, score, label, rle, keypoints) in found:
        row = [file, names[label], round(score, 4), *(round(edge, 2) for edge in box)]
        row += [int(coco_mask.area(rle))] if rle else []
        yield row + np.round(keypoints or [], 2).ravel().tolist()


def coco_results(
    files: Sequence[str],
    found: Iterable[Sequence[Result]],
    names: Sequence[str],
    dataset: BoxDataset,
    target: Boxes,
) -> Iterator[dict[str, Any]]:
    """Yield an entry for each detection, as pycocotools' loadRes takes them."""
    ids = _ids_in_the_data(files, dataset, target)
    ids = ids or [CocoIds(number, {}) for number in _numbers(files)]
    own = dataset.category_ids or range(1, len(names) + 1)
    return (
        {
            "image_id": image_id,
            "category_id": _category_id(names[label], own[label], categories),
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
            "file_name": file,
            **({"segmentation": rle} if rle else {}),
            **({} if keypoints is None else {"keypoints": np.ravel(keypoints).tolist()}),
        }
        for file, (image_id, categories), results in zip(files, ids, found)
        for (left, top, right, bottom), score, label, rle, keypoints in results
    )


def coco_data_set(
    images: Iterable[tuple[str, Size]],
    found: Iterable[Sequence[Result]],
    categories: Sequence[dict[str, Any]],
    model: dict[str, Any],
) -> dict[str, Any]:
    """Return COCO's JSON of a data set whose labels are detections, for `stream_json`.

    Args:
        images: The file name and the size of each image.
        found: The detections in each.
        categories: The entry of each class, without its id.
        model: What made the detections, for `info`.
    """
    return {
        "info": {
            "description": "Model-labelled: no person has checked it.",
            coco.LABELLED_BY: model,
        },
        "licenses": [],
        "categories": [{"id": at} | entry for at, entry in enumerate(categories, 1)],
        "images": (
            {"id": at, "file_name": name, "height": height, "width": width}
            for at, (name, (height, width)) in enumerate(images, 1)
        ),
        "annotations": _annotations(found),
    }


def _annotations(found: Iterable[Sequence[Result]]) -> Iterator[dict[str, Any]]:
    ids = itertools.count(1)
    for image_id, results in enumerate(found, 1):
        for (left, top, right, bottom), score, label, rle, keypoints in results:
            box = [round(x, 2) for x in (left, top, right - left, bottom - top)]
            if min(box[2:]) <= 0 or (rle and not coco_mask.area(rle)):
                continue
            entry: dict[str, Any] = {"id": next(ids), "image_id": image_id}
            entry["category_id"] = label + 1
            area = float(coco_mask.area(rle) if rle else round(box[2] * box[3], 2))
            entry |= {"bbox": box, "area": area, "iscrowd": 0, "score": round(score, 4)}
            entry["segmentation"] = rle or []
            if keypoints is not None:
                rows = [
                    [x, y, 2] if sure >= 0.5 else [0] * 3
                    for x, y, sure in np.round(keypoints, 2).tolist()
                ]
                entry["keypoints"] = [value for row in rows for value in row]
                entry["num_keypoints"] = sum(row[2] > 0 for row in rows)
            yield entry


def _as_text(rle: dict[str, Any]) -> dict[str, Any]:
    return rle | {"counts": rle["counts"].decode()}


def _category_id(name: str, own: int, categories: Mapping[str, int]) -> int:
    """Return a class's id in the image's file. A class that it lacks gets a free id."""
    if name in categories:
        return categories[name]
    return own + max(categories.values()) + 1 if own in categories.values() else own


def _ids_in_the_data(
    files: Sequence[str], dataset: BoxDataset, target: Boxes
) -> list[CocoIds] | None:
    """Return the ids that the run's COCO data has, if it has all of these files."""
    if not dataset.path:
        return None
    if any(in_bucket(file) != in_bucket(dataset.path) for file in files):
        return None
    root = (
        dataset.path.resolve().parent.parent if dataset.path.is_file() else dataset.path.resolve()
    )
    if not all(as_path(file).parent.resolve().is_relative_to(root) for file in files):
        return None
    wanted = [as_path(file).resolve() for file in files]
    for with_train in (False, True):  # The training split takes far longer to read.
        with contextlib.suppress(InputError), quietly():
            location = Location(
                dataset.path.absolute(),
                False,
                with_train,
                dataset=dataset.replace(accept_missing=True),
                objects=target,
            )
            ids = {
                as_path(each.image).resolve(): CocoIds(each.id, each.category_ids or {})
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
