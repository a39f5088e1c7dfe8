"""Tensorpack's parallel DataFlows, as a ported script has them."""

import json
import multiprocessing
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
import tensorflow as tf
from tensorpack import dataflow as df

import launcher
from tests.support import sets, stats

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
}


@pytest.mark.parametrize("name", FLOWS)
def test_every_validation_pass_counts_each_example_once_and_no_worker_is_left(name):
    before = set(multiprocessing.active_children())
    launcher.run(counting(FLOWS[name]), dir="run")
    assert stats("run", "validation_each_once") == [1, 1, 1]
    scores = launcher.evaluate("run")
    assert (scores["count"], scores["each_once"]) == (COUNT, 1)
    assert set(multiprocessing.active_children()) == before


def test_a_validation_flow_that_never_ends_is_refused_and_one_that_drops_examples_is_named(capfd):
    with pytest.raises(launcher.InputError, match="never ends, because of its RepeatedData"):
        launcher.run(counting(lambda: df.RepeatedData(numbers(), -1)))
    launcher.run(counting(lambda: df.BatchData(numbers(), 10)))
    assert "BatchData leaves out 3 validation examples" in capfd.readouterr().err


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


def test_a_command_with_workers_ends_with_0_and_prints_only_its_result(spawn):
    assert spawn("run", f"{__file__}:Forking", "--dir", "run").wait() == 0
    process = spawn("eval", "run", "--json")
    assert process.wait() == 0
    assert json.loads(process.output[process.output.index("{") :])["count"] == COUNT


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
