"""Exact forms of tensorpack's `ScalarStats`, which gives a small last batch too much weight."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorpack
from tensorpack import Inferencer

from launcher.callbacks.metrics.base import Mean
from launcher.core.arrays import Array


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
    """Give `metrics`, with ours in place of each stock `ScalarStats`."""
    return [ScalarStats(metric) if is_scalar_stats(metric) else metric for metric in metrics]


def is_scalar_stats(metric: Inferencer) -> bool:
    """Tell whether `metric` is tensorpack's `ScalarStats`, or a subclass that computes the same."""
    hooks = ("_get_fetches", "_on_fetches", "_after_inference")
    stock = tensorpack.ScalarStats
    return all(getattr(type(metric), hook, None) is getattr(stock, hook) for hook in hooks)
