"""Examples of an image and its targets. One warp moves image and masks together."""

import dataclasses
import math
from collections.abc import Callable

import cv2
import numpy as np

from launcher.core.arrays import Array
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import Example, Examples
from launcher.dataflows.images import with_channels
from launcher.dataflows.targets import IGNORED as IGNORED
from launcher.dataflows.targets import MASK
from launcher.dataflows.transforms.augmentation import Colour
from launcher.dataflows.transforms.bands import by_bands
from launcher.dataflows.transforms.warp import Warp, randomly_flipped

Masks = list[Array]  # int32 masks of the image's size


@dataclasses.dataclass(frozen=True)
class RandomWarp:
    """Scales, rotates, flips and crops an image to `size`, and says how it was moved."""

    size: tuple[int, int]
    scale: tuple[float, float]
    degrees: float
    flip: str  # none, horizontal, or both, which adds quarter turns
    colour: Colour
    reflect: bool  # beyond the image's edge; otherwise pixels there are black and ignored

    def __call__(self, image: Array, rng: np.random.Generator) -> tuple[Array, Warp]:
        matrix, size = self._to_source(image.shape[:2], rng), self.size[::-1]
        border = cv2.BORDER_REFLECT_101 if self.reflect else cv2.BORDER_CONSTANT
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        image = by_bands(image, cv2.warpAffine, matrix, size, flags=flags, borderMode=border)
        to_x, to_y = map(tuple, matrix.tolist())
        return self.colour(image, rng), Warp((to_x, to_y), self.size, self.reflect)

    def _to_source(self, source: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draw the matrix that maps the crop's (x, y) to the image's."""
        scale = math.exp(rng.uniform(*np.log(self.scale)))
        angle = math.radians(rng.uniform(-self.degrees, self.degrees))
        linear = (
            np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
            / scale
        )
        linear = randomly_flipped(linear, self.flip, rng)
        crop, whole = np.array(self.size[::-1]), np.array(source[::-1])
        slack = np.maximum(whole - crop / scale, 0)
        centre = (whole - 1) / 2 + rng.uniform(-0.5, 0.5, 2) * slack
        # A shift by whole pixels does not blur the image.
        return np.column_stack([linear, np.rint(centre - linear @ (crop - 1) / 2)])


@dataclasses.dataclass(frozen=True)
class MaskExamples(Examples):
    """Each example is (uint8 image, *targets).

    `planes` reads the masks of a row, and `targets` turns the warped masks into per-pixel targets.
    Without `warp`, an example has the image's own size.
    """

    split: Subset
    channels: int
    planes: Callable[[AnnotatedSource, int], Masks]
    targets: Callable[[Masks], Example]
    warp: RandomWarp | None = None

    target_type = MASK
    can_fork = True

    def __len__(self) -> int:
        return len(self.split)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        image_source = self.split.image_source
        assert isinstance(image_source, AnnotatedSource)
        image = with_channels(self.split.image(index), self.channels)
        masks = self.planes(image_source, int(self.split.rows[index]))
        if self.warp:
            image, warp = self.warp(image, rng)
            masks = list(self.target_type.follow(masks, warp))
        return image, *self.targets(masks)

    def name(self, index: int) -> str:
        return self.split.name(index)

    def fingerprint(self) -> str:
        return self.split.fingerprint()
