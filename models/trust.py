"""Which files of code the user has named. A run or an export can have only those imported.

The list is in the user's state folder, and holds paths as they were named. Links are not resolved,
since a file imports its neighbours from the folder of the link.
"""

import contextlib
import contextvars
import importlib.util
import json
from collections.abc import Iterator
from importlib.machinery import PathFinder

from launcher.core.console import log
from launcher.core.environment import state_folder
from launcher.core.errors import InputError

_LIST = "trusted-code"

_trusts_all = contextvars.ContextVar("trusts_all", default=False)


@contextlib.contextmanager
def trusting_all(is_on: bool) -> Iterator[None]:
    """Apply --trust-code to the block."""
    token = _trusts_all.set(is_on or _trusts_all.get())
    try:
        yield
    finally:
        _trusts_all.reset(token)


def remember(file: str) -> None:
    """Trust `file` from now on. In a home folder that cannot be written, nothing is kept."""
    if _is_remembered(file):
        return
    try:
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with (state_folder() / _LIST).open("a") as listed:
            listed.write(f"{json.dumps(file)}\n")
    except OSError as error:
        log.debug("%s is not remembered as trusted: %s", file, error)


def require(file: str, named_by: str) -> None:
    """Raise `InputError` unless the user trusts `file`, which the data `named_by` asks for."""
    if not (_trusts_all.get() or _is_remembered(file)):
        raise InputError(
            f"{named_by} needs code that you have not run on this machine:\n  {file!r}\n"
            "Read that file and what it imports. If you trust them, add --trust-code, or "
            "trust_code=True in Python."
        )


def file_of(module: str) -> str | None:
    """Return the file that importing `module` would run, without importing it or its parents."""
    top, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    for part in rest:
        if not (spec and spec.submodule_search_locations):
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec.origin if spec and spec.has_location else None


def _is_remembered(file: str) -> bool:
    try:
        return json.dumps(file).encode() in (state_folder() / _LIST).read_bytes().splitlines()
    except OSError:
        return False
