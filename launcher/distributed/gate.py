"""Keeping strangers from TensorFlow's server, which has no authentication.

That server listens on all interfaces, from the moment that it is constructed. So the gate listens
on the port first, and the server joins it there by SO_REUSEPORT. Linux then asks a small BPF
program which of the two gets each connection. The server gets only those from one address on
loopback, which the gate has reserved. None of this needs root.
"""

import contextlib
import ctypes
import os
import secrets
import socket
import struct

LOOPBACK = "127.0.0.1"

_SO_ATTACH_REUSEPORT_CBPF = 51
_LOAD_WORD, _LOAD_HALF, _LOAD_BYTE, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x28, 0x30, 0x15, 0x06
_IP_HEADER, _INTERFACE = -0x100000, -0x1000 + 8  # SKF_NET_OFF, and SKF_AD_OFF + SKF_AD_IFINDEX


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
