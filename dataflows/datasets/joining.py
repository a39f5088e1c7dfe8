"""Joins several data sets into one, split by split, with their classes matched by name."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.arrays import Array, digest
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.objects import Fetch
from launcher.dataflows.datasets.sources.box_sources import BoxSource, with_classes, with_keypoints
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.split_names import SPLITS
from launcher.dataflows.datasets.splits import DatasetSplits, ImageSource, Subset, numbered, verify
from launcher.dataflows.examples import IGNORED, Objects
from launcher.dataflows.formats.images import Header
from launcher.dataflows.formats.masks import Annotation
from launcher.dataflows.formats.samples import Decoding
from launcher.dataflows.keypoints import Skeleton, are_numbers
from launcher.dataflows.masks import USUAL_IGNORE_LABEL, scan_masks

Parts = Mapping[int, Subset]  # one split of each data set that has it, by the set's place
Sets = dict[Path, DatasetSplits]


class JoinedImages(ImageSource):
    """The images of several splits, end to end."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._sources: dict[int, Any] = {at: part.image_source for at, part in parts.items()}
        self._owners = np.repeat(list(parts), list(map(len, parts.values())))
        self._rows = np.concatenate([part.rows for part in parts.values()])
        self.is_decoded = all(source.is_decoded for source in self._sources.values())
        self.scale = self._shared("scale", None)

    def __len__(self) -> int:
        return len(self._rows)

    def _shared(self, name: str, default: Any) -> Any:
        """Return an attribute that all sources have alike, or else `default`."""
        first, *others = (getattr(source, name, default) for source in self._sources.values())
        return first if all(other == first for other in others) else default

    def _find(self, row: int) -> tuple[Any, int]:
        return self._sources[self._owners[row]], int(self._rows[row])

    def _checked(self, row: int) -> tuple[Any, int]:
        if self.expected is not None:
            verify(self.expected, row, self.where, self.content(row))
        return self._find(row)

    def image(self, row: int, decoding: Decoding) -> Array:
        source, own = self._checked(row)
        pixels = source.image(own, decoding)
        is_alone = source.is_decoded and not self.is_decoded
        return decoding.picked(pixels, self.where(row)) if is_alone else pixels

    def encoded(self, row: int) -> bytes | None:
        source, own = self._checked(row)
        return source.encoded(own)

    def header(self, row: int) -> Header:
        source, own = self._find(row)
        return source.header(own)

    def content(self, row: int) -> bytes | Array:
        source, own = self._find(row)
        return source.pixel_source.content(own)

    def name(self, row: int) -> str:
        source, own = self._find(row)
        return source.name(own)

    def where(self, row: int) -> str:
        source, own = self._find(row)
        return source.where(own)

    def fetches(self, row: int) -> Sequence[Fetch]:
        source, own = self._find(row)
        return source.fetches(own)

    def file_sizes(self, rows: Array) -> Array:
        each = (x.image_source.pixel_source.file_sizes(x.rows) for x in self._parts.values())
        return np.concatenate(list(each))[rows]

    def listed_checksums(self, rows: Array) -> Array:
        each = (x.image_source.pixel_source.listed_checksums(x.rows) for x in self._parts.values())
        return np.concatenate(list(each))[rows]

    def fingerprint(self) -> str:
        return digest(*(source.fingerprint() for source in self._sources.values()), self._rows)

    def version(self) -> str | None:
        versions = [source.version() for source in self._sources.values()]
        return None if None in versions else "".join(map(str, versions))


class JoinedMasks(JoinedImages, AnnotatedSource):
    """Also their masks. `labels` names each set's labels, and `classes` numbers those names."""

    def __init__(
        self, parts: Parts, labels: Mapping[int, Mapping[int, str]], classes: Sequence[str]
    ) -> None:
        super().__init__(parts)
        self._labels, self._classes = labels, {name: at for at, name in enumerate(classes)}
        self.holds_instances = self._shared("holds_instances", False)
        voids = (source.void for source in self._sources.values())
        self.void = next((void for void in voids if void is not None), None)
        self.colours = self._shared("colours", ())
        self.mask_values = self._shared("mask_values", "index")
        self.keeps_background = not any(self._classes[own[0]] for own in labels.values())

    def annotation(self, row: int) -> Annotation:
        if self.expected_masks is not None:
            verify(self.expected_masks, row, self.mask_where, *self.mask_content(row))
        (source, own), labels = self._find(row), self._labels.get(self._owners[row])
        found = source.annotation(own)
        if not labels:
            return found
        given = found.values if found.types is None else found.types
        values, places = np.unique(given, return_inverse=True)
        if odd := set(values.tolist()) - {*labels, IGNORED, USUAL_IGNORE_LABEL}:
            raise InputError(
                f"{self.mask_where(row)}: has the label {min(odd)}, which has no name to join it "
                "by. Name each label from 0 in class_names.txt, and mark ignored pixels with 255."
            )
        new = [self._classes[labels[value]] if value in labels else value for value in values]
        classes, has_types = np.array(new, np.int32)[places], found.types is not None
        return (
            found._replace(types=classes)
            if has_types and self.holds_instances
            else Annotation(classes)
        )

    def mask_content(self, row: int) -> Sequence[bytes | Array]:
        source, own = self._find(row)
        return [*source.mask_content(own), ascii(self._labels.get(self._owners[row])).encode()]

    def mask_where(self, row: int) -> str:
        source, own = self._find(row)
        return source.mask_where(own)

    def mask_fetches(self, row: int) -> Sequence[Fetch]:
        source, own = self._find(row)
        return source.mask_fetches(own)

    def reading(self) -> str:
        own = (source.reading() for source in self._sources.values())
        return digest(ascii([self._labels, self._classes]), *own)

    def fingerprint(self) -> str:
        return digest(super().fingerprint(), self.reading())


def join(sets: Sets, dataset: DatasetSettings, instances: bool) -> DatasetSplits:
    """Return the data sets as one, whose classes are in the order in which they first occur.

    `instances` tells whether masks are wanted as instances, and not as classes.
    """
    first = _source(next(iter(sets.values())))
    if isinstance(first, AnnotatedSource):
        sets = _with_one_background(sets, instances)
    elif not all(data.class_names for data in sets.values()):
        log.info("Some of the data has no labels, so none are used.")
        sets = {path: _unlabelled(data) for path, data in sets.items()}
    _check_alike(sets, dataset, instances)
    parts = list(sets.values())
    names = tuple(dict.fromkeys(name for data in parts for name in data.class_names))
    with_tests = tuple(dict.fromkeys(names + sum((data.test_only_classes for data in parts), ())))
    source_of: Callable[[Parts], ImageSource] = JoinedImages
    if isinstance(first, BoxSource):
        parts, source_of = _with_one_skeleton(sets), _joined_boxes
        parts = [with_classes(data, names) for data in parts]
    elif isinstance(first, AnnotatedSource):
        labels = {at: _labels(data) for at, data in enumerate(parts) if _is_named(data)}
        source_of = functools.partial(JoinedMasks, labels=labels, classes=names)
    else:
        parts = [data.renumbered(with_tests) for data in parts]
    splits = {}
    for name in SPLITS:
        if own := {at: data.by_name[name] for at, data in enumerate(parts) if name in data.by_name}:
            width = len(with_tests if name == SPLITS[-1] else names)
            splits[name] = _joined_split(name, own, source_of(own), width)
    for path, data in sets.items():
        counts = ", ".join(f"{len(split):,} {name}" for name, split in data.by_name.items())
        classes = f"; {len(data.class_names)} of the {len(names)} classes" * bool(names)
        log.info("Joining %s: %s%s.", path, counts, classes)
    return dataclasses.replace(
        DatasetSplits.of(" and ".join(data.description for data in parts), splits, names),
        test_only_classes=with_tests[len(names) :],
        task=parts[0].task,
        unused={file: reason for data in parts for file, reason in data.unused.items()},
        grouped_by=next((data.grouped_by for data in parts if data.grouped_by), ""),
    )


def with_mask_classes(data: DatasetSplits, class_names: Sequence[str]) -> DatasetSplits:
    """Return masks whose labels index a model's classes, if all of theirs are among those."""
    own = data.class_names
    if _is_background(own[0]) and _is_background(class_names[0]):
        own = (class_names[0], *own[1:])
    if set(own) <= set(class_names) and own != tuple(class_names[: len(own)]):
        labels = {0: _labels(dataclasses.replace(data, class_names=own))}
        data = data.map(
            lambda split: Subset.whole(JoinedMasks({0: split}, labels, class_names), None)
        )
    return dataclasses.replace(data, class_names=tuple(class_names))


def _check_alike(sets: Sets, dataset: Any, instances: bool) -> None:
    """Refuse data sets whose labels or pixels would mean different things."""
    first = next(iter(sets.values()))
    _require_alike(sets, "their task", lambda data: data.task)
    _require_alike(sets, "whether their classes have names", lambda data: str(_is_named(data)))
    if first.task == "regression":
        _require_alike(sets, "their targets", lambda data: ", ".join(sorted(data.class_names)))
    if isinstance(_source(first), AnnotatedSource) and (instances or not _is_named(first)):
        _require_alike(sets, "their kind of mask", lambda data: _kind_of_mask(data, instances))
    if _is_named(first) and getattr(dataset, "first_label", None):
        raise InputError("dataset.first_label: joined masks count from 0. Leave it out.")
    if not (dataset.bit_depth or dataset.pixel_range):
        _require_alike(sets, "their scale (dataset.bit_depth, dataset.pixel_range)", _scale)
    for path, data in sets.items():
        if dataset.group_column and data.train and data.train.groups is None:
            raise InputError(
                f"dataset.group_column: no table of {path} has the column {dataset.group_column}. "
                "Put one beside the images, with a column of their files."
            )


def _scale(data: DatasetSplits) -> str:
    scale = _source(data).scale or Decoding()
    return str(scale.pixel_range or f"{scale.bit_depth or 8} bits")


def _unlabelled(data: DatasetSplits) -> DatasetSplits:
    bare = data.map(lambda split: dataclasses.replace(split, labels=None))
    return dataclasses.replace(bare, class_names=(), test_only_classes=(), task="single-label")


def _is_background(name: str) -> bool:
    return name.strip("_").lower() in ("background", "bg", "(no object)")


def _with_one_background(sets: Sets, instances: bool) -> Sets:
    """Give the label 0 one name in all sets in which it is the background."""
    alike = {
        path: data
        for path, data in sets.items()
        if _is_named(data) and (instances or _is_background(data.class_names[0]))
    }
    name = next((data.class_names[0] for data in alike.values()), "")
    return sets | {
        path: dataclasses.replace(data, class_names=(name, *data.class_names[1:]))
        for path, data in alike.items()
    }


def _with_one_skeleton(sets: Sets) -> list[DatasetSplits]:
    """Give all sets the same keypoints, in one order. Numbered ones take the others' names."""
    skeletons = [_source(data).skeleton for data in sets.values()]
    if not all(each.names for each in skeletons):
        return list(sets.values())
    names = min(skeletons, key=lambda each: are_numbers(each.names)).names

    def describe(data: DatasetSplits) -> str:
        own = _source(data).skeleton.names
        return ", ".join(sorted(names if are_numbers(own) and len(own) == len(names) else own))

    _require_alike(sets, "their keypoints", describe)
    return [with_keypoints(data, names) for data in sets.values()]


def _source(data: DatasetSplits) -> Any:
    return next(iter(data.by_name.values())).image_source


def _is_named(data: DatasetSplits) -> bool:
    return data.class_names != numbered(len(data.class_names))


def _require_alike(sets: Sets, what: str, describe: Callable[[DatasetSplits], str]) -> None:
    found = {path: describe(data) for path, data in sets.items()}
    if len(set(found.values())) > 1:
        lines = "".join(f"\n  {path}: {value}" for path, value in found.items())
        raise InputError(f"--data: these differ in {what}. Make them alike, or give one:{lines}")


def _kind_of_mask(data: DatasetSplits, instances: bool) -> str:
    """Describe masks whose values are taken as they are, and so must mean the same in all sets."""
    source, masks = _source(data), scan_masks(list(data.by_name.values()))
    values = {value for mask in masks for value in mask.values} - {0}
    if not instances and (colours := getattr(source, "colours", ())):
        return f"the colours {list(colours)}; dataset.colours numbers them alike"
    if len(values) == 1 and not source.holds_instances and instances:
        return "foreground without instance ids"
    if values == {USUAL_IGNORE_LABEL} and not source.holds_instances:
        return "only 0 and 255"
    if masks and masks[0].types is not None:
        return "instances with types"
    return "instances" if instances or source.holds_instances else "classes"


def _labels(data: DatasetSplits) -> dict[int, str]:
    """Return the name of each label of some masks. White may stand for 1."""
    labels = dict(enumerate(data.class_names))
    if len(labels) == 2:
        masks = scan_masks(list(data.by_name.values()))
        if {value for mask in masks for value in mask.values} == {0, USUAL_IGNORE_LABEL}:
            labels[USUAL_IGNORE_LABEL] = labels[1]
    return labels


def _joined_boxes(parts: Parts) -> BoxSource:
    sizes, objects, faults = [], list[Objects](), collections.defaultdict[str, list[str]](list)
    for part in parts.values():
        source = part.image_source
        assert isinstance(source, BoxSource)
        sizes.append(source.sizes[part.rows])
        objects += map(source.objects, part.rows.tolist())
        for fault, places in source.faults.items():
            faults[fault] += places
    absent: Any = {name: None for own in objects for name, x in own._asdict().items() if x is None}
    objects = [own._replace(**absent) for own in objects]
    skeleton = Skeleton.union(part.image_source.skeleton for part in parts.values())  # type: ignore[attr-defined]
    source = BoxSource.of(JoinedImages(parts), list(np.concatenate(sizes)), objects)
    return dataclasses.replace(source, faults=dict(faults), skeleton=skeleton)


def _joined_split(name: str, parts: Parts, source: ImageSource, width: int) -> Subset:
    def column(name: str) -> Array | None:
        columns = [getattr(part, name) for part in parts.values()]
        return None if any(each is None for each in columns) else np.concatenate(columns)

    def groups(at: int, part: Subset) -> Array:
        """A group with a name, such as a patient, may span the sets. No other does."""
        own = np.arange(len(part)) if part.groups is None else part.groups
        return own if own.dtype.kind == "U" else np.char.add(f"{name}\t{at}\t", own.astype(str))

    labels, rows = column("labels"), np.arange(len(source))
    labels = labels[:, :width] if labels is not None and labels.ndim > 1 else labels
    has_groups = any(part.groups is not None for part in parts.values())
    joined = np.concatenate([groups(*each) for each in parts.items()]) if has_groups else None
    return Subset(source, rows, labels, groups=joined, folds=column("folds"))
