"""diffusers' autoencoders, LPIPS and FID's Inception, against what PyTorch computes."""

import json
import os
import pickle
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image
from skimage import data as photographs

import launcher
from launcher.assembly.loading import freeze, load_dependencies
from launcher.assembly.request import Request
from launcher.callbacks.metrics.distributions import precision_and_recall
from launcher.dataflows.formats.state_dict import read_state_dict
from launcher.distributed.devices import Devices
from launcher.inference.trained import open_trained
from tests.support import ROOT, class_folders, sets, stats, tiny_config, variables, write_config

SAVED = Path(__file__).with_name("from_pytorch")
SD = "hf:stabilityai/sd-vae-ft-mse"


def oracle(case, side):
    if not (python := os.environ.get("LAUNCHER_TIMM_PYTHON")):
        pytest.skip("LAUNCHER_TIMM_PYTHON is not set")
    names = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field")
    photos = [Image.fromarray(getattr(photographs, name)()).resize((side, side)) for name in names]
    np.save("photos.npy", np.stack(photos))
    script = ROOT / "tests/harness/generative_oracle.py"
    subprocess.run([python, "-P", script, case, ".", "photos.npy"], check=True)
    return np.load("expected.npz")


def network_for(key, role):
    model = open_trained("vqvae", Request(load=str(SAVED / "vq"))).model
    config = model.config.replace(model=model.settings.replace(**key))
    return freeze(load_dependencies(type(model), config, {}), Devices())[role]


def assert_same_autoencoder(source, expected, tolerance):
    trained = open_trained("vqvae", Request(load=source))
    model, weights = trained.model, trained.pretrained.weights
    network = model.predictor(lambda x: model.serve(x) | {"latents": model.latents(x)}, weights)
    found = network(expected["images"])
    assert set(found) == set(expected) - {"images"}
    for name, array in found.items():
        np.testing.assert_allclose(array, expected[name], atol=tolerance, rtol=0)
    assert network.used == set(weights)


@pytest.mark.parametrize("case", ["vq", "kl"])
def test_an_autoencoder_with_random_weights_gives_diffusers_outputs(case):
    assert_same_autoencoder(str(SAVED / case), np.load(SAVED / case / "expected.npz"), 1e-5)


@pytest.mark.extended
def test_stable_diffusions_autoencoder_gives_diffusers_outputs():
    assert_same_autoencoder(SD, oracle("sd", 256), 1e-3)


@pytest.mark.extended
def test_lpips_is_the_packages():
    expected, network = oracle("lpips", 100), network_for({"lpips": True}, "lpips")
    images = np.float32(expected["images"] / 255)
    distance = network.predictor(lambda *pair: {"lpips": network.model.distance(*pair)})
    found = distance(images, np.roll(images, -1, 0))["lpips"]
    np.testing.assert_allclose(found, expected["lpips"], atol=1e-5, rtol=0)


@pytest.mark.extended
def test_lpips_is_the_perceptual_loss_and_a_metric(resumes_exactly):
    keys = {"perceptual_weight": 1, "lpips": True, "image_shape": [16, 16]}
    resumes_exactly("vqvae", 3, config=tiny_config("vqvae", model=keys))
    assert stats("run", "validation_lpips") == pytest.approx(
        stats("run", "validation_perceptual"), rel=0.05
    )


@pytest.mark.extended
def test_inception_precision_and_recall_are_torch_fidelitys(trained):
    expected, file = oracle("inception", 100), Path("inception.pth")
    network = network_for({"fid_backbone": file}, "fid_backbone")
    found = network.predictor(lambda x: {"features": network.model.features(x)})(expected["images"])
    np.testing.assert_allclose(found["features"], expected["features"], atol=1e-3, rtol=0)
    scores = precision_and_recall(expected["real"], expected["generated"])
    assert scores == pytest.approx(expected["scores"])
    scores = launcher.evaluate(trained("vqvae"), set=[f"model.fid_backbone={file}"])
    assert {"fid", "kid", "precision_inception", "recall_inception"} <= set(scores)


@pytest.mark.parametrize("name", ["zip", "stream"])
def test_a_state_dict_is_read_in_both_formats(name):
    found, expected = (
        read_state_dict(SAVED / f"pth/{name}.pth"),
        np.load(SAVED / "pth/expected.npz"),
    )
    assert set(found) == set(expected) - {"images"}
    for key, array in found.items():
        np.testing.assert_array_equal(array, expected[key], strict=True)


@given(strategies.integers(0, 10**6), strategies.integers(0, 255), strategies.booleans())
def test_a_damaged_state_dict_gives_arrays_or_one_error(place, byte, is_cut):
    content = bytearray((SAVED / "pth/stream.pth").read_bytes())
    content[place % len(content)] = byte
    Path("x.pth").write_bytes(content[: place % len(content)] if is_cut else content)
    try:
        found = read_state_dict(Path("x.pth"))
    except launcher.InputError as error:
        found = {}
        assert "x.pth: cannot be read" in str(error)
    assert all(isinstance(array, np.ndarray) for array in found.values())


def test_a_pickle_is_never_run(trained, cli):
    class Makes:
        def __reduce__(self):
            return os.mkdir, ("made",)

    with zipfile.ZipFile("x.pth", "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps(Makes(), 2))
    error = cli("eval", trained("vqvae"), *sets("model.fid_backbone=x.pth"), status=2).err
    assert "asks to call posix mkdir" in error
    assert not Path("made").exists()
    other = sets(f"model.fid_backbone={SAVED / 'pth/zip.pth'}")
    assert "not FID's Inception" in cli("eval", trained("vqvae"), *other, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), [("transformer", "vq"), ("diffusion", "kl")])
def test_a_published_tokenizer_takes_the_datas_size_and_stays_in_the_run(name, case, trained, cli):
    shutil.copytree(SAVED / case, "tokenizer")
    config = tiny_config(name, trained, trainer={"vqvae_checkpoint_path": "tokenizer"})
    command = ["run", name, "--config", write_config(config), "--data", class_folders("data")]
    cli(*command, "--dir", "run", *sets("trainer.max_epochs=1"))
    shutil.rmtree("tokenizer")
    cli(*command, "--dir", "run")
    cli("sample", "run", "--count", 3, "--out", "samples.npz")
    assert np.load("samples.npz")["images"].shape == (3, 12, 12, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "middle"), [("vq", "codes"), ("kl", "latents")])
def test_a_published_tokenizer_is_evaluated_and_fine_tuned(case, middle, cli):
    given = ["--load", SAVED / case, "--data", class_folders("data")]
    before = json.loads(cli("eval", "vqvae", *given, "--json").out)
    keys = sets("trainer.batch_size=4", "trainer.max_epochs=3", "model.learning_rate=1e-3")
    cli("run", "vqvae", *given, *keys, "--dir", "run")
    assert 0.3 * before["mse"] < stats("run", "validation_mse")[-1] < before["mse"]
    assert variables("run")["decoder/conv_out/W"].shape == (3, 3, 4, 3)
    cli("predict", "run", "data/val", "--out", "out")
    assert np.load("out/codes.npz")[middle].shape[:3] == (12, 8, 8)


def test_a_tokenizer_that_does_not_fit_is_refused(cli):
    def error(name, source):
        return cli("run", name, *sets(f"trainer.vqvae_checkpoint_path={source}"), status=2).err

    assert "has latents and no codes" in error("pixelcnn", SAVED / "kl")
    config = json.loads((shutil.copytree(SAVED / "vq", Path("vq")) / "config.json").read_text())
    for change, words in (
        ({"norm_type": "spatial"}, "has norm_type spatial"),
        ({"_class_name": "UNet2DModel"}, "is no AutoencoderKL or VQModel"),
        ({"block_out_channels": None}, "do not fit its config.json"),
    ):
        write_config(config | change, "vq/config.json")
        assert words in error("diffusion", "vq")
    assert not Path("runs").exists()
