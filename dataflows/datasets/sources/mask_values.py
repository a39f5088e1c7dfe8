"""Decides from all masks together whether their labels are indices, colours or alpha."""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from launcher.core.arrays import digest
from launcher.core.console import log
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.dataflows.cache import cache_path, read_cached, write_cached
from launcher.dataflows.datasets.splits import EncodedSource, evenly_spaced
from launcher.dataflows.formats.masks import Colours, Looks, MaskValues, looks_of

_SAMPLED = 128
_CACHE_FROM_MASKS = 2000
_MOST_COLOURS = 256


def infer_mask_values(
    sources: Sequence[EncodedSource], instances: bool
) -> tuple[MaskValues, Colours]:
    """Return what holds the labels and, if that is the colour, the colour of each label.

    Raises:
        InputError: The palettes differ, and neither indices nor colours are clearly meant.
    """
    sample = (_looks(each, row) for each in sources for row in evenly_spaced(len(each), _SAMPLED))
    if not any(looks and (looks.palette or looks.is_transparent) for looks in sample):
        return "index", ()
    found = [pair for source in sources for pair in _distinct_looks(source)]
    visible = {colour for _, looks in found for colour in looks.visible}
    owners = {pair: where for where, looks in reversed(found) for pair in looks.palette.items()}
    by_index = dict(owners.keys())
    colours = sorted({colour for _, colour in owners})
    has_only_opacity = len(visible) <= 1 and len(colours) <= 1
    has_moved_alpha = len(visible) <= 1 and len(by_index) < len(owners)
    if any(looks.is_transparent for _, looks in found) and (has_only_opacity or has_moved_alpha):
        log.info("The masks are drawn in their alpha channel (dataset.mask_values).")
        return "alpha", ()
    clashes = [
        (at, colour) for at, colour in owners if by_index[at] != colour and not (instances and at)
    ]
    has_moved = len(owners) > len(colours)  # a colour has two indices
    is_grey = all(len(set(colour)) == 1 for colour in colours)
    is_black_and_white = set(colours) == {(0, 0, 0), (255, 255, 255)}
    is_usual = all(at in ((1, 255) if colour[0] else (0,)) for at, colour in owners)
    if is_grey and (clashes or has_moved or (is_black_and_white and not is_usual)):
        log.info("The masks' greys are the labels, and not their indices (dataset.mask_values).")
        return "grey", ()
    if not clashes:
        return "index", ()
    if has_moved and len(colours) <= _MOST_COLOURS and not instances:
        log.info("The masks' palettes differ, so the labels are their colours: %s", colours)
        return "index", [(red, green, blue) for red, green, blue in colours]
    index, colour = clashes[0]
    raise InputError(
        f"The masks' palettes differ: index {index} is {list(colour)} in {owners[index, colour]}, "
        f"but {list(by_index[index])} in {owners[index, by_index[index]]}. If the colours are the "
        "labels, list them in dataset.colours. If the indices are, set dataset.mask_values to "
        "index."
    )


def _looks(source: EncodedSource, row: int) -> Looks | None:
    with contextlib.suppress(InputError):  # which is raised again when the mask is read
        return looks_of(source.encoded(row), source.where(row))
    return None


def _distinct_looks(source: EncodedSource) -> list[tuple[str, Looks]]:
    """Return the masks that each show something that none before it does."""
    version = source.version() if len(source) >= _CACHE_FROM_MASKS else None
    cache = version and cache_path("palettes", digest(source.fingerprint(), version))
    if cache and (saved := read_cached(cache)):
        rows = saved["rows"].tolist()
    else:
        rows, seen = [], set[tuple]()
        with ThreadPoolExecutor(usable_cpus()) as pool:
            for row, looks in enumerate(
                pool.map(_looks, [source] * len(source), range(len(source)))
            ):
                facts = {*looks.palette.items(), looks[1:]} if looks else set()
                if not facts <= seen:
                    rows.append(row)
                    seen |= facts
        if cache:
            write_cached(cache, {"rows": np.array(rows, np.int64)})
    return [(source.where(row), looks) for row in rows if (looks := _looks(source, row))]
