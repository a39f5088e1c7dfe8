"""Joins several data sets into one, split by split, with their classes matched by name."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core.arrays import Array, digest
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.datasets.sources.box_sources import BoxSource, with_classes, with_keypoints
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.split_names import SPLITS
from launcher.dataflows.datasets.splits import DatasetSplits, ImageSource, Subset, numbered
from launcher.dataflows.examples import IGNORED, Objects
from launcher.dataflows.formats.images import Header
from launcher.dataflows.formats.masks import Annotation
from launcher.dataflows.formats.samples import Decoding
from launcher.dataflows.keypoints import Skeleton
from launcher.dataflows.masks import USUAL_IGNORE_LABEL, scan_masks

Parts = Mapping[int, Subset]  # one split of each data set that has it, by the set's place


class JoinedImages(ImageSource):
    """The images of several splits, end to end. Names after the first set's start with dataN/."""

    def __init__(self, parts: Parts) -> None:
        self._sources = {at: part.image_source for at, part in parts.items()}
        self._owners = np.repeat(list(parts), list(map(len, parts.values())))
        self._rows = np.concatenate([part.rows for part in parts.values()])
        self._checksums: dict[str, Array] = {}
        self.is_decoded = all(source.is_decoded for source in self._sources.values())

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def expected(self) -> Array | None:
        return self._checksums.get("expected")

    @expected.setter
    def expected(self, checksums: Any) -> None:
        self._pass_on("expected", checksums, lambda source: source.pixel_source)

    def _pass_on(self, name: str, checksums: Array, checker: Callable[[Any], Any]) -> None:
        """Give each source the checksums of its rows, since it is the one that reads them."""
        self._checksums[name] = checksums
        for at, source in self._sources.items():
            if (table := getattr(checker(source), name)) is None:
                table = np.zeros(len(source), np.uint64)
            table[self._rows[self._owners == at]] = checksums[self._owners == at]
            setattr(checker(source), name, table)

    def _find(self, row: int) -> tuple[Any, int]:
        return self._sources[self._owners[row]], int(self._rows[row])

    def image(self, row: int, decoding: Decoding) -> Array:
        source, own = self._find(row)
        pixels = source.image(own, decoding)
        is_alone = source.is_decoded and not self.is_decoded
        return decoding.picked(pixels, self.where(row)) if is_alone else pixels

    def header(self, row: int) -> Header:
        source, own = self._find(row)
        return source.header(own)

    def content(self, row: int) -> bytes | Array:
        source, own = self._find(row)
        return source.pixel_source.content(own)

    def encoded(self, row: int) -> bytes | None:
        source, own = self._find(row)
        return source.encoded(own)

    def name(self, row: int) -> str:
        (source, own), at = self._find(row), self._owners[row]
        return f"data{at + 1}/" * bool(at) + source.name(own)

    def where(self, row: int) -> str:
        source, own = self._find(row)
        return source.where(own)

    def fingerprint(self) -> str:
        return digest(*(source.fingerprint() for source in self._sources.values()), self._rows)

    def version(self) -> str | None:
        versions = [source.version() for source in self._sources.values()]
        return None if None in versions else "".join(map(str, versions))


class JoinedMasks(JoinedImages, AnnotatedSource):
    """Also their masks. `labels` has, for each set, the new label of each of its own."""

    def __init__(self, parts: Parts, labels: Mapping[int, Mapping[int, int]]) -> None:
        super().__init__(parts)
        self._labels, sources = labels, self._sources.values()
        self.holds_instances = all(source.holds_instances for source in sources)
        self.void = next((source.void for source in sources if source.void is not None), None)

    @property
    def expected_masks(self) -> Array | None:
        return self._checksums.get("expected_masks")

    @expected_masks.setter
    def expected_masks(self, checksums: Any) -> None:
        self._pass_on("expected_masks", checksums, lambda source: source)

    def annotation(self, row: int) -> Annotation:
        (source, own), labels = self._find(row), self._labels.get(self._owners[row])
        found = source.annotation(own)
        if not labels:
            return found
        values, places = np.unique(
            found.values if found.types is None else found.types, return_inverse=True
        )
        if odd := set(values.tolist()) - {*labels, IGNORED, USUAL_IGNORE_LABEL}:
            raise InputError(
                f"{self.mask_where(row)}: has the label {min(odd)}, which has no name to join it "
                "by. Add it to that data's list of classes."
            )
        classes = np.array([labels.get(value, value) for value in values.tolist()], np.int32)[
            places
        ]
        has_types = self.holds_instances and found.types is not None
        return found._replace(types=classes) if has_types else Annotation(classes)

    def mask_content(self, row: int) -> Sequence[bytes | Array]:
        source, own = self._find(row)
        return source.mask_content(own)

    def mask_where(self, row: int) -> str:
        source, own = self._find(row)
        return source.mask_where(own)

    def reading(self) -> str:
        sources: Any = self._sources.values()
        return digest(repr(self._labels), *(source.reading() for source in sources))


def join(sets: Mapping[Path, DatasetSplits], instances: bool) -> DatasetSplits:
    """Return the data sets as one, whose classes are in the order in which they first occur.

    `instances` tells whether masks are wanted as instances, and not as classes.
    """
    paths, parts = list(sets), list(sets.values())
    names = tuple(dict.fromkeys(name for data in parts for name in data.class_names))
    with_tests = tuple(dict.fromkeys(names + sum((data.test_only_classes for data in parts), ())))
    _require_alike(sets, "their task", lambda data: data.task)
    _require_alike(
        sets, "whether their classes have names", lambda data: "yes" if _is_named(data) else "no"
    )
    join_sources: Callable[[Parts], ImageSource]
    if isinstance(_source(parts[0]), BoxSource):
        parts = [with_classes(data, names) for data in parts]
        skeleton = Skeleton.union(_source(data).skeleton for data in parts)
        if all(_source(data).everything.keypoints is not None for data in parts):
            parts = [with_keypoints(data, skeleton.names) for data in parts]
        join_sources = lambda own: _joined_boxes(own, skeleton)  # noqa: E731
    elif isinstance(_source(parts[0]), AnnotatedSource):
        is_named = _is_named(parts[0])
        if instances or not is_named:
            _require_alike(sets, "their kind of mask", lambda data: _kind_of_mask(data, instances))
        labels = {at: _labels(data, names) for at, data in enumerate(parts) if is_named}
        for table in labels.values() if instances else ():
            table[0] = 0  # the background, by any name
        join_sources = lambda own: JoinedMasks(own, labels)  # noqa: E731
    else:
        if parts[0].task == "regression":
            _require_alike(sets, "their targets", lambda data: ", ".join(sorted(data.class_names)))
        parts, join_sources = [data.renumbered(with_tests) for data in parts], JoinedImages
    splits = {}
    for name in SPLITS:
        if own := {at: data.by_name[name] for at, data in enumerate(parts) if name in data.by_name}:
            width = len(with_tests if name == SPLITS[-1] else names)
            splits[name] = _joined_split(name, own, join_sources(own), width)
    for path, data in zip(paths, sets.values()):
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
    own, labels = data.class_names, {}
    if set(own) <= set(class_names) and own != tuple(class_names[: len(own)]):
        labels[0] = _labels(data, class_names)
        data = data.map(lambda split: Subset.whole(JoinedMasks({0: split}, labels), None))
    return dataclasses.replace(data, class_names=tuple(class_names))


def _source(data: DatasetSplits) -> Any:
    return next(iter(data.by_name.values())).image_source


def _is_named(data: DatasetSplits) -> bool:
    return data.class_names != numbered(len(data.class_names))


def _require_alike(
    sets: Mapping[Path, DatasetSplits], what: str, describe: Callable[[DatasetSplits], str]
) -> None:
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


def _labels(data: DatasetSplits, names: Sequence[str]) -> dict[int, int]:
    """Return the place in `names` of each label of some masks. White may stand for 1."""
    labels = dict(enumerate(map(names.index, data.class_names)))
    if len(labels) == 2:
        masks = scan_masks(list(data.by_name.values()))
        if {value for mask in masks for value in mask.values} == {0, USUAL_IGNORE_LABEL}:
            labels[USUAL_IGNORE_LABEL] = labels[1]
    return labels


def _joined_boxes(parts: Parts, skeleton: Skeleton) -> BoxSource:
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
