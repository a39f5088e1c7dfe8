"""The quantisers of a VQ-VAE.

- vq: van den Oord et al., "Neural Discrete Representation Learning", 2017.
- normalised: Yu et al., "Vector-quantized Image Modeling with Improved VQGAN", 2022.
- residual: Zeghidour et al., "SoundStream", 2021; for images, Lee et al. 2022.
- fsq: Mentzer et al., "VQ-VAE Made Simple", 2023.
- kl: Rombach et al., "High-Resolution Image Synthesis with Latent Diffusion Models", 2022.
"""

import abc
import dataclasses
import functools
import math
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError
from launcher.models.base.tower import Assignments, current_tower
from launcher.models.layers.batch_norm import batch_norm
from launcher.models.layers.image_losses import mean_square
from launcher.models.layers.linear import to_float
from launcher.models.layers.variables import filled_variable, random_variable, scope

CODEBOOK_KEYS = ("num_embeddings", "commitment_cost", "use_ema", "decay", "restart_below")

NO_CODES = (
    "An autoencoder with model.quantizer kl, such as Stable Diffusion's, has latents and no codes. "
    "Use it with diffusion, or set trainer.vqvae_checkpoint_path to one with a codebook."
)

_FIRST_SPREAD = 0.8  # at which tanh uses its levels about evenly
_MARGIN = 1e-3  # so that the outermost levels are reached


class Quantizer(abc.ABC):
    """Turns each of the encoder's vectors into one or more codes, and codes back into vectors.

    It is made anew for each graph, and makes its variables with `get_variable`. A subclass sets
    `input_dim` and `num_codes`, in the class or in `__init__`.

    Args:
        settings: The config's `model` section.

    Attributes:
        input_dim: The length of the vectors that the encoder is to give.
        num_codes: Codes go from 0 to this, less 1. With 0, the vectors stay real.
        codes_per_vector: If it is above 1, a vector's codes are neighbours in a row of the grid.
        settings_used: The keys of `model` that it reads, of those that describe a quantiser.
    """

    input_dim: int
    num_codes: int
    codes_per_vector = 1
    settings_used: ClassVar[tuple[str, ...] | None] = None

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def codes_at(self, column: int) -> range:
        """Return the codes that can stand in this column of the grid."""
        return range(self.num_codes)

    @abc.abstractmethod
    def quantize(
        self, z: tf.Tensor, commitment_cost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Quantise a grid of vectors.

        Args:
            z: float32 [batch, height, width, input_dim].
            commitment_cost: This step's value of that key.

        Returns:
            What the decoder takes, with the value of `vectors(codes)` and a gradient towards `z`;
            int32 codes of shape [batch, height, width * codes_per_vector]; and each example's loss.
        """

    @abc.abstractmethod
    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        """Return what the decoder takes for these codes, as [batch, height, width, channels]."""

    @abc.abstractmethod
    def code_vectors(self, weights: Weights) -> Array:
        """Return a float32 row for each code, given the trained variables by name."""


class GaussianLatents(Quantizer):
    """No codes: the encoder gives a mean and a log-variance, as in a VAE.

    Training draws from that Gaussian, and evaluation takes its mean.
    """

    num_codes = 0
    settings_used = ("embedding_dim", "kl_weight")

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.input_dim = 2 * settings.embedding_dim

    def quantize(
        self, z: tf.Tensor, commitment_cost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        tower, (latents, log_variance) = current_tower(), tf.split(z, 2, axis=3)
        log_variance = tf.clip_by_value(log_variance, -30, 20)
        kl = (
            tf.reduce_sum(tf.square(latents) + tf.exp(log_variance) - 1 - log_variance, [1, 2, 3])
            / 2
        )
        if tower.training:
            latents += tf.exp(log_variance / 2) * tower.noise(
                "latents", latents.shape[1:].as_list()
            )
        weight = self.settings.kl_weight / math.prod(self.settings.image_shape)
        return latents, tf.zeros_like(kl, tf.int32), weight * kl

    def vectors(self, codes: tf.Tensor) -> tf.Tensor:
        raise InputError(NO_CODES)

    def code_vectors(self, weights: Weights) -> Array:
        raise InputError(NO_CODES)


def straight_through(z: tf.Tensor, quantized: tf.Tensor) -> tf.Tensor:
    """Return the value of `quantized`, with the gradient of `z`."""
    return z + tf.stop_gradient(quantized - z)


class Codebook:
    """The variables PREFIXcodebook and PREFIXcodebook_use, the moving average of each code's uses.

    Attributes:
        table: The codes' vectors. If `normalised`, each has the length 1.
    """

    def __init__(
        self, settings: Any, length: int, prefix: str = "", normalised: bool = False
    ) -> None:
        self._settings, self._prefix, count = settings, prefix, settings.num_embeddings
        self._variable = random_variable(
            f"{prefix}codebook", [count, length], "fan-in", trainable=not settings.use_ema
        )
        self._use = filled_variable(f"{prefix}codebook_use", [count], trainable=False)
        self.table = tf.nn.l2_normalize(self._variable, axis=1) if normalised else self._variable

    def quantize(
        self, z_e: tf.Tensor, commitment_cost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return each vector's nearest, its code, and the last two terms of the paper's equation 3.

        In training, the codebook moves after the step.
        """
        tower, codes = current_tower(), self._nearest(z_e)
        z_q = tf.gather(self.table, codes)
        loss = commitment_cost * mean_square(z_e - tf.stop_gradient(z_q))
        if not self._settings.use_ema:
            loss += mean_square(tf.stop_gradient(z_e) - z_q)
        if tower.training and not tower.is_frozen(self._variable):
            self._update(z_e, codes)
        return z_q, codes, loss

    def _nearest(self, z_e: tf.Tensor) -> tf.Tensor:
        """The k with the least |z - e_k|^2 is the k with the greatest z.e_k - |e_k|^2 / 2."""
        rows = tf.reshape(tf.stop_gradient(z_e), [-1, z_e.shape[-1]])
        products = tf.matmul(rows, self.table, transpose_b=True)
        closeness = tf.nn.bias_add(products, -0.5 * tf.reduce_sum(tf.square(self.table), axis=1))
        return tf.reshape(tf.argmax(closeness, axis=1, output_type=tf.int32), [-1, *z_e.shape[1:3]])

    def _update(self, z_e: tf.Tensor, codes: tf.Tensor) -> None:
        """Move the codes after the step as in appendix A.1, and restart those that are unused.

        The variable holds e_i = m_i / N_i, and not the paper's m_i.
        """
        tower, count, decay = current_tower(), self._settings.num_embeddings, self._settings.decay
        codebook, use = self._variable, self._use
        vectors, codes = tf.reshape(z_e, [-1, z_e.shape[-1]]), tf.reshape(codes, [-1])
        counts = tf.math.unsorted_segment_sum(tf.ones_like(codes, tf.float32), codes, count)
        sums = tf.math.unsorted_segment_sum(vectors, codes, count)

        # Each code draws a vector of the total batch. The part that holds it gives it; the others
        # give zeros.
        own, total = vectors.shape[0], vectors.shape[0] * tower.num_microbatches
        drawn = tf.random.stateless_uniform(
            [count], tower.step_seed(f"{self._prefix}restart"), 0, total, tf.int32
        )
        drawn -= tower.offset * (own // tower.size)
        is_own = to_float((drawn >= 0) & (drawn < own))[:, None]
        candidates = tf.gather(vectors, tf.clip_by_value(drawn, 0, own - 1)) * is_own

        def assignments(counts: tf.Tensor, sums: tf.Tensor, candidates: tf.Tensor) -> Assignments:
            new_use, new_codes = decay * use + (1 - decay) * counts, tf.convert_to_tensor(codebook)
            if self._settings.use_ema:
                pull = (1 - decay) * (sums - counts[:, None] * new_codes)
                new_codes += pull / tf.maximum(new_use, 1e-20)[:, None]
            mean_use = tf.reduce_mean(new_use)
            dead = new_use < self._settings.restart_below * mean_use
            revived_use = 2 * self._settings.restart_below * mean_use
            return [
                (codebook, tf.where(dead[:, None], candidates, new_codes)),
                (use, tf.where(dead, revived_use, new_use)),
            ]

        tower.after_step([counts, sums, candidates], assignments)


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
