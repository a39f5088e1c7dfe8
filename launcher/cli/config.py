"""The `config` command."""

import argparse
import json
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from launcher.cli import flags
from launcher.config.settings import Settings, aliases_of, section_in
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

    config = configure(experiment, layers)
    if arguments.json:
        sys.stdout.write(to_json(config.model_dump(mode="json")).decode())
    else:
        sys.stdout.write(commented_yaml(config))


def commented_yaml(settings: Settings) -> str:
    """Return every key with its value and documentation, as YAML that `--config` accepts."""
    return "\n".join(_lines(settings, "")).strip() + "\n"


def _lines(settings: Settings, indent: str) -> Iterator[str]:
    values = settings.model_dump(mode="json")
    aliases = aliases_of(type(settings))
    for name, field in type(settings).model_fields.items():
        if not indent:
            yield ""
        alias_note = f"Alias: {aliases[name]}." if name in aliases else ""
        yield from _comment(f"{field.description or ''} {alias_note}", indent)
        value = getattr(settings, name)
        if isinstance(value, Settings):
            yield f"{indent}{name}:"
            yield from _lines(value, indent + "  ")
            continue
        item = section_in(field.annotation)
        if item:
            yield from _comment(f"Keys of each: {', '.join(item.model_fields)}.", indent)
        yield f"{indent}{name}: {json.dumps(values[name])}"


def _comment(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        " ".join(text.split()), 110, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}# "
    )
