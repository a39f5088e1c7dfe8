"""How close a reconstruction is to its image. Both are float32 NHWC, of 0 to 1.

The perceptual loss is that of Johnson et al. 2016. The patch discriminator with its hinge loss is
that of Esser et al. 2021 ("Taming Transformers").
"""

import math
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.models.backbones.registry import backbone_of
from launcher.models.backbones.settings import normalise
from launcher.models.base.context import Frozen
from launcher.models.base.tower import current_tower
from launcher.models.layers.linear import conv, to_float

_LEAST_MSE = 1e-10  # so that a perfect image scores 100 dB, and the mean stays finite
_WINDOW = 7
_C1, _C2 = 0.01**2, 0.03**2

_LARGEST_STRIDE = 16
_LEAST_CELLS = 4  # along the shorter side of a feature map

DISCRIMINATOR = "^discriminator/"

_LARGEST_WEIGHT = 1e4


def mean_square(x: tf.Tensor) -> tf.Tensor:
    """Return the mean square of each example."""
    return tf.reduce_mean(tf.square(x), axis=[1, 2, 3])


def psnr(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Return the peak signal-to-noise ratio of each image, in dB."""
    return tf.math.log(tf.maximum(mean_square(x - y), _LEAST_MSE)) * (-10 / math.log(10))


def ssim(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Return each image's structural similarity (Wang et al. 2004), with scikit-image's defaults.

    Those are a uniform window of 7x7 and sample covariances. A smaller image gets the largest odd
    window that fits.
    """
    side = min(_WINDOW, *(length - 1 + length % 2 for length in x.shape[1:3]))
    # Variances are small differences of these means, so they are taken about the image's own.
    centre = tf.reduce_mean(x, [1, 2], keepdims=True)
    x, y = x - centre, y - centre
    error = x - y
    means = tf.nn.avg_pool2d(tf.concat([x, y, x * y, error * error], 3), side, 1, "VALID")
    mean_x, mean_y, product, square_error = tf.split(means, 4, axis=3)
    unbiased = side**2 / max(side**2 - 1, 1)
    agreement = 2 * unbiased * (product - mean_x * mean_y) + _C2
    structure = agreement / (agreement + unbiased * (square_error - tf.square(mean_x - mean_y)))
    mean_x, mean_y = mean_x + centre, mean_y + centre
    luminance = (2 * mean_x * mean_y + _C1) / (tf.square(mean_x) + tf.square(mean_y) + _C1)
    return tf.reduce_mean(luminance * structure, [1, 2, 3])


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


def adversarial_losses(
    real: tf.Tensor, made: tf.Tensor, fidelity: tf.Tensor, last_kernel: tf.Variable, settings: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the autoencoder's `fidelity` with its adversarial term, and the discriminator's loss.

    Args:
        real: Images of 0 to 1.
        made: Their reconstructions.
        fidelity: The scalar loss that compares the two.
        last_kernel: That of the decoder's last layer. The adversarial term is scaled so that its
            gradient there has model.adversarial_weight times the length of `fidelity`'s.
        settings: The config's `model` section.
    """
    tower = current_tower()
    has_begun = to_float(tf.cast(tower.step, tf.int64) >= settings.adversarial_start)
    of_real, of_made = (_discriminator(images, settings) for images in (real, made))
    hinge = (tf.reduce_mean(tf.nn.relu(1 - of_real)) + tf.reduce_mean(tf.nn.relu(1 + of_made))) / 2
    deception = -tf.reduce_mean(of_made)

    pulls = [tf.gradients(loss, made)[0] for loss in (fidelity, deception)]
    at_kernel = tower.all_sum(
        tf.stack([tf.gradients(made, last_kernel, pull)[0] for pull in pulls])
    )
    own, theirs = tf.unstack(tf.norm(tf.reshape(at_kernel / tower.count, [2, -1]), axis=1))
    weight = (
        has_begun * settings.adversarial_weight * tf.minimum(own / (theirs + 1e-6), _LARGEST_WEIGHT)
    )
    tower.track(adversarial_loss=deception, adaptive_weight=weight)

    # This has the sum's value and gradient, and saves a second pass back through both networks.
    linear = tf.reduce_sum(made * tf.stop_gradient(pulls[0] + weight * pulls[1]))
    value = tf.stop_gradient(fidelity + weight * deception)
    return value + (linear - tf.stop_gradient(linear)), has_begun * hinge


def _discriminator(images: tf.Tensor, settings: Any) -> tf.Tensor:
    """Return a logit for each patch. It has no BatchNorm, so that each example stands alone."""
    x, width = 2 * images - 1, settings.discriminator_hiddens
    with tfv1.variable_scope("discriminator", reuse=tfv1.AUTO_REUSE):
        for layer in range(settings.discriminator_layers):
            x = conv(f"conv{layer}", x, width << min(layer, 3), 4, stride=2, initializer="xavier")
            x = tf.nn.leaky_relu(x, 0.2)
        x = tf.nn.leaky_relu(conv("hidden", x, x.shape[3], 3, initializer="xavier"), 0.2)
        return to_float(conv("logits", x, 1, 1, initializer="xavier"))
