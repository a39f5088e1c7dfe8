"""Reads masks of instance ids as objects, and objects' polygons as such masks."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from launcher.core.arrays import Array
from launcher.core.console import Progress, log
from launcher.core.objects import Fetch
from launcher.dataflows import questions
from launcher.dataflows.datasets.sources.box_sources import BoxSource, with_classes
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import (
    DatasetSplits,
    SourceWithTargets,
    Subset,
    evenly_spaced,
    numbered,
)
from launcher.dataflows.examples import DIFFICULT, IGNORED, PLAIN, Objects, areas, mask_column
from launcher.dataflows.formats.images import UnreadableImage, skip_unreadable
from launcher.dataflows.formats.masks import Annotation
from launcher.dataflows.instance_masks import Runs
from launcher.dataflows.masks import (
    USUAL_IGNORE_LABEL,
    connected,
    look_like_instance_ids,
    majority_types,
    marks_ignored_pixels,
    renumbered,
    scan_masks,
)

_SAMPLED = 32  # masks


@dataclasses.dataclass
class PaintedObjects(SourceWithTargets, AnnotatedSource):
    """Images whose masks are painted from their objects, the small ones over the large.

    A pixel's type is its object's class plus 1. A crowd is no instance, but has its type. A
    difficult object has neither. Both lie below the others.
    """

    images: BoxSource
    holds_instances = True

    def fingerprint(self) -> str:
        return self.images.fingerprint()

    def mask_content(self, row: int) -> Sequence[Array]:
        own = self.images.objects(row)
        return [own.labels, own.kinds, *self.images.details(own)]

    def mask_fetches(self, row: int) -> Sequence[Fetch]:
        return ()

    def mask_where(self, row: int) -> str:
        return f"the annotation of {self.where(row)}"

    def annotation(self, row: int) -> Annotation:
        own, size = self.images.objects(row), self.images.size(row)
        assert own.masks is not None
        instances, types = np.zeros((2, *size), np.int32)
        for at in np.lexsort([-areas(own.boxes), own.kinds == PLAIN]).tolist():
            window, inside = own.masks[at].pixels(size)
            instances[window][inside] = at + 1 if own.kinds[at] == PLAIN else IGNORED
            types[window][inside] = IGNORED if own.kinds[at] == DIFFICULT else own.labels[at] + 1
        return Annotation(instances, types)


def as_masks(data: DatasetSplits) -> DatasetSplits:
    """Return objects with masks as masks of instances, whose class 0 is the background."""

    def painted(split: Subset) -> Subset:
        assert isinstance(split.image_source, BoxSource)
        return dataclasses.replace(split, image_source=PaintedObjects(split.image_source))

    first = "(no object)" if "background" in data.class_names else "background"
    return dataclasses.replace(data.map(painted), class_names=(first, *data.class_names))


def objects_behind(data: DatasetSplits) -> DatasetSplits:
    """Undo `as_masks`, if it made this data."""
    if not isinstance(next(iter(data.by_name.values())).image_source, PaintedObjects):
        return data

    def unpainted(split: Subset) -> Subset:
        assert isinstance(split.image_source, PaintedObjects)
        return dataclasses.replace(split, image_source=split.image_source.images)

    return dataclasses.replace(data.map(unpainted), class_names=data.class_names[1:])


def with_painted_classes(data: DatasetSplits, class_names: Sequence[str]) -> DatasetSplits:
    """Return painted masks with a model's classes, matched by name, and other masks as they are."""
    objects = objects_behind(data)
    return data if objects is data else as_masks(with_classes(objects, class_names[1:]))


def as_objects(data: DatasetSplits, is_guess: bool) -> DatasetSplits:
    """Return masks of instances as objects. Any types, from 1, are their classes."""
    splits = list(data.by_name.values())
    scanned, source = scan_masks(splits), splits[0].image_source
    no_objects = {0, source.void}
    if is_ignored := bool(marks_ignored_pixels(USUAL_IGNORE_LABEL, scanned)):
        log.info("%d in these masks marks no object.", USUAL_IGNORE_LABEL)
        no_objects.add(USUAL_IGNORE_LABEL)
    values = {value for mask in scanned for value in mask.values} - no_objects
    if is_binary := len(values) == 1 and not source.holds_instances:
        log.warning("The masks have no instance ids, so each connected piece is one object.")
    elif is_guess and not source.holds_instances:
        _check_are_ids(data, [set(mask.values) - no_objects for mask in scanned])
    convert = functools.partial(_with_objects, is_binary=is_binary, is_ignored=is_ignored)
    highest = max({0}.union(*(mask.types or () for mask in scanned)) - no_objects, default=0)
    names = data.class_names[1:] if highest else ("object",)
    names += numbered(highest + 1)[len(names) + 1 :]
    return dataclasses.replace(data.map(convert), class_names=names)


def _check_are_ids(data: DatasetSplits, values: Sequence[set[int]]) -> None:
    """Ask about masks whose values do not count objects, and mostly lie in several pieces."""
    split = next(iter(data.by_name.values()))
    source, ids, pieces = split.image_source, 0, 0
    assert isinstance(source, AnnotatedSource)
    rows = split.rows[evenly_spaced(len(split), _SAMPLED)].tolist()
    for mask in skip_unreadable(lambda row: source.annotation(row).values, rows):
        ids, pieces = ids + renumbered(mask).max(), pieces + connected(mask).max()
    if pieces > 1.5 * ids and not look_like_instance_ids(values):
        questions.ask(
            f"The masks, such as {source.mask_where(rows[0])}, seem to hold classes. Use "
            f"segmentation or, if each value is one object, set dataset.format={data.format}."
        )


def objects_of(instances: Array, types: Array | None) -> Objects:
    """Return the objects of a mask whose ids count from 1. One of no known type is difficult."""
    found = {at: box for at, box in enumerate(ndimage.find_objects(instances), 1) if box}
    boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in found.values()], float)
    own = np.ones(len(found)) if types is None else majority_types(instances, types)[list(found)]
    masks = (
        Runs.of_pixels(instances[y, x] == at, x.start, y.start) for at, (y, x) in found.items()
    )
    labels, kinds = np.array([np.maximum(own - 1, 0), np.where(own, PLAIN, DIFFICULT)], np.int32)
    return Objects(boxes.reshape(-1, 4), labels, kinds, mask_column(masks))


def _with_objects(split: Subset, is_binary: bool, is_ignored: bool) -> Subset:
    source = split.image_source
    assert isinstance(source, AnnotatedSource)
    sizes, objects = [(1, 1)] * len(source), [objects_of(np.zeros((1, 1), int), None)] * len(source)
    with contextlib.closing(Progress("reading masks", len(split))) as progress:
        for row in source.fetched(split.rows.tolist()):
            progress.advance()
            try:
                source.header(row)
            except UnreadableImage:  # It is reported when it is loaded.
                continue
            ids, types, _ = source.annotation(row)
            if source.void is not None:
                ids = ids * (ids != source.void)
            if is_ignored:
                ids = ids * ((ids if types is None else types) != USUAL_IGNORE_LABEL)
            ids = connected(ids) if is_binary else renumbered(ids)
            sizes[row], objects[row] = ids.shape, objects_of(ids, types)
    return dataclasses.replace(split, image_source=BoxSource.of(source, sizes, objects))
