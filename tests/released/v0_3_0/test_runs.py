"""Release 0.3.0's run folders open, evaluate and resume as they did, and its programs still run."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import launcher  # before TensorFlow
import numpy as np
import pytest
from tests.released.v0_2_0 import test_runs as earlier

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
RUNS = EXPECTED["runs"]
QUICK = ("diffusion", "from-a-bucket")


@pytest.fixture(autouse=True)
def unpacked(tmp_path, cli):
    with tarfile.open(HERE / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name in ("user_models.py", "user_layers.py"):
        shutil.copy(earlier.HERE / name, tmp_path)
    for path in [*tmp_path.rglob("*manifest.json*"), *tmp_path.rglob("*config.json*")]:
        if path.parent.name != "objects":  # A bucket's have checksums.
            path.write_text(path.read_text().replace(EXPECTED["root"], str(tmp_path)))
    cli("config", "user_models.py:Regressor")  # by which its code is trusted
    yield
    sys.modules.pop("user_layers", None)


def assert_scores(found, wanted):
    """A score of masks or keypoints counts objects, as that of boxes does."""

    def as_of_boxes(scores):
        return {
            key.replace("mask_", "map_of_mask_").replace("keypoint_", "map_of_keypoint_"): value
            for key, value in scores.items()
        }

    earlier.assert_scores(as_of_boxes(found), as_of_boxes(wanted))


@pytest.mark.cases(slow=[name for name in RUNS if name not in QUICK])
@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_evaluates_and_resumes_as_it_did(name):
    run, expected = f"runs/{name}", RUNS[name]
    assert_scores(launcher.evaluate(run, data=expected["data"]), expected["eval"])

    before = {} if name == "from-a-bucket" else earlier.variables(run)
    keys = {key: expected[key] for key in ("config", "data", "fork")}
    rows = launcher.run(expected["experiment"], dir=run, **keys)
    for row, wanted in zip(rows, expected["stats"], strict=True):
        assert_scores(row, wanted)
    after = earlier.variables(run)
    for key, wanted in np.load(f"weights/{name}.npz").items():
        moved = np.linalg.norm(np.ravel(wanted - before.get(key, 0)))
        difference = np.linalg.norm(np.ravel(after[key] - wanted))
        assert difference <= earlier.WEIGHT_TOLERANCE * moved + 1e-6, key
    assert not Path(run, "superseded").exists()


def test_status_reads_every_run():
    found = {Path(row["run"]).name: row for row in earlier.command("status", "runs", "--json")}
    assert {name: (row["state"], row["global_step"]) for name, row in found.items()} == {
        name: ("stopped", run["stop"]) for name, run in RUNS.items()
    }


@pytest.mark.slow
def test_a_stopped_sweep_with_halving_goes_on_to_the_same_ranking():
    sweep = EXPECTED["sweep"]
    for row, wanted in zip(earlier.command(*sweep["command"]), sweep["ranking"], strict=True):
        mean = pytest.approx(wanted["mean"], **earlier.SCORE_TOLERANCE)
        assert {key: row[key] for key in wanted} == wanted | {"mean": mean}


@pytest.mark.slow
def test_a_program_that_uses_the_documented_api_still_runs():
    program = shutil.copy(HERE / "python_api.py", ".")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.stdout.endswith("Every name works.\n"), done.stderr[-5000:]
