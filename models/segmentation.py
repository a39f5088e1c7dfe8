"""Semantic segmentation.

To separate touching objects it predicts interiors and contours (Chen et al., "DCAN", 2016).
"""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator
from tensorpack import Inferencer

from launcher import InputError, Metric, current_tower
from launcher.callbacks.metrics.masks import AUC, ByImage, Confusion, instance_scores
from launcher.config.schema import Config, MaskDataset
from launcher.config.settings import TRAINING_ONLY, Count, FromData, Natural, NonNegative, Positive
from launcher.config.trees import Tree
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.dataflows import questions
from launcher.dataflows.datasets.sources.conversions import PaintedObjects
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource
from launcher.dataflows.datasets.splits import Purpose, Subset, evenly_spaced, numbered
from launcher.dataflows.examples import IGNORED, Example
from launcher.dataflows.formats.images import skip_unreadable
from launcher.dataflows.masks import (
    Masks,
    contour_classes,
    from_contours,
    look_like_instance_ids,
    look_like_shades_of_grey,
    marks_ignored_pixels,
)
from launcher.models.backbones.published import suggest_weights
from launcher.models.base.context import DatasetInfo
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.base.mask_experiment import MaskExperiment
from launcher.models.layers.encoder_decoder import (
    EncoderDecoderSettings,
    decode,
    decoder_head,
    decoder_strides,
    encode,
    pixel_head,
)
from launcher.models.layers.flips import mean_over_flips
from launcher.models.layers.losses import (
    ClassWeights,
    check_class_weights,
    class_weights,
    cross_entropy,
    dice_loss,
)
from launcher.models.layers.variables import scope
from launcher.models.recipes import Facts, instance_recipe, segmentation_recipe

_COUNTED_MASKS = 500  # for automatic class weights

MOST_CLASSES = 4096

_WHITE, _WHITE_OF_16_BITS = 255, 65535


class SegmentationDataset(MaskDataset):
    white_is_foreground: bool | None = None
    """Whether white, which is 255 or 65535, is the foreground of two classes.

    null: yes, if the masks hold only 0 and white.
    """
    first_label: Annotated[int, Field(ge=0, le=1)] | None = None
    """The mask value of the first class. null: 1 if the masks have 1 and 2 but never 0, else 0."""
    use_ignore_label: bool | None = None
    """Whether model.ignore_label also holds for foreground and contours.

    null: yes, unless it is the white of black-and-white masks, or a mask's instance ids count up
    through it.
    """


class SegmentationSettings(EncoderDecoderSettings):
    learning_rate: Positive = 3e-3
    """The base learning rate, which trainer.schedule varies."""
    target: Literal["classes", "foreground", "contours"] = "classes"
    """classes: the masks' values.

    From instance masks: foreground, or contours (background, interior, contour).
    """
    num_labels: Annotated[int, Field(ge=2, le=MOST_CLASSES)] | FromData = None
    """The number of classes. null: one more than the masks' highest label."""
    ignore_label: Natural | None = 255
    """The mask value that counts in no loss and no metric."""
    cross_entropy_weight: Annotated[NonNegative, TRAINING_ONLY] = 1.0
    """The weight of the cross-entropy."""
    dice_weight: Annotated[NonNegative, TRAINING_ONLY] = 1.0
    """The weight of the Dice loss."""
    class_weights: Annotated[ClassWeights, TRAINING_ONLY] = ()
    """A weight for each class in the cross-entropy; or auto, for its share of the training pixels
    to the power -0.5; or balanced, for the power -1. []: all 1.
    """
    auxiliary_weight: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """The weight of a second cross-entropy, from a head on the encoder's last features. 0: no such
    head.
    """
    contour_width: Count = 2
    """The width of the contours, in pixels."""
    min_area: Natural = 10
    """With contours, a predicted object of fewer pixels is dropped."""

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.cross_entropy_weight or self.dice_weight):
            raise ValueError(
                "model.cross_entropy_weight and model.dice_weight are both 0; raise one"
            )
        return self


class Segmentation(MaskExperiment[SegmentationSettings]):
    """Predicts a class for each pixel, and learns by cross-entropy and Dice loss."""

    Settings = SegmentationSettings
    DatasetSettings = SegmentationDataset
    defaults = {"trainer": {"batch_size": 8, "max_epochs": 3}}
    hyperparameters = ("dice_weight",)
    head = ("^decoder/(logits|auxiliary)/",)
    output_meanings = {
        "probabilities": "From 0 to 1 for each pixel, in the order of class_names.",
        "mask": "Each pixel's index into class_names.",
    }
    fine_tuning = {"decoder": "fpn", "num_hiddens": 32, "class_weights": "auto"}

    def inputs(self) -> list[tf.TensorSpec]:
        names = ["mask", "instances"] if self.on_instances else ["mask"]
        return [
            self.image_input(),
            *(tf.TensorSpec([None, None, None], tf.int32, name) for name in names),
        ]

    def build_graph(self, *inputs: tf.Tensor) -> tf.Tensor:
        settings, (images, masks) = self.settings, self.cropped(*inputs[:2])
        logits, *auxiliary = self.logits(images)
        current_tower().report(
            logits=logits,
            prediction=tf.argmax(logits, -1, tf.int32),
            margin=logits[..., 1] - logits[..., 0],
        )
        is_given = not isinstance(settings.class_weights, str)
        weights = self._class_weights if is_given or self.training else ()
        loss = settings.cross_entropy_weight * cross_entropy(logits, masks, weights)
        if settings.dice_weight or "dice_weight" in current_tower().hyperparameters:
            loss += self.hyperparameter("dice_weight") * dice_loss(logits, masks)
        return loss + sum(
            settings.auxiliary_weight * cross_entropy(head, masks, weights) for head in auxiliary
        )

    def logits(self, images: tf.Tensor) -> list[tf.Tensor]:
        """Return the logits of the main head, and those of the auxiliary head if there is one."""
        return list(mean_over_flips(self._heads, images, self.flips()).values())

    def _heads(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        settings, features = self.settings, encode(images, self.settings)
        strides, count = decoder_strides(settings), settings.num_labels
        with scope("decoder"):
            finest = decode(features, settings)[0]
            heads = {"logits": decoder_head("logits", finest, count, settings, images)}
            if settings.auxiliary_weight:
                coarse = pixel_head("auxiliary", features[-1], count, 1, images)
                size = tf.shape(images)
                fine = tf.image.resize(coarse, tf.shape(coarse)[1:3] * strides[-1])
                heads["auxiliary"] = fine[:, : size[1], : size[2]]
            return heads

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = self.logits(images)[0]
        return {"probabilities": tf.nn.softmax(logits), "mask": tf.argmax(logits, -1, tf.int32)}

    def report_served(self, served: dict[str, tf.Tensor], *inputs: tf.Tensor) -> None:
        current_tower().report(prediction=served["mask"])

    def pixel_outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"mask": tf.cast(self.serve(images)["mask"], tf.int16)}

    def segment(self, outputs: dict[str, Array]) -> tuple[Array, Array | None]:
        if self.on_instances:
            return from_contours(outputs["mask"], self.settings.min_area), None
        return outputs["mask"], None

    def metrics(self) -> list[Inferencer]:
        def object_dice(instances: Array, classes: Array) -> dict[str, float]:
            predicted, _ = self.segment({"mask": classes})
            return {"object_dice": instance_scores(instances, predicted)["object_dice"]}

        metrics = [Confusion(self.class_names)]
        if self.on_instances:
            return [*metrics, ByImage(object_dice, "instances", "prediction")]
        return [*metrics, AUC()] if self.settings.num_labels == 2 else metrics

    def predictions(self) -> Metric:
        return self.metrics()[-1 if self.on_instances else 0]

    def read_masks(self, image_source: AnnotatedSource, row: int) -> Masks:
        annotation = image_source.annotation(row)
        values, types = annotation.values, annotation.types
        if self.on_instances:
            return [self.instances(image_source, annotation)]
        if self.config.dataset.white_is_foreground or has_only_foreground(
            self.config, self.dataset_info, has_types=types is not None
        ):
            return [np.where(self.is_ignored(annotation), IGNORED, values > 0).astype(np.int32)]
        labels, first = values if types is None else types, self.first_label
        odd = np.unique(labels[(labels < first) | (labels >= first + self.settings.num_labels)])
        check_labels(self.config, image_source.mask_where(row), odd[odd != IGNORED].tolist())
        return [np.where(labels == self.settings.ignore_label, IGNORED, labels - first)]

    def targets(self, masks: Masks, training: bool) -> Example:
        if self.on_instances:
            return contour_classes(masks[0], self.settings.contour_width), masks[0]
        return (masks[0],)

    @functools.cached_property
    def _class_weights(self) -> Sequence[float]:
        return class_weights(self.settings.class_weights, self._count_pixels)

    def _count_pixels(self) -> Array:
        """Return how many pixels each class has in a sample of the training masks."""
        split, classes = self.data.splits[0], self.settings.num_labels
        source = split.image_source
        assert isinstance(source, AnnotatedSource)

        def count(row: int) -> Array:
            mask = self.targets(self.read_masks(source, row), training=True)[0]
            return np.bincount(mask[mask >= 0], minlength=classes)

        rows = split.rows[evenly_spaced(len(split), _COUNTED_MASKS)].tolist()
        return sum(skip_unreadable(count, rows), np.zeros(classes))

    @classmethod
    def needs_instances(cls, settings: Any) -> bool:
        return settings.target == "contours"

    @classmethod
    def recipe(cls, facts: Facts, train: Subset) -> Tree:
        if facts.config["model.target"] == "contours":
            return instance_recipe(facts, cls.measure_instances(train))
        if facts.has_photos and not facts.is_loaded:
            suggest_weights()
        return segmentation_recipe(facts)

    @classmethod
    def infer_classes(cls, config: Config, info: DatasetInfo) -> Config:
        config = fill_use_ignore_label(config, info)
        config = fill_classes(config, info)
        check_class_weights(config.model)
        return config

    @classmethod
    def default_class_names(cls, config: Config, info: DatasetInfo) -> tuple[str, ...]:
        names = fixed_classes(config, info) or super().default_class_names(config, info)
        return (
            names
            or numbered(config.model.num_labels + 1)[config.dataset.first_label or 0 :][
                : config.model.num_labels
            ]
        )

    @property
    def ignored(self) -> int | None:
        """The ignored value for foreground and contours. Class masks follow model.ignore_label."""
        is_used = self.settings.target != "classes" and self.config.dataset.use_ignore_label
        return self.settings.ignore_label if is_used else None

    @property
    def first_label(self) -> int:
        return self.config.dataset.first_label or 0

    @property
    def best_metric(self) -> str:  # type: ignore[override]
        return "object_dice" if self.on_instances else "miou"


def fill_use_ignore_label(config: Any, info: DatasetInfo) -> Config:
    """Return the config with dataset.use_ignore_label, if the masks show what it should be.

    That key is for the targets foreground and contours. Class masks always follow
    model.ignore_label.
    """
    label, white_is_foreground = config.model.ignore_label, config.dataset.white_is_foreground
    if config.model.target == "classes" or label is None:
        return config
    if label == _WHITE and white_is_foreground is not None:
        found: bool | None = not white_is_foreground
    elif label == info.splits.splits[0].image_source.void:
        found = True
    else:
        found = marks_ignored_pixels(label, list(info.masks))
    if found is None:
        return config
    config = with_defaults(config, "dataset", use_ignore_label=found)
    used = config.dataset.use_ignore_label
    if found == used:
        meaning = "is ignored" if used else "marks objects"
        log.info("%d in these masks %s (dataset.use_ignore_label).", label, meaning)
    else:
        log.warning(
            "%d in these masks seems to mark %s, but dataset.use_ignore_label is %s. Set it to %s "
            "if that is so.",
            label,
            "pixels to ignore" if found else "objects",
            str(used).lower(),
            str(found).lower(),
        )
    return config


def fill_classes(config: Any, info: DatasetInfo) -> Config:
    """Return the config with model.num_labels and, for class masks, dataset.white_is_foreground.

    Raises:
        InputError: A mask does not fit the config, or its meaning cannot be told.
    """
    is_contours, source = config.model.target == "contours", info.splits.splits[0].image_source
    if config.model.target == "foreground" and not getattr(source, "keeps_background", True):
        raise InputError("model.target foreground: name the label 0 alike in all joined data sets.")
    if not (is_contours or has_only_foreground(config, info, _have_types(info))):
        config = _fill_white_is_foreground(config, info)
    names = fixed_classes(config, info)
    if not names:
        return _fill_num_labels(config, info)
    if config.dataset.first_label:
        raise InputError("dataset.first_label is for masks of classes. Leave it out.")
    config = with_defaults(config, "model", num_labels=len(names))
    if config.model.num_labels != len(names):
        reason = "model.target contours" if is_contours else "masks of foreground and background"
        raise InputError(
            f"model.num_labels is {config.model.num_labels}, but {reason} make {len(names)} "
            "classes. Leave it out."
        )
    return config


def fixed_classes(config: Any, info: DatasetInfo) -> tuple[str, ...]:
    """Return the classes that the target implies, or () if the masks' values are the classes."""
    if config.model.target == "contours":
        return ("background", "interior", "contour")
    if has_only_foreground(config, info, _have_types(info)) or config.dataset.white_is_foreground:
        return ("background", "foreground")
    return ()


def has_only_foreground(config: Any, info: DatasetInfo, has_types: bool) -> bool:
    """Return whether all of a mask's objects are one class: by choice, or for want of types."""
    holds_instances = info.splits.splits[0].image_source.holds_instances
    return config.model.target == "foreground" or (holds_instances and not has_types)


def check_labels(config: Any, where: str, labels: list[int]) -> None:
    """Raise `InputError` if the mask at `where` has a label that is neither a class nor ignored."""
    count, ignored = config.model.num_labels, config.model.ignore_label
    first = config.dataset.first_label or 0
    wrong = [label for label in labels if not 0 <= label - first < count and label != ignored]
    if wrong and wrong[0] < first:
        raise InputError(f"{where}: has the label 0, but dataset.first_label is 1. Set it to 0.")
    if wrong:
        raise InputError(
            f"{where}: has the label {wrong[0]}, but model.num_labels is {count} and "
            f"model.ignore_label is {ignored}. If it marks unlabelled pixels, add --set "
            f"model.ignore_label={wrong[0]}. If it is a class, add it to the class names or raise "
            "model.num_labels."
        )


def _have_types(info: DatasetInfo) -> bool:
    return all(mask.types is not None for mask in info.masks)


def _fill_white_is_foreground(config: Any, info: DatasetInfo) -> Config:
    masks = info.masks
    values = {value for mask in masks for value in mask.values}
    if config.dataset.white_is_foreground is None and values == {0, 1, _WHITE}:
        with_one = {mask.where for mask in masks if 1 in mask.values}
        with_white = {mask.where for mask in masks if _WHITE in mask.values}
        if not with_one & with_white:
            raise InputError(
                f"{min(with_white)} holds 0 and 255, but {min(with_one)} holds 0 and 1. Set "
                "dataset.white_is_foreground: true if both mark the foreground, false if 255 is "
                "to be ignored."
            )
    white = _WHITE_OF_16_BITS if _WHITE_OF_16_BITS in values else _WHITE
    is_black_and_white = white in values and values <= {0, white}
    config = with_defaults(config, "dataset", white_is_foreground=is_black_and_white)
    if config.dataset.white_is_foreground and not values <= {0, 1, white}:
        where = next(mask.where for mask in masks if not set(mask.values) <= {0, 1, white})
        raise InputError(
            f"{where}: should hold only 0 and 255, as dataset.white_is_foreground says."
        )
    return config


def _fill_num_labels(config: Any, info: DatasetInfo) -> Config:
    masks = info.masks
    labels = [(mask.where, mask.values if mask.types is None else mask.types) for mask in masks]
    used = {value for _, values in labels for value in values}
    highest = max(used - {config.model.ignore_label}, default=0)
    named = len(config.dataset.class_names or info.splits.class_names)
    is_painted = isinstance(info.splits.splits[0].image_source, PaintedObjects)
    if is_painted and config.model.ignore_label == _WHITE < named:
        raise InputError(
            f"model.ignore_label is 255, one of the polygons' {named} classes. Set it to null."
        )
    counts_from_1 = {1, 2} <= used and 0 not in used and not config.dataset.colours
    has_no_room_for_0 = (named or config.model.num_labels) in (0, None, highest)
    is_open = info.purpose is Purpose.TRAIN and config.dataset.first_label is None
    if is_open and counts_from_1 and has_no_room_for_0:
        log.info("No mask holds 0, so the classes count from 1 (dataset.first_label).")
        config = with_defaults(config, "dataset", first_label=1)
    if not (named or config.model.num_labels):
        if config.model.ignore_label == _WHITE and look_like_shades_of_grey(used):
            where = next(where for where, values in labels if highest in values)
            raise InputError(
                f"{where}: has the value {highest}, and the masks also have 255. If those are "
                "shades of grey, list them in dataset.colours or save the masks with labels. If "
                "they are labels, set model.num_labels."
            )
        objects = [set(values) - {0, config.model.ignore_label} for _, values in labels]
        if not (_have_types(info) or config.dataset.colours) and look_like_instance_ids(objects):
            questions.ask(
                f"The masks' values, which run to {highest}, may be instance ids. Set "
                "model.target to foreground or contours, or use hovernet. If they are classes, "
                f"set model.num_labels to {highest + 1 - (config.dataset.first_label or 0)}."
            )
    count = named or min(max(highest + 1 - (config.dataset.first_label or 0), 2), MOST_CLASSES)
    config = with_defaults(config, "model", num_labels=count)
    for where, values in labels:
        check_labels(config, where, values)
    return config
