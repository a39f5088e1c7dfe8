"""Writes a command's output files, over nothing but an earlier output.

That is known by a receipt in the cache or, on any machine, by its content.
"""

import contextlib
import hashlib
import os
import re
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from launcher.checkpoint.contents import is_reserved
from launcher.checkpoint.folder import RunFolder
from launcher.core.arrays import digest
from launcher.core.errors import InputError
from launcher.core.files import is_stream, sync, temporary_folder, unwritable, write_outputs
from launcher.core.objects import OBJECTS
from launcher.core.paths import as_path, in_bucket, is_file
from launcher.dataflows.cache import receipt
from launcher.dataflows.datasets.membership import DataFiles
from launcher.dataflows.formats.images import IMAGE_SUFFIXES

# An existing file of one of these kinds is never replaced by an output of another kind.
_DATA_SUFFIXES = {".npz", ".npy", ".mat", ".tar", ".gz", ".csv", ".tsv"}
_SOURCE_SUFFIXES = {".json", ".yaml", ".yml", ".py"}
_WEIGHT_SUFFIXES = {".safetensors", ".index", ".data-00000-of-00001"}
_PROTECTED_SUFFIXES = IMAGE_SUFFIXES | _DATA_SUFFIXES | _SOURCE_SUFFIXES | _WEIGHT_SUFFIXES

MARK = b"written by launcher"

_MARKED_NEAR_AN_END = (".tif", ".mp4", ".geojson")
_PNG, _PNG_HEADER_BYTES = b"\x89PNG\r\n\x1a\n", 33
_TEXT_CHUNK = b"tEXtSoftware\0launcher"
_PNG_MARK = (
    struct.pack(">I", len(_TEXT_CHUNK) - 4)
    + _TEXT_CHUNK
    + struct.pack(">I", zlib.crc32(_TEXT_CHUNK))
)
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
        self._inputs = {_real(os.path.expanduser(path)) for path in inputs if path}  # noqa: PTH111
        self._data = [DataFiles(path) for path in {as_path(path) for path in data if path}]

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

    def write(self, path: Path, content: bytes, is_marked: bool = True) -> None:
        """Write a checked output."""
        self._check_header(path, content)
        self.write_together({path: marked_png(content) if is_marked else content})

    @contextlib.contextmanager
    def streaming(self, path: Path, is_unchecked: bool = False) -> Iterator[IO[bytes]]:
        """Yield a file that becomes an output if the block succeeds.

        If it `is_unchecked` so far, a file with the same content counts as an earlier output.
        """
        with drafting(path) as (draft, file):
            yield file
            file.flush()
            if is_unchecked:
                self.check(path, (path.suffix,), is_ours=holds(path, file))
            self._check_header(path, _start_of(draft, 1 << 16))
        _keep_receipt(path)

    def write_together(self, files: Mapping[Path, bytes]) -> None:
        """Write checked outputs that belong together. The one that others describe goes last."""
        write_outputs({path: content for path, content in files.items() if not in_bucket(path)})
        for path, content in files.items():
            if in_bucket(path):
                put(path, content)
            elif not content.startswith(_PNG_MARK, _PNG_HEADER_BYTES):
                _keep_receipt(path)

    def _check_header(self, path: Path, content: bytes) -> None:
        if path.suffix.lower() in (".csv", ".tsv") and _has_content(path):
            header = b"".join(content.partition(b"\n")[:2])
            is_ours = receipt(path).exists() or _start_of(path, len(header)) == header
            self._refuse(path, None if is_ours else _UNRELATED)

    def _refuse(self, path: Path, reason: str | None) -> None:
        if reason:
            raise InputError(f"{path}: {reason}, and is left alone. Choose another {self._flag}.")

    def _reason_to_refuse(
        self, path: Path, suffixes: tuple[str, ...], header: bytes, is_ours: bool
    ) -> str | None:
        real = _real(path)
        own_data = [  # A bucket has no links, and other data there may not be ours to list.
            data
            for data in self._data
            if not (in_bucket(path) or in_bucket(data.path)) or real.is_relative_to(data.path)
        ]
        for run, name in _places_in_runs(real):
            if is_reserved(name):
                return f"is a file of the run {run}"
        if not _has_content(path):
            taker = next((data for data in own_data if data.would_take(path)), None)
            return f"would be read as an example of the data in {taker.path}" if taker else None
        if real in self._inputs:
            return "is one of the inputs"
        if receipt(real).exists() or (header and _start_of(real, len(header)) == header):
            return None
        is_marked = _is_marked(real)
        if not (is_marked and real.suffix.lower() == ".png" and not self._is_in_data(real)):
            for data in own_data:
                if data.holds(path):
                    return f"is part of the data in {data.path}"
        if real.suffix.lower() in _PROTECTED_SUFFIXES - set(suffixes):
            return f"is a {real.suffix} file, which this command does not write"
        return None if is_ours or is_marked else _UNRELATED

    def _is_in_data(self, real: Path) -> bool:
        """Tell that without listing the data, which takes long for a large set."""
        return any(real.is_relative_to(data.path.resolve()) for data in self._data)


def put(path: Path, content: bytes | Path) -> None:
    """Write a file or an object whole, or not at all."""
    if in_bucket(path):
        bucket, key = OBJECTS.bucket_and_key(str(path))
        bucket.put(key, content)
    else:
        assert isinstance(content, bytes)
        write_outputs({path: content})


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield a draft and its open file, which take the place of `path` if the block succeeds."""
    with contextlib.ExitStack() as stack:
        is_local = not in_bucket(path) and not is_stream(path)
        folder = (
            _real(path).parent
            if is_local
            else stack.enter_context(temporary_folder("launcher-out-"))
        )
        draft = folder / f".partial-{digest(_real(path).name)}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with draft.open("w+b") as file:
                stack.callback(draft.unlink, missing_ok=True)
                yield draft, file
            if is_local:
                sync(draft)
                draft.replace(_real(path))
                sync(folder)
            else:
                put(path, draft if in_bucket(path) else draft.read_bytes())
        except OSError as error:
            raise unwritable(path, error) from error


def is_earlier_output(path: Path) -> bool:
    """Return whether the launcher has written this file."""
    return _has_content(path) and (receipt(path).exists() or _is_marked(path))


def holds(path: Path, content: IO[bytes]) -> bool:
    """Return whether a file is there, with this content."""
    if not _has_content(path):
        return False
    content.seek(0)
    with path.open("rb") as file:
        return len({hashlib.file_digest(each, "sha256").digest() for each in (file, content)}) == 1  # type: ignore[call-overload]


def ends_with(path: Path, comment: bytes) -> bool:
    """Return whether a file is a zip archive with this comment."""
    return _end_of(path, len(comment) + 2) == struct.pack("<H", len(comment)) + comment


def _real(path: Path | str) -> Path:
    return as_path(path).resolve() if in_bucket(path) else Path(os.path.realpath(path))


def _keep_receipt(path: Path) -> None:
    with contextlib.suppress(OSError):  # Without a receipt, the content decides.
        if not in_bucket(path):
            receipt(path).parent.mkdir(parents=True, exist_ok=True)
            receipt(path).touch()


def _has_content(path: Path) -> bool:
    return is_file(path) and not is_stream(path) and path.stat().st_size > 0


def marked_png(content: bytes) -> bytes:
    """Return a PNG with a note, which readers pass over, that the launcher wrote it."""
    if not content.startswith(_PNG):
        return content
    return content[:_PNG_HEADER_BYTES] + _PNG_MARK + content[_PNG_HEADER_BYTES:]


def _is_marked(path: Path) -> bool:
    start = _start_of(path, 1 << 16)
    if start.startswith(b"PK"):
        return ends_with(path, MARK)
    if path.suffix.lower() in _MARKED_NEAR_AN_END:
        return MARK in start[:4096] or MARK in _end_of(path, 4096)
    is_picture = start[_PNG_HEADER_BYTES:].startswith(_PNG_MARK)
    pattern = {".csv": _OUR_TABLE, ".tsv": _OUR_TABLE, ".json": _OUR_RESULTS}.get(
        path.suffix.lower()
    )
    return is_picture or bool(pattern and pattern.match(start))


def _places_in_runs(real: Path) -> Iterator[tuple[Path, str]]:
    """Yield each run that contains the path, with the path relative to it."""
    for folder in () if in_bucket(real) else real.parents[:4]:
        if RunFolder(folder).is_run():
            yield folder, real.relative_to(folder).as_posix()


def _end_of(path: Path, count: int) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(path.stat().st_size - count, 0))
        return file.read()
    return b""


def _start_of(path: Path, count: int) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(count)
    return b""
