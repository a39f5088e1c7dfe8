"""Examples that are an image, or its tokenizer's codes, with a label.

Each is encoded once, and kept in the cache for later starts.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from launcher.core.arrays import Array, digest
from launcher.core.console import Progress
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.core.objects import Fetch
from launcher.dataflows.cache import remembered
from launcher.dataflows.datasets.splits import ArraySource, Subset
from launcher.dataflows.examples import (
    LABEL,
    Example,
    Examples,
    Order,
    Warp,
    WarpWindow,
    by_bands,
    evenly_by_class,
    window_warp,
)

Shape = tuple[int, ...]  # height, width, channels
# (split, index, generator) -> the augmented image, and how it was moved.
Augmentation = Callable[[Subset, int, np.random.Generator], tuple[Array, Warp]]

_PILLOW = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_OPENCV = {"opencv-linear": cv2.INTER_LINEAR, "opencv-cubic": cv2.INTER_CUBIC}

_BATCH_PIXELS = 1 << 19
_BATCH = 64  # fixed, so that the codes do not depend on the config


def check_channels(found: int, wanted: int) -> None:
    """Raise `InputError` unless images of `found` bands can be converted to `wanted` channels."""
    if found not in (1, wanted) and (found, wanted) != (3, 1):
        raise InputError(
            f"An image has {found} bands, but the model takes {wanted} (model.image_shape). Choose "
            f"{wanted} of them with dataset.bands."
        )


def with_channels(image: Array, channels: int) -> Array:
    """Return an image with this many channels. Grey is repeated, and RGB can become grey."""
    if image.shape[2] == channels:
        return image
    check_channels(image.shape[2], channels)
    if image.shape[2] == 1:
        return np.repeat(image, channels, axis=2)
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]


@dataclasses.dataclass(frozen=True)
class CentreCrop:
    """Resizes an image and cuts out its middle, which is `share` of its tighter side.

    With Pillow's filters, which are antialiased, the pixels are those of timm and torchvision.
    `resize` is crop; crop-floor, which rounds the crop's corner down as transformers does; or
    stretch, which gives up the aspect ratio.
    """

    shape: Shape
    share: float = 1.0
    interpolation: str = "bilinear"
    resize: str = "crop"

    def __call__(self, image: Array) -> Array:
        height, width, channels = self.shape
        rows, columns = image.shape[:2]
        size, top, left = self._geometry(rows, columns)
        if size != (columns, rows):
            image = by_bands(image, self._resized, size)
        return with_channels(image[top : top + height, left : left + width], channels)

    def description(self) -> dict[str, Any]:
        """Return what another program must know to prepare an image in the same way."""
        height, width, _ = self.shape
        size = "{} pixels high and {} wide".format(*self._least_size)
        resize = (
            f"to {size}"
            if self.resize == "stretch"
            else f"at its aspect ratio to just cover {size}, with the other side rounded down"
        )
        rounding = "down" if self.resize == "crop-floor" else "to the nearest, and a half to even"
        return {
            "resize": self.interpolation,
            "centre_crop_share": self.share,
            **({} if self.resize == "crop" else {"fit": self.resize}),
            "resize_to": list(self._least_size),
            "input_size": [height, width],
            "steps": f"Resize the image {resize}. Cut out the middle {height} by {width} pixels. "
            f"Round the crop's top and left {rounding}.",
        }

    @property
    def _least_size(self) -> tuple[int, int]:
        """The height and the width that a resized image covers."""
        return int(self.shape[0] / self.share), int(self.shape[1] / self.share)

    def _resized(self, image: Array, size: tuple[int, int]) -> Array:
        if self.interpolation in _OPENCV:
            return cv2.resize(image, size, interpolation=_OPENCV[self.interpolation])
        return np.asarray(Image.fromarray(image).resize(size, _PILLOW[self.interpolation]))

    def window(self, rows: int, columns: int) -> WarpWindow:
        """Return the part that is kept of an image of this size, in its own pixels."""
        size, top, left = self._geometry(rows, columns)
        step_y, step_x = rows / size[1], columns / size[0]
        return top * step_y, left * step_x, self.shape[0] * step_y, self.shape[1] * step_x

    def _geometry(self, rows: int, columns: int) -> tuple[tuple[int, int], int, int]:
        """Return the resized image's (width, height), and the top and left of the crop in it."""
        height, width, _ = self.shape
        least_height, least_width = self._least_size
        if self.resize == "stretch":
            size = (least_width, least_height)
        elif rows * least_width <= columns * least_height:
            size = (int(least_height * columns / rows), least_height)
        else:
            size = (least_width, int(least_width * rows / columns))
        top, left = (size[1] - height) / 2, (size[0] - width) / 2
        if self.resize == "crop-floor":
            return size, int(top), int(left)
        return size, round(top), round(left)


@dataclasses.dataclass(frozen=True)
class ImageExamples(Examples):
    """Each example is (uint8 image, int32 label). Unlabelled images have the label 0."""

    split: Subset
    crop: CentreCrop
    augmentation: Augmentation | None = None  # takes the place of `crop`
    balanced: bool = False  # whether training draws each class equally often

    target_type = LABEL
    can_fork = True

    def __len__(self) -> int:
        return len(self.split)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        if self.augmentation:
            image, warp = self.augmentation(self.split, index, rng)
        else:
            source = self.split.image(index)
            image = self.crop(source)
            warp = window_warp(self.crop.window(*source.shape[:2]), image.shape[:2])
        return image, *self.target_type.follow([self.labels(index)], warp)

    def load_many(self, indices: Array) -> Example | None:
        source = self.split.image_source
        if self.augmentation or self.crop.share != 1 or not isinstance(source, ArraySource):
            return None
        if source.images.shape[1:] != self.crop.shape or self.split.decoding.bands:
            return None
        return source.images[self.split.rows[indices]], self.labels(indices)

    def order(self, seed: int) -> Order:
        if self.balanced:
            return evenly_by_class(self.labels(np.arange(len(self))), seed)
        return super().order(seed)

    def labels(self, indices: Array | int) -> Array:
        """Return the labels of these examples."""
        if self.split.labels is None:
            return np.zeros_like(indices, np.int32)
        return self.split.labels[indices]

    def fetches(self, index: int) -> Sequence[Fetch]:
        return self.split.fetches(index)

    def name(self, index: int) -> str:
        return self.split.name(index)

    def fingerprint(self) -> str:
        return self.split.fingerprint()


@dataclasses.dataclass(frozen=True)
class CodeExamples(Examples):
    """Each example is (int32 codes or float32 latents, int32 label)."""

    images: ImageExamples
    codes: Array
    own_order: Callable[[int], Order] | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        return self.load_many(np.asarray(index))

    def load_many(self, indices: Array) -> Example:
        dtype = np.float32 if self.codes.dtype.kind == "f" else np.int32
        return self.codes[indices].astype(dtype), self.images.labels(indices)

    def order(self, seed: int) -> Order:
        return self.own_order(seed) if self.own_order else super().order(seed)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def fingerprint(self) -> str:
        return self.images.fingerprint()


def encoding_batch(shape: Shape) -> int:
    """Return how many images of this shape a frozen autoencoder takes at once."""
    return max(1, min(_BATCH, _BATCH_PIXELS // (shape[0] * shape[1])))


def encoded(
    images: ImageExamples, encode: Callable[[Iterator], Iterator[Array]], encoder_fingerprint: str
) -> CodeExamples:
    """Return the codes of all images, from the cache if it has them.

    `encode` turns (indices, [images]) batches into batches of codes.
    """
    from launcher.dataflows.stream import in_order  # which imports TensorFlow

    def make() -> dict[str, Array]:
        size = encoding_batch(images.crop.shape)
        parts, batches = [], in_order(images, range(len(images)), size, usable_cpus())
        with contextlib.closing(Progress("encoding", len(images))) as progress:
            for codes in encode((at, batch[:1]) for at, batch in batches):
                is_whole = codes.dtype.kind != "f"
                parts.append(codes.astype(np.min_scalar_type(codes.max())) if is_whole else codes)
                progress.advance(len(codes))
        return {"codes": np.concatenate(parts)}

    key, how = images.split.cache_key(), repr((images.crop, images.split.decoding))
    found = remembered("codes", key and digest(key, encoder_fingerprint, how), make)
    return CodeExamples(images, found["codes"])
