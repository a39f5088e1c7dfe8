"""Reads regions of whole slides and large scenes: tiled or pyramidal TIFF, and SVS."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from launcher.core import limits
from launcher.core.arrays import Array
from launcher.core.errors import Failure, InputError
from launcher.dataflows.formats import tiff
from launcher.dataflows.formats.images import UnreadableImage, reported, to_pixels
from launcher.dataflows.formats.samples import Decoding, StoredPixels
from launcher.dataflows.instance_masks import Window

SUFFIXES = (".svs", ".tif", ".tiff")

_SAME_SCALE = 0.02  # the share by which a level may differ from --mpp, and be taken as it is
_MOST_RESIZE = 8
_SMALL_PYRAMID = 1 << 24  # pixels, up to which one is an ordinary image
_COARSEST_MPP = 20  # A resolution beyond it is a printer's, such as 72 or 300 dots an inch.
_MICROMETRES = {tifffile.RESUNIT.INCH: 25_400, tifffile.RESUNIT.CENTIMETER: 10_000}
_STATED_MPP = re.compile(r'\|MPP = ([0-9]*\.?[0-9]+)|PhysicalSizeX="([0-9]*\.?[0-9]+)"')
_OTHER_UNIT = re.compile(r'PhysicalSizeXUnit="(?!(µ|&#181;|&#xB5;|u)m)')


def is_slide(path: Path) -> bool:
    """Return whether a TIFF is a large pyramid, or too large to be read whole."""
    with contextlib.suppress(UnreadableImage), _opened(path) as file:
        page = file.series[0].keyframe
        is_pyramid = page.is_tiled and len(file.series[0].levels) > 1
        most = _SMALL_PYRAMID if is_pyramid else limits.IMAGE_PIXELS
        return page.imagelength * page.imagewidth > most
    return False


@contextlib.contextmanager
def opened(
    path: Path, decoding: Decoding, level: int | None, mpp: float | None
) -> Iterator["Slide"]:
    """Yield a slide at a level, or at some micrometres a pixel. By default that is level 0."""
    with contextlib.ExitStack() as stack:
        with reported(str(path)):
            file = stack.enter_context(
                tifffile.TiffFile(stack.enter_context(path.open("rb")), _multifile=False)
            )
            slide = Slide(file, str(path), decoding, level, mpp)
        yield slide


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with reported(str(path)), path.open("rb") as raw, tifffile.TiffFile(raw, _multifile=False) as x:
        yield x


class Slide:
    """One scale of a slide. A damaged file raises `UnreadableImage`.

    Attributes:
        size: The height and the width at that scale.
        scale: What x and y at that scale are multiplied by to give those of level 0.
        mpp: The micrometres a pixel at that scale, if the file tells.
    """

    def __init__(
        self, file: Any, name: str, decoding: Decoding, level: int | None, mpp: float | None
    ) -> None:
        import zarr

        self._name, self._decoding, levels = name, decoding, file.series[0].levels
        sizes = [(each.keyframe.imagelength, each.keyframe.imagewidth) for each in levels]
        own_mpp = _mpp_of(levels[0].keyframe)
        level, self._step = self._choose([sizes[0][1] / x[1] for x in sizes], level, mpp, own_mpp)
        self._stored, self._axes, page = sizes[level], levels[level].axes, levels[level].keyframe
        self.size = (
            max(int(self._stored[0] / self._step), 1),
            max(int(self._stored[1] / self._step), 1),
        )
        self.scale = np.divide(sizes[0], self._stored)[::-1] * self._step
        self.mpp = own_mpp and own_mpp * self.scale[0]
        self._check(page, max(self.size, self._stored), levels[level].size)
        self._has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in tiff.ALPHA
        self._is_premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        self._array: Any = zarr.open(file.series[0].aszarr(level=level), mode="r")

    def region(self, window: Window) -> Array:
        """Return the uint8 pixels of a window within `size`."""
        if self._step == 1:
            return self._read(window)
        reach = math.ceil(self._step) + 1  # of the filter
        rows, columns = (
            slice(max(int(x.start * self._step) - reach, 0), int(x.stop * self._step) + reach + 1)
            for x in window
        )
        pixels, (y, x) = self._read((rows, columns)), window
        box = (
            np.array([x.start, y.start, x.stop, y.stop]) * self._step
            - [columns.start, rows.start] * 2
        )
        box, size = np.minimum(box, pixels.shape[1::-1] * 2), (x.stop - x.start, y.stop - y.start)
        bands = map(Image.fromarray, np.ascontiguousarray(pixels.transpose(2, 0, 1)))
        resized = (band.resize(size, Image.Resampling.BILINEAR, tuple(box)) for band in bands)
        return np.dstack(list(map(np.asarray, resized)))

    def _read(self, window: Window) -> Array:
        spans = dict(zip("YX", window))
        with reported(self._name):
            try:
                samples = self._array[tuple(spans.get(axis, slice(None)) for axis in self._axes)]
            except OSError as error:  # It may pass, so it is no damage.
                raise Failure(
                    f"{self._name}: cannot be read ({error.strerror}). The same command goes on."
                ) from error
        samples = np.moveaxis(samples, (self._axes.index("Y"), self._axes.index("X")), (0, 1))
        samples = np.atleast_3d(samples)
        stored = StoredPixels(samples)
        if self._has_alpha:
            stored = StoredPixels(samples[..., :-1], samples[..., -1:], 1, self._is_premultiplied)
        return to_pixels(self._decoding.chosen(stored, self._name), self._name, self._decoding)

    def _choose(
        self, downsamples: list[float], level: int | None, mpp: float | None, own: float | None
    ) -> tuple[int, float]:
        """Return the level to read, and how many of its pixels make one."""
        if not mpp:
            if (level or 0) >= len(downsamples):
                raise InputError(
                    f"--level {level}: the last of {self._name} is {len(downsamples) - 1}."
                )
            return level or 0, 1
        if not own:
            raise InputError(f"--mpp: {self._name} does not say how large a pixel is. Use --level.")
        finer = (at for at, each in enumerate(downsamples) if own * each <= mpp * (1 + _SAME_SCALE))
        level = max(finer, default=0)
        step = mpp / (own * downsamples[level])
        if not 1 / _MOST_RESIZE <= step <= _MOST_RESIZE:
            raise InputError(
                f"--mpp {mpp:g}: the nearest level of {self._name} has {mpp / step:.3g}. Give a "
                f"value within a factor of {_MOST_RESIZE} of that."
            )
        return level, 1 if abs(step - 1) <= _SAME_SCALE else step

    def _check(self, page: Any, size: tuple[int, int], samples: int) -> None:
        name, decoding, bands = self._name, self._decoding, samples // math.prod(self._stored)
        if max(size) > limits.SLIDE_SIDE or math.prod(size) > limits.SLIDE_PIXELS:
            raise InputError(
                f"{name}: {size[1]:,} x {size[0]:,} pixels are past the limit of "
                f"{limits.SLIDE_PIXELS:,}, or of {limits.SLIDE_SIDE:,} a side. Choose a coarser "
                "--level or --mpp."
            )
        if math.prod(page.chunks) > limits.SLIDE_TILE_SAMPLES or bands > limits.SLIDE_BANDS:
            raise InputError(
                f"{name}: is past the limit of {limits.SLIDE_TILE_SAMPLES:,} samples in a stored "
                f"tile or strip, or of {limits.SLIDE_BANDS} bands. Save it as a tiled TIFF."
            )
        if len(page.dataoffsets) < math.prod(page.chunked):
            raise ValueError("it has fewer tiles than its size needs")
        is_plain = page.photometric in tiff.PLAIN or (
            page.photometric == tifffile.PHOTOMETRIC.YCBCR and "JP" in page.compression.name
        )
        if not is_plain or len(self._axes) > 3 or not set(self._axes) <= set("YXSC"):
            raise InputError(
                f"{name}: a slide should be one plane of grey, RGB or bands. Convert it."
            )
        is_float = page.dtype.kind == "f"
        has_scale = decoding.range_of_whole_numbers or decoding.bit_depth
        if page.dtype != np.uint8 and not (decoding.pixel_range if is_float else has_scale):
            raise InputError(
                f"{name}: has {page.dtype} samples, and the model's data had none. Give their "
                f"scale with --set dataset.{'pixel_range=[A,B]' if is_float else 'bit_depth=N'}"
            )


def _mpp_of(page: Any) -> float | None:
    """Return the micrometres a pixel that Aperio's or OME's text gives, or else TIFF's tags."""
    if (stated := _STATED_MPP.search(page.description)) and not _OTHER_UNIT.search(
        page.description
    ):
        return float(stated[1] or stated[2])
    found = _MICROMETRES.get(page.resolutionunit, math.inf) / (page.resolution[0] or 1e-9)
    return found if found <= _COARSEST_MPP else None
