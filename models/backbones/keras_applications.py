"""The convolutional networks of keras.applications, as backbones in a `KerasModel`.

Their preprocessing is left to model.pixel_mean and model.pixel_std, and their last layer to the
experiment. keras_surgery.py makes them follow the `trainer` section.
"""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import tensorflow as tf

from launcher.models.backbones.settings import Block
from launcher.models.base.tower import current_tower
from launcher.models.layers.keras_model import KerasModel
from launcher.models.layers.linear import Padding, to_float

if TYPE_CHECKING:
    from launcher.models.backbones.keras_surgery import Layout
    from launcher.models.layers.keras_build import Built

SCOPE = "backbone"

_LEAST_SIDE = 32  # that Keras builds these for; they run on smaller images too
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALVES = (0.5,) * 3, (0.5,) * 3
_BY_128 = (128 / 255,) * 3, (128 / 255,) * 3


class Application(NamedTuple):
    """One model of keras.applications, and how its published weights take pixels."""

    function: str
    depthwise_weights: int  # how many it has, which tells its files from the others'
    pixels: tuple[tuple[float, ...], tuple[float, ...]]  # mean and standard deviation
    side: int = 224
    alpha: float | None = None  # MobileNet's width multiplier


APPLICATIONS = {
    "mobilenet_v2": Application("MobileNetV2", 64_224, _HALVES),
    "mobilenet_v2_0.35": Application("MobileNetV2", 23_472, _HALVES, alpha=0.35),
    "mobilenet_v2_0.5": Application("MobileNetV2", 32_544, _HALVES, alpha=0.5),
    "mobilenet_v2_0.75": Application("MobileNetV2", 49_032, _HALVES, alpha=0.75),
    "mobilenet_v2_1.3": Application("MobileNetV2", 83_304, _HALVES, alpha=1.3),
    "mobilenet_v2_1.4": Application("MobileNetV2", 90_288, _HALVES, alpha=1.4),
    "mobilenet_v3_small": Application("MobileNetV3Small", 58_584, _HALVES),
    "mobilenet_v3_small_0.75": Application("MobileNetV3Small", 46_584, _HALVES, alpha=0.75),
    "mobilenet_v3_large": Application("MobileNetV3Large", 91_608, _HALVES),
    "mobilenet_v3_large_0.75": Application("MobileNetV3Large", 71_136, _HALVES, alpha=0.75),
    "efficientnet_b0": Application("EfficientNetB0", 182_016, _IMAGENET),
    "efficientnet_b1": Application("EfficientNetB1", 256_656, _IMAGENET, 240),
    "efficientnet_b2": Application("EfficientNetB2", 278_976, _IMAGENET, 260),
    "efficientnet_b3": Application("EfficientNetB3", 371_520, _IMAGENET, 300),
    "efficientnet_b4": Application("EfficientNetB4", 555_672, _IMAGENET, 380),
    "efficientnet_b5": Application("EfficientNetB5", 740_640, _IMAGENET, 456),
    "efficientnet_b6": Application("EfficientNetB6", 990_312, _IMAGENET, 528),
    "efficientnet_b7": Application("EfficientNetB7", 1_355_616, _IMAGENET, 600),
    "efficientnet_v2_b0": Application("EfficientNetV2B0", 116_640, _IMAGENET),
    "efficientnet_v2_b1": Application("EfficientNetV2B1", 136_512, _IMAGENET, 240),
    "efficientnet_v2_b2": Application("EfficientNetV2B2", 158_832, _IMAGENET, 260),
    "efficientnet_v2_b3": Application("EfficientNetV2B3", 213_408, _IMAGENET, 300),
    "efficientnet_v2_s": Application("EfficientNetV2S", 303_552, _BY_128, 384),
    "efficientnet_v2_m": Application("EfficientNetV2M", 585_216, _BY_128, 480),
    "efficientnet_v2_l": Application("EfficientNetV2L", 1_031_616, _BY_128, 480),
    "convnext_tiny": Application("ConvNeXtTiny", 324_576, _IMAGENET),
    "convnext_small": Application("ConvNeXtSmall", 663_264, _IMAGENET),
    "convnext_base": Application("ConvNeXtBase", 884_352, _IMAGENET),
    "convnext_large": Application("ConvNeXtLarge", 1_326_528, _IMAGENET),
    "convnext_xlarge": Application("ConvNeXtXLarge", 1_768_704, _IMAGENET),
}


def keras_application(name: str, shape: tuple[int | None, ...], **options: Any) -> Any:
    """Make Keras's own model, with random weights, on an eager thread."""
    import keras

    application = APPLICATIONS[name]
    if application.alpha:
        options["alpha"] = application.alpha
    function = getattr(keras.applications, application.function)
    return function(weights=None, input_shape=shape, classifier_activation=None, **options)


def built_application(name: str, side: int, channels: int = 3, **options: Any) -> "Built":
    """Return `keras_application` for square images, with the names of its variables."""
    from launcher.models.layers.keras_build import build_eagerly

    build = functools.partial(keras_application, name, (side, side, channels), **options)
    return build_eagerly(build, SCOPE, 0, tf.float32)


class Variant(NamedTuple):
    """The keys of `model` by which a network departs from Keras's."""

    stochastic_depth: float
    padding: Padding
    batch_norm_epsilon: float | None


class KerasBackbone:
    """A `Backbone` whose feature maps are the last of each stride. Its variables are backbone/."""

    side_multiple = 1
    pretrained_on_colour: ClassVar[bool] = True

    def __init__(self, settings: Any) -> None:
        self._name = settings.backbone
        self._variant = Variant(*(getattr(settings, key) for key in Variant._fields))
        self._has_top = getattr(settings, "pre_logits", True)

    @property
    def _layout(self) -> "Layout":
        return _layout(self._name)

    @property
    def strides(self) -> list[int]:
        return list(self._layout.outputs)

    @property
    def channels(self) -> list[int]:
        return self._layout.channels

    @property
    def blocks(self) -> list[Block]:
        return [
            Block(tuple(f"{SCOPE}/{name}/" for name in names), stride)
            for names, stride in self._layout.blocks
        ]

    @property
    def receptive_field(self) -> int:
        return self._layout.receptive_field

    @property
    def sees_whole_image(self) -> bool:
        return self._layout.pools_inside

    def features(self, x: tf.Tensor, count: int | None = None) -> list[tf.Tensor]:
        """Return the feature maps of images whose sides are multiples of the last stride."""
        shape, strides = (None, None, x.shape[3]), tuple(self.strides[:count])
        maps = _network(self._name, shape, strides, self._variant, True)(x)
        return [tf.cast(found, current_tower().dtype) for found in tf.nest.flatten(maps)]

    def pooled(self, x: tf.Tensor) -> tf.Tensor:
        """Return what Keras's last layer takes."""
        network = _network(self._name, tuple(x.shape[1:]), (), self._variant, self._has_top)
        pooled = to_float(tf.nest.flatten(network(x))[0])
        return tf.reshape(pooled, [-1, pooled.shape[-1]])


@functools.cache
def _layout(name: str) -> "Layout":
    from launcher.models.backbones.keras_surgery import PROBE_SIDE, layout_of

    return layout_of(built_application(name, PROBE_SIDE, classes=2).model)


@functools.lru_cache(maxsize=2)  # All towers and graphs share one, since it is slow to make.
def _network(
    name: str,
    shape: tuple[int | None, ...],
    strides: tuple[int, ...],
    variant: Variant,
    has_top: bool,
) -> KerasModel:
    """Return the model with the feature maps of `strides` or, if there are none, pooled."""
    from launcher.models.backbones.keras_surgery import PROBE_SIDE, adapted

    layout = _layout(name)
    places = [layout.outputs[stride] for stride in strides] or [layout.pooled[has_top]]

    # Keras pads by the parity of each map's side, so its results need the true size where it can.
    size = shape[:2] if min(side or 0 for side in shape[:2]) >= _LEAST_SIDE else (PROBE_SIDE,) * 2

    def build() -> Any:
        return adapted(keras_application(name, (*size, shape[2]), classes=2), places, variant)

    return KerasModel(build, SCOPE)
