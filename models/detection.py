"""Object detection, by one of the architectures in detectors/."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import tensorflow as tf
from typing_extensions import TypeVar

from launcher import InputError, current_tower
from launcher.config.schema import Config
from launcher.config.trainer import Distillation
from launcher.config.trees import Tree
from launcher.core.arrays import Array
from launcher.core.errors import listing
from launcher.core.variables import matches
from launcher.dataflows.boxes import Letterbox, box_factors, box_source
from launcher.dataflows.datasets.splits import Subset
from launcher.dataflows.examples import DIFFICULT, PLAIN
from launcher.models.backbones.published import suggest_weights
from launcher.models.backbones.registry import as_encoder, rate_factor
from launcher.models.base.box_experiment import BoxExperiment
from launcher.models.base.capabilities import FlipAverager, WeightConverter
from launcher.models.base.context import DatasetInfo, Pretrained
from launcher.models.base.experiment import TEACHER, TEACHER_KEY
from launcher.models.detectors.base import Detector, Losses, Truth
from launcher.models.detectors.detr import Detr, DetrSettings
from launcher.models.detectors.pyramid import Pyramid, PyramidSettings
from launcher.models.layers.detection import SUPPRESSION
from launcher.models.layers.encoder_decoder import unused_stages
from launcher.models.layers.flips import detections_over_flips
from launcher.models.layers.linear import to_float
from launcher.models.layers.losses import check_class_weights, class_weights
from launcher.models.layers.quantization import RANGE
from launcher.models.recipes import Facts

DETECTORS: dict[str, type[Detector]] = {"pyramid": Pyramid, "detr": Detr}


class DetectionSettings(PyramidSettings):
    architecture: Literal["pyramid", "detr"] = "pyramid"
    """pyramid: one stage on a feature pyramid; or detr. --load chooses it."""
    detr: DetrSettings = DetrSettings()
    """The size and the losses of DETR, in a section of its own."""


S = TypeVar("S", bound=PyramidSettings, default=DetectionSettings)


class Detection(BoxExperiment[S], FlipAverager, WeightConverter):
    """Predicts boxes, each with a class and a score."""

    Settings: ClassVar[type[PyramidSettings]] = DetectionSettings
    defaults = {
        "trainer": {
            "batch_size": 8,
            "max_epochs": 6,
            "optimizer": "adamw",
            "schedule": {"type": "cosine", "warmup": 0.5},
        }
    }
    head: ClassVar[tuple[str, ...]] = tuple(each.head for each in DETECTORS.values())
    output_meanings = {
        "boxes": "Left, top, right and bottom, in the input's pixels, the best detection first. "
        "Divide by the factor of the resize for the original's pixels. Padding rows are 0.",
        "scores": "From 0 to 1, descending. Padding rows are 0.",
        "classes": "Indices into class_names. Padding rows are -1.",
        "count": "How many of the first rows reach score_threshold. Show only those.",
    }

    @functools.cached_property
    def detector(self) -> Any:
        """The `Detector` that model.architecture names."""
        return _detector_of(self.settings)(self.settings)

    def crop(self) -> Letterbox:
        return self.detector.fit(self.settings.image_shape[:2])

    def build_graph(self, *inputs: tf.Tensor) -> tf.Tensor | None:
        images, boxes, labels, kinds, _, *more = inputs
        if not self.training:
            self.report_served(self.serve(images), *inputs)
            return None
        images = tf.ensure_shape(images, [None, *self.settings.image_shape])
        columns = [to_float(boxes), labels, kinds, *more]
        if not self.config.trainer.xla:  # which would compile anew for each length
            rows = tf.reduce_max(tf.reduce_sum(tf.cast(labels >= 0, tf.int32), axis=1))
            columns = [x[:, : tf.maximum(rows, 1)] for x in columns]
        usual_count = self.objects_an_image * to_float(tf.shape(images)[0])
        truth = Truth._make([*columns[:3], self._class_weights, usual_count])
        network, tower = self.detector.network(images), current_tower()
        losses = self.losses(network, truth, *columns[3:])
        tower.track(**{name: loss for name, (_, loss) in losses.items()})
        if TEACHER in self.upstream:
            taught = self.detector.losses(network, self._taught(images, truth))
            tower.report(distillation_loss=_total(taught))
        return _total(losses)

    def losses(self, network: Any, truth: Truth, *more: tf.Tensor) -> Losses:
        """Return the losses. `more` has the objects' masks or keypoints."""
        return self.detector.losses(network, truth)

    def _taught(self, images: tf.Tensor, truth: Truth) -> Truth:
        """Return the teacher's detections as the truth. It sees the images at its own scale.

        Those of at least half its threshold, but below it, are neither objects nor background.
        """
        frozen, size = self.upstream[TEACHER], images.shape[1:3]
        teacher = frozen.model
        self._check_teacher(teacher)
        seen = teacher.crop().fitted(size)
        resized = tf.image.resize(images, seen, antialias=True)
        found = frozen.apply(teacher.serve, resized)
        places = [
            self.class_names.index(name) if name in self.class_names else -1
            for name in teacher.class_names
        ]
        labels = tf.gather([-1, *places], found["classes"] + 1)
        labels = tf.where(found["scores"] >= teacher.score_threshold / 2, labels, -1)
        kinds = tf.where(found["scores"] >= teacher.score_threshold, PLAIN, DIFFICULT)
        boxes = found["boxes"] * box_factors(seen, size).astype(np.float32)
        return truth._replace(boxes=boxes, labels=labels, kinds=tf.where(labels < 0, -1, kinds))

    def _check_teacher(self, teacher: object) -> None:
        if not isinstance(teacher, Detection):
            raise InputError(f"{TEACHER_KEY} is a {type(teacher).__name__}. Give a detector.")
        if unknown := [name for name in self.class_names if name not in teacher.class_names]:
            raise InputError(
                f"{TEACHER_KEY} lacks these classes. Train it on this data:{listing(unknown)}"
            )
        if teacher.settings.image_shape[2] != self.settings.image_shape[2]:
            raise InputError(f"{TEACHER_KEY} takes other channels than model.image_shape gives.")
        if self.config.trainer.distillation.temperature != Distillation().temperature:
            raise InputError("trainer.distillation.temperature is not for detectors. Remove it.")

    @functools.cached_property
    def _class_weights(self) -> Sequence[float]:
        def count() -> Array:
            split = self.data.splits[0]
            _, labels, kinds, *_ = box_source(split).objects_in(split.rows)
            return np.bincount(labels[kinds == PLAIN], minlength=self.settings.num_labels)

        return class_weights(self.settings.class_weights, count)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        def network(images: tf.Tensor) -> dict[str, tf.Tensor]:
            found = self.detections(self.detector.network(images))
            return {name: found[name] for name in found if name != "cells"}

        flip_idx = getattr(self.config.dataset, "flip_idx", ())
        found = detections_over_flips(network, images, self.flips(), flip_idx)
        with tf.name_scope(f"count/{SUPPRESSION}"):
            is_shown = (found["scores"] >= self.score_threshold) & (found["classes"] >= 0)
            return found | {"count": tf.reduce_sum(tf.cast(is_shown, tf.int32), axis=1)}

    def detections(self, network: Any) -> dict[str, tf.Tensor]:
        """Return the served outputs that have a row for each detection."""
        return self.detector.detections(network)

    @classmethod
    def recipe(cls, facts: Facts, train: Subset) -> Tree:
        if facts.has_photos and not facts.is_loaded:
            suggest_weights()
        return cls.sized_recipe(facts, train)

    @classmethod
    def sized_recipe(cls, facts: Facts, train: Subset) -> Tree:
        """Return the keys that follow from the objects in the training split."""
        detector = DETECTORS[facts.config["model.architecture"]]
        return detector.recipe(facts, *cls.measure_boxes(train))

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        config = super().fill_config(config, info)
        check_class_weights(config.model)
        detector, fields = _detector_of(config.model), cls.Settings.model_fields
        for name, other in DETECTORS.items():
            for key in fields.keys() & other.own_keys if other is not detector else ():
                if getattr(config.model, key) != fields[key].default:
                    raise InputError(f"model.{key} needs model.architecture {name}. Remove it.")
        return detector.fill_config(config)

    @classmethod
    def check_architecture(cls, name: str, hub_config: dict[str, Any]) -> None:
        if not cls._publisher(hub_config):
            super().check_architecture(name, hub_config)

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Convert a published detector, or turn whatever `classifier` loads into the backbone."""
        detector = cls._publisher(pretrained.hub_config)
        return detector.convert_weights(pretrained) if detector else as_encoder(pretrained, {})

    @classmethod
    def _publisher(cls, hub_config: dict[str, Any]) -> type[Detector] | None:
        """Return the architecture of the published weights with this config.json, if any."""
        choices = DETECTORS.values() if issubclass(cls.Settings, DetectionSettings) else ()
        kind = hub_config.get("model_type", "")
        return next((each for each in choices if each.hub_type == kind), None)

    @property
    def optional_weights(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*unused_stages(self.settings), f"/{RANGE}$")

    @classmethod
    def needs_float32(cls, config: Config) -> bool:
        return config.model.quantization_aware  # bfloat16 is too coarse to round in.

    def rate_factor(self, variable: str) -> float:
        is_head = matches(variable, self.head)
        return self.detector.head_rate if is_head else rate_factor(variable, self.settings)


def _detector_of(settings: PyramidSettings) -> type[Detector]:
    return DETECTORS[settings.architecture] if isinstance(settings, DetectionSettings) else Pyramid


def _total(losses: Losses) -> tf.Tensor:
    return sum(weight * loss for weight, loss in losses.values())
