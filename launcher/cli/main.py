"""The entry point of the command line.

Each command is a module with an `add_command` function. It imports TensorFlow only when it runs,
and only if it needs it, so that `--help`, `list` and `status` answer at once.
"""

import argparse
import importlib
import traceback
from collections.abc import Sequence

import launcher
from launcher.compat import tracebacks
from launcher.core import console
from launcher.core.console import log
from launcher.core.errors import Failure, Stopped
from launcher.core.files import NO_ROOM, unwritable
from launcher.core.objects import OBJECTS
from launcher.models.registry import trusting_all

# The order is that of --help.
_COMMANDS = (
    "run",
    "debug",
    "eval",
    "list",
    "config",
    "sample",
    "predict",
    "export",
    "status",
    "report",
    "sweep",
    "submit",
    "check-data",
    "doctor",
)


def parser(command: str = "") -> argparse.ArgumentParser:
    """Build the parser for `command`, or for all commands if that is none of them."""
    root = argparse.ArgumentParser(
        prog="launcher",
        description="Train vision models on machines that get preempted. "
        "To resume after a kill, run the same command again.",
        epilog="Exit status: 0 done, 1 failed, 2 bad input, "
        "128+N stopped by signal N after saving.",
    )
    root.add_argument("--version", action="version", version=launcher.__version__)
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    for name in [command] if command in _COMMANDS else _COMMANDS:
        importlib.import_module(f"launcher.cli.{name.replace('-', '_')}").add_command(commands)
    return root


def main(argv: Sequence[str]) -> int:
    """Run the command in `argv`, which omits the program's name, and return its exit status."""
    OBJECTS.forget()
    with console.captured():
        try:
            return _parse_and_run(argv)
        except Failure as failure:
            log.error("%s", failure)
            return failure.exit_status
        except Stopped as stopped:
            log.info("%s.", str(stopped).replace("stopped", "Stopped"))
            return stopped.exit_status
        except BrokenPipeError:
            return 1
        except Exception as error:
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                log.error("%s", unwritable(error.filename or "A temporary file", error))
                return 1
            if not (found := tracebacks.in_user_code(error)):
                traceback.print_exc()
                return 1
            log.debug("The whole trace:", exc_info=error)
            log.error("Your code failed. The whole trace is in %s\n%s", console.log_path(), found)
            return 1


def _parse_and_run(argv: Sequence[str]) -> int:
    try:
        arguments = parser(*argv[:1]).parse_args(argv)
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    arguments.argv = list(argv)
    with trusting_all(getattr(arguments, "trust_code", False)):
        return arguments.command(arguments) or 0
