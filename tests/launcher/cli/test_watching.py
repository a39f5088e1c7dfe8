"""A run can be followed while it trains: by its step curves, `status` and the report."""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from launcher.reporting.report import MOST_POINTS, CurvePoint, step_curves, thinned
from launcher.reporting.summary import summarise
from tests.harness.compare_runs import differences
from tests.support import curves, logged_steps, stream_order, toy
from tests.toys import TRAINERS, W0, X, Y, known_gradient

LONG_EPOCH = ("trainer.steps_per_epoch=100000", "model.learning_rate=0.01")


def status(cli, run):
    return json.loads(cli("status", run, "--json").out)[0]


@pytest.mark.cases(slow=["simple", "replicated"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_step_curves_hold_that_steps_own_figures(trainer, cli):
    keys = ["trainer.optimizer=momentum", "trainer.momentum=0", "trainer.clip_norm=0.5"]
    keys += ["model.learning_rate=0.1", "trainer.schedule.warmup=1", "trainer.accumulation_steps=2"]
    cli(*toy("Known", *keys, "trainer.log_every_steps=3", *TRAINERS[trainer]))
    w, expected = W0, {"loss": [], "gradient_norm": [], "learning_rate": []}
    for step, rows in enumerate(stream_order(64, 64).reshape(-1, 8), start=1):
        gradient, rate = known_gradient(w, rows), 0.1 * min((step - 1) / 4, 1)
        norm, loss = np.linalg.norm(gradient), np.mean((X[rows] @ w - Y[rows]) ** 2)
        for points, value in zip(expected.values(), (loss, norm, rate)):
            points.append((step, value))
        w = w - rate * gradient * min(0.5 / norm, 1)
    for name, points in expected.items():
        np.testing.assert_allclose(curves("run")[f"step/{name}"], points[2::3], rtol=1e-5)
    assert logged_steps("run", "step/images_per_second") == [3, 6]


def test_logging_changes_no_bit(cli):
    cli(*toy("Normalised", "trainer.log_every_steps=1"))
    cli(*toy("Normalised", "trainer.log_every_steps=0", dir="quiet"))
    assert differences(Path("run"), Path("quiet")) == []
    assert len(curves("run")["step/order"]) == 8
    assert not [tag for tag in curves("quiet") if tag.startswith("step/")]


def test_curves_and_status_follow_a_long_epoch_and_tell_when_it_is_killed(cli, spawn):
    Path("hold").write_text("120")
    process = spawn(*toy("Bumpy", *LONG_EPOCH))
    process.wait_until(Path("holding").exists)
    assert logged_steps("run", "step/loss") == [50, 100]
    process.wait_until(lambda: status(cli, "run")["global_step"] == 120)
    live = status(cli, "run")
    assert (live["state"], live["saved_step"]) == ("running", 0)
    examples_left = 8 * (200_000 - 120)
    assert live["seconds_left"] == pytest.approx(examples_left / live["images_per_second"], 1e-3)
    assert re.search(r"images/s +left\n.*running +0/2 +120 ", cli("status", "run").out)

    process.kill()
    dead = status(cli, "run")
    assert (dead["state"], dead["reason"]) == ("stopped", "killed")
    assert (dead["global_step"], dead["seconds_left"]) == (0, None)


def test_status_follows_a_run_in_a_bucket(cli, spawn, bucket):
    Path("hold").write_text("120")
    process = spawn(*toy("Bumpy", *LONG_EPOCH, dir=bucket.url()))
    process.wait_until(Path("holding").exists)
    process.wait_until(lambda: status(cli, bucket.url())["global_step"] == 120)
    assert status(cli, bucket.url())["state"] == "running"


def test_watch_refreshes_until_it_is_interrupted(cli, spawn):
    cli(*toy("Linear"))
    watcher = spawn("status", "run", "--watch")
    watcher.wait_until(lambda: " 2/2 " in watcher.output)
    cli(*toy("Linear", "trainer.max_epochs=3"))
    watcher.wait_until(lambda: " 3/3 " in watcher.output)
    os.kill(watcher.pid, signal.SIGINT)
    assert watcher.wait() == 128 + signal.SIGINT
    assert "Traceback" not in watcher.output


def test_status_over_different_experiments_fits_a_terminal(cli, trained, monkeypatch):
    runs = [trained(name) for name in ("vqvae", "resnet", "embedding", "embedding/triplet")]
    monkeypatch.setenv("COLUMNS", "100")
    piped = cli("status", *runs).out
    assert all(str(run) in piped for run in runs)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    table = cli("status", *runs).out
    assert max(map(len, table.splitlines())) <= 100
    assert table.count("finished") == 4
    assert "model.mode=triplet-hard" in table
    assert "model.num_hiddens" not in table  # it differs only between experiments


@pytest.mark.slow
def test_a_key_that_an_older_run_lacks_is_no_difference(cli):
    for run in ("old", "new"):
        cli(*toy("Linear", dir=run))
    config = json.loads(Path("old/config.json").read_text())
    del config["trainer"]["log_every_steps"]
    config["trainer"]["learning_rate_multipliers"] = {"bias": 2}
    Path("old/config.json").write_text(json.dumps(config))
    old, _ = json.loads(cli("status", "old", "new", "--json").out)
    assert old["config"] == {"trainer.learning_rate_multipliers.bias": 2}


def test_the_report_draws_a_long_curve_with_few_points(cli):
    cli(*toy("Linear", "trainer.log_every_steps=1", "trainer.steps_per_epoch=500"))
    cli("report", "run", "--out", "report.html")
    assert "<figcaption>gradient_norm</figcaption>" in Path("report.html").read_text()
    points = step_curves(summarise(Path("run")))["loss"]
    assert 100 < len(points) <= MOST_POINTS
    assert set(points) <= set(curves("run")["step/loss"])


def test_thinning_keeps_the_ends_and_every_lone_spike():
    values = np.random.default_rng(0).normal(size=100_001)
    values[[777, 54_321]] = 50, -50
    kept = thinned([CurvePoint(*pair) for pair in enumerate(values)])
    assert len(kept) <= MOST_POINTS
    assert {0, 777, 54_321, 100_000} <= {point.step for point in kept}
    assert kept == sorted(kept)


@pytest.mark.cases(
    slow=[
        "11-failed-crashed: Segmentation fault",
        "7-failed-crashed: Bus error",
        "9-stopped-killed",
    ]
)
@pytest.mark.parametrize(
    ("number", "state", "reason"),
    [
        (signal.SIGSEGV, "failed", "crashed: Segmentation fault"),
        (signal.SIGABRT, "failed", "crashed: Aborted"),
        (signal.SIGBUS, "failed", "crashed: Bus error"),
        (signal.SIGKILL, "stopped", "killed"),
    ],
)
def test_a_fatal_signal_leaves_a_line_and_a_reason(number, state, reason, cli, spawn):
    process = spawn(*toy("Gated"))
    process.wait_until(Path("waiting").exists)
    os.kill(process.pid, number)
    assert process.wait() == -number
    deadline = time.monotonic() + 10

    def has_stacks():
        return "in wait" in Path("run/log.log").read_text()

    def is_reported():
        return reason in process.output and has_stacks() == (state == "failed")

    while not is_reported() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert is_reported()
    assert reason in process.output.splitlines()[-1]
    (record,) = json.loads(cli("status", "run", "--json").out)
    assert (record["state"], record["reason"]) == (state, reason)

    Path("open").touch()
    again = spawn(*toy("Gated"))
    assert again.wait() == 0
    assert "error" not in again.output
