"""Metrics of a whole image: its class, several labels, regression targets, and retrieval."""

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from launcher.callbacks.metrics import intervals
from launcher.callbacks.metrics.base import Columns, Metric
from launcher.callbacks.pictures import confusion_picture
from launcher.core.arrays import Array

_SIMILARITIES_AT_ONCE = 1 << 23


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

    def score_pictures(self) -> dict[str, Array]:
        return {"confusion": confusion_picture(self.matrix, self.names)}


class NamedColumns(Columns):
    """Adds the class names of `label` and `top1`, and empties the ranks beyond the last class."""

    def __init__(self, names: Sequence[str], *fetches: str) -> None:
        super().__init__(*fetches)
        self._names = np.array(names, object)

    def example_values(self) -> dict[str, Array]:
        columns = super().example_values()
        for rank in range(len(self._names) + 1, 6):
            if f"top{rank}" in columns:
                columns[f"top{rank}"] = np.full(len(columns["label"]), "", object)
        if "top1" in columns:
            return columns | {f"{key}_name": self._names[columns[key]] for key in ("label", "top1")}
        joined = ["|".join(self._names[row > 0]) for row in columns["label"]]
        return columns | {"label_name": np.array(joined, object)}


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

    def interval_of(self, name: str) -> intervals.Interval | None:
        truth, logits = self.kept("truth"), self.kept("logits")
        if name != "map" or not truth.any():
            return None
        rankings = []
        for label in np.flatnonzero(truth.any(0)):
            order, ends = _ranked(logits[:, label])
            is_hit = truth[order, label]
            places = ends[np.diff(np.cumsum(is_hit)[ends], prepend=0) > 0]
            rankings.append(intervals.Ranking(order, is_hit, places, len(truth)))

        def resampled(counts: Array) -> Array:
            pairs = (ranking.hits_and_precision(counts) for ranking in rankings)
            each = np.array([(np.diff(h, axis=0, prepend=0) * p).sum(0) / h[-1] for h, p in pairs])
            return np.nansum(each, axis=0) / np.isfinite(each).sum(axis=0)

        return intervals.bootstrap(resampled, len(truth))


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
        self.keep("mae", abs(errors).mean(1))

    def interval_of(self, name: str) -> intervals.Interval | None:
        return intervals.of_mean(self.kept(name)) if name == "mae" else None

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
    order, ends = _ranked(scores)
    found = np.cumsum(truth[order])[ends]
    return float(np.diff(found, prepend=0) @ (found / (ends + 1)) / found[-1])


def _ranked(scores: Array) -> tuple[Array, Array]:
    """Return the order from the highest score down, and the last place of each distinct score."""
    order = np.argsort(-scores, kind="stable")
    return order, np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))


class Retrieval(Metric):
    """Scores recall_at_1, and adds the scores that `more` computes from embeddings and labels."""

    def __init__(self, more: Callable[[Array, Array], Mapping[str, float]]) -> None:
        super().__init__("embedding", "label")
        self._more = more

    def measure(self, *values: Array) -> None:
        self.keep("embedding", values[0])
        self.keep("label", values[1])

    def scores(self) -> Mapping[str, float]:
        embeddings, labels = self.kept("embedding"), self.kept("label")
        self._hits = nearest_is_alike(embeddings, labels)
        recall = self._hits.mean() if len(self._hits) else np.nan
        return {"recall_at_1": recall, **self._more(embeddings, labels)}

    def interval_of(self, name: str) -> intervals.Interval | None:
        return intervals.of_mean(self._hits) if name == "recall_at_1" else None


def nearest_is_alike(embeddings: Array, labels: Array) -> Array:
    """Return whether each image's nearest neighbour has the same label.

    An image that is alone in its class is left out.
    """
    vectors = embeddings.astype(np.float64)
    half_squares = 0.5 * np.square(vectors).sum(axis=1)
    queries = np.flatnonzero(np.bincount(labels)[labels] > 1)
    hits, step = np.zeros(len(queries), bool), max(_SIMILARITIES_AT_ONCE // len(labels), 1)
    for start in range(0, len(queries), step):
        chunk = queries[start : start + step]
        closeness = vectors[chunk] @ vectors.T
        closeness -= half_squares
        closeness[np.arange(len(chunk)), chunk] = -np.inf
        hits[start : start + step] = labels[closeness.argmax(axis=1)] == labels[chunk]
    return hits
