"""95% intervals of a score, from a seeded bootstrap over the examples.

They show how much the score depends on which examples were evaluated, and not on the training.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse, special

from launcher.core.arrays import Array, generator

Interval = tuple[float, float]
# Takes how often each example was drawn, as [examples, resamples], and gives each resample's score.
Resampled = Callable[[Array], Array]

_TAIL = 0.025
_MOST_BIAS = 0.2  # as the least share of resamples on one side; beyond it an interval would vanish
_LEAST_RESAMPLES, _MOST_RESAMPLES = 200, 1000
_MOST_DRAWS, _COUNTS_AT_ONCE = 5_000_000, 1 << 20
_NORMAL_FROM = 25_000  # examples, at which a mean's resamples follow the normal distribution


def bootstrap(score: Resampled, count: int) -> Interval | None:
    """Return the interval of a score of `count` examples, or None if it has none.

    The percentiles are corrected for bias (Efron 1981), since resampling raises an average
    precision. They are also widened as Student's t is, for small sets (Hesterberg 2015).
    """
    if count < 2:
        return None
    rng, at_once = generator("bootstrap"), min(max(_COUNTS_AT_ONCE // count, 1), 100)
    parts, resamples = [], min(max(_MOST_DRAWS // count, _LEAST_RESAMPLES), _MOST_RESAMPLES)
    with np.errstate(invalid="ignore", divide="ignore"):
        (measured,) = score(np.ones((count, 1)))
        for start in range(0, resamples, at_once):
            drawn = rng.integers(count, size=(min(at_once, resamples - start), count))
            counts = np.stack([np.bincount(row, minlength=count) for row in drawn], axis=1)
            parts.append(score(counts.astype(np.float64)))
    scores = np.concatenate(parts)
    if not (np.isfinite(measured) and (scores := scores[np.isfinite(scores)]).size):
        return None
    below = np.where(np.isclose(scores, measured, 1e-9, 0), 0.5, scores < measured).mean()
    bias = special.ndtri(np.clip(below, _MOST_BIAS, 1 - _MOST_BIAS))
    reach = math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, 1 - _TAIL)
    low, high = np.quantile(scores, special.ndtr([2 * bias - reach, 2 * bias + reach])).tolist()
    if np.isclose(low, high, 1e-9, 0):  # Examples that all score alike prove no certainty.
        return None
    return min(low, float(measured)), max(high, float(measured))


def of_mean(values: Array) -> Interval | None:
    """Return the interval of the mean of one value an example.

    For values of 0 and 1, resampling would take 12 of 12 for certainty. They get Jeffreys's
    interval, which is the Bayesian bootstrap's with half an example of each kind added.
    """
    if len(values) and np.isin(values, (0, 1)).all():
        ones, zeros = int(values.sum()), int((values == 0).sum())
        low, high = special.betaincinv(ones + 0.5, zeros + 0.5, [_TAIL, 1 - _TAIL]).tolist()
        return low if ones else 0.0, high if zeros else 1.0
    if len(values) < _NORMAL_FROM:
        return bootstrap(lambda counts: values @ counts / len(values), len(values))
    mean, reach = values.mean(), -special.ndtri(_TAIL) * values.std() / math.sqrt(len(values))
    return (float(mean - reach), float(mean + reach)) if reach > 0 else None


class Ranking:
    """Counts, for each resample, the hits and all items down to some places in a ranked list.

    Args:
        examples: The example of each item, the best item first.
        is_hit: Whether each item is right.
        places: The last item that each count includes, in ascending order.
        count: The number of examples.
    """

    def __init__(self, examples: Array, is_hit: Array, places: Array, count: int) -> None:
        stretches = np.searchsorted(places, np.arange(len(examples)))
        self._tables = [
            sparse.csr_array((values, (stretches, examples)), (len(places) + 1, count))[:-1]
            for values in (is_hit.astype(np.float64), np.ones(len(examples)))
        ]

    def hits_and_precision(self, counts: Array) -> tuple[Array, Array]:
        """Return both as [places, resamples]."""
        hits, items = (np.cumsum(table @ counts, axis=0) for table in self._tables)
        return hits, hits / np.maximum(items, 1)
