"""A detector of one stage and no anchors, on a feature pyramid over any backbone.

The assignment is the task-aligned one of Feng et al. 2021 ("TOOD"): an object is learned by the
cells inside it whose class and box already fit it best. A cell's score is trained towards how well
its box fits, so that the best box wins suppression.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator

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
from launcher.dataflows.examples import PLAIN
from launcher.models.backbones.registry import BackboneName, backbone_of
from launcher.models.backbones.settings import check_quantizable
from launcher.models.base.box_experiment import BoxSettings
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.base.tower import current_tower
from launcher.models.detectors.base import Detector, Losses, Truth
from launcher.models.layers.detection import (
    SUPPRESSION,
    conv_relu,
    feature_pyramid,
    overlaps,
    suppress,
)
from launcher.models.layers.encoder_decoder import decoder_strides, encode
from launcher.models.layers.linear import conv, to_float
from launcher.models.layers.losses import ClassWeights
from launcher.models.layers.quantization import quantize_activation
from launcher.models.layers.variables import scope
from launcher.models.recipes import Facts, ObjectSizes, detection_recipe

_SUPPRESSION_BLOCK = 128
_LEAST_CELLS = 4
_PRIOR_LOGIT = math.log(0.01 / 0.99)  # so that the background does not swamp the first steps
_FIRST_SIDE = 4  # of a box before training, in cells
_LARGEST_LOG = 8.0

_CELLS_AN_OBJECT = 10
_LEAST_SIDE = 2.5  # of the region that an object chooses from, in cells of the finest level
_CLASS_WEIGHT = 0.4
_SCORE_POWER, _IOU_POWER = 0.5, 6
_LEAST_IOU, _LEAST_SCORE = 1e-3, 1e-6  # so that cells with no overlap yet can still be chosen


class PyramidSettings(BoxSettings):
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
    quantization_aware: bool = False
    """Train with 8-bit rounding, and learn the ranges that export --int8 then uses. For a resnet of
    mode resnet or resnext.
    """

    @model_validator(mode="after")
    def _can_be_quantized(self) -> Self:
        check_quantizable(self)
        return self


class Network(NamedTuple):
    """What the detector's network gives.

    Attributes:
        cells: The head's outputs.
        pyramid: The feature map of each stride, the finest first.
        finer: The backbone's map of half the finest stride, if it has one.
    """

    cells: "Cells"
    pyramid: dict[int, tf.Tensor]
    finer: list[tf.Tensor]


class Pyramid(Detector):
    """Predicts a box and a score for each class at each cell of a feature pyramid."""

    head = "^decoder/stride[0-9]+/classes/output/"
    own_keys = (
        *("encoder", "min_stride", "pyramid_channels", "head_layers", "box_weight", "nms_iou"),
        "quantization_aware",
    )
    settings: PyramidSettings

    def network(self, images: tf.Tensor) -> Network:
        settings, strides = self.settings, decoder_strides(self.settings)
        first = sum(stride < min(settings.min_stride, strides[-1]) for stride in strides)
        features, quantized = encode(images, settings), settings.quantization_aware
        with scope("decoder"):
            pyramid = feature_pyramid(features[first:], settings.pyramid_channels, quantized)
            cells = _head(pyramid, strides[first:], settings)
        return Network(cells, dict(zip(strides[first:], pyramid)), features[:first][-1:])

    def targets(self, network: Network, truth: Truth) -> "Targets":
        """Return what each cell is to learn."""
        targets = assign(network.cells, *truth[:3])
        return (
            targets.weighted(truth.class_weights, truth.labels) if truth.class_weights else targets
        )

    def losses(self, network: Network, truth: Truth, targets: "Targets | None" = None) -> Losses:
        # Dividing by the usual count gives every object the same weight, however the batch is
        # divided among towers, hosts and accumulation steps.
        sums = _summed_losses(network.cells, targets or self.targets(network, truth))
        class_loss, box_loss = (each / truth.usual_count for each in sums)
        return {"class_loss": (1.0, class_loss), "box_loss": (self.settings.box_weight, box_loss)}

    def detections(self, network: Network) -> dict[str, tf.Tensor]:
        """Return the detections, and the `cells` that they come from."""
        settings, cells = self.settings, network.cells
        count, (height, width, _) = settings.max_detections, settings.image_shape
        with tf.name_scope(SUPPRESSION):
            inside = tf.minimum(tf.maximum(cells.boxes, 0.0), [width, height, width, height])
            limits = settings.nms_iou, settings.min_score
            return suppress(inside, cells.logits, count, _SUPPRESSION_BLOCK, *limits)

    @staticmethod
    def recipe(facts: Facts, frame: tuple[int, ...], objects: ObjectSizes) -> Tree:
        return detection_recipe(facts, frame, objects)

    @staticmethod
    def fill_config(config: Config) -> Config:
        strides, side = backbone_of(config.model).strides, max(config.model.image_shape[:2])
        fitting = (stride for stride in strides if _LEAST_CELLS * stride <= side)
        return with_defaults(config, "model", max_stride=max(fitting, default=strides[0]))


class Cells(NamedTuple):
    """The outputs of all cells of all levels.

    Attributes:
        logits: [images, cells, classes].
        boxes: [images, cells, 4], in the input's pixels.
        centres: The x and y of each cell, as [cells, 2].
        strides: The side of each cell.
    """

    logits: tf.Tensor
    boxes: tf.Tensor
    centres: Array
    strides: Array


def _head(pyramid: Sequence[tf.Tensor], strides: Sequence[int], settings: PyramidSettings) -> Cells:
    """Build a head for each level, with a branch for the classes and one for the boxes."""
    logits, numbers, centres, sides = [], [], [], []
    for x, stride in zip(pyramid, strides):
        with scope(f"stride{stride}"):
            logits.append(head_branch("classes", x, settings.num_labels, settings))
            numbers.append(head_branch("boxes", x, 4, settings))
        rows, columns = np.indices(x.shape[1:3], np.float32).reshape(2, -1)
        centres.append((np.stack([columns, rows], axis=1) + 0.5) * stride)
        sides.append(np.full(len(rows), stride, np.float32))
    centre, side = np.concatenate(centres), np.concatenate(sides)
    all_numbers, all_logits = tf.concat(numbers, axis=1), tf.concat(logits, axis=1)
    with tf.name_scope(SUPPRESSION):
        shift, log_size = tf.split(all_numbers, 2, axis=2)
        middle = centre - shift * side[:, None]
        half = tf.exp(tf.minimum(log_size, _LARGEST_LOG)) * (_FIRST_SIDE / 2 * side[:, None])
        boxes = tf.tile(middle, [1, 1, 2]) - tf.tile(half, [1, 1, 2]) * [1.0, 1.0, -1.0, -1.0]
        return Cells(all_logits - abs(_PRIOR_LOGIT), boxes, centre, side)


def head_branch(name: str, x: tf.Tensor, outputs: int, settings: PyramidSettings) -> tf.Tensor:
    """Return `outputs` numbers for each cell of one level, as [images, cells, outputs]."""
    quantized = settings.quantization_aware
    with scope(name):
        for layer in range(settings.head_layers):
            x = conv_relu(f"conv{layer}", x, x.shape[3], 3, quantized)
        y = conv("output", x, outputs, 1, initializer="truncated-normal", quantized=quantized)
        # An export calibrates this range, since TFLite needs one that holds all levels.
        y = to_float(quantize_activation("rounded", y, quantized and current_tower().training))
    return tf.reshape(y, [-1, x.shape[1] * x.shape[2], outputs])


class Targets(NamedTuple):
    """What each cell is to learn. The first two axes are the images and the cells."""

    scores: tf.Tensor  # for each class
    counts: tf.Tensor  # for each class: 0 in a crowd or a difficult object of it, and else 1
    boxes: tf.Tensor
    box_weights: tf.Tensor  # which sum to 1 for each object
    shares: tf.Tensor  # those weights, as [images, objects, cells]

    def weighted(self, class_weights: Sequence[float], labels: tf.Tensor) -> "Targets":
        """Return the targets with each class's losses multiplied by its weight."""
        weights = tf.constant(class_weights, tf.float32)
        shares = self.shares * tf.gather(weights, tf.maximum(labels, 0))[..., None]
        counts, box_weights = self.counts * weights, tf.reduce_sum(shares, axis=1)
        return self._replace(counts=counts, box_weights=box_weights, shares=shares)


def _summed_losses(cells: Cells, targets: Targets) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the losses of the classes and of the boxes, each summed over all objects."""
    entropy = tf.nn.sigmoid_cross_entropy_with_logits(targets.scores, cells.logits)
    # The quality focal loss (Li et al. 2020). Without its factor, the background silences a rare
    # class for good.
    focal = entropy * tf.square(targets.scores - tf.sigmoid(cells.logits))
    misfit = 1 - overlaps(cells.boxes, targets.boxes, generalised=True)
    return (
        tf.reduce_sum(targets.counts * focal) * _CLASS_WEIGHT,
        tf.reduce_sum(targets.box_weights * misfit),
    )


def assign(cells: Cells, boxes: tf.Tensor, labels: tf.Tensor, kinds: tf.Tensor) -> Targets:
    """Choose the cells of each object. Most tensors here are [images, objects, cells].

    Args:
        cells: The head's outputs.
        boxes: The true ones, as [images, objects, 4].
        labels: Their classes, and -1 for padding.
        kinds: Their kinds.
    """
    classes = tf.one_hot(labels, cells.logits.shape[2])
    is_plain = tf.cast(tf.equal(kinds, PLAIN), tf.float32)[..., None]
    inside = _inside(cells, boxes)
    candidates = inside * is_plain

    iou = tf.maximum(overlaps(boxes[:, :, None], cells.boxes[:, None]), _LEAST_IOU)
    score = tf.matmul(classes, tf.sigmoid(cells.logits), transpose_b=True)
    fit = candidates * tf.maximum(score, _LEAST_SCORE) ** _SCORE_POWER * iou**_IOU_POWER
    least = tf.math.top_k(fit, min(_CELLS_AN_OBJECT, len(cells.strides)))[0][..., -1:]
    chosen = candidates * tf.cast(fit >= least, tf.float32)

    # A cell that several objects have chosen goes to the one that its box fits best.
    owner = tf.argmax(chosen * iou, axis=1)
    chosen *= tf.one_hot(owner, tf.shape(labels)[1], axis=1)
    fit *= chosen
    relative = tf.math.divide_no_nan(fit, tf.reduce_max(fit, axis=2, keepdims=True))
    quality = relative * tf.reduce_max(chosen * iou, axis=2, keepdims=True)
    weights = tf.math.divide_no_nan(relative, tf.reduce_sum(relative, axis=2, keepdims=True))

    scores = tf.matmul(quality, classes, transpose_a=True)
    is_ignored = tf.matmul(inside * (1 - is_plain), classes, transpose_a=True) > 0
    counts = tf.cast(~is_ignored | (scores > 0), tf.float32)
    wanted = scores, counts, tf.gather(boxes, owner, batch_dims=1), tf.reduce_sum(weights, 1)
    return Targets(*map(tf.stop_gradient, (*wanted, weights)))


def _inside(cells: Cells, boxes: tf.Tensor) -> tf.Tensor:
    """Return 1 for the cells whose centres are in a box. A tiny one gets those around it."""
    middle = (boxes[..., :2] + boxes[..., 2:]) / 2
    half = tf.maximum(boxes[..., 2:] - boxes[..., :2], _LEAST_SIDE * cells.strides.min()) / 2
    x, y = (
        tf.abs(middle[..., axis, None] - cells.centres[:, axis]) <= half[..., axis, None]
        for axis in (0, 1)
    )
    return tf.cast(x & y, tf.float32)
