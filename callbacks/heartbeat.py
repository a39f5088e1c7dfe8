"""Telling `status` how far a live run is, between its checkpoints."""

import collections
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from launcher.callbacks.context import Callback
from launcher.checkpoint.records import TrainState

_BEAT_SECONDS = 1
_BEATS_A_SPEED = 30


class _Work(NamedTuple):
    examples: int
    seconds: float  # of training alone


class Heartbeat(Callback):
    """Shows the step, the speed and the time left each second, from a thread of its own.

    Args:
        show: Publishes them.
        seconds_left: Gives the time to the run's end, from a state and the images a second.
    """

    def __init__(
        self,
        show: Callable[[dict[str, Any]], None],
        seconds_left: Callable[[TrainState, float], float],
    ) -> None:
        self._show, self._seconds_left = show, seconds_left
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._work: _Work | None = None
        self._samples: collections.deque[_Work] = collections.deque(maxlen=_BEATS_A_SPEED)

    def _before_train(self) -> None:
        self._thread.start()

    def _before_epoch(self) -> None:
        self._clock = time.perf_counter()

    def _trigger_step(self) -> None:
        now, examples = time.perf_counter(), self.trainer.train_state.examples
        if self._work:
            self._work = _Work(examples, self._work.seconds + now - self._clock)
        else:  # the first step also compiles the graph, so the speed counts from its end
            self._samples.append(_Work(examples, 0.0))
            self._work = self._samples[0]
        self._clock = now

    def _after_train(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()

    def _beat(self) -> None:
        while not self._is_over.wait(_BEAT_SECONDS):
            state, speed = self.trainer.train_state, self._speed()
            self._show(
                {
                    "time": time.time(),
                    "global_step": state.global_step,
                    "epochs": state.epochs,
                    "images_per_second": speed,
                    "seconds_left": speed and round(self._seconds_left(state, speed), 1),
                }
            )

    def _speed(self) -> float | None:
        if not (last := self._work) or not last.seconds:
            return None
        if last != self._samples[-1]:
            self._samples.append(last)
        first = self._samples[0]
        return (last.examples - first.examples) / (last.seconds - first.seconds)
