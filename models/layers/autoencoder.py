"""The convolutional halves of autoencoders.

`ldm` is the network of Esser et al. 2021 and Rombach et al. 2022, as in Stable Diffusion. Its
variables have diffusers' names, with / in place of each dot.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from launcher.models.layers.attention import attention
from launcher.models.layers.linear import conv, conv_transpose, to_float
from launcher.models.layers.recompute import recompute_grad
from launcher.models.layers.variables import filled_variable, scope

LDM_MULTIPLIERS = (1, 2, 4, 4, 4)  # of model.num_hiddens, from the outermost level on

_EPSILON = 1e-6  # of GroupNorm


def residual_stack(x: tf.Tensor, count: int, hiddens: int) -> tf.Tensor:
    """Apply `count` residual blocks with `hiddens` channels inside, and a ReLU."""

    def block(x: tf.Tensor) -> tf.Tensor:
        hidden = conv("conv0", tf.nn.relu(x), hiddens, 3)
        return x + conv("conv1", tf.nn.relu(hidden), x.shape[-1], 1)

    for number in range(count):
        x = recompute_grad(f"block{number}", block, x)
    return tf.nn.relu(x)


class PlainAutoencoder:
    """The network of van den Oord et al. 2017.

    Args:
        settings: The `model` section of a vqvae.
    """

    last_layer = "decoder/deconv1"

    def __init__(self, settings: Any) -> None:
        self._settings, self._halvings = settings, settings.downsample.bit_length() - 1

    def encode(self, pixels: tf.Tensor, length: int) -> tf.Tensor:
        """Return a grid of vectors of this length, for pixels of 0 to 1."""
        hiddens = self._settings.num_hiddens
        with scope("encoder"):
            x = tf.nn.relu(conv("conv0", pixels - 0.5, -(-hiddens // 2), 4, stride=2))
            for name in ("conv1", "down8", "down16")[: self._halvings - 1]:
                x = tf.nn.relu(conv(name, x, hiddens, 4, stride=2))
            return conv("to_codes", self._blocks(conv("conv2", x, hiddens, 3)), length, 1)

    def decode(self, z: tf.Tensor, channels: int) -> tf.Tensor:
        """Return float32 pixels of about 0 to 1, model.downsample of them along each vector."""
        hiddens = self._settings.num_hiddens
        layers = [("deconv0", -(-hiddens // 2)), ("up8", hiddens), ("up16", hiddens)]
        with scope("decoder"):
            x = self._blocks(conv("conv0", z, hiddens, 3))
            for name, outputs in reversed(layers[: self._halvings - 1]):
                x = tf.nn.relu(conv_transpose(name, x, outputs))
            return to_float(conv_transpose("deconv1", x, channels)) + 0.5

    def _blocks(self, x: tf.Tensor) -> tf.Tensor:
        return residual_stack(x, self._settings.num_layers, self._settings.num_residual_hiddens)


class LDMAutoencoder:
    """Levels of residual blocks with GroupNorm, and attention on the smallest map.

    It has the arguments and the methods of `PlainAutoencoder`.
    """

    last_layer = "decoder/conv_out"

    def __init__(self, settings: Any) -> None:
        self._settings, self._size, self._widths = settings, settings.ldm, ldm_widths(settings)

    def encode(self, pixels: tf.Tensor, length: int) -> tf.Tensor:
        below, right = (-side % self._settings.downsample for side in pixels.shape[1:3])
        x = 2 * pixels - 1
        if below or right:
            x = tf.pad(x, [[0, 0], [0, below], [0, right], [0, 0]])
        with scope("encoder"):
            x = conv("conv_in", x, self._widths[0], 3)
            for level, width in enumerate(self._widths):
                with scope(f"down_blocks/{level}"):
                    x = self._blocks(x, width, range(self._settings.num_layers))
                    if level < len(self._widths) - 1:
                        x = conv("downsamplers/0/conv", x, width, 3, stride=2)
            x = self._activated("conv_norm_out", self._middle(x))
            x = conv("conv_out", x, self._size.latent_channels or length, 3)
        return conv("quant_conv", x, length, 1)

    def decode(self, z: tf.Tensor, channels: int) -> tf.Tensor:
        x = conv("post_quant_conv", z, self._size.latent_channels or z.shape[3], 1)
        with scope("decoder"):
            x = self._middle(conv("conv_in", x, self._widths[-1], 3))
            for level, width in enumerate(reversed(self._widths)):
                with scope(f"up_blocks/{level}"):
                    x = self._blocks(x, width, range(self._settings.num_layers + 1))
                    if level < len(self._widths) - 1:
                        # A resize has no deterministic gradient on GPUs.
                        doubled = tf.nn.depth_to_space(tf.concat([x] * 4, 3), 2)
                        x = conv("upsamplers/0/conv", doubled, width, 3)
            x = conv("conv_out", self._activated("conv_norm_out", x), channels, 3)
        return (to_float(x) + 1) / 2

    def _middle(self, x: tf.Tensor) -> tf.Tensor:
        width = x.shape[3]
        with scope("mid_block"):
            x = self._blocks(x, width, [0])
            if self._size.attention:
                with scope("attentions/0"):
                    normed = self._normed("group_norm", x)
                    tokens = tf.reshape(normed, [-1, x.shape[1] * x.shape[2], width])
                    rows = attention(tokens, tokens, tokens, heads=1, initializer="fan-in")
                x += tf.reshape(rows, [-1, *x.shape[1:]])
            return self._blocks(x, width, [1])

    def _blocks(self, x: tf.Tensor, width: int, numbers: Sequence[int]) -> tf.Tensor:
        for number in numbers:
            x = recompute_grad(f"resnets/{number}", functools.partial(self._block, width), x)
        return x

    def _block(self, width: int, x: tf.Tensor) -> tf.Tensor:
        hidden = conv("conv1", self._activated("norm1", x), width, 3)
        hidden = conv("conv2", self._activated("norm2", hidden), width, 3)
        return hidden + (x if x.shape[3] == width else conv("conv_shortcut", x, width, 1))

    def _activated(self, name: str, x: tf.Tensor) -> tf.Tensor:
        normed = self._normed(name, x)
        return normed * tf.sigmoid(normed)

    def _normed(self, name: str, x: tf.Tensor) -> tf.Tensor:
        """Apply GroupNorm (Wu and He 2018), in float32."""
        groups, channels = self._size.groups, x.shape[3]
        with scope(name):
            gamma, beta = (
                filled_variable("gamma", [channels], 1),
                filled_variable("beta", [channels]),
            )

        def group_mean(values: tf.Tensor) -> tf.Tensor:
            by_group = tf.reshape(tf.reduce_mean(values, [1, 2]), [-1, groups, channels // groups])
            means = tf.tile(tf.reduce_mean(by_group, 2, True), [1, 1, channels // groups])
            return tf.reshape(means, [-1, 1, 1, channels])

        x = to_float(x)
        centred = x - group_mean(x)
        return centred * (tf.math.rsqrt(group_mean(tf.square(centred)) + _EPSILON) * gamma) + beta


def ldm_widths(settings: Any) -> tuple[int, ...]:
    """Return the channels of each level of an ldm, from the outermost on."""
    multipliers = LDM_MULTIPLIERS[: settings.downsample.bit_length()]
    return settings.ldm.channels or tuple(settings.num_hiddens * each for each in multipliers)
