"""What a tracker is given, and which trackers there are."""

import importlib.util
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypedDict

from launcher.callbacks.trackers.process import TrackerError, TrackerProcess
from launcher.core.console import log
from launcher.core.errors import Failure, InputError

_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_MOST_POINTS, _MOST_PICTURES = 100, 4  # in one call


class About(TypedDict):
    """A run. `id` stays the same at every start, and `config` is nested."""

    id: str
    name: str
    experiment: str
    config: dict[str, Any]


class Point(TypedDict):
    """All that one step has logged. `pictures` has the paths of PNG files."""

    step: int
    time: float
    values: dict[str, float]
    pictures: dict[str, str]


class Tracker(Protocol):
    """A service that shows runs. It lives in a process of its own, and may raise or hang.

    The calls are `open`, any number of `log`, and `close`. After an error they begin again with
    `open`, in a new process.
    """

    def open(self, about: About) -> int:
        """Find the run or make it, record its config, and give the last step that it has."""

    def log(self, points: list[Point]) -> str | None:
        """Add points, whose steps rise and follow all that the run has. Name what was left out."""

    def close(self, state: str, scores: dict[str, float]) -> None:
        """Record the final `scores`, and that the run is finished, stopped or failed."""


class TrackerKind(NamedTuple):
    """A tracker. Its name in `TRACKERS` is also that of its package and of its extra."""

    implementation: str  # module:Class
    needs: tuple[str, ...]  # environment variables
    cure: str  # for any error, whose own text may hold a secret


TRACKERS = {
    "mlflow": TrackerKind(
        "launcher.callbacks.trackers.mlflow_tracker:MLflowTracker",
        ("MLFLOW_TRACKING_URI",),
        "Check MLFLOW_TRACKING_URI, its credentials and MLFLOW_EXPERIMENT_NAME.",
    ),
    "wandb": TrackerKind(
        "launcher.callbacks.trackers.wandb_tracker:WandbTracker",
        (),
        "Check WANDB_API_KEY and WANDB_BASE_URL, or set WANDB_MODE=offline.",
    ),
}


def check_tracker(name: str) -> None:
    """Raise `InputError` if a tracker's package or address is missing."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):  # W&B's folder of runs has its package's name
        raise InputError(f"trainer.trackers: {name} needs pip install 'launcher[{name}]'.")
    for variable in TRACKERS[name].needs:
        if not os.environ.get(variable):
            raise InputError(f"trainer.trackers: {name} needs its server's address in {variable}.")


# Given the last step that a tracker has, this makes a function that yields the points that have
# come since its last call.
Follow = Callable[[int], Callable[[], Iterator[Point]]]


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
