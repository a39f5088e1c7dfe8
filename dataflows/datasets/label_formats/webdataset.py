"""The `webdataset` format: tar shards in which the files of an example share their name."""

import collections
import contextlib
import itertools
import json
import tarfile
from collections.abc import Callable
from typing import Any

from launcher.core import limits
from launcher.core.errors import InputError
from launcher.dataflows.datasets import labels, ledger, split_names, walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.groups import is_group_title, with_groups
from launcher.dataflows.datasets.label_formats import tar
from launcher.dataflows.datasets.sources.file_index import FileSource
from launcher.dataflows.datasets.split_names import TEST, TRAIN
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables.parsing import as_cell, is_image_name, title_key
from launcher.dataflows.datasets.tables.sheet import LABEL_TITLES
from launcher.dataflows.examples import LABEL

_LABEL_ENDINGS = ("cls", "cls2", "class", "label", "cls.txt", "class.txt", "label.txt", "index")
_PEEKED = 16

Read = Callable[[int], bytes]  # a member, by its row


def detect(location: Location) -> bool:
    """Return whether the first tar file begins with an image that has a label or a .json."""
    tars = location.archives(tar.is_tar)
    if not tars or not location.guessing:
        return bool(tars)
    for path, *_ in location.by_split(tars).values():
        with (
            contextlib.suppress(OSError, tarfile.TarError),
            path.open("rb") as file,
            tarfile.open(fileobj=file, mode="r:") as archive,
        ):
            members = [member.name for member in itertools.islice(archive, _PEEKED)]
            images = {_parts(name)[0] for name in members if is_image_name(name)}
            if any(
                _is_label(ending) or (ending == "json" and key in images)
                for key, ending in map(_parts, members)
            ):
                return True
    return False


def open_splits(location: Location) -> DatasetSplits:
    """Index the shards. A shard's name, or its folder, says which split it is in."""
    members = tar.index_splits(location)
    if "" in members and TRAIN in members:
        for archive in members.pop("").archives:
            path = location.folder / archive
            location.ledger.drop(path, ledger.reason_for(path))
    splits: dict[str, labels.Labelled] = {}
    groups: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for split, source in members.items():
        for inner, found in _examples(location, source, split or None, groups).items():
            if splits.setdefault(inner, found) is not found:
                raise InputError(f"{location.path}: shards of two splits hold {inner} examples.")
    if TEST in splits and not splits[TEST].texts and any(split.texts for split in splits.values()):
        for archive in members[TEST].archives if TEST in members else ():
            location.ledger.drop(location.folder / archive, "its test images have no labels")
        del splits[TEST]
    data = labels.with_labels("WebDataset shards", splits, location.dataset, str(location.path))
    columns = {
        title: [
            cells.get(split.image_source.where(row), "")
            for split in data.by_name.values()
            for row in split.rows.tolist()
        ]
        for title, cells in groups.items()
    }
    return with_groups(data, columns, location.dataset, str(location.path))


def _parts(name: str) -> tuple[str, str]:
    """Return a member's key, which ends at the first dot of its own name, and what follows."""
    folder, slash, own = name.rpartition("/")
    stem, _, ending = own.partition(".")
    return folder + slash + stem, ending.lower()


def _examples(
    location: Location, members: FileSource, split: str | None, groups: dict[str, dict[str, str]]
) -> dict[str, labels.Labelled]:
    """Return the examples by the split that their .json, their folder or their shard gives.

    `groups` gets the value of each key such as patient_id, by the image's place.
    """
    samples: dict[tuple[int, str], dict[str, int]] = {}
    for row, (shard, name) in enumerate(zip(members.archive.tolist(), members.names())):
        key, ending = _parts(name)
        samples.setdefault((shard, key), {})[ending] = row
    wanted = (location.dataset.file_column or "").lower()
    places = split_names.folder_roles((split_names.folder_of(key) for _, key in samples), split)
    by_split = collections.defaultdict(list)
    may_label = {*_label_names(location), "json"}
    rows = [
        row
        for files in samples.values()
        for ending, row in files.items()
        if ending in may_label or _is_label(ending)
    ]
    read = members.reader_of(rows, limits.CONFIG_BYTES)
    for (_, key), files in samples.items():
        images = [
            ending for ending in files if is_image_name(f".{ending}") and wanted in ("", ending)
        ]
        if len(images) > 1:
            raise InputError(
                f"{members.where(files[images[0]])}: its example has the images "
                f"{' and '.join(images)}. Name one with dataset.file_column."
            )
        if images:
            record = _record(members, files, read)
            said = split_names.split_word(str(record.get("split", ""))) if not split else None
            said = (
                said
                or places.get(split_names.folder_of(key), split_names.FolderRole()).split
                or split
                or TRAIN
            )
            label = _label(location, members, files, record, read)
            by_split[said].append((files[images[0]], label))
            for title in (title for title in record if is_group_title(title, location.dataset)):
                groups[title][members.where(files[images[0]])] = as_cell(record[title])
    if not by_split:
        raise InputError(
            f"{members.root / members.archives[0]}: holds no {wanted or 'image'} files."
        )
    found = {}
    for word, name in split_names.resolve_split_names({word: word for word in by_split}).items():
        own, texts = zip(*by_split[word])
        found[name] = labels.Labelled.of_any(members.select(own), texts)
    return found


def _record(members: FileSource, files: dict[str, int], read: Read) -> dict[str, Any]:
    """Return the example's .json by title key. One that is a bare value is its label."""
    if "json" not in files:
        return {}
    try:
        record = json.loads(read(files["json"]))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{members.where(files['json'])}: is not valid JSON ({error}).") from error
    if not isinstance(record, dict):
        return {"label": record}
    return {title_key(key): value for key, value in record.items()}


def _label(
    location: Location,
    members: FileSource,
    files: dict[str, int],
    record: dict[str, Any],
    read: Read,
) -> str:
    """Return the text of the example's .cls, or the label in its .json, or "" if it has none."""
    wanted = _label_names(location)
    ending = next((each for each in files if (each in wanted if wanted else _is_label(each))), None)
    if ending:
        text = read(files[ending]).decode(errors="replace")
    else:
        keys = map(title_key, wanted) if wanted else (*LABEL_TITLES, "cls")
        text = next((as_cell(record[key]) for key in keys if key in record), "")
    if record and not text:
        reason = f"set dataset.label_column to the key of its label: {', '.join(record)}"
        location.ledger.leave(members.root / members.archives[0] / "*.json", reason)
    return "" if text.strip() == "-1" else walk.normalize_nfc(text.strip(" \t\r\n"))


def _label_names(location: Location) -> list[str]:
    given = location.dataset.label_column
    return [name.lower() for name in ([given] if isinstance(given, str) else given or ())]


def _is_label(ending: str) -> bool:
    return ending in _LABEL_ENDINGS or ending.endswith(".cls")


FORMAT = DatasetFormat(
    name="webdataset",
    target=LABEL,
    expects="uncompressed .tar shards of N.jpg with N.cls or N.json",
    detect=detect,
    open=open_splits,
    clues=r"[0-9]{3}\.tar(\.gz)?$",
)
