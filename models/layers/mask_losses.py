"""Losses of class masks. A label below 0 is ignored."""

from collections.abc import Sequence

import tensorflow as tf

from launcher.models.base.tower import current_tower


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
