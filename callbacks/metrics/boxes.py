"""COCO's average precision of boxes, as pycocotools computes it."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.labels import by_class
from launcher.core.arrays import Array

_FETCHES = ("boxes", "scores", "classes", "true_boxes", "labels", "is_crowd", "is_difficult")


class AveragePrecision(Metric):
    """Scores `map`, `map50`, `map75`, and `ap/CLASS` for each class that has an object.

    Boxes are (left, top, right, bottom) in the original image. A row of the class -1 is padding.

    Args:
        names: The classes.
        limit: How many of an image's best detections of each class count. None: all.
    """

    def __init__(self, names: Sequence[str], limit: int | None = None) -> None:
        super().__init__(*_FETCHES)
        self._names, self._limit = names, limit

    def measure(self, *values: Array) -> None:
        boxes, scores, classes, true_boxes, labels, is_crowd, is_difficult = values
        self.keep("detected", np.dstack([boxes, classes, scores])[classes >= 0])
        self.keep("true", np.dstack([true_boxes, labels, is_crowd, is_difficult])[labels >= 0])
        self.keep("detected_counts", (classes >= 0).sum(axis=1))
        self.keep("true_counts", (labels >= 0).sum(axis=1))

    def scores(self) -> Mapping[str, float]:
        precision = self._precision()  # [IoU 0.5 to 0.95, recall, class]; -1 without an object
        has_objects = precision[0, 0] > -1
        if not has_objects.any():
            return dict.fromkeys(("map", "map50", "map75"), 0.0)
        known = precision[..., has_objects]
        means = {"map": known.mean(), "map50": known[0].mean(), "map75": known[5].mean()}
        each = np.where(has_objects, precision.mean(axis=(0, 1)), np.nan)
        return means | by_class(self._names, {"ap": each})

    def _precision(self) -> Array:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        class Evaluation(COCOeval):
            def evaluateImg(self, image: int, label: int, *limits: object) -> object:
                # Now that the overlaps are known, a difficult object takes any number of matches.
                for entry in self._gts[image, label]:
                    entry["iscrowd"] |= entry["area"] < 0
                return super().evaluateImg(image, label, *limits)

        # pycocotools ignores an object whose area is out of range, as VOC does a difficult one.
        true = [
            entry | {"iscrowd": int(is_crowd), "area": -1 if is_difficult else 1}
            for entry, (is_crowd, is_difficult) in self._entries("true")
        ]
        detected = [
            entry | {"score": score, "area": 1} for entry, (score,) in self._entries("detected")
        ]
        counts = self.kept("detected_counts")
        images = [{"id": number} for number in range(len(counts))]
        categories = [{"id": label} for label in range(len(self._names))]
        with contextlib.redirect_stdout(io.StringIO()):  # It prints each step.
            sets = COCO(), COCO()
            for coco, annotations in zip(sets, (true, detected)):
                coco.dataset = {
                    "images": images,
                    "categories": categories,
                    "annotations": annotations,
                }
                coco.createIndex()
            evaluation = Evaluation(*sets, "bbox")
            evaluation.params.maxDets = [self._limit or int(counts.max(initial=1))]
            evaluation.params.areaRng = evaluation.params.areaRng[:1]  # all sizes
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation.eval["precision"][..., 0, 0]

    def _entries(self, name: str) -> Iterator[tuple[dict, list[float]]]:
        """Yield each kept box as COCO's format has it, with the rest of its row."""
        counts = self.kept(f"{name}_counts")
        images = np.repeat(np.arange(len(counts)), counts).tolist()
        for number, (image, row) in enumerate(zip(images, self.kept(name).tolist()), 1):
            left, top, right, bottom, label, *rest = row
            bbox = [left, top, right - left, bottom - top]
            yield {"id": number, "image_id": image, "category_id": int(label), "bbox": bbox}, rest


class BoxCounts(Metric):
    """Keeps each image's number of objects, and of detections that have at least `threshold`."""

    def __init__(self, threshold: float) -> None:
        super().__init__("labels", "scores", "classes")
        self._threshold = threshold

    def measure(self, *values: Array) -> None:
        labels, scores, classes = values
        self.keep("objects", (labels >= 0).sum(axis=1))
        self.keep("detections", ((scores >= self._threshold) & (classes >= 0)).sum(axis=1))

    def scores(self) -> Mapping[str, float]:
        return {}
