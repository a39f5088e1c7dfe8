"""A bucket's commits and its lease, under failing requests, rivals and frozen holders."""

import contextlib
import itertools
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import launcher
from launcher.checkpoint.bucket import store as store_module
from launcher.checkpoint.bucket.store import BucketStore
from launcher.checkpoint.checkpoints import Checkpoints
from launcher.checkpoint.history import RunHistory
from launcher.checkpoint.store import LaunchRecord, LocalStore
from tests.harness import faulty_proxy
from tests.harness.buckets import Fault
from tests.harness.compare_runs import differences
from tests.support import toy, variables

ENDLESS = ("trainer.steps_per_epoch=100000000", "trainer.checkpoint_every_steps=50")


@pytest.fixture
def commit_of_step_8(cli):
    """The run in `first/` is at step 4. Gives its next start, and that start's first commit."""
    cli(*toy("Linear", "trainer.max_epochs=1", "trainer.max_to_keep=1", dir="first"))
    cli(*toy("Linear", "trainer.max_to_keep=1", dir="second"))
    before, after = (LocalStore(Path(run)).restore(repair=False) for run in ("first", "second"))
    files, rows = {"images/epoch-0002-a.png": b"a"}, after.state.history.rows

    def start():
        history = RunHistory(before.state)
        history.add_row(rows[-1])
        return LaunchRecord(before.manifest, before.config, 2, before.state, history, force=False)

    return start, Checkpoints(Path("second")).newest(), files


@pytest.mark.slow
@pytest.mark.parametrize("takes_effect", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("lasts", [False, True], ids=["once", "for good"])
def test_a_commit_is_whole_or_absent_whichever_request_fails(
    lasts, takes_effect, commit_of_step_8, bucket, s3, monkeypatch
):
    start, snapshot, files = commit_of_step_8
    monkeypatch.setenv("LAUNCHER_LEASE_SECONDS", "1000")  # no beat comes between
    monkeypatch.setattr(store_module, "_READERS_SECONDS", 0)  # the commit deletes at once
    steps = []
    for failing in itertools.count():
        bucket.copy_in("first", prefix := f"run{failing}")
        store, numbers, has_landed = BucketStore(bucket.url(prefix)), itertools.count(), False

        def interfere(_, failing=failing, numbers=numbers):
            if (number := next(numbers)) == failing:
                return Fault(500, takes_effect)
            return Fault(403) if lasts and number > failing else None  # which ends it at once

        with store.claim(lock=True):
            store.restore(repair=True)
            store.begin(start())
            s3.interfere = interfere
            with contextlib.suppress(launcher.Failure):
                store.commit(snapshot, files)
                has_landed = True
            requests, s3.interfere = next(numbers), lambda _: None

        run = bucket.as_folder(prefix, prefix)
        step = json.loads((run / "status.json").read_text())["global_step"]
        expected = {4: "first", 8: "second"}[step]
        assert differences(run, Path(expected)) == []
        assert (run / "images").exists() == (step == 8)
        assert (has_landed or lasts) and (step == 8 or not has_landed)
        steps.append(step)
        if requests <= failing:
            break
    assert len(steps) >= 9  # an upload for each file, the index, and the deletion
    assert set(steps) == ({4, 8} if lasts else {8})


def test_a_run_rides_out_throttling_timeouts_and_lost_replies(bucket, s3, cli, monkeypatch):
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "3")
    rng, lock, slow = np.random.default_rng(0), threading.Lock(), iter([0.7])
    faults = [Fault(503), Fault(429), Fault(500, True), Fault(400, code="RequestTimeout")]

    def interfere(request):
        if "HTTP_IF_MATCH" in request.environ:
            time.sleep(next(slow, 0))  # it lands after the client has given up
        with lock:
            return faults[rng.integers(4)] if rng.random() < 0.25 else None

    s3.interfere = interfere
    cli(*toy("Linear", dir=bucket.url()))
    s3.interfere = lambda _: None
    cli(*toy("Linear", dir="undisturbed"))
    assert differences(bucket.as_folder("run"), Path("undisturbed")) == []


@pytest.mark.slow
def test_seeded_runs_through_a_faulty_proxy_end_bit_identical_or_fail_and_resume(s3, spawn):
    undisturbed = Path("undisturbed").absolute()
    assert spawn(*faulty_proxy.command(undisturbed)).wait() == 0
    with ThreadPoolExecutor(3) as threads:
        outcomes = list(
            threads.map(
                lambda seed: faulty_proxy.run_through_faults(seed, s3, undisturbed), (0, 1, 5)
            )
        )
    assert [outcome.problems for outcome in outcomes] == [[], [], []]
    assert {status for outcome in outcomes for status in outcome.statuses} == {0, 1}


def test_a_run_whose_weights_get_a_404_does_not_finish(bucket, s3, cli, monkeypatch):
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "1")
    s3.interfere = lambda r: (
        Fault(404, code="") if r.method == "PUT" and ".data-" in r.key else None
    )
    assert "did not land" in cli(*toy("Linear", dir=bucket.url()), status=1).err
    assert "finished" not in cli("status", bucket.url()).out


def test_a_signal_says_that_its_upload_did_not_land_and_the_next_start_clears_up(
    bucket, s3, cli, stop_after, monkeypatch
):
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "1")
    s3.interfere = lambda request: Fault() if "model-6.data" in request.key else None
    stop_after(6)
    error = cli(*toy("Linear", dir=bucket.url()), status=1).err
    assert "The upload of step 6 did not land" in error
    assert "Saved" not in error
    assert any("model-6.index" in key for key in bucket.objects())
    s3.interfere = lambda _: None
    assert "resuming at step 4" in cli(*toy("Linear", dir=bucket.url())).err
    assert not any("model-6" in key for key in bucket.objects())


def test_an_outage_stops_a_run_that_is_between_saves(bucket, s3, cli, monkeypatch):
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "1")
    cli(*toy("Linear", dir=bucket.url()))
    before, outage = variables(bucket.as_folder("before")), threading.Event()

    def interfere(request):
        if "manifest.json" in request.key and request.method == "PUT":
            threading.Timer(1, outage.set).start()
        return Fault() if outage.is_set() else None

    s3.interfere = interfere
    command = toy("Linear", ENDLESS[0], "trainer.max_epochs=3", dir=bucket.url())
    assert "no answer for 1 s (503 SlowDown)" in cli(*command, "--allow-changes", status=1).err
    s3.interfere = lambda _: None
    assert variables(bucket.as_folder("after"))["linear/W"].tolist() == before["linear/W"].tolist()


@pytest.mark.cases(slow=["new"])
@pytest.mark.parametrize("state", ["new", "free", "killed"])
def test_of_eight_starts_at_once_one_wins(state, commit_of_step_8, bucket, monkeypatch):
    monkeypatch.setenv("LAUNCHER_LEASE_SECONDS", "3")
    if state != "new":
        bucket.copy_in("first")
    if state == "killed":
        with BucketStore(bucket.url()).claim(lock=True):
            left = bucket.get("run/launcher-index.json")
        bucket.put("run/launcher-index.json", left)
    ready, tried = threading.Barrier(8), threading.Barrier(8)

    def start(_):
        store = BucketStore(bucket.url())
        ready.wait()
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(store.claim(lock=True))
                store.begin(commit_of_step_8[0]())
                return "won"
            except launcher.InputError as error:
                return str(error)
            finally:
                tried.wait(60)  # the winner holds the run until all have tried

    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(start, range(8)))
    assert outcomes.count("won") == 1
    assert sum("another process is running it" in outcome for outcome in outcomes) == 7


def saved_step(bucket):
    with contextlib.suppress(Exception):  # there is no index yet
        steps = (name.partition(".")[0].removeprefix("model-") for name in bucket.files())
        return max(int(step) for step in steps if step.isdecimal())
    return 0


@pytest.mark.slow
def test_a_live_run_is_not_taken_and_a_frozen_one_never_commits_again(bucket, s3, cli, spawn):
    command = toy("Linear", *ENDLESS, dir=bucket.url())
    frozen = spawn(*command, env={"LAUNCHER_LEASE_SECONDS": "3"})
    frozen.wait_until(lambda: saved_step(bucket))
    assert "another process is running it" in cli(*command, status=2).err
    assert "running" in cli("status", bucket.url()).out

    def freeze_with_a_commit_on_its_way(request):
        if b"model-" in request.environ["wsgi.input"].getvalue() and "index.json" in request.key:
            s3.interfere = lambda _: None
            os.kill(frozen.pid, signal.SIGSTOP)
            is_frozen.set()
            is_replaced.wait(60)

    is_frozen, is_replaced = threading.Event(), threading.Event()
    s3.interfere = freeze_with_a_commit_on_its_way
    assert is_frozen.wait(60)
    assert "stopped (killed)" in cli("status", bucket.url()).out
    step, successor = saved_step(bucket), spawn(*command)
    successor.wait_until(lambda: saved_step(bucket) > step)
    os.kill(successor.pid, signal.SIGTERM)
    assert successor.wait() == 143
    assert f"resuming at step {step:,}" in successor.output

    before = {key: bucket.get(key) for key in bucket.objects()}
    is_replaced.set()
    os.kill(frozen.pid, signal.SIGCONT)
    assert frozen.wait() == 1
    assert "another process has taken the run over" in frozen.output
    assert before == {key: bucket.get(key) for key in before}
