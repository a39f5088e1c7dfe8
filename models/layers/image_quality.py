"""How close a reconstruction is to its image. Both are float32 NHWC, of 0 to 1."""

import math

import tensorflow as tf

_LEAST_MSE = 1e-10  # so that a perfect image scores 100 dB, and the mean stays finite
_WINDOW = 7
_C1, _C2 = 0.01**2, 0.03**2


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
