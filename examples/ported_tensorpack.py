"""A tensorpack script, ported: python -m launcher run examples/ported_tensorpack.py:Faces

All above `Faces` is plain tensorpack. It tells faces from other patches of photographs.
"""

import numpy as np
import skimage.data
import tensorflow.compat.v1 as tf
import tensorpack as tp
from tensorpack import imgaug
from tensorpack.tfutils.summary import add_moving_summary

import launcher


class Model(tp.ModelDesc):
    def __init__(self, width: int = 32) -> None:
        self.width = width

    def inputs(self) -> list[tf.TensorSpec]:
        image = tf.TensorSpec([None, 24, 24], tf.float32, "image")
        return [image, tf.TensorSpec([None], tf.int32, "label")]

    def build_graph(self, image: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        x = image[..., None] - 0.5
        with tp.argscope(tp.Conv2D, kernel_size=3, strides=2, activation=tp.BNReLU):
            x = tp.Conv2D("conv1", tp.Conv2D("conv0", x, self.width), 2 * self.width)
        logits = tp.FullyConnected("linear", tp.Dropout(x, rate=0.5), 2)
        tf.nn.softmax(logits, name="probabilities")

        cost = tf.losses.sparse_softmax_cross_entropy(label, logits)
        cost = tf.identity(cost, "cross_entropy")
        right = tf.cast(tf.equal(tf.argmax(logits, 1, output_type=tf.int32), label), tf.float32)
        add_moving_summary(tf.reduce_mean(right, name="accuracy"))
        return cost + 1e-4 * tp.regularize_cost(".*/W", tf.nn.l2_loss)

    def optimizer(self) -> tf.train.Optimizer:
        rate = tf.get_variable("learning_rate", initializer=1e-3, trainable=False)
        adam = tf.train.AdamOptimizer(rate)
        return tp.optimizer.apply_grad_processors(adam, [tp.gradproc.GlobalNormClip(5)])


def get_data(training: bool) -> tp.DataFlow:
    patches = skimage.data.lfw_subset().astype(np.float32)  # 100 faces, then 100 others
    points = [[patch, int(n < 100)] for n, patch in enumerate(patches) if (n % 4 > 0) == training]
    crop = imgaug.RandomCrop(24) if training else imgaug.CenterCrop(24)
    flip = imgaug.Flip(horiz=True, prob=0.5 * training)
    flow = tp.AugmentImageComponent(tp.DataFromList(points, shuffle=training), [crop, flip])
    return tp.MultiProcessRunnerZMQ(tp.BatchData(flow, 16, remainder=not training), 2)


class Settings(launcher.ModelSettings):
    width: int = 32
    """Channels of the first convolution. It reaches Model.__init__ by its name."""


class Faces(launcher.Experiment, Model):
    """What the script's TrainConfig used to say."""

    Settings = Settings
    defaults = {"trainer": {"batch_size": 16, "steps_per_epoch": 200, "max_epochs": 10}}
    best_metric = "cross_entropy"
    served_outputs = ("probabilities",)

    def dataflow(self, training: bool) -> tp.DataFlow:
        return get_data(training)

    def metrics(self) -> list[tp.Inferencer]:
        return [tp.ScalarStats(["cross_entropy", "accuracy"])]

    def callbacks(self) -> list[tp.Callback]:
        return [tp.ScheduledHyperParamSetter("learning_rate", [(7, 1e-4)])]
