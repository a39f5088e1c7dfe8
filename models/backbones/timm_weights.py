"""timm's weights for the backbones of keras.applications: MobileNet, EfficientNet and ConvNeXt.

Both libraries have the same layers under other names. So timm's arrays are sorted into the order
in which the network uses them, and are paired with Keras's weights.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError
from launcher.models.backbones.hub_files import from_pytorch_layout, with_hub_files
from launcher.models.backbones.keras_applications import APPLICATIONS, built_application
from launcher.models.backbones.keras_weights import named_weights
from launcher.models.backbones.published import TIMM_BACKBONES, timm_architecture
from launcher.models.base.context import Pretrained

# The parts of timm's names. Those that can stand side by side are in the order of their use, among
# the BatchNorms and among the other layers.
_ORDER = (
    *("conv_stem", "stem", "stages", "bn1", "downsample", "blocks", "bn2", "bn3"),
    *("conv", "conv_exp", "conv_pw", "conv_dw", "se", "conv_reduce", "conv_expand", "conv_pwl"),
    *("conv_head", "norm", "mlp", "fc1", "fc2", "gamma", "head", "fc", "classifier"),
    *("weight", "bias", "running_mean", "running_var"),
)
_BATCH_NORM = re.compile(r"(^|\.)bn[1-3]\.")
_PYTORCH = {"padding": "even", "batch_norm_epsilon": 1e-5}


def convert_timm_weights(pretrained: Pretrained) -> Pretrained | None:
    """Convert timm's weights of one of these families, or return None for any others."""
    architecture, given = timm_architecture(pretrained.hub_config), pretrained.weights
    if not (name := TIMM_BACKBONES.get(architecture.removeprefix("tf_"))):
        return None
    head = given.get("classifier.bias", given.get("head.fc.bias"))
    try:
        norms, others = _in_order(given)
        channels = others[0].shape[2]
        built = built_application(
            name, APPLICATIONS[name].side, channels, classes=2 if head is None else len(head)
        )
        weights = _paired(built, iter(norms), iter(others), has_head=head is not None)
    except (ValueError, IndexError) as error:
        raise InputError(
            f"{pretrained.name}: its config.json names a {architecture}, but its weights are not "
            f"those of one ({error}). Fetch both files again."
        ) from error
    model = {"backbone": name} | ({} if architecture.startswith(("tf_", "convnext")) else _PYTORCH)
    return with_hub_files(pretrained, weights, model, channels)


def _in_order(weights: Weights) -> tuple[list[Array], list[Array]]:
    """Return the arrays of the BatchNorms, and those of the other layers, in our layout."""

    def rank(name: str) -> list[int]:
        if name.replace("conv_pw.", "conv_pwl.") not in weights:  # A block that does not expand
            name = name.replace("conv_pw.", "conv_pwl.")  # calls its projection conv_pw.
        if unknown := [part for part in name.split(".") if not (part.isdigit() or part in _ORDER)]:
            raise ValueError(f"{name} has the unknown part {unknown[0]}")
        return [int(part) if part.isdigit() else _ORDER.index(part) for part in name.split(".")]

    norms: list[Array] = []
    others: list[Array] = []
    for name in sorted((name for name in weights if "num_batches" not in name), key=rank):
        (norms if _BATCH_NORM.search(name) else others).append(from_pytorch_layout(weights[name]))
    return norms, others


def _paired(
    built: Any, norms: Iterator[Array], others: Iterator[Array], has_head: bool
) -> dict[str, Array]:
    """Return the arrays under our names. Raises `ValueError` unless each fits its weight."""
    layers = [layer for layer in built.model.layers if layer.weights]
    batch_norms = [layer for layer in layers if type(layer).__name__ == "BatchNormalization"]
    of_norms = {id(weight) for layer in batch_norms for weight in layer.weights}
    absent = set() if has_head else set(map(id, layers[-1].weights))  # and dropped below

    def value(weight: Any) -> Array:
        if id(weight) in absent:
            return np.zeros(weight.shape, np.float32)
        array = next(norms if id(weight) in of_norms else others, None)
        if array is None or array.squeeze().shape != np.empty(weight.shape).squeeze().shape:
            raise ValueError(f"nothing fits {weight.path}")
        return array.reshape(weight.shape)

    weights = named_weights(built, value, has_head=True)
    if next(norms, None) is not None or next(others, None) is not None:
        raise ValueError("it has more layers")
    return {name: weights[name] for name in weights if has_head or not name.startswith("linear/")}
