"""Pose estimation: the detector, with keypoints for each detection.

Each keypoint has one heatmap for the whole image, which is exact but shows all objects' points. A
detection's cell regresses each keypoint roughly, as in CenterNet (Zhou et al. 2019). The product of
the heatmap and a Gaussian around that guess says where the point is, and is trained as such.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator
from tensorpack import Inferencer

from launcher import InputError, current_tower
from launcher.callbacks.metrics.boxes import KeypointPrecision
from launcher.config.schema import BoxDataset, Config
from launcher.config.settings import (
    NOT_LOADED,
    TRAINING_ONLY,
    Count,
    Natural,
    NonNegative,
    Positive,
)
from launcher.config.trees import Tree
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.variables import matches
from launcher.dataflows.boxes import AugmentedBoxExamples, BoxExamples, box_source
from launcher.dataflows.datasets.sources.box_sources import with_keypoints
from launcher.dataflows.datasets.splits import Purpose, Subset, evenly_spaced
from launcher.dataflows.examples import KEYPOINTS
from launcher.dataflows.keypoints import DEFAULT_SIGMA, coco_sigmas
from launcher.models.base.context import Context, DatasetInfo
from launcher.models.base.dataset_experiment import with_values
from launcher.models.detection import Detection
from launcher.models.detectors.base import Losses
from launcher.models.detectors.pyramid import Network, Pyramid, PyramidSettings
from launcher.models.layers.detection import SUPPRESSION
from launcher.models.layers.linear import to_float
from launcher.models.recipes import Facts, pose_recipe
from launcher.models.regions import (
    Chosen,
    Grid,
    RegionDetection,
    SharedMaps,
    centres_and_sizes,
    grown,
)

_SIDE = 48  # of the grid on which a keypoint is looked for
# As shares of a box's long side: how far that grid goes beyond it, and how far off a guess may be.
_MARGIN, _GUESS_SIGMA = 0.2, 0.15
_SHARPNESS = 30.0  # of the softmax that stands in for an argmax, which runtimes round differently
_WINDOW = 2.5  # the sigma of what is averaged around a peak, over that of the training target
_MEASURED_OBJECTS, _MEASURED_KEYPOINTS = 500, 32
_KEYPOINT_HEAD = "^decoder/regions/(stride[0-9]+/)?output/"


class PoseDataset(BoxDataset):
    rotation: Annotated[float, Field(ge=0, le=180), TRAINING_ONLY] = 0.0
    """The largest random rotation in training, in degrees. A new run's recipe sets it."""
    flip_idx: Annotated[tuple[Natural, ...], TRAINING_ONLY] = ()
    """Which keypoint each becomes in a mirrored image, counted from 0.

    []: data.yaml's, or else by left and right in the names; without either, none is mirrored.
    """


class PoseSettings(PyramidSettings):
    pyramid_channels: Count = 96
    """Channels of the feature pyramid and of the heads."""
    keypoint_names: Annotated[tuple[str, ...], NOT_LOADED] = ()
    """The name of each keypoint, in the order of the outputs. []: the data's, or their numbers."""
    keypoint_sigmas: Annotated[tuple[Positive, ...] | Positive, NOT_LOADED] = ()
    """The tolerance of keypoint_map: one number, or one for each keypoint. Training ignores it.

    []: COCO's for its 17 keypoints, and otherwise 0.05.
    """
    skeleton: Annotated[tuple[tuple[str, str], ...], NOT_LOADED] = ()
    """The pairs of keypoints that pictures join, by name. []: the data's."""
    keypoint_weight: Annotated[NonNegative, TRAINING_ONLY] = 1.0
    """The weight of the keypoints' losses."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if len(set(self.keypoint_names)) < len(self.keypoint_names):
            raise ValueError("model.keypoint_names gives two keypoints the same name")
        return self


class Pose(RegionDetection[PoseSettings]):
    """Predicts boxes, and for each the place and the confidence of every keypoint."""

    Settings = PoseSettings
    DatasetSettings = PoseDataset
    target_type = KEYPOINTS
    best_metric = "keypoint_map"
    head = (Pyramid.head, _KEYPOINT_HEAD)
    trained_objects, trained_cells = 16, 10
    usual_detections = 20
    output_meanings = Detection.output_meanings | {
        "keypoints": "For each row and each of keypoint_names: x and y in the input's pixels, and "
        "a confidence from 0 to 1. Padding rows are 0."
    }

    def inputs(self) -> list[tf.TensorSpec]:
        shape = [None, None, len(self.settings.keypoint_names), 3]
        return [*super().inputs(), tf.TensorSpec(shape, tf.float32, "true_keypoints")]

    def flips(self) -> list[tuple[int, ...]]:
        """Leave out the mirrors if left and right are unknown. A half turn is none."""
        flips = super().flips()
        usable = [flip for flip in flips if self.config.dataset.flip_idx or len(flip) == 2]
        if flips and not usable:
            raise InputError(
                "--tta: the keypoints' left and right are unknown, so no image was mirrored. Leave "
                "it out, or train with dataset.flip_idx."
            )
        return usable

    def row_names(
        self, variable: str, class_names: Sequence[str], settings: Mapping[str, Any]
    ) -> Sequence[str]:
        is_keypoints = matches(variable, (_KEYPOINT_HEAD,))
        return settings.get("keypoint_names", ()) if is_keypoints else class_names

    def widths(self) -> tuple[int, int]:
        return len(self.settings.keypoint_names), 3 * len(self.settings.keypoint_names)

    def region_losses(
        self,
        maps: SharedMaps,
        cells: Chosen,
        weights: tf.Tensor,
        boxes: tf.Tensor,
        truth: tf.Tensor,
    ) -> Losses:
        places, is_labelled = truth[..., :2], to_float(truth[..., 2] > 0)
        shares = tf.math.divide_no_nan(is_labelled, tf.reduce_sum(is_labelled, 2, keepdims=True))
        guesses, logits = _guesses(cells)
        misses = tf.reduce_sum(tf.abs(guesses - places[:, :, None]), axis=4)
        misses = tf.reduce_sum(shares[:, :, None] * misses, axis=3) / _long_sides(boxes)
        labelled = tf.nn.softplus(logits) - logits * is_labelled[:, :, None]
        guess_loss = tf.reduce_sum(weights * (2 * misses + tf.reduce_mean(labelled, axis=3)))

        search = _Search(maps, boxes)
        log_shares = search.log_shares(guesses[:, :, 0])
        rows, columns = (tf.nn.softmax(each) for each in search.log_gaussians(places, 1))
        entropy = -tf.reduce_sum(rows * tf.reduce_sum(log_shares * columns[..., None, :], 4), 3)
        shares *= search.holds(places) * tf.reduce_sum(weights, axis=2, keepdims=True)
        weight = self.settings.keypoint_weight
        return {
            "regression_loss": (weight, guess_loss),
            "heatmap_loss": (weight, tf.reduce_sum(shares * entropy)),
        }

    def regions(self, maps: SharedMaps, cells: Chosen) -> dict[str, tf.Tensor]:
        (guesses, logits), search = _guesses(cells), _Search(maps, cells.boxes)
        log_shares = search.log_shares(guesses)
        peak = tf.reduce_max(log_shares, [3, 4], keepdims=True)
        places, _ = search.mean(tf.exp(_SHARPNESS * (log_shares - peak)))
        shares = tf.exp(log_shares)
        for _ in range(2):
            rows, columns = map(tf.exp, search.log_gaussians(places, _WINDOW))
            places, share = search.mean(shares * rows[..., None] * columns[..., None, :])
        labelled = tf.sigmoid(logits)[..., None]
        confidences, total = share * labelled, tf.maximum(tf.reduce_sum(labelled, [2, 3]), 1e-9)
        certainty = tf.reduce_sum(confidences, [2, 3]) / total
        return {"keypoints": tf.concat([places, confidences], axis=3), "certainty": certainty}

    def detections(self, network: Network) -> dict[str, tf.Tensor]:
        """Rank by the keypoints too, since a good box may hold a poor pose."""
        found = super().detections(network)
        with tf.name_scope(f"ranking/{SUPPRESSION}"):
            found["scores"] *= found.pop("certainty")
            _, order = tf.math.top_k(found["scores"], self.settings.max_detections)
            return {name: tf.gather(x, order, batch_dims=1) for name, x in found.items()}

    def report_more(self, served: dict[str, tf.Tensor], factors: tf.Tensor) -> None:
        super().report_more(served, factors)
        factors = tf.concat([factors[..., :2], tf.ones_like(factors[..., :1])], axis=2)[:, None]
        current_tower().report(keypoints=tf.cast(served["keypoints"], tf.float64) / factors)

    @functools.cached_property
    def _keypoint_metric(self) -> KeypointPrecision:
        limit, sigmas = self.scored_detections(), self.settings.keypoint_sigmas
        each = np.broadcast_to(sigmas, len(self.settings.keypoint_names)).tolist()
        return KeypointPrecision(self._metric, limit, self.truth, each)

    def metrics(self) -> list[Inferencer]:
        return [self._keypoint_metric, *super().metrics()]

    @property
    def table_columns(self) -> list[str]:  # type: ignore[override]
        parts = ("x", "y", "confidence")
        return [f"{name}_{part}" for name in self.settings.keypoint_names for part in parts]

    @property
    def edges(self) -> list[list[int]]:  # type: ignore[override]
        return [
            list(map(self.settings.keypoint_names.index, pair)) for pair in self.settings.skeleton
        ]

    def export_facts(self) -> dict[str, object]:
        return super().export_facts() | {"keypoint_names": self.settings.keypoint_names}

    # Data

    def dataflow(self, training: bool) -> BoxExamples | None:
        examples, dataset = super().dataflow(training), self.config.dataset
        if not isinstance(examples, AugmentedBoxExamples):
            return examples
        may_mirror = bool(dataset.flip_idx)
        view = dataclasses.replace(examples.view, degrees=dataset.rotation, may_mirror=may_mirror)
        return dataclasses.replace(examples, view=view, flip_idx=dataset.flip_idx)

    @classmethod
    def open_data(cls, config: Config, context: Context, purpose: Purpose) -> DatasetInfo:
        info = super().open_data(config, context, purpose)
        for name, split in zip(("training", "validation"), (info.splits.train, info.splits.val)):
            if split and not _keypoints_of(split).any():
                raise InputError(
                    f"{config.dataset.path}: its {name} objects have no labelled keypoint. "
                    "Add some that do."
                )
        names = config.model.keypoint_names or context.trained_settings.get("keypoint_names")
        names = names or box_source(info.splits.splits[0]).skeleton.names
        return dataclasses.replace(info, splits=with_keypoints(info.splits, names))

    @classmethod
    def sized_recipe(cls, facts: Facts, train: Subset) -> Tree:
        return pose_recipe(facts, *cls.measure_boxes(train), _is_upright(_keypoints_of(train)))

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        config, skeleton = (
            super().fill_config(config, info),
            box_source(info.splits.splits[0]).skeleton,
        )
        model, names = config.model, skeleton.names
        flip_idx = config.dataset.flip_idx or skeleton.flip_idx()
        if flip_idx and sorted(flip_idx) != list(range(len(names))):
            raise InputError(f"dataset.flip_idx should have each of 0 to {len(names) - 1} once.")
        if config.dataset.flip != "none" and info.purpose is Purpose.TRAIN:
            swapped = sum(place != other for place, other in enumerate(flip_idx))
            effect = f"A mirrored image swaps {swapped} of {len(names)} keypoints"
            reason = "No image is mirrored, as the keypoints' left and right are unknown"
            log.info("%s (dataset.flip_idx).", effect if flip_idx else reason)
        sigmas = model.keypoint_sigmas or coco_sigmas(names) or DEFAULT_SIGMA
        if isinstance(sigmas, tuple) and len(sigmas) != len(names):
            raise InputError(
                f"model.keypoint_sigmas has {len(sigmas)} values, for {len(names)} keypoints. "
                "Give one for each, or one number."
            )
        if not model.keypoint_sigmas:
            log.info(
                "keypoint_map uses %s (model.keypoint_sigmas).",
                "COCO's sigmas"
                if isinstance(sigmas, tuple)
                else f"a sigma of {sigmas} for each keypoint",
            )
        edges = model.skeleton or skeleton.edges
        if unknown := {name for pair in edges for name in pair} - set(names):
            raise InputError(f"model.skeleton: there is no keypoint {min(unknown)}. Correct it.")
        config = with_values(config, "dataset", flip_idx=flip_idx)
        return with_values(
            config, "model", keypoint_names=names, keypoint_sigmas=sigmas, skeleton=edges
        )


class _Search:
    """The grid around each box on which its keypoints are looked for.

    Places are [images, objects, keypoints, (x, y)], and maps [images, objects, keypoints, y, x].
    """

    def __init__(self, heatmaps: SharedMaps, boxes: tf.Tensor) -> None:
        self._heatmaps, self._sides = heatmaps, _long_sides(boxes)
        self._regions = grown(boxes, _MARGIN * self._sides)[:, :, None]
        self._grid = Grid.over(self._regions, _SIDE)
        # The sigma of a training target, which neither the grid nor the heatmap could make finer.
        self._units = tf.maximum(centres_and_sizes(self._regions)[1] / _SIDE, heatmaps.stride / 2)

    def log_shares(self, guesses: tf.Tensor) -> tf.Tensor:
        """Return the logarithm of the probability that a keypoint is in each cell."""
        values, (rows, columns) = self._heatmaps.values, self._heatmaps.samplers(self._grid)
        (images, objects), (_, count, height, width) = (
            tf.unstack(tf.shape(guesses)[:2]),
            values.shape,
        )
        flat = tf.reshape(tf.transpose(values, [0, 2, 1, 3]), [images, height, count * width])
        low = tf.reshape(rows, [images, objects * _SIDE, height]) @ flat
        low = tf.reshape(low, [images, objects, _SIDE * count, width])
        logits = tf.matmul(low, columns[:, :, 0], transpose_b=True)
        logits = tf.reshape(logits, [images, objects, _SIDE, count, _SIDE])
        sigmas = tf.stack([_GUESS_SIGMA * self._sides] * 2, axis=3)
        near_y, near_x = self._log_gaussians(guesses, sigmas)
        logits = tf.transpose(logits, [0, 1, 3, 2, 4]) + near_y[..., None] + near_x[..., None, :]
        flat = tf.nn.log_softmax(tf.reshape(logits, [images, objects, count, _SIDE**2]))
        return tf.reshape(flat, [images, objects, count, _SIDE, _SIDE])

    def log_gaussians(self, places: tf.Tensor, units: float) -> list[tf.Tensor]:
        """Return the exponents of a Gaussian around each place, along y and along x."""
        return self._log_gaussians(places, units * self._units)

    def holds(self, places: tf.Tensor) -> tf.Tensor:
        """Return 1 for each place within its grid, and else 0."""
        start, end = tf.split(self._regions, 2, axis=3)
        return to_float(tf.reduce_all((places >= start) & (places <= end), axis=3))

    def mean(self, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the centre of mass of each map, and its mass."""
        along = tf.reduce_sum(weights, axis=3), tf.reduce_sum(weights, axis=4)
        mass = tf.reduce_sum(along[0], axis=3, keepdims=True)
        sums = [tf.reduce_sum(each * places, axis=3) for each, places in zip(along, self._grid)]
        return tf.stack(sums, axis=3) / tf.maximum(mass, 1e-30), mass

    def _log_gaussians(self, places: tf.Tensor, sigmas: tf.Tensor) -> list[tf.Tensor]:
        axes = zip(self._grid, tf.split(places, 2, axis=3), tf.split(sigmas, 2, axis=3))
        return [-0.5 * tf.square((grid - place) / sigma) for grid, place, sigma in axes][::-1]


def _long_sides(boxes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(centres_and_sizes(boxes)[1], axis=-1, keepdims=True)


def _guesses(cells: Chosen) -> tuple[tf.Tensor, tf.Tensor]:
    """Return where each cell puts each keypoint, and the logit that it is labelled."""
    *shifts, logits = tf.split(cells.numbers, 3, axis=-1)
    centres, sides = centres_and_sizes(cells.boxes)[0], _long_sides(cells.boxes)
    return centres[..., None, :] + tf.stack(shifts, axis=-1) * sides[..., None] / 2, logits


def _keypoints_of(split: Subset) -> Array:
    keypoints = box_source(split).objects_in(split.rows).keypoints
    assert keypoints is not None
    return keypoints


def _is_upright(keypoints: Array) -> bool:
    """Return whether the line between some two keypoints points one way in most objects."""
    sample = keypoints[evenly_spaced(len(keypoints), _MEASURED_OBJECTS)]
    sample = sample[:, evenly_spaced(sample.shape[1], _MEASURED_KEYPOINTS)]
    places, is_labelled = sample[..., 0] + 1j * sample[..., 1], sample[..., 2] > 0
    lines = (places[:, None] - places[..., None]) * is_labelled[:, None] * is_labelled[..., None]
    counts = np.count_nonzero(lines, axis=0)
    is_common = counts >= max(counts.max() / 2, 1)
    agreement = np.abs(np.sign(lines).sum(axis=0))[is_common] / counts[is_common]
    return bool(not agreement.size or agreement.max() > 0.6)
