"""What a model is constructed with, beside its config."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import tensorflow as tf

from launcher.core.paths import WeightsSource
from launcher.dataflows.datasets.probe import ImageInfo
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose
from launcher.dataflows.masks.scan import MaskContents
from launcher.distributed.devices import Devices
from launcher.models.base.predictor import Predictor, TowerFunction
from launcher.models.base.pretrained import Pretrained
from launcher.models.base.tower import Tower, current_tower
from launcher.models.base.weight_slots import constant_weights

Value = TypeVar("Value")


class Dependency(NamedTuple):
    """Another run, or a pretrained backbone, that an experiment builds on."""

    path: WeightsSource
    key: str  # the config key that names it
    protocol: type | None = None  # what its experiment must implement
    example: str | None = None  # a built-in experiment that does, for messages
    # If set, the weights may be any that this experiment's --load takes. They serve only losses
    # and metrics, so a model that is frozen inside another does without them.
    loaded_by: str | None = None


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A trained model inside another. Its weights are constants, so nothing can change them."""

    model: Any
    pretrained: Pretrained

    def apply(self, function: Callable[..., Value], *inputs: tf.Tensor) -> Value:
        """Build `function`, a method of the model, in the current graph as in evaluation."""
        tower = Tower(fast_cpu_kernels=current_tower().fast_cpu_kernels)
        with tower.active(), tf.name_scope("frozen"), constant_weights(self.pretrained.values):
            return function(*inputs)

    def predictor(self, function: TowerFunction) -> Predictor:
        """Return `function` with these weights, on a graph of its own.

        A tokenizer's codes are a run's data, so no kernel may round a near tie the other way.
        """
        tower = Tower(self.model.config.trainer.seed, winograd=False)
        return Predictor(function, self.pretrained.values, self.model.devices, tower)


@dataclasses.dataclass(frozen=True)
class DatasetInfo:
    """An opened data set, with all that is needed to fill a config without reading a file.

    Attributes:
        splits: The training and validation examples.
        images: The size, channels and bit depth of a sample of the images.
        purpose: What the data was opened for.
        trained_classes: The class names that came with the model's weights, if any did.
        masks: The values that each mask holds, for data with masks.
        is_fake: Whether these are random images that stand in for missing data, under --fake.
    """

    splits: DatasetSplits
    images: ImageInfo
    purpose: Purpose
    trained_classes: tuple[str, ...] = ()
    masks: Sequence[MaskContents] = ()
    is_fake: bool = False


@dataclasses.dataclass(frozen=True)
class Context:
    """What the launcher has found for a model before it constructs it.

    Attributes:
        devices: The devices of this host that carry a tower each.
        upstream: The frozen models that it builds on, by role.
        class_names: The name of each label, if there are classes.
        dataset_info: The data that the launcher opened. None if it opened none, as for `predict`.
        trained_settings: The `model` section that trained weights came with.
        class_order: The classes as the run has stored them, also while it trains.
        call_base_init: Whether to call the `__init__` of an existing ModelDesc.
    """

    devices: Devices = dataclasses.field(default_factory=Devices)
    upstream: Mapping[str, Frozen] = dataclasses.field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    dataset_info: DatasetInfo | None = None
    trained_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    class_order: Sequence[str] = ()
    call_base_init: bool = True

    @property
    def data(self) -> DatasetSplits | None:
        """The training and validation examples."""
        return self.dataset_info.splits if self.dataset_info else None

    @property
    def data_layout(self) -> str | None:
        """How the data is laid out, in words for the log."""
        if not self.data:
            return None
        return self.data.description + (f" (format {self.data.format})" if self.data.format else "")


class FromContext(Generic[Value]):
    """An attribute of a model that is read from its `Context`.

    A user's class may set an attribute of the same name. That value, or else `default`, is used
    where the context has none.
    """

    def __init__(self, name: str, default: Any = None) -> None:
        self._name, self._default = name, default

    def __get__(self, model: Any, owner: type) -> Value:
        if model is None:
            return self._default
        value = getattr(model._launch_context, self._name)
        return vars(model).get(self._name, self._default) if value in (None, ()) else value

    def __set__(self, model: Any, value: Value) -> None:
        vars(model)[self._name] = value
