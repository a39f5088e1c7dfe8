"""A decoder-only transformer as a prior, after Esser et al. 2021 ("Taming Transformers")."""

import itertools
from typing import Annotated, Self

import numpy as np
import tensorflow as tf
from pydantic import model_validator

from launcher.config.settings import TRAINING_ONLY, Count, Fraction, Positive
from launcher.core.arrays import Array, Weights
from launcher.core.variables import with_prefix
from launcher.models.base.code_experiment import Choose, Prior, PriorSettings
from launcher.models.layers.attention import TransformerBlock
from launcher.models.layers.linear import dense, to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.regularization import class_rows, drop_probabilities, why_unguided
from launcher.models.layers.variables import filled_variable, random_variable

_MASKED = -1e9

EPSILON = 1e-6  # of RMSNorm


class TransformerSettings(PriorSettings):
    learning_rate: Positive = 3e-3
    """The base learning rate, which trainer.schedule varies."""
    num_layers: Count = 3
    """Blocks of attention and an MLP."""
    num_hiddens: Count = 128
    """Channels of a token."""
    num_heads: Count = 4
    """Attention heads. Their number must divide model.num_hiddens."""
    mlp_ratio: Count = 2
    """The MLP's hidden units, as a multiple of model.num_hiddens."""
    label_dropout: Annotated[Fraction, TRAINING_ONLY] = 0.1
    """The probability that training hides an example's class, which sample --guidance needs."""
    stochastic_depth: Annotated[Fraction, TRAINING_ONLY] = 0.0
    """The probability that training skips a branch of the last block for an example. It rises to
    this linearly over the blocks.
    """

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.num_hiddens % self.num_heads:
            raise ValueError("model.num_heads should divide model.num_hiddens")
        return self


class Transformer(Prior[TransformerSettings]):
    """A prior in which each position attends to all before it.

    A position's token is the sum of four embeddings: of the code before it, the code above it,
    the position and the class. Attention has a learned bias for each offset in the grid.
    """

    Settings = TransformerSettings
    defaults = {
        "trainer": {
            "batch_size": 32,
            "max_epochs": 3,
            "optimizer": "adamw",
            "beta2": 0.95,
            "weight_decay": 0.05,
            "schedule": {"type": "cosine", "warmup": 0.05},
        }
    }
    head, class_axis = ("^classes$",), 0

    def logits(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        settings, x = self.settings, self._embed(codes, labels)
        drops = drop_probabilities(settings.stochastic_depth, settings.num_layers)
        for number, drop in enumerate(drops):
            x = recompute_grad(f"block{number}", self._block(drop), x)
        rows = tf.reshape(_rms_norm(x), [-1, settings.num_hiddens])
        logits = to_float(dense("logits", rows, settings.num_embeddings))
        return tf.reshape(logits, [-1, *settings.latent_shape, settings.num_embeddings])

    def _embed(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Return float32 [batch, positions, channels]. Each table's last row stands for none."""
        settings = self.settings
        (height, width), none = settings.latent_shape, settings.num_embeddings

        def table(name: str, rows: int) -> tf.Variable:
            return random_variable(
                name, [rows, settings.num_hiddens], "fan-in", fan_in=settings.num_hiddens
            )

        def shifted(count: int) -> tf.Tensor:
            flat = tf.reshape(codes, [-1, height * width])
            return tf.pad(flat, [[0, 0], [count, 0]], constant_values=none)[:, : height * width]

        labels = class_rows(labels, settings.num_labels, settings.label_dropout)
        return (
            tf.gather(table("before", none + 1), shifted(1))
            + tf.gather(table("above", none + 1), shifted(width))
            + table("positions", height * width)
            + tf.gather(table("classes", settings.num_labels + 1), labels)[:, None]
        )

    def _block(self, drop: float) -> TransformerBlock:
        return TransformerBlock(
            heads=self.settings.num_heads,
            mlp_width=self.settings.mlp_ratio * self.settings.num_hiddens,
            norm=lambda _, x: _rms_norm(x),
            bias=self._bias,
            activation=tf.nn.relu,
            initializer="fan-in",
            drop=drop,
            places=(("attention", ""), ("mlp", "")),
        )

    def _bias(self) -> tf.Tensor:
        offsets = offset_indices(self.settings.latent_shape)
        table = filled_variable("offset_bias", [offsets.max() + 1, self.settings.num_heads])
        later = 1 - np.tri(len(offsets), dtype=np.float32)
        return tf.transpose(tf.gather(table, offsets), [2, 0, 1]) + _MASKED * later

    def generate(self, weights: Weights, labels: Array, choose: Choose, guidance: float) -> Array:
        return generate(weights, self.settings.latent_shape, labels, choose, guidance)

    def why_unguided(self) -> str | None:
        return why_unguided(self.settings)


def _rms_norm(x: tf.Tensor) -> tf.Tensor:
    """Apply RMSNorm (Zhang and Sennrich 2019), with the variable norm/gamma."""
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + EPSILON)
    return x * scale * filled_variable("norm/gamma", x.shape[-1:], 1)


def offset_indices(shape: tuple[int, int]) -> Array:
    """Return, for each position and each one before it, the number of their offset in the grid."""
    rows, columns = np.indices(shape, np.int32).reshape(2, -1)
    down, across = np.maximum(rows[:, None] - rows, 0), columns[:, None] - columns
    return down * (2 * shape[1] - 1) + across + shape[1] - 1


def generate(
    weights: Weights, shape: tuple[int, int], labels: Array, choose: Choose, guidance: float = 1.0
) -> Array:
    """Generate grids of codes in raster order.

    It caches the keys and values of earlier positions.
    It uses NumPy because the work comes in thousands of small, dependent pieces.

    Args:
        weights: A trained transformer's variables.
        shape: The height and the width of a grid.
        labels: The class of each grid.
        choose: Picks each grid's code at one position, from the logits there.
        guidance: The logits are those without the class, plus this times what the class adds.

    Returns:
        int32 codes of shape [len(labels), height, width].
    """
    count, width, offsets = len(labels), shape[1], offset_indices(shape)
    copies = 1 if guidance == 1 else 2
    classes = weights["classes"][np.concatenate([labels, np.full(count * (copies - 1), -1)])]
    found = itertools.takewhile(
        bool, (with_prefix(weights, f"block{number}/") for number in itertools.count())
    )
    blocks = [_Block(block, len(classes), len(offsets)) for block in found]
    codes = np.full((count, width + len(offsets)), -1, np.int32)  # after a row of none
    for position, own_offsets in enumerate(offsets):
        tokens = (
            weights["before"][codes[:, width + position - 1]] + weights["above"][codes[:, position]]
        )
        x = np.tile(tokens + weights["positions"][position], (copies, 1)) + classes
        for block in blocks:
            x = block.step(x, own_offsets[: position + 1])
        logits = _dense(weights, "logits", _normed(weights, "norm", x))
        if copies > 1:
            logits = logits[count:] + guidance * (logits[:count] - logits[count:])
        codes[:, width + position] = choose(logits, *divmod(position, width))
    return codes[:, width:].reshape(count, *shape)


class _Block:
    """One block, with the keys and the values of the positions that it has seen."""

    def __init__(self, weights: Weights, count: int, length: int) -> None:
        self._attention, self._mlp = (
            with_prefix(weights, "attention/"),
            with_prefix(weights, "mlp/"),
        )
        heads, channels = self._attention["offset_bias"].shape[1], len(self._mlp["fc1/W"])
        self._keys, self._values = np.zeros(
            (2, count, heads, length, channels // heads), np.float32
        )

    def step(self, x: Array, offsets: Array) -> Array:
        """Take the next position's tokens, and its offsets to itself and all before it."""
        attention, (count, heads, _, size), seen = self._attention, self._keys.shape, len(offsets)
        normed = _normed(attention, "norm", x)
        query, self._keys[:, :, seen - 1], self._values[:, :, seen - 1] = (
            _dense(attention, name, normed).reshape(count, heads, size)
            for name in ("query", "key", "value")
        )
        scores = (self._keys[:, :, :seen] @ query[..., None])[..., 0] * size**-0.5
        scores += attention["offset_bias"][offsets].T
        shares = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed = (shares[:, :, None] @ self._values[:, :, :seen])[:, :, 0] / shares.sum(
            2, keepdims=True
        )
        x = x + _dense(attention, "projection", mixed.reshape(count, -1))
        hidden = np.maximum(_dense(self._mlp, "fc1", _normed(self._mlp, "norm", x)), 0)
        return x + _dense(self._mlp, "fc2", hidden)


def _dense(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}/W"] + weights[f"{name}/b"]


def _normed(weights: Weights, name: str, x: Array) -> Array:
    return (
        x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + EPSILON) * weights[f"{name}/gamma"]
    )
