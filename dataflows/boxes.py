"""Examples with objects, at a detector's input size: whole, or augmented for training."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import cv2
import numpy as np

from launcher.core.arrays import Array
from launcher.core.objects import Fetch
from launcher.dataflows.augmentation import Colour
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.sources.decoded_cache import CachedSource
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import (
    BOXES,
    Example,
    Examples,
    Objects,
    Warp,
    by_bands,
    padded,
    randomly_flipped,
    rotation,
)
from launcher.dataflows.images import with_channels
from launcher.dataflows.instance_masks import LONGEST_OUTLINE, Size, affine

MASK_SIDE = 28  # of the grid over an object's box on which training gets its mask

_GREY = 114  # beyond the image


@dataclasses.dataclass(frozen=True)
class Letterbox:
    """Resizes a whole image to fit into `size`, and fills the rest, below or right, with grey."""

    size: Size

    is_padded: ClassVar[bool] = True  # If not, the network takes images of any size.

    def description(self) -> dict[str, Any]:
        """Return what another program must know to prepare an image in the same way."""
        height, width = self.size
        return {
            "resize": "opencv-area to shrink, opencv-linear to enlarge",
            "centre_crop_share": 1.0,
            "fit": f"keep the aspect ratio, and fill the rest, below or right, with {_GREY}",
            "resize_to": [height, width],
            "input_size": [height, width],
            "padding_value": _GREY,
            "steps": f"Resize the image by the factor min({height} / height, {width} / width), "
            f"and round. Pad it below and at the right to {height} by {width} pixels.",
        }

    def __call__(self, image: Array) -> Array:
        height, width = self.fitted(image.shape[:2])
        rest = [(0, self.size[0] - height), (0, self.size[1] - width), (0, 0)]
        return np.pad(_resized(image, (height, width)), rest, constant_values=_GREY)

    def fitted(self, source: Size, factor: float = 1.0) -> Size:
        """Return the size that an image of the size `source` gets, times `factor`."""
        factor *= min(self.size[0] / source[0], self.size[1] / source[1])
        return max(round(source[0] * factor), 1), max(round(source[1] * factor), 1)

    def factors(self, source: Size) -> Array:
        """Return what the four coordinates of a box in such an image are multiplied by."""
        return box_factors(source, self.fitted(source))


@dataclasses.dataclass(frozen=True)
class RandomView:
    """Scales an image about its fitted size, flips and rotates it, and takes a random window.

    The window lies within the image where that is the larger, and around it where it is smaller.
    """

    letterbox: Letterbox
    scale: tuple[float, float]
    flip: str  # none, horizontal, or both, which adds quarter turns
    degrees: float = 0.0  # of the largest rotation
    may_mirror: bool = True

    def __call__(self, image: Array, rng: np.random.Generator) -> tuple[Array, Warp]:
        size = self.letterbox.size
        factor = math.exp(rng.uniform(*np.log(self.scale)))
        scaled = self.letterbox.fitted(image.shape[:2], factor)
        linear = randomly_flipped(np.eye(2), self.flip, rng)
        if not self.may_mirror and np.linalg.det(linear) < 0:
            linear = linear * [-1, 1]
        window, whole = np.array(size[::-1]), np.array(scaled[::-1])
        slack = whole - np.abs(linear) @ window
        centre = (whole - 1) / 2 + rng.uniform(-0.5, 0.5, 2) * slack
        if self.degrees:
            linear = linear @ rotation(rng.uniform(-self.degrees, self.degrees))
        # A shift by whole pixels only copies them, so the image is resampled once.
        to_scaled = np.column_stack([linear, np.rint(centre - linear @ (window - 1) / 2)])
        view = by_bands(
            _resized(image, scaled),
            cv2.warpAffine,
            to_scaled,
            size[::-1],
            flags=(cv2.INTER_LINEAR if self.degrees else cv2.INTER_NEAREST) | cv2.WARP_INVERSE_MAP,
            borderValue=(_GREY,) * 3,
        )
        step = box_factors(scaled, image.shape[:2])[:2, None]
        to_x, to_y = map(tuple, (to_scaled * step + (step - 1) / 2 * [0, 0, 1]).tolist())
        return view, Warp((to_x, to_y), size)


def box_factors(before: Size, after: Size) -> Array:
    """Return what a box's four coordinates are multiplied by when its image is resized."""
    return np.array([after[1] / before[1], after[0] / before[0]] * 2)


def _resized(image: Array, size: Size) -> Array:
    if size == image.shape[:2]:
        return image
    interpolation = cv2.INTER_AREA if size[0] < image.shape[0] else cv2.INTER_LINEAR
    return by_bands(image, cv2.resize, size[::-1], interpolation=interpolation)


def box_source(split: Subset) -> BoxSource:
    """Return the source of a split's boxes, also where its images come from dataset.cache."""
    source = split.image_source
    source = source.original if isinstance(source, CachedSource) else source
    assert isinstance(source, BoxSource)
    return source


@dataclasses.dataclass(frozen=True)
class BoxExamples(Examples):
    """Whole images, fitted into the letterbox, with all their boxes as the data gives them.

    An example is (uint8 image, boxes, labels, kinds, frame). The boxes are in that image's pixels.
    The frame is two rows: the height and width of the original, and what they became. Objects with
    keypoints add those, and objects with masks add each one's on a grid over its box.
    """

    split: Subset
    channels: int
    letterbox: Letterbox

    target_type = BOXES
    can_fork = True

    def __len__(self) -> int:
        return len(self.split)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        image, objects, frame = self.scene(index, rng)
        columns = [objects.boxes, objects.labels, objects.kinds]
        if objects.masks is not None:
            columns.append(self._mask_grids(objects))
        if objects.keypoints is not None:
            columns.append(objects.keypoints.astype(np.float32))
        columns = list(map(self._padded, columns))
        return image, *columns[:3], frame, *columns[3:]

    def scene(self, index: int, rng: np.random.Generator) -> tuple[Array, Objects, Array]:
        """Return an example's image, its objects and its frame."""
        image, objects = self.read(index)
        size = image.shape[:2]
        frame = np.array([size, self.letterbox.fitted(size)], np.int32)
        return self.letterbox(image), objects.scaled(self.letterbox.factors(size)), frame

    def read(self, index: int) -> tuple[Array, Objects]:
        """Return an image, which dataset.cache may have reduced, and its objects in its pixels."""
        image = with_channels(self.split.image(index), self.channels)
        source, row = box_source(self.split), int(self.split.rows[index])
        return image, source.objects(row).scaled(box_factors(source.size(row), image.shape[:2]))

    def _padded(self, column: Array) -> Array:
        return column

    def _mask_grids(self, objects: Objects) -> Array:
        """Return none, since evaluation takes the masks from the data."""
        return np.zeros((0, MASK_SIDE, MASK_SIDE), np.int32)

    def fetches(self, index: int) -> Sequence[Fetch]:
        return self.split.fetches(index)

    def name(self, index: int) -> str:
        return self.split.name(index)

    def fingerprint(self) -> str:
        return self.split.fingerprint()


@dataclasses.dataclass(frozen=True)
class AugmentedBoxExamples(BoxExamples):
    """Random views of the images.

    All examples have as many rows as any can need, as the loader's processes take one shape.
    """

    view: RandomView
    colour: Colour
    flip_idx: tuple[int, ...] = ()

    def scene(self, index: int, rng: np.random.Generator) -> tuple[Array, Objects, Array]:
        size = self.letterbox.size
        rng.random()  # Unused, but the views of a stored run follow from the draws after it.
        image, objects = self.read(index)
        inside = objects._replace(boxes=objects.boxes.clip(0, image.shape[1::-1] * 2))
        view, warp = self.view(image, rng)
        image, objects = self.colour(view, rng), BOXES.follow(inside, warp, self.flip_idx)
        if objects.masks is not None or objects.keypoints is not None:
            objects = objects.take(rng.permutation(len(objects.labels)))  # The first are a sample.
        return image, objects, np.array([size, size], np.int32)

    def _padded(self, column: Array) -> Array:
        return padded(column, self._rows)

    def _mask_grids(self, objects: Objects) -> Array:
        assert objects.masks is not None
        grids = np.zeros((len(objects.masks), MASK_SIDE, MASK_SIDE), np.int32)
        for grid, box, mask in zip(grids, objects.boxes, objects.masks):
            scale = MASK_SIDE / np.maximum(box[2:] - box[:2], 1)
            mask = mask.moved(affine(scale, -box[:2] * scale))
            # A mask that is thousands of times as large as its box counts as filling it.
            window, inside = mask.pixels(grid.shape) if mask.reach() < LONGEST_OUTLINE else (..., 1)
            grid[window] = inside
        return grids

    @functools.cached_property
    def _rows(self) -> int:
        return int(box_source(self.split).counts[self.split.rows].max(initial=1))
