"""The `status` command."""

import argparse
import shutil
import sys
import time
from typing import Any

from launcher.cli import flags
from launcher.core import signals
from launcher.core.files import to_csv, to_json
from launcher.reporting.summary import as_text, differing_keys, status_table, summarise_all

_REFRESH_SECONDS = 2
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_NO_TERMINAL = (120, 24)


def add_command(commands: Any) -> None:
    """Add `status` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "status", status)
    flags.add_runs(parser)
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print a JSON list")
    output_format.add_argument("--csv", action="store_true", help="print CSV")
    parser.add_argument(
        "--watch", action="store_true", help=f"refresh every {_REFRESH_SECONDS} s, until Ctrl-C"
    )


def status(arguments: argparse.Namespace) -> None:
    """Show each run's state, progress, best score and speed, and the config keys that differ."""
    if not arguments.watch:
        sys.stdout.write(_text(arguments))
        return
    while True:
        text = _text(arguments)
        print(_CLEAR_SCREEN + text if sys.stdout.isatty() else text, flush=True)
        time.sleep(_REFRESH_SECONDS)
        signals.check()


def _text(arguments: argparse.Namespace) -> str:
    summaries = summarise_all(arguments.runs)
    if not (arguments.json or arguments.csv):
        width = shutil.get_terminal_size(_NO_TERMINAL).columns
        # A program that reads the table needs each run's whole path.
        return status_table(summaries, width, may_cut_paths=sys.stdout.isatty()) + "\n"
    keys = differing_keys(summaries)
    records = [summary.record() for summary in summaries]
    configs = [{key: summary.config.get(key) for key in keys} for summary in summaries]
    if arguments.json:
        objects = [
            record
            | {
                "config": config,
                "slurm_jobs": summary.slurm_jobs,
                "lineage": [
                    point.model_dump(include={"run", "global_step"}) for point in summary.lineage
                ],
            }
            for record, config, summary in zip(records, configs, summaries)
        ]
        return to_json(objects).decode()
    rows = [_csv_cells(record | config) for record, config in zip(records, configs)]
    return to_csv([[*records[0], *keys], *rows]).decode(errors="replace")


def _csv_cells(values: dict[str, Any]) -> list[Any]:
    return [as_text(cell) if isinstance(cell, list | bool) else cell for cell in values.values()]
