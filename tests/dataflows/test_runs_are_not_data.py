import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support import class_folders, picture, save_image, sets, tiny_config, write_config


def flat():
    for number in range(12):
        save_image(f"{number}.png")


def classes():
    class_folders(".", splits=[""])


def arrays():
    np.savez("data.npz", images=np.stack([picture(number) for number in range(12)]))


def cases():
    for number in range(12):
        save_image(f"z{number}/images/a.png", picture(number))
        save_image(f"z{number}/masks/1.png", np.eye(12, dtype=np.uint8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write_data", "experiment", "run"),
    [
        (flat, "vqvae", "runs/vqvae"),
        (classes, "vqvae", "runs/vqvae"),
        (classes, "vqvae", "test"),
        (arrays, "vqvae", "out/a/b"),
        (cases, "segmentation", "runs/segmentation"),
    ],
)
def test_a_run_inside_its_own_data_folder_resumes_on_the_same_data(
    write_data, experiment, run, cli
):
    write_data()
    before = cli("check-data", ".", "--json").out
    command = [
        "run",
        experiment,
        "--data",
        ".",
        "--dir",
        run,
        "--config",
        write_config(tiny_config(experiment)),
    ]
    cli(*command, *sets("trainer.max_epochs=1"))
    assert list(Path(run, "images").iterdir())
    assert "resuming at step 5" in cli(*command).err
    assert "not the examples" not in cli("eval", run).err
    assert cli("check-data", ".", "--json").out == before


@pytest.mark.slow
def test_a_sweep_is_not_data_and_a_data_set_with_a_manifest_of_its_own_is(cli, trained):
    cases()
    Path("z0/manifest.json").write_text('{"images": 1}')
    shutil.copytree(trained("vqvae"), "sweeps/vqvae/seed=0")
    for name in ("seed=0.log", "ranking.csv"):
        Path("sweeps/vqvae", name).touch()
    assert json.loads(cli("check-data", ".", "--json", status=0).out)["images"] == {"train": 12}


def test_a_users_images_among_a_runs_pictures_are_data_and_the_pictures_are_not(cli, trained):
    shutil.copytree(trained("vqvae"), "run")
    save_image("run/images/mine.png")
    assert json.loads(cli("check-data", "run/images", "--json").out)["images"] == {"train": 1}
