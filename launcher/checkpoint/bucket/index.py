"""The one object that a commit replaces: the list of a run's files, and who holds the run."""

import dataclasses
import json
import re
import uuid
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from launcher.checkpoint.names import NO_INDEX, OBJECTS
from launcher.core.arrays import digest
from launcher.core.errors import InputError

PART_BYTES = 8 << 20
_FORMAT = 1
_OWN_KEY = re.compile(rf"{OBJECTS}/[^/]+\.[0-9a-f]{{16}}-[0-9]+")


class Entry(NamedTuple):
    """Where a file's content is.

    A file that the launcher uploaded is the objects KEY-0, KEY-1, ..., with a digest for each. One
    that another tool copied in is the object `key`, and has no digests.
    """

    key: str
    size: int
    digests: tuple[str, ...] = ()

    @classmethod
    def of_json(cls, values: list) -> Self:
        key, size, digests = values
        return cls(key, size, tuple(digests))

    def objects(self) -> list[str]:
        return [f"{self.key}-{number}" for number in range(len(self.digests))] or [self.key]


Files = Mapping[str, Entry]  # by the path within the run folder


@dataclasses.dataclass(frozen=True)
class Index:
    """The content of the index.

    Attributes:
        files: The run's files, or None where the objects are laid out as a run folder is.
        holder: The id of the start that holds the lease, or "".
        lease_seconds: For how long an unchanged index must be watched before its holder is dead.
        progress: How far the holder has trained, for `status`.
    """

    files: Files | None = None
    holder: str = ""
    lease_seconds: float = 0.0
    progress: dict[str, Any] | None = None

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        """Read an index. `name` is for messages."""
        if content == NO_INDEX:
            return cls()
        try:
            record = json.loads(content)
            if record["format"] != _FORMAT:
                raise InputError(f"{name}: has format {record['format']}. Upgrade launcher.")
            if record.pop("checksum") != digest(json.dumps(record)):
                raise ValueError("its checksum is wrong")
            files = record["files"] and {n: Entry.of_json(e) for n, e in record["files"].items()}
            paths = [path for n, entry in (files or {}).items() for path in (n, entry.key)]
            if not all(map(stays_inside, paths)):
                raise ValueError("it names a file outside the run")
            return cls(
                files, record["holder"], float(record["lease_seconds"]), record.get("progress")
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{name}: is damaged ({error}). Restore it from a copy or an earlier version."
            ) from error

    def serialise(self) -> bytes:
        """Give bytes that no other write has had, since S3's ETag is a hash of them."""
        record = {"format": _FORMAT, "nonce": uuid.uuid4().hex, **vars(self)}
        return json.dumps({"checksum": digest(json.dumps(record))} | record).encode()


def new_key(name: str) -> str:
    """Give a key that is never used again. It begins with the file's name, for people and tools."""
    readable = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-150:]
    return f"{OBJECTS}/{readable}.{uuid.uuid4().hex[-16:]}"


def is_own_key(key: str) -> bool:
    """Tell a part that a launcher has uploaded from any other object."""
    return bool(_OWN_KEY.fullmatch(key))


def keys_of(files: Files | None) -> set[str]:
    return {key for entry in (files or {}).values() for key in entry.objects()}


def stays_inside(name: str) -> bool:
    """Tell whether a relative path names a file inside its folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
