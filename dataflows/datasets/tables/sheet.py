"""Finding a data set's tables and lists, and what each of their columns holds."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core import limits
from launcher.core.errors import InputError
from launcher.core.files import decode_text, read_first_lines, read_text
from launcher.core.paths import is_file
from launcher.dataflows.datasets import imagenet_labels, ledger, split_names, walk
from launcher.dataflows.datasets.groups import is_group_title
from launcher.dataflows.datasets.sources import parquet_source
from launcher.dataflows.datasets.tables import parsing
from launcher.dataflows.datasets.tables.parsing import (
    LIST_MARK,
    TableHeader,
    TableRow,
    column_of,
    is_image_name,
    title_key,
)
from launcher.dataflows.datasets.walk import normalize_nfc

FILE_TITLES = (
    *("file", "filename", "path", "image", "filepath", "imagepath", "imagename", "imageid", "img"),
    *("imagefile", "imgpath", "imgname", "imgid", "fname", "idcode", "id", "name"),
)
LABEL_TITLES = (
    *("label", "class", "category", "target", "classname", "labels", "labelname", "classlabel"),
    *("classid", "labelid", "categoryid", "classes", "tags", "choice"),
)
TRUTHS = {"1": True, "1.0": True, "true": True, "yes": True}

SPLIT_TITLES = ("split", "set", "subset", "partition")
FOLD_TITLES = ("fold", "kfold", "cvfold")
_NO_LABEL = re.compile(
    r"|unnamed:?[0-9]*|index|idx|row|width|height|text|captions?|prompt|description|.*url|source"
    r"|(patient|subject|case|study|lesion|user|group|video|slide)(id)?|license|notes?|comments?"
)

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", ".parquet")

_START_BYTES = 1 << 17
BY_NUMBER = {
    "0": split_names.TRAIN,
    "1": split_names.VAL,
    "2": split_names.TEST,
}  # as in CelebA's partition
_SEVERAL_COLUMNS = re.compile(r"[\t,;]|\s[-+0-9.]+\s+[-+0-9.]+$|^[-+0-9.]+\s+[-+0-9.]+$")

_ABOUT_OTHER_THINGS = re.compile(
    r"(?i)submission|^loc_|^predictions$|^(classes|class_?names|class_dict|categories|label_map)$"
)
# What eval --predictions writes has a column of labels too.
_PREDICTIONS = [["file", "label", third] for third in ("top1", "probabilities", "values")]
_MOST_LIST_BYTES = 1 << 25  # a larger file holds annotations, and is not parsed to find that out
_MOST_IN_A_FOLDER = 64  # more files than this are one for each image, such as captions
TRUTHS |= {"0": False, "0.0": False, "false": False, "no": False}


class Roles:
    """The columns of one table by their role.

    Attributes:
        split: The column of splits, if there is one.
        flags: The columns such as is_valid, each with the split that true stands for.
        fold: The column of fold numbers, if there is one.
        groups: The columns such as patient_id.
        labels: One column of labels, or several of 0 and 1 or of numbers, or none.
        is_certain: Whether a title or a key names the labels, so that they are no guess.
        doubt: Why there are no labels although there are other columns.
    """

    def __init__(
        self,
        table: str,
        header: TableHeader,
        sample: Sequence[Sequence[str]],
        taken: Sequence[int],
        dataset: DatasetSettings,
    ) -> None:
        self._table, self._header = table, header
        self._values = [{row[column] for row in sample} for column in range(len(header.titles))]
        self._free = [column for column in range(len(header.titles)) if column not in taken]
        self.doubt, self._rows = "", len(sample)
        given = dataset.label_column or ()
        wanted = [given] if isinstance(given, str) else list(given)
        found = [self._take([title_key(title)]) for title in wanted] or [self._take(LABEL_TITLES)]
        self.labels = [] if None in found else [column for column in found if column is not None]
        self.is_certain = bool(self.labels)
        self.groups = [at for at in self._free if is_group_title(header.titles[at], dataset)]
        self._free = [at for at in self._free if at not in self.groups or not dataset.group_column]
        self.split = self._split_column(dataset.split_column)
        self.flags = self._flag_columns(dataset.split_column)
        self.fold = self._take(FOLD_TITLES)
        if wanted and not self.labels:
            self.doubt = f"dataset.label_column should be among its columns: {self._titles()}"
        elif not self.labels:
            self.labels = self._guess_labels(dataset)
            self.groups = [column for column in self.groups if column not in self.labels]

    def are_binary(self, columns: Sequence[int]) -> bool:
        """Return whether the first rows of these columns hold only 0 and 1."""
        values = {value.lower() for column in columns for value in self._values[column]}
        return values - {""} <= TRUTHS.keys()

    def make_one_hot(self, columns: list[int]) -> None:
        """Take each of these columns for a class, whatever its title."""
        self.labels, self.is_certain, self.doubt = columns, True, ""
        self.split, self.flags, self.fold, self.groups = None, {}, None, []

    def _take(self, keys: Sequence[str]) -> int | None:
        free = {title_key(self._header.titles[column]) for column in self._free}
        column = column_of(self._header, (key for key in keys if key in free), self._table)
        if column is not None:
            self._free.remove(column)
        return column

    def _split_column(self, given: str | None) -> int | None:
        if given:
            keys = list(map(title_key, self._header.titles))
            is_flag = title_key(given) in keys and split_names.split_word(given)
            return None if is_flag else self._take([title_key(given)])
        for column in self._free:
            values = self._values[column] - {""}
            splits = {split_names.split_word(value) for value in values if _is_split(value)}
            is_mixed = (
                split_names.TRAIN in splits and len(splits) > 1
            )  # the others are refused by line
            if is_mixed or (values and all(map(_is_split, values))):
                self._free.remove(column)
                return column
        return self._take(SPLIT_TITLES)

    def _flag_columns(self, given: str | None) -> dict[int, str]:
        flags = {}
        for column in self._free:
            title = self._header.titles[column]
            # Among one-hot columns, train is a vehicle.
            is_question = split_names.words(title)[:1] == ("is",) or title_key(title) == title_key(
                given or "-"
            )
            is_flag = is_question or (self.is_certain and not split_names.other_words(title))
            if is_flag and (word := split_names.split_word(title)) and self.are_binary([column]):
                flags[column] = word
        self._free = [column for column in self._free if column not in flags]
        return split_names.resolve_split_names(flags)

    def _guess_labels(self, dataset: DatasetSettings) -> list[int]:
        titles = self._header.titles
        others = [
            column
            for column in self._free
            if title_key(titles[column]) not in FILE_TITLES[:-1]
            and not any(map(is_image_name, self._values[column]))
            and self._values[column] != {""}
        ]
        named = [column for column in others if title_key(titles[column])]
        if len(named) > 1 and self.are_binary(named):
            return named
        likely = [column for column in others if not _NO_LABEL.fullmatch(title_key(titles[column]))]
        if len(likely) > 1 and (self.are_binary(likely) or dataset.task == "regression"):
            return likely
        if len(likely) == 1 and not self._is_free_text(likely[0]):
            return likely
        if others:
            self.doubt = f"set dataset.label_column to its column of labels: {self._titles(others)}"
        return []

    def _is_free_text(self, column: int) -> bool:
        values = self._values[column]
        return len(values) == self._rows > 2 and all(value.count(" ") > 2 for value in values)

    def _titles(self, columns: Sequence[int] | None = None) -> str:
        titles = self._header.titles
        return ", ".join(titles if columns is None else (titles[column] for column in columns))


def file_column(
    table: str, header: TableHeader, sample: Sequence[Sequence[str]], given: str | None
) -> int | None:
    """Return the column that names the images: by the key, by its content, or by its title."""
    if given:
        return column_of(header, [title_key(given)], table)
    keys = list(map(title_key, header.titles))
    naming = [
        column
        for column in range(len(keys))
        if any(is_image_name(row[column]) for row in sample)
        and not split_names.names_masks(keys[column])
    ]
    titles = [key for key in FILE_TITLES if not naming or key in (keys[at] for at in naming)]
    column = column_of(header, titles, table)
    return naming[0] if column is None and naming else column


def _is_split(cell: str) -> bool:
    return bool(split_names.split_word(cell)) and set(split_names.other_words(cell)) <= {
        "public",
        "private",
    }


def unknown_split(where: str, cell: str) -> InputError:
    """Return the error for a cell that should name a split."""
    return InputError(
        f"{where}: the split should be train, val or test, but is {cell!r}. For 0, 1 and 2 in that "
        "order, name the column in dataset.split_column."
    )


@dataclasses.dataclass(eq=False)
class Sheet:
    """A table of images. Its columns are known from its start; the rest is read on first use.

    Attributes:
        path: The file.
        folder: Its folder, relative to the data's.
        split: The word for the split that its name or its folder gives all its rows.
        is_applied: Whether the data has been split as it says.
    """

    path: Path
    folder: str
    split: str | None
    parsed: parsing.Parsed
    file_column: int
    roles: Roles
    dataset: DatasetSettings
    is_applied: bool = False

    @functools.cached_property
    def rows(self) -> list[TableRow]:
        """The line number and the cells of each row."""
        rows = self.parsed.read_rows()
        if not rows:
            raise InputError(f"{self.path}: has no rows below its header.")
        return rows

    @property
    def has_splits(self) -> bool:
        """Whether it puts its images in a split."""
        return bool(self.split or self.roles.flags) or self.roles.split is not None

    @property
    def target_names(self) -> list[str]:
        """The titles of the label columns, unless those are one-hot."""
        titles = self.parsed.header.titles
        return [] if self._is_one_hot else [titles[column] for column in self.roles.labels]

    def column(self, column: int, role: str, may_be_empty: bool = False) -> list[str]:
        """Return a column's cells."""
        for line, cells in self.rows:
            if "\n" in cells[column] or not cells[column]:
                parsing.checked(cells[column], role, self._where(line), may_be_empty)
        return [cells[column] for _, cells in self.rows]

    def files(self) -> list[str]:
        """Return each row's image, as it is written."""
        return self.column(self.file_column, "file")

    def splits(self) -> list[str | None]:
        """Return the word for each row's split, or None where the table does not say."""
        if self.roles.flags:
            return [self._flagged(line, cells) for line, cells in self.rows]
        if self.roles.split is None:
            return [self.split] * len(self.rows)
        cells = self.column(self.roles.split, "split")
        title = (
            self.path.stem if self.parsed.is_list else self.parsed.header.titles[self.roles.split]
        )
        numbers = BY_NUMBER if "partition" in title.lower() or self.dataset.split_column else {}
        words = {cell: split_names.split_word(cell) or numbers.get(cell) for cell in set(cells)}
        for (line, _), cell in zip(self.rows, cells):
            if not words[cell]:
                raise unknown_split(self._where(line)(), cell)
        return [words[cell] for cell in cells]

    def labels(self) -> list[str]:
        """Return each row's label. Several are joined by `LIST_MARK`; a missing one is empty."""
        cells = [self.column(column, "label", may_be_empty=True) for column in self.roles.labels]
        if not self._is_one_hot:
            texts = [LIST_MARK.join(row) if any(row) else "" for row in zip(*cells)]
            plain = {text: normalize_nfc(_unbracketed(text)) for text in set(texts)}
            return [plain[text] for text in texts]
        titles = [normalize_nfc(self.parsed.header.titles[column]) for column in self.roles.labels]
        texts = []
        for (line, _), *row in zip(self.rows, *cells):
            truths = [self._truth(line, cell) for cell in row] if any(row) else []
            present = [title for title, is_present in zip(titles, truths) if is_present]
            texts.append(parsing.as_cell(present) if truths else "")
        return texts

    def folds(self) -> list[int] | None:
        """Return each row's fold, if the table has a column of them."""
        if self.roles.fold is None:
            return None
        cells = self.column(self.roles.fold, "fold", may_be_empty=True)
        found = [re.fullmatch(r"(?i)(?:fold)?[-_ ]?([0-9]{1,6})(\.0)?", cell) for cell in cells]
        return [int(match[1]) for match in found if match] if all(found) else None

    @property
    def _is_one_hot(self) -> bool:
        is_regression = self.dataset.task == "regression"
        labels = self.roles.labels
        return len(labels) > 1 and not is_regression and self.roles.are_binary(labels)

    def _truth(self, line: int, cell: str) -> bool:
        if cell.lower() not in TRUTHS:
            raise InputError(f"{self._where(line)()}: should have 0 or 1, but has {cell!r}.")
        return TRUTHS[cell.lower()]

    def _flagged(self, line: int, cells: list[str]) -> str:
        flags = self.roles.flags
        true = [split for column, split in flags.items() if self._truth(line, cells[column])]
        others = (split for split in split_names.SPLITS if split not in flags.values())
        return max(true, key=split_names.SPLITS.index) if true else next(others, split_names.TEST)

    def _where(self, line: int) -> Callable[[], str]:
        return lambda: f"{self.path}, line {line}"


def open_sheet(
    path: Path,
    folder: str,
    split: str | None,
    dataset: DatasetSettings,
    content: bytes | None = None,
    may_list_stems: bool = False,
) -> Sheet | None:
    """Return the sheet in a file, or None if it names no images.

    Args:
        path: The file.
        folder: Its folder, relative to the data's.
        split: The word for the split of all its rows, if its name or its folder gives one.
        dataset: The config's `dataset` section, which may name columns.
        content: The file's bytes, if it is inside an archive.
        may_list_stems: Whether a list counts although its names have no extension.
    """
    parsed = _parse(path, dataset, content, may_list_stems)
    if parsed is None:
        return None
    table, header, sample = str(path), parsed.header, parsed.sample
    if parsed.is_list:
        roles = _roles_of_a_list(path, parsed, dataset)
        return Sheet(path, folder, split, parsed, 0, roles, dataset)
    column = file_column(table, header, sample, dataset.file_column)
    if column is None:
        return None
    roles = Roles(table, header, sample, [column], dataset)
    return Sheet(path, folder, split, parsed, column, roles, dataset)


def _parse(
    path: Path, dataset: DatasetSettings, content: bytes | None, may_list_stems: bool
) -> parsing.Parsed | None:
    name, suffix = str(path), path.suffix.lower()
    if suffix == ".parquet":
        records = None if content else parquet_source.read_records(path)
        return None if records is None else parsing.whole(*parsing.from_records(records))

    def read_all() -> str:
        return (
            read_text(path, limits.TABLE_BYTES) if content is None else decode_text(content, name)
        )

    if suffix == ".mat":
        return parsing.parse_mat_list(path)
    if suffix == ".json":
        return parsing.parse_json_splits(read_all(), may_list_stems)
    if suffix == ".jsonl":
        return parsing.whole(*parsing.read_json_lines(read_all(), name))
    start = read_first_lines(path, _START_BYTES) if content is None else read_all()[:_START_BYTES]
    files = [title_key(dataset.file_column)] if dataset.file_column else FILE_TITLES
    return parsing.parse_text(name, start, read_all, files, LABEL_TITLES, may_list_stems)


def _roles_of_a_list(path: Path, parsed: parsing.Parsed, dataset: DatasetSettings) -> Roles:
    """Decide whether what follows the file on each line is a label, a split, or unknown."""
    rests = {rest for _, rest in parsed.sample}
    is_partition = "partition" in path.stem.lower() and rests <= BY_NUMBER.keys()
    header = parsed.header._replace(titles=["file", "partition" if is_partition else "rest"])
    plain = dataset.replace(label_column=None, split_column=None, group_column=None)
    roles = Roles(str(path), header, parsed.sample, [0], plain)
    if roles.labels and dataset.task != "multi-label" and any(map(_SEVERAL_COLUMNS.search, rests)):
        roles.labels, roles.doubt = [], "it has several columns, but no header row; add one"
    elif roles.labels and dataset.label_column:
        roles.labels, roles.doubt = [], "it has no header row, which dataset.label_column needs"
    return roles


def _unbracketed(cell: str) -> str:
    """Return a cell such as ['cat', 'dog'] as a list."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    items = (item.strip().strip("\"'") for item in cell[1:-1].split(","))
    return parsing.as_cell(list(filter(None, items)))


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
            files = [file for file in files if not split_names.other_words(file.stem)]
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
    splits = split_names.resolve_split_names(dict(enumerate(sheet.split for sheet in by_length)))
    chosen: dict[tuple, Sheet] = {}
    for number, sheet in enumerate(by_length):
        if number not in splits:
            continue
        sheet.split = splits[number]
        is_part = "part" in split_names.words(sheet.path.stem)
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
        files += filter(is_file, nested)
    if split_names.split_word(root.name):  # the list of val/ is beside it
        beside = (root.absolute().parent / f"{root.name}{suffix}" for suffix in SUFFIXES)
        files += [file for file in beside if file.is_file()]
    return [file for file in dict.fromkeys(files) if _may_be_a_sheet(file)]


def _may_be_a_sheet(file: Path) -> bool:
    if file.suffix.lower() == ".mat":
        return (
            split_names.words(file.stem)[1:] == ("list",) and walk.size_of(file) < _MOST_LIST_BYTES
        )
    if file.suffix.lower() == ".json":
        is_about_splits = split_names.split_word(file.stem) or "split" in file.stem.lower()
        return bool(is_about_splits) and walk.size_of(file) < _MOST_LIST_BYTES
    return file.suffix.lower() in ("", *SUFFIXES) and not _ABOUT_OTHER_THINGS.search(file.stem)


def _opened(file: Path, folder: str, dataset: DatasetSettings, book: ledger.Ledger) -> Sheet | None:
    by_name = split_names.split_word(file.stem)
    try:
        sheet = open_sheet(
            file, folder, by_name or split_names.split_word(folder), dataset, None, bool(by_name)
        )
    except InputError as error:
        if by_name and not split_names.subject_of(file.stem):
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
