"""Images that are read in place from a column of Parquet files."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core import limits
from launcher.core.arrays import digest
from launcher.core.errors import InputError
from launcher.dataflows.datasets.sources.file_index import version_of
from launcher.dataflows.datasets.splits import EncodedSource, evenly_spaced
from launcher.dataflows.formats import parquet
from launcher.dataflows.formats.images import UnreadableImage, skip_unreadable

KEPT_BYTES = 1 << 30  # of row groups, in each process

_SAMPLED = 16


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
            with parquet.opened(file) as opened:
                if column not in parquet.image_columns(opened):
                    raise InputError(
                        f"{file}: lacks the column {column}, which {files[0].name} has."
                    )
                self._leaf = parquet.image_columns(opened)[column]
                self._metadata.append(opened.metadata)
                sizes += parquet.sizes_of(opened, column)
                for group in range(opened.num_row_groups):
                    self._groups.append((number, group))
                    counts.append(opened.metadata.row_group(group).num_rows)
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

    def encoded(self, row: int) -> bytes:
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
        sample = skip_unreadable(self.encoded, evenly_spaced(len(self), _SAMPLED))
        return digest(self._column, sizes, self._starts, *sample)

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, side="right")) - 1

    def _read_group(self, group: int) -> Any:
        file, inner = self._groups[group]
        with parquet.opened(self._files[file], self._metadata[file]) as opened:
            table = opened.read_row_group(inner, [self._leaf], use_threads=False)
            return table.flatten().column(0)
