"""Images as the codes of a frozen encoder.

Each is encoded once, and kept in the cache for later starts.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from launcher.core.arrays import Array
from launcher.core.console import Progress
from launcher.core.environment import usable_cpus
from launcher.dataflows.cache import cache_path, read_cached, write_cached
from launcher.dataflows.examples import Example, Examples, Order
from launcher.dataflows.images import ImageExamples
from launcher.dataflows.stream import in_order

_BATCH = 64  # fixed, so that the codes do not depend on the config


@dataclasses.dataclass(frozen=True)
class CodeExamples(Examples):
    """Each example is (int32 codes, int32 label)."""

    images: ImageExamples
    codes: Array
    own_order: Callable[[int], Order] | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def load(self, index: int, rng: np.random.Generator) -> Example:
        return self.load_many(np.asarray(index))

    def load_many(self, indices: Array) -> Example:
        return self.codes[indices].astype(np.int32), self.images.labels(indices)

    def order(self, seed: int) -> Order:
        return self.own_order(seed) if self.own_order else super().order(seed)

    def name(self, index: int) -> str:
        return self.images.name(index)

    def fingerprint(self) -> str:
        return self.images.fingerprint()


def encoded(
    images: ImageExamples, encode: Callable[[Iterator], Iterator[Array]], encoder_fingerprint: str
) -> CodeExamples:
    """Return the codes of all images, from the cache if it has them.

    `encode` turns (indices, [images]) batches into batches of codes.
    """
    key = images.split.cache_key()
    cache = (
        cache_path("codes", key, encoder_fingerprint, repr((images.crop, images.split.decoding)))
        if key
        else None
    )
    if cache and (saved := read_cached(cache)):
        return CodeExamples(images, saved["codes"])
    parts = []
    with contextlib.closing(Progress("encoding", len(images))) as progress:
        for codes in encode(
            (at, batch[:1])
            for at, batch in in_order(images, range(len(images)), _BATCH, usable_cpus())
        ):
            parts.append(codes.astype(np.min_scalar_type(codes.max())))
            progress.advance(len(codes))
    examples = CodeExamples(images, np.concatenate(parts))
    if cache:
        write_cached(cache, {"codes": examples.codes})
    return examples
