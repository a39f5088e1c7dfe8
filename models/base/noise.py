"""Stateless forms of TensorFlow's random ops, whose hidden state no checkpoint could hold."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from launcher.compat.tensorflow_internals import is_random, nested_random_ops, replace_uses
from launcher.core.arrays import derive_seed
from launcher.core.errors import InputError, listing
from launcher.core.variables import BATCH_NOISE
from launcher.distributed.determinism import needed_ops
from launcher.models.base.tower import Tower

# The first input of each of these is the shape of its result.
_BY_SHAPE = {
    "RandomUniform": tf.raw_ops.StatelessRandomUniform,
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormal,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormal,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformInt,
    # Keras's, which are stateless already, but draw for a whole batch
    "StatelessRandomUniformV2": tf.raw_ops.StatelessRandomUniform,
    "StatelessRandomNormalV2": tf.raw_ops.StatelessRandomNormal,
    "StatelessTruncatedNormalV2": tf.raw_ops.StatelessTruncatedNormal,
    "StatelessRandomUniformIntV2": tf.raw_ops.StatelessRandomUniformInt,
}
_OF_A_CROP = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")


def stateless(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    """Return outputs like those of a random op that depend on `seed` alone, or () if none can."""
    first, *others = op.inputs
    dtype = op.outputs[0].dtype
    match op.type:
        case kind if kind in _BY_SHAPE:
            return [_draw(op, first, seed)]
        case "RandomShuffle":
            return [tf.random.experimental.stateless_shuffle(first, seed)]
        case "Multinomial":
            return [tf.random.stateless_categorical(first, *others, seed, dtype)]
        case "RandomGamma" | "RandomPoissonV2":
            shape = tf.concat([first, tf.shape(others[0], first.dtype)], 0)
            if op.type == "RandomGamma":
                return [tf.random.stateless_gamma(shape, seed, *others, dtype=dtype)]
            return [tf.random.stateless_poisson(shape, seed, *others, dtype=dtype)]
        case "SampleDistortedBoundingBoxV2":
            options = {name: op.get_attr(name) for name in _OF_A_CROP}
            return tf.image.stateless_sample_distorted_bounding_box(
                first, others[0], seed, others[1], **options
            )
    return ()


def draws_by_shape(op: tf.Operation) -> bool:
    """Tell whether `op` fills a given shape with independent random numbers."""
    return op.type in _BY_SHAPE


def keyed_by_example(
    outputs: Mapping[str, tf.Tensor], tower: Tower, strict: bool
) -> dict[str, tf.Tensor]:
    """Return evaluation's `outputs`, with each example's noise made to depend on its number alone.

    With `strict`, noise that cannot be keyed so raises `InputError`: its scores would depend on
    the batch size.
    """
    outputs = {name: tf.identity(value) for name, value in outputs.items()}
    needed = needed_ops(tensor.op for tensor in outputs.values())
    of_keras, left = set(tf.compat.v1.get_collection(BATCH_NOISE)), []
    for op in sorted(needed, key=lambda op: op.name):
        name = op.name.partition("/")[2]
        if not (is_random(op.type) or op in of_keras):
            left += nested_random_ops(op)
        elif draws_by_shape(op) and op.outputs[0].shape[:1].as_list() == [None]:
            with tf.device(op.device):
                replace_uses(op.outputs[0], _by_example(op, derive_seed(tower.seed, name), tower))
        else:
            left.append(name)
    if left and strict:
        raise InputError(
            "These ops draw random numbers in evaluation that belong to no single example, so the "
            "scores would depend on the batch size. Use current_tower().noise, build them only "
            f"if self.training, or accept that with trainer.deterministic=false:{listing(left)}"
        )
    return outputs


def _by_example(op: tf.Operation, seed: int, tower: Tower) -> tf.Tensor:
    """Draw the rows of `op`'s result in equal parts, one for each example."""
    shape, (output,) = tf.cast(op.inputs[0], tf.int32), op.outputs
    own = tf.concat([[-(-shape[0] // tf.size(tower.example_ids))], shape[1:]], 0)
    parts = tf.map_fn(
        lambda example: _draw(op, own, tf.stack([tf.constant(seed, tf.int64), example])),
        tower.example_ids,
        fn_output_signature=output.dtype,
    )
    rows = tf.reshape(parts, tf.concat([[-1], shape[1:]], 0))[: shape[0]]
    return tf.ensure_shape(rows, output.shape)


def _draw(op: tf.Operation, shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    extra = {"dtype": op.outputs[0].dtype}
    if "Int" in op.type:
        extra = dict(zip(("minval", "maxval"), op.inputs[-2:]))
    return _BY_SHAPE[op.type](shape=shape, seed=seed, **extra)
