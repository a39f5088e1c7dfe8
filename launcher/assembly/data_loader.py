"""A model's dataflows, as training and evaluation take them."""

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorpack import Inferencer, InferenceRunner

from launcher.compat.dataflow_seeds import FlowSeeds
from launcher.compat.tensorpack_internals import dataflow_of
from launcher.core import signals
from launcher.core.arrays import Array, Weights, digest
from launcher.core.console import log
from launcher.core.decisions import Decisions
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.dataflows.collate import FittedExamples
from launcher.dataflows.datasets.splits import evenly_spaced
from launcher.dataflows.examples import Examples
from launcher.dataflows.plain import PlainFlow
from launcher.dataflows.stream import Batch, BatchStream, in_order
from launcher.dataflows.waiting import WhileWaiting
from launcher.dataflows.workers import WorkerPool
from launcher.distributed import tf32
from launcher.distributed.layout import BatchLayout
from launcher.distributed.membership import membership
from launcher.models.base.capabilities import TiledEvaluator
from launcher.models.base.experiment import Experiment
from launcher.models.base.noise import keyed_by_example
from launcher.models.base.predictor import Predictor
from launcher.models.base.source import is_built_in
from launcher.models.base.tower import current_tower

_STUCK_SECONDS = 5


class DataLoader:
    """Reads one split of a model's data: `Examples`, or a plain DataFlow.

    Attributes:
        is_seekable: Whether it can start at any position at once.
        plain: The DataFlow, if it is one.
        size: The number of examples, if it is known.
        size_is_exact: False if `size` takes the last of a DataFlow's batches to be full.
        used: The names of the weights that the last evaluation read.
        decisions: Has the limit that `shrink_batches` sets.
        stock_metrics: The inferencers of the stock InferenceRunner whose data this is, if it is.
    """

    def __init__(self, model: Experiment, source: Examples | PlainFlow) -> None:
        self._model, self._source = model, source
        self._settings = model.config.trainer
        self._workers = (
            usable_cpus() if self._settings.num_parallel is None else self._settings.num_parallel
        )
        self.is_seekable = isinstance(source, Examples)
        self.plain = source if isinstance(source, PlainFlow) else None
        self.size = len(source) if isinstance(source, Examples) else source.size
        self.size_is_exact = isinstance(source, Examples) or source.size_is_exact
        self.used: set[str] = set()
        self.decisions = Decisions()
        self.stock_metrics: list[Inferencer] = []
        self._pool: WorkerPool | None = None
        self._predictor: Predictor | None = None
        self._built_for: object = None

    def fingerprint(self) -> str:
        """Return a digest that changes when the examples or the class names do."""
        source = self._source
        return digest(
            source.fingerprint() if isinstance(source, Examples) else str(self.size),
            *self._model.class_names,
        )

    def name(self, index: int) -> str:
        """Return the name of an example, such as its file's."""
        return self._source.name(index) if isinstance(self._source, Examples) else str(index)

    @contextlib.contextmanager
    def worker_processes(self, most_rows: int) -> Iterator[None]:
        """Keep processes for `batches` of up to `most_rows` examples, if the config wants any.

        Enter it early: each page that this process changes after the fork is then held twice.
        """
        wanted = self._settings.worker_processes
        if wanted is None:
            wanted = getattr(self._source, "can_fork", False) and self._workers > 1
        if wanted and isinstance(self._source, FittedExamples) and self._source.joins_itself:
            raise InputError(
                "trainer.worker_processes cannot load Examples that have their own collate(). "
                "Set it to false."
            )
        if wanted and self._workers and isinstance(self._source, Examples):
            self._pool = self._stream(self._source, most_rows).fork_pool(most_rows)
        try:
            yield
        finally:
            if self._pool:
                self._pool.close()
            self._pool = None

    def batches(
        self, layout: BatchLayout, position: int, constant: bool = False, aside: bool = False
    ) -> Iterator[Batch]:
        """Stream this host's part of each training batch, without end.

        Args:
            layout: How the total batch is divided.
            position: The number of examples that the run has already taken.
            constant: Whether to repeat the first batch, as --fake does.
            aside: Whether this is a look ahead beside training's stream, which keeps the workers.

        Returns:
            An iterator of batches.
        """
        if isinstance(self._source, PlainFlow):
            batches = self._source.forever(layout.batch_size, layout.batch_indices(), position)
        else:
            stream = self._stream(self._source, layout.batch_size)
            stream.position, stream.places = position, layout.batch_indices()
            stream.pool = None if aside else self._pool
            stream.while_waiting = _signal_check(training=True)
            batches = iter(stream)
        return itertools.repeat(next(batches)) if constant else batches

    def _stream(self, examples: Examples, batch_size: int) -> BatchStream:
        stream = BatchStream(examples, batch_size, self._settings.seed, self._workers)
        stream.replace_unreadable = self._model.config.dataset.on_unreadable == "replace"
        return stream

    def once(self, share: tuple[int, int] = (0, 1)) -> Iterator:
        """Yield the numbers and the inputs of this host's examples, in evaluation's batches."""
        source, (rank, hosts) = self._source, share
        size = self._eval_batch_size(hosts)
        if isinstance(source, PlainFlow):
            return source.once(size)
        own = range(len(source) * rank // hosts, len(source) * (rank + 1) // hosts)
        return in_order(source, own, size, self._workers, _signal_check(training=False))

    def sample(self, most: int) -> list[Sequence[Array]]:
        """Return batches of one example each: evenly spaced ones, or a DataFlow's first."""
        source = self._source
        if isinstance(source, PlainFlow):
            return [batch for _, batch in itertools.islice(source.once(1), most)]
        spaced = evenly_spaced(len(source), most)
        return [batch for _, batch in in_order(source, spaced, 1, self._workers)]

    def outputs(
        self, weights: Weights, names: Sequence[str], share: tuple[int, int] = (0, 1)
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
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
            batches = tf32.unlike_training(batches, self._training_sizes())
        predictor = self.predictor(weights, names)
        with tf32.switched(False), contextlib.closing(predictor):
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
        """Give the number of examples that one device evaluates at once."""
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
            outputs = model.outputs(wanted, *inputs)
            if is_built_in(type(model)):
                return outputs
            return keyed_by_example(outputs, current_tower(), self._settings.deterministic)

        if self._predictor is None or self._built_for != (wanted, _plain(vars(model))):
            self._predictor = None
            predictor = model.predictor(build, weights, model.get_input_signature())
            predictor.build()
            self._predictor, self.used = predictor, predictor.used
            self._built_for = wanted, _plain(vars(model))
        return self._predictor


def _plain(value: object, depth: int = 4) -> object:
    """Give a copy of the numbers, text and arrays in `value`, to compare with a later one."""
    if isinstance(value, np.ndarray):
        return digest(value) if value.dtype.kind in "biuf" and value.size < 1 << 24 else id(value)
    if isinstance(value, dict | list | tuple) and depth:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: _plain(item, depth - 1) for key, item in items}
    return value if isinstance(value, numbers.Number | str | bytes) else None


def open_loader(model: Experiment, training: bool) -> DataLoader | None:
    """Return the loader of the training or the validation split, or None if the model has none."""
    return _open(model, functools.partial(model.dataflow, training), training)


def stock_loader(model: Experiment, runner: InferenceRunner) -> DataLoader:
    """Return the loader of the DataFlow that a stock InferenceRunner was given."""
    loader = _open(model, lambda: dataflow_of(runner), training=False)
    assert loader
    loader.stock_metrics = runner.infs
    return loader


def _signal_check(training: bool) -> WhileWaiting:
    """Return the function that ends a wait for input once a stop signal has come.

    Several hosts, and an evaluation, stop in a better place by themselves, unless input is stuck.
    """
    patience = 0 if training and membership().count == 1 else _STUCK_SECONDS
    return lambda seconds: signals.check() if seconds >= patience else None


def _open(model: Experiment, factory: Callable[[], Any], training: bool) -> DataLoader | None:
    # Validation data does not vary with the seed, so that runs can be compared.
    seeds = FlowSeeds(model.config.trainer.seed if training else -1)
    source = seeds.make(factory)
    if source is None:
        return None
    if not isinstance(source, Examples):
        signature = model.get_input_signature()
        source = PlainFlow(source, factory, seeds, signature, training, _signal_check(training))
    elif source.target_type is None and not is_built_in(type(model)):
        source = FittedExamples(source, model.get_input_signature())
    loader = DataLoader(model, source)
    if loader.size == 0:
        split = "training" if training else "validation"
        raise InputError(f"{type(model).__name__} has no {split} examples.")
    return loader
