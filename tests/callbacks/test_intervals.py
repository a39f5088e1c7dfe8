"""A score's interval comes from true resamples, and covers the truth."""

import numpy as np
import pytest
from scipy import stats

from launcher.callbacks.metrics import intervals
from launcher.callbacks.metrics.base import Mean
from tests.harness import simulations as simulated


@pytest.mark.parametrize(
    ("simulate", "name"),
    [(simulated.masks, "miou"), (simulated.labels, "map"), (simulated.boxes, "map")],
)
def test_a_resample_scores_as_the_set_of_its_examples_does(simulate, name, monkeypatch):
    batches, kind = [], type(simulate(np.random.default_rng(0), 1))
    with monkeypatch.context() as patch:
        patch.setattr(kind, "measure", lambda _, *values: batches.append(values))
        metric, repeated = (simulate(np.random.default_rng(0), 30) for _ in range(2))
    drawn = np.random.default_rng(1).integers(30, size=30)
    metric.measure(*batches[0])
    repeated.measure(*(column[drawn] for column in batches[0]))
    metric.scores()
    counts = np.bincount(drawn, minlength=30)[:, None].astype(float)
    monkeypatch.setattr(intervals, "bootstrap", lambda score, _: score(counts))
    assert metric.interval_of(name) == pytest.approx([repeated.scores()[name]], abs=1e-9)


@pytest.mark.parametrize(
    ("simulate", "name", "simulations"),
    [
        (simulated.errors, "top1_error", 4000),
        pytest.param(simulated.losses, "loss", 1000, marks=pytest.mark.slow),
    ],
)
def test_the_interval_covers_the_truth(simulate, name, simulations):
    assert 0.93 <= simulated.coverage(simulate, name, 100, simulations, 10**6) <= 0.97


def test_a_few_right_answers_are_no_certainty():
    assert intervals.of_mean(np.arange(12) < 9) == pytest.approx(
        stats.beta(9.5, 3.5).interval(0.95)
    )
    low, high = intervals.of_mean(np.ones(12))
    assert (low, high) == (pytest.approx(0.815, abs=0.001), 1)


def test_the_interval_of_a_mean_is_near_students_and_the_same_each_time():
    values = np.random.default_rng(0).normal(size=400)
    wanted = stats.ttest_1samp(values, 0).confidence_interval()
    assert intervals.of_mean(values) == pytest.approx(tuple(wanted), abs=0.015)
    assert intervals.of_mean(values) == intervals.of_mean(values)


def test_a_large_set_gets_the_normal_interval_and_equal_scores_none():
    values = np.random.default_rng(0).normal(size=30_000)
    wanted = stats.ttest_1samp(values, 0).confidence_interval()
    assert intervals.of_mean(values) == pytest.approx(tuple(wanted), abs=1e-5)
    assert intervals.of_mean(np.full(8, 0.3)) is None


def test_a_mean_that_scores_something_else_has_no_interval():
    class Root(Mean):
        def scores(self):
            return {"error": super().scores()["error"] ** 0.5}

    metric = Root("error")
    metric.measure(np.arange(9.0))
    assert metric.interval_of("error") is None
