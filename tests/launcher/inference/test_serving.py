"""`launcher.load`, and the export of models whose inputs are not one image."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import launcher
from launcher import current_tower, layers
from tests.support import picture, variables
from tests.toys import Known, X


class Sentences(launcher.Examples):
    def __len__(self):
        return 8

    def load(self, index, rng):
        return np.arange(index + 1) % 5, index % 2, index + 1


class Pooling(launcher.Experiment):
    """The mean of the first `length` tokens' vectors. Its label is not its last input."""

    defaults = {"trainer": {"batch_size": 4, "max_epochs": 1}}

    def inputs(self):
        specs = {"tokens": [None, None], "label": [None], "length": [None]}
        return [tf.TensorSpec(shape, tf.int32, name) for name, shape in specs.items()]

    def dataflow(self, training):
        return Sentences()

    def pool(self, tokens, length):
        vectors = tf.gather(tf.compat.v1.get_variable("table", [5, 2]), tokens)
        mask = tf.sequence_mask(length, tf.shape(tokens)[1], tf.float32)[..., None]
        return tf.reduce_sum(vectors * mask, 1) / tf.reduce_sum(mask, 1)

    def build_graph(self, tokens, label, length):
        logits = self.pool(tokens, length)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(label, logits)
        current_tower().report(loss=loss, logits=logits)
        return tf.reduce_mean(loss)


class Serving(Pooling):
    def serve(self, tokens, length):
        return {"logits": self.pool(tokens, length)}


@pytest.mark.parametrize("model", [Pooling, Serving])
def test_a_model_with_several_inputs_is_loaded_and_exported_with_those_that_it_needs(model, cli):
    launcher.run(model, dir="run")
    table = variables("run")["table"]
    feeds = {"tokens": np.array([[4, 2, 3], [1, 0, 0]], np.int32), "length": np.int32([3, 1])}
    expected = [table[[4, 2, 3]].mean(0), table[1]]

    loaded = launcher.load("run")
    assert loaded.inputs == {"tokens": ("int32", (None, None)), "length": ("int32", (None,))}
    for outputs in (loaded(feeds), loaded(feeds["tokens"].tolist(), length=[3, 1])):
        assert list(outputs) == ["logits"]
        np.testing.assert_allclose(outputs["logits"], expected, atol=1e-6)
    for kind in ("saved-model", "frozen", "onnx"):
        cli("export", "run", "--format", kind, "--out", kind)
    assert list(json.loads(Path("onnx.json").read_text())["inputs"]) == ["tokens", "length"]
    session = onnxruntime.InferenceSession("onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=1e-6)


class Words(Known):
    def served_inputs(self):
        return [tf.TensorSpec([None], tf.string, "text")]

    def serve(self, text):
        return {
            "upper": tf.strings.upper(text),
            "hash": tf.strings.to_hash_bucket_strong(text, 9, [1, 2]),
        }


def test_text_is_served_and_what_onnx_lacks_is_named(cli):
    launcher.run(Words, dir="run")
    assert launcher.load("run")([b"a\0", "bc"])["upper"].tolist() == [b"A\0", b"BC"]
    cli("export", "run", "--format", "saved-model", "--out", "saved")
    error = cli("export", "run", "--format", "onnx", "--out", "model.onnx", status=2).err
    assert "cannot express these ops of the model: " in error
    assert not Path("model.onnx").exists()


def test_any_number_of_examples_is_taken_and_wrong_inputs_are_named():
    launcher.run(Known, dir="run")
    loaded = launcher.load("run/model-8")
    for count in (0, 1, 21):
        expected = X[:count] @ variables("run")["w"]
        np.testing.assert_allclose(loaded(X[:count])["logits"], expected, atol=1e-6)
    for arguments, shown in [((X[0],), r"pass x\[None\]"), ((X, X), "each once: x"), ((), "x")]:
        with pytest.raises(launcher.InputError, match=shown):
            loaded(*arguments)


def test_a_built_in_model_is_loaded_and_takes_only_pixels(trained):
    loaded, images = launcher.load(trained("resnet")), picture(size=(8, 8))[None]
    assert loaded(images)["logits"].shape == (1, len(loaded.class_names))
    with pytest.raises(launcher.InputError, match="Pixels go from 0 to 255"):
        loaded(images / 255)


class Drawing(Known):
    def build_graph(self, x, y):
        current_tower().report(drawn=layers.dense("mean", x, 2) + current_tower().noise("z", [2]))
        return super().build_graph(x, y)


@pytest.mark.slow
def test_a_model_that_draws_noise_is_exported(cli):
    launcher.run(Drawing, dir="run", set=["trainer.seed=4"])
    assert "within" in cli("export", "run", "--format", "frozen", "--out", "model.pb").out
