"""A detector's box arithmetic, feature pyramid (Lin et al. 2017), head and losses.

A box is (left, top, right, bottom) along the last axis. Decoding a box never adds floats,
because an int8 export would round those to 256 levels. It leaves the scope `SUPPRESSION` alone.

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
from launcher.dataflows.examples import PLAIN
from launcher.models.layers.batch_norm import conv_bn
from launcher.models.layers.linear import conv, to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import scope

SUPPRESSION = "box_suppression"  # the name scope by which an export knows it

_ROUNDS = 4  # over one block; what they leave open begins the next block
_TINY = 1e-9

_PRIOR_LOGIT = math.log(0.01 / 0.99)  # so that the background does not swamp the first steps
_FIRST_SIDE = 4  # of a box before training, in cells
_LARGEST_LOG = 8.0

_CELLS_AN_OBJECT = 10
_LEAST_SIDE = 2.5  # of the region that an object chooses from, in cells of the finest level
_CLASS_WEIGHT = 0.4
_SCORE_POWER, _IOU_POWER = 0.5, 6
_LEAST_IOU, _LEAST_SCORE = 1e-3, 1e-6  # so that cells with no overlap yet can still be chosen


def overlaps(ours: tf.Tensor, theirs: tf.Tensor, generalised: bool = False) -> tf.Tensor:
    """Return the IoU of boxes whose shapes broadcast, or the GIoU of Rezatofighi et al. 2019."""
    a, b = (tf.unstack(boxes, 4, axis=-1) for boxes in (ours, theirs))
    shared = _shared_area(a, b)
    union = tf.maximum(_area(*a) - (shared - _area(*b)), _TINY)
    if not generalised:
        return shared / union
    hull = _area(*map(tf.minimum, a[:2], b[:2]), *map(tf.maximum, a[2:], b[2:]))
    return shared / union - (hull - union) / tf.maximum(hull, _TINY)


def suppress(
    boxes: tf.Tensor, logits: tf.Tensor, count: int, block: int, iou: float, min_score: float
) -> dict[str, tf.Tensor]:
    """Keep the best boxes that no better kept one of their class overlaps: greedy suppression.

    Args:
        boxes: [images, cells, 4].
        logits: [images, cells, classes].
        count: The number of rows to return for each image.
        block: How many candidates are compared at a time. It changes only the speed.
        iou: A box is suppressed if it overlaps by more than this.
        min_score: Boxes of a lower score are dropped.

    Returns:
        `boxes`, `scores` and int32 `classes`, the best first, and the `cells` that they come from.
        Spare rows are 0, with the class -1.
    """
    _, cells, num_classes = logits.shape
    pairs = tf.reshape(logits, [-1, cells * num_classes])
    totals = tf.reduce_sum(tf.cast(tf.sigmoid(pairs) >= min_score, tf.int32), axis=1)
    best, places = tf.math.top_k(pairs, tf.maximum(tf.reduce_max(totals), 1))
    cell = places // num_classes
    classes, boxes = places - cell * num_classes, tf.gather(boxes, cell, batch_dims=1)

    ranks = _kept_ranks(boxes, classes, totals, count, block, iou)
    is_kept, last = ranks < totals[:, None], tf.shape(places)[1] - 1
    boxes, best, classes, cell = (
        tf.gather(column, tf.minimum(ranks, last), batch_dims=1)
        for column in (boxes, best, classes, cell)
    )
    kept = tf.cast(is_kept, tf.float32)
    return {
        "boxes": boxes * kept[..., None],
        "scores": tf.sigmoid(best) * kept,
        "classes": tf.where(is_kept, classes, -1),
        "cells": tf.where(is_kept, cell, 0),
    }


def _kept_ranks(
    boxes: tf.Tensor, classes: tf.Tensor, totals: tf.Tensor, count: int, block: int, iou: float
) -> tf.Tensor:
    """Return the places of the first `count` boxes that are kept, among each image's sorted ones.

    An image has `totals` candidates, and a spare row holds that number. Each pass drops from the
    next block what the kept boxes overlap, and repeats suppression within it as a matrix operation
    (Zheng et al. 2020, "Cluster-NMS"). As far as two rounds agree, the result is the greedy one.
    """
    offsets, ends, last = tf.range(block), totals[:, None], tf.shape(classes)[1] - 1
    is_earlier = tf.range(-count, block)[:, None] < offsets

    def goes_on(start: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any((start < ends) & (kept[:, -1:] >= ends))

    def next_block(start: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ranks = tf.concat([kept, start + offsets], axis=1)
        own_boxes, own_classes = (
            tf.gather(column, tf.minimum(ranks, last), batch_dims=1) for column in (boxes, classes)
        )
        beats = is_earlier & tf.equal(own_classes[:, :, None], own_classes[:, None, count:])
        beats &= _iou(own_boxes[:, :, None], own_boxes[:, None, count:]) > iou
        beaten, is_real = tf.cast(beats, tf.float32), tf.cast(ranks < ends, tf.float32)
        by_kept = tf.reduce_max(beaten[:, :count] * is_real[:, :count, None], axis=1)
        stays = is_open = is_real[:, count:] * (1 - by_kept)
        within = beaten[:, count:]
        for _ in range(_ROUNDS):
            before = stays
            stays = is_open * (1 - tf.reduce_max(within * stays[:, :, None], axis=1))
        settled = tf.reduce_min(
            tf.where(tf.equal(stays, before), block, offsets), axis=1, keepdims=True
        )
        new = tf.where((stays > 0) & (offsets < settled), start + offsets, ends)
        kept = -tf.math.top_k(-tf.concat([kept, new], axis=1), count)[0]
        return tf.reshape(start + settled, [-1, 1]), tf.reshape(kept, [-1, count])

    return tf.while_loop(goes_on, next_block, (tf.zeros_like(ends), tf.tile(ends, [1, count])))[1]


def _iou(ours: tf.Tensor, theirs: tf.Tensor) -> tf.Tensor:
    """Return the IoU with the rounding of `tf.image.non_max_suppression`."""
    a, b = (tf.unstack(boxes, 4, axis=-1) for boxes in (ours, theirs))
    shared = _shared_area(a, b)
    return shared / tf.maximum(_area(*a) + _area(*b) - shared, _TINY)


def _shared_area(a: list[tf.Tensor], b: list[tf.Tensor]) -> tf.Tensor:
    width, height = (tf.minimum(a[at + 2], b[at + 2]) - tf.maximum(a[at], b[at]) for at in (0, 1))
    return tf.maximum(width, 0.0) * tf.maximum(height, 0.0)


def _area(left: tf.Tensor, top: tf.Tensor, right: tf.Tensor, bottom: tf.Tensor) -> tf.Tensor:
    return (right - left) * (bottom - top)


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
            logits.append(head_branch("classes", x, num_classes, layers))
            numbers.append(head_branch("boxes", x, 4, layers))
        rows, columns = np.indices(x.shape[1:3], np.float32).reshape(2, -1)
        centres.append((np.stack([columns, rows], axis=1) + 0.5) * stride)
        sides.append(np.full(len(rows), stride, np.float32))
    centre, side = np.concatenate(centres), np.concatenate(sides)
    shift, log_size = tf.split(tf.concat(numbers, axis=1), 2, axis=2)
    # These subtract where they could add; the top of this file has the reason.
    middle = centre - shift * side[:, None]
    half = tf.exp(tf.minimum(log_size, _LARGEST_LOG)) * (_FIRST_SIDE / 2 * side[:, None])
    boxes = tf.tile(middle, [1, 1, 2]) - tf.tile(half, [1, 1, 2]) * [1.0, 1.0, -1.0, -1.0]
    return Cells(tf.concat(logits, axis=1) - abs(_PRIOR_LOGIT), boxes, centre, side)


def head_branch(name: str, x: tf.Tensor, outputs: int, layers: int) -> tf.Tensor:
    """Return `outputs` numbers for each cell of one level, as [images, cells, outputs]."""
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
    shares: tf.Tensor  # those weights, as [images, objects, cells]

    def weighted(self, class_weights: Sequence[float], labels: tf.Tensor) -> "Targets":
        """Return the targets with each class's losses multiplied by its weight."""
        weights = tf.constant(class_weights, tf.float32)
        shares = self.shares * tf.gather(weights, tf.maximum(labels, 0))[..., None]
        counts, box_weights = self.counts * weights, tf.reduce_sum(shares, axis=1)
        return self._replace(counts=counts, box_weights=box_weights, shares=shares)


def detection_losses(cells: Cells, targets: Targets) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the losses of the classes and of the boxes, each summed over all objects."""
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
    """Choose the cells of each object. Most tensors here are [images, objects, cells].

    Args:
        cells: The head's outputs.
        boxes: The true ones, as [images, objects, 4].
        labels: Their classes, and -1 for padding.
        kinds: Their kinds.
    """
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
    wanted = scores, counts, tf.gather(boxes, owner, batch_dims=1), tf.reduce_sum(weights, 1)
    return Targets(*map(tf.stop_gradient, (*wanted, weights)))


def _inside(cells: Cells, boxes: tf.Tensor) -> tf.Tensor:
    """Return 1 for the cells whose centres are in a box. A tiny one gets those around it."""
    middle = (boxes[..., :2] + boxes[..., 2:]) / 2
    half = tf.maximum(boxes[..., 2:] - boxes[..., :2], _LEAST_SIDE * cells.strides.min()) / 2
    x, y = (
        tf.abs(middle[..., axis, None] - cells.centres[:, axis]) <= half[..., axis, None]
        for axis in (0, 1)
    )
    return tf.cast(x & y, tf.float32)
