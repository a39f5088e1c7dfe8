"""An existing ModelDesc: its constructor, its ScalarStats, its summaries, its use of the step."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as tfv1
import tensorpack
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorpack.tfutils import get_global_step_var

import launcher
from launcher import Experiment, current_tower
from tests.support import logged_steps, stats, stream_order, variables
from tests.toys import TRAINERS, Known, Rows, X, Y


class Scaled(tensorpack.ModelDesc):
    gain = 1

    def __init__(self, gain=3, learning_rate=7):
        super().__init__()
        self.gain, self.offset = gain, learning_rate

    def inputs(self):
        return [tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([None, 2], name="y")]

    def build_graph(self, x, y):
        tf.reduce_mean(self.gain * y + getattr(self, "offset", 0), name="score")
        tf.reduce_mean(x**2, name="power")
        return tf.reduce_mean(tensorpack.FullyConnected("linear", x, 1), name="cost")


class Port:
    defaults = {"trainer": {"batch_size": 8, "steps_per_epoch": 1, "max_epochs": 1}}
    best_metric = "score"

    def dataflow(self, training):
        return Rows(13, training)

    def metrics(self):
        return [tensorpack.ScalarStats("score"), tensorpack.ScalarStats(["power:0"], prefix="val")]


class Gain(launcher.ModelSettings):
    gain: int = 5


class Plain(Port, Experiment, Scaled):
    pass


class Reversed(Port, Scaled, Experiment):
    pass


class Configured(Plain):
    Settings = Gain


class Extended(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.gain *= 2


class Explicit(Plain):
    def __init__(self, config):
        Scaled.__init__(self, 4)
        super().__init__(config)


@pytest.mark.parametrize(
    ("model", "gain"), [(Plain, 3), (Reversed, 3), (Configured, 5), (Extended, 6), (Explicit, 4)]
)
def test_an_existing_constructor_is_called_with_the_settings_that_it_names(model, gain):
    (row,) = launcher.run(model, dir="run")
    expected = pytest.approx(gain * Y[:13].mean() + 7)
    assert row["validation_score"] == expected
    assert launcher.evaluate("run")["score"] == expected


def test_a_constructor_whose_argument_is_unknown_is_refused():
    needy = type("Needy", (Scaled,), {"__init__": lambda self, depth: None})
    with pytest.raises(launcher.InputError, match="Needy.__init__ needs depth. Declare that"):
        launcher.run(type("Mine", (Port, Experiment, needy), {}))


class WithAStockRunner(Plain):
    def callbacks(self):
        points = tensorpack.DataFromList(list(zip(X[:13], Y[:13])), shuffle=False)
        mapped = tensorpack.MultiThreadMapData(points, 2, list, buffer_size=4)
        batches = tensorpack.BatchData(mapped, 6, remainder=True)
        return [tensorpack.InferenceRunner(batches, tensorpack.ScalarStats("power", "stock"))]


@pytest.mark.slow
def test_scalar_stats_are_exact_at_any_batch_size_under_their_own_names():
    power = pytest.approx(np.mean(X[:13] ** 2))
    launcher.run(WithAStockRunner, dir="run", set=["trainer.max_epochs=2"])
    assert stats("run", "validation_val_power") + stats("run", "stock_power") == [power] * 4
    for size in (1, 6, 12):
        scores = launcher.evaluate("run", set=[f"trainer.eval_batch_size={size}"])
        score = pytest.approx(3 * Y[:13].mean() + 7)
        assert scores == {"count": 13, "score": score, "val_power": power, "stock_power": power}


def test_eval_gives_the_figures_of_a_stock_runner_that_is_the_only_evaluation():
    class Mine(Known):
        best_metric = "cost"

        def build_graph(self, x, y):
            return tf.identity(super().build_graph(x, y), "cost")

        def dataflow(self, training):
            return Rows(64, True) if training else None

        def callbacks(self):
            batches = tensorpack.BatchData(tensorpack.DataFromList(list(zip(X[:13], Y[:13]))), 6)
            runner = tensorpack.InferenceRunner(batches, tensorpack.ScalarStats("cost"))
            return [tensorpack.PeriodicTrigger(runner, every_k_epochs=2)]

    launcher.run(Mine, dir="run", set=["trainer.moving_average_decay=0.9"])
    cost = pytest.approx(np.mean((X[:13] @ variables("run")["average/w"] - Y[:13]) ** 2))
    assert stats("run", "validation_cost") == [None, cost]
    assert launcher.evaluate("run") == {"count": 13, "cost": cost}


class Summarising(Known):
    def build_graph(self, x, y):
        tf.summary.scalar("highest", tf.reduce_max(x), step=tfv1.train.get_global_step())
        tf.summary.histogram("inputs", x)
        tf.summary.image("picture", x[None, :, :, None])
        return super().build_graph(x, y)


def test_tensorflow_2s_summaries_reach_tensorboard():
    write = tf.summary.write
    launcher.run(Summarising, dir="run", set=["trainer.cpu_towers=2"])
    first_tower = stream_order(64, 64).reshape(8, 8)[[3, 7], :4]
    assert stats("run", "highest") == pytest.approx(X[first_tower].max((1, 2)))
    assert len(logged_steps("run", "highest")) == 2
    events = EventAccumulator("run").Reload()
    assert tf.make_ndarray(events.Tensors("inputs")[-1].tensor_proto)[:, 2].sum() == 12
    assert events.SummaryMetadata("picture").plugin_data.plugin_name == "images"
    assert tf.summary.write is write


class Timed(Known):
    best_metric = "step"
    served_outputs = ("step", "word")

    def build_graph(self, x, y):
        train = tfv1.train
        steps = [train.get_global_step(), train.get_or_create_global_step(), get_global_step_var()]
        words = tf.lookup.KeyValueTensorInitializer([0, 1], [10.0, 20.0])
        word = tf.lookup.StaticHashTable(words, -1).lookup(tf.cast(x[:, 0] > 0, tf.int32))
        current_tower().report(step=tf.cast(sum(steps), tf.float32) / 3 + 0 * word, word=word)
        return super().build_graph(x, y)

    def metrics(self):
        return [launcher.Mean("step", "word")]


def test_evaluation_and_export_have_the_checkpoints_global_step_and_their_tables(cli):
    words = np.where(X[:13, 0] > 0, 20, 10)
    launcher.run(Timed, dir="run", set=["trainer.cpu_towers=2"])
    assert stats("run", "validation_step") == [4, 8]
    assert launcher.evaluate("run") == {
        "count": 13,
        "step": 4,
        "word": pytest.approx(words.mean()),
    }
    cli("export", "run/model-8", "--format", "npz", "--out", "weights.npz")
    assert launcher.load(Timed, load="weights.npz")(X[:1])["step"] == [8]
    cli("export", "run", "--format", "frozen", "--out", "model.pb")
    with tf.Graph().as_default(), tfv1.Session() as session:
        tf.import_graph_def(tfv1.GraphDef.FromString(Path("model.pb").read_bytes()), name="")
        step, word = session.run(["step:0", "word:0"], {"x:0": X[:13]})
    assert (step.tolist(), word.tolist()) == ([4] * 13, words.tolist())


def test_a_mistake_in_the_evaluation_graph_is_found_before_the_first_step(tmp_path):
    class Mine(Known):
        def metrics(self):
            return [launcher.Mean("accuracy")]

    with pytest.raises(launcher.InputError, match="Mine has no output accuracy"):
        launcher.run(Mine)
    assert not list(tmp_path.iterdir())


class Assigning(Known):
    """Tracks three variables: one that an update op, one a setter, and one a callback changes."""

    def build_graph(self, x, y):
        count, beta, level, noise = (
            tfv1.get_variable(name, initializer=1.0, trainable=False)
            for name in ("count", "beta", "level", "noise")
        )
        seen = {"count": count + 0, "beta": beta + 0, "level": level + 0}
        current_tower().track(**seen)
        current_tower().report(**seen)
        loss = super().build_graph(x, y)
        if self.training:
            with tf.control_dependencies(list(seen.values())):
                for update in (count.assign_add(1), noise.assign_add(tf.random.normal([]))):
                    tfv1.add_to_collection(tfv1.GraphKeys.UPDATE_OPS, update)
        return loss

    def metrics(self):
        return [launcher.Mean("loss", "beta")]

    def callbacks(self):
        def double():
            (level,) = tfv1.global_variables("level")
            return level.assign(2 * level).op

        setter = tensorpack.ScheduledHyperParamSetter("beta", [(1, 0)])
        return [setter, tensorpack.RunOp(double, run_before=False)]


def test_what_a_users_own_ops_assign_reaches_every_tower_and_resumes(resumes_exactly):
    resumes_exactly(Assigning, 2, set=["trainer.cpu_towers=2", "trainer.moving_average_decay=0.9"])
    assert stats("run", "count") == [2.5, 6.5]
    assert stats("run", "beta") == stats("run", "validation_beta") == [1, 0]
    assert stats("run", "level") == [1, 2]


def test_on_shared_variables_only_the_first_towers_update_ops_run():
    launcher.run(Assigning, dir="run", set=TRAINERS["parameter-server"])
    assert variables("run")["count"] == 1 + 8


def test_a_batchs_noise_and_assignments_in_evaluation_are_refused_before_training():
    class Noisy(Known):
        def build_graph(self, x, y):
            return super().build_graph(x + tf.random.normal([3], name="jitter"), y)

    class Unguarded(Known):
        def build_graph(self, x, y):
            tfv1.get_variable("seen", initializer=0.0, trainable=False).assign_add(1)
            return super().build_graph(x, y)

    with pytest.raises(launcher.InputError, match="(?s)on the batch size.*jitter/RandomStandard"):
        launcher.run(Noisy)
    assert not Path("runs").exists()
    assert len(launcher.run(Noisy, set=["trainer.deterministic=false"])) == 2
    with pytest.raises(launcher.InputError, match="seen is a plain tensor"):
        launcher.run(Unguarded)


@pytest.mark.slow
def test_operators_compare_the_values_of_tensors_and_variables_wherever_the_model_is_built():
    class Comparing(Known):
        def build_graph(self, x, y):
            assert x not in [y]
            one = tfv1.get_variable("one", initializer=1.0, trainable=False)
            same = tf.cast((tf.sign(x[:, 0]) != -1) & (one == 1), tf.float32)
            current_tower().report(same=same)
            current_tower().track(same=tf.reduce_mean(same))
            return super().build_graph(x, y)

        def metrics(self):
            return [launcher.Mean("loss", "same")]

    keys = ["trainer.cpu_towers=2", "trainer.steps_per_epoch=8", "trainer.max_epochs=1"]
    (row,), positive = launcher.run(Comparing, dir="run", set=keys), X[:, 0] > 0
    assert row["same"] == pytest.approx(positive.mean())
    assert row["validation_same"] == pytest.approx(positive[:13].mean())
    assert launcher.load("run")(X)["same"].tolist() == positive.tolist()


@pytest.mark.slow
def test_a_function_setter_on_an_own_kind_of_param_is_not_applied_again(resumes_exactly):
    class OwnParam(tensorpack.GraphVarParam):
        pass

    class Halving(Assigning):
        def callbacks(self):
            return [tensorpack.HyperParamSetterWithFunc(OwnParam("beta"), lambda _, x: x / 2)]

    resumes_exactly(Halving, 2)
    assert stats("run", "beta") == [0.5, 0.25]  # tensorpack also applies it before training
