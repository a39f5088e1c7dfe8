from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import launcher
from launcher.assembly.request import Request
from launcher.distributed.devices import Devices
from launcher.inference.trained import open_trained
from launcher.models.base.predictor import Predictor
from launcher.models.base.tower import Tower
from launcher.models.layers.linear import conv_transpose
from tests.harness.compare_runs import differences
from tests.support import assert_close, picture, save_image, stats, tiny_config, variables


@pytest.mark.slow
def test_ten_steps_of_adam_and_the_ema_codebook_agree_on_all_trainers_and_repeat_exactly():
    config = tiny_config(
        "vqvae", trainer={"steps_per_epoch": 10, "max_epochs": 1, "num_examples_to_generate": 0}
    )
    for trainer, towers in (
        ("simple", 1),
        ("replicated", 2),
        ("replicated", 4),
        ("parameter-server", 2),
    ):
        for workers in (0, 3):
            flags = [f"trainer.cpu_towers={towers}", f"trainer.num_parallel={workers}"]
            launcher.run(
                "vqvae",
                config=config,
                trainer=trainer,
                set=flags,
                dir=f"{trainer}{towers}-{workers}",
            )
        assert differences(Path(f"{trainer}{towers}-0"), Path(f"{trainer}{towers}-3")) == []
        assert_close(variables(f"{trainer}{towers}-0"), variables("simple1-0"))


@pytest.mark.slow
def test_the_codebook_moves_as_in_the_paper_and_dead_codes_restart_at_the_batchs_vectors():
    # A batch is the whole training set, so the order of the examples plays no part.
    images = np.stack([picture(seed, (32, 32)) for seed in range(8)])
    np.savez("data.npz", x_train=images, x_val=255 - images[:2])
    config = tiny_config(
        "vqvae", trainer={"steps_per_epoch": 1, "cpu_towers": 2}, model={"restart_below": 0.5}
    )
    launcher.run("vqvae", config=config, data="data.npz", dir="run")
    trained = open_trained("run/model-1", Request())
    model, before, after = trained.model, variables("run/model-1"), variables("run/model-2")
    z = (
        model.predictor(lambda x: {"z": model.encoder(x)}, trained.pretrained.weights)(images)["z"]
        .reshape(-1, 4)
        .astype(float)
    )
    taken = np.eye(16)[np.square(z[:, None] - before["codebook"]).sum(2).argmin(1)]
    sizes = 0.99 * before["codebook_use"] + 0.01 * taken.sum(0)
    sums = 0.99 * before["codebook_use"][:, None] * before["codebook"] + 0.01 * taken.T @ z
    alive = sizes >= 0.5 * sizes.mean()
    assert 0 < alive.sum() < 16
    np.testing.assert_allclose(after["codebook"][alive], (sums / sizes[:, None])[alive], atol=1e-5)
    assert np.abs(after["codebook"][~alive][:, None] - z).max(2).min(1).max() < 1e-5


@pytest.mark.cases(slow=["True"])
@pytest.mark.parametrize("use_ema", [True, False])
def test_training_lowers_the_error_and_keeps_the_lowest_loss(use_ema):
    model = {"use_ema": use_ema, "learning_rate": 5e-3}
    launcher.run(
        "vqvae",
        config=tiny_config("vqvae", model=model, trainer={"steps_per_epoch": 30, "max_epochs": 3}),
        dir="run",
    )
    assert stats("run", "validation_mse")[-1] < 0.8 * stats("run", "validation_mse")[0]
    assert variables("run/min-validation_loss")["global_step"] == 30 * (
        1 + np.argmin(stats("run", "validation_loss"))
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_the_transposed_convolution_to_few_channels_is_tensorflows(channels):
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.normal(size=shape).astype(np.float32) for shape in ((2, 3, 5, 6), (4, 4, channels, 6))
    )

    def both(x):
        return {
            "ours": conv_transpose("up", x, channels),
            "theirs": tf.nn.conv2d_transpose(x, kernel, [2, 6, 10, channels], 2),
        }

    found = Predictor(
        both, {"up/W": kernel, "up/b": np.zeros(channels, np.float32)}, Devices(), Tower()
    )(x)
    np.testing.assert_allclose(found["ours"], found["theirs"], atol=1e-5)


def test_predict_writes_codes_and_reconstructions_and_keeps_files_of_one_name_apart(trained, cli):
    save_image("a/x.png", picture(0, (40, 50)))
    save_image("b/x.jpg", picture(1, (9, 9), 1))
    cli("predict", trained("vqvae"), "a", "b/x.jpg", "--out", "out")
    saved = np.load("out/codes.npz")
    assert (saved["files"].tolist(), saved["codes"].shape) == (["a/x.png", "b/x.jpg"], (2, 8, 8))
    assert [Image.open(path).size for path in Path("out").glob("*.png")] == [(32, 32)] * 2
