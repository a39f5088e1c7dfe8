"""--tta: the mean over flips, beside that of the plain model on images that NumPy flips."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import launcher
from launcher.assembly.request import Request
from launcher.inference.serving import LoadedModel
from launcher.inference.trained import open_trained
from launcher.models.layers.flips import detections_over_flips
from tests.support import eagerly, picture, save_image


def averaged(run, *keys):
    return LoadedModel(open_trained(str(run), Request(set=keys, tta=True)))


def images_for(model):
    return picture(0, [side or 20 for side in model.inputs["image"][1][1:3]])[None]


def test_classes_get_the_mean_of_the_logits(trained, cli):
    run = trained("resnet")
    plain = launcher.load(run)
    images = images_for(plain)
    views = plain(np.concatenate([images, images[:, :, ::-1]]))["logits"]
    assert abs(views[0] - views[1]).max() > 1e-4
    assert averaged(run)(images)["logits"][0] == pytest.approx(views.mean(0), abs=1e-5)
    losses = [json.loads(cli("eval", run, "--json", *more).out)["loss"] for more in ([], ["--tta"])]
    assert losses[0] != losses[1]


@pytest.mark.slow
def test_masks_are_flipped_back_and_offsets_change_their_sign(trained):
    plain = launcher.load(trained("hovernet"))
    images, views = images_for(plain), []
    for axes, signs in {(): [1, 1], (2,): [-1, 1], (1,): [1, -1], (1, 2): [-1, -1]}.items():
        views.append(np.flip(plain(np.flip(images, axes))["offsets"], axes) * signs)
    found = averaged(trained("hovernet"))(images)["offsets"]
    np.testing.assert_allclose(found, np.mean(views, 0), atol=1e-5)

    model = averaged(trained("segmentation"))
    ours, mirrored = (model(x)["probabilities"] for x in (images, images[:, :, ::-1]))
    np.testing.assert_allclose(ours, mirrored[:, :, ::-1], atol=1e-5)


def test_two_views_of_an_object_are_one_detection():
    """The image is 100 wide. Only the mirror sees the second object, and at the first's place."""
    outputs = {
        "boxes": [[[10, 0, 30, 20], [0] * 4], [[66, 0, 86, 20], [70, 0, 90, 20]]],
        "scores": [[0.6, 0], [0.2, 0.5]],
        "masks": [[[[1, 0]], [[0, 0]]], [[[1, 1]], [[0, 1]]]],
        "keypoints": [
            [[[10, 4, 1], [30, 8, 1]], [[0] * 3] * 2],
            [[[66, 4, 1], [86, 0, 0]], [[70, 0, 1], [90, 0, 1]]],
        ],
    }

    def network(_):
        floats = {name: tf.constant(x, tf.float32) for name, x in outputs.items()}
        return floats | {"classes": tf.constant([[0, -1], [0, 1]])}

    found = eagerly(
        lambda: detections_over_flips(network, tf.zeros([1, 20, 100, 3]), [(2,)], [1, 0])
    )
    wanted = {
        "classes": [0, 1],
        "scores": [0.4, 0.25],
        "boxes": [[11, 0, 31, 20], [10, 0, 30, 20]],
        "masks": [[[1, 0.25]], [[1, 0]]],
        "keypoints": [[[11, 3, 0.75], [31, 7, 1]], [[10, 0, 1], [30, 0, 1]]],
    }
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name].numpy()[0], values, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["instances", "pose", "detection/detr"])
@pytest.mark.cases(slow=["instances"], extended=["pose", "detection/detr"])
def test_detectors_evaluate_and_predict_over_flips(name, trained, cli):
    assert json.loads(cli("eval", trained(name), "--tta", "--json").out)["count"] == 23
    results = []
    for more in ([], ["--tta"]):
        cli("predict", trained(name), save_image("photo.png", picture(0, (30, 40))), *more)
        results.append(json.loads(Path("predictions/coco-results.json").read_text()))
        shutil.rmtree("predictions")
    assert results[0] != results[1] and results[0][0].keys() == results[1][0].keys()


def test_a_model_that_knows_no_flips_is_refused(trained, cli):
    assert "not for VQVAE" in cli("eval", trained("vqvae"), "--tta", status=2).err
    flags = ["--tta", "--set=dataset.flip=false"]
    assert "trained without flips" in cli("eval", trained("resnet"), *flags, status=2).err
