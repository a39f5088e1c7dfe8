"""Seeding all that a tensorpack DataFlow draws from, which by itself follows the clock."""

import contextlib
import itertools
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tensorpack import utils
from tensorpack.dataflow import base, common
from tensorpack.dataflow.imgaug import base as augmentors

from launcher.core.arrays import derive_seed

_stock_get_rng = utils.utils.get_rng
_get_rng: Callable[[Any], np.random.RandomState] = _stock_get_rng


class FlowSeeds:
    """The random state of one DataFlow: its generators from `get_rng`, and NumPy's and Python's.

    The last two are global, so the DataFlow has a copy of them that counts only while it is
    `active`.
    """

    def __init__(self, seed: int) -> None:
        self._run_seed = seed
        self._owners: dict[int, tuple[Any, np.random.RandomState]] = {}
        self._before_making: Any = None
        self.seed("start")

    def make(self, factory: Callable[[], Any]) -> Any:
        """Call `factory`. A later call sees the global state that the first one saw."""
        self._owners, self._made = {}, itertools.count()
        with self.collecting():
            if self._before_making is None:
                self._before_making = _global_state()
                return factory()
            self._globals = self._before_making
            with self._own_globals():
                return factory()

    def collecting(self) -> contextlib.AbstractContextManager[None]:
        """Seed each generator that the block makes, and keep it for `seed`."""

        def get_rng(owner: Any) -> np.random.RandomState:
            rng = np.random.RandomState(_short(self._run_seed, next(self._made)))
            self._owners[id(rng if owner is None else owner)] = owner, rng
            return rng

        return _making_generators_by(get_rng)

    def seed(self, *label: object) -> None:
        """Put all state where the run's seed and `label` say. Call it while not `active`."""
        self._labels = ((*label, number) for number in itertools.count())
        self._globals = None, self._seed_generators(label)

    def seed_now(self, *label: object) -> None:
        """Do as `seed` does, while `active` or in a worker process."""
        self.seed(*label)
        _set_global_state(self._globals)

    def next_label(self) -> tuple[object, ...]:
        """Return a new label, for the work that another process does on one datapoint."""
        return next(self._labels)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Let the DataFlow run inside the block."""
        with (
            self._own_globals(),
            _making_generators_by(lambda _: np.random.RandomState(np.random.randint(1 << 32))),
        ):
            yield

    def _seed_generators(self, label: tuple[object, ...]) -> int:
        for number, (owner, first) in enumerate(self._owners.values()):
            # After a fork, an augmentor has made itself another generator.
            rng = getattr(owner, "rng", None)
            rng = rng if isinstance(rng, np.random.RandomState) else first
            rng.seed(_short(self._run_seed, label, number))
        return _short(self._run_seed, label)

    @contextlib.contextmanager
    def _own_globals(self) -> Iterator[None]:
        outside = _global_state()
        _set_global_state(self._globals)
        try:
            yield
        finally:
            self._globals = _global_state()
            _set_global_state(outside)


def patch_get_rng() -> None:
    """Route tensorpack's `get_rng` through this module, in each place that has imported it."""
    for module in (utils, utils.utils, base, common, augmentors):
        module.get_rng = lambda obj=None: _get_rng(obj)


@contextlib.contextmanager
def _making_generators_by(get_rng: Callable[[Any], np.random.RandomState]) -> Iterator[None]:
    global _get_rng
    before, _get_rng = _get_rng, get_rng
    try:
        yield
    finally:
        _get_rng = before


def _global_state() -> tuple[Any, Any]:
    return np.random.get_state(), random.getstate()


def _set_global_state(state: tuple[Any, Any]) -> None:
    """Take what `_global_state` gave, or None and a seed."""
    of_numpy, of_python = state
    if of_numpy is None:
        np.random.seed(of_python)
        random.seed(of_python)
    else:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def _short(*parts: object) -> int:
    return derive_seed("dataflow", *parts) % (1 << 32)


def _in_a_forked_worker() -> None:
    """The workers of a runner must not all draw alike."""
    global _get_rng
    _get_rng = _stock_get_rng


os.register_at_fork(after_in_child=_in_a_forked_worker)
