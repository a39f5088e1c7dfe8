"""The transformer one code at a time, with a cache of the keys and values of earlier positions.

It is NumPy because the work comes in thousands of small, dependent pieces.
"""

import itertools

import numpy as np

from launcher.core.arrays import Array, Weights
from launcher.core.variables import with_prefix
from launcher.models.base.prior import Choose

EPSILON = 1e-6  # of RMSNorm


def offset_indices(shape: tuple[int, int]) -> Array:
    """Return, for each position and each one before it, the number of their offset in the grid."""
    rows, columns = np.indices(shape, np.int32).reshape(2, -1)
    down, across = np.maximum(rows[:, None] - rows, 0), columns[:, None] - columns
    return down * (2 * shape[1] - 1) + across + shape[1] - 1


def generate(
    weights: Weights, shape: tuple[int, int], labels: Array, choose: Choose, guidance: float = 1.0
) -> Array:
    """Generate grids of codes in raster order.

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
