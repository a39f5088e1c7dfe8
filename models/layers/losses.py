"""Losses of classes: a classifier's head for each task, class weights, and mask losses."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
import tensorflow as tf
from scipy import special

from launcher.callbacks.metrics.base import Columns, Mean, Metric
from launcher.callbacks.metrics.labels import (
    ClassScores,
    MultiLabelScores,
    NamedColumns,
    RegressionErrors,
)
from launcher.config.settings import NonNegative
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.models.base.tower import current_tower
from launcher.models.layers.linear import to_float
from launcher.models.layers.ridge import fit_linear

_TOP = ("top1", "top2", "top3", "top4", "top5")

ClassWeights = tuple[NonNegative, ...] | Literal["auto", "balanced"]
RegressionLoss = Literal["mse", "l1", "huber", "log-cosh"]

_EXPONENTS = {"auto": -0.5, "balanced": -1.0}
_MOST_LOGGED = 20


class Head(Protocol):
    """Turns the last layer's [batch, len(names)] outputs into a loss and predictions."""

    best_metric: ClassVar[str]
    best_mode: ClassVar[Literal["min", "max"]]

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        """Return the labels as float rows, which mixup can blend."""

    def smoothed(self, targets: tf.Tensor, smoothing: tf.Tensor) -> tf.Tensor:
        """Return the targets after label smoothing."""

    def loss(self, logits: tf.Tensor, targets: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Return each example's loss, and report what `metrics` and `predictions` need."""

    def fit(self, features: Array, labels: Array) -> tuple[Array, Array]:
        """Return the matrix and the bias of a last layer that suits these frozen features."""

    def serve(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        """Return the outputs of a trained model."""

    def metrics(self, by_class: bool) -> list[Metric]:
        """Return the validation metrics, with or without figures for each class."""

    def predictions(self) -> Metric:
        """Return the columns of eval --predictions."""

    def table(self, outputs: dict[str, Array]) -> tuple[list[str], list[list], list[str]]:
        """Return the titles and the rows that predict writes for a batch, and a line for each."""


@dataclasses.dataclass(frozen=True)
class SingleLabel:
    """Softmax and cross-entropy."""

    names: Sequence[str]

    best_metric: ClassVar[str] = "top1_error"
    best_mode: ClassVar[Literal["min", "max"]] = "min"

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(labels, len(self.names))

    def smoothed(self, targets: tf.Tensor, smoothing: tf.Tensor) -> tf.Tensor:
        return (1 - smoothing) * targets + smoothing / len(self.names)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tower, count = current_tower(), len(self.names)
        tower.report(logits=logits)
        loss = -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)
        if not tower.training:
            top = tf.pad(
                tf.math.top_k(logits, min(count, 5)).indices,
                [[0, 0], [0, max(5 - count, 0)]],
                constant_values=-1,
            )
            wrong = to_float(tf.not_equal(top, labels[:, None]))
            tower.report(loss=loss, top1_error=wrong[:, 0], top5_error=tf.reduce_min(wrong, axis=1))
            tower.report(
                **dict(zip(_TOP, tf.unstack(top, axis=1))),
                top1_probability=tf.reduce_max(tf.nn.softmax(logits), 1),
                label_probability=tf.reduce_sum(targets * tf.nn.softmax(logits), 1),
            )
        return loss

    def fit(self, features: Array, labels: Array) -> tuple[Array, Array]:
        targets = labels[:, None] == np.arange(len(self.names))
        return fit_linear(features, targets, lambda x: -special.log_softmax(x, 1)[targets].sum())

    def serve(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": logits, "probabilities": tf.nn.softmax(logits)}

    def metrics(self, by_class: bool) -> list[Metric]:
        means = Mean("top1_error", "top5_error", "loss")
        return [means, ClassScores(self.names)] if by_class else [means]

    def predictions(self) -> Metric:
        return NamedColumns(
            self.names, "label", *_TOP, "top1_probability", "label_probability", "loss"
        )

    def table(self, outputs: dict[str, Array]) -> tuple[list[str], list[list], list[str]]:
        rows = []
        for probabilities in outputs["probabilities"]:
            top = np.argsort(-probabilities, kind="stable")[: len(_TOP)]
            pairs = ((self.names[label], round(float(probabilities[label]), 6)) for label in top)
            rows.append([cell for pair in pairs for cell in pair])
        titles = [title for top in _TOP[: len(self.names)] for title in (top, f"{top}_probability")]
        return titles, rows, [f"{row[0]} ({row[1]:.3f})" for row in rows]


@dataclasses.dataclass(frozen=True)
class MultiLabel:
    """A sigmoid for each class. The loss is their binary cross-entropies' sum."""

    names: Sequence[str]

    best_metric: ClassVar[str] = "map"
    best_mode: ClassVar[Literal["min", "max"]] = "max"

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return to_float(labels)

    def smoothed(self, targets: tf.Tensor, smoothing: tf.Tensor) -> tf.Tensor:
        return (1 - smoothing) * targets + smoothing / 2

    def loss(self, logits: tf.Tensor, targets: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        loss = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)
        if not current_tower().training:
            # Not as `logits`, which distillation would put through a softmax.
            current_tower().report(loss=loss, scores=logits, probabilities=tf.sigmoid(logits))
        return loss

    def fit(self, features: Array, labels: Array) -> tuple[Array, Array]:
        return fit_linear(features, labels, lambda x: (np.logaddexp(0, x) - labels * x).sum())

    def serve(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"logits": logits, "probabilities": tf.sigmoid(logits)}

    def metrics(self, by_class: bool) -> list[Metric]:
        return [MultiLabelScores(self.names if by_class else ()), Mean("loss")]

    def predictions(self) -> Metric:
        return NamedColumns(self.names, "label", "probabilities", "loss")

    def table(self, outputs: dict[str, Array]) -> tuple[list[str], list[list], list[str]]:
        rows = outputs["probabilities"].astype(float).round(6).tolist()
        found = ([name for name, share in zip(self.names, row) if share > 0.5] for row in rows)
        return list(self.names), rows, [", ".join(names) or "(none)" for names in found]


@dataclasses.dataclass(frozen=True)
class Regression:
    """The layer predicts standardised targets. The loss is the mean over them."""

    names: Sequence[str]
    mean: Sequence[float]
    std: Sequence[float]
    kind: RegressionLoss = "mse"
    huber_delta: float = 1.0

    best_metric: ClassVar[str] = "mae"
    best_mode: ClassVar[Literal["min", "max"]] = "min"

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return (labels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)

    def smoothed(self, targets: tf.Tensor, smoothing: tf.Tensor) -> tf.Tensor:
        return targets

    def loss(self, logits: tf.Tensor, targets: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        loss = tf.reduce_mean(self._of_errors(logits - targets), axis=1)
        if not current_tower().training:
            current_tower().report(loss=loss, **self.serve(logits))
        return loss

    def fit(self, features: Array, labels: Array) -> tuple[Array, Array]:
        return fit_linear(features, (labels - np.array(self.mean)) / np.array(self.std))

    def _of_errors(self, errors: tf.Tensor) -> tf.Tensor:
        if self.kind == "mse":
            return tf.square(errors)
        size, delta = tf.abs(errors), self.huber_delta
        if self.kind == "huber":
            return tf.where(size < delta, tf.square(errors) / 2, delta * (size - delta / 2))
        if self.kind == "log-cosh":  # in a form that cannot overflow
            return size + tf.nn.softplus(-2 * size) - math.log(2)
        return size

    def serve(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"values": logits * np.array(self.std, np.float32) + np.array(self.mean, np.float32)}

    def metrics(self, by_class: bool) -> list[Metric]:
        return [RegressionErrors(self.names), Mean("loss")]

    def predictions(self) -> Metric:
        return Columns("label", "values", "loss")

    def table(self, outputs: dict[str, Array]) -> tuple[list[str], list[list], list[str]]:
        rows = [[float(str(value)) for value in row] for row in outputs["values"]]
        return list(self.names), rows, [", ".join(f"{value:g}" for value in row) for row in rows]


def check_class_weights(settings: Any) -> None:
    """Raise `InputError` if model.class_weights is a list of another length than the classes."""
    weights, count = settings.class_weights, settings.num_labels
    if not isinstance(weights, str) and len(weights) not in (0, count):
        raise InputError(
            f"model.class_weights has {len(weights)} values, but there are {count} classes."
        )


def class_weights(given: ClassWeights, count: Callable[[], Array]) -> Sequence[float]:
    """Return the weights that model.class_weights asks for, or () for none.

    Computed ones average 1 over the training data, so they leave the loss's scale alone.

    Args:
        given: The key's value.
        count: Gives the number of examples or pixels of each class in the training data.
    """
    if not isinstance(given, str):
        return given
    counts = count().astype(np.float64)
    if not counts.any():
        return ()
    weights = np.maximum(counts, counts[counts > 0].min()) ** _EXPONENTS[given]
    weights *= counts.sum() / (weights * counts).sum()
    texts = [f"{weight:.4g}" for weight in weights]  # Four digits are the same on every machine.
    if len(texts) <= _MOST_LOGGED:
        log.info("model.class_weights, in the classes' order: %s", ", ".join(texts))
    else:
        log.info("model.class_weights: from %.4g to %.4g", weights.min(), weights.max())
    return tuple(map(float, texts))


def cross_entropy(
    logits: tf.Tensor, labels: tf.Tensor, class_weights: Sequence[float] = ()
) -> tf.Tensor:
    """Return the mean cross-entropy over all pixels.

    Ignored pixels count as 0, so that the mean does not depend on how a batch is divided.
    """
    targets = tf.one_hot(labels, logits.shape[-1])
    weighted = targets * tf.constant(class_weights, tf.float32) if class_weights else targets
    return -tf.reduce_mean(tf.reduce_sum(weighted * tf.nn.log_softmax(logits), axis=-1))


def dice_loss(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Return 1 minus the mean of the classes' soft Dice, each over the pixels of all towers."""
    targets = tf.one_hot(labels, logits.shape[-1])
    # The graph optimiser shares log_softmax with the cross-entropy.
    probs = tf.exp(tf.nn.log_softmax(logits)) * tf.cast(labels >= 0, tf.float32)[..., None]
    sums = tf.stack([tf.reduce_sum(x, axis=[0, 1, 2]) for x in (probs * targets, probs + targets)])
    shared, total = tf.unstack(current_tower().all_sum(sums))
    return 1 - tf.reduce_mean((2 * shared + 1) / (total + 1))
