"""The files in examples/, each for a few steps."""

import re
from pathlib import Path

import numpy as np
import pytest

import launcher
from tests.support import ROOT, stats

SHORT = ["trainer.batch_size=4", "trainer.steps_per_epoch=2", "trainer.max_epochs=1"]
FEW = ["dataset.limit_train=16", "dataset.limit_val=6"]
IMAGES = np.zeros((2, 32, 32, 3), np.uint8)
# The class, its keys, inputs for `launcher.load`, and the shape of each output.
EXAMPLES = {
    "keras_classifier.py:KerasClassifier": (FEW, [IMAGES], {"logits": (2, 7)}),
    "dcgan.py:DCGAN": (FEW, [np.zeros((2, 64))], {"images": (2, 28, 28, 3)}),
    "sequences.py:Brackets": ([], [[[1, 2, 0], [1, 1, 2]]], {"probability": (2,)}),
    "style_transfer.py:StyleTransfer": (FEW, [IMAGES[:, :9]], {"painted": (2, 9, 32, 3)}),
    "graph_network.py:Reach": ([], [np.ones((2, 5, 3)), np.ones((2, 5, 5))], {"probability": (2,)}),
}


@pytest.mark.slow
@pytest.mark.cases(extended=["style_transfer.py:StyleTransfer"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_resumes_bit_for_bit_and_is_loaded(name, resumes_exactly):
    keys, inputs, shapes = EXAMPLES[name]
    resumes_exactly(f"{ROOT}/examples/{name}", 1, set=SHORT + keys)
    outputs = launcher.load("run")(*inputs)
    assert {name: output.shape for name, output in outputs.items()} == shapes


def test_the_ported_example_resumes_and_evaluates(stop_after):
    name = f"{ROOT}/examples/ported_tensorpack.py:Faces"
    stop_after(1)
    with pytest.raises(launcher.Stopped):
        launcher.run(name, dir="run", set=SHORT)
    launcher.run(name, dir="run", set=SHORT)
    scores = launcher.evaluate("run", set=["trainer.eval_batch_size=7"])
    assert scores["count"] == 50
    assert [scores["cross_entropy"]] == pytest.approx(stats("run", "validation_cross_entropy"))


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_a_model_with_too_few_outputs_for_its_labels_is_refused(is_one_hot, cli):
    source = (ROOT / "examples/my_model.py").read_text().replace("self.settings.num_labels", "3")
    if is_one_hot:
        source = source.replace("sparse_softmax", "softmax").replace(
            "(labels, logits)", "(tf.one_hot(labels, 3), logits)"
        )
    Path("mine.py").write_text(source)
    assert (
        "3 outputs for its labels, but the data has 7"
        in cli("run", "mine.py:MyModel", status=2).err
    )
    assert not Path("runs").exists()


def test_the_examples_use_only_the_public_api_and_the_guide_lists_them():
    guide = (ROOT / "docs/extend/custom-model.md").read_text()
    for path in (ROOT / "examples").glob("*.py"):
        assert path.name in guide
        assert set(re.findall(r"\blauncher\.(\w+)", path.read_text())) <= set(launcher.__all__)
