"""The `report` command."""

import argparse
from typing import Any

from launcher.cli import flags
from launcher.reporting.summary import summarise_all


def add_command(commands: Any) -> None:
    """Add `report` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "report", report)
    flags.add_runs(parser)
    flags.add_out(parser, "FILE.html", "the page to write", default="report.html")


def report(arguments: argparse.Namespace) -> None:
    """Write one self-contained HTML page that compares runs."""
    from launcher.inference.outputs import Outputs
    from launcher.reporting.report import PAGE_START, render_report

    summaries = summarise_all(arguments.runs)
    data = [summary.config.get("dataset.path") for summary in summaries]
    data += [path for each in summaries for path in each.config.get("dataset.more_paths") or ()]
    outputs = Outputs("--out", [], data)
    outputs.check(arguments.out, header=PAGE_START.encode())
    outputs.write(arguments.out, render_report(summaries).encode(errors="replace"))
    print(arguments.out)
