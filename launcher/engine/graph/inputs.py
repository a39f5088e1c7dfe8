"""Feeding one total batch to the towers, each its own micro-batch."""

import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorpack import InputSource

from launcher.compat.tensorflow_internals import staging_area
from launcher.core.arrays import Array
from launcher.dataflows.stream import Batch
from launcher.distributed.hosts import BatchLayout

FeedDict = dict[tf.Tensor, Array]


class TowerInput(InputSource):
    """Gives each tower placeholders of its own.

    Towers that took their batches from one queue would race for them.
    """

    def __init__(self, batches: Callable[[], Iterator[Batch]], layout: BatchLayout) -> None:
        self._open, self.layout = batches, layout
        self._placeholders: list[list[tf.Tensor]] = []
        self._batches: Iterator[Batch] = iter(())
        self.wait_seconds = 0.0  # for the last batch
        self._current: list[FeedDict] = []  # the batch of the step that `next_feeds` began
        self.with_each_micro_step: list[tf.Operation] = []

    def use_session(self, session: tf.compat.v1.Session) -> None:
        self._session = session

    def next_feeds(self) -> tuple[list[FeedDict], int]:
        """Return the feeds of each micro-step, and the number of replaced examples in them."""
        self._current, replaced = self._load()
        return self._current, replaced

    def current_batch(self) -> list[list[Array]]:
        """Return, for each micro-step of the latest step, the inputs of one tower after another."""
        placeholders = [tensor for own in self._placeholders for tensor in own]
        return [[feed[tensor] for tensor in placeholders] for feed in self._current]

    def _load(self) -> tuple[list[FeedDict], int]:
        started = time.perf_counter()
        batch = next(self._batches)
        self.wait_seconds = time.perf_counter() - started
        split = (self.layout.accumulation_steps, self.layout.towers, self.layout.microbatch_size)
        parts = [column.reshape(*split, *column.shape[1:]) for column in batch]
        feeds = [
            {
                placeholder: column[micro_step, tower]
                for tower, placeholders in enumerate(self._placeholders)
                for placeholder, column in zip(placeholders, parts)
            }
            for micro_step in range(self.layout.accumulation_steps)
        ]
        return feeds, batch.replaced

    def close(self) -> None:
        self._batches = iter(())

    def _setup(self, signature: Sequence[tf.TensorSpec]) -> None:
        self._signature = signature

    def _get_input_tensors(self) -> list[tf.Tensor]:
        return self._add_placeholders("")

    def _add_placeholders(self, prefix: str) -> list[tf.Tensor]:
        size = self.layout.microbatch_size
        made = [
            tf.compat.v1.placeholder(
                spec.dtype, [size, *spec.shape[1:]], prefix + (spec.name or "input")
            )
            for spec in self._signature
        ]
        self._placeholders.append(made)
        return made

    def _reset_state(self) -> None:
        self._batches = self._open()


class StagedTowerInput(TowerInput):
    """Copies the next micro-step's feed to the towers' devices while this one computes."""

    def __init__(self, batches: Callable[[], Iterator[Batch]], layout: BatchLayout) -> None:
        super().__init__(batches, layout)
        self._puts: list[tf.Operation] = []
        self._ahead: tuple[list[FeedDict], int] | Exception | None = None

    def next_feeds(self) -> tuple[list[FeedDict], int]:
        """Return feeds that are one micro-step ahead.

        A batch that cannot be loaded fails its own step, not the one before.
        """
        if not self._puts:
            return super().next_feeds()
        if self._ahead is None:
            self._ahead = self._load()
            self._session.run(self._puts, self._ahead[0][0])
        if isinstance(self._ahead, Exception):
            raise self._ahead
        feeds, replaced = self._ahead
        self._current = feeds
        try:
            self._ahead = self._load()
            following = self._ahead[0][0]
        except Exception as error:
            self._ahead, following = error, feeds[0]
        return [*feeds[1:], dict(following)], replaced

    def _get_input_tensors(self) -> list[tf.Tensor]:
        if any(
            spec.dtype == tf.string or not spec.shape[1:].is_fully_defined()
            for spec in self._signature
        ):
            return super()._get_input_tensors()
        fed = self._add_placeholders("next_")
        area = staging_area(fed)
        self._puts.append(area.put(fed))
        # Only when fed, or a callback could take a batch between steps.
        with tf.control_dependencies(fed):
            staged = tf.nest.flatten(area.get())
        self.with_each_micro_step += [self._puts[-1], staged[0].op]
        return [tf.identity(tensor, spec.name) for tensor, spec in zip(staged, self._signature)]
