"""COCO's average precision, of boxes, masks or keypoints, as pycocotools computes it.

Each image is matched as it comes, and only the outcome is kept. So no mask stays in memory, and
hosts share the work.
"""

import contextlib
import copy
import io
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from launcher.callbacks.metrics import intervals
from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.labels import by_class
from launcher.core.arrays import Array

Entry = dict[str, Any]  # an annotation or a result in COCO's format, without its ids

_RECALLS = np.linspace(0, 1, 101)
_LEVELS = 10  # of IoU or OKS, from 0.5 to 0.95
_NO_LIMIT = 1 << 40


class Matches(NamedTuple):
    """The detections of one class, the best first, as pycocotools has matched them."""

    images: Array
    scores: Array
    is_hit: Array  # [level, detections]
    is_counted: Array  # the same; false for one that found a crowd or a difficult object
    objects: Array  # how many each image has


class _Evaluation(COCOeval):
    def evaluateImg(
        self, image: int, label: int, areas: Sequence[float], limit: int
    ) -> tuple[Array, Array, int]:
        """Return the detections' scores, their outcomes, and the number of objects that count.

        The outcomes, of [detection, 2, level], say whether it is matched and whether it is ignored.
        """
        key = image, label
        true, ranked = self._gts[key], sorted(self._dts[key], key=lambda x: -x["score"])[:limit]
        # Now that the overlaps are known, a difficult object takes any number of matches.
        for entry in true:
            if entry["is_difficult"]:
                entry["iscrowd"] = entry["ignore"] = 1
        scores, own = (np.array([entry[name] for entry in ranked]) for name in ("score", "area"))
        outcomes = np.zeros((len(ranked), 2, _LEVELS), bool)
        outcomes[(own < areas[0]) | (own > areas[1]), 1] = True
        if not true:
            return scores, outcomes, 0
        # pycocotools matches in a slow loop, so it gets only detections that are near an object.
        overlaps, part = np.reshape(self.ious[key], (len(ranked), len(true))), copy.copy(self)
        near = np.flatnonzero((overlaps >= self.params.iouThrs[0]).any(axis=1))
        part._dts, part.ious = {key: [ranked[at] for at in near]}, {key: overlaps[near]}
        found = COCOeval.evaluateImg(part, image, label, areas, limit)
        outcomes[near] = np.dstack([found["dtMatches"], found["dtIgnore"]]).transpose(1, 2, 0)
        return scores, outcomes, sum(found["gtIgnore"] == 0)


class CocoScores(Metric):
    """The base of the scores `map`, `map50`, `map75`, `ar` and `ap/CLASS`, each after `prefix`.

    A subclass's `measure` calls `match` for each image.

    Args:
        names: The classes.
        limit: How many of an image's best detections of each class count. None: all.
        *fetches: As for `Metric`.

    Attributes:
        image_ids: Those of the images, if they have any. pycocotools ranks equal scores by them.
        matches: After `scores`, those of each class.
        curves: After `scores`, each class's precision at 101 recalls, at a level of 0.5.
    """

    kind: ClassVar[str]  # pycocotools' iouType
    prefix: ClassVar[str] = ""
    # The range of areas of each suffix of `map` and `ar`.
    sizes: ClassVar[dict[str, list[float]]] = {"": [0, np.inf]}

    def __init__(self, names: Sequence[str], limit: int | None, *fetches: str) -> None:
        super().__init__(*fetches)
        self.names, self._limit = names, limit or _NO_LIMIT
        self.image_ids: Sequence[int | str] = ()

    def match(self, true: list[Entry], detected: list[Entry], **params: Any) -> None:
        """Match one image's entries. Each true one says whether it `is_difficult`."""
        labels = sorted({entry["category_id"] for entry in true + detected})
        with contextlib.redirect_stdout(io.StringIO()):  # It prints each step.
            evaluation = self._evaluation(labels, self._limit, _indexed(true), _indexed(detected))
            vars(evaluation.params).update(params)
            evaluation.evaluate()
        sizes = len(self.sizes)
        found, objects = [np.zeros((0, 2))], [np.zeros((0, 1 + sizes), np.int32)]
        outcomes = [np.zeros((0, sizes, 2, _LEVELS), bool)]
        for at, label in enumerate(labels):
            scores, by_size, counts = zip(*evaluation.evalImgs[at * sizes : (at + 1) * sizes])
            found.append(np.insert(np.c_[scores[0]], 0, label, axis=1))
            objects.append(np.array([[label, *counts]]))
            outcomes.append(np.stack(by_size, axis=1))
        self.keep("outcomes", np.concatenate(outcomes))
        self.keep_image("found", np.concatenate(found))
        self.keep_image("objects", np.concatenate(objects))

    def keep_image(self, name: str, rows: Array) -> None:
        """Keep the rows of the next image."""
        self.keep(name, rows)
        self.keep(f"{name}_counts", np.array([len(rows)]))

    def images_of(self, name: str) -> Array:
        """Return the image of each row that `keep_image` has kept."""
        counts = self.kept(f"{name}_counts")
        return np.repeat(np.arange(len(counts)), counts)

    def scores(self) -> dict[str, float]:
        evaluation = self._accumulated()
        # [level, recall, class, size] and [level, class, size]; -1 without an object
        precision, recall = (evaluation.eval[name][..., 0] for name in ("precision", "recall"))
        self.curves, has_objects = precision[0, :, :, 0].T, recall[0] > -1
        scores = dict.fromkeys(("map", "map50", "map75", "ar"), 0.0)
        if (known := has_objects[:, 0]).any():
            scores["map50"], scores["map75"] = precision[[0, 5]][:, :, known, 0].mean((1, 2))
        for size, suffix in enumerate(self.sizes):
            if (known := has_objects[:, size]).any():
                scores[f"map{suffix}"] = precision[:, :, known, size].mean()
                scores[f"ar{suffix}"] = recall[:, known, size].mean()
        each = np.where(has_objects[:, 0], precision[..., 0].mean(axis=(0, 1)), np.nan)
        scores |= by_class(self.names, {"ap": each})
        return {self.prefix + name: value for name, value in scores.items()}

    def interval_of(self, name: str) -> intervals.Interval | None:
        if name != f"{self.prefix}map":
            return None
        known = [matches for matches in self.matches if matches.objects.any()]
        rankings = [list(_rankings(matches)) for matches in known]

        def resampled(counts: Array) -> Array:
            objects = np.array([matches.objects @ counts for matches in known])
            each = [
                np.mean([_interpolated(ranking, total, counts) for ranking in own], axis=0)
                for own, total in zip(rankings, objects)
            ]
            return np.where(objects > 0, each, 0).sum(axis=0) / (objects > 0).sum(axis=0)

        return intervals.bootstrap(resampled, len(known[0].objects)) if known else None

    def outcomes(self, threshold: float, level: int = 0) -> Array:
        """After `scores`, return the hits, the false alarms and the misses: [class, 3, image]."""
        outcomes = []
        for images, scores, is_hit, is_counted, objects in self.matches:
            is_shown = is_counted[level] & (scores >= threshold)
            hits, false_alarms = (
                np.bincount(images[is_shown & kind], minlength=len(objects))
                for kind in (is_hit[level], ~is_hit[level])
            )
            outcomes.append([hits, false_alarms, objects - hits])
        return np.array(outcomes)

    def mean_misses(self, threshold: float) -> Array:
        """After `scores`, return each image's misses, averaged over the levels."""
        return np.mean([self.outcomes(threshold, at)[:, 2].sum(0) for at in range(_LEVELS)], 0)

    def _evaluation(self, labels: Sequence[int], limit: int, *sets: COCO) -> COCOeval:
        evaluation = _Evaluation(*sets, iouType=self.kind)
        params = evaluation.params
        params.imgIds, params.catIds, params.maxDets = [0], list(labels), [limit]
        params.areaRng = list(self.sizes.values())
        return evaluation

    def _accumulated(self) -> COCOeval:
        """Give pycocotools the outcomes of all images, in their order, as those of one."""
        evaluation = self._evaluation(range(len(self.names)), _NO_LIMIT)
        evaluation._paramsEval, evaluation.evalImgs, self.matches = evaluation.params, [], []
        (labels, scores), images = self.kept("found").T, self.images_of("found")
        objects, outcomes = self.kept("objects"), self.kept("outcomes")
        homes, count = self.images_of("objects"), len(self.kept("found_counts"))
        ids = np.array(self.image_ids or range(count))[images]
        for label in range(len(self.names)):
            own, is_own = np.flatnonzero(labels == label), objects[:, 0] == label
            own = own[np.lexsort([ids[own], -scores[own]])]
            by_size = np.moveaxis(outcomes[own], 0, 3)
            evaluation.evalImgs += (
                {"dtScores": scores[own], "dtMatches": is_hit, "dtIgnore": is_ignored}
                | {"gtIgnore": np.zeros(total)}
                for (is_hit, is_ignored), total in zip(by_size, objects[is_own, 1:].sum(axis=0))
            )
            each = np.bincount(homes[is_own], objects[is_own, 1], count).astype(int)
            self.matches.append(
                Matches(images[own], scores[own], by_size[0, 0], ~by_size[0, 1], each)
            )
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation.accumulate()
        return evaluation


def with_sizes(boxes: Array) -> Array:
    """Return the boxes at the start of some rows as left, top, width and height."""
    return np.hstack([boxes[:, :2], boxes[:, 2:4] - boxes[:, :2]]).astype(np.float64)


def entries(boxes: Array, labels: Array, **columns: Sequence | Array) -> list[Entry]:
    """Return an entry for each box. Its area is the box's, unless that is among the columns."""
    bboxes = with_sizes(boxes)
    given = {
        "bbox": bboxes,
        "category_id": labels.astype(int),
        "area": bboxes[:, 2:].prod(1).clip(0),
    }
    given |= columns
    lists = (each.tolist() if isinstance(each, np.ndarray) else each for each in given.values())
    return [dict(zip(given, row)) for row in zip(*lists)]


def _indexed(annotations: list[Entry]) -> COCO:
    coco = COCO()
    numbered = [entry | {"id": at, "image_id": 0} for at, entry in enumerate(annotations, 1)]
    # The size is read for polygons alone.
    coco.dataset = {"images": [{"id": 0, "height": 0, "width": 0}], "categories": []}
    coco.dataset["annotations"] = numbered
    coco.createIndex()
    return coco


def _rankings(matches: Matches) -> Iterator[intervals.Ranking]:
    """Yield a class's ranking at each level."""
    for is_hit, is_counted in zip(matches.is_hit, matches.is_counted):
        hits, count = is_hit[is_counted], len(matches.objects)
        yield intervals.Ranking(matches.images[is_counted], hits, np.flatnonzero(hits), count)


def _interpolated(ranking: intervals.Ranking, objects: Array, counts: Array) -> Array:
    """Return COCO's average precision of each resample, which has this many objects."""
    hits, precision = ranking.hits_and_precision(counts)
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    reached = np.searchsorted(_RECALLS, hits / objects, "right")
    return (np.diff(reached, axis=0, prepend=0) * best_from_here).sum(axis=0) / len(_RECALLS)
