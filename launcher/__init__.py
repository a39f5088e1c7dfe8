"""A TensorFlow/Tensorpack experiment launcher. The names in `__all__` are the whole public API."""

import importlib
from typing import Any

from launcher.core import environment

__version__ = "0.2.0"

environment.prepare()

# Imported on first use, because most of them import TensorFlow.
_PUBLIC = {
    "run": "launcher.api",
    "evaluate": "launcher.api",
    "load": "launcher.api",
    "Failure": "launcher.core.errors",
    "InputError": "launcher.core.errors",
    "Stopped": "launcher.core.errors",
    "Experiment": "launcher.models.base.experiment",
    "ImageExperiment": "launcher.models.base.image_experiment",
    "VQVAE": "launcher.models.vqvae",
    "Quantizer": "launcher.models.quantizers.base",
    "ModelSettings": "launcher.config.schema",
    "Objective": "launcher.models.base.objective",
    "KerasModel": "launcher.models.layers.keras_model",
    "current_tower": "launcher.models.base.tower",
    "Examples": "launcher.dataflows.examples",
    "Metric": "launcher.callbacks.metrics.base",
    "Mean": "launcher.callbacks.metrics.base",
}
__all__ = [*_PUBLIC, "layers"]


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module("launcher.layers")
    if name not in _PUBLIC:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
