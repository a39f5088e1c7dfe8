"""VQ-VAE: van den Oord et al., "Neural Discrete Representation Learning", 2017."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

import tensorflow as tf
import tensorflow.compat.v1 as tfv1
from pydantic import Field, model_validator
from tensorpack import Callback, Inferencer

from launcher import ImageExperiment, InputError, Mean, Objective, Quantizer, current_tower
from launcher.callbacks.image_summary import ImageSummary
from launcher.callbacks.metrics.base import CodeUse
from launcher.callbacks.pictures import reconstruction_grid
from launcher.config.schema import Config
from launcher.config.settings import (
    NOT_LOADED,
    TRAINING_ONLY,
    Alias,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Settings,
)
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.core.environment import WeightsSource
from launcher.core.errors import suggestion
from launcher.models.backbones.diffusers_weights import check_autoencoder, convert_autoencoder
from launcher.models.backbones.lpips import LEAST_SIDE, LOADER, VGG
from launcher.models.base import fid
from launcher.models.base.capabilities import WeightConverter
from launcher.models.base.context import DatasetInfo, Dependency, Pretrained
from launcher.models.base.predictor import TowerFunction
from launcher.models.layers.autoencoder import (
    LDMAutoencoder,
    PlainAutoencoder,
    ldm_widths,
)
from launcher.models.layers.image_losses import (
    DISCRIMINATOR,
    adversarial_losses,
    mean_square,
    perceptual_distance,
    psnr,
    ssim,
)
from launcher.models.layers.linear import to_float, to_pixels
from launcher.models.quantizers import (
    CODEBOOK_KEYS,
    NO_CODES,
    FiniteScalarQuantizer,
    GaussianLatents,
    NormalisedQuantizer,
    ResidualQuantizer,
    VectorQuantizer,
)

_QUANTIZERS: dict[str, type[Quantizer]] = {
    "vq": VectorQuantizer,
    "fsq": FiniteScalarQuantizer,
    "normalised": NormalisedQuantizer,
    "normalized": NormalisedQuantizer,
    "residual": ResidualQuantizer,
    "kl": GaussianLatents,
}
_QUANTIZER_KEYS = (*CODEBOOK_KEYS, "embedding_dim", "levels", "code_dim", "num_stages", "kl_weight")
_PERCEPTUAL, _LPIPS = "perceptual_backbone", "lpips"  # their roles in `upstream`
_MOST_CODES = 1 << 24


class LDMSettings(Settings):
    channels: Annotated[tuple[Count, ...], Field(max_length=5)] = ()
    """Of each level, from the outermost on. []: model.num_hiddens times 1, 2, 4, 4 and 4."""
    groups: Count = 32
    """Of GroupNorm. Their number must divide each level's channels."""
    attention: bool = True
    """Whether the smallest map has self-attention."""
    latent_channels: Count | None = None
    """Channels outside the 1x1 convolutions around the quantiser. null: the quantiser's."""


class VQVAESettings(fid.FidSettings):
    learning_rate: Positive = 3e-4
    """The base learning rate, which trainer.schedule varies."""
    architecture: Literal["plain", "ldm"] = "plain"
    """plain (van den Oord et al. 2017), or ldm, the network of VQGAN and Stable Diffusion."""
    ldm: LDMSettings = LDMSettings()
    """The size of that network."""
    downsample: Literal[2, 4, 8, 16] = 4
    """The side, in pixels, of what one of the encoder's vectors stands for: 2, 4, 8 or 16."""
    num_hiddens: Count = 128
    """Channels of both halves. For plain, the outermost layer has half as many."""
    num_layers: Natural = 2
    """Residual blocks in each half. For ldm: in each level of the encoder."""
    num_residual_hiddens: Count = 32
    """Channels inside a residual block."""
    quantizer: Annotated[str, Alias("quantiser")] = "vq"
    """vq; fsq, which rounds to a few levels; normalised, which searches by cosine; residual; or kl,
    which has real latents and no codes.
    """
    embedding_dim: Count = 64
    """The length of a code's vector, for vq and residual, or of a latent's, for kl."""
    num_embeddings: Count = 512
    """Codes in the codebook, or in each stage's."""
    levels: Annotated[tuple[Annotated[int, Field(ge=2, le=256)], ...], Field(max_length=24)] = ()
    """For fsq: the levels of each channel, such as [8, 5, 5, 5]. []: as many as
    model.num_embeddings allows, which for 512 is [8, 8, 8].
    """
    code_dim: Count = 8
    """For normalised: the length of a code's vector."""
    num_stages: Annotated[int, Field(ge=1, le=64)] = 2
    """For residual: the codebooks, and so the codes for each of the encoder's vectors."""
    kl_weight: NonNegative = 1e-6
    """For kl: the weight of the KL divergence, which is divided by the values of an image."""
    commitment_cost: NonNegative = 0.25
    """The weight of the loss that holds the encoder to its codes."""
    use_ema: bool = True
    """Move each code to the moving average of its vectors. false: learn the codebook by gradient.
    """
    decay: Annotated[Fraction, TRAINING_ONLY] = 0.99
    """The decay of those averages, and of each code's use."""
    restart_below: Annotated[Fraction, TRAINING_ONLY] = 0.03
    """A code whose use falls below this fraction of the mean restarts at a vector of the batch.

    0: never.
    """
    perceptual_weight: NonNegative = 0.0
    """The weight of the perceptual loss, beside the pixels' mse / 0.1. 0: none."""
    perceptual_backbone: WeightsSource | None = None
    """The frozen network of that loss: any weights that classifier loads. null: LPIPS."""
    lpips: Annotated[bool, NOT_LOADED] = False
    """Evaluation also gives lpips."""
    lpips_vgg: WeightsSource = VGG
    """LPIPS's VGG-16. For a machine without a network, give a copy of its files."""
    adversarial_weight: NonNegative = 0.0
    """Multiplies the adaptive weight of the adversarial loss. 0: no discriminator."""
    adversarial_start: Natural = 0
    """The steps before the discriminator begins to learn and to count."""
    discriminator_hiddens: Count = 64
    """Channels of the discriminator's first layer. They double with each of the next three."""
    discriminator_layers: Annotated[int, Field(ge=1, le=8)] = 2
    """Its strided layers. It judges patches of 26 pixels with 2, and of 54 with 3."""

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if math.prod(self.levels) > _MOST_CODES:
            raise ValueError(f"model.levels should multiply to at most {_MOST_CODES:,} codes")
        return self

    @model_validator(mode="after")
    def _check_ldm(self) -> Self:
        if self.architecture != "ldm":
            return self
        widths, levels = ldm_widths(self), self.downsample.bit_length()
        if len(widths) != levels:
            raise ValueError(
                f"model.ldm.channels should have {levels} values for model.downsample "
                f"{self.downsample}"
            )
        if any(width % self.ldm.groups for width in widths):
            raise ValueError(f"model.ldm.groups should divide each of the channels {list(widths)}")
        return self


class VQVAE(ImageExperiment[VQVAESettings], WeightConverter):
    """An autoencoder with a quantiser between its halves. It is a `Tokenizer` and an `Autoencoder`.

    Attributes:
        quantizers: A subclass's own `Quantizer` classes, by the name that model.quantizer takes.
    """

    Settings = VQVAESettings
    output_meanings = {
        "codes": "The grid of indices into the codebook.",
        "latents": "The grid of the posterior's means, not scaled.",
        "reconstruction": "Pixels from 0 to 1.",
    }
    defaults = {"trainer": {"batch_size": 32, "max_epochs": 2}}
    hyperparameters = ("commitment_cost",)
    optional_weights = (DISCRIMINATOR,)
    predicts = "codes"
    quantizers: ClassVar[dict[str, type[Quantizer]]] = {}

    def quantizer(self) -> Quantizer:
        """Return a new quantiser, for use in one graph."""
        return self._quantizer_class(self.settings)(self.settings)

    def build_graph(self, images: tf.Tensor, _labels: tf.Tensor) -> tf.Tensor | list[Objective]:
        settings, tower, target = self.settings, current_tower(), to_float(images) / 255
        z_q, codes, quantizer_loss = self.quantizer().quantize(
            self.encoder(images), self.hyperparameter("commitment_cost")
        )
        reconstruction = self.decoder(z_q)

        # Equation 3. The error is divided by a typical pixel variance, which sets it against the
        # other terms.
        mse = mean_square(reconstruction - target)
        fidelity = mse / 0.1
        if settings.perceptual_weight:
            perceptual = self._perceptual(target, reconstruction)
            tower.report(perceptual=perceptual)
            fidelity += settings.perceptual_weight * perceptual
        tower.report(loss=fidelity + quantizer_loss, mse=mse)
        if self._has_codes:
            tower.report(codes=codes)
        if not tower.training:
            shown = tf.clip_by_value(reconstruction, 0, 1)
            tower.report(
                psnr=psnr(target, shown), ssim=ssim(target, shown), pixels=to_pixels(shown)
            )
            if settings.lpips:
                tower.report(lpips=self._lpips(target, shown))
        if not (tower.training and settings.adversarial_weight):
            return tf.reduce_mean(tower.outputs["loss"])

        with tfv1.variable_scope(self._network.last_layer, reuse=True):
            last_kernel = tfv1.get_variable("W")
        own, theirs = adversarial_losses(
            target, reconstruction, tf.reduce_mean(fidelity), last_kernel, settings
        )
        return [
            Objective("autoencoder", own + tf.reduce_mean(quantizer_loss), f"(?!{DISCRIMINATOR})^"),
            Objective("discriminator", theirs, DISCRIMINATOR),
        ]

    def _perceptual(self, target: tf.Tensor, made: tf.Tensor) -> tf.Tensor:
        if not self.settings.perceptual_backbone:
            return self._lpips(target, made)
        backbone = self.upstream[_PERCEPTUAL]
        fid.check_colours(backbone, target.shape[3], "model.perceptual_backbone")
        return perceptual_distance(backbone, target, made)

    def _lpips(self, target: tf.Tensor, made: tf.Tensor) -> tf.Tensor:
        network, (height, width, channels) = self.upstream[_LPIPS], target.shape[1:]
        if min(height, width) < LEAST_SIDE or channels not in (1, 3):
            raise InputError(
                f"LPIPS takes grey or RGB images of {LEAST_SIDE} pixels or more, and not "
                f"{[height, width, channels]}. Change model.image_shape, or do without model.lpips "
                "and give a model.perceptual_backbone."
            )
        return network.apply(network.model.distance, target, made)

    def encoder(self, images: tf.Tensor) -> tf.Tensor:
        """Return z_e, the grid of vectors before quantisation, for uint8 images."""
        return to_float(self._network.encode(to_float(images) / 255, self.quantizer().input_dim))

    def decoder(self, z_q: tf.Tensor) -> tf.Tensor:
        """Return pixels of about 0 to 1, not clipped, for a grid of the quantiser's vectors."""
        height, width, channels = self.settings.image_shape
        return self._network.decode(z_q, channels)[:, :height, :width]

    @property
    def _network(self) -> PlainAutoencoder | LDMAutoencoder:
        is_ldm = self.settings.architecture == "ldm"
        return LDMAutoencoder(self.settings) if is_ldm else PlainAutoencoder(self.settings)

    @property
    def _has_codes(self) -> bool:
        return self.quantizer().num_codes > 0

    def latents(self, images: tf.Tensor) -> tf.Tensor:
        """Return the vectors before quantisation or, for kl, their means."""
        return self.encoder(images)[..., : self.latent_shape()[2]]

    def from_latents(self, latents: tf.Tensor) -> tf.Tensor:
        if self._has_codes:
            latents = self.quantizer().quantize(latents, tf.zeros([]))[0]
        return to_pixels(self.decoder(latents))

    def latent_shape(self) -> tuple[int, int, int]:
        settings = self.settings
        height, width = (-(-side // settings.downsample) for side in settings.image_shape[:2])
        return (
            height,
            width,
            self.quantizer().input_dim if self._has_codes else settings.embedding_dim,
        )

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        return self.quantizer().quantize(self.encoder(images), tf.zeros([]))[1]

    def decode(self, codes: tf.Tensor) -> tf.Tensor:
        return to_pixels(self._reconstruction(codes))

    def grid_shape(self) -> tuple[int, int]:
        height, width, _ = self.latent_shape()
        return height, width * self.quantizer().codes_per_vector

    def num_codes(self) -> int:
        if not self._has_codes:
            raise InputError(NO_CODES)
        return self.quantizer().num_codes

    def codes_at(self, column: int) -> range:
        return self.quantizer().codes_at(column)

    def code_vectors(self, weights: Weights) -> Array:
        return self.quantizer().code_vectors(weights)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        name, encode, decode = self._halves()
        middle = encode(images)
        return {name: middle, "reconstruction": decode(middle)}

    def served_parts(self) -> dict[str, tuple[list[tf.TensorSpec], TowerFunction]]:
        name, encode, decode = self._halves()
        middle = tf.TensorSpec([None, *self.latent_shape()], tf.float32, name)
        if self._has_codes:
            middle = tf.TensorSpec([None, *self.grid_shape()], tf.int32, name)
        return {
            "encoder": (self.served_inputs(), lambda images: {name: encode(images)}),
            "decoder": ([middle], lambda given: {"reconstruction": decode(given)}),
        }

    def _halves(self) -> tuple[str, Callable, Callable]:
        """Return the name of what lies between the served encoder and decoder, and those two."""
        if self._has_codes:
            return "codes", self.encode, self._reconstruction
        return "latents", self.latents, lambda z: tf.clip_by_value(self.decoder(z), 0, 1)

    def _reconstruction(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(self.decoder(self.quantizer().vectors(codes)), 0, 1)

    def metrics(self) -> list[Inferencer]:
        means = ["loss", "mse", "psnr", "ssim"]
        if self.settings.perceptual_weight:
            means.append("perceptual")
        if self.settings.lpips:
            means.append("lpips")
        use = [CodeUse("codes", self.num_codes())] if self._has_codes else []
        return [Mean(*means), *use, *fid.of_reconstructions(self, "image", "pixels")]

    def score_notes(self) -> dict[str, str]:
        return fid.fid_notes(self)

    @property
    def best_metric(self) -> str | None:  # type: ignore[override]
        """The loss lacks the adversarial term, and would select the blur from before it begins."""
        if not self.settings.adversarial_weight:
            return "loss"
        return names.frechet if (names := fid.score_names(self)) else None

    def callbacks(self) -> list[Callback]:
        def draw(weights: Weights) -> Array:
            serve = self.predictor(self.serve, weights)
            return reconstruction_grid(self.shown(), lambda images: serve(images)["reconstruction"])

        return [ImageSummary("reconstructions", draw)]

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        found, settings = fid.fid_dependencies(config.model), config.model
        if settings.perceptual_weight and settings.perceptual_backbone:
            source, key = settings.perceptual_backbone, "model.perceptual_backbone"
            found[_PERCEPTUAL] = Dependency(source, key, loaded_by="classifier")
        if settings.lpips or (settings.perceptual_weight and not settings.perceptual_backbone):
            found[_LPIPS] = Dependency(settings.lpips_vgg, "model.lpips_vgg", loaded_by=LOADER)
        return found

    @classmethod
    def check_architecture(cls, name: str, hub_config: dict[str, Any]) -> None:
        check_autoencoder(name, hub_config)

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        is_foreign = pretrained.hub_config or pretrained.format == "keras"
        if is_foreign or "encoder.conv_in.weight" in pretrained.weights:
            return convert_autoencoder(pretrained)
        return pretrained

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        settings, used = config.model, cls._quantizer_class(config.model).settings_used
        idle = (
            {}
            if used is None
            else {
                key: f"model.quantizer {settings.quantizer}"
                for key in _QUANTIZER_KEYS
                if key not in used
            }
        )
        if settings.levels and "levels" not in idle:
            idle["num_embeddings"] = "model.levels"
        for key in ("num_residual_hiddens",) if settings.architecture == "ldm" else ("ldm",):
            idle[key] = f"model.architecture {settings.architecture}"
        if not settings.perceptual_weight:
            idle["perceptual_backbone"] = "model.perceptual_weight 0"
        if not settings.adversarial_weight:
            idle["adversarial_start"] = "model.adversarial_weight 0"
        for key, cause in idle.items():
            if getattr(settings, key) != type(settings).model_fields[key].default:
                log.warning("model.%s has no effect with %s.", key, cause)
        return super().fill_config(config, info)

    @classmethod
    def _quantizer_class(cls, settings: VQVAESettings) -> type[Quantizer]:
        known, name = _QUANTIZERS | cls.quantizers, settings.quantizer
        if not (found := known.get(name) or known.get(name.lower())):
            raise InputError(f"model.quantizer: there is no {name}. {suggestion(name, known)}")
        return found

    def check_batch(self, batch_size: int, microbatch_size: int) -> None:
        if self.settings.adversarial_weight and self.config.trainer.accumulation_steps != 1:
            log.warning(
                "Under trainer.accumulation_steps, each part of the batch has an adaptive weight "
                "of its own, so the result depends on their number."
            )
