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
from tests.support import class_folders, sets, tiny_config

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
    too_late: int = 0  # signals that met a run at its end, and are no stops
    runs: int = 0
    problems: list[str] = dataclasses.field(default_factory=list)

    def next_signal(self, rng: random.Random) -> signal.Signals:
        """Every second stop is a SIGKILL."""
        return rng.choice(_GENTLE) if self.stops.total() % 2 else signal.SIGKILL


def harass(name: str, stops: int, seed: int, folder: Path) -> Tally:
    """Stop runs of a scenario until `stops` signals have each met one that was unfinished."""
    rng, tally = random.Random(f"{seed} {name}"), Tally()
    with contextlib.ExitStack() as held:
        machines = _Machines(SCENARIOS[name], folder, held)
        windows = machines.train_undisturbed()
        while tally.stops.total() < stops:
            run, is_finished, saved = f"run-{tally.runs}", False, 0
            while not is_finished:
                hosts = machines.start(run)
                victim, number = rng.choice(hosts), None
                if tally.stops.total() < stops:
                    number = tally.next_signal(rng)
                    _wait_for_a_moment(hosts[0], rng, *windows)
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(victim.pid, number)
                is_finished = _ended(hosts, victim, number)
                saved = check_resume(hosts[0].output, saved, tally)
                if number and not is_finished:
                    tally.stops[number.name] += 1
                    tally.in_training += _BEGUN in hosts[0].output
                elif number:
                    tally.too_late += 1
            found = differences(folder / "undisturbed", machines.as_folder(run))
            tally.problems += [f"{run}: {difference}" for difference in found]
            tally.runs += 1
            if tally.too_late > stops + 4:
                raise RuntimeError(f"{tally.too_late} signals did not stop their run.")
    return tally


def _wait_for_a_moment(chief: Forked, rng: random.Random, start_up: float, training: float) -> None:
    if rng.random() < _IN_START_UP:
        time.sleep(rng.uniform(0, start_up))
    else:
        _wait_for_training(chief)
        time.sleep(rng.uniform(0, training))


def _wait_for_training(chief: Forked) -> None:
    chief.wait_until(lambda: _BEGUN in chief.output or chief.poll() is not None)


def _ended(hosts: list[Forked], victim: Forked, number: signal.Signals | None) -> bool:
    """Wait for all hosts, check how they ended, and tell whether the run is finished."""
    statuses, output = [host.wait() for host in hosts], hosts[0].output
    is_finished = not statuses[0] or "Finished." in output
    for host, status in zip(hosts, statuses):
        allowed = [0]
        if number:
            allowed.append(128 + number)
            if number == signal.SIGKILL or is_finished or _BEGUN not in output:
                allowed.append(-number if host is victim else 1)  # No save is due.
        if status not in allowed:
            raise RuntimeError(f"Status {status} after {number!r}:\n{host.output}")
    return is_finished


def check_resume(output: str, saved: int, tally: Tally) -> int:
    """Check that a start went on from the step that a signal had `saved`, and give the next such.

    A run that always began again would end bit-identical too. 0 stands for no known step.
    """
    plain = output.replace(",", "")  # as in "step 1,000"
    if resumed := re.search(r"resuming at step (\d+)", plain):
        tally.resumed_at.add(int(resumed[1]))
    stopped = re.search(r"Saved step (\d+)\. The same command", plain)
    if _BEGUN not in output:
        return saved
    has_trained = stopped or "\nepoch " in output
    if saved and has_trained and not (resumed and int(resumed[1]) == saved):
        tally.problems.append(f"Step {saved} was saved, but then:\n{output}")
    return int(stopped[1]) if stopped else 0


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
            if scenario.has_data_in_bucket:
                self._bucket.copy_in(class_folders(folder / "data", count=12), "data")
                self._command += ["--data", self._bucket.url("data")]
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
