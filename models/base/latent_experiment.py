"""The base class of experiments that work on what a frozen autoencoder makes of images."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from launcher.config.schema import Config
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.datasets.load import READING_KEYS
from launcher.dataflows.datasets.splits import Purpose, Subset
from launcher.dataflows.images import CentreCrop, CodeExamples, ImageExamples, encoded
from launcher.models.base.context import Context, DatasetInfo, Frozen
from launcher.models.base.dataset_experiment import with_values
from launcher.models.base.experiment import S
from launcher.models.base.image_experiment import ImageExperiment
from launcher.models.recipes import LARGEST_NATIVE_SIDE

KEY = "trainer.vqvae_checkpoint_path"
ROLE = "vqvae"  # checkpoints and manifests store any tokenizer under this name
# With READING_KEYS, these decide which examples the tokenizer had, and in which split.
_CHOOSING_KEYS = ("limit_train", "limit_val", "train_val_split", "bit_depth")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentDatasetInfo(DatasetInfo):
    """A data set of images, with the model that will encode them."""

    tokenizer: Frozen


class LatentExperiment(ImageExperiment[S]):
    """An experiment whose `dependencies_of` may name a tokenizer, in the role `ROLE`.

    A run's tokenizer keeps its image shape, and gives its data if the config names none. A
    published one takes images of any size.
    """

    derived_keys = tuple(f"dataset.{key}" for key in _CHOOSING_KEYS)

    @functools.cached_property
    def tokenizer(self) -> Frozen:
        """The frozen model, with its weights."""
        return _sized(self.upstream[ROLE], self.settings.image_shape)

    @classmethod
    def keys_from(cls, tokenizer: Any) -> dict[str, Any]:
        """Return the keys of `model`, beside image_shape, that follow from the tokenizer."""
        return {}

    @classmethod
    def open_data(cls, config: Config, context: Context, purpose: Purpose) -> DatasetInfo:
        if not (tokenizer := context.upstream.get(ROLE)):
            return super().open_data(config, context, purpose)
        filled = _with_its_data(config, tokenizer)
        info = super().open_data(filled, context, purpose)
        own, theirs = filled.dataset, tokenizer.model.config.dataset
        is_other = (own.name, own.path) != (theirs.name, theirs.path)
        if is_other and not (config.model.image_shape or _is_published(tokenizer)):
            _check_no_conversion_is_needed(info, _image_shape(tokenizer))
        return _with_tokenizer(info, tokenizer, config)

    @classmethod
    def open_fake_data(cls, config: Config, context: Context) -> DatasetInfo:
        if not (tokenizer := context.upstream.get(ROLE)):
            return super().open_fake_data(config, context)
        shape = _image_shape(_sized(tokenizer, config.model.image_shape))
        info = super().open_fake_data(with_values(config, "model", image_shape=shape), context)
        return _with_tokenizer(info, tokenizer, config)

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        if not isinstance(info, LatentDatasetInfo):
            return super().fill_config(config, info)
        keys = {"image_shape": _image_shape(info.tokenizer)} | cls.keys_from(info.tokenizer.model)
        for name, value in keys.items():
            given = getattr(config.model, name)
            lacks_only_channels = name == "image_shape" and given == value[:2]
            if given not in (None, value) and not lacks_only_channels:
                raise InputError(
                    f"model.{name} is {given}, but the tokenizer of {KEY} has {value}. Leave it "
                    "out."
                )
        config = with_values(_with_its_data(config, info.tokenizer), "model", **keys)
        return super().fill_config(config, info)

    def crop(self) -> CentreCrop:
        """Cut images as the tokenizer's evaluation does, if it has trained on resized crops."""
        tokenizer = self.tokenizer.model if ROLE in self.upstream else None
        if isinstance(tokenizer, ImageExperiment) and (
            tokenizer.training_crop_kind() == "resized-crop"
        ):
            return tokenizer.crop()
        return super().crop()

    def encoded(self, split: Subset, encode: Callable[[tf.Tensor], tf.Tensor]) -> CodeExamples:
        """Return a split with what `encode`, a method of the tokenizer, gives for each image."""

        def of_batches(batches: Iterator) -> Iterator[Array]:
            encoder = self.tokenizer.predictor(lambda images: {"codes": encode(images)})
            return (outputs["codes"] for _, outputs in encoder.map(batches))

        fingerprint = f"{self.tokenizer.pretrained.fingerprint()} {encode.__name__}"
        return encoded(ImageExamples(split, self.crop()), of_batches, fingerprint)


def _is_published(tokenizer: Frozen) -> bool:
    return "dataset" not in tokenizer.pretrained.config


def _image_shape(tokenizer: Frozen) -> tuple[int, ...]:
    return tuple(tokenizer.model.get_input_signature()[0].shape[1:])


def _sized(tokenizer: Frozen, size: tuple[int, ...] | None) -> Frozen:
    """Return a published tokenizer for images of this height and width, and any other as it is."""
    if not (size and _is_published(tokenizer)):
        return tokenizer
    model, shape = tokenizer.model, (*size[:2], _image_shape(tokenizer)[2])
    config = with_values(model.config, "model", image_shape=shape)
    return Frozen(model.with_context(config, Context(model.devices)), tokenizer.pretrained)


def _with_tokenizer(info: DatasetInfo, tokenizer: Frozen, config: Config) -> LatentDatasetInfo:
    own = info.images.size
    size = config.model.image_shape or (own if own and max(own) <= LARGEST_NATIVE_SIDE else None)
    return LatentDatasetInfo(**vars(info), tokenizer=_sized(tokenizer, size))


def _with_its_data(config: Config, tokenizer: Frozen) -> Config:
    """Return the config with the tokenizer's data, if it names none."""
    if config.dataset.name or config.dataset.path or _is_published(tokenizer):
        return config
    theirs = tokenizer.model.config.dataset
    given = config.dataset.model_dump(exclude_unset=True, exclude_none=True)
    unset = [key for key in READING_KEYS if key not in given]
    unset += [key for key in _CHOOSING_KEYS if key not in config.dataset.model_fields_set]
    inherited = {key: getattr(theirs, key) for key in ("name", "path", "more_paths", *unset)}
    return with_values(config, "dataset", **inherited)


def _check_no_conversion_is_needed(info: DatasetInfo, shape: tuple[int, ...]) -> None:
    """Refuse to resize other data, or to drop its colour, unless the user has asked for it."""
    size, channels = info.images.size or shape[:2], info.images.channels
    if size != shape[:2] or channels > shape[2]:
        raise InputError(
            f"{KEY}: the tokenizer takes images of shape {list(shape)}, but the data's are "
            f"{[*size, channels]}. Train a VQ-VAE on this data, or have the images converted by "
            f"setting model.image_shape to {list(shape)}."
        )
