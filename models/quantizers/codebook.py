"""A learned table of vectors, which several quantisers search and update."""

from typing import Any

import tensorflow as tf

from launcher.models.base.tower import Assignments, current_tower
from launcher.models.layers.image_quality import mean_square
from launcher.models.layers.linear import to_float
from launcher.models.layers.variables import filled_variable, random_variable

CODEBOOK_KEYS = ("num_embeddings", "commitment_cost", "use_ema", "decay", "restart_below")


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
