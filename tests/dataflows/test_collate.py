"""A user's examples: dicts, text, varying lengths, and an own `collate`."""

import csv
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorpack

import launcher
from launcher import current_tower
from tests.support import stats

LENGTHS = [3, 0, 5, 5, 1, 2, 7, 4]
TEXTS = [b"\1\0\0", b"\0", b"", b"ab", b"a\0b\0", "é", b"\0\0\0\0", b"z"]


class Ragged(launcher.Examples):
    def __len__(self):
        return len(LENGTHS)

    def load(self, index, rng):
        return {"text": TEXTS[index], "unused": 0, "values": list(range(1, LENGTHS[index] + 1))}


class Summing(launcher.Experiment):
    defaults = {"trainer": {"batch_size": 8, "max_epochs": 2}}

    def inputs(self):
        values = tf.TensorSpec([None, None], tf.float32, "values")
        return [values, tf.TensorSpec([None], tf.string, "text")]

    def dataflow(self, training):
        return Ragged()

    def build_graph(self, values, text):
        found = {
            "total": tf.reduce_sum(values, axis=1),
            "width": tf.reduce_sum(tf.ones_like(values), axis=1),
            "start": tf.reduce_sum(values[:, :1], axis=1),
            "bytes": tf.cast(tf.strings.length(text), tf.float32),
        }
        current_tower().report(**found)
        current_tower().track(**{name: tf.reduce_mean(value) for name, value in found.items()})
        return tf.reduce_mean(found["total"]) * tf.compat.v1.get_variable("w", initializer=1.0)

    def metrics(self):
        return [launcher.Mean("loss", "total", "width", "bytes")]


class FromADataFlow(Summing):
    def dataflow(self, training):
        points = [Ragged().load(index, None) for index in range(8)]
        return tensorpack.BatchData(tensorpack.DataFromList(points, False), 4, use_list=True)


@pytest.mark.parametrize(
    ("model", "keys"),
    [(Summing, []), (Summing, ["trainer.worker_processes=true"]), (FromADataFlow, [])],
)
def test_training_pads_at_the_end_evaluation_does_not_and_bytes_stay_whole(model, keys):
    row = launcher.run(model, set=[*keys, "trainer.cpu_towers=2", "trainer.num_parallel=2"])[0]
    total = np.mean([length * (length + 1) / 2 for length in LENGTHS])
    assert (row["total"], row["validation_total"]) == (total, total)
    assert (row["width"], row["validation_width"]) == (max(LENGTHS), np.mean(LENGTHS))
    assert row["start"] == 7 / 8
    assert row["bytes"] == row["validation_bytes"] == (3 + 1 + 0 + 2 + 4 + 2 + 4 + 1) / 8


def test_a_dicts_values_count_in_the_fingerprint(monkeypatch):
    launcher.run(Summing, dir="run")
    launcher.evaluate("run", predictions="rows.csv")
    with Path("rows.csv").open() as file:
        assert [float(row["width"]) for row in csv.DictReader(file)] == LENGTHS
    monkeypatch.setitem(globals(), "TEXTS", [b"other", *TEXTS[1:]])
    with pytest.raises(launcher.InputError, match="train data: was 8 examples"):
        launcher.run(Summing, dir="run")


@dataclasses.dataclass(repr=False)
class Item:
    length: int


class PaddedInFront(Ragged):
    def load(self, index, rng):
        return Item(LENGTHS[index])

    def collate(self, items):
        values = [[-1] * (9 - item.length) + [1] * item.length for item in items]
        return {"values": values, "text": [b"\0"] * len(items)}


def with_examples(examples):
    return type("Mine", (Summing,), {"dataflow": lambda self, training: examples})


def test_an_own_collate_joins_any_objects_in_training_and_in_evaluation(resumes_exactly):
    resumes_exactly(with_examples(PaddedInFront()), 1)
    for name in ("total", "validation_total"):
        assert stats("run", name) == [2 * np.mean(LENGTHS) - 9] * 2
    assert stats("run", "start") + stats("run", "bytes") == [-1, -1, 1, 1]


@pytest.mark.parametrize(
    ("example", "shown"),
    [
        ({"values": [1]}, "Odd.load gives no text"),
        (([1],), "gives 1 values, but inputs.. has 2"),
        (([[1]], b""), r"values of shape \[1, 1\] for an example, but inputs.. has \[None\]"),
    ],
)
def test_validation_examples_that_do_not_fit_are_refused_before_training(example, shown, tmp_path):
    odd = type("Odd", (Ragged,), {"load": lambda *_: example})()

    class Mine(Summing):
        def dataflow(self, training):
            return Ragged() if training else odd

    with pytest.raises(launcher.InputError, match=shown):
        launcher.run(Mine)
    assert not list(tmp_path.iterdir())
