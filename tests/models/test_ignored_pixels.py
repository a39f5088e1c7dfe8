"""Pixels of model.ignore_label count in no loss and no metric, whatever the target."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

import launcher
from launcher.assembly.request import Request
from launcher.callbacks.metrics.masks import instance_scores
from launcher.core.arrays import generator
from launcher.dataflows.datasets.splits import Purpose
from launcher.inference.trained import open_trained
from tests.support import picture, save_image, tiny_config, unpack_released

BORDERED = np.zeros((20, 20), np.uint8)
BORDERED[1:10, 1:10] = BORDERED[11:20, 8:20] = 255
BORDERED[2:9, 2:9], BORDERED[12:19, 9:19] = 1, 2
BORDER = BORDERED == 255


def train(mask, name="segmentation", folders=("images", "masks"), dataset=None, **model):
    for number in range(10):
        save_image(f"data/{folders[0]}/{number}.png", picture(number, mask.shape))
        if folders[1]:
            save_image(f"data/{folders[1]}/{number}.png", mask)
    short = {"max_epochs": 1, "steps_per_epoch": 2}
    config = tiny_config(name, model=model, trainer=short, dataset=dataset or {})
    launcher.run(name, config=config, data="data", dir="run")
    trained = open_trained("run", Request(), Purpose.VALIDATE)
    return trained, trained.model.dataflow(False).load(0, generator())


@pytest.mark.slow
def test_foreground_leaves_the_border_out_of_the_scores(cli):
    trained, (_, mask) = train(BORDERED, target="foreground")
    assert (mask == np.where(BORDER, -1, BORDERED > 0)).all()
    held = trained.model.data.val.name(0)
    cli("predict", "run", f"data/images/{held}")
    right = np.array(Image.open(f"predictions/{Path(held).stem}-mask.png")) == (BORDERED > 0)
    assert launcher.evaluate("run")["pixel_accuracy"] == pytest.approx(right[~BORDER].mean())


@pytest.mark.slow
@pytest.mark.parametrize("folders", [("images", "masks"), ("JPEGImages", "SegmentationObject")])
def test_contours_make_no_instance_of_the_border(folders):
    _, (_, classes, instances) = train(BORDERED, folders=folders, target="contours")
    assert (instances == np.where(BORDER, -1, BORDERED.astype(int))).all()
    assert ((classes == -1) == BORDER).all()


def test_pieces_of_one_value_with_a_border_are_still_separate_instances():
    _, (_, _, instances) = train(np.where(BORDERED == 2, 1, BORDERED), target="contours")
    assert (instances == np.where(BORDER, -1, BORDERED.astype(int))).all()


@pytest.mark.cases(slow=["black and white", "399 instances", "as the config says"])
@pytest.mark.parametrize(
    ("mask", "dataset"),
    [
        (np.uint8(255) * BORDER, {}),
        (np.arange(400, dtype=np.uint16).reshape(20, 20), {}),
        (np.uint8([0, 64, 128, 255])[np.minimum(BORDERED, 3)], {}),
        (BORDERED, {"use_ignore_label": False}),
    ],
    ids=["black and white", "399 instances", "soft edges", "as the config says"],
)
def test_255_stays_foreground_where_it_marks_objects(mask, dataset):
    _, (_, target) = train(mask, dataset=dataset, target="foreground")
    assert (target == (mask > 0)).all()


@pytest.mark.slow
def test_another_ignore_label_holds_too():
    _, (_, target) = train(BORDERED, target="foreground", ignore_label=2)
    assert (target == np.where(BORDERED == 2, -1, BORDERED > 0)).all()


def test_what_is_predicted_on_ignored_pixels_changes_no_instance_score():
    truth = np.where(BORDER, -1, BORDERED.astype(int))
    assert set(instance_scores(truth, np.where(BORDER, 1, BORDERED)).values()) == {1}


@pytest.mark.cases(slow=["True"])
@pytest.mark.parametrize("with_types", [False, True])
def test_hovernet_ignores_the_label_that_it_is_given(with_types):
    if with_types:
        Path("data/labels").mkdir(parents=True)
        for number in range(10):
            maps = {"inst_map": np.where(BORDER, 3, BORDERED), "type_map": BORDERED}
            scipy.io.savemat(f"data/labels/{number}.mat", maps)
    trained, example = train(
        BORDERED, "hovernet", ("images", None if with_types else "masks"), ignore_label=255
    )
    model, (image, instances, types, offsets) = trained.model, (array[None] for array in example)
    assert (instances == np.where(BORDER, -1, BORDERED.astype(int))).all()
    assert model.settings.num_labels == (3 if with_types else 0)
    loss = model.predictor(functools.partial(model.outputs, ["loss"]), trained.pretrained.weights)
    other_targets = np.where(BORDER, 1, types), offsets + BORDER[..., None]
    assert loss(image, instances, types, offsets) == loss(image, instances, *other_targets)


def test_hovernet_names_a_border_that_it_was_not_told_to_ignore(capfd):
    train(BORDERED, "hovernet")
    assert "set model.ignore_label to 255" in capfd.readouterr().err


@pytest.mark.slow
def test_a_released_run_keeps_its_reading_says_so_and_can_be_corrected(cli):
    Path("x.json").write_text(json.dumps(unpack_released()["foreground"]["config"]))
    command = [
        "run",
        "segmentation",
        "--dir",
        "runs/foreground",
        "--data",
        "data/labels",
        "--config",
        "x.json",
    ]
    for epochs in (2, 3):
        assert (
            "dataset.use_ignore_label is false"
            in cli(*command, f"--set=trainer.max_epochs={epochs}").err
        )
    corrected = [*command, "--set=dataset.use_ignore_label=true", "--set=trainer.max_epochs=4"]
    assert "use_ignore_label: was False, is now True" in cli(*corrected, status=2).err
    cli(*corrected, "--allow-changes")
    assert json.loads(cli("status", "runs/foreground", "--json").out)[0][
        "best_value"
    ] == pytest.approx(launcher.evaluate("runs/foreground")["miou"])
