"""Decodes image files to upright uint8 pixels. The format is detected from the content."""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, NamedTuple, TypeVar

import cv2
import numpy as np
from PIL import ExifTags, Image

from launcher.core import limits
from launcher.core.arrays import Array, viewable
from launcher.core.errors import Failure, InputError
from launcher.dataflows.formats import tiff
from launcher.dataflows.formats.samples import Decoding, StoredPixels

# HEIC and JPEG XL cannot be decoded, but count as images so that they are reported and not passed
# over.
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .tif .tiff "  # noqa: SIM905
    ".ppm .pgm .pbm .pnm .avif .heic .jxl".split()
)

# Not EPS, which would start Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF87a", b"GIF89a", *tiff.MAGIC)
_GREY_MODES = {"1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # byte offsets in the file
_TOO_LARGE = f"it has more than the limit of {limits.IMAGE_PIXELS:,} pixels"

T = TypeVar("T")

Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, limits.IMAGE_PIXELS)
cv2.setNumThreads(0)  # the loader's own threads already fill the CPUs


class UnreadableImage(InputError):
    """A file that should be an image is damaged, truncated or of an unknown format."""

    def __init__(
        self, name: str, reason: str, cure: str = "Replace or remove it; check-data finds all."
    ) -> None:
        super().__init__(f"{name}: cannot be read as an image ({reason}). {cure}".rstrip())
        self.reason = reason


class Header(NamedTuple):
    """What an image file will decode to."""

    height: int
    width: int
    channels: int  # as `decode` would give without dataset.bands
    deep: bool  # more than 8 bits a sample
    orientation: int = 1  # that the file asks for, and that height and width already follow
    has_alpha: bool = False
    slices: int = 1  # of a TIFF stack
    unnamed_pages: int = 1  # of a TIFF that does not say what they are; they count as channels


def skip_unreadable(read: Callable[[int], T], indices: Iterable[int]) -> Iterator[T]:
    """Yield `read` of each index whose file is readable.

    This is for samples only: a bad file is reported when it is loaded as an example.
    """
    for index in indices:
        with contextlib.suppress(UnreadableImage):
            yield read(index)


def looks_like_image(start: bytes) -> bool:
    """Return whether a file's first 16 bytes are those of an image."""
    is_bmp = start[:2] == b"BM" and start[6:10] == bytes(4)
    return start.startswith(_MAGIC) or is_bmp or (start[:4], start[8:12]) == (b"RIFF", b"WEBP")


@contextlib.contextmanager
def reported(name: str) -> Iterator[None]:
    """Turn any error inside the block into an `UnreadableImage`."""
    try:
        yield
    except Failure:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(name, _TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(name, f"it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # decoders raise all kinds on damaged files
        raise UnreadableImage(name, str(error) or type(error).__name__) from error


@contextlib.contextmanager
def opened(file: BinaryIO, name: str) -> Iterator[Image.Image]:
    """Yield a Pillow image within the pixel limit. Errors inside the block are `reported`."""
    with reported(name), Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise UnreadableImage(name, _TOO_LARGE)
        yield image


def read_header(file: BinaryIO, name: str) -> Header:
    """Return an image's size, channels and orientation without decoding it."""
    start, slices = file.read(32), 1
    file.seek(0)
    if start.startswith(tiff.MAGIC):
        with reported(name), tiff.opened(file) as stored:
            size, slices, asked = (stored.height, stored.width), stored.slices, stored.orientation
            if not stored.needs_conversion:
                height, width = size[::-1] if asked > 4 else size
                pages = (stored.has_alpha, slices, stored.unnamed)
                return Header(height, width, stored.bands, stored.is_deep, asked, *pages)
    with opened(file, name) as image:
        asked, left = orientations(image)
        height, width = image.size if left > 4 else image.size[::-1]
        channels, deep = 1 if _is_grey(image, start) else 3, is_deep(image, start)
        return Header(height, width, channels, deep, asked, image.has_transparency_data, slices)


def decode(content: bytes, name: str, decoding: Decoding | None = None) -> Array:
    """Return [height, width, channels] uint8, upright, with transparency laid over white."""
    decoding = decoding or Decoding()
    return to_pixels(read_samples(content, name, decoding), name, decoding)


def to_pixels(samples: StoredPixels, name: str, decoding: Decoding) -> Array:
    """Do the rest of `decode` for the samples of the chosen bands."""
    colour, alpha, turn, premultiplied = samples
    if colour.dtype != np.uint8:
        try:
            colour = decoding.to_bytes(colour, name)
        except ValueError as error:
            raise UnreadableImage(name, str(error), cure="") from error
    if alpha is not None:
        opacity = opacity_of(alpha)
        covered = colour if premultiplied else colour * opacity
        colour = np.rint(covered + 255 * (1 - opacity)).clip(0, 255).astype(np.uint8)
    return upright(colour, turn)


def read_samples(content: bytes, name: str, decoding: Decoding) -> StoredPixels:
    """Return the unscaled samples of the bands that `decoding` chooses."""
    if content.startswith(tiff.MAGIC):
        with reported(name), tiff.opened(io.BytesIO(content)) as stored:
            if stored.slices > 1 or not stored.needs_conversion:
                return decoding.chosen(stored.samples(), name)
    with opened(io.BytesIO(content), name) as image:
        grey, (_, turn), alpha = _is_grey(image, content), orientations(image), None
        if is_deep(image, content):
            colour, alpha = _deep_samples(image, content)
        elif image.has_transparency_data:
            _scale_transparent_grey(image, content)
            pixels = np.asarray(image.convert("RGBA"))
            colour, alpha = pixels[..., :3], pixels[..., 3:]
        else:
            mode = "L" if grey else "RGB"
            colour = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
        return decoding.chosen(StoredPixels(colour[..., :1] if grey else colour, alpha, turn), name)


def opacity_of(alpha: Array) -> Array:
    """Return an alpha band as floats of 0 to 1."""
    if alpha.dtype.kind == "f":
        return np.nan_to_num(alpha).clip(0, 1)
    return alpha / np.float32(np.iinfo(alpha.dtype).max)


def orientations(image: Image.Image) -> tuple[int, int]:
    """Return an unloaded image's EXIF orientation (1 to 8), and the one still to be applied."""
    if image.format != "TIFF" and "exif" not in image.info:
        return 1, 1
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Failure:
        raise
    except Exception:  # viewers show an image with broken metadata as it is stored
        return 1, 1
    asked = int(value) if value in range(1, 9) else 1
    return asked, 1 if image.format == "TIFF" else asked  # Pillow turns a TIFF itself


def upright(pixels: Array, exif_orientation: int) -> Array:
    """Return stored pixels as a viewer shows them."""
    if exif_orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if exif_orientation in (3, 4, 7, 8) else 1
    columns = -1 if exif_orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])


def encode_png(pixels: Array) -> bytes:
    """Return a uint8 image, or a grey uint16 one, as a PNG file of at most three bands."""
    file, shown = io.BytesIO(), viewable(np.atleast_3d(pixels))
    Image.fromarray(shown[..., 0] if shown.shape[2] == 1 else shown).save(
        file, "PNG", compress_level=3
    )
    return file.getvalue()


def _is_grey(image: Image.Image, start: bytes) -> bool:
    return image.mode in _GREY_MODES or (image.format == "PNG" and start[_PNG_COLOUR_TYPE] == 4)


def is_deep(image: Image.Image, start: bytes) -> bool:
    """Return whether an image, whose file begins with `start`, has more than 8 bits a sample."""
    if image.format == "TIFF":
        return int(np.max(image.tag_v2.get(ExifTags.Base.BitsPerSample, 1))) > 8  # type: ignore[attr-defined]
    return start[PNG_DEPTH] == 16 if image.format == "PNG" else image.mode[0] in "IF"


def _scale_transparent_grey(image: Image.Image, content: bytes) -> None:
    """Pillow scales 2- and 4-bit grey to 8 bits, but not always the value that stands for
    transparent.
    """
    if (
        image.format == "PNG"
        and image.mode == "L"
        and image.info["transparency"] < 2 ** content[PNG_DEPTH]
    ):
        image.info["transparency"] *= 255 // (2 ** content[PNG_DEPTH] - 1)


def _deep_samples(image: Image.Image, content: bytes) -> tuple[Array, Array | None]:
    if image.mode[0] in "IF":
        samples = np.asarray(image)[..., None]
        transparent = image.info.get("transparency")
        return samples, None if transparent is None else (samples != transparent).astype(np.float32)
    image.load()  # Pillow notices damage, but drops the low byte of colour samples; OpenCV keeps it
    samples = np.atleast_3d(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED))
    return samples[..., 2::-1], samples[..., 3:] if samples.shape[2] == 4 else None
