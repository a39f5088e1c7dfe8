"""A class that no file defines: in a real Jupyter kernel, and under `exec`."""

import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from jupyter_client.manager import start_new_kernel

import launcher
from tests.support import variables
from tests.toys import X

IMPORTS = """
import launcher
import keras, numpy as np, tensorflow as tf
from tests.toys import Linear, X
"""
CLASS = """
GAIN, CALLS = 2.0, []
def scaled(x):
    CALLS.append(1)
    return GAIN * x
class Mine(Linear):
    def network(self, x):
        return launcher.KerasModel(lambda: keras.layers.Dense(2, name="out"))(scaled(x))
"""
STILL_EAGER = """
assert tf.executing_eagerly() and (tf.constant(2) + 1).numpy() == 3
before = theirs.evaluate(X, X, verbose=0)
theirs.fit(X, X, verbose=0)
assert theirs.evaluate(X, X, verbose=0) < before
assert keras.random.normal([2]).numpy().shape == (2,)
"""


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """Runs a cell in a kernel on loopback, and gives its error's text or None."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager, client = start_new_kernel(startup_timeout=120)

    def run(code):
        reply = client.execute_interactive(code, timeout=120, output_hook=lambda _: None)
        return reply["content"].get("evalue")

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_a_notebook_trains_loads_notices_an_edit_and_stays_eager(cell, cli):
    theirs = "theirs = keras.Sequential([keras.layers.Dense(3)]); theirs.compile('sgd', 'mse')"
    train = "launcher.run(Mine, dir='run', set=['trainer.max_epochs=%d'])"
    load = "np.save('logits.npy', launcher.load('run/model-8')(X)['logits'])"
    for code in (IMPORTS, theirs, STILL_EAGER, CLASS, train % 1, STILL_EAGER):
        assert cell(code) is None, code
    for code in (
        CLASS + "    # a remark",
        train % 2,
        "launcher.evaluate('run')",
        load,
        STILL_EAGER,
    ):
        assert cell(code) is None, code
    expected = 2 * X @ variables("run")["out/kernel"] + variables("run")["out/bias"]
    np.testing.assert_allclose(np.load("logits.npy"), expected, atol=1e-6)
    assert cell(CLASS.replace("(scaled(x))", "(scaled(x) + 1)")) is None
    assert "the code of Mine has changed" in cell(train % 3)

    assert "FILE.py:Mine with --load RUN" in cli("eval", "run", status=2).err
    Path("saved.py").write_text(IMPORTS + CLASS)
    result = cli("eval", "saved.py:Mine", "--load", "run/model-8", "--json")
    assert json.loads(result.out)["count"] == 13
    assert "warning" not in result.err
    cli("export", "saved.py:Mine", "--load", "run", "--format", "frozen", "--out", "model.pb")
    cli("run", "saved.py:Mine", "--dir", "run", "--set", "trainer.max_epochs=3")


PROMPT = """
from tests.toys import Linear
class Options:
    def __init__(self, gain):
        self.gain = gain
OPTIONS = Options({"first": [2.0]})
def scaled(x, power=1):
    return OPTIONS.gain["first"][0] * x**power
class Mine(Linear):
    shift = 1
    def network(self, x):
        return super().network(scaled(x) + self.shift)
"""


@pytest.mark.cases(slow=["edit1", "edit2", "edit3"])
@pytest.mark.parametrize(
    "edit", [("2.0", "3.0"), ("power=1", "power=2"), ("shift = 1", "shift = 2"), (" + ", " - ")]
)
def test_any_edit_of_a_class_without_source_is_noticed(edit, monkeypatch):
    def defined(source):
        monkeypatch.setitem(sys.modules, "prompt", module := types.ModuleType("prompt"))
        exec(source, vars(module))
        return module.Mine

    launcher.run(defined(PROMPT), set=["trainer.max_epochs=1"])
    launcher.run(defined(f"# a remark\n{PROMPT}"), set=["trainer.max_epochs=1"])
    with pytest.raises(launcher.InputError, match="has changed"):
        launcher.run(defined(PROMPT.replace(*edit)))
