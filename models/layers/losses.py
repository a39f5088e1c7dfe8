"""Class weights, and the cross-entropy and Dice losses of masks."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from launcher.config.settings import NonNegative
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.models.base.tower import current_tower

ClassWeights = tuple[NonNegative, ...] | Literal["auto", "balanced"]

_EXPONENTS = {"auto": -0.5, "balanced": -1.0}
_MOST_LOGGED = 20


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
        log.info("class weights: %s", ", ".join(texts))
    else:
        log.info("class weights: from %.4g to %.4g", weights.min(), weights.max())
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
