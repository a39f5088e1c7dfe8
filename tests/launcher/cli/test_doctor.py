import errno
import fcntl
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.assembly.request import Request
from launcher.doctor import machine, trials
from launcher.doctor.trials import call
from tests.harness.bare import bare_step
from tests.harness.pretend_gpus import driver_with


def test_the_doctor_passes_here_and_leaves_nothing():
    command = [sys.executable, "-m", "launcher", "doctor", "--json", "--gpus=", "--dir=runs/new"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr, report["ok"]) == (0, "", True), report
    checks = {check["name"]: check for check in report["checks"]}
    assert {check["status"] for check in checks.values()} == {"ok"}
    for trainer in ("simple", "replicated", "parameter-server"):
        assert "bit-identical" in checks[f"{trainer} trainer"]["detail"]
    assert {"frozen export", "onnx export", "locking"} <= set(checks)
    assert report["versions"]["tensorpack"] == "0.11"
    assert 1 <= report["cpus"]["usable"] <= len(os.sched_getaffinity(0))
    assert list(Path().iterdir()) == []


def test_the_replicated_trial_reduces_a_bucket_of_the_real_size():
    request = Request(set=["trainer.type=replicated", "trainer.cpu_towers=2"])
    with bare_step("launcher.doctor.probe_model:ProbeModel", request) as (_, trainer):
        sums = [op for op in trainer.sess.graph.get_operations() if op.type == "CollectiveReduceV2"]
    assert max(op.inputs[0].shape.num_elements() for op in sums) * 4 >= 25 << 20


def in_this_process(function, *arguments):
    return trials.Ended(0, function(*arguments), "")


def test_gpus_that_tensorflow_lacks_and_a_lock_that_fails_come_with_their_cures(cli, monkeypatch):
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow has GPUs here")

    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    driver_with(4, monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr("launcher.doctor.trials.call", in_this_process)
    monkeypatch.setattr(trials, "training_checks", lambda *_: [])
    lines = cli("doctor", status=1).out.splitlines()
    cures = {
        line[8:].split(":")[0]: cure for line, cure in itertools.pairwise(lines) if "Cure:" in cure
    }
    assert set(cures) == {"locking", "devices"}
    assert "launcher[cuda]" in cures["devices"]
    assert any("0 of 4 GPUs" in line for line in lines)
    assert lines[-1].startswith("2 of")


def test_a_lock_that_excludes_nobody_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    failed = [check.name for check in machine.file_system_checks(tmp_path) if check.status != "ok"]
    assert failed == ["locking"]


def test_a_resumed_run_that_differs_and_a_crash_both_fail(monkeypatch, tmp_path):
    def with_another_epsilon_after_the_kill(function, folder, settings, gpus, kill_step, timeout):
        if folder.name.endswith("killed"):
            settings = settings | {"epsilon": 1.1e-8}
        return call(function, folder, settings, gpus, kill_step)

    monkeypatch.setattr(trials, "call", with_another_epsilon_after_the_kill)
    check = next(trials.training_checks(tmp_path, ()))
    assert (check.status, "differ after a kill" in check.detail) == ("failed", True)

    monkeypatch.setattr(trials, "call", lambda *_, **__: call(os.abort))
    checks = list(trials.training_checks(tmp_path, ()))
    assert all("SIGABRT" in check.detail and check.cure for check in checks)
    assert {check.status for check in checks} == {"failed"}


def test_a_gpu_that_is_not_there_is_bad_input(cli):
    assert "--gpus 99" in cli("doctor", "--gpus", 99, status=2).err


@pytest.mark.cases(slow=["raise AttributeError('old NumPy')-old NumPy"])
@pytest.mark.parametrize(
    ("fault", "said"),
    [("raise AttributeError('old NumPy')", "old NumPy"), ("os.abort()", "crashes")],
)
def test_a_tensorflow_that_cannot_be_imported_is_a_finding(fault, said):
    Path("broken").mkdir()
    Path("broken/tensorflow.py").write_text(f"import os\n{fault}\n")
    env = os.environ | {"PYTHONPATH": f"{Path('broken').absolute()}:{os.environ['PYTHONPATH']}"}
    command = [sys.executable, "-m", "launcher", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    last = json.loads(done.stdout)["checks"][-1]
    assert (done.returncode, last["name"], last["status"]) == (1, "TensorFlow", "failed")
    assert said in last["detail"]


def test_a_trial_that_hangs_is_ended():
    assert "hung" in trials.call(signal.pause, timeout=1).last_words()


def test_a_folder_that_cannot_be_used_is_bad_input(cli):
    assert "--dir" in cli("doctor", "--dir", "x" * 300, status=2).err
