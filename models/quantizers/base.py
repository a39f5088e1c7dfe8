"""The interface of a quantiser."""

import abc
from typing import Any, ClassVar

import tensorflow as tf

from launcher.core.arrays import Array, Weights


class Quantizer(abc.ABC):
    """Turns each of the encoder's vectors into one or more codes, and codes back into vectors.

    It is made anew for each graph, and makes its variables with `get_variable`. A subclass sets
    `input_dim` and `num_codes`, in the class or in `__init__`.

    Args:
        settings: The config's `model` section.

    Attributes:
        input_dim: The length of the vectors that the encoder is to give.
        num_codes: Codes go from 0 to this, less 1.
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


def straight_through(z: tf.Tensor, quantized: tf.Tensor) -> tf.Tensor:
    """Return the value of `quantized`, with the gradient of `z`."""
    return z + tf.stop_gradient(quantized - z)
