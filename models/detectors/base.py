"""What `detection` asks of an architecture."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from launcher.config.schema import Config
from launcher.config.trees import Tree
from launcher.dataflows.boxes import Letterbox
from launcher.models.base.context import Pretrained
from launcher.models.recipes import Facts, ObjectSizes

Losses = dict[str, tuple[float, tf.Tensor]]  # by name: the weight, and the loss


class Truth(NamedTuple):
    """The objects of a batch in training.

    Attributes:
        boxes: [images, objects, 4], in the input's pixels.
        labels: Their classes, and -1 for padding.
        kinds: Their kinds. Only plain ones are learned, and finding another costs nothing.
        class_weights: A weight for each class, or () for all 1.
        usual_count: How many plain objects this many images have on average.
    """

    boxes: tf.Tensor
    labels: tf.Tensor
    kinds: tf.Tensor
    class_weights: Sequence[float]
    usual_count: tf.Tensor


class Detector:
    """An architecture: a network from images to boxes, its losses and its recipe.

    An instance only describes the network. Its variables, but for the backbone's, start with
    decoder/.

    Attributes:
        head: The pattern of the variables whose last axis has the classes.
        head_rate: The factor on their learning rate.
        own_keys: The keys of `model` that other architectures refuse.
        fit: How an image is brought to model.image_shape.
        hub_type: The model_type in the config.json of published weights, if there are any.
    """

    head: ClassVar[str]
    head_rate: ClassVar[float] = 1.0
    own_keys: ClassVar[tuple[str, ...]]
    fit: ClassVar[type[Letterbox]] = Letterbox
    hub_type: ClassVar[str | None] = None

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def network(self, images: tf.Tensor) -> Any:
        """Build the network. Its result goes to `losses` or `detections`."""
        raise NotImplementedError

    def losses(self, network: Any, truth: Truth) -> Losses:
        """Return the tower's losses, which the launcher averages over the total batch's parts."""
        raise NotImplementedError

    def detections(self, network: Any) -> dict[str, tf.Tensor]:
        """Return `boxes`, `scores` and `classes`, as `suppress` does."""
        raise NotImplementedError

    @staticmethod
    def recipe(facts: Facts, frame: tuple[int, ...], objects: ObjectSizes) -> Tree:
        """Return a new run's keys, for objects of these sizes in images fitted into `frame`."""
        raise NotImplementedError

    @staticmethod
    def fill_config(config: Config) -> Config:
        """Fill the keys that are still null, or refuse a config that the network cannot follow."""
        raise NotImplementedError

    @staticmethod
    def convert_weights(pretrained: Pretrained) -> Pretrained:
        """Return weights of `hub_type` under our names, with the config that they imply."""
        raise NotImplementedError
