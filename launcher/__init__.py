"""A TensorFlow/Tensorpack experiment launcher. The names in `__all__` are the whole public API."""

import importlib
from typing import TYPE_CHECKING, Any

from launcher.core import environment

__version__ = "0.3.0"

environment.prepare()

# Imported on first use, because most of them import TensorFlow.
if TYPE_CHECKING:  # At run time, `__getattr__` imports each name on first use.
    from launcher.api import evaluate as evaluate
    from launcher.api import export as export
    from launcher.api import load as load
    from launcher.api import predict as predict
    from launcher.api import run as run
    from launcher.callbacks.metrics.base import Mean as Mean
    from launcher.callbacks.metrics.base import Metric as Metric
    from launcher.config.schema import ModelSettings as ModelSettings
    from launcher.core.errors import Failure as Failure
    from launcher.core.errors import InputError as InputError
    from launcher.core.errors import Stopped as Stopped
    from launcher.dataflows.examples import Examples as Examples
    from launcher.models.base.debugging import breakpoint as breakpoint
    from launcher.models.base.experiment import Experiment as Experiment
    from launcher.models.base.image_experiment import ImageExperiment as ImageExperiment
    from launcher.models.base.tower import Objective as Objective
    from launcher.models.base.tower import current_tower as current_tower
    from launcher.models.layers.keras_model import KerasModel as KerasModel
    from launcher.models.quantizers import Quantizer as Quantizer
    from launcher.models.vqvae import VQVAE as VQVAE

_PUBLIC = {
    "run": "launcher.api",
    "evaluate": "launcher.api",
    "load": "launcher.api",
    "predict": "launcher.api",
    "export": "launcher.api",
    "Failure": "launcher.core.errors",
    "InputError": "launcher.core.errors",
    "Stopped": "launcher.core.errors",
    "Experiment": "launcher.models.base.experiment",
    "ImageExperiment": "launcher.models.base.image_experiment",
    "VQVAE": "launcher.models.vqvae",
    "Quantizer": "launcher.models.quantizers",
    "ModelSettings": "launcher.config.schema",
    "Objective": "launcher.models.base.tower",
    "KerasModel": "launcher.models.layers.keras_model",
    "current_tower": "launcher.models.base.tower",
    "breakpoint": "launcher.models.base.debugging",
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
