"""timm's weights give timm's results."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import launcher
from launcher.assembly.request import Request
from launcher.core.errors import InputError
from launcher.inference.trained import open_trained
from launcher.models.backbones.published import EXAMPLES, check_architecture
from tests.support import ROOT, assert_same_predictions, save_image, sets, some_photos

PUBLISHED = {
    "mobilenetv3_small_100": "lamb_in1k",
    "efficientnet_b0": "ra_in1k",
    "convnext_tiny": "fb_in1k",
    "vit_small_patch16_224": "augreg_in21k_ft_in1k",
}
# A side after @ is not the published one.
VARIANTS = """
mobilenetv2_035 mobilenetv2_050 mobilenetv2_075 mobilenetv2_100 mobilenetv2_140
mobilenetv3_small_075 mobilenetv3_large_075 mobilenetv3_large_100@97 mobilenetv3_small_100:headless
tf_mobilenetv3_small_100 tf_mobilenetv3_large_075
efficientnet_b1 efficientnet_b2 efficientnet_b3@100 efficientnet_b4@96 efficientnet_b5@96
efficientnet_b0:headless tf_efficientnet_b1 tf_efficientnet_b6@96 tf_efficientnet_b7@100
tf_efficientnetv2_b0 tf_efficientnetv2_b1 tf_efficientnetv2_b2 tf_efficientnetv2_b3
efficientnetv2_s@128 tf_efficientnetv2_s@100 tf_efficientnetv2_m@96 tf_efficientnetv2_l@96
convnext_tiny:headless convnext_small@96 convnext_base@96 convnext_large@64 convnext_xlarge@64
vit_tiny_patch16_384 vit_small_patch32_224 vit_tiny_patch16_224@96 vit_tiny_patch16_224@320
vit_base_patch8_224@64 vit_large_patch32_224 deit_tiny_patch16_224 deit_tiny_distilled_patch16_224
deit3_small_patch16_224 deit3_medium_patch16_224
vit_small_patch14_dinov2@224:headless vit_small_patch14_reg4_dinov2@224:headless
resnet18d@100 resnet50d seresnet152d@96 resnext50d_32x4d wide_resnet50_2 resnext101_32x8d@96
"""


@pytest.mark.slow
@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.extended)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_weights_give_timms_stored_predictions(name, count, public_data):
    load, data = f"hf:timm/{name}.{PUBLISHED[name]}", some_photos(public_data, count)
    launcher.evaluate("classifier", load=load, data=data, predictions="rows.csv")
    assert_same_predictions("rows.csv", public_data / f"imagenet-200/timm-{name}.csv", count)


@pytest.mark.extended
@pytest.mark.parametrize("case", VARIANTS.split())
def test_random_weights_give_timms_forward_pass(case):
    if not (python := os.environ.get("LAUNCHER_TIMM_PYTHON")):
        pytest.skip("LAUNCHER_TIMM_PYTHON is not set")
    subprocess.run([python, "-P", ROOT / "tests/harness/timm_oracle.py", ".", case], check=True)
    images, expected = np.load(f"{case}/expected.npz").values()
    shape = f"model.image_shape={list(images.shape[1:])}"
    trained = open_trained("classifier", Request(load=f"./{case}", set=[shape]))
    model, weights = trained.model, trained.pretrained.weights
    network = model.predictor(model.serve, weights)
    outputs = network(images)["features" if "headless" in case else "logits"]
    tolerance = 1e-3 * np.abs(expected[0] - expected[1]).max()
    np.testing.assert_allclose(outputs, expected, atol=tolerance)
    assert network.used == set(weights)
    Path(case, "model.safetensors").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("experiment", ["segmentation", "hovernet", "detection"])
def test_a_mobilenet_of_timm_is_the_backbone_of_every_task(experiment, cli):
    load = "--load=hf:timm/mobilenetv3_small_100.lamb_in1k"
    keys = ["trainer.steps_per_epoch=1", "trainer.max_epochs=1", "trainer.batch_size=2"]
    keys += ["model.image_shape=[32,32]", "model.max_stride=8", "dataset.limit_val=2"]
    cli("run", experiment, load, "--dir=run", *sets(*keys))
    model = json.loads(Path("run/config.json").read_text())["model"]
    assert (model["encoder"], model["padding"]) == ("mobilenet_v3_small", "even")
    assert model["batch_norm_epsilon"] == 1e-5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "convnextv2_tiny"}, "hf:timm/convnext_tiny.fb_in1k"),
        ({"architecture": "mobilenetv4_conv_small"}, "hf:timm/mobilenetv3_small_100"),
        ({"architecture": "efficientnet_lite0"}, "hf:timm/efficientnet_b0"),
        ({"architecture": "resnet26d"}, "hf:timm/resnet50d"),
        ({"architecture": "vit_base_patch16_clip_224"}, "hf:timm/vit_small_patch16_224"),
        ({"architecture": "vit_base_patch16_224", "global_pool": "avg"}, "with global_pool avg"),
        ({"architecture": "resnet50", "model_args": {"act_layer": "silu"}}, "with act_layer silu"),
        ({"model_type": "swin"}, "is a swin"),
    ],
)
def test_another_architecture_is_refused_with_the_nearest_that_loads(config, message):
    with pytest.raises(InputError, match=message):
        check_architecture("weights", config)


def test_another_architecture_is_refused_before_its_weights_are_fetched(cli, monkeypatch):
    """The cache has only config.json, and the Hub is off."""
    cached = Path("hub/models--timm--swin").resolve()
    (cached / "snapshots/abc").mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    (cached / "snapshots/abc/config.json").write_text('{"architecture": "swin_tiny"}')
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    error = cli("predict", "classifier", "--load=hf:timm/swin", save_image("a.png"), status=2).err
    assert "is a swin_tiny, which is not supported" in error
    assert "Downloading" not in error


@pytest.mark.slow
def test_weights_that_are_not_those_of_their_config_are_refused(cli):
    Path("net").mkdir()
    Path("net/config.json").write_text('{"architecture": "mobilenetv3_small_100"}')
    stem = {"conv_stem.weight": np.zeros((32, 3, 3, 3), np.float32)}
    safetensors.numpy.save_file(stem, "net/model.safetensors")
    error = cli("predict", "classifier", "--load=net", save_image("a.png"), status=2).err
    assert "its weights are not those of one" in error


def test_list_shows_weights_whose_architectures_load(cli):
    listed = cli("list", "--weights").out
    for example in EXAMPLES:
        assert f"hf:{example.name}" in listed
        if example.name.startswith("timm/"):
            check_architecture("", {"architecture": example.name[5:].partition(".")[0]})
