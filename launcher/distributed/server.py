"""Starting TensorFlow's server so that only the run's hosts reach it, and waiting for them."""

import contextlib
import errno
import os
import ssl
import time
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from launcher.core import signals
from launcher.core.console import log
from launcher.core.errors import Failure, InputError
from launcher.distributed import secret
from launcher.distributed.forwarder import LOOPBACK, Address, Gate, connect, forwarding

JOB = "worker"

_PROBES = 24  # If the gate had no effect, the server would get every other one.
_POLL_SECONDS = 0.1
# For the last message, or the news of a wrong secret, to reach the other hosts.
_PARTING_SECONDS = 0.5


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
