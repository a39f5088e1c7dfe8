import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import mannwhitneyu

from launcher.callbacks.metrics.base import CodeUse, Mean
from launcher.callbacks.metrics.labels import nearest_is_alike
from launcher.callbacks.metrics.masks import AUC, NAMES, Confusion, instance_scores
from launcher.dataflows.formats.masks import decode_mask
from tests.support import sets, stats, variables
from tests.toys import X, Y


def scored(metric, *batches):
    for batch in batches:
        metric.on_fetches([np.asarray(value) for value in batch])
    return metric.scores()


def test_a_short_last_batch_weighs_only_its_examples():
    assert scored(Mean("x"), [[1.0, 1.0, 1.0]], [[5.0]]) == {"x": 2.0}


OWN_METRIC = """
import numpy as np
from launcher import Metric
from tests.toys import Linear

class Spread(Metric):
    def measure(self, loss, logits):
        self.keep("loss", loss)
        self.add("positive", (logits > 0).sum(axis=0))

    def scores(self):
        return {"median": np.median(self.kept("loss")), "positive": self.sums["positive"][1]}

class Measured(Linear):
    best_metric = "median"

    def metrics(self):
        return [Spread("loss", "logits")]
"""


@pytest.mark.slow
def test_a_users_own_metric_sees_each_example_once_in_every_evaluation(cli):
    Path("measured.py").write_text(OWN_METRIC)
    cli("run", "measured.py:Measured", "--dir", "run", *sets("trainer.cpu_towers=2"))
    for epoch, step in enumerate((4, 8)):
        weights = variables(f"run/model-{step}")
        logits = X[:13] @ weights["linear/W"] + weights["linear/b"]
        median = np.median(np.square(logits - Y[:13]).mean(axis=1))
        positive = (logits[:, 1] > 0).sum()
        assert stats("run", "validation_median")[epoch] == pytest.approx(median, rel=1e-5)
        assert stats("run", "validation_positive")[epoch] == positive
    scores = json.loads(
        cli("eval", "run/model-8", "--json", *sets("trainer.eval_batch_size=3")).out
    )
    assert scores == pytest.approx({"count": 13, "median": median, "positive": positive}, rel=1e-5)


def test_perplexity_comes_from_the_counts_of_all_batches():
    assert scored(CodeUse("codes", 9), [[0, 0]], [[1, 1]], [[2, 2, 3, 3]])[
        "perplexity"
    ] == pytest.approx(4)


def test_mask_metrics_come_from_one_confusion_matrix_without_ignored_pixels_or_absent_classes():
    scores = scored(
        Confusion("abc"), ([[[0, 0, 1, -1]]], [[[0, 1, 1, 0]]]), ([[[1, 1]]], [[[1, 1]]])
    )
    expected = {
        "iou/a": 1 / 2,
        "iou/b": 3 / 4,
        "miou": 5 / 8,
        "pixel_accuracy": 4 / 5,
        "dice": (2 / 3 + 6 / 7) / 2,
        "sensitivity/a": 1 / 2,
        "sensitivity/b": 1,
        "sensitivity": 3 / 4,
        "specificity/a": 1,
        "specificity/b": 1 / 2,
        "specificity": 3 / 4,
    }
    assert scores == pytest.approx(expected)


def test_auc_is_the_mann_whitney_statistic():
    rng = np.random.default_rng(0)
    truth = rng.integers(-1, 2, (4, 50, 50))
    margin = (rng.normal(size=truth.shape) + truth).astype(np.float32)
    pairs = (truth == 0).sum() * (truth == 1).sum()
    expected = (
        mannwhitneyu(margin[truth == 1].astype(float), margin[truth == 0].astype(float)).statistic
        / pairs
    )
    assert scored(AUC(), (truth[:1], margin[:1]), (truth[1:], margin[1:]))["auc"] == pytest.approx(
        expected, abs=1e-5
    )


def test_recall_at_1_in_pieces_equals_the_full_distance_matrix(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.array([*rng.integers(0, 3, 99), 7])
    vectors = rng.normal(size=(100, 4)) + labels[:, None]
    nearest = (cdist(vectors, vectors) + 1e9 * np.eye(100)).argmin(1)
    monkeypatch.setattr("launcher.callbacks.metrics.labels._SIMILARITIES_AT_ONCE", 700)
    assert nearest_is_alike(vectors, labels).mean() == (labels[nearest] == labels)[:99].mean()


def test_instance_metrics_equal_the_hovernet_authors(public_data):
    nuclei = public_data / "nuclei"
    rows = list(csv.DictReader((nuclei / "watershed/scores.csv").read_text().splitlines()))
    assert len(rows) == 48
    for row in rows:
        name = row.pop("file")
        scores = instance_scores(
            *(
                decode_mask((nuclei / part / name).read_bytes(), name).values
                for part in ("val/masks", "watershed")
            )
        )
        assert {key: scores[key] for key in row} == pytest.approx(
            {key: float(row[key]) for key in row}, abs=1e-5
        )


def test_instance_metrics_by_hand_and_for_empty_masks():
    truth, merged, empty = (
        np.array([[5, 5, 5, 9, 0]]),
        np.array([[2, 2, 2, 2, 0]]),
        np.zeros((1, 5), int),
    )
    object_dice = ((3 / 4 * 6 / 7 + 1 / 4 * 2 / 5) + 6 / 7) / 2
    expected = {
        "dice": 1,
        "aji": 4 / 8,
        "aji_plus": 3 / 5,
        "dq": 2 / 3,
        "sq": 3 / 4,
        "pq": 1 / 2,
        "object_dice": object_dice,
    }
    assert instance_scores(truth, merged) == pytest.approx(expected)
    assert instance_scores(empty, empty) == dict.fromkeys(NAMES, 1)
    assert instance_scores(truth, empty) == instance_scores(empty, truth) == dict.fromkeys(NAMES, 0)
