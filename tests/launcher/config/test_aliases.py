import json
from pathlib import Path

import numpy as np
import pytest

import launcher
from launcher.assembly.loading import configure
from launcher.assembly.request import Request
from launcher.config.resolve import config_class, resolve
from launcher.config.schema import DatasetSettings
from launcher.models import registry
from scripts import reference
from tests.support import TOYS, picture, save_image, sets, toy, write_config

ALIASES = [
    ("resnet", "model", "crop_share", "crop_fraction", 0.5),
    ("pixelcnn", "model", "reach", "kernel_radius", 2),
    ("resnet", "model", "num_labels", "num_classes", 7),
    ("segmentation", "model", "num_hiddens", "width", 6),
    ("vqvae", "model", "num_residual_hiddens", "residual_width", 6),
    ("vae", "dataset", "train_val_split", "val_fraction", 0.25),
    ("resnet", "dataset", "colour_jitter", "color_jitter", 0.5),
    ("hovernet", "dataset", "colour_jitter", "color_jitter", 0.5),
    ("segmentation", "dataset", "colours", "colors", [[0, 0, 0], [9, 9, 9]]),
    ("vae", "trainer", "num_parallel", "num_workers", 3),
    ("vae", "trainer", "num_examples_to_generate", "num_summary_images", 3),
    ("embedding", "trainer", "items_per_batch", "classes_per_batch", 3),
    ("embedding", "trainer", "images_per_item", "images_per_class", 3),
]


def resolved(experiment, config=None, set=()):
    return configure(registry.find(experiment), Request(config, set).layers)


@pytest.mark.parametrize(("experiment", "section", "key", "alias", "value"), ALIASES)
def test_an_alias_sets_its_key_from_a_file_a_flag_or_a_dict(
    experiment, section, key, alias, value, cli
):
    tree = {section: {alias: value}}
    for flags in (["--config", write_config(tree)], sets(f"{section}.{alias}={value}")):
        printed = json.loads(cli("config", experiment, "--json", *flags).out)
        assert printed[section][key] == value
        assert alias not in printed[section]
    assert resolved(experiment, tree).model_dump(mode="json") == printed
    assert tree == {section: {alias: value}}


def test_the_reference_lists_every_alias_beside_its_key():
    labels = [row.split(" | ")[0] for row in reference.config()]
    for _, _, key, alias, _ in ALIASES:
        assert any(f"{key}`" in label and f"alias `{alias}`" in label for label in labels)


@pytest.mark.parametrize(("lower", "upper"), [("width", "num_hiddens"), ("num_hiddens", "width")])
def test_either_name_overrides_the_other_from_an_earlier_layer(lower, upper):
    assert resolved("vae", {"model": {lower: 4}}, [f"model.{upper}=8"]).model.num_hiddens == 8
    assert resolved("vae", {"model": {lower: 4}}, [f"model.{upper}=null"]).model.num_hiddens is None


def test_both_names_in_one_file_are_one_error(cli):
    Path("x.yaml").write_text("model:\n  num_hiddens: 8\n  width: 8\n")
    [message] = cli("config", "vae", "--config", "x.yaml", status=2).err.splitlines()
    assert "model.width (x.yaml, line 3) is an alias of model.num_hiddens" in message


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("model.width=wide", "model.num_hiddens (--set, as width): should be"),
        ("model.widht=8", "Did you mean model.width?"),
        ("dataset.num_workers=2", "Did you mean trainer.num_workers?"),
        ("model.kernel_radius=2", "model.kernel_radius (--set): no such key"),
    ],
)
def test_a_mistake_with_an_alias_shows_the_name_that_was_written(assignment, expected, cli):
    assert expected in cli("config", "vqvae", *sets(assignment), status=2).err


def test_a_users_own_key_with_the_name_of_an_alias_stays_theirs():
    class Own(launcher.ModelSettings):
        num_hiddens: int = 1
        width: int = 2
        num_classes: int = 3

    layer = {"model": {"num_hiddens": 10, "width": 20, "num_classes": 30}}
    model = resolve(config_class(DatasetSettings, Own), [layer]).model
    assert (model.num_hiddens, model.width, model.num_classes) == (10, 20, 30)


@pytest.mark.slow
def test_a_run_stores_the_keys_own_name_and_resumes_under_either(cli):
    cli(*toy("Linear", "dataset.val_fraction=0.3", "trainer.max_epochs=1"))
    stored = json.loads(Path("run/config.json").read_text())["dataset"]
    assert stored["train_val_split"] == 0.3
    assert "val_fraction" not in stored
    cli(*toy("Linear", "dataset.train_val_split=0.3"))
    assert "was 0.3, is now 0.4" in cli(*toy("Linear", "dataset.val_fraction=0.4"), status=2).err


@pytest.mark.slow
def test_a_sweep_takes_an_alias_but_not_together_with_its_key(cli):
    command = ["sweep", f"{TOYS}:Linear", "--dir", "sweep", "--grid", "trainer.num_workers=0"]
    assert "is an alias of" in cli(*command, "--grid", "trainer.num_parallel=1,2", status=2).err
    cli(*command, *sets("trainer.num_parallel=1"))
    stored = json.loads(Path("sweep/num_workers=0/config.json").read_text())
    assert stored["trainer"]["num_parallel"] == 0


def test_check_data_reads_colour_masks_by_the_alias_of_the_colours(cli):
    for number in range(2):
        mask = np.full((12, 12, 3), (10, 200, 30), np.uint8)
        mask[:4] = (200, 10, 30)
        save_image(f"data/images/{number}.png", picture(number))
        save_image(f"data/masks/{number}.png", mask)
    command = ["check-data", "data", "--json"]
    both = sets("dataset.colors=[[10, 200, 30], [200, 10, 30]]")
    assert json.loads(cli(*command, *both).out)["unreadable"] == []
    only_green = sets("dataset.colors=[[10, 200, 30]]")
    assert len(json.loads(cli(*command, *both, *only_green, status=1).out)["unreadable"]) == 2
