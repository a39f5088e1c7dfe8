"""The `tfrecord` format: shards as TensorFlow's converters write them, which are read in place.

A record has `image/encoded` and `image/class/label`. In ILSVRC12's, the label counts the sorted
wnids from 1. In others, `image/class/text` names the class.
"""

import collections
import functools
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from launcher.core import limits
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.objects import as_requests
from launcher.core.paths import as_path, on_disk
from launcher.dataflows import questions
from launcher.dataflows.datasets import folders, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.sources.file_index import FileSource, IndexBuilder, indexed
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.wnids import all_wnids, english_names
from launcher.dataflows.examples import LABEL

SHARD = re.compile(r"(?i).*(-[0-9]{3,}-of-[0-9]{3,}(\.tfrecords?)?|\.tfrecords?)")
SHARDS_AT_ONCE = 16  # that are indexed, in a bucket

_NUMBERED = re.compile(r"(.*?[-_])([0-9]{3,})(?:-of-([0-9]+)\D.*|-of-([0-9]+)|\.\w+)")
_RECORD_HEADER, _RECORD_FOOTER = 12, 4  # the length and its checksum; the content's checksum


def detect(location: Location) -> bool:
    """Return whether the location is a shard, or holds shards.

    The guess leaves shards under `train/` and `val/` to `folders`, which reads them too.
    """
    if _shards(location):
        return not location.prefers_image_folders
    if location.guessing:
        return False
    split_folders = location.split_folders.values()
    return bool(split_folders) and all(map(shards_in, split_folders))


def open_splits(location: Location) -> DatasetSplits:
    """Index the location's shards. A shard's name, or its folder, says which split it is in."""
    shards = location.by_split(_shards(location)) or {
        split: shards_in(folder) for split, folder in location.split_folders.items()
    }
    location.ledger.use(*location.split_folders.values())
    if train := shards.pop("", []) + shards.get("train", []):
        shards["train"] = sorted(train)
    sources = {}
    for split, files in shards.items():
        try:
            if split != "train" or location.with_train or "val" not in shards:
                sources[split] = index_shards(location, files)
        except InputError as error:
            if split != "test" or "val" not in shards:
                raise
            location.ledger.leave(files[0], str(error))
    return folders.from_sources(location, sources)


def shards_in(folder: Path) -> list[Path]:
    """Return the shards directly in a folder."""
    return [as_path(entry.path) for entry in walk.entries(folder) if SHARD.fullmatch(entry.name)]


def index_shards(location: Location, shards: list[Path]) -> FileSource:
    """Return the index of the images in the shards of one split."""
    check_shards(location, shards)

    def fill(index: IndexBuilder) -> None:
        log.info("Indexing %d TFRecord shards in %s", len(shards), shards[0].parent)
        for shard in shards:
            index.watch(shard)
        for shard, found in zip(shards, as_requests(_records, shards, SHARDS_AT_ONCE)):
            for file, size, class_name, start in found:
                index.add(file, size, class_name, shard.name, start)

    kind = "named shards " + "/".join(shard.name for shard in shards)
    image_source = indexed(shards[0].parent, kind, fill)
    if not len(image_source):
        raise InputError(f"{shards[0]}: holds no images.")
    return image_source


def check_shards(location: Location, shards: list[Path]) -> None:
    """Refuse gaps in the shards' numbers, and fewer than train-00000-of-00003 says there are."""
    by_pattern = collections.defaultdict(set)
    for shard in shards if location.path.is_dir() else ():
        if match := _NUMBERED.fullmatch(shard.name):
            by_pattern[match[1], int(match[3] or match[4] or 0)].add(int(match[2]))
    for (_, count), numbers in by_pattern.items():
        if (count := count or max(numbers) - min(numbers) + 1) > len(numbers):
            what = f"{shards[0]}: only {len(numbers)} of {count} such shards are there."
            questions.missing(location.dataset, what)


def _shards(location: Location) -> list[Path]:
    return [file for file in location.files if SHARD.fullmatch(file.name)]


def _records(shard: Path) -> list[tuple[str, int, str, int]]:
    """Return the name, the size, the class and the byte offset of each image."""
    with on_disk(shard) as file:
        return list(_read_records(shard, file))


def _read_records(shard: Path, local: Path) -> Iterator[tuple[str, int, str, int]]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    starts = list(_record_starts(shard, local))
    try:
        for number, (start, record) in enumerate(
            zip(starts, tf.compat.v1.io.tf_record_iterator(str(local)))
        ):
            features = tf.train.Example.FromString(record).features.feature
            image, name, synset, text = (
                b"".join(features[key].bytes_list.value)
                for key in (
                    "image/encoded",
                    "image/filename",
                    "image/class/synset",
                    "image/class/text",
                )
            )
            label = list(features["image/class/label"].int64_list.value)
            if not image or len(label) != 1:
                raise InputError(
                    f"{shard}, record {number}: needs image/encoded and image/class/label."
                )
            file = name.decode(errors="replace") or f"{shard.name}#{number}"
            class_name = _class_of(label[0], synset.decode(errors="replace"), text, file)
            if not class_name:
                raise InputError(
                    f"{shard}, record {number}: the label {label[0]} does not count sorted wnids "
                    "from 1."
                )
            yield file, len(image), class_name, start + record.find(image)
    except (tf.errors.OpError, DecodeError) as error:
        raise InputError(f"{shard}: is damaged ({error}). Write it again.") from error


def _class_of(label: int, synset: str, text: bytes, file: str) -> str | None:
    """Return a record's wnid if it shows itself to be ILSVRC12's, or else its text or number."""
    wnid = all_wnids()[label - 1] if 1 <= label <= 1000 else None
    if synset:
        return wnid if synset == wnid else None
    name = walk.normalize_nfc(text.decode(errors="replace"))
    is_english = wnid and name.split(",")[0] == _english_names()[label - 1]
    if is_english or (not name and re.match(r"ILSVRC2012_|n[0-9]{8}_", file)):
        return wnid
    return name or str(label)


@functools.cache
def _english_names() -> tuple[str, ...]:
    return english_names(all_wnids())


def _record_starts(shard: Path, local: Path) -> Iterator[int]:
    """Yield the byte offset of each record's content.

    The sizes are checked here, before TensorFlow allocates them.
    """
    size, position = walk.size_of(shard), 0
    with local.open("rb") as file:
        while position < size:
            file.seek(position)
            (length,) = struct.unpack("<Q", file.read(8).ljust(8, b"\xff"))
            end = position + _RECORD_HEADER + length + _RECORD_FOOTER
            if length > limits.RECORD_BYTES or end > size:
                raise InputError(
                    f"{shard}: the record at byte {position:,} claims {length:,} bytes, past the "
                    f"end of the file or the limit of {limits.RECORD_BYTES:,}. Shards must be "
                    "whole and not compressed."
                )
            yield position + _RECORD_HEADER
            position = end


FORMAT = DatasetFormat(
    name="tfrecord",
    target=LABEL,
    expects="shards named like train-00000-of-01024 or *.tfrecord",
    detect=detect,
    open=open_splits,
    clues="tfrec",
)
