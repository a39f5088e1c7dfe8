"""Finite scalar quantisation: Mentzer et al., "VQ-VAE Made Simple", 2023."""

import dataclasses
import math
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.models.base.tower import current_tower
from launcher.models.layers.batch_norm import batch_norm
from launcher.models.layers.variables import scope
from launcher.models.quantizers.base import Quantizer, straight_through

_FIRST_SPREAD = 0.8  # at which tanh uses its levels about evenly
_MARGIN = 1e-3  # so that the outermost levels are reached


class FiniteScalarQuantizer(Quantizer):
    """Rounds each channel to a few levels. It has no codebook and no loss.

    A code is the number whose digits are those levels, with the first channel's the lowest.

    A BatchNorm over all towers comes first. The encoder has no normalisation of its own, so its
    first outputs all round to one level, and from there it never learns to spread them.
    """

    settings_used = ("num_embeddings", "levels")

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        levels = settings.levels or levels_for(settings.num_embeddings)
        self.input_dim, self.num_codes = len(levels), math.prod(levels)
        self._levels = np.array(levels, np.int32)
        self._place_values = np.cumprod([1, *levels[:-1]], dtype=np.int32)
        self._zero = self._levels // 2  # the level whose value is 0

    def quantize(
        self, z: tf.Tensor, commitment_cost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        with dataclasses.replace(current_tower(), sync_batch_norm=True).active(), scope("fsq"):
            z = batch_norm(z, first_scale=_FIRST_SPREAD)
        reach = np.float32((self._levels - 1) * (1 + _MARGIN) / 2)
        offset = np.float32(self._zero - (self._levels - 1) / 2)
        # An even number of levels is shifted so that z = 0 is on one. Two would then saturate.
        shift = np.arctanh(offset / reach) * (self._levels > 2)
        bounded = tf.tanh(z + shift) * reach - offset
        rounded = tf.round(bounded)
        codes = tf.reduce_sum(
            (tf.cast(rounded, tf.int32) + self._zero) * self._place_values, axis=3
        )
        vectors = straight_through(bounded, rounded) / self._zero.astype(np.float32)
        return vectors, codes, tf.zeros_like(z[:, 0, 0, 0])

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        shifted = codes[..., None] // self._place_values
        digits = shifted - shifted // self._levels * self._levels
        return tf.cast(digits - self._zero, tf.float32) / self._zero.astype(np.float32)

    def code_vectors(self, weights: Weights) -> Array:
        digits = np.arange(self.num_codes)[:, None] // self._place_values % self._levels
        return ((digits - self._zero) / self._zero).astype(np.float32)


def levels_for(num_codes: int) -> list[int]:
    """Return nearly equal levels of up to 8, whose product is `num_codes` or a little less."""
    count = max(-(-(num_codes - 1).bit_length() // 3), 1)
    levels = [2] * count
    while math.prod(levels) // min(levels) * (min(levels) + 1) <= num_codes:
        levels[levels.index(min(levels))] += 1
    return levels
