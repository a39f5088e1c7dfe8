import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from tensorpack.tfutils.tower import PredictTowerContext

import launcher
from launcher.assembly.loading import configure
from launcher.distributed.devices import Devices
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.layers.regularization import mix_up
from launcher.models.resnet import ResNet
from tests.support import class_folders, picture, save_image, sets, variables


def shapes(**settings):
    """Return the shapes of the trainable variables, and those of the others."""
    model = ResNet(configure(ResNet, [{"model": {"num_labels": 1000} | settings}]))
    with tf.Graph().as_default(), PredictTowerContext(""):
        model.logits(tf.zeros([1, 32, 32, 3]))
        found = tf.compat.v1.global_variables()
        return [
            {var.op.name: tuple(var.shape) for var in found if var.trainable == kind}
            for kind in (True, False)
        ]


@pytest.mark.cases(
    slow=["18-resnet-11689512", "34-resnet-21797672", "50-resnet-25557032", "50-resnext-25028904"]
)
@pytest.mark.parametrize(
    ("depth", "mode", "count"),
    [
        (18, "resnet", 11_689_512),
        (34, "resnet", 21_797_672),
        (50, "resnet", 25_557_032),
        (50, "resnext", 25_028_904),
        (50, "se", 28_088_024),
    ],
)
def test_parameter_counts_equal_the_published_ones(depth, mode, count):
    assert sum(np.prod(shape) for shape in shapes(depth=depth, mode=mode)[0].values()) == count


@pytest.mark.slow
def test_the_depth_of_a_small_resnet_counts_its_3x3_convolutions_and_its_head():
    for depth in (8, 20):
        filters = [shape for shape in shapes(depth=depth)[0].values() if list(shape[:2]) == [3, 3]]
        assert len(filters) + 1 == depth


def test_the_width_is_the_first_groups_and_doubles_with_each():
    found = shapes(depth=8, resnet_width=6, stem_pool=True)[0]
    assert [found[f"group{group}/block0/conv2/W"][3] for group in range(3)] == [6, 12, 24]


def zoo_weights():
    """A ResNet-18 of 6 classes, named as in the zoo without asking the launcher."""
    rng, weights = np.random.default_rng(0), {}

    def add(name, size, inputs, outputs):
        weights[f"{name}/W"] = rng.normal(
            0, (size * size * inputs) ** -0.5, (size, size, inputs, outputs)
        )
        for part, low in (
            ("gamma", 0.5),
            ("beta", -0.5),
            ("mean/EMA", -0.5),
            ("variance/EMA", 0.5),
        ):
            weights[f"{name}/bn/{part}"] = rng.uniform(low, low + 1, outputs)

    add("conv0", 7, 3, 64)
    for group, block in np.ndindex(4, 2):
        outputs = 64 << group
        inputs = outputs // 2 if group and not block else outputs
        add(f"group{group}/block{block}/conv1", 3, inputs, outputs)
        add(f"group{group}/block{block}/conv2", 3, outputs, outputs)
        if inputs != outputs:
            add(f"group{group}/block{block}/convshortcut", 1, inputs, outputs)
    weights |= {"linear/W": rng.normal(0, 0.02, (512, 6)), "linear/b": rng.normal(size=6)}
    return {name: array.astype(np.float32) for name, array in weights.items()}


def numpy_forward(weights, rgb):
    def windows(x, size, stride, fill=0.0):
        # SAME puts the odd one at the end.
        missing = max((-(-len(x) // stride) - 1) * stride + size - len(x), 0)
        padded = np.pad(
            x, [(missing // 2, missing - missing // 2)] * 2 + [(0, 0)], constant_values=fill
        )
        return np.lib.stride_tricks.sliding_window_view(padded, (size, size), (0, 1))[
            ::stride, ::stride
        ]

    def layer(name, x, stride=1):
        gamma, beta, mean, variance = (
            weights[f"{name}/bn/{part}"] for part in ("gamma", "beta", "mean/EMA", "variance/EMA")
        )
        y = np.tensordot(
            windows(x, len(weights[f"{name}/W"]), stride),
            weights[f"{name}/W"],
            ((3, 4, 2), (0, 1, 2)),
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    x = ((rgb / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[..., ::-1]
    x = windows(layer("conv0", x, 2).clip(0), 3, 2, -np.inf).max((3, 4))
    for group, block in np.ndindex(4, 2):
        name, stride = f"group{group}/block{block}", 2 if group and not block else 1
        y = layer(f"{name}/conv2", layer(f"{name}/conv1", x, stride).clip(0))
        x = (y + (layer(f"{name}/convshortcut", x, stride) if stride == 2 else x)).clip(0)
    return x.mean((0, 1)) @ weights["linear/W"] + weights["linear/b"]


@pytest.mark.slow
def test_an_npz_with_the_zoos_names_matches_an_independent_forward_pass(cli):
    weights, image = zoo_weights(), picture(0, (256, 256))
    np.savez("zoo.npz", **{f"{name}:0": array for name, array in weights.items()})
    assert (
        "x.png: "
        in cli(
            "predict", "resnet", save_image("x.png", image), "--load", "zoo.npz", "--out", "out"
        ).out
    )
    probs = np.exp(numpy_forward(weights, image[16:240, 16:240]))
    (row,) = csv.DictReader(Path("out/predictions.csv").read_text().splitlines())
    for rank, label in enumerate(np.argsort(-probs)[:5], 1):
        assert (row[f"top{rank}"], float(row[f"top{rank}_probability"])) == (
            str(label),
            pytest.approx(probs[label] / probs.sum(), abs=1e-5),
        )


def test_missing_and_misshapen_variables_are_listed_and_never_scored(cli):
    weights = zoo_weights() | {"group1/block0/conv2/W": np.zeros((3, 3, 5, 5), np.float32)}
    del weights["group2/block1/conv1/bn/beta"]
    np.savez("zoo.npz", **weights)
    result = cli(
        "eval",
        "resnet",
        "--load",
        "zoo.npz",
        "--data",
        class_folders("data", "abcdef", 1),
        status=2,
    )
    assert "group2/block1/conv1/bn/beta is missing" in result.err
    assert "group1/block0/conv2/W has shape [3, 3, 5, 5]" in result.err
    assert result.out == ""


@pytest.mark.slow
def test_load_fine_tunes_with_a_new_head_and_also_starts_a_segmentation_encoder(cli):
    weights = zoo_weights()
    np.savez("zoo.npz", **weights)
    small = sets(
        "model.image_shape=[32, 32]",
        "trainer.batch_size=2",
        "trainer.max_epochs=1",
        "trainer.steps_per_epoch=1",
        "dataset.limit_val=2",
    )
    small += sets("trainer.freeze=[^conv0, ^group]", "trainer.num_examples_to_generate=0")
    assert (
        "head is reinitialised"
        in cli("run", "resnet", "--load", "zoo.npz", "--data", class_folders("data"), *small).err
    )
    cli("run", "segmentation", "--load", "runs/resnet", *small, *sets("model.max_stride=32"))
    assert variables("runs/resnet")["linear/W"].shape == (512, 2)
    for run in ("runs/resnet", "runs/segmentation"):
        assert np.array_equal(
            variables(run)["group3/block1/conv2/W"], weights["group3/block1/conv2/W"]
        )
        assert json.loads(Path(run, "config.json").read_text())["model"]["channel_order"] == "bgr"


@pytest.mark.slow
@pytest.mark.cases(extended=["se-truncated-normal"])
@pytest.mark.parametrize(
    ("mode", "initializer"), [("preact", "xavier"), ("se", "truncated-normal")]
)
def test_the_other_modes_train_and_are_recognised_from_bare_weights(mode, initializer, cli):
    config = {
        "model": {"mode": mode, "initializer": initializer},
        "trainer": {"batch_size": 4, "max_epochs": 1},
    }
    launcher.run("resnet", config=config, data=class_folders("data"), dir="run")
    np.savez("bare.npz", **variables("run"))
    assert (
        f"network: {mode}-20" in cli("eval", "resnet", "--load", "bare.npz", "--data", "data").err
    )


def test_a_safetensors_file_of_another_network_is_refused(cli):
    safetensors.numpy.save_file(
        {"blocks.0.attn.weight": np.zeros(3, np.float32)}, "model.safetensors"
    )
    assert "holds no ResNet" in cli("eval", "resnet", "--load", "model.safetensors", status=2).err


def test_mixup_mixes_images_and_labels_of_neighbours_in_the_same_shares():
    def mixed(images, targets):
        return dict(zip("xy", mix_up(tf.ensure_shape(images, [400, 1, 1, 1]), targets, 0.4)))

    images = np.tile(np.float32([0, 255]), 200).reshape(400, 1, 1, 1)
    found = Predictor(mixed, {}, Devices(), Tower())(
        images, np.tile(np.eye(2, dtype=np.float32), (200, 1))
    )
    np.testing.assert_allclose(found["x"].ravel() / 255, found["y"][:, 1], atol=1e-6)
    # That of Beta(0.4, 0.4).
    assert found["y"][:, 0].var() == pytest.approx(1 / (4 * (2 * 0.4 + 1)), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "flags"),
    [
        (18, ["trainer.eval_batch_size=7", "trainer.cpu_towers=3"]),
        pytest.param(50, ["trainer.eval_batch_size=16"], marks=pytest.mark.extended),
    ],
)
def test_timms_weights_give_timms_predictions(depth, flags, public_data, cli):
    data = public_data / "imagenet-200"
    result = cli(
        "run",
        "resnet",
        "--eval",
        "--load",
        f"hf:timm/resnet{depth}.a1_in1k",
        "--data",
        data,
        "--predictions",
        "ours.csv",
        *sets("dataset.format=folders", *flags),  # The tables beside them hold predictions.
    )
    assert "bicubic resize to a short side of 235" in result.err
    assert "ILSVRC12 has 50,000" in result.err
    assert re.search(rf"top1_error +{ {18: 0.165, 50: 0.045}[depth] }\n", result.out)
    ours, theirs = (
        list(csv.DictReader(path.read_text().splitlines()))
        for path in (Path("ours.csv"), data / f"timm-resnet{depth}.a1_in1k.csv")
    )
    assert list(ours[0]) == [
        "file",
        "label",
        "top1",
        "top2",
        "top3",
        "top4",
        "top5",
        "top1_probability",
        *("label_probability", "loss", "label_name", "top1_name", "path"),
    ]
    assert [(row["file"], row["top1"]) for row in ours] == [
        (row["file"], row["top1"]) for row in theirs
    ]
    assert [float(row["top1_probability"]) for row in ours] == pytest.approx(
        [float(row["top1_probability"]) for row in theirs], abs=1e-3
    )


def test_a_runs_class_names_label_other_data_in_which_a_class_is_missing(cli):
    class_folders("data", ("=1+1", "cat", "dog"), 2)
    launcher.run(
        "resnet", config={"trainer": {"batch_size": 4, "max_epochs": 1}}, data="data", dir="run"
    )
    cli(
        "eval",
        "run",
        "--data",
        class_folders("other", ["dog"], 3, [""]),
        "--predictions",
        "rows.csv",
    )
    assert [row["label"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())] == [
        "2"
    ] * 3
    assert (
        "fox"
        in cli("eval", "run", "--data", class_folders("wrong", ["fox"], 1, [""]), status=2).err
    )
    assert "val.txt" in cli("eval", "run", "--data", "other/dog", status=2).err
    cli("predict", "run", "other/dog/0.png", "--out", "out")
    assert ",'=1+1," in Path("out/predictions.csv").read_text()
    Path("other/dog/1.png").write_bytes(b"junk")
    assert (
        "1.png"
        in cli(
            "eval", "run", "--data", "other", *sets("dataset.on_unreadable=replace"), status=2
        ).err
    )


@pytest.mark.slow
def test_colour_weights_take_grey_images_at_a_new_size(trained, cli):
    for seed, folder in enumerate(("train/a", "train/b", "val/a")):
        save_image(f"grey/{folder}/0.png", picture(seed, channels=1))
    flags = sets("model.image_shape=[16,16]", "trainer.batch_size=2", "trainer.max_epochs=1")
    cli("run", "resnet", "--load", trained("resnet"), "--data", "grey", "--dir", "run", *flags)
    assert variables("run")["conv0/W"].shape[2] == 3
