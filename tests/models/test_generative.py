"""The VAE, and the two experiments that build on a VQ-VAE."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit, logsumexp
from scipy.stats import norm

import launcher
from launcher.assembly.loading import configure
from launcher.assembly.request import Request
from launcher.distributed.devices import Devices
from launcher.inference.trained import open_trained
from launcher.models.base.capabilities import SampleOptions
from launcher.models.base.context import Context
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.embedding import triplet_loss
from launcher.models.pixelcnn import generate
from launcher.models.vae import VAE
from tests.support import (
    class_folders,
    picture,
    save_image,
    sets,
    stats,
    tiny_config,
    variables,
    write_config,
)


@pytest.mark.cases(slow=["sigmoid_ce-0"])
@pytest.mark.parametrize(("loss_func", "components"), [("sigmoid_ce", 0), ("mse", 3)])
def test_the_importance_estimate_meets_numerical_integration_and_the_elbo_bounds_it(
    loss_func, components
):
    images = np.random.default_rng(0).integers(0, 256, (16, 2, 2), np.uint8)
    np.savez("data.npz", x_train=images, x_val=images[:5])
    model = {
        "mode": "mlp",
        "latent_dim": 1,
        "num_hiddens": 4,
        "loss_func": loss_func,
        "noise_std": 0.5,
        "kl_weight": 0.1,
        "prior_components": components,
    }
    launcher.run(
        "vae",
        data="data.npz",
        dir="run",
        config={"model": model, "trainer": {"batch_size": 4, "max_epochs": 1}},
    )
    scores = launcher.evaluate("run", set=["model.importance_samples=4000"])
    trained, z = open_trained("run", Request()), np.linspace(-7, 7, 1401, dtype=np.float32)
    means = expit(
        trained.model.predictor(
            lambda z: {"x": trained.model.decode(z)}, trained.pretrained.weights
        )(z[:, None])["x"]
    )
    x = images[:5, None, ..., None] / 255
    log_px_z = (
        norm.logpdf(x, means, 0.5)
        if loss_func == "mse"
        else x * np.log(means) + (1 - x) * np.log(1 - means)
    )
    prior, weights = norm.pdf(z), trained.pretrained.weights
    if components:
        spreads = np.exp(weights["prior/log_variances"] / 2)
        prior = norm.pdf(z[:, None], weights["prior/means"], spreads).mean(1)
    exact = -logsumexp(log_px_z.sum((2, 3, 4)) + np.log(0.01 * prior), axis=1).mean()
    assert scores["neg_log_likelihood"] == pytest.approx(exact, abs=0.02)
    # The weight 0.1 plays no part.
    assert scores["neg_elbo"] == pytest.approx(scores["kl"] - scores["avg_logpx_z"])


def test_a_mixture_prior_is_the_one_that_kl_and_the_samples_use():
    keys = ["model.prior_components=2", "model.latent_dim=3"]
    config = configure(VAE, Request(tiny_config("vae"), set=keys).layers)
    model = VAE.with_context(config, Context())
    model.decode = lambda z: z[:, None, None]
    means, spreads = np.float32([[-1, 1]] * 3), np.float32([[0.1, 0.2]] * 3)
    weights = {"prior/means": means, "prior/log_variances": 2 * np.log(spreads)}
    draw = model.sampler(weights, SampleOptions())
    z = logit(np.concatenate([draw(block).images for block in range(20)]).reshape(-1, 3) / 255)
    parts = z[z[:, 0] < 0], z[z[:, 0] > 0]
    assert [len(part) / len(z) for part in parts] == pytest.approx([0.5, 0.5], abs=0.05)
    assert [(part.mean(), part.std()) for part in parts] == [
        pytest.approx(wanted, abs=0.02) for wanted in ((-1, 0.1), (1, 0.2))
    ]
    found = model.predictor(lambda z: {"log": model.log_prior(z)}, weights)(np.float32(z))["log"]
    wanted = logsumexp(norm.logpdf(z[..., None], means, spreads).sum(1), axis=1) - np.log(2)
    np.testing.assert_allclose(found - 1.5 * np.log(2 * np.pi), wanted, atol=1e-3)


def test_the_kl_weight_warms_up(trained):
    assert stats(trained("vae"), "kl_weight") == [0.8, 1]


@pytest.fixture
def pixelcnn(trained):
    opened = open_trained(str(trained("pixelcnn")), Request())
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(0.1, 0.4, array.shape).astype(np.float32)
        for name, array in opened.pretrained.weights.items()
    }
    weights["hidden/b"] += 9  # so that no ReLU hides a dependence
    weights["layer1/residual/b"] += 9
    return weights, opened.model.predictor(
        lambda *inputs: {"logits": opened.model.logits(*inputs)}, weights
    )


def test_each_logit_depends_on_every_earlier_code_in_reach_and_on_no_other(pixelcnn):
    grids = np.zeros((65, 8, 8), np.int32)
    grids[1:] += np.eye(64, dtype=np.int32).reshape(64, 8, 8)
    logits = pixelcnn[1](grids, np.zeros(65, np.int32))["logits"]
    depends = (logits[1:] != logits[0]).any(-1).reshape(8, 8, 8, 8)
    for y, x, row, column in itertools.product(range(8), repeat=4):
        if (y, x) >= (row, column):
            assert not depends[y, x, row, column]
        # Two layers, with the paper's blind spot inside.
        elif row - y <= 3 and abs(x - column) <= 2:
            assert depends[y, x, row, column], (y, x, row, column)


def test_fast_sampling_gives_the_logits_of_the_plain_way(pixelcnn):
    rng, seen, labels = (
        np.random.default_rng(1),
        np.zeros((3, 8, 8, 16)),
        np.array([0, 4, 6], np.int32),
    )

    def choose(logits, row, column):
        seen[:, row, column] = logits
        return rng.integers(0, 16, 3)

    codes = generate(pixelcnn[0], (8, 8), labels, choose)
    np.testing.assert_allclose(seen, pixelcnn[1](codes, labels)["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("hard", [False, True])
def test_triplet_losses_equal_brute_force(hard):
    vectors = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    labels = np.repeat([7, 2, 4, 0], 3).astype(np.int32)
    excess = {
        (a, p, n): max(
            np.linalg.norm(vectors[a] - vectors[p]) - np.linalg.norm(vectors[a] - vectors[n]) + 0.2,
            0,
        )
        for a, p, n in itertools.product(range(12), repeat=3)
        if a != p and labels[a] == labels[p] != labels[n]
    }
    hardest = [
        max(value for key, value in excess.items() if key[0] == anchor) for anchor in range(12)
    ]
    broken = [value for value in excess.values() if value > 0]
    found = Predictor(lambda *inputs: triplet_loss(*inputs, 3, 0.2, hard), {}, Devices(), Tower())(
        vectors, labels
    )
    assert found == pytest.approx(
        {
            "loss": np.mean(hardest if hard else broken),
            "pos_triplet_frac": len(broken) / len(excess),
        },
        rel=1e-5,
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pixelcnn", "embedding"])
def test_a_run_holds_its_vqvae_unchanged_and_outlives_it(name, trained, cli):
    shutil.copytree(trained("vqvae"), "runs/vqvae")
    command = [
        "run",
        name,
        "--config",
        write_config(tiny_config(name, trained, trainer={"vqvae_checkpoint_path": None})),
    ]
    cli(*command, *sets("trainer.max_epochs=1"))
    original = variables("runs/vqvae/min-validation_loss")
    shutil.rmtree("runs/vqvae")
    cli(*command)
    inner = {
        key.removeprefix("upstream/vqvae/"): value
        for key, value in variables(f"runs/{name}").items()
        if "upstream" in key
    }
    assert {"codebook", "codebook_use", "encoder/conv0/W"} <= set(inner)
    assert all(np.array_equal(value, original[key]) for key, value in inner.items())
    assert json.loads(cli("eval", f"runs/{name}", "--json").out)["count"] == 23
    if name == "embedding":
        cli("predict", f"runs/{name}", save_image("x.png"), "--out", "out")
        saved = np.load("out/embeddings.npz")
        assert (saved["files"].tolist(), np.linalg.norm(saved["embedding"])) == (
            ["x.png"],
            pytest.approx(1),
        )
    else:
        cli("sample", f"runs/{name}", "--count", 1)


def test_a_run_of_the_wrong_kind_or_shape_is_refused(trained, cli):
    assert (
        "is a vae run"
        in cli(
            "run", "pixelcnn", *sets(f"trainer.vqvae_checkpoint_path={trained('vae')}"), status=2
        ).err
    )
    command = [
        "run",
        "pixelcnn",
        *sets(f"trainer.vqvae_checkpoint_path={trained('vqvae')}/model-5"),
    ]
    assert "model.latent_shape" in cli(*command, *sets("model.latent_shape=[7, 7]"), status=2).err
    assert "[12, 12, 3]" in cli(*command, "--data", class_folders("data"), status=2).err
    assert not Path("runs").exists()


def test_classes_with_too_few_images_are_told_of_and_do_not_crash(trained, cli):
    for label, count in (("one", 1), ("two", 2), ("many", 9)):
        for number in range(count):
            save_image(f"data/{label}/{number}.png", picture(number, (32, 32)))
    config = tiny_config("embedding/triplet", trained, trainer={"images_per_item": 4})
    assert (
        "1 with only one are left out"
        in cli("run", "embedding", "--data", "data", "--config", write_config(config)).err
    )
