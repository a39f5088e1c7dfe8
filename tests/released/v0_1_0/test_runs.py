"""Release 0.1.0's run folders open, evaluate and resume as they did, and its programs still run."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import launcher  # before TensorFlow
import numpy as np
import pytest
import tensorflow as tf

# A score that counts examples or objects jumps when rounding tips one of them.
SCORE_TOLERANCE = {"rel": 0.002, "abs": 1e-5}
PIXEL_SCORES = ("iou", "pixel_accuracy", "dice", "auc", "perplexity", "pos_triplet_frac")
PIXEL_TOLERANCE = {"rel": 0.02, "abs": 0.005}
OBJECT_SCORES = ("top1_error", "accuracy", "recall_at_1", "object_dice", "aji", "dq", "sq", "pq")
OBJECT_TOLERANCE = {"abs": 0.17}  # one of the six examples of the smallest validation set
WEIGHT_TOLERANCE = 0.03  # a share of how far a variable moves after the stop

HERE = Path(__file__).parent
RUNS = json.loads((HERE / "expected.json").read_text())["runs"]


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(HERE / "runs.tar.xz") as archive:
        archive.extractall(filter="data")
    shutil.copy(HERE / "own_models.py", tmp_path)
    for path in [*tmp_path.rglob("manifest.json"), *tmp_path.rglob("config.json")]:
        path.write_text(path.read_text().replace("@ROOT@", str(tmp_path)))
    cli("config", "own_models.py:Regressor")  # the changelog's step, by which its code is trusted


def assert_scores(found, wanted):
    """Later releases may add scores."""
    for name, value in wanted.items():
        metric = name.removeprefix("validation_").removeprefix("m")
        if isinstance(value, int):
            tolerance = {"abs": 0}
        elif metric.startswith(OBJECT_SCORES):
            tolerance = OBJECT_TOLERANCE
        else:
            tolerance = PIXEL_TOLERANCE if metric.startswith(PIXEL_SCORES) else SCORE_TOLERANCE
        assert found[name] == pytest.approx(value, **tolerance), name


def variables(run):
    reader = tf.train.load_checkpoint(run)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def resume_and_compare(name, **arguments):
    run, expected = f"runs/{name}", RUNS[name]
    before = variables(run)
    rows = launcher.run(expected["experiment"], dir=run, **arguments)
    for row, wanted in zip(rows, expected["stats"], strict=True):
        assert_scores(row, wanted)
    after = variables(run)
    for key, wanted in (before | dict(np.load(f"weights/{name}.npz"))).items():
        if not key.startswith("optimizer/"):
            moved = np.linalg.norm(np.ravel(wanted - before.get(key, 0)))
            error = np.linalg.norm(np.ravel(after[key] - wanted))
            assert error <= WEIGHT_TOLERANCE * moved + 1e-6, key


@pytest.mark.cases(
    slow=[
        "vqvae",
        "pixelcnn",
        "vae",
        "embedding",
        "triplets",
        "resnet",
        "segmentation",
        "foreground",
        "contours",
        "hovernet",
        "own-model",
        "phases",
        "student",
        "own-rate",
        "unevaluated",
    ]
)
@pytest.mark.parametrize("name", [name for name in RUNS if name != "beside-a-run"])
def test_a_stopped_run_evaluates_and_resumes_as_it_did(name):
    expected = RUNS[name]
    assert_scores(launcher.evaluate(f"runs/{name}"), expected["eval"])
    resume_and_compare(name, config=expected["config"], data=expected["data"])
    wanted = expected["last_eval"]
    if name == "embedding":  # Its epochs tie, and the lowest loss now wins: see CHANGELOG.md.
        last = expected["stats"][-1]
        wanted = {key: last.get(f"validation_{key}", value) for key, value in wanted.items()}
    assert_scores(launcher.evaluate(f"runs/{name}"), wanted)


def test_a_run_on_misread_data_opens_but_is_neither_resumed_nor_scored_in_silence(cli):
    """That release took an earlier run's pictures for a class: see CHANGELOG.md."""
    run, expected = "runs/beside-a-run", RUNS["beside-a-run"]
    with pytest.raises(launcher.InputError, match="(?s)train data: was .*by other rules"):
        resume_and_compare("beside-a-run", config=expected["config"], data=expected["data"])
    assert "by other rules" in cli("eval", run, status=2).err
    assert "may have trained on" in cli("eval", run, "--data", "data/classes").err
    cli("predict", run, "data/classes/down/0.png")
    cli("export", run, "--format", "npz", "--out", "model.npz")


@pytest.mark.cases(slow=["triplets", "foreground", "own-rate"])
@pytest.mark.parametrize("name", ["triplets", "foreground", "phases", "own-optimizer", "own-rate"])
def test_a_stopped_run_resumes_from_its_own_config(name):
    resume_and_compare(name, config=f"runs/{name}/config.json")


def test_an_exported_npz_evaluates_as_its_run():
    assert_scores(launcher.evaluate("hovernet", load="hovernet.npz"), RUNS["hovernet"]["eval"])


@pytest.mark.slow
def test_status_reads_every_run():
    command = [sys.executable, "-m", "launcher", "status", "runs", "--json"]
    found = {Path(row["run"]).name: row for row in json.loads(subprocess.check_output(command))}
    assert {name: (row["state"], row["global_step"]) for name, row in found.items()} == {
        name: ("stopped", run["stop"]) for name, run in RUNS.items()
    }
    assert found["vae"]["best_value"] == pytest.approx(RUNS["vae"]["eval"]["neg_elbo"])


@pytest.mark.slow
def test_a_program_that_uses_every_public_name_still_runs():
    done = subprocess.run([sys.executable, HERE / "every_name.py"], capture_output=True, text=True)
    assert done.stdout.endswith("Every name works.\n"), done.stderr[-5000:]
