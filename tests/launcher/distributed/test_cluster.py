import functools
import json
import os
import shutil
import signal
import time
from pathlib import Path

import filelock
import pytest

from launcher.distributed.cluster import slurm_addresses
from launcher.distributed.hosts import membership
from tests.harness.buckets import Server
from tests.harness.compare_runs import differences
from tests.harness.loopback import listener_in, tf_config
from tests.harness.pretend_gpus import pretend
from tests.support import (
    assert_close,
    class_folders,
    sets,
    stats,
    tiny_config,
    toy,
    variables,
    write_config,
)
from tests.toys import X


@pytest.fixture
def cluster(spawn, enter):
    """Starts a command on each of `count` hosts.

    Each but the chief is given a --dir that it must not touch.
    """

    def start(count, *arguments, ranks=None, extra=(), gpus=0):
        return [
            spawn(
                *arguments,
                *(["--dir", "untouched", *extra] if rank else []),
                env=tf_config(rank, count),
                first=functools.partial(pretend, gpus, after=enter) if gpus else enter,
            )
            for rank in (range(count) if ranks is None else ranks)
        ]

    yield start
    assert not Path("untouched").exists()


def assert_end(hosts, *statuses):
    assert [host.wait() for host in hosts] == list(statuses), "\n---\n".join(
        host.output for host in hosts
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count", "recipe"),
    [
        ("vqvae", 2, {"cpu_towers": 2, "type": "parameter-server"}),
        ("vqvae", 3, {}),
        ("resnet", 2, {"cpu_towers": 2, "prefetch_to_device": True}),
        ("resnet", 3, {}),
        ("embedding/triplet", 2, {}),
        ("instances", 2, {}),
        pytest.param("detection", 2, {}, marks=pytest.mark.extended),
        pytest.param("pose", 3, {}, marks=pytest.mark.extended),
    ],
)
def test_several_hosts_agree_with_one_and_count_every_image_once(
    name, count, recipe, cluster, cli, trained
):
    trainer = {
        "batch_size": 12 if "triplet" in name else 24,
        "max_epochs": 1,
        "sync_batch_norm": True,
        "optimizer": "momentum",
    }
    config = tiny_config(
        name, trained, dataset={"limit_val": 499}, model={"learning_rate": 1e-3}, trainer=trainer
    )
    command = ["run", name.split("/")[0], "--config", write_config(config)]
    hosts = cluster(
        count,
        *command,
        "--dir",
        "run",
        *sets(*(f"trainer.{key}={json.dumps(value)}" for key, value in recipe.items())),
    )
    cli(*command, "--dir", "alone")
    assert_end(hosts, *[0] * count)
    assert_close(variables("run"), variables("alone"), 1e-4)
    own = {
        key[11:]: value for key, value in stats("run")[0].items() if key.startswith("validation_")
    }
    scores = json.loads(cli("eval", "run", "--json").out)
    count = 32 if scores.pop("map_limit", None) else 499
    assert scores == pytest.approx(own | {"count": count}, rel=1e-6)


def test_hosts_train_a_gan_as_one_does_and_count_a_shuffled_dataflows_examples_once(cluster, cli):
    hosts = cluster(2, *toy("ShuffledGAN"))
    cli(*toy("ShuffledGAN", dir="alone"))
    assert_end(hosts, 0, 0)
    assert_close(variables("run"), variables("alone"))
    assert stats("run", "validation_first") == pytest.approx([X[:29, 0].mean()] * 2)


def test_hosts_roll_back_and_skip_together_and_fork_from_mid_epoch(cluster, cli):
    keys = ["trainer.on_non_finite=rollback", "model.bad_step=7", "trainer.max_epochs=3"]
    saves = ["trainer.checkpoint_every_steps=5", "trainer.max_to_keep=9"]
    hosts = cluster(2, *toy("Poisoned", *keys, *saves))
    cli(*toy("Poisoned", *keys, dir="alone"))
    assert_end(hosts, 0, 0)
    assert_close(variables("run"), variables("alone"))
    assert stats("run", "rollbacks") == stats("run", "skipped_steps") == [0, 1, 0]
    assert_end(cluster(2, *toy("Poisoned", dir="fork"), "--fork", "run/model-5"), 0, 0)
    assert differences(Path("fork"), Path("run")) == []


@pytest.mark.slow
def test_after_any_kill_of_any_host_the_run_ends_bit_identical(cluster, cli):
    recipe = (
        "trainer.phases=[{epochs: 2}, {epochs: 3, batch_size: 16}]",
        "trainer.steps_per_epoch=150",
        "trainer.checkpoint_every_steps=20",
        "trainer.cluster_timeout_seconds=8",
        "trainer.precise_batch_norm_steps=2",
    )
    assert_end(cluster(2, *toy("Normalised", *recipe, dir="undisturbed")), 0, 0)

    def saved_step():
        return (
            json.loads(path.read_text())["global_step"]
            if (path := Path("run/status.json")).exists()
            else 0
        )

    for victim, number, statuses in (
        (1, signal.SIGKILL, (1, -9)),
        (0, signal.SIGKILL, (-9, 1)),
        (1, signal.SIGTERM, (143, 143)),
    ):
        before, hosts = saved_step(), cluster(2, *toy("Normalised", *recipe))
        hosts[0].wait_until(lambda: saved_step() > before + 50)  # noqa: B023
        os.kill(hosts[victim].pid, number)
        assert_end(hosts, *statuses)
    assert_end(cluster(2, *toy("Normalised", *recipe)), 0, 0)
    assert differences(Path("run"), Path("undisturbed")) == []
    assert "resuming at step 750" in cli(*toy("Normalised", *recipe, "trainer.max_epochs=6")).err


@pytest.mark.slow
def test_hosts_resume_from_a_bucket_to_which_the_chief_alone_writes(cluster, enter, spawn, bucket):
    recipe = ("trainer.steps_per_epoch=150", "trainer.cluster_timeout_seconds=8")
    with listener_in(enter) as listener, Server(listener).running() as server:

        def start():
            command = toy("Normalised", *recipe, "trainer.max_epochs=4", dir=bucket.url())
            return [
                spawn(
                    *command,
                    env=tf_config(rank, 2) | server.environment | {"AWS_ACCESS_KEY_ID": f"h{rank}"},
                    first=enter,
                )
                for rank in range(2)
            ]

        hosts = start()
        hosts[0].wait_until(lambda: "epoch 2/" in hosts[0].output)
        hosts[0].wait_until(lambda: "stats.json" in bucket.files())
        os.kill(hosts[0].pid, signal.SIGKILL)
        assert_end(hosts, -9, 1)
        hosts = start()
        assert_end(hosts, 0, 0)
    assert "resuming at step" in hosts[0].output
    writes = [request for request in server.requests if request.method not in ("GET", "HEAD")]
    assert {"Credential=h0/" in r.environ["HTTP_AUTHORIZATION"] for r in writes} == {True}
    assert_end(cluster(2, *toy("Normalised", *recipe, "trainer.max_epochs=4")), 0, 0)
    assert differences(bucket.as_folder("copy"), Path("run")) == []


@pytest.mark.slow
def test_a_hosts_threads_do_not_grow_with_its_steps(cluster):
    recipe = ("trainer.steps_per_epoch=100", "trainer.max_epochs=1000", "trainer.cpu_towers=2")
    hosts = cluster(2, *toy("Linear", *recipe))
    threads = []
    for epochs in (1, 3):
        hosts[0].wait_until(
            lambda n=epochs: Path("run/stats.json").exists() and len(stats("run")) >= n
        )
        threads.append(max(len(list(Path(f"/proc/{host.pid}/task").iterdir())) for host in hosts))
    os.kill(hosts[0].pid, signal.SIGTERM)
    assert_end(hosts, 143, 143)
    assert threads[1] - threads[0] < 50  # a thread for each step would make it 200


def test_a_callback_that_stops_the_chief_stops_all(cluster):
    assert_end(cluster(2, *toy("StoppedByTheChief", "trainer.cluster_timeout_seconds=20")), 0, 0)
    assert stats("run", "epoch_num") == [1]


@pytest.mark.cases(slow=["1"])
@pytest.mark.parametrize("present", [0, 1])
def test_a_host_that_never_arrives_ends_the_other(present, cluster):
    hosts = cluster(2, *toy("Linear", "trainer.cluster_timeout_seconds=1"), ranks=[present])
    assert_end(hosts, 1)
    assert "trainer.cluster_timeout_seconds" in hosts[0].output


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        ("trainer.seed=1", "trainer.seed: 0 on host 0, but 1 on host 1"),
        ("trainer.batch_size=7", "multiple of 2"),
    ],
)
def test_hosts_that_differ_are_refused_before_the_first_step(extra, expected, cluster):
    hosts = cluster(2, *toy("Linear"), extra=sets(extra))
    assert_end(hosts, 2, 2)
    assert all(expected in host.output for host in hosts)
    assert not Path("run").exists()


def test_a_host_shows_its_own_error(cluster):
    Path("faulty.py").write_text("""
import os, tensorflow as tf
from tests.toys import Linear

def link(x):
    if '"index": 1' in os.environ["TF_CONFIG"]:
        raise tf.errors.InternalError(None, None, "NCCL: unhandled system error")
    return x

class Faulty(Linear):
    def network(self, x):
        linked = tf.numpy_function(link, [x], x.dtype, name="link")
        return super().network(tf.ensure_shape(linked, x.shape))
""")
    hosts = cluster(2, "run", "faulty.py:Faulty", *sets("trainer.cluster_timeout_seconds=8"))
    assert_end(hosts, 1, 1)
    assert "Another host" in hosts[0].output
    assert "Another host" not in hosts[1].output
    for part in ("Host 1 failed", "link", "NCCL: unhandled system error", "NCCL_DEBUG"):
        assert part in hosts[1].output


def test_hosts_that_take_the_same_gpu_are_refused(cluster):
    hosts = cluster(2, *toy("Linear"), gpus=1)
    assert_end(hosts, 2, 2)
    assert all("GPU-slot0" in host.output for host in hosts)


@pytest.mark.extended
def test_hosts_wait_for_a_cache_that_takes_longer_than_the_timeout(cluster, cli, monkeypatch):
    monkeypatch.setenv("LAUNCHER_CACHE", str(Path("cache").absolute()))
    config = tiny_config("vqvae", dataset={"cache": True}, trainer={"max_epochs": 1})
    command = ["run", "vqvae", "--config", write_config(config), "--data", class_folders("data")]
    cli(*command, "--dir", "alone")
    shutil.copytree("cache", "other")
    with filelock.FileLock(next(Path("other").glob("decoded/*")) / "lock"):
        command += sets("trainer.cluster_timeout_seconds=8")
        hosts = cluster(2, *command, ranks=[0])
        monkeypatch.setenv("LAUNCHER_CACHE", str(Path("other").absolute()))
        hosts += cluster(2, *command, ranks=[1])
        hosts[1].wait_until(lambda: "Waiting for another run" in hosts[1].output)
        time.sleep(9)
    assert_end(hosts, 0, 0)


def test_a_chief_comes_before_the_workers_and_a_wrong_tf_config_is_named(monkeypatch, cli):
    config = {
        "cluster": {"worker": ["127.0.0.1:2"], "chief": ["127.0.0.1:1"]},
        "task": {"type": "worker", "index": 0},
    }
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert (membership().rank, membership().addresses) == (1, ("127.0.0.1:1", "127.0.0.1:2"))
    monkeypatch.setenv("TF_CONFIG", json.dumps(config | {"task": {"type": "worker", "index": 4}}))
    assert "TF_CONFIG" in cli("run", "vqvae", status=2).err


def test_slurms_tasks_become_addresses(monkeypatch):
    step = {
        "STEP_NUM_TASKS": "2",
        "PROCID": "1",
        "STEP_NODELIST": "n[9-10]",
        "STEP_TASKS_PER_NODE": "1(x2)",
        "JOB_ID": "1",
    }
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (membership().rank, slurm_addresses()) == (1, ["n9:20016", "n10:20016"])
