"""Normalised codes of few dimensions.

Yu et al., "Vector-quantized Image Modeling with Improved VQGAN", 2022.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.models.quantizers.codebook import CODEBOOK_KEYS, Codebook
from launcher.models.quantizers.vq import VectorQuantizer


class NormalisedQuantizer(VectorQuantizer):
    """Takes the code of the greatest cosine, in a space of few dimensions."""

    settings_used = (*CODEBOOK_KEYS, "code_dim")

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.input_dim = settings.code_dim

    @functools.cached_property
    def _codebook(self) -> Codebook:
        return Codebook(self.settings, self.input_dim, normalised=True)

    def quantize(
        self, z: tf.Tensor, commitment_cost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return super().quantize(tf.nn.l2_normalize(z, axis=3), commitment_cost)

    def code_vectors(self, weights: Weights) -> Array:
        table = weights["codebook"]
        return table / np.maximum(np.linalg.norm(table, axis=1, keepdims=True), 1e-6)
