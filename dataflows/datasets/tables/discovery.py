"""Finds the tables and lists of a data set."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core.errors import InputError
from launcher.dataflows.datasets import imagenet_labels
from launcher.dataflows.datasets.files import ledger, walk
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.datasets.tables.sheet import SUFFIXES, Sheet, open_sheet

_ABOUT_OTHER_THINGS = re.compile(
    r"(?i)submission|^loc_|^predictions$|^(classes|class_?names|class_dict|categories|label_map)$"
)
# What eval --predictions writes has a column of labels too.
_PREDICTIONS = [["file", "label", third] for third in ("top1", "probabilities", "values")]
_MOST_LIST_BYTES = 1 << 25  # a larger file holds annotations, and is not parsed to find that out
_MOST_IN_A_FOLDER = 64  # more files than this are one for each image, such as captions


def find_sheets(path: Path, dataset: DatasetSettings, book: ledger.Ledger) -> list[Sheet]:
    """Return the sheet that `path` is, or those in and just below that folder.

    A file that cannot be read is noted in `book`. If it is named like a split, that is an error.
    """
    if not path.is_dir():
        given = open_sheet(path, "", None, dataset) if is_named_as_table(path) else None
        return [given] if given else []
    by_folder = collections.defaultdict(list)
    for file in _candidates(path):
        by_folder[file.parent].append(file)
    sheets = []
    for folder, files in by_folder.items():
        if len(files) > _MOST_IN_A_FOLDER:
            files = [file for file in files if not re.search("[0-9]", file.stem)][
                :_MOST_IN_A_FOLDER
            ]
        if folder.parent.name.lower() == "imagesets":  # cat_train.txt labels only cats
            files = [file for file in files if not names.other_words(file.stem)]
        if imagenet_labels.has_caffes_lists(folder):
            files = [file for file in files if file.suffix.lower() != ".txt"]
        inside = folder.name if folder.parent == path else ""
        sheets += [_opened(file, inside, dataset, book) for file in files]
    return [sheet for sheet in sheets if sheet]


def is_named_as_table(file: Path) -> bool:
    """Return whether a file that is given by itself is taken for a table of images."""
    return file.suffix.lower() in SUFFIXES and file.name.lower() != "loc_val_solution.csv"


def one_for_each_split(sheets: Iterable[Sheet], book: ledger.Ledger) -> list[Sheet]:
    """Return the sheets that make up the splits: of train.txt and train_small.txt, the first.

    Each gets its resolved split. Numbered parts of a split are all kept.
    """
    by_length = sorted(
        sheets, key=lambda sheet: (len(sheet.path.stem), len(sheet.path.suffix), sheet.path.name)
    )
    splits = names.resolve_split_names(dict(enumerate(sheet.split for sheet in by_length)))
    chosen: dict[tuple, Sheet] = {}
    for number, sheet in enumerate(by_length):
        if number not in splits:
            continue
        sheet.split = splits[number]
        is_part = "part" in names.words(sheet.path.stem)
        first = chosen.setdefault((sheet.split, sheet.folder, is_part and sheet.path.stem), sheet)
        if first is not sheet:
            book.leave(sheet.path, f"{first.path.name} gives that split")
    return list(chosen.values())


def _candidates(root: Path) -> list[Path]:
    files = list(ledger.data_files(root))
    count = len(files)
    for number, folder in enumerate(walk.subfolders(root)):
        if number == _MOST_IN_A_FOLDER and len(files) == count:
            break
        nested = (folder / f"metadata{suffix}" for suffix in SUFFIXES)
        files += filter(Path.is_file, nested)
    if names.split_word(root.name):  # the list of val/ is beside it
        beside = (root.absolute().parent / f"{root.name}{suffix}" for suffix in SUFFIXES)
        files += [file for file in beside if file.is_file()]
    return [file for file in dict.fromkeys(files) if _may_be_a_sheet(file)]


def _may_be_a_sheet(file: Path) -> bool:
    if file.suffix.lower() == ".mat":
        return names.words(file.stem)[1:] == ("list",) and walk.size_of(file) < _MOST_LIST_BYTES
    if file.suffix.lower() == ".json":
        is_about_splits = names.split_word(file.stem) or "split" in file.stem.lower()
        return bool(is_about_splits) and walk.size_of(file) < _MOST_LIST_BYTES
    return file.suffix.lower() in ("", *SUFFIXES) and not _ABOUT_OTHER_THINGS.search(file.stem)


def _opened(file: Path, folder: str, dataset: DatasetSettings, book: ledger.Ledger) -> Sheet | None:
    by_name = names.split_word(file.stem)
    try:
        sheet = open_sheet(
            file, folder, by_name or names.split_word(folder), dataset, None, bool(by_name)
        )
    except InputError as error:
        if by_name and not names.subject_of(file.stem):
            raise
        book.leave(file, str(error).removeprefix(str(file)).strip(":,. "))
        return None
    if not sheet and file.suffix.lower() not in (".txt", ".json", ".mat", ".parquet"):
        book.leave(file, "no column of image files was found in it; see dataset.file_column")
    if sheet and sheet.parsed.header.titles[:3] in _PREDICTIONS:
        book.use(file)
        return None
    if sheet and sheet.roles.doubt:
        book.leave(file, sheet.roles.doubt)
    return sheet
