"""Reading every mask before training, to report a wrong one and to learn what values mean."""

import contextlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from launcher.core.console import Progress, log
from launcher.core.environment import usable_cpus
from launcher.dataflows.cache import cache_path, read_cached, write_cached
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.formats.images import UnreadableImage

_CACHE_FROM_IMAGES = 2000

_WHITE = 255


class MaskContents(NamedTuple):
    """The distinct values and types in the mask at `where`."""

    where: str
    values: list[int]
    types: list[int] | None


def scan_masks(splits: Sequence[Subset]) -> list[MaskContents]:
    """Return the contents of each mask, and check its size against its image."""
    return [entry for split in splits for entry in _of_split(split)]


def warn_of_single_values(masks: Sequence[MaskContents]) -> None:
    """Name the masks that hold one value throughout. If all do, nothing can be learnt."""
    plain = [mask for mask in masks if len(mask.values) == 1]
    values = " or ".join(map(str, sorted({mask.values[0] for mask in plain})[:5]))
    if plain and len(plain) == len(masks):
        log.warning(
            "Every mask holds only %s, as %s does. Check how they were saved, and "
            "dataset.mask_values.",
            *(values, plain[0].where),
        )
    elif plain:
        log.info(
            "%d of %d masks, such as %s, hold only %s.",
            len(plain),
            len(masks),
            plain[0].where,
            values,
        )


def _of_split(split: Subset) -> list[MaskContents]:
    image_source, rows = split.image_source, split.rows.tolist()
    assert isinstance(image_source, AnnotatedSource)

    def contents(row: int) -> list[list[int] | None] | None:
        try:
            image_source.header(row)
        except UnreadableImage:
            return None  # reported, or replaced, when it is loaded
        return [
            None if plane is None else np.unique(plane).tolist()
            for plane in image_source.annotation(row)[:2]
        ]

    key = split.cache_key() if len(rows) >= _CACHE_FROM_IMAGES else None
    cache = cache_path("masks", key, image_source.reading()) if key else None
    if cache and (saved := read_cached(cache)):
        found = json.loads(saved["json"].tobytes())
    else:
        found = []
        with (
            ThreadPoolExecutor(usable_cpus()) as pool,
            contextlib.closing(Progress("checking masks", len(rows))) as bar,
        ):
            for mask_values in pool.map(contents, rows):
                found.append(mask_values)
                bar.advance()
        if cache:
            write_cached(cache, {"json": np.frombuffer(json.dumps(found).encode(), np.uint8)})
    return [
        MaskContents(image_source.mask_where(row), *mask_values)
        for row, mask_values in zip(rows, found)
        if mask_values
    ]


def marks_ignored_pixels(label: int, entries: Sequence[MaskContents]) -> bool | None:
    """Return whether `label` marks pixels to ignore, or None if no mask holds it.

    It belongs to an object if the ids of one mask count up through it, or if it is the white of
    black-and-white or grey masks.
    """
    masks = [set(entry.values if entry.types is None else entry.types) for entry in entries]
    holding = [values for values in masks if label in values]
    if not holding:
        return None
    if any(entry.types is not None for entry in entries):
        return True
    if label == _WHITE and all(values <= {0, 1} or values <= {0, _WHITE} for values in masks):
        return False
    if label == _WHITE and look_like_shades_of_grey(set().union(*masks)):
        return False
    return not (label >= _WHITE and any({label - 1, label + 1} & values for values in holding))


def look_like_shades_of_grey(values: set[int]) -> bool:
    """Return whether masks' values are like 0, 128 and 255, or a soft edge, rather than labels."""
    highest = max(values - {_WHITE}, default=0)
    is_odd = highest > _WHITE - 16 or len(values) < highest / 4
    return _WHITE in values and 64 <= highest < _WHITE and is_odd
