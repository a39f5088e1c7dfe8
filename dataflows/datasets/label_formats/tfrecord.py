"""The `tfrecord` format: ILSVRC12 as shards, whose images are read in place.

A record has `image/encoded` and `image/class/label`, which counts the sorted wnids from 1.
"""

import re
import struct
from collections.abc import Iterator
from pathlib import Path

from launcher.core import limits
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.datasets import folders, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.sources.file_index import FileSource, IndexBuilder, indexed
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.wnids import all_wnids
from launcher.dataflows.examples import LABEL

SHARD = re.compile(r"(?i).*(-[0-9]{3,}-of-[0-9]{3,}(\.tfrecords?)?|\.tfrecords?)")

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
                sources[split] = index_shards(files)
        except InputError as error:
            if split != "test" or "val" not in shards:
                raise
            location.ledger.leave(files[0], str(error))
    return folders.from_sources(location, sources)


def shards_in(folder: Path) -> list[Path]:
    """Return the shards directly in a folder."""
    return [Path(entry.path) for entry in walk.entries(folder) if SHARD.fullmatch(entry.name)]


def index_shards(shards: list[Path]) -> FileSource:
    """Return the index of the images in the shards of one split."""
    warn_of_missing_shards(shards)

    def fill(index: IndexBuilder) -> None:
        log.info("Indexing %d TFRecord shards in %s", len(shards), shards[0].parent)
        for shard in shards:
            index.watch(shard)
            _add_shard(index, shard)

    kind = "shards " + "/".join(shard.name for shard in shards)
    image_source = indexed(shards[0].parent, kind, fill)
    if not len(image_source):
        raise InputError(f"{shards[0]}: holds no images.")
    return image_source


def warn_of_missing_shards(shards: list[Path]) -> None:
    """Warn if there are fewer shards than names such as train-00000-of-00003 say."""
    counts = {
        int(match[1]) for shard in shards if (match := re.search(r"-of-([0-9]+)", shard.name))
    }
    if counts and max(counts) > len(shards):
        log.warning(
            "%s: only %d of %d shards are there.", shards[0].parent, len(shards), max(counts)
        )


def _shards(location: Location) -> list[Path]:
    return [file for file in location.files if SHARD.fullmatch(file.name)]


def _add_shard(index: IndexBuilder, shard: Path) -> None:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    starts = list(_record_starts(shard))
    try:
        for number, (start, record) in enumerate(
            zip(starts, tf.compat.v1.io.tf_record_iterator(str(shard)))
        ):
            features = tf.train.Example.FromString(record).features.feature
            image, name, synset = (
                b"".join(features[key].bytes_list.value)
                for key in ("image/encoded", "image/filename", "image/class/synset")
            )
            label = list(features["image/class/label"].int64_list.value)
            if not image or len(label) != 1:
                raise InputError(
                    f"{shard}, record {number}: needs image/encoded and image/class/label."
                )
            if not 1 <= label[0] <= 1000 or synset not in (b"", all_wnids()[label[0] - 1].encode()):
                raise InputError(
                    f"{shard}, record {number}: the label {label[0]} does not count sorted wnids "
                    "from 1."
                )
            file = name.decode(errors="replace") or f"{shard.name}#{number}"
            index.add(
                file, len(image), all_wnids()[label[0] - 1], shard.name, start + record.find(image)
            )
    except (tf.errors.OpError, DecodeError) as error:
        raise InputError(f"{shard}: is damaged ({error}). Write it again.") from error


def _record_starts(shard: Path) -> Iterator[int]:
    """Yield the byte offset of each record's content.

    The sizes are checked here, before TensorFlow allocates them.
    """
    size, position = walk.size_of(shard), 0
    with shard.open("rb") as file:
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
