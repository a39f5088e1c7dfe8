"""The backbones by name, and which of them foreign weights belong to."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator

from launcher.core.errors import InputError
from launcher.models.backbones.base import Backbone
from launcher.models.backbones.keras_applications import APPLICATIONS, KerasBackbone
from launcher.models.backbones.keras_weights import convert_keras_weights
from launcher.models.backbones.resnet import ResNetBackbone
from launcher.models.backbones.resnet_weights import convert_resnet_weights
from launcher.models.backbones.unet import UNetEncoder
from launcher.models.backbones.vit import DINOv2, ViT, convert_vit_weights
from launcher.models.base.pretrained import Pretrained

BACKBONES: dict[str, type[Backbone]] = {
    "resnet": ResNetBackbone,
    "unet": UNetEncoder,
    "vit": ViT,
    "dinov2": DINOv2,
    **dict.fromkeys(APPLICATIONS, KerasBackbone),
}

# Each returns None for weights of another architecture.
_CONVERTERS = (convert_keras_weights, convert_vit_weights, convert_resnet_weights)
_LOADABLE = (
    "These load: ResNet, SE-ResNet and ResNeXt (32x4d) from timm, torchvision or tensorpack; "
    "ResNet, ViT and DINOv2 from transformers; and MobileNetV2, MobileNetV3, EfficientNet, "
    "EfficientNetV2 and ConvNeXt from the files of keras.applications."
)


def backbone_of(settings: Any) -> Backbone:
    """Return the backbone that the config's `model` section names."""
    return BACKBONES[settings.backbone](settings)


def convert_backbone_weights(pretrained: Pretrained) -> Pretrained:
    """Return foreign weights under our names, with the config and the classes that they imply.

    A run's weights are taken as they are. A classifier's last layer becomes linear/.
    """
    if pretrained.experiment:
        return pretrained
    for convert in _CONVERTERS:
        if converted := convert(pretrained):
            return converted
    config = pretrained.hub_config
    if architecture := config.get("architecture") or config.get("model_type"):
        problem = f"is a {architecture}, which is not supported"
    elif pretrained.format == "keras":
        problem = "holds none of the supported models of keras.applications"
    else:
        some = ", ".join(list(pretrained.weights)[:5]) or "(none)"
        problem = (
            "holds no ResNet, and has no config.json beside it that names another architecture. "
            f"Its variables begin with {some}"
        )
    raise InputError(f"{pretrained.name}: {problem}. {_LOADABLE}")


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
