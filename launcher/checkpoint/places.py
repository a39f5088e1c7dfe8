"""Opening the folder, or the prefix in a bucket, that holds a run or a sweep."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoint.bucket.lease import Lease, read_index
from launcher.checkpoint.bucket.store import BucketStore
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.store import LocalStore, RunStore
from launcher.core.arrays import digest
from launcher.core.bucket import Bucket
from launcher.core.environment import Place, cache_folder
from launcher.core.files import write_file

_LEASE = ".sweep.json"


def store_at(place: Place) -> RunStore:
    return LocalStore(place) if isinstance(place, Path) else BucketStore(place)


class SweepStore:
    """The folder or the prefix `root`, with a sweep's trials and its own few files.

    Attributes:
        local: A folder on this machine, for the trials' output.
    """

    def __init__(self, root: Place) -> None:
        self.root = root
        self.local = root if isinstance(root, Path) else cache_folder() / "sweeps" / digest(root)
        self._lease: Lease | None = None

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep a second sweep out for the block."""
        with contextlib.ExitStack() as stack:
            if isinstance(self.root, Path):
                folder = RunFolder(self.root)
                stack.callback(folder.release)
                folder.create()
            else:
                bucket = Bucket(self.root)
                self._lease = Lease(bucket, _LEASE)
                stack.callback(self._lease.release)
                self._lease.acquire(read_index(bucket, _LEASE))
                self.local.mkdir(parents=True, exist_ok=True)
            yield

    def read(self, name: str) -> bytes | None:
        if not isinstance(self.root, Path):
            return Bucket(self.root).get(name)
        return (self.root / name).read_bytes() if (self.root / name).exists() else None

    def write(self, name: str, content: bytes) -> None:
        """Replace a file, all or none. A sweep in a bucket also gets a copy in `local`."""
        write_file(self.local / name, content)
        if self._lease and not isinstance(self.root, Path):
            self._lease.write()  # which raises if another sweep has taken over
            Bucket(self.root).put(name, content)
