"""What the JSON files of timm and transformers say about a model's preprocessing and classes."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError
from launcher.dataflows.datasets.splits import numbered
from launcher.dataflows.datasets.wnids import all_wnids, from_english
from launcher.models.base.context import Pretrained

_RESAMPLING = {2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_STRETCHED_FROM = 384  # the side from which ConvNeXt's processor stops cropping

# The values of keys that a model's preprocessor_config.json leaves out.
_USUAL: dict[str, dict[str, Any]] = {
    "vit": _HALVES | {"size": 224, "resample": 2},
    "resnet": _IMAGENET | {"size": 224, "resample": 3, "crop_pct": 0.875},
    **dict.fromkeys(
        ("dinov2", "dinov2_with_registers"),
        _IMAGENET | {"size": 256, "resample": 3, "crop_size": 224},
    ),
}
_TIMM_KEYS = {
    "crop_pct": "crop_share",
    "interpolation": "interpolation",
    "mean": "pixel_mean",
    "std": "pixel_std",
}


def require(pretrained: Pretrained, **supported: Any) -> None:
    """Refuse a variant whose config.json gives one of these keys another value."""
    for key, value in supported.items():
        if (found := pretrained.hub_config.get(key, value)) != value:
            raise InputError(
                f"{pretrained.name}: its config.json has {key} {found}. Only a "
                f"{pretrained.hub_config['model_type']} with {key} {value} is supported."
            )


def with_hub_files(
    pretrained: Pretrained, weights: Weights, model: dict[str, Any], channels: int
) -> Pretrained:
    """Return converted weights with their `model` keys, their preprocessing and their classes.

    Without a config.json, `model` has the preprocessing, and 1,000 classes are ImageNet's.
    """
    count = len(weights["linear/b"]) if "linear/b" in weights else None
    if "model_type" in pretrained.hub_config:
        preprocessing, names = _from_transformers(pretrained, channels)
    else:
        preprocessing, names = _from_timm(pretrained.hub_config, count)
    return dataclasses.replace(
        pretrained,
        weights=dict(weights),
        config={"model": model | preprocessing | {"num_labels": count}},
        class_names=names if len(names) == count else (),
    )


def _from_timm(config: dict[str, Any], count: int | None) -> tuple[dict[str, Any], tuple[str, ...]]:
    given, names = config.get("pretrained_cfg"), config.get("label_names")
    given = given if isinstance(given, dict) else {}
    model = {ours: given[theirs] for theirs, ours in _TIMM_KEYS.items() if theirs in given}
    if isinstance(size := given.get("input_size"), list):
        model["image_shape"] = [*size[1:], *size[:1]]
    if given.get("crop_mode") == "squash":
        model["resize"] = "stretch"
    if not (isinstance(names, list) and len(names) == count):
        return model, all_wnids()
    return model, () if tuple(names) == numbered(len(names)) else tuple(map(str, names))


def _from_transformers(
    pretrained: Pretrained, channels: int
) -> tuple[dict[str, Any], tuple[str, ...]]:
    if pretrained.hub_preprocessing is None:
        raise InputError(
            f"{pretrained.name}: has no preprocessor_config.json, which says how it takes pixels. "
            "Put the file beside the weights, in a folder that --load names. One that holds only "
            "{} chooses the architecture's usual preprocessing."
        )
    try:
        names = _class_names(pretrained.hub_config.get("id2label") or {})
        return _preprocessing(pretrained, channels), names
    except (KeyError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(
            f"{pretrained.name}: its preprocessor_config.json or its id2label cannot be followed "
            f"({error!r}). Fetch them again, or put {{}} in the file and set the model's keys."
        ) from error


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


def from_pytorch_layout(array: Array) -> Array:
    """Return a kernel or a matrix with its inputs and outputs last, as TensorFlow has them."""
    return np.ascontiguousarray(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T)
