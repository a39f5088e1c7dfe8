"""A new run sizes its recipe from its data, and keeps it."""

import json
from pathlib import Path

import numpy as np
import pytest

from launcher.config.trees import flatten
from launcher.dataflows.datasets.probe import ImageInfo
from launcher.models.recipes import Facts, classification_recipe
from tests.support import class_folders, picture, save_image, sets, stats, toy

DEFAULTS = {"trainer.batch_size": 32, "trainer.max_epochs": 5, "trainer.optimizer": "adamw"}


def recipe(examples=300, short_side=224, weight_scale=0.25, given=None, size=None):
    given = given or {}
    is_loaded, config = weight_scale is not None, DEFAULTS | given
    facts = Facts(
        examples,
        ImageInfo(size, 3, None, None, short_side),
        is_loaded,
        weight_scale,
        config,
        frozenset(given),
    )
    return config | flatten(classification_recipe(facts)) | given


@pytest.mark.parametrize(
    ("examples", "given", "batch", "epochs"),
    [
        (20, {}, 16, 30),
        (300, {}, 16, 12),  # 18 steps an epoch
        (300, {"trainer.batch_size": 30}, 30, 12),
        (300, {"trainer.accumulation_steps": 32}, 32, 12),
        (300, {"trainer.max_epochs": 2}, 32, 2),
        (60_000, {}, 32, 5),
    ],
)
def test_fine_tuning_takes_200_steps_or_30_epochs(examples, given, batch, epochs):
    found = recipe(examples, given=given)
    assert (found["trainer.batch_size"], found["trainer.max_epochs"]) == (batch, epochs)


def test_the_backbones_rate_follows_the_size_of_its_weights_unless_the_user_has_an_optimiser():
    rates = [recipe(weight_scale=scale)["model.backbone_rate"] for scale in (0.03, 0.1, 0.25, 3)]
    assert rates == [0.1, 0.4, 1, 1]
    own = recipe(weight_scale=0.03, given={"trainer.optimizer": "momentum"})
    assert own["model.backbone_rate"] == 1
    assert not {"model.learning_rate", "trainer.weight_decay"} & set(own)


@pytest.mark.parametrize(
    "key", ["model.learning_rate", "trainer.weight_decay", "trainer.schedule.warmup"]
)
def test_a_key_overrides_only_itself(key):
    assert recipe(weight_scale=0.03, given={key: 0.01}) == recipe(weight_scale=0.03) | {key: 0.01}


def test_images_of_one_modest_size_stay_whole():
    assert "model.image_shape" not in recipe(short_side=72, size=(72, 240), weight_scale=None)


@pytest.mark.parametrize(
    ("short_side", "given", "shape"),
    [(32, {}, None), (96, {}, [96, 96]), (900, {}, [128, 128]), (900, {"model.depth": 8}, None)],
)
def test_photos_get_a_network_and_a_size_for_photos(short_side, given, shape):
    found = recipe(short_side=short_side, weight_scale=None, given=given)
    assert found.get("model.image_shape") == shape
    assert (found.get("model.depth") == 18) == bool(shape)


@pytest.mark.slow
def test_photos_without_weights_are_not_shrunk_to_thumbnails(cli):
    for seed in range(8):
        save_image(f"photos/{'ab'[seed % 2]}/{seed}.png", picture(seed, (70 + seed, 300)))
    keys = sets("trainer.max_epochs=1", "trainer.batch_size=2", "dataset.train_val_split=0.25")
    said = cli("run", "classifier", "--data=photos", "--dir=run", *keys).err
    model = json.loads(Path("run/config.json").read_text())["model"]
    assert model["depth"] == 18
    assert 70 <= model["image_shape"][0] <= 77
    assert "--load hf:timm/resnet18.a1_in1k" in said


@pytest.mark.slow
def test_a_fine_tuned_run_starts_from_a_fitted_head_and_keeps_its_recipe(
    cli, trained, resumes_exactly
):
    for seed in range(80):
        pixels = picture(seed, (8, 8)) // 4 + np.uint8([190 * (seed % 2), 0, 0])
        save_image(f"data/{'train' if seed < 64 else 'val'}/{'ab'[seed % 2]}/{seed}.png", pixels)
    keys = ["model.learning_rate=1e-9", "trainer.freeze=[EMA]", "model.mixup=0"]
    resumes_exactly("classifier", 6, data="data", load=trained("resnet"), set=keys)
    assert [error for error in stats("run", "validation_top1_error") if error is not None] == [
        0
    ] * 4
    save_image("data/train/a/new.png", picture(99, (8, 8)))
    more = sets(*keys, "trainer.max_epochs=31")
    cli("run", "classifier", "--data=data", "--dir=run", "--load", trained("resnet"), *more)
    assert stats("run", "global_step")[-2:] == [30 * 4, 31 * 4]
    cli("run", "classifier", "--fork=run", "--dry-run", *sets("model.quantization_aware=true"))


@pytest.mark.slow
def test_a_run_that_is_no_better_than_the_commonest_class_says_so(cli):
    class_folders("data", count=4)
    for seed in range(40):
        save_image(f"data/{'train' if seed % 2 else 'val'}/dog/more{seed}.png", picture(100 + seed))
    keys = sets("model.depth=8", "trainer.max_epochs=1")
    said = cli("run", "classifier", "--data=data", *keys).err
    assert "no better than always answering dog, whose error is 0.143" in said


@pytest.mark.parametrize(
    ("name", "scores", "is_improving"),
    [
        ("Scripted", [0.5, 0.4], True),
        ("Scripted", [0.5, 0.48], False),
        pytest.param("Scripted", [0.4, 0.9, 0.5], False, marks=pytest.mark.slow),
        pytest.param("Maximised", [0.9, 0.92], True, marks=pytest.mark.slow),
    ],
)
def test_a_run_that_ends_while_improving_fast_says_what_to_type(name, scores, is_improving, cli):
    keys = (f"model.scores={scores}", f"trainer.max_epochs={len(scores)}")
    assert ("--set trainer.max_epochs=4" in cli(*toy(name, *keys)).err) == is_improving
