"""What only some experiments can do.

An experiment has a capability if it has the protocol's methods; it does not derive from the
protocol. The launcher checks with `isinstance` or `issubclass`, and never by an experiment's name.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

import tensorflow as tf

from launcher.core.arrays import Array, Numbered, Weights
from launcher.dataflows.datasets.splits import Subset
from launcher.models.base.predictor import Predictor, TowerFunction
from launcher.models.base.pretrained import Pretrained
from launcher.models.base.sampling import Draw, SampleOptions

Files = Iterator[tuple[str, bytes] | str]  # a file's name and content, or a line for the terminal


@runtime_checkable
class ImagePredictor(Protocol):
    """A model that the command `predict` can run on image files."""

    def predicted_files(self, inputs: Subset) -> list[str]:
        """Return the names that `predict` will give, so that all are checked before any write."""

    def predict(self, weights: Weights, inputs: Subset) -> Files:
        """Run the model on images.

        Args:
            weights: The trained variables, by name.
            inputs: The images, of any size.

        Yields:
            The name and the content of each file to write, or a line to print.
        """


@runtime_checkable
class FeatureExtractor(Protocol):
    """A model whose backbone's features `predict --features` can write."""

    def features_file(self) -> str:
        """Return the name that `predict_features` will give."""

    def predict_features(self, weights: Weights, inputs: Subset) -> Files:
        """Do as `ImagePredictor.predict` does, with `features_file()` as the only file."""


@runtime_checkable
class LayeredRates(Protocol):
    """A model whose variables learn at different rates."""

    def rate_factor(self, variable: str) -> float:
        """Return what the learning rate of the variable of this name is multiplied by."""


@runtime_checkable
class ExportScorer(Protocol):
    """A model whose metrics read other outputs than `serve` gives."""

    def report_served(self, served: dict[str, tf.Tensor], *inputs: tf.Tensor) -> None:
        """Report what the best checkpoint's metric needs, from an export's outputs alone."""


@runtime_checkable
class Sampler(Protocol):
    """A model that the command `sample` can draw images from."""

    def sampler(self, weights: Weights, options: SampleOptions) -> Draw:
        """Return the function that draws a block of samples with these trained variables.

        Raises:
            InputError: The model cannot follow one of the options.
        """


@runtime_checkable
class PartExporter(Protocol):
    """A model of which `export --part` can write a part alone."""

    def served_parts(self) -> dict[str, tuple[list[tf.TensorSpec], TowerFunction]]:
        """Return, by name, the specs of each part's inputs and the function that builds it."""


@runtime_checkable
class ScoreNotes(Protocol):
    """A model whose scores mean little without a word on how they were made."""

    def score_notes(self) -> dict[str, str]:
        """Return text by name, which `eval` gives beside the scores, and a run at its start."""


@runtime_checkable
class WeightConverter(Protocol):
    """An experiment whose --load also takes weights from elsewhere."""

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Return the weights under this experiment's names, with the config that they imply."""


@runtime_checkable
class TiledEvaluator(Protocol):
    """A model whose validation images may be too large to evaluate whole, or a batch at a time."""

    def max_eval_batch_size(self) -> int:
        """Return how many examples a device takes at once if trainer.eval_batch_size is null."""

    def evaluate_in_tiles(
        self, network: Predictor, batches: Iterable[Numbered]
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield example numbers and outputs in order, as `network.map(batches)` would."""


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
