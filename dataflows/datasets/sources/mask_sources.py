"""Image sources whose images each have a mask."""

import abc
import dataclasses
from typing import Literal

import cv2
import numpy as np

from launcher.core.arrays import Array, digest, generator
from launcher.core.errors import InputError
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.splits import EncodedSource, ImageSource
from launcher.dataflows.formats.arrays import read_npy
from launcher.dataflows.formats.images import Header, upright
from launcher.dataflows.formats.masks import (
    Annotation,
    Colours,
    MaskValues,
    decode_mask,
    whole_numbers,
)
from launcher.dataflows.formats.samples import Decoding

MaskOrientation = Literal["auto", "upright", "stored"]


class AnnotatedSource(ImageSource):
    """An image source that also gives each image's mask."""

    @abc.abstractmethod
    def annotation(self, row: int) -> Annotation:
        """Return the mask of an image, with the same size and orientation."""

    def mask_where(self, row: int) -> str:
        """Return where a user finds the mask."""
        return self.where(row)

    def reading(self) -> str:
        """Return the settings that decide how its masks are read, for a cache key."""
        return ""


@dataclasses.dataclass
class PairedFiles(AnnotatedSource):
    """Image and mask files. Image `row` has the masks `starts[row]` to `starts[row + 1]`."""

    images: EncodedSource
    masks: EncodedSource
    starts: Array
    file_per_instance: bool = False
    void: int | None = None
    colours: Colours = ()
    mask_orientation: MaskOrientation = "auto"
    mask_values: MaskValues = "index"
    relabel: Array | None = None  # the label of each value; the last is also that of higher ones

    def __post_init__(self) -> None:
        self.holds_instances = (
            self.file_per_instance
            or self.void is not None
            or self.masks.name(0).lower().endswith(".mat")
        )

    def __len__(self) -> int:
        return len(self.images)

    def image(self, row: int, decoding: Decoding) -> Array:
        return self.images.image(row, decoding)

    def header(self, row: int) -> Header:
        return self.images.header(row)

    def name(self, row: int) -> str:
        return self.images.name(row)

    def where(self, row: int) -> str:
        return self.images.where(row)

    def encoded(self, row: int) -> bytes:
        return self.images.encoded(row)

    def mask_where(self, row: int) -> str:
        return self.masks.where(min(int(self.starts[row]), len(self.masks) - 1))

    def reading(self) -> str:
        settings = (self.colours, self.mask_orientation, self.mask_values)
        return digest(repr(settings), "" if self.relabel is None else self.relabel)

    def fingerprint(self) -> str:
        return digest(self.images.fingerprint(), self.masks.fingerprint(), self.starts)

    def version(self) -> str | None:
        images, masks = self.images.version(), self.masks.version()
        return images and masks and images + masks

    def annotation(self, row: int) -> Annotation:
        header = self.header(row)
        parts = (
            self._aligned(file, row, header)
            for file in range(self.starts[row], self.starts[row + 1])
        )
        if not self.file_per_instance:
            return next(parts)
        instances = np.zeros((header.height, header.width), np.int32)
        for number, part in enumerate(parts, 1):
            instances[part.values > 0] = number
        return Annotation(instances)

    def _aligned(self, file: int, row: int, header: Header) -> Annotation:
        where, size = self.masks.where(file), (header.height, header.width)
        mask = decode_mask(self.masks.encoded(file), where, self.colours, self.mask_values)
        if self.relabel is not None:
            mask = mask._replace(values=self.relabel.take(mask.values, mode="clip"))
        if header.orientation != 1 and mask.orientation == 1:
            shape_tells = (
                header.orientation > 4 and size[0] != size[1] and mask.values.shape == size
            )
            if self.mask_orientation == "stored":
                turned = (
                    None if plane is None else upright(plane, header.orientation)
                    for plane in mask[:2]
                )
                mask = Annotation(*turned)  # type: ignore[arg-type]
            elif self.mask_orientation == "auto" and not shape_tells:
                raise InputError(
                    f"{self.where(row)} has EXIF orientation {header.orientation} and {where} has "
                    "none. Set dataset.mask_orientation: upright if the mask was drawn on the "
                    "image as shown, or stored."
                )
        if mask.values.shape != size:
            height, width = mask.values.shape
            raise InputError(
                f"{where}: is {width}x{height}, but its image {self.where(row)} is "
                f"{size[1]}x{size[0]}."
            )
        return mask


@dataclasses.dataclass
class Patches(AnnotatedSource):
    """HoVer-Net's .npy patches: red, green, blue, instance id and perhaps type."""

    files: FileSource
    holds_instances = True
    is_decoded = True

    def __len__(self) -> int:
        return len(self.files)

    def image(self, row: int, decoding: Decoding) -> Array:
        return self._read(row)[..., :3].astype(np.uint8)

    def header(self, row: int) -> Header:
        height, width, _ = self._read(row).shape
        return Header(height, width, 3, False)

    def name(self, row: int) -> str:
        return self.files.name(row)

    def where(self, row: int) -> str:
        return self.files.where(row)

    def fingerprint(self) -> str:
        return self.files.fingerprint()

    def version(self) -> str | None:
        return self.files.version()

    def annotation(self, row: int) -> Annotation:
        instances, *types = (
            whole_numbers(plane, self.where(row))
            for plane in self._read(row).transpose(2, 0, 1)[3:]
        )
        return Annotation(instances, types[0] if types else None)

    def _read(self, row: int) -> Array:
        patch = read_npy(self.files.root / self.name(row))
        is_numeric = (
            patch.ndim == 3
            and patch.shape[2] in (4, 5)
            and patch.size
            and patch.dtype.kind in "uif"
        )
        if not is_numeric or not (patch[..., :3].min() >= 0 and patch[..., :3].max() <= 255):
            raise InputError(
                f"{self.where(row)}: should be [height, width, 4 or 5]: RGB of 0 to 255, "
                "instance, type."
            )
        return patch


@dataclasses.dataclass
class SyntheticShapes(AnnotatedSource):
    """Synthetic images of discs, squares and triangles that may touch."""

    split: str
    count: int
    holds_instances = True
    is_decoded = True

    CLASSES = ("background", "disc", "square", "triangle")
    SIDE = 64

    def __len__(self) -> int:
        return self.count

    def image(self, row: int, decoding: Decoding) -> Array:
        return self._draw(row)[0]

    def header(self, row: int) -> Header:
        return Header(self.SIDE, self.SIDE, 3, False)

    def fingerprint(self) -> str:
        return digest(self.split, str(self.count), self._draw(0)[0])

    def annotation(self, row: int) -> Annotation:
        return self._draw(row)[1]

    def _draw(self, row: int) -> tuple[Array, Annotation]:
        rng, count = generator("shapes", self.split, row), 6
        instances = np.zeros((self.SIDE, self.SIDE), np.uint8)
        kinds = np.array([0, *rng.integers(1, 4, count)], np.int32)
        for number in range(1, count + 1):
            angles = np.linspace(
                0, 2 * np.pi, (24, 4, 3)[kinds[number] - 1], endpoint=False
            ) + rng.uniform(0, 7)
            corners = rng.uniform(6, self.SIDE - 6, 2) + rng.uniform(7, 12) * np.stack(
                [np.cos(angles), np.sin(angles)], 1
            )
            cv2.fillConvexPoly(instances, np.rint(corners).astype(np.int32), number)
        colours = (
            40
            + 90 * np.eye(4)[kinds, 1:]
            + rng.uniform(0, 110, (count + 1, 3)) * (kinds > 0)[:, None]
        )
        image = (
            (colours[instances] + rng.normal(0, 8, (self.SIDE, self.SIDE, 3)))
            .clip(0, 255)
            .astype(np.uint8)
        )
        return image, Annotation(instances.astype(np.int32), kinds[instances])
