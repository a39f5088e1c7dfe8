"""The base class of experiments that label every pixel."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
from tensorpack import Callback
from typing_extensions import TypeVar

from launcher.callbacks.image_summary import ImageSummary
from launcher.callbacks.pictures import Legend, coloured, grid
from launcher.config.schema import Config, MaskDataset
from launcher.core.arrays import Array, Numbered, Weights, generator
from launcher.core.console import log
from launcher.core.errors import InputError
from launcher.dataflows.augmentation import Colour
from launcher.dataflows.datasets.joining import JoinedMasks, with_mask_classes
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.probe import probe_images
from launcher.dataflows.datasets.sources.conversions import with_painted_classes
from launcher.dataflows.datasets.sources.mask_sources import AnnotatedSource, PairedFiles
from launcher.dataflows.datasets.splits import (
    DatasetSplits,
    Purpose,
    Subset,
    evenly_spaced,
    numbered,
)
from launcher.dataflows.examples import IGNORED, MASK, Example
from launcher.dataflows.formats.images import skip_unreadable
from launcher.dataflows.formats.masks import Annotation
from launcher.dataflows.formats.samples import Decoding
from launcher.dataflows.images import check_channels
from launcher.dataflows.masks import (
    MaskExamples,
    Masks,
    RandomWarp,
    check_single_values,
    connected,
    renumbered,
    scan_masks,
)
from launcher.models.backbones.registry import as_encoder, backbone_of, rate_factor
from launcher.models.base.capabilities import (
    ExportScorer,
    FlipAverager,
    Illustrator,
    TiledEvaluator,
    WeightConverter,
)
from launcher.models.base.context import Context, DatasetInfo, Pretrained
from launcher.models.base.dataset_experiment import DatasetExperiment, with_scale, with_values
from launcher.models.base.predictor import Predictor
from launcher.models.layers.encoder_decoder import (
    EncoderDecoderSettings,
    encoder_strides,
    receptive_field,
    unused_stages,
)
from launcher.models.recipes import ObjectSizes

_LARGEST_CROP, _LARGEST_SHOWN, _MOST_SHOWN = 256, 512, 8
_MEASURED = 32  # images whose size, or whose objects, are looked up


S = TypeVar("S", bound=EncoderDecoderSettings, default=Any)


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A grid of square tiles, each of which is computed with a margin around it."""

    side: int
    margin: int  # of context on each side, whose outputs are dropped

    def save_memory(self, size: Sequence[int]) -> bool:
        """Return whether an image of this height and width is larger than a tile with margins."""
        return max(size) > self.side + 2 * self.margin

    def outputs(self, network: Predictor, inputs: Sequence[Array]) -> dict[str, Array]:
        """Return `network`'s outputs for one example, whose inputs all have the image's size."""
        side, margin, (height, width) = self.side, self.margin, inputs[0].shape[:2]
        corners = list(itertools.product(range(0, height, side), range(0, width, side)))

        def around(start: int) -> slice:
            return slice(max(start - margin, 0), start + side + margin)

        def cut(corner: tuple[int, int]) -> list[Array]:
            return [array[around(corner[0]), around(corner[1])] for array in inputs]

        corners.sort(key=lambda corner: cut(corner)[0].shape)  # Those of one shape share batches.
        whole: dict[str, Array] = {}
        for (top, left), outputs in zip(corners, network.map_tiles(map(cut, corners))):
            for name, tile in outputs.items():
                if name not in whole:
                    whole[name] = np.empty((height, width, *tile.shape[2:]), tile.dtype)
                inner = tile[min(top, margin) :, min(left, margin) :]
                whole[name][top : top + side, left : left + side] = inner[:side, :side]
        return whole


class MaskExperiment(
    DatasetExperiment[S], ExportScorer, FlipAverager, Illustrator, TiledEvaluator, WeightConverter
):
    """An experiment that trains on crops of images with masks, and evaluates whole images.

    Its settings are `EncoderDecoderSettings`, and its decoders' variables start with decoder/.

    Attributes:
        fine_tuning: The keys of `model` that suit a pretrained encoder.
    """

    DatasetSettings = MaskDataset
    target_type = MASK
    predicts = "masks"
    panel_names = ("image", "truth", "prediction")
    best_mode = "max"
    fine_tuning: ClassVar[dict[str, Any]] = {}

    # What a subclass defines

    @classmethod
    def infer_classes(cls, config: Config, info: DatasetInfo) -> Config:
        """Return the config filled from what the masks hold, or raise if they do not fit it."""
        raise NotImplementedError

    @property
    def ignored(self) -> int | None:
        """The mask value that marks pixels to ignore, if any does."""
        raise NotImplementedError

    @property
    def first_label(self) -> int:
        """The mask value of the first class, in the data and in the masks that predict writes."""
        return 0

    def read_masks(self, image_source: AnnotatedSource, row: int) -> Masks:
        """Return the masks that augmentation moves. Pictures show the first as the truth."""
        raise NotImplementedError

    def targets(self, masks: Masks, training: bool) -> Example:
        """Return the inputs of `build_graph` that follow the image, from the augmented masks."""
        raise NotImplementedError

    def pixel_outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Build what `segment` needs of each pixel, in few bytes. The first is 0 on background."""
        raise NotImplementedError

    def segment(self, outputs: dict[str, Array]) -> tuple[Array, Array | None]:
        """Return one image's mask, and the type of each instance id if there are types."""
        raise NotImplementedError

    # Data

    @classmethod
    def open_data(cls, config: Config, context: Context, purpose: Purpose) -> DatasetInfo:
        instances = cls.needs_instances(config.model)
        splits = load_dataset(config.dataset, MASK, purpose, instances, run=context.run_data)
        return _describe(splits, config.dataset, context, purpose)

    @classmethod
    def open_fake_data(cls, config: Config, context: Context) -> DatasetInfo:
        splits = load_dataset(MaskDataset(), MASK, Purpose.TRAIN, cls.needs_instances(config.model))
        return _describe(splits, config.dataset, context, Purpose.TRAIN)

    @classmethod
    def measure_instances(cls, train: Subset) -> ObjectSizes:
        """Return the sizes of the connected instances in a sample of the masks."""
        source = train.image_source
        assert isinstance(source, AnnotatedSource)

        def areas(row: int) -> Array:
            return np.bincount(connected(source.annotation(row).values).ravel())[1:]

        rows = train.rows[evenly_spaced(len(train), _MEASURED)].tolist()
        return ObjectSizes.of(
            np.concatenate([np.empty(0), *skip_unreadable(areas, source.fetched(rows))])
        )

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        images = info.images
        size = [min(side, _LARGEST_CROP) for side in images.size or (_LARGEST_CROP, _LARGEST_CROP)]
        needs_colour = backbone_of(config.model).pretrained_on_colour and images.channels == 1
        channels = 3 if needs_colour else images.channels
        shape = (*(config.model.image_shape or size), channels)[:3]
        config = with_values(config, "model", image_shape=shape)
        check_channels(images.channels, shape[2])
        config = with_scale(config, images)
        if isinstance(source := info.splits.splits[0].image_source, PairedFiles | JoinedMasks):
            colours = tuple(source.colours) or config.dataset.colours
            config = with_values(config, "dataset", colours=colours)
            if source.mask_values in ("grey", "alpha"):
                config = with_values(config, "dataset", mask_values=source.mask_values)
        return cls.infer_classes(config, info)

    @classmethod
    def name_classes(cls, config: Config, info: DatasetInfo) -> tuple[str, ...]:
        given, count = config.dataset.class_names, config.model.num_labels
        if given and len(given) != count:
            raise InputError(
                f"dataset.class_names has {len(given)} names, but model.num_labels is {count}."
            )
        names = given or cls.default_class_names(config, info)
        return names if len(names) == count else numbered(count)

    @classmethod
    def default_class_names(cls, config: Config, info: DatasetInfo) -> tuple[str, ...]:
        """Return the names to use if dataset.class_names gives none."""
        return info.trained_classes or info.splits.class_names

    @classmethod
    def with_data(cls, config: Config, context: Context, info: DatasetInfo) -> Self:
        model = super().with_data(config, context, info)
        if model.on_instances and model._is_binary:
            log.warning(
                "The masks have no instance ids, so each connected piece counts as one instance."
            )
        return model

    @property
    def on_instances(self) -> bool:
        """Whether this model learns from masks of instances."""
        return self.needs_instances(self.settings)

    def instances(self, image_source: AnnotatedSource, annotation: Annotation) -> Array:
        """Return a mask's instances, numbered from 1, with `IGNORED` for the ignored pixels."""
        is_ignored = self.is_ignored(annotation)
        is_void = _equals(annotation.values, image_source.void)
        ids = np.where(is_ignored | is_void, 0, annotation.values)
        return np.where(is_ignored, IGNORED, connected(ids) if self._is_binary else renumbered(ids))

    def is_ignored(self, annotation: Annotation) -> Array:
        """Return which pixels to ignore.

        Where instances have types, the types are the labels, and an id may be any number.
        """
        labels = annotation.values if annotation.types is None else annotation.types
        return _equals(labels, self.ignored) | (annotation.values == IGNORED)

    @functools.cached_property
    def _is_binary(self) -> bool:
        """Whether all objects have the same value, so that the masks have no instance ids."""
        if self.data.splits[0].image_source.holds_instances:
            return False
        values = {value for mask in self.dataset_info.masks for value in mask.values}
        return len(values - {0, self.ignored}) == 1

    def image_input(self) -> tf.TensorSpec:
        """Return the spec of images of any height and width."""
        return tf.TensorSpec([None, None, None, self.settings.image_shape[2]], tf.uint8, "image")

    def cropped(self, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        """Return the inputs the crop's static size in training, which makes the graph faster."""
        if not self.training:
            return inputs
        size = self.settings.image_shape[:2]
        return [tf.ensure_shape(x, [None, *size, *x.shape[3:]]) for x in inputs]

    def dataflow(self, training: bool) -> MaskExamples | None:
        dataset, split = self.config.dataset, self.data.train if training else self.data.val
        if split is None:
            return None
        height, width, channels = self.settings.image_shape
        colour = Colour(dataset.colour_jitter)
        warp = RandomWarp(
            (height, width),
            dataset.scale,
            dataset.rotation,
            dataset.flip,
            colour,
            self.on_instances,
        )
        return MaskExamples(
            split,
            channels,
            self.read_masks,
            lambda masks: self.targets(masks, training),
            warp if training else None,
        )

    # Using the network

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Turn whatever the experiment `classifier` loads into the encoder."""
        return as_encoder(pretrained, cls.fine_tuning)

    @property
    def optional_weights(self) -> tuple[str, ...]:  # type: ignore[override]
        return unused_stages(self.settings)

    def rate_factor(self, variable: str) -> float:
        return rate_factor(variable, self.settings)

    def callbacks(self) -> list[Callback]:
        def draw(weights: Weights) -> Array:
            count = min(self.config.trainer.num_examples_to_generate, _MOST_SHOWN)
            indices = evenly_spaced(len(self.data.splits[-1]), count)
            return grid(list(self.illustrate(weights, indices, _LARGEST_SHOWN)))

        return [ImageSummary("image-truth-prediction", draw)]

    def illustrate(
        self, weights: Weights, indices: Sequence[int], largest: int | None = None
    ) -> Iterator[list[Array]]:
        network = self.pixel_predictor(weights)
        channels = self.settings.image_shape[2]
        plain = MaskExamples(self.data.splits[-1], channels, self.read_masks, tuple)
        for example in skip_unreadable(lambda index: plain.load(index, generator()), indices):
            image, truth = (array[:largest, :largest] for array in example[:2])
            predicted, _ = self.segment(self.tiled(network, image))
            yield [image, coloured(truth), coloured(predicted)]

    def legend(self) -> Legend:
        return () if self.on_instances else list(enumerate(self.class_names))

    def pixel_predictor(self, weights: Weights) -> Predictor:
        """Return `pixel_outputs` for images of any size."""
        return self.predictor(self.pixel_outputs, weights, [self.image_input()])

    def is_cut(self, size: Sequence[int]) -> bool:
        """Return whether `tiled` cuts an image of this size into tiles."""
        return self.settings.tile_margin is not None or self._takes_tiles(size)

    def tiled(self, network: Predictor, image: Array) -> dict[str, Array]:
        """Return the outputs for an image of any size. Without tile_margin, they are eval's."""
        if not self.is_cut(image.shape[:2]):
            return {name: output[0] for name, output in network(image[None]).items()}
        return self.tiles(self.settings.tile_margin).outputs(network, [image])

    def max_eval_batch_size(self) -> int:
        """Return how many images have a tile's pixels, judged by the largest of a sample."""
        split = self.data.splits[-1]
        rows = split.rows[evenly_spaced(len(split), _MEASURED)].tolist()
        headers = filter(None, split.image_source.headers(rows))
        largest = max((header.height * header.width for header in headers), default=1)
        return max(self.settings.tile_size**2 // largest, 1)

    def evaluate_in_tiles(
        self, network: Predictor, batches: Iterable[Numbered]
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Cut large images into tiles. Their margin is the receptive field, so no score changes."""
        tiles = self.tiles()
        for is_cut, group in itertools.groupby(
            batches, lambda batch: self._takes_tiles(batch[1][0].shape[1:3])
        ):
            if not is_cut:
                yield from network.map(group)
                continue
            for numbers, arrays in group:
                for number, *example in zip(numbers, *arrays):
                    outputs = tiles.outputs(network, example)
                    yield number[None], {name: output[None] for name, output in outputs.items()}

    def _takes_tiles(self, size: Sequence[int]) -> bool:
        """Return whether tiles save memory for an image of this size, and change no output."""
        return self.tiles().save_memory(size) and not backbone_of(self.settings).sees_whole_image

    def tiles(self, margin: int | None = None, multiple: int = 1) -> Tiles:
        """Return tiles that start on the network's coarsest grid, as the image does."""
        margin = receptive_field(self.settings) if margin is None else margin
        side, stride = self.settings.tile_size, encoder_strides(self.settings)[-1]
        return Tiles(side + -side % math.lcm(stride, multiple), margin + -margin % stride)


def _describe(
    splits: DatasetSplits, dataset: MaskDataset, context: Context, purpose: Purpose
) -> DatasetInfo:
    if splits.class_names and context.class_order:  # A file of names may have come after the run.
        splits = with_painted_classes(splits, context.class_order)
        splits = with_mask_classes(splits, context.class_order)
    images = probe_images(splits.splits, Decoding.of(dataset), purpose is Purpose.TRAIN)
    masks = scan_masks(splits.splits)
    check_single_values(masks)
    return DatasetInfo(splits, images, purpose, context.class_names, masks)


def _equals(mask: Array, value: int | None) -> Array:
    """Compare each pixel. NumPy would compare with None as Python objects, which is slow."""
    return np.zeros(mask.shape, bool) if value is None else mask == value
