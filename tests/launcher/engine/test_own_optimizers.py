"""Each kind of optimiser that a model may bring, against the formulas of its paper."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
import tensorpack
from tensorpack.tfutils import gradproc, optimizer

import launcher
from tests.support import eagerly, stats, stream_order, variables
from tests.toys import TRAINERS, W0, Known, known_gradient

BATCHES = stream_order(64, 64).reshape(8, 8)


def with_optimizer(make, method="optimizer"):
    return type("Mine", (Known,), {method: lambda self: make()})


def adam(rates):
    w, first, second = W0.astype(float), 0, 0
    for count, (rows, rate) in enumerate(zip(BATCHES, rates), 1):
        gradient = known_gradient(w, rows)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        w = w - rate * first / (1 - 0.9**count) / np.sqrt(second / (1 - 0.999**count))
    return w


def sgd(change=lambda rows, w: known_gradient(w, rows), then=lambda w: w):
    w = W0.astype(float)
    for rows in BATCHES:
        w = then(w - 0.1 * change(rows, w))
    return w


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "trainer"),
    [
        (lambda: tf.keras.optimizers.Adam(0.1), "replicated"),
        (lambda: tf.keras.optimizers.legacy.Adam(0.1), "simple"),
        (lambda: keras.optimizers.Adam(0.1), "parameter-server"),
    ],
    ids=["tf_keras", "its legacy", "keras 3"],
)
def test_a_keras_optimiser_takes_adams_steps_and_its_state_is_no_weight(
    make, trainer, resumes_exactly
):
    resumes_exactly(with_optimizer(make), 3, set=TRAINERS[trainer])
    np.testing.assert_allclose(variables("run")["w"], adam([0.1] * 8), atol=2e-5)
    assert launcher.evaluate(Known, load="run")["count"] == 13


@pytest.mark.slow
@pytest.mark.parametrize("package", [keras, tf.keras], ids=["keras 3", "tf_keras"])
def test_a_keras_optimiser_follows_the_configs_schedule_or_its_own(package):
    halving = "trainer.schedule={type: step, every: 1, factor: 0.5}"
    launcher.run(with_optimizer(lambda: package.optimizers.Adam(0.1)), dir="ours", set=[halving])
    assert stats("ours", "learning_rate") == [0.1, 0.05]
    schedule = package.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5, staircase=True)
    launcher.run(with_optimizer(lambda: package.optimizers.Adam(schedule)), dir="own")
    for run in ("ours", "own"):
        np.testing.assert_allclose(variables(run)["w"], adam([0.1] * 4 + [0.05] * 4), atol=2e-5)


class Clipping(Known):
    def optimizer(self):
        return tfv1.train.GradientDescentOptimizer(0.1)

    def get_optimizer(self):
        clip = gradproc.MapGradient(lambda gradient: tf.clip_by_value(gradient, -0.2, 0.2))
        stock = super().get_optimizer()
        return optimizer.apply_grad_processors(stock, [clip, gradproc.CheckGradient()])


def test_an_override_of_get_optimizer_is_used_in_every_phase():
    launcher.run(Clipping, dir="run", set=["trainer.phases=[{epochs: 1}, {epochs: 1}]"])
    expected = sgd(lambda rows, w: known_gradient(w, rows).clip(-0.2, 0.2))
    np.testing.assert_allclose(variables("run")["w"], expected, atol=1e-6)


class Signs(tfv1.train.GradientDescentOptimizer):
    def compute_gradients(self, *args, **kwargs):
        pairs = super().compute_gradients(*args, **kwargs)
        return [(g if g is None else tf.sign(g), variable) for g, variable in pairs]


def test_an_own_compute_gradients_acts_on_each_tower_as_in_tensorpack():
    behind_a_proxy = with_optimizer(lambda: optimizer.apply_grad_processors(Signs(0.1), []))
    launcher.run(behind_a_proxy, dir="run", set=TRAINERS["replicated"])

    def votes(rows, w):
        return np.mean([np.sign(known_gradient(w, half)) for half in np.split(rows, 2)], axis=0)

    np.testing.assert_allclose(variables("run")["w"], sgd(votes), atol=1e-6)


@pytest.mark.slow
def test_an_optimisers_noise_resumes_exactly(resumes_exactly):
    def noisy():
        shake = gradproc.MapGradient(lambda gradient: gradient + tf.random.normal(gradient.shape))
        return optimizer.apply_grad_processors(tfv1.train.GradientDescentOptimizer(0.1), [shake])

    resumes_exactly(with_optimizer(noisy), 3)
    assert np.abs(variables("run")["w"] - sgd()).max() > 0.01


class Constrained(Known):
    def build_graph(self, x, y):
        def constrain(getter, *args, **kwargs):
            return getter(*args, **kwargs | {"constraint": lambda w: tf.clip_by_value(w, -1, 0.5)})

        with tfv1.variable_scope(tfv1.get_variable_scope(), custom_getter=constrain):
            return super().build_graph(x, y)


@pytest.mark.slow
def test_a_constraint_holds_under_the_configs_optimiser_and_under_tensorpacks():
    def assigning():
        plain = tfv1.train.GradientDescentOptimizer(0.1)
        return optimizer.VariableAssignmentOptimizer(plain, lambda w: tf.clip_by_value(w, -1, 0.5))

    plain = ["trainer.optimizer=momentum", "trainer.momentum=0", "model.learning_rate=0.1"]
    launcher.run(Constrained, dir="ours", set=plain)
    launcher.run(with_optimizer(assigning), dir="stock")
    for run in ("ours", "stock"):
        expected = sgd(then=lambda w: w.clip(-1, 0.5))
        np.testing.assert_allclose(variables(run)["w"], expected, atol=1e-6)


def test_no_variable_of_an_own_optimiser_counts_as_a_weight(cli):
    def accumulating():
        rate = tfv1.get_variable("lr", initializer=0.1, trainable=False)
        return optimizer.AccumGradOptimizer(tfv1.train.AdamOptimizer(rate), 2)

    launcher.run(with_optimizer(accumulating), dir="run")
    assert {"beta1_power", "lr"} <= set(variables("run"))
    assert launcher.evaluate(Known, load="run")["count"] == 13
    one_step = ["trainer.max_epochs=1", "trainer.steps_per_epoch=1"]
    launcher.run(with_optimizer(accumulating), dir="tuned", load="run", set=one_step)
    assert variables("tuned")["beta1_power"] >= np.float32(0.9) ** 2  # and not 0.9 to the 5th


@pytest.mark.slow
@pytest.mark.parametrize("trainer", TRAINERS)
def test_accumulated_gradients_are_applied_at_every_third_step_and_no_other(trainer):
    def accumulating():
        return optimizer.AccumGradOptimizer(tfv1.train.GradientDescentOptimizer(0.001), 3)

    length = ["trainer.max_epochs=1", "trainer.steps_per_epoch=200"]
    launcher.run(with_optimizer(accumulating), dir="run", set=[*length, *TRAINERS[trainer]])
    w = W0
    for three_batches in stream_order(64, 198 * 8).reshape(-1, 3, 8):
        w = w - 0.001 * sum(known_gradient(w, rows) for rows in three_batches)
    np.testing.assert_allclose(variables("run")["w"], w, atol=2e-6)


class Centring(tf.keras.optimizers.legacy.SGD):
    def get_gradients(self, loss, params):
        return [g - tf.reduce_mean(g) for g in super().get_gradients(loss, params)]


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda: "adam", "gives a str"),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "loss scaling"),
        (lambda: keras.optimizers.SGD(use_ema=True), "trainer.moving_average_decay"),
        (Centring, "Centring.get_gradients would never be called"),
    ],
)
def test_an_optimiser_that_cannot_be_honoured_is_refused(make, shown, tmp_path):
    with pytest.raises(launcher.InputError, match=shown):
        launcher.run(with_optimizer(make))
    assert not list(tmp_path.iterdir())


@pytest.mark.cases(slow=["by epoch", "by step"])
@pytest.mark.parametrize(
    ("setter", "rates"),
    [
        (lambda: tensorpack.ScheduledHyperParamSetter("learning_rate", [(1, 0.02)]), [0.1, 0.02]),
        (
            lambda: tensorpack.ScheduledHyperParamSetter(
                "learning_rate", [(4, 0.02), (8, 0.5)], step_based=True
            ),
            [0.1, 0.02],
        ),
        (
            lambda: tensorpack.HyperParamSetterWithFunc("learning_rate", lambda _, rate: rate / 2),
            [0.05, 0.025],
        ),
    ],
    ids=["by epoch", "by step", "by function"],
)
def test_under_a_stock_setter_an_epoch_logs_the_rate_that_it_used(setter, rates, resumes_exactly):
    class Mine(Known):
        def optimizer(self):
            rate = tfv1.get_variable("learning_rate", initializer=0.1, trainable=False)
            return tfv1.train.AdamOptimizer(rate)

        def callbacks(self):
            return [setter()]

    resumes_exactly(Mine, 4, 6)
    assert stats("run", "learning_rate") == rates
    np.testing.assert_allclose(variables("run")["w"], adam(np.repeat(rates, 4)), atol=2e-5)


def test_an_optimiser_that_reads_its_variables_names_takes_kerass_own_steps():
    def in_keras():
        w, own = keras.Variable(W0), keras.optimizers.Adafactor(0.1)
        for rows in BATCHES:
            own.apply([tf.constant(known_gradient(w.numpy(), rows))], [w])
        return w.numpy()

    class Scoped(with_optimizer(lambda: keras.optimizers.Adafactor(0.1))):
        def build_graph(self, x, y):
            with tfv1.variable_scope("layer"):
                return super().build_graph(x, y)

    launcher.run(Scoped, dir="run")
    np.testing.assert_allclose(variables("run")["layer/w"], eagerly(in_keras), atol=1e-5)


@pytest.mark.slow
def test_kerass_gradient_accumulation_updates_every_second_step(resumes_exactly):
    model = with_optimizer(lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))
    resumes_exactly(model, 3)
    w = W0.astype(float)
    for pair in BATCHES.reshape(4, 16):
        w = w - 0.1 * known_gradient(w, pair)
    np.testing.assert_allclose(variables("run")["w"], w, atol=1e-5)
