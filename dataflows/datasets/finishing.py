"""What follows every format's reader: lists of splits, stacks, and the naming of the unused."""

import dataclasses
from pathlib import Path

from launcher.core.errors import InputError
from launcher.dataflows.datasets import imagenet_labels
from launcher.dataflows.datasets.files import walk
from launcher.dataflows.datasets.format import Location
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.sources.stacks import with_slices
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.datasets.splitting.published import with_published_splits


def finished(data: DatasetSplits, location: Location) -> DatasetSplits:
    """Return the data that a format has opened as runs use it."""
    dataset = location.dataset
    if dataset.reader_version == 1:
        return data.with_validation()
    if location.with_train:
        _check_column_keys(data, location)
    data = with_published_splits(data, location)
    data = data.map(lambda split: with_slices(split, dataset.tiff_pages)).with_validation()
    return dataclasses.replace(data, unused=_unused(data, location))


def _check_column_keys(data: DatasetSplits, location: Location) -> None:
    dataset, sheets = location.dataset, location.sheets
    has_columns = bool(sheets) or data.format in ("parquet", "webdataset")
    has_splits = any(sheet.roles.split is not None or sheet.roles.flags for sheet in sheets)
    found = {"file_column": has_columns, "label_column": has_columns, "split_column": has_splits}
    for key, is_found in found.items():
        if (column := getattr(dataset, key)) and not is_found:
            raise InputError(f"dataset.{key}: no table of {location.path} has the column {column}.")


def _unused(data: DatasetSplits, location: Location) -> dict[str, str]:
    path = location.path
    unused = location.ledger.unused(path, with_folders=data.format != "hovernet-patches")
    first = next(iter(data.by_name.values()))
    if first.labels is None and not isinstance(first.image_source, AnnotatedSource):
        doubts = (sheet for sheet in location.sheets if sheet.roles.doubt)
        unused |= {str(sheet.path): sheet.roles.doubt for sheet in doubts}  # even if it splits
    if path.is_file() and names.split_word(path.stem) and location.with_train:
        for file in walk.other_files(path.parent):
            if file != path and file.suffix == path.suffix and names.split_word(file.stem):
                unused[str(file)] = "give its folder with --data to use all splits"
    if "ILSVRC12" not in data.layout:
        return unused
    is_label_file = imagenet_labels.LABEL_FILE.fullmatch
    return {file: why for file, why in unused.items() if not is_label_file(Path(file).name)}
