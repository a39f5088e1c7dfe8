"""A user's dataflow: fitting its examples to the model's inputs, and resuming a plain DataFlow.

Each pass of a DataFlow is seeded by the run's seed and its number. A checkpoint marks the pass, the
examples taken of it, and their checksum. Resuming replays that pass. If the checksum differs, the
DataFlow carries state from pass to pass, and a new one replays the whole run.
"""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import tensorflow as tf
import xxhash
from tensorpack.dataflow import DataFlow

from launcher.compat import stock_dataflows
from launcher.compat.dataflow_seeds import FlowSeeds
from launcher.core.arrays import Array, generator
from launcher.core.console import Progress, log
from launcher.core.errors import InputError
from launcher.dataflows.examples import Example, Examples, Order, has_own_collate
from launcher.dataflows.fetching import WhileWaiting
from launcher.dataflows.stream import Batch
from launcher.dataflows.workers import LoaderThread

_MARKS_KEPT = 3  # Input is staged at most a batch ahead of the step that is saved.
_REPLAYED_AT_ONCE = 256


class Collator:
    """Makes batches for `signature` from what `source`, a name for messages, has given."""

    def __init__(self, signature: Sequence[tf.TensorSpec], source: str) -> None:
        self._names = [spec.name for spec in signature]
        self._shapes = [tuple(spec.shape[1:]) for spec in signature]
        self._is_text = [spec.dtype == tf.string for spec in signature]
        self._source = source
        self._padded: set[str] = set()

    def in_order(self, given: Any) -> Sequence[Any]:
        """Return the values of an example, or of a batch, in the order of the inputs."""
        if isinstance(given, Mapping):
            if missing := [name for name in self._names if name not in given]:
                raise InputError(
                    f"{self._source} gives no {missing[0]}, which inputs() names. It gives: "
                    f"{', '.join(map(str, given))}."
                )
            return [given[name] for name in self._names]
        is_bare = isinstance(given, np.ndarray) and given.ndim == len(self._shapes[0])
        values = [given] if is_bare and len(self._names) == 1 else list(given)
        if len(values) < len(self._names):
            raise InputError(
                f"{self._source} gives {len(values)} values, but inputs() has {len(self._names)}. "
                f"Give one for each of: {', '.join(self._names)}."
            )
        return values[: len(self._names)]

    def arrays(self, given: Any) -> Example:
        """Return an array for each input. Text stays objects, as NumPy drops trailing NULs."""
        return tuple(
            np.asarray(value, object if is_text else None)
            for value, is_text in zip(self.in_order(given), self._is_text)
        )

    def join(self, examples: Sequence[Example]) -> list[Array]:
        """Stack the `arrays` of examples, each padded at its end to the largest."""
        return [self._stack(place, column) for place, column in enumerate(zip(*examples))]

    def checked(self, batch: Any, size: int) -> list[Array]:
        """Return the arrays of a batch of `size` examples that the user has joined."""
        arrays = list(self.arrays(batch))
        for place, array in enumerate(arrays):
            if array.shape[:1] != (size,):
                raise InputError(
                    f"{self._source} gives {self._names[place]} of shape {list(array.shape)} for "
                    f"{size} examples. Its first axis must be the examples."
                )
            self._check_shape(place, array.shape[1:])
        return arrays

    def _stack(self, place: int, values: Sequence[Array]) -> Array:
        shapes = {value.shape for value in values}
        for shape in shapes:
            self._check_shape(place, shape)
        if len(shapes) == 1:
            return np.stack(values)
        if (name := self._names[place]) not in self._padded:
            self._padded.add(name)
            log.info("Examples differ in the shape of %s, so training pads it at the end.", name)
        dtype = np.result_type(*{value.dtype for value in values})
        shape = (len(values), *map(max, zip(*shapes)))
        batch = np.full(shape, b"" if self._is_text[place] else 0, dtype)
        for row, value in zip(batch, values):
            row[tuple(map(slice, value.shape))] = value
        return batch

    def _check_shape(self, place: int, shape: tuple[int, ...]) -> None:
        wanted = self._shapes[place]
        if len(shape) != len(wanted) or any(
            want not in (None, n) for want, n in zip(wanted, shape)
        ):
            raise InputError(
                f"{self._source} gives {self._names[place]} of shape {list(shape)} for an example, "
                f"but inputs() has {list(wanted)}. Make them agree; None stands for any length."
            )


class FittedExamples(Examples):
    """A user's `Examples`, in the form that the model's inputs take.

    Raises `InputError` at once if the first example does not fit them.
    """

    def __init__(self, examples: Examples, signature: Sequence[tf.TensorSpec]) -> None:
        self._examples = examples
        self.joins_itself = has_own_collate(examples)
        method = "collate" if self.joins_itself else "load"
        self._collator = Collator(signature, f"{type(examples).__name__}.{method}")
        if len(examples):
            self.collate([self.load(0, generator("evaluate", 0))])

    def __len__(self) -> int:
        return len(self._examples)

    def load(self, index: int, rng: np.random.Generator) -> Any:
        example = self._examples.load(index, rng)
        return example if self.joins_itself else self._collator.arrays(example)

    def collate(self, examples: Sequence[Any]) -> list[Array]:
        if self.joins_itself:
            return self._collator.checked(self._examples.collate(list(examples)), len(examples))
        return self._collator.join(examples)

    def batch_key(self, example: Any) -> object:
        return None if self.joins_itself else super().batch_key(example)

    def load_many(self, indices: Array) -> Example | None:
        return self._examples.load_many(indices)

    def order(self, seed: int) -> Order:
        return self._examples.order(seed)

    def name(self, index: int) -> str:
        return self._examples.name(index)

    def fingerprint(self) -> str:
        return self._examples.fingerprint()


class FlowPosition(TypedDict):
    """A place in a DataFlow's stream, as a checkpoint stores it."""

    position: int  # the examples that the run has taken
    origin: int  # the position from which the stream is unbroken, and the number of its first pass
    first: str  # the checksum of the DataFlow's first datapoint
    number: int  # of the pass
    offset: int  # the examples taken of that pass
    checksum: str  # of those


class PlainFlow:
    """A DataFlow that yields single examples or batches of any size, taken apart into examples.

    Args:
        flow: What `seeds.make(factory)` has given.
        factory: Makes the DataFlow again.
        seeds: Its random state.
        signature: The model's inputs.
        training: Whether it is read by `forever`, or by `once`.
        while_waiting: May raise to give up on it.

    Attributes:
        size: The number of examples if the DataFlow has a length, assuming full batches.
        size_is_exact: False if the DataFlow yields batches, of which the last may be smaller.
        unordered: The name of a part whose order no seed decides, if it has one.
        marks: By position, those of the latest batches and of the checkpoint to go on from.
        must_repeat: Whether a replay that gives other examples is refused.
    """

    def __init__(
        self,
        flow: DataFlow,
        factory: Callable[[], DataFlow],
        seeds: FlowSeeds,
        signature: Sequence[tf.TensorSpec],
        training: bool,
        while_waiting: WhileWaiting,
    ) -> None:
        self._factory, self._seeds, self._signature = factory, seeds, signature
        self._training, self._while_waiting = training, while_waiting
        self._name, self._thread = type(flow).__name__, LoaderThread()
        self._collator = Collator(signature, f"The DataFlow {self._name}")
        self.marks: dict[int, FlowPosition] = {}
        self.must_repeat = True
        self._waiting: collections.deque[Example] = collections.deque()  # of the last datapoint
        self._number = self._offset = 0
        self._is_fresh = False  # whether nothing but the first datapoint has been read
        self._is_endless = False
        self._start(flow)
        self._look()
        examples = list(self._waiting)
        self._collator.join(examples[:1])
        self.size = None if self._length is None else self._length * len(examples)
        self.size_is_exact = len(examples) == 1

    def once(self, batch_size: int) -> Iterator[tuple[Array, Batch]]:
        """Yield (indices, batch) for one pass. A batch ends where the examples' shape changes."""
        if not self._is_fresh:
            self._call(lambda: self._begin_pass(0))
        self._is_fresh, numbers, examples = False, itertools.count(), self._whole_pass()
        while group := self._call(lambda: list(itertools.islice(examples, batch_size))):
            for _, same in itertools.groupby(group, lambda values: [v.shape for v in values]):
                alike = list(same)
                yield np.fromiter(numbers, np.int64, len(alike)), Batch(self._collator.join(alike))

    def forever(self, batch_size: int, places: Array, position: int) -> Iterator[Batch]:
        """Yield endless batches from the example `position` on, each cut to `places`."""
        if position != self._position:
            self._seek(position)
        while True:
            group = self._call(lambda: self._take(batch_size))
            if not self.unordered:
                self.marks[self._position] = self._mark()
                self.marks.pop(self._position - _MARKS_KEPT * batch_size, None)
            yield Batch(self._collator.join([group[place] for place in places]))

    # Finding a position

    def _seek(self, position: int) -> None:
        if mark := self.marks.get(position):
            if mark["first"] == self._first and (self._replay_pass(mark) or self._replay_run(mark)):
                return
            problem = (
                f"The DataFlow {self._name} gives other examples than before: its data has "
                "changed, or it has a generator without a seed."
            )
            if self.must_repeat:
                raise InputError(
                    f"{problem} Restore the data, or begin a new pass with --allow-changes. For "
                    "later starts, seed the generator or set trainer.deterministic=false."
                )
            log.warning("%s It begins a new pass, so the run is not bit-identical.", problem)
        self._restart(position)

    def _replay_pass(self, mark: FlowPosition) -> bool:
        is_ahead = mark["number"] == self._number and mark["offset"] >= self._offset
        if not is_ahead:
            self._call(lambda: self._begin_pass(mark["number"]))
        self._origin = mark["origin"]
        self._position = mark["position"] - mark["offset"] + self._offset
        return self._skip_to(mark)

    def _replay_run(self, mark: FlowPosition) -> bool:
        self._restart(mark["origin"])
        return self._skip_to(mark)

    def _skip_to(self, mark: FlowPosition) -> bool:
        """Take the examples up to `mark`, and tell whether they are those that it has seen."""
        count = mark["position"] - self._position
        log.info("Replaying %s examples of the DataFlow.", f"{count:,}")
        with contextlib.closing(Progress("replaying", count)) as progress:
            while left := mark["position"] - self._position:
                self._while_waiting(0)
                progress.advance(len(self._call(lambda: self._take(min(left, _REPLAYED_AT_ONCE)))))
        return self._mark() == mark

    def _restart(self, position: int) -> None:
        """Begin an unbroken stream at `position`."""
        if not (self._is_fresh or self.unordered):
            self._call(lambda: self._begin_pass(0))  # which frees the last pass's locks
            if (flow := self._seeds.make(self._factory)) is not self._flow:
                self._start(flow)
            self._look()
        if position and self.unordered:
            self._seeds.seed(position)
        elif position:
            self._call(lambda: self._begin_pass(position))
        self._origin = self._position = position

    def _mark(self) -> FlowPosition:
        return FlowPosition(
            position=self._position,
            origin=self._origin,
            first=self._first,
            number=self._number,
            offset=self._offset,
            checksum=self._hash.hexdigest(),
        )

    # Reading

    def _start(self, flow: DataFlow) -> None:
        self._flow, self.unordered = flow, None
        if self._training:
            self.unordered = stock_dataflows.make_repeatable(flow)
        else:
            stock_dataflows.make_passes_exact(flow)
        self._length = stock_dataflows.length(flow)
        seeds = None if self.unordered else self._seeds
        with self._seeds.collecting():
            self._thread.call(lambda: stock_dataflows.start(flow, seeds), self._while_waiting)
        self._check_workers = stock_dataflows.worker_watch(flow)
        weakref.finalize(self, stock_dataflows.stop_threads, flow)

    def _look(self) -> None:
        """Read the first datapoint. The pass goes on from it, as some cannot begin again."""
        self._call(lambda: self._begin_pass(0))
        self._first = _update(xxhash.xxh3_64(), self._waiting).hexdigest()
        self._is_fresh, self._origin, self._position = True, 0, 0

    def _call(self, function: Callable[[], Any]) -> Any:
        """Run `function` in the DataFlow's thread, with its random state."""

        def while_waiting(seconds: float) -> None:
            self._check_workers()
            self._while_waiting(seconds)

        self._check_workers()
        with contextlib.nullcontext() if self.unordered else self._seeds.active():
            return self._thread.call(function, while_waiting)

    def _begin_pass(self, number: int) -> None:
        self._datapoints: Iterator[Any] = iter(())  # An open pass may hold a lock.
        if not self.unordered:
            self._seeds.seed_now(number)
        self._datapoints, self._is_fresh = iter(self._flow), False
        self._number, self._offset, self._hash = number, 0, xxhash.xxh3_64()
        if (first := next(self._datapoints, None)) is None:
            raise InputError(f"The DataFlow {self._name} yields nothing in one of its passes.")
        self._waiting = collections.deque(self._examples(first))

    def _take(self, count: int) -> list[Example]:
        taken: list[Example] = []
        self._is_fresh = False
        while len(taken) < count:
            if self._waiting:
                taken.append(self._waiting.popleft())
                self._offset += 1
                if not self.unordered:
                    _update(self._hash, taken[-1:])
            elif (datapoint := next(self._datapoints, None)) is None:
                self._begin_pass(self._number + 1)
            else:
                self._waiting.extend(self._examples(datapoint))
        self._position += count
        return taken

    def _whole_pass(self) -> Iterator[Example]:
        """Yield the examples of the pass that has begun. An endless one ends at its length."""
        yield from self._waiting
        rest = None if self._length is None else max(self._length - 1, 0)
        for datapoint in itertools.islice(self._datapoints, rest):
            yield from self._examples(datapoint)
        if rest is not None and not self._is_endless:
            extra = sum(1 for _ in itertools.islice(self._datapoints, rest + 2))
            self._is_endless = extra == rest + 2
            if extra and not self._is_endless:
                raise InputError(
                    f"The validation DataFlow {self._name} has a length of {self._length}, but "
                    f"yields {rest + 1 + extra} datapoints. Correct its __len__."
                )

    def _examples(self, datapoint: Any) -> list[Example]:
        values = self._collator.in_order(datapoint)
        rows = zip(*values) if _depth(values[0]) == self._signature[0].shape.rank else [values]
        dtypes = [spec.dtype.as_numpy_dtype for spec in self._signature]
        return [tuple(map(np.asarray, row, dtypes)) for row in rows]


def _update(state: xxhash.xxh3_64, examples: Sequence[Example]) -> xxhash.xxh3_64:
    for value in itertools.chain.from_iterable(examples):
        state.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
    return state


def _depth(value: Any) -> int:
    """Count the axes of an array, or of nested lists whose lengths may differ."""
    return 1 + _depth(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)
