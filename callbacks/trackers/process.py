"""A tracker in a process of its own, so that its library cannot stall or end the run.

The two exchange lines of JSON. Of an error only the kind comes back, and the library's output is
dropped, because both may hold an address with a secret.
"""

import contextlib
import json
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from launcher.callbacks.trackers.base import TRACKERS, About, Point
from launcher.core import signals
from launcher.core.console import log
from launcher.core.errors import Failure

# The feed does the retrying, and can then say so.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_NICENESS = 10

# Given the last step that a tracker has, this makes a function that yields the points that have
# come since its last call.
Follow = Callable[[int], Callable[[], Iterator[Point]]]

_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_MOST_POINTS, _MOST_PICTURES = 100, 4  # in one call


class TrackerError(Exception):
    """A call failed. The text is safe to show."""


class TrackerProcess:
    """Follows `Tracker`, for the one that has `name`. Only `kill` may come from another thread."""

    def __init__(self, name: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_DEFAULTS | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )

    def open(self, about: About) -> int:
        return self._call("open", about)

    def log(self, points: list[Point]) -> str | None:
        return self._call("log", points)

    def close(self, state: str, scores: dict[str, float]) -> None:
        self._call("close", state, scores)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _call(self, *request: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        try:
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            reply = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            raise TrackerError("its process has ended") from None
        if "error" in reply:
            raise TrackerError(reply["error"])
        return reply["result"]


def _serve(name: str) -> None:
    os.nice(_NICENESS)
    for number in signals.STOPS:  # a scheduler signals all of a job, and the run has more to send
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    requests: queue.Queue[list[Any]] = queue.Queue()
    threading.Thread(target=_read_until_the_run_ends, args=[requests], daemon=True).start()
    while True:
        method, *arguments = requests.get()
        try:
            if method == "open":
                tracker = pkgutil.resolve_name(TRACKERS[name].implementation)()
            reply = {"result": getattr(tracker, method)(*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__} {getattr(error, 'error_code', '')}".strip()}
        print(json.dumps(reply), file=replies)


def _read_until_the_run_ends(requests: queue.Queue[list[Any]]) -> None:
    """Leave at once after a kill, even within a call, lest this race with the next start."""
    with contextlib.suppress(ValueError):
        for line in sys.stdin:
            requests.put(json.loads(line))
    os._exit(0)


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


if __name__ == "__main__":
    _serve(sys.argv[1])
