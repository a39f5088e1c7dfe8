"""The table that `status` prints, laid out to fit a terminal."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from launcher.reporting.summary import Summary, as_text, differing_keys

_MAX_REASON_LENGTH = 60
_HEADER = ("run", "experiment", "state", "epochs", "step", "best", "images/s", "left")
_STATE = _HEADER.index("state")


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """Return `rows` as left-aligned columns. Control characters are shown as spaces."""
    cells = [[printable(as_text(cell)) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", disable_numparse=True)


def printable(text: str) -> str:
    """Return `text` with spaces for its control characters."""
    return "".join(char if char.isprintable() else " " for char in text)


def status_table(summaries: Sequence[Summary], width: int, may_cut_paths: bool) -> str:
    """Give a row for each run, with the keys that differ between the runs of its experiment.

    If that is wider than `width`, the keys and the reasons go below their rows.
    """
    records = [summary.record() for summary in summaries]
    names = [record["experiment"] for record in records]
    keys_of = {
        name: differing_keys([run for run, its in zip(summaries, names) if its == name])
        for name in dict.fromkeys(names)
    }
    configs = [
        {key: summary.config.get(key) for key in keys_of[name]}
        for summary, name in zip(summaries, names)
    ]
    for config, record in zip(configs, records):
        if record["forked_from"]:
            config["forked_from"] = f"{_short(record['forked_from'])}@{record['forked_at_step']}"
    rows = [list(_HEADER), *map(_cells, records)]
    if not any(record["seconds_left"] for record in records):
        rows = [row[:-1] for row in rows]

    keys = list(dict.fromkeys(key for config in configs for key in config))
    wide = [[*rows[0], *keys]]
    for row, record, config in zip(rows[1:], records, configs):
        wide.append([*row, *map(config.get, keys)])
        if reason := record["reason"]:
            is_long = len(reason) > _MAX_REASON_LENGTH
            wide[-1][_STATE] += f" ({reason[:_MAX_REASON_LENGTH]}{'...' if is_long else ''})"
    table = text_table(wide)
    if _width(table) <= width:
        return table

    header, *lines = (_fitted(rows, width) if may_cut_paths else text_table(rows)).splitlines()
    parts = [header]
    for line, record, config in zip(lines, records, configs):
        values = " ".join(f"{key}={as_text(value) or 'null'}" for key, value in config.items())
        parts += [line, *_indented(record["reason"], width), *_indented(values, width)]
    return "\n".join(parts)


def _cells(record: dict[str, Any]) -> list[Any]:
    """Shorten a run's record to the columns of `_HEADER`."""
    epochs = f"{record['epochs'] or 0}/{record['max_epochs'] or '?'}"
    metric, best = record["best_metric"], None
    if metric:
        best = f"{metric.removeprefix('validation_')} {as_text(record['best_value'])}"
    if speed := record["images_per_second"]:
        speed = round(speed) if speed >= 10 else round(speed, 2)
    left = record["seconds_left"] and _duration(record["seconds_left"])
    about = [record[name] for name in ("run", "experiment", "state")]
    return [*about, epochs, record["global_step"], best, speed, left]


def _short(location: str) -> str:
    """Give a path below the working folder as a relative one."""
    return location.removeprefix(f"{Path.cwd()}/")


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f}s"
    return f"{minutes}m" if minutes < 100 else f"{minutes // 60}h{minutes % 60:02d}m"


def _fitted(rows: list[list[Any]], width: int) -> str:
    """Give the table, with the starts of the runs' paths cut off as far as `width` demands."""
    longest = max(len(row[0]) for row in rows)
    room = max(longest - (_width(text_table(rows)) - width), 12)
    return text_table(
        [[run if len(run) <= room else "..." + run[3 - room :], *rest] for run, *rest in rows]
    )


def _indented(text: str, width: int) -> list[str]:
    return textwrap.wrap(
        printable(text), width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )


def _width(table: str) -> int:
    return max(map(len, table.splitlines()))
