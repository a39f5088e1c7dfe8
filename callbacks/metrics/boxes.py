"""The scores of boxes: COCO's, as pycocotools computes them, and those at one threshold."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from launcher.callbacks.metrics import intervals
from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.labels import by_class
from launcher.callbacks.pictures import confusion_picture, precision_recall_picture
from launcher.core.arrays import Array

DEFAULT_THRESHOLD = 0.4  # where no validation has found a better one

_FETCHES = ("boxes", "scores", "classes", "true_boxes", "labels", "is_crowd", "is_difficult")
_SIZES = ("", "_small", "_medium", "_large")  # in the order of pycocotools' ranges of areas
_RECALLS = np.linspace(0, 1, 101)
_MATCHING_IOU = 0.5


class _Matches(NamedTuple):
    """The detections of one class, the best first, as pycocotools has matched them."""

    images: Array
    scores: Array
    is_hit: Array  # [IoU 0.5 to 0.95, detections]
    is_counted: Array  # the same; false for one that found a crowd or a difficult object
    objects: Array  # how many each image has


class AveragePrecision(Metric):
    """Scores `map` and `ar`, also by size; `map50` and `map75`; and precision, recall and F1.

    Those three count the detections of at least `threshold`, at an IoU of 0.5. `f1_threshold` is
    the threshold that gives the best F1. Each class with an object has its own figures too.

    Boxes are (left, top, right, bottom) in the original image. A row of the class -1 is padding.

    Args:
        names: The classes.
        limit: How many of an image's best detections of each class count. None: all.
        threshold: None takes each evaluation's `f1_threshold`.

    Attributes:
        threshold: The one that the latest evaluation has used.
    """

    def __init__(
        self, names: Sequence[str], limit: int | None = None, threshold: float | None = None
    ) -> None:
        super().__init__(*_FETCHES)
        self._names, self._limit, self._is_tuned = names, limit, threshold is None
        self.threshold = DEFAULT_THRESHOLD if threshold is None else threshold

    def measure(self, *values: Array) -> None:
        boxes, scores, classes, true_boxes, labels, is_crowd, is_difficult = values
        self.keep("detected", np.dstack([boxes, classes, scores])[classes >= 0])
        self.keep("true", np.dstack([true_boxes, labels, is_crowd, is_difficult])[labels >= 0])
        self.keep("detected_counts", (classes >= 0).sum(axis=1))
        self.keep("true_counts", (labels >= 0).sum(axis=1))

    def scores(self) -> Mapping[str, float]:
        evaluation = self._evaluated()
        self._matches = list(_matches_of(evaluation))
        # [IoU, recall, class, size] and [IoU, class, size]; -1 without an object
        precision, recall = (evaluation.eval[name][..., 0] for name in ("precision", "recall"))
        self._curves, has_objects = precision[0, :, :, 0].T, recall[0] > -1
        best = _best_threshold(self._matches)
        self.threshold = best if self._is_tuned else self.threshold

        scores = dict.fromkeys(("map", "map50", "map75", "ar"), 0.0)
        if has_objects.any():
            scores["map50"], scores["map75"] = precision[[0, 5]][:, :, has_objects[:, 0], 0].mean(
                (1, 2)
            )
        for size, suffix in enumerate(_SIZES):
            if (known := has_objects[:, size]).any():
                scores[f"map{suffix}"] = precision[:, :, known, size].mean()
                scores[f"ar{suffix}"] = recall[:, known, size].mean()
        counts = self._outcomes().sum(axis=2)
        scores |= {
            name: float(np.nan_to_num(x)) for name, x in _ratios(*counts.sum(axis=0)).items()
        }
        each = np.where(has_objects[:, 0], precision[..., 0].mean(axis=(0, 1)), np.nan)
        scores["f1_threshold"] = best
        return scores | by_class(self._names, {"ap": each} | _ratios(*counts.T))

    def example_values(self) -> dict[str, Array]:
        is_confident = self.kept("detected")[:, 5] >= self.threshold
        count = len(self.kept("true_counts"))
        return {
            "objects": self.kept("true_counts"),
            "detections": np.bincount(self._images("detected")[is_confident], minlength=count),
            **dict(zip(("hits", "false_alarms", "misses"), self._outcomes().sum(axis=0))),
        }

    def interval_of(self, name: str) -> intervals.Interval | None:
        if name != "map":
            return None
        known = [matches for matches in self._matches if matches.objects.any()]
        rankings = [list(_rankings(matches)) for matches in known]

        def resampled(counts: Array) -> Array:
            objects = np.array([matches.objects @ counts for matches in known])
            each = [
                np.mean([_interpolated(ranking, total, counts) for ranking in own], axis=0)
                for own, total in zip(rankings, objects)
            ]
            return np.where(objects > 0, each, 0).sum(axis=0) / (objects > 0).sum(axis=0)

        return intervals.bootstrap(resampled, len(known[0].objects)) if known else None

    def score_pictures(self) -> dict[str, Array]:
        return {
            "precision-recall": precision_recall_picture(self._curves, self._names),
            "confusion": confusion_picture(self.confusion(), [*self._names, "(background)"]),
        }

    def confusion(self) -> Array:
        """Count the pairs of a true and a detected class. The last of each is the background.

        The best detection first takes the free object that it overlaps most, of whichever class.
        """
        from pycocotools import mask

        background = len(self._names)
        matrix = np.zeros((background + 1, background + 1), int)
        by_image = (
            np.split(self.kept(name), np.cumsum(self.kept(f"{name}_counts"))[:-1])
            for name in ("true", "detected")
        )
        for true, detected in zip(*by_image):
            detected = detected[np.argsort(-detected[:, 5], kind="stable")]
            detected = detected[detected[:, 5] >= self.threshold]
            overlaps = mask.iou(_with_sizes(detected), _with_sizes(true), true[:, 5].astype("u1"))
            is_plain, labels = ~true[:, 5:].any(axis=1), true[:, 4].astype(int)
            is_free = is_plain.copy()
            overlaps = np.reshape(overlaps, (len(detected), len(true)))
            for label, row in zip(detected[:, 4].astype(int), overlaps):
                if (row[is_free] >= _MATCHING_IOU).any():
                    found = np.where(is_free, row, 0).argmax()
                    is_free[found] = False
                    matrix[labels[found], label] += 1
                elif not (row[~is_plain] >= _MATCHING_IOU).any():
                    matrix[background, label] += 1
            np.add.at(matrix[:, background], labels[is_free], 1)
        return matrix

    def _outcomes(self) -> Array:
        """Return the hits, the false alarms and the misses, as [class, 3, image]."""
        outcomes = []
        for images, scores, is_hit, is_counted, objects in self._matches:
            is_shown = is_counted[0] & (scores >= self.threshold)
            hits, false_alarms = (
                np.bincount(images[is_shown & kind], minlength=len(objects))
                for kind in (is_hit[0], ~is_hit[0])
            )
            outcomes.append([hits, false_alarms, objects - hits])
        return np.array(outcomes)

    def _evaluated(self) -> Any:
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
            entry | {"iscrowd": int(is_crowd)} | ({"area": -1} if is_difficult else {})
            for entry, (is_crowd, is_difficult) in self._entries("true")
        ]
        detected = [entry | {"score": score} for entry, (score,) in self._entries("detected")]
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
            evaluation.evaluate()
            evaluation.accumulate()
        return evaluation

    def _images(self, name: str) -> Array:
        """Return the image of each kept box."""
        counts = self.kept(f"{name}_counts")
        return np.repeat(np.arange(len(counts)), counts)

    def _entries(self, name: str) -> Iterator[tuple[dict, list[float]]]:
        """Yield each kept box as COCO's format has it, with the rest of its row."""
        rows = self.kept(name)
        columns = self._images(name).tolist(), _with_sizes(rows).tolist(), rows[:, 4:].tolist()
        for number, (image, bbox, (label, *rest)) in enumerate(zip(*columns), 1):
            entry = {"id": number, "image_id": image, "category_id": int(label), "bbox": bbox}
            yield entry | {"area": max(bbox[2] * bbox[3], 0)}, rest


def _with_sizes(rows: Array) -> Array:
    """Return the boxes at the start of `rows` as left, top, width and height."""
    return np.hstack([rows[:, :2], rows[:, 2:4] - rows[:, :2]]).astype(np.float64)


def _matches_of(evaluation: Any) -> Iterator[_Matches]:
    count = len(evaluation.params.imgIds)
    for start in range(0, len(evaluation.evalImgs), len(_SIZES) * count):
        results = [found for found in evaluation.evalImgs[start : start + count] if found]
        objects = np.zeros(count, int)
        for found in results:
            objects[found["image_id"]] = np.count_nonzero(found["gtIgnore"] == 0)
        images = np.array([found["image_id"] for found in results for _ in found["dtIds"]], int)
        scores = np.array([score for found in results for score in found["dtScores"]])
        order, none = np.argsort(-scores, kind="stable"), np.zeros((10, 0))
        is_hit, is_ignored = (
            np.hstack([none, *(found[key] for found in results)])[:, order] > 0
            for key in ("dtMatches", "dtIgnore")
        )
        yield _Matches(images[order], scores[order], is_hit, ~is_ignored, objects)


def _ratios(hits: Array, false_alarms: Array, misses: Array) -> dict[str, Array]:
    with np.errstate(invalid="ignore"):
        return {
            "precision": hits / (hits + false_alarms),
            "recall": hits / (hits + misses),
            "f1": 2 * hits / (2 * hits + false_alarms + misses),
        }


def _best_threshold(classes: Sequence[_Matches]) -> float:
    """Return the threshold of the best F1. It lies between two scores, so rounding moves none."""
    scores = np.concatenate([own.scores[own.is_counted[0]] for own in classes])
    is_hit = np.concatenate([own.is_hit[0, own.is_counted[0]] for own in classes])
    if not is_hit.any():
        return DEFAULT_THRESHOLD
    order, objects = np.argsort(-scores), sum(own.objects.sum() for own in classes)
    scores = np.append(scores[order], 0.999 * scores.min())
    f1 = 2 * np.cumsum(is_hit[order]) / (np.arange(1, len(order) + 1) + objects)
    last = np.where(np.diff(scores) < 0, f1, -1).argmax()  # Equal scores go together.
    return float(scores[last : last + 2].mean())


def _rankings(matches: _Matches) -> Iterator[intervals.Ranking]:
    """Yield a class's ranking at each IoU."""
    for is_hit, is_counted in zip(matches.is_hit, matches.is_counted):
        hits, count = is_hit[is_counted], len(matches.objects)
        yield intervals.Ranking(matches.images[is_counted], hits, np.flatnonzero(hits), count)


def _interpolated(ranking: intervals.Ranking, objects: Array, counts: Array) -> Array:
    """Return COCO's average precision of each resample, which has this many objects."""
    hits, precision = ranking.hits_and_precision(counts)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    reached = np.searchsorted(_RECALLS, hits / objects, "right")
    return (np.diff(reached, axis=0, prepend=0) * best_from_here).sum(axis=0) / len(_RECALLS)
