"""Backbones describe themselves truly, and PyTorch's weights give PyTorch's results."""

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from scipy.special import expit

from launcher.assembly.request import Request
from launcher.inference.trained import open_trained
from launcher.models.backbones.registry import BACKBONES
from launcher.models.layers.encoder_decoder import EncoderDecoderSettings
from tests.support import picture


@pytest.mark.cases(slow=["keys0", "keys2", "keys3"])
@pytest.mark.parametrize(
    "keys",
    [
        {"encoder": "unet", "stem_stride": 2},
        {"encoder": "resnet", "depth": 20, "mode": "preact"},
        {"encoder": "resnet", "depth": 8, "resnet_width": 6, "stem_pool": True},
        {"encoder": "resnet", "depth": 50},
        {"encoder": "vit", "vit": {"depth": 2, "width": 12}},
        {"encoder": "mobilenet_v3_small"},
    ],
)
def test_a_backbone_builds_the_strides_channels_and_blocks_that_it_declares(keys):
    backbone = BACKBONES[keys["encoder"]](EncoderDecoderSettings(**keys))
    with tf.Graph().as_default():
        features = backbone.features(tf.zeros([1, 64, 64, 3]))
        names = [variable.op.name for variable in tf.compat.v1.global_variables()]
    owners = [sum(name.startswith(block.scopes) for block in backbone.blocks) for name in names]
    assert set(owners) == {1}
    assert [64 // feature.shape[1] for feature in features] == backbone.strides
    assert [feature.shape[3] for feature in features] == backbone.channels


@pytest.mark.parametrize(
    "keys",
    [
        {"encoder": "unet", "resnet_width": 32},
        {"encoder": "unet", "stem_pool": True},
        {"encoder": "resnet", "depth": 50, "mode": "resnext", "resnet_width": 24},
    ],
)
def test_a_resnets_size_is_refused_where_it_cannot_apply(keys):
    with pytest.raises(ValueError, match="model.resnet_width"):
        EncoderDecoderSettings(**keys)


def pytorch_state_dict(mode):
    """Return random weights of timm's resnext50_32x4d or seresnet50, with 5 classes."""
    rng, state = np.random.default_rng(0), {}

    def add(conv, norm, outputs, inputs, size):
        shape = (outputs, inputs, size, size)
        state[f"{conv}.weight"] = rng.standard_normal(shape, np.float32) / (size * inputs**0.5)
        lows = {"weight": 0.5, "bias": -0.5, "running_mean": -0.5, "running_var": 0.5}
        for part, low in lows.items():
            state[f"{norm}.{part}"] = rng.uniform(low, low + 1, outputs)

    add("conv1", "bn1", 64, 3, 7)
    inputs = 64
    for layer, blocks in enumerate((3, 4, 6, 3)):
        outputs = 256 << layer
        width, groups = (128 << layer, 32) if mode == "resnext" else (64 << layer, 1)
        for block in range(blocks):
            name = f"layer{layer + 1}.{block}"
            add(f"{name}.conv1", f"{name}.bn1", width, inputs, 1)
            add(f"{name}.conv2", f"{name}.bn2", width, width // groups, 3)
            add(f"{name}.conv3", f"{name}.bn3", outputs, width, 1)
            if block == 0:
                add(f"{name}.downsample.0", f"{name}.downsample.1", outputs, inputs, 1)
            if mode == "se":
                for fc, shape in (
                    ("fc1", (outputs // 16, outputs)),
                    ("fc2", (outputs, outputs // 16)),
                ):
                    state[f"{name}.se.{fc}.weight"] = rng.normal(0, 0.05, (*shape, 1, 1))
                    state[f"{name}.se.{fc}.bias"] = rng.normal(size=shape[0])
            inputs = outputs
    state |= {"fc.weight": rng.normal(0, 0.02, (5, 2048)), "fc.bias": rng.normal(size=5)}
    state = {name: array.astype(np.float32) for name, array in state.items()}
    return state | {"bn1.num_batches_tracked": np.array([7])}


def pytorch_forward(state, rgb):
    """Return the logits as PyTorch defines them: channels first, with even padding."""

    def windows(x, size, stride):
        padded = np.pad(x, [(0, 0), (size // 2, size // 2), (size // 2, size // 2)])
        view = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
        return view[:, ::stride, ::stride]

    def conv_bn(conv, norm, x, stride=1):
        kernel = state[f"{conv}.weight"]
        groups, patches = len(x) // kernel.shape[1], windows(x, kernel.shape[2], stride)
        pairs = zip(np.split(kernel, groups), np.split(patches, groups))
        y = np.concatenate([np.tensordot(*pair, ((1, 2, 3), (0, 3, 4))) for pair in pairs])
        scale, shift, mean, variance = (
            state[f"{norm}.{part}"][:, None, None]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        return (y - mean) / np.sqrt(variance + 1e-5) * scale + shift

    def linear(name, x):
        return state[f"{name}.weight"].reshape(-1, len(x)) @ x + state[f"{name}.bias"]

    x = ((rgb / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    x = windows(conv_bn("conv1", "bn1", x, 2).clip(0), 3, 2).max((3, 4))
    for layer, blocks in enumerate((3, 4, 6, 3), 1):
        for block in range(blocks):
            name, stride = f"layer{layer}.{block}", 2 if layer > 1 and block == 0 else 1
            y = conv_bn(f"{name}.conv1", f"{name}.bn1", x).clip(0)
            y = conv_bn(f"{name}.conv2", f"{name}.bn2", y, stride).clip(0)
            y = conv_bn(f"{name}.conv3", f"{name}.bn3", y)
            if f"{name}.se.fc1.weight" in state:
                squeezed = linear(f"{name}.se.fc1", y.mean((1, 2))).clip(0)
                y *= expit(linear(f"{name}.se.fc2", squeezed))[:, None, None]
            if block == 0:
                x = conv_bn(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
            x = (x + y).clip(0)
    return linear("fc", x.mean((1, 2)))


@pytest.mark.cases(slow=["se-module."])
@pytest.mark.parametrize(("mode", "prefix"), [("resnext", ""), ("se", "module.")])
def test_weights_with_pytorchs_names_match_an_independent_forward_pass(mode, prefix):
    state, image = pytorch_state_dict(mode), picture(0, (64, 64))
    safetensors.numpy.save_file({prefix + name: state[name] for name in state}, "net.safetensors")
    trained = open_trained("resnet", Request(load="net.safetensors"))
    model, weights = trained.model, trained.pretrained.weights
    assert (model.settings.mode, model.settings.depth, model.settings.num_labels) == (mode, 50, 5)
    network, expected = model.predictor(model.serve, weights), pytorch_forward(state, image)
    logits = network(image[None])["logits"][0]
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
    assert network.used == set(weights)
