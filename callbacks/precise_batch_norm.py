"""True BatchNorm statistics: Wu and Johnson, "Rethinking 'Batch' in BatchNorm", 2021."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from launcher.callbacks.base import Callback
from launcher.callbacks.inference_runner import out_of_memory
from launcher.core import signals
from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError, Stopped
from launcher.core.variables import AVERAGE, BATCH_NORMS

_SIGNAL = "(signal)"


class PreciseBatchNorm(Callback):
    """Before each evaluation, sets BatchNorm's statistics to the moments over training batches.

    Args:
        moments: Takes weights and a position in the stream. For each of some micro-batches of
            equal size, it yields every BatchNorm's [mean, variance] by name.
    """

    _chief_only = False

    def __init__(self, moments: Callable[[Weights, int], Iterator[dict[str, Array]]]) -> None:
        self._moments = moments

    def _setup_graph(self) -> None:
        if not tf.compat.v1.get_collection(BATCH_NORMS):
            raise InputError(
                "trainer.precise_batch_norm_steps needs a model that uses "
                "launcher.layers.batch_norm."
            )
        names = (variable.name for variable in tf.compat.v1.global_variables())
        self._prefix = AVERAGE if any(name.startswith(AVERAGE) for name in names) else ""

    def _trigger(self) -> None:
        if not self.trainer.evaluation_is_due():
            return
        cure = "Raise trainer.accumulation_steps."
        with out_of_memory("in trainer.precise_batch_norm_steps", cure):
            sums = self._own_sums()
        by_host = self.trainer.hosts.gather(sums | {_SIGNAL: np.array(signals.received())})
        if number := max(int(host[_SIGNAL]) for host in by_host):
            raise Stopped(number)
        values = {}
        for name in sums:
            count, total, squares = np.sum([host[name] for host in by_host], axis=0)
            mean = total / count
            values[f"{self._prefix}{name}/mean/EMA"] = mean
            values[f"{self._prefix}{name}/variance/EMA"] = np.maximum(squares / count - mean**2, 0)
        self.trainer.assign(values)

    def _own_sums(self) -> dict[str, Array]:
        """Give each BatchNorm's [micro-batches, sum of means, sum of mean squares] on this host."""
        sums: dict[str, Array] = {}
        weights, position = self.trainer.evaluation_weights(), self.trainer.train_state.examples
        for microbatch in self._moments(weights, position):
            for name, moments in microbatch.items():
                mean, variance = moments.astype(np.float64)
                terms = np.stack([np.ones_like(mean), mean, variance + mean**2])
                sums[name] = sums.get(name, 0) + terms
            if signals.received():
                break
        return sums
