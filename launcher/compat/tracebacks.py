"""Finding the user's own line in an error, among the frames of the launcher and the libraries."""

import itertools
import sysconfig
import textwrap
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).absolute().parents[1]
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_NO_SOURCE = ("<", "__autograph_generated")  # how the names of such files begin
_MOST_FRAMES, _MOST_LINES, _WIDTH = 3, 5, 300


class UserError(NamedTuple):
    """An error's cause, and the user's frames that led to it, the innermost last."""

    frames: list[traceback.FrameSummary]
    cause: list[str]

    def line(self) -> str:
        """Return the place and the cause in one line."""
        last = self.frames[-1]
        return f"{Path(last.filename).name}:{last.lineno}: {self.cause[0]}"

    def __str__(self) -> str:
        return "\n".join([*map(place, self.frames[-_MOST_FRAMES:]), *self.cause])


def place(frame: traceback.FrameSummary) -> str:
    """Return a frame's file and line number, and its source on a second line."""
    return f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'


def in_user_code(error: BaseException) -> UserError | None:
    """Return where the user's code raised `error`, or built the op that did. None: it did not."""
    frames = _users(traceback.extract_tb(error.__traceback__))
    cause = "\n".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>"))
        cause = error.msg
    elif hasattr(error, "error_code") and (op := getattr(error, "op", None)):
        from launcher.compat.tensorflow_internals import error_reason

        frames, cause = frames + makers_of(op), f"{error_reason(error)}\nin the op {op.name}"
    lines = f"{type(error).__name__}: {cause}".splitlines()
    shown = [textwrap.shorten(line, _WIDTH, placeholder=" ...") for line in lines if line.strip()]
    return UserError(frames, shown[:_MOST_LINES]) if frames else None


def makers_of(op: Any) -> list[traceback.FrameSummary]:
    """Return the user's frames that built an op or, for a gradient's op, its forward op."""
    from launcher.compat.tensorflow_internals import forward_op

    return _users(traceback.FrameSummary(*frame[:3]) for frame in forward_op(op).traceback or ())


def _users(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """Return the user's frames that the launcher has called, without those that called it."""
    called = itertools.dropwhile(lambda frame: not _is_in(frame, [_PACKAGE]), frames)
    return [
        frame
        for frame in called
        if not _is_in(frame, [_PACKAGE, *_LIBRARIES])
        and not Path(frame.filename).name.startswith(_NO_SOURCE)
        and Path(frame.filename).is_file()
    ]


def _is_in(frame: traceback.FrameSummary, folders: Iterable[str | Path]) -> bool:
    return any(map(Path(frame.filename).absolute().is_relative_to, folders))
