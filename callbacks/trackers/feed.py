"""Keeping a tracker level with what a run has committed."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

from launcher.callbacks.trackers.base import TRACKERS, About, Point
from launcher.callbacks.trackers.process import TrackerError, TrackerProcess
from launcher.core.console import log
from launcher.core.errors import Failure

# Given the last step that a tracker has, this makes a function that yields the points that have
# come since its last call.
Follow = Callable[[int], Callable[[], Iterator[Point]]]

_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_MOST_POINTS, _MOST_PICTURES = 100, 4  # in one call


class Feed:
    """Sends points to the tracker `name` from a thread, and tries again after any error."""

    def __init__(self, name: str, about: About, follow: Follow) -> None:
        self._name, self._about, self._follow = name, about, follow
        self._process = TrackerProcess(name)
        self._ending: tuple[str, dict[str, float]] | None = None
        self._is_ending, self._is_abandoned = threading.Event(), False
        self._is_level = self._has_warned = False
        self._left_out = ""
        self._answered_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def end(self, state: str, scores: dict[str, float]) -> None:
        """Have the rest sent, and then the run's last state and its scores."""
        self._ending, self._answered_at = (state, scores), time.monotonic()
        self._is_ending.set()

    def wait(self, patience: float, deadline: float) -> None:
        """After `end`, wait until the tracker fails, is silent for `patience`, or is too late."""
        try:
            while self._thread.is_alive():
                if time.monotonic() > min(self._answered_at + patience, deadline):
                    break
                self._thread.join(0.05)
        finally:
            self._is_abandoned = True
            self._process.kill()
        if not self._is_level:
            log.warning("%s does not have all of the run. The same command sends it.", self._name)

    def _work(self) -> None:
        self._pause = _LOOK_SECONDS
        while not self._is_level:
            is_last_try = self._is_ending.is_set()
            try:
                if not self._process.is_alive() and not self._is_abandoned:
                    self._process = TrackerProcess(self._name)
                self._send_all()
            except (TrackerError, Failure, OSError) as error:
                if self._is_abandoned:
                    return
                self._process.kill()  # W&B would refuse to open a run that it still holds.
                if not self._has_warned:
                    cure = TRACKERS[self._name].cure
                    log.warning("%s is not getting the run (%s). %s", self._name, error, cure)
                self._has_warned = True
                if is_last_try:
                    return
                self._is_ending.wait(self._pause)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)

    def _send_all(self) -> None:
        new_points = self._follow(self._process.open(self._about))
        self._answered_at = time.monotonic()
        while True:
            ending = self._ending  # first, so that the points below are all that there will be
            for batch in _batches(new_points()):
                if (left_out := self._process.log(batch)) and left_out != self._left_out:
                    self._left_out = left_out
                    log.warning("%s gets the curves, but not the %s.", self._name, left_out)
                self._answered_at = time.monotonic()
            if self._has_warned:
                log.info("%s has caught up.", self._name)
            self._has_warned, self._pause = False, _LOOK_SECONDS
            if ending:
                self._process.close(*ending)
                self._is_level = True
                return
            self._is_ending.wait(_LOOK_SECONDS)


def _batches(points: Iterable[Point]) -> Iterator[list[Point]]:
    batch: list[Point] = []
    for point in points:
        batch.append(point)
        pictures = sum(len(found["pictures"]) for found in batch)
        if len(batch) == _MOST_POINTS or pictures >= _MOST_PICTURES:
            yield batch
            batch = []
    if batch:
        yield batch
