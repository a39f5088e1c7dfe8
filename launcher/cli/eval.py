"""The `eval` command."""

import argparse
import sys
from typing import Any

from launcher.cli import flags
from launcher.core.files import to_json


def add_command(commands: Any) -> None:
    """Add `eval` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "eval", evaluate)
    flags.add_trained_model(parser, data=True)
    flags.add_eval_flags(parser)


def evaluate(arguments: argparse.Namespace) -> None:
    """Evaluate a run, or an experiment with the weights of --load."""
    from launcher import api

    scores = api.evaluate(
        arguments.target,
        config=arguments.config,
        set=arguments.set,
        data=arguments.data,
        load=arguments.load,
        gpus=arguments.gpus,
        predictions=arguments.predictions,
        sheet=arguments.sheet,
        split=arguments.split,
        tta=arguments.tta,
    )
    if arguments.json:
        sys.stdout.write(to_json(scores).decode())
        return
    width = max(map(len, scores))
    for name, value in scores.items():
        number_format = ".6g" if isinstance(value, float) else ""
        print(f"{name:<{width}}  {value:{number_format}}")
