"""Tensorpack's parallel DataFlows, as a ported script has them."""

import json
import multiprocessing
import os
import random
import re
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorpack
from tensorpack import dataflow as df
from tensorpack import imgaug

import launcher
from launcher.compat import stock_dataflows
from tests.support import saved_step, sets, stats

COUNT = 83


def numbers():
    return df.DataFromList([[float(number)] for number in range(COUNT)], shuffle=False)


def with_negatives():
    return df.ConcatData([numbers(), df.DataFromList([[-1.0]] * 5)])


def drop_negatives(point):
    return point if point[0] >= 0 else None


def same(point):
    time.sleep(0.002 * (point[0] % 7 == 0))  # so that workers finish out of order
    return point


class Everyone(launcher.Metric):
    def measure(self, values):
        self.keep("values", values)

    def scores(self):
        return {"each_once": sorted(self.kept("values")) == list(range(COUNT))}


class Counting(launcher.Experiment):
    defaults = {"trainer": {"batch_size": 8, "steps_per_epoch": 2, "max_epochs": 3}}

    def inputs(self):
        return [tf.TensorSpec([None], tf.float32, "number")]

    def build_graph(self, number):
        return tf.reduce_mean(number * tf.compat.v1.get_variable("w", initializer=1.0))

    def metrics(self):
        return [launcher.Mean("loss"), Everyone("number")]

    def dataflow(self, training):
        return self.flow()


def counting(flow):
    return type("Mine", (Counting,), {"flow": staticmethod(flow)})


class Endless(df.DataFlow):
    def __len__(self):
        return COUNT

    def __iter__(self):
        return ([step % COUNT] for step in range(10**12))


FLOWS = {
    "threads": lambda: df.MultiThreadMapData(numbers(), 3, same, buffer_size=20),
    "strict threads, batched": lambda: df.BatchData(
        df.MultiThreadMapData(numbers(), 3, same, buffer_size=20, strict=True), 10, remainder=True
    ),
    "a map that filters": lambda: df.MultiThreadMapData(with_negatives(), 2, drop_negatives),
    "mapping processes": lambda: df.MultiProcessMapData(numbers(), 2, same, buffer_size=20),
    "a runner": lambda: df.MultiProcessRunner(df.MapData(numbers(), same), 8, 3),
    "a ZMQ runner": lambda: df.MultiProcessRunnerZMQ(df.MapData(numbers(), same), 3),
    "a runner over a filter": lambda: df.MultiProcessRunnerZMQ(
        df.MapData(with_negatives(), drop_negatives), 1
    ),
    "a local shuffle": lambda: df.LocallyShuffleData(numbers(), 20),
    "a thread runner": lambda: df.MultiThreadRunner(lambda: df.MapData(numbers(), same), 8, 3),
    "endless, with a length": Endless,
    "batches without their remainder": lambda: df.BatchData(numbers(), 10),
    "batches by shape": lambda: df.BatchDataByShape(
        df.MapDataComponent(numbers(), np.float32), 10, 0
    ),
}


@pytest.mark.cases(
    slow=[
        "threads",
        "strict threads, batched",
        "a map that filters",
        "mapping processes",
        "a ZMQ runner",
        "a local shuffle",
        "endless, with a length",
        "batches without their remainder",
    ]
)
@pytest.mark.cases(extended=["a thread runner"])
@pytest.mark.parametrize("name", FLOWS)
def test_every_validation_pass_counts_each_example_once_and_no_worker_is_left(name):
    before = set(multiprocessing.active_children())
    launcher.run(counting(FLOWS[name]), dir="run")
    assert stats("run", "validation_each_once") == [1, 1, 1]
    scores = launcher.evaluate("run")
    assert (scores["count"], scores["each_once"]) == (COUNT, 1)
    assert set(multiprocessing.active_children()) == before


def test_a_validation_flow_that_never_ends_or_outruns_its_length_is_refused():
    with pytest.raises(launcher.InputError, match="never ends, because of its RepeatedData"):
        launcher.run(counting(lambda: df.RepeatedData(numbers(), -1)))
    short = type("Short", (df.ProxyDataFlow,), {"__len__": lambda _: 80})
    with pytest.raises(launcher.InputError, match="length of 80, but yields 83"):
        launcher.run(counting(lambda: short(numbers())))


def shuffled():
    return df.DataFromList([[np.full((2, 2), n, np.float32)] for n in range(21)])


def jitter(point):
    return [point[0] + np.random.rand() + random.random()]


def noise_in_a_closure():
    noise = imgaug.AugmentorList([imgaug.GaussianNoise(clip=False), imgaug.Flip(horiz=True)])
    return lambda point: jitter([noise.augment(point[0])])


def with_a_generator_of_its_own():
    rng = np.random.default_rng(0)
    return df.MapData(shuffled(), lambda point: [point[0] + rng.random()])


TRAINING_FLOWS = {
    "augmented batches": lambda: df.BatchData(
        df.AugmentImageComponent(df.MapData(shuffled(), jitter), [imgaug.GaussianNoise()]), 5
    ),
    "mapping processes": lambda: df.MultiProcessMapData(
        shuffled(), 2, noise_in_a_closure(), buffer_size=6
    ),
    "one worker": lambda: df.MultiProcessRunnerZMQ(df.MapData(shuffled(), noise_in_a_closure()), 1),
    "a local shuffle": lambda: df.LocallyShuffleData(shuffled(), 9),
    "a fixed size": lambda: df.FixedSizeData(shuffled(), 10),
    "a generator of its own": with_a_generator_of_its_own,
}


def training_on(flow):
    class Mine(launcher.Experiment):
        defaults = {"trainer": {"batch_size": 8, "steps_per_epoch": 5, "max_epochs": 2}}

        def inputs(self):
            return [tf.TensorSpec([None, 2, 2], tf.float32, "image")]

        def build_graph(self, image):
            w = tf.compat.v1.get_variable("w", initializer=1.0)
            return tf.reduce_mean(tf.square(image[:, 0, 0] * w - tf.range(8.0)))

        def dataflow(self, training):
            return flow() if training else None

    return Mine


@pytest.mark.cases(
    slow=["augmented batches", "one worker", "a local shuffle", "a generator of its own"]
)
@pytest.mark.parametrize("name", TRAINING_FLOWS)
def test_a_stock_dataflow_resumes_bit_for_bit(name, resumes_exactly, capfd):
    before = np.random.get_state()[1].copy()
    resumes_exactly(training_on(TRAINING_FLOWS[name]), 4, 7)
    assert "warning" not in capfd.readouterr().err
    assert (np.random.get_state()[1] == before).all()


@pytest.mark.slow
def test_resuming_replays_one_pass_and_the_seed_decides_the_examples(resumes_exactly, capfd):
    model = training_on(lambda: df.MapData(shuffled(), jitter))
    phases = "trainer.phases=[{epochs: 1}, {epochs: 1}]"
    resumes_exactly(model, 9, set=[phases, "trainer.prefetch_to_device=true"])
    replayed = re.findall("Replaying ([0-9]+)", capfd.readouterr().err)
    assert replayed[-1] == str(72 % 21)
    assert stats("run", "loss") != [
        row["loss"] for row in launcher.run(model, set=[phases, "trainer.seed=1"])
    ]


def test_a_dataflow_that_cannot_be_exact_is_named(capfd, stop_after):
    launcher.run(training_on(lambda: df.MultiProcessRunnerZMQ(shuffled(), 2)), dry_run=True)
    assert "DataFlow's MultiProcessRunnerZMQ gives" in capfd.readouterr().err
    unseeded = training_on(
        lambda: df.MapData(shuffled(), lambda point: [point[0] + np.random.default_rng().random()])
    )
    stop_after(3)
    with pytest.raises(launcher.Stopped):
        launcher.run(unseeded)
    for _ in range(2):  # The refusal keeps the run's place.
        with pytest.raises(launcher.InputError, match="gives other examples than before"):
            launcher.run(unseeded)
    capfd.readouterr()
    assert len(launcher.run(unseeded, allow_changes=True)) == 2
    assert "gives other examples than before" in capfd.readouterr().err


def failing(point):
    while Path("hang").exists():
        Path("hanging").touch()
        time.sleep(100)
    if Path("fail").exists():
        raise OSError("a corrupt file")
    return point


class Fragile(Counting):
    defaults = {"trainer": {"batch_size": 8, "steps_per_epoch": 10**6}}

    def dataflow(self, training):
        multiprocessing.set_start_method("fork", force=True)
        return FRAGILE_FLOWS[os.environ["FLOW"]]() if training else None

    def callbacks(self):
        marker = tensorpack.CallbackFactory()
        marker._trigger_step = Path("stepped").touch
        return [marker]


class FailingRows(launcher.Examples):
    def __len__(self):
        return COUNT

    def load(self, index, rng):
        return failing([np.float32(index)])


FRAGILE_FLOWS = {
    "plain": lambda: df.MapData(numbers(), failing),
    "examples": FailingRows,
    "runner": lambda: df.MultiProcessRunner(df.MapData(numbers(), failing), 4, 2),
    "ZMQ runner": lambda: df.MultiProcessRunnerZMQ(df.MapData(numbers(), failing), 2),
    "thread runner": lambda: df.MultiThreadRunner(lambda: df.MapData(numbers(), failing), 4, 2),
    "map": lambda: df.MultiProcessMapData(numbers(), 2, failing),
    "map in a runner": lambda: df.MultiProcessRunner(
        df.MultiProcessMapData(numbers(), 2, failing), 4, 2
    ),
}


def start_fragile(spawn, flow):
    arguments = ["run", f"{__file__}:Fragile", "--dir", "run", *sets("trainer.num_parallel=0")]
    process = spawn(*arguments, env={"FLOW": flow})
    process.wait_until(Path("stepped").exists)
    return process


@pytest.mark.cases(slow=["plain", "runner", "ZMQ runner", "map in a runner"])
@pytest.mark.parametrize("flow", [name for name in FRAGILE_FLOWS if name != "examples"])
def test_a_run_whose_dataflow_fails_saves_and_exits_with_1(flow, spawn):
    process = start_fragile(spawn, flow)
    Path("fail").touch()
    assert process.wait(30) == 1, process.output
    assert "a corrupt file" in process.output
    assert saved_step("run") > 0


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["ZMQ runner", "map"])
def test_a_run_notices_that_one_of_its_workers_was_killed(flow, spawn):
    process = start_fragile(spawn, flow)
    psutil.Process(process.pid).children()[0].kill()
    assert process.wait(30) == 1
    assert "has died with status -9" in process.output
    assert saved_step("run") > 0


@pytest.mark.slow
@pytest.mark.parametrize("flow", ["plain", "examples", "ZMQ runner"])
def test_sigterm_works_while_the_run_waits_for_input(flow, spawn):
    process = start_fragile(spawn, flow)
    Path("hang").touch()
    process.wait_until(Path("hanging").exists)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait(30) == 143
    assert saved_step("run") > 0


@pytest.mark.slow
def test_workers_that_die_while_a_map_sends_to_them_never_take_the_reader_along():
    for _ in range(10):
        points = df.DataFromList([[number] for number in range(1000)], shuffle=False)
        flow = df.MultiProcessMapData(points, 2, lambda point: point[0] < 300 or os._exit(1))
        stock_dataflows.start(flow, None)
        with pytest.raises(launcher.Failure, match="has died with status 1"):
            list(flow)


def test_an_error_in_a_mapping_thread_ends_the_run():
    def flow():
        return df.MultiThreadMapData(numbers(), 1, lambda point: [1 / (point[0] - 30)])

    with pytest.raises(ZeroDivisionError):
        launcher.run(counting(flow))


class Forking(Counting):
    def dataflow(self, training):
        multiprocessing.set_start_method("fork", force=True)  # as outside the tests' fork server
        slow = df.MapData(numbers(), lambda point: time.sleep(0.001) or point)
        if training:
            return df.MultiProcessRunner(slow, 1, 2)
        return df.MultiProcessRunnerZMQ(df.MultiProcessMapData(slow, 2, same), 2)


@pytest.mark.slow
def test_a_command_with_workers_ends_with_0_and_prints_only_its_result(spawn):
    assert spawn("run", f"{__file__}:Forking", "--dir", "run").wait() == 0
    process = spawn("eval", "run", "--json")
    assert process.wait() == 0
    assert json.loads(process.output[process.output.index("{") :])["count"] == COUNT


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_workers_feed_a_run_until_it_has_saved_and_never_outlive_it(number, spawn):
    keys = sets("trainer.max_epochs=1000", "trainer.steps_per_epoch=50")
    process = spawn("run", f"{__file__}:Forking", "--dir", "run", *keys)
    process.wait_until(Path("run/stats.json").exists)
    workers = psutil.Process(process.pid).children()
    assert len(workers) == 4
    if number == signal.SIGTERM:  # as from Slurm, which signals every process of the job
        for worker in workers:
            worker.terminate()
        epochs = len(stats("run"))
        process.wait_until(lambda: len(stats("run")) > epochs)
    os.kill(process.pid, number)
    assert process.wait(20) == (143 if number == signal.SIGTERM else -9)

    def lives(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(lives, workers)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(lives, workers))
