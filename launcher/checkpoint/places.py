"""Opening the folder, or the prefix in a bucket, that holds a run or a sweep."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from launcher.checkpoint.bucket.lease import Lease, read_index
from launcher.checkpoint.bucket.store import BucketStore
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import RANKING
from launcher.checkpoint.store import LocalStore, RunStore
from launcher.core.arrays import digest
from launcher.core.bucket import Bucket
from launcher.core.environment import Place, cache_folder
from launcher.core.files import write_outputs

_LEASE = ".sweep.json"


def store_at(place: Place) -> RunStore:
    return LocalStore(place) if isinstance(place, Path) else BucketStore(place)


@contextlib.contextmanager
def held(root: Place) -> Iterator[Path]:
    """Keep a second sweep out of `root`, and yield a local folder for the trials' output."""
    with contextlib.ExitStack() as stack:
        if isinstance(root, Path):
            folder = RunFolder(root)
            stack.callback(folder.release)
            folder.create()
            yield root
        else:
            bucket, logs = Bucket(root), cache_folder() / "sweeps" / digest(root)
            lease = Lease(bucket, _LEASE)
            stack.callback(lease.release)
            lease.acquire(read_index(bucket, _LEASE))
            logs.mkdir(parents=True, exist_ok=True)
            yield logs


def write_ranking(root: Place, table: bytes) -> None:
    if isinstance(root, Path):
        write_outputs({root / RANKING: table})
    else:
        Bucket(root).put(RANKING, table)
