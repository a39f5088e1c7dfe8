"""Experiments as a user of release 0.2.0 writes them, with its public names alone."""

import os
import signal
import time

import launcher  # before TensorFlow
import keras
import numpy as np
import tensorflow as tf
import tensorpack
import user_layers

tfv1 = tf.compat.v1

FEATURES = np.random.default_rng(5).normal(size=(61, 4)).astype(np.float32)
TARGETS = np.tanh(FEATURES[:, :2] - FEATURES[:, 2:] / 2)
SHORT = {"trainer": {"batch_size": 8, "steps_per_epoch": 4, "max_epochs": 3}}


class Rows(launcher.Examples):
    def __init__(self, first, count):
        self.first, self.count = first, count

    def __len__(self):
        return self.count

    def load(self, index, rng):
        return {"features": FEATURES[self.first + index], "target": TARGETS[self.first + index]}

    def name(self, index):
        return f"row-{self.first + index}"

    def fingerprint(self):
        return f"{self.count} rows from {self.first}"


class CollatedRows(Rows):
    def collate(self, examples):
        return [np.stack([row[name] for row in examples]) for name in ("features", "target")]


class WorstError(launcher.Metric):
    def measure(self, errors):
        self.add("examples", len(errors))
        self.keep("errors", errors)

    def scores(self):
        return {"worst": self.kept("errors").max(), "examples": self.sums["examples"]}


class StepTally(tensorpack.Callback):
    """Logs the sum of all step numbers so far, which is right only if its state is restored."""

    state_name = "tally"
    total = 0

    def get_state(self):
        return {"total": self.total}

    def set_state(self, state):
        self.total = state["total"]

    def _trigger_step(self):
        self.total += self.global_step

    def _trigger_epoch(self):
        self.trainer.monitors.put_scalar("tally", self.total)


class RegressorSettings(launcher.ModelSettings):
    width: int = 6
    """Units of the hidden layer."""
    shrink: float = 0.01
    """The weight of the penalty on the outputs."""
    bad_step: int = -1
    """The step whose loss is not finite."""


class Regressor(launcher.Experiment):
    Settings = RegressorSettings
    defaults = SHORT
    best_metric, best_mode = "error", "min"
    hyperparameters = ("shrink",)
    head = ("^out/",)
    served_outputs = ("prediction",)

    def inputs(self):
        return [
            tf.TensorSpec([None, 4], tf.float32, "features"),
            tf.TensorSpec([None, 2], tf.float32, "target"),
        ]

    def dataflow(self, training):
        return Rows(0, 48) if training else CollatedRows(48, 13)

    def build_graph(self, features, targets):
        tower = launcher.current_tower()
        hidden = user_layers.hidden_layer(features, self.settings.width)
        if self.training:
            hidden = tf.nn.dropout(hidden, 0.2) + 0.1 * tower.noise("shake", [self.settings.width])
        hidden = tf.cast(tf.cast(hidden, tower.dtype), tf.float32)
        prediction = tensorpack.FullyConnected("out", hidden, 2)
        error = tf.reduce_mean(tf.square(prediction - targets), axis=1)
        tower.report(prediction=prediction, error=error)
        seen = tfv1.get_variable("seen", initializer=0.0, trainable=False)
        loss = tf.reduce_mean(error)
        if self.training:
            share = tower.all_sum(tf.reduce_sum(error)) / self.config.trainer.batch_size
            tower.track(share=share, highest=tf.reduce_max(tower.all_gather(error)))
            tower.after_step([tf.reduce_sum(features)], lambda total: [(seen, seen + total)])
            is_bad = tf.equal(tower.step + 1, self.settings.bad_step)
            loss += tf.where(is_bad, np.nan, 0.0)
        return loss + self.hyperparameter("shrink") * tf.reduce_mean(tf.square(prediction))

    def metrics(self):
        return [launcher.Mean("error"), WorstError("error")]

    def callbacks(self):
        return [StepTally()]


class StopTheSweep(tensorpack.Callback):
    def _trigger_step(self):
        if os.environ.get("STOP_THE_SWEEP") and self.global_step == 6:
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(3)  # until the sweep has passed the signal on


class Swept(Regressor):
    def callbacks(self):
        return [StopTheSweep()] if self.settings.width == 5 else []


class Existing(tensorpack.ModelDesc):
    def __init__(self, width):
        self.width = width

    def inputs(self):
        return Regressor.inputs(self)

    def build_graph(self, features, targets):
        hidden = tensorpack.FullyConnected("hidden", features, self.width, activation=tf.tanh)
        prediction = tf.identity(tensorpack.FullyConnected("out", hidden, 2), "prediction")
        return tf.reduce_mean(tf.square(prediction - targets), name="cost")

    def optimizer(self):
        rate = tfv1.get_variable("learning_rate", initializer=0.05, trainable=False)
        return tfv1.train.MomentumOptimizer(rate, 0.9)


class Ported(launcher.Experiment, Existing):
    """A pass over its DataFlow takes six steps."""

    Settings = RegressorSettings
    defaults = SHORT
    best_metric = "cost"
    served_outputs = ("prediction",)

    def dataflow(self, training):
        points = [list(point) for point in zip(FEATURES, TARGETS)]
        flow = tensorpack.DataFromList(points[:48] if training else points[48:], shuffle=False)
        return tensorpack.BatchData(flow, 4, remainder=True)

    def metrics(self):
        return [tensorpack.ScalarStats("cost")]

    def callbacks(self):
        return [tensorpack.ScheduledHyperParamSetter("learning_rate", [(2, 0.01)])]


class ClassifierSettings(launcher.ModelSettings):
    num_labels: int | None = None
    """The number of classes."""


class KerasClassifier(launcher.ImageExperiment):
    Settings = ClassifierSettings

    def network(self):
        layers = keras.layers
        return keras.Sequential(
            [
                layers.Conv2D(3, 3, 2, use_bias=False),
                layers.BatchNormalization(momentum=0.8),
                layers.Flatten(),
                layers.Dropout(0.2),
                layers.Dense(self.settings.num_labels, kernel_regularizer="l2"),
            ]
        )

    def build_graph(self, images, labels):
        network = launcher.KerasModel(self.network, name="network")
        logits = network(tf.cast(images, tf.float32) / 255, training=self.training)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        launcher.current_tower().report(logits=logits, loss=loss)
        return tf.reduce_mean(loss)


class Layered(launcher.ImageExperiment):
    Settings = ClassifierSettings

    def build_graph(self, images, labels):
        layers, x = launcher.layers, tf.cast(images, tf.float32) / 255
        x = layers.batch_norm("norm", layers.conv("conv", layers.conv_bn("stem", x, 3), 3))
        x = layers.recomputed("block", lambda x: x + layers.conv_bn("inner", x, 3), x)
        maps = [layers.resnet("resnet", x)[-1], layers.unet_encoder("unet", x)[-1]]
        pooled = tf.concat([tf.reduce_mean(found, [1, 2]) for found in maps], 1)
        logits = layers.dense("linear", pooled, self.settings.num_labels)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


class GAN(Regressor):
    best_metric = "gap"
    served_outputs = ()

    def generate(self, noise):
        with tfv1.variable_scope("generator", reuse=tfv1.AUTO_REUSE):
            return tensorpack.FullyConnected("out", user_layers.hidden_layer(noise, 5), 2)

    def judge(self, points):
        with tfv1.variable_scope("critic", reuse=tfv1.AUTO_REUSE):
            return tensorpack.FullyConnected("out", user_layers.hidden_layer(points, 5), 1)

    def build_graph(self, features, targets):
        fake = self.generate(launcher.current_tower().noise("z", [3]))
        launcher.current_tower().report(gap=tf.abs(fake - targets))
        on_real, on_fake = self.judge(targets), self.judge(fake)
        told_apart = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
        return [
            launcher.Objective("critic", told_apart, variables="^critic/"),
            launcher.Objective(
                name="generator",
                loss=tf.reduce_mean(tf.nn.softplus(-on_fake)),
                variables=["^generator/"],
                optimizer=lambda: keras.optimizers.SGD(0.05, 0.5),
                every=2,
            ),
        ]

    def metrics(self):
        return [launcher.Mean("gap", "critic_loss", "generator_loss")]

    def served_inputs(self):
        return [tf.TensorSpec([None, 3], tf.float32, "noise")]

    def serve(self, noise):
        return {"points": self.generate(noise)}


class Signs(launcher.Quantizer):
    input_dim, num_codes, codes_per_vector = 1, 2, 1

    def quantize(self, z, commitment_cost):
        codes = tf.cast(z[..., 0] > 0, tf.int32)
        return z + tf.stop_gradient(self.vectors(codes) - z), codes, 0.0

    def vectors(self, codes):
        return 2 * tf.cast(codes, tf.float32)[..., None] - 1

    def code_vectors(self, weights):
        return np.float32([[-1], [1]])


class Binary(launcher.VQVAE):
    quantizers = {"signs": Signs}
    defaults = {"model": {"quantizer": "signs", "num_hiddens": 4, "num_layers": 1}}
