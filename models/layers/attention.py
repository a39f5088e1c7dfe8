"""Multi-head attention, LayerNorm and the block (Vaswani et al. 2017) of every transformer here."""

import contextlib
import dataclasses
from collections.abc import Callable

import tensorflow as tf

from launcher.models.base.tower import current_tower
from launcher.models.layers.cpu_kernels import fused
from launcher.models.layers.linear import dense, side_of, to_float
from launcher.models.layers.regularization import drop_path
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
    return fused(standardised, x, epsilon, gamma, beta)


def standardised(x: tf.Tensor, epsilon: float, scale: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    """Give the last axis a mean of 0 and a variance of 1, and then scale and shift it."""
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + epsilon) * scale + shift


def gelu(x: tf.Tensor) -> tf.Tensor:
    """Apply the exact GELU. Outside training it is the op that oneDNN and exports know."""
    return fused(_gelu, x) if current_tower().training else tf.nn.gelu(x)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return x * (0.5 + 0.5 * tf.math.erf(x * 0.5**0.5))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerBlock:
    """Self-attention and an MLP, each a residual branch that begins with a normalisation.

    Attributes:
        heads: Attention heads.
        mlp_width: The MLP's hidden units.
        norm: Takes a branch's suffix and the tokens, and normalises them.
        gate: Takes a branch's suffix and its output, and scales that.
        bias: Makes what is added to the scores of attention.
        activation: That of the MLP.
        initializer: That of all matrices.
        drop: The probability that training skips a branch for an example.
        places: The variable scope of each branch, and the suffix of its names.
        only_first: Whether to compute and return the first token alone.
    """

    heads: int
    mlp_width: int
    norm: Callable[[str, tf.Tensor], tf.Tensor]
    gate: Callable[[str, tf.Tensor], tf.Tensor] = lambda _, y: y
    bias: Callable[[], tf.Tensor | None] = lambda: None
    activation: Callable[[tf.Tensor], tf.Tensor] = gelu
    initializer: Initializer = "xavier"
    drop: float = 0.0
    places: tuple[tuple[str, str], tuple[str, str]] = (("", "1"), ("", "2"))
    only_first: bool = False

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        """Take and return float32 [batch, tokens, width]."""
        for (name, suffix), branch in zip(self.places, (self._attention, self._mlp)):
            with scope(name) if name else contextlib.nullcontext():
                rows = to_float(branch(self.norm(suffix, x)))
                x = x[:, :1] if self.only_first else x
                y = tf.reshape(rows, [side_of(x, 0), side_of(x, 1), x.shape[2]])
                x += drop_path(f"branch{suffix}", self.gate(suffix, y), self.drop)
        return x

    def _attention(self, tokens: tf.Tensor) -> tf.Tensor:
        asking = tokens[:, :1] if self.only_first else tokens
        return attention(asking, tokens, tokens, self.heads, self.bias(), self.initializer)

    def _mlp(self, tokens: tf.Tensor) -> tf.Tensor:
        width = tokens.shape[2]
        hidden = dense("fc1", tf.reshape(tokens, [-1, width]), self.mlp_width, self.initializer)
        return dense("fc2", self.activation(hidden), width, self.initializer)
