"""Reads tables as people, spreadsheets and programs save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from launcher.core.errors import InputError

LIST_MARK = "\x1f"  # joins the items of a cell that holds a list

_SEPARATORS = ",\t;| "
_TITLE_LINES = 50  # how far down the header may be

# A column's role, and its lower-case names in order of preference.
ColumnTitles = Mapping[str, tuple[str, ...]]
TableRow = tuple[int, list[str]]  # a line's number and its cells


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
