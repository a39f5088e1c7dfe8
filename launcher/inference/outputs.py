"""Writes a command's output files, over nothing but an earlier output.

That is known by a receipt in the cache or, on any machine, by its content.
"""

import contextlib
import io
import os
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from launcher.checkpoint.contents import is_reserved
from launcher.checkpoint.folder import RunFolder
from launcher.core.errors import InputError
from launcher.core.files import is_stream, unwritable, write_outputs
from launcher.dataflows.cache import receipt
from launcher.dataflows.datasets.membership import DataFiles
from launcher.dataflows.formats.images import IMAGE_SUFFIXES

# An existing file of one of these kinds is never replaced by an output of another kind.
_DATA_SUFFIXES = {".npz", ".npy", ".mat", ".tar", ".gz", ".csv", ".tsv"}
_SOURCE_SUFFIXES = {".json", ".yaml", ".yml", ".py"}
_WEIGHT_SUFFIXES = {".safetensors", ".index", ".data-00000-of-00001"}
_PROTECTED_SUFFIXES = IMAGE_SUFFIXES | _DATA_SUFFIXES | _SOURCE_SUFFIXES | _WEIGHT_SUFFIXES

_PNG, _PNG_HEADER_BYTES = b"\x89PNG\r\n\x1a\n", 33
_TEXT_CHUNK = b"tEXtSoftware\0launcher"
_PNG_MARK = (
    struct.pack(">I", len(_TEXT_CHUNK) - 4)
    + _TEXT_CHUNK
    + struct.pack(">I", zlib.crc32(_TEXT_CHUNK))
)
_NPZ_MARK = b"written by launcher"
_OUR_TABLE = re.compile(rb"(file|id),[^\n]*\r\n")  # and `write` then compares the whole line
_OUR_RESULTS = re.compile(rb'\[\]\n|\[\n  \{\n    "image_id"[^}]*"score"[^}]*"file_name"')
_UNRELATED = "is not an earlier output of this command"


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

    def check(
        self, path: Path, suffixes: tuple[str, ...] = (), header: bytes = b"", is_ours: bool = False
    ) -> None:
        """Raise InputError if `path` must not be written.

        Args:
            path: The output.
            suffixes: Those of this kind of output.
            header: A file that begins with this is an earlier output.
            is_ours: Whether the caller has recognised the file as an earlier output.
        """
        self._refuse(path, self._reason_to_refuse(path, suffixes, header, is_ours))

    def check_folder(self, path: Path) -> None:
        """Find out now whether a file can be made beside `path`, and not after the work."""
        try:
            if path.is_dir():
                path.open("rb").close()
            if not is_stream(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise unwritable(path, error) from error

    def write(self, path: Path, content: bytes) -> None:
        """Write a checked output."""
        if path.suffix.lower() in (".csv", ".tsv") and _has_content(path):
            header = content.partition(b"\n")[0] + b"\n"
            is_ours = receipt(path).exists() or _start_of(path, len(header)) == header
            self._refuse(path, None if is_ours else _UNRELATED)
        self.write_together({path: _marked(path, content)})

    def write_together(self, files: Mapping[Path, bytes]) -> None:
        """Write checked outputs that belong together. The one that others describe goes last."""
        write_outputs(files)
        for path in (
            path for path in files if not files[path].startswith(_PNG_MARK, _PNG_HEADER_BYTES)
        ):
            with contextlib.suppress(OSError):  # Without a receipt, the content decides.
                receipt(path).parent.mkdir(parents=True, exist_ok=True)
                receipt(path).touch()

    def _refuse(self, path: Path, reason: str | None) -> None:
        if reason:
            raise InputError(f"{path}: {reason}, and is left alone. Choose another {self._flag}.")

    def _reason_to_refuse(
        self, path: Path, suffixes: tuple[str, ...], header: bytes, is_ours: bool
    ) -> str | None:
        real = Path(os.path.realpath(path))
        for run, name in _places_in_runs(real):
            if is_reserved(name):
                return f"is a file of the run {run}"
        if not _has_content(path):
            taker = next((data for data in self._data if data.would_take(path)), None)
            return f"would be read as an example of the data in {taker.path}" if taker else None
        if real in self._inputs:
            return "is one of the inputs"
        if receipt(real).exists() or (header and _start_of(real, len(header)) == header):
            return None
        is_marked = _is_marked(real)
        if not (is_marked and real.suffix.lower() == ".png" and not self._is_in_data(real)):
            for data in self._data:
                if data.holds(path):
                    return f"is part of the data in {data.path}"
        if real.suffix.lower() in _PROTECTED_SUFFIXES - set(suffixes):
            return f"is a {real.suffix} file, which this command does not write"
        return None if is_ours or is_marked else _UNRELATED

    def _is_in_data(self, real: Path) -> bool:
        """Tell that without listing the data, which takes long for a large set."""
        return any(real.is_relative_to(data.path.resolve()) for data in self._data)


def _has_content(path: Path) -> bool:
    # Path's methods raise for too long a name.
    return os.path.isfile(path) and not is_stream(path) and path.stat().st_size > 0  # noqa: PTH113


def _marked(path: Path, content: bytes) -> bytes:
    """Return a PNG or an .npz with a note, which readers pass over, that the launcher wrote it."""
    if content.startswith(_PNG):
        return content[:_PNG_HEADER_BYTES] + _PNG_MARK + content[_PNG_HEADER_BYTES:]
    if path.suffix.lower() != ".npz":
        return content
    file = io.BytesIO(content)
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = archive.comment or _NPZ_MARK
    return file.getvalue()


def _is_marked(path: Path) -> bool:
    start = _start_of(path, 1 << 16)
    if start.startswith(b"PK"):
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment == _NPZ_MARK
    is_picture = start[_PNG_HEADER_BYTES:].startswith(_PNG_MARK)
    pattern = {".csv": _OUR_TABLE, ".tsv": _OUR_TABLE, ".json": _OUR_RESULTS}.get(
        path.suffix.lower()
    )
    return is_picture or bool(pattern and pattern.match(start))


def _places_in_runs(real: Path) -> Iterator[tuple[Path, str]]:
    """Yield each run that contains the path, with the path relative to it."""
    for folder in real.parents[:4]:
        if RunFolder(folder).is_run():
            yield folder, real.relative_to(folder).as_posix()


def _start_of(path: Path, count: int) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(count)
    return b""
