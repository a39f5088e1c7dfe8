"""Recipes: the config keys that follow from the data's facts and the backbone.

A recipe is a pure function, which never looks at the machine. A new run stores its result with the
keys that --load implies, so a resumed run never computes it again. The user's keys override it.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from launcher.config.trees import Tree, merge
from launcher.core.arrays import Weights

_SMALL_SET, _SMALL_BATCH = 2000, 16  # examples
_EVALUATIONS = 4
_WARMUP = 0.1  # of the run

# The least number of steps, and the most epochs that are spent on reaching it.
_FROM_WEIGHTS, _FROM_SCRATCH = (200, 30), (1000, 60)

_LARGEST_THUMBNAIL = 64  # the short side of images that suit a ResNet of the small-image depths
_PHOTO_SIDE = 128

_RATE = 1e-3
_RELATIVE_STEP = 0.004  # of the backbone's weights, under Adam
# With any of these keys, the user has an optimiser in mind.
_OPTIMIZER_KEYS = (
    "model.learning_rate",
    *(f"trainer.{key}" for key in ("optimizer", "momentum", "weight_decay", "base_batch_size")),
    "trainer.phases",
)
_NETWORK_KEYS = ("model.backbone", "model.depth", "model.resnet_width", "model.stem_pool")


class Facts(NamedTuple):
    """What a recipe may depend on.

    Attributes:
        examples: The number of training examples.
        short_side: The median short side of their images.
        is_loaded: Whether the run starts from the weights of --load.
        weight_scale: If those are published weights, their `weight_scale`.
        config: The config without the recipe, by dotted key.
        given: The keys of `config` that the user has set.
    """

    examples: int
    short_side: int
    is_loaded: bool
    weight_scale: float | None
    config: Mapping[str, Any]
    given: frozenset[str]

    def has(self, *keys: str) -> bool:
        """Return whether the user has set any of these keys, or a key inside one of them."""
        return any(f"{name}.".startswith(f"{key}.") for name in self.given for key in keys)


def weight_scale(weights: Weights) -> float | None:
    """Return the median, over a network's kernels, of their root mean square."""
    kernels = [array for array in weights.values() if array.ndim == 4 and array.size]
    return float(np.median([np.sqrt(np.square(x).mean()) for x in kernels])) if kernels else None


def classification_recipe(facts: Facts) -> Tree:
    """Return the recipe of `classifier` and `resnet`."""
    if not facts.is_loaded:
        return merge(_network_for_photos(facts), _length(facts, *_FROM_SCRATCH))
    fits_head = not (
        facts.has("model.head_initializer") or facts.config["model.quantization_aware"]
    )
    head = {"model": {"fit_head": fits_head}}
    return merge(merge(head, _fine_tuning(facts)), _length(facts, *_FROM_WEIGHTS))


def _length(facts: Facts, least_steps: int, most_epochs: int) -> Tree:
    """Give a small set enough steps, by smaller batches and more epochs."""
    if facts.has("trainer.max_epochs", "trainer.steps_per_epoch", "trainer.phases"):
        return {}
    trainer: Tree = {}
    batch = facts.config["trainer.batch_size"]
    if facts.examples < _SMALL_SET and not facts.has("trainer.batch_size"):
        trainer["batch_size"] = batch = _SMALL_BATCH
    epochs = min(math.ceil(least_steps / max(facts.examples // batch, 1)), most_epochs)
    if epochs > facts.config["trainer.max_epochs"]:
        trainer["max_epochs"] = epochs
        if not facts.has("trainer.early_stopping"):  # whose patience counts evaluations
            trainer["eval_every_epochs"] = math.ceil(epochs / _EVALUATIONS)
        if not facts.has("trainer.schedule"):
            trainer["schedule"] = {"warmup": round(_WARMUP * epochs, 1)}
    return {"trainer": trainer}


def _network_for_photos(facts: Facts) -> Tree:
    """Replace the default ResNet-20, which is made for 32 x 32 pixels."""
    if facts.short_side <= _LARGEST_THUMBNAIL or facts.has(*_NETWORK_KEYS, "model.image_shape"):
        return {}
    side = min(facts.short_side, _PHOTO_SIDE)
    return {"model": {"depth": 18, "image_shape": [side, side]}, "dataset": {"min_crop_area": 0.35}}


def _fine_tuning(facts: Facts) -> Tree:
    """Return AdamW's keys for published weights.

    Adam moves a weight by about its rate, whatever its size, and BatchNorm makes only the relative
    change matter. Published ResNets differ sevenfold in size, so the rate follows that size.
    """
    if facts.weight_scale is None or facts.has(*_OPTIMIZER_KEYS):
        return {}
    model = {"learning_rate": _RATE}
    if facts.config.get("model.backbone", "resnet").startswith(("resnet", "mobile", "efficient")):
        factor = np.clip(_RELATIVE_STEP * facts.weight_scale / _RATE, 0.01, 1)
        model["backbone_rate"] = float(f"{factor:.1g}")  # One digit is the same on every machine.
    trainer: Tree = {"optimizer": "adamw", "weight_decay": 0.05}
    if not facts.has("trainer.schedule"):
        trainer["schedule"] = {"type": "cosine", "warmup": 0.5}
    return {"model": model, "trainer": trainer, "dataset": {"min_crop_area": 0.35}}
