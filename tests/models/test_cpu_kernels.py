"""The faster forms of a layer give what TensorFlow's plain one does, forwards and backwards."""

import numpy as np
import pytest
import tensorflow as tf

from launcher.models.layers.cpu_convolutions import padded, winograd_conv


def assert_same_with_gradients(ours, plain, *shapes):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        rng = np.random.default_rng(0)
        inputs = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
        outputs = [function(*inputs) for function in (ours, plain)]
        weights = rng.normal(size=outputs[1].shape).astype(np.float32)
        for got, wanted in zip(
            *session.run([[y, *tf.gradients(y * weights, inputs)] for y in outputs])
        ):
            np.testing.assert_allclose(got, wanted, atol=3e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("size", [(4, 4), (7, 7), (5, 13), (14, 14), (17, 10)])
def test_winograds_convolution_is_the_plain_one(size):
    assert_same_with_gradients(
        lambda x, kernel: winograd_conv(x, kernel, 1),
        lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"),
        (3, *size, 5),
        (3, 3, 5, 6),
    )


@pytest.mark.parametrize(("size", "stride"), [((1, 1), 1), ((2, 5), 1), ((2, 2), 2), ((1, 6), 2)])
def test_padding_first_gives_the_same_convolution(size, stride):
    rng = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x, kernel = (
            tf.constant(rng.normal(size=s), tf.float32) for s in ((2, *size, 4), (3, 3, 4, 5))
        )
        ours = tf.nn.conv2d(padded(x, kernel, stride), kernel, stride, "VALID")
        ours, plain = session.run([ours, tf.nn.conv2d(x, kernel, stride, "SAME")])
    np.testing.assert_allclose(ours, plain, atol=1e-5)
