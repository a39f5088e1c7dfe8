"""What every dataset format returns: splits of indexed images, perhaps with labels."""

import abc
import dataclasses
import enum
import hashlib
import io
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import numpy as np
import xxhash

from launcher.config.schema import Task
from launcher.core.arrays import Array, digest, generator
from launcher.core.errors import InputError, listing
from launcher.core.objects import Fetch, as_requests
from launcher.dataflows.cache import is_slow_to_read, remembered
from launcher.dataflows.datasets import wnids
from launcher.dataflows.fetching import fetched_ahead
from launcher.dataflows.formats.images import Header, UnreadableImage, decode, read_header, reported
from launcher.dataflows.formats.samples import Decoding

if TYPE_CHECKING:
    from launcher.dataflows.datasets.record import DataRecord


class Purpose(enum.Enum):
    """Why data is opened. That decides what happens to data that has only one split."""

    TRAIN = "both splits; validation is held out if there is none"
    VALIDATE = "the validation split that TRAIN would give"
    EVAL_EXTERNAL = "the validation split, or everything if there is none"
    EVAL_TRAIN = "the training split that TRAIN would give, in the place of validation"
    TEST = "the test split, in the place of validation"


class EditedFile(InputError):
    """An image or a mask is not the one that the run has recorded."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"{where}: has changed since the run recorded it. Restore it, or resume with "
            "--allow-changes, which names and accepts all edits."
        )


def checksum(*parts: bytes | Array) -> int:
    """Return a checksum of some content. It is at least 2, which leaves 0 and 1 for marks."""
    state = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(repr(part.shape).encode())
        state.update(part if isinstance(part, bytes) else part.tobytes())
    return max(state.intdigest(), 2)


def md5_checksum(content: bytes | Array) -> int:
    """Return the checksum of a file's MD5, which a bucket's listing tells without a download."""
    if not isinstance(content, bytes):
        return checksum(content)
    return checksum(hashlib.md5(content, usedforsecurity=False).hexdigest().encode())


def verify(expected: Array | None, row: int, where: Callable[[int], str], *parts: Any) -> None:
    """Raise `EditedFile` unless `parts` have the row's checksum. A row with 0 has none."""
    if expected is None or not (wanted := int(expected[row])) or checksum(*parts) == wanted:
        return
    if len(parts) != 1 or md5_checksum(*parts) != wanted:
        raise EditedFile(where(row))


class ImageSource(abc.ABC):
    """Gives images by row number."""

    expected: Array | None = None  # the checksum that a run has recorded for each row's `content`
    is_decoded = False  # whether the pixels are at hand as arrays
    scale: Decoding | None = None  # how such arrays were brought to uint8
    # What a format says about its masks
    holds_instances = False  # plain mask files may hold classes or instances
    void: int | None = None  # a value that is no instance

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def image(self, row: int, decoding: Decoding) -> Array:
        """Return an image as [height, width, channels] uint8. If `is_decoded`, with all bands."""

    @abc.abstractmethod
    def header(self, row: int) -> Header: ...

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Return a quick digest of the names and a sample, which does not depend on their place."""

    @property
    def pixel_source(self) -> "ImageSource":
        """The source of the images alone, without masks or boxes."""
        return self

    def content(self, row: int) -> bytes | Array:
        """Return an image as it is stored, without checking it against `expected`."""
        return self.image(row, Decoding())

    def version(self) -> str | None:
        """Return a digest that changes with every edit that `fingerprint` may miss.

        Returns None if a file was written so recently that another edit could keep its timestamp.
        """
        return ""

    def file_sizes(self, rows: Array) -> Array:
        """Return the size of each row's file, or 0 if it has no file of its own."""
        return np.zeros(len(rows), int)

    def listed_checksums(self, rows: Array) -> Array:
        """Return each row's `md5_checksum` where it is known without reading it, and else 0."""
        return np.zeros(len(rows), np.uint64)

    def fetches(self, row: int) -> Sequence[Fetch]:
        """Return the work after which a row, with its masks, is quick to read."""
        return ()

    def fetched(self, rows: Iterable[int]) -> Iterator[int]:
        """Yield each row once it is quick to read."""
        return fetched_ahead(rows, self.fetches)

    def headers(self, rows: Sequence[int]) -> list[Header | None]:
        """Return the header of each row, or None for an unreadable one."""

        def fields(row: int) -> tuple:
            try:
                return self.header(row)
            except UnreadableImage:
                return (0,) * len(Header._fields)

        version = self.version() if len(rows) and is_slow_to_read() else None
        key = version and digest(version, self.fingerprint(), np.array(rows))
        found = remembered("headers", key, lambda: {"all": np.array([*as_requests(fields, rows)])})
        return [Header(*own) if any(own) else None for own in found["all"].tolist()]

    def name(self, row: int) -> str:
        """Return the file's path within the data, or the row number."""
        return str(row)

    def where(self, row: int) -> str:
        """Return where a user finds the image."""
        return f"image {row}"

    def encoded(self, row: int) -> bytes | None:
        """Return the bytes of the image's file, or None if it has no file."""
        return None


class EncodedSource(ImageSource):
    """Images that are the bytes of a file each."""

    @abc.abstractmethod
    def read(self, row: int) -> bytes:
        """Return the bytes of the image's file, without checking them against `expected`."""

    def content(self, row: int) -> bytes | Array:
        return self.content_of(row, self.read(row))

    def content_of(self, row: int, file: bytes) -> bytes | Array:
        """Return the part of a row's file that its checksum covers."""
        return file

    def encoded(self, row: int) -> bytes:
        file = self.read(row)
        if self.expected is not None:
            verify(self.expected, row, self.where, self.content_of(row, file))
        return file

    def open(self, row: int) -> BinaryIO:
        """Return an image's file, for reading a part of it."""
        return io.BytesIO(self.encoded(row))

    def image(self, row: int, decoding: Decoding) -> Array:
        return decode(self.encoded(row), self.where(row), decoding)

    def header(self, row: int) -> Header:
        with reported(self.where(row)), self.open(row) as file:
            return read_header(file, self.where(row))


class SourceWithTargets(ImageSource):
    """Adds masks or objects to the images of another source."""

    images: ImageSource

    def __len__(self) -> int:
        return len(self.images)

    @property
    def pixel_source(self) -> ImageSource:
        return self.images.pixel_source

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

    def fetches(self, row: int) -> Sequence[Fetch]:
        return self.images.fetches(row)

    def version(self) -> str | None:
        return self.images.version()


class ArraySource(ImageSource):
    """Images of one size in memory."""

    is_decoded = True

    def __init__(
        self, images: Array, names: Sequence[str] = (), scale: Decoding | None = None
    ) -> None:
        self.images, self._names, self.scale = images, names, scale or Decoding()

    def __len__(self) -> int:
        return len(self.images)

    def image(self, row: int, decoding: Decoding) -> Array:
        return self.images[row]

    def header(self, row: int) -> Header:
        _, height, width, channels = self.images.shape
        return Header(height, width, channels, False)

    def fingerprint(self) -> str:
        return digest(self.images)

    def name(self, row: int) -> str:
        return self._names[row] if self._names else str(row)


@dataclasses.dataclass(frozen=True)
class Subset:
    """Some rows of an image source, with a label or a row of targets each if the data has them."""

    image_source: ImageSource
    rows: Array
    labels: Array | None
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    groups: Array | None = None  # examples of one group, such as a patient, stay in one split
    folds: Array | None = None  # the number of the fold that the data puts each example in
    # From a run's record: what the source's fingerprint and these rows were when it was made, so
    # that files which came later change no fingerprint; and a digest of the checksums.
    first_fingerprint: str = ""
    first_rows: Array | None = None
    contents: str = ""

    @classmethod
    def whole(cls, image_source: ImageSource, labels: Array | None) -> Self:
        """Return all rows of `image_source`."""
        return cls(
            image_source,
            np.arange(len(image_source)),
            None if labels is None else labels.astype(np.int32),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def image(self, index: int) -> Array:
        source = self.image_source
        pixels = source.image(int(self.rows[index]), self.decoding)
        return self.decoding.picked(pixels, "the data") if source.is_decoded else pixels

    def name(self, index: int) -> str:
        return self.image_source.name(int(self.rows[index]))

    def fetches(self, index: int) -> Sequence[Fetch]:
        return self.image_source.fetches(int(self.rows[index]))

    def take(self, indices: Array) -> Self:
        """Return the examples at `indices`."""
        columns = {
            name: getattr(self, name) for name in ("labels", "groups", "folds", "first_rows")
        }
        taken: dict[str, Any] = {
            name: column[indices] for name, column in columns.items() if column is not None
        }
        return dataclasses.replace(self, rows=self.rows[indices], **taken)

    def fingerprint(self) -> str:
        return digest(
            self.first_fingerprint or self.image_source.fingerprint(),
            self.rows if self.first_rows is None else self.first_rows,
            "" if self.labels is None else self.labels,
        )

    def cache_key(self) -> str | None:
        """Return a key for results made from these examples, or None if caching is not yet safe."""
        version = self.image_source.version()
        return None if version is None else digest(self.fingerprint(), self.contents, version)


@dataclasses.dataclass(frozen=True)
class DatasetSplits:
    """A data set.

    Attributes:
        layout: What was found, for the log.
        split_note: Where the validation split comes from, for the log.
        train: The training split.
        val: The validation split. It is `test` itself under dataset.watch_test.
        class_names: What a label indexes or, with several targets, what each column is.
        test: The test split.
        test_only_classes: The classes that only `test` has. Its labels count on through them.
        task: single-label gives int32 indices, multi-label uint8 rows of 0 and 1, and regression
            float32 rows.
        format: The value of `dataset.format` that reads it.
        unused: The files and folders beside the data that are not read, each with the reason.
        grouped_by: What the splits' `groups` stand for, for the log.
        record: The list of examples that a run on this data keeps.
        changes: How the data differs from the list that the run had, a line for each kind.
    """

    layout: str
    train: Subset | None
    val: Subset | None
    class_names: tuple[str, ...] = ()
    test: Subset | None = None
    test_only_classes: tuple[str, ...] = ()
    task: Task = "single-label"
    format: str = ""
    split_note: str = ""
    unused: Mapping[str, str] = dataclasses.field(default_factory=dict)
    grouped_by: str = ""
    record: "DataRecord | None" = None
    changes: tuple[str, ...] = ()

    @classmethod
    def of(cls, layout: str, splits: Mapping[str, Subset], class_names: Sequence[str] = ()) -> Self:
        """Return the data with the splits that are called train, val and test, unless empty."""
        train, val, test = (splits.get(name) or None for name in ("train", "val", "test"))
        return cls(layout, train, val, tuple(class_names), test)

    @property
    def description(self) -> str:
        return ", ".join(filter(None, (self.layout, self.split_note)))

    @property
    def splits(self) -> list[Subset]:
        """The training and the validation split, as far as there are any."""
        return [split for split in (self.train, self.val) if split is not None]

    @property
    def validates_on_test(self) -> bool:
        """Whether the test split stands in for validation. Its scores may decide nothing."""
        return self.val is not None and self.val is self.test

    @property
    def by_name(self) -> dict[str, Subset]:
        """All splits. A test split that serves as validation is listed as that alone."""
        test = None if self.test is self.val else self.test
        found = {"train": self.train, "val": self.val, "test": test}
        return {name: split for name, split in found.items() if split is not None}

    def map(self, change: Callable[[Subset], Subset]) -> Self:
        """Return the data with `change` applied to each split."""
        changed = {name: change(split) for name, split in self.by_name.items()}
        test = changed.get("val" if self.test is self.val else "test")
        return dataclasses.replace(
            self, train=changed.get("train"), val=changed.get("val"), test=test
        )

    def with_validation(self) -> Self:
        """Return the data with its test split as validation too, if it has no other."""
        if self.val is not None or self.test is None:
            return self
        names = self.class_names + self.test_only_classes
        return dataclasses.replace(self, val=self.test, class_names=names, test_only_classes=())

    def relabelled(self, class_names: Sequence[str]) -> Self:
        """Return the same data with labels that index a model's `class_names`.

        If the data's classes are only numbers, its labels stay as they are.
        """
        own = self.class_names + self.test_only_classes
        as_data_has = wnids.from_english(class_names) if own == wnids.all_wnids() else class_names
        indices = {name: index for index, name in enumerate(as_data_has)}
        if self.task == "regression" and set(own) != set(class_names):
            fits = len(own) == len(class_names)
            return dataclasses.replace(self, class_names=tuple(class_names) if fits else own)
        if own == numbered(len(own)):
            numbers = {name: index for name, index in indices.items() if name.isdecimal()}
            indices = {name.lstrip("0") or "0": index for name, index in numbers.items()} | indices
            if not numbers:
                indices = {name: index for index, name in enumerate(numbered(len(class_names)))}
        columns = [split.labels for split in self.by_name.values() if split.labels is not None]
        is_single = self.task == "single-label"
        used = {
            int(label)
            for labels in columns
            for label in (np.unique(labels) if is_single else np.flatnonzero(labels.any(0)))
        }
        check_known([own[label] for label in sorted(used)], indices, class_names)
        return self.renumbered(class_names, indices)

    def renumbered(
        self, class_names: Sequence[str], indices: Mapping[str, int] | None = None
    ) -> Self:
        """Return the data with other classes. `indices` has their places by name."""
        indices = indices or {name: index for index, name in enumerate(class_names)}
        own = self.class_names + self.test_only_classes
        table = np.array([indices.get(name, -1) for name in own], np.int32)

        def relabel(split: Subset) -> Subset:
            if split.labels is None:
                return split
            if self.task == "single-label":
                return dataclasses.replace(split, labels=table[split.labels])
            rows = np.zeros((len(split), len(class_names)), split.labels.dtype)
            known = np.flatnonzero(table[: split.labels.shape[1]] >= 0)
            rows[:, table[known]] = split.labels[:, known]
            return dataclasses.replace(split, labels=rows)

        return dataclasses.replace(
            self.map(relabel), class_names=tuple(class_names), test_only_classes=()
        )


def check_known(used: Sequence[str], known: Container[str], class_names: Sequence[str]) -> None:
    """Raise `InputError` if the data uses a name that the model of `class_names` does not know."""
    if unknown := [name for name in used if name not in known]:
        raise InputError(
            f"The data has classes that the model does not know:{listing(unknown)}\n"
            f"The model's classes are:{listing(class_names, 10)}\nRename or remove them."
        )


def numbered(count: int) -> tuple[str, ...]:
    """Return the names 0, 1, 2 and so on, for classes that have none."""
    return tuple(map(str, range(count)))


def hold_out(count: int, fraction: float, labels: Array | None = None) -> tuple[Array, Array]:
    """Return training and validation indices, stratified by `labels`, whatever the seed."""
    held = min(max(round(count * fraction), 1), count - 1) if fraction else 0
    order = generator("hold out").permutation(count)
    if labels is not None:
        order = order[np.argsort(labels[order], kind="stable")]
    is_held = np.zeros(count, bool)
    is_held[order[((np.arange(held) + 0.5) * count / max(held, 1)).astype(int)]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def limited(count: int, limit: int | None) -> Array:
    """Return at most `limit` indices from the whole range, as data is often sorted by class."""
    return (
        np.sort(generator("limit").permutation(count)[:limit])
        if limit and limit < count
        else np.arange(count)
    )


def evenly_spaced(count: int, most: int) -> list[int]:
    """Return at most `most` indices below `count`, spread evenly."""
    return np.linspace(0, count - 1, min(count, most)).astype(int).tolist()
