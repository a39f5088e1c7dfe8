"""The geometry of boxes, and non-maximum suppression in ops that every export format has.

A box is (left, top, right, bottom) along the last axis. Nothing here adds, clips or multiplies
matrices, because an int8 export would round those ops to 256 levels.
"""

import tensorflow as tf

SUPPRESSION = "box_suppression"  # the name scope by which an export knows it

# Round n settles the boxes with chains of up to n better ones, each overlapping the next.
_ROUNDS = 10
_TINY = 1e-9


def overlaps(ours: tf.Tensor, theirs: tf.Tensor, generalised: bool = False) -> tf.Tensor:
    """Return the IoU of boxes whose shapes broadcast, or the GIoU of Rezatofighi et al. 2019."""
    a, b = (tf.unstack(boxes, 4, axis=-1) for boxes in (ours, theirs))
    width, height = (tf.minimum(a[at + 2], b[at + 2]) - tf.maximum(a[at], b[at]) for at in (0, 1))
    shared = tf.maximum(width, 0.0) * tf.maximum(height, 0.0)
    union = tf.maximum(_area(*a) - (shared - _area(*b)), _TINY)
    if not generalised:
        return shared / union
    hull = _area(*map(tf.minimum, a[:2], b[:2]), *map(tf.maximum, a[2:], b[2:]))
    return shared / union - (hull - union) / tf.maximum(hull, _TINY)


def suppress(
    boxes: tf.Tensor, logits: tf.Tensor, count: int, candidates: int, iou: float, min_score: float
) -> dict[str, tf.Tensor]:
    """Keep the best boxes that no better one of their class overlaps.

    This is greedy suppression as a few rounds over a matrix (Zheng et al. 2020, "Cluster-NMS").

    Args:
        boxes: [images, cells, 4].
        logits: [images, cells, classes].
        count: The number of rows to return for each image.
        candidates: Only this many of an image's best pairs of a cell and a class are looked at.
        iou: A box is suppressed if it overlaps by more than this.
        min_score: Boxes of a lower score are dropped.

    Returns:
        `boxes`, `scores` and int32 `classes`, the best first. Spare rows are 0, with the class -1.
    """
    _, cells, num_classes = logits.shape
    candidates = min(max(candidates, count), cells * num_classes)
    best, places = tf.math.top_k(tf.reshape(logits, [-1, cells * num_classes]), candidates)
    scores, cell = tf.sigmoid(best), places // num_classes
    classes, boxes = places - cell * num_classes, tf.gather(boxes, cell, batch_dims=1)

    rank = tf.range(candidates)
    beats = (rank[:, None] < rank) & tf.equal(classes[:, :, None], classes[:, None])
    beats = tf.cast(beats & (overlaps(boxes[:, :, None], boxes[:, None]) > iou), tf.float32)
    kept = is_sure = tf.cast(scores >= min_score, tf.float32)
    for _ in range(_ROUNDS):
        kept = is_sure * (1 - tf.reduce_max(beats * kept[:, :, None], axis=1))

    # Ranks have no ties, which each runtime would break in its own way.
    by_rank = tf.cast(candidates - rank, tf.float32)
    order = tf.math.top_k(
        kept * by_rank - (1 - kept) * tf.cast(rank, tf.float32), min(count, candidates)
    )[1]
    kept, boxes, scores, classes = (
        tf.gather(column, order, batch_dims=1) for column in (kept, boxes, scores, classes)
    )
    found = {
        "boxes": boxes * kept[..., None],
        "scores": scores * kept,
        "classes": tf.where(kept > 0, classes, -1),
    }
    if spare := max(count - candidates, 0):  # A tiny input has few cells.
        for name, rows in found.items():
            paddings = [[0, 0], [0, spare], [0, 0]][: rows.shape.rank]
            found[name] = tf.pad(rows, paddings, constant_values=-1 if name == "classes" else 0)
    return found


def _area(left: tf.Tensor, top: tf.Tensor, right: tf.Tensor, bottom: tf.Tensor) -> tf.Tensor:
    return (right - left) * (bottom - top)
