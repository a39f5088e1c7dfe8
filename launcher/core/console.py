"""The terminal gets our own few lines.

They, and everything that the libraries say, also go to the run's log.
"""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from launcher.core import crashes

log = logging.getLogger("launcher")  # info and above reach the terminal; debug reaches only the log
log.setLevel(logging.DEBUG)
log.propagate = False

_LIBRARIES = (
    "tensorflow",
    "tensorpack",
    "absl",
    "py.warnings",
    "huggingface_hub",
    "PIL",
    "tifffile",
    "tf2onnx",
)
_PLAIN_PROGRESS_SECONDS = 30
_sink: IO[bytes] | None = None
_path: Path | None = None  # of the sink, once that is a log
_owns_descriptor = False
_borrowed: dict[logging.Logger, tuple[list[logging.Handler], bool]] = {}  # handlers, and propagate


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # a closed terminal is no reason to lose a run
            if sys.stderr.isatty():
                from tqdm import tqdm

                tqdm.write(prefix + record.getMessage(), file=sys.stderr)
            else:
                print(prefix + record.getMessage(), file=sys.stderr, flush=True)


class _LogFile(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _sink is not None:
            # A full disk is reported by the checkpoint that meets it.
            with contextlib.suppress(OSError, ValueError):
                _sink.write(self.format(record).encode(errors="backslashreplace") + b"\n")


_log_file = _LogFile()
_log_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
_terminal = _Terminal(logging.INFO)
log.handlers = [_terminal, _log_file]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Let only errors reach the terminal inside the block."""
    _terminal.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _terminal.setLevel(logging.INFO)


def quiet_libraries() -> None:
    """Point the libraries' loggers at the log, until `captured` ends.

    Call it again after an import that adds a handler of its own.
    """
    if _sink is None or os.environ.get("LAUNCHER_VERBOSE"):
        return
    for logger in map(logging.getLogger, _LIBRARIES):
        own = [handler for handler in logger.handlers if handler is not _log_file]
        if logger not in _borrowed:
            _borrowed[logger] = own, logger.propagate
        elif own:  # the library has just been imported, and now prints for itself
            _borrowed[logger] = _borrowed[logger][0] + own, False
        logger.handlers, logger.propagate = [_log_file], False


@contextlib.contextmanager
def quiet_root_logger() -> Iterator[None]:
    """Point the root logger at the log, around a library that has none of its own."""
    root = logging.getLogger()
    handlers, root.handlers = root.handlers, [_log_file]
    try:
        yield
    finally:
        root.handlers = handlers


def _return_loggers(stand_in: IO[str], stderr: IO[str]) -> None:
    """Undo `quiet_libraries`. A handler that was made meanwhile writes to the real stderr."""
    quiet_libraries()
    while _borrowed:
        logger, (handlers, propagate) = _borrowed.popitem()
        logger.handlers, logger.propagate = handlers, propagate
    for logger in map(logging.getLogger, ("", *_LIBRARIES)):
        for handler in logger.handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is stand_in:
                handler.setStream(stderr)


@contextlib.contextmanager
def captured() -> Iterator[None]:
    """Hold back what the libraries say, native code included, until `attach_log` names a file."""
    global _sink, _path, _owns_descriptor
    if _sink is not None:
        yield
        return
    reporting = contextlib.ExitStack()
    reporting.enter_context(crashes.reported())
    _sink = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    _owns_descriptor = not os.environ.get("LAUNCHER_VERBOSE")
    original, terminal = sys.stderr, os.dup(2)
    if _owns_descriptor:
        if original is sys.__stderr__:
            sys.stderr = os.fdopen(
                terminal, "w", buffering=1, errors="backslashreplace", closefd=False
            )
        os.dup2(_sink.fileno(), 2)
    was_capturing_warnings = warnings.showwarning.__module__ == logging.__name__
    logging.captureWarnings(True)
    quiet_libraries()
    try:
        yield
    finally:
        logging.captureWarnings(was_capturing_warnings)
        _return_loggers(sys.stderr, original)
        sys.stderr = original
        os.dup2(terminal, 2)
        os.close(terminal)
        _sink.close()
        _sink = _path = None
        reporting.close()


def attach_log(path: Path) -> None:
    """Append what was held back to `path`, and all that follows."""
    global _sink, _path
    if _sink is None:
        return
    held, _sink, _path = _sink, path.open("ab", buffering=0), path
    if _owns_descriptor:
        os.dup2(_sink.fileno(), 2)
    with held, contextlib.suppress(OSError):
        held.seek(0)
        shutil.copyfileobj(held, _sink)


def log_path() -> Path | None:
    """Return the log's file. A command that has written no run gets a temporary one."""
    if _path is None:
        descriptor, name = tempfile.mkstemp(".log", "launcher-")
        os.close(descriptor)
        attach_log(Path(name))
    return _path


class Progress:
    """Shows a bar on a terminal, and otherwise a plain line every half minute."""

    def __init__(self, title: str, total: int | None, done: int = 0) -> None:
        self._title, self._total, self._done = title, total, done
        self._first, self._started = done, time.monotonic()
        self._last_line = self._started
        self._bar: Any = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            layout = (
                "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left"
            )
            self._bar = tqdm(
                desc=title,
                total=total,
                initial=done,
                leave=False,
                dynamic_ncols=True,
                bar_format=total and layout,
            )

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._last_line > _PLAIN_PROGRESS_SECONDS:
            self._last_line = time.monotonic()
            if self._total and self._done > self._first and not note:
                pace = (self._last_line - self._started) / (self._done - self._first)
                note = f"{duration(pace * max(self._total - self._done, 0))} left"
            log.info("  %s: %d/%s %s", self._title, self._done, self._total or "?", note)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f}s"
    return f"{minutes}m" if minutes < 100 else f"{minutes // 60}h{minutes % 60:02d}m"
