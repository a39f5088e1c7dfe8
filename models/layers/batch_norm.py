"""BatchNorm (Ioffe and Szegedy 2015), with tensorpack's variable names.

All towers update its statistics.
"""

import operator
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.core.variables import BATCH_MOMENTS, BATCH_NORMS, plain_name
from launcher.models.base.predictor import precomputed
from launcher.models.base.tower import Assignments, current_tower
from launcher.models.layers.linear import Padding, convolve, to_float
from launcher.models.layers.quantization import quantize_kernel
from launcher.models.layers.variables import Initializer, filled_variable, random_variable, scope

EPSILON, MOMENTUM = 1e-5, 0.9


def batch_norm(x: tf.Tensor, first_scale: float = 1.0, epsilon: float = EPSILON) -> tf.Tensor:
    """Normalise NHWC `x`, with variables in the scope bn whose gamma starts at `first_scale`."""
    with scope("bn"):
        variables = _variables(x.shape[-1], first_scale)
        if _uses_batch():
            return _normalise_by_batch(x, variables, epsilon)
        scale, shift = _affine(variables, epsilon)
        return x * tf.cast(scale, x.dtype) + tf.cast(shift, x.dtype)


def conv_bn(
    name: str,
    x: tf.Tensor,
    channels: int,
    size: int,
    stride: int = 1,
    padding: Padding = "same",
    initializer: Initializer = "he",
    groups: int = 1,
    first_scale: float = 1.0,
    quantized: bool = False,
    dilation: int = 1,
) -> tf.Tensor:
    """Apply a convolution and its BatchNorm.

    With fixed statistics, that is one convolution and a bias. If `quantized`, training rounds
    the kernel as an int8 export will.
    """
    with scope(name):
        kernel = random_variable("W", [size, size, x.shape[-1] // groups, channels], initializer)
        if quantized:
            kernel = quantize_kernel(kernel)
        with scope("bn"):
            variables = _variables(channels, first_scale)
            if _uses_batch():
                return _normalise_by_batch(
                    convolve(x, kernel, stride, padding, dilation), variables, EPSILON
                )
        scale, shift = _affine(variables, EPSILON)
        folded = convolve(x, precomputed(operator.mul, kernel, scale), stride, padding, dilation)
        return tf.nn.bias_add(folded, tf.cast(shift, folded.dtype))


def _variables(channels: int, first_scale: float) -> list[tf.Variable]:
    return [
        filled_variable("gamma", [channels], first_scale),
        filled_variable("beta", [channels]),
        filled_variable("mean/EMA", [channels], trainable=False),
        filled_variable("variance/EMA", [channels], 1.0, trainable=False),
    ]


def _uses_batch() -> bool:
    """Return whether to use the batch's statistics. A frozen BatchNorm uses its stored ones."""
    tower, name = current_tower(), plain_name(tfv1.get_variable_scope().name)
    tfv1.add_to_collection(BATCH_NORMS, name)
    return tower.training and not any(
        tower.is_frozen(f"{name}/{part}") for part in ("gamma", "mean/EMA", "variance/EMA")
    )


def _affine(variables: list[tf.Variable], epsilon: float) -> tuple[tf.Tensor, tf.Tensor]:
    gamma, beta, mean, variance = variables
    scale = precomputed(
        lambda gamma, variance: gamma * (variance + epsilon) ** -0.5, gamma, variance
    )
    return scale, precomputed(lambda beta, mean, scale: beta - mean * scale, beta, mean, scale)


def _normalise_by_batch(x: tf.Tensor, variables: list[tf.Variable], epsilon: float) -> tf.Tensor:
    gamma, beta, moving_mean, moving_variance = variables
    tower = current_tower()
    count = x.shape[:3].num_elements() or to_float(tf.reduce_prod(tf.shape(x)[:3]))
    if tower.sync_batch_norm and tower.count > 1:
        means, variances = tf.unstack(
            tower.all_gather(tf.stack(tf.nn.moments(to_float(x), [0, 1, 2]))[None]), axis=1
        )
        mean = tf.reduce_mean(means, axis=0)
        variance = tf.reduce_mean(variances + tf.square(means - mean), axis=0)
        y = tf.cast(
            (to_float(x) - mean) * (gamma * tf.math.rsqrt(variance + epsilon)) + beta, x.dtype
        )
        count *= tower.count
        unbiased = variance * _bessel(count)
    else:
        y, mean, unbiased = tfv1.nn.fused_batch_norm(x, gamma, beta, epsilon=epsilon)
    if tower.example_ids is not None:  # for precise BatchNorm
        moments = tf.stack([mean, unbiased / _bessel(count)])
        tfv1.add_to_collection(BATCH_MOMENTS, (tfv1.get_variable_scope().name, moments))

    def assignments(means: tf.Tensor, variances: tf.Tensor) -> Assignments:
        rate = (1 - MOMENTUM) / tower.num_microbatches
        pairs = ((moving_mean, means), (moving_variance, variances))
        return [(moving, MOMENTUM * moving + rate * total) for moving, total in pairs]

    tower.after_step([mean, unbiased], assignments)
    return y


def _bessel(count: Any) -> Any:
    return count / (max(count - 1, 1) if isinstance(count, int) else tf.maximum(count - 1, 1))
