"""Op determinism and TensorFloat-32, as a GPU run has them."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import launcher
from launcher.assembly.request import Request
from launcher.compat.stock_dataflows import ending_workers
from launcher.compat.tensorflow_internals import set_determinism
from launcher.distributed.determinism import order_sums
from launcher.distributed.devices import Devices
from launcher.models import registry
from tests.harness.bare import bare_step, built_trainer
from tests.harness.compare_runs import differences
from tests.harness.pretend_gpus import pretend
from tests.support import ROOT, VARIANTS, sets, stats, tiny_config, validation_scores

EXAMPLES = [f"{ROOT}/examples/my_model.py:MyModel"]
MODELS = """
import json
import tensorflow as tf, tensorpack
from launcher import current_tower
from tests.toys import Linear

def upsampled(x):
    image = tf.image.resize(tf.reshape(x, [-1, 1, 1, 2]), (2, 2), "nearest", name="up")
    return tf.reduce_mean(image, [1, 2])

class Nearest(Linear):
    def network(self, x):
        return upsampled(super().network(x))

class OnTheCPU(Linear):
    def network(self, x):
        logits = super().network(x)
        with tf.device("/cpu:0"):
            return tf.image.adjust_contrast(logits[:, None, None], 2.0)[:, 0, 0] * 0 + logits

class InACond(Linear):
    def network(self, x):
        logits = super().network(x)
        return tf.cond(x[0, 0] > 0, lambda: upsampled(logits), lambda: logits)

class FrozenNorm(Linear):
    def network(self, x):
        logits = super().network(x)[:, None, None]
        return tensorpack.BatchNorm("bn", logits, training=False)[:, 0, 0]

class CountsInEvaluation(Linear):
    def network(self, x):
        if not self.training:
            x += 0 * tf.cast(tf.math.bincount(tf.cast(x > 0, tf.int32))[0], tf.float32)
        return super().network(x)

class Clocked(Linear):
    def network(self, x):
        return super().network(x) + 0 * tf.cast(tf.timestamp(name="now"), tf.float32)

class Pooled(Linear):
    def network(self, x):
        logits = tf.tile(super().network(x)[:, None, None], [1, 2, 2, 1])
        return tf.tanh(tf.nn.max_pool2d(tf.tanh(logits), 2, 2, "VALID"))[:, 0, 0]

class TwoConds(Linear):
    def network(self, x):
        a, b = (
            tf.cond(x[0, 0] < 99, lambda: tf.random.uniform([1000]), lambda: tf.zeros([1000]))
            for _ in range(2)
        )
        if self.training:
            current_tower().track(alike=tf.reduce_mean(tf.cast(tf.equal(a, b), tf.float32)))
        return super().network(x)

class Switches(Linear):
    def network(self, x):
        def note(x, training=self.training):
            on = tf.config.experimental.tensor_float_32_execution_enabled()
            with open("switch.jsonl", "a") as file:
                print(json.dumps([training, len(x), on]), file=file)
            return x
        return super().network(tf.ensure_shape(tf.numpy_function(note, [x], x.dtype), x.shape))
"""


@pytest.fixture(autouse=True)
def own_models():
    Path("mine.py").write_text(MODELS)


@pytest.fixture
def determinism():
    set_determinism(True)
    yield
    set_determinism(False)


@pytest.fixture
def on_a_gpu(spawn):
    def call(*arguments, status=0):
        process = spawn(*arguments, first=functools.partial(pretend, 1))
        assert process.wait() == status, process.output
        assert "Traceback" not in process.output
        return process.output

    return call


def config_of(name, trained):
    if name in EXAMPLES:
        return {key: tiny_config("vqvae")[key] for key in ("dataset", "trainer")}
    return tiny_config(name, trained)


def experiment_of(name):
    return name if name in EXAMPLES else name.split("/")[0]


@pytest.mark.cases(slow=["dcgan", "keras_classifier", "my_model", "ported_tensorpack", "sequences"])
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
@ending_workers()
def test_every_example_builds_for_gpus_under_determinism(path, determinism):
    (name,) = re.findall(r"launcher run examples/\w+\.py:(\w+)", path.read_text())
    with built_trainer(f"{path}:{name}", Request(), Devices(gpus=(0, 1)), fake=False) as built:
        assert len(built[1].tower_devices) == 2


@pytest.mark.slow
@pytest.mark.cases(
    extended=["classifier", "hovernet", "segmentation", "transformer", "vqvae/adversarial"]
)
@pytest.mark.parametrize("name", [*registry.BUILTIN, *VARIANTS, *EXAMPLES])
def test_every_model_trains_evaluates_and_builds_for_gpus_under_determinism(
    name, trained, determinism, cli
):
    experiment, config = experiment_of(name), config_of(name, trained)
    launcher.run(experiment, config=config, dir="run", set=["trainer.max_epochs=1"])
    assert launcher.evaluate("run")["count"] == 23
    if not name.startswith(("pixelcnn", "transformer", "diffusion")):
        cli("export", "run", "--format", "frozen", "--out", "model.pb")
    with built_trainer(experiment, Request(config), Devices(gpus=(0, 1)), fake=False) as built:
        assert len(built[1].tower_devices) == 2


@pytest.mark.parametrize(
    ("model", "op"),
    [
        ("Nearest", "up/ResizeNearestNeighbor_grad/ResizeNearestNeighborGrad"),
        ("InACond", "ResizeNearestNeighborGrad"),
        ("FrozenNorm", "frozen BatchNorm"),
        ("CountsInEvaluation", "Bincount"),
    ],
)
def test_an_op_with_no_deterministic_kernel_is_named_before_anything_is_written(
    model, op, on_a_gpu
):
    output = on_a_gpu("run", f"mine.py:{model}", "--dir", "run", status=2)
    assert op in output
    assert "trainer.deterministic=false" in output
    assert not Path("run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["mine.py:OnTheCPU"], ["mine.py:Nearest", "--set=trainer.deterministic=false"]]
)
def test_both_cures_work(arguments, on_a_gpu):
    assert "Finished" in on_a_gpu("run", *arguments)


def test_an_op_that_fails_only_as_it_runs_is_named_too(on_a_gpu):
    output = on_a_gpu("run", "mine.py:Clocked", status=2)
    assert "now (Timestamp)" in output
    assert "trainer.deterministic=false" in output


@pytest.mark.slow
def test_xla_compiles_around_max_pooling_under_determinism(determinism):
    trace = tf.compat.v1.RunMetadata()
    with bare_step("mine.py:Pooled", Request(set=["trainer.xla=true"])) as (step, _):
        step(options=tf.compat.v1.RunOptions(trace_level="FULL_TRACE"), run_metadata=trace)
    ran = [node.timeline_label for node in trace.step_stats.dev_stats[0].node_stats]
    assert any("MaxPoolGrad(" in label for label in ran)
    assert not any("TanhGrad(" in label for label in ran)


def test_random_ops_in_two_conds_draw_differently_under_determinism(determinism):
    rows = launcher.run("mine.py:TwoConds", dir="run")
    assert max(row["alike"] for row in rows) < 0.01


def switches():
    return {tuple(json.loads(line)) for line in Path("switch.jsonl").read_text().splitlines()}


@pytest.mark.slow
def test_only_training_uses_tf32_and_evaluation_meets_none_of_its_shapes(on_a_gpu):
    on_a_gpu("run", "mine.py:Switches", "--dir", "run")
    assert switches() == {(True, 8, True), (False, 4, False), (False, 5, False)}
    Path("switch.jsonl").unlink()
    scores = json.loads("{" + on_a_gpu("eval", "run", "--json").rpartition("{")[2])
    assert switches() == {(False, 4, False), (False, 5, False)}
    best = min(stats("run"), key=lambda row: row["validation_loss"])
    assert scores == pytest.approx({"count": 13} | validation_scores(best))


@pytest.mark.slow
def test_evaluation_avoids_the_shapes_of_later_phases_too(on_a_gpu):
    phases = "trainer.phases=[{epochs: 1, batch_size: 16}, {epochs: 1, batch_size: 8}]"
    on_a_gpu("run", "mine.py:Switches", *sets(phases, "trainer.eval_batch_size=8"))
    assert {size for training, size, _ in switches() if not training} == {4, 5}


@pytest.mark.slow
def test_a_gpu_run_in_the_same_process_leaves_a_cpus_evaluation_batches_whole():
    with built_trainer("mine.py:Switches", Request(), Devices(gpus=(0,)), fake=False):
        pass
    launcher.run("mine.py:Switches")
    assert {size for training, size, _ in switches() if not training} == {8, 5}


def after_a_run_at_batch_4():
    pretend(1)
    launcher.run("mine.py:Linear", set=["trainer.batch_size=4"])


@pytest.mark.slow
def test_an_earlier_run_in_the_process_does_not_change_a_later_ones_evaluation(spawn):
    assert spawn("run", "mine.py:Switches", first=after_a_run_at_batch_4).wait() == 0
    assert {size for training, size, _ in switches() if not training} == {4, 5}


@pytest.mark.slow
def test_the_key_turns_tf32_off(on_a_gpu):
    on_a_gpu("run", "mine.py:Switches", *sets("trainer.tf32=false"))
    assert {on for _, _, on in switches()} == {False}


@pytest.mark.slow
def test_an_export_is_checked_on_the_cpu(cli, monkeypatch):
    from launcher.inference import trained

    cli("run", "mine.py:Linear", "--dir", "run")
    monkeypatch.setattr(trained, "choose_devices", lambda *_: Devices(gpus=(0,)))
    seen, session_config = [], Devices.session_config
    monkeypatch.setattr(
        Devices, "session_config", lambda self: seen.append(self.gpus) or session_config(self)
    )
    cli("export", "run", "--format", "frozen", "--out", "model.pb")
    assert seen == [(), ()]


@pytest.mark.slow
def test_the_example_resumes_bit_for_bit_as_a_gpu_run_has_it(determinism, stop_after):
    run = functools.partial(launcher.run, EXAMPLES[0], config=config_of(EXAMPLES[0], None))
    run(dir="undisturbed")
    stop_after(3)
    with pytest.raises(launcher.Stopped):
        run(dir="run")
    run(dir="run")
    assert differences(Path("run"), Path("undisturbed")) == []


@pytest.mark.parametrize("total", [tf.add_n, lambda terms: sum(terms[1:], terms[0])])
def test_a_sum_is_the_same_whichever_of_its_terms_other_ops_still_hold(total):
    values = np.random.default_rng(0).random((4, 1000), np.float32)
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [values.size])
        terms = [-row for row in tf.unstack(tf.reshape(x, values.shape))]
        y = tf.abs(total(terms))
        order_sums(graph)
        with tf.compat.v1.Session() as session:
            for held in range(4):
                found, _ = session.run([y, terms[:held]], {x: values.ravel()})
                np.testing.assert_array_equal(found, values[0] + values[1] + values[2] + values[3])
