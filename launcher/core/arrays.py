"""Names for the NumPy values that cross every layer, and the seeds that make them."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = Mapping[str, Array]  # by variable name
Numbered = tuple[Array, Sequence[Array]]  # a batch's example numbers, and an array for each input


def derive_seed(*parts: object) -> int:
    """Return a 63-bit seed that depends on `parts` alone, in every process."""
    return (
        int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1
    )


def generator(*parts: object) -> np.random.Generator:
    """Return a random generator that depends on `parts` alone, which are plain Python values."""
    return np.random.default_rng(derive_seed(*parts))


def digest(*parts: Array | bytes | str) -> str:
    """Return a short fingerprint of arrays, bytes and text."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            state.update(f"{len(part)}:".encode())
            state.update(part.encode(errors="surrogateescape") if isinstance(part, str) else part)
    return state.hexdigest()[:20]


def weights_digest(weights: Weights) -> str:
    """Return a fingerprint of the names and the values of variables."""
    return digest(*(part for name in sorted(weights) for part in (name, weights[name])))


def first_not_finite(arrays: Weights) -> str | None:
    """Return the name of an array that holds a NaN or an infinity, if there is one."""
    floats = (name for name, array in arrays.items() if array.dtype.kind == "f")
    return next((name for name in floats if not np.isfinite(arrays[name]).all()), None)


def viewable(image: Array) -> Array:
    """Return an image as grey or RGB: its first three bands, or its two as red and green."""
    if image.shape[2] == 2:
        return np.pad(image, ((0, 0), (0, 0), (0, 1)))
    return image[..., :3]
