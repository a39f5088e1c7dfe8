"""Augmentation policies for images whose targets do not move with them.

TrivialAugment (Müller and Hutter 2021), RandAugment (Cubuk et al. 2020), and random erasing (Zhong
et al. 2020).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from launcher.core.arrays import Array
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.images import Augmentation
from launcher.dataflows.transforms.bands import by_bands
from launcher.dataflows.transforms.warp import Warp

STRONGEST = 30  # the highest magnitude

_BILINEAR = Image.Resampling.BILINEAR
_ERASED_AREA, _ERASED_ASPECT, _ERASING_TRIES = (0.02, 1 / 3), math.log(1 / 0.3), 10


class Operation(NamedTuple):
    """A change of an image by a signed amount, and each policy's amount at its strongest."""

    apply: Callable[[Image.Image, float], Image.Image]
    trivial: float = 0.0
    rand: float = 0.0


def _moved(
    image: Image.Image, shear: tuple[float, float], shift: tuple[float, float]
) -> Image.Image:
    """Shear around the centre, and shift by fractions of the size."""
    width, height = image.size
    to_x = (1, shear[0], shift[0] * width - shear[0] * height / 2)
    to_y = (shear[1], 1, shift[1] * height - shear[1] * width / 2)
    return image.transform(image.size, Image.Transform.AFFINE, to_x + to_y, _BILINEAR)


def _enhanced(kind: type) -> Callable[[Image.Image, float], Image.Image]:
    return lambda image, amount: kind(image).enhance(1 + amount)


OPERATIONS = {
    "identity": Operation(lambda image, _: image),
    "shear x": Operation(lambda image, x: _moved(image, (x, 0), (0, 0)), 0.99, 0.3),
    "shear y": Operation(lambda image, y: _moved(image, (0, y), (0, 0)), 0.99, 0.3),
    "shift x": Operation(lambda image, x: _moved(image, (0, 0), (x, 0)), 0.45, 0.45),
    "shift y": Operation(lambda image, y: _moved(image, (0, 0), (0, y)), 0.45, 0.45),
    "rotate": Operation(lambda image, degrees: image.rotate(degrees, _BILINEAR), 135, 30),
    "brightness": Operation(_enhanced(ImageEnhance.Brightness), 0.99, 0.9),
    "saturation": Operation(_enhanced(ImageEnhance.Color), 0.99, 0.9),
    "contrast": Operation(_enhanced(ImageEnhance.Contrast), 0.99, 0.9),
    "sharpness": Operation(_enhanced(ImageEnhance.Sharpness), 0.99, 0.9),
    "posterize": Operation(
        lambda image, bits: ImageOps.posterize(image, 8 - round(abs(bits))), 6, 4
    ),
    "solarize": Operation(
        lambda image, top: ImageOps.solarize(image, 256 - round(abs(top))), 256, 256
    ),
    "autocontrast": Operation(lambda image, _: ImageOps.autocontrast(image)),
    "equalize": Operation(lambda image, _: ImageOps.equalize(image)),
}


@dataclasses.dataclass(frozen=True)
class Policy:
    """Applies `first`, such as a crop, then the policy `name`, and then random erasing.

    Attributes:
        name: none, trivial-augment or rand-augment.
        count, magnitude: RandAugment's N and M.
        erasing: The probability of erasing a rectangle.
    """

    first: Augmentation
    name: str
    count: int
    magnitude: int
    erasing: float

    def __call__(self, split: Subset, index: int, rng: np.random.Generator) -> tuple[Array, Warp]:
        image, warp = self.first(split, index, rng)
        is_trivial, operations = self.name == "trivial-augment", list(OPERATIONS.values())
        for _ in range({"none": 0, "trivial-augment": 1, "rand-augment": self.count}[self.name]):
            operation = operations[rng.integers(len(operations))]
            magnitude = rng.integers(STRONGEST + 1) if is_trivial else self.magnitude
            most = operation.trivial if is_trivial else operation.rand
            amount = float(most * magnitude / STRONGEST * rng.choice((-1, 1)))
            image = by_bands(image, _applied, operation, amount)
        return erased(image, rng) if rng.random() < self.erasing else image, warp


def _applied(pixels: Array, operation: Operation, amount: float) -> Array:
    return np.asarray(operation.apply(Image.fromarray(pixels), amount))


def erased(image: Array, rng: np.random.Generator) -> Array:
    """Return a copy in which a rectangle of 2% to a third of the area is noise."""
    height, width, channels = image.shape
    for _ in range(_ERASING_TRIES):
        side = math.sqrt(height * width * rng.uniform(*_ERASED_AREA))
        stretch = math.exp(rng.uniform(-0.5, 0.5) * _ERASED_ASPECT)
        rows, columns = round(side * stretch), round(side / stretch)
        if rows <= height and columns <= width:
            top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
            image = image.copy()
            noise = rng.integers(0, 256, (rows, columns, channels), np.uint8)
            image[top : top + rows, left : left + columns] = noise
            break
    return image
