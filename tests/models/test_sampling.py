"""The transformer, the command `sample`, and the decoding of codes."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import launcher
from launcher.assembly.request import Request
from launcher.inference.trained import open_trained
from launcher.models.base.capabilities import SampleOptions, choose_codes
from tests.support import picture, save_image, tiny_config


@pytest.fixture(scope="module")
def transformer(trained):
    """With large random weights, under which every input matters."""
    opened, rng = open_trained(str(trained("transformer")), Request()), np.random.default_rng(0)
    weights = {
        name: np.float32(rng.normal(0, 0.6, array.shape))
        for name, array in opened.pretrained.weights.items()
    }
    network = opened.model.predictor(lambda *x: {"logits": opened.model.logits(*x)}, weights)
    return opened.model, weights, lambda codes, labels: network(codes, np.int32(labels))["logits"]


def test_each_logit_depends_on_the_class_and_every_earlier_code_and_on_no_other(transformer):
    grids = np.zeros((66, 64), np.int32)
    grids[2:] += np.eye(64, dtype=np.int32)
    logits = transformer[2](grids.reshape(-1, 8, 8), np.arange(66) == 1).reshape(66, 64, -1)
    depends = (logits != logits[0]).any(axis=2)
    assert depends[1].all()
    assert (depends[2:] == np.triu(np.ones((64, 64), bool), 1)).all()


@pytest.mark.parametrize("guidance", [1, 3])
def test_cached_sampling_gives_the_codes_of_the_plain_way(guidance, transformer):
    model, weights, logits_of = transformer
    noise, labels = np.random.default_rng(1).gumbel(size=(3, 8, 8, 16)), np.array([0, 4, 6])
    plain = np.zeros((3, 8, 8), np.int32)
    for row, column in np.ndindex(8, 8):
        given, hidden = logits_of(plain, labels), logits_of(plain, [7, 7, 7])
        plain[:, row, column] = (hidden + guidance * (given - hidden) + noise)[
            :, row, column
        ].argmax(1)
    cached = model.generate(
        weights, labels, lambda logits, y, x: (logits + noise[:, y, x]).argmax(1), guidance
    )
    assert len(np.unique(plain)) > 5
    assert (cached == plain).all()


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_codes_are_drawn_with_the_probabilities_that_the_options_leave(options, shares):
    logits = np.tile(np.log([0.1, 0.4, 0.2, 0.3]), (1000, 1))
    drawn = choose_codes(logits, np.arange(1000) / 1000, SampleOptions(**options))
    assert np.bincount(drawn, minlength=4) / 1000 == pytest.approx(shares, abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vae", "pixelcnn", "transformer", "diffusion"])
def test_sample_i_depends_on_the_seed_and_i_alone(name, trained, cli):
    flags = {
        "vae": [],
        "pixelcnn": ["--top-k", 5],
        "transformer": ["--top-p", 0.9, "--guidance", 2],
        "diffusion": ["--steps", 3, "--guidance", 2],
    }[name]
    for out, count, seed in (("a.npz", 37, 1), ("folder", 34, 1), ("b.npz", 3, 2)):
        cli("sample", trained(name), "--out", out, "--count", count, "--seed", seed, *flags)
    saved = np.load("a.npz")
    images = saved["images"]
    assert (images.shape, images.dtype) == ((37, 32, 32, 3), np.uint8)
    assert np.array_equal(
        [Image.open(file) for file in sorted(Path("folder").iterdir())], images[:34]
    )
    assert (np.load("b.npz")["images"] != images[:3]).any()
    if name == "vae":
        assert list(saved) == ["images"]
        return
    assert saved["labels"].tolist() == [number % 7 for number in range(37)]
    if name == "diffusion":
        return
    assert len(np.unique(saved["codes"], axis=0)) == 37
    cli("predict", trained(name), "a.npz", "--out", "again")
    assert np.array_equal([Image.open(file) for file in sorted(Path("again").iterdir())], images)


def test_a_class_can_be_chosen_by_name(trained, cli):
    for label in ("0", "coffee"):  # The second replaces the first.
        cli("sample", trained("pixelcnn"), "--class", label, "--count", 2, "--out", "s.npz")
    assert np.load("s.npz")["labels"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("name", "flags", "shown"),
    [
        ("vae", ["--top-k", 3], "--top-k: a vae has no codes"),
        ("vae", ["--class", 3], "--class: a vae is not conditioned"),
        ("vae", ["--steps", 3], "--steps: a vae samples in one step"),
        ("pixelcnn", ["--solver", "heun"], "--solver: a prior takes"),
        ("diffusion", ["--top-k", 3], "--top-k: diffusion has no codes"),
        ("diffusion", ["--steps", 10**6], "should be at most 10,000"),
        ("pixelcnn", ["--class", "cofee"], "Did you mean coffee?"),
        ("pixelcnn", ["--guidance", 2], "--guidance: a pixelcnn never"),
        ("pixelcnn", ["--top-p", 0], "--top-p 0.0: should be above 0"),
        ("pixelcnn", ["--out", "x.jpg"], "should end in .png or .npz, or be a folder"),
        ("pixelcnn", ["--out", "mine.npz"], "is not an earlier output"),
    ],
)
def test_what_a_sampler_cannot_do_is_refused(name, flags, shown, trained, cli):
    np.savez("mine.npz", images=[1], labels=[1])
    assert shown in cli("sample", trained(name), *flags, status=2).err
    assert [path.name for path in Path().iterdir()] == ["mine.npz"]


def test_predict_and_the_exported_decoder_turn_codes_into_the_reconstructions(trained, cli):
    run = trained("vqvae")
    cli("predict", run, save_image("x.png", picture(0, (32, 32))), "--out", "out")
    cli("predict", run, "out/codes.npz", "--out", "out")
    wanted = np.asarray(Image.open("out/x-reconstruction.png"))
    assert np.array_equal(Image.open("out/x-decoded.png"), wanted)
    cli("export", run, "--part", "decoder", "--format", "onnx", "--out", "decoder.onnx")
    codes = np.load("out/codes.npz")["codes"]
    (found,) = onnxruntime.InferenceSession("decoder.onnx").run(
        ["reconstruction"], {"codes": codes}
    )
    np.testing.assert_allclose(255 * found[0], wanted, atol=0.51)
    for wrong, shown in ((codes + 16, "codes of 0 to 15"), (codes[:, :3], "of shape [1, 3, 8]")):
        np.savez("wrong.npz", codes=wrong)
        assert shown in cli("predict", run, "wrong.npz", status=2).err


@pytest.mark.cases(slow=["pixelcnn"])
@pytest.mark.parametrize("prior", ["pixelcnn", "transformer"])
def test_a_prior_over_residual_codes_draws_each_from_its_stage(prior, cli, trained):
    trainer = {"vqvae_checkpoint_path": str(trained("vqvae/residual")), "max_epochs": 1}
    trainer |= {"steps_per_epoch": 1, "num_examples_to_generate": 0}
    launcher.run(prior, config=tiny_config(prior, trained, trainer=trainer), dir="run")
    cli("sample", "run", "--count", 4, "--out", "samples.npz")
    codes = np.load("samples.npz")["codes"]
    assert (codes // 16 == np.arange(codes.shape[2]) % 2).all()
    assert len(np.unique(codes)) == 32


@pytest.mark.slow
def test_a_prior_has_its_tokenizers_examples_unless_it_is_told_otherwise(trained, capfd):
    config = tiny_config("pixelcnn", trained, trainer={"max_epochs": 1})
    del config["dataset"]
    launcher.run("pixelcnn", config=config, dry_run=True)
    assert "44 training and 23 validation examples" in capfd.readouterr().out
    launcher.run("pixelcnn", config=config, set=["dataset.limit_train=50"])
    launcher.run("pixelcnn", config=config, set=["trainer.max_epochs=2"])  # as after an upgrade
    assert capfd.readouterr().err.count("50 training and 23 validation examples") == 2
