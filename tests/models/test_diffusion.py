"""The diffusion transformer: its solvers, what it learns, and its latents."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import launcher
from launcher.models import diffusion
from tests.support import ROOT, class_folders, sets, stats, tiny_config, variables, write_config

MEANS, WEIGHTS, SPREAD = np.array([[-2.0, 0], [1, 2], [2, -2]]), np.array([0.5, 0.2, 0.3]), 0.3


def exact_velocity(x, time):
    """E[data - noise | x], for the mixture."""
    variance, offsets = (time * SPREAD) ** 2 + (1 - time) ** 2, x[:, None] - time * MEANS
    shares = softmax(np.log(WEIGHTS) - np.square(offsets).sum(2) / (2 * variance), axis=1)
    each = MEANS + (time * SPREAD**2 - (1 - time)) / variance * offsets
    return (shares[..., None] * each).sum(1)


@pytest.mark.parametrize(("solver", "steps"), [("euler", 100), ("heun", 20)])
def test_the_sampler_recovers_a_mixture_of_gaussians(solver, steps):
    noise = np.random.default_rng(0).normal(size=(20_000, 2))
    x = diffusion.integrate(exact_velocity, noise, steps, solver)
    nearest = np.square(x[:, None] - MEANS).sum(2).argmin(1)
    np.testing.assert_allclose(np.bincount(nearest) / len(x), WEIGHTS, atol=0.01)
    np.testing.assert_allclose([x[nearest == k].mean(0) for k in range(3)], MEANS, atol=0.02)
    assert (x - MEANS[nearest]).std() == pytest.approx(SPREAD, rel=0.03)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("heun", 2)])
def test_a_solver_has_its_order(solver, order):
    errors = [diffusion.integrate(lambda x, t: x * t, 1, n, solver) - np.e**0.5 for n in (50, 100)]
    assert errors[0] / errors[1] == pytest.approx(2**order, rel=0.05)


@pytest.mark.slow
def test_a_trained_model_draws_the_modes_of_each_class_with_their_weights(cli):
    rng = np.random.default_rng(0)
    labels = np.arange(4000) % 2
    levels = np.where(labels, 128, rng.choice([40, 215], len(labels), p=[0.25, 0.75]))
    images = rng.normal(levels[:, None, None], 6, (len(labels), 2, 2)).astype(np.uint8)
    np.savez("data.npz", images=images, labels=labels)
    model = {"num_hiddens": 32, "num_layers": 1, "patch_size": 2, "learning_rate": 5e-3}
    trainer = {"batch_size": 256, "steps_per_epoch": 1500, "max_epochs": 1}
    config = {"model": model, "trainer": trainer, "dataset": {"prevent_leaks": False}}
    launcher.run("diffusion", config=config, data="data.npz", dir="run")

    def drawn(label, *flags):
        cli("sample", "run", "--class", label, "--count", 512, *flags, "--out", "x.npz")
        return np.load("x.npz")["images"].mean((1, 2, 3))

    two, one = drawn(0), drawn(1)
    assert (two > 128).mean() == pytest.approx(0.75, abs=0.07)
    found = [np.median(part) for part in (two[two < 128], one, two[two > 128])]
    assert found == pytest.approx([40, 128, 215], abs=4)
    assert (abs(drawn(1, "--guidance", 0) - 128) < 20).mean() == pytest.approx(0.5, abs=0.08)
    assert drawn(0, "--steps", 1, "--solver", "euler").std() < two.std() / 2


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["simple", "replicated", "parameter-server"])
@pytest.mark.parametrize("name", ["diffusion", "diffusion/latent"])
def test_a_run_resumes_bit_for_bit_under_each_trainer(name, trainer, trained, resumes_exactly):
    keys = {"cpu_towers": 1 if trainer == "simple" else 2, "num_examples_to_generate": 0}
    config = tiny_config(name, trained, trainer=keys | {"max_epochs": 1})
    resumes_exactly("diffusion", 3, config=config, trainer=trainer)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"recompute": True}, {"type": "parameter-server"}])
def test_a_model_large_enough_for_compiled_and_concurrent_ops_resumes(keys, resumes_exactly):
    trainer = {"max_epochs": 1, "steps_per_epoch": 8, "num_threads": 2} | keys
    config = {
        "model": {"num_layers": 2, "image_shape": [28, 28, 1]},
        "trainer": trainer | {"num_examples_to_generate": 0},
    }
    resumes_exactly("diffusion", 3, config=config)


@pytest.mark.slow
def test_latents_of_each_step_train_as_those_computed_ahead(trained, monkeypatch):
    ahead = trained("diffusion/latent")
    monkeypatch.setattr(diffusion, "_MOST_KEPT_BYTES", 0)
    launcher.run("diffusion", config=tiny_config("diffusion/latent", trained), dir="run")
    for name in ("loss", "validation_loss"):
        assert stats("run", name) == pytest.approx(stats(ahead, name), rel=1e-4)
    assert set(variables("run")) == set(variables(ahead))


@pytest.mark.slow
def test_the_latents_scale_is_measured_once_and_stays_with_the_weights(trained, cli, monkeypatch):
    run = shutil.copytree(trained("diffusion/latent"), Path("run"))
    stored = json.loads((run / "config.json").read_text())["model"]
    assert len(stored["latent_mean"]) == 4
    assert stored["latent_std"] != [1]
    monkeypatch.setattr(diffusion.Diffusion, "_measured_scale", None)
    other = ["--data", class_folders("other", ["coffee"]), "--json"]
    given = sets(*(f"model.{key}={stored[key]}" for key in ("latent_mean", "latent_std")))
    assert cli("eval", run, *other).out == cli("eval", run, *other, *given).out
    config = write_config(tiny_config("diffusion/latent", trained, trainer={"max_epochs": 3}))
    cli("run", "diffusion", "--config", config, "--dir", run)
    assert json.loads((run / "config.json").read_text())["model"] == stored


@pytest.mark.parametrize(
    ("key", "words"),
    [("model.latent_std=[2]", "is for latents"), ("model.num_heads=3", "should divide")],
)
def test_keys_that_do_not_fit_are_refused(key, words, cli):
    assert words in cli("run", "diffusion", *sets(key), status=2).err


@pytest.mark.slow
def test_weights_keep_to_the_autoencoder_that_they_were_trained_on(trained, cli):
    run, key = trained("diffusion/latent"), "trainer.vqvae_checkpoint_path"
    other = sets(f"{key}={ROOT}/tests/models/from_pytorch/kl")
    for given in ([], other):
        error = cli("run", "diffusion", "--load", run, *given, status=2).err
        assert f"an autoencoder that {key} does not name" in error
    assert f"{key} names other weights" in cli("sample", run, *other, status=2).err
    shutil.copytree(trained("vqvae"), "moved")
    cli("sample", run, "--count", 1, *sets(f"{key}=moved"))
    assert "Use sample" in cli("eval", trained("diffusion"), "--sheet", "x.png", status=2).err


@pytest.mark.slow
def test_a_small_set_gets_enough_steps_by_default(cli, stop_after):
    keys = sets("model.num_hiddens=8", "model.num_layers=1")
    stop_after(2)
    cli("run", "diffusion", "--data", class_folders("data"), "--dir", "run", *keys, status=143)
    assert json.loads(Path("run/config.json").read_text())["trainer"]["steps_per_epoch"] == 500
