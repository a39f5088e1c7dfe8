"""A process that carries TensorFlow's connections between hosts, under mutual TLS.

    TensorFlow -> its forwarder -> (TLS) -> the other host's gate -> its forwarder -> its server

A thread of the training process would have to share the GIL with the loading of data.
"""

import contextlib
import functools
import os
import selectors
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

from launcher.core import signals
from launcher.distributed.gate import LOOPBACK, Gate
from launcher.distributed.secret import Identity

Address = tuple[str, int]

_HANDSHAKE_SECONDS = 10
_BUFFER_BYTES = 1 << 20
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


@contextlib.contextmanager
def forwarding(gate: Gate, identity: Identity, hosts: Sequence[Address]) -> Iterator[list[str]]:
    """Yield, for each of `hosts`, an address on loopback at which only this process reaches it."""

    def inward(connection: socket.socket) -> None:
        connection.settimeout(_HANDSHAKE_SECONDS)
        secure = identity.server.wrap_socket(connection, server_side=True)
        with secure, gate.to_server() as plain:
            _relay(plain, secure)

    def outward(host: Address, plain: socket.socket) -> None:
        if _is_from_the_parent(plain):
            with connect(host, identity) as secure:
                _relay(plain, secure)

    def serve() -> None:
        for entrance, host in zip(entrances, hosts):
            handle = functools.partial(outward, host)
            threading.Thread(target=_accept, args=(entrance, handle)).start()
        _accept(gate.listener, inward)

    with contextlib.ExitStack() as stack:
        entrances = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in hosts]
        addresses = [f"{LOOPBACK}:{entrance.getsockname()[1]}" for entrance in entrances]
        pid = signals.fork(serve)
    try:
        yield addresses
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def connect(host: Address, identity: Identity) -> ssl.SSLSocket:
    """Connect to a host's forwarder.

    Raises:
        ssl.SSLCertVerificationError: It has another secret.
        OSError: It is not there.
    """
    return identity.client.wrap_socket(socket.create_connection(host, _HANDSHAKE_SECONDS))


def _accept(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    def handle_quietly(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # Strangers must not fill the log.
            handle(connection)

    while True:
        try:
            threading.Thread(target=handle_quietly, args=(listener.accept()[0],)).start()
        except (OSError, RuntimeError):  # A flood has used up the files or the threads.
            time.sleep(0.1)


def _is_from_the_parent(connection: socket.socket) -> bool:
    """Tell whether the other end, on loopback, is a socket of the training process."""
    ends = [connection.getpeername(), connection.getsockname()]
    return any(
        [(end.ip.removeprefix("::ffff:"), end.port) for end in (own.laddr, own.raddr)] == ends
        for own in psutil.Process(os.getppid()).net_connections("tcp")
        if own.raddr
    )


def _relay(plain: socket.socket, secure: ssl.SSLSocket) -> None:
    """Copy both ways until either end closes. One thread does both, as OpenSSL demands."""
    for end in (plain, secure):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setblocking(False)
    copies = _copy(plain, secure), _copy(secure, plain)
    for waits in zip(*copies):
        with selectors.PollSelector() as selector:
            for end in dict(waits):
                selector.register(end, sum(event for other, event in waits if other is end))
            selector.select()


def _copy(source: socket.socket, sink: socket.socket) -> Iterator[tuple[socket.socket, int]]:
    """Copy until `source` closes. Yield each socket that would block, and the event to await."""
    buffer, is_open = memoryview(bytearray(_BUFFER_BYTES)), True
    while is_open:
        size = sent = 0
        with contextlib.suppress(*_WOULD_BLOCK):
            while is_open and size < len(buffer):  # TLS gives 16 KiB at a time.
                count = source.recv_into(buffer[size:])
                size, is_open = size + count, count > 0
        if is_open and not size:
            yield source, selectors.EVENT_READ
        while sent < size:
            try:
                sent += sink.send(buffer[sent:size])
            except _WOULD_BLOCK:
                yield sink, selectors.EVENT_WRITE
