"""Sweeps with real trials."""

import contextlib
import json
import os
import pty
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.harness.command_kills import ADAPTIVE_SEARCH
from tests.harness.compare_runs import differences, sweep_differences
from tests.support import TOYS, contents, picture, save_image, sets, stats, toy

RATES = "--grid=model.learning_rate=1e-4,1e-2,1e-3"


def sweep(*flags, dir="sweep"):
    return ["sweep", f"{TOYS}:Linear", "--dir", dir, "--json", *flags]


def runs(root):
    return sorted(path.parent for path in Path(root).glob("*/manifest.json"))


def assert_the_same_sweep(first, second):
    assert sweep_differences(Path(first), Path(second)) == []


def test_the_winner_of_halving_equals_its_config_run_alone_and_the_dropped_keep_a_checkpoint(cli):
    keys = sets("trainer.max_epochs=6", "trainer.schedule.type=cosine")
    result = cli(*sweep(RATES, "--halving=3", *keys))
    rows = json.loads(result.out)
    assert [(row["model.learning_rate"], row["epochs"]) for row in rows] == [
        ("1e-2", 6),
        ("1e-3", 2),
        ("1e-4", 2),
    ]
    winner, dropped = Path("sweep/learning_rate=1e-2"), Path("sweep/learning_rate=1e-3")
    assert [row["mean"] for row in rows[:2]] == [
        min(stats(run, "validation_loss")) for run in (winner, dropped)
    ]
    assert len({path.stat().st_ino for path in dropped.rglob("*.data-*")}) == 1
    assert json.loads(cli("eval", dropped, "--json").out)["loss"] == pytest.approx(rows[1]["mean"])

    cli(*shlex.split(result.err.splitlines()[-1])[3:], "--dir=alone")
    assert differences(winner, Path("alone")) == []

    before = contents("sweep")
    again = cli(*sweep(RATES, "--halving=3", *keys))
    assert "3 trials, 0 to run" in again.err
    assert (again.out, contents("sweep")) == (result.out, before)
    changed = cli(*sweep(RATES, "--halving=3", *keys, *sets("model.gain=2")), status=2)
    assert "model.gain" in changed.err
    longer = cli(*sweep(RATES, "--halving=3", *keys, *sets("trainer.max_epochs=9")), status=2)
    assert "Restore trainer.max_epochs" in longer.err


def test_a_node_that_cannot_start_fails_no_trial_and_its_log_is_named(cli, monkeypatch):
    Path("srun").write_text("#!/bin/sh\necho no such node >&2\n")
    Path("srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("SLURMD_NODENAME", "first")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    error = cli(*sweep(RATES), status=1).err
    assert "no such node" in Path(error.split()[-1].rstrip(".")).read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--halving=3 --set=trainer.max_epochs=2", "at least 3 evaluations"),
        ("--parallel=3 --gpus-per-node=8", "evenly"),
        ("--random=trainer.batch_size=int(0,9) --trials=2", "trainer.batch_size"),
        ("--force", "single run"),
    ],
)
def test_submit_refuses_a_bad_sweep_before_it_is_queued(flags, cause, cli):
    command = ["submit", "sweep", f"{TOYS}:Linear", RATES, "--print", *flags.split()]
    assert cause in cli(*command, status=2).err


@pytest.mark.slow
def test_a_diverged_trial_is_not_tried_again_until_its_config_changes_but_a_failed_one_is(
    cli, monkeypatch
):
    command = sweep("--parallel=2", "--grid=model.gain=1e38,1")
    monkeypatch.setenv("TOY_ACT", "raise")
    assert [row["failed"] for row in json.loads(cli(*command, status=1).out)][-1] == 1
    monkeypatch.delenv("TOY_ACT")
    rows = json.loads(cli(*command).out)
    assert [(row["model.gain"], row["rank"], row["diverged"]) for row in rows] == [
        ("1", 1, 0),
        ("1e38", None, 1),
    ]
    assert "0 to run" in cli(*command).err

    command = sweep("--grid=model.gain=1", dir="mended")
    cli(*command, *sets("model.bad_step=1"), status=1)
    assert json.loads(cli(*command).out)[0]["rank"] == 1


@pytest.mark.cases(slow=["3"], extended=["10"])
@pytest.mark.parametrize("kills", [3, 10])
def test_a_sweep_with_tpe_and_halving_ends_the_same_after_kills(kills, cli, spawn):
    cli(*sweep(*ADAPTIVE_SEARCH, dir="undisturbed"))

    def starts():
        with contextlib.suppress(OSError):
            return sum(
                run.joinpath("manifest.json").read_text().count('"time"') for run in runs("sweep")
            )
        return 0

    rng = random.Random(0)
    for kill in range(kills):
        target = starts() + rng.randint(1, 15 // kills + 1)
        process = spawn(*sweep(*ADAPTIVE_SEARCH))
        process.wait_until(lambda target=target: starts() >= target)
        time.sleep(rng.random() / 5)
        if kill % 3 == 0:  # the machine goes down
            os.killpg(process.pid, signal.SIGKILL)
        elif kill % 3 == 1:  # its trials save, and the next start waits for them
            process.kill()
        else:  # the sweep itself lives on
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            target = starts()
            process.wait_until(lambda target=target: starts() > target)
            os.kill(process.pid, signal.SIGTERM)
        assert process.wait() in (-signal.SIGKILL, 128 + signal.SIGTERM), process.output
    cli(*sweep(*ADAPTIVE_SEARCH))
    assert_the_same_sweep("sweep", "undisturbed")


@pytest.mark.slow
def test_the_ranking_has_the_mean_over_seeds_and_only_the_winner_meets_the_test_split(cli):
    for index in range(24):
        save_image(
            f"data/{'test' if index < 4 else 'train'}/{index % 2}/{index}.png", picture(index)
        )
    keys = sets("trainer.max_epochs=1", "trainer.batch_size=2", "model.num_hiddens=4")
    flags = ["--grid=model.learning_rate=1e-2,1e-5", "--seeds=0,1", "--parallel=2", "--json"]
    rows = json.loads(cli("sweep", "vae", "--data=data", "--dir=sweep", *flags, *keys).out)
    for row in rows:
        own = [f"sweep/learning_rate={row['model.learning_rate']},seed={seed}" for seed in (0, 1)]
        scores = [stats(run, "validation_neg_elbo")[0] for run in own]
        assert (row["mean"], row["std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
        if row["rank"] == 1:
            tests = [json.loads(cli("eval", run, "--split=test", "--json").out) for run in own]
            assert row["test"] == pytest.approx(np.mean([found["neg_elbo"] for found in tests]))
    assert rows[0]["mean"] < rows[1]["mean"]
    assert rows[1]["test"] is None


@pytest.mark.slow
def test_a_sweep_in_a_bucket_is_extended_from_a_dropped_trials_checkpoint(bucket, cli):
    keys = ["trainer.max_epochs=4"]
    url, grid = bucket.url("sweep"), "--grid=model.learning_rate=1e-2,1e-3"
    rows = json.loads(cli(*sweep(grid, "--halving=2", *sets(*keys), dir=url)).out)
    assert [row["epochs"] for row in rows] == [4, 2]
    assert json.loads(bucket.get("sweep/decisions.json"))["promoted"] == {"learning_rate=1e-2": 2}
    assert b"validation_loss" in bucket.get("sweep/ranking.csv")
    dropped = json.loads(cli("eval", f"{url}/learning_rate=1e-3", "--json").out)
    assert dropped["loss"] == pytest.approx(rows[1]["mean"])

    result = cli(*sweep(grid, *sets(*keys), dir=url))
    assert "2 trials, 1 to run" in result.err
    cli(*toy("Linear", *keys, "model.learning_rate=1e-3"))
    assert json.loads(result.out)[1]["mean"] == min(stats("run", "validation_loss"))


@pytest.mark.slow
def test_a_terminal_shows_each_trial_with_its_rung_and_score():
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "launcher", *sweep(RATES, "--halving=2")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal) as process:
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(reader, 1 << 16):
                output += chunk
    assert process.returncode == 0
    lines = [line.split() for line in output.decode().splitlines()]
    score = stats("sweep/learning_rate=1e-4", "validation_loss")[0]
    assert ["paused", "1/2", "1/1", f"{score:.5g}", "learning_rate=1e-4"] in lines


@pytest.mark.slurm
@pytest.mark.skipif(
    not os.environ.get("LAUNCHER_SLURM_INSIDE"), reason="run it with `make test-slurm`"
)
def test_under_a_real_slurm_a_sweep_spreads_over_two_nodes_and_requeues(cli):
    def wait_until(condition):
        deadline = time.monotonic() + 400
        while not condition():
            logs = [*Path().glob("slurm-*.out"), *Path().glob("sweep/node-*.log")]
            assert time.monotonic() < deadline, [path.read_text() for path in logs]
            time.sleep(0.2)

    def state():
        command = ["squeue", "-h", "-t", "all", "-j", job, "-o", "%T"]
        return subprocess.check_output(command, text=True).strip()

    flags = [RATES, "--halving=3", *sets("trainer.steps_per_epoch=2000", "trainer.max_epochs=3")]
    flags += sets("trainer.num_threads=1")
    slurm = ["--nodes=2", "--partition=pair", "--time=60"]
    job = cli("submit", "sweep", f"{TOYS}:Linear", "--dir=sweep", *flags, *slurm).out.split()[-1]
    wait_until(lambda: len(runs("sweep")) > 1)
    subprocess.run(["scancel", "--batch", "--signal=USR1", job], check=True)
    wait_until(lambda: state() == "PENDING")
    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now+3"], check=True)
    wait_until(lambda: state() == "COMPLETED")
    steps = subprocess.check_output(
        ["grep", "-l", "launch task", *Path(os.environ["SLURM_CONF"]).parent.glob("node-*.log")],
        text=True,
    )
    assert len(steps.split()) == 2
    assert "Stopped by SIGUSR1" in Path(f"slurm-{job}.out").read_text()
    cli(*sweep(*flags, dir="undisturbed"))
    assert_the_same_sweep("sweep", "undisturbed")
