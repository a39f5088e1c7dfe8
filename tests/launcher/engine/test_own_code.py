"""A user's own file: its edits, its import, its callbacks and its optimiser."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, contents, save_image, sets, stats, toy, variables

SHORT = sets(
    "trainer.max_epochs=1",
    "trainer.steps_per_epoch=2",
    "dataset.limit_train=40",
    "dataset.limit_val=8",
)


def test_using_a_run_whose_source_was_edited_is_refused_unless_the_new_code_is_named(cli):
    source = (ROOT / "examples/my_model.py").read_text()
    Path("mine.py").write_text(source)
    cli("run", "mine.py:MyModel", "--dir", "run", *SHORT)
    shutil.copytree("run", "runs/MyModel")
    cli("export", "run", "--format", "npz", "--out", "weights.npz")
    commands = [
        ["eval", "run"],
        ["eval", "mine.py:MyModel"],
        ["predict", "run", save_image("photo.png")],
        ["export", "run", "--format", "frozen", "--out", "model.pb"],
    ]
    Path("mine.py").write_text(source + "# a remark\n")
    assert "warning" not in cli(*commands[0]).err
    Path("mine.py").write_text(source.replace("/ 255 - 0.5", "/ 25"))
    for command in commands:
        assert "The code of MyModel has changed" in cli(*command, status=2).err
    assert "has changed" in cli("eval", "mine.py:MyModel", "--load", "weights.npz").err
    student = ["run", "mine.py:MyModel", "--dir", "student", *SHORT]
    student += sets("trainer.distillation.teacher=run")
    assert "that this run builds on" in cli(*student, status=2).err
    cli(*student, "--allow-changes")


PROJECT = {
    "mine.py": """
import plots, shapes.gains
from tests.toys import Linear
OPTIONS = {}
OPTIONS["shift"] = 1
class Mine(Linear):
    def network(self, x):
        from lazy import POWER
        return super().network(shapes.gains.gain() * x**POWER + OPTIONS["shift"])
""",
    "plots.py": "COLOUR = 1",
    "lazy.py": "POWER = 1",
    "shapes/gains.py": "from .deep import SCALE\ndef gain(): return 1 * SCALE",
    "shapes/deep.py": "SCALE = 1\nif __name__ == '__main__': print(0)",
}


def test_an_edit_of_any_project_file_that_the_model_imports_is_a_change(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("shapes").mkdir()
    for name, text in PROJECT.items():
        Path(name).write_text(text)
    command = ["run", "mine.py:Mine", "--dir", "run"]
    cli(*command)
    for name, text in PROJECT.items():
        Path(name).write_text(text.replace("1", "2"))
        if name == "plots.py":  # which the class does not use
            cli(*command)
        else:
            shown = f"code of {name.replace('mine.py', 'Mine')} has changed"
            assert shown in cli(*command, status=2).err
            assert shown in cli("eval", "run", status=2).err
        Path(name).write_text(text.replace("print(0)", "print(9)") + "\n# a remark")
    cli("eval", "run")
    Path("lazy.py").write_text("POWER = 3")
    sys.modules.pop("lazy")
    cli(*command, "--allow-changes", *sets("trainer.max_epochs=3"))
    assert json.loads(Path("run/status.json").read_text())["best"]["epoch_num"] == 3


UNGUARDED = """
import launcher
from tests.toys import Linear
class Mine(Linear):
    pass
try:
    launcher.run(Mine, dir="run", force=True)
except Exception:
    pass
open("the script went on", "a").write("once")
"""


@pytest.mark.slow
def test_eval_does_not_run_a_script_that_has_no_guard(cli):
    Path("script.py").write_text(UNGUARDED)
    subprocess.run([sys.executable, "script.py"], check=True, capture_output=True)
    before = contents("run")
    result = cli("eval", "run", "--json")
    assert json.loads(result.out)["loss"] == pytest.approx(stats("run", "validation_loss")[-1])
    assert '__name__ == "__main__"' in result.err
    assert contents("run") == before
    assert Path("the script went on").read_text() == "once"


CLEARING = """
import shutil
from launcher import run as train
from tests.toys import Linear
class Mine(Linear):
    pass
shutil.rmtree("run", ignore_errors=True)
train(Mine, dir="run")
"""


def test_a_script_without_a_guard_that_clears_its_run_is_not_imported(cli):
    Path("clearing.py").write_text(CLEARING)
    subprocess.run([sys.executable, "clearing.py"], check=True, capture_output=True)
    before = contents("run")
    assert '__name__ == "__main__"' in cli("eval", "run", status=2).err
    assert contents("run") == before


@pytest.mark.parametrize(
    ("target", "line"),
    [
        ("early:Mine", "launcher.run('vae', dir='other')"),
        ("early:Mine", "launcher.evaluate('run')"),
        ("early.py:Mine", "getattr(launcher, 'run')('vae', dir='other')"),
        ("early.py:Mine", "raise SystemExit(0)"),
    ],
)
def test_a_script_whose_class_cannot_be_had_without_running_it_is_refused(
    target, line, cli, monkeypatch
):
    Path("early.py").write_text(f"import launcher\n{line}\n{UNGUARDED.partition('try:')[0]}")
    monkeypatch.syspath_prepend(".")
    assert '__name__ == "__main__"' in cli("run", target, status=2).err
    assert not {"run", "runs", "other"} & {path.name for path in Path().iterdir()}


COUNTING = """
import tensorpack
from tests.toys import Linear
class Counter(tensorpack.Callback):
    def __init__(self, name):
        self.state_name, self.count = name, 0
    def get_state(self):
        return self.count
    def set_state(self, state):
        self.count = state
    def _trigger(self):
        self.count += 1
        self.trainer.monitors.put_scalar("count", self.count)
class Mine(Linear):
    def callbacks(self):
        return [%s]
"""


@pytest.mark.parametrize(
    ("callbacks", "shown"),
    [
        (
            "Counter('mine'), Counter('mine')",
            "'mine' of the callback Counter is that of the callback Counter too",
        ),
        (
            "Counter('mine'), tensorpack.PeriodicTrigger(Counter('mine'), every_k_epochs=2)",
            "'mine'",
        ),
        ("Counter(1)", "Make it a string"),
        *(
            (f"Counter('{name}')", f"'{name}' of the callback Counter is the launcher's own")
            for name in (
                "best",
                "history",
                "cursor",
                "made_under",
                "epoch_figures",
                "early_stopping",
            )
        ),
    ],
)
def test_a_state_name_that_is_taken_is_refused_before_anything_is_written(callbacks, shown, cli):
    Path("mine.py").write_text(COUNTING % callbacks)
    assert (
        shown
        in cli("run", "mine.py:Mine", *sets("trainer.early_stopping.patience=2"), status=2).err
    )
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_callback_inside_a_stock_wrapper_keeps_its_state(cli):
    Path("mine.py").write_text(
        COUNTING % "tensorpack.PeriodicTrigger(Counter('mine'), every_k_epochs=2)"
    )
    for epochs in (2, 4):
        cli("run", "mine.py:Mine", *sets(f"trainer.max_epochs={epochs}"))
    assert stats("runs/Mine", "count") == [None, 1, None, 2]


OWN_OPTIMIZER = """
import tensorflow.compat.v1 as tf
from launcher import ModelSettings
from tests.toys import Linear, ToySettings
class Settings(ToySettings):
    learning_rate: float = ModelSettings.model_fields["learning_rate"].default
class Mine(Linear):
    Settings = Settings
    def optimizer(self):
        return tf.train.GradientDescentOptimizer(%s)
"""
VARIABLE = "tf.get_variable('learning_rate', initializer=0.01, trainable=False)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("assignments", "rates"),
    [
        ([], [0.01, 0.01]),
        (["model.learning_rate=0.001"], [0.001, 0.001]),
        (["trainer.phases=[{epochs: 1}, {epochs: 1, learning_rate: 0.001}]"], [0.01, 0.001]),
        (["trainer.phases=[{epochs: 1, learning_rate: 0.001}, {epochs: 1}]"], [0.001, 0.01]),
        (["trainer.schedule={type: step, every: 1, factor: 0.5}"], [0.01, 0.005]),
        (
            ["trainer.schedule={type: step, every: 1, factor: 0.5}", "model.learning_rate=0.001"],
            [0.001, 0.0005],
        ),
    ],
)
def test_an_own_optimiser_takes_any_rate_that_is_given_and_otherwise_keeps_its_own(
    assignments, rates, cli, stop_after
):
    Path("mine.py").write_text(OWN_OPTIMIZER % VARIABLE)
    stop_after(2)
    cli("run", "mine.py:Mine", "--dir", "run", *sets(*assignments), status=143)
    cli("run", "mine.py:Mine", "--dir", "run", "--config", "run/config.json")
    assert stats("run", "learning_rate") == rates
    phases = [{"epochs": 1, "learning_rate": rate} for rate in rates]
    cli(
        *toy(
            "Linear",
            "trainer.optimizer=momentum",
            "trainer.momentum=0",
            f"trainer.phases={phases}",
            dir="plain",
        )
    )
    assert variables("run")["linear/W"] == pytest.approx(variables("plain")["linear/W"], rel=1e-5)


@pytest.mark.slow
def test_giving_the_default_rate_to_an_own_optimiser_is_a_change(cli):
    Path("mine.py").write_text(OWN_OPTIMIZER % VARIABLE)
    cli("run", "mine.py:Mine")
    assert (
        "was None, is now 0.001"
        in cli("run", "mine.py:Mine", *sets("model.learning_rate=0.001"), status=2).err
    )


@pytest.mark.parametrize(
    "assignment", ["model.learning_rate=0.001", "trainer.schedule.type=cosine"]
)
def test_a_rate_that_cannot_reach_an_own_optimiser_is_refused(assignment, cli):
    Path("mine.py").write_text(OWN_OPTIMIZER % "0.01")
    assert (
        "variable called learning_rate"
        in cli("run", "mine.py:Mine", *sets(assignment), status=2).err
    )
    assert not Path("runs").exists()


def test_an_own_optimiser_may_read_the_rate_itself(cli):
    Path("mine.py").write_text(OWN_OPTIMIZER % "self.settings.learning_rate")
    cli("run", "mine.py:Mine", "--dir", "run", *sets("model.learning_rate=0.02"))
    cli(
        *toy(
            "Linear",
            "trainer.optimizer=momentum",
            "trainer.momentum=0",
            "model.learning_rate=0.02",
            dir="plain",
        )
    )
    assert variables("run")["linear/W"] == pytest.approx(variables("plain")["linear/W"], rel=1e-5)


@pytest.mark.slow
def test_a_given_rate_is_where_a_stock_schedule_of_an_own_optimiser_begins(cli, stop_after):
    stock = "    def callbacks(self):\n        return [Setter('learning_rate', [(2, 0.002)])]\n"
    Path("mine.py").write_text(
        "from tensorpack import ScheduledHyperParamSetter as Setter"
        + OWN_OPTIMIZER % VARIABLE
        + stock
    )
    stop_after(10)
    for status in (143, 0):
        cli(
            "run",
            "mine.py:Mine",
            *sets("model.learning_rate=0.001", "trainer.max_epochs=3"),
            status=status,
        )
    assert stats("runs/Mine", "learning_rate")[::2] == [0.001, 0.002]


@pytest.mark.slow
def test_a_run_goes_on_after_its_own_optimiser_is_removed(cli):
    source = OWN_OPTIMIZER % VARIABLE
    Path("mine.py").write_text(source)
    cli("run", "mine.py:Mine")
    Path("mine.py").write_text(source.partition("    def optimizer")[0])
    cli("run", "mine.py:Mine", *sets("trainer.max_epochs=3"), "--allow-changes")
    assert stats("runs/Mine", "learning_rate") == [0.01, 0.01, 0.001]


@pytest.mark.cases(slow=["the rate is removed"])
@pytest.mark.parametrize(
    ("callbacks", "first", "then", "rates"),
    [
        ("", "0.3", "null", [0.3, 0.01]),
        ("Setter('learning_rate', [(50, 0.002)])", "null", "0.0001", [0.01, 0.0001]),
    ],
    ids=["the rate is removed", "it is lowered under a stock setter"],
)
def test_an_allowed_change_of_the_rate_reaches_an_own_optimiser(callbacks, first, then, rates, cli):
    imports = "from tensorpack import ScheduledHyperParamSetter as Setter"
    method = f"    def callbacks(self):\n        return [{callbacks}]\n"
    Path("mine.py").write_text(imports + OWN_OPTIMIZER % VARIABLE + method)
    for epochs, rate in enumerate((first, then), 1):
        keys = sets(f"model.learning_rate={rate}", f"trainer.max_epochs={epochs}")
        cli("run", "mine.py:Mine", *keys, "--allow-changes")
    assert stats("runs/Mine", "learning_rate") == rates
