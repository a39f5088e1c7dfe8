"""The base class of autoregressive priors over a tokenizer's codes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorpack import Callback, Inferencer
from typing_extensions import TypeVar

from launcher.callbacks.metrics.base import Mean
from launcher.config.schema import Config
from launcher.config.settings import FromData, Natural
from launcher.core.arrays import Array, Weights, generator
from launcher.core.errors import InputError
from launcher.models.base import fid
from launcher.models.base.capabilities import Sampler, StagedTokenizer
from launcher.models.base.code_experiment import CodeExperiment, CodeSettings
from launcher.models.base.context import Dependency
from launcher.models.base.sampling import (
    BLOCK,
    Draw,
    SampleOptions,
    Samples,
    choose_codes,
    sample_picture,
)
from launcher.models.base.tower import current_tower

# (logits of each grid, row, column) -> each grid's code there.
Choose = Callable[[Array, int, int], Array]


class PriorSettings(CodeSettings, fid.FidSettings):
    num_labels: Natural | FromData = None
    """Classes to condition on. 0: none. null: what the data has."""


S = TypeVar("S", bound=PriorSettings, default=Any)


class Prior(CodeExperiment[S], Sampler):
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
        """Samples are decoded grids of codes. Unless one is chosen, the classes take turns."""
        classes, tokenizer = self.settings.num_labels, self.tokenizer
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
            numbers = range(block * BLOCK, (block + 1) * BLOCK)
            turns = np.array(numbers) % max(classes, 1)
            labels = (turns if options.label is None else np.full(BLOCK, options.label)).astype(
                np.int32
            )
            rngs = (generator("sample", options.seed, number) for number in numbers)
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
