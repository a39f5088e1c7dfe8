"""What a user's subclass may do: have a constructor and attributes, or be a tokenizer."""

import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorpack
from PIL import Image

import launcher
from launcher.engine.graph import checks
from tests.support import class_folders, picture, save_image, variables
from tests.toys import Linear

SHORT = {"batch_size": 4, "steps_per_epoch": 2, "max_epochs": 1, "num_examples_to_generate": 0}


class LabelSettings(launcher.ModelSettings):
    num_labels: int | None = None


class Classifier(launcher.ImageExperiment):
    Settings = LabelSettings
    defaults = {"trainer": SHORT}

    def build_graph(self, images, labels):
        x = tf.cast(images, tf.float32) / 255
        logits = tensorpack.FullyConnected("linear", x, self.settings.num_labels)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        launcher.current_tower().report(loss=loss)
        return tf.reduce_mean(loss)


def recorded(name):
    return json.loads(Path("run", name).read_text())


def test_a_model_is_constructed_once_with_its_final_config_and_keeps_that_object():
    given, in_training = [], []

    class Watched(Classifier):
        def __init__(self, config):
            super().__init__(config)
            given.append((config, self.class_names))

        def callbacks(self):
            return [tensorpack.CallbackFactory(trigger=lambda _: in_training.append(self.config))]

    launcher.run(Watched, data=class_folders("data"), dir="run")
    ((config, class_names),) = given
    assert (config.model.image_shape, config.model.num_labels) == ((12, 12, 3), 2)
    assert class_names == ("cat", "dog")
    assert len(in_training) == 1 and in_training[0] is config


@pytest.mark.slow
def test_an_experiment_keeps_the_data_and_class_names_that_it_sets_itself():
    class Own(Linear):
        def __init__(self, config):
            super().__init__(config)
            self.data = {split: Linear.dataflow(self, split) for split in (True, False)}
            self.class_names = ("left", "right")

        def dataflow(self, training):
            return self.data[training]

    launcher.run(Own, dir="run")
    assert recorded("manifest.json")["class_names"] == ["left", "right"]
    assert launcher.evaluate("run")["count"] == 13


def test_the_data_of_an_image_experiment_overrules_its_own_attributes():
    class Own(Classifier):
        class_names = ("left", "right")

        def __init__(self, config):
            super().__init__(config)
            self.data = None

    launcher.run(Own, data=class_folders("data"), dir="run")
    assert recorded("manifest.json")["class_names"] == ["cat", "dog"]


def test_a_subclass_adds_dataset_keys():
    class Noisy(launcher.Experiment.DatasetSettings):
        noise: float = 0.0

    class Own(Linear):
        DatasetSettings = Noisy

    launcher.run(Own, set=["dataset.noise=0.5"], dir="run")
    assert recorded("config.json")["dataset"]["noise"] == 0.5


class Posteriser(launcher.ImageExperiment):
    """A tokenizer whose code for each 3x3 patch is one of 5 levels of brightness."""

    defaults = {"trainer": SHORT}

    def shades(self):
        return tf.compat.v1.get_variable("shades", initializer=np.float32([0, 60, 120, 180, 240]))

    def build_graph(self, images, labels):
        error = tf.gather(self.shades(), self.encode(images)) - self.brightness(images)
        loss = tf.reduce_mean(tf.square(error), [1, 2])
        launcher.current_tower().report(loss=loss)
        return tf.reduce_mean(loss)

    def brightness(self, images):
        return tf.reduce_mean(tf.nn.avg_pool2d(tf.cast(images, tf.float32), 3, 3, "VALID"), 3)

    def encode(self, images):
        return tf.cast(self.brightness(images) / 52, tf.int32)

    def decode(self, codes):
        grey = tf.cast(tf.round(tf.gather(self.shades(), codes)), tf.uint8)
        return tf.tile(tf.repeat(tf.repeat(grey, 3, 1), 3, 2)[..., None], [1, 1, 1, 3])

    def grid_shape(self):
        return self.settings.image_shape[0] // 3, self.settings.image_shape[1] // 3

    def num_codes(self):
        return 5

    def code_vectors(self, weights):
        return weights["shades"][:, None]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pixelcnn", "embedding"])
def test_a_users_tokenizer_works_in_place_of_a_vqvae(name, cli):
    launcher.run(Posteriser, data=class_folders("data"), dir="tokenizer")
    trainer = SHORT | {"vqvae_checkpoint_path": "tokenizer"}
    config = {"model": {"num_hiddens": 4, "num_layers": 1}, "trainer": trainer}
    launcher.run(name, config=config, dir="run")
    model = recorded("config.json")["model"]
    assert (model["latent_shape"], model["num_embeddings"]) == ([4, 4], 5)
    if name == "pixelcnn":
        cli("sample", "run", "--count", 1)
        sample = np.array(Image.open("samples.png"))
        shades = np.rint(variables("tokenizer")["shades"])
        assert np.isin(sample, shades).sum() >= 12 * 12 * 3
    else:
        cli("predict", "run", save_image("x.png", picture()), "--out", "out")
        assert np.load("out/embeddings.npz")["embedding"].shape == (1, 64)


def test_a_model_without_a_capability_is_refused_by_its_command(cli):
    launcher.run(Linear, dir="run")
    assert "is not a model that can be sampled" in cli("sample", "run", status=2).err
    image = save_image("x.png")
    assert "does not predict from images" in cli("predict", "run", image, status=2).err


class Namesakes(Linear):
    """Left alone, TensorFlow names these variables b/b_1, W/W_1 and gain_1."""

    served_outputs = ("logits",)

    def network(self, x):
        x = tf.identity(tensorpack.FullyConnected("b", x, 3), "Gain")
        gain = tf.compat.v1.get_variable("gain", initializer=np.float32([1, 2, 3]))
        return tensorpack.FullyConnected("W", x * gain, 2)


class Ambiguous(Namesakes):
    def network(self, x):
        return super().network(tf.identity(x, "gain"))


@pytest.mark.cases(slow=["replicated", "parameter-server"])
@pytest.mark.parametrize("trainer", ["simple", "replicated", "parameter-server"])
def test_a_variable_may_have_the_name_of_a_scope(trainer):
    towers = f"trainer.cpu_towers={1 if trainer == 'simple' else 2}"
    launcher.run(Namesakes, dir="run", trainer=trainer, set=[towers, "trainer.max_epochs=1"])
    saved, x = variables("run"), np.float32([[1, -2, 3]])
    wanted = ((x @ saved["b/W"] + saved["b/b"]) * saved["gain"]) @ saved["W/W"] + saved["W/b"]
    found = launcher.load(Namesakes, load="run")(x)
    np.testing.assert_allclose(found["logits"], wanted, 1e-5)


class Unvalidated(Namesakes):
    def dataflow(self, training):
        return super().dataflow(training) if training else None


class UnvalidatedV1(Unvalidated):
    def optimizer(self):
        return tf.compat.v1.train.AdamOptimizer(0.1)


class UnvalidatedKeras(Unvalidated):
    def optimizer(self):
        return keras.optimizers.Adam(0.1)


@pytest.mark.cases(slow=["UnvalidatedV1", "UnvalidatedKeras"])
@pytest.mark.parametrize("model", [Unvalidated, UnvalidatedV1, UnvalidatedKeras])
def test_a_run_whose_variables_an_earlier_release_numbered_resumes_exactly(model, monkeypatch):
    def train(folder, epochs):
        keys = [f"trainer.max_epochs={epochs}", "trainer.moving_average_decay=0.9"]
        launcher.run(model, dir=folder, set=keys)
        return variables(folder)

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(checks, "free_name", lambda _: True)
        assert {"b/b_1", "W/W_1", "gain_1"} <= train("run", 1).keys()
        numbered = train("undisturbed", 2)
    wanted = {re.sub(r"(b|W|gain)_1", r"\1", name): x for name, x in numbered.items()}
    np.testing.assert_equal(train("run", 2), wanted)


def test_a_variable_with_the_very_name_of_a_tensor_is_refused():
    with pytest.raises(launcher.InputError, match="a tensor and a variable the name gain"):
        launcher.run(Ambiguous, dir="run")
