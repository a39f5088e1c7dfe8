"""Indexed examples, and the order in which a run takes them."""

import abc
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from launcher.core.arrays import Array, derive_seed, digest, generator
from launcher.dataflows.datasets.splits import evenly_spaced
from launcher.dataflows.targets import TargetType

Example = tuple[Array, ...]  # one value for each of the model's inputs
# (position, count) -> the indices at those positions of the stream.
Order = Callable[[int, int], Array]


class Examples(abc.ABC):
    """Examples that can be loaded in any order, from any thread.

    That is what lets a run resume by seeking. A subclass defines `__len__` and `load`.
    """

    # If set, an example is an image followed by targets of this type. Otherwise it is plain arrays.
    target_type: ClassVar[TargetType | None] = None
    # Whether `load` is known to work in a forked process.
    can_fork: ClassVar[bool] = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def load(self, index: int, rng: np.random.Generator) -> Any:
        """Load one example.

        Args:
            index: Which example, from 0 to `len(self) - 1`.
            rng: The only source of randomness that may be used.

        Returns:
            One value for each of the model's inputs, without a batch axis: in their order, or as a
            dict by their names. With an own `collate`, it may be anything.
        """

    def collate(self, examples: Sequence[Any]) -> Any:
        """Join examples into a batch. Override it for other padding, or to batch other objects.

        By default values are stacked. Where an input's shape has None, training pads them at the
        end, with zeros or empty text, and evaluation batches only examples of one shape.

        Args:
            examples: What `load` returned for each.

        Returns:
            One array for each input, in their order or by name. Its first axis is the examples.
        """
        first, *others = zip(*examples)
        join = self.target_type.batch if self.target_type else np.stack
        return [np.stack(first), *(join(column) for column in others)]

    def batch_key(self, example: Any) -> object:
        """Return what the examples of an evaluation's batch must share."""
        return [np.shape(value) for value in (example[:1] if self.target_type else example)]

    def load_many(self, indices: Array) -> Example | None:
        """Return a whole batch at once if that needs no randomness and is faster, or else None."""
        return None

    def order(self, seed: int) -> Order:
        """Return the training order. By default each pass is a new permutation."""
        return shuffled(len(self), seed)

    def name(self, index: int) -> str:
        """Return the name of an example, for errors and predictions."""
        return str(index)

    def fingerprint(self) -> str:
        """Return a digest that changes with the data: by default, of the length and 16 examples."""
        sample = [
            self.load(index, generator("fingerprint", index))
            for index in evenly_spaced(len(self), 16)
        ]
        if has_own_collate(self):
            sample = [self.collate([example]) for example in sample]
        return digest(str(len(self)), *(part for example in sample for part in _parts(example)))


def has_own_collate(examples: Examples) -> bool:
    """Tell whether the class overrides `collate`."""
    return type(examples).collate is not Examples.collate


def _parts(example: Any) -> Iterator[Array | str]:
    values = [example[name] for name in sorted(example)] if isinstance(example, dict) else example
    for array in map(np.asarray, values):
        yield repr(array.tolist()) if array.dtype.hasobject else array


def shuffled(size: int, seed: int) -> Order:
    """Return an order in which each pass is a new permutation. A batch may span two passes."""

    @functools.lru_cache(maxsize=2)
    def permutation(number: int) -> Array:
        return generator("pass", seed, number).permutation(size)

    def order(position: int, count: int) -> Array:
        passes, offsets = np.divmod(np.arange(position, position + count), size)
        return np.concatenate(
            [
                permutation(number)[offsets[passes == number]]
                for number in np.unique(passes).tolist()
            ]
        )

    return order


def evenly_by_class(labels: Array, seed: int) -> Order:
    """Return an order that takes the classes in shuffled turns, and each in shuffled passes."""
    members = _by_class(labels)
    turns = shuffled(len(members), derive_seed("turns", seed))
    passes = [shuffled(len(own), derive_seed("class", seed, k)) for k, own in enumerate(members)]

    def order(position: int, count: int) -> Array:
        drawn = enumerate(turns(position, count).tolist(), position)
        return np.array([members[own][passes[own](k // len(members), 1)[0]] for k, own in drawn])

    return order


def _by_class(labels: Array) -> list[Array]:
    """Return the indices of each class that occurs."""
    by_label = np.argsort(labels, kind="stable")
    return np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1)


def class_balanced(labels: Array, classes: int, per_class: int, seed: int) -> Order:
    """Return an order whose batches hold `per_class` examples of each of `classes` classes.

    A class with fewer examples repeats some. A class with one example has no positive pair, and is
    left out.
    """
    members = [group for group in _by_class(labels) if len(group) > 1]
    size = classes * per_class

    @functools.lru_cache(maxsize=2)
    def batch(number: int) -> Array:
        rng = generator("balanced", seed, number)
        groups = [members[chosen] for chosen in rng.choice(len(members), classes, replace=False)]
        drawn = [rng.choice(group, min(per_class, len(group)), replace=False) for group in groups]
        return np.concatenate([np.resize(indices, per_class) for indices in drawn])

    return lambda position, count: np.array(
        [batch(k // size)[k % size] for k in range(position, position + count)]
    )
