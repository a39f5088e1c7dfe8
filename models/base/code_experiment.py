"""The base classes of experiments on the codes of a frozen tokenizer, such as priors."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorpack import Callback, Inferencer
from typing_extensions import TypeVar

from launcher.callbacks.metrics.base import Mean
from launcher.config import schema
from launcher.config.schema import Config, ModelSettings
from launcher.config.settings import Count, FromData, Natural
from launcher.core.arrays import Array, Weights, generator
from launcher.core.errors import InputError
from launcher.dataflows.datasets.load import READING_KEYS
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.images import CentreCrop, CodeExamples, ImageExamples, encoded
from launcher.models.base import fid
from launcher.models.base.capabilities import (
    BLOCK,
    Draw,
    SampleOptions,
    Sampler,
    Samples,
    StagedTokenizer,
    Tokenizer,
    choose_codes,
    sample_picture,
)
from launcher.models.base.context import Context, DatasetInfo, Dependency, Frozen
from launcher.models.base.dataset_experiment import with_values
from launcher.models.base.image_experiment import ImageExperiment
from launcher.models.base.tower import current_tower

_KEY = "trainer.vqvae_checkpoint_path"
_ROLE = "vqvae"  # checkpoints and manifests store any tokenizer under this name
# With READING_KEYS, these decide which examples the tokenizer had, and in which split.
_CHOOSING_KEYS = ("limit_train", "limit_val", "train_val_split", "bit_depth")

# (logits of each grid, row, column) -> each grid's code there.
Choose = Callable[[Array, int, int], Array]


class CodeSettings(ModelSettings):
    latent_shape: tuple[Count, Count] | FromData = None
    """[height, width] of the grid of codes.

    It follows from the tokenizer, and is checked if it is given.
    """
    num_embeddings: Count | FromData = None
    """The number of codes. It follows from the tokenizer, and is checked if it is given."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CodeDatasetInfo(DatasetInfo):
    """A data set of images, with the model that will encode them."""

    tokenizer: Any


S = TypeVar("S", bound=CodeSettings, default=Any)


class CodeExperiment(ImageExperiment[S]):
    """An experiment whose `build_graph` gets int32 codes and labels.

    If the config names no data, the tokenizer's own is used.
    """

    DatasetSettings = schema.DatasetSettings  # Codes are computed once, so nothing augments them.
    trains_on_pixels = False
    derived_keys = tuple(f"dataset.{key}" for key in _CHOOSING_KEYS)

    @property
    def tokenizer(self) -> Frozen:
        """The frozen model, a `Tokenizer`, with its weights."""
        return self.upstream[_ROLE]

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        path = config.trainer.vqvae_checkpoint_path or Path("runs/vqvae")
        return {_ROLE: Dependency(path, _KEY, Tokenizer, example="vqvae")}

    @classmethod
    def open_data(cls, config: Config, context: Context, purpose: Purpose) -> DatasetInfo:
        tokenizer = context.upstream[_ROLE].model
        filled = _fill_from_tokenizer(config, tokenizer)
        info = super().open_data(filled, context, purpose)
        own, theirs = filled.dataset, tokenizer.config.dataset
        if not config.model.image_shape and (own.name, own.path) != (theirs.name, theirs.path):
            _check_no_conversion_is_needed(info, _image_shape(tokenizer))
        return CodeDatasetInfo(**vars(info), tokenizer=tokenizer)

    @classmethod
    def open_fake_data(cls, config: Config, context: Context) -> DatasetInfo:
        tokenizer = context.upstream[_ROLE].model
        info = super().open_fake_data(_fill_from_tokenizer(config, tokenizer), context)
        return CodeDatasetInfo(**vars(info), tokenizer=tokenizer)

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        assert isinstance(info, CodeDatasetInfo)
        return super().fill_config(_fill_from_tokenizer(config, info.tokenizer), info)

    def inputs(self) -> list[tf.TensorSpec]:
        codes = tf.TensorSpec([None, *self.settings.latent_shape], tf.int32, "codes")
        return [codes, super().inputs()[1]]

    def served_inputs(self) -> list[tf.TensorSpec]:
        return super().inputs()[:1]

    def crop(self) -> CentreCrop:
        """Cut images as the tokenizer's evaluation does, if it has trained on resized crops."""
        tokenizer = self.tokenizer.model
        is_ours = isinstance(tokenizer, ImageExperiment)
        is_cropped = is_ours and tokenizer.training_crop_kind() == "resized-crop"
        return tokenizer.crop() if is_cropped else super().crop()

    def dataflow(self, training: bool) -> CodeExamples | None:
        split, tokenizer = self.data.train if training else self.data.val, self.tokenizer
        if split is None:
            return None

        def encode(batches: Iterator) -> Iterator[Array]:
            encoder = tokenizer.predictor(lambda images: {"codes": tokenizer.model.encode(images)})
            return (outputs["codes"] for _, outputs in encoder.map(batches))

        images = ImageExamples(split, self.crop())
        return encoded(images, encode, tokenizer.pretrained.fingerprint())


def _image_shape(tokenizer: Any) -> tuple[int, ...]:
    return tuple(tokenizer.get_input_signature()[0].shape[1:])


def _fill_from_tokenizer(config: Config, tokenizer: Any) -> Config:
    """Return the config with the tokenizer's shapes, and with its data if none is named."""
    if not (config.dataset.name or config.dataset.path):
        theirs = tokenizer.config.dataset
        given = config.dataset.model_dump(exclude_unset=True, exclude_none=True)
        unset = [key for key in READING_KEYS if key not in given]
        unset += [key for key in _CHOOSING_KEYS if key not in config.dataset.model_fields_set]
        inherited = {key: getattr(theirs, key) for key in ("name", "path", "more_paths", *unset)}
        config = with_values(config, "dataset", **inherited)
    shapes = {
        "image_shape": _image_shape(tokenizer),
        "num_embeddings": tokenizer.num_codes(),
        "latent_shape": tuple(tokenizer.grid_shape()),
    }
    for name, value in shapes.items():
        given = getattr(config.model, name)
        lacks_only_channels = name == "image_shape" and given == value[:2]
        if given not in (None, value) and not lacks_only_channels:
            raise InputError(
                f"model.{name} is {given}, but the tokenizer of {_KEY} has {value}. Leave it out."
            )
    return with_values(config, "model", **shapes)


def _check_no_conversion_is_needed(info: DatasetInfo, shape: tuple[int, ...]) -> None:
    """Refuse to resize other data, or to drop its colour, unless the user has asked for it."""
    size, channels = info.images.size or shape[:2], info.images.channels
    if size != shape[:2] or channels > shape[2]:
        raise InputError(
            f"{_KEY}: the tokenizer takes images of shape {list(shape)}, but the data's are "
            f"{[*size, channels]}. Train a VQ-VAE on this data, or have the images converted by "
            f"setting model.image_shape to {list(shape)}."
        )


class PriorSettings(CodeSettings, fid.FidSettings):
    num_labels: Natural | FromData = None
    """Classes to condition on. 0: none. null: what the data has."""


P = TypeVar("P", bound=PriorSettings, default=Any)


class Prior(CodeExperiment[P], Sampler):
    """Predicts each code from the class and the codes before it, row by row."""

    needs_labels = False

    # What a subclass defines

    def logits(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Return float32 [batch, height, width, codes], each given the codes before it."""
        raise NotImplementedError

    def generate(self, weights: Weights, labels: Array, choose: Choose, guidance: float) -> Array:
        """Return an int32 grid for each label, whose every code `choose` has picked."""
        raise NotImplementedError

    def why_unguided(self) -> str | None:
        """Return why the model cannot follow --guidance, or None if it can."""
        raise NotImplementedError

    # What follows from that

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        return super().dependencies_of(config) | fid.fid_dependencies(config.model)

    def build_graph(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tower, logits = current_tower(), self.logits(codes, labels)
        # The dense form, because the sparse one has no deterministic kernel on GPUs.
        log_probs = tf.reduce_sum(
            tf.one_hot(codes, logits.shape[-1]) * tf.nn.log_softmax(logits), axis=-1
        )
        loss = -tf.reduce_mean(log_probs, axis=[1, 2])
        tower.report(loss=loss, logits=logits)
        if tower.example_ids is not None:
            tower.report(**{fid.EXAMPLE_NUMBERS: tower.example_ids})
        return tf.reduce_mean(loss)

    def metrics(self) -> list[Inferencer]:
        return [Mean("loss"), *fid.of_samples(self)]

    def score_notes(self) -> dict[str, str]:
        return fid.fid_notes(self)

    def callbacks(self) -> list[Callback]:
        return [sample_picture(self)]

    def sampler(self, weights: Weights, options: SampleOptions) -> Draw:
        """Samples are decoded grids of codes. Unless one is chosen, the classes take turns."""
        classes, tokenizer = self.settings.num_labels, self.tokenizer
        if not classes:
            options.refuse("this prior was trained without classes", "label", "guidance")
        if reason := self.why_unguided():
            options.refuse(reason, "guidance")
        decode = tokenizer.predictor(lambda codes: {"images": tokenizer.model.decode(codes)})
        columns = range(self.settings.latent_shape[1])
        allowed = [range(self.settings.num_embeddings) for _ in columns]
        if isinstance(tokenizer.model, StagedTokenizer):
            allowed = list(map(tokenizer.model.codes_at, columns))

        def draw(block: int) -> Samples:
            numbers = range(block * BLOCK, (block + 1) * BLOCK)
            turns = np.array(numbers) % max(classes, 1)
            labels = (turns if options.label is None else np.full(BLOCK, options.label)).astype(
                np.int32
            )
            rngs = (generator("sample", options.seed, number) for number in numbers)
            uniforms = np.stack([rng.random(self.settings.latent_shape) for rng in rngs])

            def choose(logits: Array, row: int, column: int) -> Array:
                first, end = allowed[column].start, allowed[column].stop
                return first + choose_codes(logits[:, first:end], uniforms[:, row, column], options)

            codes = self.generate(weights, labels, choose, options.guidance)
            return Samples(decode(codes)["images"], labels if classes else None, codes)

        return draw

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        raise InputError(
            f"A {type(self).__name__.lower()} has no outputs for an image. Use sample, or export "
            "--format npz."
        )
