"""How far generated images are from real ones, in the features of a pretrained network."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from launcher.callbacks.metrics.base import Metric
from launcher.core.arrays import Array, Weights

# Takes a batch's fetches, and gives the features of its real and of its generated images.
Features = Callable[..., tuple[Array, Array]]

_KID_BLOCK = 10_000  # images; the work grows with its square
_ROWS_AT_ONCE = 1024
_NEIGHBOURS = 3  # of precision and recall


class ScoreNames(NamedTuple):
    """The names of the four scores, which say whose features they use."""

    frechet: str
    kernel: str
    precision: str
    recall: str


class FeatureDistances(Metric):
    """Scores as many generated images as there are real ones.

    Args:
        names: Those of the scores.
        features_for: Takes the weights that are being evaluated, and returns the `Features`.
        *fetches: The outputs that those are made from.
    """

    def __init__(
        self, names: ScoreNames, features_for: Callable[[Weights], Features], *fetches: str
    ) -> None:
        super().__init__(*fetches)
        self._names, self._features_for = names, features_for

    def use_weights(self, weights: Weights) -> None:
        self._features = self._features_for(weights)

    def measure(self, *values: Array) -> None:
        for name, rows in zip(("real", "generated"), self._features(*values)):
            self.keep(name, rows)

    def scores(self) -> Mapping[str, float]:
        del self._features  # with its sessions
        real, generated = (self.kept(name).astype(np.float64) for name in ("real", "generated"))
        if len(real) < 2:
            return dict.fromkeys(self._names, np.nan)
        distances = frechet_distance(real, generated), kernel_distance(real, generated)
        return dict(zip(self._names, (*distances, *precision_and_recall(real, generated))))


def precision_and_recall(real: Array, generated: Array) -> tuple[float, float]:
    """Return the share of each set that lies on the other's manifold (Kynkäänniemi et al. 2019).

    A manifold is the balls that reach from each point to its third nearest neighbour.
    """
    if min(len(real), len(generated)) <= _NEIGHBOURS:
        return np.nan, np.nan

    def covered(points: Array, centres: Array) -> float:
        own = _squared_distances(centres, centres)
        radii = np.concatenate([np.partition(x, _NEIGHBOURS)[:, _NEIGHBOURS].copy() for x in own])
        inside = [(x <= radii).any(axis=1) for x in _squared_distances(points, centres)]
        return float(np.concatenate(inside).mean())

    return covered(generated, real), covered(real, generated)


def _squared_distances(x: Array, y: Array) -> Iterator[Array]:
    """Yield those of each row of `x` to all of `y`, some rows at a time."""
    lengths = np.square(y).sum(1)
    for part in np.split(x, range(_ROWS_AT_ONCE, len(x), _ROWS_AT_ONCE)):
        yield np.square(part).sum(1)[:, None] + lengths - 2 * (part @ y.T)


def frechet_distance(ours: Array, theirs: Array) -> float:
    """Return the squared Fréchet distance of two sets' Gaussians (Heusel et al. 2017).

    With covariances A'A and B'B, the trace of the root of their product is the sum of the singular
    values of AB'. That stays exact with fewer images than features.
    """
    a, b = (
        np.asarray(np.linalg.qr((x - x.mean(0)) / np.sqrt(len(x) - 1), mode="r"))
        for x in (ours, theirs)
    )
    shared = np.linalg.norm(a @ b.T, "nuc")
    means = np.square(ours.mean(0) - theirs.mean(0)).sum()
    return float(means + np.square(a).sum() + np.square(b).sum() - 2 * shared)


def kernel_distance(ours: Array, theirs: Array) -> float:
    """Return the unbiased squared MMD under the kernel (x.y / d + 1)^3 (Binkowski et al. 2018).

    Large sets are dealt out into blocks, whose estimates are averaged.
    """
    blocks = -(-len(ours) // _KID_BLOCK)
    pairs = ((ours[block::blocks], theirs[block::blocks]) for block in range(blocks))
    return float(
        np.mean([_within(x) + _within(y) - 2 * _sum(x, y) / (len(x) * len(y)) for x, y in pairs])
    )


def _within(x: Array) -> float:
    """Return the kernel's mean over the pairs of different rows."""
    own = ((np.square(x).sum(1) / x.shape[1] + 1) ** 3).sum()
    return (_sum(x, x) - own) / (len(x) * (len(x) - 1))


def _sum(x: Array, y: Array) -> float:
    parts = (
        x[start : start + _ROWS_AT_ONCE] @ y.T / x.shape[1] + 1
        for start in range(0, len(x), _ROWS_AT_ONCE)
    )
    return sum(float((part * part * part).sum()) for part in parts)
