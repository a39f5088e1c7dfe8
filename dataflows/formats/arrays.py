"""Reads IDX, npy and npz files. Nothing is unpickled.

`np.load` is not used, because it allocates whatever a header claims before reading any of it.
"""

import contextlib
import gzip
import io
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np

from launcher.core import limits
from launcher.core.arrays import Array
from launcher.core.errors import InputError
from launcher.core.paths import on_disk

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zlib.error,
    struct.error,
)
_CHUNK = 1 << 24


def read_idx(path: Path) -> Array:
    """Return the array in an IDX file, plain or gzipped."""
    try:
        with path.open("rb") as raw:
            file = (
                cast(IO[bytes], gzip.GzipFile(fileobj=raw))
                if raw.peek(2)[:2] == b"\x1f\x8b"
                else raw
            )
            zeros, kind, dimensions = struct.unpack(">HBB", file.read(4))
            if zeros or kind not in _IDX_TYPES or not 1 <= dimensions <= 4:
                raise ValueError("it does not start as one")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            array = _read_body(file, shape, np.dtype(_IDX_TYPES[kind]), str(path))
            if file.read(1):
                raise ValueError("it is longer than its header says")
            return array
    except _DAMAGE as error:
        raise InputError(
            f"{path}: cannot be read as an IDX file ({error}). Download it again."
        ) from error


@contextlib.contextmanager
def _reported_npy(name: Path | str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(
            f"{name}: cannot be read as a .npy file ({error}). Save it again."
        ) from error


def read_npy(path: Path) -> Array:
    """Return the array in a file written by `numpy.save`."""
    with _reported_npy(path), path.open("rb") as file:
        return _read_npy(file, str(path))


def decode_npy(content: bytes, name: str) -> Array:
    """Return the array in the bytes of such a file."""
    with _reported_npy(name):
        return _read_npy(io.BytesIO(content), name)


def map_npy(path: Path) -> Array:
    """Return the array in a file written by `numpy.save`, without reading it."""
    with _reported_npy(path):
        _check_size(path.stat().st_size, str(path))
        with on_disk(path) as file:
            return np.asarray(np.lib.format.open_memmap(file, "r"))  # which never unpickles


def read_npz(path: Path | IO[bytes]) -> dict[str, Array]:
    """Return the arrays in a file written by `numpy.savez`, by name."""
    arrays = {}
    try:
        with (
            path.open("rb") if isinstance(path, Path) else path as raw,
            zipfile.ZipFile(raw) as archive,
        ):
            _check_size(sum(member.file_size for member in archive.infolist()), str(path))
            for member in archive.namelist():
                if member.endswith(".npy"):
                    with archive.open(member) as file:
                        arrays[member.removesuffix(".npy")] = _read_npy(file, f"{path}: {member}")
    except (*_DAMAGE, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path}: cannot be read as an .npz file ({error}). Save it again."
        ) from error
    return arrays


def _read_npy(file: IO[bytes], name: str) -> Array:
    major, _ = np.lib.format.read_magic(file)
    read_header = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{name}: holds pickled Python objects, which are never loaded. Save plain arrays."
        )
    return (
        _read_body(file, shape[::-1], dtype, name).T
        if fortran_order
        else _read_body(file, shape, dtype, name)
    )


def _check_size(size: int, name: str) -> None:
    if size > limits.ARRAY_BYTES:
        raise InputError(
            f"{name}: claims {size:,} bytes, past the limit of {limits.ARRAY_BYTES:,}. Is it "
            "damaged?"
        )


def _read_body(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, name: str) -> Array:
    size = math.prod(shape) * dtype.itemsize
    _check_size(size, name)
    body = bytearray()  # grows with what is really there, not with what is claimed
    while len(body) < size:
        if not (chunk := file.read(min(_CHUNK, size - len(body)))):
            raise ValueError(f"it ends after {len(body):,} of {size:,} bytes")
        body += chunk
    return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
