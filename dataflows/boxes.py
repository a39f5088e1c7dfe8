"""Examples with boxes, at a detector's input size: whole, or augmented for training."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import cv2
import numpy as np

from launcher.core.arrays import Array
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
)
from launcher.dataflows.images import with_channels

Size = tuple[int, int]  # height, width

_GREY = 114  # beyond the image

_MOSAIC_TILES = 4


@dataclasses.dataclass(frozen=True)
class Letterbox:
    """Resizes a whole image to fit into `size`, and fills the rest, below or right, with grey."""

    size: Size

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
    """Scales an image about its fitted size, flips it, and takes a window at a random place.

    The window lies within the image where that is the larger, and around it where it is smaller.
    """

    letterbox: Letterbox
    scale: tuple[float, float]
    flip: str  # none, horizontal, or both, which adds quarter turns

    def __call__(self, image: Array, size: Size, rng: np.random.Generator) -> tuple[Array, Warp]:
        factor = math.exp(rng.uniform(*np.log(self.scale)))
        scaled = self.letterbox.fitted(image.shape[:2], factor)
        linear = randomly_flipped(np.eye(2), self.flip, rng)
        window, whole = np.array(size[::-1]), np.array(scaled[::-1])
        slack = whole - np.abs(linear) @ window
        centre = (whole - 1) / 2 + rng.uniform(-0.5, 0.5, 2) * slack
        # A shift by whole pixels only copies them, so the image is resampled once.
        to_scaled = np.column_stack([linear, np.rint(centre - linear @ (window - 1) / 2)])
        view = by_bands(
            _resized(image, scaled),
            cv2.warpAffine,
            to_scaled,
            size[::-1],
            flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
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
    The frame is two rows: the height and width of the original, and what they became.
    """

    split: Subset
    channels: int
    letterbox: Letterbox

    target_type = BOXES
    can_fork = True

    def __len__(self) -> int:
        return len(self.split)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        image, objects = self.read(index)
        size = image.shape[:2]
        frame = np.array([size, self.letterbox.fitted(size)], np.int32)
        boxes = objects.boxes * self.letterbox.factors(size)
        return self.letterbox(image), boxes, objects.labels, objects.kinds, frame

    def read(self, index: int) -> tuple[Array, Objects]:
        """Return an image, which dataset.cache may have reduced, and its objects in its pixels."""
        image = with_channels(self.split.image(index), self.channels)
        source, row = box_source(self.split), int(self.split.rows[index])
        objects = source.objects(row)
        factors = box_factors(source.size(row), image.shape[:2])
        return image, objects._replace(boxes=objects.boxes * factors)

    def name(self, index: int) -> str:
        return self.split.name(index)

    def fingerprint(self) -> str:
        return self.split.fingerprint()


@dataclasses.dataclass(frozen=True)
class AugmentedBoxExamples(BoxExamples):
    """Random views, or with the probability `mosaic` four of them (Bochkovskiy et al. 2020).

    All examples have as many rows as any can need, as the loader's processes take one shape.
    """

    view: RandomView
    colour: Colour
    mosaic: float

    def load(self, index: int, rng: np.random.Generator) -> Example:
        size = self.letterbox.size
        if rng.random() < self.mosaic:
            image, objects = self._mosaic(index, rng)
        else:
            image, objects = self._viewed(index, size, rng)
        columns = (padded(column, self._rows) for column in objects)
        return image, *columns, np.array([size, size], np.int32)

    @functools.cached_property
    def _rows(self) -> int:
        most = int(box_source(self.split).counts[self.split.rows].max(initial=1))
        return most * (_MOSAIC_TILES if self.mosaic else 1)

    def _viewed(self, index: int, size: Size, rng: np.random.Generator) -> tuple[Array, Objects]:
        image, objects = self.read(index)
        inside = objects._replace(boxes=objects.boxes.clip(0, image.shape[1::-1] * 2))
        view, warp = self.view(image, size, rng)
        return self.colour(view, rng), BOXES.follow(inside, warp)

    def _mosaic(self, index: int, rng: np.random.Generator) -> tuple[Array, Objects]:
        size = self.letterbox.size
        cuts = ([0, int(side * rng.uniform(0.25, 0.75)), side] for side in size)
        tiles = itertools.product(*map(itertools.pairwise, cuts))
        indices = rng.permutation([index, *rng.integers(len(self), size=_MOSAIC_TILES - 1)])
        image, parts = np.empty((*size, self.channels), np.uint8), []
        for own, ((top, bottom), (left, right)) in zip(indices.tolist(), tiles):
            tile, objects = self._viewed(own, (bottom - top, right - left), rng)
            image[top:bottom, left:right] = tile
            parts.append(objects._replace(boxes=objects.boxes + np.array([left, top] * 2)))
        return image, Objects.joined(parts)
