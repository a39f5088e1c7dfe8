"""Sequences of varying length: python -m launcher run examples/sequences.py:Brackets

A GRU reads a string of brackets, and tells whether each one is closed after it was opened.
"""

import keras
import numpy as np
import tensorflow as tf

import launcher

OPEN, CLOSE = 1, 2  # 0 is what the launcher pads with


class Strings(launcher.Examples):
    def __init__(self, first: int, count: int) -> None:
        self.first, self.count = first, count

    def __len__(self) -> int:
        return self.count

    def load(self, index: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        fixed = np.random.default_rng(self.first + index)  # an example is the same in every pass
        steps = fixed.permutation([1, -1] * fixed.integers(2, 13))
        if fixed.random() < 0.4:  # beginning at the lowest depth makes it balanced
            steps = np.roll(steps, -np.argmin(np.cumsum(steps)) - 1)
        tokens = np.where(steps > 0, OPEN, CLOSE)
        return {"tokens": tokens, "balanced": np.cumsum(steps).min() >= 0}


def reader() -> keras.Model:
    embedding = keras.layers.Embedding(3, 8, mask_zero=True)  # the GRU skips the padding
    return keras.Sequential([embedding, keras.layers.GRU(32), keras.layers.Dense(1)])


class Brackets(launcher.Experiment):
    defaults = {"model": {"learning_rate": 0.01}, "trainer": {"batch_size": 64, "max_epochs": 8}}
    best_metric = "loss"

    def inputs(self) -> list[tf.TensorSpec]:
        tokens = tf.TensorSpec([None, None], tf.int32, "tokens")
        return [tokens, tf.TensorSpec([None], tf.float32, "balanced")]

    def dataflow(self, training: bool) -> Strings:
        return Strings(0, 20_000) if training else Strings(20_000, 500)

    def build_graph(self, tokens: tf.Tensor, balanced: tf.Tensor) -> tf.Tensor:
        logit = launcher.KerasModel(reader)(tokens)[:, 0]
        loss = tf.nn.sigmoid_cross_entropy_with_logits(balanced, logit)
        right = tf.cast(tf.equal(logit > 0, balanced > 0), tf.float32)
        launcher.current_tower().report(probability=tf.sigmoid(logit), loss=loss, accuracy=right)
        return tf.reduce_mean(loss)

    def metrics(self) -> list[launcher.Mean]:
        return [launcher.Mean("accuracy", "loss")]
