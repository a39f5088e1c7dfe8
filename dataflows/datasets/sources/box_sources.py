"""The image source whose images each have boxes."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import DatasetSplits, ImageSource, Subset, check_known
from launcher.dataflows.examples import PLAIN, Objects
from launcher.dataflows.formats.images import Header
from launcher.dataflows.formats.samples import Decoding


class CocoIds(NamedTuple):
    """The ids that an image's file of COCO's JSON gives."""

    image: int | str
    categories: Mapping[str, int]  # by class name


@dataclasses.dataclass
class BoxSource(ImageSource):
    """Images, and the objects of all of them end to end, in the upright images' pixels.

    Attributes:
        images: Where the pixels come from.
        sizes: The height and width of each image.
        counts: The number of objects in each image.
        everything: Those objects.
        faults: For each kind of fault in the annotations, the places that have it.
        ids: By row, and only from COCO's JSON.
    """

    images: ImageSource
    sizes: Array
    counts: Array
    everything: Objects
    faults: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    ids: Sequence[CocoIds] = ()

    def __post_init__(self) -> None:
        self.is_decoded = self.images.is_decoded
        self._ends = np.cumsum(self.counts)

    @classmethod
    def of(cls, images: ImageSource, sizes: Sequence, objects: Sequence[Objects]) -> Self:
        """Return the source with one size and one `Objects` for each of at least one image."""
        counts = np.array([len(own.labels) for own in objects])
        return cls(images, np.array(sizes), counts, Objects.joined(objects))

    def __len__(self) -> int:
        return len(self.images)

    @property
    def pixel_source(self) -> ImageSource:
        return self.images

    def objects(self, row: int) -> Objects:
        """Return the objects of an image. A box may stick out of it."""
        return self.everything.take(slice(self._ends[row] - self.counts[row], self._ends[row]))

    def objects_in(self, rows: Array) -> Objects:
        """Return the objects of several images."""
        return self.everything.take(np.repeat(np.isin(np.arange(len(self)), rows), self.counts))

    def size(self, row: int) -> tuple[int, int]:
        """Return the height and width that an image's boxes are measured in."""
        return int(self.sizes[row, 0]), int(self.sizes[row, 1])

    def image(self, row: int, decoding: Decoding) -> Array:
        return self.images.image(row, decoding)

    def header(self, row: int) -> Header:
        return self.images.header(row)

    def name(self, row: int) -> str:
        return self.images.name(row)

    def where(self, row: int) -> str:
        return self.images.where(row)

    def encoded(self, row: int) -> bytes | None:
        return self.images.encoded(row)

    def fingerprint(self) -> str:
        return self._fingerprint

    def version(self) -> str | None:
        return self.images.version()

    @functools.cached_property
    def _fingerprint(self) -> str:
        return digest(self.images.fingerprint(), self.counts, *self.everything)


def boxes_around_instances(source: AnnotatedSource) -> BoxSource:
    """Return a box for each instance of masks that have types, of which 0 is the background."""
    from scipy import ndimage

    sizes, objects = [], []
    for row in range(len(source)):
        instances, types, *_ = source.annotation(row)
        assert types is not None
        found = {at: box for at, box in enumerate(ndimage.find_objects(instances), 1) if box}
        boxes = [[x.start, y.start, x.stop, y.stop] for y, x in found.values()]
        labels = np.array([types[instances == number][0] - 1 for number in found], np.int32)
        sizes.append(instances.shape)
        objects.append(Objects(np.array(boxes, float), labels, np.full_like(labels, PLAIN)))
    return BoxSource.of(source, sizes, objects)


def faults_of(data: DatasetSplits) -> dict[str, list[str]]:
    """Return the places in all splits that have each kind of fault."""
    sources = {id(split.image_source): split.image_source for split in data.by_name.values()}
    found: dict[str, list[str]] = collections.defaultdict(list)
    for source in sources.values():
        for fault, places in source.faults.items() if isinstance(source, BoxSource) else ():
            found[fault] += places
    return dict(found)


def with_classes(data: DatasetSplits, class_names: Sequence[str]) -> DatasetSplits:
    """Return the same boxes with labels that index a model's `class_names`."""
    indices = {name: index for index, name in enumerate(class_names)}
    table = np.array([indices.get(name, -1) for name in data.class_names], np.int32)

    def relabelled(split: Subset) -> Subset:
        source = split.image_source
        assert isinstance(source, BoxSource)
        used = np.unique(source.objects_in(split.rows).labels)
        check_known([data.class_names[label] for label in used], indices, class_names)
        objects = source.everything._replace(labels=table[source.everything.labels])
        source = dataclasses.replace(source, everything=objects)
        return dataclasses.replace(split, image_source=source)

    return dataclasses.replace(data.map(relabelled), class_names=tuple(class_names))
