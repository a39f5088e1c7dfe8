"""Decodes a whole data set to find images that are damaged, duplicated, or in both splits."""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from launcher.core.arrays import digest
from launcher.core.console import Progress
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.dataflows.datasets.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import DatasetSplits, Subset

_AT_ONCE = 1024


def audit(data: DatasetSplits) -> dict[str, Any]:
    """Return the findings of `check-data`. Images are duplicates if their pixels are equal."""
    splits = {
        name: split
        for name, split in (("train", data.train), ("val", data.val))
        if split is not None
    }
    unreadable: list[str] = []
    places: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
    total = sum(map(len, splits.values()))
    with (
        ThreadPoolExecutor(usable_cpus()) as pool,
        contextlib.closing(Progress("checking", total)) as progress,
    ):
        for name, split in splits.items():
            for start in range(0, len(split), _AT_ONCE):
                rows = split.rows[start : start + _AT_ONCE].tolist()
                for row, found in zip(rows, pool.map(_pixels_digest, [split] * len(rows), rows)):
                    if isinstance(found, InputError):
                        unreadable.append(str(found).partition(" Replace or remove it")[0])
                    else:
                        places[found].append((name, row))
                    progress.advance()
    doubled = [group for group in places.values() if len(group) > 1]

    def files(group: list[tuple[str, int]]) -> list[str]:
        image_sources = ((name, splits[name].image_source, row) for name, row in group)
        return [
            f"{name} {image_source.where(row)}"
            if image_source.name(row) == str(row)
            else image_source.where(row)
            for name, image_source, row in image_sources
        ]

    counts = {
        name: collections.Counter(split.labels.tolist())
        for name, split in splits.items()
        if split.labels is not None
    }
    return {
        "layout": data.layout,
        "images": {name: len(split) for name, split in splits.items()},
        "unreadable": unreadable,
        "duplicates": [files(group) for group in doubled if len(dict(group)) < len(group)],
        "in_both_splits": [files(group) for group in doubled if len(dict(group)) > 1],
        "classes": {
            class_name: {name: count[label] for name, count in counts.items()}
            for label, class_name in enumerate(data.class_names)
            if any(count[label] for count in counts.values())
        },
    }


def _pixels_digest(split: Subset, row: int) -> str | InputError:
    try:
        pixels = split.image_source.image(row, split.decoding)
        if isinstance(split.image_source, AnnotatedSource):
            split.image_source.annotation(row)
    except InputError as error:
        return error
    return digest(pixels)
