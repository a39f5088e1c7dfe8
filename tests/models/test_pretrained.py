"""Published weights give their publishers' results, and --load fine-tunes them."""

import hashlib
import http.server
import json
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import erf, softmax

import launcher
from launcher.models.backbones.keras_applications import APPLICATIONS
from tests.support import (
    assert_same_predictions,
    class_folders,
    eagerly,
    picture,
    save_image,
    sets,
    some_photos,
    variables,
)

extended = pytest.mark.extended


@pytest.mark.parametrize(
    ("name", "stored", "count"),
    [
        ("microsoft/resnet-50", "microsoft-resnet-50", 10),
        pytest.param("google/vit-base-patch16-224", "vit-base-patch16-224", 200, marks=extended),
    ],
)
def test_a_classifier_of_transformers_gives_its_stored_predictions(
    name, stored, count, public_data
):
    data = some_photos(public_data, count)
    launcher.evaluate("classifier", load=f"hf:{name}", data=data, predictions="rows.csv")
    assert_same_predictions(
        "rows.csv", public_data / f"imagenet-200/transformers-{stored}.csv", count
    )


def test_dinov2_gives_its_stored_features_and_has_no_score(public_data, cli):
    data, load = some_photos(public_data, 10), "--load=hf:facebook/dinov2-small"
    cli("predict", "classifier", load, data)
    ours = np.load("predictions/features.npz")
    theirs = np.load(public_data / "imagenet-200/transformers-dinov2-small.npz")
    places = [theirs["files"].tolist().index(Path(file).name) for file in ours["files"]]
    np.testing.assert_allclose(ours["features"], theirs["features"][places], atol=2e-3)
    assert "no trained head" in cli("eval", "classifier", load, "--data", data, status=2).err


def small_vit(folder="vit", **config):
    """Save a ViT of transformers with 2 heads, patches of 4, images of 8, and two classes."""
    rng, layer = np.random.default_rng(0), "vit.encoder.layer.0."
    shapes = {
        "vit.embeddings.patch_embeddings.projection": (6, 3, 4, 4),
        **{f"{layer}attention.attention.{name}": (6, 6) for name in ("query", "key", "value")},
        f"{layer}attention.output.dense": (6, 6),
        f"{layer}intermediate.dense": (10, 6),
        f"{layer}output.dense": (6, 10),
        **dict.fromkeys((f"{layer}layernorm_before", f"{layer}layernorm_after"), (6,)),
        "vit.layernorm": (6,),
        "vit.pooler.dense": (6, 6),
        "classifier": (2, 6),
    }
    state = {f"{name}.weight": shape for name, shape in shapes.items()}
    state |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    state |= {
        "vit.embeddings.cls_token": (1, 1, 6),
        "vit.embeddings.position_embeddings": (1, 5, 6),
    }
    state = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in state.items()}
    Path(folder).mkdir(exist_ok=True)
    safetensors.numpy.save_file(state, f"{folder}/model.safetensors")
    usual = {"model_type": "vit", "num_attention_heads": 2, "id2label": {"1": "y", "0": "x"}}
    Path(folder, "config.json").write_text(json.dumps(usual | config))
    preprocessing = {"size": {"height": 8, "width": 8}, "image_mean": [0.1, 0.2, 0.3]}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return state


@pytest.mark.slow
@pytest.mark.parametrize("inside", ["", "/model.safetensors"])
def test_a_transformers_model_in_a_bucket_keeps_its_preprocessing(inside, bucket, cli):
    small_vit()
    bucket.copy_in("vit")
    for out, weights in (("near", "vit"), ("far", bucket.url() + inside)):
        cli("predict", "classifier", "--load", weights, save_image("photo.png"), "--out", out)
    assert Path("far/predictions.csv").read_text() == Path("near/predictions.csv").read_text()


@pytest.mark.slow
def test_the_hubs_files_all_come_from_the_commit_of_the_cached_config(tmp_path):
    """The cache has config.json of an old commit, and the repository has since moved on."""
    small_vit()
    old, new = "a" * 40, "b" * 40
    cached = Path("hub/models--owner--vit")
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text(old)
    shutil.copytree(
        "vit", cached / "snapshots" / old, ignore=lambda _, names: set(names) - {"config.json"}
    )

    class Hub(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(tmp_path / "vit" / path.rpartition("/")[2])

        def end_headers(self):
            self.send_header("X-Repo-Commit", old if old in self.path else new)
            self.send_header("ETag", f'"{hashlib.sha1(self.path.encode()).hexdigest()}"')
            super().end_headers()

    code = "from launcher.assembly.weights import load_weights as load; w = load('hf:owner/vit');"
    code += "print(w.hub_config['model_type'], w.hub_preprocessing['image_mean'])"
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": "hub"}
        env |= {"HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.stdout == "vit [0.1, 0.2, 0.3]\n", done.stderr


def test_weights_without_their_preprocessing_are_refused_until_a_file_says_what_it_is(cli):
    small_vit()
    Path("vit/preprocessor_config.json").unlink()
    command = ["predict", "classifier", "--load", "vit", save_image("photo.png")]
    assert "has no preprocessor_config.json" in cli(*command, status=2).err
    Path("vit/preprocessor_config.json").write_text("{}")
    cli(*command)


@pytest.mark.cases(slow=["vit/model.safetensors"])
@pytest.mark.parametrize("key", ["vit", "vit/model.safetensors"])
def test_weights_in_a_bucket_keep_their_preprocessing(key, bucket):
    state, image = small_vit(), picture(0, (8, 8))
    bucket.copy_in(Path("vit"), "vit")
    logits = launcher.load("classifier", load=bucket.url(key))(image[None])["logits"]
    np.testing.assert_allclose(logits[0], vit_forward(state, image), atol=1e-4)


def vit_forward(state, rgb):
    """The logits by the paper's equations. OpenCV's cubic is PyTorch's."""
    import cv2

    def get(name):
        (found,) = (key for key in state if key.endswith(name) and "pooler" not in key)
        return state[found]

    def linear(name, x):
        weight = get(f"{name}.weight")
        return x @ weight.reshape(len(weight), -1).T + get(f"{name}.bias")

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
        return x * get(f"{name}.weight") + get(f"{name}.bias")

    height, width = rgb.shape[0] // 4, rgb.shape[1] // 4
    x = ((rgb / 255 - [0.1, 0.2, 0.3]) / 0.5).reshape(height, 4, width, 4, 3)
    patches = linear("projection", x.transpose(0, 2, 4, 1, 3).reshape(height * width, -1))
    first, *positions = get("position_embeddings")[0]
    planes = np.transpose(positions).reshape(6, 2, 2).copy()
    grid = [cv2.resize(plane, (width, height), interpolation=cv2.INTER_CUBIC) for plane in planes]
    x = np.vstack([get("cls_token")[0] + first, patches + np.reshape(grid, (6, -1)).T])
    q, k, v = (np.hsplit(linear(name, norm("before", x)), 2) for name in ("query", "key", "value"))
    heads = [softmax(q[head] @ k[head].T / 3**0.5, 1) @ v[head] for head in (0, 1)]
    x = x + linear("attention.output.dense", np.hstack(heads))
    hidden = linear("intermediate.dense", norm("after", x))
    x = x + linear("0.output.dense", hidden * (1 + erf(hidden / 2**0.5)) / 2)
    return linear("classifier", norm("vit.layernorm", x)[0])


@pytest.mark.parametrize("size", [(8, 8), (20, 12), (4, 8)])
def test_a_vit_matches_an_independent_forward_pass_at_any_size(size):
    state, image = small_vit(), picture(0, size)
    model = launcher.load("classifier", load="vit", set=[f"model.image_shape={list(size)}"])
    assert model.class_names == ("x", "y")
    np.testing.assert_allclose(
        model(image[None])["logits"][0], vit_forward(state, image), atol=1e-4
    )


@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        ({"model_type": "swin"}, ["classifier"], ["is a swin", "list --weights"]),
        ({"model_type": None, "architecture": "regnety_002"}, ["classifier"], ["regnety_002"]),
        ({"hidden_act": "relu"}, ["classifier"], ["hidden_act relu"]),
        ({"id2label": {"first": "x"}}, ["classifier"], ["id2label"]),
        ({}, ["resnet"], ["Use classifier"]),
        ({}, ["classifier", *sets("model.image_shape=[8,10]")], ["multiples of 4"]),
        ({}, ["classifier", *sets("model.depth=50")], ["model.depth describes a resnet"]),
        ({}, ["classifier", *sets("model.backbone=vgg")], ["mobilenet_v3_small"]),
        ({}, ["classifier", *sets("model.quantization_aware=true")], ["needs the backbone resnet"]),
    ],
)
def test_what_cannot_be_loaded_is_named(config, arguments, words, cli):
    small_vit(**config)
    message = cli("run", *arguments, "--load", "vit", "--dry-run", status=2).err
    assert [word for word in words if word not in message] == []


@pytest.mark.slow
def test_load_alone_brings_a_recipe_that_a_resumed_run_keeps(resumes_exactly):
    small_vit()
    options = {"data": class_folders("pets", count=4), "load": "vit"}
    resumes_exactly(
        "classifier", 1, set=["trainer.max_epochs=2", "trainer.batch_size=4"], **options
    )
    config = json.loads(Path("run/config.json").read_text())
    assert (config["model"]["backbone"], config["model"]["backbone_rate"]) == ("vit", 0.02)
    assert config["dataset"]["min_crop_area"] == 0.35


@pytest.mark.slow
def test_a_linear_probe_trains_the_head_alone_and_keeps_the_features(trained, cli):
    start = trained("resnet")
    quick = sets("trainer.max_epochs=1", "trainer.steps_per_epoch=2", "dataset.limit_val=8")
    cli(
        "run",
        "classifier",
        "--load",
        start,
        *quick,
        *sets("model.linear_probe=true"),
        "--dir",
        "run",
    )
    before, after = variables(start / "min-validation_top1_error"), variables("run")
    own = [name for name in before if name.startswith(("conv0", "group", "linear"))]
    changed = {name for name in own if not np.array_equal(before[name], after[name])}
    assert changed == {"linear/W", "linear/b"}
    class_folders("pets", count=1, splits=["val"])
    for run in (start, "run"):
        cli("predict", run, "pets", "--features", "--out", Path(run).name + "-out")
    first, second = (np.load(path)["features"] for path in Path().glob("*-out/features.npz"))
    assert first.shape == (2, 64)
    np.testing.assert_array_equal(first, second)


def test_an_encoder_takes_the_stages_up_to_its_stride_and_the_fine_tuning_recipe(trained):
    quick = ["trainer.max_epochs=1", "trainer.steps_per_epoch=1", "dataset.limit_val=2"]
    quick += ["model.image_shape=[16,16]", "trainer.num_examples_to_generate=0"]
    launcher.run(
        "segmentation", load=trained("resnet"), set=[*quick, "model.max_stride=2"], dir="a"
    )
    assert {name[:6] for name in variables("a") if name.startswith("group")} == {"group0", "group1"}
    small_vit()
    launcher.run("segmentation", load="vit", set=quick, dir="b")
    a, b = (json.loads(Path(run, "config.json").read_text())["model"] for run in "ab")
    # He's initialiser gives 3x3 kernels of 16 channels a deviation of 0.118. Four times that:
    assert (a["decoder"], a["class_weights"], a["backbone_rate"]) == ("fpn", "auto", 0.5)
    assert (b["encoder"], b["decoder"], b["class_weights"]) == ("vit", "fpn", "auto")


@pytest.mark.slow
def test_classifier_and_resnet_load_each_others_network_but_not_the_class_weights():
    quick = ["trainer.max_epochs=1", "trainer.steps_per_epoch=1", "dataset.limit_val=2"]
    own = ["model.depth=8", "model.padding=even", "model.class_weights=[1,2,3,4,5,6,7]"]
    launcher.run("classifier", set=quick + own, dir="first")
    launcher.run("resnet", load="first", set=quick, dir="second")
    model = json.loads(Path("second/config.json").read_text())["model"]
    assert (model["depth"], model["padding"], model["class_weights"]) == (8, "even", [])
    assert model["class_figures"] is False


@pytest.mark.cases(extended=["vit"])
@pytest.mark.parametrize("backbone", ["vit", pytest.param("mobilenet_v2_0.35", marks=extended)])
def test_a_classifier_of_grey_images_becomes_an_encoder(backbone):
    quick = ["trainer.max_epochs=1", "trainer.steps_per_epoch=1", "dataset.limit_val=2"]
    quick += ["trainer.num_examples_to_generate=0"]
    size = {"vit": {"depth": 1, "width": 12}} if backbone == "vit" else {}
    model = {"backbone": backbone, "image_shape": [32, 32, 1]} | size
    launcher.run("classifier", config={"model": model}, set=quick, dir="grey")
    launcher.run(
        "segmentation", load="grey", set=[*quick, "model.image_shape=[32,32]"], dir="masks"
    )
    assert json.loads(Path("masks/config.json").read_text())["model"]["encoder"] == backbone


def saved_by_keras(function, path, size, **options):
    """Save a model with statistics that keep its activations alive. Give its outputs."""

    def work():
        import keras

        keras.utils.set_random_seed(0)
        make, rng = getattr(keras.applications, function), np.random.default_rng(0)
        model = make(weights=None, input_shape=(*size, 3), classifier_activation=None, **options)
        images = np.stack([picture(seed, size) // (seed + 1) for seed in range(4)])
        inputs = images / 127.5 - 1 if function == "MobileNetV2" else images.astype(np.float32)
        for layer in model.layers:
            layer.momentum = 0.0
            if isinstance(layer, keras.layers.Normalization) and layer.weights:
                layer.set_weights(
                    [np.array([0.4, 0.5, 0.3]), np.array([0.1, 0.2, 0.3]), np.array(1)]
                )
                layer.finalize_state()
        for weight in model.trainable_weights:
            if weight.name == "kernel":
                weight.assign(rng.normal(0, np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
            else:
                weight.assign(rng.uniform(0.4, 0.8, weight.shape))
        model(inputs, training=True)
        for weight in (weight for weight in model.weights if weight.name == "moving_variance"):
            weight.assign(weight * 1.1)
        model.save_weights(path) if path.endswith(".weights.h5") else model.save(path)
        return images, model(inputs, training=False).numpy()

    return eagerly(work)


NO_TOP, TOP = {"include_top": False, "pooling": "avg"}, {"classes": 5}


@pytest.mark.parametrize(
    ("function", "path", "options"),
    [
        ("MobileNetV3Small", "m.weights.h5", TOP),
        pytest.param("MobileNetV3Large", "m.keras", NO_TOP, marks=extended),
        pytest.param("MobileNetV2", "m.h5", NO_TOP | {"alpha": 0.35}, marks=extended),
        pytest.param("MobileNetV2", "m.keras", TOP, marks=extended),
        pytest.param("EfficientNetB0", "m.h5", NO_TOP, marks=extended),
        pytest.param("EfficientNetB1", "m.weights.h5", TOP, marks=extended),
        pytest.param("EfficientNetV2B0", "m.weights.h5", TOP, marks=extended),
        pytest.param("EfficientNetV2S", "m.weights.h5", NO_TOP, marks=extended),
        pytest.param("ConvNeXtTiny", "m.keras", NO_TOP, marks=extended),
        pytest.param("ConvNeXtTiny", "m.weights.h5", TOP, marks=extended),
    ],
)
def test_a_keras_file_gives_keras_own_forward_pass(function, path, options):
    images, wanted = saved_by_keras(function, path, (60, 64), **options)  # 60 halves to odd sides
    outputs = launcher.load("classifier", load=path, set=["model.image_shape=[60,64]"])(images)
    assert np.ptp(wanted, axis=0).max() > 0.01
    found = outputs["logits" if "classes" in options else "features"]
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)


@extended
@pytest.mark.parametrize("name", APPLICATIONS)
def test_each_keras_application_is_told_by_its_depthwise_weights(name):
    def count():
        import keras

        known = APPLICATIONS[name]
        options = {"alpha": known.alpha} if known.alpha else {}
        model = getattr(keras.applications, known.function)(weights=None, **options)
        layers = [layer for layer in model.layers if getattr(layer, "groups", 1) > 1]
        layers += [layer for layer in model.layers if type(layer).__name__ == "DepthwiseConv2D"]
        return sum(np.prod(layer.kernel.shape) for layer in layers), model.input_shape[1]

    weights, side = eagerly(count)
    assert [key for key, known in APPLICATIONS.items() if known.depthwise_weights == weights] == [
        name
    ]
    assert side in (None, APPLICATIONS[name].side)


def test_a_keras_file_that_is_broken_or_unknown_is_named(cli):
    import h5py

    Path("cut.keras").write_bytes(b"PK")
    with zipfile.ZipFile("empty.keras", "w"), h5py.File("other.h5", "w") as file:
        file["kernel"] = np.zeros((3, 3, 8, 8))
    for name, words in (
        ("cut.keras", "cannot be read"),
        ("empty.keras", "cannot be read"),
        ("other.h5", "list --weights"),
    ):
        assert words in cli("run", "classifier", "--load", name, status=2).err
    assert "load_weights" in cli("run", "vae", "--load", "other.h5", status=2).err
