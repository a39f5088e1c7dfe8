"""Test-time augmentation: a network's outputs, averaged over flips of its images."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from launcher.models.layers.detection import overlaps
from launcher.models.layers.linear import to_float

Flip = tuple[int, ...]  # the axes of NHWC images that it reverses
Outputs = dict[str, tf.Tensor]

_SAME_OBJECT = 0.5  # the IoU from which two views' boxes are paired


def flipped_views(
    network: Callable[[tf.Tensor], Outputs],
    images: tf.Tensor,
    flips: Sequence[Flip],
    undo: Callable[[str, tf.Tensor, Flip], tf.Tensor],
) -> list[Outputs]:
    """Return the outputs for the images and for each flip of them, in one pass.

    `undo` takes an output's name, its value and the flip, and returns it as if not flipped.
    """
    views = [images, *(tf.reverse(images, flip) for flip in flips)]
    parts = {name: tf.split(x, len(views)) for name, x in network(tf.concat(views, 0)).items()}
    return [
        {name: undo(name, x[at], flip) if flip else x[at] for name, x in parts.items()}
        for at, flip in enumerate([(), *flips])
    ]


def flip_back(name: str, x: tf.Tensor, flip: Flip) -> tf.Tensor:
    """Undo a flip of values for each pixel. A vector for each image stays as it is."""
    return tf.reverse(x, flip) if x.shape.rank == 4 else x


def mean_over_flips(
    network: Callable[[tf.Tensor], Outputs],
    images: tf.Tensor,
    flips: Sequence[Flip],
    undo: Callable[[str, tf.Tensor, Flip], tf.Tensor] = flip_back,
) -> Outputs:
    """Return the mean of `flipped_views`."""
    if not flips:
        return network(images)
    views = flipped_views(network, images, flips, undo)
    return {name: tf.add_n([view[name] for view in views]) / len(views) for name in views[0]}


def detections_over_flips(
    network: Callable[[tf.Tensor], Outputs],
    images: tf.Tensor,
    flips: Sequence[Flip],
    flip_idx: Sequence[int],
) -> Outputs:
    """Return detections in which each object's views are averaged.

    Detections of two views are one object if they have one class and overlap each other best. Their
    boxes, masks and keypoints are weighted by their scores. A view that misses it scores 0.
    """
    if not flips:
        return network(images)

    def undo(name: str, x: tf.Tensor, flip: Flip) -> tf.Tensor:
        is_flipped = np.array([2 in flip, 1 in flip], np.float32)  # x and y
        ends, signs = to_float(tf.shape(images)[2:0:-1]) * is_flipped, 1 - 2 * is_flipped
        if name == "masks":
            return tf.reverse(x, [axis + 1 for axis in flip])
        if name == "keypoints":
            x = tf.gather(x, flip_idx, axis=2) if len(flip) == 1 else x
            return tf.concat([ends + signs * x[..., :2], x[..., 2:]], 3)
        if name.endswith("boxes"):
            corners = ends + signs * x[..., :2], ends + signs * x[..., 2:]
            return tf.concat([tf.minimum(*corners), tf.maximum(*corners)], 2)
        return x

    views = flipped_views(network, images, flips, undo)
    pool = {name: tf.concat([view[name] for view in views], 1) for name in views[0]}
    classes, scores, count = pool.pop("classes"), pool.pop("scores"), views[0]["scores"].shape[1]
    view_of = np.arange(len(views) * count) // count
    can_pair = tf.equal(classes[:, :, None], classes[:, None]) & (view_of[:, None] != view_of)
    iou = overlaps(pool["boxes"][:, :, None], pool["boxes"][:, None]) * to_float(can_pair)
    best = tf.argmax(tf.reshape(iou, [-1, len(view_of), len(views), count]), 3)
    chosen = tf.reshape(tf.one_hot(best, count), tf.shape(iou)) * to_float(iou >= _SAME_OBJECT)
    pairs = chosen * tf.transpose(chosen, [0, 2, 1])
    is_first = tf.reduce_max(pairs * (view_of[:, None] > view_of).astype(np.float32), 2) < 1
    weights = (pairs + np.eye(len(view_of), dtype=np.float32)) * scores[:, None]
    totals, order = tf.math.top_k(tf.reduce_sum(weights, 2) * to_float(is_first), count)
    shares = tf.math.divide_no_nan(tf.gather(weights, order, batch_dims=1), totals[..., None])
    means = {
        name: tf.reshape(
            shares @ tf.reshape(x, [-1, len(view_of), x.shape[2:].num_elements()]),
            [-1, count, *x.shape[2:]],
        )
        for name, x in pool.items()
    }
    classes = tf.where(totals > 0, tf.gather(classes, order, batch_dims=1), -1)
    return means | {"scores": totals / len(views), "classes": classes}
