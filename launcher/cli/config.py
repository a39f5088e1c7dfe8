"""The `config` command."""

import argparse
import sys
from typing import Any

from launcher.cli import flags
from launcher.core.files import to_json
from launcher.models import registry


def add_command(commands: Any) -> None:
    """Add `config` and its flags to the parser's subcommands."""
    parser = flags.command_parser(commands, "config", print_config)
    flags.add_experiment(parser)
    flags.add_config_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, without the comments")


def print_config(arguments: argparse.Namespace) -> None:
    """Print an experiment's whole config, with comments."""
    layers = flags.request_of(arguments).layers
    experiment = registry.find(arguments.experiment)
    from launcher.assembly.loading import configure
    from launcher.config.describe import commented_yaml

    config = configure(experiment, layers)
    if arguments.json:
        sys.stdout.write(to_json(config.model_dump(mode="json")).decode())
    else:
        sys.stdout.write(commented_yaml(config))
