"""`python -m launcher`."""

import io
import sys

from launcher.compat.startup import exit_quickly
from launcher.core import signals


def script() -> None:
    """Run a command, and leave without waiting for TensorFlow to take itself apart."""
    with signals.handled(may_exit=True):
        from launcher.cli.main import main

        # A name that the terminal cannot show is no reason to fail.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        exit_quickly(main(sys.argv[1:]))


if __name__ == "__main__":
    script()
