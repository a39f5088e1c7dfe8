"""The base class of experiments that find objects' boxes."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import tensorflow as tf
from pydantic import Field
from tensorpack import Callback, Inferencer
from typing_extensions import TypeVar

from launcher.callbacks.image_summary import ImageSummary
from launcher.callbacks.metrics.base import Metric
from launcher.callbacks.metrics.boxes import DEFAULT_THRESHOLD, AveragePrecision
from launcher.callbacks.pictures import Legend, grid, with_objects
from launcher.config.schema import BoxDataset, Config
from launcher.config.settings import MUTABLE_ON_RESUME, NOT_LOADED, Count, Fraction, FromData
from launcher.core.arrays import Array, Weights, generator
from launcher.core.errors import InputError
from launcher.dataflows.augmentation import Colour
from launcher.dataflows.box_results import Detections
from launcher.dataflows.boxes import (
    AugmentedBoxExamples,
    BoxExamples,
    Letterbox,
    RandomView,
    box_source,
)
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.probe import probe_images
from launcher.dataflows.datasets.sources.box_sources import with_classes
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose, Subset, evenly_spaced
from launcher.dataflows.examples import BOXES, CROWD, DIFFICULT, PLAIN, Boxes, Objects
from launcher.dataflows.formats.images import skip_unreadable
from launcher.dataflows.formats.samples import Decoding
from launcher.dataflows.images import check_channels
from launcher.dataflows.instance_masks import Size
from launcher.models.backbones.registry import backbone_of
from launcher.models.base.capabilities import ExportScorer, Illustrator
from launcher.models.base.context import Context, DatasetInfo
from launcher.models.base.dataset_experiment import (
    DatasetExperiment,
    with_defaults,
    with_scale,
    with_values,
)
from launcher.models.base.experiment import watches_test
from launcher.models.base.tower import current_tower
from launcher.models.layers.encoder_decoder import EncoderSettings
from launcher.models.recipes import LONGEST_DETECTED_SIDE, ObjectSizes

MOST_DETECTIONS = 100_000

_LONGEST_SIDE, _SHORTEST_SIDE = 512, 8
_MOST_SHOWN = 4


class BoxSettings(EncoderSettings):
    num_labels: Count | FromData = None
    """The number of classes. null: the data's."""
    max_detections: Annotated[
        Annotated[int, Field(ge=1, le=MOST_DETECTIONS)] | FromData, NOT_LOADED
    ] = None
    """The most detections in an image. null: as in COCO, 100, or 20 with keypoints. If an image of
    the data has more objects, twice as many as it has.
    """
    score_threshold: Annotated[Fraction | None, MUTABLE_ON_RESUME, NOT_LOADED] = None
    """The least score of a detection in pictures, tables, precision, recall and an export's count.

    null: the threshold of the checkpoint's best F1 on the validation split, or else 0.4.
    """


S = TypeVar("S", bound=BoxSettings, default=Any)


class BoxExperiment(DatasetExperiment[S], ExportScorer, Illustrator):
    """An experiment that learns from images with boxes, which it fits into model.image_shape.

    A subclass defines `serve`, which gives `boxes`, `scores` and `classes` as `suppress` does, and
    `build_graph`, which outside training passes those to `report_served`.

    Attributes:
        table_columns: The titles of what follows a detection's box in the table of `predict`.
        usual_detections: How many of an image's detections COCO's metric takes.
        edges: The pairs of keypoints that pictures join.
    """

    DatasetSettings = BoxDataset
    target_type: ClassVar[Boxes] = BOXES
    predicts = "boxes"
    panel_names = ("truth", "prediction")
    best_metric, best_mode = "map", "max"
    ranks_outputs = True
    derived_keys = ("model.max_detections",)
    usual_detections: ClassVar[int] = 100
    table_columns: Sequence[str] = ()
    edges: Sequence[Sequence[int]] = ()

    # Data

    @classmethod
    def open_data(cls, config: Config, context: Context, purpose: Purpose) -> DatasetInfo:
        splits = load_dataset(config.dataset, cls.target_type, purpose, run=context.run_data)
        if context.class_names and purpose is not Purpose.TRAIN:
            splits = with_classes(splits, context.class_names)
        for name, split in (("training", splits.train), ("validation", splits.val)):
            if split and not _count_objects(split):
                raise InputError(
                    f"{config.dataset.path}: its {name} images have no object. Add some that do; "
                    "check-data names the boxes that are left out."
                )
        images = probe_images(splits.splits, Decoding.of(config.dataset), purpose is Purpose.TRAIN)
        return DatasetInfo(splits, images, purpose, context.class_names)

    @classmethod
    def open_fake_data(cls, config: Config, context: Context) -> DatasetInfo:
        return cls.open_data(config.replace(dataset=cls.DatasetSettings()), context, Purpose.TRAIN)

    @classmethod
    def measure_boxes(cls, train: Subset) -> tuple[tuple[int, ...], ObjectSizes]:
        """Return the largest input that a recipe may choose, and the objects' sizes in it."""
        source, frame = box_source(train), _input_size(train, LONGEST_DETECTED_SIDE)
        rows = np.unique(train.rows)
        factors = np.repeat((frame / source.sizes[rows]).min(axis=1), source.counts[rows])
        boxes, _, kinds, *_ = source.objects_in(rows)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) * factors**2
        return frame, ObjectSizes.of(areas[kinds == PLAIN])

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        images, names = info.images, info.splits.class_names
        needs_colour = backbone_of(config.model).pretrained_on_colour and images.channels == 1
        size = config.model.image_shape or _input_size(info.splits.splits[0])
        shape = (*size, 3 if needs_colour else images.channels)[:3]
        check_channels(images.channels, shape[2])
        if min(shape[:2]) < _SHORTEST_SIDE:
            raise InputError(f"model.image_shape: each side should be at least {_SHORTEST_SIDE}.")
        count, ids = config.model.num_labels or len(names), config.dataset.category_ids
        if count < len(names):
            raise InputError(
                f"model.num_labels is {count}, but the data has {len(names)} classes. Make it null."
            )
        if ids and len(ids) != count:
            raise InputError(f"dataset.category_ids has {len(ids)} ids, for {count} classes.")
        if not ids and count == len(names) and info.purpose is Purpose.TRAIN:
            ids = _category_ids(info.splits)
        most = max(map(_most_objects, info.splits.by_name.values()))
        limit = (
            cls.usual_detections if most <= cls.usual_detections else min(2 * most, MOST_DETECTIONS)
        )
        config = with_defaults(config, "model", max_detections=limit)
        config = with_values(config, "model", image_shape=shape, num_labels=count)
        return with_scale(with_values(config, "dataset", category_ids=ids), images)

    @classmethod
    def with_data(cls, config: Config, context: Context, info: DatasetInfo) -> Self:
        trained = context.trained_settings.get("max_detections") or 0
        if trained >= _most_objects(info.splits.splits[-1]):  # so other data need not raise it
            config = with_defaults(config, "model", max_detections=trained)
        return super().with_data(config, context, info)

    @classmethod
    def name_classes(cls, config: Config, info: DatasetInfo) -> tuple[str, ...]:
        names = info.splits.class_names
        return (*names, *map(str, range(len(names), config.model.num_labels)))

    @functools.cached_property
    def objects_an_image(self) -> float:
        """The mean number of objects in a training image, without crowds and difficult ones."""
        split = self.data.splits[0]
        return _count_objects(split) / len(split)

    def inputs(self) -> list[tf.TensorSpec]:
        *size, channels = self.settings.image_shape
        size = size if self.crop().is_padded else [None, None]
        return [
            tf.TensorSpec([None, *size, channels], tf.uint8, "image"),
            tf.TensorSpec([None, None, 4], tf.float64, "object_boxes"),
            tf.TensorSpec([None, None], tf.int32, "labels"),
            tf.TensorSpec([None, None], tf.int32, "kinds"),
            tf.TensorSpec([None, 2, 2], tf.int32, "frame"),
        ]

    def crop(self) -> Letterbox:
        """Return the transform that brings an image to the input's size outside training."""
        height, width, _ = self.settings.image_shape
        return Letterbox((height, width))

    def dataflow(self, training: bool) -> BoxExamples | None:
        dataset, split = self.config.dataset, self.data.train if training else self.data.val
        channels, letterbox = self.settings.image_shape[2], self.crop()
        if split is None:
            return None
        if not training:
            return BoxExamples(split, channels, letterbox)
        view = RandomView(letterbox, dataset.scale, dataset.flip)
        colour = Colour(dataset.colour_jitter)
        return AugmentedBoxExamples(split, channels, letterbox, view, colour)

    # Evaluation

    def report_served(self, served: dict[str, tf.Tensor], *inputs: tf.Tensor) -> None:
        """Report the detections, cut to the image, and the truth, in the original's pixels."""
        _, boxes, _, kinds, frame, *_ = inputs
        original, fitted = (
            tf.gather(tf.cast(frame[:, at], tf.float64), [1, 0, 1, 0], axis=1)[:, None]
            for at in (0, 1)
        )
        factors = fitted / original
        current_tower().report(
            boxes=tf.minimum(tf.cast(served["boxes"], tf.float64) / factors, original),
            scores=served["scores"],
            classes=served["classes"],
            true_boxes=boxes / factors,
            is_crowd=tf.equal(kinds, CROWD),
            is_difficult=tf.equal(kinds, DIFFICULT),
        )
        self.report_more(served, factors)

    def report_more(self, served: dict[str, tf.Tensor], factors: tf.Tensor) -> None:
        """Report what a detection has beside its box, given the factors of the resize."""

    def truth(self, index: int) -> tuple[Objects, Size]:
        """Return a validation example's objects in its original image, and the size of that."""
        split = self.data.splits[-1]
        source, row = box_source(split), int(split.rows[index])
        return source.objects(row), source.size(row)

    def scored_detections(self) -> int | None:
        """Return COCO's limit for a metric, or None if an image has more objects."""
        usual = self.usual_detections
        return None if _most_objects(self.data.splits[-1]) > usual else usual

    @functools.cached_property
    def _metric(self) -> AveragePrecision:
        threshold = None if self._tunes_threshold else self.score_threshold
        metric = AveragePrecision(self.class_names, self.scored_detections(), threshold)
        ids, rows = box_source(self.data.splits[-1]).ids, self.data.splits[-1].rows
        metric.image_ids = [ids[row].image for row in rows.tolist()] if ids else []
        return metric

    @property
    def _tunes_threshold(self) -> bool:
        """Only training's validation chooses it. On other data that would flatter the F1."""
        info = self.dataset_info
        is_training = info is not None and info.purpose is Purpose.TRAIN
        return is_training and self.settings.score_threshold is None and not watches_test(self)

    @property
    def score_threshold(self) -> float:
        """The least score of a detection that is shown."""
        if self._tunes_threshold:
            return self._metric.threshold
        given = self.settings.score_threshold
        return DEFAULT_THRESHOLD if given is None else given

    def tuned_settings(self) -> dict[str, Any]:
        return {"score_threshold": self.score_threshold} if self._tunes_threshold else {}

    def metrics(self) -> list[Inferencer]:
        return [self._metric]

    def worst_by(self, columns: Collection[str]) -> list[str]:
        misses = "mean_misses" if "mean_misses" in columns else "misses"
        return [name for name in (misses, "false_alarms") if name in columns]

    def score_notes(self) -> dict[str, str]:
        limit, most = self.settings.max_detections, _most_objects(self.data.splits[-1])
        note = f"{limit} detections an image (model.max_detections), for up to {most} objects"
        if most <= self.usual_detections <= limit:
            note = f"{self.usual_detections} detections, as in COCO's evaluation"
        return {"map_limit": note}

    def predictions(self) -> Metric:
        return self.metrics()[0]

    def export_facts(self) -> dict[str, object]:
        """Return what an export's description says beside the class names."""
        return {"score_threshold": self.score_threshold}

    # Pictures

    def callbacks(self) -> list[Callback]:
        def draw(weights: Weights) -> Array:
            count = min(self.config.trainer.num_examples_to_generate, _MOST_SHOWN)
            indices = evenly_spaced(len(self.data.splits[-1]), count)
            return grid(list(self.illustrate(weights, indices)))

        return [ImageSummary("truth-prediction", draw)]

    def illustrate(self, weights: Weights, indices: Sequence[int]) -> Iterator[list[Array]]:
        plain = BoxExamples(self.data.splits[-1], self.settings.image_shape[2], self.crop())
        network = self.predictor(self.serve, weights, self.served_inputs())
        scenes = skip_unreadable(lambda index: plain.scene(index, generator()), indices)
        for image, objects, (_, (height, width)) in scenes:
            shown, found = image[:height, :width], Detections.of(network(image[None]))
            yield [self.with_truth(shown, objects, True), self.overlay(shown, found, True)]

    def with_truth(self, image: Array, objects: Objects, has_captions: bool) -> Array:
        """Return the image with its objects drawn on it. Those that do not count are white."""
        names = [self.class_names[label] for label in objects.labels] * has_captions
        labels = np.where(objects.kinds == PLAIN, objects.labels, -1)
        return with_objects(image, objects, labels, names, self.edges, enlarge=True)

    def legend(self) -> Legend:
        return list(enumerate(self.class_names, 1))

    def overlay(self, image: Array, found: Detections, enlarge: bool = False) -> Array:
        """Return the image with the detections of at least `score_threshold` drawn on it."""
        shown = found.above(self.score_threshold)
        captions = [
            f"{self.class_names[label]} {score:.2f}"
            for label, score in zip(shown.classes, shown.scores)
        ]
        return with_objects(image, shown, shown.classes, captions, self.edges, enlarge)


def _category_ids(data: DatasetSplits) -> tuple[int, ...]:
    """Return each class's id in the first COCO file that has it, or none for other formats."""
    found: dict[str, int] = {}
    for split in data.by_name.values():
        for categories in {
            id(each.categories): each.categories for each in box_source(split).ids
        }.values():
            found = dict(categories) | found
    return (
        tuple(found[name] for name in data.class_names)
        if found.keys() >= set(data.class_names)
        else ()
    )


def _count_objects(split: Subset) -> int:
    return int((box_source(split).objects_in(split.rows).kinds == PLAIN).sum())


def _input_size(split: Subset, longest: int = _LONGEST_SIDE) -> tuple[int, ...]:
    """Return a size that holds all images, each reduced to a long side of at most `longest`."""
    sizes = box_source(split).sizes[split.rows]
    factors = np.minimum(longest / sizes.max(axis=1, keepdims=True), 1)
    return tuple(
        max(round(side), _SHORTEST_SIDE) for side in (sizes * factors).max(axis=0).tolist()
    )


def _most_objects(split: Subset) -> int:
    return int(box_source(split).counts[split.rows].max())
