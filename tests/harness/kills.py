"""Stop runs at seeded random moments, half of them with SIGKILL, and compare each with an
undisturbed run.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import random
import re
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tests.harness import buckets
from tests.harness.compare_runs import differences
from tests.harness.forked import Forked
from tests.harness.kill_scenarios import SCENARIOS, Scenario
from tests.harness.loopback import listener_in, private_network, tf_config
from tests.support import sets, tiny_config

_KEYS = (
    "trainer.steps_per_epoch=12",
    "trainer.max_epochs=4",
    "trainer.checkpoint_every_steps=4",
    "trainer.num_threads=2",
    "trainer.cluster_timeout_seconds=10",
)
_BEGUN = " parameters, in "  # what a start says just before its first step
_IN_START_UP = 0.25  # the share of the stops that is aimed before that
_GENTLE = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@dataclasses.dataclass
class Tally:
    stops: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # by signal
    in_training: int = 0  # the stops that came after start-up
    resumed_at: set[int] = dataclasses.field(default_factory=set)
    runs: int = 0
    problems: list[str] = dataclasses.field(default_factory=list)


def harass(name: str, stops: int, seed: int, folder: Path) -> Tally:
    """Stop runs of a scenario until `stops` signals have each met one that was unfinished."""
    rng, tally = random.Random(f"{seed} {name}"), Tally()
    with contextlib.ExitStack() as held:
        machines = _Machines(SCENARIOS[name], folder, held)
        start_up, two_epochs = machines.train_undisturbed()
        while tally.stops.total() < stops:
            run, is_finished = f"run-{tally.runs}", False
            while not is_finished:
                hosts = machines.start(run)
                victim, number = rng.choice(hosts), None
                if tally.stops.total() < stops:
                    number = rng.choice(_GENTLE) if tally.stops.total() % 2 else signal.SIGKILL
                    if rng.random() < _IN_START_UP:
                        time.sleep(rng.uniform(0, start_up))
                    else:
                        _wait_for_training(hosts[0])
                        time.sleep(rng.uniform(0, two_epochs))
                    if victim.poll() is None:
                        os.killpg(victim.pid, number)
                is_finished = _count(hosts, victim, number, tally)
            found = differences(folder / "undisturbed", machines.as_folder(run))
            tally.problems += [f"{run}: {difference}" for difference in found]
            tally.runs += 1
    return tally


def _wait_for_training(chief: Forked) -> None:
    chief.wait_until(lambda: _BEGUN in chief.output or chief.poll() is not None)


def _count(
    hosts: list[Forked], victim: Forked, number: signal.Signals | None, tally: Tally
) -> bool:
    """Wait for all hosts, check how they ended, and tell whether the run is finished."""
    statuses, output = [host.wait() for host in hosts], hosts[0].output
    for host, status in zip(hosts, statuses):
        allowed = [0]
        if number:
            allowed += [128 + number, -number if host is victim else 1]
        if status not in allowed:
            raise RuntimeError(f"Status {status} after {number!r}:\n{host.output}")
    tally.resumed_at.update(map(int, re.findall(r"resuming at step (\d+)", output)))
    if number and statuses[0]:
        tally.stops[number.name] += 1
        tally.in_training += _BEGUN in output
    return not statuses[0]


class _Machines:
    """Starts a scenario's hosts. With a bucket, each start has new, empty folders and caches."""

    def __init__(self, scenario: Scenario, folder: Path, held: contextlib.ExitStack) -> None:
        self._scenario, self._folder = scenario, folder
        self._command = [*self._tiny(scenario.experiment), *sets(*_KEYS, *scenario.keys)]
        self._enter = held.enter_context(private_network()) if scenario.hosts > 1 else None
        self._bucket, self._environment = None, {}
        if scenario.in_bucket:
            server = held.enter_context(buckets.Server().running())
            self._bucket = buckets.Client(server.environment)
            if self._enter:
                listener = held.enter_context(listener_in(self._enter))
                server = held.enter_context(buckets.Server(listener).running())
            self._environment = server.environment | {"LAUNCHER_LEASE_SECONDS": "1"}

    def train_undisturbed(self) -> tuple[float, float]:
        """Give the seconds of start-up, and of two epochs with their evaluations and saves."""
        hosts, started = self._start_at(self._folder / "undisturbed"), time.monotonic()
        _wait_for_training(hosts[0])
        begun = time.monotonic()
        hosts[0].wait_until(lambda: "epoch 2/" in hosts[0].output)
        seconds = begun - started, time.monotonic() - begun
        _finish(*hosts)
        return seconds

    def start(self, run: str) -> list[Forked]:
        return self._start_at(self._bucket.url(run) if self._bucket else self._folder / run)

    def as_folder(self, run: str) -> Path:
        if self._bucket:
            self._bucket.as_folder(self._folder / run, run)
        return self._folder / run

    def _start_at(self, place: Path | str) -> list[Forked]:
        hosts, count = [], self._scenario.hosts
        for rank in range(count):
            env, machine = self._environment | (tf_config(rank, count) if count > 1 else {}), None
            if self._bucket:
                machine = tempfile.mkdtemp(dir=self._folder, prefix="machine-")
                env |= dict.fromkeys(("LAUNCHER_CACHE", "TMPDIR"), machine)
            first = functools.partial(_move_to, machine, self._enter)
            output = self._folder / f"output-{rank}"
            hosts.append(Forked([*self._command, "--dir", place], output, env, first))
        return hosts

    def _tiny(self, experiment: str) -> list[Path | str]:
        if ":" in experiment:
            return ["run", experiment]
        config = self._folder / f"{experiment.replace('/', '-')}.json"
        config.write_text(json.dumps(tiny_config(experiment, self._trained)))
        return ["run", experiment.split("/")[0], "--config", config]

    def _trained(self, experiment: str) -> Path:
        """Train a run that the scenario's experiment builds on."""
        run = self._folder / f"upstream-{experiment}"
        _finish(Forked([*self._tiny(experiment), "--dir", run], self._folder / "output-upstream"))
        return run


def _finish(*processes: Forked) -> None:
    for process in processes:
        if process.wait():
            raise RuntimeError(process.output)


def _move_to(folder: str | None, enter_network: Callable[[], None] | None) -> None:
    if enter_network:
        enter_network()
    if folder:
        os.chdir(folder)
        tempfile.tempdir = None  # so that TMPDIR is read again
