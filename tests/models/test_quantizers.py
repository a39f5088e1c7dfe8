"""The quantisers of the VQ-VAE, and its perceptual and adversarial losses."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import launcher
from launcher.assembly.request import Request
from launcher.distributed.devices import Devices
from launcher.inference.trained import open_trained
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.layers.image_losses import _discriminator, adversarial_losses
from launcher.models.quantizers import (
    FiniteScalarQuantizer,
    NormalisedQuantizer,
    ResidualQuantizer,
    levels_for,
)
from launcher.models.vqvae import VQVAESettings
from tests.support import picture, sets, stats, tiny_config, variables, write_config

RNG = np.random.default_rng(0)
ONE_STEP = {"max_epochs": 1, "steps_per_epoch": 1}


def quantized(kind, z, weights=None, **keys):
    """Also checks that the codes decode to the vectors, and that the gradient reaches z."""

    def build(z):
        vectors, codes, loss = kind(VQVAESettings(**keys)).quantize(z, 0.5)
        again = kind(VQVAESettings(**keys)).vectors(codes)
        gradient = tf.gradients(vectors * tf.range(1.0, z.shape[3] + 1), z)[0]
        return {
            "vectors": vectors,
            "codes": codes,
            "loss": loss,
            "again": again,
            "gradient": gradient,
        }

    weights = {name: np.float32(array) for name, array in (weights or {}).items()}
    found = Predictor(build, weights, Devices(), Tower())(np.float32(z))
    np.testing.assert_allclose(found["again"], found["vectors"], atol=1e-6)
    assert np.abs(found["gradient"]).mean() > 0.01
    return found


def test_fsq_reaches_every_code_and_no_other():
    z = np.array(list(itertools.product(np.linspace(-4, 4, 41), repeat=3)))[None, None]
    identity = {"gamma": 1, "beta": 0, "mean/EMA": 0, "variance/EMA": 1}
    weights = {f"fsq/bn/{name}": [value] * 3 for name, value in identity.items()}
    found = quantized(FiniteScalarQuantizer, z, weights, levels=(8, 5, 2))
    assert np.unique(found["codes"]).tolist() == list(range(80))
    values = [np.unique(found["vectors"][..., at].round(5)).tolist() for at in range(3)]
    assert values == [list(np.arange(-4, 4) / 4), [-1, -0.5, 0, 0.5, 1], [-1, 0]]
    assert (found["vectors"][..., 2] == np.where(z[..., 2] > 0, 0, -1))[z[..., 2] != 0].all()
    table = FiniteScalarQuantizer(VQVAESettings(levels=(8, 5, 2))).code_vectors({})
    np.testing.assert_allclose(table[found["codes"]], found["vectors"], atol=1e-6)
    assert [levels_for(count) for count in (2, 16, 512, 4096)] == [[2], [4, 4], [8] * 3, [8] * 4]


def test_normalised_codes_are_those_of_the_greatest_cosine():
    z, table = RNG.normal(size=(2, 3, 4, 5)), RNG.normal(size=(9, 5)) * RNG.uniform(1, 9, (9, 1))
    weights = {"codebook": table, "codebook_use": np.zeros(9)}
    found = quantized(NormalisedQuantizer, z, weights, num_embeddings=9, code_dim=5)
    z, table = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (z, table))
    codes = (z @ table.T).argmax(3)
    assert (found["codes"] == codes).all()
    np.testing.assert_allclose(found["vectors"], table[codes], atol=1e-6)
    np.testing.assert_allclose(
        found["loss"], 0.5 * np.square(z - table[codes]).mean((1, 2, 3)), 1e-5
    )


def test_each_residual_stage_quantises_what_the_earlier_ones_left():
    z, tables = RNG.normal(size=(2, 3, 4, 5)), RNG.normal(size=(3, 9, 5))
    weights = {f"stage{at}/codebook": table for at, table in enumerate(tables)}
    weights |= {f"{name}_use": np.zeros(9) for name in weights}
    found = quantized(
        ResidualQuantizer, z, weights, num_embeddings=9, embedding_dim=5, num_stages=3
    )
    left = z
    for stage, table in enumerate(tables):
        codes = np.square(left[..., None, :] - table).sum(4).argmin(3)
        assert (found["codes"][:, :, stage::3] == codes + 9 * stage).all()
        left = left - table[codes]
    np.testing.assert_allclose(found["vectors"], z - left, atol=1e-5)


@pytest.mark.slow
@pytest.mark.cases(extended=["fsq-pixelcnn-grid0", "normalised-embedding-grid1"])
@pytest.mark.parametrize(
    ("name", "prior", "grid"),
    [
        ("fsq", "pixelcnn", (4, 3)),
        ("normalised", "embedding", (2, 2)),
        ("residual", "transformer", (14, 20)),
    ],
)
def test_each_quantiser_resumes_exactly_at_any_image_size_and_carries_a_prior(
    name, prior, grid, resumes_exactly, trained
):
    config = tiny_config(
        f"vqvae/{name}",
        model={"image_shape": [27, 20]},
        trainer={"cpu_towers": 2, "max_epochs": 1, "num_examples_to_generate": 0},
    )
    resumes_exactly("vqvae", 3, config=config)
    found = launcher.load("run")(picture(size=(27, 20))[None])
    assert (found["codes"].shape, found["reconstruction"].shape) == ((1, *grid), (1, 27, 20, 3))
    config = tiny_config(prior, trained, trainer=ONE_STEP | {"vqvae_checkpoint_path": "run"})
    assert np.isfinite(launcher.run(prior, config=config, dir="prior")[0]["validation_loss"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fsq", "normalised", "residual"])
def test_each_quantiser_learns_to_use_its_codes(name):
    trainer = {"steps_per_epoch": 150, "max_epochs": 1, "num_examples_to_generate": 0}
    config = tiny_config(
        f"vqvae/{name}", model={"learning_rate": 5e-3, "downsample": 4}, trainer=trainer
    )
    (scores,) = launcher.run("vqvae", config=config)
    assert scores["validation_codes_used"] >= 8
    assert scores["validation_mse"] < 0.04  # One code for all gives about 0.08.


OWN = """
import numpy as np, tensorflow as tf, launcher

class Signs(launcher.Quantizer):
    input_dim, num_codes = 1, 2

    def quantize(self, z, commitment_cost):
        codes = tf.cast(z[..., 0] > 0, tf.int32)
        return z + tf.stop_gradient(self.vectors(codes) - z), codes, 0.0

    def vectors(self, codes):
        return 2 * tf.cast(codes, tf.float32)[..., None] - 1

    def code_vectors(self, weights):
        return np.float32([[-1], [1]])

class Binary(launcher.VQVAE):
    quantizers = {"signs": Signs}
"""


def test_a_users_quantiser_works_and_an_unknown_one_is_refused(cli):
    Path("own.py").write_text(OWN)
    command = [
        "run",
        "own.py:Binary",
        "--config",
        write_config(tiny_config("vqvae", trainer=ONE_STEP)),
    ]
    assert "Did you mean signs?" in cli(*command, *sets("model.quantizer=sign"), status=2).err
    cli(*command, *sets("model.quantizer=signs"))
    assert variables("runs/Binary")["encoder/to_codes/W"].shape[3] == 1
    assert stats("runs/Binary", "validation_codes_used")[0] in (1, 2)


def test_a_key_that_the_quantiser_does_not_read_is_named(cli):
    keys = sets("model.quantizer=fsq", "model.decay=0.5", "model.num_hiddens=4")
    assert "model.decay has no effect" in cli("run", "vqvae", "--dry-run", *keys).err


@pytest.mark.parametrize("step", [2, 3])
def test_the_adversarial_losses_and_gradient_are_those_of_the_papers_formulas(step):
    settings = VQVAESettings(adversarial_weight=0.5, adversarial_start=3, discriminator_hiddens=4)
    real, hidden = np.float32(RNG.random((2, 3, 8, 8, 2)))
    with tf.Graph().as_default(), Tower(training=True, step=step).active():
        kernel = tf.compat.v1.get_variable(
            "W", initializer=np.float32(RNG.normal(size=(1, 1, 2, 2)))
        )
        made = tf.nn.conv2d(hidden, kernel, 1, "SAME")
        fidelity = tf.reduce_mean(tf.square(made - real))
        losses = adversarial_losses(tf.constant(real), made, fidelity, kernel, settings)
        logits = [_discriminator(images, settings) for images in (tf.constant(real), made)]
        parts = [fidelity, -tf.reduce_mean(logits[1]), losses[0]]
        wanted = [losses, logits, fidelity, [tf.gradients(part, kernel)[0] for part in parts]]
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            losses, (of_real, of_made), fidelity, (own, theirs, total) = session.run(wanted)
    has_begun = step >= 3
    weight = has_begun * 0.5 * np.linalg.norm(own) / (np.linalg.norm(theirs) + 1e-6)
    hinge = (np.maximum(1 - of_real, 0).mean() + np.maximum(1 + of_made, 0).mean()) / 2
    assert losses == pytest.approx(
        (fidelity - weight * of_made.mean(), has_begun * hinge), rel=1e-5
    )
    np.testing.assert_allclose(total, own + weight * theirs, rtol=1e-4)


def test_the_perceptual_loss_is_the_distance_of_the_backbones_unit_features(trained):
    from launcher.models.backbones.registry import backbone_of
    from launcher.models.backbones.settings import normalise
    from launcher.models.layers.image_losses import perceptual_distance

    opened = open_trained(str(trained("vqvae/adversarial")), Request())
    backbone = opened.model.upstream["perceptual_backbone"]
    images = np.float32(RNG.random((2, 3, 16, 16, 3)))
    found = opened.model.predictor(lambda *x: {"d": perceptual_distance(backbone, *x)}, {})(*images)

    source = open_trained(str(trained("resnet")), Request())
    settings = source.model.settings
    maps = source.model.predictor(
        lambda x: dict(zip("abc", backbone_of(settings).features(normalise(255 * x, settings)))),
        source.pretrained.weights,
    )
    ours, theirs = (
        [x / np.linalg.norm(x, axis=3, keepdims=True) for x in maps(each).values()]
        for each in images
    )
    each = [np.square(a - b).sum(3).mean((1, 2)) for a, b in zip(ours, theirs)]
    np.testing.assert_allclose(found["d"], np.mean(each, axis=0), rtol=1e-4)


@pytest.mark.slow
def test_the_backbone_is_copied_into_the_run_but_not_into_a_prior(trained, cli):
    shutil.copytree(trained("resnet"), "backbone")
    config = tiny_config(
        "vqvae/adversarial", trained, model={"perceptual_backbone": "backbone"}, trainer=ONE_STEP
    )
    command = ["run", "vqvae", "--config", write_config(config), "--load", trained("vqvae")]
    cli(*command)
    before = variables("runs/vqvae")
    shutil.rmtree("backbone")
    cli(*command, *sets("trainer.max_epochs=2"))
    after = variables("runs/vqvae")
    assert not before["discriminator/logits/b"].any()  # which starts at the second step
    assert (after["discriminator/logits/W"] != before["discriminator/logits/W"]).all()
    name = "upstream/perceptual_backbone/conv0/W"
    assert (after[name] == before[name]).all()
    assert json.loads(cli("eval", "runs/vqvae", "--json").out)["perceptual"] > 0

    config = tiny_config("pixelcnn", trained, trainer=ONE_STEP | {"vqvae_checkpoint_path": None})
    launcher.run("pixelcnn", config=config, dir="prior")
    assert [name for name in variables("prior") if "backbone" in name] == []
    cli("sample", "prior", "--count", 1)
