"""What a model is constructed with beside its config: weights, upstream models and data."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from launcher.checkpoint.records import ModelRecord
from launcher.core.arrays import Array, weights_digest
from launcher.core.environment import WeightsSource
from launcher.core.variables import GLOBAL_STEP
from launcher.dataflows.datasets.load import RunData
from launcher.dataflows.datasets.probe import ImageInfo
from launcher.dataflows.datasets.record import DataRecord
from launcher.dataflows.datasets.splits import DatasetSplits, Purpose
from launcher.dataflows.masks import MaskContents
from launcher.distributed.devices import Devices
from launcher.models.base.predictor import Predictor, TowerFunction, constant_weights
from launcher.models.base.tower import Tower, current_tower

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Trained weights, and what is known about them.

    Attributes:
        name: Where they were read from, for messages.
        format: The kind of file.
        weights: The variables by name, without the optimiser's state. Those of a Keras file are
            read by its converter.
        config: A run's own config, or the keys that foreign weights imply.
        experiment: The experiment that trained them, or None if they are not from a run.
        class_names: The name of each label.
        upstream: The frozen models inside, by role.
        uncovered: Patterns of the variables that these weights are not meant to have.
        val_fingerprint: The fingerprint of the run's validation examples.
        source: The fingerprint of the user's code that trained them.
        source_files: That of each file or class of that code.
        call_base_init: Whether the run called the `__init__` of an existing ModelDesc.
        data_record: The run's list of its examples.
        data_notice: Why the run's unchanged files may now give other examples.
        hub_config: The config.json beside a .safetensors.
        hub_preprocessing: The preprocessor_config.json beside it, if there is one.
        recipe: The config keys with which these weights fine-tune well.
        global_step: The number of steps that trained them, or 0 if that is unknown.
    """

    name: str
    format: Literal["checkpoint", "npz", "safetensors", "keras", "pth"]
    weights: dict[str, Array]
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    experiment: str | None = None
    class_names: tuple[str, ...] = ()
    upstream: dict[str, "Pretrained"] = dataclasses.field(default_factory=dict)
    uncovered: tuple[str, ...] = ()
    val_fingerprint: str | None = None
    source: str | None = None
    source_files: dict[str, str] | None = None
    call_base_init: bool = True
    data_record: DataRecord | None = None
    data_notice: str = ""
    hub_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    hub_preprocessing: dict[str, Any] | None = None
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)
    global_step: int = 0

    @property
    def values(self) -> dict[str, Array]:
        """All that a graph may read outside training: the weights, and the global step."""
        return self.weights | {GLOBAL_STEP: np.array(self.global_step, np.int64)}

    def record(self) -> ModelRecord:
        """Return all that is needed, beside the weights, to build the model again."""
        return ModelRecord(
            experiment=self.experiment,
            config=self.config,
            class_names=list(self.class_names),
            upstream={role: model.record() for role, model in self.upstream.items()},
            source=self.source,
            source_files=self.source_files,
            global_step=self.global_step,
        )

    def fingerprint(self) -> str:
        """Return a digest of the names and the values of the weights."""
        return weights_digest(self.weights)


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
        run_data: What the run knows about the data that is to be opened.
        tta: Whether --tta asks for the mean over flips.
    """

    devices: Devices = dataclasses.field(default_factory=Devices)
    upstream: Mapping[str, Frozen] = dataclasses.field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    dataset_info: DatasetInfo | None = None
    trained_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    class_order: Sequence[str] = ()
    call_base_init: bool = True
    run_data: RunData = dataclasses.field(default_factory=RunData)
    tta: bool = False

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
