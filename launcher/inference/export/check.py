"""Trying an export on made-up inputs: against the checkpoint, and against the clock."""

import math
import statistics
import time
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from launcher.compat import single_images
from launcher.core.arrays import Array, generator
from launcher.core.errors import Failure
from launcher.inference.export.served import Network

TOLERANCE = 1e-4  # times an output's largest value, if that is above 1

_TRIES = 3
_ANY_SIZE = 71  # This is used where the model takes any size. No stride divides it.
_BENCHMARK_SECONDS = 2


def verify(
    network: Network, names: list[str], reference: Network, specs: Sequence[tf.TensorSpec]
) -> float:
    """Return the largest difference from `reference` at two batch sizes, or raise Failure.

    An argmax may flip on a near tie, so a mismatch is retried with other inputs.
    """
    for seed in range(_TRIES):
        differences: list[float] = []
        for count in (2 if single_images.are_slow() else 1, 3):
            arrays = [_test_input(spec, count, seed) for spec in specs]
            wanted, exported = reference(*arrays).values(), network(*arrays)
            differences += map(_difference, (exported[name] for name in names), wanted)
        if (worst := float(np.max(differences))) <= TOLERANCE:
            return worst
    raise Failure(
        f"The export differs from the checkpoint by {worst:.1e}, more than {TOLERANCE}, and was "
        "not written."
    )


def median_seconds(network: Network, specs: Sequence[tf.TensorSpec], count: int) -> float:
    """Time `network` on a batch of `count` examples."""
    return seconds_for(network, [_test_input(spec, count, 0) for spec in specs])


def seconds_for(network: Network, arrays: Sequence[Array]) -> float:
    """Return the median time of a call with these inputs."""
    network(*arrays)  # The first call warms up.
    times: list[float] = []
    while len(times) < 3 or sum(times) < _BENCHMARK_SECONDS:
        started = time.perf_counter()
        network(*arrays)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _difference(got: Array, wanted: Array) -> float:
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.shape != wanted.shape:
        return math.inf
    if wanted.dtype.kind in "OSU":
        texts = ([tf.compat.as_bytes(text) for text in array.flat] for array in (got, wanted))
        return 0.0 if next(texts) == next(texts) else math.inf
    differs = got != wanted  # so that a mask's -inf equals itself
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if wanted.dtype.kind == "f" else 1
    return np.abs(got[differs].astype(float) - wanted[differs]).max(initial=0) / scale


def _test_input(spec: tf.TensorSpec, count: int, seed: int) -> Array:
    """Return a batch of noisy waves, which excite a network more like photos than noise does.

    Whole numbers other than pixels are 0 or 1, which any table has. One an example, as a length
    is, is 1.
    """
    rng = generator("export", seed)
    shape = [count, *(side or _ANY_SIZE for side in spec.shape[1:])]
    phase = sum(indices * rng.uniform(0, 0.4) for indices in np.indices(shape, sparse=True))
    values = 0.5 + 0.4 * np.sin(phase) + rng.uniform(-0.1, 0.1, shape)
    if spec.dtype == tf.string:
        return np.where(values > 0.5, "1", "0").astype(object)
    if spec.dtype == tf.uint8:
        values *= 255
    elif not spec.dtype.is_floating:
        values = np.rint(values) if len(shape) > 1 else np.ones(shape)
    return values.astype(spec.dtype.as_numpy_dtype)
