"""Vector quantisation: van den Oord et al., "Neural Discrete Representation Learning", 2017."""

import functools
from typing import Any

import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.models.quantizers.base import Quantizer, straight_through
from launcher.models.quantizers.codebook import CODEBOOK_KEYS, Codebook


class VectorQuantizer(Quantizer):
    """Takes the nearest vector of one codebook."""

    settings_used = (*CODEBOOK_KEYS, "embedding_dim")

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.input_dim, self.num_codes = settings.embedding_dim, settings.num_embeddings

    @functools.cached_property
    def _codebook(self) -> Codebook:
        return Codebook(self.settings, self.input_dim)

    def quantize(
        self, z: tf.Tensor, commitment_cost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        z_q, codes, loss = self._codebook.quantize(z, commitment_cost)
        return straight_through(z, z_q), codes, loss

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._codebook.table, codes)

    def code_vectors(self, weights: Weights) -> Array:
        return weights["codebook"]
