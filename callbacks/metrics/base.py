"""Exact metrics, which sum or keep a value for each example, and divide only at the end."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorpack
from tensorpack import Inferencer

from launcher.callbacks.metrics import intervals
from launcher.core.arrays import Array, Weights


class Metric(Inferencer):
    """The base of a validation metric that does not depend on the batch size or the hosts.

    In each evaluation, `measure` is called for every batch, and stores what it needs with `add` or
    `keep`. Those values are merged over hosts, and then `scores` is called once, so it always sees
    the whole validation set. They are cleared before the next evaluation; state in any other
    attribute is neither merged nor cleared.

        class MaxError(Metric):
            def measure(self, error):
                self.keep("error", error)

            def scores(self):
                return {"max_error": self.kept("error").max()}

    Return `MaxError("error")` from the experiment's `metrics()` to use it.

    Args:
        *fetches: The names of the outputs to measure, as given to `current_tower().report`.

    Attributes:
        sums: The float64 totals of `add`, by name.
        of_batches: The fetches that were one scalar for several examples.
    """

    def __init__(self, *fetches: str) -> None:
        self.fetches = fetches
        self._before_inference()

    def use_weights(self, weights: Weights) -> None:
        """Take the weights that are about to be evaluated, for a metric that runs the model."""

    def measure(self, *values: Array) -> None:
        """Process one batch. Subclasses must define it.

        Args:
            *values: One array for each of `fetches`, with a row for each example.
        """
        raise NotImplementedError

    def scores(self) -> Mapping[str, float]:
        """Compute the result from `sums` and `kept`. Subclasses must define it.

        Returns:
            The scores by name. stats.json has each as `validation_NAME`.
        """
        raise NotImplementedError

    def example_values(self) -> dict[str, Array]:
        """After `scores`, return each example's values by name: by default, all that was kept."""
        return {name: self.kept(name) for name in self.rows}

    def interval_of(self, name: str) -> intervals.Interval | None:
        """After `scores`, return the 95% interval of one of them, or None if it has none."""
        return None

    def score_pictures(self) -> dict[str, Array]:
        """After `scores`, return uint8 RGB images by name, such as a confusion matrix."""
        return {}

    def add(self, name: str, value: Array | float) -> None:
        """Add to the total in `sums[name]`, which starts at 0.

        Args:
            name: The total's name.
            value: A number, or an array of the same shape in every call.
        """
        self.sums[name] = self.sums.get(name, 0) + np.asarray(value, np.float64)

    def keep(self, name: str, rows: Array) -> None:
        """Store a copy of some rows, for a score that needs all examples at once.

        Args:
            name: The name under which `kept` returns them.
            rows: An array whose first axis is the examples.
        """
        self.rows.setdefault(name, []).append(np.array(rows))

    def kept(self, name: str) -> Array:
        """Return all rows that `keep` stored under `name`, concatenated along the first axis."""
        return np.concatenate(self.rows[name])

    def _before_inference(self) -> None:
        self.sums: dict[str, Array] = {}
        self.rows: dict[str, list[Array]] = {}
        self.of_batches: set[str] = set()

    def _get_fetches(self) -> list[str]:
        return list(self.fetches)

    def _on_fetches(self, results: list[Array]) -> None:
        self.measure(*results)

    def _after_inference(self) -> Mapping[str, float]:
        return self.scores()


class Mean(Metric):
    """Averages each named output over all validation examples.

    An output with several values for an example is first averaged within that example. A scalar
    output counts once for each example of its batch.

    Args:
        *fetches: The names of the outputs, as given to `current_tower().report`.

    Returns:
        From `scores`, each output's mean under the output's name: `Mean("loss")` gives
        `validation_loss` in stats.json.
    """

    def measure(self, *values: Array) -> None:
        self.add("count", len(values[0]))
        means = [value.reshape(len(value), -1).mean(1, np.float64) for value in values]
        self.add("sums", np.array([rows.sum() for rows in means]))
        for name, rows in dict(zip(self.fetches, means)).items():
            self.keep(name, rows)

    def scores(self) -> Mapping[str, float]:
        return dict(zip(self.fetches, self.sums["sums"] / self.sums["count"]))

    def example_values(self) -> dict[str, Array]:
        return {name: self.kept(name) for name in self.rows if name not in self.of_batches}

    def interval_of(self, name: str) -> intervals.Interval | None:
        values = self.example_values().get(name)
        # A subclass may score something else under the same name.
        is_mean = values is not None and np.isclose(self.scores().get(name, np.nan), values.mean())
        return intervals.of_mean(self.kept(name)) if is_mean else None


class CodeUse(Metric):
    """Scores the use of `size` codes over the whole set.

    `perplexity` is exp of its entropy, and `codes_used` the number of codes that occur.
    """

    def __init__(self, fetch: str, size: int) -> None:
        super().__init__(fetch)
        self._size = size

    def measure(self, *values: Array) -> None:
        self.add("counts", np.bincount(values[0].ravel(), minlength=self._size))

    def scores(self) -> Mapping[str, float]:
        probs = self.sums["counts"][self.sums["counts"] > 0] / self.sums["counts"].sum()
        return {"perplexity": np.exp(-np.sum(probs * np.log(probs))), "codes_used": len(probs)}


class Columns(Metric):
    """Keeps each named output as it is, and scores nothing."""

    def measure(self, *values: Array) -> None:
        for name, value in zip(self.fetches, values):
            self.keep(name, value)

    def scores(self) -> Mapping[str, float]:
        return {}


class ScalarStats(Mean):
    """The mean over all examples of each tensor that `stock` names, under its names for them."""

    def __init__(self, stock: tensorpack.ScalarStats) -> None:
        super().__init__(*(name.removesuffix(":0") for name in stock.names))
        self._prefix = f"{stock.prefix}_" if stock.prefix else ""

    def scores(self) -> Mapping[str, float]:
        return {self._prefix + name: value for name, value in super().scores().items()}


class ScalarStatsOfBatches(ScalarStats):
    """The same for a stock InferenceRunner. The input `counted` tells it each batch's size."""

    def __init__(self, stock: tensorpack.ScalarStats, counted: str) -> None:
        super().__init__(stock)
        self._counted = counted

    def _get_fetches(self) -> list[str]:
        return [self._counted, *self.fetches]

    def _on_fetches(self, results: list[Array]) -> None:
        examples, *values = results
        self.measure(*(np.full(len(examples), np.mean(value, dtype=float)) for value in values))


def exact(metrics: Sequence[Inferencer]) -> list[Inferencer]:
    """Return `metrics`, with ours in place of each stock `ScalarStats`."""
    return [ScalarStats(metric) if is_scalar_stats(metric) else metric for metric in metrics]


def is_scalar_stats(metric: Inferencer) -> bool:
    """Return whether `metric` is tensorpack's `ScalarStats`, or a subclass that acts alike."""
    hooks = ("_get_fetches", "_on_fetches", "_after_inference")
    stock = tensorpack.ScalarStats
    return all(getattr(type(metric), hook, None) is getattr(stock, hook) for hook in hooks)
