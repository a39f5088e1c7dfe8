"""How the samples that a file stores become a model's channels of 0 to 255."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError

BIT_DEPTHS = (8, 10, 12, 14, 16)

_OVERSHOOT = 0.25  # the share of their range by which floats may pass it, as after a cubic resize
_UNDERSHOOT = 64  # lower values are data, as in CT, and not noise around black
_OUTLIERS = 0.001  # the share of an image's floats that do not decide the range
_DARK = 32  # floats that stay below this are not taken to run to 255

Range = tuple[float, float]


class StoredPixels(NamedTuple):
    """An image as its file stores it."""

    colour: Array  # [height, width, bands]
    alpha: Array | None = None  # [height, width, 1], if the file calls a band that
    orientation: int = 1  # the EXIF orientation that is still to be applied
    premultiplied: bool = False


@dataclasses.dataclass(frozen=True)
class Decoding:
    """The keys of `dataset` that decide an image's pixels."""

    bit_depth: int | None = None
    pixel_range: Range | None = None
    bands: tuple[int, ...] = ()
    _clipped: list[str] = dataclasses.field(default_factory=list, compare=False, repr=False)

    @classmethod
    def of(cls, dataset: DatasetSettings) -> Self:
        """Return the decoding that a config's `dataset` section asks for."""
        return cls(dataset.bit_depth, dataset.pixel_range, dataset.bands)

    @property
    def range_of_whole_numbers(self) -> Range | None:
        """pixel_range, if it also holds for deep whole numbers. One such as 0 to 1 does not."""
        is_wide = self.pixel_range and self.pixel_range[1] - self.pixel_range[0] > _DARK
        return self.pixel_range if is_wide and not self.bit_depth else None

    def picked(self, pixels: Array, name: str) -> Array:
        """Return the bands that dataset.bands names, or all."""
        if not self.bands:
            return pixels
        if max(self.bands) >= pixels.shape[-1]:
            raise InputError(
                f"dataset.bands names band {max(self.bands)}, but {name} has only the bands 0 to "
                f"{pixels.shape[-1] - 1}."
            )
        return np.ascontiguousarray(pixels[..., list(self.bands)])

    def chosen(self, samples: StoredPixels, name: str) -> StoredPixels:
        """Return the samples of dataset.bands, to which alpha is a band like any other."""
        if not self.bands:
            return samples
        bands = (
            samples.colour if samples.alpha is None else np.dstack([samples.colour, samples.alpha])
        )
        return StoredPixels(self.picked(bands, name), None, samples.orientation)

    def to_bytes(self, values: Array, name: str) -> Array:
        """Scale samples of more than 8 bits to uint8. Raises ValueError if no scale is known."""
        is_float = values.dtype.kind == "f"
        if given := self.pixel_range if is_float else self.range_of_whole_numbers:
            low, high = given
        elif is_float:
            low, high = float_range([extent(values)], self.bit_depth)
        else:
            needed = least_depth(values)
            low, high = 0, 2 ** (self.bit_depth or needed) - 1
        if is_float:  # NaN marks pixels without data
            values = np.nan_to_num(values.astype(np.float64), nan=low, posinf=high, neginf=low)
        scaled = (values - float(low)) * (255 / (high - low))
        slack = 255 * _OVERSHOOT
        if not self._clipped and (scaled.max() > 255 + slack or scaled.min() < -slack):
            self._clipped.append(name)
            log.warning(
                "%s: has values of %g to %g, which are clipped to the data's range of %g to %g. To "
                "keep them, widen dataset.%s.",
                *(name, values.min(), values.max(), low, high),
                "bit_depth" if self.bit_depth and not is_float else "pixel_range",
            )
        return np.rint(scaled.clip(0, 255)).astype(np.uint8)


def least_depth(values: Array) -> int:
    """Return the least of `BIT_DEPTHS` that holds all values but hot pixels, or raise ValueError.

    Those are found only in images, whose last three axes are the height, the width and the bands.
    """
    low, high = values.min(), values.max()
    if not (low >= (-_UNDERSHOOT if high > 4 * _UNDERSHOOT else 0) and high <= 65535):
        raise _out_of_range(low, high)
    return next(
        depth
        for depth in BIT_DEPTHS
        if high <= 2**depth - 1 or (values.ndim > 2 and _are_hot_pixels(values, 2**depth - 1))
    )


def _are_hot_pixels(values: Array, white: int) -> bool:
    """Return whether the values above `white` are few, far above it, and stand alone."""
    is_above = values > white
    if np.count_nonzero(is_above) > max(values.size * _OUTLIERS, 1):
        return False
    has_neighbours = (is_above[..., 1:, :, :] & is_above[..., :-1, :, :]).any() or (
        is_above[..., 1:, :] & is_above[..., :-1, :]
    ).any()
    return not has_neighbours and int(values[is_above].min()) > 3 * white


def extent(values: Array) -> Range:
    """Return the lowest and the highest of some floats, without NaN, infinities and outliers."""
    sample = values.ravel()[:: 2 * (values.size >> 21) + 1]
    finite = sample[np.isfinite(sample)].astype(np.float64)
    if not finite.size:
        return 0.0, 0.0
    low, high = np.quantile(finite, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").tolist()
    return low, high


def float_range(extents: Iterable[Range], bit_depth: int | None = None) -> Range:
    """Return the values that stand for black and white in floats, or raise ValueError."""
    lows, highs = zip(*extents)
    low, high = min(lows), max(highs)
    if high <= 1 + _OVERSHOOT:
        white = 1.0
    elif bit_depth:
        white = 2.0**bit_depth - 1
    elif high < _DARK:
        white = float(np.ceil(high))
    else:
        whites = (2.0**depth - 1 for depth in BIT_DEPTHS)
        white = next((white for white in whites if high <= white * (1 + _OVERSHOOT)), 0)
    if not white or low < -min(white * _OVERSHOOT, _UNDERSHOOT):
        raise _out_of_range(low, high)
    return 0.0, white


def _out_of_range(low: float, high: float) -> ValueError:
    return ValueError(
        f"pixels run from {low:g} to {high:g}; give the values of black and white in "
        "dataset.pixel_range"
    )
