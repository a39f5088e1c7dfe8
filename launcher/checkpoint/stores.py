"""Choosing the `RunStore` for a place."""

from pathlib import Path

from launcher.checkpoint.bucket.store import BucketStore
from launcher.checkpoint.local_store import LocalStore
from launcher.checkpoint.store import RunStore
from launcher.core.paths import Place


def store_at(place: Place) -> RunStore:
    return LocalStore(place) if isinstance(place, Path) else BucketStore(place)
