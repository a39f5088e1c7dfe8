"""What a user who knows tensorpack finds in a run, and what the run gives back afterwards."""

import logging
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tfv1
import tensorpack

import launcher
from launcher.assembly.request import Request
from tests.harness.bare import built_trainer
from tests.harness.compare_runs import differences
from tests.support import TOYS, stats, toy, variables
from tests.toys import Existing, Linear, existing_dataflow


@pytest.mark.parametrize(("name", "best"), [("Linear", "MinSaver"), ("Maximised", "MaxSaver")])
def test_the_train_config_holds_tensorpacks_classes_under_their_own_names(name, best):
    with built_trainer(f"{TOYS}:{name}", Request(), fake=False) as (config, _):
        found = {type(callback).__name__: callback for callback in config.callbacks}
    for stock in ("ModelSaver", best, "InferenceRunner", "ScheduledHyperParamSetter"):
        assert isinstance(found[stock], getattr(tensorpack, stock))


class Recorder(tensorpack.Callback):
    """Writes down its hooks, with tensorpack's counters, and keeps that over a restart."""

    state_name = "recorder"
    calls = []

    def get_state(self):
        return Recorder.calls

    def set_state(self, state):
        Recorder.calls = state

    def _trigger_step(self):
        Recorder.calls.append(["step", self.epoch_num, self.local_step, self.global_step])

    def _trigger_epoch(self):
        Recorder.calls.append(["epoch", self.epoch_num, self.local_step, self.global_step])


class Recorded(Linear):
    def callbacks(self):
        return [Recorder()]


@pytest.mark.slow
def test_a_stateful_callback_sees_each_step_and_epoch_once_across_restarts(stop_after):
    stop_after(1, 2)
    for _ in range(2):
        Recorder.calls = []
        with pytest.raises(launcher.Stopped):
            launcher.run(Recorded, set=["trainer.steps_per_epoch=2"])
    Recorder.calls = []
    launcher.run(Recorded, set=["trainer.steps_per_epoch=2"])
    assert Recorder.calls == [
        ["step", 1, 0, 1],
        ["step", 1, 1, 2],
        ["epoch", 1, 1, 2],
        ["step", 2, 0, 3],
        ["step", 2, 1, 4],
        ["epoch", 2, 1, 4],
    ]


class Constructed(launcher.Experiment, Existing):
    """Has a constructor of its own, and a training DataFlow that works in threads."""

    defaults = {"trainer": {"batch_size": 8, "steps_per_epoch": 4, "max_epochs": 1}}

    def __init__(self, config):
        super().__init__(config)
        self.examples = 32

    def dataflow(self, training):
        flow = existing_dataflow(self.examples)
        if not training:
            return flow
        return tensorpack.MultiThreadMapData(flow, 2, lambda point: point, buffer_size=4)


def test_a_model_with_a_constructor_trains_on_a_parallel_stock_dataflow():
    (row,) = launcher.run(Constructed)
    assert row["global_step"] == 4
    assert launcher.evaluate("runs/Constructed") == {
        "count": 32,
        "loss": pytest.approx(row["validation_loss"]),
    }


def test_a_call_gives_back_the_loggers_the_signal_handlers_and_sys_path():
    def borrowed():
        loggers = [logging.getLogger(name) for name in ("", "tensorflow", "tensorpack", "PIL")]
        return (
            [(list(logger.handlers), logger.propagate, logger.level) for logger in loggers],
            [signal.getsignal(number) for number in sorted(signal.valid_signals())],
            list(sys.path),
            tensorpack.logger.get_logger_dir(),
        )

    Path("neighbour.py").write_text("GAIN = 2")
    Path("mine.py").write_text(
        "from tests.toys import Linear\n"
        "class Mine(Linear):\n"
        "    def network(self, x):\n"
        "        return __import__('neighbour').GAIN * super().network(x)\n"
    )
    logging.getLogger("PIL").addHandler(handler := logging.NullHandler())
    before = borrowed()
    launcher.run("mine.py:Mine")
    assert borrowed() == before
    del sys.modules["neighbour"]
    launcher.evaluate("runs/Mine")
    assert borrowed() == before
    logging.getLogger("PIL").removeHandler(handler)


@pytest.mark.parametrize("name", ["model-8", "min-validation_loss", "stats.json", "state"])
def test_the_oracle_of_exactness_finds_a_difference_of_one_bit(name, cli):
    cli(*toy("Linear"))
    shutil.copytree("run", "altered")
    assert differences(Path("run"), Path("altered")) == []
    if name == "state":
        path = Path("altered/model-8.state.json")
        path.write_text(path.read_text().replace('"skipped_steps": 0', '"skipped_steps": 1'))
        found = differences(Path("run"), Path("altered"))
        assert found == ["model-8.state.json: launcher.decisions"]
        return
    if name == "stats.json":
        loss, path = stats("run", "loss")[0], Path("altered/stats.json")
        path.write_text(path.read_text().replace(repr(loss), repr(float(np.nextafter(loss, 0)))))
        assert differences(Path("run"), Path("altered")) == ["stats.json"]
        return
    arrays = variables(f"run/{name}")
    arrays["linear/W"].view(np.int32)[0, 0] ^= 1
    with tfv1.Graph().as_default(), tfv1.Session() as session:
        saved = {key: tfv1.Variable(value) for key, value in arrays.items()}
        session.run(tfv1.global_variables_initializer())
        tfv1.train.Saver(saved).save(session, f"altered/{name}", write_state=False)
    assert differences(Path("run"), Path("altered")) == [f"{name}: linear/W"]
