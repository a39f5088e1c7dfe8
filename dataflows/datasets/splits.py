"""What every dataset format returns: splits of indexed images, perhaps with labels."""

import abc
import dataclasses
import enum
import io
from collections.abc import Callable, Sequence
from typing import BinaryIO, Self

import numpy as np

from launcher.core.arrays import Array, digest, generator
from launcher.core.errors import InputError, listing
from launcher.dataflows.formats.images import Header, decode, read_header, reported
from launcher.dataflows.formats.samples import Decoding


class Purpose(enum.Enum):
    """Why data is opened. That decides what happens to data that has only one split."""

    TRAIN = "both splits; validation is held out if there is none"
    VALIDATE = "the validation split that TRAIN would give"
    EVAL_EXTERNAL = "the validation split, or everything if there is none"


class ImageSource(abc.ABC):
    """Gives images by row number."""

    is_decoded = False  # whether the pixels are at hand as arrays

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def image(self, row: int, decoding: Decoding) -> Array:
        """Return an image as [height, width, channels] uint8. If `is_decoded`, with all bands."""

    @abc.abstractmethod
    def header(self, row: int) -> Header: ...

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Return a digest that changes with the images, but not with where they are kept."""

    def version(self) -> str | None:
        """Return a digest that changes with every edit that `fingerprint` may miss.

        It is None if the next edit could go unnoticed.
        """
        return ""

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
    def encoded(self, row: int) -> bytes: ...

    def open(self, row: int) -> BinaryIO:
        """Return an image's file, for reading a part of it."""
        return io.BytesIO(self.encoded(row))

    def image(self, row: int, decoding: Decoding) -> Array:
        return decode(self.encoded(row), self.where(row), decoding)

    def header(self, row: int) -> Header:
        with reported(self.where(row)), self.open(row) as file:
            return read_header(file, self.where(row))


class ArraySource(ImageSource):
    """Images of one size in memory."""

    is_decoded = True

    def __init__(self, images: Array, names: Sequence[str] = ()) -> None:
        self.images, self._names = images, names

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
    """Some rows of an image source, with a label each if the data has labels."""

    image_source: ImageSource
    rows: Array
    labels: Array | None
    decoding: Decoding = dataclasses.field(default_factory=Decoding)
    groups: Array | None = None  # examples of one group, such as a patient, stay in one split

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

    def take(self, indices: Array) -> Self:
        """Return the examples at `indices`."""
        labels, groups = (
            None if column is None else column[indices] for column in (self.labels, self.groups)
        )
        return dataclasses.replace(self, rows=self.rows[indices], labels=labels, groups=groups)

    def fingerprint(self) -> str:
        return digest(
            self.image_source.fingerprint(), self.rows, "" if self.labels is None else self.labels
        )

    def cache_key(self) -> str | None:
        """Return a key for results made from these examples, or None if caching is not yet safe."""
        version = self.image_source.version()
        return None if version is None else digest(self.fingerprint(), version)


@dataclasses.dataclass(frozen=True)
class DatasetSplits:
    """A data set. A label is an index into `class_names`."""

    layout: str  # what was found, for the log
    train: Subset | None
    val: Subset | None
    class_names: tuple[str, ...] = ()

    @property
    def splits(self) -> list[Subset]:
        return [split for split in (self.train, self.val) if split is not None]

    def map(self, change: Callable[[Subset], Subset]) -> Self:
        """Return the data with `change` applied to each split."""
        train, val = (None if split is None else change(split) for split in (self.train, self.val))
        return dataclasses.replace(self, train=train, val=val)

    def relabelled(self, class_names: Sequence[str]) -> Self:
        """Return the same data with labels that index a model's `class_names`.

        If the data's classes are only numbers, its labels stay as they are.
        """
        indices = {name: index for index, name in enumerate(class_names)}
        used = sorted(
            {
                int(label)
                for split in self.splits
                if split.labels is not None
                for label in set(split.labels)
            }
        )
        if self.class_names == numbered(len(self.class_names)) and not any(
            name.isdigit() for name in class_names
        ):
            indices = {name: index for index, name in enumerate(numbered(len(class_names)))}
        if unknown := [
            self.class_names[label] for label in used if self.class_names[label] not in indices
        ]:
            raise InputError(
                f"The data has classes that the model does not know:{listing(unknown)}\n"
                f"The model's classes are:{listing(class_names, 10)}\nRename or remove them."
            )
        table = np.array([indices.get(name, -1) for name in self.class_names], np.int32)

        def relabel(split: Subset) -> Subset:
            if split.labels is None:
                return split
            return dataclasses.replace(split, labels=table[split.labels])

        return dataclasses.replace(self.map(relabel), class_names=tuple(class_names))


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
