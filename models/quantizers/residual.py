"""Residual quantisation: Zeghidour et al., "SoundStream", 2021; for images, Lee et al. 2022."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.models.quantizers.base import Quantizer, straight_through
from launcher.models.quantizers.codebook import CODEBOOK_KEYS, Codebook


class ResidualQuantizer(Quantizer):
    """Each stage has a codebook for what the stages before it have left over.

    The codes of stage n count from n times model.num_embeddings, so a code says its stage.
    """

    settings_used = (*CODEBOOK_KEYS, "embedding_dim", "num_stages")

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.input_dim, self.codes_per_vector = settings.embedding_dim, settings.num_stages
        self.num_codes = settings.num_stages * settings.num_embeddings
        self._prefixes = [f"stage{stage}/" for stage in range(settings.num_stages)]

    @functools.cached_property
    def _codebooks(self) -> list[Codebook]:
        return [Codebook(self.settings, self.input_dim, prefix) for prefix in self._prefixes]

    def codes_at(self, column: int) -> range:
        size, stage = self.settings.num_embeddings, column % self.codes_per_vector
        return range(stage * size, (stage + 1) * size)

    def quantize(
        self, z: tf.Tensor, commitment_cost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        residual, codes, losses = z, [], []
        for stage, codebook in enumerate(self._codebooks):
            nearest, own, loss = codebook.quantize(residual, commitment_cost)
            residual -= tf.stop_gradient(nearest)
            codes.append(own + stage * self.settings.num_embeddings)
            losses.append(loss)
        grid = tf.reshape(tf.stack(codes, 3), [-1, z.shape[1], z.shape[2] * len(codes)])
        return straight_through(z, z - residual), grid, tf.add_n(losses) / len(losses)

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        stages, (_, height, length) = self.codes_per_vector, codes.shape
        table = tf.concat([codebook.table for codebook in self._codebooks], 0)
        return tf.reduce_sum(
            tf.gather(table, tf.reshape(codes, [-1, height, length // stages, stages])), 3
        )

    def code_vectors(self, weights: Weights) -> Array:
        return np.concatenate([weights[f"{prefix}codebook"] for prefix in self._prefixes])
