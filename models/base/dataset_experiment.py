"""The base class of experiments whose data the launcher opens, from the `dataset` section."""

import dataclasses
from typing import Any, ClassVar, Literal, Self

from launcher.config.schema import Config
from launcher.config.trees import Tree
from launcher.dataflows.datasets.probe import ImageInfo, with_decoding
from launcher.dataflows.datasets.sources.decoded_cache import cached
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose, Subset
from launcher.dataflows.examples import LABEL, TargetType
from launcher.dataflows.formats.samples import Decoding
from launcher.models.base.context import Context, DatasetInfo, FromContext
from launcher.models.base.experiment import Experiment, S
from launcher.models.recipes import Facts


class DatasetExperiment(Experiment[S]):
    """An experiment whose config depends on its data, such as on the number of classes.

    The data is opened before the model exists, so these hooks are class methods. In their order:

        info = open_data(config, context, purpose)    # or open_fake_data; reads files
        config = config with recipe(facts, train)     # for a new run only
        config = fill_config(config, info)            # pure
        class_names = name_classes(config, info)      # pure

    The model is then constructed with that config, which never changes afterwards.

    Attributes:
        data: The training and validation examples. A model that only predicts has none.
        dataset_info: What `open_data` found.
        target_type: What each image comes with: a label, a mask or boxes.
        predicts: Which of the tasks in inference/tasks.py the command `predict` uses.
        trains_on_pixels: False if training reads no images, so that dataset.cache is of no use.
    """

    target_type: ClassVar[TargetType] = LABEL
    predicts: ClassVar[Literal["arrays", "labels", "codes", "masks", "boxes"]] = "arrays"
    trains_on_pixels: ClassVar[bool] = True
    data = FromContext[DatasetSplits]("data")
    dataset_info = FromContext[DatasetInfo]("dataset_info")

    @classmethod
    def with_data(cls, config: Config, context: Context, info: DatasetInfo) -> Self:
        """Construct the model for opened data, with its config filled from that data."""
        config = cls.fill_config(config, info)
        decoding = Decoding.of(config.dataset)
        splits = info.splits.map(lambda split: with_decoding(split, decoding))
        if config.dataset.cache and cls.trains_on_pixels and splits.train is not None:
            splits = dataclasses.replace(splits, train=cached(splits.train, config.dataset.cache))
        context = dataclasses.replace(
            context,
            class_names=cls.name_classes(config, info),
            dataset_info=dataclasses.replace(info, splits=splits),
        )
        return cls.with_context(config, context)

    @classmethod
    def needs_instances(cls, settings: Any) -> bool:
        """Return whether the model learns from masks of instances, and not of classes."""
        return False

    @classmethod
    def open_data(cls, config: Config, context: Context, purpose: Purpose) -> DatasetInfo:
        """Find and describe the data. This runs before any run folder is made.

        Args:
            config: The config, in which keys that follow from the data may be null.
            context: The upstream models, and the class names of any trained weights.
            purpose: Which splits are needed.

        Returns:
            The splits, and what they hold.
        """
        raise NotImplementedError

    @classmethod
    def open_fake_data(cls, config: Config, context: Context) -> DatasetInfo:
        """Return a stand-in for training data that is not there, under --fake."""
        raise NotImplementedError

    @classmethod
    def recipe(cls, facts: Facts, train: Subset) -> Tree:
        """Return the keys that suit a new run's data, in place of `defaults`.

        This may log, and measure the objects in `train`. Only built-in experiments are asked.
        """
        return {}

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        """Fill in the keys that follow from the data. This may log, but reads no file.

        Args:
            config: The config that `open_data` was given.
            info: What it found.

        Returns:
            The config that the model is constructed with, and that the run records.

        Raises:
            InputError: A key that the user has set does not fit the data.
        """
        raise NotImplementedError

    @classmethod
    def name_classes(cls, config: Config, info: DatasetInfo) -> tuple[str, ...]:
        """Return the name of each of the model's labels, given the filled config."""
        raise NotImplementedError


def with_values(config: Config, section: str, **values: Any) -> Config:
    """Return a copy of `config` with these values in one section."""
    return config.replace(**{section: getattr(config, section).replace(**values)})


def with_defaults(config: Config, section: str, **values: Any) -> Config:
    """Return a copy of `config` with these values for those keys of a section that are null."""
    given = getattr(config, section)
    missing = {name: value for name, value in values.items() if getattr(given, name) is None}
    return with_values(config, section, **missing)


def with_scale(config: Config, images: ImageInfo) -> Config:
    """Return the config with the scale of the images' samples, where it gives none."""
    return with_defaults(
        config, "dataset", bit_depth=images.bit_depth, pixel_range=images.pixel_range
    )
