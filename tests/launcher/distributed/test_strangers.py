"""Only a run's own hosts reach TensorFlow's server."""

import contextlib
import functools
import gc
import json
import os
import shutil
import signal
import socket
import ssl
import stat
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tensorflow.compat.v1 as tf

from launcher.distributed.forwarder import Gate
from launcher.distributed.secret import cluster_secret, identity
from tests.harness.compare_runs import differences
from tests.harness.forked import CONTEXT
from tests.harness.loopback import become, connected_networks, tf_config
from tests.support import saved_step, toy

USER, OTHER_USER, PORT = 4242, 4343, 2222
SECRET, WRONG = "a secret that is long enough to be one", "another secret that is long enough"
VARIABLE = "LAUNCHER_CLUSTER_SECRET"


def inside(first, function, *arguments):
    with ProcessPoolExecutor(1, CONTEXT, initializer=first) as process:
        return process.submit(function, *arguments).result()


def runs_a_graph(host, port):
    config = tf.ConfigProto(operation_timeout_in_ms=700)
    with tf.Graph().as_default(), contextlib.suppress(tf.errors.OpError):
        return tf.Session(f"grpc://{host}:{port}", config=config).run(tf.constant(7)) == 7
    return False


def answers_over_tls(host, port, secret):
    """Start HTTP/2 as a client that checks nothing, and shows the certificate of any `secret`."""
    context = identity(secret.encode()).client if secret else ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        contextlib.suppress(OSError),
        context.wrap_socket(socket.create_connection((host, port), 5)) as connection,
    ):
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        return bool(connection.recv(1))
    return False


def ways_in(host, ports):
    """Name what a stranger achieves. It leaves a silent connection open while it tries."""
    with socket.create_connection((host, PORT)):
        return [f"graph at {port}" for port in ports if runs_a_graph(host, port)] + [
            f"TLS with {secret}" for secret in (None, WRONG) if answers_over_tls(host, PORT, secret)
        ]


def can_take(port):
    with socket.socket() as taker, contextlib.suppress(OSError):
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            taker.setsockopt(socket.SOL_SOCKET, option, 1)
        taker.bind(("127.0.0.1", port))
        return True
    return False


def ways_into_a_stock_server():
    tf.distribute.Server({"worker": [f"127.0.0.1:{PORT}"]})
    return ways_in("127.0.0.1", [PORT])


@pytest.mark.slow
def test_the_strangers_probe_gets_into_a_stock_server(enter):
    assert inside(enter, ways_into_a_stock_server) == [f"graph at {PORT}"]


def ports_of(pid):
    """Return the ports at which a host listens, and those from which it connects to its server."""
    host = psutil.Process(pid)
    found = [one for member in (host, *host.children()) for one in member.net_connections("tcp")]
    return (
        sorted({one.laddr.port for one in found if one.status == psutil.CONN_LISTEN}),
        {one.laddr.port for one in found if one.raddr[1:] == (PORT,) and "127." in one.raddr.ip},
    )


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_two_machines_train_and_resume_exactly_while_strangers_get_nothing(spawn, tmp_path):
    os.chown(tmp_path, USER, USER)
    tmp_path.chmod(0o755)
    recipe = ("trainer.steps_per_epoch=150", "trainer.max_epochs=6")
    workers = [f"10.0.0.{number}:{PORT}" for number in (1, 2)]

    def start(rank, folder, network=None, secret=SECRET):
        task = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}}
        env = {"TF_CONFIG": json.dumps(task), VARIABLE: secret, "HOME": str(tmp_path)}
        env |= {"LAUNCHER_CACHE": "cache", "http_proxy": "http://127.0.0.1:1", "no_proxy": ""}
        first = functools.partial(become, USER, network or networks[rank])
        return spawn(*toy("Normalised", *recipe, dir=folder), env=env, first=first)

    def assert_refused(impostor):
        assert impostor.wait() == 2
        assert "another secret" in impostor.output and VARIABLE in impostor.output

    with connected_networks(3) as networks:
        hosts = [start(rank, "undisturbed") for rank in (0, 1)]
        assert [host.wait() for host in hosts] == [0, 0], hosts[0].output

        chief = start(0, "run")
        assert_refused(start(1, "run", secret=WRONG))  # in the worker's very place
        worker = start(1, "run")
        chief.wait_until(lambda: saved_step("run"))
        os.kill(worker.pid, signal.SIGSTOP)  # so that the run lasts; its forwarder goes on
        assert psutil.Process(chief.pid).uids() == (USER,) * 3
        assert_refused(start(1, "run", networks[2], WRONG))
        listening, sources = inside(networks[0], ports_of, chief.pid)
        assert len(listening) > 1 and len(sources) == 1
        neighbour = functools.partial(become, OTHER_USER, networks[0])
        assert inside(neighbour, ways_in, "127.0.0.1", listening) == []
        assert inside(neighbour, can_take, sources.pop()) is False
        assert inside(networks[2], ways_in, "10.0.0.1", listening) == []
        assert inside(networks[2], answers_over_tls, "10.0.0.1", PORT, SECRET)

        step = saved_step("run")
        os.kill(worker.pid, signal.SIGCONT)
        chief.wait_until(lambda: saved_step("run") > step)
        for host in (worker, chief):
            host.kill()
        hosts = [start(rank, "run") for rank in (0, 1)]
        assert [host.wait() for host in hosts] == [0, 0], hosts[0].output
    assert "resuming at step" in hosts[0].output
    assert differences(Path("run"), Path("undisturbed")) == []
    written = [path for path in Path().rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in written)


def test_hosts_that_share_neither_a_home_nor_a_secret_are_told_how_to_make_one(spawn, enter):
    def start(rank):
        home = {"XDG_STATE_HOME": str(Path(f"home{rank}").absolute())}
        return spawn(*toy("Linear"), env=tf_config(rank, 2) | home, first=enter)

    hosts = [start(0), start(1)]
    assert [host.wait() for host in hosts] == [2, 2]
    assert all(VARIABLE in host.output and "python3 -c" in host.output for host in hosts)
    assert not Path("run").exists()


def test_hosts_that_share_a_home_make_one_secret_that_only_the_user_reads(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").absolute()))
    with ThreadPoolExecutor(8) as hosts:
        assert len(set(hosts.map(lambda _: cluster_secret(), range(8)))) == 1
    (file,) = Path("state/launcher").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize("fault", ["short", "readable", "no home"])
def test_a_secret_that_protects_nothing_is_refused(fault, spawn, enter):
    env = tf_config(0, 2) | {"XDG_STATE_HOME": str(Path("state").absolute())}
    if fault == "short":
        env[VARIABLE] = "hunter2"
    elif fault == "readable":
        Path("state/launcher").mkdir(parents=True)
        Path("state/launcher/cluster-secret").write_text(SECRET)
        Path("state/launcher/cluster-secret").chmod(0o644)
    else:
        Path("state").touch()
    host = spawn(*toy("Linear"), env=env, first=enter)
    assert host.wait() == 2
    assert ("open to other users" if fault == "readable" else "python3 -c") in host.output
    assert "hunter2" not in host.output


def without_a_working_gate(enter):
    enter()
    Gate._steer = lambda _: None


def test_the_server_is_not_started_where_the_gate_has_no_effect(spawn, enter):
    first = functools.partial(without_a_working_gate, enter)
    host = spawn(*toy("Linear"), env=tf_config(0, 2), first=first)
    assert host.wait() == 1
    assert "cannot keep strangers" in host.output


def without_ipv6(enter):
    enter()
    with contextlib.suppress(FileNotFoundError):
        Path("/proc/sys/net/ipv6/conf/lo/disable_ipv6").write_text("1")


def test_a_signal_to_the_whole_job_saves_on_a_machine_without_ipv6_and_frees_the_port(spawn, enter):
    def start(rank):
        command = toy("Linear", "trainer.max_epochs=100000", dir=f"run{len(hosts)}")
        return spawn(*command, env=tf_config(rank, 2), first=functools.partial(without_ipv6, enter))

    hosts = []
    hosts += [start(0), start(1)]
    hosts[0].wait_until(lambda: saved_step("run0"))
    rival = start(0)
    assert rival.wait() == 1 and "in use" in rival.output
    for host in hosts:
        os.killpg(host.pid, signal.SIGTERM)
    assert [host.wait() for host in hosts] == [143, 143]
    assert inside(enter, can_take, PORT)


def ports_of_a_finalised_gate():
    Gate(PORT)
    gc.collect()
    return ports_of(os.getpid())[0]


def test_the_gate_outlives_its_object_as_the_server_does_while_python_exits(enter):
    assert inside(enter, ports_of_a_finalised_gate) == [PORT]
