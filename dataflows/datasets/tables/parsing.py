"""Parsing CSV files and lists as people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from launcher.core import limits
from launcher.core.errors import Failure, InputError
from launcher.core.files import read_text
from launcher.dataflows.datasets import split_names
from launcher.dataflows.formats.images import IMAGE_SUFFIXES

LIST_MARK = "\x1f"  # joins the items of a cell that holds a list

_SEPARATORS = ",\t;| "
_TITLE_LINES = 50  # how far down the header may be

# A column's role, and its lower-case names in order of preference.
ColumnTitles = Mapping[str, tuple[str, ...]]
TableRow = tuple[int, list[str]]  # a line's number and its cells

_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
_IMAGE_NAME = re.compile(rf"(?i).*({_SUFFIX})")
_GAP = r"[\s,;|]"
_LISTED = re.compile(rf"""(?i)["']?(.+?(?:{_SUFFIX}))["']?(?:{_GAP}+(.*))?""")
_LISTED_STEM = re.compile(rf"""["']?(.+?)["']?(?:{_GAP}+(.*))?""")
_SAMPLED_ROWS = 200


class TableHeader(NamedTuple):
    """A table's first row."""

    line: int  # counted from 1; 0 if the table has no header
    separator: str
    titles: list[str]


def title_key(title: str) -> str:
    """Return a column's title without its case and its spacing."""
    return re.sub(r"[\s_-]+", "", title).lstrip("#").lower()


def first_rows(text: str) -> Iterator[TableHeader]:
    """Yield each of the first lines as each separator would split it, spaces last.

    In that order, a title in plain words does not pass for a header.
    """
    lines = [line[:100_000] for line in text[:1_000_000].split("\n")[:_TITLE_LINES]]
    for separators in (_SEPARATORS[:-1], " "):
        for number, line in enumerate(lines, 1):
            for separator in separators:
                cells = next(csv.reader([line], **_dialect(separator)), [])
                yield TableHeader(number, separator, [cell.strip() for cell in cells])


def find_header(text: str, required: Iterable[Sequence[str]]) -> TableHeader | None:
    """Return the first line that has one of each group of title keys."""
    groups = list(required)
    for header in first_rows(text):
        keys = set(map(title_key, header.titles))
        if all(not keys.isdisjoint(names) for names in groups):
            return header
    return None


def read_rows(text: str, name: str, header: TableHeader) -> Iterator[TableRow]:
    """Yield the non-empty rows below the header, each with a cell for every title."""
    start, separator, titles = header
    keys, width = list(map(title_key, titles)), len(titles)
    body = text.split("\n", start)[-1] if text.count("\n") >= start else ""
    rows, last_line = csv.reader(io.StringIO(body), **_dialect(separator)), start
    try:
        for row in rows:
            line, last_line = last_line + 1, start + rows.line_num
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if title_key(cells[0]) == keys[0] and list(map(title_key, cells[:width])) == keys:
                continue
            if any(cells[width:]):
                raise InputError(
                    f"{name}, line {line}: has more cells than the header. Quote cells with "
                    f"{separator!r}."
                )
            yield line, (cells + [""] * width)[:width]
    except csv.Error as error:
        raise InputError(
            f"{name}, line {last_line + 1}: cannot be read as a table ({error})."
        ) from error


def column_of(header: TableHeader, names: Iterable[str], table: str) -> int | None:
    """Return the index of the column that has the earliest of these title keys."""
    keys = list(map(title_key, header.titles))
    title = next((title for title in names if title in keys), None)
    if title is not None and keys.count(title) > 1:
        raise InputError(
            f"{table}, line {header.line}: two columns are called {title}. Rename one."
        )
    return None if title is None else keys.index(title)


def checked(cell: str, role: str, where: Callable[[], str], may_be_empty: bool = False) -> str:
    """Return a cell that is used, or raise `InputError` if it is empty or spans lines."""
    if "\n" in cell:
        raise InputError(f"{where()}: a cell runs over several lines. Is a quote left open?")
    if not (cell or may_be_empty):
        raise InputError(f"{where()}: the {role} is empty. Fill it in, or remove the row.")
    return cell


def read_table(
    text: str, name: str, required: ColumnTitles, optional: ColumnTitles | None = None
) -> Iterator[tuple[int, dict]]:
    """Yield the line number and the cells, by role, of each non-empty row below the header."""
    if not (header := find_header(text, required.values())):
        wanted = " and ".join(
            f"{role} ({', '.join(names[:4])})" for role, names in required.items()
        )
        raise InputError(f"{name}: has no header row with the columns {wanted}. Add one.")
    roles = {**required, **(optional or {})}
    columns = {role: column_of(header, names, name) for role, names in roles.items()}
    for line, cells in read_rows(text, name, header):
        where = f"{name}, line {line}".__str__
        yield (
            line,
            {
                role: checked(cells[column], role, where, role not in required)
                for role, column in columns.items()
                if column is not None
            },
        )


def read_json_lines(text: str, name: str) -> tuple[TableHeader, list[TableRow]]:
    """Return a file with one JSON object a line as a table."""
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line) if line.strip() else {}
            if not isinstance(record, dict):
                raise ValueError("it is no object")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {number}: is not valid JSON ({error}).") from error
        records.append(record)
    return from_records(records)


def from_records(records: list[dict[str, Any]]) -> tuple[TableHeader, list[TableRow]]:
    """Return records as a table, with a column for each key."""
    titles = list(dict.fromkeys(key for record in records for key in record))
    rows = [
        (number, [as_cell(record.get(title)) for title in titles])
        for number, record in enumerate(records, 1)
        if record
    ]
    return TableHeader(0, "", titles), rows


def as_cell(value: Any) -> str:
    """Return a typed value as text. A list of other than one item has `LIST_MARK` in it."""
    if isinstance(value, list):
        return LIST_MARK.join(map(str, value)) if value else LIST_MARK
    return "" if value is None else str(value).strip()


def _dialect(separator: str) -> dict:
    return {"delimiter": separator, "skipinitialspace": True}


class Parsed(NamedTuple):
    """A table's header, its first rows, and a function that reads all rows."""

    header: TableHeader
    sample: list[list[str]]
    read_rows: Callable[[], list[TableRow]]
    is_list: bool = False  # it has no header, and the two columns file and label


def is_image_name(cell: str) -> bool:
    """Return whether a cell ends like the name of an image."""
    return bool(_IMAGE_NAME.fullmatch(cell))


def whole(header: TableHeader, rows: list[TableRow]) -> Parsed:
    """Return a table that has been read already."""
    return Parsed(header, [cells for _, cells in rows[:_SAMPLED_ROWS]], lambda: rows)


def parse_text(
    name: str,
    start: str,
    read_all: Callable[[], str],
    file_titles: Sequence[str],
    label_titles: Sequence[str],
    may_list_stems: bool,
) -> Parsed | None:
    """Return the table in a text file, or None if it names no images.

    Args:
        name: The file, for messages.
        start: Its first lines.
        read_all: Returns its whole text.
        file_titles: The keys of the titles that a column of files may have.
        label_titles: Those of a column of labels.
        may_list_stems: Whether a list counts although its names have no extension.
    """
    header = find_header(start, [file_titles, label_titles]) or _header_above_images(start)
    header = header or next(_headers_with(start, file_titles), None)
    header = header or _header_for_later_files(start, may_list_stems)
    if header:
        sample = _sample(read_rows(start, name, header))
        return Parsed(header, sample, lambda: list(read_rows(read_all(), name, header)))
    has_suffixes = any(_LISTED.fullmatch(line) for _, line in _lines(start)[:50])
    if not (has_suffixes or may_list_stems) or not _lines(start):
        return None
    pattern = _LISTED if has_suffixes else _LISTED_STEM
    sample = _sample(_listed(start, name, pattern))
    return Parsed(
        TableHeader(0, " ", ["file", "label"]),
        sample,
        lambda: list(_listed(read_all(), name, pattern)),
        is_list=True,
    )


def read_fields(path: Path, expected: str, rest_is_one: bool = False) -> list[TableRow]:
    """Return the first two fields of each line of a published list. A first line may be a title.

    With `rest_is_one`, the second field runs to the end of the line.
    """
    rows = []
    for place, (number, line) in enumerate(_lines(read_text(path, limits.TABLE_BYTES))):
        first, *rest = re.split(f"{_GAP}+", line, maxsplit=1 if rest_is_one else 2)
        if rest and (place or re.search("[0-9.]", line)):
            rows.append((number, [first.strip('"'), rest[0].strip('"')]))
        elif place:
            raise InputError(f"{path}, line {number}: should be {expected}, but is {line[:60]!r}.")
    if not rows:
        raise InputError(f"{path}: no line is {expected}. Is it the right file?")
    return rows


def _headers_with(text: str, file_titles: Sequence[str]) -> Iterator[TableHeader]:
    """Yield the lines with a title of files, first those with as many cells as the next line."""
    rows, others = list(first_rows(text)), []
    for header in sorted(rows, key=lambda row: len(row.titles) == 1):
        if set(map(title_key, header.titles)).isdisjoint(file_titles):
            continue
        below = _next_row(rows, header)
        if below and len(below.titles) == len(header.titles):
            yield header
        elif header.separator != " " and header.titles[1:] and not is_image_name(header.titles[0]):
            others.append(header)
    yield from others


def _header_above_images(text: str) -> TableHeader | None:
    """Return the row above the first one with an image's name, if it has as many cells."""
    rows = list(first_rows(text))
    naming = [row for row in rows if len(row.titles) > 1 and any(map(is_image_name, row.titles))]
    if not naming:
        return None
    first = min(naming, key=lambda row: (row.separator == " ", row.line))
    above = [row for row in rows if row.separator == first.separator and row.line < first.line]
    header = next((row for row in reversed(above) if any(row.titles)), None)
    if header and first.separator == " " and not header.titles[-1]:
        header = header._replace(titles=header.titles[:-1])  # the line ends in a space
    if (
        header
        and len(header.titles) == len(first.titles) - 1 > 1
        and is_image_name(first.titles[0])
    ):
        header = header._replace(titles=["file", *header.titles])  # as R and CelebA write it
    if not header or len(header.titles) != len(first.titles) or sum(map(bool, header.titles)) < 2:
        return None
    is_data = any(_LISTED.fullmatch(title) for title in header.titles)
    return None if is_data or (first.separator == " " and header.titles[0] == "#") else header


def _header_for_later_files(text: str, is_named_as_split: bool) -> TableHeader | None:
    """Return titles for rows such as `TRAIN,a.png,cat` and `7 0 a.png`, which have none."""
    for _, separator, cells in (row for row in first_rows(text) if row.line == 1):
        at = next((at for at, cell in enumerate(cells) if is_image_name(cell)), None)
        if not at or (len(cells) < 3 and not is_named_as_split):
            continue
        if separator != " " or all(re.fullmatch("[0-9.]+", cell) for cell in cells[:at]):
            titles = [f"column {number}" for number in range(1, len(cells) + 1)]
            titles[0] = "index" if at > 1 and cells[0].isdecimal() else titles[0]  # MXNet's .lst
            return TableHeader(0, separator, titles)
    return None


def parse_json_splits(text: str, is_named_as_split: bool) -> Parsed | None:
    """Return the names in a train.json, or in {"train": [...], "val": [...]}, or else None."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    groups = content if isinstance(content, dict) else {"": content}
    is_by_split = not is_named_as_split and all(map(split_names.split_word, groups))
    are_names = (
        isinstance(each, list) and all(isinstance(name, str) for name in each)
        for each in groups.values()
    )
    if not (is_by_split or is_named_as_split) or not all(are_names):
        return None
    rows = [[name, key][: 1 + is_by_split] for key, listed in groups.items() for name in listed]
    header = TableHeader(0, "", ["file", "split"][: 1 + is_by_split])
    return whole(header, list(enumerate(rows, 1))) if rows else None


def parse_mat_list(path: Path) -> Parsed | None:
    """Return the `file_list` of a MATLAB file, as in Stanford Dogs, or None if it has none."""
    import scipy.io

    try:
        with path.open("rb") as file:
            found = scipy.io.loadmat(file, variable_names=["file_list"], squeeze_me=True)[
                "file_list"
            ]
    except Failure:
        raise
    except Exception:  # SciPy raises all kinds; the file is then named as unused
        return None
    rows = [[str(name).strip()] for name in np.ravel(found)]
    return whole(TableHeader(0, "", ["file"]), list(enumerate(rows, 1))) if rows else None


def _next_row(rows: list[TableHeader], header: TableHeader) -> TableHeader | None:
    below = (row for row in rows if row.separator == header.separator and row.line > header.line)
    return next((row for row in below if any(row.titles)), None)


def _lines(text: str) -> list[tuple[int, str]]:
    stripped = (line.strip().strip(",;|").strip() for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(stripped, 1) if line and line[0] != "#"]


def _listed(text: str, name: str, pattern: re.Pattern[str]) -> Iterator[TableRow]:
    """Yield the file and the rest of each line, from the first that names a file."""
    started = False
    for number, line in _lines(text):
        if len(line) < 65_536 and (match := pattern.fullmatch(line)):
            started = True
            yield number, [match[1].strip(), (match[2] or "").strip("\"' ")]
        elif started:
            raise InputError(f"{name}, line {number}: should name an image, but is {line[:60]!r}.")


def _sample(rows: Iterable[TableRow]) -> list[list[str]]:
    """Return the first rows. A fault among them is reported when all are read."""
    sample = []
    try:
        for _, cells in rows:
            sample.append(cells)
            if len(sample) == _SAMPLED_ROWS:
                break
    except InputError:
        pass
    return sample
