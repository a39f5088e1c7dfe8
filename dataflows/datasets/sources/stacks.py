"""Makes an example of each slice of a TIFF stack."""

import dataclasses
import io
from collections.abc import Iterable, Sequence

import numpy as np
import tifffile

from launcher.core.arrays import Array, digest
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.objects import Fetch
from launcher.dataflows.datasets.sources.mask_sources import PairedFiles
from launcher.dataflows.datasets.splits import EncodedSource, Subset, evenly_spaced
from launcher.dataflows.formats import tiff
from launcher.dataflows.formats.images import reported, skip_unreadable

_SAMPLED = 128


@dataclasses.dataclass
class Slices(EncodedSource):
    """Row `row` is slice `slices[row]` of the file `file_rows[row]`, or with -1 the whole file."""

    files: EncodedSource
    file_rows: Array
    slices: Array

    def __len__(self) -> int:
        return len(self.slices)

    def read(self, row: int) -> bytes:
        file_row, index = int(self.file_rows[row]), int(self.slices[row])
        if index < 0:
            return self.files.read(file_row)
        with (
            reported(self.where(row)),
            self.files.open(file_row) as file,
            tiff.opened(file) as stack,
        ):
            return stack.slice_as_file(index)

    def content_of(self, row: int, file: bytes) -> bytes | Array:
        """Return a slice's samples, as its file's bytes vary with the version of tifffile."""
        return file if self.slices[row] < 0 else tifffile.imread(io.BytesIO(file))

    def name(self, row: int) -> str:
        return self.files.name(int(self.file_rows[row])) + self._number(row)

    def where(self, row: int) -> str:
        return self.files.where(int(self.file_rows[row])) + self._number(row)

    def fingerprint(self) -> str:
        return digest(self.files.fingerprint(), self.file_rows, self.slices)

    def version(self) -> str | None:
        return self.files.version()

    def fetches(self, row: int) -> Sequence[Fetch]:
        return self.files.fetches(int(self.file_rows[row])) if self.slices[row] < 0 else ()

    def _number(self, row: int) -> str:
        return f"#{self.slices[row]}" if self.slices[row] >= 0 else ""


def with_slices(split: Subset, pages: str) -> Subset:
    """Return the split with an example for each slice. The slices of a file are one group.

    Args:
        split: Examples that are a file each.
        pages: The value of dataset.tiff_pages. With slices, every file is looked at; otherwise
            only if a sample has a stack.
    """
    source = split.image_source
    is_paired = isinstance(source, PairedFiles) and not source.file_per_instance
    images = source.images if isinstance(source, PairedFiles) else source
    if not isinstance(images, EncodedSource) or not (is_paired or images is source):
        return split
    masks = source.masks if isinstance(source, PairedFiles) else None

    def stacks(rows: Iterable[int]) -> dict[int, int]:
        tiffs = [row for row in rows if images.name(row).lower().endswith((".tif", ".tiff"))]
        headers = zip(tiffs, images.headers(tiffs))
        deep = (row for row, own in headers if own and own.slices * own.unnamed_pages > 1)
        found = skip_unreadable(lambda row: (row, _count(images, masks, row, pages)), deep)
        return {row: count for row, count in found if count > 1}

    rows = split.rows.tolist()
    if pages != "slices" and not stacks(rows[at] for at in evenly_spaced(len(rows), _SAMPLED)):
        return split
    if not (by_row := stacks(rows)):
        return split
    counts = np.array([by_row.get(row, 1) for row in rows])
    log.info(
        "Each of the %d slices of TIFF stacks such as %s is an example (dataset.tiff_pages).",
        *(sum(by_row.values()), images.where(min(by_row))),
    )
    if split.groups is None and len(split) > 1:
        split = dataclasses.replace(split, groups=split.rows)
    repeated = split.take(np.repeat(np.arange(len(split)), counts))
    slices = np.concatenate([np.arange(count) if count > 1 else [-1] for count in counts])
    sliced: PairedFiles | Slices = Slices(images, repeated.rows, slices)
    if isinstance(source, PairedFiles):
        sliced = dataclasses.replace(
            source,
            images=Slices(images, repeated.rows, slices),
            masks=Slices(source.masks, repeated.rows, slices),
            starts=np.arange(len(slices) + 1),
        )
    return dataclasses.replace(repeated, image_source=sliced, rows=np.arange(len(slices)))


def _count(images: EncodedSource, masks: EncodedSource | None, row: int, pages: str) -> int:
    """Return how many examples a file holds."""
    header = images.header(row)
    total = header.slices * header.unnamed_pages
    of_mask = None
    if masks and masks.name(row).lower().endswith((".tif", ".tiff")):
        mask = masks.header(row)
        of_mask = mask.slices * mask.unnamed_pages
    elif masks:
        of_mask = 1
    is_stack = total > tiff.MOST_CHANNEL_PAGES if of_mask is None else of_mask > 1
    count = total if pages == "slices" or (pages == "auto" and is_stack) else header.slices
    if masks and of_mask != count:
        raise InputError(
            f"{images.where(row)} has {count} slices, but its mask {masks.where(row)} has "
            f"{of_mask}. Give each slice a mask, or change dataset.tiff_pages."
        )
    return count
