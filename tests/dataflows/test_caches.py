"""A cache notices a file that was edited in place, even with its size and time kept."""

import os
from pathlib import Path

import numpy as np
import pytest

import launcher
from launcher.dataflows.datasets.splits import evenly_spaced
from tests.support import picture, save_image, sets, stats, tiny_config, write_config

COUNT = 300
# No fingerprint reads these files.
UNSAMPLED = sorted(set(range(COUNT)) - set(evenly_spaced(COUNT, 256)))


def save_long_ago(path, pixels):
    os.utime(save_image(path, pixels), (1e9, 1e9))


@pytest.mark.slow
def test_codes_are_cached_until_a_file_is_edited(trained, monkeypatch):
    for number in range(COUNT):
        save_long_ago(f"data/{number:03d}.bmp", picture(number, (32, 32)))
    config = tiny_config("pixelcnn", trained, dataset={"limit_train": None, "limit_val": None})

    def loss(run):
        launcher.run("pixelcnn", config=config, set=["trainer.max_epochs=1"], data="data", dir=run)
        return stats(run, "loss") + stats(run, "validation_loss")

    before = loss("first")
    with monkeypatch.context() as patch:
        patch.setattr("launcher.dataflows.stream.in_order", None)
        assert loss("cached") == before
    for number in UNSAMPLED:
        save_long_ago(f"data/{number:03d}.bmp", np.full((32, 32, 3), 255, np.uint8))
    after = loss("edited")
    monkeypatch.setenv("LAUNCHER_CACHE", str(Path("empty").absolute()))
    assert before != after == loss("uncached")


@pytest.mark.cases(slow=["files written just now"])
@pytest.mark.parametrize("is_new", [False, True], ids=["old files", "files written just now"])
def test_the_mask_scan_sees_a_mask_that_was_edited(is_new, cli, monkeypatch):
    monkeypatch.setattr("launcher.dataflows.masks._CACHE_FROM_IMAGES", 1)
    save = save_image if is_new else save_long_ago
    for number in range(COUNT):
        save(f"data/images/{number:03d}.bmp", picture(number, (8, 8)))
        save(f"data/masks/{number:03d}.bmp", np.eye(8, dtype=np.uint8))
    config = write_config(
        tiny_config("segmentation", dataset={"limit_train": None, "limit_val": None})
    )
    command = [
        "run",
        "segmentation",
        "--data",
        "data",
        "--config",
        config,
        *sets("model.num_labels=2"),
        "--dry-run",
    ]
    cli(*command)
    save(f"data/masks/{UNSAMPLED[3]:03d}.bmp", 7 * np.eye(8, dtype=np.uint8))
    assert f"{UNSAMPLED[3]:03d}.bmp: has the label 7" in cli(*command, status=2).err
