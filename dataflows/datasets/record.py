"""A run's list of its examples: making it, holding the data to it, and taking in changes.

The first start reads every example once, for its checksum, unless a bucket lists that. A later
start compares the names, the sizes and the targets, and each file is checked when it is loaded.
"""

import dataclasses
import functools
import io
import itertools
import json
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from launcher.config.schema import DatasetSettings
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.objects import OBJECTS
from launcher.dataflows.datasets import checksums
from launcher.dataflows.datasets.sides import (
    SPLITTING_KEYS,
    TESTS,
    TRAINS,
    UNUSED,
    VALIDATES,
    divide,
)
from launcher.dataflows.datasets.sources.box_sources import BoxSource, with_classes
from launcher.dataflows.datasets.sources.conversions import PaintedObjects, with_painted_classes
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.split_names import SPLITS, TRAIN
from launcher.dataflows.datasets.splits import (
    ArraySource,
    DatasetSplits,
    Subset,
    checksum,
    evenly_spaced,
)
from launcher.dataflows.datasets.walk import normalize_nfc
from launcher.dataflows.formats.arrays import read_npz

_SAMPLED, _SAMPLED_BYTES = 64, 1 << 23  # of each split, which a resume reads before it starts
_MOST_NAMED = 8


class Entries(NamedTuple):
    """The examples of one published split, in its order."""

    names: Array  # as `checksums.names` returns them
    sizes: Array
    images: Array  # checksums
    targets: Array  # checksums
    sides: Array
    rows: Array  # in their source, for `Subset.first_rows`

    def name_list(self) -> list[str]:
        return _name_list(self.names)


@dataclasses.dataclass(frozen=True)
class DataRecord:
    """What a run knows about its data.

    Attributes:
        entries: The examples, by published split.
        former: Rows of a checksum and a side, for the examples that have left that side.
        keys: The values of `SPLITTING_KEYS` that gave the sides.
        classes: The class names, and those that only the test split has.
        fingerprints: For `Subset.first_fingerprint`, by side.
        note: Where validation comes from, for the log.
        by_md5: Whether the images' checksums are those that a bucket's listing gives.
        scans: The `Objects.scans` of the start that wrote it. The digest leaves them out.
    """

    entries: Mapping[str, Entries]
    former: Array
    keys: dict[str, Any]
    classes: list[list[str]]
    fingerprints: list[str]
    note: str
    by_md5: bool = False
    scans: dict[str, dict[str, Array]] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def read(cls, content: bytes, digest: str) -> Self | None:
        """Return the record in a file, or None if it is damaged or does not have this digest."""
        try:
            arrays = read_npz(io.BytesIO(content))
            entries = {
                name: Entries(*(arrays[f"{name}.{field}"] for field in Entries._fields))
                for name in SPLITS
                if f"{name}.names" in arrays
            }
            record = cls(entries, arrays["former"], **json.loads(arrays["about"].tobytes()))
            for name in (name for name in arrays if "/" in name):
                scan, _, part = name.rpartition("/")
                record.scans.setdefault(scan, {})[part] = arrays[name]
        except (InputError, KeyError, TypeError, ValueError):
            return None
        return record if record.digest == digest else None

    def to_bytes(self) -> bytes:
        """Return the record as an .npz file, with what has been scanned in buckets so far."""
        file, found = io.BytesIO(), OBJECTS.scans.items() if OBJECTS.in_use else ()
        scans = {f"{scan}/{part}": array for scan, parts in found for part, array in parts.items()}
        np.savez_compressed(file, **self._arrays(), **scans)  # type: ignore[arg-type]
        return file.getvalue()

    @functools.cached_property
    def digest(self) -> str:
        """Names this content."""
        return f"{checksum(*self._arrays().values()):016x}"

    @property
    def holds_out(self) -> bool:
        """Whether validation is taken out of the published training split."""
        return TRAIN in self.entries and VALIDATES in self.entries[TRAIN].sides

    def has(self, side: int) -> bool:
        """Return whether any example is on a side."""
        return any(side in each.sides for each in self.entries.values())

    def images_on(self, side: int) -> Array:
        """Return the checksums of all images that are on a side, or ever were."""
        present = (each.images[each.sides == side] for each in self.entries.values())
        return np.concatenate([*present, self.former[self.former[:, 1] == side, 0]])

    def _arrays(self) -> dict[str, Array]:
        about = {key: getattr(self, key) for key in ("keys", "classes", "fingerprints", "note")}
        about |= {"by_md5": True} if self.by_md5 else {}
        arrays = {
            f"{name}.{field}": array
            for name, each in self.entries.items()
            for field, array in each._asdict().items()
        }
        text = np.frombuffer(json.dumps(about).encode(), np.uint8)
        return arrays | {"former": self.former, "about": text}


class Selection(NamedTuple):
    """Some examples of one published split, with their entries in the record."""

    split: Subset
    entries: Entries
    indices: Array  # of the entries
    by_md5: bool

    def take(self, which: Array) -> "Selection":
        return self._replace(split=self.split.take(which), indices=self.indices[which])

    def edited(self, data: DatasetSplits) -> list[str]:
        """Read the examples, and return the files that differ from the record."""
        images = checksums.of_images(self.split, self.by_md5) != self.entries.images[self.indices]
        targets = checksums.of_targets(self.split, data) != self.entries.targets[self.indices]
        return _files(self.split, images, targets)

    def seems_unchanged(self, data: DatasetSplits) -> bool:
        """Compare all that is known without reading a file, and a sample of the files."""
        split, entries, source = self.split, self.entries, self.split.image_source
        sizes = checksums.sizes(split)
        if not np.array_equal(sizes, entries.sizes[self.indices]):
            return False
        listed = self._listed()
        if ((listed != 0) & (listed != entries.images[self.indices])).any():
            return False
        if isinstance(source, ArraySource):
            return not self.edited(data)
        is_in_memory = isinstance(source, PaintedObjects) or not isinstance(source, AnnotatedSource)
        if is_in_memory and not np.array_equal(
            checksums.of_targets(split, data), entries.targets[self.indices]
        ):
            return False
        count = min(_SAMPLED, _SAMPLED_BYTES // max(int(sizes.mean()), 1) + 1)
        return not self.take(np.array(evenly_spaced(len(split), count))).edited(data)

    def share_of_same_images(self) -> float:
        """Return the share of a sample whose images are the recorded ones."""
        sample = self.take(np.array(evenly_spaced(len(self.split), _SAMPLED)))
        found = checksums.of_images(sample.split, self.by_md5)
        return float((found == self.entries.images[sample.indices]).mean())

    def verified(self) -> Subset:
        """Return the examples, of which each is from now on checked whenever it is loaded."""
        source, rows = self.split.image_source, self.split.rows
        images, targets = self.entries.images[self.indices], self.entries.targets[self.indices]
        unlisted = np.where(self._listed() == images, 0, images)  # The store checks the others.
        source.pixel_source.expected = _with(
            source.pixel_source.expected, len(source), rows, unlisted
        )
        if isinstance(source, AnnotatedSource):
            source.expected_masks = _with(source.expected_masks, len(source), rows, targets)
        return dataclasses.replace(self.split, contents=str(checksum(images, targets)))

    def _listed(self) -> Array:
        source, rows = self.split.image_source.pixel_source, self.split.rows
        return source.listed_checksums(rows) if self.by_md5 else np.zeros(len(rows), np.uint64)


class Found(NamedTuple):
    """The examples of a record that the data has.

    Attributes:
        selections: Those of each side that has any.
        missing: The names of the others, for each side.
        new: The number of examples in the data that the record lacks.
    """

    selections: dict[int, Selection]
    missing: dict[int, list[str]]
    new: int


def find(record: DataRecord, data: DatasetSplits, sides: Collection[int]) -> Found:
    """Look up the recorded examples of some sides by their names."""
    selections, missing, new = {}, {side: list[str]() for side in sides}, 0
    for name in SPLITS:
        split, entries = data.by_name.get(name), record.entries.get(name)
        if entries is None:
            new += len(split or ())
            continue
        places = _places(entries, split)
        new += len(split or ()) - int((places >= 0).sum())
        for side in sides:
            is_on_side = entries.sides == side
            if len(lost := np.flatnonzero(is_on_side & (places < 0))):
                known = entries.name_list()
                missing[side] += [known[index] for index in lost.tolist()]
            if split and len(indices := np.flatnonzero(is_on_side & (places >= 0))):
                taken = dataclasses.replace(
                    split.take(places[indices]),
                    first_fingerprint=record.fingerprints[side],
                    first_rows=entries.rows[indices],
                )
                selections[side] = Selection(taken, entries, indices, record.by_md5)
    return Found(selections, missing, new)


def with_recorded_classes(data: DatasetSplits, record: DataRecord) -> DatasetSplits:
    """Number the classes as the record does. New classes come after its own."""
    known, test_only = map(tuple, record.classes)
    present = data.class_names + data.test_only_classes
    source = next(iter(data.by_name.values())).image_source
    if known + test_only == present or not known:
        return data
    names = tuple(dict.fromkeys(known + test_only + present))
    if isinstance(source, AnnotatedSource):
        return with_painted_classes(data, names)
    if isinstance(source, BoxSource):
        return with_classes(data, names)
    return data if data.task == "regression" else data.renumbered(names)


def splitting_keys(dataset: DatasetSettings) -> dict[str, Any]:
    return {key: getattr(dataset, key) for key in SPLITTING_KEYS}


def make(
    data: DatasetSplits, dataset: DatasetSettings, before: DataRecord | None
) -> tuple[DataRecord, list[str]]:
    """Read all of the data, and return its record and how it differs from the one `before`.

    Raises:
        InputError: Other keys for the split would validate on examples that the run trained on.
    """
    splits, keys = data.by_name, splitting_keys(dataset)
    by_md5 = before.by_md5 if before else checksums.are_listed(splits.values())
    images = {name: checksums.of_images(split, by_md5) for name, split in splits.items()}
    kept = _kept_sides(before, splits, images) if before else None
    sides, note = divide(data, dataset, images, kept if before and before.keys == keys else None)
    if kept and any(
        (np.isin(sides[n], (VALIDATES, TESTS)) & (kept[n] == TRAINS)).any() for n in sides
    ):
        assert before
        changed = ", ".join(f"dataset.{key}" for key in keys if keys[key] != before.keys.get(key))
        raise InputError(
            f"{changed}: with this change, the run would be scored on examples that it has trained "
            "on. Undo it, or start a new run."
        )
    entries = {
        name: Entries(
            *(checksums.names(split), checksums.sizes(split), images[name]),
            *(checksums.of_targets(split, data), sides[name], split.rows.astype(np.int64)),
        )
        for name, split in splits.items()
    }
    fingerprints = [""] * len(SPLITS)
    for side in range(len(SPLITS)):
        for name in (name for name in splits if side in sides[name]):
            fingerprints[side] = (
                _carried_over(before, entries[name], side)
                if before
                else splits[name].image_source.fingerprint()
            )
    classes = [list(data.class_names), list(data.test_only_classes)]
    record = DataRecord(
        entries, _former(before, entries), keys, classes, fingerprints, note, by_md5
    )
    return record, _differences(before, record, data) if before else []


def named(what: str, files: Collection[str]) -> list[str]:
    """Return a line that counts some files and names the first few, or no line for no files."""
    first = [file for file, _ in zip(files, range(_MOST_NAMED))]
    more = ", ..." * (len(files) > len(first))
    return [f"{what} ({len(files):,}): {', '.join(first)}{more}"] if files else []


def _name_list(names: Array) -> list[str]:
    return normalize_nfc(os.fsdecode(names.tobytes())).split("\0")[:-1]


def _places(entries: Entries, split: Subset | None) -> Array:
    """Return the index in `split` of each entry, or -1. Examples of one name count in turn."""
    if split is None:
        return np.full(len(entries.sides), -1)
    if np.array_equal(names := checksums.names(split), entries.names):
        return np.arange(len(split))
    indices = dict(zip(_numbered(_name_list(names)), range(len(split))))
    return np.array([indices.get(name, -1) for name in _numbered(entries.name_list())])


def _numbered(names: list[str]) -> Iterable[object]:
    counts: dict[str, int] = {}
    for name in names:
        counts[name] = count = counts.get(name, 0) + 1
        yield name if count == 1 else (name, count)


def _with(table: Array | None, size: int, rows: Array, values: Array) -> Array:
    table = np.zeros(size, np.uint64) if table is None else table
    table[rows] = values
    return table


def _files(split: Subset, images: Array, targets: Array) -> list[str]:
    """Return the files of the examples whose images or targets are marked."""
    source = split.image_source
    of_target = source.mask_where if isinstance(source, AnnotatedSource) else None
    return [*map(source.where, split.rows[images].tolist())] + [
        of_target(row) if of_target else f"the target of {source.where(row)}"
        for row in split.rows[targets].tolist()
    ]


def _kept_sides(
    before: DataRecord, splits: Mapping[str, Subset], images: Mapping[str, Array]
) -> dict[str, Array]:
    """Return the side that each example has had, or -1. A renamed file keeps it by its content."""
    kept = {}
    for name, split in splits.items():
        kept[name] = sides = np.full(len(split), -1, np.int8)
        is_same = np.zeros(len(split), bool)
        if entries := before.entries.get(name):
            places = _places(entries, split)
            there = (places >= 0) & (entries.sides != UNUSED)
            sides[places[there]] = entries.sides[there]
            is_same[places[there]] = images[name][places[there]] == entries.images[there]
        for side in reversed(range(len(SPLITS))):
            is_known = np.isin(images[name], before.images_on(side))
            sides[is_known & ~is_same & (images[name] != checksums.UNREADABLE)] = side
    return kept


def _carried_over(before: DataRecord, entries: Entries, side: int) -> str:
    """Return a side's fingerprint. If its examples are as before, it and their rows stay."""
    now = entries.sides == side
    contents = checksum(entries.images[now], entries.targets[now])
    for old in before.entries.values():
        then = old.sides == side
        if checksum(old.images[then], old.targets[then]) == contents:
            entries.rows[now] = old.rows[then]
            return before.fingerprints[side]
    return str(contents)


def _former(before: DataRecord | None, entries: Mapping[str, Entries]) -> Array:
    rows = [np.zeros((0, 2), np.uint64)]
    for side in range(len(SPLITS)) if before else ():
        assert before
        present = np.concatenate([each.images[each.sides == side] for each in entries.values()])
        gone = np.setdiff1d(before.images_on(side), present)
        rows.append(np.column_stack([gone, np.full_like(gone, side)]))
    return np.concatenate(rows)


def _differences(before: DataRecord, record: DataRecord, data: DatasetSplits) -> list[str]:
    edited, missing, new, moved = (list[str]() for _ in range(4))
    for name, old in before.entries.items():
        places = _places(old, split := data.by_name.get(name))
        missing += itertools.compress(old.name_list(), (places < 0) & (old.sides != UNUSED))
        if split:
            now, there = record.entries[name], (places >= 0) & (old.sides != UNUSED)
            images = now.images[places[there]] != old.images[there]
            targets = now.targets[places[there]] != old.targets[there]
            edited += _files(split.take(places[there]), images, targets)
    for name, now in record.entries.items():
        is_new = np.ones(len(now.sides), bool)
        if name in before.entries:
            places = _places(before.entries[name], data.by_name[name])
            is_new[places[places >= 0]] = False
        new += itertools.compress(now.name_list(), is_new)
        moved += itertools.compress(now.name_list(), is_new & (now.sides == UNUSED))
    for line in named(
        "New files that are left out, as they have a copy or their group on another side", moved
    ):
        log.info("%s", line)
    return named("edited files", edited) + named("missing files", missing) + named("new files", new)
