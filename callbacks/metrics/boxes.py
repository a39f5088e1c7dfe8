"""The scores of detections: COCO's, of boxes, masks and keypoints, and those at a threshold."""

from collections.abc import Callable, Sequence

import numpy as np
from pycocotools import mask

from launcher.callbacks.metrics.coco import CocoScores, Matches, entries, with_sizes
from launcher.callbacks.metrics.labels import by_class
from launcher.callbacks.pictures import confusion_picture, precision_recall_picture
from launcher.core.arrays import Array
from launcher.dataflows.box_results import Detections
from launcher.dataflows.examples import CROWD, DIFFICULT, Objects, areas
from launcher.dataflows.instance_masks import Size

DEFAULT_THRESHOLD = 0.4  # where no validation has found a better one

Truth = Callable[[int], tuple[Objects, Size]]  # an example's objects, and its original's size

_FETCHES = ("boxes", "scores", "classes", "true_boxes", "labels", "is_crowd", "is_difficult")
_MATCHING_IOU = 0.5
_OUTCOMES = ("hits", "false_alarms", "misses")


class AveragePrecision(CocoScores):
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

    kind = "bbox"
    sizes = {
        "": [0, 1e10],
        "_small": [0, 32**2],
        "_medium": [32**2, 96**2],
        "_large": [96**2, 1e10],
    }

    def __init__(
        self, names: Sequence[str], limit: int | None = None, threshold: float | None = None
    ) -> None:
        super().__init__(names, limit, *_FETCHES)
        self._is_tuned = threshold is None
        self.threshold = DEFAULT_THRESHOLD if threshold is None else threshold

    def measure(self, *values: Array) -> None:
        boxes, scores, classes, true_boxes, labels, is_crowd, is_difficult = values
        rows = (
            np.dstack([true_boxes, labels, is_crowd, is_difficult]),
            np.dstack([boxes, classes, scores]),
        )
        for image in zip(*rows):
            true, detected = (each[each[:, 4] >= 0] for each in image)
            self.keep_image("true", true)
            self.keep_image("detected", detected)
            self.match(
                entries(true, true[:, 4], iscrowd=true[:, 5] > 0, is_difficult=true[:, 6]),
                entries(detected, detected[:, 4], score=detected[:, 5]),
            )

    def scores(self) -> dict[str, float]:
        scores, best = super().scores(), _best_threshold(self.matches)
        self.threshold = best if self._is_tuned else self.threshold
        counts = self.outcomes(self.threshold).sum(axis=2)
        overall = {name: value for name, value in scores.items() if "/" not in name}
        overall |= {name: float(np.nan_to_num(x)) for name, x in _ratios(*counts.sum(0)).items()}
        return overall | {"f1_threshold": best} | scores | by_class(self.names, _ratios(*counts.T))

    def example_values(self) -> dict[str, Array]:
        is_confident = self.kept("detected")[:, 5] >= self.threshold
        count = len(self.kept("true_counts"))
        return {
            "objects": self.kept("true_counts"),
            "detections": np.bincount(self.images_of("detected")[is_confident], minlength=count),
            **dict(zip(_OUTCOMES, self.outcomes(self.threshold).sum(axis=0))),
        }

    def score_pictures(self) -> dict[str, Array]:
        return {
            "precision-recall": precision_recall_picture(self.curves, self.names),
            "confusion": confusion_picture(self.confusion(), [*self.names, "(background)"]),
        }

    def confusion(self) -> Array:
        """Count the pairs of a true and a detected class. The last of each is the background.

        The best detection first takes the free object that it overlaps most, of whichever class.
        """
        background = len(self.names)
        matrix = np.zeros((background + 1, background + 1), int)
        by_image = (
            np.split(self.kept(name), np.cumsum(self.kept(f"{name}_counts"))[:-1])
            for name in ("true", "detected")
        )
        for true, detected in zip(*by_image):
            detected = detected[np.argsort(-detected[:, 5], kind="stable")]
            detected = detected[detected[:, 5] >= self.threshold]
            overlaps = mask.iou(with_sizes(detected), with_sizes(true), true[:, 5].astype("u1"))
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


class _OfObjects(CocoScores):
    """Scores more of each detection than its box. The truth comes from the data, by example.

    `boxes` is the metric beside it, at whose threshold its mistakes are counted.
    """

    def __init__(
        self, boxes: AveragePrecision, limit: int | None, truth: Truth, *more: str
    ) -> None:
        super().__init__(boxes.names, limit, "example", "boxes", "scores", "classes", *more)
        self._boxes, self._truth, self.image_ids = boxes, truth, boxes.image_ids

    def measure(self, *values: Array) -> None:
        for row, example in enumerate(values[0].tolist()):
            true, size = self._truth(example)
            found = Detections.of(dict(zip(self.fetches, values)), row)
            kinds = {"iscrowd": true.kinds == CROWD, "is_difficult": true.kinds == DIFFICULT}
            self._match(true, found, size, kinds)

    def example_values(self) -> dict[str, Array]:
        threshold = self._boxes.threshold
        outcomes = dict(zip(_OUTCOMES, self.outcomes(threshold).sum(axis=0)))
        return (
            self._boxes.example_values() | outcomes | {"mean_misses": self.mean_misses(threshold)}
        )

    def _match(self, true: Objects, found: Detections, size: Size, kinds: dict[str, Array]) -> None:
        raise NotImplementedError


class MaskPrecision(_OfObjects):
    """Scores `mask_map` and the like, by the IoU of masks in the original image's pixels."""

    kind, prefix = "segm", "mask_"

    def __init__(self, boxes: AveragePrecision, limit: int | None, truth: Truth) -> None:
        super().__init__(boxes, limit, truth, "masks", "mask_boxes")

    def _match(self, true: Objects, found: Detections, size: Size, kinds: dict[str, Array]) -> None:
        assert true.masks is not None and found.masks is not None
        theirs, ours = ([each.rle(size) for each in masks] for masks in (true.masks, found.masks))
        self.match(
            entries(true.boxes, true.labels, segmentation=theirs, **kinds),
            entries(found.boxes, found.classes, segmentation=ours, score=found.scores),
        )


class KeypointPrecision(_OfObjects):
    """Scores `keypoint_map` and the like. OKS takes an object's stated area, or else its box's."""

    kind, prefix = "keypoints", "keypoint_"

    def __init__(
        self, boxes: AveragePrecision, limit: int | None, truth: Truth, sigmas: Sequence[float]
    ) -> None:
        super().__init__(boxes, limit, truth, "keypoints")
        self._sigmas = np.array(sigmas)

    def _match(self, true: Objects, found: Detections, size: Size, kinds: dict[str, Array]) -> None:
        assert not (true.keypoints is None or true.stated_areas is None or found.keypoints is None)
        theirs, ours = (
            x.reshape(-1, 3 * len(self._sigmas)) for x in (true.keypoints, found.keypoints)
        )
        more = {
            "num_keypoints": (true.keypoints[..., 2] > 0).sum(axis=1),
            "area": np.where(true.stated_areas > 0, true.stated_areas, areas(true.boxes)),
        }
        self.match(
            entries(true.boxes, true.labels, keypoints=theirs, **more, **kinds),
            entries(found.boxes, found.classes, keypoints=ours, score=found.scores),
            kpt_oks_sigmas=self._sigmas,
        )


def _ratios(hits: Array, false_alarms: Array, misses: Array) -> dict[str, Array]:
    with np.errstate(invalid="ignore"):
        return {
            "precision": hits / (hits + false_alarms),
            "recall": hits / (hits + misses),
            "f1": 2 * hits / (2 * hits + false_alarms + misses),
        }


def _best_threshold(classes: Sequence[Matches]) -> float:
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
