"""The `run` command."""

import argparse
from typing import Any

from launcher.cli import flags
from launcher.cli.eval import evaluate
from launcher.core.errors import InputError


def add_command(commands: Any) -> None:
    """Add `run` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "run", run)
    flags.add_run_flags(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check config, data and graph, and print the plan"
    )
    parser.add_argument("--eval", action="store_true", help="evaluate, like the eval command")
    flags.add_eval_flags(parser)
    parser.add_argument("--until-epoch", type=float, help=argparse.SUPPRESS)  # given by `sweep`


def run(arguments: argparse.Namespace) -> None:
    """Train an experiment, or resume it where it stopped."""
    from launcher import api

    if arguments.eval:
        _evaluate_instead(arguments)
        return
    if any(getattr(arguments, name) for name in ("split", "json", "predictions", "sheet", "tta")):
        raise InputError("--tta, --split, --json, --predictions and --sheet need --eval.")
    api.run_request(arguments.experiment, flags.request_of(arguments), arguments.dir)


def _evaluate_instead(arguments: argparse.Namespace) -> None:
    """Handle `run --eval`, which evaluates the weights of --load, or else the run in --dir."""
    for name in ("fake", "force", "dry_run", "fork"):
        if getattr(arguments, name):
            flag = flags.flag_of(name)
            raise InputError(f"--eval cannot be combined with {flag}. Leave one out.")
    use_run_folder = arguments.dir and not arguments.load
    arguments.target = arguments.dir if use_run_folder else arguments.experiment
    evaluate(arguments)
