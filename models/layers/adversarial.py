"""A patch discriminator with a hinge loss, as in Esser et al. 2021 ("Taming Transformers")."""

from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.models.base.tower import current_tower
from launcher.models.layers.linear import conv, to_float

DISCRIMINATOR = "^discriminator/"

_LARGEST_WEIGHT = 1e4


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
