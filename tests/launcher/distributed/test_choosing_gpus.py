"""Which GPUs a process opens, and what it says of them. The GPUs are pretended."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from launcher import InputError
from launcher.callbacks.machine import GPUUse
from launcher.distributed import nvidia
from launcher.distributed.hosts import task_share
from tests.harness.pretend_gpus import driver_with, opened, pretend
from tests.support import TOYS, sets, tiny_config, toy, write_config


@pytest.fixture
def on_gpus(spawn):
    """Runs a command with pretended GPUs, and gives its output."""

    def call(*arguments, count=4, capability="8.0", env=None, status=0):
        first = functools.partial(pretend, count, capability)
        process = spawn(*arguments, env=env, first=first)
        assert process.wait() == status, process.output
        return process.output

    return call


@pytest.mark.slow
def test_all_of_tensorflow_opens_only_the_chosen_gpu_and_the_run_records_it(on_gpus):
    config = write_config(tiny_config("vae", trainer={"precision": "float16"}))
    output = on_gpus("run", "vae", "--config", config, "--gpus", 1, "--dir", "run")
    assert opened() == {("session", "1", True), ("eager", "1", True)}
    assert "1 of 4 GPUs" in output
    (start,) = json.loads(Path("run/manifest.json").read_text())["starts"]
    assert (start["gpu_uuids"], start["gpus"]) == (["GPU-slot2"], ["Model 2"])
    assert start["versions"]["driver"] == "570.1"
    assert {"cudnn", "nccl"} <= set(start["versions"])

    Path("opened.jsonl").unlink()
    on_gpus("export", "run", "--format", "onnx", "--out", "x.onnx", "--gpus", 3)
    assert {(gpus, grows) for _, gpus, grows in opened()} == {("3", True)}


@pytest.mark.slow
def test_a_run_on_the_cpu_opens_no_gpu(on_gpus):
    on_gpus("run", "vae", "--config", write_config(tiny_config("vae", trainer={"num_gpus": 0})))
    assert opened() == set()


def test_a_process_cannot_change_its_gpu():
    script = f"""
import launcher
from tests.harness.pretend_gpus import pretend
pretend(2)
for gpus in "1", "", "1", "0":
    try:
        launcher.run({f"{TOYS}:Linear"!r}, gpus=gpus, dry_run=True)
    except launcher.InputError as error:
        print("refused", error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("Nothing was written") == 3
    assert "refused --gpus 0: this process has already opened the GPUs 1" in output


def test_each_trial_of_a_sweep_has_its_own_gpus_and_cpus_and_the_sweep_none(on_gpus):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import json, os, runpy, sys\n"
        "def report(*_, **__):\n"
        "    found = [os.environ['CUDA_VISIBLE_DEVICES'], sorted(os.sched_getaffinity(0))]\n"
        "    print(json.dumps([*found, sys.argv]), flush=True)\n"
        "runpy.run_module = report\n"
    )
    env = {"CUDA_VISIBLE_DEVICES": "3,GPU-slot0,2,1", "PYTHONPATH": "site"}
    command = ["sweep", f"{TOYS}:Linear", "--seeds", "0,1", "--parallel", 2, "--dir", "sweep"]
    on_gpus(*command, env=env, status=1)
    trials = [json.loads(Path(f"sweep/seed={seed}.log").read_text()) for seed in (0, 1)]
    assert [gpus for gpus, _, _ in trials] == ["3,GPU-slot0", "2,1"]
    assert all("--gpus=0,1" in command for _, _, command in trials)
    first, second = (set(cpus) for _, cpus, _ in trials)
    assert not first & second or len(first | second) == 1
    assert opened() == set()


def slurm(local_rank, layout="2", **more):
    variables = {"LOCALID": local_rank, "NODEID": 1 if "x" in layout else 0, "GPUS_ON_NODE": 4}
    variables |= {"STEP_TASKS_PER_NODE": layout} | more
    return {f"SLURM_{name}": str(value) for name, value in variables.items() if value is not None}


@pytest.mark.parametrize(
    ("variables", "visible", "share"),
    [
        (slurm(0), 4, [0, 1]),
        (slurm(1), 4, [2, 3]),
        (slurm(3, "4(x2),1"), 4, [3]),
        (slurm(0, "4(x2),1", NODEID=2), 4, [0, 1, 2, 3]),
        (slurm(1, GPU_BIND="closest"), 4, [2, 3]),
        (slurm(1, GPUS_ON_NODE=None), 4, [2, 3]),
        (slurm(1, GPUS_PER_TASK=2, GPU_BIND="none"), 4, [2, 3]),
        (slurm(1), 2, [0, 1]),
        (slurm(1, GPUS_ON_NODE=2, GPUS_PER_TASK=2), 2, [0, 1]),
        (slurm(1, GPUS_ON_NODE=1, GPU_BIND="single:1"), 1, [0]),
        (slurm(1, GPUS_ON_NODE=None), 1, [0]),
        (slurm(1), 0, []),
    ],
)
def test_slurm_tasks_split_their_nodes_gpus_unless_slurm_has(
    variables, visible, share, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert list(task_share(visible)) == share


def test_gpus_that_the_tasks_cannot_share_evenly_are_refused(monkeypatch):
    for name, value in slurm(0, "3").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="3 Slurm tasks cannot share this node's 4 GPUs"):
        task_share(4)


@pytest.mark.slow
def test_a_slurm_task_opens_only_its_share(on_gpus):
    on_gpus(*toy("Linear"), "--dry-run", env=slurm(2, "4"))
    assert opened() == {("session", "2", True)}
    output = on_gpus(*toy("Linear", "trainer.num_gpus=2"), env=slurm(2, "4"), status=2)
    assert "this Slurm task has 1" in output


@pytest.mark.slurm
@pytest.mark.skipif(
    not os.environ.get("LAUNCHER_SLURM_INSIDE"), reason="run it with `make test-slurm`"
)
@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ("--gpus-per-node=4", ["0 1", "2 3"]),
        ("--gpus-per-task=2 --gpu-bind=none", ["0 1", "2 3"]),
        ("--gres=gpu:2", ["0", "1"]),
        ("--gpus-per-task=2", ["0 1", "2 3"]),
        ("--gpus-per-node=4 --gpu-bind=single:1", ["0", "1"]),
    ],
)
def test_under_a_real_slurm_no_two_tasks_take_the_same_gpu(options, shares):
    script = (
        "from launcher.distributed import membership, nvidia\n"
        "seen = nvidia.visible_devices() or '0123'\n"
        "print(*(seen[number] for number in membership.task_share(len(seen))))"
    )
    command = ["srun", "--ntasks=2", *options.split(), sys.executable, "-c", script]
    assert sorted(subprocess.check_output(command, text=True).splitlines()) == shares


@pytest.mark.parametrize(
    ("capability", "cudnn", "cure"),
    [
        ((7, 0), "9.29.0.1", "nvidia-cudnn-cu12<9.11"),
        ((6, 0), "9.11.0", "nvidia-cudnn-cu12<9.11"),
        ((7, 0), "9.10.2.21", None),
        ((7, 0), "unknown", None),
        ((7, 5), "9.29.0.1", None),
        ((8, 9), "9.29.0.1", None),
        ((9, 0), "9.29.0.1", "CUDA_CACHE_PATH"),
        ((10, 0), "9.29.0.1", "CUDA 12.9"),
        ((12, 0), "9.29.0.1", "first to have a fix"),
        ((12, 0), "9.29.0.1", "trainer.cluster_timeout_seconds"),
    ],
)
def test_a_gpu_that_is_too_old_or_too_new_gets_its_cure(capability, cudnn, cure):
    warning = nvidia.generation_warning("X", capability, cudnn)
    assert cure in warning if cure else warning is None


@pytest.mark.cases(slow=["env0-assignments0-^NVLS,NVLSTree", "env1-assignments1-Ring"])
@pytest.mark.parametrize(
    ("env", "assignments", "recorded"),
    [
        ({}, [], "^NVLS,NVLSTree"),
        ({"NCCL_ALGO": "Ring"}, [], "Ring"),
        ({}, ["trainer.deterministic=false"], None),
    ],
)
def test_exact_runs_keep_nccl_from_summing_in_the_switch(env, assignments, recorded, on_gpus):
    on_gpus(*toy("Linear", *assignments), count=1, env=env)
    assert json.loads(Path("run/manifest.json").read_text())["starts"][0]["nccl_algo"] == recorded


@pytest.mark.slow
def test_a_run_names_a_gpu_that_must_compile_first(on_gpus):
    output = on_gpus(*toy("Linear"), "--dry-run", count=1, capability="12.0")
    assert output.index("CUDA_CACHE_PATH") < output.index("trainer: simple")


@pytest.mark.parametrize(
    ("visible", "assignments", "said"),
    [
        (None, [], "0 of 4 GPUs"),
        ("0,1", [], "0 of 2 GPUs"),
        ("", [], None),
        ("-1", [], None),
        (None, ["trainer.num_gpus=0"], None),
    ],
)
def test_gpus_that_only_the_driver_shows_are_named(visible, assignments, said, cli, monkeypatch):
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow has GPUs here")
    driver_with(4, monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    out, err = cli(*toy("Linear"), *sets(*assignments), "--dry-run")
    assert (said in err and said in out and "[cuda]" in err) if said else "GPU" not in out + err


def test_gpu_use_is_read_by_uuid(monkeypatch):
    driver_with(8, monkeypatch)
    logged, callback = {}, GPUUse(["GPU-slot7", "GPU-slot3"])
    callback.trainer = SimpleNamespace(monitors=SimpleNamespace(put_scalar=logged.__setitem__))
    callback.sample()
    callback.trigger()
    assert logged == {"gpu_utilization": 0.5, "gpu_peak_memory_mb": 7000}
