"""Decoding only a window of a JPEG, and at a half, a quarter or an eighth of its size where that is
enough.
"""

import functools
import struct
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from launcher.core import limits
from launcher.core.arrays import Array

Window = tuple[int, int, int, int]  # top, left, height, width

# The markers of baseline, extended and progressive frames; of metadata.
_FRAMES, _EXIF = (0xC0, 0xC1, 0xC2), 0xE1
_RATIOS = (8, 4, 2)


def plain_size(content: bytes) -> tuple[int, int] | None:
    """Height and width, if this is a whole, upright, 8-bit grey or colour JPEG. All else is for the
    general decoder.
    """
    if not content.startswith(b"\xff\xd8") or not content.endswith(b"\xff\xd9"):
        return None
    position = 2
    while position + 10 < len(content) and content[position] == 0xFF:
        marker, length = struct.unpack_from(">BH", content, position + 1)
        if marker in _FRAMES:
            bits, height, width, components = struct.unpack_from(">BHHB", content, position + 4)
            is_plain = (
                bits == 8 and components in (1, 3) and 0 < height * width <= limits.IMAGE_PIXELS
            )
            return (height, width) if is_plain else None
        if (
            marker == _EXIF
            and content.startswith(b"Exif", position + 4)
            and _is_turned(content[position + 4 : position + 2 + length])
        ):
            return None
        position += 2 + length
    return None


def decode_window(content: bytes, window: Window, least: tuple[int, int]) -> Array | None:
    """`window` in RGB, at no less than the size `least` unless it is smaller.

    None if the file is damaged.
    """
    import tensorflow as tf

    ratio = next(
        (
            ratio
            for ratio in _RATIOS
            if window[2] >= ratio * least[0] and window[3] >= ratio * least[1]
        ),
        1,
    )
    top, left = round(window[0] / ratio), round(window[1] / ratio)
    bottom, right = round((window[0] + window[2]) / ratio), round((window[1] + window[3]) / ratio)
    try:
        return _decoder(ratio)(content, [top, left, bottom - top, right - left])
    except tf.errors.OpError:
        return None


def build_decoders() -> None:
    """Open now the sessions that `decode_window` would open at its first calls."""
    for ratio in (1, *_RATIOS):
        _decoder(ratio)


def _is_turned(segment: bytes) -> bool:
    exif = Image.Exif()
    try:
        exif.load(segment)
        return exif.get(ExifTags.Base.Orientation, 1) != 1
    except Exception:
        return True


@functools.cache
def _decoder(ratio: int) -> Any:
    """TensorFlow's libjpeg-turbo, which can skip rows and columns, run in the calling thread
    without the GIL. Opening data needs none of it, so it is imported only here.
    """
    import tensorflow as tf
    import tensorflow.compat.v1 as tfv1

    from launcher.compat.tensorflow_internals import fast_callable

    with tf.Graph().as_default() as graph:
        content, window = tfv1.placeholder(tf.string, []), tfv1.placeholder(tf.int32, [4])
        pixels = tf.io.decode_and_crop_jpeg(
            content, window, channels=3, ratio=ratio, fancy_upscaling=False
        )
    session = tfv1.Session(
        graph=graph,
        config=tfv1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1),
    )
    call = fast_callable(session, [content, window], [pixels])
    return lambda content, window: call(np.array(content, object), np.array(window, np.int32))[0]
