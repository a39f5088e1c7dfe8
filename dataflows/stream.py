"""Batches, loaded ahead. Example k of the stream depends on the seed and k alone."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from tensorpack.dataflow import DataFlow

from launcher.core.arrays import Array, generator
from launcher.core.console import log
from launcher.core.errors import Failure
from launcher.core.objects import OBJECTS, Fetch
from launcher.dataflows.datasets.splits import evenly_spaced
from launcher.dataflows.examples import Example, Examples
from launcher.dataflows.fetching import WhileWaiting, fetched_ahead, wait_for
from launcher.dataflows.formats import jpeg
from launcher.dataflows.formats.images import UnreadableImage, skip_unreadable
from launcher.dataflows.workers import LoaderThread, Wanted, WorkerPool

_CHUNK = 16  # examples that a thread takes at a time
_REPLACEMENT_TRIES = 100
_SAMPLED = 16  # examples among which to find a readable one


class Batch(list[Array]):
    """One array for each input.

    `replaced` counts the examples that stand in for unreadable ones.
    """

    replaced = 0


class _Hashed(ISeedSequence):
    """The seed of one example.

    NumPy's own SeedSequence would hold the GIL several times as long.
    """

    def __init__(self, seed: int, position: int) -> None:
        self._text = f"train {seed} {position}".encode()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Array:
        return np.frombuffer(
            hashlib.shake_128(self._text).digest(n_words * np.dtype(dtype).itemsize), dtype
        )


@dataclasses.dataclass
class BatchStream(DataFlow):
    """An endless DataFlow that starts at any `position`, which counts examples.

    If `places` is set, it loads only those indices of each total batch: one host's part. It loads
    with the processes of `pool` if there is one, and otherwise with `workers` threads.
    """

    examples: Examples
    batch_size: int
    seed: int
    workers: int = 0
    position: int = 0
    places: Array | None = None
    replace_unreadable: bool = False
    while_waiting: WhileWaiting = lambda _: None
    pool: WorkerPool | None = None

    def __iter__(self) -> Iterator[Batch]:
        order = self.examples.order(self.seed)
        places = np.arange(self.batch_size) if self.places is None else self.places
        starts = itertools.count(self.position, self.batch_size)
        wanted: Iterator[Wanted] = (
            (order(at, self.batch_size)[places], at + places) for at in starts
        )
        # Taking rows of an array is faster without threads.
        if self.examples.load_many(np.zeros(1, int)) is not None:
            return (Batch(self.examples.load_many(indices) or ()) for indices, _ in wanted)
        wanted = fetched_ahead(
            wanted, lambda batch: _fetches(self.examples, batch[0]), len(places), self.while_waiting
        )
        if self.pool:
            return self._from_pool(self.pool, wanted)
        jobs = (
            _chunks(list(zip(indices.tolist(), positions.tolist())))
            for indices, positions in wanted
        )
        loaded = _load_ahead(self._load, jobs, self.workers, self.while_waiting)
        return (self._join(examples) for examples in loaded)

    def fork_pool(self, most_rows: int) -> WorkerPool | None:
        """Start `workers` processes for batches of up to `most_rows` examples.

        Returns None if the examples are rows of an array, or if none of a sample can be read.
        """
        if self.examples.load_many(np.zeros(1, int)) is not None:
            return None
        sample = skip_unreadable(
            lambda index: _load_one(self.examples, index, generator()),
            evenly_spaced(len(self.examples), _SAMPLED),
        )
        if (example := next(sample, None)) is None:
            return None
        like = tuple(map(np.asarray, example))
        if any(value.dtype.hasobject for value in like):
            return None
        jpeg.build_decoders()  # a forked process lacks the threads that opening a session needs
        return WorkerPool(self._load, like, most_rows, self.workers)

    def _from_pool(self, pool: WorkerPool, wanted: Iterator[Wanted]) -> Iterator[Batch]:
        has_warned = False
        for (indices, positions), loaded in pool.batches(wanted, self.while_waiting):
            if loaded:
                columns, replaced = loaded
                batch = Batch(columns)
                batch.replaced = len(replaced)
                for row in replaced.tolist():  # again, as only this process has the log
                    self._load(int(indices[row]), int(positions[row]))
            else:
                batch = self._join(list(map(self._load, indices.tolist(), positions.tolist())))
                if not (has_warned or OBJECTS.in_use):  # Workers fetch nothing that the cache lost.
                    has_warned = True
                    log.warning(
                        "The loader's workers could not load a batch, so this process did, which "
                        "is slower. If examples differ in shape, or cannot be loaded in a forked "
                        "process, set trainer.worker_processes=false."
                    )
            yield batch

    def _load(self, index: int, position: int) -> tuple[Example, bool]:
        rng = np.random.Generator(np.random.PCG64(_Hashed(self.seed, position)))  # type: ignore[arg-type]
        for attempt in itertools.count():
            try:
                return _load_one(self.examples, index, rng), attempt > 0
            except UnreadableImage as error:
                if not self.replace_unreadable or attempt == _REPLACEMENT_TRIES:
                    raise
                log.debug("Replaced: %s", error)
                index = int(rng.integers(len(self.examples)))
        raise AssertionError

    def _join(self, loaded: list[tuple[Example, bool]]) -> Batch:
        batch = Batch(self.examples.collate([example for example, _ in loaded]))
        batch.replaced = sum(replaced for _, replaced in loaded)
        return batch


def in_order(
    examples: Examples,
    indices: Sequence[int],
    batch_size: int,
    workers: int,
    while_waiting: WhileWaiting = lambda _: None,
) -> Iterator[tuple[Array, Batch]]:
    """Yield (indices, batch) with each example once. A batch ends where the shape changes."""
    groups = (indices[start : start + batch_size] for start in range(0, len(indices), batch_size))
    if examples.load_many(np.zeros(1, int)) is not None:
        yield from (
            (np.array(group), Batch(examples.load_many(np.array(group)) or ())) for group in groups
        )
        return

    def load(index: int) -> tuple[int, Example]:
        return index, _load_one(examples, index, generator("evaluate", index))

    ready = fetched_ahead(groups, functools.partial(_fetches, examples), batch_size, while_waiting)
    jobs = (_chunks([(index,) for index in group]) for group in ready)
    for loaded in _load_ahead(load, jobs, workers, while_waiting):
        for _, alike in itertools.groupby(loaded, key=lambda item: examples.batch_key(item[1])):
            numbers, rows = zip(*alike)
            yield np.array(numbers), Batch(examples.collate(rows))


def _fetches(examples: Examples, indices: Sequence[int] | Array) -> Iterator[Fetch]:
    return itertools.chain.from_iterable(map(examples.fetches, np.asarray(indices).tolist()))


def _load_one(examples: Examples, index: int, rng: np.random.Generator) -> Example:
    try:
        return examples.load(index, rng)
    except Failure:
        raise
    except Exception as error:
        error.add_note(f"while loading the example {examples.name(index)}")
        raise
    except SystemExit as error:  # would otherwise end the run as if on purpose
        raise Failure(
            f"The loader exited while it read the example {examples.name(index)}."
        ) from error


def _chunks(arguments: list[tuple]) -> list[list[tuple]]:
    return [arguments[start : start + _CHUNK] for start in range(0, len(arguments), _CHUNK)]


def _load_ahead(
    load: Callable,
    jobs: Iterator[list[list[tuple]]],
    workers: int,
    while_waiting: WhileWaiting,
) -> Iterator[list]:
    """Yield, for each job in order, the results of `load` for all arguments in its chunks.

    An error is raised when its job is reached, however early a thread met it.
    """

    def load_chunk(chunk: list[tuple]) -> list:
        return [load(*arguments) for arguments in chunk]

    if not workers:
        thread = LoaderThread()
        for chunks in jobs:
            whole = list(itertools.chain.from_iterable(chunks))
            yield thread.call(functools.partial(load_chunk, whole), while_waiting)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="loader")
    pending: collections.deque[list[Future]] = collections.deque()
    try:
        while True:
            while (len(pending) < 3 or sum(map(len, pending)) < 3 * workers) and (
                job := next(jobs, None)
            ):
                pending.append([pool.submit(load_chunk, chunk) for chunk in job])
            if not pending:
                return
            futures = pending.popleft()
            wait_for(futures, while_waiting)
            yield [item for future in futures for item in future.result()]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
