import contextlib
import gc
import os
import random
import signal
from pathlib import Path
from typing import NamedTuple

import filelock
import pytest
from hypothesis import HealthCheck, settings

from launcher.cli.main import main
from launcher.compat.startup import start_tensorflow
from launcher.core.objects import OBJECTS
from tests.harness import buckets, trackers
from tests.harness.forked import Forked
from tests.harness.loopback import private_network

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # Each worker keeps to its share of the CPUs. Thread pools that compete for them are several
    # times slower.
    cpus, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cpus[int(worker[2:]) % len(cpus) :: workers])
start_tensorflow()
settings.register_profile(
    "quick",
    max_examples=150,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
# Readline sets COLUMNS for pytest's workers.
for name in (
    "COLUMNS",
    "TF_CONFIG",
    "LAUNCHER_WEBHOOK_URL",
    "LAUNCHER_CLUSTER_SECRET",
    "SLURM_STEP_NUM_TASKS",
):
    os.environ.pop(name, None)
# Outside the `bucket` fixture, an S3 client finds a closed port on loopback.
os.environ.update(buckets.environment(port=1) | trackers.ENVIRONMENT)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Apply `@pytest.mark.cases(slow=[IDS], extended=[IDS])` to those cases of a test."""
    for item in items:
        for marker in item.iter_markers("cases"):
            for tier, ids in marker.kwargs.items():
                if item.callspec.id in ids:
                    item.add_marker(tier)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """The launcher collects garbage in each run, and need not look at earlier tests' objects."""
    gc.collect()
    gc.freeze()


class Result(NamedTuple):
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["LAUNCHER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    OBJECTS.forget()


@pytest.fixture
def cli(capfd):
    """Runs a command in this process, and checks its exit status."""

    def call(*arguments, status=0):
        capfd.readouterr()
        got = main(list(map(str, arguments)))
        result = Result(*capfd.readouterr())
        assert got == status, result.err
        assert status != 2 or "Traceback" not in result.err
        return result

    return call


@pytest.fixture
def spawn(tmp_path):
    """Starts a command as a real process, which does not outlive the test."""
    started = []

    def start(*arguments, **options):
        started.append(Forked(arguments, tmp_path / f"output-{len(started)}.txt", **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def enter():
    """Takes a forked process into a private network."""
    with contextlib.ExitStack() as stack:
        try:
            function = stack.enter_context(private_network())
        except OSError as error:
            pytest.skip(f"no private network for the cluster: {error}")
        yield function


@pytest.fixture
def stop_after(monkeypatch):
    """Has this process get a real SIGTERM after each of these steps, once."""
    from launcher.engine.trainers.base import ResumableTrainer

    steps, run_step = set(), ResumableTrainer.run_step

    def signalling_step(trainer):
        run_step(trainer)
        if trainer.global_step in steps:
            steps.remove(trainer.global_step)
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(ResumableTrainer, "run_step", signalling_step)
    return lambda *more: steps.update(more)


@pytest.fixture
def resumes_exactly(stop_after):
    """Trains into run/ with a stop after each of `steps`, and compares with an undisturbed run."""
    import launcher
    from tests.harness.compare_runs import differences

    def check(experiment, *steps, **options):
        launcher.run(experiment, dir="undisturbed", **options)
        stop_after(*steps)
        for _ in steps:
            with pytest.raises(launcher.Stopped):
                launcher.run(experiment, dir="run", **options)
        launcher.run(experiment, dir="run", **options)
        assert differences(Path("run"), Path("undisturbed")) == []

    return check


@pytest.fixture
def survives_kills(cli, spawn):
    """Trains into run/ with SIGKILLs after random saves, and compares with an undisturbed run."""
    from tests.harness.compare_runs import differences
    from tests.support import saved_step

    def check(command, kills):
        cli(*command, "--dir", "undisturbed")
        rng = random.Random(0)
        for _ in range(kills):
            target = saved_step("run") + rng.randrange(1, 20)
            process = spawn(*command, "--dir", "run")
            process.wait_until(lambda target=target: saved_step("run") >= target)
            os.kill(process.pid, signal.SIGKILL)
            assert process.wait() == -signal.SIGKILL
        cli(*command, "--dir", "run")
        assert differences(Path("run"), Path("undisturbed")) == []

    return check


@pytest.fixture(scope="session")
def running_s3():
    with buckets.Server().running() as server:
        yield server


@pytest.fixture
def s3(running_s3, monkeypatch):
    """The server behind `bucket`. Leases last 1 s."""
    for name, value in (running_s3.environment | {"LAUNCHER_LEASE_SECONDS": "1"}).items():
        monkeypatch.setenv(name, value)
    running_s3.requests.clear()
    yield running_s3
    running_s3.interfere = lambda _: None


@pytest.fixture
def bucket(s3):
    return buckets.Client(s3.environment)


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("LAUNCHER_TEST_DATA")):
        pytest.skip("LAUNCHER_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished tiny run of an experiment. It is shared, so copy it before changing it."""
    import launcher
    from tests.support import tiny_config

    root = tmp_path_factory.getbasetemp()
    root = (root.parent if worker else root) / "trained"  # The workers share it.
    root.mkdir(exist_ok=True)

    def run_of(name):
        folder = root / name.replace("/", "-")
        with filelock.FileLock(f"{folder}.lock"):
            if not Path(f"{folder}.done").exists():
                launcher.run(name.split("/")[0], config=tiny_config(name, run_of), dir=folder)
                Path(f"{folder}.done").touch()
        return folder

    return run_of
