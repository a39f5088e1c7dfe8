"""Variational autoencoder: Kingma and Welling, "Auto-Encoding Variational Bayes", 2014."""

import math
from typing import Annotated, Literal, Self

import numpy as np
import tensorflow as tf
from pydantic import model_validator
from tensorpack import Callback, Inferencer

from launcher import ImageExperiment, Mean, current_tower
from launcher.callbacks.image_summary import ImageSummary
from launcher.callbacks.pictures import reconstruction_grid
from launcher.config.schema import Config
from launcher.config.settings import MUTABLE_ON_RESUME, Count, Natural, NonNegative, Positive
from launcher.config.trainer import Schedule
from launcher.core.arrays import Array, Weights, generator
from launcher.models.base import fid
from launcher.models.base.augmented import AugmentedDataset
from launcher.models.base.capabilities import (
    BLOCK,
    Draw,
    SampleOptions,
    Sampler,
    Samples,
    sample_picture,
)
from launcher.models.base.context import Dependency
from launcher.models.base.predictor import TowerFunction
from launcher.models.layers.autoencoder import residual_stack
from launcher.models.layers.image_losses import psnr, ssim
from launcher.models.layers.linear import conv, conv_transpose, dense, flatten, to_float, to_pixels
from launcher.models.layers.variables import filled_variable, random_variable, scope

_FIRST_SPREAD = 0.5  # of the means of a mixture prior


class VAEDataset(AugmentedDataset):
    binarizer: bool | Literal["dynamic"] = False
    """true: pixels above a half are 1, the rest 0. dynamic: each pixel is drawn anew, with its
    value as its probability.
    """


class VAESettings(fid.FidSettings):
    mode: Literal["conv", "mlp"] = "conv"
    """conv or mlp."""
    latent_dim: Count = 32
    """The length of z."""
    num_hiddens: Count | None = None
    """Units of each mlp layer, or channels of the widest conv layer. null: 512, or 64."""
    num_layers: Count = 2
    """Hidden layers of the encoder, and of the decoder. Each conv layer halves the image."""
    num_blocks: Natural = 0
    """For conv: residual blocks on the smallest map of the encoder, and of the decoder."""
    prior_components: Natural = 0
    """p(z) is a mixture of this many learned Gaussians. 0: it is the standard normal."""
    loss_func: Literal["sigmoid_ce", "mse"] = "sigmoid_ce"
    """p(x|z): sigmoid_ce is a Bernoulli for each pixel, mse a Gaussian."""
    noise_std: Positive = 0.1
    """The standard deviation of mse's Gaussian, for pixels of 0 to 1."""
    kl_weight: NonNegative = 1.0
    """The weight of the KL term in training. The reported ELBO always has the weight 1."""
    kl_warmup_epochs: NonNegative = 0.0
    """The epochs over which that weight rises from 0."""
    importance_samples: Annotated[Natural, MUTABLE_ON_RESUME] = 0
    """Evaluation also gives neg_log_likelihood, estimated from this many samples an image. 0: it
    does not.
    """

    @model_validator(mode="after")
    def _blocks_are_convolutional(self) -> Self:
        if self.num_blocks and self.mode == "mlp":
            raise ValueError("model.num_blocks is for model.mode conv; set it to 0")
        return self


class VAE(ImageExperiment[VAESettings], Sampler):
    """A variational autoencoder with a Gaussian latent."""

    Settings = VAESettings
    output_meanings = {
        "mean": "The mean of the latent vector.",
        "log_variance": "The natural logarithm of its variance.",
        "reconstruction": "Pixels from 0 to 1, decoded from the mean.",
    }
    DatasetSettings = VAEDataset
    defaults = {"trainer": {"batch_size": 64, "max_epochs": 5}}
    best_metric = "neg_elbo"
    hyperparameters = ("kl_weight",)

    def build_graph(self, images: tf.Tensor, _labels: tf.Tensor) -> tf.Tensor:
        tower, x = current_tower(), self.observed(images, draw=True)
        mean, log_variance = self.encode(x)
        # Equation 10.
        z = mean + tf.exp(log_variance / 2) * tower.noise("z", [self.settings.latent_dim])
        log_px_z = self.log_likelihood(x, self.decode(z))
        if self.settings.prior_components:  # The entropy of q is exact, and the rest is drawn.
            kl = -0.5 * tf.reduce_sum(1 + log_variance, axis=1) - self.log_prior(z)
        else:  # Appendix B.
            kl = 0.5 * tf.reduce_sum(tf.square(mean) + tf.exp(log_variance) - 1 - log_variance, 1)
        tower.report(neg_elbo=kl - log_px_z, avg_logpx_z=log_px_z, kl=kl)
        if not tower.training and tower.example_ids is not None:
            # Dynamic binarisation's noise is no part of the image.
            is_drawn = self.config.dataset.binarizer == "dynamic"
            target = self.observed(images, draw=False)
            shown = tf.sigmoid(self.decode(self.encode(target)[0] if is_drawn else mean))
            tower.report(psnr=psnr(target, shown), ssim=ssim(target, shown))
            tower.report(**{fid.EXAMPLE_NUMBERS: tower.example_ids})
        if self.settings.importance_samples and not tower.training:
            tower.report(neg_log_likelihood=-self.log_marginal(x, mean, log_variance))
        return tf.reduce_mean(self.hyperparameter("kl_weight") * kl - log_px_z)

    def observed(self, images: tf.Tensor, draw: bool) -> tf.Tensor:
        """Return x in 0 to 1, binarised as the config says. Dynamic binarisation needs `draw`."""
        x, binarizer = to_float(images) / 255, self.config.dataset.binarizer
        if binarizer == "dynamic":
            if not draw:
                return x
            noise = current_tower().noise("pixels", x.shape[1:], tf.random.stateless_uniform)
            return to_float(noise < x)
        return to_float(x > 0.5) if binarizer else x

    def encode(self, x: tf.Tensor) -> list[tf.Tensor]:
        """Return the mean and the log-variance of q(z|x)."""
        with scope("encoder"):
            if self.settings.mode == "mlp":
                x = flatten(x - 0.5)
                for number, width in enumerate(self.widths()):
                    x = tf.nn.relu(dense(f"dense{number}", x, width))
            else:
                x -= 0.5
                for number, width in enumerate(self.widths()):
                    x = conv(f"conv{number}", tf.nn.relu(x) if number else x, width, 4, stride=2)
                x = self._blocks(x)
            return tf.split(
                to_float(dense("to_latent", flatten(x), 2 * self.settings.latent_dim)), 2, axis=1
            )

    def decode(self, z: tf.Tensor) -> tf.Tensor:
        """Return the logits of the pixels' means."""
        (height, width, channels), widths = self.settings.image_shape, self.widths()[::-1]
        with scope("decoder"):
            if self.settings.mode == "mlp":
                for number, units in enumerate(widths):
                    z = tf.nn.relu(dense(f"dense{number}", z, units))
                return tf.reshape(
                    to_float(dense("to_pixels", z, height * width * channels)),
                    [-1, height, width, channels],
                )
            shape = [-(-height >> len(widths)), -(-width >> len(widths)), widths[0]]
            x = self._blocks(tf.reshape(dense("from_latent", z, math.prod(shape)), [-1, *shape]))
            for number, outputs in enumerate([*widths[1:], channels]):
                x = conv_transpose(f"deconv{number}", tf.nn.relu(x) if number else x, outputs)
            return to_float(x)[:, :height, :width]

    def _blocks(self, x: tf.Tensor) -> tf.Tensor:
        return residual_stack(x, self.settings.num_blocks, x.shape[3] // 2)

    def widths(self) -> list[int]:
        """Return the units or the channels of each hidden layer of the encoder."""
        layers = self.settings.num_layers
        if self.settings.mode == "mlp":
            return [self.settings.num_hiddens or 512] * layers
        return [
            max((self.settings.num_hiddens or 64) >> level, 8) for level in reversed(range(layers))
        ]

    def log_prior(self, z: tf.Tensor) -> tf.Tensor:
        """Return log p(z) of each example, without the powers of 2 pi, which q has too."""
        if not (count := self.settings.prior_components):
            return -0.5 * tf.reduce_sum(tf.square(z), axis=1)
        with tf.compat.v1.variable_scope("prior", reuse=tf.compat.v1.AUTO_REUSE):
            means = random_variable("means", [z.shape[1], count], ("normal", _FIRST_SPREAD))
            log_variances = filled_variable("log_variances", [z.shape[1], count])
        precisions = tf.exp(-log_variances)
        squares = tf.matmul(tf.square(z), precisions) - 2 * tf.matmul(z, means * precisions)
        squares += tf.reduce_sum(tf.square(means) * precisions + log_variances, axis=0)
        return tf.reduce_logsumexp(-0.5 * squares, axis=1) - math.log(count)

    def log_likelihood(self, x: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Return log p(x|z) of each example, in nats."""
        if self.settings.loss_func == "sigmoid_ce":
            return tf.reduce_sum(x * logits - tf.nn.softplus(logits), axis=[1, 2, 3])
        std = self.settings.noise_std
        density = -0.5 * tf.square((x - tf.sigmoid(logits)) / std) - math.log(
            std * math.sqrt(2 * math.pi)
        )
        return tf.reduce_sum(density, axis=[1, 2, 3])

    def log_marginal(self, x: tf.Tensor, mean: tf.Tensor, log_variance: tf.Tensor) -> tf.Tensor:
        """Estimate log p(x) by importance sampling from q (Burda et al. 2016).

        It is the log of the mean of p(x|z) p(z) / q(z|x), computed one sample at a time.
        """
        count = self.settings.importance_samples

        def log_weight(noise: tf.Tensor) -> tf.Tensor:
            z = mean + tf.exp(log_variance / 2) * noise
            log_q = -0.5 * tf.reduce_sum(tf.square(noise) + log_variance, axis=1)
            return self.log_likelihood(x, self.decode(z)) + self.log_prior(z) - log_q

        noise = tf.transpose(
            current_tower().noise("importance", [count, self.settings.latent_dim]), [1, 0, 2]
        )
        return tf.reduce_logsumexp(
            tf.map_fn(log_weight, noise, parallel_iterations=1), axis=0
        ) - math.log(count)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        mean, log_variance = self.encode(self.observed(images, draw=False))
        return {
            "mean": mean,
            "log_variance": log_variance,
            "reconstruction": tf.sigmoid(self.decode(mean)),
        }

    def served_parts(self) -> dict[str, tuple[list[tf.TensorSpec], TowerFunction]]:
        def encoder(images: tf.Tensor) -> dict[str, tf.Tensor]:
            return dict(
                zip(("mean", "log_variance"), self.encode(self.observed(images, draw=False)))
            )

        latent = tf.TensorSpec([None, self.settings.latent_dim], tf.float32, "z")
        return {
            "encoder": (self.served_inputs(), encoder),
            "decoder": ([latent], lambda z: {"reconstruction": tf.sigmoid(self.decode(z))}),
        }

    def schedules(self) -> dict[str, Schedule]:
        warmup = self.settings.kl_warmup_epochs
        return {"kl_weight": Schedule(warmup=warmup)} if warmup else {}

    def metrics(self) -> list[Inferencer]:
        names = ["neg_elbo", "avg_logpx_z", "kl"]
        if self.settings.importance_samples:
            names.append("neg_log_likelihood")
        return [Mean(*names, "psnr", "ssim"), *fid.of_samples(self)]

    def score_notes(self) -> dict[str, str]:
        return fid.fid_notes(self)

    def callbacks(self) -> list[Callback]:
        def reconstructions(weights: Weights) -> Array:
            serve = self.predictor(self.serve, weights)
            return reconstruction_grid(self.shown(), lambda images: serve(images)["reconstruction"])

        return [ImageSummary("reconstructions", reconstructions), sample_picture(self)]

    def sampler(self, weights: Weights, options: SampleOptions) -> Draw:
        """Samples are the means of p(x|z), for z from the prior. Temperature scales its spread."""
        options.refuse("a vae is not conditioned on classes", "label", "guidance")
        options.refuse("a vae has no codes to choose among", "top_k", "top_p")
        options.refuse("a vae samples in one step", "steps", "solver")
        decode = self.predictor(
            lambda z: {"images": to_pixels(tf.sigmoid(self.decode(z)))}, weights
        )
        rng, position = generator("sample", options.seed), 0

        def draw(block: int) -> Samples:
            # All blocks' z come from one stream, so going back means starting it again.
            nonlocal rng, position
            if block < position:
                rng, position = generator("sample", options.seed), 0
            while position <= block:
                z, position = rng.normal(size=(BLOCK, self.settings.latent_dim)), position + 1
            z = options.temperature * z
            if count := self.settings.prior_components:
                chosen = [own.integers(count) for own in options.generators(block)]
                spreads = np.exp(weights["prior/log_variances"].T[chosen] / 2)
                z = weights["prior/means"].T[chosen] + spreads * z
            return Samples(decode(z.astype(np.float32))["images"])

        return draw

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        return fid.fid_dependencies(config.model)
