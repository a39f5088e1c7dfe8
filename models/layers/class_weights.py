"""Weights of classes in a loss: given in the config, or computed from the training data."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from launcher.config.settings import NonNegative
from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.errors import InputError

ClassWeights = tuple[NonNegative, ...] | Literal["auto", "balanced"]

_EXPONENTS = {"auto": -0.5, "balanced": -1.0}
_MOST_LOGGED = 20


def check_class_weights(settings: Any) -> None:
    """Raise `InputError` if model.class_weights is a list of another length than the classes."""
    weights, count = settings.class_weights, settings.num_labels
    if not isinstance(weights, str) and len(weights) not in (0, count):
        raise InputError(
            f"model.class_weights has {len(weights)} values, but there are {count} classes."
        )


def class_weights(given: ClassWeights, count: Callable[[], Array]) -> Sequence[float]:
    """Return the weights that model.class_weights asks for, or () for none.

    Computed ones average 1 over the training data, so they leave the loss's scale alone.

    Args:
        given: The key's value.
        count: Gives the number of examples or pixels of each class in the training data.
    """
    if not isinstance(given, str):
        return given
    counts = count().astype(np.float64)
    if not counts.any():
        return ()
    weights = np.maximum(counts, counts[counts > 0].min()) ** _EXPONENTS[given]
    weights *= counts.sum() / (weights * counts).sum()
    texts = [f"{weight:.4g}" for weight in weights]  # Four digits are the same on every machine.
    if len(texts) <= _MOST_LOGGED:
        log.info("class weights: %s", ", ".join(texts))
    else:
        log.info("class weights: from %.4g to %.4g", weights.min(), weights.max())
    return tuple(map(float, texts))
