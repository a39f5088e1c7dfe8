"""Keeps track of what a format has read, so that the rest can be named as unused."""

import collections
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.core.paths import scandir
from launcher.dataflows.cache import receipt
from launcher.dataflows.datasets import split_names, walk

DATA_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".parquet", ".xls", ".xlsx"),
    *(".mat", ".xml", ".npz", ".tar", ".tgz", ".tar.gz", ".zip", ".h5", ".hdf5"),
)
_NO_DATA = re.compile(r"(?i)readme|licen[cs]e|copyright|citation|requirements|config|^cite")
_TABLE_FOLDERS = {"meta", "metadata", "splits", "lists", "imagesets", "csv", "csvs"}
_MOST_ALIKE = 64  # more files of one kind in a folder are named by a pattern
_CONFIG_SECTION = re.compile(rb'"(dataset|model|trainer)"\s*:\s*\{')


class Ledger:
    """The files and folders that were read, and the reasons for which others were not."""

    def __init__(self) -> None:
        self._used: set[Path] = set()
        self._reasons: dict[Path, str] = {}

    def use(self, *paths: Path) -> None:
        """Note that these files, or images in or below these folders, are read."""
        self._used.update(paths)

    def drop(self, path: Path, reason: str) -> None:
        """Undo `use`, and note why."""
        self._used.discard(path)
        self.leave(path, reason)

    def leave(self, path: Path, reason: str) -> None:
        """Note why a file or folder is not read, unless it is used after all."""
        self._reasons.setdefault(path, reason)

    def unused(self, root: Path, with_folders: bool) -> dict[str, str]:
        """Return what was left, and the tables, archives and folders at `root` never read."""
        found = dict(self._reasons)
        for file in data_files(root) if root.is_dir() else ():
            found.setdefault(file, reason_for(file))
        touched = {above for path in self._used for above in (path, *path.parents)}
        touched |= {above for path in self._reasons if path.is_dir() for above in path.parents}
        for folder in walk.subfolders(root) if with_folders and root.is_dir() else ():
            if folder not in touched and next(walk.images_below(folder), None):
                found.setdefault(folder, "its images are in no split")
        alike = collections.defaultdict(list)
        for path in sorted(found.keys() - self._used):
            if not (path.is_file() and receipt(path).exists()):  # the launcher's own output
                alike[path.parent / f"*{path.suffix}"].append(path)
        return {
            str(pattern if len(paths) > _MOST_ALIKE else path): found[path]
            for pattern, paths in alike.items()
            for path in paths
        }


def reason_for(file: Path) -> str:
    """Return why a file that no reader has looked at is unused."""
    if split_names.split_word(file.stem) or "split" in file.stem.lower():
        return "the splits come from elsewhere; to use these, list their images in val.txt"
    return "it is no part of this format"


def table_folders(root: Path) -> list[Path]:
    """Return `root`, and the folders in it where data sets keep their tables and lists."""
    folders = [folder for folder in walk.subfolders(root) if _may_hold_tables(folder.name)]
    of_tables = (folder for folder in folders if folder.name.lower() in _TABLE_FOLDERS)
    return [root, *folders, *(inner for each in of_tables for inner in walk.subfolders(each)[:16])]


def data_files(root: Path) -> Iterator[Path]:
    """Yield the tables, lists and archives in `table_folders(root)`."""
    for folder in table_folders(root):
        yield from filter(_is_data, _files_ending(folder, (*DATA_SUFFIXES, *split_names.SPLITS)))


def _may_hold_tables(name: str) -> bool:
    tests = (
        split_names.split_word,
        split_names.is_generic,
        split_names.is_part,
        split_names.names_masks,
    )
    return name.lower() in _TABLE_FOLDERS or any(test(name) for test in tests)


def _files_ending(folder: Path, suffixes: Iterable[str]) -> list[Path]:
    endings = tuple(suffixes)
    try:
        with scandir(folder) as entries:
            found = [entry.name for entry in entries if entry.name.lower().endswith(endings)]
    except OSError:
        return []
    kept = sorted((name for name in found if not walk.is_system_file(name)), key=walk.normalize_nfc)
    return [folder / name for name in kept]


def _is_data(file: Path) -> bool:
    if _NO_DATA.search(file.stem) or not file.is_file():
        return False
    if not file.name.lower().endswith(DATA_SUFFIXES):
        return file.name.lower() in split_names.SPLITS
    if file.suffix.lower() != ".json":
        return True
    try:
        with file.open("rb") as opened:
            return not _CONFIG_SECTION.search(opened.read(4096))
    except OSError:
        return True
