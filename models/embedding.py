"""Unit-length embeddings of a tokenizer's codes.

The triplet losses are those of Hermans, Beyer and Leibe 2017.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tensorpack import Inferencer

from launcher import InputError, Mean, Metric, current_tower
from launcher.callbacks.metrics.base import Columns
from launcher.callbacks.metrics.labels import Retrieval
from launcher.config.schema import Config
from launcher.config.settings import Count, FromData, NonNegative, Positive
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import class_balanced
from launcher.dataflows.images import CodeExamples
from launcher.models.base.code_experiment import CodeExperiment, CodeSettings
from launcher.models.base.context import DatasetInfo
from launcher.models.base.dataset_experiment import with_defaults, with_values
from launcher.models.layers.linear import conv, dense, flatten, to_float

_IMAGES_PER_ITEM = 8
_SMALLEST_GRID = 4


class EmbeddingSettings(CodeSettings):
    mode: Literal["softmax", "triplet-all", "triplet-hard"] = "softmax"
    """softmax; triplet-all (the mean over the triplets that break the margin); or triplet-hard
    (each anchor's farthest positive and nearest negative).
    """
    num_labels: Count | FromData = None
    """The number of classes. null: what the data has."""
    embedding_dim: Count = 64
    """The length of an embedding."""
    num_hiddens: Count = 64
    """Channels of the convolutions."""
    num_layers: Count = 2
    """Convolutions on the full grid of codes. Strided ones follow, until it is at most 4x4."""
    margin: NonNegative = 0.2
    """By how much a negative should be farther than a positive."""
    softmax_scale: Positive = 16.0
    """What the unit-length embedding is multiplied by before the classifier."""


class Embedding(CodeExperiment[EmbeddingSettings]):
    """Embeds an image's codes so that images of one class are near each other."""

    Settings = EmbeddingSettings
    output_meanings = {
        "embedding": "A vector of length 1. Alike images have nearby vectors.",
    }
    defaults = {"trainer": {"max_epochs": 3}}
    best_metric, best_mode = "recall_at_1", "max"
    hyperparameters = ("margin",)
    head = ("^classifier/",)
    predicted_file = "embeddings.npz"

    @property
    def on_triplets(self) -> bool:
        """Whether the loss is a triplet loss."""
        return _on_triplets(self.settings)

    @property
    def per_class(self) -> int:
        """The number of images of each class in a triplet batch."""
        return _per_class(self.config)

    def build_graph(self, codes: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tower, embeddings = current_tower(), self.embed(codes)
        tower.report(embedding=embeddings)
        if not self.on_triplets:
            logits = to_float(
                dense(
                    "classifier", self.settings.softmax_scale * embeddings, self.settings.num_labels
                )
            )
            loss = -tf.reduce_sum(
                tf.one_hot(labels, logits.shape[1]) * tf.nn.log_softmax(logits), axis=1
            )
            tower.report(
                logits=logits,
                loss=loss,
                accuracy=to_float(tf.equal(tf.argmax(logits, 1, tf.int32), labels)),
            )
            return tf.reduce_mean(loss)
        if not tower.training:
            return tf.zeros([])  # a triplet loss is no sum over examples: see `triplet_scores`
        found = self.triplets(tower.all_gather(embeddings), tower.all_gather(to_float(labels)))
        tower.track(pos_triplet_frac=found["pos_triplet_frac"])
        return found["loss"]

    def embed(self, codes: tf.Tensor) -> tf.Tensor:
        """Return a vector of length 1 for each grid of codes."""
        codebook = self.tokenizer.model.code_vectors(self.tokenizer.pretrained.weights)
        x = tf.gather((codebook - codebook.mean(axis=0)) / (codebook.std() + 1e-12), codes)
        number = 0
        while number < self.settings.num_layers or max(x.shape[1:3]) > _SMALLEST_GRID:
            stride = 1 if number < self.settings.num_layers else 2
            x = tf.nn.relu(conv(f"conv{number}", x, self.settings.num_hiddens, 3, stride, "he"))
            number += 1
        hidden = tf.nn.relu(dense("hidden", flatten(x), 4 * self.settings.num_hiddens, "xavier"))
        return tf.nn.l2_normalize(
            to_float(dense("embedding", hidden, self.settings.embedding_dim, "xavier")), axis=1
        )

    def triplets(self, embeddings: tf.Tensor, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        """Return `triplet_loss` of a batch, with this model's settings."""
        margin, hard = self.hyperparameter("margin"), self.settings.mode == "triplet-hard"
        return triplet_loss(embeddings, labels, self.per_class, margin, hard)

    def triplet_scores(self, embeddings: Array, labels: Array) -> Mapping[str, float]:
        """Return means over fixed validation batches, which are drawn as training's are."""
        trainer = self.config.trainer
        per_class = self.per_class
        classes = min(max(trainer.batch_size // per_class, 2), _usable_classes(labels))
        names = ("loss", "pos_triplet_frac") if self.on_triplets else ("pos_triplet_frac",)
        if classes < 2 or per_class < 2:
            return dict.fromkeys(names, float("nan"))
        order, size = class_balanced(labels, classes, per_class, seed=0), classes * per_class
        score = self.predictor(self.triplets, {})
        batches = (order(start, size) for start in range(0, len(labels), size))
        inputs = ((rows, [embeddings[rows], labels[rows]]) for rows in batches)
        found = [scores for _, scores in score.map(inputs)]
        return {
            name: float(np.mean([scores[name] for scores in found], dtype=np.float64))
            for name in names
        }

    def metrics(self) -> list[Inferencer]:
        retrieval = Retrieval(self.triplet_scores)
        return [retrieval] if self.on_triplets else [retrieval, Mean("loss", "accuracy")]

    def predictions(self) -> Metric:
        return Columns("label", "embedding")

    def check_batch(self, batch_size: int, microbatch_size: int) -> None:
        trainer = self.config.trainer
        if not self.on_triplets:
            return
        per_class = self.per_class
        classes, usable = batch_size // per_class, _usable_classes(_training_labels(self.data))
        if trainer.accumulation_steps != 1:
            raise InputError(
                f"model.mode {self.settings.mode} mines the total batch, which "
                "trainer.accumulation_steps would cut. Keep one."
            )
        if any(phase.batch_size not in (None, trainer.batch_size) for phase in trainer.phases):
            raise InputError(
                f"model.mode {self.settings.mode} needs the same batch_size in all of "
                "trainer.phases."
            )
        if batch_size % per_class or per_class < 2 or not 2 <= classes <= usable:
            raise InputError(
                f"A triplet batch of {batch_size} should be trainer.items_per_batch (2 to "
                f"{usable}, the classes with two images or more) times trainer.images_per_item "
                f"({per_class}; at least 2). Change one of them."
            )

    def dataflow(self, training: bool) -> CodeExamples | None:
        examples, trainer = super().dataflow(training), self.config.trainer
        if not (examples and training and self.on_triplets):
            return examples
        per_class = self.per_class
        order = functools.partial(
            class_balanced, _training_labels(self.data), trainer.batch_size // per_class, per_class
        )
        return dataclasses.replace(examples, own_order=order)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"embedding": self.embed(self.tokenizer.apply(self.tokenizer.model.encode, images))}

    @classmethod
    def takes_new_classes(cls, settings: Any) -> bool:
        return _on_triplets(settings)

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        config = super().fill_config(config, info)
        if not _on_triplets(config.model) or info.splits.train is None or info.is_fake:
            return config
        config = with_defaults(config, "trainer", images_per_item=_IMAGES_PER_ITEM)
        trainer, per_class = config.trainer, _per_class(config)
        if trainer.items_per_batch:
            size = trainer.items_per_batch * per_class
            if "batch_size" in trainer.model_fields_set and trainer.batch_size != size:
                raise InputError(
                    f"trainer.batch_size is {trainer.batch_size}, but trainer.items_per_batch "
                    f"times trainer.images_per_item is {size}. Leave one out."
                )
            config = with_values(config, "trainer", batch_size=size)
        counts = np.bincount(_training_labels(info.splits))
        too_small = ((counts > 0) & (counts < per_class)).sum()
        if too_small:
            log.warning(
                "%d classes have fewer than trainer.images_per_item images. %d with only one are "
                "left out; the others repeat theirs.",
                too_small,
                (counts == 1).sum(),
            )
        return config


def triplet_loss(
    embeddings: tf.Tensor, labels: tf.Tensor, per_class: int, margin: tf.Tensor, hard: bool
) -> dict[str, tf.Tensor]:
    """Compute a triplet loss over a whole batch.

    Args:
        embeddings: Unit vectors, in consecutive groups of `per_class` from one class.
        labels: The class of each.
        per_class: The size of those groups.
        margin: By how much a negative should be farther than a positive.
        hard: Whether to take only each anchor's farthest positive and nearest negative.

    Returns:
        `loss`, and `pos_triplet_frac`, the fraction of the triplets that break the margin.
    """
    distances = tf.sqrt(
        tf.maximum(2 - 2 * tf.matmul(embeddings, embeddings, transpose_b=True), 1e-6)
    )
    anchors = tf.range(tf.shape(labels)[0])[:, None]
    # The positives of an anchor are the others of its group.
    positives = anchors - anchors % per_class + (anchors + tf.range(1, per_class)) % per_class
    to_positives = tf.gather(distances, positives, batch_dims=1)
    is_negative = to_float(tf.not_equal(labels[:, None], labels))
    excess = (
        tf.nn.relu(to_positives[:, :, None] - distances[:, None, :] + margin)
        * is_negative[:, None, :]
    )
    broken = tf.reduce_sum(to_float(excess > 0))
    if hard:
        # No distance is above 2.
        nearest_negative = tf.reduce_min(distances + 4 * (1 - is_negative), axis=1)
        loss = tf.reduce_mean(
            tf.nn.relu(tf.reduce_max(to_positives, axis=1) - nearest_negative + margin)
        )
    else:
        loss = tf.reduce_sum(excess) / tf.maximum(broken, 1)
    return {
        "loss": loss,
        "pos_triplet_frac": broken / tf.maximum((per_class - 1) * tf.reduce_sum(is_negative), 1),
    }


def _usable_classes(labels: Array) -> int:
    return int((np.bincount(labels) > 1).sum())


def _on_triplets(settings: Any) -> bool:
    return settings.mode != "softmax"


def _per_class(config: Config) -> int:
    return config.trainer.images_per_item or _IMAGES_PER_ITEM


def _training_labels(data: DatasetSplits) -> Array:
    assert data.train is not None and data.train.labels is not None
    return data.train.labels
