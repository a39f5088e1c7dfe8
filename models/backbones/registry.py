"""The backbones by name, and which of them foreign weights belong to."""

import dataclasses
import re
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from launcher.core.errors import InputError
from launcher.models.backbones.keras_applications import APPLICATIONS, KerasBackbone
from launcher.models.backbones.keras_weights import convert_keras_weights
from launcher.models.backbones.published import check_architecture
from launcher.models.backbones.resnet import ResNetBackbone, convert_resnet_weights
from launcher.models.backbones.settings import Backbone, BackboneSettings
from launcher.models.backbones.timm_weights import convert_timm_weights
from launcher.models.backbones.unet import UNetEncoder
from launcher.models.backbones.vit import DINOv2, ViT, convert_vit_weights
from launcher.models.base.context import Pretrained
from launcher.models.layers.quantization import RANGE

BACKBONES: dict[str, type[Backbone]] = {
    "resnet": ResNetBackbone,
    "unet": UNetEncoder,
    "vit": ViT,
    "dinov2": DINOv2,
    **dict.fromkeys(APPLICATIONS, KerasBackbone),
}

# Each returns None for weights of another architecture.
_CONVERTERS = (
    convert_keras_weights,
    convert_timm_weights,
    convert_vit_weights,
    convert_resnet_weights,
)

_BACKBONE_KEYS = (
    *("depth", "resnet_width", "stem_pool", "mode", "widen_factor", "resnet_d"),
    *("padding", "batch_norm_epsilon", "vit"),
)
_PIXEL_KEYS = ("channel_order", "pixel_mean", "pixel_std")
_STEM = re.compile(r"conv0/W|vit/patches/W|backbone/(Conv1|conv|.*stem_conv)/kernel")
_FINE_TUNING = {"optimizer": "adamw", "schedule": {"type": "cosine", "warmup": 0.5}}


def backbone_of(settings: Any) -> Backbone:
    """Return the backbone that the config's `model` section names."""
    return BACKBONES[settings.backbone](settings)


def convert_backbone_weights(pretrained: Pretrained) -> Pretrained:
    """Return foreign weights under our names, with the config and the classes that they imply.

    A run's weights are taken as they are. A classifier's last layer becomes linear/.
    """
    if pretrained.experiment:
        return pretrained
    check_architecture(pretrained.name, pretrained.hub_config)
    for convert in _CONVERTERS:
        if converted := convert(pretrained):
            return converted
    if pretrained.format == "keras":
        problem = "holds none of the supported models of keras.applications"
    else:
        some = ", ".join(list(pretrained.weights)[:5]) or "(none)"
        problem = (
            "holds no ResNet, and has no config.json beside it that names another architecture. "
            f"Its variables begin with {some}"
        )
    raise InputError(
        f"{pretrained.name}: {problem}. To see what loads: python -m launcher list --weights"
    )


def _known(name: str) -> str:
    """Return a backbone's name for any spelling of it, such as Keras's MobileNetV2."""

    def bare(text: str) -> str:
        return re.sub(r"[-_ ]", "", text.lower())

    if found := [known for known in BACKBONES if bare(known) == bare(name)]:
        return found[0]
    raise ValueError(
        f"should be one of {', '.join(BACKBONES)}. model.depth and model.vit give the size of a "
        "resnet and of a vit"
    )


BackboneName = Annotated[str, AfterValidator(_known)]


def as_encoder(pretrained: Pretrained, fine_tuning: dict[str, Any]) -> Pretrained:
    """Return the weights without their head, and the config that they imply for an encoder.

    Args:
        pretrained: Whatever `classifier` loads. Weights with a decoder are returned as they are.
        fine_tuning: The keys of `model` that suit a pretrained encoder.
    """
    if any(name.startswith("decoder/") for name in pretrained.weights):
        return pretrained
    if pretrained.experiment not in ("resnet", "classifier"):
        pretrained = dataclasses.replace(pretrained, experiment=None)
    source = convert_backbone_weights(pretrained)
    given = source.config["model"]
    encoder = given.get("backbone", "resnet")
    model = {key: value for key, value in given.items() if key in _BACKBONE_KEYS + _PIXEL_KEYS}
    if encoder != "resnet":
        model.pop("depth", None)  # a classifier's default, which is not ours
    weights = {
        name: array
        for name, array in source.weights.items()
        if not (name.startswith("linear/") or name.endswith(RANGE))
    }
    # The encoder always takes colour.
    stem = next(filter(_STEM.fullmatch, weights), None)
    if stem and weights[stem].shape[2:3] == (1,):
        weights[stem] = np.repeat(weights[stem] / 3, 3, axis=2)
        for name in ("pixel_mean", "pixel_std"):
            grey = np.mean(model.get(name, BackboneSettings.model_fields[name].default))
            model[name] = [float(grey)] * 3
    recipe = {"model": fine_tuning | backbone_rates(encoder), "trainer": _FINE_TUNING}
    config = {"model": model | {"encoder": encoder}}
    return Pretrained(
        source.name, source.format, weights, config, uncovered=("^decoder/",), recipe=recipe
    )


def backbone_rates(backbone: str) -> dict[str, Any]:
    """Return the keys of `model` with which AdamW fine-tunes a backbone well.

    Networks with LayerNorm forget what they knew at a rate that suits those with BatchNorm.
    """
    if backbone in ("vit", "dinov2") or backbone.startswith("convnext"):
        return {"backbone_rate": 0.02, "layer_decay": 0.9}
    return {"backbone_rate": 1.0 if backbone == "resnet" else 0.3}


def rate_factor(variable: str, settings: Any) -> float:
    """Return what model.backbone_rate and model.layer_decay multiply a variable's rate by."""
    for below_head, block in enumerate(reversed(backbone_of(settings).blocks), 1):
        if variable.startswith(block.scopes):
            return settings.backbone_rate * settings.layer_decay**below_head
    return 1.0
