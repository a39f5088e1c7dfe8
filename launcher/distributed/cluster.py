"""A run on several hosts: starting the guarded server, meeting, and exchanging values."""

import contextlib
import errno
import io
import itertools
import math
import os
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as tfv1

from launcher.compat.tensorflow_internals import error_reason, expand_hostlist
from launcher.core import signals
from launcher.core.arrays import Array, Weights
from launcher.core.console import log
from launcher.core.errors import Failure, InputError
from launcher.distributed import determinism, secret
from launcher.distributed.collectives import HOST_EXCHANGE, Group
from launcher.distributed.devices import Devices
from launcher.distributed.forwarder import LOOPBACK, Address, Gate, connect, forwarding
from launcher.distributed.hosts import Hosts, Membership, membership

_FIRST_EXCHANGE_KEY = 1 << 30
_GRACE_SECONDS = 5  # after the timeout, for TensorFlow to give up by itself
_FROM_A_LOST_HOST = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)

JOB = "worker"

_PROBES = 24  # If the gate had no effect, the server would get every other one.
_POLL_SECONDS = 0.1
# For the last message, or the news of a wrong secret, to reach the other hosts.
_PARTING_SECONDS = 0.5


@contextlib.contextmanager
def join_cluster(devices: Devices, timeout_seconds: float, alone: bool = False) -> Iterator[Hosts]:
    """Yield this process's view of its hosts: a `Cluster`, or one host if it is `alone`."""
    member = membership()
    if alone or member.count == 1:
        yield Hosts()
        return
    addresses = list(member.addresses) or slurm_addresses()
    own = addresses[member.rank]
    log.info("Host %d of %d, at %s. Waiting for the others.", member.rank, member.count, own)
    config = devices.session_config()
    _configure(config, member.rank)
    with private_server(addresses, member.rank, config, timeout_seconds) as target:
        yield Cluster(member, target, config, timeout_seconds)


def slurm_addresses() -> list[str]:
    """Return each task's address. The port follows from the job, so jobs on a node do not meet."""
    port = int(
        os.environ.get("LAUNCHER_PORT") or 20000 + int(os.environ["SLURM_JOB_ID"]) % 750 * 16
    )
    # The resolver lists only the tasks that it can give a GPU, so it is told of enough. Slurm does
    # the real sharing.
    resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
        port_base=port, gpus_per_node=membership().count, gpus_per_task=1, auto_set_gpu=False
    )
    # The resolver sorts n10 before n9; Slurm's ranks do not.
    nodes = expand_hostlist(os.environ["SLURM_STEP_NODELIST"])
    return sorted(
        resolver.cluster_spec().job_tasks(JOB),
        key=lambda address: nodes.index(address.rpartition(":")[0]),
    )


def _task(rank: int) -> str:
    return f"/job:{JOB}/replica:0/task:{rank}"


def _configure(config: Any, rank: int) -> None:
    config.experimental.collective_group_leader = _task(0)
    config.device_filters.append(_task(rank))
    config.isolate_session_state = True
    config.use_per_session_threads = False


class Cluster(Hosts):
    """Several hosts, which exchange arrays through TensorFlow's collectives."""

    def __init__(
        self, member: Membership, target: str, config: Any, timeout_seconds: float
    ) -> None:
        self.rank, self.count, self.timeout_seconds = member.rank, member.count, timeout_seconds
        self.target, self.device_prefix = target, _task(self.rank)
        self._deadline: float | None = None
        threading.Thread(target=self._watch, name="cluster", daemon=True).start()

        self._keys = itertools.count(_FIRST_EXCHANGE_KEY)
        with tf.Graph().as_default() as graph, tf.device(self.device_prefix + "/device:CPU:0"):
            self._own, self._key = (
                tfv1.placeholder(tf.int64, [None]),
                tfv1.placeholder(tf.int32, []),
            )
            self._total = Group(self.count, HOST_EXCHANGE).sum(self._own, self._key)
        self._session = tfv1.Session(self.target, graph, config)

    def configure(self, config: Any) -> None:
        _configure(config, self.rank)

    def run_options(self) -> tfv1.RunOptions:
        return tfv1.RunOptions(timeout_in_ms=math.ceil(1000 * self.timeout_seconds))

    @contextlib.contextmanager
    def collective_timeout(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self.timeout_seconds + _GRACE_SECONDS
        try:
            yield
        except (tf.errors.InvalidArgumentError, tf.errors.ResourceExhaustedError):
            raise  # this host's own fault, which is reported as on one host
        except tf.errors.OpError as error:
            raise determinism.explain(error) or self._failure(error) from error
        finally:
            self._deadline = None

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Failure):
                self.gather_json(
                    [isinstance(error, InputError), str(error) or type(error).__name__]
                )
            raise
        for rank, problem in enumerate(self.gather_json(None)):
            if problem:
                raise (InputError if problem[0] else Failure)(f"Host {rank}: {problem[1]}")

    def at_own_pace(self, work: Callable[[Callable[[], None]], None]) -> None:
        """Work in a thread, while this one tells the other hosts every second that it lives."""
        is_over = threading.Event()

        def check() -> None:
            signals.check()
            if is_over.is_set():
                raise Failure("Another host has failed.")

        with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as ending:
            ending.callback(is_over.set)
            future, all_are_done = thread.submit(work, check), False
            while not all_are_done:
                is_done = bool(wait([future], timeout=min(self.timeout_seconds / 4, 1)).done)
                with self.propagate_errors():
                    if is_done:
                        future.result()
                all_are_done = all(self.gather_json(is_done))

    def gather(self, arrays: Weights) -> list[Weights]:
        """Sum a vector of zeros in which each host has filled its own stretch."""
        file = io.BytesIO()
        np.savez(file, **arrays)  # type: ignore[arg-type]
        sizes = self._sum(np.eye(self.count, dtype=np.int64)[self.rank] * file.tell())
        starts = np.cumsum([0, *sizes])
        vector = np.zeros(-(-starts[-1] // 8) * 8, np.uint8)
        vector[starts[self.rank] : starts[self.rank + 1]] = np.frombuffer(
            file.getbuffer(), np.uint8
        )
        everything = self._sum(vector.view(np.int64)).view(np.uint8)
        return [
            dict(np.load(io.BytesIO(everything[start:end].data)))
            for start, end in itertools.pairwise(starts)
        ]

    def _sum(self, vector: Array) -> Array:
        with self.collective_timeout():
            return self._session.run(
                self._total, {self._own: vector, self._key: next(self._keys)}, self.run_options()
            )

    def _failure(self, error: tf.errors.OpError) -> Failure:
        """Tell the loss of another host from this one's own error and return TensorFlow's words."""
        log.debug("%s", error)
        reason = error_reason(error)
        if isinstance(error, _FROM_A_LOST_HOST):
            return Failure(f"{self._lost()}\n  {reason}")
        where = f" in {error.node_def.name} ({error.node_def.op})" if error.node_def else ""
        hint = "\nNCCL_DEBUG=WARN with LAUNCHER_VERBOSE=1 says more." if "NCCL" in reason else ""
        return Failure(f"Host {self.rank} failed{where}:\n  {reason}{hint}")

    def _lost(self) -> str:
        return (
            f"Another host has died, or has not answered within trainer.cluster_timeout_seconds "
            f"({self.timeout_seconds:g}). Start the same command on all hosts to resume."
        )

    def _watch(self) -> None:
        """End the process after a wait that TensorFlow's timeout misses."""
        while (deadline := self._deadline) is None or time.monotonic() < deadline:
            time.sleep(0.2)
        log.error("%s", self._lost())
        os._exit(Failure.exit_status)


@contextlib.contextmanager
def private_server(
    addresses: Sequence[str], rank: int, config: Any, timeout_seconds: float
) -> Iterator[str]:
    """Yield the session target of host `rank`, once the chief and the workers have met.

    Raises:
        InputError: There is no usable secret, or the hosts' secrets differ.
        Failure: The port cannot be guarded, or a host is absent after `timeout_seconds`.
    """
    identity, hosts = secret.identity(secret.cluster_secret()), list(map(_parsed, addresses))
    port = hosts[rank][1]
    try:
        gate = Gate(port)
    except OSError as error:
        cure = "Several hosts need Linux 4.6 or later, without a sandbox."
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            cure = "Choose another port. A process that has joined a cluster keeps its port."
        raise Failure(f"Cannot listen at {addresses[rank]} ({error.strerror}). {cure}") from error
    with forwarding(gate, identity, hosts[:rank] + hosts[rank + 1 :]) as entrances:
        entrances.insert(rank, f"{LOOPBACK}:{port}")
        os.environ["TF_GRPC_REUSE_PORT"] = "true"
        os.environ["no_grpc_proxy"] = LOOPBACK  # noqa: SIM112  (gRPC heeds http_proxy)
        try:
            server = tf.distribute.Server({JOB: entrances}, JOB, rank, "grpc", config, start=False)
            for _ in range(_PROBES):
                connect((LOOPBACK, port), identity).close()
        except (tf.errors.OpError, OSError) as error:
            raise Failure(
                f"This system cannot keep strangers from port {port} ({error}), so TensorFlow's "
                "server was not started. Use one host, or a Linux kernel without a sandbox."
            ) from error
        finally:
            del os.environ["TF_GRPC_REUSE_PORT"]
        server.start()
        try:
            _meet(hosts, rank, identity, timeout_seconds)
            yield server.target
        finally:
            time.sleep(_PARTING_SECONDS)


def _parsed(address: str) -> Address:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _meet(hosts: list[Address], rank: int, identity: secret.Identity, seconds: float) -> None:
    """Have a worker wait for the chief, and the chief for every worker."""
    deadline = time.monotonic() + seconds
    # A chief that was given its secret outwaits a worker with another, which so disturbs nothing.
    is_patient = rank == 0 and bool(os.environ.get(secret.VARIABLE))
    absent = dict.fromkeys([0] if rank else range(1, len(hosts)), "")
    while True:
        for other in list(absent):
            try:
                connect(hosts[other], identity).close()
                del absent[other]
            except ssl.SSLCertVerificationError:
                problem = f"Host {other}, at {hosts[other][0]}, has another secret."
                if not is_patient:
                    raise InputError(f"{problem} {secret.CURE}") from None
                if not absent[other]:
                    log.info("%s Waiting for it to come with this host's.", problem)
                absent[other] = problem
            except OSError:
                pass
        if not absent:
            return
        if time.monotonic() > deadline:
            if problem := max(absent.values()):
                raise InputError(f"{problem} {secret.CURE}")
            raise Failure(
                f"Host {min(absent)}, at {hosts[min(absent)][0]}, has not answered within "
                f"trainer.cluster_timeout_seconds ({seconds:g}). Start the same command on all "
                "hosts."
            )
        signals.check()
        time.sleep(_POLL_SECONDS)
