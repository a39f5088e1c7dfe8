"""The base classes of experiments on the codes of a frozen tokenizer, such as priors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorpack import Callback, Inferencer
from typing_extensions import TypeVar

from launcher.callbacks.metrics.base import Mean
from launcher.config import schema
from launcher.config.schema import Config, ModelSettings
from launcher.config.settings import Count, FromData, Natural
from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError
from launcher.dataflows.images import CodeExamples
from launcher.models.base import fid
from launcher.models.base.capabilities import (
    Draw,
    SampleOptions,
    Sampler,
    Samples,
    StagedTokenizer,
    Tokenizer,
    choose_codes,
    sample_picture,
)
from launcher.models.base.context import Dependency
from launcher.models.base.latent_experiment import KEY, ROLE, LatentExperiment
from launcher.models.base.tower import current_tower

# (logits of each grid, row, column) -> each grid's code there.
Choose = Callable[[Array, int, int], Array]


class CodeSettings(ModelSettings):
    latent_shape: tuple[Count, Count] | FromData = None
    """[height, width] of the grid of codes.

    It follows from the tokenizer, and is checked if it is given.
    """
    num_embeddings: Count | FromData = None
    """The number of codes. It follows from the tokenizer, and is checked if it is given."""


S = TypeVar("S", bound=CodeSettings, default=Any)


class CodeExperiment(LatentExperiment[S]):
    """An experiment whose `build_graph` gets the int32 codes of its `tokenizer`, and labels."""

    DatasetSettings = schema.DatasetSettings  # Codes are computed once, so nothing augments them.
    trains_on_pixels = False

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        path = config.trainer.vqvae_checkpoint_path or Path("runs/vqvae")
        return {ROLE: Dependency(path, KEY, Tokenizer, example="vqvae")}

    @classmethod
    def keys_from(cls, tokenizer: Any) -> dict[str, Any]:
        return {
            "num_embeddings": tokenizer.num_codes(),
            "latent_shape": tuple(tokenizer.grid_shape()),
        }

    def inputs(self) -> list[tf.TensorSpec]:
        codes = tf.TensorSpec([None, *self.settings.latent_shape], tf.int32, "codes")
        return [codes, super().inputs()[1]]

    def served_inputs(self) -> list[tf.TensorSpec]:
        return super().inputs()[:1]

    def dataflow(self, training: bool) -> CodeExamples | None:
        split = self.data.train if training else self.data.val
        return None if split is None else self.encoded(split, self.tokenizer.model.encode)


class PriorSettings(CodeSettings, fid.GuidedFidSettings):
    num_labels: Natural | FromData = None
    """Classes to condition on. 0: none. null: what the data has."""


P = TypeVar("P", bound=PriorSettings, default=Any)


class Prior(CodeExperiment[P], Sampler):
    """Predicts each code from the class and the codes before it, row by row."""

    needs_labels = False

    # What a subclass defines

    def logits(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Return float32 [batch, height, width, codes], each given the codes before it."""
        raise NotImplementedError

    def generate(self, weights: Weights, labels: Array, choose: Choose, guidance: float) -> Array:
        """Return an int32 grid for each label, whose every code `choose` has picked."""
        raise NotImplementedError

    def why_unguided(self) -> str | None:
        """Return why the model cannot follow --guidance, or None if it can."""
        raise NotImplementedError

    # What follows from that

    @classmethod
    def dependencies_of(cls, config: Config) -> dict[str, Dependency]:
        return super().dependencies_of(config) | fid.fid_dependencies(config.model)

    def build_graph(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tower, logits = current_tower(), self.logits(codes, labels)
        # The dense form, because the sparse one has no deterministic kernel on GPUs.
        log_probs = tf.reduce_sum(
            tf.one_hot(codes, logits.shape[-1]) * tf.nn.log_softmax(logits), axis=-1
        )
        loss = -tf.reduce_mean(log_probs, axis=[1, 2])
        tower.report(loss=loss, logits=logits)
        if tower.example_ids is not None:
            tower.report(**{fid.EXAMPLE_NUMBERS: tower.example_ids})
        return tf.reduce_mean(loss)

    def metrics(self) -> list[Inferencer]:
        return [Mean("loss"), *fid.of_samples(self)]

    def score_notes(self) -> dict[str, str]:
        return fid.fid_notes(self)

    def callbacks(self) -> list[Callback]:
        return [sample_picture(self)]

    def sampler(self, weights: Weights, options: SampleOptions) -> Draw:
        """Samples are decoded grids of codes."""
        classes, tokenizer = self.settings.num_labels, self.tokenizer
        options.refuse("a prior takes one step for each code", "steps", "solver")
        if not classes:
            options.refuse("this prior was trained without classes", "label", "guidance")
        if reason := self.why_unguided():
            options.refuse(reason, "guidance")
        decode = tokenizer.predictor(lambda codes: {"images": tokenizer.model.decode(codes)})
        columns = range(self.settings.latent_shape[1])
        allowed = [range(self.settings.num_embeddings) for _ in columns]
        if isinstance(tokenizer.model, StagedTokenizer):
            allowed = list(map(tokenizer.model.codes_at, columns))

        def draw(block: int) -> Samples:
            labels, rngs = options.labels(block, classes), options.generators(block)
            uniforms = np.stack([rng.random(self.settings.latent_shape) for rng in rngs])

            def choose(logits: Array, row: int, column: int) -> Array:
                first, end = allowed[column].start, allowed[column].stop
                return first + choose_codes(logits[:, first:end], uniforms[:, row, column], options)

            codes = self.generate(weights, labels, choose, options.guidance)
            return Samples(decode(codes)["images"], labels if classes else None, codes)

        return draw

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        raise InputError(
            f"A {type(self).__name__.lower()} has no outputs for an image. Use sample, or export "
            "--format npz."
        )
