"""Image classification and regression on any backbone."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import tensorflow as tf
from pydantic import Field, model_validator
from tensorpack import Inferencer

from launcher import ImageExperiment, InputError, Metric, current_tower
from launcher.config.schema import Config
from launcher.config.settings import (
    MUTABLE_ON_RESUME,
    NOT_LOADED,
    TRAINING_ONLY,
    Count,
    Fraction,
    FromData,
    Natural,
    NonNegative,
    Positive,
)
from launcher.config.trees import Tree
from launcher.core.arrays import Array, Weights, generator
from launcher.core.console import log
from launcher.core.variables import MIXED_INPUTS
from launcher.dataflows.datasets.probe import ImageInfo
from launcher.dataflows.datasets.splits import Purpose, Subset, numbered
from launcher.dataflows.datasets.wnids import english_names
from launcher.dataflows.formats.images import skip_unreadable
from launcher.dataflows.images import CentreCrop, ImageExamples
from launcher.models.backbones.published import suggest_weights
from launcher.models.backbones.registry import (
    BackboneName,
    backbone_of,
    backbone_rates,
    convert_backbone_weights,
    rate_factor,
)
from launcher.models.backbones.settings import (
    AnyBackboneSettings,
    BackboneSettings,
    check_quantizable,
    normalise,
)
from launcher.models.base.augmented import RESIZED_CROP_SHARE, AugmentedDataset
from launcher.models.base.capabilities import (
    ExportScorer,
    FeatureExtractor,
    FlipAverager,
    HeadFitter,
    WeightConverter,
)
from launcher.models.base.context import Context, DatasetInfo, Pretrained
from launcher.models.base.dataset_experiment import with_defaults
from launcher.models.layers.flips import mean_over_flips
from launcher.models.layers.linear import dense, to_float
from launcher.models.layers.losses import (
    ClassWeights,
    Head,
    MultiLabel,
    Regression,
    RegressionLoss,
    SingleLabel,
    check_class_weights,
    class_weights,
)
from launcher.models.layers.quantization import RANGE
from launcher.models.layers.regularization import mix
from launcher.models.layers.variables import Initializer
from launcher.models.recipes import MILD_CROPS, Facts, classification_recipe

_MOST_SCORED_CLASSES, _LARGEST_SHIFTED_SIDE = 100, 64
_FITTED_EXAMPLES, _FITTED_A_CLASS, _FITTED_AT_ONCE = 2000, 10, 16
_MOST_FITTED_CLASSES = 1000  # The memory grows with their square.


class ClassificationDataset(AugmentedDataset):
    augmentation: Annotated[Literal["auto", "none", "shift", "resized-crop"], TRAINING_ONLY] = (
        "auto"  # type: ignore[assignment]
    )
    """none; shift (pad and crop); or resized-crop (Szegedy et al. 2015). auto: shift for a ResNet
    of the small-image depths, and for another backbone on images of up to 64 pixels.
    """
    target_mean: tuple[float, ...] | None = None
    """For regression: subtracted from each target in the loss. null: the training split's mean."""
    target_std: tuple[Positive, ...] | None = None
    """For regression: what each target is then divided by. null: its standard deviation there."""


class ClassificationSettings(BackboneSettings):
    learning_rate: Positive = 0.02
    """The base learning rate, which trainer.schedule varies."""
    num_labels: Count | FromData = None
    """The number of classes, or of regression's targets. null: what the data has."""
    head_initializer: Annotated[Initializer, NOT_LOADED, TRAINING_ONLY] = "truncated-normal"
    """The initialiser of the last layer, in the form of `initializer`."""
    fit_head: Annotated[bool, NOT_LOADED, TRAINING_ONLY] = False
    """Start a new head of --load from ridge regression on the frozen features, not at random.

    It has no effect with over 1,000 classes, or under quantization_aware.
    """
    regression_loss: Annotated[RegressionLoss, NOT_LOADED] = "mse"
    """For regression, the loss of the standardised targets: mse, l1, huber or log-cosh."""
    huber_delta: Annotated[Positive, NOT_LOADED] = 1.0
    """The error, in standard deviations, from which huber is linear."""
    label_smoothing: Annotated[Fraction, TRAINING_ONLY] = 0.0
    """The fraction of each label that is spread over all classes."""
    mixup: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """Mix each training image with its neighbour in the batch. 0: off.

    The weights are drawn from Beta(mixup, mixup).
    """
    cutmix: Annotated[NonNegative, TRAINING_ONLY] = 0.0
    """Paste a box of that neighbour into each image, with an area drawn from Beta(cutmix, cutmix).
    0: off. With mixup too, each image gets one of the two.
    """
    mix_probability: Annotated[float, Field(ge=0, le=1), NOT_LOADED, TRAINING_ONLY] = 1.0
    """The probability that mixup or cutmix changes an image."""
    mix_off_epochs: Annotated[Natural, NOT_LOADED, TRAINING_ONLY] = 0
    """Turn mixup and cutmix off for this many epochs at the end of the run."""
    class_weights: Annotated[ClassWeights, NOT_LOADED, TRAINING_ONLY] = ()
    """A weight for each class in the training loss; or auto, for its share of the training examples
    to the power -0.5; or balanced, for the power -1. []: all 1.
    """
    linear_probe: Annotated[bool, NOT_LOADED, TRAINING_ONLY] = False
    """Train only the last layer, on a backbone that is frozen and runs as in evaluation."""
    quantization_aware: bool = False
    """Train with 8-bit rounding, and learn the ranges that export --int8 then uses. For a resnet of
    mode resnet or resnext.
    """
    class_figures: Annotated[bool | None, MUTABLE_ON_RESUME, NOT_LOADED] = None
    """Also score each class, and draw the confusion matrix. null: for up to 100 classes."""
    resize: Literal["crop", "crop-floor", "stretch"] = "crop"
    """How evaluation brings an image to its shape: crop, from the middle; crop-floor, which rounds
    the corner down as transformers does; or stretch, which gives up the aspect ratio.
    """
    crop_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of the short side that evaluation's centre crop keeps.

    null: 0.875 after resized-crop, else 1.
    """
    interpolation: Literal["bilinear", "bicubic", "opencv-linear", "opencv-cubic"] = "bilinear"
    """How evaluation resizes: bilinear or bicubic (antialiased), opencv-linear or opencv-cubic."""

    @model_validator(mode="after")
    def _can_be_quantized(self) -> Self:
        check_quantizable(self)
        if self.quantization_aware and self.linear_probe:
            raise ValueError("model.linear_probe needs model.quantization_aware set to false")
        return self


class ClassifierSettings(ClassificationSettings, AnyBackboneSettings):
    learning_rate: Positive = 1e-3
    """The base learning rate, which trainer.schedule varies."""
    backbone: BackboneName = "resnet"
    """resnet, vit, dinov2, or one of keras.applications, such as mobilenet_v2, mobilenet_v3_small,
    efficientnet_b0 or convnext_tiny. --load chooses it.
    """
    pre_logits: bool = True
    """Whether a MobileNetV3 has the hidden layer of its top. A file without the top sets false."""

    @model_validator(mode="after")
    def _check_backbone(self) -> Self:
        if not (self.pre_logits or self.backbone.startswith("mobilenet_v3")):
            raise ValueError(f"model.pre_logits is for MobileNetV3, not {self.backbone}; remove it")
        if self.backbone == "unet":
            raise ValueError("model.backbone unet is only for masks; choose resnet or another")
        return self


class Classifier(
    ImageExperiment[ClassifierSettings],
    ExportScorer,
    FeatureExtractor,
    FlipAverager,
    HeadFitter,
    WeightConverter,
):
    """Classifies images with a linear layer on a backbone's pooled features."""

    Settings = ClassifierSettings
    DatasetSettings = ClassificationDataset
    defaults = {
        "trainer": {
            "batch_size": 32,
            "max_epochs": 5,
            "optimizer": "adamw",
            "weight_decay": 0.05,
            "schedule": {"type": "cosine", "warmup": 0.5},
        }
    }
    best_metric = "top1_error"
    supported_tasks = ("single-label", "multi-label", "regression")
    hyperparameters = ("label_smoothing", "mix_probability")
    head = ("^linear/",)
    optional_weights = (f"/{RANGE}$",)
    predicts = "labels"
    output_meanings = {
        "logits": "The last layer's outputs, in the order of class_names.",
        "probabilities": "From 0 to 1, in the order of class_names.",
        "values": "The targets in the data's own units, in the order of class_names.",
        "features": "The backbone's pooled vector, which the last layer takes.",
    }

    def build_graph(self, images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        tower, settings, targets = current_tower(), self.settings, self.task_head.targets(labels)
        if tower.training and (settings.mixup or settings.cutmix):
            is_always = (
                settings.mix_probability == 1 and "mix_probability" not in tower.hyperparameters
            )
            probability = None if is_always else self.hyperparameter("mix_probability")
            images, targets = mix(
                to_float(images), targets, settings.mixup, settings.cutmix, probability
            )
            tf.compat.v1.add_to_collection(MIXED_INPUTS, [images, labels])
        logits = self.logits(images)
        if tower.training:
            targets = self.task_head.smoothed(targets, self.hyperparameter("label_smoothing"))
            if self._class_weights:
                targets *= np.array(self._class_weights, np.float32)
        return tf.reduce_mean(self.task_head.loss(logits, targets, labels))

    def features(self, images: tf.Tensor) -> tf.Tensor:
        """Return the backbone's float32 vector for each image, for pixels of 0 to 255."""
        tower, settings = current_tower(), self.settings
        is_frozen = tower.training and settings.linear_probe
        frozen = dataclasses.replace(tower, training=False, recompute=False)
        with frozen.active() if is_frozen else contextlib.nullcontext():
            features = mean_over_flips(
                lambda x: {"features": backbone_of(settings).pooled(normalise(x, settings))},
                images,
                self.flips(),
            )["features"]
        return tf.stop_gradient(features) if is_frozen else features

    def logits(self, images: tf.Tensor) -> tf.Tensor:
        """Return the float32 outputs of the last layer, for pixels of 0 to 255."""
        return self._last_layer(self.features(images))

    def _last_layer(self, features: tf.Tensor) -> tf.Tensor:
        settings = self.settings
        count, is_quantized = settings.num_labels, settings.quantization_aware
        return to_float(dense("linear", features, count, settings.head_initializer, is_quantized))

    def fitted_head(self, weights: Weights, check: Callable[[], None]) -> dict[str, Array]:
        settings = self.settings
        if (
            not settings.fit_head
            or settings.quantization_aware
            or settings.num_labels > _MOST_FITTED_CLASSES
        ):
            return {}
        examples = ImageExamples(self.data.splits[0], self.crop())
        size = min(self.config.trainer.batch_size, _FITTED_AT_ONCE)
        count = max(_FITTED_EXAMPLES, _FITTED_A_CLASS * settings.num_labels)
        chosen = np.sort(
            generator("head", self.config.trainer.seed).permutation(len(examples))[:count]
        )
        log.info("Fitting the head to the features of %s images.", f"{len(chosen):,}")
        loaded = skip_unreadable(lambda index: examples.load(index, generator()), chosen.tolist())
        network = self.predictor(lambda images: {"features": self.features(images)}, weights)
        features, labels = [], []
        with contextlib.closing(network):
            while batch := list(itertools.islice(loaded, size)):
                check()
                images, own = map(np.stack, zip(*batch))
                features.append(network(images)["features"])
                labels.append(own)
        matrix, bias = self.task_head.fit(np.concatenate(features), np.concatenate(labels))
        return {"linear/W": matrix, "linear/b": bias}

    def final_epochs_without(self) -> dict[str, int]:
        epochs = self.settings.mix_off_epochs
        return {"mix_probability": epochs} if epochs else {}

    @classmethod
    def needs_float32(cls, config: Config) -> bool:
        return config.model.quantization_aware  # bfloat16 is too coarse to round in.

    def rate_factor(self, variable: str) -> float:
        return rate_factor(variable, self.settings)

    def serve(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        features = self.features(images)
        if not self.settings.num_labels:  # weights without a head
            return {"features": features}
        return self.task_head.serve(self._last_layer(features)) | {"features": features}

    def report_served(self, served: dict[str, tf.Tensor], *inputs: tf.Tensor) -> None:
        if not self.settings.num_labels:
            return
        head, labels = self.task_head, inputs[1]
        logits = served["logits"] if "logits" in served else head.targets(served["values"])
        head.loss(logits, head.targets(labels), labels)

    def metrics(self) -> list[Inferencer]:
        wanted = self.settings.class_figures
        is_few = self.settings.num_labels <= _MOST_SCORED_CLASSES
        return [*self.task_head.metrics(is_few if wanted is None else wanted)]

    def uninformative_metrics(self) -> tuple[str, ...]:
        return ("top5_error",) if self.settings.num_labels <= 5 else ()

    def predictions(self) -> Metric:
        return self.task_head.predictions()

    @classmethod
    def with_context(cls, config: Config, context: Context) -> Self:
        model = super().with_context(config, context)
        multiple, shape = backbone_of(config.model).side_multiple, config.model.image_shape or ()
        if any(side % multiple for side in shape[:2]):
            raise InputError(
                f"model.image_shape is {list(shape)}, but the backbone takes whole patches. Make "
                f"height and width multiples of {multiple}."
            )
        if model.best_metric == SingleLabel.best_metric != model.task_head.best_metric:
            for name in ("best_metric", "best_mode"):  # unless a subclass has chosen its own
                setattr(model, name, getattr(model.task_head, name))
        return model

    @classmethod
    def recipe(cls, facts: Facts, train: Subset) -> Tree:
        recipe = classification_recipe(facts)
        if "depth" in recipe.get("model", {}):
            suggest_weights()
        return recipe

    def advice(self, score: float) -> str | None:
        train, val = self.data.train, self.data.val
        if self.best_metric != "top1_error" or train is None or val is None:
            return None
        assert train.labels is not None
        commonest = np.bincount(train.labels).argmax()
        error = np.mean(val.labels != commonest)
        if not score or score < error - 1e-6:
            return None
        return (
            f"That is no better than always answering {self.class_names[commonest]}, whose error "
            f"is {error:.3g}. Look at the labels with check-data --sheet sheet.png. Then start a "
            "new run with more data, a lower model.learning_rate, or weights from list --weights."
        )

    @classmethod
    def default_side_for(cls, settings: Any) -> int:
        return 32 if settings.backbone == "resnet" and settings.for_small_images else 224

    @classmethod
    def _input_shape(cls, config: Config, images: ImageInfo) -> tuple[int, ...]:
        *size, channels = super()._input_shape(config, images)
        multiple = 1 if config.model.image_shape else backbone_of(config.model).side_multiple
        return (*(side + -side % multiple for side in size), channels)

    @classmethod
    def fill_config(cls, config: Config, info: DatasetInfo) -> Config:
        config = super().fill_config(config, info)
        if info.purpose is Purpose.TRAIN:
            _check_recipes(config)
        if info.is_fake:
            return config
        if config.dataset.task == "regression":
            config = _with_target_scale(config, info)
        crop, settings = _centre_crop(config), config.model
        name = settings.backbone
        if name == "resnet":
            name = f"{settings.mode}-{settings.depth}"
        target = f"a short side of {int(min(crop.shape[:2]) / crop.share)}"
        log.info(
            "network: %s; evaluated at %dx%d after a %s resize %s",
            name,
            crop.shape[0],
            crop.shape[1],
            crop.interpolation,
            "of both sides" if crop.resize == "stretch" else f"to {target}",
        )
        return with_defaults(config, "model", crop_share=crop.share)

    def crop(self) -> CentreCrop:
        return _centre_crop(self.config)

    def training_crop_kind(self) -> str:
        return _cropping(self.config)

    def check_batch(self, batch_size: int, microbatch_size: int) -> None:
        for key in ("mixup", "cutmix"):
            if getattr(self.settings, key) and microbatch_size % 2:
                raise InputError(
                    f"model.{key} mixes pairs, but trainer.batch_size {batch_size} leaves "
                    f"{microbatch_size} to a tower."
                )

    @classmethod
    def convert_weights(cls, pretrained: Pretrained) -> Pretrained:
        """Convert a backbone's weights or a resnet run's, and add the recipe to fine-tune them."""
        if pretrained.experiment == "resnet":
            pretrained = dataclasses.replace(pretrained, experiment="classifier")
        converted = convert_backbone_weights(pretrained)
        if converted.experiment:
            return converted
        rates = backbone_rates(converted.config["model"].get("backbone", "resnet"))
        recipe = {"model": rates} | MILD_CROPS
        return dataclasses.replace(converted, recipe=recipe)

    @functools.cached_property
    def task_head(self) -> Head:
        dataset, count = self.config.dataset, self.settings.num_labels or 0
        names = english_names(
            self.class_names if len(self.class_names) == count else numbered(count)
        )
        if dataset.task == "regression":
            mean, std = dataset.target_mean or (0,), dataset.target_std or (1,)
            settings = self.settings
            return Regression(names, mean, std, settings.regression_loss, settings.huber_delta)
        return MultiLabel(names) if dataset.task == "multi-label" else SingleLabel(names)

    @functools.cached_property
    def _class_weights(self) -> Sequence[float]:
        def count() -> Array:
            labels = self.data.splits[0].labels
            assert labels is not None
            counts = np.bincount(labels, minlength=self.settings.num_labels)
            return counts > 0 if self.config.dataset.balanced_sampling else counts

        return class_weights(self.settings.class_weights, count)


def _with_target_scale(config: Any, info: DatasetInfo) -> Config:
    if config.model.label_smoothing:
        raise InputError("model.label_smoothing has no meaning for regression. Set it to 0.")
    if info.splits.train is not None and info.splits.train.labels is not None:
        targets = info.splits.train.labels.astype(np.float64)
        # Six digits are the same on every machine, whatever order it sums in.
        mean, std = (
            [float(f"{x:.6g}") for x in each] for each in (targets.mean(0), targets.std(0))
        )
        config = with_defaults(
            config, "dataset", target_mean=tuple(mean), target_std=tuple(x or 1.0 for x in std)
        )
    for key in ("target_mean", "target_std"):
        if len(getattr(config.dataset, key) or ()) != config.model.num_labels:
            raise InputError(
                f"dataset.{key} should have a value for each of the {config.model.num_labels} "
                "targets. Leave it out to have it measured in training."
            )
    return config


def _check_recipes(config: Config) -> None:
    check_class_weights(config.model)
    if config.model.regression_loss != "mse" and config.dataset.task != "regression":
        raise InputError("model.regression_loss needs dataset.task regression. Remove it.")
    if config.model.huber_delta != 1 and config.model.regression_loss != "huber":
        raise InputError("model.huber_delta needs model.regression_loss huber. Remove it.")
    mixes = config.model.mixup or config.model.cutmix
    if not mixes and (config.model.mix_off_epochs or config.model.mix_probability < 1):
        raise InputError(
            "model.mix_off_epochs and model.mix_probability need model.mixup or model.cutmix."
        )
    by_class = {
        "model.class_weights": config.model.class_weights,
        "dataset.balanced_sampling": config.dataset.balanced_sampling,
    }
    for key, is_set in by_class.items():
        if is_set and config.dataset.task not in (None, "single-label"):
            raise InputError(
                f"{key} needs one class an image, but the data is {config.dataset.task}. Remove it."
            )


def _cropping(config: Config) -> str:
    settings = config.model
    if config.dataset.augmentation != "auto":
        return config.dataset.augmentation
    if settings.backbone == "resnet":
        is_small = settings.for_small_images
    else:
        is_small = max(settings.image_shape[:2]) <= _LARGEST_SHIFTED_SIDE
    return "shift" if is_small else "resized-crop"


def _centre_crop(config: Config) -> CentreCrop:
    settings = config.model
    fraction = settings.crop_share or (
        RESIZED_CROP_SHARE if _cropping(config) == "resized-crop" else 1.0
    )
    return CentreCrop(settings.image_shape, fraction, settings.interpolation, settings.resize)
