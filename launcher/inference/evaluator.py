"""Running a model once on each validation example, on all devices."""

import contextlib
import functools
import numbers
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorpack import Inferencer, InferenceRunner

from launcher.assembly.data_loader import DataLoader, open_dataflow, signal_check
from launcher.checkpoint.records import Decisions
from launcher.compat.tensorpack_internals import dataflow_of
from launcher.core import signals
from launcher.core.arrays import Array, Numbered, Weights, digest
from launcher.core.console import log
from launcher.dataflows.custom import PlainFlow
from launcher.dataflows.examples import Examples
from launcher.dataflows.stream import in_order
from launcher.distributed import determinism
from launcher.distributed.hosts import membership
from launcher.models.base.capabilities import TiledEvaluator
from launcher.models.base.debugging import printing
from launcher.models.base.experiment import Experiment
from launcher.models.base.predictor import Predictor
from launcher.models.base.source import is_built_in
from launcher.models.base.tower import current_tower, keyed_by_example


class Evaluator(DataLoader):
    """Reads validation data, and computes a model's outputs for it.

    Attributes:
        used: The names of the weights that the last evaluation read.
        decisions: Has the limit that `shrink_batches` sets.
        stock_metrics: The inferencers of the stock InferenceRunner that gave this data, if one did.
    """

    def __init__(
        self,
        model: Experiment,
        source: Examples | PlainFlow,
        stock_metrics: Sequence[Inferencer] = (),
    ) -> None:
        super().__init__(model, source)
        self.used: set[str] = set()
        self.decisions, self.stock_metrics = Decisions(), list(stock_metrics)
        self._predictor: Predictor | None = None
        self._built_for: object = None

    def once(self, share: tuple[int, int] = (0, 1)) -> Iterator:
        """Yield the numbers and the inputs of this host's examples, in evaluation's batches."""
        source, (rank, hosts) = self._source, share
        size = self._eval_batch_size(hosts)
        if isinstance(source, PlainFlow):
            return source.once(size)
        own = range(len(source) * rank // hosts, len(source) * (rank + 1) // hosts)
        return in_order(source, own, size, self._workers, signal_check(training=False))

    def picked(self, indices: Sequence[int]) -> Iterator[Numbered]:
        """Yield the numbers and the inputs of these examples, in batches. A DataFlow has none."""
        if isinstance(self._source, Examples):
            yield from in_order(self._source, indices, self._eval_batch_size(1), self._workers)

    def outputs(
        self, weights: Weights, names: Sequence[str], share: tuple[int, int] = (0, 1)
    ) -> Generator[tuple[Array, dict[str, Array]], None, None]:
        """Run the model once on each of this host's examples, on all devices in parallel.

        Args:
            weights: The values of the model's variables.
            names: The outputs to compute.
            share: This host's rank, and the number of hosts.

        Yields:
            The example numbers and the named outputs of each batch, in order.
        """
        model, (rank, _) = self._model, share
        batches = self.once(share)
        if model.devices.gpus and self._settings.tf32:
            batches = determinism.unlike_training(batches, self._training_sizes())
        predictor = self.predictor(weights, names)
        with determinism.tf32_switched(False), contextlib.closing(predictor):
            predictor.load(weights)
            if isinstance(model, TiledEvaluator):
                yield from model.evaluate_in_tiles(predictor, batches)
            elif self.is_seekable or rank == 0:
                yield from predictor.map(batches)
            else:
                # A DataFlow's order may differ between hosts, so it cannot be shared out. Only the
                # chief's results count; the others keep pace, lest they time out waiting for it.
                for _ in predictor.map(batches):
                    if signals.received():
                        break

    def _training_sizes(self) -> set[int]:
        """Return the micro-batch sizes that the run trains at on these devices.

        They follow from the config, so `eval` cuts its batches as validation did.
        """
        settings, steps = self._settings, self._settings.accumulation_steps
        towers = membership().count * len(self._model.devices.names)
        totals = [phase.batch_size or settings.batch_size for phase in settings.phases]
        shares = [total // towers for total in totals or [settings.batch_size]]
        if steps != "auto":
            return {share // steps for share in shares}
        sizes = set()
        for share in shares:  # each size so far, down to the one that fitted into memory
            for parts in (parts for parts in range(1, share + 1) if share % parts == 0):
                sizes.add(share // parts)
                if parts >= self.decisions.accumulation_steps:
                    break
        return sizes

    def shrink_batches(self, hosts: int) -> bool:
        """Halve the batches of `outputs` after it ran out of memory. False if they must stay."""
        size = self._eval_batch_size(hosts)
        if size == 1 or not self._may_shrink:
            return False
        self.decisions.eval_batch_size = size // 2
        log.warning(
            "Out of memory in evaluation. It starts again with batches of %d, not %d.",
            size // 2,
            size,
        )
        return True

    def _eval_batch_size(self, hosts: int) -> int:
        """Return the number of examples that one device evaluates at once."""
        model, given = self._model, self._settings.eval_batch_size
        total = given or max(self._settings.batch_size // hosts, 1)
        size = -(-total // len(model.devices.names))
        if isinstance(model, TiledEvaluator) and not given:
            size = min(size, model.max_eval_batch_size())
        return min(size, self.decisions.eval_batch_size or size) if self._may_shrink else size

    @property
    def _may_shrink(self) -> bool:
        """False for a size that the user insists on, and a DataFlow, whose pass cannot restart."""
        settings = self._settings
        is_free = not settings.eval_batch_size or settings.accumulation_steps == "auto"
        return is_free and self.is_seekable

    def predictor(self, weights: Weights, names: Sequence[str]) -> Predictor:
        """Return the predictor of these outputs.

        Its graph is built once for all epochs, unless a callback changes the model's attributes,
        which `build_graph` may read.
        """
        model, wanted = self._model, sorted(set(names))

        def build(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            with printing() as prints:
                outputs = model.outputs(wanted, *inputs)
            if is_built_in(type(model)):
                return outputs
            with tf.control_dependencies(prints):
                outputs = {name: tf.identity(value) for name, value in outputs.items()}
            return keyed_by_example(outputs, current_tower(), self._settings.deterministic)

        if self._predictor is None or self._built_for != (wanted, _plain(vars(model))):
            self._predictor = None
            predictor = model.predictor(build, weights, model.get_input_signature())
            predictor.build()
            self._predictor, self.used = predictor, predictor.used
            self._built_for = wanted, _plain(vars(model))
        return self._predictor


def validation_evaluator(model: Experiment) -> Evaluator | None:
    """Return the evaluator of the validation split, or None if the model has none."""
    source = open_dataflow(model, functools.partial(model.dataflow, False), training=False)
    return None if source is None else Evaluator(model, source)


def stock_evaluator(model: Experiment, runner: InferenceRunner) -> Evaluator:
    """Return the evaluator of the DataFlow that a stock InferenceRunner was given."""
    source = open_dataflow(model, lambda: dataflow_of(runner), training=False)
    assert source is not None
    return Evaluator(model, source, runner.infs)


def _plain(value: object, depth: int = 4) -> object:
    """Return a copy of the numbers, text and arrays in `value`, to compare with a later one."""
    if isinstance(value, np.ndarray):
        return digest(value) if value.dtype.kind in "biuf" and value.size < 1 << 24 else id(value)
    if isinstance(value, dict | list | tuple) and depth:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: _plain(item, depth - 1) for key, item in items}
    return value if isinstance(value, numbers.Number | str | bytes) else None
