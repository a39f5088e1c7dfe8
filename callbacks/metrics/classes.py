"""Figures for each class of a classifier, from one confusion matrix."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from launcher.callbacks.metrics.base import Metric
from launcher.core.arrays import Array


class ClassScores(Metric):
    """Scores precision/CLASS, recall/CLASS and f1/CLASS, their mean f1, and balanced_accuracy.

    The classes that neither truth nor prediction has are left out. So is the recall of a class that
    no example has, and the precision of one that is never predicted.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__("label", "top1")
        self.names = names

    @property
    def matrix(self) -> Array:
        """The latest evaluation's counts, with a row for each true class."""
        return self.sums["confusion"].reshape(len(self.names), -1)

    def measure(self, *values: Array) -> None:
        count, (truth, prediction) = len(self.names), values
        pairs = truth.astype(np.int64) * count + prediction
        self.add("confusion", np.bincount(pairs, minlength=count * count))

    def scores(self) -> Mapping[str, float]:
        hits, given, true = np.diag(self.matrix), self.matrix.sum(0), self.matrix.sum(1)
        with np.errstate(invalid="ignore"):
            precision, recall, f1 = hits / given, hits / true, 2 * hits / (given + true)
        means = {"balanced_accuracy": np.nanmean(recall), "f1": np.nanmean(f1)}
        return means | by_class(self.names, {"precision": precision, "recall": recall, "f1": f1})


def by_class(names: Sequence[str], figures: Mapping[str, Array]) -> dict[str, float]:
    """Return FIGURE/CLASS for each value that is a number. A repeated name gets its label too."""
    repeats = collections.Counter(names)
    names = [f"{name} {label}" if repeats[name] > 1 else name for label, name in enumerate(names)]
    return {
        f"{figure}/{name}": value
        for figure, values in figures.items()
        for name, value in zip(names, values)
        if not np.isnan(value)
    }
