"""Metrics of masks. A label below 0 is ignored.

Those of classes come from counts over all pixels of the validation set. Those of instances are
computed for each image, then averaged. If truth and prediction are both empty, every instance
metric is 1. If just one is empty, it is 0.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from launcher.callbacks.metrics import intervals
from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.labels import by_class
from launcher.callbacks.pictures import confusion_picture
from launcher.core.arrays import Array

_AUC_BITS = 20

NAMES = ("dice", "aji", "aji_plus", "dq", "sq", "pq", "object_dice")


class Confusion(Metric):
    """Scores miou, pixel_accuracy, dice, sensitivity and specificity from one confusion matrix.

    Each class has its IoU, sensitivity and specificity too. Means are over the classes that truth
    or prediction has. With two classes, the last three scores are the foreground's.
    """

    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__("mask", "prediction")
        self._names = class_names

    def measure(self, *values: Array) -> None:
        count = len(self._names)
        for truth, prediction in zip(*values):
            pairs = (truth.astype(np.int64) * count + prediction)[truth >= 0]
            matrix = np.bincount(pairs, minlength=count * count).reshape(count, count)
            self.add("confusion", matrix)
            hits = np.diag(matrix)
            self.keep("counts", np.array([[hits, matrix.sum(0) + matrix.sum(1) - hits]]))
            for name, value in _scores(matrix)[0].items():
                self.keep(name, np.array([value]))

    def scores(self) -> Mapping[str, float]:
        matrix = self.sums["confusion"]
        scores, iou = _scores(matrix)
        hits, given, true = np.diag(matrix), matrix.sum(0), matrix.sum(1)
        with np.errstate(invalid="ignore"):
            rates = {
                "sensitivity": hits / true,
                "specificity": 1 - (given - hits) / (true.sum() - true),
            }
        rates["specificity"][np.isnan(iou)] = np.nan
        for name, each in rates.items():
            counted = each[1:] if len(each) == 2 else each
            if not np.isnan(counted).all():
                scores[name] = np.nanmean(counted)
        return scores | by_class(self._names, {"iou": iou} | rates)

    def example_values(self) -> dict[str, Array]:
        return {name: self.kept(name) for name in self.rows if name != "counts"}

    def interval_of(self, name: str) -> intervals.Interval | None:
        by_image = self.kept("counts").transpose(1, 2, 0).astype(np.float64)

        def resampled(counts: Array) -> Array:
            intersections, unions = by_image @ counts
            return np.nansum(intersections / unions, axis=0) / (unions > 0).sum(axis=0)

        return intervals.bootstrap(resampled, by_image.shape[2]) if name == "miou" else None

    def score_pictures(self) -> dict[str, Array]:
        return {"confusion": confusion_picture(self.sums["confusion"], self._names)}


class AUC(Metric):
    """Scores `auc`, the area under the ROC curve of the output `margin`, for two classes.

    Margins are counted in a histogram, so those that agree in their first 12 significant bits tie.
    """

    def __init__(self) -> None:
        super().__init__("mask", "margin")

    def measure(self, *values: Array) -> None:
        truth, margin = values
        bits = (margin.astype(np.float32) + 0).view(np.int32)  # Adding 0 turns -0.0 into 0.0.
        ordered = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # These sort as the floats do.
        ranks = (ordered >> (32 - _AUC_BITS)) + (1 << (_AUC_BITS - 1))
        for label in (0, 1):
            self.add(str(label), np.bincount(ranks[truth == label], minlength=1 << _AUC_BITS))

    def scores(self) -> Mapping[str, float]:
        negatives, positives = self.sums["0"], self.sums["1"]
        pairs = negatives.sum() * positives.sum()
        if not pairs:
            return {"auc": float("nan")}
        return {"auc": positives @ (np.cumsum(negatives) - negatives / 2) / pairs}


def _scores(matrix: Array) -> tuple[dict[str, float], Array]:
    """Return the overall scores of a confusion matrix, and the IoU of each class."""
    correct, sizes = np.diag(matrix), matrix.sum(0) + matrix.sum(1)
    present = sizes > 0
    with np.errstate(invalid="ignore"):
        iou, dice = correct / (sizes - correct), 2 * correct / sizes
        scores = {
            "miou": iou[present].sum() / present.sum(),
            "pixel_accuracy": correct.sum() / matrix.sum(),
        }
        scores["dice"] = (
            np.nan_to_num(dice[1], nan=1.0)
            if len(matrix) == 2
            else dice[present].sum() / present.sum()
        )
    return scores, iou


class ByImage(Metric):
    """Averages per-image scores over the images, leaving out those that score NaN.

    `score` takes one image's value of each of `fetches`, and returns its scores by name.
    """

    def __init__(self, score: Callable[..., Mapping[str, float]], *fetches: str) -> None:
        super().__init__(*fetches)
        self._score = score

    def measure(self, *values: Array) -> None:
        for image in zip(*values):
            for name, value in self._score(*image).items():
                self.keep(name, np.array([value], np.float64))

    def scores(self) -> Mapping[str, float]:
        return {
            name: float(np.nanmean(self.kept(name)))
            for name in self.rows
            if not np.isnan(self.kept(name)).all()
        }

    def interval_of(self, name: str) -> intervals.Interval | None:
        values = self.example_values().get(name)
        return None if values is None else intervals.of_mean(values[~np.isnan(values)])


def instance_scores(truth: Array, prediction: Array) -> dict[str, float]:
    """Score one image's predicted instances.

    Args:
        truth: The true instance id of each pixel. 0 is background, and below 0 is ignored.
        prediction: The predicted ids, in the same shape.

    Returns:
        A score for each of `NAMES`: Dice of the foreground; AJI (Kumar et al. 2017) and its
        one-to-one form; panoptic quality with its detection and segmentation factors (Kirillov et
        al. 2019); and object-level Dice (Sirinukunwattana et al. 2017).
    """
    from scipy.optimize import linear_sum_assignment

    overlap, true_areas, predicted_areas = _overlaps(truth[truth >= 0], prediction[truth >= 0])
    if not overlap.size:
        return dict.fromkeys(NAMES, float(overlap.shape == (0, 0)))
    sums = true_areas[:, None] + predicted_areas
    iou = overlap / (sums - overlap)

    def aggregated_jaccard(rows: Array, columns: Array) -> float:
        rows, columns = rows[iou[rows, columns] > 0], columns[iou[rows, columns] > 0]
        unpaired = np.delete(true_areas, rows).sum() + np.delete(predicted_areas, columns).sum()
        return overlap[rows, columns].sum() / ((sums - overlap)[rows, columns].sum() + unpaired)

    def weighted_dice(overlap: Array, sums: Array, areas: Array) -> float:
        best = np.arange(len(areas)), overlap.argmax(axis=1)
        return (2 * overlap[best] / sums[best]) @ areas / areas.sum()

    matched = iou[iou > 0.5]
    dq = 2 * len(matched) / sum(iou.shape)
    sq = matched.mean() if len(matched) else 0.0
    return {
        "dice": 2 * overlap.sum() / (true_areas.sum() + predicted_areas.sum()),
        "aji": aggregated_jaccard(np.arange(len(iou)), iou.argmax(axis=1)),
        "aji_plus": aggregated_jaccard(*linear_sum_assignment(iou, maximize=True)),
        "dq": dq,
        "sq": sq,
        "pq": dq * sq,
        "object_dice": (
            weighted_dice(overlap, sums, true_areas)
            + weighted_dice(overlap.T, sums.T, predicted_areas)
        )
        / 2,
    }


def _overlaps(truth: Array, prediction: Array) -> tuple[Array, Array, Array]:
    """Return the overlap of each true instance with each predicted one, and the areas of both."""
    true_ids, predicted_ids = np.union1d(truth, [0]), np.union1d(prediction, [0])
    rows, columns = np.searchsorted(true_ids, truth), np.searchsorted(predicted_ids, prediction)
    height, width = len(true_ids), len(predicted_ids)
    table = np.bincount((rows * width + columns).ravel(), minlength=height * width)
    table = table.reshape(height, width)
    return table[1:, 1:], table.sum(axis=1)[1:], table.sum(axis=0)[1:]
