"""A DCGAN (Radford, Metz and Chintala 2016): python -m launcher run examples/dcgan.py:DCGAN

Each epoch's samples go into the run's images/ folder. Try --set dataset.name=fashion-mnist.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import launcher

NOISE = 64
LAYER = {"padding": "same", "kernel_initializer": "random_normal"}


class SlicedWasserstein(launcher.Metric):
    """How far the generated images are from the real ones, along 256 random directions."""

    def measure(self, real: np.ndarray, fake: np.ndarray) -> None:
        directions = np.random.default_rng(0).normal(size=(real[0].size, 256))
        directions /= np.linalg.norm(directions, axis=0)
        for name, images in (("real", real), ("fake", fake)):
            self.keep(name, images.reshape(len(images), -1) @ directions)

    def scores(self) -> dict[str, float]:
        real, fake = (np.sort(self.kept(name), axis=0) for name in ("real", "fake"))
        return {"distance": np.abs(real - fake).mean()}


class DCGAN(launcher.ImageExperiment):
    defaults = {
        "model": {"image_shape": [28, 28], "learning_rate": 5e-4},
        "dataset": {"limit_val": 1000},
        "trainer": {"batch_size": 32, "momentum": 0.5, "steps_per_epoch": 300, "max_epochs": 5},
    }
    best_metric = "distance"

    def generator(self) -> keras.Model:
        height, width, channels = self.settings.image_shape
        grid = (height // 4, width // 4, 64)
        return keras.Sequential(
            [
                layers.Dense(int(np.prod(grid)), use_bias=False),
                layers.Reshape(grid),
                layers.BatchNormalization(momentum=0.9),
                layers.ReLU(),
                layers.Conv2DTranspose(32, 4, 2, use_bias=False, **LAYER),
                layers.BatchNormalization(momentum=0.9),
                layers.ReLU(),
                layers.Conv2DTranspose(channels, 4, 2, activation="tanh", **LAYER),
            ]
        )

    def discriminator(self) -> keras.Model:
        convolutions = [layers.Conv2D(n, 4, 2, activation="leaky_relu", **LAYER) for n in (32, 64)]
        return keras.Sequential([*convolutions, layers.Flatten(), layers.Dense(1)])

    def build_graph(self, images: tf.Tensor, labels: tf.Tensor) -> list[launcher.Objective]:
        tower, judge = launcher.current_tower(), launcher.KerasModel(self.discriminator)
        real = tf.cast(images, tf.float32) / 127.5 - 1
        fake = launcher.KerasModel(self.generator)(tower.noise("z", [NOISE]))
        tower.report(real=real, fake=fake)
        row = tf.concat(tf.unstack(fake[:8]), axis=1) if self.training else fake[0]
        tf.compat.v1.summary.image("samples", tf.cast(127.5 * (row[None] + 1), tf.uint8))

        on_real, on_fake = judge(real), judge(fake)
        told_apart = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
        found_out = tf.reduce_mean(tf.nn.softplus(-on_fake))
        return [
            launcher.Objective("discriminator", told_apart, "^discriminator/"),
            launcher.Objective("generator", found_out, "^generator/"),
        ]

    def metrics(self) -> list[launcher.Metric]:
        losses = launcher.Mean("discriminator_loss", "generator_loss")
        return [SlicedWasserstein("real", "fake"), losses]

    def served_inputs(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec([None, NOISE], tf.float32, "noise")]

    def serve(self, noise: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"images": (launcher.KerasModel(self.generator)(noise) + 1) / 2}
