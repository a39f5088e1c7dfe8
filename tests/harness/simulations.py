"""Made-up models, whose validation sets can be drawn again and again."""

from collections.abc import Callable

import numpy as np

from launcher.callbacks.metrics.base import Mean, Metric
from launcher.callbacks.metrics.boxes import AveragePrecision
from launcher.callbacks.metrics.labels import MultiLabelScores
from launcher.callbacks.metrics.masks import Confusion

Simulation = Callable[[np.random.Generator, int], Metric]


def errors(rng: np.random.Generator, count: int) -> Metric:
    """A classifier that is wrong one time in four."""
    metric = Mean("top1_error")
    metric.measure((rng.random(count) < 0.25).astype(np.float32))
    return metric


def losses(rng: np.random.Generator, count: int) -> Metric:
    """Skewed values, as losses are."""
    metric = Mean("loss")
    metric.measure(rng.exponential(size=count))
    return metric


def masks(rng: np.random.Generator, count: int) -> Metric:
    """Masks of three classes, in which each image has a share of wrong pixels of its own."""
    truth = rng.choice(3, (count, 8, 8), p=[0.6, 0.3, 0.1])
    is_wrong = rng.random(truth.shape) < rng.beta(2, 6, (count, 1, 1))
    metric = Confusion("abc")
    metric.measure(truth, np.where(is_wrong, rng.integers(3, size=truth.shape), truth))
    return metric


def labels(rng: np.random.Generator, count: int) -> Metric:
    """Three labels, each with noisy logits."""
    truth = rng.random((count, 3)) < [0.5, 0.3, 0.2]
    metric = MultiLabelScores()
    metric.measure(truth, 1.5 * truth + rng.normal(size=truth.shape))
    return metric


def boxes(rng: np.random.Generator, count: int) -> Metric:
    """Six objects an image, found as well as the image allows, and two false alarms."""
    corners = np.broadcast_to(100.0 * np.arange(8)[:, None] + [0, 0, 50, 50], (count, 8, 4))
    classes = rng.integers(2, size=(count, 8))
    found = corners + rng.normal(size=corners.shape) * rng.uniform(1, 6, (count, 1, 1))
    scores = rng.random((count, 8)) * np.where(np.arange(8) < 6, 1, 0.6)
    plain = np.zeros((count, 6), bool)
    metric = AveragePrecision("ab")
    metric.measure(found, scores, classes, corners[:, :6], classes[:, :6], plain, plain)
    return metric


def coverage(simulate: Simulation, name: str, count: int, simulations: int, many: int) -> float:
    """Return the share of intervals from `count` examples that hold the score of `many`."""
    truth, covered = simulate(np.random.default_rng(0), many).scores()[name], 0
    for seed in range(1, simulations + 1):
        metric = simulate(np.random.default_rng(seed), count)
        metric.scores()
        low, high = metric.interval_of(name) or (np.nan, np.nan)
        covered += low <= truth <= high
    return covered / simulations
