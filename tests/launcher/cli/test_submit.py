import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.harness.compare_runs import differences
from tests.support import toy


def program(name, text):
    Path(name).write_text(f"#!/bin/bash\n{text}\n")
    Path(name).chmod(0o755)


@pytest.mark.parametrize(
    ("status", "requeues"), [(138, True), (0, False), (1, False), (2, False), (143, False)]
)
def test_the_script_passes_text_on_unchanged_and_requeues_only_after_the_warning(
    status, requeues, cli, tmp_path
):
    awkward = 'it\'s $(touch executed); `touch executed` "a"\n#SBATCH --x'
    script = cli(
        "submit",
        "vqvae",
        "--dir",
        awkward,
        "--force",
        "--time",
        "1-00",
        "--job-name",
        awkward,
        "--print",
    ).out
    program("srun", f'printf "%s\\0" "$@" > arguments; exit {status}')
    program("scontrol", 'echo "$@" > requeued')
    Path(awkward).mkdir()
    for last_job, force in (("77", ["--force"]), ("7", [])):
        Path(awkward, "manifest.json").write_text(
            json.dumps({"starts": [{"slurm_job": last_job}]}, indent=2)
        )
        env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
        assert subprocess.run(["bash", "-c", script], env=env, check=False).returncode == status
        assert Path("arguments").read_text().split("\0")[:-1] == [
            sys.executable,
            "-P",
            "-m",
            "launcher",
            "run",
            "vqvae",
            f"--dir={awkward}",
            *force,
        ]
    assert Path("requeued").exists() == requeues
    assert not Path("executed").exists()


def test_each_start_of_a_job_gives_its_tasks_a_new_secret_that_is_shown_nowhere(cli, tmp_path):
    script = cli("submit", "vqvae", "--nodes", 2, "--print").out
    program("srun", 'echo "$@"; echo "$LAUNCHER_CLUSTER_SECRET" >> secrets')
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    shown = script + "".join(
        subprocess.check_output(["bash", "-c", script], env=env, text=True) for _ in range(2)
    )
    secrets = set(Path("secrets").read_text().split())
    assert [len(secret) for secret in secrets] == [64, 64]
    assert not any(secret in shown for secret in secrets)


@pytest.mark.parametrize(
    "flags",
    [["--partition", "a\nrm x"], ["--time", "2"], ["--time", "soon"], ["--set", "trainer.sed=1"]],
)
def test_what_could_not_run_is_not_submitted(flags, cli):
    assert cli("submit", "vqvae", *flags, "--print", status=2).out == ""


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--gpus 4", "--gpus-per-node COUNT"),
        ("--set trainer.num_gpus=4", "--gpus-per-node COUNT"),
        ("--gpus 0,1 --gpus-per-node 2 --ntasks-per-node 2", "the same GPUs"),
        ("--gpus-per-node 3 --ntasks-per-node 2", "evenly"),
        ("--gpus 4 --gpus-per-node a100:4", "needs 5 GPUs"),
        ("--set trainer.num_gpus=4 --gpus-per-node 4 --ntasks-per-node 2", "needs 8 GPUs"),
    ],
)
def test_gpus_that_the_job_does_not_ask_slurm_for_are_refused(flags, cure, cli):
    assert cure in cli("submit", "vqvae", *flags.split(), "--print", status=2).err


@pytest.mark.parametrize(
    ("flags", "warns"),
    [
        ("--gpus-per-node 4", True),
        ("--gpus 0,1 --sbatch=--gres=gpu:a100:2", True),
        ("--gpus-per-node 4 --cpus-per-task 32", False),
        ("--gpus-per-node 4 --sbatch=--cpus-per-gpu=8", False),
        ("", False),
    ],
)
def test_gpus_that_one_cpu_would_feed_are_named(flags, warns, cli):
    assert ("--cpus-per-task" in cli("submit", "vqvae", *flags.split(), "--print").err) == warns


@pytest.mark.slurm
@pytest.mark.skipif(
    not os.environ.get("LAUNCHER_SLURM_INSIDE"), reason="run it with `make test-slurm`"
)
def test_under_a_real_slurm_a_job_is_signalled_requeued_and_finished(cli):
    def state(job):
        return subprocess.run(
            ["squeue", "-h", "-t", "all", "-j", job, "-o", "%T"],
            capture_output=True,
            text=True,
            check=True,
        ).stdout.strip()

    def wait_until(condition):
        deadline = time.monotonic() + 400
        while not condition():
            assert time.monotonic() < deadline, [
                path.read_text() for path in Path().glob("slurm-*.out")
            ]
            time.sleep(0.2)

    def submit(folder, *flags):
        recipe = toy("Linear", "trainer.steps_per_epoch=3000", "trainer.max_epochs=4", dir=folder)[
            1:
        ]
        return cli("submit", *recipe, "--ntasks-per-node", 2, "--time", 60, *flags).out.split()[-1]

    job = submit("run", "--force")
    wait_until(Path("run/stats.json").exists)
    # Slurm's own warning follows.
    subprocess.run(["scontrol", "update", f"JobId={job}", "TimeLimit=2"], check=True)
    wait_until(lambda: state(job) == "PENDING")
    subprocess.run(
        ["scontrol", "update", f"JobId={job}", "TimeLimit=60", "StartTime=now+3"], check=True
    )
    wait_until(lambda: state(job) == "COMPLETED")
    starts = json.loads(Path("run/manifest.json").read_text())["starts"]
    assert [start["global_step"] > 0 for start in starts] == [False, True]
    assert "SIGUSR1" in Path(f"slurm-{job}.out").read_text()

    job = submit("undisturbed")
    wait_until(lambda: state(job) == "COMPLETED")
    assert differences(Path("run"), Path("undisturbed")) == []

    job = submit("cancelled")
    wait_until(Path("cancelled/manifest.json").exists)
    subprocess.run(["scancel", job], check=True)
    wait_until(lambda: state(job) == "CANCELLED")
