"""The `webdataset` format: tar shards in which the files of an example share their name."""

import contextlib
import itertools
import json
import tarfile

from launcher.core import limits
from launcher.core.errors import InputError
from launcher.dataflows.datasets import labels, walk
from launcher.dataflows.datasets.file_index import FileSource
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats import tar
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.splitting.names import TEST, TRAIN
from launcher.dataflows.datasets.tables.columns import LABEL_TITLES
from launcher.dataflows.datasets.tables.parsing import is_image_name
from launcher.dataflows.formats.tables import as_cell, title_key
from launcher.dataflows.targets import LABEL

_LABEL_ENDINGS = ("cls", "cls2", "class", "label", "cls.txt", "class.txt", "label.txt", "index")
_PEEKED = 16


def detect(location: Location) -> bool:
    """Return whether the first tar file begins with an image that has a label or a .json."""
    tars = location.archives(tar.is_tar)
    if not tars or not location.guessing:
        return bool(tars)
    for path, *_ in location.by_split(tars).values():
        with contextlib.suppress(OSError, tarfile.TarError), tarfile.open(path, "r:") as archive:
            members = [member.name for member in itertools.islice(archive, _PEEKED)]
            images = {_parts(name)[0] for name in members if is_image_name(name)}
            if any(
                ending in _LABEL_ENDINGS or (ending == "json" and key in images)
                for key, ending in map(_parts, members)
            ):
                return True
    return False


def open_dataset(location: Location) -> DatasetSplits:
    """Index the shards. A shard's name, or its folder, says which split it is in."""
    members = tar.index_splits(location)
    if "" in members and TRAIN in members:
        for archive in members.pop("").archives:
            location.ledger.forget(location.folder / archive)
    splits = {split or TRAIN: _examples(location, source) for split, source in members.items()}
    if TEST in splits and not splits[TEST].texts and any(split.texts for split in splits.values()):
        for archive in members[TEST].archives:
            location.ledger.forget(location.folder / archive)
            location.ledger.leave(location.folder / archive, "its test images have no labels")
        del splits[TEST]
    return labels.with_labels("WebDataset shards", splits, location.dataset, str(location.path))


def _parts(name: str) -> tuple[str, str]:
    """Return a member's key, which ends at the first dot of its own name, and what follows."""
    folder, slash, own = name.rpartition("/")
    stem, _, ending = own.partition(".")
    return folder + slash + stem, ending.lower()


def _examples(location: Location, members: FileSource) -> labels.Labelled:
    samples: dict[tuple[int, str], dict[str, int]] = {}
    for row, (shard, name) in enumerate(zip(members.archive.tolist(), members.names())):
        key, ending = _parts(name)
        samples.setdefault((shard, key), {})[ending] = row
    wanted = (location.dataset.file_column or "").lower()
    rows, texts = [], []
    for files in samples.values():
        images = [
            ending for ending in files if is_image_name(f".{ending}") and wanted in ("", ending)
        ]
        if len(images) > 1:
            raise InputError(
                f"{members.where(files[images[0]])}: its example has the images "
                f"{' and '.join(images)}. Name one with dataset.file_column."
            )
        if images:
            rows.append(files[images[0]])
            texts.append(_label(location, members, files))
    if not rows:
        raise InputError(
            f"{members.root / members.archives[0]}: holds no {wanted or 'image'} files."
        )
    if any(texts) and not all(texts):
        raise InputError(f"{members.where(rows[texts.index('')])}: has no label. Add or remove it.")
    return labels.Labelled.of(members.select(rows), texts if any(texts) else ())


def _label(location: Location, members: FileSource, files: dict[str, int]) -> str:
    """Return the text of the example's .cls, or the label in its .json, or "" if it has none."""
    given = location.dataset.label_column
    wanted = (given,) if isinstance(given, str) else given
    endings = [ending.lower() for ending in wanted or _LABEL_ENDINGS] + ["json"]
    ending = next((ending for ending in endings if ending in files), None)
    if ending is None:
        return ""
    row = files[ending]
    try:
        text = members.encoded(row, limits.CONFIG_BYTES).decode().strip()
        record = json.loads(text) if ending == "json" else text
    except (ValueError, RecursionError) as error:
        raise InputError(f"{members.where(row)}: is not a label in UTF-8 ({error}).") from error
    if isinstance(record, dict):
        by_key = {title_key(key): value for key, value in record.items()}
        keys = map(title_key, wanted or (*LABEL_TITLES, "cls"))
        record = next((by_key[key] for key in keys if key in by_key), None)
        if record is None:
            reason = f"set dataset.label_column to the key of its label: {', '.join(by_key)}"
            location.ledger.leave(members.root / members.archives[0] / "*.json", reason)
    return "" if record == "-1" else walk.normalize_nfc(as_cell(record))


FORMAT = DatasetFormat(
    name="webdataset",
    target=LABEL,
    expects=".tar shards of N.jpg with N.cls or N.json",
    detect=detect,
    open=open_dataset,
    clues=r"[0-9]{3}\.tar(\.gz)?$",
)
