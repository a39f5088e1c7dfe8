"""A perceptual loss (Johnson et al. 2016), from the feature maps of a frozen backbone."""

import tensorflow as tf

from launcher.models.backbones.registry import backbone_of
from launcher.models.backbones.settings import normalise
from launcher.models.base.context import Frozen
from launcher.models.layers.linear import to_float

_LARGEST_STRIDE = 16
_LEAST_CELLS = 4  # along the shorter side of a feature map


def perceptual_distance(backbone: Frozen, target: tf.Tensor, made: tf.Tensor) -> tf.Tensor:
    """Return each example's distance, for float images of 0 to 1, which are not resized.

    It is the squared distance of feature vectors of length 1, averaged over positions and then
    over the maps. LPIPS also weighs each channel, by weights that were fitted to people's choices.
    """
    settings = backbone.model.settings
    network, (_, height, width, channels) = backbone_of(settings), target.shape
    limit = min(min(height, width) // _LEAST_CELLS, _LARGEST_STRIDE)
    count = max(sum(stride <= limit for stride in network.strides), 1)
    below, right = (-side % network.side_multiple for side in (height, width))

    def unit_features(images: tf.Tensor) -> list[tf.Tensor]:
        pixels = tf.tile(255 * images, [1, 1, 1, settings.image_shape[2] // channels])
        x = tf.pad(normalise(pixels, settings), [[0, 0], [0, below], [0, right], [0, 0]])
        return [
            tf.nn.l2_normalize(to_float(found), 3, 1e-6) for found in network.features(x, count)
        ]

    def distance(target: tf.Tensor, made: tf.Tensor) -> tf.Tensor:
        pairs = zip(unit_features(target), unit_features(made))
        each = [tf.reduce_mean(tf.reduce_sum(tf.square(a - b), 3), [1, 2]) for a, b in pairs]
        return tf.add_n(each) / count

    return backbone.apply(distance, target, made)
