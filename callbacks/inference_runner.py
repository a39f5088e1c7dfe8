"""Evaluation in which every example counts once, at any batch size and number of devices."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorpack
from tensorpack import Inferencer

from launcher.callbacks.base import Callback
from launcher.callbacks.metrics.base import Metric, exact
from launcher.compat.tensorpack_internals import inferencer_scores
from launcher.core import signals
from launcher.core.arrays import Array, Weights
from launcher.core.console import Progress, log
from launcher.core.errors import Failure, InputError, Stopped
from launcher.core.variables import AVERAGE, BATCH_NORMS, with_prefix
from launcher.distributed.hosts import Hosts

# (weights, names of outputs, (rank, hosts)) -> example numbers and outputs, for that host's share
# of the examples
OutputStream = Callable[
    [Weights, Sequence[str], tuple[int, int]], Iterator[tuple[Array, dict[str, Array]]]
]

OUT_OF_MEMORY = (tf.errors.ResourceExhaustedError, MemoryError)

_SIGNAL = "(signal)"


def evaluate(
    outputs: OutputStream,
    weights: Weights,
    metrics: Sequence[Inferencer],
    size: int | None,
    hosts: Hosts,
    shrink_batches: Callable[[int], bool] = lambda _: False,
    headline: str | None = None,
) -> tuple[int, dict[str, float]]:
    """Run `metrics` over the `outputs` of `weights`, on `size` examples if that is known.

    Returns the number of examples, and every score by name. A signal on any host raises `Stopped`
    on all. A host that runs out of memory starts again if `shrink_batches(hosts)` is true. The
    score `headline` is followed by the ends of its 95% interval, as NAME_low and NAME_high.
    """
    metrics = exact(metrics)
    # A stock Inferencer cannot be merged.
    shared = all(isinstance(metric, Metric) for metric in metrics)
    share = (hosts.rank, hosts.count) if shared else (0, 1)
    while True:
        try:
            count = _measure(outputs, weights, metrics, size, share)
            break
        except OUT_OF_MEMORY:
            if not shrink_batches(share[1]):
                raise
    own = {"signal": np.array(signals.received()), "count": np.array(count)}
    everyone = hosts.gather(own | (_totals(metrics) if shared and hosts.count > 1 else {}))
    if number := max(int(part["signal"]) for part in everyone):
        raise Stopped(number)
    if shared and hosts.count > 1:
        count = sum(int(part["count"]) for part in everyone)
        _merge(metrics, everyone)
    return count, _scores(metrics, headline if hosts.is_chief else None)


class InferenceRunner(Callback, tensorpack.InferenceRunner):
    """After an epoch, evaluates the weights that `eval` would load, and logs validation_METRIC.

    The arguments are those of `evaluate`. With `draws`, it logs the metrics' pictures too.
    """

    _chief_only = False

    def __init__(
        self,
        outputs: OutputStream,
        metrics: Sequence[Inferencer],
        size: int | None,
        shrink_batches: Callable[[int], bool],
        headline: str | None,
        draws: bool,
    ) -> None:
        self._outputs, self.infs, self._size = outputs, metrics, size
        self._shrink_batches, self._headline, self._draws = shrink_batches, headline, draws

    # The stock class uses these three hooks for a tower and an input queue in the training graph.
    # Here evaluation has a graph of its own, the same one as `eval`.

    def _setup_graph(self) -> None:
        pass

    def _before_train(self) -> None:
        pass

    def _after_train(self) -> None:
        pass

    def _trigger(self) -> None:
        if self.trainer.evaluation_is_due():
            weights = self.trainer.evaluation_weights(from_chief=True)
            _, scores = evaluate(
                self._outputs,
                weights,
                self.infs,
                self._size,
                self.trainer.hosts,
                self._shrink_batches,
                self._headline,
            )
            for name, value in scores.items():
                self.trainer.monitors.put_scalar(stat_name(name), value)
            is_drawn = self._draws and self.trainer.hosts.is_chief
            for name, picture in pictures_of(self.infs if is_drawn else ()).items():
                self.trainer.monitors.put_image(name, picture[None])


class ExtraEvaluation(Callback):
    """Stands in for a model's own stock InferenceRunner, so that its figures are those of `eval`.

    Like that one it runs on the chief whenever it is triggered, keeps its scores' names, and is
    not broken off by a signal. The arguments are those of `evaluate`.
    """

    def __init__(
        self, outputs: OutputStream, metrics: Sequence[Inferencer], size: int | None
    ) -> None:
        self._outputs, self._metrics, self._size = outputs, exact(metrics), size

    def _trigger(self) -> None:
        weights = self.trainer.evaluation_weights()
        _measure(self._outputs, weights, self._metrics, self._size, (0, 1), may_stop=False)
        for name, value in _scores(self._metrics).items():
            self.trainer.monitors.put_scalar(name, value)


def pictures_of(metrics: Sequence[Inferencer]) -> dict[str, Array]:
    """Return the pictures of metrics that have just been evaluated."""
    ours = (metric for metric in metrics if isinstance(metric, Metric))
    return {name: picture for metric in ours for name, picture in metric.score_pictures().items()}


def stat_name(metric: str) -> str:
    """Return a metric's name in stats.json."""
    return "validation_" + metric.removeprefix("validation_")


def _measure(
    outputs: OutputStream,
    weights: Weights,
    metrics: Sequence[Inferencer],
    size: int | None,
    share: tuple[int, int],
    may_stop: bool = True,
) -> int:
    """Show this host's examples to `metrics`, from the start, and return their number."""
    fetches = [[name.removesuffix(":0") for name in metric.get_fetches()] for metric in metrics]
    wanted = sorted({name for names in fetches for name in names})
    for metric in metrics:
        metric.before_epoch()
        if isinstance(metric, Metric):
            metric.use_weights(weights)
    count = 0
    with contextlib.closing(Progress("evaluating", size and -(-size // share[1]))) as progress:
        for numbers, found in outputs(weights, wanted, share):
            for metric, names in zip(metrics, fetches):
                values = [found[name] for name in names]
                if isinstance(metric, Metric):
                    if len(numbers) > 1:
                        metric.of_batches |= {name for name in names if not np.ndim(found[name])}
                    values = [
                        np.full(len(numbers), value) if np.ndim(value) == 0 else value
                        for value in values
                    ]
                metric.on_fetches(values)
            count += len(numbers)
            progress.advance(len(numbers))
            if may_stop and signals.received():
                break
    return count


def _scores(metrics: Sequence[Inferencer], headline: str | None = None) -> dict[str, float]:
    each = [inferencer_scores(metric) for metric in metrics]
    taken = {name for own in each for name in own}
    scores: dict[str, float] = {}
    for metric, own in zip(metrics, each):
        for name, value in own.items():
            scores[name], ends = float(value), (f"{name}_low", f"{name}_high")
            is_headline = headline and stat_name(name) == stat_name(headline)
            if is_headline and isinstance(metric, Metric) and taken.isdisjoint(ends):
                scores |= zip(ends, metric.interval_of(name) or ())
    return scores


def _totals(metrics: Sequence[Any]) -> dict[str, Array]:
    totals: dict[str, Array] = {}
    for number, metric in enumerate(metrics):
        totals |= {
            f"{number}/sums/{name}": np.asarray(value) for name, value in metric.sums.items()
        }
        totals |= {f"{number}/rows/{name}": metric.kept(name) for name in metric.rows}
    return totals


def _merge(metrics: Sequence[Any], everyone: Sequence[Weights]) -> None:
    for number, metric in enumerate(metrics):
        metric.sums, metric.rows = {}, {}
        for part in everyone:
            for name, value in with_prefix(part, f"{number}/sums/").items():
                metric.add(name, value)
            for name, rows in with_prefix(part, f"{number}/rows/").items():
                metric.keep(name, rows)


@contextlib.contextmanager
def out_of_memory(when: str, cure: str) -> Iterator[None]:
    """Turn TensorFlow's or NumPy's error into a `Failure` that gives `when` and `cure`."""
    try:
        yield
    except OUT_OF_MEMORY as error:
        log.debug("%s", error)
        raise Failure(f"Out of memory {when}. {cure}") from error


def out_of_memory_in_evaluation() -> contextlib.AbstractContextManager[None]:
    """Do as `out_of_memory` does, with evaluation's keys as the cure."""
    return out_of_memory(
        "in evaluation", "Lower trainer.eval_batch_size or, for a model of masks, model.tile_size."
    )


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
        """Return this host's [micro-batches, sum of means, sum of mean squares] by BatchNorm."""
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
