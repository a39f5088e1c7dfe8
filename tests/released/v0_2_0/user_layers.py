"""A file of the user's project that `user_models.py` imports."""

import tensorflow as tf
import tensorpack


def hidden_layer(features, width):
    return tf.tanh(tensorpack.FullyConnected("hidden", features, width))
