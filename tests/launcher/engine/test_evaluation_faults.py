"""An evaluation that crashes loses no training, and says what to change."""

import json
import time
from pathlib import Path

import pytest

from launcher.checkpoint.checkpoints import Checkpoints
from tests.harness.compare_runs import differences
from tests.support import sets, stats, tiny_config, toy, variables, write_config

FAULTY = """
import os, signal, time
import tensorflow as tf, tensorpack
from tests.toys import Linear
class Mine(Linear):
    def network(self, x):
        if not self.training and os.environ.get("FAULT") == "memory":
            x += tf.reduce_sum(tf.random.uniform([tf.cast(tf.shape(x)[0], tf.int64) * 2**44]))
        return super().network(x)
    def callbacks(self):
        def crash(callback):
            if os.environ.get("FAULT") == f"kill in epoch {callback.epoch_num}":
                os.kill(os.getpid(), signal.SIGKILL)
            if os.environ.get("FAULT") == f"raise in epoch {callback.epoch_num}":
                raise ZeroDivisionError
        def step():
            time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
            if stepper.global_step == int(os.environ.get("STOP_AT", -1)):
                raise tensorpack.StopTraining
        stepper = tensorpack.CallbackFactory()
        stepper._trigger_step = step
        return [tensorpack.CallbackFactory(trigger=crash), stepper]
"""
RUN = ["run", "mine.py:Mine", "--dir", "run"]


@pytest.fixture(autouse=True)
def model(in_tmp_path):
    Path("mine.py").write_text(FAULTY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_at", "step"), [(-1, 4), (3, 3)], ids=["a whole epoch", "an epoch that is cut short"]
)
def test_a_kill_in_evaluation_loses_no_step(stop_at, step, cli, spawn, monkeypatch):
    monkeypatch.setenv("STOP_AT", str(stop_at))
    cli(*RUN[:-1], "undisturbed")
    assert spawn(*RUN, env={"FAULT": "kill in epoch 1"}).wait() == -9
    assert variables("run")["global_step"] == step
    assert f"resuming at step {step:,}, in epoch 1" in cli(*RUN).err
    assert differences(Path("run"), Path("undisturbed")) == []


@pytest.mark.slow
def test_slow_steps_are_saved_before_every_evaluation(cli, monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "0.5")
    monkeypatch.setenv("FAULT", "raise in epoch 2")
    cli(*RUN, status=1)
    assert (variables("run")["global_step"], stats("run", "epoch_num")) == (8, [1])


def test_steps_that_cost_less_than_a_save_are_not_saved_twice(cli, monkeypatch):
    commit, steps = Checkpoints.commit, []

    def on_a_slow_disk(self, snapshot, *rest):
        steps.append(snapshot.state.step)
        time.sleep(1)
        commit(self, snapshot, *rest)

    monkeypatch.setattr(Checkpoints, "commit", on_a_slow_disk)
    cli(*toy("Linear"))
    assert steps == [4, 4, 8]


@pytest.mark.extended
def test_running_out_of_memory_in_evaluation_names_it_and_its_key(cli, monkeypatch):
    monkeypatch.setenv("FAULT", "memory")
    run = [*RUN, *sets("trainer.eval_batch_size=8")]
    for command in ([*run, *sets("trainer.max_epochs=1")], ["eval", "run"], [*run, "--dry-run"]):
        message = cli(*command, status=1).err
        assert "Out of memory in evaluation. Lower trainer.eval_batch_size" in message
        assert "Traceback" not in message
    assert variables("run")["global_step"] == 4


@pytest.mark.slow
def test_evaluation_builds_its_graph_once_without_the_weights_and_sees_each_epochs(
    cli, monkeypatch
):
    from launcher.models.base.predictor import Predictor

    graphs, open_session = [], Predictor._open

    def noted(predictor, signature):
        session = open_session(predictor, signature)
        graphs.append(session.graph)
        return session

    monkeypatch.setattr(Predictor, "_open", noted)
    config = tiny_config("resnet", trainer={"max_epochs": 3, "num_examples_to_generate": 0})
    cli("run", "resnet", "--config", write_config(config), "--dir", "run")
    assert len(graphs) == 3
    assert len(set(graphs)) == 1
    constants = [op.outputs[0] for op in graphs[0].get_operations() if op.type == "Const"]
    assert max(tensor.shape.num_elements() for tensor in constants) < 16
    losses = stats("run", "validation_loss")
    assert len(set(losses)) == 3
    for step, loss in zip((5, 10, 15), losses):
        assert json.loads(cli("eval", f"run/model-{step}", "--json").out)["loss"] == loss


@pytest.mark.slow
def test_evaluation_follows_an_attribute_that_a_callback_changes(cli):
    Path("gain.py").write_text("""
import tensorflow as tf, tensorpack
from launcher import Mean, current_tower
from tests.toys import Linear
class Mine(Linear):
    gain = 1.0
    def build_graph(self, x, y):
        current_tower().report(gain=tf.constant(self.gain))
        return super().build_graph(x, y)
    def metrics(self):
        return [Mean("loss", "gain")]
    def callbacks(self):
        return [tensorpack.CallbackFactory(trigger=lambda _: setattr(self, "gain", self.gain * 2))]
""")
    cli("run", "gain.py:Mine", "--dir", "run", *sets("trainer.max_epochs=3"))
    assert stats("run", "validation_gain") == [1, 2, 4]
