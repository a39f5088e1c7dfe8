"""VQ-VAE: van den Oord et al., "Neural Discrete Representation Learning", 2017."""

import math
from typing import Annotated, ClassVar, Literal, Self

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
    TRAINING_ONLY,
    Alias,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
)
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.core.environment import WeightsSource
from launcher.core.errors import suggestion
from launcher.models.base import fid
from launcher.models.base.context import DatasetInfo, Dependency
from launcher.models.base.predictor import TowerFunction
from launcher.models.layers.image_losses import (
    DISCRIMINATOR,
    adversarial_losses,
    mean_square,
    perceptual_distance,
    psnr,
    ssim,
)
from launcher.models.layers.linear import conv, conv_transpose, to_float, to_pixels
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import scope
from launcher.models.quantizers import (
    CODEBOOK_KEYS,
    FiniteScalarQuantizer,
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
}
_QUANTIZER_KEYS = (*CODEBOOK_KEYS, "embedding_dim", "levels", "code_dim", "num_stages")
_PERCEPTUAL = "perceptual_backbone"  # its role in `upstream`
_MOST_CODES = 1 << 24


class VQVAESettings(fid.FidSettings):
    learning_rate: Positive = 3e-4
    """The base learning rate, which trainer.schedule varies."""
    downsample: Literal[2, 4, 8, 16] = 4
    """The side, in pixels, of what one of the encoder's vectors stands for: 2, 4, 8 or 16."""
    num_hiddens: Count = 128
    """Channels of the encoder and the decoder. The outermost layer has half as many."""
    num_layers: Natural = 2
    """Residual blocks in the encoder, and in the decoder."""
    num_residual_hiddens: Count = 32
    """Channels inside a residual block."""
    quantizer: Annotated[str, Alias("quantiser")] = "vq"
    """vq; fsq, which rounds to a few levels; normalised, which searches by cosine; or residual."""
    embedding_dim: Count = 64
    """The length of a code's vector, for vq and residual."""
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
    perceptual_backbone: WeightsSource = fid.DEFAULT_BACKBONE
    """The frozen network of that loss: any weights that classifier loads."""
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


class VQVAE(ImageExperiment[VQVAESettings]):
    """An autoencoder with a quantiser between its halves. A trained one is a `Tokenizer`.

    Attributes:
        quantizers: A subclass's own `Quantizer` classes, by the name that model.quantizer takes.
    """

    Settings = VQVAESettings
    output_meanings = {
        "codes": "The grid of indices into the codebook.",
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
            backbone = self.upstream[_PERCEPTUAL]
            fid.check_colours(backbone, images.shape[3], "model.perceptual_backbone")
            perceptual = perceptual_distance(backbone, target, reconstruction)
            tower.report(perceptual=perceptual)
            fidelity += settings.perceptual_weight * perceptual
        tower.report(loss=fidelity + quantizer_loss, mse=mse, codes=codes)
        if not tower.training:
            shown = tf.clip_by_value(reconstruction, 0, 1)
            tower.report(
                psnr=psnr(target, shown), ssim=ssim(target, shown), pixels=to_pixels(shown)
            )
        if not (tower.training and settings.adversarial_weight):
            return tf.reduce_mean(tower.outputs["loss"])

        with tfv1.variable_scope("decoder/deconv1", reuse=True):
            last_kernel = tfv1.get_variable("W")
        own, theirs = adversarial_losses(
            target, reconstruction, tf.reduce_mean(fidelity), last_kernel, settings
        )
        return [
            Objective("autoencoder", own + tf.reduce_mean(quantizer_loss), f"(?!{DISCRIMINATOR})^"),
            Objective("discriminator", theirs, DISCRIMINATOR),
        ]

    def encoder(self, images: tf.Tensor) -> tf.Tensor:
        """Return z_e, the grid of vectors before quantisation, for uint8 images."""
        hiddens = self.settings.num_hiddens
        with scope("encoder"):
            x = tf.nn.relu(
                conv("conv0", to_float(images) / 255 - 0.5, -(-hiddens // 2), 4, stride=2)
            )
            for name in ("conv1", "down8", "down16")[: self._halvings - 1]:
                x = tf.nn.relu(conv(name, x, hiddens, 4, stride=2))
            x = self.residual_stack(conv("conv2", x, hiddens, 3))
            return to_float(conv("to_codes", x, self.quantizer().input_dim, 1))

    def decoder(self, z_q: tf.Tensor) -> tf.Tensor:
        """Return pixels of about 0 to 1, not clipped, for a grid of the quantiser's vectors."""
        hiddens, (height, width, channels) = self.settings.num_hiddens, self.settings.image_shape
        layers = [("deconv0", -(-hiddens // 2)), ("up8", hiddens), ("up16", hiddens)]
        with scope("decoder"):
            x = self.residual_stack(conv("conv0", z_q, hiddens, 3))
            for name, outputs in reversed(layers[: self._halvings - 1]):
                x = tf.nn.relu(conv_transpose(name, x, outputs))
            return to_float(conv_transpose("deconv1", x, channels))[:, :height, :width] + 0.5

    @property
    def _halvings(self) -> int:
        return self.settings.downsample.bit_length() - 1

    def residual_stack(self, x: tf.Tensor) -> tf.Tensor:
        """Apply `model.num_layers` residual blocks and a ReLU."""

        def block(x: tf.Tensor) -> tf.Tensor:
            hidden = conv("conv0", tf.nn.relu(x), self.settings.num_residual_hiddens, 3)
            return x + conv("conv1", tf.nn.relu(hidden), x.shape[-1], 1)

        for number in range(self.settings.num_layers):
            x = recompute_grad(f"block{number}", block, x)
        return tf.nn.relu(x)

    def encode(self, images: tf.Tensor) -> tf.Tensor:
        return self.quantizer().quantize(self.encoder(images), tf.zeros([]))[1]

    def decode(self, codes: tf.Tensor) -> tf.Tensor:
        return to_pixels(self._reconstruction(codes))

    def grid_shape(self) -> tuple[int, int]:
        height, width = (
            -(-side // self.settings.downsample) for side in self.settings.image_shape[:2]
        )
        return height, width * self.quantizer().codes_per_vector

    def num_codes(self) -> int:
        return self.quantizer().num_codes

    def codes_at(self, column: int) -> range:
        return self.quantizer().codes_at(column)

    def code_vectors(self, weights: Weights) -> Array:
        return self.quantizer().code_vectors(weights)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        codes = self.encode(images)
        return {"codes": codes, "reconstruction": self._reconstruction(codes)}

    def served_parts(self) -> dict[str, tuple[list[tf.TensorSpec], TowerFunction]]:
        grid = tf.TensorSpec([None, *self.grid_shape()], tf.int32, "codes")
        return {
            "encoder": (self.served_inputs(), lambda images: {"codes": self.encode(images)}),
            "decoder": ([grid], lambda codes: {"reconstruction": self._reconstruction(codes)}),
        }

    def _reconstruction(self, codes: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(self.decoder(self.quantizer().vectors(codes)), 0, 1)

    def metrics(self) -> list[Inferencer]:
        means = ["loss", "mse", "psnr", "ssim"]
        if self.settings.perceptual_weight:
            means.append("perceptual")
        distances = fid.of_reconstructions(self, "image", "pixels")
        return [Mean(*means), CodeUse("codes", self.num_codes()), *distances]

    def score_notes(self) -> dict[str, str]:
        return fid.fid_notes(self)

    @property
    def best_metric(self) -> str | None:  # type: ignore[override]
        """The loss lacks the adversarial term, and would select the blur from before it begins."""
        if not self.settings.adversarial_weight:
            return "loss"
        return "fid" if fid.fid_notes(self) else None

    def callbacks(self) -> list[Callback]:
        def draw(weights: Weights) -> Array:
            serve = self.predictor(self.serve, weights)
            return reconstruction_grid(self.shown(), lambda images: serve(images)["reconstruction"])

        return [ImageSummary("reconstructions", draw)]

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        found, settings = fid.fid_dependencies(config.model), config.model
        if settings.perceptual_weight:
            source, key = settings.perceptual_backbone, "model.perceptual_backbone"
            found[_PERCEPTUAL] = Dependency(source, key, loaded_by="classifier")
        return found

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
