"""Release 0.2.0's run folders open, evaluate and resume as they did, and its programs still run."""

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

# Another CPU rounds differently, and a score that counts jumps when that tips a pixel or an object.
SCORE_TOLERANCE = {"rel": 0.002, "abs": 1e-5}
COUNTING = ("iou", "miou", "pixel_", "dice", "perplexity", "map", "ap/", "aji", "dq", "sq", "pq")
COUNTING_TOLERANCE = {"abs": 0.03}
WEIGHT_TOLERANCE = 0.03  # a share of how far a variable moves after the stop

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
RUNS = EXPECTED["runs"]


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(HERE / "runs.tar.xz") as archive:
        archive.extractall(filter="data")
    for name in ("user_models.py", "user_layers.py"):
        shutil.copy(HERE / name, tmp_path)
    for path in [*tmp_path.rglob("manifest.json"), *tmp_path.rglob("config.json")]:
        path.write_text(path.read_text().replace(EXPECTED["root"], str(tmp_path)))
    cli("config", "user_models.py:GAN")  # the changelog's step, by which its code is trusted
    yield
    sys.modules.pop("user_layers", None)


def assert_scores(found, wanted):
    """Later releases may add scores."""
    for name, value in wanted.items():
        counts = name.removeprefix("validation_").startswith(COUNTING)
        tolerance = COUNTING_TOLERANCE if counts else SCORE_TOLERANCE
        assert found[name] == pytest.approx(value, **tolerance), name


def variables(run):
    reader = tf.train.load_checkpoint(run)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def command(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "launcher", *arguments]))


@pytest.mark.cases(
    slow=[
        "vqvae",
        "adversarial",
        "pixelcnn",
        "embedding",
        "vae",
        "resnet",
        "classifier",
        "table",
        "segmentation",
        "hovernet",
        "coco",
        "yolo",
        "own-model",
        "ported",
        "gan",
        "rollback",
    ]
)
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_evaluates_and_resumes_as_it_did(name):
    run, expected = f"runs/{name}", RUNS[name]
    is_packed = name == "from-a-bucket"  # so its config still has the data's first path
    scores = launcher.evaluate(run, data=expected["data"] if is_packed else None)
    assert_scores(scores, expected["eval"])

    before = {} if is_packed else variables(run)
    keys = {key: expected[key] for key in ("config", "data", "fork")}
    rows = launcher.run(expected["experiment"], dir=run, **keys)
    for row, wanted in zip(rows, expected["stats"], strict=True):
        assert_scores(row, wanted)
    after = variables(run)
    for key, wanted in np.load(f"weights/{name}.npz").items():
        moved = np.linalg.norm(np.ravel(wanted - before.get(key, 0)))
        assert np.linalg.norm(np.ravel(after[key] - wanted)) <= WEIGHT_TOLERANCE * moved + 1e-6, key
    assert name == "adversarial" or not Path(run, "superseded").exists()


def test_status_reads_every_run():
    found = {Path(row["run"]).name: row for row in command("status", "runs", "--json")}
    assert {name: (row["state"], row["global_step"]) for name, row in found.items()} == {
        name: ("stopped", run["stop"]) for name, run in RUNS.items()
    }
    assert found["vae"]["best_value"] == pytest.approx(RUNS["vae"]["eval"]["neg_elbo"])
    assert found["fork"]["forked_at_step"] == RUNS["own-model"]["stop"]


@pytest.mark.slow
def test_a_stopped_sweep_goes_on_to_the_same_ranking():
    sweep = EXPECTED["sweep"]
    for row, wanted in zip(command(*sweep["command"]), sweep["ranking"], strict=True):
        mean = pytest.approx(wanted["mean"], **SCORE_TOLERANCE)
        assert {key: row[key] for key in wanted} == wanted | {"mean": mean}
    starts = json.loads(Path("sweep/width=5/manifest.json").read_text())["starts"]
    assert [start["global_step"] for start in starts] == [0, 6]


@pytest.mark.slow
def test_a_program_that_uses_the_documented_api_still_runs():
    program = shutil.copy(HERE / "python_api.py", ".")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.stdout.endswith("Every name works.\n"), done.stderr[-5000:]
