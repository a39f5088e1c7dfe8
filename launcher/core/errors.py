"""The ways a command ends early. Each is shown as one message, with no traceback."""

import difflib
import signal
from collections.abc import Iterable, Sequence


class Failure(Exception):
    """The work could not be done, for the reason that the message gives. The exit status is 1."""

    exit_status = 1


class InputError(Failure):
    """A flag, a key or a file is wrong. The message names it and the cure. The status is 2."""

    exit_status = 2


class Diverged(Failure):
    """Training has reached numbers that are not finite, and would again if it were resumed."""


class Stopped(Exception):
    """The signal `signal_number` stopped the run, which has saved. The status is 128 plus it."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or all of them when none is near."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(wrong.lower(), choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"The choices are: {', '.join(choices)}."


def listing(items: Sequence[str], most: int = 20) -> str:
    """Return `items` as indented lines for a message, cut short after `most`."""
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *rest])
