"""Several objectives in one model: a GAN so small that NumPy can follow it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tfv1

import launcher
from launcher import Objective
from tests.support import (
    TOYS,
    assert_close,
    sets,
    stats,
    stream_order,
    variables,
    with_kills,
)
from tests.toys import D0, GAN, TRAINERS, W0, X, Y

MOMENTUM = ["trainer.optimizer=momentum", "trainer.momentum=0.5", "model.learning_rate=0.1"]


class WithOwnOptimizers(GAN):
    def critics_optimizer(self):
        return tfv1.train.MomentumOptimizer(0.1, 0.5)

    def generators_optimizer(self):
        return lambda: keras.optimizers.SGD(0.1, 0.5)


class WithOneOwnOptimizer(GAN):
    def generators_optimizer(self):
        return tfv1.train.MomentumOptimizer(self.hyperparameter("learning_rate"), 0.5)


class WithTheModelsOptimizer(GAN):
    def optimizer(self):
        return keras.optimizers.SGD(0.7, 0.5)


def by_hand():
    """Give the weights after 8 steps with momentum 0.5, and the critic's loss at each."""
    g, d, g_speed, d_speed, losses = W0.astype(float), D0.astype(float), 0, 0, []
    for step, rows in enumerate(stream_order(64, 64).reshape(8, 8), 1):
        x, y, fake = X[rows], Y[rows], X[rows] @ g
        p_real, p_fake = (1 / (1 + np.exp(-v @ d)) for v in (y, fake))
        losses.append(-np.mean(np.log(p_real) + np.log(1 - p_fake)))
        d_speed = 0.5 * d_speed + ((p_real - 1) @ y + p_fake @ fake) / 8
        if step % 2 == 0:
            g_speed = 0.5 * g_speed + np.outer((p_fake - 1) @ x, d) / 8
            g = g - 0.1 * g_speed
        d = d - 0.1 * d_speed
    return {"generator/g": g, "critic/d": d}, losses


def weights(run):
    return {name: variables(run)[name] for name in ("generator/g", "critic/d")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "keys"),
    [
        *((GAN, MOMENTUM + keys) for keys in TRAINERS.values()),
        (GAN, [*MOMENTUM, "trainer.accumulation_steps=2"]),
        (WithOwnOptimizers, TRAINERS["replicated"]),
        (WithOneOwnOptimizer, MOMENTUM + TRAINERS["replicated"]),
        (WithTheModelsOptimizer, ["model.learning_rate=0.1", *TRAINERS["parameter-server"]]),
    ],
)
def test_a_gans_steps_are_those_computed_by_hand_under_every_trainer(model, keys):
    launcher.run(model, dir="run", set=keys)
    expected, losses = by_hand()
    assert_close(weights("run"), expected, 1e-6)
    assert stats("run", "critic_loss") == pytest.approx(np.reshape(losses, (2, 4)).mean(1))
    assert stats("run", "learning_rate") == [None if model is WithOwnOptimizers else 0.1] * 2
    fake = X[:13] @ expected["generator/g"]
    scores = np.array([-Y[:13], fake]) @ expected["critic/d"]
    last = launcher.evaluate("run/model-8")
    assert last["critic_loss"] == pytest.approx(np.logaddexp(0, scores).sum() / 13, rel=1e-5)


def test_a_phase_may_freeze_all_of_an_objective():
    launcher.run(GAN, dir="run", set=["trainer.freeze=[generator]"])
    assert (weights("run")["generator/g"] == W0).all()
    assert (weights("run")["critic/d"] != D0).all()


@pytest.mark.slow
@with_kills
def test_a_gan_survives_kills_bit_for_bit(kills, survives_kills):
    keys = ["trainer.steps_per_epoch=101", "trainer.max_epochs=12", *TRAINERS["replicated"]]
    command = ["run", f"{TOYS}:NoisyGAN", *sets(*keys, "trainer.checkpoint_every_steps=7")]
    survives_kills(command, kills)


@pytest.mark.parametrize(
    ("objectives", "keys", "shown"),
    [
        (lambda a, b: [Objective("a", a, "^critik")], [], "critik matches no trainable variable"),
        (lambda a, b: [Objective("a", a), Objective("a", b)], [], "is there twice"),
        (lambda a, b: [Objective("a", a, every=0)], [], "every=0"),
        (lambda a, b: [Objective("a", a, "(")], [], "regular expressions"),
        (lambda a, b: [Objective("a", a[None])], [], "as a scalar tensor"),
        (lambda a, b: [Objective("a", tf.stop_gradient(a))], [], "depends on none of its"),
        (lambda a, b: [Objective("a", a, "^critic")], [], "(?s)No Objective trains.*generator/g"),
        (lambda a, b: [a, b], [], "a list of launcher.Objective"),
        (lambda a, b: [Objective("a", a)], ["trainer.precision=float16"], "Use bfloat16"),
        (lambda a, b: [Objective("a", a, "", keras.optimizers.SGD())], [], "a function that makes"),
        *(
            (lambda a, b: [Objective("a", a, "", keras.optimizers.SGD)], [key], shown)
            for key, shown in [
                ("trainer.weight_decay=0.1", "trainer.weight_decay has no effect"),
                ("trainer.schedule.type=cosine", "do not reach"),
            ]
        ),
    ],
)
def test_objectives_that_cannot_be_honoured_are_refused(objectives, keys, shown, tmp_path):
    class Mine(GAN):
        def build_graph(self, x, y):
            return objectives(*self.losses(x, y))

    with pytest.raises(launcher.InputError, match=shown):
        launcher.run(Mine, set=keys)
    assert not list(tmp_path.iterdir())
