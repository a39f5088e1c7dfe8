"""`KerasModel`, against Keras itself."""

import os

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers

import launcher
from launcher import KerasModel, current_tower
from tests.support import assert_close, eagerly, picture, stats, stream_order, variables
from tests.toys import TRAINERS, Linear, X, Y

IMAGES = np.random.default_rng(0).normal(size=(12, 6, 6, 2)).astype(np.float32)
TARGETS = np.random.default_rng(1).normal(size=(12, 2)).astype(np.float32)
SGD = ["trainer.optimizer=momentum", "trainer.momentum=0", "model.learning_rate=0.1"]
ONE_STEP = [*SGD, "trainer.steps_per_epoch=1", "trainer.max_epochs=1"]


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * keras.ops.mean(x**2))
        return x


class Jitter(layers.Layer):
    """Draws from Keras's global seed generator."""

    def call(self, x, training=False):
        return x + 0.1 * keras.random.normal(keras.ops.shape(x)) if training else x


def network(dropout=0.0):
    images = keras.Input((6, 6, 2))
    x = layers.Conv2D(4, 3, kernel_regularizer=keras.regularizers.L2(0.05))(images)
    x = layers.Reshape((16, 4))(layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x)))
    x = Penalty()(x + layers.MultiHeadAttention(2, 3, dropout=dropout)(x, x))
    x = layers.LSTM(5, dropout=dropout, activity_regularizer="l1")(x)
    x = layers.Dense(4, trainable=False)(layers.Dropout(dropout)(Jitter()(x) if dropout else x))
    return keras.Model(images, layers.Dense(2, kernel_constraint="unit_norm")(x))


class Pictures(launcher.Examples):
    def __len__(self):
        return len(IMAGES)

    def load(self, index, rng):
        return IMAGES[index], TARGETS[index]


class Regression(launcher.Experiment):
    defaults = {"trainer": {"batch_size": 12, "steps_per_epoch": 3, "max_epochs": 2}}

    def inputs(self):
        return [tf.TensorSpec([None, 6, 6, 2], name="x"), tf.TensorSpec([None, 2], name="y")]

    def dataflow(self, training):
        return Pictures()

    def build(self):
        return network(dropout=0.3)

    def build_graph(self, x, y):
        outputs = KerasModel(self.build, "net")(x)
        current_tower().report(outputs=outputs)
        return tf.reduce_mean(tf.square(outputs - y))


class Loaded(Regression):
    def build(self):
        model = network()
        model.load_weights("first.weights.h5")
        return model


@pytest.mark.slow
def test_one_step_from_loaded_weights_matches_keras_own():
    def in_keras():
        keras.utils.set_random_seed(3)
        model = network()
        model.save_weights("first.weights.h5")
        model.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
        loss = model.train_on_batch(IMAGES, TARGETS)
        after = {f"net/{weight.path}": weight.numpy() for weight in model.weights}
        model.reset_metrics()
        return loss, after, model.test_on_batch(IMAGES, TARGETS), model(IMAGES).numpy()

    loss, after, validation_loss, outputs = eagerly(in_keras)
    (row,) = launcher.run(Loaded, dir="run", set=[*ONE_STEP, "trainer.eval_batch_size=5"])
    ours = {name: value for name, value in variables("run").items() if name.startswith("net/")}
    assert_close(ours, after, 1e-5)
    assert [row["loss"], row["validation_loss"]] == pytest.approx([loss, validation_loss], abs=1e-5)
    np.testing.assert_allclose(launcher.load("run")(IMAGES)["outputs"], outputs, atol=1e-5)


@pytest.mark.slow
def test_with_dropout_on_three_towers_it_resumes_bit_for_bit(resumes_exactly):
    resumes_exactly(Regression, 2, set=["trainer.cpu_towers=3"])


class Small(Linear):
    def build(self):
        return keras.Sequential(
            [
                layers.BatchNormalization(momentum=0.5, name="norm"),
                layers.Dense(300, kernel_initializer=keras.initializers.RandomNormal(2, 0.1)),
                layers.Dense(2, kernel_initializer="zeros"),
            ]
        )

    def network(self, x):
        return KerasModel(self.build)(x)


@pytest.mark.cases(slow=["replicated", "parameter-server"])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_batch_norm_sees_the_total_batch_and_initialisers_are_kerass(trainer):
    launcher.run(Small, dir="run", set=[*ONE_STEP, "trainer.batch_size=64", *TRAINERS[trainer]])
    found = variables("run")
    np.testing.assert_allclose(found["build/sequential/norm/moving_mean"], X.mean(0) / 2, atol=1e-6)
    kernel = found["build/sequential/dense/kernel"]  # which has had no gradient yet
    assert [kernel.mean(), kernel.std()] == pytest.approx([2, 0.1], abs=0.01)


def test_first_weights_follow_the_seed_and_a_frozen_batch_norm_stays():
    for run, seed in (("a", 0), ("b", 0), ("c", 1)):
        keys = [*ONE_STEP, f"trainer.seed={seed}", "trainer.freeze=[/norm/]"]
        launcher.run(Small, dir=run, set=keys)
    a, b, c = (variables(run)["build/sequential/dense/kernel"] for run in "abc")
    assert (a == b).all()
    assert (a != c).all()
    assert (variables("a")["build/sequential/norm/moving_variance"] == 1).all()
    # With its stored statistics the layer is nearly the identity, in training too.
    hidden = X[stream_order(64, 8)] / np.sqrt(1.001) @ a
    expected = 0.1 * hidden.T @ Y[stream_order(64, 8)] / 8
    np.testing.assert_allclose(variables("a")["build/sequential/dense_1/kernel"], expected, 1e-4)


class Masks(Linear):
    def network(self, x):
        dropout = KerasModel(lambda: keras.Sequential([layers.Dropout(0.5), layers.Identity()]))
        if self.training:
            first, second = (dropout(tf.ones([1, 20]))[0] / 2 for _ in range(2))
            as_bits = 2.0 ** np.arange(20, dtype=np.float32)
            by_tower = current_tower().all_gather(tf.reduce_sum(first * as_bits)[None])
            current_tower().track(a=by_tower[0], b=by_tower[1], c=tf.reduce_sum(second * as_bits))
        return super().network(x)


@pytest.mark.slow
def test_each_step_tower_and_call_has_its_own_dropout():
    keys = ["trainer.steps_per_epoch=1", "trainer.max_epochs=3", "trainer.cpu_towers=2"]
    launcher.run(Masks, dir="run", set=keys)
    assert len({mask for name in "abc" for mask in stats("run", name)}) == 9


class Mobile(launcher.ImageExperiment):
    def build_graph(self, images, labels):
        def build():
            return keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classes=7)

        probabilities = KerasModel(build)(tf.cast(images, tf.float32) / 127.5 - 1)
        current_tower().report(probabilities=probabilities)
        return tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(labels, probabilities))


@pytest.mark.extended
def test_mobilenet_trains_and_exports_to_onnx(cli):
    keys = ["trainer.batch_size=16", "trainer.steps_per_epoch=8", "trainer.max_epochs=2"]
    data = ["dataset.limit_train=16", "dataset.train_val_split=0", "dataset.limit_val=2"]
    first, last = (row["loss"] for row in launcher.run(Mobile, dir="run", set=keys + data))
    assert last < first / 2
    cli("export", "run", "--format", "onnx", "--out", "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    (probabilities,) = session.run(None, {"image": picture(size=(32, 32))[None]})
    assert probabilities.shape == (1, 7)
    assert probabilities.sum() == pytest.approx(1)


@pytest.mark.slow
def test_a_keras_model_computes_in_the_configs_precision(capfd):
    precisions = ("float32", "bfloat16")
    for precision in precisions:
        launcher.run(Small, dir=precision, set=[*ONE_STEP, f"trainer.precision={precision}"])
    exact, rounded = (variables(run)["build/sequential/dense_1/kernel"] for run in precisions)
    assert 0 < np.abs(exact - rounded).max() < 0.03 * np.abs(exact).max()
    assert "warning" not in capfd.readouterr().err


class Lazy(keras.Model):
    """Is built before its sublayers are. One of those is used only in training."""

    def __init__(self):
        super().__init__()
        self.main, self.auxiliary = layers.Dense(2, name="main"), layers.Dense(2, name="auxiliary")
        self.seen = keras.metrics.Mean()
        self.build((None, 3))

    def build(self, shape):
        pass

    def call(self, x, training=False):
        self.seen.update_state(x)
        return self.main(x) + (self.auxiliary(x) if training else 0)


def with_network(network):
    return type("Mine", (Linear,), {"network": staticmethod(network)})


@pytest.mark.slow
def test_weights_that_a_call_creates_are_trained_and_saved():
    launcher.run(with_network(lambda x: KerasModel(Lazy)(x)), dir="run")
    found = {
        name.split("/")[1]: value
        for name, value in variables("run").items()
        if name.endswith("bias")
    }
    assert found.keys() == {"main", "auxiliary"}
    assert all(bias.all() for bias in found.values())


def test_evaluation_builds_the_same_model_and_normalises_by_the_checkpoint(monkeypatch):
    def features():
        directions = np.random.normal(size=(3, 2)).astype(np.float32)  # which are no weights
        normalise = layers.Normalization()
        normalise.adapt(X * float(os.environ["SCALE"]))
        return keras.Sequential([normalise, layers.Lambda(lambda x: x @ directions)])

    def network(x):
        if current_tower().training:
            x = KerasModel(lambda: layers.Identity())(x)
        return KerasModel(features)(x) + 0 * KerasModel(dense)(x)

    monkeypatch.setenv("SCALE", "1")
    keys = [*ONE_STEP, "trainer.batch_size=64"]
    (row,) = launcher.run(with_network(network), dir="run", set=keys)
    monkeypatch.setenv("SCALE", "5")
    logits = launcher.load("run")(X)["logits"]
    assert np.mean((logits - Y) ** 2) == pytest.approx(row["loss"], rel=1e-5)


def test_a_mask_passes_between_two_models_at_any_precision():
    def network(x):
        ones = keras.initializers.Constant([[100, 100], [1, 1]])
        embed = KerasModel(
            lambda: layers.Embedding(2, 2, embeddings_initializer=ones, mask_zero=True)
        )
        pooled = KerasModel(layers.GlobalAveragePooling1D)(embed(tf.constant([[1, 0]])))
        current_tower().track(pooled=pooled[0, 0])
        return pooled + 0 * x[:, :2]

    (row,) = launcher.run(with_network(network), set=[*ONE_STEP, "trainer.precision=bfloat16"])
    assert row["pooled"] == 1


EAGER = eagerly(lambda: keras.Sequential([keras.Input((3,)), layers.Dense(2)]))


def dense():
    return keras.Sequential([layers.Dense(2)])


@pytest.mark.parametrize(
    ("network", "shown"),
    [
        (lambda x: layers.Dense(2)(x), "launcher.KerasModel"),
        (lambda x: layers.Dropout(0.5)(x[:, :2], training=True), "launcher.KerasModel"),
        (lambda x: tf.keras.layers.BatchNormalization()(x[:, :2], True), "launcher.KerasModel"),
        (lambda x: EAGER(x), "launcher.KerasModel"),
        (lambda x: keras.random.normal([8, 2]), "current_tower"),
        (lambda x: KerasModel(lambda: tf.keras.layers.Dense(2))(x), "import keras"),
        (lambda x: KerasModel(EAGER)(x), "takes a function"),
        (lambda x: KerasModel(dense)(x) + KerasModel(dense)(x), "Two KerasModels are called dense"),
        (
            lambda x: KerasModel(lambda: layers.SpectralNormalization(layers.Dense(2)))(x),
            "assigns to its trainable weight",
        ),
        (lambda x: sum(KerasModel(lambda: EAGER, name)(x) for name in "ab"), "share a layer"),
        (
            lambda x: KerasModel(lambda: layers.IntegerLookup(vocabulary=[1]))(
                tf.cast(x, tf.int64)
            ),
            "keeps state outside its weights",
        ),
        (lambda x: x @ tf.Variable(tf.ones([3, 2])), "tf.compat.v1.get_variable"),
    ],
)
def test_layers_whose_state_would_be_lost_are_refused_before_training(network, shown, tmp_path):
    with pytest.raises(launcher.InputError, match=shown):
        launcher.run(with_network(network))
    assert not list(tmp_path.iterdir())


def test_a_bare_variable_is_refused_without_validation_data_too():
    model = with_network(lambda x: x @ tf.Variable(tf.ones([3, 2])))
    with pytest.raises(launcher.InputError, match="trainable tf.Variable"):
        launcher.run(model, fake=True)


def test_a_batch_norm_that_asks_to_be_synchronized_is_refused_on_several_towers():
    def network():
        return keras.Sequential([layers.BatchNormalization(synchronized=True), layers.Dense(2)])

    with pytest.raises(launcher.InputError, match="trainer.sync_batch_norm"):
        launcher.run(with_network(lambda x: KerasModel(network)(x)), set=["trainer.cpu_towers=2"])


@pytest.mark.slow
def test_a_layers_operators_compare_values():
    class Signs(layers.Layer):
        def call(self, x):
            signs = keras.ops.sign(x)
            alike = keras.ops.cast(signs[:, :1] == signs, "float32")
            return alike + 2 * keras.ops.cast(signs != 1, "float32")

    class Comparing(Linear):
        def network(self, x):
            current_tower().report(signs=KerasModel(Signs)(x))
            return super().network(x)

    launcher.run(Comparing, dir="run", set=ONE_STEP)
    expected = ((X[:, :1] > 0) == (X > 0)) + 2 * (X <= 0)
    np.testing.assert_array_equal(launcher.load("run")(X)["signs"], expected)
