"""What only some experiments can do.

An experiment declares a capability by deriving from its class. The launcher checks with
`isinstance` or `issubclass`, and never by an experiment's name. A custom tokenizer only needs to
have the methods.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np
import tensorflow as tf

from launcher.callbacks.image_summary import ImageSummary
from launcher.callbacks.pictures import Legend, sample_grid
from launcher.core.arrays import Array, Numbered, Weights, generator
from launcher.core.errors import InputError
from launcher.dataflows.datasets.wnids import english_names
from launcher.models.backbones import published
from launcher.models.base.context import Pretrained
from launcher.models.base.predictor import Predictor

# Sample i depends on the seed and i alone. Samples are always drawn in the same whole blocks, since
# a row's rounding can depend on its batch.
BLOCK = 32


@dataclasses.dataclass(frozen=True)
class SampleOptions:
    """The flags of the command `sample`.

    Attributes:
        seed: The same seed gives the same samples.
        label: The class to condition on, or None for each in turn.
        temperature: 1 is the model's own distribution, and less gives more typical images.
        top_k: Draw each code from only this many of the most probable.
        top_p: Draw it from the fewest of the most probable that have this much probability.
        guidance: The scale of classifier-free guidance. 1 is none.
        steps: Of a diffusion model's solver, or None for the config's.
        solver: euler or heun, or None for the config's.
    """

    seed: int = 0
    label: int | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    guidance: float = 1.0
    steps: int | None = None
    solver: str | None = None

    def labels(self, block: int, classes: int) -> Array:
        """Return the int32 class of each sample of a block. By default they take turns."""
        turns = np.arange(block * BLOCK, (block + 1) * BLOCK) % max(classes, 1)
        return (turns if self.label is None else np.full(BLOCK, self.label)).astype(np.int32)

    def generators(self, block: int) -> list[np.random.Generator]:
        """Return the generator of each sample of a block."""
        numbers = range(block * BLOCK, (block + 1) * BLOCK)
        return [generator("sample", self.seed, number) for number in numbers]

    def refuse(self, reason: str, *names: str) -> None:
        """Raise `InputError` if one of these options, which a model cannot follow, is given."""
        for name in names:
            if getattr(self, name) != getattr(SampleOptions, name):
                flag = "class" if name == "label" else name.replace("_", "-")
                raise InputError(f"--{flag}: {reason}. Leave it out.")


class Samples(NamedTuple):
    """uint8 images and, where a model has them, their int32 labels and codes."""

    images: Array
    labels: Array | None = None
    codes: Array | None = None

    def first(self, count: int) -> "Samples":
        """Return at most this many."""
        return Samples._make(None if column is None else column[:count] for column in self)


Draw = Callable[[int], Samples]  # takes b, and gives the samples b * BLOCK to (b + 1) * BLOCK - 1


def first_samples(draw: Draw, count: int) -> Iterator[Samples]:
    """Yield the samples 0 to `count` - 1, a block at a time."""
    return (draw(start // BLOCK).first(count - start) for start in range(0, count, BLOCK))


def sample_picture(model: Any) -> ImageSummary:
    """Return the callback that draws a `Sampler`'s first samples of trainer.seed."""
    trainer = model.config.trainer

    def draw(weights: Weights) -> Array:
        sampler = model.sampler(weights, SampleOptions(trainer.seed))
        images, labels, _ = zip(*first_samples(sampler, trainer.num_examples_to_generate))
        of_rows = None if labels[0] is None else np.concatenate(labels)
        return sample_grid(np.concatenate(images), of_rows, english_names(model.class_names))

    return ImageSummary("samples", draw)


def choose_codes(logits: Array, uniforms: Array, options: SampleOptions) -> Array:
    """Draw a code for each row of logits: by temperature, then top-k, then top-p.

    Args:
        logits: [rows, codes].
        uniforms: A number of 0 to 1 for each row, which is all the randomness.
        options: The temperature and the two limits.
    """
    if not options.temperature:
        return logits.argmax(axis=1)
    order = np.argsort(-logits, axis=1, kind="stable")[:, : options.top_k]
    ranked = np.take_along_axis(logits, order, axis=1).astype(np.float64)
    with np.errstate(over="ignore"):
        totals = np.exp((ranked - ranked[:, :1]) / options.temperature).cumsum(axis=1)
    rows = np.arange(len(logits))
    last = (totals < options.top_p * totals[:, -1:]).sum(axis=1)
    return order[rows, (totals < (uniforms * totals[rows, last])[:, None]).sum(axis=1)]


class FeatureExtractor:
    """A model whose backbone's features `predict --features` can write."""

    def features(self, images: tf.Tensor) -> tf.Tensor:
        """Return a float32 vector for each image."""
        raise NotImplementedError


class FlipAverager:
    """A model that --tta can average over the flips that it was trained with."""

    def flips(self: Any) -> list[tuple[int, ...]]:
        """Return the axes of NHWC images that each flip reverses, or no flips without --tta."""
        if not self._launch_context.tta:
            return []
        if (flip := self.config.dataset.flip) in ("none", False):
            raise InputError(
                "--tta: the model was trained without flips, which may change the answer. Leave it "
                f"out, or add --set dataset.flip={'horizontal' if flip else 'true'}"
            )
        return [(2,), (1,), (1, 2)] if flip == "both" else [(2,)]


class ExportScorer:
    """A model whose metrics read other outputs than `serve` gives.

    Attributes:
        ranks_outputs: Whether `serve` sorts its rows by score. Rounding then reorders them, so two
            exports cannot be compared row by row.
    """

    ranks_outputs: ClassVar[bool] = False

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
    """An experiment whose --load also takes weights from elsewhere.

    Attributes:
        takes_pth: Whether, as another model's dependency, it takes a state dict of PyTorch.
    """

    takes_pth: ClassVar[bool] = False

    @classmethod
    def check_architecture(cls, name: str, hub_config: dict[str, Any]) -> None:
        """Refuse weights by their config.json, before the download. This accepts the backbones."""
        published.check_architecture(name, hub_config)

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Return the weights under this experiment's names, with the config that they imply."""
        raise NotImplementedError


class Illustrator:
    """A model that draws its validation examples itself, with the truth and the prediction."""

    panel_names: ClassVar[tuple[str, ...]]

    def illustrate(self, weights: Weights, indices: Sequence[int]) -> Iterator[list[Array]]:
        """Yield uint8 images for each of these examples, as `panel_names` lists them."""
        raise NotImplementedError

    def legend(self) -> Legend:
        """Return the classes that the panels' colours stand for, if they do."""
        raise NotImplementedError


class HeadFitter:
    """A model that can fit a new head to the weights of --load, before the first step."""

    def fitted_head(self, weights: Weights, check: Callable[[], None]) -> dict[str, Array]:
        """Return the head's first values by name, or {} to leave them random.

        Args:
            weights: The values of all other variables.
            check: To be called now and then. It raises if the work should stop.
        """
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
class Autoencoder(Protocol):
    """A model that turns an image into a grid of real vectors and back, which `diffusion` needs."""

    def latents(self, images: tf.Tensor) -> tf.Tensor:
        """Return float32 latents of shape [batch, *latent_shape()] for uint8 NHWC images."""

    def from_latents(self, latents: tf.Tensor) -> tf.Tensor:
        """Return uint8 NHWC images for such latents."""

    def latent_shape(self) -> tuple[int, int, int]:
        """Return the height, the width and the channels of an image's latents."""


@runtime_checkable
class StagedTokenizer(Protocol):
    """A `Tokenizer` in whose grid a column may hold only some of the codes."""

    def codes_at(self, column: int) -> range:
        """Return the codes that can stand in this column."""
