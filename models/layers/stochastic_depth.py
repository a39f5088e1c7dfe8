"""Stochastic depth (Huang et al. 2016), drawn for each example."""

import tensorflow as tf

from launcher.core.variables import plain_name
from launcher.models.base.tower import current_tower


def drop_probabilities(last: float, blocks: int) -> list[float]:
    """Return each block's probability of being skipped, which rises linearly to `last`."""
    return [last * (block + 1) / blocks for block in range(blocks)]


def drop_path(name: str, branch: tf.Tensor, probability: float) -> tf.Tensor:
    """In training, zero a residual branch for some examples, and scale it up for the others.

    `name` tells this draw from the others of the current variable scope.
    """
    tower = current_tower()
    if not (probability and tower.training):
        return branch
    place = plain_name(f"{tf.compat.v1.get_variable_scope().name}/{name}").lstrip("/")
    shape = [1] * (branch.shape.rank - 1)
    draws = tower.noise(f"stochastic depth {place}", shape, tf.random.stateless_uniform)
    return branch * tf.cast(tf.where(draws < probability, 0.0, 1 / (1 - probability)), branch.dtype)
