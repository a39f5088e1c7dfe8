"""The small model that the doctor trains. It has one of each thing that must resume exactly."""

import os
import signal

import numpy as np
import tensorflow as tf
import tensorpack

from launcher.dataflows.examples import Example, Examples
from launcher.distributed.collectives import BUCKET_BYTES
from launcher.models.base.experiment import Experiment
from launcher.models.base.tower import current_tower
from launcher.models.layers.batch_norm import conv_bn
from launcher.models.layers.linear import dense, flatten

KILL_STEP = "LAUNCHER_DOCTOR_KILL_STEP"  # the variable that names the step after which it dies
_SIDE, _CLASSES = 16, 4


class _Stripes(Examples):
    """Noise, with a bright stripe whose place is the class."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def load(self, index: int, rng: np.random.Generator) -> Example:
        image, label = rng.integers(0, 128, (_SIDE, _SIDE, 3), np.uint8), index % _CLASSES
        image[label * _SIDE // _CLASSES] += 127
        return image, np.array(label, np.int32)


class _Kill(tensorpack.Callback):
    def _trigger_step(self) -> None:
        if str(self.global_step) == os.environ.get(KILL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)


class ProbeModel(Experiment):
    """Two convolutions with BatchNorm and max-pooling, dropout, and a linear layer.

    Under the replicated trainer, a wide layer fills a whole bucket of gradients.
    """

    def inputs(self) -> list[tf.TensorSpec]:
        image = tf.TensorSpec([None, _SIDE, _SIDE, 3], tf.uint8, "image")
        return [image, tf.TensorSpec([None], tf.int32, "label")]

    def dataflow(self, training: bool) -> Examples:
        return _Stripes(200 if training else 37)

    def build_graph(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        x = tf.cast(images, tf.float32) / 128 - 1
        for name in ("first", "second"):
            x = tf.nn.max_pool2d(tf.nn.relu(conv_bn(name, x, 16, 3)), 2, 2, "VALID")
        features = tf.nn.dropout(flatten(x), 0.2) if self.training else flatten(x)
        logits = dense("linear", features, _CLASSES)
        if self.config.trainer.type == "replicated":  # NCCL chooses its algorithm by a sum's size.
            wide = dense("wide", features, BUCKET_BYTES // 4 // features.shape[1])
            logits += tf.reduce_mean(
                tf.reshape(tf.tanh(wide), [tf.shape(wide)[0], _CLASSES, -1]), 2
            )
        loss = -tf.reduce_sum(tf.one_hot(labels, _CLASSES) * tf.nn.log_softmax(logits), axis=1)
        current_tower().report(logits=logits, loss=loss)
        return tf.reduce_mean(loss)

    def callbacks(self) -> list[tensorpack.Callback]:
        return [_Kill()]
