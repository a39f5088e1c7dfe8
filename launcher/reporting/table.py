"""Tables for the terminal."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from launcher.reporting.summary import as_text


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """Return `rows` as left-aligned columns. Control characters are shown as spaces."""
    cells = [[printable(as_text(cell)) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", disable_numparse=True)


def printable(text: str) -> str:
    """Return `text` with spaces for its control characters."""
    return "".join(char if char.isprintable() else " " for char in text)
