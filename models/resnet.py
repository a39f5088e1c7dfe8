"""Image classification and regression with the ResNet family."""

import functools
from typing import Annotated, Any, Literal, Self

import numpy as np
import tensorflow as tf
from pydantic import Field
from tensorpack import Inferencer

from launcher.callbacks.metrics.base import Metric
from launcher.config.schema import Config, DatasetSettings
from launcher.config.settings import Count, Fraction, Natural, NonNegative, Positive
from launcher.core.arrays import Weights
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.core.files import to_csv
from launcher.core.graph_keys import MIXED_INPUTS
from launcher.dataflows.datasets.splits import Subset, numbered
from launcher.dataflows.datasets.wnids import english_names
from launcher.dataflows.examples import Examples
from launcher.dataflows.images import CentreCrop, ImageExamples
from launcher.dataflows.transforms.augmentation import Colour, RandomResizedCrop, RandomShift
from launcher.models.backbones.registry import BACKBONES
from launcher.models.backbones.settings import BackboneSettings, normalise
from launcher.models.base.capabilities import Files
from launcher.models.base.context import Context, DatasetInfo
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.base.image_experiment import ImageExperiment
from launcher.models.base.pretrained import Pretrained
from launcher.models.base.tower import current_tower
from launcher.models.layers.heads import Head, MultiLabel, Regression, SingleLabel
from launcher.models.layers.linear import dense, to_float

_BACKBONE = BACKBONES["resnet"]


class ResNetDataset(DatasetSettings):
    augmentation: Literal["auto", "none", "shift", "resized-crop"] = "auto"
    """none; shift (pad and crop); or resized-crop (Szegedy et al. 2015). auto: shift for the
    small-image depths.
    """
    flip: bool = True
    """With shift and resized-crop, mirror half of the images."""
    max_shift: Natural = 4
    """How many pixels shift may move an image."""
    min_crop_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    """The smallest fraction of the image that resized-crop keeps."""
    colour_jitter: Fraction = 0.0
    """Brightness, contrast and saturation vary by up to this fraction."""
    lighting: NonNegative = 0.0
    """The standard deviation of AlexNet's noise along the principal colours."""
    target_mean: tuple[float, ...] | None = None
    """For regression: subtracted from each target in the loss. null: the training split's mean."""
    target_std: tuple[Positive, ...] | None = None
    """For regression: what each target is then divided by. null: its standard deviation there."""


class ResNetSettings(BackboneSettings):
    learning_rate: Positive = 0.02
    """The base learning rate, which trainer.schedule varies."""
    num_labels: Count | None = None
    """The number of classes, or of regression's targets. null: what the data has."""
    label_smoothing: Fraction = 0.0
    """The fraction of each label that is spread over all classes."""
    mixup: NonNegative = 0.0
    """Mix each training image with its neighbour in the batch. 0: off.

    The weights are drawn from Beta(mixup, mixup).
    """
    crop_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of the short side that evaluation's centre crop keeps.

    null: 0.875 after resized-crop, else 1.
    """
    interpolation: Literal["bilinear", "bicubic", "opencv-linear", "opencv-cubic"] = "bilinear"
    """How evaluation resizes: bilinear or bicubic (antialiased), opencv-linear or opencv-cubic."""


class ResNet(ImageExperiment):
    """Classifies images with a ResNet backbone, global average pooling and a linear layer."""

    Settings = ResNetSettings
    DatasetSettings = ResNetDataset
    defaults = {
        "trainer": {
            "batch_size": 64,
            "max_epochs": 3,
            "optimizer": "momentum",
            "weight_decay": 1e-4,
        }
    }
    best_metric = "top1_error"
    supported_tasks = ("single-label", "multi-label", "regression")
    hyperparameters = ("label_smoothing",)
    head = ("^linear/",)
    predicted_file = "predictions.csv"

    @functools.cached_property
    def _task_head(self) -> Head:
        dataset, count = self.config.dataset, self.settings.num_labels or 0
        names = english_names(
            self.class_names if len(self.class_names) == count else numbered(count)
        )
        if dataset.task == "regression":
            return Regression(names, dataset.target_mean or (0,), dataset.target_std or (1,))
        return MultiLabel(names) if dataset.task == "multi-label" else SingleLabel(names)

    def build_graph(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tower, targets = current_tower(), self._task_head.targets(labels)
        if tower.training and self.settings.mixup:
            images, targets = mix_up(to_float(images), targets, self.settings.mixup)
            tf.compat.v1.add_to_collection(MIXED_INPUTS, [images, labels])
        logits = self.logits(images)
        if tower.training:
            targets = self._task_head.smoothed(targets, self.hyperparameter("label_smoothing"))
        return tf.reduce_mean(self._task_head.loss(logits, targets, labels))

    def logits(self, images: tf.Tensor) -> tf.Tensor:
        """Return the float32 logits of the classes, for pixels of 0 to 255."""
        features = _BACKBONE(self.settings).features(normalise(images, self.settings))[-1]
        pooled = tf.reduce_mean(to_float(features), [1, 2])
        return to_float(dense("linear", pooled, self.settings.num_labels, "truncated-normal"))

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._task_head.serve(self.logits(images))

    def metrics(self) -> list[Inferencer]:
        return list(self._task_head.metrics())

    def predictions(self) -> Metric:
        return self._task_head.predictions()

    @classmethod
    def with_context(cls, config: Config, context: Context) -> Self:
        model = super().with_context(config, context)
        if model.best_metric == SingleLabel.best_metric != model._task_head.best_metric:
            for name in ("best_metric", "best_mode"):  # unless a subclass has chosen its own
                setattr(model, name, getattr(model._task_head, name))
        return model

    @classmethod
    def default_side_for(cls, settings: Any) -> int:
        return 32 if settings.for_small_images else 224

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        config = super().fill_config(config, info)
        if info.is_fake:
            return config
        if config.dataset.task == "regression":
            config = _with_target_scale(config, info)
        crop, settings = _centre_crop(config), config.model
        log.info(
            "network: %s-%d, %s padding, %s; evaluated at %dx%d after a %s resize to a short "
            "side of %d",
            settings.mode,
            settings.depth,
            settings.padding,
            settings.channel_order.upper(),
            crop.shape[0],
            crop.shape[1],
            crop.interpolation,
            min(crop.shape[:2]) / crop.share,
        )
        return with_defaults(config, "model", crop_share=crop.share)

    def crop(self) -> CentreCrop:
        return _centre_crop(self.config)

    def dataflow(self, training: bool) -> Examples | None:
        dataset, augmentation = self.config.dataset, _augmentation(self.config)
        if not training or augmentation == "none" or self.data.train is None:
            return super().dataflow(training)
        colour = Colour(dataset.colour_jitter, dataset.lighting)
        if augmentation == "shift":
            return ImageExamples(
                self.data.train,
                self.crop(),
                RandomShift(self.crop(), dataset.max_shift, dataset.flip, colour),
            )
        resized = RandomResizedCrop(
            self.settings.image_shape, dataset.min_crop_area, dataset.flip, colour
        )
        return ImageExamples(self.data.train, self.crop(), resized)

    def check_batch(self, batch_size: int, microbatch_size: int) -> None:
        if self.settings.mixup and microbatch_size % 2:
            raise InputError(
                f"model.mixup mixes pairs, but trainer.batch_size {batch_size} leaves "
                f"{microbatch_size} to a tower."
            )

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        return _BACKBONE.convert_weights(pretrained)

    def predict(self, weights: Weights, inputs: Subset) -> Files:
        table: list[list] = []
        for indices, outputs in self.each_batch(self.serve, weights, inputs):
            titles, rows, lines = self._task_head.table(outputs)
            table = table or [["file", *titles]]
            for index, row, line in zip(indices, rows, lines):
                table.append([inputs.name(index), *row])
                yield f"{inputs.name(index)}: {line}"
        yield self.predicted_file, to_csv(table)


def _with_target_scale(config: Any, info: DatasetInfo) -> Config:
    if config.model.label_smoothing:
        raise InputError("model.label_smoothing has no meaning for regression. Set it to 0.")
    if info.splits.train is not None and info.splits.train.labels is not None:
        targets = info.splits.train.labels.astype(np.float64)
        # Six digits are the same on every machine, whatever order it sums in.
        mean, std = (
            [float(f"{x:.6g}") for x in each] for each in (targets.mean(0), targets.std(0))
        )
        config = with_defaults(
            config, "dataset", target_mean=tuple(mean), target_std=tuple(x or 1.0 for x in std)
        )
    for key in ("target_mean", "target_std"):
        if len(getattr(config.dataset, key) or ()) != config.model.num_labels:
            raise InputError(
                f"dataset.{key} should have a value for each of the {config.model.num_labels} "
                "targets. Leave it out to have it measured in training."
            )
    return config


def _augmentation(config: Config) -> str:
    if config.dataset.augmentation != "auto":
        return config.dataset.augmentation
    return "shift" if config.model.for_small_images else "resized-crop"


def _centre_crop(config: Config) -> CentreCrop:
    settings = config.model
    fraction = settings.crop_share or (0.875 if _augmentation(config) == "resized-crop" else 1.0)
    return CentreCrop(settings.image_shape, fraction, settings.interpolation)


def mix_up(images: tf.Tensor, targets: tf.Tensor, alpha: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the images and the one-hot targets, each mixed with its neighbour (Zhang et al. 2018).

    The stream is shuffled, so a neighbour is a random partner, and on the same tower.
    """
    with tf.device("/device:CPU:0"):
        draws = current_tower().noise(
            "mixup", [2], lambda shape, seed: tf.random.stateless_gamma(shape, seed, alpha)
        )
    weight = draws[:, 0] / tf.reduce_sum(draws, axis=1)
    partner = np.arange(images.shape[0]) ^ 1

    def mixed(x: tf.Tensor) -> tf.Tensor:
        other = tf.gather(x, partner)
        return other + tf.reshape(weight, [-1] + [1] * (x.shape.rank - 1)) * (x - other)

    return mixed(images), mixed(targets)
