"""The base class of experiments whose examples are an image and its label."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from launcher.config import schema
from launcher.config.schema import Config
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError, listing
from launcher.dataflows import questions
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.opening import explain
from launcher.dataflows.datasets.probe import ImageInfo, probe_images
from launcher.dataflows.datasets.splits import (
    ArraySource,
    DatasetSplits,
    Purpose,
    Subset,
    evenly_spaced,
    numbered,
)
from launcher.dataflows.examples import LABEL, Examples
from launcher.dataflows.formats.images import skip_unreadable
from launcher.dataflows.formats.samples import Decoding
from launcher.dataflows.images import CentreCrop, ImageExamples, check_channels
from launcher.models.base.augmented import (
    RESIZED_CROP_SHARE,
    AugmentedDataset,
    augmentation_of,
    followed_by,
)
from launcher.models.base.context import Context, DatasetInfo
from launcher.models.base.dataset_experiment import (
    DatasetExperiment,
    with_defaults,
    with_scale,
    with_values,
)
from launcher.models.base.experiment import S
from launcher.models.recipes import LARGEST_NATIVE_SIDE

_FAKE_IMAGES, _FAKE_CLASSES = 64, 1000


class ImageExperiment(DatasetExperiment[S]):
    """An experiment that reads every layout of images that the launcher knows.

    Define `build_graph(images, labels)`, which gets uint8 NHWC images and int32 labels. If
    `Settings` has a `num_labels`, it is filled in from the data, which must then have labels.
    `model.image_shape` is filled in too. The command `predict` writes what `serve` returns.

    Attributes:
        default_side: The side of the input where the images are large or differ in size.
        needs_labels: False if a model with a `num_labels` can also do without labels.
        supported_tasks: The values of dataset.task that it can learn. For multi-label, labels are
            uint8 rows of 0 and 1; for regression, float32 rows.
        predicted_file: The name of the .npz that `predict` writes.
    """

    DatasetSettings: ClassVar[type[schema.DatasetSettings]] = AugmentedDataset
    default_side: ClassVar[int] = 64
    needs_labels: ClassVar[bool] = True
    supported_tasks: ClassVar[tuple[str, ...]] = ("single-label",)
    predicted_file: ClassVar[str] = "outputs.npz"

    @classmethod
    def default_side_for(cls, settings: Any) -> int:
        """Return `default_side`. Override this where it depends on the settings."""
        return cls.default_side

    @classmethod
    def takes_new_classes(cls, settings: Any) -> bool:
        """Return whether the model can be evaluated on classes that it was not trained on."""
        return False

    @classmethod
    def open_data(cls, config: Config, context: Context, purpose: Purpose) -> DatasetInfo:
        order, classes = context.class_order, context.class_names
        with questions.labels_matter(_uses_labels(config) and purpose is Purpose.TRAIN):
            splits = load_dataset(config.dataset, LABEL, purpose, False, order, context.run_data)
        splits = cls._for_task(config, splits, purpose)
        images = probe_images(splits.splits, Decoding.of(config.dataset), purpose is Purpose.TRAIN)
        if classes and purpose is not Purpose.TRAIN and _uses_labels(config) and _labelled(splits):
            if cls.takes_new_classes(config.model):
                classes += tuple(name for name in splits.class_names if name not in classes)
            splits = splits.relabelled(classes)
        elif splits.task == "single-label" and _labelled(splits):
            splits = _without_empty_indices(splits, getattr(config.model, "num_labels", None))
        return DatasetInfo(splits, images, purpose, classes)

    @classmethod
    def _for_task(cls, config: Config, splits: DatasetSplits, purpose: Purpose) -> DatasetSplits:
        """Return the data if the model can learn its targets, or without those that it ignores."""
        task, source = config.dataset.task, config.dataset.path or splits.layout
        if splits.task in cls.supported_tasks:
            if purpose is not Purpose.TRAIN and splits.task != (task or "single-label"):
                raise InputError(
                    f"{source}: is {splits.task} data, but the model is {task or 'single-label'} "
                    "(dataset.task)."
                )
            return splits
        if _uses_labels(config) and (cls.needs_labels or config.model.num_labels):
            raise InputError(
                f"{source}: is {splits.task} data, but {cls.__name__} learns one class an image. "
                "Use resnet, or set dataset.task to single-label."
            )
        log.info("%s does not use the data's %s targets.", cls.__name__, splits.task)
        unlabelled = splits.map(lambda split: dataclasses.replace(split, labels=None))
        return dataclasses.replace(unlabelled, class_names=(), task="single-label")

    @classmethod
    def open_fake_data(cls, config: Config, context: Context) -> DatasetInfo:
        images = ImageInfo(size=None, channels=3, bit_depth=None)
        shape = (_FAKE_IMAGES, *cls._input_shape(config, images))
        pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        train = Subset.whole(ArraySource(pixels), np.arange(_FAKE_IMAGES) % 2)
        if (spec := _label_spec(config, cls.supported_tasks, _FAKE_CLASSES)).shape.rank == 2:
            rows = np.eye(_FAKE_IMAGES, spec.shape[1], dtype=spec.dtype.as_numpy_dtype)
            train = dataclasses.replace(train, labels=rows)
        return DatasetInfo(DatasetSplits("fake", train, None), images, Purpose.TRAIN, is_fake=True)

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        config = with_values(config, "model", image_shape=cls._input_shape(config, info.images))
        if not info.is_fake:
            check_channels(info.images.channels, config.model.image_shape[2])
        config = with_scale(config, info.images)
        if info.splits.task != "single-label":
            config = with_values(config, "dataset", task=info.splits.task)
        if not _uses_labels(config):
            return config
        if info.is_fake:
            return with_defaults(config, "model", num_labels=_FAKE_CLASSES)
        return cls._fill_num_labels(config, info)

    @classmethod
    def name_classes(cls, config: Config, info: DatasetInfo) -> tuple[str, ...]:
        count, names = getattr(config.model, "num_labels", 0), info.splits.class_names
        if not count or info.is_fake:
            return info.trained_classes
        return names + numbered(count)[len(names) :]

    @classmethod
    def _input_shape(cls, config: Config, images: ImageInfo) -> tuple[int, ...]:
        size = images.size
        if not size or max(size) > LARGEST_NATIVE_SIDE:
            side = cls.default_side_for(config.model)
            size = (side, side)
        return (*(config.model.image_shape or size), images.channels)[:3]

    @classmethod
    def _fill_num_labels(cls, config: Any, info: DatasetInfo) -> Config:
        source = config.dataset.path or config.dataset.name or "photos"
        names, is_training = info.splits.class_names, info.purpose is Purpose.TRAIN
        if not _labelled(info.splits):
            if cls.needs_labels or config.model.num_labels:
                unused = [f"{path}: {reason}" for path, reason in info.splits.unused.items()]
                found = explain(config.dataset.path) if config.dataset.path else ""
                raise InputError(
                    f"{source}: the images have no labels. Put them in a folder for each class, or "
                    "add a CSV, or train.txt and val.txt, with a file and its label on each line."
                    f"{listing(unused, 8)}{found}"
                )
            return with_defaults(config, "model", num_labels=0)
        if not is_training and info.trained_classes and cls.takes_new_classes(config.model):
            return config
        is_single = info.splits.task == "single-label"
        if is_training and is_single and cls.needs_labels and len(names) < 2:
            raise InputError(
                f"{source}: has only the class {names[0]}. Give the folder that holds the class "
                "folders."
            )
        config = with_defaults(config, "model", num_labels=len(names))
        count = config.model.num_labels
        may_be_fewer = is_single and (is_training or names == numbered(len(names)))
        if len(names) > count or (len(names) < count and not may_be_fewer):
            raise InputError(
                f"model.num_labels is {count}, but {source} has {len(names)} classes. Make them "
                "agree."
            )
        return config

    def inputs(self) -> list[tf.TensorSpec]:
        shape = [None, *self.settings.image_shape]
        return [
            tf.TensorSpec(shape, tf.uint8, "image"),
            _label_spec(self.config, self.supported_tasks),
        ]

    def dataflow(self, training: bool) -> Examples | None:
        split, crop = self.data.train if training else self.data.val, self.crop()
        if split is None or not training:
            return None if split is None else ImageExamples(split, crop)
        dataset, augmentation, is_balanced = self.config.dataset, None, False
        if isinstance(dataset, AugmentedDataset):
            augmentation = augmentation_of(dataset, crop, self.training_crop_kind())
            is_balanced = dataset.balanced_sampling
            if is_balanced and (split.labels is None or split.labels.ndim > 1):
                raise InputError("dataset.balanced_sampling needs one class an image. Remove it.")
        if type(self).augment_example is not ImageExperiment.augment_example:
            augmentation = followed_by(augmentation, crop, self.augment_example)
        return ImageExamples(split, crop, augmentation, is_balanced)

    def augment_example(self, image: Array, rng: np.random.Generator) -> Array:
        """Override this to change each training image, after the config's augmentation.

        Args:
            image: uint8 pixels of model.image_shape, which may be changed in place.
            rng: The example's generator. With no other randomness, the run resumes exactly.

        Returns:
            uint8 pixels of the same shape.
        """
        return image

    def training_crop_kind(self) -> str:
        """Return how training crops an image: none, shift or resized-crop."""
        dataset = self.config.dataset
        if not isinstance(dataset, AugmentedDataset):
            return "none"
        if dataset.augmentation == "none" and (dataset.colour_jitter or dataset.lighting):
            raise InputError(
                "dataset.colour_jitter and dataset.lighting need dataset.augmentation shift or "
                "resized-crop. For colours alone, take shift with max_shift=0 and flip=false."
            )
        return dataset.augmentation

    def check_graph(self, inputs: Sequence[tf.Tensor]) -> None:
        """Refuse a loss over too few classes. `tf.one_hot` would give zeros for the others."""
        labels = self.data.splits[0].labels
        if labels is None or labels.ndim > 1 or len(inputs) < 2:
            return
        count, needed = min(_class_counts(inputs[1]), default=None), labels.max() + 1
        if count is not None and count < needed:
            raise InputError(
                f"{type(self).__name__}.build_graph has {count} outputs for its labels, but the "
                f"data has {needed} classes. Size the last layer by self.settings.num_labels."
            )

    def crop(self) -> CentreCrop:
        """Return the transform that brings an image to the input's shape outside training."""
        share = RESIZED_CROP_SHARE if self.training_crop_kind() == "resized-crop" else 1.0
        return CentreCrop(self.settings.image_shape, share)

    def shown(self) -> list[Array]:
        """Return the same few training and validation images, for each epoch's pictures."""
        count, crop = self.config.trainer.num_examples_to_generate, self.crop()
        groups = [
            list(skip_unreadable(split.image, evenly_spaced(len(split), count)))
            for split in self.data.splits
        ]
        return [np.stack([crop(image) for image in group]) for group in groups if group]


def _label_spec(config: Config, tasks: tuple[str, ...], count: int | None = None) -> tf.TensorSpec:
    task = config.dataset.task
    if task not in tasks or task == "single-label":
        return tf.TensorSpec([None], tf.int32, "label")
    shape = [None, getattr(config.model, "num_labels", None) or count]
    return tf.TensorSpec(shape, tf.float32 if task == "regression" else tf.uint8, "label")


def _class_counts(labels: tf.Tensor) -> Iterator[int]:
    """Yield the number of classes that each one-hot or cross-entropy of `labels` allows for."""
    for op in labels.consumers():
        count = None
        if op.type in ("Identity", "Cast", "Reshape"):
            yield from _class_counts(op.outputs[0])
        elif op.type == "OneHot":
            count = tf.get_static_value(op.inputs[1])
        elif op.type == "SparseSoftmaxCrossEntropyWithLogits":
            count = op.inputs[0].shape[-1]
        if count is not None:
            yield int(count)


def _uses_labels(config: Config) -> bool:
    return getattr(config.model, "num_labels", 0) != 0


def _without_empty_indices(splits: DatasetSplits, count: int | None) -> DatasetSplits:
    """Return classes such as 1, 2 and 3 as three, and not as indices, if num_labels says three."""
    names = splits.class_names
    if not count or count >= len(names) or names != numbered(len(names)):
        return splits
    used = np.unique(np.concatenate([split.labels for split in splits.splits]))
    if len(used) != count:
        return splits
    known = (
        splits.test is None or splits.test.labels is None or np.isin(splits.test.labels, used).all()
    )
    kept = splits if known else dataclasses.replace(splits, test=None)
    return kept.relabelled([names[label] for label in used])


def _labelled(splits: DatasetSplits) -> bool:
    return all(split.labels is not None for split in splits.splits)
