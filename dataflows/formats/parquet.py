"""Reads Parquet files: their columns, and images that are stored in them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.core import limits
from launcher.core.errors import InputError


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
