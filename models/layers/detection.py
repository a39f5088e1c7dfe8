"""A detector's feature pyramid (Lin et al. 2017), its anchor-free head, and its losses.

The assignment is the task-aligned one of Feng et al. 2021 ("TOOD"): an object is learned by the
cells inside it whose class and box already fit it best. A cell's score is trained towards how well
its box fits, so that the best box wins suppression.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array
from launcher.dataflows.targets import PLAIN
from launcher.models.layers.batch_norm import conv_bn
from launcher.models.layers.boxes import overlaps
from launcher.models.layers.linear import conv, to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import scope

_PRIOR_LOGIT = math.log(0.01 / 0.99)  # so that the background does not swamp the first steps
_FIRST_SIDE = 4  # of a box before training, in cells
_LARGEST_LOG = 8.0

_CELLS_AN_OBJECT = 10
_LEAST_SIDE = 2.5  # of the region that an object chooses from, in cells of the finest level
_CLASS_WEIGHT = 0.4
_SCORE_POWER, _IOU_POWER = 0.5, 6
_LEAST_IOU, _LEAST_SCORE = 1e-3, 1e-6  # so that cells with no overlap yet can still be chosen


def feature_pyramid(features: list[tf.Tensor], channels: int) -> list[tf.Tensor]:
    """Return a map of `channels` for each of `features`, from the coarser ones and its own.

    Each of `features` has half the height and width of the one before it.
    """
    *finer, coarsest = features
    pyramid = [tf.nn.relu(conv_bn(f"lateral{len(finer)}", coarsest, channels, 1))]
    for level in reversed(range(len(finer))):
        joined = conv_bn(f"lateral{level}", finer[level], channels, 1) + upsample(pyramid[0], 2)
        smooth = functools.partial(_smooth, channels=channels)
        pyramid.insert(0, recompute_grad(f"level{level}", smooth, joined))
    return pyramid


def upsample(x: tf.Tensor, factor: int) -> tf.Tensor:
    """Enlarge NHWC `x` bilinearly, which has a deterministic gradient on GPUs."""
    if factor == 1:
        return x
    is_known = x.shape[1:3].is_fully_defined()
    size = [side * factor for side in x.shape[1:3]] if is_known else tf.shape(x)[1:3] * factor
    return tf.cast(tf.image.resize(x, size), x.dtype)


def _smooth(x: tf.Tensor, channels: int) -> tf.Tensor:
    return tf.nn.relu(conv_bn("conv", x, channels, 3))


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


class Targets(NamedTuple):
    """What each cell is to learn. The first two axes are the images and the cells."""

    scores: tf.Tensor  # for each class
    counts: tf.Tensor  # for each class: 0 in a crowd or a difficult object of it, and else 1
    boxes: tf.Tensor
    box_weights: tf.Tensor  # which sum to 1 for each object


def detection_losses(
    cells: Cells, boxes: tf.Tensor, labels: tf.Tensor, kinds: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the losses of the classes and of the boxes, each summed over all objects.

    Args:
        cells: The head's outputs.
        boxes: The true ones, as [images, objects, 4].
        labels: Their classes, and -1 for padding.
        kinds: Their kinds.
    """
    targets = Targets(*map(tf.stop_gradient, assign(cells, boxes, labels, kinds)))
    entropy = tf.nn.sigmoid_cross_entropy_with_logits(targets.scores, cells.logits)
    # The quality focal loss (Li et al. 2020). Without its factor, the background silences a rare
    # class for good.
    focal = entropy * tf.square(targets.scores - tf.sigmoid(cells.logits))
    misfit = 1 - overlaps(cells.boxes, targets.boxes, generalised=True)
    return (
        tf.reduce_sum(targets.counts * focal) * _CLASS_WEIGHT,
        tf.reduce_sum(targets.box_weights * misfit),
    )


def assign(cells: Cells, boxes: tf.Tensor, labels: tf.Tensor, kinds: tf.Tensor) -> Targets:
    """Choose the cells of each object. Most tensors here are [images, objects, cells]."""
    classes = tf.one_hot(labels, cells.logits.shape[2])
    is_plain = tf.cast(tf.equal(kinds, PLAIN), tf.float32)[..., None]
    inside = _inside(cells, boxes)
    candidates = inside * is_plain

    iou = tf.maximum(overlaps(boxes[:, :, None], cells.boxes[:, None]), _LEAST_IOU)
    score = tf.matmul(classes, tf.sigmoid(cells.logits), transpose_b=True)
    fit = candidates * tf.maximum(score, _LEAST_SCORE) ** _SCORE_POWER * iou**_IOU_POWER
    least = tf.math.top_k(fit, min(_CELLS_AN_OBJECT, len(cells.strides)))[0][..., -1:]
    chosen = candidates * tf.cast(fit >= least, tf.float32)

    # A cell that several objects have chosen goes to the one that its box fits best.
    owner = tf.argmax(chosen * iou, axis=1)
    chosen *= tf.one_hot(owner, tf.shape(labels)[1], axis=1)
    fit *= chosen
    relative = tf.math.divide_no_nan(fit, tf.reduce_max(fit, axis=2, keepdims=True))
    quality = relative * tf.reduce_max(chosen * iou, axis=2, keepdims=True)
    weights = tf.math.divide_no_nan(relative, tf.reduce_sum(relative, axis=2, keepdims=True))

    scores = tf.matmul(quality, classes, transpose_a=True)
    is_ignored = tf.matmul(inside * (1 - is_plain), classes, transpose_a=True) > 0
    counts = tf.cast(~is_ignored | (scores > 0), tf.float32)
    return Targets(scores, counts, tf.gather(boxes, owner, batch_dims=1), tf.reduce_sum(weights, 1))


def _inside(cells: Cells, boxes: tf.Tensor) -> tf.Tensor:
    """Return 1 for the cells whose centres are in a box. A tiny one gets those around it."""
    middle = (boxes[..., :2] + boxes[..., 2:]) / 2
    half = tf.maximum(boxes[..., 2:] - boxes[..., :2], _LEAST_SIDE * cells.strides.min()) / 2
    x, y = (
        tf.abs(middle[..., axis, None] - cells.centres[:, axis]) <= half[..., axis, None]
        for axis in (0, 1)
    )
    return tf.cast(x & y, tf.float32)
