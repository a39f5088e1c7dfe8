"""Weights of keras.applications from Keras's files: .h5, .weights.h5 and .keras.

The architecture is told from the shapes in the file, and Keras loads the arrays into a model that
is made here. The model description in a file is never read, since it can hold code.
"""

import collections
import contextlib
import dataclasses
import math
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.compat.tensorflow_internals import eager_value
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.datasets.wnids import all_wnids
from launcher.models.backbones.keras_applications import APPLICATIONS, SCOPE, built_application
from launcher.models.base.context import Pretrained

LayerShapes = dict[str, tuple[int, ...]]

_BATCH_NORM = ("gamma", "beta", "mean/EMA", "variance/EMA")  # in Keras's order
_CROP_MARGIN = 32  # pixels of the short side that evaluation cuts off


def convert_keras_weights(pretrained: Pretrained) -> Pretrained | None:
    """Convert a Keras file, or return None if it is none or holds another architecture."""
    if pretrained.format != "keras":
        return None
    shapes, groups = _contents(pretrained.name)
    kernels = [shape for shape in shapes.values() if len(shape) == 4 and shape[0] > 1]
    depthwise = sum(math.prod(shape) for shape in kernels if 1 in shape[2:])
    names = [name for name, known in APPLICATIONS.items() if known.depthwise_weights == depthwise]
    if not names:
        return None
    name, application = names[0], APPLICATIONS[names[0]]
    built, classes = _loaded(name, pretrained.name, shapes)

    weights = named_weights(built, eager_value, has_head=bool(classes))
    mean, std = application.pixels
    for layer in built.model.layers:
        if type(layer).__name__ == "Normalization" and layer.weights:
            mean, std = _efficientnets_pixels(list(map(eager_value, layer.weights)), groups, std)
    model = {
        "backbone": name,
        "num_labels": classes,
        "pre_logits": bool(classes) or not name.startswith("mobilenet_v3"),
        "image_shape": [application.side, application.side, 3],
        "pixel_mean": list(mean),
        "pixel_std": list(std),
        "interpolation": "bilinear" if name.startswith("mobilenet") else "bicubic",
        "crop_share": application.side / (application.side + _CROP_MARGIN),
    }
    class_names = all_wnids() if classes == 1000 else ()
    return dataclasses.replace(
        pretrained, weights=weights, config={"model": model}, class_names=class_names
    )


def named_weights(built: Any, value: Callable[[Any], Array], has_head: bool) -> dict[str, Array]:
    """Return `value` of each weight of a built application, under the name of our variable."""
    from launcher.models.backbones.keras_surgery import last_layer

    paths = {id(weight): f"{SCOPE}/{path}" for path, weight in built.weights.items()}
    weights: dict[str, Array] = {}
    head = last_layer(built.model) if has_head else None
    for layer in built.model.layers:
        if (kind := type(layer).__name__) == "Normalization":  # EfficientNet's preprocessing
            continue
        arrays = list(map(value, layer.weights))
        if layer is head:
            weights |= {"linear/W": arrays[0].reshape(-1, len(arrays[1])), "linear/b": arrays[1]}
        elif kind == "BatchNormalization":
            weights |= {f"{SCOPE}/{layer.name}/bn/{k}": v for k, v in zip(_BATCH_NORM, arrays)}
        elif kind == "LayerNormalization" and layer is built.model.layers[-1]:  # without its top
            place = f"{SCOPE}/{built.model.name}_head_layernorm"
            weights |= {f"{place}/gamma": arrays[0], f"{place}/beta": arrays[1]}
        else:
            weights |= {paths[id(weight)]: array for weight, array in zip(layer.weights, arrays)}
    return weights


def _contents(path: str) -> tuple[LayerShapes, set[str]]:
    """Return the shape of each of the model's arrays in a file, and the names of its groups."""
    import h5py

    shapes: LayerShapes = {}
    groups: set[str] = set()

    def note(name: str, found: Any) -> None:
        if not isinstance(found, h5py.Dataset):
            groups.add(name)
        elif not name.startswith(("optimizer", "metrics", "_compile", "_loss")):
            shapes[name] = found.shape

    try:
        with contextlib.ExitStack() as held:
            source: Any = path
            if path.lower().endswith(".keras"):
                archive = held.enter_context(zipfile.ZipFile(path))
                source = held.enter_context(archive.open("model.weights.h5"))
            held.enter_context(h5py.File(source, "r")).visititems(note)
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: cannot be read as a Keras file ({error}). Fetch or save it again."
        ) from error
    return shapes, groups


def _loaded(name: str, path: str, shapes: LayerShapes) -> tuple[Any, int | None]:
    """Return the built model with a file's weights, and its number of classes if it has a top."""
    from launcher.models.layers.keras_build import build_eagerly

    built = built_application(name, APPLICATIONS[name].side, include_top=False)
    own = collections.Counter(tuple(weight.shape) for weight in built.model.weights)
    top = [shape for shape in collections.Counter(shapes.values()) - own if len(shape) > 1]
    last = [shape for shape in top if shape[-2] != built.model.output.shape[-1]] or top  # of two
    if classes := last[0][-1] if last else None:
        built = built_application(name, APPLICATIONS[name].side, classes=classes)

    def load() -> Any:
        built.model.load_weights(path)
        return built.model

    try:
        build_eagerly(load, SCOPE, 0, tf.float32)
    except (ValueError, OSError, KeyError) as error:
        raise InputError(
            f"{path}: looks like a {APPLICATIONS[name].function}, but Keras cannot load it into "
            f"one ({str(error).splitlines()[0]}). Save the model of keras.applications alone, for "
            "RGB images and without layers of your own."
        ) from error
    return built, classes


def _efficientnets_pixels(
    arrays: list[Array], groups: set[str], published_std: tuple[float, ...]
) -> tuple[Any, Any]:
    """Return the mean and the standard deviation that its Normalization layer stands for.

    The published files keep the standard deviation in place of the variance. Keras makes up for
    that with a second Rescaling, but only under weights="imagenet".
    """
    mean, variance = (array.astype(float) for array in arrays[:2])
    is_made_up_for = "layers" not in groups or "layers/rescaling_1" in groups
    is_std = is_made_up_for and np.allclose(variance, published_std)
    return mean.round(7).tolist(), (variance if is_std else np.sqrt(variance)).round(7).tolist()
