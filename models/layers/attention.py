"""Multi-head attention (Vaswani et al. 2017) and LayerNorm, for every transformer here."""

import tensorflow as tf

from launcher.models.layers.linear import dense, side_of, to_float
from launcher.models.layers.variables import Initializer, filled_variable, scope


def attention(
    asking: tf.Tensor,
    keyed: tf.Tensor,
    seen: tf.Tensor,
    heads: int,
    bias: tf.Tensor | None = None,
    initializer: Initializer = "xavier",
) -> tf.Tensor:
    """Apply attention, with the variables query/, key/, value/ and projection/.

    Args:
        asking: The tokens that give the queries, as [batch, tokens, width].
        keyed: Those that give the keys.
        seen: As many others, which give the values.
        heads: The number of heads, which divides the width.
        bias: Added to the scores of [batch, heads, queries, keys].
        initializer: That of the four matrices.

    Returns:
        [batch x tokens, width]: a row for each token of `asking`.
    """
    width = asking.shape[-1]

    def by_head(name: str, tokens: tf.Tensor) -> tf.Tensor:
        projected = dense(name, tf.reshape(tokens, [-1, width]), width, initializer)
        split = tf.reshape(projected, [-1, side_of(tokens, 1), heads, width // heads])
        return tf.transpose(split, [0, 2, 1, 3])

    queries, keys, values = by_head("query", asking), by_head("key", keyed), by_head("value", seen)
    scores = to_float(tf.matmul(queries * (width // heads) ** -0.5, keys, transpose_b=True))
    shares = tf.nn.softmax(scores if bias is None else scores + bias)
    mixed = tf.transpose(tf.matmul(tf.cast(shares, values.dtype), values), [0, 2, 1, 3])
    return dense("projection", tf.reshape(mixed, [-1, width]), width, initializer)


def layer_norm(name: str, x: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Normalise the last axis, with the variables NAME/gamma and NAME/beta."""
    with scope(name):
        gamma = filled_variable("gamma", x.shape[-1:], 1)
        beta = filled_variable("beta", x.shape[-1:])
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + epsilon) * gamma + beta
