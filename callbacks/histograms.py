"""Histograms of the weights and their gradients, and the graph, for TensorBoard."""

import numpy as np
import tensorflow.compat.v1 as tfv1
from tensorpack import Callback

from launcher.core.arrays import Array

_BINS = 30


class Histograms(Callback):
    """Every `every` steps, logs each trained variable's gradient, and its value after the step."""

    def __init__(self, every: int) -> None:
        self._every, self._has_sent_graph = every, False
        self._fetched: dict[str, Array] | None = None

    def _setup_graph(self) -> None:
        self._gradients = self.trainer.step.gradients()

    def _before_run(self, _: tfv1.train.SessionRunContext) -> tfv1.train.SessionRunArgs | None:
        is_due = (self.trainer.train_state.global_step + 1) % self._every == 0
        return tfv1.train.SessionRunArgs(self._gradients) if is_due else None

    def _after_run(self, _: tfv1.train.SessionRunContext, run: tfv1.train.SessionRunValues) -> None:
        self._fetched = run.results

    def _trigger_step(self) -> None:
        if not self._fetched:
            return
        monitors, summary = self.trainer.monitors, tfv1.Summary()
        if not self._has_sent_graph:
            self._has_sent_graph = True
            monitors.put_event(tfv1.Event(graph_def=self.graph.as_graph_def().SerializeToString()))
        kinds = {"weights": self.trainer.variables(self._fetched), "gradients": self._fetched}
        for kind, arrays in kinds.items():
            for name, array in arrays.items():
                if (finite := array[np.isfinite(array)].astype(np.float64)).size:
                    summary.value.add(tag=f"{kind}/{name}", histo=_histogram(finite))
        monitors.put_summary(summary)
        self._fetched = None


def _histogram(values: Array) -> tfv1.HistogramProto:
    margin = 1e-6 * abs(values).max()  # so that equal values have a range, however large they are
    counts, edges = np.histogram(values, _BINS, (values.min() - margin, values.max() + margin))
    return tfv1.HistogramProto(
        min=values.min(),
        max=values.max(),
        num=values.size,
        sum=values.sum(),
        sum_squares=values @ values,
        bucket_limit=edges[1:],
        bucket=counts,
    )
