"""Boxes' overlap and suppression, and the feature pyramid (Lin et al. 2017).

A box is (left, top, right, bottom) along the last axis.
"""

import functools

import tensorflow as tf

from launcher.models.layers.batch_norm import conv_bn
from launcher.models.layers.quantization import quantize_activation
from launcher.models.layers.recompute import recompute_grad

SUPPRESSION = "box_suppression"  # the name scope that an int8 export leaves in float

_ROUNDS = 4  # over one block; what they leave open begins the next block
_TINY = 1e-9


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


def feature_pyramid(
    features: list[tf.Tensor], channels: int, quantized: bool = False
) -> list[tf.Tensor]:
    """Return a map of `channels` for each of `features`, from the coarser ones and its own.

    Each of `features` has half the height and width of the one before it.
    """
    *finer, coarsest = features
    pyramid = [conv_relu(f"lateral{len(finer)}", coarsest, channels, 1, quantized)]
    for level in reversed(range(len(finer))):
        lateral = conv_bn(f"lateral{level}", finer[level], channels, 1, quantized=quantized)
        joined = quantize_activation(f"lateral{level}", lateral, quantized) + upsample(
            pyramid[0], 2
        )
        joined = quantize_activation(f"joined{level}", joined, quantized)
        smooth = functools.partial(
            conv_relu, "conv", channels=channels, size=3, quantized=quantized
        )
        pyramid.insert(0, recompute_grad(f"level{level}", smooth, joined))
    return pyramid


def conv_relu(name: str, x: tf.Tensor, channels: int, size: int, quantized: bool) -> tf.Tensor:
    """Apply a convolution, its BatchNorm and a ReLU. If `quantized`, training rounds to 8 bits."""
    y = tf.nn.relu(conv_bn(name, x, channels, size, quantized=quantized))
    return quantize_activation(name, y, quantized)


def upsample(x: tf.Tensor, factor: int) -> tf.Tensor:
    """Enlarge NHWC `x` bilinearly, which has a deterministic gradient on GPUs."""
    if factor == 1:
        return x
    is_known = x.shape[1:3].is_fully_defined()
    size = [side * factor for side in x.shape[1:3]] if is_known else tf.shape(x)[1:3] * factor
    return tf.cast(tf.image.resize(x, size), x.dtype)
