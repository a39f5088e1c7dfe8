"""The `parquet` format for labels: Hugging Face's shards, with the images' bytes in a column."""

import functools
from pathlib import Path

from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.object_cache import FULL_SHARE
from launcher.core.objects import as_requests
from launcher.dataflows.datasets import labels, split_names, wnids
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats.tfrecord import check_shards
from launcher.dataflows.datasets.sources import parquet_source
from launcher.dataflows.datasets.sources.parquet_source import ParquetSource
from launcher.dataflows.datasets.split_names import TEST, TRAIN
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import parsing, sheet
from launcher.dataflows.datasets.tables.sheet import Sheet
from launcher.dataflows.examples import LABEL


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, Parquet files with images in them."""
    return bool(image_columns(location))


def open_splits(location: Location) -> DatasetSplits:
    """Read the shards' labels. A shard's name, its folder or a column says which split it is in."""
    found, given = image_columns(location), location.dataset.file_column
    images = [
        column
        for column in found
        if column == given or not (given or split_names.names_masks(column))
    ]
    if len(images) != 1:
        raise InputError(
            f"{location.path}: has the image columns {', '.join(found)}. Name one with "
            "dataset.file_column."
        )
    splits, classes, titles = {}, list[str](), list[str]()
    by_split = shards(location)
    for split, files in by_split.items():
        columns = list(as_requests(functools.partial(_other_columns, location), files))
        source, texts = open_source(location, files, images[0]), []
        for file, (own, english) in zip(files, columns):
            named = list(wnids.from_english(english))
            texts += _named(own.labels(), named, file) if own.roles.labels else [""] * len(own.rows)
            classes, titles = list(dict.fromkeys(classes + named)), titles or own.target_names
            location.sheets.append(own)
        splits[split] = labels.Labelled.of_any(source, texts)
    if TEST in splits and not splits[TEST].texts and any(split.texts for split in splits.values()):
        for file in by_split[TEST]:
            location.ledger.drop(file, "its test images have no labels")
        del splits[TEST]
    has_lists = any(parsing.LIST_MARK in text for split in splits.values() for text in split.texts)
    layout, table = "Parquet shards", str(location.path)
    return labels.with_labels(
        layout, splits, location.dataset, table, titles, () if has_lists else classes
    )


def image_columns(location: Location) -> list[str]:
    """Return the columns of images that the location's first Parquet file has."""
    for file in _files(location)[:1]:
        with parquet_source.opened(file) as opened:
            return list(parquet_source.image_columns(opened))
    return []


def shards(location: Location) -> dict[str, list[Path]]:
    """Return the shards of each split. Those of several data sets raise `InputError`."""
    files = _files(location)
    by_split = location.by_split(files)
    if TRAIN not in by_split and "" in by_split:
        by_split[TRAIN] = by_split[""]
    for file in by_split.pop("", []):
        location.ledger.leave(file, "its name is that of no split")
    for each in by_split.values():
        if len(folders := sorted({file.parent for file in each})) > 1:
            raise InputError(
                f"{folders[0]} and {folders[1]} hold different data. Give one with --data."
            )
        location.ledger.use(*each)
        check_shards(location, each)
    return by_split


def open_source(location: Location, files: list[Path], column: str) -> ParquetSource:
    """Return the images of one column of a split's shards."""
    source = ParquetSource(files, column)
    if not len(source):
        raise InputError(f"{files[0]}: has no rows.")
    if not source.is_fast and location.with_train and not location.dataset.cache:
        log.warning(
            "%s: in random order, each image costs a whole row group. To train at full speed, set "
            "dataset.cache_gb to at least %.3g.",
            *(files[0], 1.01 * source.size / FULL_SHARE / 1e9),
        )
    return source


def _files(location: Location) -> list[Path]:
    return location.archives(lambda file: file.suffix.lower() == ".parquet")


def _other_columns(location: Location, file: Path) -> tuple[Sheet, list[str]]:
    """Return a shard's columns without the images as a sheet, and the names of its classes."""
    with parquet_source.opened(file) as opened:
        images = parquet_source.image_columns(opened)
        titles = [name for name in opened.schema_arrow.names if name not in images]
        count = opened.metadata.num_rows
        records = parquet_source.read_columns(file, opened, titles) if titles else [{}] * count
        header = parsing.TableHeader(0, "", ["file", *titles])
        rows = [
            (row, [f"{file.name}#{row}", *(parsing.as_cell(record[title]) for title in titles)])
            for row, record in enumerate(records)
        ]
        parsed = parsing.whole(header, rows)
        roles = sheet.Roles(str(file), header, parsed.sample, [0], location.dataset)
        is_one = len(roles.labels) == 1
        named = parquet_source.class_names(opened, header.titles[roles.labels[0]]) if is_one else []
    return Sheet(file, "", None, parsed, 0, roles, location.dataset), named


def _named(texts: list[str], classes: list[str], file: Path) -> list[str]:
    """Return the labels with the names of their classes. -1 is no label."""
    distinct = set(texts)

    def name(text: str) -> str:
        if text.strip(parsing.LIST_MARK) == "" or (
            text == "-1" and (classes or len(distinct) == 1)
        ):
            return "" if text == "-1" else text
        items = text.split(parsing.LIST_MARK)
        if classes and not all(item.isdecimal() and int(item) < len(classes) for item in items):
            raise InputError(f"{file}: the label {items} is none of its {len(classes)} classes.")
        return parsing.LIST_MARK.join(classes[int(item)] for item in items) if classes else text

    by_text = {text: name(text) for text in distinct}
    return [by_text[text] for text in texts]


FORMAT = DatasetFormat(
    name="parquet",
    target=LABEL,
    expects="Parquet shards with a column of images",
    detect=detect,
    open=open_splits,
    clues=r"\.(parquet|arrow)$",
)
