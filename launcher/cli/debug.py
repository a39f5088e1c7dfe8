"""The `debug` command."""

import argparse
import sys
from typing import Any

from launcher.cli import flags
from launcher.core.errors import InputError
from launcher.core.files import to_json
from launcher.reporting.summary import text_table

_COLUMNS = ("layer", "output", "parameters", "mean", "std", "zeros", "gradient norm")


def add_command(commands: Any) -> None:
    """Add `debug` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "debug", debug)
    flags.add_run_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--find-rate", action="store_true", help="instead, run a learning-rate range test"
    )
    flags.add_out(parser, "FILE.png", "the chart of --find-rate", "find-rate.png")


def debug(arguments: argparse.Namespace) -> None:
    """Take one batch through a model, show each layer, and try to overfit it. No run is written."""
    from launcher import api

    request = flags.request_of(arguments)
    chart = arguments.out if arguments.find_rate else None
    if chart and chart.suffix.lower() != ".png":
        raise InputError(f"--out {chart}: should end in .png.")
    found = api.debug(arguments.experiment, request, arguments.dir, arguments.json, chart)
    if arguments.json:
        sys.stdout.write(to_json(found).decode())
        return
    if chart:
        print(f"\n{found['advice']}\nThe chart is {chart}.")
        return
    print("\n" + text_table([_COLUMNS, *map(_cells, found["layers"])]) + "\n")
    if losses := found["overfit_losses"]:
        verdict = "fell" if found["loss_fell"] else "did not fall"
        change = f"from {losses[0]:.4g} to {losses[-1]:.4g}"
        print(f"In {len(losses)} steps on this batch the loss {verdict}: {change}.")
    print("\n".join(found["findings"]) or "No problem was found.")


def _cells(layer: dict[str, Any]) -> list[str]:
    layouts = {"parameters": ",", "mean": ".3g", "std": ".3g", "zeros": ".0%"}
    figures = ["" if layer[key] is None else format(layer[key], layouts[key]) for key in layouts]
    norm = "none" if layer["gradient_norm"] is None else f"{layer['gradient_norm']:.3g}"
    return [layer["name"], "x".join(map(str, layer["shape"] or ())), *figures, norm]
