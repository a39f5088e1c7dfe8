"""The faster forms of a layer give what TensorFlow's plain one does, forwards and backwards."""

import collections
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from launcher.assembly.request import Request
from launcher.compat import onednn
from launcher.distributed.devices import Devices
from launcher.models.base.context import Frozen
from launcher.models.base.predictor import Predictor, constant_weights
from launcher.models.base.tower import Tower
from launcher.models.layers import cpu_kernels
from launcher.models.layers.attention import gelu, standardised
from launcher.models.layers.linear import conv, conv_transpose, convolve, dense
from tests.harness.bare import bare_step
from tests.support import sets, stats, tiny_config, variables, write_config

PRODUCTS = "BatchMatMulV2"  # Only Winograd's method has this op.


@pytest.fixture(autouse=True)
def limits_of_avx2(monkeypatch):
    monkeypatch.setattr(onednn, "has_avx512", lambda: False)


def assert_same_with_gradients(ours, plain, *shapes, tolerance=1e-5):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session, Tower(training=True).active():
        rng = np.random.default_rng(0)
        inputs = [tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes]
        outputs = [function(*inputs) for function in (ours, plain)]
        assert outputs[0].shape == outputs[1].shape
        weights = rng.normal(size=outputs[1].shape).astype(np.float32)
        found = session.run([[y, *tf.gradients(y * weights, inputs)] for y in outputs])
    for got, wanted in zip(*found):
        assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)
        np.testing.assert_allclose(got, wanted, atol=3 * tolerance * np.abs(wanted).max())
    return found[0][0], found[1][0]


def plain_conv(stride):
    return lambda x, kernel: tf.nn.conv2d(x, kernel, stride, "SAME")


def plain_transposed(x, kernel):
    batch, height, width, _ = x.shape
    return tf.nn.conv2d_transpose(x, kernel, [batch, 2 * height, 2 * width, kernel.shape[2]], 2)


@pytest.mark.parametrize(
    ("size", "tile"),
    [
        ((4, 4), 4),
        ((6, 8), 2),
        ((5, 13), 4),
        ((7, 7), 7),
        ((14, 14), 5),
        ((17, 10), 4),
        ((8, 16), 4),
    ],
)
def test_winograds_convolution_is_the_plain_one(size, tile):
    ours, tolerance = (
        functools.partial(cpu_kernels.winograd_conv, tile=tile),
        1e-4 if tile == 7 else 1e-5,
    )
    shapes = (3, *size, 5), (3, 3, 5, 6)
    assert_same_with_gradients(ours, plain_conv(1), *shapes, tolerance=tolerance)


def test_patches_give_the_transposed_convolution():
    ours = cpu_kernels.faster_conv_transpose
    assert_same_with_gradients(ours, plain_transposed, (2, 3, 5, 6), (4, 4, 3, 6))


@pytest.mark.parametrize(("size", "stride"), [((1, 1), 1), ((2, 5), 1), ((2, 2), 2), ((1, 6), 2)])
def test_padding_first_gives_the_same_convolution(size, stride, monkeypatch):
    monkeypatch.setattr(onednn, "single_images_are_slow", lambda: True)
    ours = functools.partial(cpu_kernels.faster_conv, stride=stride, is_same=True)
    outputs = assert_same_with_gradients(ours, plain_conv(stride), (2, *size, 4), (3, 3, 4, 5))
    np.testing.assert_allclose(*outputs, atol=1e-5)


def test_a_bias_that_is_added_apart_gives_the_same_dense_layer():
    shapes = (3, 256), (256, 300), (300,)
    assert_same_with_gradients(cpu_kernels.faster_dense, lambda x, w, b: x @ w + b, *shapes)


def test_a_gradient_penalty_reaches_through_winograds_convolution():
    def slope(function):
        return lambda x, kernel: tf.gradients(tf.square(function(x, kernel)), x)[0]

    assert_same_with_gradients(
        slope(convolve), slope(plain_conv(1)), (2, 16, 16, 64), (3, 3, 64, 32)
    )


@pytest.mark.parametrize(
    ("device", "is_on", "is_plain"),
    [("CPU", True, False), ("CPU", False, True), ("GPU", True, True)],
)
def test_a_gpu_and_the_key_each_leave_tensorflows_own_ops(device, is_on, is_plain):
    tower = Tower(training=True, fast_cpu_kernels=is_on)
    with tf.Graph().as_default() as graph, tf.device(f"/device:{device}:0"), tower.active():
        x = conv("wide", tf.zeros([32, 14, 14, 64]), 64, 3)
        x = conv_transpose("up", conv("down", x, 64, 4, stride=2), 64)
        dense("large", tf.reshape(conv_transpose("pixels", x, 1), [32, -1]), 256)
    kinds = collections.Counter(op.type for op in graph.get_operations())
    found = [kinds[kind] for kind in ("Conv2D", "Conv2DBackpropInput", PRODUCTS, "ExpandDims")]
    assert found == ([2, 2, 0, 0] if is_plain else [1, 1, 1, 1])


@pytest.mark.parametrize("side", [7, 14])
def test_evaluation_transforms_new_weights_at_any_batch_and_an_export_keeps_the_op(side):
    rng = np.random.default_rng(0)
    first, second = (
        {"c/W": rng.normal(size=(3, 3, 64, 64)).astype("f"), "c/b": rng.normal(size=64).astype("f")}
        for _ in range(2)
    )
    kinds = set()

    def layer(x):
        y = conv("c", x, 64, 3)
        kinds.update(op.type for op in x.graph.get_operations())
        return {"y": y}

    predictor = Predictor(layer, first, Devices(), Tower())
    for weights, batch in ((first, 3), (second, 1)):
        x = rng.normal(size=(batch, side, side, 64)).astype("f")
        padded = np.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        wanted = np.tensordot(windows, weights["c/W"], [(4, 5, 3), (0, 1, 2)]) + weights["c/b"]
        predictor.load(weights)
        np.testing.assert_allclose(predictor(x)["y"], wanted, atol=2e-5 * np.abs(wanted).max())
    predictor.close()
    assert PRODUCTS in kinds

    kinds.clear()
    with tf.Graph().as_default(), constant_weights(first), Tower().active():
        layer(tf.compat.v1.placeholder(tf.float32, [None, side, side, 64]))
    assert "Conv2D" in kinds and PRODUCTS not in kinds


@pytest.mark.parametrize("is_on", [True, False])
def test_a_frozen_model_follows_the_key_and_never_takes_winograds_method(is_on):
    kinds = set()

    def layers(x):
        y = conv_transpose("up", conv("c", x, 64, 3), 1)
        kinds.update(op.type for op in x.graph.get_operations())
        return {"y": y}

    shapes = {"c/W": (3, 3, 64, 64), "c/b": (64,), "up/W": (4, 4, 1, 64), "up/b": (1,)}
    weights = SimpleNamespace(values={name: np.ones(shapes[name], "f") for name in shapes})
    config = SimpleNamespace(trainer=SimpleNamespace(seed=0))
    model = SimpleNamespace(config=config, devices=Devices(fast_cpu_kernels=is_on))
    Frozen(model, weights).predictor(layers).build([tf.TensorSpec([None, 7, 7, 64])])
    assert PRODUCTS not in kinds
    assert ("Conv2DBackpropInput" not in kinds) == is_on


@pytest.mark.slow
def test_the_key_changes_a_run_by_rounding_alone_and_a_resumed_run_says_so(cli):
    short = ["trainer.steps_per_epoch=1", "trainer.max_epochs=1", "dataset.limit_val=8"]
    command = [
        "run",
        "vqvae",
        *sets(*short, "dataset.limit_train=32", "trainer.optimizer=momentum"),
    ]
    cli(*command, "--dir", "fast")
    cli(*command, "--dir", "plain", *sets("trainer.fast_cpu_kernels=false"))
    fast, plain = (variables(run)["encoder/conv1/W"] for run in ("fast", "plain"))
    assert 0 < np.abs(fast - plain).max() < 1e-6
    assert stats("fast", "loss") == pytest.approx(stats("plain", "loss"), rel=1e-4)
    said = cli(*command, "--dir", "plain", *sets("trainer.max_epochs=2")).err
    assert "The fast_cpu_kernels changed" in said


def test_a_built_in_experiment_runs_two_ops_at_a_time_to_the_bits_of_a_custom_one(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("from launcher.models.vqvae import VQVAE\n\nclass Mine(VQVAE): ...\n")
    flags = Request(set=("trainer.num_threads=2", "trainer.batch_size=4"))
    ends = []
    for experiment in ("vqvae", f"{file}:Mine"):
        with bare_step(experiment, flags) as (step, trainer):
            for _ in range(3):
                step()
            weights = trainer.sess.run(trainer.sess.graph.get_collection("variables"))
            ends.append([value.tobytes() for value in weights])
            at_a_time = trainer.sess._config.inter_op_parallelism_threads
            assert at_a_time == (2 if experiment == "vqvae" else 1)
    assert ends[0] == ends[1]


@pytest.mark.parametrize("channels", [3, 7, 12])
@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [1, 2], [2, 1], [0, 0]]])
def test_a_narrow_strided_1x1_convolution_has_the_gradient_of_float64(channels, padding):
    pixels = np.random.default_rng(0).normal(size=(8, 16, 15, channels))
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        gradients = []
        for dtype in (tf.float32, tf.float64):  # oneDNN has no float64
            kernel = tf.ones([1, 1, channels, 16], dtype)
            y = tf.nn.conv2d(tf.constant(pixels, dtype), kernel, 2, padding)
            gradients.append(tf.identity(tf.gradients(tf.square(y), kernel)[0]))
            if dtype == tf.float32:
                onednn.avoid_narrow_strided_gradients(graph)
        assert gradients[0].op.inputs[0].op.get_attr("strides") == [1] * 4
        np.testing.assert_allclose(*session.run(gradients), rtol=1e-4, atol=1e-2)


@pytest.mark.slow
def test_a_narrow_resnet_trains_without_a_crash(spawn):
    config = tiny_config("resnet", model={"resnet_width": 4, "image_shape": [32, 32]})
    process = spawn("run", "resnet", "--config", write_config(config))
    assert process.wait(60) == 0, process.output


@pytest.mark.parametrize("shapes", [[(512, 512)], [(32, 64, 128), (32, 1, 128), (128,)]])
def test_a_compiled_gelu_or_layer_norm_equals_the_plain_one(shapes):
    def ours(x, *rest):
        y = cpu_kernels.fused(standardised, x, 1e-6, *rest) if rest else gelu(x)
        assert y.op.inputs[0].op.type == "PartitionedCall"
        return y

    def plain(x, *rest):
        if not rest:
            return tf.nn.gelu(x)
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, -1, keepdims=True), *rest[::-1], 1e-6)

    assert_same_with_gradients(ours, plain, *shapes)
