"""The flags that several commands share, and the objects that their values describe."""

import argparse
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.assembly.request import Request
from launcher.compat.startup import start_tensorflow
from launcher.core.environment import local_path, place_of
from launcher.core.paths import given_path

if TYPE_CHECKING:
    from launcher.inference.trained import Trained


def command_parser(
    commands: Any, name: str, command: Callable[[argparse.Namespace], int | None]
) -> argparse.ArgumentParser:
    """Add the subcommand `name`, and return its parser.

    `command` takes the parsed arguments and returns the exit status, or None for 0. Its docstring
    is the help text.
    """
    parser = commands.add_parser(
        name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
    )
    parser.set_defaults(command=command)
    return parser


def add_experiment(parser: argparse.ArgumentParser) -> None:
    """Add the EXPERIMENT argument."""
    parser.add_argument(
        "experiment",
        metavar="EXPERIMENT",
        help="a built-in experiment (see `launcher list`), FILE.py:Class or MODULE:Class",
    )


def add_config_flags(parser: argparse.ArgumentParser, data: bool = True) -> None:
    """Add --config, --set and, if `data` is true, --data."""
    parser.add_argument("--config", metavar="FILE", help="a JSON or YAML config")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a config key, as in trainer.seed=1 (repeatable)",
    )
    if data:
        parser.add_argument(
            "--data",
            action="append",
            metavar="PATH",
            help="the data's folder or file, or a built-in name; repeat it to join data sets",
        )


def add_model_flags(parser: argparse.ArgumentParser, data: bool = True) -> None:
    """Add the config flags, --load, --gpus and --trust-code."""
    add_config_flags(parser, data)
    parser.add_argument(
        "--load",
        metavar="WEIGHTS",
        help="load weights from a run, a checkpoint, an .npz, a .safetensors or hf:OWNER/NAME",
    )
    parser.add_argument("--gpus", metavar="0,1", help="the GPUs to use (default: all)")
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="import a run's custom model even if you have never run its file",
    )


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `run` and `submit` share."""
    add_experiment(parser)
    add_model_flags(parser)
    parser.add_argument(
        "--dir",
        metavar="RUN",
        help="the run folder, or an s3://, gs:// or az:// URL (default: runs/EXPERIMENT)",
    )
    parser.add_argument(
        "--fork",
        metavar="RUN_OR_CHECKPOINT",
        help="start a new run as a copy of this one; --config and --set then change it",
    )
    parser.add_argument(
        "--trainer",
        metavar="TYPE",
        help="how devices share the work: auto (default), simple, replicated or parameter-server",
    )
    parser.add_argument(
        "--fake",
        action="store_true",
        help="train on constant input, to time the model without loading data",
    )
    parser.add_argument(
        "--force", action="store_true", help="delete the run's files, and start over"
    )
    parser.add_argument(
        "--allow-changes", action="store_true", help="resume even if the config or data has changed"
    )


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `eval` and `run --eval` share."""
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")
    parser.add_argument(
        "--split", metavar="NAME", help="evaluate on the train, val or test split (default: val)"
    )
    parser.add_argument(
        "--predictions", metavar="FILE.csv", help="write each example's prediction to this table"
    )
    parser.add_argument(
        "--sheet", metavar="FILE.png", help="draw the worst examples, with truth and prediction"
    )
    add_tta(parser)


def add_tta(parser: argparse.ArgumentParser) -> None:
    """Add --tta."""
    parser.add_argument(
        "--tta", action="store_true", help="test-time augmentation: average over flipped images"
    )


def add_trained_model(parser: argparse.ArgumentParser, data: bool = False) -> None:
    """Add the RUN argument and the model flags, which `open_target` reads."""
    parser.add_argument(
        "target",
        metavar="RUN",
        help="a run folder (its best checkpoint), a checkpoint, or an experiment with --load",
    )
    add_model_flags(parser, data)


def add_runs(parser: argparse.ArgumentParser) -> None:
    """Add the list of runs that `status` and `report` take."""
    parser.add_argument(
        "runs",
        nargs="*",
        type=lambda text: place_of(text, "RUN"),
        default=[Path("runs")],
        metavar="RUN",
        help="runs, or folders of them (default: runs)",
    )


def add_out(
    parser: argparse.ArgumentParser,
    metavar: str,
    meaning: str,
    default: str | None = None,
    takes_urls: bool = False,
) -> None:
    """Add --out, which is required unless it has a `default`."""
    parser.add_argument(
        "--out",
        type=path_of("--out", takes_urls),
        required=default is None,
        default=default,
        metavar=metavar,
        help=f"{meaning} (default: {default})" if default else meaning,
    )


def path_of(flag: str, takes_urls: bool = False) -> Callable[[str], Path]:
    """Return the argparse type for a path. Its errors name `flag`."""
    return lambda text: (given_path if takes_urls else local_path)(text, flag)


def at_least(minimum: int) -> Callable[[str], int]:
    """Return the argparse type for a whole number of at least `minimum`."""

    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"should be a whole number of at least {minimum}")
        return int(text)

    return whole_number


def flag_of(name: str) -> str:
    """Return the flag for an argument's name: `--dry-run` for `dry_run`."""
    return "--" + name.replace("_", "-")


def forwarded(arguments: argparse.Namespace, names: Iterable[str]) -> list[str]:
    """Return `--name=value` for each value of `names`, and `--name` for a switch."""
    values = {name: getattr(arguments, name) for name in names}
    return [
        flag_of(name) if value is True else f"{flag_of(name)}={value}"
        for name, given in values.items()
        for value in (given if isinstance(given, list) else [given])
        if value
    ]


def request_of(arguments: argparse.Namespace) -> Request:
    """Collect the config and model flags that this command has into a Request."""
    names = [field.name for field in dataclasses.fields(Request)]
    return Request(**{name: getattr(arguments, name) for name in names if name in arguments})


def open_target(arguments: argparse.Namespace) -> "Trained":
    """Start TensorFlow, and open the trained model that the RUN argument names."""
    start_tensorflow()
    from launcher.inference.trained import open_trained

    return open_trained(arguments.target, request_of(arguments))
