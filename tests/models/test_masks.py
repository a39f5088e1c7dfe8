import csv
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage

import launcher
from launcher.assembly.request import Request
from launcher.compat import onednn
from launcher.dataflows.datasets.sources.mask_sources import SyntheticShapes
from launcher.dataflows.masks import distance_map, from_distances, look_like_instance_ids
from launcher.distributed.devices import Devices
from launcher.inference.predict import Options, task_of
from launcher.inference.trained import open_trained
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.hovernet import gradient_error
from launcher.models.layers.encoder_decoder import (
    EncoderDecoderSettings,
    encode,
    encoder_strides,
    receptive_field,
)
from launcher.models.layers.losses import cross_entropy, dice_loss
from tests.support import ROOT, picture, save_image, sets, stats, tiny_config, write_config


def pairs(values, count=7, splits=("train", "val")):
    """Images of different sizes, whose masks are stripes of `values`."""
    for split, number in ((split, number) for split in splits for number in range(count)):
        size = (20 + number // 4, 24)
        save_image(f"data/{split}/images/{number}.jpg", picture(number + 50 * len(split), size))
        save_image(f"data/{split}/masks/{number}.png", np.resize(np.uint8(values), size))
    return [
        "run",
        "segmentation",
        "--data",
        "data",
        "--dir",
        "run",
        "--config",
        write_config(tiny_config("segmentation", trainer={"max_epochs": 1})),
    ]


def test_masks_that_may_hold_instance_ids_are_refused(cli):
    assert "model.target" in cli(*pairs(range(40)), status=2).err
    command = pairs([0, 1])
    for number in range(7):
        people = np.resize(np.arange(number % 3 + 2, dtype=np.uint8), (20 + number // 4, 24))
        save_image(f"data/train/masks/{number}.png", people)
    assert "set model.num_labels to 4" in cli(*command, status=2).err
    assert not look_like_instance_ids([{1, 3}, {2}, {1, 2, 3}, {1}, {1, 2}])


@pytest.mark.slow
def test_masks_of_0_and_255_are_two_classes_and_seven_images_at_batch_six_count_seven(cli):
    cli(*pairs([0, 255, 255]))
    scores = json.loads(cli("eval", "run", "--json", *sets("trainer.eval_batch_size=6")).out)
    assert scores["count"] == 7
    assert {"auc", "iou/background", "iou/foreground"} <= set(scores)


@pytest.mark.parametrize(
    ("spoil", "flags", "expected"),
    [
        (lambda: Path("data/val/masks/3.png").unlink(), [], "images/3.jpg has no mask"),
        (lambda: Path("data/val/images/3.jpg").unlink(), [], "masks/3.png has no image"),
        (
            lambda: save_image("data/val/masks/3.png", np.zeros((5, 6), np.uint8)),
            [],
            "3.png: is 6x5",
        ),
        (
            lambda: save_image("data/val/masks/3.png", np.full((20, 24), 9, np.uint8)),
            ["model.num_labels=3"],
            "3.png: has the label 9",
        ),
        (lambda: save_image("data/val/masks/3.png", picture(0, (20, 24))), [], "dataset.colours"),
        (
            lambda: save_image(
                "data/val/masks/3.png", np.full((20, 24), 128, np.uint8), format="JPEG"
            ),
            [],
            "is a JPEG",
        ),
        (
            lambda: save_image("data/val/masks/3.png", np.full((20, 24), 255, np.uint8)),
            [],
            "dataset.white_is_foreground",
        ),
        (lambda: None, ["model.class_weights=[1, 2, 3]"], "model.class_weights"),
    ],
)
def test_a_wrong_mask_is_named_before_the_run_starts(spoil, flags, expected, cli):
    command = pairs([0, 1])
    spoil()
    assert expected in cli(*command, *sets(*flags), status=2).err
    assert not Path("run").exists()


def test_the_losses_match_numpy_and_pass_over_ignored_pixels():
    rng = np.random.default_rng(0)
    logits, labels = (
        rng.normal(size=(2, 3, 3, 3)).astype(np.float32),
        rng.integers(-1, 3, (2, 3, 3), np.int32),
    )
    probs = (np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))[labels >= 0]
    truth = np.eye(3)[labels[labels >= 0]]
    expected = {
        "entropy": -(truth * [1, 2, 3] * np.log(probs)).sum() / labels.size,
        "dice": 1 - np.mean((2 * (probs * truth).sum(0) + 1) / ((probs + truth).sum(0) + 1)),
    }
    losses = Predictor(
        lambda x, y: {"entropy": cross_entropy(x, y, (1, 2, 3)), "dice": dice_loss(x, y)},
        {},
        Devices(),
        Tower(),
    )
    assert losses(logits, labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.cases(extended=["network1"])
@pytest.mark.parametrize(
    "network",
    [
        {"stem_stride": 2, "num_layers": 3},
        {"encoder": "resnet", "depth": 20, "zero_init_residual": False},
        {"encoder": "resnet", "depth": 8, "zero_init_residual": False, "mode": "se"},
    ],
)
def test_tiles_give_what_the_whole_image_gives(network):
    launcher.run(
        "hovernet",
        config=tiny_config(
            "hovernet", model=network, trainer={"max_epochs": 1, "num_examples_to_generate": 0}
        ),
        dir="run",
    )
    trained, image = (
        open_trained("run", Request(set=["model.tile_size=90"])),
        np.uint8(picture(0, (203, 290)) * np.linspace(0, 1, 290)[:, None]),  # unlike tiles
    )
    model = trained.model
    whole = model.predictor(model.pixel_outputs, trained.pretrained.weights, [model.image_input()])
    assert receptive_field(model.settings) < 100
    np.testing.assert_allclose(
        model.tiled(whole, image)["offsets"], whole(image[None])["offsets"][0], atol=1e-5
    )


def test_the_distance_map_of_touching_discs_gives_them_back():
    y, x = np.indices((21, 40))
    truth = sum(
        number * (np.hypot(x - centre, y - 10) < 8.6) for number, centre in ((1, 10), (3, 27))
    )
    distances = distance_map(truth)
    assert distances[10, [10, 27], 0].tolist() == [1, 1]
    assert distances[10, 18, 0] == pytest.approx(1 / np.hypot(7, 5))
    assert ndimage.label(truth)[1] == 1
    assert np.array_equal(from_distances(truth > 0, distances, 10), np.minimum(truth, 2))


@pytest.mark.parametrize(
    "keys",
    [
        {"output_stride": 8},
        {"output_stride": 16, "depth": 50},
        {"output_stride": 8, "mode": "preact"},
    ],
)
def test_a_dilated_resnet_has_the_strided_ones_features_among_its_own(keys):
    keys = keys | {"encoder": "resnet", "resnet_width": 2, "zero_init_residual": False}
    keys |= {"padding": "even"}  # which keeps the first of each two pixels
    dilated, found = EncoderDecoderSettings(**keys), []
    step = 32 // dilated.output_stride
    with tf.Graph().as_default(), Tower().active(), tf.compat.v1.Session() as session:
        images = tf.constant(picture(0, (96, 64))[None])
        for settings in (dilated.replace(output_stride=None), dilated):
            with tf.compat.v1.variable_scope("net", reuse=tf.compat.v1.AUTO_REUSE):
                found.append(encode(images, settings))
        session.run(tf.compat.v1.global_variables_initializer())
        strided, dense = session.run(found)
    assert [96 // x.shape[1] for x in dense] == encoder_strides(dilated)
    assert strided[-1].std() > 0
    kept = dense[-1][:, ::step, ::step]
    np.testing.assert_allclose(kept, strided[-1], atol=1e-4 * strided[-1].max())


@pytest.mark.slow
@pytest.mark.cases(extended=["segmentation-model1-object_dice", "hovernet-model2-pq"])
@pytest.mark.parametrize(
    ("name", "model", "metric"),
    [
        ("hovernet", {}, "pq"),
        ("segmentation", {"target": "contours"}, "object_dice"),
        ("hovernet", {"variant": "np+dist"}, "pq"),
    ],
)
def test_instances_are_learnt_and_predict_writes_a_mask_an_overlay_and_their_table(
    name, model, metric, cli
):
    trainer = {"steps_per_epoch": 120, "max_epochs": 1}
    config = tiny_config(
        name,
        model=model | {"num_hiddens": 8, "learning_rate": 0.01},
        trainer=trainer,
        dataset={"limit_train": None},
    )
    launcher.run(name, config=config, dir="run")
    assert stats("run", f"validation_{metric}")[0] > 0.4
    assert Path(f"run/max-validation_{metric}.index").exists()
    cli(
        "predict",
        "run",
        save_image("x.png", SyntheticShapes("val", 1).image(0, None)[:, :57]),
        "--out",
        "out",
    )
    mask, rows = (
        np.array(Image.open("out/x-mask.png")),
        list(csv.DictReader(Path("out/x-instances.csv").read_text().splitlines())),
    )
    assert mask.shape == Image.open("out/x-overlay.png").size[::-1] == (64, 57)
    assert [int(row["area"]) for row in rows] == np.bincount(mask.ravel())[1:].tolist() != []
    assert float(rows[0]["centre_x"]) == pytest.approx(np.nonzero(mask == 1)[1].mean(), abs=0.01)
    assert {row["type"] for row in rows} <= (
        {"disc", "square", "triangle"} if name == "hovernet" else {""}
    )


def test_the_papers_hovernet_config_sums_dice_over_the_classes(trained):
    paper = json.loads((ROOT / "configs/hovernet-paper.json").read_text())["model"][
        "dice_reduction"
    ]
    rng, found = np.random.default_rng(0), {}
    types = rng.integers(0, 4, (2, 8, 8), np.int32)
    batch = [
        rng.integers(0, 256, (2, 8, 8, 3), np.uint8),
        types,
        types,
        np.zeros((2, 8, 8, 2), np.float32),
    ]
    for reduction in ("mean", paper):
        run = open_trained(
            str(trained("hovernet")), Request(set=[f"model.dice_reduction={reduction}"])
        )
        model, weights = run.model, run.pretrained.weights
        found[reduction] = model.predictor(functools.partial(model.outputs, ["loss"]), weights)(
            *batch
        )["loss"]
    probs, difference = model.predictor(model.serve, weights)(batch[0]), 0
    for branch, truth in (("foreground", np.eye(2)[np.sign(types)]), ("types", np.eye(4)[types])):
        shared, total = (
            (probs[branch] * truth).sum((0, 1, 2)),
            (probs[branch] + truth).sum((0, 1, 2)),
        )
        losses = 1 - (2 * shared + 1) / (total + 1)
        difference += losses.sum() - losses.mean()
    assert found[paper] - found["mean"] == pytest.approx(difference, rel=1e-4)


@pytest.mark.cases(slow=["segmentation-model0", "hovernet-model2"])
@pytest.mark.parametrize(
    ("name", "model"),
    [("segmentation", {}), ("segmentation", {"target": "contours"}), ("hovernet", {})],
)
def test_evaluation_feeds_no_more_than_a_tile_and_scores_as_the_whole_image_does(
    name, model, monkeypatch
):
    for split, number in (("train", 0), ("val", 1), ("val", 2)):
        shapes = SyntheticShapes(split, 3)
        image, mask = (
            np.tile(shapes.image(number, None), (2, 3, 1)),
            np.tile(shapes.annotation(number).types, (2, 3)),
        )
        save_image(f"data/{split}/images/{number}.png", image[:, :170])
        save_image(f"data/{split}/masks/{number}.png", np.uint8(mask[:, :170]))
    config = tiny_config(
        name,
        model=model | {"learning_rate": 0.02},
        trainer={"max_epochs": 1, "steps_per_epoch": 30},
    )
    launcher.run(name, config=config, data="data", dir="run")
    whole, fed, run_batches = launcher.evaluate("run"), [], Predictor.map

    def watched(self, batches):
        return run_batches(
            self, (fed.append(batch[1][0][..., 0].size) or batch for batch in batches)
        )

    monkeypatch.setattr(Predictor, "map", watched)
    tiled = launcher.evaluate("run", set=["model.tile_size=40", "model.tile_margin=0"])
    assert tiled == pytest.approx(whole, abs=2e-4)
    tiles = 2 if onednn.single_images_are_slow() else 1  # in the place of one tile twice
    assert max(fed) == tiles * (40 + 2 * 12) ** 2


def test_hovernets_gradient_error_is_the_mean_square_sobel_slope_inside_nuclei():
    rng = np.random.default_rng(0)
    error = rng.normal(size=(2, 7, 9, 2)).astype(np.float32)
    inside = (rng.random((2, 7, 9)) < 0.4).astype(np.float32)
    # The 5x5 kernel of the authors' code, x / (x^2 + y^2), written out.
    along_x = np.array(
        [
            [-1 / 4, -1 / 5, 0, 1 / 5, 1 / 4],
            [-2 / 5, -1 / 2, 0, 1 / 2, 2 / 5],
            [-1 / 2, -1, 0, 1, 1 / 2],
            [-2 / 5, -1 / 2, 0, 1 / 2, 2 / 5],
            [-1 / 4, -1 / 5, 0, 1 / 5, 1 / 4],
        ]
    )
    slopes = [
        ndimage.correlate(error[..., channel], kernel[None], mode="constant")[inside > 0]
        for channel, kernel in enumerate([along_x, along_x.T])
    ]
    loss = Predictor(lambda *inputs: {"loss": gradient_error(*inputs)}, {}, Devices(), Tower())
    assert loss(error, inside)["loss"] == pytest.approx(np.square(slopes).mean(), rel=1e-5)
    assert loss(error, 0 * inside)["loss"] == 0


def test_an_overlay_names_the_classes_that_it_tints(trained):
    task = task_of(open_trained(str(trained("segmentation")), Request()), Options())
    item, mask = task.item("x", "x", np.zeros((128, 128, 3), np.uint8)), np.zeros((128, 128), int)
    assert not task.draw(item, (mask, None)).any()
    mask[80:] = 2
    drawn = task.draw(item, (mask, None))
    assert (drawn[10, 10] // 2 == drawn[85, 10]).all() and drawn[85, 10].any()  # the swatch
    assert (drawn[:20, 20:] > 200).any() and not drawn[20:80].any()  # one name
