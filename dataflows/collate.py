"""Fitting a user's examples to the model's inputs: their order, their text, and padding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from launcher.core.arrays import Array, generator
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.examples import Example, Examples, Order, has_own_collate


class Collator:
    """Makes batches for `signature` from what `source`, a name for messages, has given."""

    def __init__(self, signature: Sequence[tf.TensorSpec], source: str) -> None:
        self._names = [spec.name for spec in signature]
        self._shapes = [tuple(spec.shape[1:]) for spec in signature]
        self._is_text = [spec.dtype == tf.string for spec in signature]
        self._source = source
        self._padded: set[str] = set()

    def in_order(self, given: Any) -> Sequence[Any]:
        """Give the values of an example, or of a batch, in the order of the inputs."""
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
        """Give an array for each input. Text is kept as objects: NumPy would drop trailing NULs."""
        return tuple(
            np.asarray(value, object if is_text else None)
            for value, is_text in zip(self.in_order(given), self._is_text)
        )

    def join(self, examples: Sequence[Example]) -> list[Array]:
        """Stack the `arrays` of examples, each padded at its end to the largest."""
        return [self._stack(place, column) for place, column in enumerate(zip(*examples))]

    def checked(self, batch: Any, size: int) -> list[Array]:
        """Give the arrays of a batch of `size` examples that the user has joined."""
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
