"""What only some experiments can do.

An experiment declares a capability by deriving from its class. The launcher checks with
`isinstance` or `issubclass`, and never by an experiment's name. A custom tokenizer only needs to
have the methods.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

import tensorflow as tf

from launcher.core.arrays import Array, Numbered, Weights
from launcher.models.base.predictor import Predictor
from launcher.models.base.pretrained import Pretrained
from launcher.models.base.sampling import Draw, SampleOptions


class FeatureExtractor:
    """A model whose backbone's features `predict --features` can write."""

    def features(self, images: tf.Tensor) -> tf.Tensor:
        """Return a float32 vector for each image."""
        raise NotImplementedError


class ExportScorer:
    """A model whose metrics read other outputs than `serve` gives."""

    def report_served(self, served: dict[str, tf.Tensor], *inputs: tf.Tensor) -> None:
        """Report what the best checkpoint's metric needs, from an export's outputs alone."""
        raise NotImplementedError


class Sampler:
    """A model that the command `sample` can draw images from."""

    def sampler(self, weights: Weights, options: SampleOptions) -> Draw:
        """Return the function that draws a block of samples with these trained variables.

        Raises:
            InputError: The model cannot follow one of the options.
        """
        raise NotImplementedError


class WeightConverter:
    """An experiment whose --load also takes weights from elsewhere."""

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Return the weights under this experiment's names, with the config that they imply."""
        raise NotImplementedError


class TiledEvaluator:
    """A model whose validation images may be too large to evaluate whole, or a batch at a time."""

    def max_eval_batch_size(self) -> int:
        """Return how many examples a device takes at once if trainer.eval_batch_size is null."""
        raise NotImplementedError

    def evaluate_in_tiles(
        self, network: Predictor, batches: Iterable[Numbered]
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield example numbers and outputs in order, as `network.map(batches)` would."""
        raise NotImplementedError


@runtime_checkable
class Tokenizer(Protocol):
    """A model that turns an image into a grid of discrete codes and back.

    `pixelcnn`, `transformer` and `embedding` work on the codes of any trained run whose experiment
    is one. They give it images of the shape of its first input.
    """

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        """Return int32 codes of shape [batch, *grid_shape()] for uint8 NHWC images."""

    def decode(self, codes: tf.Tensor) -> tf.Tensor:
        """Return uint8 NHWC images for int32 codes of shape [batch, *grid_shape()]."""

    def grid_shape(self) -> tuple[int, int]:
        """Return the height and the width of an image's grid of codes."""

    def num_codes(self) -> int:
        """Return the number of different codes."""

    def code_vectors(self, weights: Weights) -> Array:
        """Return a float32 vector for each code, as [num_codes(), length], from trained weights."""


@runtime_checkable
class StagedTokenizer(Protocol):
    """A `Tokenizer` in whose grid a column may hold only some of the codes."""

    def codes_at(self, column: int) -> range:
        """Return the codes that can stand in this column."""
