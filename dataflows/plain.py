"""Makes batches from a plain tensorpack DataFlow, which cannot seek."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorpack.dataflow import DataFlow

from launcher.compat import stock_dataflows
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.collate import Collator
from launcher.dataflows.examples import Example
from launcher.dataflows.stream import Batch


class PlainFlow:
    """A DataFlow that yields single examples or batches of any size, taken apart into examples.

    Attributes:
        size: The number of examples if the DataFlow has a length, assuming full batches.
        size_is_exact: False if the DataFlow yields batches, of which the last may be smaller.
    """

    def __init__(self, flow: DataFlow, signature: Sequence[tf.TensorSpec], training: bool) -> None:
        self._flow, self._signature, self._name = flow, signature, type(flow).__name__
        self._collator = Collator(signature, f"The DataFlow {self._name}")
        if not training:
            stock_dataflows.make_passes_exact(flow)
        self._length = stock_dataflows.length(flow)
        stock_dataflows.start(flow)
        weakref.finalize(self, stock_dataflows.stop_threads, flow)

        # A parallel DataFlow cannot start a pass again, so the first one goes on from this look.
        datapoints = iter(flow)
        if (first := next(datapoints, None)) is None:
            raise InputError(f"The DataFlow {self._name} yields nothing.")
        self._begun: Iterator[Any] | None = itertools.chain([first], datapoints)
        examples = self._examples(first)
        self._collator.join(examples[:1])
        self.size = None if self._length is None else self._length * len(examples)
        self.size_is_exact = len(examples) == 1
        self._stream: Iterator[Any] = iter(())  # what is left of training's current pass

    def once(self, batch_size: int) -> Iterator[tuple[Array, Batch]]:
        """Yield (indices, batch) for one pass. A batch ends where the examples' shape changes."""
        numbers = itertools.count()
        examples = itertools.chain.from_iterable(map(self._examples, self._pass_within_length()))
        for _, alike in itertools.groupby(examples, lambda values: [v.shape for v in values]):
            while group := list(itertools.islice(alike, batch_size)):
                yield np.fromiter(numbers, np.int64, len(group)), Batch(self._collator.join(group))

    def forever(self, batch_size: int, places: Array) -> Iterator[Batch]:
        """Yield endless batches, each cut to the indices in `places`. A later call goes on."""
        waiting: list[Example] = []
        while True:
            while len(waiting) < batch_size:
                waiting += self._examples(self._next_datapoint())
            group, waiting = waiting[:batch_size], waiting[batch_size:]
            yield Batch(self._collator.join([group[place] for place in places]))

    def _next_datapoint(self) -> Any:
        if (datapoint := next(self._stream, None)) is None:
            self._stream = self._pass()
            if (datapoint := next(self._stream, None)) is None:
                raise InputError(f"The DataFlow {self._name} yields nothing in its second pass.")
        return datapoint

    def _pass(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun or iter(self._flow)

    def _pass_within_length(self) -> Iterator[Any]:
        """Yield a pass, but like tensorpack no more datapoints than the DataFlow's length."""
        count = 0
        for count, datapoint in enumerate(self._pass(), 1):
            if self._length is not None and count > self._length:
                log.warning(
                    "The DataFlow %s yields more than its length of %d. The rest is not evaluated.",
                    self._name,
                    self._length,
                )
                return
            yield datapoint
        if not count:
            raise InputError(f"The DataFlow {self._name} yields nothing in its second pass.")

    def _examples(self, datapoint: Any) -> list[Example]:
        values = self._collator.in_order(datapoint)
        rows = zip(*values) if _depth(values[0]) == self._signature[0].shape.rank else [values]
        dtypes = [spec.dtype.as_numpy_dtype for spec in self._signature]
        return [tuple(map(np.asarray, row, dtypes)) for row in rows]


def _depth(value: Any) -> int:
    """Count the axes of an array, or of nested lists whose lengths may differ."""
    return 1 + _depth(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)
