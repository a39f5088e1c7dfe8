"""The `tar` format: images that are read in place from uncompressed tar files."""

import collections
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher.core import limits
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.objects import as_requests
from launcher.dataflows.datasets import folders, imagenet_labels, ledger, split_names, walk
from launcher.dataflows.datasets.finder import Finder
from launcher.dataflows.datasets.format import DatasetFormat, Location, NothingFound
from launcher.dataflows.datasets.label_formats.tfrecord import SHARDS_AT_ONCE, check_shards
from launcher.dataflows.datasets.sources.file_index import FileSource, IndexBuilder, indexed
from launcher.dataflows.datasets.split_names import TEST, TRAIN, VAL
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.datasets.tables import listing
from launcher.dataflows.datasets.tables.parsing import is_image_name
from launcher.dataflows.datasets.tables.sheet import SUFFIXES, Sheet, open_sheet
from launcher.dataflows.datasets.wnids import all_wnids
from launcher.dataflows.examples import LABEL

_MOST_TABLES = 64  # more are one for each image, such as captions


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, a tar file."""
    return bool(location.archives(is_tar))


def open_splits(location: Location) -> DatasetSplits:
    """Index the tar files. Their names, their folders or their tables give splits and classes."""
    members = index_splits(location)
    for source in members.values():
        location.sheets.extend(_sheets_inside(location, source))
    if location.sheets and (data := _from_sheets(location, members)):
        return data
    sources: dict[str, FileSource] = {}
    for split, source in members.items():
        for inner, found in _placed(location, source, split or None).items():
            if sources.setdefault(inner, found) is not found:
                raise InputError(
                    f"{location.path}: {sources[inner].archives[0]} and {found.archives[0]} both "
                    f"hold {inner} images. Name both files after that split, or keep one."
                )
    label_file = ""
    if (split := VAL if VAL in sources else TEST) in sources:
        sources[split], label_file = imagenet_labels.attach_labels(sources[split], location.folder)
    return folders.from_sources(location, sources, label_file)


def is_tar(file: Path) -> bool:
    """Return whether a file is a tar, and not ILSVRC12's devkit or the images of its third task."""
    return file.suffix.lower() == ".tar" and not re.search("devkit|_t3", file.name)


def index_splits(location: Location) -> dict[str, FileSource]:
    """Index the members of the location's tar files, by the split that those are named after."""
    files = location.by_split(location.archives(is_tar))
    location.ledger.use(*(file for each in files.values() for file in each))
    if VAL in files and not location.with_train:
        files.pop(TRAIN, None)
    for each in files.values():
        check_shards(location, each)
    return {split: index_members(location.folder, each) for split, each in files.items()}


def index_members(root: Path, tars: Sequence[Path]) -> FileSource:
    """Index all files in some tar files, each tar's sorted by name. A tar in a tar is a folder."""

    def fill(index: IndexBuilder) -> None:
        log.info("Indexing %s%s", tars[0], f" and {len(tars) - 1} more" if tars[1:] else "")
        for path in tars:
            index.watch(path)
        for path, found in zip(tars, as_requests(_read_headers, tars, SHARDS_AT_ONCE)):
            relative = str(path.relative_to(root))
            for name, size, offset in sorted(found, key=lambda each: walk.normalize_nfc(each[0])):
                index.add(name, size, None, relative, offset)

    return indexed(root, "members " + "\0".join(map(str, tars)), fill)


def image_rows(members: FileSource) -> list[int]:
    """Return the rows of the images. There must be some."""
    rows = [row for row, name in enumerate(members.names()) if is_image_name(name)]
    if not rows:
        raise NothingFound(f"{members.root / ''.join(members.archives[:1])}: holds no images.")
    return rows


def _read_headers(path: Path) -> list[tuple[str, int, int]]:
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            return list(_members(archive, "", 0))
    except (OSError, tarfile.TarError) as error:
        raise InputError(
            f"{path}: is not a whole, uncompressed tar file ({error}). Unpack it."
        ) from error


def _members(archive: tarfile.TarFile, prefix: str, start: int) -> Iterator[tuple[str, int, int]]:
    """Yield the name, size and byte offset of each file."""
    for member in archive:
        parts = [part for part in member.name.split("/") if part not in ("", ".")]
        if not member.isfile() or not parts or any(map(walk.is_system_file, parts)):
            continue
        if parts[-1].lower().endswith(".tar") and not prefix:
            with tarfile.open(fileobj=archive.extractfile(member), mode="r:") as inner:
                yield from _members(inner, f"{parts[-1][:-4]}/", member.offset_data)
        else:
            name = prefix + parts[-1] if prefix else "/" * (member.name[0] == "/") + "/".join(parts)
            yield name, member.size, start + member.offset_data


def _placed(location: Location, members: FileSource, split: str | None) -> dict[str, FileSource]:
    """Return the images by split, each labelled by the innermost folder that is a class."""
    rows, files = image_rows(members), members.names()
    inside = {split_names.folder_of(files[row]) for row in rows}
    places = split_names.folder_roles(inside, split)
    for folder in inside - set(places):
        location.ledger.leave(_path(members, folder), "its images are in no split or part")
    by_split = collections.defaultdict(list)
    classes = {place.classes for place in places.values()}
    is_one_folder = len(classes) == 1 and not set(*classes) & set(all_wnids())
    for row in rows:
        if place := places.get(split_names.folder_of(files[row])):
            label = place.classes[-1] if place.classes and not is_one_folder else None
            by_split[place.split or TRAIN].append((row, label))
    return {name: members.select(*zip(*found)) for name, found in by_split.items()}


def _sheets_inside(location: Location, members: FileSource) -> list[Sheet]:
    """Return the tables and lists in some archives, and note all such files as unused so far."""
    files = enumerate(members.names())
    tables = {row: name for row, name in files if name.lower().endswith(ledger.DATA_SUFFIXES)}
    sheets = []
    for row, name in list(tables.items())[: _MOST_TABLES + 1]:
        path, sheet = _path(members, name), None
        if "readme" in path.name.lower():
            continue
        by_name = split_names.split_word(path.stem)
        split = (
            by_name
            or split_names.split_word(path.parent.name)
            or split_names.split_word(members.archives[0])
        )
        is_read = path.suffix.lower() in SUFFIXES and (by_name or len(tables) <= _MOST_TABLES)
        if is_read and members.sizes[row] <= limits.TABLE_BYTES:
            folder, content = split_names.folder_of(name), members.read(row)
            sheet = open_sheet(path, folder, split, location.dataset, content, bool(by_name))
        location.ledger.leave(path, (sheet and sheet.roles.doubt) or ledger.reason_for(path))
        sheets += [sheet] if sheet else []
    return sheets


def _from_sheets(location: Location, members: dict[str, FileSource]) -> DatasetSplits | None:
    """Return the data if tables, in the archives or beside them, label it."""
    rows = {
        f"{split}/{source.name(row)}".lstrip("/"): (source, row)
        for split, source in members.items()
        for row in image_rows(source)
    }
    finder = Finder(rows.keys)
    relevant = [sheet for sheet in location.sheets if listing.is_about(sheet, finder)]
    if not (sheets := listing.label_sheets(location, relevant, finder)):
        return None

    def index(files: list[str]) -> FileSource:
        builder = IndexBuilder(location.folder)
        for source, row in map(rows.__getitem__, files):
            builder.copy(source, row)
        return builder.finish()

    entries = [entry for sheet in sheets for entry in listing.entries_of(sheet, finder)]
    layout = f"tar files with {sheets[0].path.name}"
    return listing.from_entries(location, entries, layout, sheets, index=index)


def _path(members: FileSource, name: str) -> Path:
    return members.root / members.archives[0] / name.lstrip("/")


FORMAT = DatasetFormat(
    name="tar",
    target=LABEL,
    expects="uncompressed .tar files",
    detect=detect,
    open=open_splits,
    clues=r"\.(tar|tgz|gz|zip|7z|rar)$",
)
