"""Experiments so small that NumPy can follow them, written as a user would."""

import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorpack
from tensorpack.tfutils.summary import add_moving_summary

from launcher import Examples, Experiment, Mean, ModelSettings, Objective, current_tower
from launcher.models.layers.batch_norm import batch_norm
from launcher.models.layers.linear import dense
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import filled_variable

tfv1 = tf.compat.v1

X = np.random.default_rng(1).normal(size=(64, 3)).astype(np.float32)
Y = (X @ [[1, -2], [0.5, 1], [-1, 0]] + 0.3).astype(np.float32)


class Rows(Examples):
    def __init__(self, count, training):
        self.count, self.training = count, training

    def __len__(self):
        return self.count

    def load(self, index, rng):
        act = os.environ.get("TOY_ACT", "")
        if act == "signal in evaluation" and not self.training and index == 6:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.1)
        if act in ("raise", "exit") and self.training and index == 6:
            raise ZeroDivisionError("the user's bug") if act == "raise" else SystemExit(0)
        if act == "slow":
            time.sleep(0.04)
        return X[index], Y[index]

    def name(self, index):
        return f"row-{index}.dat"

    def fingerprint(self):
        return os.environ.get("TOY_DATA", "same")


class ToySettings(ModelSettings):
    learning_rate: float = 0.05
    pull: float = 0.0
    scores: tuple[str, ...] = ()
    bad_step: int = -1
    gain: float = 1.0


class Linear(Experiment):
    """The mean square of x W + b - y, plus pull times the sum of b."""

    Settings = ToySettings
    defaults = {"trainer": {"batch_size": 8, "steps_per_epoch": 4, "max_epochs": 2}}
    hyperparameters = ("pull",)

    def inputs(self):
        return [
            tf.TensorSpec([None, 3], tf.float32, "x"),
            tf.TensorSpec([None, 2], tf.float32, "y"),
        ]

    def dataflow(self, training):
        return Rows(64 if training else 13, training)

    def network(self, x):
        return tf.cast(dense("linear", x, 2), tf.float32)

    def build_graph(self, x, y):
        tower, logits = current_tower(), self.network(x)
        loss = tf.reduce_mean(tf.square(logits - y), axis=1) * self.settings.gain
        tower.report(loss=loss, logits=logits)
        if self.training:
            places = tf.cast(tower.offset + tf.range(tf.shape(x)[0]) + 1, tf.float32)
            tower.track(order=tf.reduce_mean(x[:, 0] * places))  # changes if examples change places
            loss += tf.where(
                tf.equal(tf.cast(tower.step, tf.int32) + 1, self.settings.bad_step), np.nan, 0.0
            )
        return tf.reduce_mean(loss) + self.hyperparameter("pull") * tf.reduce_sum(
            filled_variable("offset", [2])
        )


class Normalised(Linear):
    def network(self, x):
        def block(x):
            return x + tf.tanh(
                batch_norm(tf.reshape(dense("inner", tf.reshape(x, [-1, 3]), 3), [-1, 1, 1, 3]))
            )

        x = recompute_grad("block", block, batch_norm(tf.reshape(x, [-1, 1, 1, 3])))
        return super().network(tf.reshape(x, [-1, 3]))


class Scripted(Linear):
    """After step n, the validation score is scores[n - 1]."""

    defaults = {"trainer": {"batch_size": 8, "steps_per_epoch": 1}}
    best_metric = "score"

    def build_graph(self, x, y):
        steps = filled_variable("steps", [], trainable=False)
        if self.training:
            current_tower().after_step([], lambda: [(steps, steps + 1)])
        else:
            current_tower().report(
                score=tf.gather(
                    [float(score) for score in self.settings.scores], tf.cast(steps, tf.int32) - 1
                )
            )
        return super().build_graph(x, y)

    def metrics(self):
        return [Mean("score")]


class Tied(Scripted):
    """Its metric never changes, and its validation loss follows `scores`."""

    best_metric = "constant"

    def build_graph(self, x, y):
        cost, tower = super().build_graph(x, y), current_tower()
        if not self.training:
            tower.report(loss=tower.outputs["score"], constant=tf.ones([]))
        return cost

    def metrics(self):
        return [Mean("constant", "loss")]


class Maximised(Scripted):
    best_mode = "max"


class Stuck(Linear):
    """Its second step stays inside TensorFlow for a very long time."""

    def build_graph(self, x, y):
        rounds = tf.cast(current_tower().step, tf.int64) * 10**12
        spun = tf.while_loop(lambda n: n < rounds, lambda n: [n + 1], [tf.zeros([], tf.int64)])[0]
        return super().build_graph(x, y) + 0 * tf.cast(spun, tf.float32)

    def callbacks(self):
        marker = tensorpack.CallbackFactory()
        marker._trigger_step = Path("stepped").touch
        return [marker]


class Existing(tensorpack.ModelDesc):
    """Plain tensorpack, which knows nothing of the launcher."""

    def inputs(self):
        return [
            tf.TensorSpec([None, 4, 4, 1], tf.float32, "input"),
            tf.TensorSpec([None], tf.int32, "label"),
        ]

    def build_graph(self, images, labels):
        x = tensorpack.BatchNorm("bn", tensorpack.Conv2D("conv", images, 4, 3, use_bias=False))
        logits = tensorpack.FullyConnected(
            "linear", tensorpack.Dropout(tensorpack.MaxPooling("pool", x, 2), rate=0.3), 2
        )
        tf.cast(
            tf.not_equal(tf.argmax(logits, 1, tf.int32), labels),
            tf.float32,
            name="incorrect_vector",
        )
        cost = tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), name="cost"
        )
        add_moving_summary(cost)
        current_tower().report(logits=logits)
        return cost

    def optimizer(self):
        return tfv1.train.AdamOptimizer(
            tfv1.get_variable("learning_rate", initializer=0.01, trainable=False)
        )


def existing_dataflow(count):
    images = np.random.default_rng(0).normal(size=(count, 4, 4, 1))
    points = [[image, int(image.sum() > 0)] for image in images]
    return tensorpack.BatchData(tensorpack.DataFromList(points, shuffle=False), 4, remainder=True)


class Adopted(Experiment, Existing):
    defaults = {"trainer": {"batch_size": 8, "max_epochs": 2}}

    def dataflow(self, training):
        return existing_dataflow(32 if training else 11)

    def metrics(self):
        return [Mean("loss"), tensorpack.ClassificationError(summary_name="error")]

    def callbacks(self):
        stock = tensorpack.InferenceRunner(
            existing_dataflow(8), tensorpack.ScalarStats("cost", prefix="stock")
        )
        return [stock, tensorpack.ScheduledHyperParamSetter("learning_rate", [(1, 0.002)])]


class StockSchedule(Linear):
    def callbacks(self):
        return [tensorpack.ScheduledHyperParamSetter("learning_rate", [(1, 0.002)])]


class Misnamed(Linear):
    best_metric = "los"

    def metrics(self):
        return [Mean("loss")]


class Peeking(Linear):
    """Writes down a step's input beside what the tower saw.

    With a gain of 2, it also looks between steps.
    """

    def network(self, x):
        return super().network(tf.identity(x, "seen"))

    def callbacks(self):
        during = tensorpack.ProcessTensors(
            ["x:0", "seen:0"], lambda x, seen: np.save("peeked", [x, seen])
        )
        between = tensorpack.CallbackFactory(
            trigger=lambda callback: callback.trainer.sess.run("seen:0")
        )
        return [during, between] if self.settings.gain == 2 else [during]


class StoppedByTheChief(Linear):
    def callbacks(self):
        def stop(_):
            raise tensorpack.StopTraining

        return [tensorpack.CallbackFactory(trigger=stop)]


class Hold(tensorpack.Callback):
    """Makes the file `holding`, and waits, while the file `hold` names this step or an earlier."""

    def _trigger_step(self):
        with contextlib.suppress(FileNotFoundError):
            while int(Path("hold").read_text()) <= self.global_step:
                Path("holding").touch()
                time.sleep(0.01)


class BumpySettings(ToySettings):
    learning_rate: float = 0.7
    val_rows: int = 13


class Bumpy(Linear):
    """Its rate is so high that its score goes up and down. It draws a picture after each epoch."""

    Settings = BumpySettings

    def dataflow(self, training):
        rows = Rows(64 if training else self.settings.val_rows, training)
        rows.fingerprint = lambda: str(len(rows))
        return rows

    def callbacks(self):
        def log(callback):
            callback.trainer.monitors.put_image("grey", np.full((1, 2, 2, 1), 9, np.uint8))
            callback.trainer.monitors.put_scalar("val_rows", self.settings.val_rows)

        return [tensorpack.CallbackFactory(trigger=log), Hold()]


class Gated(Linear):
    """After each step it makes the file `waiting`, and waits until there is a file `open`."""

    def callbacks(self):
        def wait():
            Path("waiting").touch()
            while not Path("open").exists():
                time.sleep(0.01)

        gate = tensorpack.CallbackFactory()
        gate._trigger_step = wait
        return [gate]


W0 = np.array([[0.5, -0.25], [0.1, 0.3], [-0.4, 0.2]], np.float32)
TRAINERS = {
    "simple": [],
    "replicated": ["trainer.type=replicated", "trainer.cpu_towers=2"],
    "parameter-server": ["trainer.type=parameter-server", "trainer.cpu_towers=2"],
}


class Known(Linear):
    """The mean square of x w - y, from w = W0."""

    def build_graph(self, x, y):
        logits = x @ tfv1.get_variable("w", initializer=W0)
        loss = tf.reduce_mean(tf.square(logits - y), axis=1)
        current_tower().report(loss=loss, logits=logits)
        return tf.reduce_mean(loss)


def known_gradient(w, rows):
    return X[rows].T @ (X[rows] @ w - Y[rows]) / len(rows)


def poisoned(x, bad_step):
    """Give x, or NaN in place of the last example of the batch of `bad_step`."""
    tower = current_tower()
    is_last = tf.equal(tower.offset + tf.range(tf.shape(x)[0]), 7)
    is_bad = is_last & tf.equal(tf.cast(tower.step, tf.int32) + 1, bad_step)
    return tf.where(is_bad[:, None], np.nan, x)


class Poisoned(Known):
    def build_graph(self, x, y):
        return super().build_graph(poisoned(x, self.settings.bad_step) if self.training else x, y)

    def callbacks(self):
        return [Hold()]


class PoisonedNorms(Normalised):
    """The bad example also reaches the launcher's BatchNorm and tensorpack's."""

    def network(self, x):
        x = poisoned(x, self.settings.bad_step) if self.training else x
        return super().network(tensorpack.BatchNorm("stock", x))

    def callbacks(self):
        return [Hold()]


class Hungry(Normalised):
    """Asks for TOY_BYTES of memory for each example, and never touches them."""

    def network(self, x):
        shape = [tf.shape(x)[0], int(os.environ.get("TOY_BYTES", 4)) // 4]
        with tf.control_dependencies([tf.raw_ops.Empty(shape=shape, dtype=tf.float32)]):
            return super().network(tf.identity(x))

    def callbacks(self):
        return [Hold()]


D0 = np.array([0.3, -0.6], np.float32)


class GAN(Linear):
    """The generator makes x g of x, and the critic scores v d, to tell that from y."""

    def losses(self, x, y):
        fake = x @ tfv1.get_variable("generator/g", initializer=W0)
        d = tfv1.get_variable("critic/d", initializer=D0)
        on_real, on_fake = (tf.reduce_sum(v * d, axis=1) for v in (y, fake))
        critic = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
        return critic, tf.reduce_mean(tf.nn.softplus(-on_fake))

    def build_graph(self, x, y):
        critic, generator = self.losses(x, y)
        return [
            Objective("critic", critic, "^critic/", self.critics_optimizer()),
            Objective(
                "generator", generator, ["^generator/"], self.generators_optimizer(), every=2
            ),
        ]

    def critics_optimizer(self):
        return None

    generators_optimizer = critics_optimizer

    def metrics(self):
        return [Mean("loss", "critic_loss")]


class NoisyGAN(GAN):
    def losses(self, x, y):
        return super().losses(x + current_tower().noise("z", [3]), tf.nn.dropout(y, 0.1))

    def generators_optimizer(self):
        return tfv1.train.AdamOptimizer(0.01)


class ShuffledGAN(NoisyGAN):
    """Its validation data is a DataFlow whose order differs between hosts."""

    def dataflow(self, training):
        return Rows(64, True) if training else tensorpack.DataFromList(list(zip(X[:29], Y[:29])))

    def build_graph(self, x, y):
        current_tower().report(first=x[:, 0])
        return super().build_graph(x, y)

    def losses(self, x, y):
        return GAN.losses(self, x + current_tower().noise("z", [3]), y)

    def metrics(self):
        return [tensorpack.ScalarStats(["loss", "first"])]
