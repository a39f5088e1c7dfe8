"""Turns instance masks into training targets, and a network's outputs back into instances."""

import cv2
import numpy as np
from scipy import ndimage

from launcher.core.arrays import Array
from launcher.dataflows.targets import IGNORED

BACKGROUND, INTERIOR, CONTOUR = 0, 1, 2


def renumbered(instances: Array) -> Array:
    """Return the same instances with the ids 1, 2, 3 and so on."""
    flat = instances.ravel()
    run_starts = flat[np.diff(flat, prepend=0) != 0]  # They have every id, and are far fewer.
    ids = np.union1d(run_starts, [0])
    return np.searchsorted(ids, instances).astype(np.int32)


def connected(instances: Array) -> Array:
    """Return a mask with a new id for each connected piece.

    A crop can cut an instance in two, and a reflection can duplicate it.
    """
    from skimage.measure import label

    return label(instances, connectivity=2).astype(np.int32)


def offset_maps(instances: Array) -> Array:
    """Return [height, width, 2]: each pixel's x and y offset from its instance's centre of mass.

    Each side of each instance is scaled to reach -1 or 1. The background is 0.
    """
    maps = np.zeros((*instances.shape, 2), np.float32)
    rows, columns = np.nonzero(instances)
    _, owner, areas = np.unique(instances[rows, columns], return_inverse=True, return_counts=True)
    for axis, coordinates in enumerate((columns, rows)):
        offsets = (
            coordinates - np.floor(np.bincount(owner, coordinates, len(areas)) / areas + 0.5)[owner]
        )
        side, extent = 2 * owner + (offsets > 0), np.ones(2 * len(areas))
        np.maximum.at(extent, side, np.abs(offsets))
        maps[rows, columns, axis] = offsets / extent[side]
    return maps


def from_offsets(foreground: Array, offsets: Array, edge_threshold: float, min_area: int) -> Array:
    """Return the instance ids for a foreground mask and its offset maps.

    Offsets rise across an instance and fall where it ends. Those falls cut the foreground into the
    markers of a watershed.
    """
    edges = np.zeros(foreground.shape, np.float32)
    for axis in range(2):
        plane = np.ascontiguousarray(offsets[..., axis], np.float32)
        np.maximum(
            edges, cv2.Sobel(plane, cv2.CV_32F, 1 - axis, axis, ksize=3, scale=-1 / 8), out=edges
        )
    return _grown(foreground, foreground & (edges < edge_threshold), edges, min_area)


def contour_classes(instances: Array, width: int) -> Array:
    """Return each pixel's class: background, interior or contour. Ignored pixels stay ignored.

    The contour is an instance's pixels within `width` of anything else.
    """
    size = 2 * width + 1
    is_edge = ndimage.maximum_filter(instances, size) != ndimage.minimum_filter(instances, size)
    outside = np.where(instances < 0, IGNORED, BACKGROUND)
    return np.where(instances > 0, np.where(is_edge, CONTOUR, INTERIOR), outside).astype(np.int32)


def from_contours(classes: Array, min_area: int) -> Array:
    """Return instance ids: each interior, grown over the contour around it."""
    return _grown(
        classes != BACKGROUND, classes == INTERIOR, np.zeros(classes.shape, np.uint8), min_area
    )


def majority_types(instances: Array, types: Array) -> Array:
    """Return each instance's most common type other than 0, by id; 0 if it has no other."""
    inside = instances > 0
    count = int(types.max()) + 1
    pairs = instances[inside].astype(np.int64) * count + types[inside]
    votes = np.bincount(pairs, minlength=(int(instances.max()) + 1) * count).reshape(-1, count)
    votes[:, 0] = 0
    return votes.argmax(axis=1)


def _grown(foreground: Array, markers: Array, relief: Array, min_area: int) -> Array:
    """Run a watershed on each connected piece separately, so a huge image needs little memory."""
    from skimage.segmentation import watershed

    pieces, _ = ndimage.label(foreground)
    instances, count = np.zeros(foreground.shape, np.int32), 0
    for number, box in enumerate(ndimage.find_objects(pieces), 1):
        piece = pieces[box] == number
        if piece.sum() < min_area:
            continue
        seeds, _ = ndimage.label(markers[box] & piece)
        is_seed = np.bincount(seeds.ravel()) >= max(min_area // 2, 1)
        is_seed[0] = False
        found = int(is_seed.sum())
        parts = (
            watershed(relief[box], (np.cumsum(is_seed) * is_seed)[seeds], mask=piece)
            if found > 1
            else piece
        )
        instances[box][piece] = count + parts[piece].astype(np.int32)
        count += max(found, 1)
    return instances
