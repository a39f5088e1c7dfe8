"""Gated PixelCNN.

Van den Oord et al., "Conditional Image Generation with PixelCNN Decoders", 2016.
"""

import itertools
from typing import Annotated

import numpy as np
import tensorflow as tf
from pydantic import Field

from launcher import current_tower
from launcher.config.settings import Count
from launcher.core.arrays import Array, Weights
from launcher.core.variables import with_prefix
from launcher.models.base.code_experiment import Choose, Prior, PriorSettings
from launcher.models.layers.linear import add_bias, conv, to_float
from launcher.models.layers.variables import filled_variable, random_variable, scope


class PixelCNNSettings(PriorSettings):
    num_layers: Count = 6
    """Gated layers."""
    num_hiddens: Count = 64
    """Channels of each stack."""
    reach: Annotated[int, Field(ge=1, le=16)] = 1
    """How many codes up and to each side a layer sees. 1 is the paper's masked 3x3."""


class PixelCNN(Prior[PixelCNNSettings]):
    """A prior of gated convolutions, in a vertical and a horizontal stack."""

    Settings = PixelCNNSettings
    defaults = {"model": {"learning_rate": 3e-3}, "trainer": {"batch_size": 32, "max_epochs": 3}}
    head, class_axis = ("/class_bias$",), 0

    def logits(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Return the logits of each code, given the codes before it and the label.

        No kernel is masked. The inputs are shifted once, down and right, and layers pad only above
        and left.
        """
        hiddens, reach = self.settings.num_hiddens, self.settings.reach
        count = self.settings.num_labels
        table = random_variable(
            "embedding", [self.settings.num_embeddings, hiddens], "fan-in", fan_in=1
        )
        x = tf.cast(tf.gather(table, codes), current_tower().dtype)
        vertical, horizontal = padded(x, above=1)[:, :-1], padded(x, left=1)[:, :, :-1]
        for number in range(self.settings.num_layers):
            with scope(f"layer{number}"):
                from_above = causal_conv("vertical", vertical, reach + 1, reach, reach)
                from_left = causal_conv("horizontal", horizontal, 1, reach, 0)
                from_left += conv("link", from_above, 2 * hiddens, 1)
                if count:  # equation 4
                    bias = tf.cast(
                        tf.gather(filled_variable("class_bias", [count, 2, 2 * hiddens]), labels),
                        x.dtype,
                    )
                    from_above += bias[:, None, :1]
                    from_left += bias[:, None, 1:]
                vertical += gate(from_above)
                horizontal += conv("residual", gate(from_left), hiddens, 1)
        hidden = tf.nn.relu(conv("hidden", tf.nn.relu(horizontal), 2 * hiddens, 1))
        return to_float(conv("logits", hidden, self.settings.num_embeddings, 1))

    def generate(self, weights: Weights, labels: Array, choose: Choose, guidance: float) -> Array:
        return generate(weights, self.settings.latent_shape, labels, choose)

    def why_unguided(self) -> str:
        return "a pixelcnn never trains without its class, as a transformer does"


def padded(x: tf.Tensor, above: int = 0, left: int = 0, right: int = 0) -> tf.Tensor:
    """Pad NHWC `x` with this many rows and columns of zeros."""
    return tf.pad(x, [[0, 0], [above, 0], [left, right], [0, 0]])


def causal_conv(name: str, x: tf.Tensor, rows: int, left: int, right: int) -> tf.Tensor:
    """Convolve to twice the channels, without looking below.

    The kernel covers this row and the `rows - 1` above it, and `left` and `right` more columns.
    """
    with scope(name):
        kernel = random_variable(
            "W", [rows, left + 1 + right, x.shape[-1], 2 * x.shape[-1]], "fan-in"
        )
        return add_bias(
            tf.nn.conv2d(padded(x, rows - 1, left, right), tf.cast(kernel, x.dtype), 1, "VALID")
        )


def gate(x: tf.Tensor) -> tf.Tensor:
    """Apply the gated activation of equation 2, which halves the channels."""
    value, opening = tf.split(x, 2, axis=-1)
    return tf.tanh(value) * tf.sigmoid(opening)


def generate(weights: Weights, shape: tuple[int, int], labels: Array, choose: Choose) -> Array:
    """Generate grids of codes in raster order.

    Each activation is computed once, so a whole grid costs one forward pass.
    It uses NumPy because the work comes in thousands of small, dependent pieces.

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
