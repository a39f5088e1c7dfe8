"""DETR: the published weights beside transformers' results, and images of any size."""

import csv
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import launcher
from launcher.assembly.request import Request
from launcher.dataflows.examples import CROWD, PLAIN
from launcher.inference.trained import open_trained
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.detectors.base import Truth
from launcher.models.detectors.detr import Queries, ShortSide
from tests.harness import box_layouts as layouts
from tests.support import ROOT, assert_close, eagerly, picture, save_image, sets, stats, tiny_config

PUBLISHED = "hf:facebook/detr-resnet-50"
EDGES = ("left", "top", "right", "bottom")

# Rows of a class, left, top, width and height.
OBJECTS = [[(0, 8, 10, 50, 40), (2, 70, 20, 40, 70), (0, 20, 60, 30, 30)], [(1, 30, 16, 80, 60)]]
# What detr_oracle.py prints for them, with transformers 5.27.
OF_TRANSFORMERS = {
    "losses": {"class_loss": 12.66811, "l1_loss": 1.77954, "box_loss": 3.58444, "loss": 28.73471},
    "queries": [
        [[31, 48, 23], [75]],
        [[22, 43, 2], [87]],
        [[91, 12, 2], [75]],
        [[41, 82, 2], [90]],
        [[89, 82, 2], [75]],
        [[91, 82, 2], [75]],
    ],
}


def two_images():
    tree = {"images": [], "annotations": []}
    tree["categories"] = [{"id": at, "name": x} for at, x in enumerate(["dog", "bus", "person"])]
    for number, objects in enumerate(OBJECTS):
        pixels = picture(number, (96, 128)) // 4
        for label, left, top, width, height in objects:
            pixels[top : top + height, left : left + width, label] = 255
            entry = {"image_id": number, "category_id": label, "bbox": [left, top, width, height]}
            tree["annotations"].append(entry | {"id": len(tree["annotations"]), "area": 1})
        save_image(f"data/{number}.png", pixels)
        tree["images"].append({"id": number, "file_name": f"{number}.png"})
    Path("data/labels.json").write_text(json.dumps(tree))
    return np.stack([Image.open(f"data/{number}.png") for number in range(2)])


@pytest.mark.slow
def test_a_training_step_has_the_losses_and_the_matching_of_transformers(cli):
    images = two_images()
    keys = ["dataset.scale=[1,1]", "dataset.flip=none", "dataset.colour_jitter=0"]
    keys += ["dataset.train_val_split=0", "model.class_weights=[]", "model.image_shape=[96,128]"]
    keys += ["trainer.batch_size=2", "trainer.max_epochs=1", "model.learning_rate=1e-30"]
    cli("run", "detection", "--load", PUBLISHED, "--data=data", "--dir=run", *sets(*keys))
    (row,), wanted = stats("run"), OF_TRANSFORMERS["losses"]
    assert {name: row[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)

    trained = open_trained("run", Request())
    detector, objects = trained.model.detector, np.full((2, 3, 5), -1)
    objects[0], objects[1, :1] = OBJECTS
    boxes = np.dstack([objects[..., 1:3], objects[..., 1:3] + objects[..., 3:]]).astype("f4")
    truth = Truth(boxes, objects[..., 0], np.minimum(objects[..., 0], PLAIN), (), None)

    def build(images):
        return {"owners": detector.matching(detector.network(images), truth)}

    network = Predictor(
        build, trained.pretrained.values, trained.model.devices, Tower(training=True)
    )
    by_layer = network(images)["owners"].swapaxes(0, 1)
    queries = [[np.argsort(x)[-(x >= 0).sum() :].tolist() for x in layer] for layer in by_layer]
    assert queries == OF_TRANSFORMERS["queries"]


@pytest.mark.extended
def test_the_stored_losses_are_those_of_transformers():
    if not (python := os.environ.get("LAUNCHER_TIMM_PYTHON")):
        pytest.skip("LAUNCHER_TIMM_PYTHON is not set")
    two_images()
    command = [python, "-P", ROOT / "tests/harness/detr_oracle.py", "data/labels.json", "data"]
    found = json.loads(subprocess.check_output(command))
    assert found["losses"] == pytest.approx(OF_TRANSFORMERS["losses"], rel=1e-5)
    assert found["queries"] == OF_TRANSFORMERS["queries"]


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    "count", [pytest.param(2, marks=pytest.mark.slow), pytest.param(20, marks=pytest.mark.extended)]
)
def test_the_published_weights_find_what_transformers_does(count, public_data, cli):
    photos = sorted((public_data / "imagenet-200/val").glob("*/*"))[-20:][:count]
    cli("predict", "detection", "--load", PUBLISHED, *photos)
    ours = rows_of("predictions/detections.csv")
    stored = rows_of(public_data / "imagenet-200/transformers-detr-resnet-50.csv")
    stored = [row for row in stored if row["file"] in [photo.name for photo in photos]]
    assert len(ours) == len(stored) > 1
    for theirs in stored:
        assert any(
            (Path(row["file"]).name, row["class"]) == (theirs["file"], theirs["class"])
            and abs(float(row["score"]) - float(theirs["score"])) < 1e-3
            and all(abs(float(row[edge]) - float(theirs[edge])) < 1 for edge in EDGES)
            for row in ours
        ), theirs


@pytest.mark.slow
def test_the_published_weights_label_photos_and_score_1_on_their_own_labels(public_data, cli):
    photos = sorted((public_data / "imagenet-200/val").glob("*/*"))[-20:][:3]
    model = ["detection", "--load", PUBLISHED, "--set=model.image_shape=[256,400]"]
    assert "with --data" in cli("eval", *model, status=2).err
    cli("predict", *model, *photos, "--format=coco", "--out=labelled")
    scores = json.loads(cli("eval", *model, "--data=labelled", "--json").out)
    assert (scores["count"], scores["map"]) == (3, pytest.approx(1))
    assert "is a detr" in cli("run", "instances", "--load", PUBLISHED, status=2).err


@pytest.mark.parametrize(
    ("source", "wanted"),  # by transformers' get_size_with_aspect_ratio
    [
        ((375, 500), (800, 1066)),
        ((500, 333), (1201, 800)),
        ((168, 168), (800, 800)),
        ((100, 500), (267, 1333)),
    ],
)
def test_an_image_gets_the_published_size(source, wanted):
    assert ShortSide((800, 1333))(picture(0, source)).shape == (*wanted, 3)


def test_images_of_different_sizes_give_together_what_each_gives_alone(trained, cli):
    model = launcher.load(trained("detection/detr"))
    sizes = [(24, 32), (24, 32), (31, 19), (1, 9), (40, 41)]
    images = [picture(seed, size).reshape(*size, 3) for seed, size in enumerate(sizes)]
    together = model(images)
    plain = launcher.load(trained("detection/detr"), set=["trainer.fast_cpu_kernels=false"])
    for at, image in enumerate(images):
        assert_close({name: x[at, None] for name, x in together.items()}, plain(image[None]), 1e-4)

    layouts.coco(Path("data"), layouts.photos())
    config = tiny_config("detection/detr", trainer={"max_epochs": 1, "eval_batch_size": 1})
    (row,) = launcher.run("detection", config=config, data="data", dir="run")
    scores = launcher.evaluate("run", set=["trainer.eval_batch_size=4"])
    assert scores["f1_threshold"] == pytest.approx(row["validation_f1_threshold"])
    assert scores["map"] == pytest.approx(row["validation_map"])


@pytest.mark.extended
def test_the_published_weights_export_to_onnx_for_any_size(public_data, cli):
    cli("export", "detection", "--load", PUBLISHED, "--format=onnx", "--out=x.onnx")
    (photo,) = (public_data / "imagenet-200/val/n04590129").iterdir()
    images = np.asarray(Image.open(photo).resize((520, 480)))[None]
    wanted = launcher.load("detection", load=PUBLISHED)(images)
    found = onnxruntime.InferenceSession("x.onnx").run(list(wanted), {"image": images})
    assert wanted["count"][0] > 0
    assert_close({"boxes": found[0][:, :3]}, {"boxes": wanted["boxes"][:, :3]}, 1e-3)


def test_a_query_on_a_crowd_costs_nothing_and_a_plain_object_chooses_first(trained):
    detector = open_trained(str(trained("detection/detr")), Request()).model.detector
    classes, centred = detector.settings.num_labels, [[0.5, 0.5, 0.2, 0.2], [0.1, 0.1, 0.1, 0.1]]

    def losses():
        logits = tf.one_hot([[[0, 1]]], classes + 1) * 30
        network = Queries(logits, tf.constant([[centred]]), tf.constant([10.0] * 4))
        boxes, kinds = tf.constant([[[4.0, 4, 6, 6]] * 2]), tf.constant([[CROWD, PLAIN]])
        found = detector.losses(network, Truth(boxes, tf.constant([[0, 0]]), kinds, (), None))
        return [float(loss) for _, loss in found.values()]

    assert eagerly(losses) == pytest.approx([0, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["model.architecture=detr", "model.nms_iou=0.5"], "needs model.architecture pyramid"),
        (["model.detr.queries=5"], "model.detr needs model.architecture detr"),
        (["model.architecture=detr", "model.detr.heads=7"], "multiple of 4 and of the heads"),
        (["model.architecture=detr", "trainer.xla=true"], "trainer.xla cannot compile"),
    ],
)
def test_a_key_that_the_architecture_cannot_follow_is_refused(keys, message, cli):
    assert message in cli("run", "detection", *sets(*keys), status=2).err
