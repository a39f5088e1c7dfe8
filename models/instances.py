"""Instance segmentation: the detector, with a mask for each detection.

A mask's logits are a weighted sum of prototypes that all objects share (Bolya et al. 2019,
"YOLACT"). The cell that detects an object predicts the weights.
"""

import functools
from typing import Annotated

import tensorflow as tf
from tensorpack import Inferencer

from launcher import current_tower
from launcher.callbacks.metrics.boxes import MaskPrecision
from launcher.config.schema import BoxDataset, MaskFiles
from launcher.config.settings import TRAINING_ONLY, Count, NonNegative
from launcher.config.trees import Tree
from launcher.dataflows.boxes import MASK_SIDE
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import INSTANCES
from launcher.models.detection import Detection
from launcher.models.detectors.base import Losses
from launcher.models.detectors.pyramid import PyramidSettings
from launcher.models.recipes import Facts, mask_detection_recipe
from launcher.models.regions import (
    Chosen,
    Grid,
    RegionDetection,
    SharedMaps,
    centres_and_sizes,
    grown,
)

_MARGIN = 4  # cells of the training grid around a box, in which a mask may mend the box's error
_SERVED_SIDE = 56


class InstanceDataset(BoxDataset, MaskFiles):
    """The keys of `dataset` for objects with masks, which may come as files of instance ids."""


class InstanceSettings(PyramidSettings):
    num_prototypes: Count = 32
    """The number of maps of which each mask is a weighted sum."""
    mask_weight: Annotated[NonNegative, TRAINING_ONLY] = 2.0
    """The weight of the masks' cross-entropy and Dice loss."""


class Instances(RegionDetection[InstanceSettings]):
    """Predicts boxes, and for each a mask."""

    Settings = InstanceSettings
    DatasetSettings = InstanceDataset
    target_type = INSTANCES
    best_metric = "mask_map"
    trained_objects, trained_cells = 48, 4
    table_columns = ("area",)
    output_meanings = Detection.output_meanings | {
        "masks": "For each row, a grid of probabilities. Resize it bilinearly to its row of "
        "mask_boxes, and keep the pixels above 0.5. Padding rows are 0.",
        "mask_boxes": "Left, top, right and bottom of each grid, in the input's pixels. It is "
        "larger than the box, and may stick out of the image.",
    }

    def inputs(self) -> list[tf.TensorSpec]:
        masks = tf.TensorSpec([None, None, MASK_SIDE, MASK_SIDE], tf.int32, "true_masks")
        return [*super().inputs(), masks]

    def widths(self) -> tuple[int, int]:
        return self.settings.num_prototypes, self.settings.num_prototypes

    def region_losses(
        self,
        maps: SharedMaps,
        cells: Chosen,
        weights: tf.Tensor,
        boxes: tf.Tensor,
        truth: tf.Tensor,
    ) -> Losses:
        grid = Grid.over(_region(boxes)[:, :, None], MASK_SIDE + 2 * _MARGIN)
        logits = mask_logits(maps, cells.numbers, grid)
        truth = tf.pad(tf.maximum(truth, 0), [[0, 0]] * 2 + [[_MARGIN] * 2] * 2)[:, :, None]
        entropy, shares = tf.nn.softplus(logits) - logits * truth, tf.sigmoid(logits)
        both, total = (tf.reduce_sum(x, [3, 4]) for x in (shares * truth, shares + truth))
        loss = tf.reduce_mean(entropy, [3, 4]) + 1 - (2 * both + 1) / (total + 1)
        return {"mask_loss": (self.settings.mask_weight, tf.reduce_sum(weights * loss))}

    def regions(self, maps: SharedMaps, cells: Chosen) -> dict[str, tf.Tensor]:
        regions = _region(cells.boxes)
        grid = Grid.over(regions[:, :, None], _SERVED_SIDE)
        logits = mask_logits(maps, cells.numbers[:, :, None], grid)
        return {"masks": tf.sigmoid(logits[:, :, 0]), "mask_boxes": regions}

    def report_more(self, served: dict[str, tf.Tensor], factors: tf.Tensor) -> None:
        super().report_more(served, factors)
        mask_boxes = tf.cast(served["mask_boxes"], tf.float64) / factors
        current_tower().report(masks=served["masks"], mask_boxes=mask_boxes)

    @functools.cached_property
    def _mask_metric(self) -> MaskPrecision:
        return MaskPrecision(self._metric, self.scored_detections(), self.truth)

    def metrics(self) -> list[Inferencer]:
        return [self._mask_metric, *super().metrics()]

    @classmethod
    def sized_recipe(cls, facts: Facts, train: Subset) -> Tree:
        return mask_detection_recipe(facts, *cls.measure_boxes(train))


def mask_logits(prototypes: SharedMaps, coefficients: tf.Tensor, grid: Grid) -> tf.Tensor:
    """Return [images, objects, cells, side, side]: each cell's mask, on its object's grid."""
    _, count, height, width = prototypes.values.shape
    images, objects, each, _ = tf.unstack(tf.shape(coefficients))
    whole = tf.matmul(
        tf.reshape(coefficients, [images, objects * each, count]),
        tf.reshape(prototypes.values, [images, count, height * width]),
    )
    rows, columns = prototypes.samplers(grid)
    whole = tf.reshape(whole, [images, objects, each * height, width])
    narrow = tf.matmul(whole, columns[:, :, 0], transpose_b=True)
    return rows @ tf.reshape(narrow, [images, objects, each, height, grid.x.shape[-1]])


def _region(boxes: tf.Tensor) -> tf.Tensor:
    return grown(boxes, centres_and_sizes(boxes)[1] * (_MARGIN / MASK_SIDE))
