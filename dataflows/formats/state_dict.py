"""Reads the tensors in a file of `torch.save`, without PyTorch.

Such a file holds pickles. They are parsed into plain values and never loaded: no name in them is
imported, and nothing is called.
"""

import io
import math
import pickletools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from launcher.core.arrays import Array
from launcher.core.errors import InputError

_LARGEST_FILE = 1 << 30
_DTYPES = {"Float": "<f4", "Half": "<f2", "Double": "<f8", "Long": "<i8", "Int": "<i4"}
_STORAGES = {f"torch {name}Storage": np.dtype(dtype) for name, dtype in _DTYPES.items()}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = ("GLOBAL", "BININT", "LONG1", "BINFLOAT", "BINUNICODE", "BINSTRING", "SHORT_BIN")
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class _Tensor(NamedTuple):
    storage: tuple[Any, ...]  # "storage", its type, its key, and more
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_state_dict(path: Path) -> dict[str, Array]:
    """Return the tensors of a state dict by name. Raises `InputError` for any other file."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over the limit of {_LARGEST_FILE:,} bytes")
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            tensors, content_of = _from_zip(file) if is_zip else _from_stream(file)
            if sum(math.prod(tensor.shape) for tensor in tensors.values()) > _LARGEST_FILE:
                raise ValueError("its tensors are larger than the file")
            return {
                name: _array(each, content_of(each.storage[2])) for name, each in tensors.items()
            }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.error) as error:
        raise InputError(
            f"{path}: cannot be read as a state dict of PyTorch ({error}). Fetch it again."
        ) from error


def _from_zip(file: IO[bytes]) -> tuple[dict[str, _Tensor], Callable[[str], bytes]]:
    archive = zipfile.ZipFile(file)
    if sum(member.file_size for member in archive.infolist()) > _LARGEST_FILE:
        raise ValueError(f"it unpacks to over {_LARGEST_FILE:,} bytes")
    folder = archive.namelist()[0].split("/")[0]
    tensors = _parsed(io.BytesIO(archive.read(f"{folder}/data.pkl")))
    return tensors, lambda key: archive.read(f"{folder}/data/{key}")


def _from_stream(file: IO[bytes]) -> tuple[dict[str, _Tensor], Callable[[str], bytes]]:
    """Read the format before PyTorch 1.6: five pickles, then each storage after its length."""
    *_, tensors, keys = [_parsed(file) for _ in range(5)]
    dtypes = {each.storage[2]: _STORAGES[each.storage[1]] for each in tensors.values()}
    contents = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        contents[key] = file.read(min(size, _LARGEST_FILE))
    return tensors, contents.__getitem__


def _array(tensor: _Tensor, content: bytes) -> Array:
    dtype = _STORAGES[tensor.storage[1]]
    offset, *strides = (dtype.itemsize * int(each) for each in (tensor.offset, *tensor.strides))
    # NumPy checks that the view lies within the bytes.
    return np.ndarray(tensor.shape, dtype, content, offset, strides).copy()


def _parsed(file: IO[bytes]) -> Any:
    """Return the value of the file's next pickle, in which a global is its name as text."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def popped(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(file):
        match name := opcode.name:
            case "PROTO" | "STOP":
                pass
            case "BINPERSID":  # A storage's description stands for the storage.
                pass
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "SETITEM" | "SETITEMS":
                items = popped(2 if name == "SETITEM" else None)
                stack[-1].update(_by_name(zip(items[::2], items[1::2])))
            case "APPEND" | "APPENDS":
                items = popped(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "REDUCE":
                stack.append(_built(*popped(2)))
            case "BUILD":  # the attributes of the dict
                stack.pop()
            case _ if name == "TUPLE" or name in _TUPLES:
                stack.append(tuple(popped(_TUPLES.get(name))))
            case _ if name in _CONSTANTS or name.startswith(_LITERALS):
                stack.append(_CONSTANTS.get(name, argument))
            case _:
                raise ValueError(f"it has the instruction {name}")
    return stack.pop()


def _built(function: Any, arguments: Any) -> Any:
    if function == "collections OrderedDict":
        return _by_name(arguments[0] if arguments else ())
    if function in ("torch._utils _rebuild_tensor", "torch._utils _rebuild_tensor_v2"):
        return _Tensor(*arguments[:4])
    if function == "torch._utils _rebuild_parameter":
        return arguments[0]
    raise ValueError(f"it asks to call {function if isinstance(function, str) else 'an object'}")


def _by_name(pairs: Any) -> dict[str, Any]:
    return {key: value for key, value in pairs if isinstance(key, str)}
