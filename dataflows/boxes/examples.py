"""Examples of an image and its boxes, for evaluation and for training."""

import dataclasses
import functools
import itertools

import numpy as np

from launcher.core.arrays import Array
from launcher.dataflows.boxes.transforms import Letterbox, RandomView, Size, box_factors
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.sources.decoded_cache import CachedSource
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import Example, Examples
from launcher.dataflows.images import with_channels
from launcher.dataflows.targets import BOXES, Objects, padded
from launcher.dataflows.transforms.augmentation import Colour

_MOSAIC_TILES = 4


def box_source(split: Subset) -> BoxSource:
    """Return the source of a split's boxes, also where its images come from dataset.cache."""
    source = split.image_source
    source = source.original if isinstance(source, CachedSource) else source
    assert isinstance(source, BoxSource)
    return source


@dataclasses.dataclass(frozen=True)
class BoxExamples(Examples):
    """Whole images, fitted into the letterbox, with all their boxes as the data gives them.

    An example is (uint8 image, boxes, labels, kinds, frame). The boxes are in that image's pixels.
    The frame is two rows: the height and width of the original, and what they became.
    """

    split: Subset
    channels: int
    letterbox: Letterbox

    target_type = BOXES
    can_fork = True

    def __len__(self) -> int:
        return len(self.split)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        image, objects = self.read(index)
        size = image.shape[:2]
        frame = np.array([size, self.letterbox.fitted(size)], np.int32)
        boxes = objects.boxes * self.letterbox.factors(size)
        return self.letterbox(image), boxes, objects.labels, objects.kinds, frame

    def read(self, index: int) -> tuple[Array, Objects]:
        """Return an image, which dataset.cache may have reduced, and its objects in its pixels."""
        image = with_channels(self.split.image(index), self.channels)
        source, row = box_source(self.split), int(self.split.rows[index])
        objects = source.objects(row)
        factors = box_factors(source.size(row), image.shape[:2])
        return image, objects._replace(boxes=objects.boxes * factors)

    def name(self, index: int) -> str:
        return self.split.name(index)

    def fingerprint(self) -> str:
        return self.split.fingerprint()


@dataclasses.dataclass(frozen=True)
class AugmentedBoxExamples(BoxExamples):
    """Random views, or with the probability `mosaic` four of them (Bochkovskiy et al. 2020).

    All examples have as many rows as any can need, as the loader's processes take one shape.
    """

    view: RandomView
    colour: Colour
    mosaic: float

    def load(self, index: int, rng: np.random.Generator) -> Example:
        size = self.letterbox.size
        if rng.random() < self.mosaic:
            image, objects = self._mosaic(index, rng)
        else:
            image, objects = self._viewed(index, size, rng)
        columns = (padded(column, self._rows) for column in objects)
        return image, *columns, np.array([size, size], np.int32)

    @functools.cached_property
    def _rows(self) -> int:
        most = int(box_source(self.split).counts[self.split.rows].max(initial=1))
        return most * (_MOSAIC_TILES if self.mosaic else 1)

    def _viewed(self, index: int, size: Size, rng: np.random.Generator) -> tuple[Array, Objects]:
        image, objects = self.read(index)
        inside = objects._replace(boxes=objects.boxes.clip(0, image.shape[1::-1] * 2))
        view, warp = self.view(image, size, rng)
        return self.colour(view, rng), BOXES.follow(inside, warp)

    def _mosaic(self, index: int, rng: np.random.Generator) -> tuple[Array, Objects]:
        size = self.letterbox.size
        cuts = ([0, int(side * rng.uniform(0.25, 0.75)), side] for side in size)
        tiles = itertools.product(*map(itertools.pairwise, cuts))
        indices = rng.permutation([index, *rng.integers(len(self), size=_MOSAIC_TILES - 1)])
        image, parts = np.empty((*size, self.channels), np.uint8), []
        for own, ((top, bottom), (left, right)) in zip(indices.tolist(), tiles):
            tile, objects = self._viewed(own, (bottom - top, right - left), rng)
            image[top:bottom, left:right] = tile
            parts.append(objects._replace(boxes=objects.boxes + np.array([left, top] * 2)))
        return image, Objects.joined(parts)
