"""Recipes: the config keys that follow from the data's facts and the backbone.

A recipe is a pure function, which never looks at the machine. A new run stores its result with the
keys that --load implies, so a resumed run never computes it again. The user's keys override it.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from launcher.config.trees import Tree, merge
from launcher.core.arrays import Array, Weights
from launcher.dataflows.datasets.probe import ImageInfo

LARGEST_NATIVE_SIDE = 256  # Images of one size, up to this, are taken as they are.
LONGEST_DETECTED_SIDE = 640
MILD_CROPS = {"dataset": {"min_crop_area": 0.35}}

_EVALUATIONS = 4
_FEW_IMAGES = 2000
_STRIDE = 32  # Sides are multiples of a backbone's last stride.
_RELATIVE_RATE = 4  # The backbone's share of the head's rate, over the size of its weights.

_LARGEST_THUMBNAIL = 64  # the short side of images that suit a ResNet of the small-image depths
_RESNET_KEYS = ("model.depth", "model.resnet_width", "model.stem_pool")
_ENCODER_KEYS = ("model.encoder", "model.num_hiddens", "model.num_layers", "model.stem_stride")


class Facts(NamedTuple):
    """What a recipe may depend on.

    Attributes:
        examples: The number of training examples.
        images: The size of their images.
        is_loaded: Whether the run starts from the weights of --load.
        weight_scale: If those are a backbone's alone, their `weight_scale`.
        config: The config without the recipe, by dotted key.
        given: The keys of `config` that the user has set.
        loads_whole_network: Whether the weights leave no part, such as a decoder, to be added.
        task: single-label, multi-label or regression, for images with labels.
    """

    examples: int
    images: ImageInfo
    is_loaded: bool
    weight_scale: float | None
    config: Mapping[str, Any]
    given: frozenset[str]
    loads_whole_network: bool = False
    task: str = "single-label"

    @property
    def backbone(self) -> str:
        """The backbone's name. The experiment `resnet` has no key for it."""
        return self.config.get("model.backbone") or self.config.get("model.encoder", "resnet")

    @property
    def is_published_resnet(self) -> bool:
        """Whether the run starts from a ResNet backbone's weights alone, and not from a run's."""
        return bool(self.weight_scale) and self.backbone == "resnet"

    @property
    def is_adam(self) -> bool:
        """Whether the optimiser is Adam or AdamW."""
        return self.config["trainer.optimizer"] in ("adam", "adamw")

    @property
    def has_photos(self) -> bool:
        """Whether the images are in colour, and larger than thumbnails."""
        return self.images.channels == 3 and self.images.short_side > _LARGEST_THUMBNAIL

    def has(self, *keys: str) -> bool:
        """Return whether the user has set any of these keys, or a key inside one of them."""
        return any(f"{name}.".startswith(f"{key}.") for name in self.given for key in keys)


class ObjectSizes(NamedTuple):
    """The 5th, 50th and 95th percentile of the square root of the objects' areas, in pixels."""

    small: float
    median: float
    large: float

    @classmethod
    def of(cls, areas: Array) -> Self:
        """Return the sizes of objects with these areas. Without any, each is one pixel."""
        return cls(*np.percentile(np.sqrt(areas if len(areas) else [1]), [5, 50, 95]).tolist())


def weight_scale(weights: Weights) -> float | None:
    """Return the median, over a network's kernels, of their root mean square."""
    kernels = [array for array in weights.values() if array.ndim == 4 and array.size]
    return float(np.median([np.sqrt(np.square(x).mean()) for x in kernels])) if kernels else None


# Classes


def classification_recipe(facts: Facts) -> Tree:
    """Return the recipe of `classifier` and `resnet`."""
    if not facts.is_loaded:
        return merge(_network_for_photos(facts), _small_batches(facts, steps=1000, most_epochs=60))
    head = {"model": {"fit_head": not facts.has("model.head_initializer")}}
    length = _small_batches(facts, steps=200, most_epochs=30)
    if facts.weight_scale is None:  # a run's weights, which bring its label smoothing
        plain = {"model": {"label_smoothing": 0.0}} if facts.task == "regression" else {}
        return _merged(head, plain, _without_adam(facts), length)
    optimizer = _optimizer(facts, rate=1e-3)
    size = _size_for_weights(facts)
    return _merged(head, optimizer, _precision(facts), _regularization(facts), size, length)


def _regularization(facts: Facts) -> Tree:
    """Keep a fine-tuned network from learning a few photos by heart.

    Only classes are safe under strong augmentation, which may change a number or hide a label.
    """
    is_wanted = facts.has_photos and facts.task == "single-label" and facts.examples <= _FEW_IMAGES
    is_chosen = facts.has("dataset.augmentation", "dataset.flip", "dataset.rand_augment")
    if not is_wanted or is_chosen or facts.config["model.linear_probe"]:
        return MILD_CROPS
    strong = {"dataset": {"policy": "trivial-augment"}, "model": {"label_smoothing": 0.1}}
    return merge(MILD_CROPS, strong)


def _small_batches(facts: Facts, steps: int, most_epochs: int) -> Tree:
    """Give a small set enough steps, by smaller batches and more epochs.

    The epochs ignore the user's batch size, so that a sweep over it compares runs of one length.
    """
    batch = 16
    recipe = _longer(facts, min(math.ceil(steps / max(facts.examples // batch, 1)), most_epochs))
    if recipe and not facts.has("trainer.accumulation_steps"):  # which must divide the batch
        recipe["trainer"]["batch_size"] = batch
    return recipe


def _network_for_photos(facts: Facts) -> Tree:
    """Replace the default ResNet-20 where it would shrink photos to 32 x 32 pixels."""
    size, side = facts.images.size, min(facts.images.short_side, 128)
    is_shrunk = side > _LARGEST_THUMBNAIL and not (size and max(size) <= LARGEST_NATIVE_SIDE)
    if not is_shrunk or facts.backbone != "resnet" or facts.has(*_RESNET_KEYS, "model.image_shape"):
        return {}
    return {"model": {"depth": 18, "image_shape": [side, side]}} | MILD_CROPS


def _size_for_weights(facts: Facts) -> Tree:
    """Enlarge small images only as far as pays.

    Published features suit objects of the published size, which matters most to a small set. A
    large set can teach the network another size, and that costs far less.
    """
    published, short_side = facts.config["model.image_shape"], facts.images.short_side
    if not published or facts.has("model.image_shape"):
        return {}
    is_vit = facts.backbone in ("vit", "dinov2")
    multiple = facts.config["model.vit.patch_size"] if is_vit else _STRIDE
    affordable = 224 * min(math.sqrt(_FEW_IMAGES / facts.examples), 1)
    least = (8 if is_vit else 2) * multiple
    side = _rounded_up(max(short_side, affordable, least), multiple)
    if side >= min(published[:2]):
        return {}
    recipe: Tree = {"model": {"image_shape": [side, side, *published[2:]]}}
    if short_side <= _LARGEST_THUMBNAIL and not facts.has("dataset.augmentation"):
        # Thumbnails are cropped tightly already.
        recipe["model"]["crop_share"] = 1.0
        recipe["dataset"] = {"augmentation": "shift", "max_shift": side // 16}
    return recipe


# Diffusion


def diffusion_recipe(facts: Facts) -> Tree:
    """Give a small set as many steps as a larger one. With few, the samples are noise."""
    steps = 100 if facts.is_loaded else 500
    is_chosen = facts.has("trainer.max_epochs", "trainer.steps_per_epoch", "trainer.phases")
    if is_chosen or facts.examples >= steps * facts.config["trainer.batch_size"]:
        return {}
    return {"trainer": {"steps_per_epoch": steps}}


# Masks


def segmentation_recipe(facts: Facts) -> Tree:
    """Return the recipe for masks of classes. A crop shows much of the scene, for context."""
    short_side = facts.images.short_side
    return _crops(facts, max(short_side // 2, 256), exposure=300, is_coarse=short_side >= 160)


def instance_recipe(facts: Facts, objects: ObjectSizes) -> Tree:
    """Return the recipe for masks of instances. A crop need only hold a few large objects.

    Each crop decodes a whole image, so it is not made tiny beside a large one.
    """
    side = _rounded_up(max(3 * objects.large, facts.images.short_side / 8, 64), _STRIDE)
    return _crops(facts, side, exposure=400, is_coarse=objects.median >= 24)


def hovernet_recipe(facts: Facts, objects: ObjectSizes) -> Tree:
    """Return the recipe of `hovernet`, with the loss weights of the authors' PyTorch code."""
    model: Tree = {"gradient_weight": 1.0, "dice_reduction": "sum"}
    if _may_choose_network(facts):
        model["shared_decoder"] = True
    return merge(instance_recipe(facts, objects), {"model": model})


def _may_choose_network(facts: Facts) -> bool:
    return not (facts.loads_whole_network or facts.has(*_ENCODER_KEYS))


def _crops(facts: Facts, side: int, exposure: int, is_coarse: bool) -> Tree:
    """Train on square crops.

    Args:
        facts: The data's facts.
        side: The crops' side, unless the images are smaller or it exceeds 512.
        exposure: The factor of `_by_square_root`.
        is_coarse: Whether a U-Net should see twice as far, by working at half the resolution.
    """
    model: Tree = {}
    short_side = facts.images.short_side
    height, width = facts.images.size or (short_side, short_side)
    crop = facts.config["model.image_shape"]
    if not crop and short_side > _LARGEST_THUMBNAIL:
        crop = model["image_shape"] = [min(side, short_side, 512) // _STRIDE * _STRIDE] * 2
    crop = (crop or (height, width))[:2]
    if _may_choose_network(facts):
        if facts.backbone == "unet" and is_coarse:
            model["stem_stride"] = 2
        if (
            facts.backbone == "resnet"
            and max(crop) < 6 * _STRIDE
            and not facts.has("model.output_stride")
        ):
            model["max_stride"] = 16
    optimizer = _optimizer(facts, rate=2e-3 if facts.is_loaded else 5e-3)
    length = _by_square_root(facts, exposure, max(height * width / math.prod(crop), 1))
    return _averaged(facts, _merged({"model": model}, optimizer, _precision(facts), length))


# Boxes


class Resolution(NamedTuple):
    """What a task needs of its input, in pixels."""

    small_object: int
    long_side: int  # at least
    median_object: int  # below which the pyramid starts at a stride of 4


_FOR_BOXES, _FOR_KEYPOINTS = Resolution(16, 256, 12), Resolution(80, 192, 36)
_FOR_DETR = Resolution(24, 384, 0)


def detection_recipe(facts: Facts, frame: tuple[int, ...], objects: ObjectSizes) -> Tree:
    """Return the recipe of `detection`."""
    return _averaged(facts, _pyramid(facts, frame, objects, _FOR_BOXES, exposure=400))


def _pyramid(
    facts: Facts, frame: tuple[int, ...], objects: ObjectSizes, needs: Resolution, exposure: int
) -> Tree:
    """Train a feature pyramid on the least input at which small objects are large enough.

    Args:
        facts: The data's facts.
        frame: The height and width that hold every image, at most `LONGEST_DETECTED_SIDE`.
        objects: The objects' sizes in images that are fitted into `frame`.
        needs: What is large enough.
        exposure: The factor of `_by_square_root`.
    """
    model: Tree = {}
    if shape := facts.config["model.image_shape"]:
        factor = min(shape[0] / frame[0], shape[1] / frame[1])
    else:
        factor = _input_factor(frame, objects, needs)
        model["image_shape"] = [max(round(side * factor), 8) for side in frame]
    if not facts.loads_whole_network:
        if objects.median * factor < needs.median_object:
            model["min_stride"] = 4
        if facts.backbone == "resnet" and objects.large * factor <= 128 < max(frame) * factor:
            model["max_stride"] = 16
    length = _by_square_root(facts, exposure)
    return _merged({"model": model}, _optimizer(facts, rate=2e-3), _precision(facts), length)


def detr_recipe(facts: Facts, frame: tuple[int, ...], objects: ObjectSizes) -> Tree:
    """Return the recipe of DETR. Its matching settles slowly, so a small set gets many steps."""
    model: Tree = {"learning_rate": 1.5e-4, "class_weights": "auto"}
    if facts.weight_scale or not facts.config["model.image_shape"]:  # A run's weights keep theirs.
        factor = _input_factor(frame, objects, _FOR_DETR)
        model["image_shape"] = [max(round(side * factor), 8) for side in frame]
    trainer: Tree = {"weight_decay": 1e-4}
    if not facts.has("trainer.clip_value"):
        trainer["clip_norm"] = 0.1
    if facts.is_loaded:
        model |= {"backbone_rate": 0.2, "detr": {"dropout": 0.0}}
        if facts.examples <= _FEW_IMAGES and not facts.has("trainer.accumulation_steps"):
            trainer["batch_size"] = 2
        if not facts.has("trainer.phases"):
            trainer["freeze"] = ["^conv0/", "^group[01]/", "/bn/"]
    length = _by_square_root(facts, exposure=200)
    return _averaged(facts, merge({"model": model, "trainer": trainer}, length))


def _input_factor(frame: tuple[int, ...], objects: ObjectSizes, needs: Resolution) -> float:
    """Return the least share of `frame` at which small objects are large enough."""
    long_side = _rounded_up(max(frame) * needs.small_object / objects.small, _STRIDE)
    return min(max(long_side, needs.long_side) / max(frame), 1)


def mask_detection_recipe(facts: Facts, frame: tuple[int, ...], objects: ObjectSizes) -> Tree:
    """Return the recipe of `instances`. Its score is a mean over classes, rare ones too."""
    recipe = _averaged(facts, _pyramid(facts, frame, objects, _FOR_BOXES, exposure=350))
    return _merged(recipe, _frozen_start(facts), {"model": {"class_weights": "auto"}})


def pose_recipe(
    facts: Facts, frame: tuple[int, ...], objects: ObjectSizes, is_upright: bool
) -> Tree:
    """Return the recipe of `pose`. Objects that face all ways may be turned all ways.

    It has no moving average: points gain precision up to the last step, and an average lags.
    """
    recipe = _pyramid(facts, frame, objects, _FOR_KEYPOINTS, exposure=1200)
    recipe = merge(recipe, _frozen_start(facts))
    if not facts.config["dataset.path"]:  # The built-in corners are named by their direction.
        return recipe
    turns = {"rotation": 30.0} if is_upright else {"rotation": 45.0, "flip": "both"}
    return merge(recipe, {"dataset": turns})


def _frozen_start(facts: Facts) -> Tree:
    """Keep a published ResNet's stem and first group on photos, as Mask R-CNN does.

    They have few weights, but take a quarter of a step.
    """
    if not (facts.is_published_resnet and facts.has_photos) or facts.has("trainer.phases"):
        return {}
    return {"trainer": {"freeze": ["^conv0/", "^group0/"]}}


# What the tasks share


def _by_square_root(facts: Facts, exposure: int, crops_an_image: float = 1) -> Tree:
    """Train on `exposure` times the square root of the number of crops that the data holds.

    Random weights need twice as many.
    """
    if not facts.config["dataset.path"]:  # The built-in shapes are a demonstration of a minute.
        return {}
    shown = exposure * (1 if facts.is_loaded else 2) * math.sqrt(facts.examples * crops_an_image)
    batch, most_epochs = facts.config["trainer.batch_size"], 100
    epochs = math.ceil(shown / max(facts.examples, batch))
    recipe = _longer(facts, min(epochs, most_epochs))
    if recipe and epochs > most_epochs:  # A few large images would give epochs of a step or two.
        recipe["trainer"]["steps_per_epoch"] = math.ceil(shown / most_epochs / batch)
    return recipe


def _averaged(facts: Facts, recipe: Tree) -> Tree:
    """Add a moving average to a fine-tuning recipe that chooses the run's length and schedule.

    The average scores better while the rate is high, and the same once it has fallen to 0.
    """
    is_sized = "max_epochs" in recipe.get("trainer", {}) and not facts.has("trainer.schedule")
    is_wanted = is_sized and facts.is_loaded
    return merge(recipe, {"trainer": {"moving_average_decay": 0.99}}) if is_wanted else recipe


def _longer(facts: Facts, epochs: int) -> Tree:
    """Return the keys of a run of `epochs`, unless the default is longer or the user has chosen."""
    is_given = facts.has("trainer.max_epochs", "trainer.steps_per_epoch", "trainer.phases")
    if is_given or epochs <= facts.config["trainer.max_epochs"]:
        return {}
    trainer: Tree = {"max_epochs": epochs}
    if not facts.has("trainer.early_stopping"):  # whose patience counts evaluations
        trainer["eval_every_epochs"] = math.ceil(epochs / _EVALUATIONS)
    if not facts.has("trainer.schedule"):
        trainer["schedule"] = {"warmup": epochs / 10}
    return {"trainer": trainer}


def _without_adam(facts: Facts) -> Tree:
    """Undo the backbone's rate of a loaded run, which may have been sized for Adam."""
    is_reset = facts.backbone == "resnet" and not facts.is_adam
    return {"model": {"backbone_rate": 1.0}} if is_reset else {}


def _optimizer(facts: Facts, rate: float) -> Tree:
    """Return the keys of AdamW with a cosine schedule, unless the user has another optimiser.

    Adam moves a weight by about its rate, whatever its size, and BatchNorm makes only the relative
    change matter. Published ResNets differ sevenfold in size, so their rate follows that size.
    """
    if facts.has("trainer.phases") or (facts.has("trainer.optimizer") and not facts.is_adam):
        return _without_adam(facts)
    model = {"learning_rate": rate}
    if facts.weight_scale and facts.backbone.startswith(("resnet", "mobilenet", "efficientnet")):
        factor = np.clip(_RELATIVE_RATE * facts.weight_scale, 0.01, 1)
        model["backbone_rate"] = float(f"{factor:.1g}")  # One digit is the same on every machine.
    trainer: Tree = {}
    if not facts.has("trainer.optimizer"):
        trainer |= {"optimizer": "adamw", "weight_decay": 0.05}
    if not facts.has("trainer.schedule.type"):
        trainer["schedule"] = {"type": "cosine", "warmup": 0.5}
    return {"model": model, "trainer": trainer}


def _precision(facts: Facts) -> Tree:
    """Fine-tune a published ResNet in bfloat16 on a machine that has it.

    That is known to be faster and to keep the scores; for other networks it has not been measured.
    """
    return {"trainer": {"precision": "auto"}} if facts.is_published_resnet else {}


def _rounded_up(side: float, multiple: int) -> int:
    return math.ceil(side / multiple) * multiple


def _merged(*trees: Tree) -> Tree:
    return functools.reduce(merge, trees)
