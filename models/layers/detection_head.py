"""An anchor-free head: each cell of each level of a pyramid gives a box, and a logit a class."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array
from launcher.models.layers.batch_norm import conv_bn
from launcher.models.layers.linear import conv, to_float
from launcher.models.layers.variables import scope

_PRIOR_LOGIT = math.log(0.01 / 0.99)  # so that the background does not swamp the first steps
_FIRST_SIDE = 4  # of a box before training, in cells
_LARGEST_LOG = 8.0


class Cells(NamedTuple):
    """The outputs of all cells of all levels.

    Attributes:
        logits: [images, cells, classes].
        boxes: [images, cells, 4], in the input's pixels.
        centres: The x and y of each cell, as [cells, 2].
        strides: The side of each cell.
    """

    logits: tf.Tensor
    boxes: tf.Tensor
    centres: Array
    strides: Array


def detection_head(
    pyramid: Sequence[tf.Tensor], strides: Sequence[int], num_classes: int, layers: int
) -> Cells:
    """Build a head for each level, with `layers` convolutions in each of its two branches."""
    logits, numbers, centres, sides = [], [], [], []
    for x, stride in zip(pyramid, strides):
        with scope(f"stride{stride}"):
            logits.append(_branch("classes", x, num_classes, layers))
            numbers.append(_branch("boxes", x, 4, layers))
        rows, columns = np.indices(x.shape[1:3], np.float32).reshape(2, -1)
        centres.append((np.stack([columns, rows], axis=1) + 0.5) * stride)
        sides.append(np.full(len(rows), stride, np.float32))
    centre, side = np.concatenate(centres), np.concatenate(sides)
    shift, log_size = tf.split(tf.concat(numbers, axis=1), 2, axis=2)
    # These subtract where they could add; boxes.py has the reason.
    middle = centre - shift * side[:, None]
    half = tf.exp(tf.minimum(log_size, _LARGEST_LOG)) * (_FIRST_SIDE / 2 * side[:, None])
    boxes = tf.tile(middle, [1, 1, 2]) - tf.tile(half, [1, 1, 2]) * [1.0, 1.0, -1.0, -1.0]
    return Cells(tf.concat(logits, axis=1) - abs(_PRIOR_LOGIT), boxes, centre, side)


def _branch(name: str, x: tf.Tensor, outputs: int, layers: int) -> tf.Tensor:
    with scope(name):
        for layer in range(layers):
            x = tf.nn.relu(conv_bn(f"conv{layer}", x, x.shape[3], 3))
        y = to_float(conv("output", x, outputs, 1, initializer="truncated-normal"))
    return tf.reshape(y, [-1, x.shape[1] * x.shape[2], outputs])
