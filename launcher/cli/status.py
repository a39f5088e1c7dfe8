"""The `status` command."""

import argparse
import sys
from typing import Any

from launcher.cli import flags
from launcher.core.files import to_csv, to_json
from launcher.reporting.summary import as_text, differing_keys, summarise_all
from launcher.reporting.table import text_table

_MAX_REASON_LENGTH = 60
_TABLE_HEADER = ("run", "experiment", "state", "epochs", "step", "best", "images/s")


def add_command(commands: Any) -> None:
    """Add `status` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "status", status)
    flags.add_runs(parser)
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print a JSON list")
    output_format.add_argument("--csv", action="store_true", help="print CSV")


def status(arguments: argparse.Namespace) -> None:
    """Show each run's state, progress, best score and speed, and the config keys that differ."""
    summaries = summarise_all(arguments.runs)
    keys = differing_keys(summaries)
    records = [summary.record() for summary in summaries]
    configs = [{key: summary.config.get(key) for key in keys} for summary in summaries]
    runs = list(zip(records, configs))
    if arguments.json:
        objects = [
            record | {"config": config, "slurm_jobs": summary.slurm_jobs}
            for (record, config), summary in zip(runs, summaries)
        ]
        sys.stdout.write(to_json(objects).decode())
    elif arguments.csv:
        rows = [_csv_cells(record | config) for record, config in runs]
        sys.stdout.write(to_csv([[*records[0], *keys], *rows]).decode(errors="replace"))
    else:
        rows = [[*_table_cells(record), *config.values()] for record, config in runs]
        print(text_table([[*_TABLE_HEADER, *keys], *rows]))


def _csv_cells(values: dict[str, Any]) -> list[Any]:
    return [as_text(cell) if isinstance(cell, list | bool) else cell for cell in values.values()]


def _table_cells(record: dict[str, Any]) -> list[Any]:
    """Shorten a run's record to the columns of `_TABLE_HEADER`."""
    reason = record["reason"]
    if len(reason) > _MAX_REASON_LENGTH:
        reason = reason[:_MAX_REASON_LENGTH] + "..."
    state = f"{record['state']} ({reason})" if reason else record["state"]
    progress = f"{record['epochs'] or 0}/{record['max_epochs'] or '?'}"
    metric, best = record["best_metric"], None
    if metric:
        best = f"{metric.removeprefix('validation_')} {as_text(record['best_value'])}"
    speed = record["images_per_second"]
    if speed:
        speed = round(speed) if speed >= 10 else round(speed, 2)
    step = record["global_step"]
    return [record["run"], record["experiment"], state, progress, step, best, speed]
