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
from launcher.dataflows.datasets.probe import ImageInfo

LARGEST_NATIVE_SIDE = 256  # Images of one size, up to this, are taken as they are.
MILD_CROPS = {"dataset": {"min_crop_area": 0.35}}

_SMALL_BATCH = 16
_EVALUATIONS = 4
_WARMUP = 0.1  # of the run

# The least number of steps, and the most epochs that are spent on reaching it.
_FROM_WEIGHTS, _FROM_SCRATCH = (200, 30), (1000, 60)

_LARGEST_THUMBNAIL = 64  # the short side of images that suit a ResNet of the small-image depths
_PHOTO_SIDE = 128

_RATE = 1e-3
_RELATIVE_STEP = 0.004  # of the backbone's weights, under Adam
_NETWORK_KEYS = ("model.depth", "model.resnet_width", "model.stem_pool", "model.image_shape")


class Facts(NamedTuple):
    """What a recipe may depend on.

    Attributes:
        examples: The number of training examples.
        images: The size of their images.
        is_loaded: Whether the run starts from the weights of --load.
        weight_scale: If those are published weights, their `weight_scale`.
        config: The config without the recipe, by dotted key.
        given: The keys of `config` that the user has set.
    """

    examples: int
    images: ImageInfo
    is_loaded: bool
    weight_scale: float | None
    config: Mapping[str, Any]
    given: frozenset[str]

    @property
    def backbone(self) -> str:
        """The backbone's name. The experiment `resnet` has no key for it."""
        return self.config.get("model.backbone", "resnet")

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
    head = {"model": {"fit_head": not facts.has("model.head_initializer")}}
    return merge(merge(head, _fine_tuning(facts)), _length(facts, *_FROM_WEIGHTS))


def _length(facts: Facts, least_steps: int, most_epochs: int) -> Tree:
    """Give a small set enough steps, by smaller batches and more epochs.

    The epochs ignore the user's batch size, so that a sweep over it compares runs of one length.
    """
    epochs = min(math.ceil(least_steps / max(facts.examples // _SMALL_BATCH, 1)), most_epochs)
    is_given = facts.has("trainer.max_epochs", "trainer.steps_per_epoch", "trainer.phases")
    if is_given or epochs <= facts.config["trainer.max_epochs"]:
        return {}
    trainer: Tree = {"max_epochs": epochs}
    if not facts.has("trainer.accumulation_steps"):  # which must divide the batch
        trainer["batch_size"] = _SMALL_BATCH
    if not facts.has("trainer.early_stopping"):  # whose patience counts evaluations
        trainer["eval_every_epochs"] = math.ceil(epochs / _EVALUATIONS)
    if not facts.has("trainer.schedule"):
        trainer["schedule"] = {"warmup": round(_WARMUP * epochs, 1)}
    return {"trainer": trainer}


def _network_for_photos(facts: Facts) -> Tree:
    """Replace the default ResNet-20 where it would shrink photos to 32 x 32 pixels."""
    size, side = facts.images.size, min(facts.images.short_side, _PHOTO_SIDE)
    is_shrunk = side > _LARGEST_THUMBNAIL and not (size and max(size) <= LARGEST_NATIVE_SIDE)
    if not is_shrunk or facts.backbone != "resnet" or facts.has(*_NETWORK_KEYS):
        return {}
    return {"model": {"depth": 18, "image_shape": [side, side]}} | MILD_CROPS


def _fine_tuning(facts: Facts) -> Tree:
    """Return AdamW's keys for published weights, unless the user has another optimiser in mind.

    Adam moves a weight by about its rate, whatever its size, and BatchNorm makes only the relative
    change matter. Published ResNets differ sevenfold in size, so the rate follows that size.
    """
    is_adam = facts.config["trainer.optimizer"] in ("adam", "adamw")
    has_other = facts.has("trainer.phases") or (facts.has("trainer.optimizer") and not is_adam)
    if facts.weight_scale is None or has_other:
        # A run's backbone_rate may have been sized for Adam.
        return (
            {"model": {"backbone_rate": 1.0}} if facts.backbone == "resnet" and not is_adam else {}
        )
    model = {"learning_rate": _RATE}
    if facts.backbone.startswith(("resnet", "mobilenet", "efficientnet")):
        factor = np.clip(_RELATIVE_STEP * facts.weight_scale / _RATE, 0.01, 1)
        model["backbone_rate"] = float(f"{factor:.1g}")  # One digit is the same on every machine.
    trainer: Tree = {}
    if not facts.has("trainer.optimizer"):
        trainer |= {"optimizer": "adamw", "weight_decay": 0.05}
    if not facts.has("trainer.schedule.type"):
        trainer["schedule"] = {"type": "cosine", "warmup": 0.5}
    return {"model": model, "trainer": trainer} | MILD_CROPS
