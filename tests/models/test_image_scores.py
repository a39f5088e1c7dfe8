"""psnr, ssim, fid and kid, against scikit-image and plain NumPy and SciPy."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist
from skimage import data as photographs
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import launcher
from launcher.callbacks.metrics import distributions
from launcher.checkpoint import migrations
from launcher.distributed.devices import Devices
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.layers.image_losses import psnr, ssim
from tests.support import save_image, sets, stats, tiny_config, write_config

IMAGES = (
    photographs.astronaut()[:192, :224]
    .reshape(6, 32, 7, 32, 3)
    .swapaxes(1, 2)
    .reshape(-1, 32, 32, 3)
)


def of_scikit_image(images, made, **options):
    pairs = list(zip(np.float64(images), np.float64(made)))
    return {
        "psnr": [peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs],
        "ssim": [
            structural_similarity(*pair, data_range=1, channel_axis=2, **options) for pair in pairs
        ],
    }


def plain_distances(x, y):
    x, y = np.float64(x), np.float64(y)
    a, b = np.cov(x.T), np.cov(y.T)
    fid = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    xx, yy, xy = ((p @ q.T / x.shape[1] + 1) ** 3 for p, q in ((x, x), (y, y), (x, y)))
    apart = ~np.eye(len(x), dtype=bool)
    return {"fid": fid, "kid": xx[apart].mean() + yy[apart].mean() - 2 * xy.mean()}


def plain_coverage(real, generated):
    return [
        (cdist(points, centres) <= np.sort(cdist(centres, centres))[:, 3]).any(1).mean()
        for points, centres in ((generated, real), (real, generated))
    ]


def test_precision_and_recall_are_those_of_their_definition():
    real, generated = np.random.default_rng(0).normal(size=(2, 1500, 4))
    found = distributions.precision_and_recall(real, generated / 2)
    assert found == pytest.approx(plain_coverage(real, generated / 2))
    assert found[0] > 0.95 > 0.7 > found[1]  # The samples are typical, and lack variety.


def test_the_real_images_features_are_computed_once(trained, monkeypatch):
    monkeypatch.setenv("LAUNCHER_CACHE", "cache")
    run, keys = trained("vae"), [f"model.fid_backbone={trained('resnet')}"]
    keys.append("trainer.eval_batch_size=64")
    first = launcher.evaluate(run, set=keys)["fd_resnet8"]
    assert launcher.evaluate(run, set=keys)["fd_resnet8"] == first
    (file,) = Path("cache/features").iterdir()
    np.savez(file, features=np.load(file)["features"] + 1)
    assert launcher.evaluate(run, set=keys)["fd_resnet8"] != first
    launcher.evaluate(run, set=[*keys, "model.fid_side=16"])
    assert len(list(Path("cache/features").iterdir())) == 2


@pytest.mark.parametrize(("side", "window"), [(32, 7), (7, 7), (4, 3)])
@pytest.mark.parametrize("noise", [0.002, 0.2])
def test_each_images_psnr_and_ssim_are_scikit_images(side, window, noise):
    images = np.float32(IMAGES[:, :side, :side] / 255)
    images[0] = 1
    made = np.float32(np.random.default_rng(0).normal(images, noise).clip(0, 1))
    network = Predictor(lambda *x: {"psnr": psnr(*x), "ssim": ssim(*x)}, {}, Devices(), Tower())
    found = network(images, made)
    for name, wanted in of_scikit_image(images, made, win_size=window).items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-4, rtol=0)
    assert [found[0] for found in network(images, images).values()] == pytest.approx([100, 1])


@pytest.mark.parametrize("count", [5, 1500])
def test_fid_and_kid_are_those_of_their_definitions(count):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(count, 12)) @ rng.normal(size=(12, 12)), rng.normal(1, 2, (count, 12))
    found = {
        "fid": distributions.frechet_distance(x, y),
        "kid": distributions.kernel_distance(x, y),
    }
    assert found == pytest.approx(plain_distances(x, y), rel=1e-6)


def test_kid_of_a_large_set_is_the_mean_of_its_blocks(monkeypatch):
    monkeypatch.setattr(distributions, "_KID_BLOCK", 20)
    x, y = np.random.default_rng(0).normal(size=(2, 31, 3))
    each = [plain_distances(x[first::2], y[first::2])["kid"] for first in (0, 1)]
    assert distributions.kernel_distance(x, y) == pytest.approx(np.mean(each))


@pytest.mark.cases(slow=["vqvae"])
@pytest.mark.cases(extended=["transformer", "diffusion"])
@pytest.mark.parametrize("name", ["vqvae", "vae", "transformer", "diffusion"])
def test_eval_gives_those_figures_at_any_batch_size_and_number_of_towers(name, trained, cli):
    run, backbone = trained(name), trained("resnet")
    for number, image in enumerate(IMAGES):
        save_image(f"real/coffee/{number:02d}.png", image)
    wanted = {"count": len(IMAGES)}
    if name in ("vqvae", "vae"):
        made = launcher.load(run)(IMAGES)["reconstruction"]
        wanted |= {
            key: np.mean(values) for key, values in of_scikit_image(IMAGES / 255, made).items()
        }
    if name == "vqvae":
        cli("predict", run, "real", "--out", "made")
        wanted["codes_used"] = len(np.unique(np.load("made/codes.npz")["codes"]))
    else:
        cli("sample", run, "--count", len(IMAGES), "--out", "made")
    for folder in ("real", "made"):
        cli("predict", backbone, folder, "--features", "--out", f"{folder}-features")
    features = [np.load(f"{kind}-features/features.npz")["features"] for kind in ("real", "made")]
    wanted |= dict(zip(("fd_resnet8", "kd_resnet8"), plain_distances(*features).values()))
    wanted |= dict(zip(("precision_resnet8", "recall_resnet8"), plain_coverage(*features)))

    for batch, towers in ((5, 3), (64, 1)):
        keys = [
            f"model.fid_backbone={backbone}",
            f"trainer.eval_batch_size={batch}",
            f"trainer.cpu_towers={towers}",
        ]
        found = json.loads(cli("eval", run, "--data", "real", "--json", *sets(*keys)).out)
        assert "fid" not in found
        assert found["fid_features"] == f"{backbone} at 8x8"
        assert {key: found[key] for key in wanted} == pytest.approx(wanted, abs=1e-5, rel=1e-5)


def test_a_run_with_fid_names_its_backbone_and_keeps_the_best_if_adversarial(trained, cli):
    model = {"fid_backbone": str(trained("resnet")), "fid_side": 16, "perceptual_weight": 0}
    config = tiny_config("vqvae/adversarial", trained, model=model, trainer={"max_epochs": 1})
    named = f"{trained('resnet')} at 16x16"
    assert named in cli("run", "vqvae", "--config", write_config(config), "--dir", "run").err
    assert Path("run/min-validation_fd_resnet8.index").exists()
    lines = dict(line.split(maxsplit=1) for line in cli("eval", "run").out.splitlines())
    assert lines["fid_features"] == named
    own = stats("run", "validation_fd_resnet8")[0]
    assert float(lines["fd_resnet8"]) == pytest.approx(own, rel=1e-5)
    wrong = sets(f"model.fid_backbone={trained('vae')}")
    assert "model.fid_backbone: " in cli("eval", "run", *wrong, status=2).err


@pytest.mark.parametrize("is_used", [True, False])
def test_a_run_of_0_2_0_keeps_the_resnet_of_its_loss_and_its_scores(is_used):
    resnet = "hf:timm/resnet18.a1_in1k"
    model = {"fid": is_used, "fid_backbone": None}
    model |= {"perceptual_weight": float(is_used), "perceptual_backbone": resnet}
    stored = {"dataset": {"train_val_split": 0.9, "reader_version": 2}, "model": model}
    kept = dict.fromkeys(("fid_backbone", "perceptual_backbone"), resnet if is_used else None)
    for upgrade in (migrations.upgrade_config, migrations.upgrade_config_file):
        assert upgrade(stored)["model"] == model | kept
