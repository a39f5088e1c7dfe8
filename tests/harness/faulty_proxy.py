"""A proxy on loopback that fails as gateways and stores do, and runs that go through it."""

import collections
import contextlib
import dataclasses
import http.client
import http.server
import random
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tests.harness import buckets
from tests.harness.compare_runs import differences
from tests.harness.forked import Forked
from tests.support import toy

KINDS = ("read index", "write index", "read", "write", "write weights", "list", "delete")
# A status, a cut connection, a late answer, or an acknowledgement of what was not stored.
FAULTS = (404, 409, 429, 500, 503, "cut", "slow", "swallow")

_OUTAGE_SECONDS = 1.5
_FAULTY_STARTS = 3


class Weather:
    """Decides the fault of each request, from a seed and the request's number among its kind.

    Any request may fail. Under two seeds of three, one kind fails for good from some point on.
    """

    def __init__(self, seed: str) -> None:
        self._seed, rng = seed, random.Random(seed)
        self._rate = rng.choice((0.03, 0.1, 0.25))
        self._broken = rng.choice(KINDS) if rng.random() < 2 / 3 else None
        self._broken_from = rng.randrange(3 if self._broken in ("list", "delete") else 14)
        self._lasting = rng.choice(FAULTS), rng.random() < 0.5
        self._counts, self._lock = collections.Counter(), threading.Lock()
        self.met = collections.Counter()

    def fault(self, kind: str) -> tuple[int | str | None, bool]:
        """Return the fault, and whether the store acts on the request all the same."""
        with self._lock:
            self._counts[kind] += 1
            rng = random.Random(f"{self._seed} {kind} {self._counts[kind]}")
            if kind == self._broken and self._counts[kind] > self._broken_from:
                fault, acts = self._lasting
            elif rng.random() < self._rate:
                fault, acts = rng.choice(FAULTS), rng.random() < 0.5
            else:
                return None, True
            if fault == "swallow":
                fault, acts = (fault if kind in ("write", "write weights") else 404), False
            self.met[kind, fault] += 1
            return fault, acts or fault == "slow"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _forward(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return
        fault, acts = self.server.weather.fault(self._kind())
        if fault == "slow":
            time.sleep(_OUTAGE_SECONDS / 4)  # past the timeout of the index
        status, headers, content = 200, {"ETag": '"0"'}, b""
        if acts:
            with contextlib.closing(http.client.HTTPConnection(*self.server.store)) as store:
                store.request(self.command, self.path, body, dict(self.headers))
                reply = store.getresponse()
                status, headers, content = reply.status, dict(reply.getheaders()), reply.read()
        if isinstance(fault, int):
            status, headers, content = fault, {}, b"The gateway has no route."
        self.close_connection = True
        if fault == "cut" and not content:
            return
        self.send_response_only(status)
        for name, value in (
            headers | {"Content-Length": len(content), "Connection": "close"}
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_PUT = do_POST = do_DELETE = _forward

    def _kind(self) -> str:
        if self.command in ("POST", "DELETE"):
            return "delete"
        if "list-type" in self.path:
            return "list"
        verb = "write" if self.command == "PUT" else "read"
        if "launcher-index" in self.path:
            return f"{verb} index"
        return "write weights" if verb == "write" and ".data-" in self.path else verb


@contextlib.contextmanager
def proxy(store_port: int, weather: Weather) -> Iterator[dict[str, str]]:
    """Yield the environment of a client that goes through it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.store, server.weather = ("127.0.0.1", store_port), weather
        server.handle_error = lambda *_: None  # a client that has given up
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield buckets.environment(server.server_port)
        finally:
            server.shutdown()


@dataclasses.dataclass
class Outcome:
    """Of one seed: the exit status of each start, the faults that it met, and what went wrong."""

    statuses: list[int] = dataclasses.field(default_factory=list)
    met: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    problems: list[str] = dataclasses.field(default_factory=list)


def command(folder: str | Path) -> list[str]:
    recipe = ("trainer.max_epochs=3", "trainer.checkpoint_every_steps=3", "trainer.max_to_keep=2")
    return toy("Normalised", *recipe, dir=folder)


def run_through_faults(seed: int, server: buckets.Server, undisturbed: Path) -> Outcome:
    """Start a run until it ends with 0. Its first starts go through the proxy."""
    bucket, outcome = buckets.Client(server.environment), Outcome()
    folder = undisturbed.with_name(f"seed-{seed}")
    while outcome.statuses[-1:] in ([], [1]) and len(outcome.statuses) <= _FAULTY_STARTS:
        weather = Weather(f"{seed} {len(outcome.statuses)}")
        with proxy(server.port, weather) as env:
            env["LAUNCHER_OUTAGE_SECONDS"] = str(_OUTAGE_SECONDS)
            if len(outcome.statuses) == _FAULTY_STARTS:
                env = server.environment
            env = env | {"LAUNCHER_LEASE_SECONDS": "1"}
            process = Forked(command(bucket.url()), folder.with_suffix(".txt"), env)
            outcome.statuses.append(process.wait())
        outcome.met += weather.met
        if "Traceback" in process.output or "damaged" in process.output:
            outcome.problems.append(process.output)
    if outcome.statuses[-1]:
        outcome.problems.append(process.output)
    else:
        outcome.problems += differences(bucket.as_folder(folder), undisturbed)
    return outcome
