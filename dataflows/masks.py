"""Examples with masks: scanning their values, making targets, and finding instances."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from launcher.core.arrays import Array, digest
from launcher.core.console import Progress, log
from launcher.core.objects import OBJECTS, REQUESTS, Fetch
from launcher.core.threads import in_parallel
from launcher.dataflows import questions
from launcher.dataflows.augmentation import Colour
from launcher.dataflows.cache import (
    is_slow_to_read,
    remembered,
)
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import IGNORED as IGNORED
from launcher.dataflows.examples import (
    MASK,
    Example,
    Examples,
    Warp,
    by_bands,
    randomly_flipped,
    rotation,
)
from launcher.dataflows.fetching import fetched_ahead
from launcher.dataflows.formats.images import UnreadableImage
from launcher.dataflows.images import with_channels

Masks = list[Array]  # int32 masks of the image's size

BACKGROUND, INTERIOR, CONTOUR = 0, 1, 2
USUAL_IGNORE_LABEL = 255

_CACHE_FROM_IMAGES = 2000

_WHITE = 255
_MANY_CLASSES = 32


@dataclasses.dataclass(frozen=True)
class RandomWarp:
    """Scales, rotates, flips and crops an image to `size`, and says how it was moved."""

    size: tuple[int, int]
    scale: tuple[float, float]
    degrees: float
    flip: str  # none, horizontal, or both, which adds quarter turns
    colour: Colour
    reflect: bool  # beyond the image's edge; otherwise pixels there are black and ignored

    def __call__(self, image: Array, rng: np.random.Generator) -> tuple[Array, Warp]:
        matrix, size = self._to_source(image.shape[:2], rng), self.size[::-1]
        border = cv2.BORDER_REFLECT_101 if self.reflect else cv2.BORDER_CONSTANT
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        image = by_bands(image, cv2.warpAffine, matrix, size, flags=flags, borderMode=border)
        to_x, to_y = map(tuple, matrix.tolist())
        return self.colour(image, rng), Warp((to_x, to_y), self.size, self.reflect)

    def _to_source(self, source: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draw the matrix that maps the crop's (x, y) to the image's."""
        scale = math.exp(rng.uniform(*np.log(self.scale)))
        linear = rotation(rng.uniform(-self.degrees, self.degrees)) / scale
        linear = randomly_flipped(linear, self.flip, rng)
        crop, whole = np.array(self.size[::-1]), np.array(source[::-1])
        slack = np.maximum(whole - crop / scale, 0)
        centre = (whole - 1) / 2 + rng.uniform(-0.5, 0.5, 2) * slack
        # A shift by whole pixels does not blur the image.
        return np.column_stack([linear, np.rint(centre - linear @ (crop - 1) / 2)])


@dataclasses.dataclass(frozen=True)
class MaskExamples(Examples):
    """Each example is (uint8 image, *targets).

    `planes` reads the masks of a row, and `targets` turns the warped masks into per-pixel targets.
    Without `warp`, an example has the image's own size.
    """

    split: Subset
    channels: int
    planes: Callable[[AnnotatedSource, int], Masks]
    targets: Callable[[Masks], Example]
    warp: RandomWarp | None = None

    target_type = MASK
    can_fork = True

    def __len__(self) -> int:
        return len(self.split)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        image_source = self.split.image_source
        assert isinstance(image_source, AnnotatedSource)
        image = with_channels(self.split.image(index), self.channels)
        masks = self.planes(image_source, int(self.split.rows[index]))
        if self.warp:
            image, warp = self.warp(image, rng)
            masks = list(self.target_type.follow(masks, warp))
        return image, *self.targets(masks)

    def fetches(self, index: int) -> Sequence[Fetch]:
        return self.split.fetches(index)

    def name(self, index: int) -> str:
        return self.split.name(index)

    def fingerprint(self) -> str:
        return self.split.fingerprint()


def renumbered(instances: Array) -> Array:
    """Return the same instances with the ids 1, 2, 3 and so on."""
    flat = instances.ravel()
    run_starts = flat[np.diff(flat, prepend=0) != 0]  # They have every id, and are far fewer.
    ids = np.union1d(run_starts, [0])
    return np.searchsorted(ids, instances).astype(np.int32)


def connected(instances: Array) -> Array:
    """Return a mask with a new id for each connected piece.

    A crop can cut an instance in two, and a reflection can duplicate it.
    """
    from skimage.measure import label

    return label(instances, connectivity=2).astype(np.int32)


def offset_maps(instances: Array) -> Array:
    """Return [height, width, 2]: each pixel's x and y offset from its instance's centre of mass.

    Each side of each instance is scaled to reach -1 or 1. The background is 0.
    """
    maps = np.zeros((*instances.shape, 2), np.float32)
    rows, columns = np.nonzero(instances)
    _, owner, areas = np.unique(instances[rows, columns], return_inverse=True, return_counts=True)
    for axis, coordinates in enumerate((columns, rows)):
        offsets = (
            coordinates - np.floor(np.bincount(owner, coordinates, len(areas)) / areas + 0.5)[owner]
        )
        side, extent = 2 * owner + (offsets > 0), np.ones(2 * len(areas))
        np.maximum.at(extent, side, np.abs(offsets))
        maps[rows, columns, axis] = offsets / extent[side]
    return maps


def from_offsets(foreground: Array, offsets: Array, edge_threshold: float, min_area: int) -> Array:
    """Return the instance ids for a foreground mask and its offset maps.

    Offsets rise across an instance and fall where it ends. Those falls cut the foreground into the
    markers of a watershed.
    """
    edges = np.zeros(foreground.shape, np.float32)
    for axis in range(2):
        plane = np.ascontiguousarray(offsets[..., axis], np.float32)
        np.maximum(
            edges, cv2.Sobel(plane, cv2.CV_32F, 1 - axis, axis, ksize=3, scale=-1 / 8), out=edges
        )
    return _grown(foreground, foreground & (edges < edge_threshold), edges, min_area)


def distance_map(instances: Array) -> Array:
    """Return [height, width, 1]: the distance from an instance's edge, scaled to reach 1."""
    distances = np.zeros(instances.shape, np.float32)
    for number, box in enumerate(ndimage.find_objects(instances), 1):
        if box:
            inside = instances[box] == number
            own = ndimage.distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1]
            distances[box][inside] = own[inside] / own.max()
    return distances[..., None]


def from_distances(foreground: Array, distances: Array, min_area: int) -> Array:
    """Return the instance ids for a foreground mask. Distances above a half mark the watershed."""
    return _grown(foreground, foreground & (distances[..., 0] > 0.5), -distances[..., 0], min_area)


def contour_classes(instances: Array, width: int) -> Array:
    """Return each pixel's class: background, interior or contour. Ignored pixels stay ignored.

    The contour is an instance's pixels within `width` of anything else.
    """
    size = 2 * width + 1
    is_edge = ndimage.maximum_filter(instances, size) != ndimage.minimum_filter(instances, size)
    outside = np.where(instances < 0, IGNORED, BACKGROUND)
    return np.where(instances > 0, np.where(is_edge, CONTOUR, INTERIOR), outside).astype(np.int32)


def from_contours(classes: Array, min_area: int) -> Array:
    """Return instance ids: each interior, grown over the contour around it."""
    return _grown(
        classes != BACKGROUND, classes == INTERIOR, np.zeros(classes.shape, np.uint8), min_area
    )


def majority_types(instances: Array, types: Array) -> Array:
    """Return each instance's most common type other than 0, by id; 0 if it has no other."""
    inside = instances > 0
    count = int(types.max()) + 1
    pairs = instances[inside].astype(np.int64) * count + types[inside]
    votes = np.bincount(pairs, minlength=(int(instances.max()) + 1) * count).reshape(-1, count)
    votes[:, 0] = 0
    return votes.argmax(axis=1)


def _grown(foreground: Array, markers: Array, relief: Array, min_area: int) -> Array:
    """Run a watershed on each connected piece separately, so a huge image needs little memory."""
    from skimage.segmentation import watershed

    pieces, _ = ndimage.label(foreground)
    instances, count = np.zeros(foreground.shape, np.int32), 0
    for number, box in enumerate(ndimage.find_objects(pieces), 1):
        piece = pieces[box] == number
        if piece.sum() < min_area:
            continue
        seeds, _ = ndimage.label(markers[box] & piece)
        is_seed = np.bincount(seeds.ravel()) >= max(min_area // 2, 1)
        is_seed[0] = False
        found = int(is_seed.sum())
        parts = (
            watershed(relief[box], (np.cumsum(is_seed) * is_seed)[seeds], mask=piece)
            if found > 1
            else piece
        )
        instances[box][piece] = count + parts[piece].astype(np.int32)
        count += max(found, 1)
    return instances


class MaskContents(NamedTuple):
    """The distinct values and types in the mask at `where`."""

    where: str
    values: list[int]
    types: list[int] | None


def scan_masks(splits: Sequence[Subset]) -> list[MaskContents]:
    """Return the contents of each mask, and check its size against its image."""
    return [entry for split in splits for entry in _of_split(split)]


def check_single_values(masks: Sequence[MaskContents]) -> None:
    """Name the masks that hold one value throughout. If all hold the same, that is refused."""
    plain = [mask for mask in masks if len(mask.values) == 1]
    values = " or ".join(map(str, sorted({mask.values[0] for mask in plain})[:5]))
    if len(plain) == len(masks) and len({mask.values[0] for mask in plain}) == 1:
        questions.ask(
            f"Every mask holds only {values}, as {plain[0].where} does. Check how they were "
            "saved, and dataset.mask_values."
        )
    elif plain:
        log.info(
            "%d of %d masks, such as %s, hold only %s.",
            len(plain),
            len(masks),
            plain[0].where,
            values,
        )


def _of_split(split: Subset) -> list[MaskContents]:
    image_source, rows = split.image_source, split.rows.tolist()
    assert isinstance(image_source, AnnotatedSource)

    def contents(row: int) -> list[list[int] | None] | None:
        try:
            image_source.header(row)
        except UnreadableImage:
            return None  # reported, or replaced, when it is loaded
        return [
            None if plane is None else np.setdiff1d(np.unique(plane), [IGNORED]).tolist()
            for plane in image_source.annotation(row)[:2]
        ]

    def scan() -> dict[str, Array]:
        found = []
        with contextlib.closing(Progress("checking masks", len(rows))) as bar:
            ready = fetched_ahead(rows, image_source.mask_fetches)
            # In a bucket, each thread waits for the start of an image.
            for mask_values in in_parallel(contents, ready, REQUESTS // 2 * OBJECTS.in_use):
                found.append(mask_values)
                bar.advance()
        return {"json": np.frombuffer(json.dumps(found).encode(), np.uint8)}

    key = split.cache_key() if is_slow_to_read(len(rows), _CACHE_FROM_IMAGES) else None
    saved = remembered("masks", key and digest(key, image_source.reading()), scan)
    found = json.loads(saved["json"].tobytes())
    return [
        MaskContents(image_source.mask_where(row), *mask_values)
        for row, mask_values in zip(rows, found)
        if mask_values
    ]


def marks_ignored_pixels(label: int, entries: Sequence[MaskContents]) -> bool | None:
    """Return whether `label` marks pixels to ignore, or None if no mask holds it.

    It belongs to an object if the ids of one mask count up through it, or if it is the white of
    black-and-white or grey masks.
    """
    masks = [set(entry.values if entry.types is None else entry.types) for entry in entries]
    holding = [values for values in masks if label in values]
    if not holding:
        return None
    if any(entry.types is not None for entry in entries):
        return True
    if label == _WHITE and all(values <= {0, 1} or values <= {0, _WHITE} for values in masks):
        return False
    if label == _WHITE and look_like_shades_of_grey(set().union(*masks)):
        return False
    return not (label >= _WHITE and any({label - 1, label + 1} & values for values in holding))


def look_like_shades_of_grey(values: set[int]) -> bool:
    """Return whether masks' values are like 0, 128 and 255, or a soft edge, rather than labels."""
    highest = max(values - {_WHITE}, default=0)
    is_odd = highest > _WHITE - 16 or len(values) < highest / 4
    return _WHITE in values and 64 <= highest < _WHITE and is_odd


def look_like_instance_ids(masks: Sequence[set[int]]) -> bool:
    """Return whether the masks' values, without the background, may number objects and not classes.

    That is so if each mask counts from 1 without a gap and they get differently far. Very many
    values may be either.
    """
    if len(set[int]().union(*masks)) >= _MANY_CLASSES:
        return True
    used = [values for values in masks if values]
    counting = [len(values) for values in used if max(values) == len(values)]
    return len(set(counting)) >= 3 and len(counting) >= 0.9 * len(used)
