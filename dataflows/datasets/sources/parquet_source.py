"""Reading Parquet files, and the images in one of their columns, in place."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core import limits
from launcher.core.arrays import digest
from launcher.core.errors import InputError
from launcher.dataflows.datasets.sources.file_index import version_of
from launcher.dataflows.datasets.splits import EncodedSource, evenly_spaced
from launcher.dataflows.formats.images import UnreadableImage, skip_unreadable

KEPT_BYTES = 1 << 30  # of row groups, in each process

_SAMPLED = 16


@contextlib.contextmanager
def opened(path: Path, metadata: Any = None) -> Iterator[Any]:
    """Yield a `pyarrow.parquet.ParquetFile`. Any fault inside the block names the file."""
    import pyarrow
    import pyarrow.parquet

    try:
        with (
            path.open("rb") as file,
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

    The row groups that were used last stay in memory.

    Attributes:
        size: The uncompressed bytes of all images.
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
        self._starts, self.size = np.cumsum([0, *counts]), sum(sizes)
        kept = max(KEPT_BYTES // max([1, *sizes]), 1)
        self._group = functools.lru_cache(kept)(self._read_group)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, row: int) -> bytes:
        group = self._group_of(row)
        content = self._group(group)[row - int(self._starts[group])].as_py()
        if not content:
            raise UnreadableImage(self.where(row), "the file holds only its path")
        return content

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
        sizes = np.array([file.stat().st_size for file in self._files])
        sample = skip_unreadable(self.read, evenly_spaced(len(self), _SAMPLED))
        return digest(self._column, sizes, self._starts, *sample)

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, side="right")) - 1

    def _read_group(self, group: int) -> Any:
        file, inner = self._groups[group]
        with opened(self._files[file], self._metadata[file]) as parquet:
            table = parquet.read_row_group(inner, [self._leaf], use_threads=False)
            return table.flatten().column(0)
