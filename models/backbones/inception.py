"""The Inception-v3 of 2015 (Szegedy et al. 2016), whose pooled features define FID.

Its weights are in pt_inception-2015-12-05-6726825d.pth, which pytorch-fid and torch-fidelity use.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.core.errors import InputError
from launcher.models.backbones.hub_files import from_pytorch_layout
from launcher.models.base.capabilities import FeatureExtractor, WeightConverter
from launcher.models.base.context import Pretrained
from launcher.models.base.experiment import Experiment
from launcher.models.layers.linear import to_float
from launcher.models.layers.variables import scope

LOADER = f"{__name__}:Inception"
SIDE = 299

_CLASSES = 1008  # torchvision's Inception, which gives another FID, has 1,000
_EPSILON = 1e-3  # of BatchNorm


class Inception(Experiment, FeatureExtractor, WeightConverter):
    """The network, as a model that others hold frozen. The weights give each layer's size."""

    takes_pth = True

    def features(self, images: tf.Tensor) -> tf.Tensor:
        """Return 2,048 features for grey or RGB images of any size, with pixels of 0 to 255."""
        # TensorFlow 1's resize, without half-pixel centres or antialiasing, is part of FID.
        x = tf.compat.v1.image.resize_bilinear(to_float(images), [SIDE, SIDE])
        x = _convs((x - np.full(3, 128, np.float32)) / 128, "Conv2d_1a_3x3", stride=2)
        x = _convs(_convs(x, "Conv2d_2a_3x3", padding="VALID"), "Conv2d_2b_3x3")
        x = _convs(_halved(x), "Conv2d_3b_1x1", "Conv2d_4a_3x3", padding="VALID")
        x = _halved(x)
        for name, branches in _MIXED.items():
            with scope(f"Mixed_{name}"):
                x = tf.concat(branches(x), 3)
        return tf.reduce_mean(x, [1, 2])

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Fold each BatchNorm into its convolution."""
        given, weights = pretrained.weights, {}
        try:
            if len(given["fc.bias"]) != _CLASSES:
                raise KeyError(f"{_CLASSES} classes")
            for name in (key[: -len(".conv.weight")] for key in given if ".conv.weight" in key):
                gamma, beta, mean, variance = (
                    given[f"{name}.bn.{part}"]
                    for part in ("weight", "bias", "running_mean", "running_var")
                )
                scale, ours = gamma / np.sqrt(variance + _EPSILON), name.replace(".", "/")
                weights[f"{ours}/W"] = from_pytorch_layout(given[f"{name}.conv.weight"]) * scale
                weights[f"{ours}/b"] = beta - mean * scale
        except KeyError as error:
            raise InputError(
                f"{pretrained.name}: lacks {error}, so it is not FID's Inception. Give "
                "pt_inception-2015-12-05-6726825d.pth, from pytorch-fid or torch-fidelity."
            ) from None
        return dataclasses.replace(pretrained, weights=weights, config={})


def _convs(x: tf.Tensor, *names: str, stride: int = 1, padding: str = "SAME") -> tf.Tensor:
    """Apply convolutions with ReLUs. The last has the `stride` and, if that is 2, no padding."""
    for name in names:
        with scope(name):
            kernel, bias = tf.compat.v1.get_variable("W"), tf.compat.v1.get_variable("b")
        step = stride if name == names[-1] else 1
        x = tf.nn.conv2d(x, kernel, step, padding if step == 1 else "VALID")
        x = tf.nn.relu(tf.nn.bias_add(x, bias))
    return x


def _branch(x: tf.Tensor, name: str, length: int, stride: int = 1) -> tf.Tensor:
    return _convs(x, *(f"branch{name}_{n + 1}" for n in range(length)), stride=stride)


def _halved(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.max_pool2d(x, 3, 2, "VALID")


def _around(x: tf.Tensor, *inner: tf.Tensor, pool: Any = tf.nn.avg_pool2d) -> list[tf.Tensor]:
    return [_convs(x, "branch1x1"), *inner, _convs(pool(x, 3, 1, "SAME"), "branch_pool")]


def _of_35(x: tf.Tensor) -> list[tf.Tensor]:
    return _around(x, _branch(x, "5x5", 2), _branch(x, "3x3dbl", 3))


def _to_17(x: tf.Tensor) -> list[tf.Tensor]:
    return [_convs(x, "branch3x3", stride=2), _branch(x, "3x3dbl", 3, stride=2), _halved(x)]


def _of_17(x: tf.Tensor) -> list[tf.Tensor]:
    return _around(x, _branch(x, "7x7", 3), _branch(x, "7x7dbl", 5))


def _to_8(x: tf.Tensor) -> list[tf.Tensor]:
    return [_branch(x, "3x3", 2, stride=2), _branch(x, "7x7x3", 4, stride=2), _halved(x)]


def _of_8(x: tf.Tensor, pool: Any = tf.nn.avg_pool2d) -> list[tf.Tensor]:
    stems = {"3x3_2": _branch(x, "3x3", 1), "3x3dbl_3": _branch(x, "3x3dbl", 2)}
    forks = (_convs(stem, f"branch{name}{fork}") for name, stem in stems.items() for fork in "ab")
    return _around(x, *forks, pool=pool)


# The blocks, whose functions are named by the side of their maps.
_MIXED: dict[str, Callable[[tf.Tensor], list[tf.Tensor]]] = {
    **dict.fromkeys(("5b", "5c", "5d"), _of_35),
    "6a": _to_17,
    **dict.fromkeys(("6b", "6c", "6d", "6e"), _of_17),
    "7a": _to_8,
    "7b": _of_8,
    "7c": lambda x: _of_8(x, tf.nn.max_pool2d),
}
