"""What holds for every registered experiment.

A new one fails here until support.py has a tiny config for it.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import yaml

import launcher
from launcher.models.registry import BUILTIN
from tests.harness.compare_runs import differences
from tests.support import (
    VARIANTS,
    assert_close,
    contents,
    picture,
    stats,
    tiny_config,
    variables,
    write_config,
)

every = pytest.mark.parametrize("name", [*BUILTIN, *VARIANTS])


def experiment(name):
    return name.split("/")[0]


@pytest.mark.cases(
    slow=[
        "vqvae",
        "pixelcnn",
        "transformer",
        "diffusion",
        "embedding",
        "classifier",
        "resnet",
        "segmentation",
        "hovernet",
        "detection",
        "instances",
        "pose",
        "embedding/triplet",
    ]
)
@pytest.mark.cases(extended=["vqvae/adversarial"])
@every
def test_a_run_stopped_twice_ends_bit_identical_with_any_number_of_loaders(
    name, trained, cli, stop_after
):
    undisturbed = trained(name)
    command = [
        "run",
        experiment(name),
        "--config",
        write_config(tiny_config(name, trained)),
        "--dir",
        "run",
    ]
    stop_after(3, 5)  # within an epoch; between its last step and its evaluation
    cli(*command, "--set", "trainer.num_parallel=0", status=143)
    cli(*command, "--set", "trainer.num_parallel=3", status=143)
    cli(*command)
    assert differences(undisturbed, Path("run")) == []
    assert {Path(path).name: content for path, content in contents("run/images").items()} == {
        Path(path).name: content for path, content in contents(undisturbed / "images").items()
    }


# From random weights, these turn a change of the pixels' last digit into one of the gradients'
# second to fifth. So they are measured against such a change, and not against a fixed tolerance.
SENSITIVE = [
    f"classifier/{name}" for name in ("mobilenet_v2_0.35", "efficientnet_b0", "efficientnet_v2_b0")
]


@pytest.mark.extended
@pytest.mark.parametrize("name", SENSITIVE)
def test_trainers_differ_little_more_than_the_last_digit_of_the_pixels_makes_one_differ(
    name, monkeypatch
):
    # ReLU6's gradient jumps at 0. One input that rounds across it moves MobileNetV2's by 1%.
    monkeypatch.setattr("tensorflow.nn.relu6", tf.nn.silu)
    recipe = {
        "optimizer": "momentum",
        "sync_batch_norm": True,
        "max_epochs": 1,
        "steps_per_epoch": 1,
    }
    config = tiny_config(name, trainer=recipe, dataset={"limit_val": 2})

    def gradient(folder, assignment, trainer=None):
        launcher.run("classifier", config=config, dir=folder, trainer=trainer, set=[assignment])
        saved = variables(folder)
        return np.concatenate(
            [saved[key].ravel() for key in sorted(saved) if key.endswith("/first")]
        )

    plain = gradient("simple", "trainer.cpu_towers=1")
    noise = np.linalg.norm(gradient("nudged", "model.pixel_std=[0.22900004,0.224,0.225]") - plain)
    assert noise < 0.02 * np.linalg.norm(plain)
    for trainer in ("replicated", "parameter-server"):
        assert (
            np.linalg.norm(gradient(trainer, "trainer.cpu_towers=2", trainer) - plain) < 10 * noise
        )
        assert stats(trainer, "loss") == pytest.approx(stats("simple", "loss"), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [*BUILTIN, *(case for case in VARIANTS if getattr(case, "values", [case])[0] not in SENSITIVE)],
)
def test_all_trainers_agree_to_rounding(name, trained):
    recipe = {
        "optimizer": "momentum",
        "sync_batch_norm": True,
        "max_epochs": 1,
        "steps_per_epoch": 3,
    }
    config = tiny_config(
        name,
        trained,
        model={"learning_rate": 1e-3},
        trainer=recipe | {"num_examples_to_generate": 0},
    )
    for trainer, towers in (("simple", 1), ("replicated", 2), ("parameter-server", 2)):
        launcher.run(
            experiment(name),
            config=config,
            dir=trainer,
            trainer=trainer,
            set=[f"trainer.cpu_towers={towers}"],
        )
        assert stats(trainer, "loss") == pytest.approx(stats("simple", "loss"), rel=1e-5)
        # In 8 bits, a last digit can put a value on the other side of a level or a range.
        tolerance = 1e-3 if name in ("vae", "classifier/int8", "detection/int8") else 1e-4
        assert_close(variables("simple"), variables(trainer), tolerance)


@pytest.mark.cases(
    slow=[
        "vqvae",
        "pixelcnn",
        "transformer",
        "diffusion",
        "vae",
        "embedding",
        "classifier",
        "resnet",
        "instances",
        "pose",
        "vqvae/adversarial",
    ]
)
@every
def test_eval_gives_the_runs_own_figures_at_any_batch_size_and_changes_nothing(name, trained, cli):
    run = trained(name)
    before, best = contents(run), json.loads((run / "status.json").read_text())["best"]
    assert (best is None) == (name == "vqvae/adversarial")
    own = {
        key[11:]: value
        for key, value in stats(run)[best["epoch_num"] - 1 if best else -1].items()
        if key.startswith("validation_")
    }
    for batch, towers in ((7, 3), (256, 1)):
        flags = [
            "--set",
            f"trainer.eval_batch_size={batch}",
            "--set",
            f"trainer.cpu_towers={towers}",
        ]
        scores = json.loads(cli("eval", run, "--json", "--predictions", "rows.csv", *flags).out)
        assert bool(scores.pop("map_limit", None)) == (
            experiment(name) in ("detection", "instances", "pose")
        )
        assert scores == pytest.approx(own | {"count": 23}, rel=1e-6, abs=1e-5)
        assert len(Path("rows.csv").read_text().splitlines()) == 24
    assert contents(run) == before


EXPORTED = [case for case in VARIANTS[1:] if "diffusion" not in str(case)]


@pytest.mark.cases(slow=["vqvae/adversarial"])
@pytest.mark.parametrize("name", ["classifier", *EXPORTED])  # test_results.py has the others
def test_the_onnx_export_gives_what_the_checkpoint_does(name, trained, cli):
    cli("export", trained(name), "--format", "onnx", "--out", "x.onnx")
    session = onnxruntime.InferenceSession("x.onnx")
    size = [side if isinstance(side, int) else 37 for side in session.get_inputs()[0].shape[1:3]]
    images = np.stack([picture(seed, size) for seed in range(2)])
    wanted = launcher.load(trained(name))(images)
    floats = [key for key in wanted if wanted[key].dtype.kind == "f"]
    for key, found in zip(floats, session.run(floats, {"image": images}), strict=True):
        np.testing.assert_allclose(found, wanted[key], atol=1e-4 * max(abs(wanted[key]).max(), 1))


@every
def test_the_printed_config_is_complete_and_is_accepted_back(name, cli):
    Path("printed.yaml").write_text(cli("config", experiment(name)).out)
    default = json.loads(cli("config", experiment(name), "--json").out)
    assert (
        json.loads(cli("config", experiment(name), "--json", "--config", "printed.yaml").out)
        == default
    )
    assert set(yaml.safe_load(Path("printed.yaml").read_text())["trainer"]) == set(
        default["trainer"]
    )
