"""Random crops, colour changes, TrivialAugment, RandAugment and random erasing.

It takes all randomness from the example's generator, and stays in uint8.

TrivialAugment (Müller and Hutter 2021), RandAugment (Cubuk et al. 2020), and random erasing (Zhong
et al. 2020).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from launcher.core.arrays import Array
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import Warp, by_bands, window_warp
from launcher.dataflows.formats import images, jpeg
from launcher.dataflows.images import Augmentation, CentreCrop, Shape, with_channels

_LUMA = np.array([0.299, 0.587, 0.114])
# The principal components of ImageNet's RGB values (Krizhevsky et al. 2012): one a column, and
# their eigenvalues.
_COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_LOG_ASPECT = math.log(4 / 3)
_CROP_TRIES = 10

STRONGEST = 30  # the highest magnitude

_BILINEAR = Image.Resampling.BILINEAR
_ERASED_AREA, _ERASED_ASPECT, _ERASING_TRIES = (0.02, 1 / 3), math.log(1 / 0.3), 10


@dataclasses.dataclass(frozen=True)
class Colour:
    """Varies brightness, contrast and saturation, and adds lighting noise.

    All are affine, so they take one pass together. Other bands than RGB are treated as grey.
    """

    jitter: float = 0.0
    lighting: float = 0.0

    def __call__(self, image: Array, rng: np.random.Generator) -> Array:
        if not (self.jitter or self.lighting):
            return image
        brightness, contrast, saturation = rng.uniform(1 - self.jitter, 1 + self.jitter, 3)
        light = 255 * _COMPONENTS @ (_EIGENVALUES * rng.normal(0, self.lighting, 3))
        if image.shape[2] == 3:
            matrix = saturation * np.eye(3) + (1 - saturation) * _LUMA
            grey = _LUMA @ cv2.mean(image[::4, ::4])[:3]
        else:
            matrix, grey, light = np.eye(1), image.mean(), light.mean(keepdims=True)
        affine = np.column_stack(
            [brightness * contrast * matrix, brightness * (1 - contrast) * grey + light]
        )
        return by_bands(image, cv2.transform, affine)


@dataclasses.dataclass(frozen=True)
class RandomShift:
    """Moves the image by up to `most` pixels, with black coming in."""

    crop: CentreCrop
    most: int
    flip: bool
    colour: Colour

    def __call__(self, split: Subset, index: int, rng: np.random.Generator) -> tuple[Array, Warp]:
        source, most = split.image(index), self.most
        image = self.crop(source)
        height, width, _ = image.shape
        padded = by_bands(image, cv2.copyMakeBorder, most, most, most, most, cv2.BORDER_CONSTANT)
        top, left = rng.integers(0, 2 * most + 1, 2).tolist()
        flipped = self.flip and rng.random() < 0.5
        image = _mirrored(padded[top : top + height, left : left + width], flipped)
        y, x, rows, columns = self.crop.window(*source.shape[:2])
        window = (
            y + (top - most) * rows / height,
            x + (left - most) * columns / width,
            rows,
            columns,
        )
        return self.colour(image, rng), window_warp(window, (height, width), flipped)


@dataclasses.dataclass(frozen=True)
class RandomResizedCrop:
    """Resizes a random window to `shape`: at least `min_area` of the image, and 3:4 to 4:3."""

    shape: Shape
    min_area: float
    flip: bool
    colour: Colour

    def __call__(self, split: Subset, index: int, rng: np.random.Generator) -> tuple[Array, Warp]:
        height, width, channels = self.shape
        row, draws = int(split.rows[index]), rng.random(2 * _CROP_TRIES + 2).tolist()
        content, part = split.image_source.encoded(row), None
        if content and not split.decoding.bands and (size := jpeg.plain_size(content)):
            window = self.window(*size, draws)
            part = jpeg.decode_window(content, window, (height, width))
        if part is None:
            whole = (
                images.decode(content, split.image_source.where(row), split.decoding)
                if content
                else split.image(index)
            )
            window = self.window(whole.shape[0], whole.shape[1], draws)
            top, left, rows, columns = window
            part = whole[top : top + rows, left : left + columns]
        would_alias = part.shape[0] >= 2 * height and part.shape[1] >= 2 * width
        interpolation = cv2.INTER_AREA if would_alias else cv2.INTER_LINEAR
        image = by_bands(
            np.atleast_3d(part), cv2.resize, (width, height), interpolation=interpolation
        )
        flipped = self.flip and rng.random() < 0.5
        image = _mirrored(with_channels(image, channels), flipped)
        return self.colour(image, rng), window_warp(window, (height, width), flipped)

    def window(self, height: int, width: int, draws: list[float]) -> jpeg.Window:
        """Return the first of ten tries that fits, or else the largest allowed middle part."""
        for area, aspect in zip(draws[2::2], draws[3::2]):
            side = math.sqrt(height * width * (self.min_area + (1 - self.min_area) * area))
            stretch = math.exp(_LOG_ASPECT * (aspect - 0.5))
            rows, columns = round(side / stretch), round(side * stretch)
            if 0 < rows <= height and 0 < columns <= width:
                return (
                    int(draws[0] * (height - rows + 1)),
                    int(draws[1] * (width - columns + 1)),
                    rows,
                    columns,
                )
        rows, columns = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
        return (height - rows) // 2, (width - columns) // 2, rows, columns


def _mirrored(image: Array, flipped: bool) -> Array:
    return by_bands(image, cv2.flip, 1) if flipped else image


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
