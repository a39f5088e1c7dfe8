"""Writes a command's output files, but never over a run's file, an input or data."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from launcher.checkpoint.contents import is_reserved
from launcher.checkpoint.folder import RunFolder
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.files import write_output
from launcher.dataflows.cache import receipt
from launcher.dataflows.datasets.files.belonging import DataFiles
from launcher.dataflows.formats.images import IMAGE_SUFFIXES

# An existing file of one of these kinds is never replaced by an output of another kind.
_DATA_SUFFIXES = {".npz", ".npy", ".mat", ".tar", ".gz", ".csv", ".tsv"}
_SOURCE_SUFFIXES = {".json", ".yaml", ".yml", ".py"}
_WEIGHT_SUFFIXES = {".safetensors", ".index", ".data-00000-of-00001"}
_PROTECTED_SUFFIXES = IMAGE_SUFFIXES | _DATA_SUFFIXES | _SOURCE_SUFFIXES | _WEIGHT_SUFFIXES


class Outputs:
    """Guards one command's output files. Call `check` for all of them before the first `write`.

    Args:
        flag: The flag that names the output, for messages.
        inputs: The files that the command reads.
        data: The paths of its data sets.
    """

    def __init__(
        self, flag: str, inputs: Iterable[str | Path | None], data: Iterable[str | Path | None]
    ) -> None:
        self._flag = flag
        self._inputs = {Path(os.path.realpath(os.path.expanduser(path))) for path in inputs if path}  # noqa: PTH111
        self._data = [DataFiles(path) for path in {Path(path) for path in data if path}]
        self._has_written = self._has_warned = False

    def check(self, path: Path, suffixes: tuple[str, ...] = (), header: bytes = b"") -> None:
        """Raise InputError if `path` must not be written.

        `suffixes` are this output's own. A file that begins with `header` is an earlier output.
        """
        reason = self._reason_to_refuse(path, suffixes, header)
        if reason:
            raise InputError(f"{path}: {reason}, and is left alone. Choose another {self._flag}.")

    def write(self, path: Path, content: bytes) -> None:
        """Write a checked output, and warn once if it could be mistaken for an example."""
        is_new = not os.path.lexists(path)
        write_output(path, content)
        dataset = next((data for data in self._data if data.would_take(path)), None)
        if is_new and dataset and not self._has_warned:
            log.warning(
                "%s lies in the data folder %s. Move it, or it may be read as an example.",
                path,
                dataset.path,
            )
            self._has_warned = True
        is_inside = any(path.resolve().is_relative_to(data.path.resolve()) for data in self._data)
        # With a receipt, the next command can replace this file without listing the data.
        if is_inside or (self._data and not self._has_written):
            with contextlib.suppress(OSError):  # Without one, the data is checked as usual.
                receipt(path).parent.mkdir(parents=True, exist_ok=True)
                receipt(path).touch()
        self._has_written = True

    def _reason_to_refuse(self, path: Path, suffixes: tuple[str, ...], header: bytes) -> str | None:
        real = Path(os.path.realpath(path))
        for run, name in _places_in_runs(real):
            if is_reserved(name):
                return f"is a file of the run {run}"
        if not (os.path.isfile(real) and real.stat().st_size):  # noqa: PTH113  (Path raises for too long a name)
            return None
        if real in self._inputs:
            return "is one of the inputs"
        if receipt(real).exists() or (header and _begins_with(real, header)):
            return None
        for data in self._data:
            if data.holds(path):
                return f"is part of the data in {data.path}"
        if real.suffix.lower() in _PROTECTED_SUFFIXES - set(suffixes):
            return f"is a {real.suffix} file, which this command does not write"
        return None


def _places_in_runs(real: Path) -> Iterator[tuple[Path, str]]:
    """Yield each run that contains the path, with the path relative to it."""
    for folder in real.parents[:4]:
        if RunFolder(folder).is_run():
            yield folder, real.relative_to(folder).as_posix()


def _begins_with(path: Path, start: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False
