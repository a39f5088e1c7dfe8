"""FID and its kin for a model that makes images: their keys, their backbone and their metrics."""

import dataclasses
import functools
import re
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.distributions import FeatureDistances, Features, ScoreNames
from launcher.config.schema import ModelSettings
from launcher.config.settings import NOT_LOADED, NonNegative
from launcher.core.arrays import Array, Weights, digest
from launcher.core.environment import HubName, WeightsSource
from launcher.core.errors import InputError
from launcher.dataflows.cache import remembered
from launcher.dataflows.images import CentreCrop
from launcher.models.backbones import inception
from launcher.models.backbones.registry import backbone_of
from launcher.models.base.capabilities import BLOCK, SampleOptions
from launcher.models.base.context import Dependency, Frozen

DEFAULT_BACKBONE = HubName("hf:facebook/dinov2-small")
EXAMPLE_NUMBERS = "example_numbers"  # the output that a model reports for `of_samples`

_ROLE, _KEY = "fid_backbone", "model.fid_backbone"
_VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large"}  # by width


class FidSettings(ModelSettings):
    fid: Annotated[bool, NOT_LOADED] = False
    """Evaluation also gives the Fréchet and the kernel distance, precision and recall. Their names
    say which features they use.
    """
    fid_backbone: Annotated[WeightsSource | None, NOT_LOADED] = None
    """The source of those features: the .pth of the 2015 Inception network, or any weights that
    classifier loads. Giving it turns fid on. null: hf:facebook/dinov2-small.
    """
    fid_side: Annotated[Annotated[int, Field(ge=16, le=1024)] | None, NOT_LOADED] = None
    """The height and width at which that backbone sees the images. null: its own, such as 224."""


class GuidedFidSettings(FidSettings):
    fid_guidance: Annotated[NonNegative, NOT_LOADED] = 1.0
    """The scale of classifier-free guidance of the samples that are scored. 1: none."""


def fid_dependencies(settings: FidSettings) -> dict[str, Dependency]:
    """Return the backbone to load, if the config asks for fid."""
    if not (settings.fid or settings.fid_backbone):
        return {}
    source = settings.fid_backbone or DEFAULT_BACKBONE
    loader = inception.LOADER if str(source).lower().endswith(".pth") else "classifier"
    return {_ROLE: Dependency(source, _KEY, loaded_by=loader)}


def score_names(model: Any) -> ScoreNames | None:
    """Return the names of the scores, or None without fid. Only Inception's is plain fid."""
    if not fid_dependencies(model.settings):
        return None
    network = model.upstream[_ROLE].model
    if isinstance(network, inception.Inception):
        return ScoreNames("fid", "kid", "precision_inception", "recall_inception")
    settings = network.settings
    if (name := settings.backbone) == "resnet":
        name = f"{settings.mode}{settings.depth}"
    elif name in ("vit", "dinov2"):
        name += f"_{_VIT_SIZES.get(settings.vit.width, settings.vit.width)}"
    name = re.sub(r"\W", "_", name)
    return ScoreNames(*(f"{score}_{name}" for score in ("fd", "kd", "precision", "recall")))


def fid_notes(model: Any) -> dict[str, str]:
    """Return the words that name the features, or nothing without fid."""
    if not (dependency := fid_dependencies(model.settings).get(_ROLE)):
        return {}
    height, width = crop.shape[:2] if (crop := _crop(model)) else [inception.SIDE] * 2
    return {"fid_features": f"{dependency.path} at {width}x{height}"}


def of_reconstructions(model: Any, images: str, reconstructions: str) -> list[Metric]:
    """Return the metric, if the config asks for it, for these two outputs of uint8 images."""
    if not (names := score_names(model)):
        return []
    return [FeatureDistances(names, lambda _: _extractor(model), images, reconstructions)]


def of_samples(model: Any) -> list[Metric]:
    """Return the metric, if the config asks for it, for a `Sampler` that is an `ImageExperiment`.

    Validation image i stands beside sample i, as `sample --seed` draws it with trainer.seed.
    """
    guidance = getattr(model.settings, "fid_guidance", 1.0)
    options = SampleOptions(model.config.trainer.seed, guidance=guidance)

    def features_for(weights: Weights) -> Features:
        extract, split, crop = _extractor(model), model.data.splits[-1], model.crop()
        draw = functools.lru_cache(2)(model.sampler(weights, options))

        def features(numbers: Array) -> tuple[Array, Array]:
            real = [crop(split.image(number)) for number in numbers.tolist()]
            made = [draw(number // BLOCK).images[number % BLOCK] for number in numbers.tolist()]
            return extract(np.stack(real), np.stack(made))

        return features

    if not (names := score_names(model)):
        return []
    if guidance != 1 and (reason := model.why_unguided()):
        raise InputError(f"model.fid_guidance: {reason}. Leave it out.")
    return [FeatureDistances(names, features_for, EXAMPLE_NUMBERS)]


def check_colours(backbone: Frozen, channels: int, key: str) -> None:
    """Raise `InputError` unless images of this many channels can be shown to a backbone."""
    shape = backbone.model.settings.image_shape
    if channels not in (1, wanted := shape[2] if shape else 3):
        raise InputError(f"{key} takes {wanted} channels, but the images have {channels}.")


def _crop(model: Any) -> CentreCrop | None:
    """Return what resizes a whole image for the backbone, or None if it does that itself."""
    backbone, side = model.upstream[_ROLE], model.settings.fid_side
    check_colours(backbone, model.settings.image_shape[2], _KEY)
    if isinstance(backbone.model, inception.Inception):
        if side not in (None, inception.SIDE):
            raise InputError(f"model.fid_side: FID is defined at {inception.SIDE}. Leave it out.")
        return None
    crop, multiple = backbone.model.crop(), backbone_of(backbone.model.settings).side_multiple
    if side and side % multiple:
        raise InputError(
            f"model.fid_side should be a multiple of the backbone's patch, {multiple}."
        )
    shape = (side, side, crop.shape[2]) if side else crop.shape
    return dataclasses.replace(crop, shape=shape, share=1.0, resize="stretch")


def _extractor(model: Any) -> Features:
    """Return what gives the features of real images, which it caches, and of generated ones."""
    backbone, crop = model.upstream[_ROLE], _crop(model)
    network = backbone.predictor(lambda images: {"features": backbone.model.features(images)})
    how = digest(backbone.pretrained.fingerprint(), repr((backbone.model.settings, crop)))

    def extract(images: Array) -> Array:
        parts = (images[start : start + BLOCK] for start in range(0, len(images), BLOCK))
        fitted = (np.stack(list(map(crop, part))) if crop else part for part in parts)
        return np.concatenate([network(part)["features"] for part in fitted])

    def features(real: Array, made: Array) -> tuple[Array, Array]:
        kept = remembered(
            "features", digest(how, real), lambda: {"features": extract(real)}, is_scan=False
        )
        return kept["features"], extract(made)

    return features
