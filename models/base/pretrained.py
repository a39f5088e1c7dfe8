"""Weights that were read from a run, a checkpoint or a foreign file, with what came with them."""

import dataclasses
from typing import Any, Literal

import numpy as np

from launcher.checkpoint.records import ModelRecord
from launcher.core.arrays import Array, weights_digest
from launcher.core.variables import GLOBAL_STEP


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
        data_notice: Why the run's unchanged files may now give other examples.
        hub_config: The config.json beside a .safetensors.
        hub_preprocessing: The preprocessor_config.json beside it, if there is one.
        recipe: The config keys with which these weights fine-tune well.
        global_step: The number of steps that trained them, or 0 if that is unknown.
    """

    name: str
    format: Literal["checkpoint", "npz", "safetensors", "keras"]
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
