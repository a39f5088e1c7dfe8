"""`fid` and `kid` for a model that makes images: their keys, their backbone and their metrics."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.distributions import FeatureDistances, Features
from launcher.config.schema import ModelSettings
from launcher.config.settings import NOT_LOADED
from launcher.core.arrays import Array, Weights
from launcher.core.environment import HubName, WeightsSource
from launcher.core.errors import InputError
from launcher.models.backbones.registry import backbone_of
from launcher.models.base.capabilities import BLOCK, SampleOptions
from launcher.models.base.context import Dependency, Frozen

DEFAULT_BACKBONE = HubName("hf:timm/resnet18.a1_in1k")
EXAMPLE_NUMBERS = "example_numbers"  # the output that a model reports for `of_samples`

_ROLE = "fid_backbone"


class FidSettings(ModelSettings):
    fid: Annotated[bool, NOT_LOADED] = False
    """Evaluation also gives fid and kid. They compare only between runs with the same features."""
    fid_backbone: Annotated[WeightsSource | None, NOT_LOADED] = None
    """The source of those features: any weights that classifier loads. Giving it turns fid on.
    null: hf:timm/resnet18.a1_in1k.
    """
    fid_side: Annotated[Annotated[int, Field(ge=16, le=1024)] | None, NOT_LOADED] = None
    """The height and width at which that backbone sees the images. null: its own, such as 224."""


def fid_dependencies(settings: FidSettings) -> dict[str, Dependency]:
    """Return the backbone to load, if the config asks for fid."""
    if not (settings.fid or settings.fid_backbone):
        return {}
    source = settings.fid_backbone or DEFAULT_BACKBONE
    return {_ROLE: Dependency(source, "model.fid_backbone", loaded_by="classifier")}


def fid_notes(model: Any) -> dict[str, str]:
    """Return the words that name the features, or nothing without fid."""
    if not (dependency := fid_dependencies(model.settings).get(_ROLE)):
        return {}
    height, width, _ = _crop(model).shape
    return {"fid_features": f"{dependency.path} at {width}x{height}"}


def of_reconstructions(model: Any, images: str, reconstructions: str) -> list[Metric]:
    """Return the metric, if the config asks for it, for these two outputs of uint8 images."""

    def features_for(_: Weights) -> Features:
        extract = _extractor(model)
        return lambda real, made: (extract(real), extract(made))

    return [FeatureDistances(features_for, images, reconstructions)] if fid_notes(model) else []


def of_samples(model: Any) -> list[Metric]:
    """Return the metric, if the config asks for it, for a `Sampler` that is an `ImageExperiment`.

    Validation image i stands beside sample i, as `sample --seed` draws it with trainer.seed.
    """

    def features_for(weights: Weights) -> Features:
        extract, split, crop = _extractor(model), model.data.splits[-1], model.crop()
        draw = functools.lru_cache(2)(
            model.sampler(weights, SampleOptions(model.config.trainer.seed))
        )

        def features(numbers: Array) -> tuple[Array, Array]:
            real = [crop(split.image(number)) for number in numbers.tolist()]
            made = [draw(number // BLOCK).images[number % BLOCK] for number in numbers.tolist()]
            return extract(np.stack(real)), extract(np.stack(made))

        return features

    return [FeatureDistances(features_for, EXAMPLE_NUMBERS)] if fid_notes(model) else []


def check_colours(backbone: Frozen, channels: int, key: str) -> None:
    """Raise `InputError` unless images of this many channels can be shown to a backbone."""
    if channels not in (1, wanted := backbone.model.settings.image_shape[2]):
        raise InputError(f"{key} takes {wanted} channels, but the images have {channels}.")


def _crop(model: Any) -> Any:
    """Return the backbone's own preparation of an image, at model.fid_side."""
    backbone, side = model.upstream[_ROLE], model.settings.fid_side
    check_colours(backbone, model.settings.image_shape[2], "model.fid_backbone")
    crop, multiple = backbone.model.crop(), backbone_of(backbone.model.settings).side_multiple
    if side and side % multiple:
        raise InputError(
            f"model.fid_side should be a multiple of the backbone's patch, {multiple}."
        )
    return dataclasses.replace(crop, shape=(side, side, crop.shape[2])) if side else crop


def _extractor(model: Any) -> Callable[[Array], Array]:
    """Return the function that gives, for uint8 images, what `predict --features` would."""
    backbone, crop = model.upstream[_ROLE], _crop(model)
    network = backbone.predictor(lambda images: {"features": backbone.model.features(images)})

    def extract(images: Array) -> Array:
        parts = (images[start : start + BLOCK] for start in range(0, len(images), BLOCK))
        return np.concatenate(
            [network(np.stack(list(map(crop, part))))["features"] for part in parts]
        )

    return extract
