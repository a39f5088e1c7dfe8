"""Style transfer: python -m launcher run examples/style_transfer.py:StyleTransfer

A small network learns to repaint images (Johnson, Alahi and Fei-Fei 2016), as judged by the
features of a frozen one. To need no download, that one is random, which is enough for colour and
fine texture. For more, return layers of keras.applications.VGG16 from `features`.
"""

import keras
import numpy as np
import skimage.data
import tensorflow as tf

import launcher
from launcher import layers

STYLE = skimage.data.immunohistochemistry()[None, 128:256, :128].astype(np.float32) / 255


class Settings(launcher.ModelSettings):
    style_weight: float = 100.0
    """How much the style counts against the content."""


def features() -> keras.Model:
    x = images = keras.Input((None, None, 3))
    maps = []
    for channels, stride in ((32, 1), (64, 2), (64, 2)):
        conv = keras.layers.Conv2D(channels, 3, stride, kernel_initializer="he_normal")
        maps.append(x := keras.layers.ReLU()(conv(x)))
    return keras.Model(images, maps, trainable=False)


def gram(maps: tf.Tensor) -> tf.Tensor:
    return tf.einsum("nhwc,nhwd->ncd", maps, maps) / (maps.shape[1] * maps.shape[2])


class StyleTransfer(launcher.ImageExperiment):
    Settings = Settings
    defaults = {
        "model": {"image_shape": [32, 32, 3], "learning_rate": 0.003},
        "dataset": {"limit_val": 256},
        "trainer": {"batch_size": 16, "steps_per_epoch": 200, "max_epochs": 5},
    }

    def repaint(self, images: tf.Tensor) -> tf.Tensor:
        def block(x: tf.Tensor) -> tf.Tensor:
            return x + layers.conv_bn("b", tf.nn.relu(layers.conv_bn("a", x, 16)), 16)

        x = tf.nn.relu(layers.conv_bn("stem", tf.cast(images, tf.float32) / 255 - 0.5, 16, 5))
        for number in range(2):
            x = layers.recomputed(f"block{number}", block, x)
        return tf.sigmoid(tf.cast(layers.conv("out", x, 3), tf.float32))

    def build_graph(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        frozen, painted = launcher.KerasModel(features), self.repaint(images)
        made, given, style = (
            frozen(x - 0.5)
            for x in (painted, tf.cast(images, tf.float32) / 255, tf.constant(STYLE))
        )
        content = tf.reduce_mean(tf.square(made[-1] - given[-1]), [1, 2, 3])
        gaps = [tf.square(gram(ours) - gram(theirs)) for ours, theirs in zip(made, style)]
        texture = tf.add_n([tf.reduce_mean(gap, [1, 2]) for gap in gaps])
        loss = content + self.settings.style_weight * texture
        launcher.current_tower().report(loss=loss, content=content, texture=texture)
        return tf.reduce_mean(loss)

    def metrics(self) -> list[launcher.Mean]:
        return [launcher.Mean("loss", "content", "texture")]

    def served_inputs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([None, None, None, 3], tf.uint8, "image")]  # of any size

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"painted": self.repaint(images)}
