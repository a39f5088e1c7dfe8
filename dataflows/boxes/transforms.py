"""Brings an image to a detector's input size: whole for evaluation, and varied for training."""

import dataclasses
import math

import cv2
import numpy as np

from launcher.core.arrays import Array
from launcher.dataflows.transforms.bands import by_bands
from launcher.dataflows.transforms.warp import Warp, randomly_flipped

Size = tuple[int, int]  # height, width

_GREY = 114  # beyond the image


@dataclasses.dataclass(frozen=True)
class Letterbox:
    """Resizes a whole image to fit into `size`, and fills the rest, below or right, with grey."""

    size: Size

    # For an export's description
    interpolation = "opencv-area to shrink, opencv-linear to enlarge"
    share = 1.0
    resize = f"keep the aspect ratio, and fill the rest, below or right, with {_GREY}"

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
