"""Reading a model's dataflow in batches."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from launcher.compat.dataflow_seeds import FlowSeeds
from launcher.core import signals
from launcher.core.arrays import Array, digest
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.dataflows.custom import FittedExamples, PlainFlow
from launcher.dataflows.datasets.splits import evenly_spaced
from launcher.dataflows.examples import Examples
from launcher.dataflows.fetching import WhileWaiting
from launcher.dataflows.stream import Batch, BatchStream, in_order
from launcher.dataflows.workers import WorkerPool
from launcher.distributed.hosts import BatchLayout, membership
from launcher.models.base.experiment import Experiment
from launcher.models.base.source import is_built_in

_STUCK_SECONDS = 5


class DataLoader:
    """Reads one split of a model's data: `Examples`, or a plain DataFlow.

    Attributes:
        is_seekable: Whether it can start at any position at once.
        plain: The DataFlow, if it is one.
        size: The number of examples, if it is known.
        size_is_exact: False if `size` takes the last of a DataFlow's batches to be full.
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
        self._pool: WorkerPool | None = None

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

    def names_at(self, position: int, count: int) -> list[str]:
        """Return the names of `count` examples of the training stream, from `position` on."""
        if isinstance(self._source, PlainFlow):
            return [f"number {position + place} of the DataFlow" for place in range(count)]
        indices = self._source.order(self._settings.seed)(position, count)
        return list(map(self.name, indices.tolist()))

    @contextlib.contextmanager
    def worker_processes(self, most_rows: int) -> Iterator[None]:
        """Keep processes for `batches` of up to `most_rows` examples, if the config wants any.

        Enter it early: each page that this process changes after the fork is then held twice.
        """
        wanted = self._settings.worker_processes
        if wanted is None:
            wanted = (
                isinstance(self._source, Examples) and self._source.can_fork and self._workers > 1
            )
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
            stream.while_waiting = signal_check(training=True)
            batches = iter(stream)
        return itertools.repeat(next(batches)) if constant else batches

    def _stream(self, examples: Examples, batch_size: int) -> BatchStream:
        stream = BatchStream(examples, batch_size, self._settings.seed, self._workers)
        stream.replace_unreadable = self._model.config.dataset.on_unreadable == "replace"
        return stream

    def sample(self, most: int) -> list[Sequence[Array]]:
        """Return batches of one example each: evenly spaced ones, or a DataFlow's first."""
        source = self._source
        if isinstance(source, PlainFlow):
            return [batch for _, batch in itertools.islice(source.once(1), most)]
        spaced = evenly_spaced(len(source), most)
        return [batch for _, batch in in_order(source, spaced, 1, self._workers)]


def training_loader(model: Experiment) -> DataLoader | None:
    """Return the loader of the training split, or None if the model has none."""
    source = open_dataflow(model, functools.partial(model.dataflow, True), training=True)
    return None if source is None else DataLoader(model, source)


def signal_check(training: bool) -> WhileWaiting:
    """Return the function that ends a wait for input once a stop signal has come.

    Several hosts, and an evaluation, stop in a better place by themselves, unless input is stuck.
    """
    patience = 0 if training and membership().count == 1 else _STUCK_SECONDS
    return lambda seconds: signals.check() if seconds >= patience else None


def open_dataflow(
    model: Experiment, factory: Callable[[], Any], training: bool
) -> Examples | PlainFlow | None:
    """Call `factory` for a dataflow, and fit what it returns to the model's inputs."""
    # Validation data does not vary with the seed, so that runs can be compared.
    seeds = FlowSeeds(model.config.trainer.seed if training else -1)
    source = seeds.make(factory)
    if source is None:
        return None
    if not isinstance(source, Examples):
        signature = model.get_input_signature()
        source = PlainFlow(source, factory, seeds, signature, training, signal_check(training))
    elif source.target_type is None and not is_built_in(type(model)):
        source = FittedExamples(source, model.get_input_signature())
    if (len(source) if isinstance(source, Examples) else source.size) == 0:
        split = "training" if training else "validation"
        raise InputError(f"{type(model).__name__} has no {split} examples.")
    return source
