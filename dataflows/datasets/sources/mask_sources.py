"""Image sources whose images each have a mask."""

import abc
import contextlib
import dataclasses
import io
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from launcher.core.arrays import Array, digest, generator
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.objects import Fetch
from launcher.core.threads import in_parallel
from launcher.dataflows import questions
from launcher.dataflows.cache import (
    is_slow_to_read,
    remembered,
)
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.splits import (
    EncodedSource,
    ImageSource,
    SourceWithTargets,
    evenly_spaced,
    verify,
)
from launcher.dataflows.formats.arrays import read_npy
from launcher.dataflows.formats.images import Header, UnreadableImage, opened, upright
from launcher.dataflows.formats.masks import (
    Annotation,
    Colours,
    Looks,
    MaskValues,
    decode_mask,
    looks_of,
    shows_other_bits,
    whole_numbers,
)
from launcher.dataflows.formats.samples import Decoding

MaskOrientation = Literal["auto", "upright", "stored"]

_SAMPLED = 128
_CACHE_FROM_MASKS = 2000
_MOST_COLOURS = 256


class AnnotatedSource(ImageSource):
    """An image source that also gives each image's mask."""

    expected_masks: Array | None = None  # as `expected`, for each row's `mask_content`

    @abc.abstractmethod
    def annotation(self, row: int) -> Annotation:
        """Return the mask of an image, with the same size and orientation."""

    def mask_content(self, row: int) -> Sequence[bytes | Array]:
        """Return an image's masks as they are stored, without checking them."""
        return [self.annotation(row).values]

    def mask_where(self, row: int) -> str:
        """Return where a user finds the mask."""
        return self.where(row)

    def mask_fetches(self, row: int) -> Sequence[Fetch]:
        """Return those of `fetches` that the masks need."""
        return self.fetches(row)

    def reading(self) -> str:
        """Return the settings that decide how its masks are read, for a cache key."""
        return ""


@dataclasses.dataclass
class PairedFiles(SourceWithTargets, AnnotatedSource):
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

    def mask_content(self, row: int) -> Sequence[bytes | Array]:
        return [self.masks.content(file) for file in self._mask_rows(row)]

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
        header, files = self.header(row), self._mask_rows(row)
        encoded = list(map(self.masks.read, files))
        if self.expected_masks is not None:
            contents = map(self.masks.content_of, files, encoded)
            verify(self.expected_masks, row, self.mask_where, *contents)
        parts = (self._aligned(file, each, row, header) for file, each in zip(files, encoded))
        if not self.file_per_instance:
            return next(parts)
        instances = np.zeros((header.height, header.width), np.int32)
        for number, part in enumerate(parts, 1):
            instances[part.values > 0] = number
        return Annotation(instances)

    def fetches(self, row: int) -> Sequence[Fetch]:
        return [*self.images.fetches(row), *self.mask_fetches(row)]

    def mask_fetches(self, row: int) -> Sequence[Fetch]:
        return [each for file in self._mask_rows(row) for each in self.masks.fetches(file)]

    def _mask_rows(self, row: int) -> range:
        return range(self.starts[row], self.starts[row + 1])

    def _aligned(self, file: int, encoded: bytes, row: int, header: Header) -> Annotation:
        where, size = self.masks.where(file), (header.height, header.width)
        mask = decode_mask(encoded, where, self.colours, self.mask_values)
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
        pixels = self.content(row)
        verify(self.expected, row, self.where, pixels)
        return pixels

    def content(self, row: int) -> Array:
        return self._read(row)[..., :3].astype(np.uint8)

    def mask_content(self, row: int) -> Sequence[Array]:
        return [self._read(row)[..., 3:]]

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

    def fetches(self, row: int) -> Sequence[Fetch]:
        return self.files.fetches(row)

    def annotation(self, row: int) -> Annotation:
        (planes,) = self.mask_content(row)
        verify(self.expected_masks, row, self.where, planes)
        instances, *types = (
            whole_numbers(plane, self.where(row)) for plane in planes.transpose(2, 0, 1)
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


def infer_mask_values(
    sources: Sequence[EncodedSource], instances: bool
) -> tuple[MaskValues, Colours]:
    """Return what holds the labels and, if that is the colour, the colour of each label.

    Raises:
        InputError: The palettes differ, and neither indices nor colours are clearly meant.
    """
    for source in sources:
        with contextlib.suppress(UnreadableImage):
            if shows_other_bits(source.read(0), source.where(0)):
                questions.ask(
                    f"{source.where(0)}: is a 1-bit TIFF that shows 0 as white. Set "
                    "dataset.mask_values: grey if white is the foreground, index if black is."
                )
    if not any(map(_may_have_palette, sources)):
        return "index", ()
    found = [pair for source in sources for pair in _distinct_looks(source)]
    visible = {colour for _, looks in found for colour in looks.visible}
    owners = {pair: where for where, looks in reversed(found) for pair in looks.palette.items()}
    by_index = dict(owners.keys())
    colours = sorted({colour for _, colour in owners})
    has_only_opacity = len(visible) <= 1 and len(colours) <= 1
    has_moved_alpha = len(visible) <= 1 and len(by_index) < len(owners)
    if any(looks.is_transparent for _, looks in found) and (has_only_opacity or has_moved_alpha):
        log.info("The masks are drawn in their alpha channel (dataset.mask_values).")
        return "alpha", ()
    clashes = [
        (at, colour) for at, colour in owners if by_index[at] != colour and not (instances and at)
    ]
    has_moved = len(owners) > len(colours)  # a colour has two indices
    is_grey = all(len(set(colour)) == 1 for colour in colours)
    is_black_and_white = set(colours) == {(0, 0, 0), (255, 255, 255)}
    is_usual = all(at in ((1, 255) if colour[0] else (0,)) for at, colour in owners)
    if is_grey and (clashes or has_moved or (is_black_and_white and not is_usual)):
        log.info("The masks' greys are the labels, and not their indices (dataset.mask_values).")
        return "grey", ()
    if not clashes:
        return "index", ()
    if has_moved and len(colours) <= _MOST_COLOURS and not instances:
        log.info("The masks' palettes differ, so the labels are their colours: %s", colours)
        return "index", [(red, green, blue) for red, green, blue in colours]
    index, colour = clashes[0]
    raise InputError(
        f"The masks' palettes differ: index {index} is {list(colour)} in {owners[index, colour]}, "
        f"but {list(by_index[index])} in {owners[index, by_index[index]]}. If the colours are the "
        "labels, list them in dataset.colours. If the indices are, set dataset.mask_values to "
        "index."
    )


def has_colour_masks(source: EncodedSource) -> bool:
    """Return whether a mask of a sample is stored in RGB, and is not grey."""
    for row in source.fetched(evenly_spaced(len(source), _SAMPLED)):
        with (
            contextlib.suppress(InputError),
            opened(io.BytesIO(source.read(row)), source.where(row)) as image,
        ):
            if image.mode in ("RGB", "RGBA") and np.ptp(np.asarray(image)[..., :3], axis=2).any():
                return True
    return False


def _looks(source: EncodedSource, row: int) -> Looks | None:
    with contextlib.suppress(InputError):  # which is raised again when the mask is read
        return looks_of(source.read(row), source.where(row))
    return None


def _cache_key(source: EncodedSource) -> str | None:
    version = source.version() if is_slow_to_read(len(source), _CACHE_FROM_MASKS) else None
    return version and digest(source.fingerprint(), version)


def _may_have_palette(source: EncodedSource) -> bool:
    """Return whether a mask of a sample has a palette or is transparent."""

    def look() -> dict[str, Array]:
        sample = (_looks(source, at) for at in source.fetched(evenly_spaced(len(source), _SAMPLED)))
        return {"has": np.array(any(x and (x.palette or x.is_transparent) for x in sample))}

    return bool(
        remembered("palette", _cache_key(source) if is_slow_to_read() else None, look)["has"]
    )


def _distinct_looks(source: EncodedSource) -> list[tuple[str, Looks]]:
    """Return the masks that each show something that none before it does."""

    def find() -> dict[str, Array]:
        rows, seen = [], set[tuple]()
        for row, looks in enumerate(
            in_parallel(lambda row: _looks(source, row), source.fetched(range(len(source))))
        ):
            facts = {*looks.palette.items(), looks[1:]} if looks else set()
            if not facts <= seen:
                rows.append(row)
                seen |= facts
        return {"rows": np.array(rows, np.int64)}

    rows = remembered("palettes", _cache_key(source), find)["rows"].tolist()
    return [(source.where(row), looks) for row in rows if (looks := _looks(source, row))]
