"""Metrics of images that have several labels, or numbers, as their targets."""

from collections.abc import Mapping, Sequence

import numpy as np

from launcher.callbacks.metrics.base import Metric
from launcher.core.arrays import Array


class MultiLabelScores(Metric):
    """Scores map, f1 and f1_micro. A label is predicted where its logit is above 0.

    map and f1 are means over the classes: map over those that some example has, and f1 over those
    that some example has or is given.
    """

    def __init__(self) -> None:
        super().__init__("label", "scores")

    def measure(self, *values: Array) -> None:
        self.keep("truth", values[0].astype(bool))
        self.keep("logits", values[1])

    def scores(self) -> Mapping[str, float]:
        truth, logits = self.kept("truth"), self.kept("logits")
        precisions = [average_precision(*pair) for pair in zip(truth.T, logits.T) if pair[0].any()]
        hits, sizes = (truth & (logits > 0)).sum(0), truth.sum(0) + (logits > 0).sum(0)
        if not sizes.any():
            return dict.fromkeys(("map", "f1", "f1_micro"), np.nan)
        return {
            "map": float(np.mean(precisions)) if precisions else np.nan,
            "f1": np.mean(2 * hits[sizes > 0] / sizes[sizes > 0]),
            "f1_micro": 2 * hits.sum() / sizes.sum(),
        }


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
