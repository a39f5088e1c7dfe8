"""Mixup (Zhang et al. 2018), CutMix (Yun et al. 2019) and stochastic depth (Huang et al. 2016).

Each image is mixed with its neighbour in the batch. The stream is shuffled, so a neighbour is a
random partner, and it is on the same tower.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from launcher.core.variables import plain_name
from launcher.models.base.tower import current_tower
from launcher.models.layers.linear import to_float

Mixed = tuple[tf.Tensor, tf.Tensor]  # float images, and float rows of targets


def mix(
    images: tf.Tensor,
    targets: tf.Tensor,
    mixup: float,
    cutmix: float,
    probability: tf.Tensor | None = None,
) -> Mixed:
    """Apply the one whose alpha is above 0 or, if both are, either one to each example.

    With a `probability`, the other examples stay as they are.
    """
    if probability is not None:
        return _either("mix", probability, mix(images, targets, mixup, cutmix), (images, targets))
    if not (mixup and cutmix):
        return mix_up(images, targets, mixup) if mixup else cut_mix(images, targets, cutmix)
    cut, blended = cut_mix(images, targets, cutmix), mix_up(images, targets, mixup)
    return _either("mixup or cutmix", 0.5, cut, blended)


def _either(name: str, probability: tf.Tensor | float, first: Mixed, second: Mixed) -> Mixed:
    """Take each example from `first` with this probability, and otherwise from `second`."""
    is_first = current_tower().noise(name, [], tf.random.stateless_uniform) < probability
    images, targets = (tf.where(_by_example(is_first, a), a, b) for a, b in zip(first, second))
    return images, targets


def mix_up(images: tf.Tensor, targets: tf.Tensor, alpha: float) -> Mixed:
    """Blend each image and its targets with its neighbour's."""
    weight, targets = _beta("mixup", alpha), tf.ensure_shape(targets, [images.shape[0], None])
    return _blend(images, _by_example(weight, images)), _blend(targets, weight[:, None])


def cut_mix(images: tf.Tensor, targets: tf.Tensor, alpha: float) -> Mixed:
    """Paste a box of its neighbour into each image, and blend the targets by the pixels kept."""
    half = tf.sqrt(1 - _beta("cutmix", alpha))[:, None] / 2
    centres = current_tower().noise("cutmix centre", [2], tf.random.stateless_uniform)
    rows, columns = (
        to_float(tf.abs(centre[:, None] - (np.arange(side, dtype=np.float32) + 0.5) / side) < half)
        for side, centre in zip(images.shape[1:3], tf.unstack(centres, axis=1))
    )
    kept = 1 - rows[:, :, None, None] * columns[:, None, :, None]
    return _blend(images, kept), _blend(targets, tf.reduce_mean(kept, [1, 2]))


def _beta(name: str, alpha: float) -> tf.Tensor:
    """Draw from Beta(alpha, alpha) for each example."""
    with tf.device("/device:CPU:0"):
        draws = current_tower().noise(
            name, [2], lambda shape, seed: tf.random.stateless_gamma(shape, seed, alpha)
        )
    return draws[:, 0] / tf.reduce_sum(draws, axis=1)


def _blend(x: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    other = tf.gather(x, np.arange(x.shape[0]) ^ 1)
    return other + weight * (x - other)


def _by_example(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1] + [1] * (like.shape.rank - 1))


def drop_probabilities(last: float, blocks: int) -> list[float]:
    """Return each block's probability of being skipped, which rises linearly to `last`."""
    return [last * (block + 1) / blocks for block in range(blocks)]


def drop_path(name: str, branch: tf.Tensor, probability: float) -> tf.Tensor:
    """In training, zero a residual branch for some examples, and scale it up for the others.

    `name` tells this draw from the others of the current variable scope.
    """
    shape = [1] * (branch.shape.rank - 1)
    return _dropped("stochastic depth", name, branch, probability, shape)


def dropout(x: tf.Tensor, probability: float) -> tf.Tensor:
    """In training, zero some elements and scale up the others, once in a variable scope."""
    return _dropped("dropout", "", x, probability, x.shape[1:].as_list())


def class_rows(labels: tf.Tensor, count: int, probability: float) -> tf.Tensor:
    """Return each example's row in a table of `count` classes, whose extra last row is for none.

    Training hides a class with this probability, for guidance (Ho and Salimans 2021).
    """
    tower = current_tower()
    if not count:
        return tf.zeros_like(labels)
    if not (tower.training and probability):
        return labels
    draws = tower.noise("label_dropout", [], tf.random.stateless_uniform)
    return tf.where(draws < probability, count, labels)


def why_unguided(settings: Any) -> str | None:
    """Return why a model of `class_rows` cannot follow --guidance, or None if it can."""
    if not settings.num_labels:
        return "this model was trained without classes"
    return None if settings.label_dropout else "it was trained with model.label_dropout 0"


def _dropped(kind: str, name: str, x: tf.Tensor, probability: float, shape: list[int]) -> tf.Tensor:
    tower = current_tower()
    if not (probability and tower.training):
        return x
    place = plain_name(f"{tf.compat.v1.get_variable_scope().name}/{name}").lstrip("/")
    draws = tower.noise(f"{kind} {place}", shape, tf.random.stateless_uniform)
    return x * tf.cast(tf.where(draws < probability, 0.0, 1 / (1 - probability)), x.dtype)
