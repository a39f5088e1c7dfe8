"""Metrics of images that have several labels, or numbers, as their targets."""

from collections.abc import Mapping, Sequence

import numpy as np

from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.classes import by_class
from launcher.core.arrays import Array


class MultiLabelScores(Metric):
    """Scores map, f1 and f1_micro. A label is predicted where its logit is above 0.

    map and f1 are means over the classes: map over those that some example has, and f1 over those
    that some example has or is given. With `names` it adds ap/CLASS and f1/CLASS.
    """

    def __init__(self, names: Sequence[str] = ()) -> None:
        super().__init__("label", "scores")
        self._names = names

    def measure(self, *values: Array) -> None:
        self.keep("truth", values[0].astype(bool))
        self.keep("logits", values[1])

    def scores(self) -> Mapping[str, float]:
        truth, logits = self.kept("truth"), self.kept("logits")
        pairs = zip(truth.T, logits.T)
        ap = np.array([average_precision(*pair) if pair[0].any() else np.nan for pair in pairs])
        hits, sizes = (truth & (logits > 0)).sum(0), truth.sum(0) + (logits > 0).sum(0)
        if not sizes.any():
            return dict.fromkeys(("map", "f1", "f1_micro"), np.nan)
        f1 = np.where(sizes > 0, 2 * hits / np.maximum(sizes, 1), np.nan)
        return {
            "map": float(np.mean(ap[truth.any(0)])) if truth.any() else np.nan,
            "f1": np.mean(f1[sizes > 0]),
            "f1_micro": 2 * hits.sum() / sizes.sum(),
        } | by_class(self._names, {"ap": ap, "f1": f1})


class RegressionErrors(Metric):
    """Scores mae and rmse over all values and, with several targets, mae/NAME and rmse/NAME."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__("label", "values")
        self._names = names if len(names) > 1 else ()

    def measure(self, *values: Array) -> None:
        errors = values[1].astype(np.float64) - values[0]
        self.add("count", len(errors))
        self.add("absolute", abs(errors).sum(0))
        self.add("squared", np.square(errors).sum(0))

    def scores(self) -> Mapping[str, float]:
        absolute, squared = (
            self.sums[name] / self.sums["count"] for name in ("absolute", "squared")
        )
        scores = {"mae": absolute.mean(), "rmse": np.sqrt(squared.mean())}
        for name, its_absolute, its_squared in zip(self._names, absolute, squared):
            scores |= {f"mae/{name}": its_absolute, f"rmse/{name}": np.sqrt(its_squared)}
        return scores


def average_precision(truth: Array, scores: Array) -> float:
    """Return the mean precision at each positive, without interpolation. Equal scores tie."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    found = np.cumsum(truth[order])[ends]
    return float(np.diff(found, prepend=0) @ (found / (ends + 1)) / found[-1])
