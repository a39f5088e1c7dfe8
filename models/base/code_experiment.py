"""The base class of experiments that work on the codes of a trained, frozen tokenizer."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from typing_extensions import TypeVar

from launcher.config.schema import Config, ModelSettings
from launcher.config.settings import Count, FromData
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.codes import CodeExamples, encoded
from launcher.dataflows.datasets.load import READING_KEYS
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.images import ImageExamples
from launcher.models.base.capabilities import Tokenizer
from launcher.models.base.context import Context, DatasetInfo, Dependency, Frozen
from launcher.models.base.dataset_experiment import with_values
from launcher.models.base.image_experiment import ImageExperiment

_KEY = "trainer.vqvae_checkpoint_path"
_ROLE = "vqvae"  # checkpoints and manifests store any tokenizer under this name
# With READING_KEYS, these decide which examples the tokenizer had, and in which split.
_CHOOSING_KEYS = ("limit_train", "limit_val", "train_val_split", "bit_depth")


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
        inherited = {key: getattr(theirs, key) for key in ("name", "path", *unset)}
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
