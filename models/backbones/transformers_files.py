"""What the JSON files of a transformers model say about its preprocessing and its classes."""

import dataclasses
import math
import re
from typing import Any

from launcher.core.arrays import Weights
from launcher.core.errors import InputError
from launcher.dataflows.datasets.wnids import from_english
from launcher.models.base.context import Pretrained

_RESAMPLING = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_STRETCHED_FROM = 384  # the side from which ConvNeXt's processor stops cropping

# The values of keys that a model's preprocessor_config.json leaves out.
_USUAL: dict[str, dict[str, Any]] = {
    "vit": _HALVES | {"size": 224, "resample": 2},
    "resnet": _IMAGENET | {"size": 224, "resample": 3, "crop_pct": 0.875},
    "dinov2": _IMAGENET | {"size": 256, "resample": 3, "crop_size": 224},
}


def require(pretrained: Pretrained, **supported: Any) -> None:
    """Refuse a variant whose config.json gives one of these keys another value."""
    for key, value in supported.items():
        if (found := pretrained.hub_config.get(key, value)) != value:
            raise InputError(
                f"{pretrained.name}: its config.json has {key} {found}. Only a "
                f"{pretrained.hub_config['model_type']} with {key} {value} is supported."
            )


def from_transformers(
    pretrained: Pretrained, weights: Weights, model: dict[str, Any], channels: int
) -> Pretrained:
    """Return converted weights with their `model` keys, their preprocessing and their classes."""
    if pretrained.hub_preprocessing is None:
        raise InputError(
            f"{pretrained.name}: has no preprocessor_config.json, which says how it takes pixels. "
            "Put the file beside the weights, in a folder that --load names. One that holds only "
            "{} chooses the architecture's usual preprocessing."
        )
    try:
        model = model | _preprocessing(pretrained, channels)
        names = _class_names(pretrained.hub_config.get("id2label") or {})
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(
            f"{pretrained.name}: its preprocessor_config.json or its id2label cannot be followed "
            f"({error!r}). Fetch them again, or put {{}} in the file and set the model's keys."
        ) from error
    count = len(weights["linear/b"]) if "linear/b" in weights else None
    return dataclasses.replace(
        pretrained,
        weights=dict(weights),
        config={"model": model | {"num_labels": count}},
        class_names=names if len(names) == count else (),
    )


def _preprocessing(pretrained: Pretrained, channels: int) -> dict[str, Any]:
    written = pretrained.hub_preprocessing or {}
    own = {key: value for key, value in written.items() if value is not None}
    given = _USUAL[pretrained.hub_config["model_type"]] | own
    size, share, resize = _height_and_width(given["size"]), 1.0, "stretch"
    if "crop_size" in given and given.get("do_center_crop", True):
        short_side, size = min(size), _height_and_width(given["crop_size"])
        share, resize = min(size) / short_side, "crop-floor"
        if int(min(size) / share) < short_side:
            share = math.nextafter(share, 0)
    elif "crop_pct" in given and size[0] < _STRETCHED_FROM:
        share, resize = given["crop_pct"], "crop-floor"
    normalises = given.get("do_normalize", True)
    return {
        "image_shape": [*size, channels],
        "resize": resize,
        "crop_share": share,
        "interpolation": _RESAMPLING[given["resample"]],
        "pixel_mean": given["image_mean"] if normalises else [0.0],
        "pixel_std": given["image_std"] if normalises else [1.0],
    }


def _height_and_width(size: Any) -> list[int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or [size["height"], size["width"]]
    return [size, size] if isinstance(size, int) else list(size)


def _class_names(by_id: dict[str, str]) -> tuple[str, ...]:
    names = from_english([str(by_id[key]) for key in sorted(by_id, key=int)])
    return () if all(re.fullmatch(r"LABEL_[0-9]+", name) for name in names) else names
