"""The image source whose images each have objects: boxes, perhaps with masks or keypoints."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.core.errors import InputError, listing
from launcher.dataflows.datasets.splits import (
    DatasetSplits,
    ImageSource,
    SourceWithTargets,
    Subset,
    check_known,
)
from launcher.dataflows.examples import Objects
from launcher.dataflows.keypoints import Skeleton, are_numbers


class CocoIds(NamedTuple):
    """The ids that an image's file of COCO's JSON gives."""

    image: int | str
    categories: Mapping[str, int]  # by class name


@dataclasses.dataclass
class BoxSource(SourceWithTargets):
    """Images, and the objects of all of them end to end, in the upright images' pixels.

    Attributes:
        images: Where the pixels come from.
        sizes: The height and width of each image.
        counts: The number of objects in each image.
        everything: Those objects.
        faults: For each kind of fault in the annotations, the places that have it.
        ids: By row, and only from COCO's JSON.
        skeleton: What the objects' keypoints are, if they have any.
    """

    images: ImageSource
    sizes: Array
    counts: Array
    everything: Objects
    faults: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    ids: Sequence[CocoIds] = ()
    skeleton: Skeleton = dataclasses.field(default_factory=Skeleton)

    def __post_init__(self) -> None:
        self.is_decoded = self.images.is_decoded
        self._ends = np.cumsum(self.counts)

    @classmethod
    def of(cls, images: ImageSource, sizes: Sequence, objects: Sequence[Objects]) -> Self:
        """Return the source with one size and one `Objects` for each of at least one image."""
        counts = np.array([len(own.labels) for own in objects])
        return cls(images, np.array(sizes), counts, Objects.joined(objects))

    def objects(self, row: int) -> Objects:
        """Return the objects of an image. A box may stick out of it."""
        return self.everything.take(slice(self._ends[row] - self.counts[row], self._ends[row]))

    def objects_in(self, rows: Array) -> Objects:
        """Return the objects of several images."""
        return self.everything.take(np.repeat(np.isin(np.arange(len(self)), rows), self.counts))

    def size(self, row: int) -> tuple[int, int]:
        """Return the height and width that an image's boxes are measured in."""
        return int(self.sizes[row, 0]), int(self.sizes[row, 1])

    def details(self, objects: Objects) -> Iterator[Array]:
        """Yield the arrays of some objects' masks and keypoints, for a checksum.

        Keypoints count by their names, in any order.
        """
        for mask in () if objects.masks is None else objects.masks:
            yield from (mask.matrix, *mask.content())
        if objects.keypoints is not None and objects.stated_areas is not None:
            yield objects.stated_areas
            for name, column in sorted(zip(self.skeleton.names, objects.keypoints.swapaxes(0, 1))):
                yield from (np.array(name), column) if column.any() else ()

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        details = self.details(self.everything)
        return digest(self.images.fingerprint(), self.counts, *self.everything[:3], *details)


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
        # Images that came after the run may have classes that `data` no longer names.
        objects = source.everything._replace(
            labels=table.take(source.everything.labels, mode="clip")
        )
        source = dataclasses.replace(source, everything=objects)
        return dataclasses.replace(split, image_source=source)

    return dataclasses.replace(data.map(relabelled), class_names=tuple(class_names))


def with_keypoints(data: DatasetSplits, names: Sequence[str]) -> DatasetSplits:
    """Return the data with a model's keypoints. If either has only numbers, they count in order."""

    def reordered(split: Subset) -> Subset:
        source = split.image_source
        assert isinstance(source, BoxSource) and source.everything.keypoints is not None
        skeleton, given = source.skeleton, source.everything.keypoints
        is_known = set(skeleton.names) <= set(names) or len(names) != len(skeleton.names)
        if not is_known and any(map(are_numbers, (names, skeleton.names))):
            skeleton = skeleton.renamed(names)
        if unknown := [name for name in skeleton.names if name not in names]:
            raise InputError(
                f"The data has keypoints that model.keypoint_names lacks:{listing(unknown)}\n"
                f"It has:{listing(names, 10)}\nRename or remove them."
            )
        keypoints = np.zeros((len(given), len(names), 3))
        keypoints[:, list(map(names.index, skeleton.names))] = given
        source = dataclasses.replace(
            source,
            everything=source.everything._replace(keypoints=keypoints),
            skeleton=skeleton._replace(names=tuple(names)),
        )
        return dataclasses.replace(split, image_source=source)

    return data.map(reordered)
