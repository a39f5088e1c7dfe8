"""Reading Parquet files, and the images in one of their columns, in place."""

import contextlib
import functools
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core import limits, paths
from launcher.core.arrays import Array, digest
from launcher.core.errors import InputError
from launcher.core.object_cache import FULL_SHARE
from launcher.core.objects import OBJECTS, Fetch
from launcher.dataflows.cache import remembered
from launcher.dataflows.datasets.sources.file_index import stamp_of, version_of
from launcher.dataflows.datasets.splits import EncodedSource, evenly_spaced
from launcher.dataflows.datasets.walk import size_of
from launcher.dataflows.formats.images import UnreadableImage, skip_unreadable

_KEPT_BYTES = 1 << 28  # of row groups, in each process
_GROUPS_AT_ONCE = 8  # that are unpacked
_PIECE_BYTES = 4096  # that a piece of the cache may take beyond its content
_SAMPLED = 16


@contextlib.contextmanager
def opened(path: Path, metadata: Any = None) -> Iterator[Any]:
    """Yield a `pyarrow.parquet.ParquetFile`. Any fault inside the block names the file."""
    import pyarrow
    import pyarrow.parquet

    try:
        with (
            paths.open_ranges(path, is_index=metadata is None) as file,
            pyarrow.parquet.ParquetFile(file, metadata=metadata, pre_buffer=False) as parquet,
        ):
            yield parquet
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{path}: cannot be read as a Parquet file ({error}). Download it again."
        ) from error


def image_columns(parquet: Any) -> dict[str, str]:
    """Return the columns that hold files' bytes, each with the dotted path of those bytes."""
    leaves = (parquet.schema.column(index) for index in range(len(parquet.schema)))
    return {
        leaf.path.removesuffix(".bytes"): leaf.path
        for leaf in leaves
        if leaf.physical_type == "BYTE_ARRAY"
        and leaf.logical_type.type == "NONE"
        and leaf.path.removesuffix(".bytes") in parquet.schema_arrow.names
    }


def read_columns(path: Path, parquet: Any, columns: list[str]) -> list[dict[str, Any]]:
    """Return some columns as a record for each row, within the limit of a table's size."""
    size = sum(sum(sizes_of(parquet, column)) for column in columns)
    if size > limits.TABLE_BYTES or parquet.metadata.num_rows > limits.TABLE_ROWS:
        raise InputError(
            f"{path}: its labels are past the limit of {limits.TABLE_BYTES:,} bytes or "
            f"{limits.TABLE_ROWS:,} rows. Is it the right file?"
        )
    return parquet.read(columns, use_threads=False).to_pylist()


def sizes_of(parquet: Any, column: str) -> list[int]:
    """Return the uncompressed bytes that a column has in each row group."""
    paths = (parquet.schema.column(index).path for index in range(len(parquet.schema)))
    leaves = [index for index, path in enumerate(paths) if f"{path}.".startswith(f"{column}.")]
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    return [sum(group.column(leaf).total_uncompressed_size for leaf in leaves) for group in groups]


def read_records(path: Path) -> list[dict[str, Any]] | None:
    """Return a file as a record for each row, or None if it holds images itself."""
    with opened(path) as parquet:
        if image_columns(parquet):
            return None
        return read_columns(path, parquet, parquet.schema_arrow.names)


def class_names(parquet: Any, column: str) -> list[str]:
    """Return the names that Hugging Face's `datasets` stored for a column of labels, if any."""
    try:
        feature = json.loads(parquet.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        feature = feature[column][0] if isinstance(feature[column], list) else feature[column]
        return [str(name) for name in feature.get("feature", feature)["names"]]
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return []


class ParquetSource(EncodedSource):
    """An image is read with its row group, which is the least that Parquet can decompress.

    A small set on a disk stays in memory. Any other is unpacked into the cache of objects, an image
    a piece, so that a random order reads each row group once.

    Attributes:
        size: The bytes that the images and the columns beside them need in that cache.
        is_fast: Whether they fit, in memory or there. If not, each image costs a row group.
    """

    def __init__(self, files: Sequence[Path], column: str) -> None:
        self._files, self._column, self._metadata = files, column, []
        self._groups: list[tuple[int, int]] = []  # the file, and the row group in it
        counts, sizes = [], []
        for number, file in enumerate(files):
            with opened(file) as parquet:
                if column not in image_columns(parquet):
                    raise InputError(
                        f"{file}: lacks the column {column}, which {files[0].name} has."
                    )
                self._leaf = image_columns(parquet)[column]
                self._metadata.append(parquet.metadata)
                sizes += sizes_of(parquet, column)
                for group in range(parquet.num_row_groups):
                    self._groups.append((number, group))
                    counts.append(parquet.metadata.row_group(group).num_rows)
            if max(sizes, default=0) > limits.ROW_GROUP_BYTES or sum(counts) > limits.TABLE_ROWS:
                raise InputError(
                    f"{file}: is past the limit of {limits.ROW_GROUP_BYTES:,} bytes a row group or "
                    f"{limits.TABLE_ROWS:,} rows. Write it with a row_group_size of about 100."
                )
        self._starts, self._stamps = np.cumsum([0, *counts]), [stamp_of(str(x)) for x in files]
        self.size = max(sum(sizes), sum(map(size_of, files))) + _PIECE_BYTES * sum(counts)
        self._uses_cache = sum(sizes) > _KEPT_BYTES or paths.in_bucket(files[0])
        self.is_fast = not self._uses_cache or self.size <= FULL_SHARE * OBJECTS.cache.limit
        self._locks = [threading.Lock() for _ in range(_GROUPS_AT_ONCE)]
        kept = 0 if self._uses_cache else len(sizes)
        kept = kept if self.is_fast else max(_KEPT_BYTES // max([1, *sizes]), 1)
        self._group = functools.lru_cache(kept)(self._read_group)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, row: int) -> bytes:
        content = OBJECTS.cache.get(self._key(row)) if self._uses_cache else None
        if not (content := self._unpack(row) if content is None else content):
            raise UnreadableImage(self.where(row), "the file holds only its path")
        return content

    def fetches(self, row: int) -> Sequence[Fetch]:
        def fetch() -> None:
            with self._locks[self._group_of(row) % _GROUPS_AT_ONCE]:
                if not OBJECTS.cache.renew(self._key(row)):
                    self._unpack(row)

        if not self._uses_cache or OBJECTS.cache.renew(self._key(row)):
            return ()
        return [Fetch(self.size // len(self), fetch)]

    def name(self, row: int) -> str:
        group = self._group_of(row)
        file, inner = self._groups[group]
        return f"{self._files[file].name}#{row - self._starts[group - inner]}"

    def where(self, row: int) -> str:
        return f"{self._files[self._groups[self._group_of(row)][0]].parent}/{self.name(row)}"

    def fingerprint(self) -> str:
        return self._fingerprint

    def version(self) -> str | None:
        return version_of(map(str, self._files))

    @functools.cached_property
    def _fingerprint(self) -> str:
        def make() -> dict[str, Array]:
            sizes = np.array([file.stat().st_size for file in self._files])
            sample = skip_unreadable(self.read, self.fetched(evenly_spaced(len(self), _SAMPLED)))
            return {"text": np.array(digest(self._column, sizes, self._starts, *sample))}

        key = f"{self._column} {self.version()}" if paths.in_bucket(self._files[0]) else None
        return str(remembered("fingerprints", key, make)["text"])

    def _key(self, row: int) -> str:
        group = self._group_of(row)
        file, inner = self._groups[group]
        place = f"{self._leaf} {inner} {row - self._starts[group]}"
        return f"{self._files[file].absolute()} {self._stamps[file]} {place}"

    def _unpack(self, row: int) -> bytes:
        """Return an image from its row group. The cache gets it and, if all fit, its neighbours."""
        group = self._group_of(row)
        cells, first = self._group(group), int(self._starts[group])
        kept = range(first, first + len(cells)) if self.is_fast else [row]
        for each in kept if self._uses_cache else ():
            OBJECTS.cache.put(self._key(each), cells[each - first].as_py() or b"")
        return cells[row - first].as_py() or b""

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, side="right")) - 1

    def _read_group(self, group: int) -> Any:
        file, inner = self._groups[group]
        with opened(self._files[file], self._metadata[file]) as parquet:
            table = parquet.read_row_group(inner, [self._leaf], use_threads=False)
            return table.flatten().column(0)
