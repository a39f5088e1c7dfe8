"""A small classifier, with the bug that model.bug names. Each bug's line ends in its name."""

import numpy as np
import tensorflow as tf
from tensorpack import Conv2D, FullyConnected, MaxPooling

import launcher


class PlantedSettings(launcher.ModelSettings):
    num_labels: int | None = None
    bug: str = ""


def printing_its_shape(x):
    tf.print("in a function", tf.shape(x))
    return x


@tf.custom_gradient
def printing_its_gradient(x):
    def gradient(incoming):
        tf.print("backwards")
        return incoming

    return tf.identity(x), gradient


class Planted(launcher.ImageExperiment):
    Settings = PlantedSettings
    defaults = {
        "model": {"learning_rate": 1e-3, "image_shape": [16, 16]},
        "dataset": {"limit_train": 64, "limit_val": 16},
        "trainer": {"batch_size": 16, "max_epochs": 1},
    }

    def build_graph(self, images, labels):
        bug, count = self.settings.bug, self.settings.num_labels
        x = tf.cast(images, tf.float32) / (1 if bug == "unscaled" else 255)
        x = Conv2D("conv0", x, 8, 3, activation=tf.nn.relu)
        launcher.breakpoint(x=x, labels=labels)  # breakpoint
        if bug == "detached":
            x = tf.stop_gradient(x)
        x = MaxPooling("pool", Conv2D("conv1", x, 16, 3, activation=tf.nn.relu), 2)
        if bug == "shape":
            x = tf.matmul(tf.reshape(x, [-1, 1024]), tf.ones([1000, 8]))  # shape
        if bug == "log":
            x = tf.math.log(x)  # log
        if bug == "root":
            x = tf.sqrt(x)  # root
        logits = FullyConnected("linear", x, 2 if bug == "outputs" else count)
        if bug == "index":
            logits += tf.gather(tf.zeros([1, count]), labels)  # index
        if bug == "print":
            tf.print("labels", tf.shape(labels), self.training)
            tf.cond(labels[0] >= 0, lambda: tf.print("in a cond"), tf.no_op)
            logits = printing_its_gradient(tf.function(printing_its_shape)(logits))
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        launcher.current_tower().report(logits=logits)
        return tf.reduce_mean(loss)


class Numbers(launcher.Examples):
    def __len__(self):
        return 32

    def load(self, index, rng):
        return [np.float32([index - 21])]

    def name(self, index):
        return f"number-{index}.txt"


class OneBadExample(launcher.Experiment):
    defaults = {"trainer": {"batch_size": 8, "max_epochs": 1}}

    def inputs(self):
        return [tf.TensorSpec([None, 1], tf.float32, "x")]

    def dataflow(self, training):
        return Numbers() if training else None

    def build_graph(self, x):
        masked = tf.exp(x + tf.constant([-np.inf]))  # an infinity that does no harm
        inverse = 1 / x  # inverse
        return tf.reduce_mean(tf.square(FullyConnected("linear", masked + inverse, 1)))


class BadGradient(OneBadExample):
    def build_graph(self, x):
        weight = tf.compat.v1.get_variable("weight", [], initializer=tf.zeros_initializer())
        return tf.sqrt(tf.square(weight))
