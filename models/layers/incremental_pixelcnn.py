"""The PixelCNN one code at a time.

Each activation is computed once, so a whole grid costs one forward pass.

It is NumPy because the work comes in thousands of small, dependent pieces.
"""

import itertools

import numpy as np

from launcher.core.arrays import Array, Weights
from launcher.core.variables import with_prefix
from launcher.models.base.prior import Choose


def generate(weights: Weights, shape: tuple[int, int], labels: Array, choose: Choose) -> Array:
    """Generate grids of codes in raster order.

    Args:
        weights: A trained PixelCNN's variables.
        shape: The height and the width of a grid.
        labels: The class of each grid.
        choose: Picks each grid's code at one position, from the logits there.

    Returns:
        int32 codes of shape [len(labels), height, width].
    """
    (height, width), table = shape, weights["embedding"]
    found = itertools.takewhile(
        bool, (with_prefix(weights, f"layer{number}/") for number in itertools.count())
    )
    layers = [_Layer(layer, labels, width) for layer in found]
    codes = np.zeros((len(labels), height, width), np.int32)
    for row in range(height):
        vertical = table[codes[:, row - 1]] * np.float32(row > 0)
        for layer in layers:
            vertical = layer.start_row(vertical)
        for column in range(width):
            horizontal = table[codes[:, row, column - 1]] * np.float32(column > 0)
            for layer in layers:
                horizontal = layer.step(horizontal, column)
            hidden = np.maximum(_linear(weights, "hidden", np.maximum(horizontal, 0)), 0)
            codes[:, row, column] = choose(_linear(weights, "logits", hidden), row, column)
    return codes


class _Layer:
    """One gated layer, with the inputs that are still in its kernels' receptive field.

    Those are a few rows for the vertical stack, and the current row for the horizontal one.
    """

    def __init__(self, weights: Weights, labels: Array, width: int) -> None:
        self._weights = weights
        rows, _, hiddens, _ = weights["vertical/W"].shape
        self._reach = rows - 1
        unconditioned = np.zeros((1, 2, 2 * hiddens), np.float32)
        self._bias = weights["class_bias"][labels] if "class_bias" in weights else unconditioned
        self._above = np.zeros((len(labels), rows, width + 2 * self._reach, hiddens), np.float32)
        self._left = np.zeros((len(labels), self._reach + width, hiddens), np.float32)

    def start_row(self, vertical: Array) -> Array:
        count, width, _ = vertical.shape
        self._above = np.roll(self._above, -1, axis=1)
        self._above[:, -1, self._reach : self._reach + width] = vertical
        windows = np.lib.stride_tricks.sliding_window_view(self._above, 2 * self._reach + 1, axis=2)
        from_above = _linear(
            self._weights, "vertical", windows.transpose(0, 2, 1, 4, 3).reshape(count * width, -1)
        )
        self._link = (
            _linear(self._weights, "link", from_above).reshape(count, width, -1) + self._bias[:, 1:]
        )
        return vertical + _gate(from_above.reshape(count, width, -1) + self._bias[:, :1])

    def step(self, horizontal: Array, column: int) -> Array:
        self._left[:, self._reach + column] = horizontal
        window = self._left[:, column : column + self._reach + 1].reshape(len(horizontal), -1)
        from_left = _linear(self._weights, "horizontal", window) + self._link[:, column]
        return horizontal + _linear(self._weights, "residual", _gate(from_left))


def _linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}/W"].reshape(x.shape[1], -1) + weights[f"{name}/b"]


def _gate(x: Array) -> Array:
    half = x.shape[-1] // 2
    return np.tanh(x[..., :half]) * (0.5 + 0.5 * np.tanh(0.5 * x[..., half:]))
