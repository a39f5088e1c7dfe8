"""HoVer-Net: Graham et al., "Simultaneous segmentation and classification of nuclei", 2019.

The branches, targets and loss terms are the paper's; `dice_reduction: sum` weighs Dice as the
authors' code does. The decoders are a U-Net's, with padded convolutions.
"""

from typing import Annotated, Any, Literal

import numpy as np
import tensorflow as tf
from pydantic import Field
from tensorpack import Inferencer

from launcher import InputError, Metric, current_tower
from launcher.callbacks.metrics.masks import ByImage, instance_scores
from launcher.config.schema import Config
from launcher.config.settings import TRAINING_ONLY, FromData, Natural, NonNegative, Positive
from launcher.config.trees import Tree
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import IGNORED, Example
from launcher.dataflows.masks import (
    USUAL_IGNORE_LABEL,
    Masks,
    connected,
    distance_map,
    from_distances,
    from_offsets,
    majority_types,
    marks_ignored_pixels,
    offset_maps,
)
from launcher.models.base.context import DatasetInfo
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.base.mask_experiment import MaskExperiment
from launcher.models.layers.encoder_decoder import (
    EncoderDecoderSettings,
    decode,
    decoder_head,
    encode,
)
from launcher.models.layers.flips import Flip, mean_over_flips
from launcher.models.layers.linear import to_float
from launcher.models.layers.losses import cross_entropy, dice_loss
from launcher.models.layers.variables import scope
from launcher.models.recipes import Facts, hovernet_recipe

_MOST_TYPES = 255
_WIDTHS = {"offsets": 2, "distances": 1}


class HoVerNetSettings(EncoderDecoderSettings):
    learning_rate: Positive = 3e-3
    """The base learning rate, which trainer.schedule varies."""
    num_labels: Annotated[int, Field(ge=0, le=_MOST_TYPES)] | FromData = None
    """Types of nucleus, with the background as type 0. 0: no type branch.

    null: what the data has.
    """
    ignore_label: Natural | None = None
    """The mask value that counts in no loss and no metric: a type or, in masks without types, an
    instance id.
    """
    variant: Literal["np+hv", "np+dist"] = "np+hv"
    """What separates touching nuclei: np+hv, the horizontal and vertical offsets from their
    centres; or np+dist, the distance from their edges.
    """
    shared_decoder: bool = False
    """One decoder with a head for each branch, in place of the paper's decoder for each."""
    offset_weight: Annotated[NonNegative, TRAINING_ONLY] = 1.0
    """The weight of the squared error of the offsets, or of the distances."""
    gradient_weight: Annotated[NonNegative, TRAINING_ONLY] = 2.0
    """The weight of the squared error of the offsets' gradients, inside nuclei, for np+hv."""
    dice_reduction: Annotated[Literal["mean", "sum"], TRAINING_ONLY] = "mean"
    """How a branch's Dice loss joins its classes: mean, or sum, as in the authors' code."""
    edge_threshold: Positive = 0.1
    """An offset that falls by this much a pixel marks the edge of a nucleus."""
    min_area: Natural = 10
    """A predicted nucleus of fewer pixels is dropped."""


class HoVerNet(MaskExperiment[HoVerNetSettings]):
    """Predicts for each pixel nucleus or background, the offset from the centre, and a type."""

    Settings = HoVerNetSettings
    output_meanings = {
        "foreground": "Each pixel's probabilities of background and of a nucleus.",
        "offsets": "Each pixel's horizontal and vertical offset within its nucleus, -1 to 1.",
        "distances": "Each pixel's distance from the edge of its nucleus, 0 to 1.",
        "types": "Each pixel's probabilities, in the order of class_names.",
    }
    defaults = {"dataset": {"flip": "both"}, "trainer": {"batch_size": 8, "max_epochs": 3}}
    best_metric = "pq"
    head = ("^decoder/types/head/",)

    def inputs(self) -> list[tf.TensorSpec]:
        masks = (
            tf.TensorSpec([None, None, None], tf.int32, name)
            for name in ("instances", "true_types")
        )
        return [
            self.image_input(),
            *masks,
            tf.TensorSpec(
                [None, None, None, _WIDTHS[self._maps]], tf.float32, f"true_{self._maps}"
            ),
        ]

    @property
    def _maps(self) -> str:
        """The name of the branch that separates nuclei."""
        return "offsets" if self.settings.variant == "np+hv" else "distances"

    def build_graph(self, *inputs: tf.Tensor) -> tf.Tensor:
        images, instances, types, maps = self.cropped(*inputs)
        branches, inside = self.branches(images), tf.cast(instances > 0, tf.int32)
        current_tower().report(**postprocess(branches))

        # Equation 1.
        error = (branches[self._maps] - maps) * to_float(instances >= 0)[..., None]
        foreground, types = (tf.where(instances < 0, IGNORED, x) for x in (inside, types))
        loss = self.settings.offset_weight * tf.reduce_mean(tf.square(error))
        if self._maps == "offsets":
            loss += self.settings.gradient_weight * gradient_error(error, to_float(inside))
        for name, labels in (("foreground", foreground), ("types", types)):
            if name in branches:
                weight = branches[name].shape[-1] if self.settings.dice_reduction == "sum" else 1
                loss += cross_entropy(branches[name], labels) + weight * dice_loss(
                    branches[name], labels
                )
        return loss

    def branches(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Return the logits of foreground and types, and the offsets or the distances."""

        def undo(name: str, x: tf.Tensor, flip: Flip) -> tf.Tensor:
            signs = [-1.0 if axis in flip else 1.0 for axis in (2, 1)] if name == "offsets" else 1
            return tf.reverse(x, flip) * signs

        return mean_over_flips(self._branches, images, self.flips(), undo)

    def _branches(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        settings, features, outputs = self.settings, encode(images, self.settings), {}
        widths = {"foreground": 2, self._maps: _WIDTHS[self._maps]}
        if settings.num_labels:
            widths["types"] = settings.num_labels
        with scope("decoder"):
            shared = decode(features, settings) if settings.shared_decoder else None
            for name, width in widths.items():
                with scope(name):
                    finest = (shared or decode(features, settings))[0]
                    outputs[name] = decoder_head("head", finest, width, settings, images)
        return outputs

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        branches = self.branches(images)
        return {
            name: value if name in _WIDTHS else tf.nn.softmax(value)
            for name, value in branches.items()
        }

    def report_served(self, served: dict[str, tf.Tensor], *inputs: tf.Tensor) -> None:
        current_tower().report(**postprocess(served))

    def pixel_outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return postprocess(self.branches(images))

    def segment(self, outputs: dict[str, Array]) -> tuple[Array, Array | None]:
        settings, foreground, maps = self.settings, outputs["foreground"], outputs[self._maps]
        if self._maps == "offsets":
            instances = from_offsets(foreground, maps, settings.edge_threshold, settings.min_area)
        else:
            instances = from_distances(foreground, maps, settings.min_area)
        if "types" not in outputs:
            return instances, None
        return instances, majority_types(instances, outputs["types"])

    def metrics(self) -> list[Inferencer]:
        names = ["foreground", self._maps]
        if self.settings.num_labels:
            names.append("types")

        def score(truth: Array, true_types: Array, *outputs: Array) -> dict[str, float]:
            instances, types = self.segment(dict(zip(names, outputs)))
            scores = instance_scores(truth, instances)
            del scores["object_dice"]
            if types is not None:
                truth, instances = np.maximum(truth, 0), instances * (truth >= 0)
                true_kinds, kinds = majority_types(truth, true_types)[truth], types[instances]
                for kind in range(1, self.settings.num_labels):
                    pair = truth * (true_kinds == kind), instances * (kinds == kind)
                    is_there = pair[0].any() or pair[1].any()
                    scores[f"pq/{self.class_names[kind]}"] = (
                        instance_scores(*pair)["pq"] if is_there else np.nan
                    )
            return scores

        return [ByImage(score, "instances", "true_types", *names)]

    def predictions(self) -> Metric:
        return self.metrics()[0]

    def read_masks(self, image_source: AnnotatedSource, row: int) -> Masks:
        annotation = image_source.annotation(row)
        instances = self.instances(image_source, annotation)
        return [
            instances,
            np.zeros_like(instances) if annotation.types is None else annotation.types,
        ]

    def targets(self, masks: Masks, training: bool) -> Example:
        known = np.maximum(masks[0], 0)
        instances = connected(known) if training else known
        maps = (offset_maps if self._maps == "offsets" else distance_map)(instances)
        return np.where(masks[0] < 0, IGNORED, instances), masks[1], maps

    @classmethod
    def needs_instances(cls, settings: Any) -> bool:
        return True

    @classmethod
    def recipe(cls, facts: Facts, train: Subset) -> Tree:
        return hovernet_recipe(facts, cls.measure_instances(train))

    @classmethod
    def infer_classes(cls, config: Config, info: DatasetInfo) -> Config:
        ignored = config.model.ignore_label
        if ignored is None and marks_ignored_pixels(USUAL_IGNORE_LABEL, list(info.masks)):
            log.warning(
                "255 in these masks seems to mark pixels to ignore. If it does, set "
                "model.ignore_label to 255."
            )
        highest_types = [
            None if mask.types is None else max(set(mask.types) - {ignored}, default=0)
            for mask in info.masks
        ]
        highest = max(filter(None, highest_types), default=0)
        found = min(highest + 1, _MOST_TYPES) if highest else 0
        if None not in highest_types:
            found = max(found, len(info.splits.class_names))
        config = with_defaults(config, "model", num_labels=len(config.dataset.class_names) or found)
        count = config.model.num_labels
        if count == 1:
            raise InputError(
                "model.num_labels counts the background too. Make it 2 or more, or 0 for no types."
            )
        for mask, its_highest in zip(info.masks, highest_types):
            if count and (its_highest is None or its_highest >= count):
                problem = "no types" if its_highest is None else f"the type {its_highest}"
                raise InputError(
                    f"{mask.where}: has {problem}, but model.num_labels is {count}. Change it; 0 "
                    "is for no types."
                )
        return config

    @property
    def ignored(self) -> int | None:
        return self.settings.ignore_label


def postprocess(branches: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Return each pixel's offsets or distance, whether it is foreground, and its likeliest type."""
    outputs = {
        "foreground": branches["foreground"][..., 1] > branches["foreground"][..., 0],
        **{name: branches[name] for name in _WIDTHS if name in branches},
    }
    if "types" in branches:
        outputs["types"] = tf.cast(
            tf.argmax(branches["types"][..., 1:], -1, tf.int32) + 1, tf.uint8
        )
    return outputs


def gradient_error(error: tf.Tensor, inside: tf.Tensor) -> tf.Tensor:
    """Compute the paper's equation 3.

    Args:
        error: Predicted minus true offsets, as [batch, height, width, (horizontal, vertical)].
        inside: 1 inside nuclei and 0 elsewhere, as [batch, height, width].

    Returns:
        The mean square, over the nuclei of all towers, of the horizontal error's Sobel slope in x
        and the vertical error's in y.
    """
    y, x = np.mgrid[-2:3, -2:3].astype(np.float32)
    sobel = np.stack([x, y], axis=-1) / np.maximum(x**2 + y**2, 1)[..., None]
    slopes = tf.nn.conv2d(error, sobel[..., None] * np.eye(2, dtype=np.float32), 1, "SAME")
    sums = tf.stack(
        [tf.reduce_sum(tf.square(slopes) * inside[..., None]), 2 * tf.reduce_sum(inside)]
    )
    squares, count = tf.unstack(current_tower().all_sum(sums))
    return squares / tf.maximum(count, 1)
