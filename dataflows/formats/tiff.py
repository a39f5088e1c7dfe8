"""Reads TIFF files with any number of bands, pages and bits. A fault raises any exception."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import tifffile

from launcher.core import limits
from launcher.core.arrays import Array
from launcher.dataflows.formats.samples import StoredPixels

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MOST_CHANNEL_PAGES = 16  # more pages without a name are more likely slices than channels

_ORIENTATION, _NO_DATA = 274, 42113  # tags
PLAIN = (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
ALPHA = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)


@contextlib.contextmanager
def opened(file: BinaryIO) -> Iterator["Tiff"]:
    """Yield the TIFF in `file`. Other files that its OME metadata names are not opened."""
    with tifffile.TiffFile(file, _multifile=False) as tiff:
        yield Tiff(tiff)


class Tiff:
    """The full-size image of a file, without thumbnails and lower resolutions.

    Attributes:
        height: The rows of a slice, as stored.
        width: Its columns.
        slices: The pages that the file calls depth or time, and pages in colour.
        unnamed: The pages that may be slices or bands, as the file does not say.
        bands: The bands of a slice without alpha, with the unnamed pages as bands.
    """

    def __init__(self, file: Any) -> None:
        first = file.series[0]
        self._file, self._page = file, first.keyframe
        self._series = [
            series
            for series in file.series
            if (series.shape, series.dtype) == (first.shape, first.dtype)
        ]
        separate, depth, self.height, self.width, interleaved = self._page.shaped
        if depth > 1:
            raise ValueError("it is stored in three-dimensional tiles")
        samples = separate * interleaved
        self._pages_each = first.size // self._page.size
        lead = next(
            count
            for count in range(first.ndim + 1)
            if math.prod(first.shape[:count]) == self._pages_each
        )
        self._axes = [("Q", len(self._series)), *zip(first.axes[:lead], first.shape[:lead])]
        channels = math.prod(size for axis, size in self._axes if axis in "CSE")
        self.unnamed = math.prod(size for axis, size in self._axes if axis in "QI")
        self.slices = len(self._series) * self._pages_each // (channels * self.unnamed)
        if samples > 1 or channels > 1 or self.slices > 1:
            self.slices, self.unnamed = self.slices * self.unnamed, 1
        # Asked for nothing else, tifffile stores [height, width, 13] as a page for each row.
        self._rows_are_pages = (
            first.kind == "shaped"
            and first.ndim == 3
            and self.width < min(self.unnamed, self.height)
            and (self.width <= MOST_CHANNEL_PAGES or self.unnamed == self.height)
        )
        if self._rows_are_pages:
            self.height, self.width, samples = self.unnamed, self.height, self.width
            self.unnamed = 1
        extras = self._page.extrasamples if channels == 1 else ()
        alphas = [place - len(extras) for place, kind in enumerate(extras) if kind in ALPHA]
        self._alpha = alphas[0] if alphas else None
        self.bands = samples * channels * self.unnamed - len(alphas[:1])
        if self.height * self.width > limits.IMAGE_PIXELS:
            raise ValueError(f"it has more than the limit of {limits.IMAGE_PIXELS:,} pixels")

    @property
    def has_alpha(self) -> bool:
        return self._alpha is not None

    @property
    def is_deep(self) -> bool:
        return self._page.dtype.itemsize > 1 or self._page.dtype.kind == "i"

    @property
    def shows_zero_as_white(self) -> bool:
        return self._page.photometric == tifffile.PHOTOMETRIC.MINISWHITE

    @property
    def is_bilevel(self) -> bool:
        return self._page.bitspersample == 1

    @property
    def is_from_tifffile(self) -> bool:
        """Whether tifffile wrote it, which tags every array of booleans as showing 0 as white."""
        return self._file.is_shaped or "tifffile" in self._page.software

    @property
    def orientation(self) -> int:
        value = self._page.tags.valueof(_ORIENTATION, 1)
        return int(value) if value in range(1, 9) else 1

    @property
    def needs_conversion(self) -> bool:
        """Whether it has a palette, few bits, or colours such as CMYK, which Pillow converts."""
        is_plain = self._page.photometric in PLAIN and np.min(self._page.bitspersample) >= 8
        return not is_plain and len(self._series) * self._pages_each == self.slices

    def samples(self, blanks: bool = True) -> StoredPixels:
        """Return all pages as bands. With `blanks`, GDAL's value for no data becomes 0 or NaN."""
        if self.slices > 1:
            raise ValueError(f"it is a stack of {self.slices}; set dataset.tiff_pages to slices")
        self._check_size(self.bands)
        for page in (page for series in self._series for page in series):
            ends = map(sum, zip(page.dataoffsets, page.databytecounts))
            if max(ends) > self._file.filehandle.size:
                raise ValueError("it is truncated")
        pixels = np.stack([series.asarray(maxworkers=1) for series in self._series])
        bands = pixels[0] if self._rows_are_pages else self._bands_last(pixels)
        if bands.dtype == bool:
            bands = bands * np.uint8(255)
        if blanks and self.is_deep and _NO_DATA in self._page.tags:
            blank = np.nan if bands.dtype.kind == "f" else 0
            bands = np.where(bands == self._page.nodata, bands.dtype.type(blank), bands)
        if self._alpha is None:
            return StoredPixels(bands, None, self.orientation)
        is_premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in self._page.extrasamples
        colour, alpha = np.delete(bands, self._alpha, 2), bands[..., [self._alpha]]
        return StoredPixels(colour, alpha, self.orientation, is_premultiplied)

    def slice_as_file(self, index: int) -> bytes:
        """Return one slice or unnamed page as a TIFF of its own. No other is read."""
        sizes = [size for _, size in self._axes]
        channel_axes = [place for place, (axis, _) in enumerate(self._axes) if axis in "CSE"]
        numbers = np.arange(math.prod(sizes)).reshape(sizes)
        numbers = np.moveaxis(numbers, channel_axes, range(-len(channel_axes), 0))
        wanted = numbers.reshape(self.slices * self.unnamed, -1)[index].tolist()
        self._check_size(self.bands // self.unnamed)
        places = (divmod(number, self._pages_each) for number in wanted)
        pages = [self._series[series][page].asarray(maxworkers=1) for series, page in places]
        bands, page = self._bands_last(np.stack(pages)), self._page
        kind: dict[str, Any] = {"photometric": "minisblack"}
        if len(wanted) == 1:
            is_rgb = page.photometric == tifffile.PHOTOMETRIC.YCBCR
            kind = {"photometric": "rgb" if is_rgb else page.photometric}
            kind["extrasamples"] = page.extrasamples or None
            if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
                kind["colormap"] = page.colormap
        if bands.shape[2] == 1:
            bands = bands[..., 0]
        else:
            kind["planarconfig"] = "contig"
        file = io.BytesIO()
        tags = [(_ORIENTATION, "H", 1, self.orientation, False)]
        tifffile.imwrite(file, bands, metadata=None, extratags=tags, **kind)
        return file.getvalue()

    def _bands_last(self, pages: Array) -> Array:
        _, _, height, width, interleaved = self._page.shaped
        planes = pages.reshape(-1, height, width, interleaved)
        return planes.transpose(1, 2, 0, 3).reshape(height, width, -1)

    def _check_size(self, bands: int) -> None:
        if self.height * self.width * bands > limits.IMAGE_SAMPLES:
            raise ValueError(f"it has more than the limit of {limits.IMAGE_SAMPLES:,} samples")
