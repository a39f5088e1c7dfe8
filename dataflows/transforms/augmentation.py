"""Augmentation for classification.

It takes all randomness from the example's generator, and stays in uint8.
"""

import dataclasses
import math

import cv2
import numpy as np

from launcher.core.arrays import Array
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.formats import images, jpeg
from launcher.dataflows.images import CentreCrop, Shape, with_channels
from launcher.dataflows.transforms.bands import by_bands
from launcher.dataflows.transforms.warp import Warp, window_warp

_LUMA = np.array([0.299, 0.587, 0.114])
# The principal components of ImageNet's RGB values (Krizhevsky et al. 2012): one a column, and
# their eigenvalues.
_COMPONENTS = np.array(
    [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
)
_EIGENVALUES = np.array([0.2175, 0.0188, 0.0045])
_LOG_ASPECT = math.log(4 / 3)
_CROP_TRIES = 10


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
