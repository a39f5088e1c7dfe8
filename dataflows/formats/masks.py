"""Decodes mask files to whole numbers. No value is interpolated, scaled or turned grey."""

import io
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from launcher.core import limits
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.dataflows.formats import images, tiff
from launcher.dataflows.formats.arrays import decode_npy

Colours = Sequence[tuple[int, int, int]]  # the colour of each label
MaskValues = Literal["index", "grey", "alpha"]

ARRAY_SUFFIXES = (".mat", ".npy")  # of masks that are no images

_JPEG_NOISE = 24
_HIGHEST_ALPHA_LABEL = 31  # higher opacities are those of a brush


class Annotation(NamedTuple):
    """The decoded mask of one image."""

    values: Array  # [height, width]: classes, or instance ids with 0 for the background
    types: Array | None = None  # the class of each instance's pixels
    orientation: int = 1  # that the file's EXIF asked for, and that is applied


class Looks(NamedTuple):
    """What a mask file with a palette or with transparency shows."""

    palette: dict[int, tuple[int, ...]]  # the colour of each index that is used
    is_transparent: bool = False  # anywhere
    visible: tuple[tuple[int, ...], ...] = ()  # up to two colours of the pixels that can be seen


def looks_of(content: bytes, name: str) -> Looks | None:
    """Return how a mask file looks, or None if it has neither a palette nor alpha."""
    if name.lower().endswith(ARRAY_SUFFIXES) or _tiff_values(content, name, None) is not None:
        return None
    with images.opened(io.BytesIO(content), name) as image:
        palette = {}
        if image.mode == "P":
            colours = np.reshape(image.getpalette() or [], (-1, 3)).tolist()
            used = np.flatnonzero(image.histogram()[: len(colours)]).tolist()
            palette = {index: tuple(colours[index]) for index in used}
        if image.mode not in ("LA", "RGBA") and not (palette and image.has_transparency_data):
            return Looks(palette) if palette else None
        pixels = np.asarray(image.convert("RGBA"))
    seen = pixels[pixels[..., 3] > 0][:, :3]
    two = np.concatenate([seen[:1], seen[(seen != seen[:1]).any(1)][:1]])
    return Looks(palette, bool((pixels[..., 3] < 255).any()), tuple(map(tuple, two.tolist())))


def decode_mask(
    content: bytes, name: str, colours: Colours = (), kind: MaskValues = "index"
) -> Annotation:
    """Decode an index, palette, 1- to 64-bit, colour, .mat or .npy mask.

    Args:
        content: The file.
        name: Where it is, for messages.
        colours: The colour of each label. Any other colour raises `InputError`.
        kind: What holds the labels if the file has a palette or alpha.
    """
    if name.lower().endswith(".mat"):
        return _decode_mat(content, name)
    if name.lower().endswith(".npy"):
        values = decode_npy(content, name)
        return Annotation(whole_numbers(values.squeeze() if values.ndim > 2 else values, name))
    if (found := _tiff_values(content, name, kind)) is not None:
        return found
    with images.opened(io.BytesIO(content), name) as image:
        asked, turn = images.orientations(image)
        if image.format in ("JPEG", "MPO"):
            values = _black_and_white(np.asarray(image.convert("RGB")), name)
            return Annotation(images.upright(values, turn), None, asked)
        deep_colour = image.mode[0] not in "IF" and images.is_deep(image, content)
        if deep_colour or image.mode == "CMYK":
            raise InputError(
                f"{name}: is a 16-bit colour or a CMYK mask. Save it with one channel, or as "
                "8-bit RGB."
            )
        if kind == "alpha" and image.has_transparency_data:
            values = _from_alpha(np.asarray(image.convert("RGBA"))[..., 3])
        elif kind == "grey" and image.mode == "P":
            values = np.asarray(image.convert("RGBA"))[..., 0]
        elif image.mode in ("RGB", "RGBA") or (colours and image.mode in ("P", "L", "LA", "1")):
            values = _from_colours(np.asarray(image.convert("RGBA"))[..., :3], colours, name)
        else:
            values = np.atleast_3d(np.asarray(image.convert("L") if image.mode == "1" else image))[
                ..., 0
            ]
            # Pillow has scaled few bits to 8.
            if image.mode == "1" or (image.format == "PNG" and image.mode == "L"):
                values = values // (
                    255 // (2 ** (1 if image.mode == "1" else content[images.PNG_DEPTH]) - 1)
                )
    return Annotation(images.upright(whole_numbers(values, name), turn), None, asked)


def whole_numbers(values: Array, name: str) -> Array:
    """Return a [height, width] mask as int32. Negative or fractional values raise `InputError`."""
    if values.ndim != 2 or not values.size or values.dtype.kind not in "buif":
        raise InputError(
            f"{name}: a mask should be numbers of shape [height, width], but has "
            f"{list(values.shape)}."
        )
    if (
        not (values.min() >= 0 and float(values.max()) < 2**31)
        or (values != values.astype(np.int32)).any()
    ):
        raise InputError(
            f"{name}: a mask should hold whole numbers from 0, but has {values.min()} to "
            f"{values.max()}."
        )
    return values.astype(np.int32)


def shows_other_bits(content: bytes, name: str) -> bool:
    """Return whether a mask is a 1-bit TIFF that may mean what it stores or what it shows."""
    if not content.startswith(tiff.MAGIC):
        return False
    with images.reported(name), tiff.opened(io.BytesIO(content)) as stored:
        return stored.is_bilevel and stored.shows_zero_as_white and not stored.is_from_tifffile


def _black_and_white(pixels: Array, name: str) -> Array:
    """Return a JPEG's 0 and 255 without the noise of its compression."""
    is_between = (pixels.max(axis=2) > _JPEG_NOISE) & (pixels.min(axis=2) < 255 - _JPEG_NOISE)
    if cv2.erode(is_between.view(np.uint8), np.ones((5, 5), np.uint8), borderValue=(0,)).any():
        raise InputError(
            f"{name}: is a JPEG with more than black and white, and its compression alters labels. "
            "Save such masks as PNG or TIFF."
        )
    return np.where(pixels.mean(axis=2) > 127.5, np.int32(255), np.int32(0))


def _tiff_values(content: bytes, name: str, kind: MaskValues | None) -> Annotation | None:
    """Return the values of a TIFF that Pillow would invert or cannot read. Pages are refused.

    Without a `kind`, no sample is read.
    """
    if not content.startswith(tiff.MAGIC):
        return None
    with images.reported(name), tiff.opened(io.BytesIO(content)) as stored:
        if stored.slices > 1 or stored.unnamed > 1 or stored.bands not in (1, 3):
            raise InputError(
                f"{name}: has several pages or bands, but its image is no stack of as many. Save "
                "the mask as one band of labels, or set dataset.tiff_pages to slices."
            )
        is_plain = stored.is_deep and not stored.needs_conversion
        if stored.bands > 1 or not (is_plain or stored.shows_zero_as_white):
            return None
        values = stored.samples(blanks=False).colour[..., 0] if kind else np.zeros((1, 1))
        if kind == "grey" and stored.is_bilevel:
            values = 255 - values
        values = images.upright(whole_numbers(values, name), stored.orientation)
        return Annotation(values, None, stored.orientation)


def _from_alpha(alpha: Array) -> Array:
    """Return small values as labels. Otherwise, what is at least half drawn is 255."""
    if alpha[alpha < 255].max(initial=0) <= _HIGHEST_ALPHA_LABEL:
        return alpha
    return np.where(alpha > alpha.max() // 2, 255, 0)


def _from_colours(pixels: Array, colours: Colours, name: str) -> Array:
    if not colours:
        if (pixels != pixels[..., :1]).any():
            raise InputError(
                f"{name}: is a colour mask. Give the colour of each label in dataset.colours."
            )
        return pixels[..., 0]
    weights = np.array([1 << 16, 1 << 8, 1])
    table, packed = np.array(colours) @ weights, pixels @ weights
    order = np.argsort(table)
    labels = order[np.searchsorted(table[order], packed).clip(max=len(table) - 1)]
    if (unknown := table[labels] != packed).any():
        raise InputError(
            f"{name}: has the colour {pixels[unknown][0].tolist()}. Add it to dataset.colours."
        )
    return labels


def _decode_mat(content: bytes, name: str) -> Annotation:
    """Read HoVer-Net's `inst_map` and, if it is there, `type_map`."""
    import scipy.io

    wanted = ("inst_map", "type_map")
    try:
        for variable, shape, _ in scipy.io.whosmat(io.BytesIO(content)):
            if variable in wanted and math.prod(shape) > limits.IMAGE_PIXELS:
                raise ValueError(
                    f"{variable} has more than the limit of {limits.IMAGE_PIXELS:,} pixels"
                )
        found = scipy.io.loadmat(io.BytesIO(content), variable_names=wanted)
    except Exception as error:  # SciPy raises all kinds on damaged files
        raise InputError(
            f"{name}: cannot be read as a .mat file ({error}). Save it in MATLAB's format 7."
        ) from error
    if "inst_map" not in found:
        raise InputError(f"{name}: has no inst_map. Save the instance ids under that name.")
    instances, types = (whole_numbers(found[key], name) if key in found else None for key in wanted)
    assert instances is not None
    if types is not None and types.shape != instances.shape:
        raise InputError(f"{name}: inst_map and type_map differ in size.")
    return Annotation(instances, types)
