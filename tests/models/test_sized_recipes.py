"""A new run sizes its recipe from its data, and keeps it."""

import json
from pathlib import Path

import numpy as np
import pytest

import launcher
from launcher.config.trees import flatten
from launcher.dataflows.datasets.probe import ImageInfo
from launcher.models.recipes import (
    Facts,
    ObjectSizes,
    classification_recipe,
    detection_recipe,
    hovernet_recipe,
    mask_detection_recipe,
    pose_recipe,
    segmentation_recipe,
)
from tests.support import class_folders, picture, save_image, sets, stats, toy

DEFAULTS = {
    "dataset.path": "data",
    "model.image_shape": None,
    "model.linear_probe": False,
    "trainer.batch_size": 32,
    "trainer.max_epochs": 5,
    "trainer.optimizer": "adamw",
}
DENSE = {"model.encoder": "resnet", "trainer.batch_size": 8, "trainer.max_epochs": 3}
UNET = DENSE | {"model.encoder": "unet", "trainer.optimizer": "adam"}


def recipe(
    examples=300,
    short_side=224,
    weight_scale=0.25,
    given=None,
    size=None,
    task=classification_recipe,
    implied=None,
    loads_whole_network=False,
    labels="single-label",
    **measured,
):
    given = given or {}
    is_loaded, config = weight_scale is not None, DEFAULTS | (implied or {}) | given
    facts = Facts(
        examples,
        ImageInfo(size, 3, None, None, short_side),
        is_loaded,
        weight_scale,
        config,
        frozenset(given),
        loads_whole_network,
        labels,
    )
    return config | flatten(task(facts, **measured)) | given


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


def test_fine_tuning_on_masks_evaluates_a_moving_average_unless_the_user_has_a_schedule():
    def decay(**facts):
        found = recipe(task=segmentation_recipe, implied=DENSE, **facts)
        return found.get("trainer.moving_average_decay")

    assert decay() == 0.99
    assert decay(weight_scale=None) is None
    assert decay(given={"trainer.schedule.type": "constant"}) is None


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


@pytest.mark.parametrize(
    ("facts", "is_strong"),
    [
        ({}, True),
        ({"examples": 5000}, False),
        ({"short_side": 32}, False),
        ({"labels": "regression"}, False),
        ({"given": {"dataset.flip": False}}, False),
        ({"given": {"dataset.augmentation": "none"}}, False),
    ],
)
def test_only_a_few_photos_of_classes_are_augmented_strongly(facts, is_strong):
    found = recipe(**facts)
    assert (found.get("dataset.policy") == "trivial-augment") == is_strong
    assert found.get("model.label_smoothing") == (0.1 if is_strong else None)


def test_regression_drops_the_label_smoothing_of_a_loaded_run():
    config = DEFAULTS | {"model.label_smoothing": 0.1}
    facts = Facts(9, ImageInfo(None, 3, None), True, None, config, frozenset(), task="regression")
    assert classification_recipe(facts)["model"]["label_smoothing"] == 0


def test_images_of_one_modest_size_stay_whole():
    assert not recipe(short_side=72, size=(72, 240), weight_scale=None)["model.image_shape"]


@pytest.mark.parametrize(
    ("short_side", "given", "shape"),
    [(32, {}, None), (96, {}, [96, 96]), (900, {}, [128, 128]), (900, {"model.depth": 8}, None)],
)
def test_photos_get_a_network_and_a_size_for_photos(short_side, given, shape):
    found = recipe(short_side=short_side, weight_scale=None, given=given)
    assert found["model.image_shape"] == shape
    assert (found.get("model.depth") == 18) == bool(shape)


@pytest.mark.parametrize(
    ("examples", "short_side", "published", "backbone", "side"),
    [
        (300, 28, 224, "resnet", 224),
        (8000, 32, 224, "resnet", 128),  # half of 224, to a multiple of 32
        (60_000, 28, 224, "resnet", 64),
        (60_000, 96, 224, "resnet", 96),
        (60_000, 500, 224, "resnet", 224),
        (60_000, 28, 518, "dinov2", 112),
        (300, 224, 518, "dinov2", 224),
    ],
)
def test_a_larger_set_of_small_images_is_enlarged_less(
    examples, short_side, published, backbone, side
):
    implied = {
        "model.image_shape": [published, published, 3],
        "model.backbone": backbone,
        "model.vit.patch_size": 14,
    }
    assert recipe(examples, short_side, implied=implied)["model.image_shape"] == [side, side, 3]


@pytest.mark.parametrize(
    ("examples", "size", "crop", "epochs", "steps"),
    [
        (400, (256, 256), 256, 15, None),  # 300 x 20 crops
        (100, (256, 256), 256, 30, None),
        (40_000, (256, 256), 256, 3, None),
        (400, (180, 240), 160, 20, None),
        (400, (1024, 2048), 512, 43, None),  # 300 x the root of 400 x 8 is 16,971
        (4, (4096, 4096), 512, 100, 6),  # 300 x 16 crops are 600 steps
    ],
)
def test_masks_train_for_the_square_root_of_the_crops_that_they_hold(
    examples, size, crop, epochs, steps
):
    found = recipe(examples, size[0], size=size, task=segmentation_recipe, implied=DENSE)
    assert found["model.image_shape"] == [crop, crop]
    assert (found["trainer.max_epochs"], found.get("trainer.steps_per_epoch")) == (epochs, steps)
    assert found.get("model.max_stride") == (16 if crop < 192 else None)


@pytest.mark.parametrize(("median", "crop", "stride"), [(10, 64, None), (30, 192, 2), (90, 256, 2)])
def test_larger_nuclei_get_larger_crops_and_a_coarser_network(median, crop, stride):
    objects = ObjectSizes(median / 2, median, 2 * median)
    found = recipe(300, 256, None, task=hovernet_recipe, implied=UNET, objects=objects)
    assert (found["model.image_shape"], found.get("model.stem_stride")) == ([crop] * 2, stride)
    assert (found["trainer.optimizer"], found["model.shared_decoder"]) == ("adamw", True)


@pytest.mark.parametrize(
    "settled", [{"loads_whole_network": True}, {"given": {"model.num_hiddens": 8}}]
)
def test_a_network_that_the_weights_or_the_user_describe_stays_as_it_is(settled):
    objects = ObjectSizes(20, 40, 80)
    found = recipe(task=hovernet_recipe, implied=UNET, objects=objects, **settled)
    assert not {"model.shared_decoder", "model.stem_stride"} & set(found)


@pytest.mark.parametrize(
    ("objects", "given", "shape", "strides"),
    [
        ((100, 200, 500), {}, [192, 256], (None, None)),
        ((32, 64, 128), {}, [240, 320], (None, 16)),
        ((4, 8, 300), {}, [480, 640], (4, None)),
        ((20, 40, 600), {"model.image_shape": [120, 160]}, [120, 160], (4, None)),
    ],
)
def test_the_detectors_input_and_strides_follow_the_objects(objects, given, shape, strides):
    measured = {"frame": (480, 640), "objects": ObjectSizes(*objects)}
    found = recipe(given=given, task=detection_recipe, implied=DENSE, **measured)
    assert found["model.image_shape"] == shape
    assert (found.get("model.min_stride"), found.get("model.max_stride")) == strides


def test_objects_are_measured_in_the_input_whatever_their_images_size(cli):
    for seed, side in enumerate([640, 1280] * 4):
        split = "train" if seed < 6 else "val"
        save_image(f"data/images/{split}/{seed}.png", np.full((side // 2, side, 3), seed, np.uint8))
        Path(f"data/labels/{split}").mkdir(parents=True, exist_ok=True)
        # A twentieth of the long side is 16 pixels at a long side of 320.
        Path(f"data/labels/{split}/{seed}.txt").write_text("0 0.5 0.5 0.051 0.102\n")
    said = cli("run", "detection", "--data=data", "--dry-run", *sets("model.depth=8")).err
    assert "model.image_shape=[160, 320]" in said
    assert "--load hf:timm/resnet18.a1_in1k" in said


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["segmentation", "hovernet"])
def test_data_without_a_readable_image_is_refused_by_its_file(experiment):
    for seed in range(6):
        split = "train" if seed < 4 else "val"
        save_image(f"data/{split}/masks/{seed}.png", np.eye(32, k=seed, dtype=np.uint8))
        Path(f"data/{split}/images").mkdir(exist_ok=True)
        Path(f"data/{split}/images/{seed}.png").write_text(f"no image {seed}")
    with pytest.raises(launcher.InputError, match=r"images/\d.png: cannot be read as an image"):
        launcher.run(experiment, data="data")


@pytest.mark.slow
def test_the_crop_of_instances_follows_their_size_and_a_resumed_run_keeps_it(cli):
    def write(side):
        for seed in range(6):
            mask = np.zeros((160, 160), np.uint8)
            mask[:side, :side], mask[-side:, -side:] = 1, 2
            split = "train" if seed < 4 else "val"
            save_image(f"data/{split}/images/{seed}.png", picture(seed, (160, 160)))
            save_image(f"data/{split}/masks/{seed}.png", mask)

    line = ("run", "hovernet", "--data=data", "--dir=run", *sets("trainer.batch_size=2"))
    write(30)
    cli(*line, *sets("trainer.max_epochs=1"))
    write(50)
    cli(*line, *sets("trainer.max_epochs=2"), "--allow-changes")
    model = json.loads(Path("run/config.json").read_text())["model"]
    assert (model["image_shape"], model["stem_stride"]) == ([96, 96, 3], 2)
    assert "model.image_shape=[160, 160]" in cli(*line, "--force", "--dry-run").err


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


def test_keypoints_get_more_pixels_than_boxes_and_only_a_published_resnet_is_partly_frozen():
    measured = {"frame": (480, 640), "objects": ObjectSizes(160, 200, 400), "implied": DENSE}
    masks = recipe(task=mask_detection_recipe, **measured)
    points = recipe(task=pose_recipe, is_upright=True, **measured)
    assert (masks["model.image_shape"], points["model.image_shape"]) == ([192, 256], [240, 320])
    assert masks["trainer.freeze"] == points["trainer.freeze"] == ["^conv0/", "^group0/"]
    assert (masks["model.class_weights"], points["dataset.rotation"]) == ("auto", 30)
    assert [x.get("trainer.moving_average_decay") for x in (masks, points)] == [0.99, None]
    scratch = recipe(task=pose_recipe, is_upright=False, weight_scale=None, **measured)
    assert (scratch["dataset.flip"], scratch.get("trainer.freeze")) == ("both", None)


@pytest.mark.parametrize(
    "task",
    [
        {},
        {"task": segmentation_recipe},
        {"task": detection_recipe, "frame": (480, 640), "objects": ObjectSizes(30, 90, 200)},
    ],
)
def test_only_a_published_resnet_gets_mixed_precision_by_default(task):
    def precision(**options):
        return recipe(**task, **options).get("trainer.precision")

    assert precision() == "auto"
    assert precision(weight_scale=None) is None
    assert precision(implied={"model.backbone": "convnext_tiny"}) is None
