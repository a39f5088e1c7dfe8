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
from typing import Any

from launcher.callbacks.trackers.base import TRACKERS, About, Point
from launcher.core import signals

# The feed does the retrying, and can then say so.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}
_NICENESS = 10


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


if __name__ == "__main__":
    _serve(sys.argv[1])
