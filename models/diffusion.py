"""A diffusion transformer (Peebles and Xie 2023), trained by flow matching (Lipman et al. 2023).

At the time t of 0 to 1, x = (1 - t) noise + t data. The network predicts its velocity.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator
from tensorpack import Callback, Inferencer

from launcher import InputError, Mean, current_tower
from launcher.config.schema import Config
from launcher.config.settings import (
    MUTABLE_ON_RESUME,
    NOT_LOADED,
    TRAINING_ONLY,
    Count,
    Fraction,
    FromData,
    Natural,
    Positive,
)
from launcher.config.trees import Tree
from launcher.core import limits
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.dataflows.datasets.splits import Purpose, Subset, evenly_spaced
from launcher.dataflows.examples import Examples
from launcher.dataflows.formats.images import skip_unreadable
from launcher.dataflows.images import encoding_batch
from launcher.models.base import fid
from launcher.models.base.capabilities import (
    BLOCK,
    Autoencoder,
    Draw,
    SampleOptions,
    Sampler,
    Samples,
    sample_picture,
)
from launcher.models.base.context import Context, DatasetInfo, Dependency
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.base.latent_experiment import KEY, ROLE, LatentExperiment
from launcher.models.base.predictor import Predictor
from launcher.models.layers.attention import TransformerBlock, standardised
from launcher.models.layers.cpu_kernels import fused
from launcher.models.layers.image_losses import mean_square
from launcher.models.layers.linear import dense, to_float, to_pixels
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.regularization import class_rows, why_unguided
from launcher.models.layers.variables import Initializer, random_variable
from launcher.models.recipes import Facts, diffusion_recipe

Solver = Literal["euler", "heun"]
Velocity = Callable[[Array, float], Array]  # at these points and this time

_SCALE_KEYS = ("latent_mean", "latent_std")
_MEASURED_IMAGES = 64
_MOST_KEPT_BYTES = 2 << 30  # of latents
_LEAST_PATCHES = 7  # along a side, where the patch is chosen
_TIME_FREQUENCIES = np.geomspace(1, 100, 128, dtype=np.float32)
_ZEROS: Initializer = ("uniform", 0.0)
_EPSILON = 1e-6  # of LayerNorm


class DiffusionSettings(fid.GuidedFidSettings):
    learning_rate: Positive = 2e-3
    """The base learning rate, which trainer.schedule varies."""
    num_labels: Natural | FromData = None
    """Classes to condition on. 0: none. null: what the data has."""
    patch_size: Count | FromData = None
    """The side of a token, in pixels or latent vectors. null: the largest of 4, 2 and 1 that leaves
    7 tokens a side, and that has at most half as many values as a token has channels.
    """
    num_layers: Count = 4
    """Blocks of attention and an MLP."""
    num_hiddens: Count = 128
    """Channels of a token."""
    num_heads: Count = 4
    """Attention heads. Their number must divide model.num_hiddens."""
    mlp_ratio: Count = 4
    """The MLP's hidden units, as a multiple of model.num_hiddens."""
    label_dropout: Annotated[Fraction, TRAINING_ONLY] = 0.1
    """The probability that training hides an example's class, which sample --guidance needs."""
    times: Literal["logit-normal", "uniform"] = "logit-normal"
    """The distribution of the loss's times: logit-normal (Esser et al. 2024) or uniform."""
    latent_mean: tuple[float, ...] | FromData = None
    """Subtracted from the latents: one value, or one for each channel. null: measured."""
    latent_std: tuple[Positive, ...] | FromData = None
    """What they are then divided by, in the same form. null: measured on 64 training images."""
    autoencoder: str | FromData = None
    """The fingerprint of the weights whose latents the model learns. A new run fills it in."""
    sample_steps: Annotated[
        int, Field(ge=1, le=limits.SAMPLE_STEPS), MUTABLE_ON_RESUME, NOT_LOADED
    ] = 20
    """The steps from noise to a sample, in pictures, in scores and without sample --steps."""
    solver: Annotated[Solver, MUTABLE_ON_RESUME, NOT_LOADED] = "heun"
    """The ODE solver: euler, or heun, which is of second order and runs the network twice."""

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.num_hiddens % self.num_heads:
            raise ValueError("model.num_heads should divide model.num_hiddens")
        return self


class Diffusion(LatentExperiment[DiffusionSettings], Sampler):
    """Turns noise into pixels or, with trainer.vqvae_checkpoint_path, into that model's latents.

    The time and the class shift, scale and gate each branch of each block (adaLN-Zero).
    """

    Settings = DiffusionSettings
    defaults = {
        "trainer": {
            "batch_size": 64,
            "max_epochs": 10,
            "optimizer": "adamw",
            "beta2": 0.95,
            "weight_decay": 0.0,
            "clip_norm": 1.0,
            "moving_average_decay": 0.999,
            "schedule": {"type": "cosine", "warmup": 0.2},
        }
    }
    derived_keys = (
        *LatentExperiment.derived_keys,
        *(f"model.{key}" for key in _SCALE_KEYS),
        "model.autoencoder",
    )
    needs_labels = False
    head, class_axis = ("^classes$",), 0

    def build_graph(self, examples: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tower, data = current_tower(), self._standardised(examples)
        noise = tower.noise("noise", data.shape[1:].as_list())
        if self.settings.times == "uniform":
            times = tower.noise("time", [], tf.random.stateless_uniform)
        else:
            times = tf.sigmoid(tower.noise("time", []))
        rows = class_rows(labels, self.settings.num_labels, self.settings.label_dropout)
        velocity = data - noise
        predicted = self.velocity(noise + times[:, None, None, None] * velocity, times, rows)
        tower.report(loss=mean_square(predicted - velocity))
        if tower.example_ids is not None:
            tower.report(**{fid.EXAMPLE_NUMBERS: tower.example_ids})
        return tf.reduce_mean(tower.outputs["loss"])

    def velocity(self, x: tf.Tensor, times: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        """Return the velocity at each `x`. The class model.num_labels stands for none."""
        settings, (height, width, channels) = self.settings, x.shape[1:]
        patch, hiddens = settings.patch_size, settings.num_hiddens
        if height % patch or width % patch:
            x = tf.pad(x, [[0, 0], [0, -height % patch], [0, -width % patch], [0, 0]])
        patches = tf.nn.space_to_depth(x, patch) if patch > 1 else x
        rows, columns, values = patches.shape[1:]
        tokens = to_float(dense("patches", tf.reshape(patches, [-1, values]), hiddens, "xavier"))
        tokens = tf.reshape(tokens, [-1, rows * columns, hiddens])
        tokens += position_codes(rows, columns, hiddens)

        condition = self._condition(times, classes)
        for number in range(settings.num_layers):
            block = functools.partial(self._block, condition)
            tokens = recompute_grad(f"block{number}", block, tokens)
        last = _modulated(tokens, *_modulation(condition, 2))
        y = to_float(dense("output", tf.reshape(last, [-1, hiddens]), values, _ZEROS))
        y = tf.reshape(y, [-1, rows, columns, values])
        return (tf.nn.depth_to_space(y, patch) if patch > 1 else y)[:, :height, :width, :channels]

    def _condition(self, times: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
        hiddens, angles = self.settings.num_hiddens, times[:, None] * _TIME_FREQUENCIES
        waves = tf.concat([tf.cos(angles), tf.sin(angles)], 1)
        initializer: Initializer = ("normal", 0.02)
        hidden = _silu(dense("time/fc1", waves, hiddens, initializer))
        table = random_variable("classes", [self.settings.num_labels + 1, hiddens], initializer)
        time = to_float(dense("time/fc2", hidden, hiddens, initializer))
        return _silu(time + tf.gather(table, classes))

    def _block(self, condition: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        settings, parts = self.settings, _modulation(condition, 6)
        of_branch = {"1": parts[:3], "2": parts[3:]}  # shift, scale and gate
        return TransformerBlock(
            heads=settings.num_heads,
            mlp_width=settings.mlp_ratio * settings.num_hiddens,
            norm=lambda suffix, x: _modulated(x, *of_branch[suffix][:2]),
            gate=lambda suffix, y: y * of_branch[suffix][2],
        )(tokens)

    # Pixels and latents

    @property
    def _is_latent(self) -> bool:
        return ROLE in self.upstream

    @property
    def _shape(self) -> tuple[int, ...]:
        """That of what one example is denoised as."""
        return self.tokenizer.model.latent_shape() if self._is_latent else self.settings.image_shape

    def _standardised(self, examples: tf.Tensor) -> tf.Tensor:
        """Take uint8 images, or latents that were computed ahead."""
        if not self._is_latent:
            return to_float(examples) / 127.5 - 1
        if examples.dtype == tf.uint8:
            examples = self.tokenizer.apply(self.tokenizer.model.latents, examples)
        return (examples - self.settings.latent_mean) / self.settings.latent_std

    def _images(self, x: tf.Tensor) -> tf.Tensor:
        if not self._is_latent:
            return to_pixels((x + 1) / 2)
        latents = x * self.settings.latent_std + self.settings.latent_mean
        return self.tokenizer.model.from_latents(latents)

    def _in_parts(self, network: Predictor, rows: Array) -> Array:
        """Return the one output of a half of the autoencoder, which takes much memory an image."""
        size = encoding_batch(self.settings.image_shape)
        parts = np.split(rows, range(size, len(rows), size))
        return np.concatenate([output for part in parts for output in network(part).values()])

    @property
    def _encodes_ahead(self) -> bool:
        """Whether the latents are computed once, and not in every step."""
        is_changed = type(self).augment_example is not Diffusion.augment_example
        if not (self._is_latent and self.data) or is_changed or self.training_crop_kind() != "none":
            return False
        count = sum(map(len, self.data.splits))
        is_small = 4 * count * math.prod(self._shape) <= _MOST_KEPT_BYTES
        return is_small and not self.config.dataset.balanced_sampling

    def inputs(self) -> list[tf.TensorSpec]:
        images, labels = super().inputs()
        latents = tf.TensorSpec([None, *self._shape], tf.float32, "latents")
        return [latents if self._encodes_ahead else images, labels]

    def dataflow(self, training: bool) -> Examples | None:
        split = self.data.train if training else self.data.val
        if split is not None and self._encodes_ahead:
            return self.encoded(split, self.tokenizer.model.latents)
        return super().dataflow(training)

    # Config

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        found = fid.fid_dependencies(config.model)
        if path := config.trainer.vqvae_checkpoint_path:
            found[ROLE] = Dependency(path, KEY, Autoencoder, example="vqvae")
        return found

    @classmethod
    def recipe(cls, facts: Facts, train: Subset) -> Tree:
        return diffusion_recipe(facts)

    @classmethod
    def with_data(cls, config: Config, context: Context, info: DatasetInfo) -> Self:
        model = super().with_data(config, context, info)
        settings, (height, width, channels) = model.settings, model._shape
        fitting = (
            patch
            for patch in (4, 2)
            if min(height, width) >= _LEAST_PATCHES * patch
            and 2 * patch * patch * channels <= settings.num_hiddens
        )
        keys: dict[str, Any] = {"patch_size": next(fitting, 1)}
        if model._is_latent:
            keys["autoencoder"] = model.tokenizer.pretrained.fingerprint()
        _check_autoencoder(settings, keys.get("autoencoder"))
        if model._is_latent and None in (settings.latent_mean, settings.latent_std):
            trained = context.trained_settings if info.purpose is not Purpose.TRAIN else {}
            scale = trained or model._measured_scale()
            keys |= {key: tuple(scale[key]) for key in _SCALE_KEYS}
        config = with_defaults(model.config, "model", **keys)
        _check_sizes(config.model, channels, model._is_latent)
        return cls.with_context(config, model._launch_context)

    def _measured_scale(self) -> dict[str, list[float]]:
        split, crop, tokenizer = self.data.splits[0], self.crop(), self.tokenizer
        chosen = skip_unreadable(split.image, evenly_spaced(len(split), _MEASURED_IMAGES))
        images = np.stack(list(map(crop, chosen)))
        encode = tokenizer.predictor(lambda images: {"latents": tokenizer.model.latents(images)})
        latents = self._in_parts(encode, images).astype(np.float64)
        mean = latents.mean((0, 1, 2))
        # One deviation for all channels, so that a channel without content stays small.
        std = float(f"{(latents - mean).std():.3g}") or 1.0
        return {"latent_mean": [float(f"{x:.3g}") for x in mean], "latent_std": [std]}

    # Samples and scores

    def metrics(self) -> list[Inferencer]:
        return [Mean("loss"), *fid.of_samples(self)]

    def worst_by(self, columns: Collection[str]) -> list[str]:
        """An example's loss says more about the time that it drew than about the example."""
        return []

    def score_notes(self) -> dict[str, str]:
        return fid.fid_notes(self)

    def callbacks(self) -> list[Callback]:
        return [sample_picture(self)]

    def why_unguided(self) -> str | None:
        """Return why the model cannot follow --guidance, or None if it can."""
        return why_unguided(self.settings)

    def sampler(self, weights: Weights, options: SampleOptions) -> Draw:
        settings, none = self.settings, self.settings.num_labels
        options.refuse("diffusion has no codes to choose among", "temperature", "top_k", "top_p")
        if reason := self.why_unguided():
            options.refuse(reason, "guidance", *([] if none else ["label"]))
        network = self.predictor(lambda *inputs: {"velocity": self.velocity(*inputs)}, weights)
        of_decoder = self.tokenizer.pretrained.values if self._is_latent else {}
        decode = self.predictor(lambda x: {"images": self._images(x)}, of_decoder)

        def draw(block: int) -> Samples:
            labels = options.labels(block, none)

            def velocity(x: Array, time: float) -> Array:
                times = np.full(BLOCK, time, np.float32)
                own = network(x, times, labels)["velocity"]
                if options.guidance == 1:
                    return own
                free = network(x, times, np.full_like(labels, none))["velocity"]
                return free + options.guidance * (own - free)

            rngs = options.generators(block)
            noise = np.stack([rng.standard_normal(self._shape, np.float32) for rng in rngs])
            steps = options.steps or settings.sample_steps
            x = integrate(velocity, noise, steps, options.solver or settings.solver)
            return Samples(self._in_parts(decode, x), labels if none else None)

        return draw

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        raise InputError(
            "A diffusion model has no outputs for an image. Use sample, or export --format npz."
        )


def integrate(velocity: Velocity, x: Array, steps: int, solver: str) -> Array:
    """Carry noise from the time 0 to 1 in equal steps.

    Heun's last step is Euler's, as in Karras et al. 2022: the velocity at 1 is not learned.
    """
    for step in range(steps):
        slope = velocity(x, step / steps)
        if solver == "heun" and step < steps - 1:
            slope = (slope + velocity(x + slope / steps, (step + 1) / steps)) / 2
        x = x + slope / steps
    return x


def position_codes(rows: int, columns: int, length: int) -> Array:
    """Return fixed sines and cosines of each token's column and row, as [tokens, length]."""
    count = -(-length // 4)
    frequencies = 10_000.0 ** -(np.arange(count) / count)
    angles = [at.reshape(-1, 1) * frequencies for at in np.indices([rows, columns])[::-1]]
    waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
    return np.concatenate(waves, axis=1)[:, :length].astype(np.float32)


def _silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


def _modulation(condition: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Return `count` vectors for each example, as [batch, 1, channels], which start at 0."""
    rows = to_float(dense("modulation", condition, count * condition.shape[1], _ZEROS))
    return tf.split(rows[:, None], count, axis=2)


def _modulated(x: tf.Tensor, shift: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    return fused(standardised, x, _EPSILON, 1 + scale, shift)


def _check_autoencoder(settings: DiffusionSettings, fingerprint: str | None) -> None:
    """Refuse to go on with pixels or other latents, under the old latents' weights and scale."""
    if settings.autoencoder not in (None, fingerprint):
        raise InputError(
            f"The weights were trained on the latents of an autoencoder that {KEY} does not name. "
            "Set it to that one. To fine-tune on other inputs, set model.autoencoder, "
            "model.latent_mean and model.latent_std to null."
        )


def _check_sizes(settings: DiffusionSettings, channels: int, is_latent: bool) -> None:
    for key in _SCALE_KEYS:
        if (given := getattr(settings, key)) is None:
            continue
        if not is_latent:
            raise InputError(f"model.{key} is for latents. Remove it, or set {KEY}.")
        if len(given) not in (1, channels):
            raise InputError(f"model.{key} should have 1 or {channels} values. Leave it out.")
    assert settings.patch_size
    if (values := settings.patch_size**2 * channels) > settings.num_hiddens:
        log.warning(
            "A token has %d values of noise but only %d channels, so the samples stay noisy. Raise "
            "model.num_hiddens, or lower model.patch_size.",
            values,
            settings.num_hiddens,
        )
