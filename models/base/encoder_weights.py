"""A classifier's weights as those of the encoder of a mask model or a detector."""

import dataclasses
import re
from typing import Any

import numpy as np

from launcher.config.schema import ModelSettings
from launcher.models.backbones.rates import backbone_rates
from launcher.models.backbones.registry import convert_backbone_weights
from launcher.models.base.pretrained import Pretrained
from launcher.models.layers.quantization import RANGE

_BACKBONE_KEYS = ("depth", "resnet_width", "stem_pool", "mode", "padding", "vit")
_PIXEL_KEYS = ("channel_order", "pixel_mean", "pixel_std")
_STEM = re.compile(r"conv0/W|vit/patches/W|backbone/(Conv1|conv|.*stem_conv)/kernel")
_FINE_TUNING = {"optimizer": "adamw", "schedule": {"type": "cosine", "warmup": 0.5}}


def as_encoder(
    pretrained: Pretrained, settings: type[ModelSettings], fine_tuning: dict[str, Any]
) -> Pretrained:
    """Return the weights without their head, and the config that they imply for an encoder.

    Args:
        pretrained: Whatever `classifier` loads. Weights with a decoder are returned as they are.
        settings: The class of the experiment's `model` section.
        fine_tuning: The keys of that section that suit a pretrained encoder.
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
            grey = np.mean(model.get(name, settings.model_fields[name].default))
            model[name] = [float(grey)] * 3
    recipe = {"model": fine_tuning | backbone_rates(encoder), "trainer": _FINE_TUNING}
    config = {"model": model | {"encoder": encoder}}
    return Pretrained(
        source.name, source.format, weights, config, uncovered=("^decoder/",), recipe=recipe
    )
