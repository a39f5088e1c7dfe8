"""TFLite and 8-bit exports, opened by their runtimes alone."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import launcher
from launcher.compat import onednn
from launcher.models.base.tower import Tower
from launcher.models.layers.quantization import quantize_activation, quantize_kernel
from tests.support import ROOT, class_folders, picture, save_image, sets, variables
from tests.toys import Known


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    monkeypatch.setattr("launcher.inference.export.comparison._BENCHMARK_SECONDS", 0)


def run_export(path, images):
    if path.endswith("tflite"):
        return Interpreter(path).get_signature_runner()(image=images)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"image": images})))


def table(printed):
    """Give the cells of each row by its name."""
    return {line.split()[0]: line.split()[1:] for line in printed.splitlines()[3:5]}


@pytest.mark.cases(slow=["onnx"])
@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_the_printed_scores_and_sizes_are_those_of_the_files(kind, trained, cli):
    run, names = trained("resnet"), launcher.load(trained("resnet")).class_names
    class_folders("data", names, count=3, splits=["val"])
    options = ["--format", kind, "--data", "data"]
    plain = table(cli("export", run, *options, "--out", f"float.{kind}").out)
    printed = cli("export", run, *options, "--int8", "--out", f"int8.{kind}").out
    assert "calibrated on 21 of the examples that it is evaluated on" in printed
    paths = sorted(Path("data").rglob("*.png"))
    images = np.stack(
        [Image.open(path).resize((8, 8), Image.Resampling.BILINEAR) for path in paths]
    )
    labels = [names.index(path.parent.name) for path in paths]
    logits = {}
    for row, path in (("float32", f"float.{kind}"), ("int8", f"int8.{kind}")):
        logits[row] = run_export(path, images)["logits"]
        size, _, error, _ = table(printed)[row]
        assert float(size) == pytest.approx(Path(path).stat().st_size / 1e6, abs=0.006)
        assert float(error) == pytest.approx(np.mean(logits[row].argmax(1) != labels), abs=1e-4)
    assert plain["checkpoint"][2] == f"{launcher.evaluate(run, data='data')['top1_error']:.4f}"
    assert 0 < abs(logits["int8"] - logits["float32"]).max() < 0.1 * abs(logits["float32"]).max()
    assert Path(f"int8.{kind}").stat().st_size < 0.45 * Path(f"float.{kind}").stat().st_size


def activation_scales(path):
    if path.endswith("tflite"):
        tensors = Interpreter(path).get_tensor_details()
        scales = [t["quantization_parameters"]["scales"] for t in tensors if t["dtype"] == np.int8]
        return {float(scale[0]) for scale in scales if len(scale) == 1}
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return {
        float(constants[node.input[1]]) for node in graph.node if node.op_type == "QuantizeLinear"
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_a_quantization_aware_run_is_exported_with_the_ranges_that_it_learned(kind, trained, cli):
    prefix = trained("classifier/int8") / "model-10"
    printed = cli("export", prefix, "--format", kind, "--int8", "--out", f"x.{kind}").out
    assert "the ranges that it learned" in printed
    learned = {
        name: extent.sum() / 255 for name, extent in variables(prefix).items() if "range" in name
    }
    assert len(learned) == 14
    scales = activation_scales(f"x.{kind}")
    assert [
        name for name, scale in learned.items() if not np.isclose(list(scales), scale, 1e-4).any()
    ] == []
    # Beside those: the logits, and in TFLite the steps that normalise pixels, and the softmax.
    assert len(scales) <= len(learned) + (6 if kind == "tflite" else 2)


def test_onnx_rounds_each_kernel_to_the_levels_of_training(trained, cli):
    prefix = trained("classifier/int8") / "model-10"
    cli("export", prefix, "--format", "onnx", "--int8", "--out", "x.onnx")
    stored = map(onnx.numpy_helper.to_array, onnx.load("x.onnx").graph.initializer)
    exported = [
        np.abs(array.astype(int) - 128)
        for array in stored
        if array.ndim > 1 and array.dtype == np.uint8
    ]
    expected = [
        np.round(np.abs(kernel) / np.abs(kernel).max(tuple(range(kernel.ndim - 1))) * 127)
        for name, kernel in variables(prefix).items()
        if name.endswith("/W")
    ]
    assert len(exported) == len(expected) > 5
    ours, theirs = (
        np.bincount(np.concatenate([k.ravel() for k in kernels]).astype(int), minlength=129)
        for kernels in (exported, expected)
    )
    assert (
        np.abs(ours - theirs).sum() <= 10
    )  # A tie may fall either way after BatchNorm is folded in.


def test_a_float_run_continues_quantization_aware_and_back(trained, cli):
    quick = sets("trainer.max_epochs=1", "trainer.steps_per_epoch=1", "dataset.limit_val=8")
    cli(
        "run", "resnet", "--load", trained("resnet"), *quick, *sets("model.quantization_aware=true")
    )
    assert variables("runs/resnet")["conv0/int8_range"][1] > 0
    cli("eval", "resnet", "--load", "runs/resnet", *sets("model.quantization_aware=false"))


@pytest.mark.slow
def test_a_fork_makes_the_rest_of_a_run_quantization_aware(trained, cli, monkeypatch):
    monkeypatch.setattr(onednn, "has_bfloat16", lambda: True)
    keys = sets(
        "trainer.precision=auto",
        "trainer.max_epochs=3",
        "model.quantization_aware=true",
        "trainer.moving_average_decay=0.999",
    )
    assert "bfloat16" not in cli("run", "resnet", "--fork", trained("resnet"), *keys).err
    saved = variables("runs/resnet")
    assert saved["conv0/int8_range"][1] > 0
    assert "average/conv0/int8_range" not in saved  # which would still be near 0


def test_training_rounds_as_tensorflows_fake_quant_does_and_passes_gradients_inside_the_range():
    values = np.random.default_rng(0).normal(0, 2, (50, 4)).astype(np.float32)
    with tf.Graph().as_default(), Tower(training=True).active():
        x = tf.constant(values)
        ours = quantize_activation("a", x), quantize_kernel(x)
        top = abs(values).max(0)
        theirs = (
            tf.quantization.fake_quant_with_min_max_args(x, -1.0, 3.0),
            tf.quantization.fake_quant_with_min_max_vars_per_channel(
                x, -top, top, narrow_range=True
            ),
        )
        session = tf.compat.v1.Session()
        session.run(tf.compat.v1.global_variables()[0].assign([1, 3]))
        ours, theirs, (slope,) = session.run([ours, theirs, tf.gradients(ours[0], x)])
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert slope[abs(values - 1) < 1.98].all()
    assert not slope[abs(values - 1) > 2.02].any()


@pytest.mark.cases(extended=["segmentation/keras-tflite"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("segmentation/keras", "tflite"),
        ("classifier", "onnx"),
        ("classifier", "tflite"),
        *(
            pytest.param(name, kind, marks=pytest.mark.extended)
            for name in (
                "hovernet",
                "hovernet/vit",
                "segmentation",
                "classifier/convnext_tiny",
                "classifier/mobilenet_v3_small",
                "classifier/efficientnet_b0",
            )
            for kind in ("onnx", "tflite")
        ),
    ],
)
def test_other_models_are_quantized_and_scored(name, kind, trained, cli):
    run = trained(name)
    printed = cli("export", run, "--format", kind, "--int8", "--out", f"x.{kind}").out
    has_layer_norm = name == "classifier" or name.endswith(("vit", "convnext_tiny"))
    assert ("as it runs" if has_layer_norm else "calibrated on 44 training examples") in printed
    best = json.loads((run / "status.json").read_text())["best"]["value"]
    assert float(table(printed)["float32"][2]) == pytest.approx(best, abs=2e-3)
    assert float(table(printed)["int8"][3].rstrip("%")) < 20
    shape = json.loads(Path(f"x.{kind}.json").read_text())["inputs"]["image"]["shape"]
    images = picture(0, [side or 45 for side in shape[1:3]])[None]
    found, wanted = run_export(f"x.{kind}", images), launcher.load(run)(images)
    assert {key: found[key].shape for key in found} == {key: wanted[key].shape for key in wanted}


@pytest.mark.slow
def test_a_users_model_is_scored_through_its_own_metric(cli):
    model = f"{ROOT}/examples/my_model.py:MyModel"
    cli(
        "run",
        model,
        "--dir",
        "run",
        *sets("trainer.max_epochs=1", "trainer.steps_per_epoch=20", "dataset.limit_val=40"),
    )
    printed = cli("export", "run", "--format", "onnx", "--int8", "--out", "x.onnx").out
    metric = re.search(r"(\w+) on 40", printed)[1]
    assert table(printed)["float32"][2] == f"{launcher.evaluate('run')[metric]:.4f}"


def test_onnx_pools_as_the_checkpoint_does_with_no_copy_for_the_padding(cli):
    network = (
        "model.depth=8",
        "model.resnet_width=4",
        "model.padding=even",
        "model.stem_pool=true",
    )
    quick = ("trainer.max_epochs=1", "trainer.steps_per_epoch=1", "dataset.limit_val=2")
    cli("run", "resnet", "--dir", "run", *sets(*network, *quick, "model.image_shape=[16,16,3]"))
    cli("export", "run", "--format", "onnx", "--out", "x.onnx")
    graph = onnx.load("x.onnx").graph
    nodes = graph.node
    assert {each.name for each in graph.initializer} <= {x for node in nodes for x in node.input}
    (pool,) = (node for node in nodes if node.op_type == "MaxPool")
    assert [node.op_type for node in nodes if pool.input[0] in node.output] == ["Relu"]
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    wanted = launcher.load("run")(images)["logits"]
    np.testing.assert_allclose(run_export("x.onnx", images)["logits"], wanted, 1e-4, 1e-6)


def test_data_is_cast_to_the_inputs_types_and_an_op_that_tflite_lacks_is_named(cli):
    quick = sets("trainer.max_epochs=1", "trainer.steps_per_epoch=1")
    cli("run", f"{ROOT}/examples/graph_network.py:Reach", "--dir", "float64", *quick)
    assert table(cli("export", "float64", "--format", "tflite", "--out", "x.tflite").out)
    cli("run", f"{ROOT}/examples/sequences.py:Brackets", "--dir", "gru", *quick)
    assert (
        "TensorListReserve"
        in cli("export", "gru", "--format=tflite", "--out=y.tflite", status=2).err
    )


def test_a_backbone_without_a_head_is_quantized_on_unlabelled_images(trained, cli):
    weights = variables(trained("resnet"))
    np.savez(
        "body", **{name: weights[name] for name in weights if name.startswith(("conv0", "group"))}
    )
    for number in range(3):
        save_image(f"photos/{number}.png")
    options = ["--load=body.npz", "--data=photos", "--format=tflite", "--int8", "--out=x.tflite"]
    assert "There is no score" in cli("export", "classifier", *options).out
    assert run_export("x.tflite", picture(0, (32, 32))[None])["features"].shape == (1, 64)


def test_a_metric_that_needs_more_than_the_outputs_is_named(trained, cli):
    printed = cli("export", trained("vqvae"), "--format", "tflite", "--out", "x.tflite").out
    assert "There is no score: loss needs more" in printed


def test_an_export_whose_input_the_data_lacks_is_written_in_float_only(trained, cli):
    command = ["export", trained("embedding"), "--format", "tflite", "--out", "x.tflite"]
    assert "only without --int8" in cli(*command, "--int8", status=2).err
    assert "will not be evaluated" in cli(*command).err
    assert run_export("x.tflite", picture(0, (32, 32))[None])


def test_int8_is_refused_for_other_formats_and_without_data(cli, trained):
    assert (
        "onnx or tflite" in cli("export", "x", "--format=frozen", "--int8", "--out=x", status=2).err
    )
    options = ["--format=onnx", "--int8", "--out=x.onnx", "--data=nowhere"]
    assert "nowhere" in cli("export", trained("resnet"), *options, status=2).err
    assert not Path("x.onnx").exists()


class WithAnOutlier(Known):
    """Its first feature is so large that 8 bits leave nothing of the others, which alone count."""

    best_metric, served_outputs = "error", ("logits",)

    def build_graph(self, x, y):
        weights = np.float32([[0, 0], [1, -2], [0.5, 1], [-1, 0]])
        logits = tf.concat([1e4 * x[:, :1], x], 1) @ tf.constant(weights)
        launcher.current_tower().report(error=tf.reduce_mean(tf.abs(logits - y), 1))
        loss = super().build_graph(x, y)
        launcher.current_tower().report(logits=logits)
        return loss


def test_an_int8_export_that_ruins_the_score_is_not_written_unless_that_is_accepted(cli):
    launcher.run(WithAnOutlier, dir="run")
    command = ["export", "run", "--format", "onnx", "--int8", "--out", "x.onnx"]
    said = cli(*command, status=1).err
    assert "--int8-tolerance" in said
    assert "error on 13" in said
    assert not list(Path().glob("x.*"))
    rows = table(cli(*command, "--int8-tolerance", "inf").out)
    assert float(rows["int8"][2]) > 2 * float(rows["float32"][2])
