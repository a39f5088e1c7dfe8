"""Object detection: one stage and no anchors, on a feature pyramid over any backbone."""

import functools
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

import numpy as np
import tensorflow as tf
from pydantic import Field
from typing_extensions import TypeVar

from launcher import current_tower
from launcher.config.schema import Config, ImageShape
from launcher.config.settings import (
    NOT_LOADED,
    TRAINING_ONLY,
    Alias,
    Count,
    Fraction,
    FromData,
    Natural,
    NonNegative,
    Positive,
)
from launcher.config.trees import Tree
from launcher.core.arrays import Array
from launcher.dataflows.boxes import box_source
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import PLAIN
from launcher.models.backbones.published import suggest_weights
from launcher.models.backbones.registry import BackboneName, as_encoder, backbone_of, rate_factor
from launcher.models.base.box_experiment import BoxExperiment, BoxSettings
from launcher.models.base.capabilities import WeightConverter
from launcher.models.base.context import DatasetInfo, Pretrained
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.layers.detection import (
    SUPPRESSION,
    Cells,
    Targets,
    assign,
    detection_head,
    detection_losses,
    feature_pyramid,
    suppress,
)
from launcher.models.layers.encoder_decoder import decoder_strides, encode, unused_stages
from launcher.models.layers.linear import to_float
from launcher.models.layers.losses import ClassWeights, check_class_weights, class_weights
from launcher.models.layers.variables import scope
from launcher.models.recipes import Facts, detection_recipe

_SUPPRESSION_BLOCK = 128
_LEAST_CELLS = 4


class DetectionSettings(BoxSettings):
    learning_rate: Positive = 2e-3
    """The base learning rate, which trainer.schedule varies."""
    image_shape: ImageShape | FromData = None
    """[height, width, channels] of the input, into which each image is fitted whole.

    null: the data's size, with a long side of at most 512. A new run's recipe sets it from the
    size of the objects.
    """
    encoder: Annotated[BackboneName, Alias("backbone")] = "resnet"
    """Any backbone of the classifier, or unet. --load chooses it."""
    max_stride: Count | None = None
    """Leave out the backbone's stages that are coarser than this. null: those with fewer than 4
    cells along the input's long side.
    """
    num_hiddens: Count = 16
    """Channels of a U-Net's finest level, or of the finest map that is made from a ViT's."""
    stem_stride: Literal[1, 2] = 1
    """2 runs a U-Net at half the resolution."""
    min_stride: Count = 8
    """The pyramid starts at the first feature map of at least this stride. 4 suits tiny objects."""
    pyramid_channels: Count = 64
    """Channels of the feature pyramid and of the heads."""
    head_layers: Natural = 1
    """The 3x3 convolutions in each level's branch for classes, and in that for boxes."""
    box_weight: Annotated[NonNegative, TRAINING_ONLY] = 2.0
    """The weight of the boxes' GIoU loss, beside that of the classes."""
    class_weights: Annotated[ClassWeights, TRAINING_ONLY, NOT_LOADED] = ()
    """A weight for each class in all losses; or auto, for its share of the training objects to the
    power -0.5; or balanced, for the power -1. []: all 1.
    """
    nms_iou: Annotated[float, Field(gt=0, le=1)] = 0.6
    """Non-maximum suppression drops a box that a better one of its class overlaps by more."""
    min_score: Fraction = 0.02
    """Detections of a lower score are dropped everywhere: in metrics, results and exports."""


class Network(NamedTuple):
    """What the detector's network gives.

    Attributes:
        cells: The head's outputs.
        pyramid: The feature map of each stride, the finest first.
        finer: The backbone's map of half the finest stride, if it has one.
    """

    cells: Cells
    pyramid: dict[int, tf.Tensor]
    finer: list[tf.Tensor]


S = TypeVar("S", bound=DetectionSettings, default=DetectionSettings)


class Detection(BoxExperiment[S], WeightConverter):
    """Predicts a box and a score for each class at each cell of a feature pyramid."""

    Settings: ClassVar[type[DetectionSettings]] = DetectionSettings
    defaults = {
        "trainer": {
            "batch_size": 8,
            "max_epochs": 6,
            "optimizer": "adamw",
            "schedule": {"type": "cosine", "warmup": 0.5},
        }
    }
    head: ClassVar[tuple[str, ...]] = ("^decoder/stride[0-9]+/classes/output/",)
    output_meanings = {
        "boxes": "Left, top, right and bottom, in the input's pixels, the best detection first. "
        "Divide by the factor of the resize for the original's pixels. Padding rows are 0.",
        "scores": "From 0 to 1, descending. Padding rows are 0.",
        "classes": "Indices into class_names. Padding rows are -1.",
        "count": "How many of the first rows reach score_threshold. Show only those.",
    }

    def build_graph(self, *inputs: tf.Tensor) -> tf.Tensor | None:
        images, boxes, labels, kinds, _, *more = inputs
        if not self.training:
            self.report_served(self.serve(images), *inputs)
            return None
        truth = [to_float(boxes), labels, kinds, *more]
        if not self.config.trainer.xla:  # which would compile anew for each length
            rows = tf.reduce_max(tf.reduce_sum(tf.cast(labels >= 0, tf.int32), axis=1))
            truth = [x[:, : tf.maximum(rows, 1)] for x in truth]
        network = self.network(images)
        targets = assign(network.cells, *truth[:3])
        if self._class_weights:
            targets = targets.weighted(self._class_weights, truth[1])
        weighted = self.losses(network, targets, *truth)
        # The launcher averages over the parts of the total batch, so this divides each loss by the
        # objects that a total batch has on average. Every object then weighs the same, however the
        # batch is divided among towers, hosts and accumulation steps.
        objects = self.objects_an_image * to_float(tf.shape(images)[0])
        losses = {name: loss / objects for name, (_, loss) in weighted.items()}
        current_tower().track(**losses)
        return sum(weight * losses[name] for name, (weight, _) in weighted.items())

    @functools.cached_property
    def _class_weights(self) -> Sequence[float]:
        def count() -> Array:
            split = self.data.splits[0]
            _, labels, kinds, *_ = box_source(split).objects_in(split.rows)
            return np.bincount(labels[kinds == PLAIN], minlength=self.settings.num_labels)

        return class_weights(self.settings.class_weights, count)

    def losses(
        self, network: Network, targets: Targets, *truth: tf.Tensor
    ) -> dict[str, tuple[float, tf.Tensor]]:
        """Return each loss's weight, and its sum over all objects."""
        class_loss, box_loss = detection_losses(network.cells, targets)
        return {"class_loss": (1.0, class_loss), "box_loss": (self.settings.box_weight, box_loss)}

    def network(self, images: tf.Tensor) -> Network:
        """Build the network, up to the outputs of each cell."""
        settings, strides = self.settings, decoder_strides(self.settings)
        first = sum(stride < min(settings.min_stride, strides[-1]) for stride in strides)
        features = encode(images, settings)
        with scope("decoder"):
            pyramid = feature_pyramid(features[first:], settings.pyramid_channels)
            cells = detection_head(
                pyramid, strides[first:], settings.num_labels, settings.head_layers
            )
        return Network(cells, dict(zip(strides[first:], pyramid)), features[:first][-1:])

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        found = self.detections(self.network(images))
        del found["cells"]
        is_shown = (found["scores"] >= self.score_threshold) & (found["classes"] >= 0)
        return found | {"count": tf.reduce_sum(tf.cast(is_shown, tf.int32), axis=1)}

    def detections(self, network: Network) -> dict[str, tf.Tensor]:
        """Return the served outputs that have a row for each detection, and its `cells`."""
        settings, cells = self.settings, network.cells
        count, (height, width, _) = settings.max_detections, settings.image_shape
        inside = tf.minimum(tf.maximum(cells.boxes, 0.0), [width, height, width, height])
        with tf.name_scope(SUPPRESSION):
            return suppress(
                inside,
                cells.logits,
                count,
                _SUPPRESSION_BLOCK,
                settings.nms_iou,
                settings.min_score,
            )

    @classmethod
    def recipe(cls, facts: Facts, train: Subset) -> Tree:
        if facts.has_photos and not facts.is_loaded:
            suggest_weights()
        return cls.sized_recipe(facts, train)

    @classmethod
    def sized_recipe(cls, facts: Facts, train: Subset) -> Tree:
        """Return the keys that follow from the objects in the training split."""
        return detection_recipe(facts, *cls.measure_boxes(train))

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        config = super().fill_config(config, info)
        check_class_weights(config.model)
        strides, side = backbone_of(config.model).strides, max(config.model.image_shape[:2])
        fitting = (stride for stride in strides if _LEAST_CELLS * stride <= side)
        return with_defaults(config, "model", max_stride=max(fitting, default=strides[0]))

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Turn whatever the experiment `classifier` loads into the backbone."""
        return as_encoder(pretrained, cls.Settings, {})

    @property
    def optional_weights(self) -> tuple[str, ...]:  # type: ignore[override]
        return unused_stages(self.settings)

    def rate_factor(self, variable: str) -> float:
        return rate_factor(variable, self.settings)
