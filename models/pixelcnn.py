"""Gated PixelCNN.

Van den Oord et al., "Conditional Image Generation with PixelCNN Decoders", 2016.
"""

from typing import Annotated

import tensorflow as tf
from pydantic import Field

from launcher.config.settings import Count
from launcher.core.arrays import Array, Weights
from launcher.models.base.prior import Choose, Prior, PriorSettings
from launcher.models.base.tower import current_tower
from launcher.models.layers.incremental_pixelcnn import generate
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
    head = ("/class_bias$",)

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
