"""Atomic writes, temporary folders, and text in the encodings that people save it in."""

import contextlib
import csv
import errno
import fcntl
import io
import json
import math
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from launcher.core import signals
from launcher.core.arrays import digest
from launcher.core.errors import Failure, InputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


_IN_USE = ".lock"


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link(source: Path, target: Path) -> None:
    """Give a file a second name or, on a file system without hard links, a copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that durably takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically and durably."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def write_outputs(files: Mapping[Path, bytes]) -> None:
    """Write files that the user asked for, and the folders above them.

    None is replaced until all are on the disk, and the last never stands beside older others. A
    draft that SIGKILL leaves is hidden, and goes with the next write of its file.
    """
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            if is_stream(path):
                path.write_bytes(content)
        with signals.deferred():
            for path, content in files.items():
                if not is_stream(path):
                    real = path.resolve()
                    real.parent.mkdir(parents=True, exist_ok=True)
                    drafts[real] = real.with_name(f".partial-{digest(real.name)}")
                    drafts[real].write_bytes(content)
                    sync(drafts[real])
            if len(drafts) > 1:
                real.unlink(missing_ok=True)
            for real, draft in drafts.items():
                draft.replace(real)
                sync(real.parent)
    except OSError as error:
        raise unwritable(path, error) from error
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()
    signals.check()


def is_stream(path: Path) -> bool:
    """Tell a pipe or a device, such as /dev/stdout, which is written to and never replaced."""
    names_a_descriptor = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return names_a_descriptor or (path.exists() and not path.is_file())


def unwritable(path: Path | str, error: OSError) -> Failure:
    """Return the error to show for an output that cannot be written."""
    if error.errno in NO_ROOM:
        return Failure(f"{path}: cannot be written ({error.strerror}). Make room, and try again.")
    return InputError(f"{path}: cannot be written ({error.strerror}). Choose another place.")


def to_json(value: Any) -> bytes:
    """Return strict JSON, in which a number that is not finite becomes null."""
    return (json.dumps(_finite(value), indent=2, allow_nan=False) + "\n").encode()


def stream_json(value: Any, file: IO[bytes], indent: bytes = b"\n") -> None:
    """Write what `to_json` would return. An iterator, alone or in a dict, stands for a list."""
    if isinstance(value, dict) and any(isinstance(each, Iterator) for each in value.values()):
        items: Any = ((json.dumps(key).encode() + b": ", each) for key, each in value.items())
    elif isinstance(value, Iterator):
        items = ((b"", each) for each in value)
    else:
        items = None
        file.write(to_json(value)[:-1].replace(b"\n", indent))
    if items:
        start, end, count = *((b"{", b"}") if isinstance(value, dict) else (b"[", b"]")), 0
        for count, (key, each) in enumerate(items, 1):
            file.write((start if count == 1 else b",") + indent + b"  " + key)
            stream_json(each, file, indent + b"  ")
        file.write((indent if count else start) + end)
    file.write(b"\n" * (indent == b"\n"))


def to_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """Return CSV in which a cell that looks like a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}"
            if isinstance(cell, str) and cell.lstrip(" ")[:1] in set("=+-@\t\r")
            else cell
            for cell in row
        ]
        for row in rows
    )
    return text.getvalue().encode(errors="surrogateescape")


def read_text(path: Path, most_bytes: int) -> str:
    """Return the text of a file. One of more than `most_bytes` raises `InputError`."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            content = (
                b""
                if size > most_bytes
                else file.read(size + 1 if size else min(most_bytes, 1 << 26) + 1)
            )
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    if max(size, len(content)) > most_bytes:
        raise InputError(
            f"{path}: is larger than the limit of {most_bytes:,} bytes. Is it the right file?"
        )
    return decode_text(content, str(path))


def read_first_lines(path: Path, most_bytes: int) -> str:
    """Return the text of the whole lines within a file's first `most_bytes` bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    line_end = max(content.rfind(b"\n"), content.rfind(b"\r"))
    if len(content) == most_bytes and line_end > 0:
        # An even offset beside a line end lies between two characters in every encoding.
        content = content[: line_end + line_end % 2]
    return decode_text(content, str(path))


def decode_text(content: bytes, name: str) -> str:
    """Return UTF-8, UTF-16, UTF-32 or Windows-1252 bytes as text, with newlines for line ends."""
    import chardet

    content = content.removesuffix(b"\x1a")  # the end-of-file mark of DOS
    found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)
    with contextlib.suppress(UnicodeDecodeError):
        if found["encoding"] and "\0" not in (text := content.decode(found["encoding"])):
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{name}: is not a text file. Save it as UTF-8 text.")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """Yield a folder that is locked while it is in use, and remove those that kills have left."""
    for left in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        with contextlib.suppress(OSError), (left / _IN_USE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.time() - left.stat().st_mtime > 1:  # or else its maker may be about to lock it
                shutil.rmtree(left)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name,
        Path(name, _IN_USE).open("wb") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(name).resolve()  # so that its paths read the same once they are resolved
