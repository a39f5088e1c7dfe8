"""A table or a list whose rows name images, and perhaps their labels, splits and groups."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path

from launcher.config.schema import DatasetSettings
from launcher.core import limits
from launcher.core.errors import InputError
from launcher.core.files import decode_text, read_first_lines, read_text
from launcher.dataflows.datasets.files.walk import normalize_nfc
from launcher.dataflows.datasets.splitting import names
from launcher.dataflows.datasets.tables import columns, parsing
from launcher.dataflows.formats import parquet, tables
from launcher.dataflows.formats.tables import LIST_MARK, TableRow, title_key

SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".jsonl", ".parquet")

_START_BYTES = 1 << 17
_BY_NUMBER = {"0": names.TRAIN, "1": names.VAL, "2": names.TEST}  # as in CelebA's partition
_SEVERAL_COLUMNS = re.compile(r"[\t,;]|\s[-+0-9.]+\s+[-+0-9.]+$|^[-+0-9.]+\s+[-+0-9.]+$")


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
    roles: columns.Roles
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
                tables.checked(cells[column], role, self._where(line), may_be_empty)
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
        numbers = _BY_NUMBER if "partition" in title.lower() or self.dataset.split_column else {}
        words = {cell: names.split_word(cell) or numbers.get(cell) for cell in set(cells)}
        for (line, _), cell in zip(self.rows, cells):
            if not words[cell]:
                raise columns.unknown_split(self._where(line)(), cell)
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
            texts.append(tables.as_cell(present) if truths else "")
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
        if cell.lower() not in columns.TRUTHS:
            raise InputError(f"{self._where(line)()}: should have 0 or 1, but has {cell!r}.")
        return columns.TRUTHS[cell.lower()]

    def _flagged(self, line: int, cells: list[str]) -> str:
        flags = self.roles.flags
        true = [split for column, split in flags.items() if self._truth(line, cells[column])]
        others = (split for split in names.SPLITS if split not in flags.values())
        return max(true, key=names.SPLITS.index) if true else next(others, names.TEST)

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
    column = columns.file_column(table, header, sample, dataset.file_column)
    if column is None:
        return None
    roles = columns.Roles(table, header, sample, [column], dataset)
    return Sheet(path, folder, split, parsed, column, roles, dataset)


def _parse(
    path: Path, dataset: DatasetSettings, content: bytes | None, may_list_stems: bool
) -> parsing.Parsed | None:
    name, suffix = str(path), path.suffix.lower()
    if suffix == ".parquet":
        records = None if content else parquet.read_records(path)
        return None if records is None else parsing.whole(*tables.from_records(records))

    def read_all() -> str:
        return (
            read_text(path, limits.TABLE_BYTES) if content is None else decode_text(content, name)
        )

    if suffix == ".mat":
        return parsing.parse_mat_list(path)
    if suffix == ".json":
        return parsing.parse_json_splits(read_all(), may_list_stems)
    if suffix == ".jsonl":
        return parsing.whole(*tables.read_json_lines(read_all(), name))
    start = read_first_lines(path, _START_BYTES) if content is None else read_all()[:_START_BYTES]
    files = [title_key(dataset.file_column)] if dataset.file_column else columns.FILE_TITLES
    return parsing.parse_text(name, start, read_all, files, columns.LABEL_TITLES, may_list_stems)


def _roles_of_a_list(path: Path, parsed: parsing.Parsed, dataset: DatasetSettings) -> columns.Roles:
    """Decide whether what follows the file on each line is a label, a split, or unknown."""
    rests = {rest for _, rest in parsed.sample}
    is_partition = "partition" in path.stem.lower() and rests <= _BY_NUMBER.keys()
    header = parsed.header._replace(titles=["file", "partition" if is_partition else "rest"])
    plain = dataset.replace(label_column=None, split_column=None, group_column=None)
    roles = columns.Roles(str(path), header, parsed.sample, [0], plain)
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
    return tables.as_cell(list(filter(None, items)))
