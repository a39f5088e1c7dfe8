"""Keeping strangers from TensorFlow's server, which has no authentication.

That server listens on all interfaces from the moment that it is constructed. So a gate listens on
the port first, and the server joins it there by SO_REUSEPORT. Linux then asks a small BPF program
which of the two gets each connection. The server gets only those from one address on loopback,
which the gate has reserved. None of this needs root.

A forwarder process carries the connections between hosts, under mutual TLS. A thread of the
training process would have to share the GIL with data loading.

    TensorFlow -> its forwarder -> (TLS) -> the other host's gate -> its forwarder -> its server
"""

import contextlib
import ctypes
import functools
import os
import secrets
import selectors
import signal
import socket
import ssl
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

from launcher.core import signals
from launcher.distributed.secret import Identity

LOOPBACK = "127.0.0.1"

_SO_ATTACH_REUSEPORT_CBPF = 51
_LOAD_WORD, _LOAD_HALF, _LOAD_BYTE, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x28, 0x30, 0x15, 0x06
_IP_HEADER, _INTERFACE = -0x100000, -0x1000 + 8  # SKF_NET_OFF, and SKF_AD_OFF + SKF_AD_IFINDEX

Address = tuple[str, int]

_HANDSHAKE_SECONDS = 10
_BUFFER_BYTES = 1 << 20
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Gate:
    """The port of this host. `listener` gets every connection except those of `to_server`."""

    def __init__(self, port: int) -> None:
        self.port = port
        self._source = socket.socket()
        # Without SO_REUSEADDR, no socket of another user can have this address, now or later.
        self._source.bind((LOOPBACK, 0))
        self._source.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)

        self.listener = _wildcard_socket()
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.listener.bind(("", port))  # before SO_REUSEPORT, so that a port in use is an error
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.listener.listen()
        self._steer()
        # The server cannot be stopped, and would get every connection once the gate had closed.
        # So these copies stay open, even while Python finalises its objects.
        for kept in (self.listener, self._source):
            os.dup(kept.fileno())

    def to_server(self) -> socket.socket:
        """Connect to TensorFlow's server."""
        connection = socket.socket()
        for option in (socket.SO_REUSEPORT, socket.SO_REUSEADDR):
            connection.setsockopt(socket.SOL_SOCKET, option, 1)
        connection.bind(self._source.getsockname())
        # All connections share their source, so each needs another address of 127.0.0.0/8.
        address = socket.inet_ntoa(struct.pack("!I", (127 << 24) + 2 + secrets.randbelow(1 << 23)))
        connection.connect((address, self.port))
        return connection

    def _steer(self) -> None:
        """Attach the program. It returns 1 for the server, which listens second, and else 0."""
        conditions = (
            (_LOAD_WORD, _INTERFACE, socket.if_nametoindex("lo")),
            (_LOAD_BYTE, _IP_HEADER, 0x45),  # IPv4 without options, so the offsets below hold
            (_LOAD_WORD, _IP_HEADER + 12, int.from_bytes(socket.inet_aton(LOOPBACK))),
            (_LOAD_HALF, _IP_HEADER + 20, self._source.getsockname()[1]),
        )
        program = []
        for load, offset, value in conditions:
            program += [(load, 0, 0, offset), (_JUMP_IF_EQUAL, 1, 0, value), (_RETURN, 0, 0, 0)]
        program.append((_RETURN, 0, 0, 1))
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBi", *op) for op in program))
        where = struct.pack("HP", len(program), ctypes.addressof(code))
        self.listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, where)


def _wildcard_socket() -> socket.socket:
    """Choose the family as gRPC does, since only sockets of one family share a program."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as probe:
        probe.bind(("::1", 0))
        both = socket.socket(socket.AF_INET6)
        both.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        return both
    return socket.socket()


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
    """Return whether the other end, on loopback, is a socket of the training process."""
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
