"""A network with nothing but loopback.

TensorFlow's server listens on every interface, so test clusters run in one.
"""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import signal
import socket
import struct
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from pathlib import Path
from typing import Any

from tests.harness.forked import CONTEXT

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_SET_INTERFACE_FLAGS, _UP_AND_RUNNING = 0x8914, 0x41


@contextlib.contextmanager
def private_network() -> Iterator[Callable[[], None]]:
    """Yields a function with which a newly forked process enters it.

    Raises OSError where Linux does not allow one.
    """
    ours, theirs = CONTEXT.Pipe()
    holder = CONTEXT.Process(target=_hold, args=(theirs,), daemon=True)
    holder.start()
    try:
        if problem := ours.recv():
            raise OSError(problem)
        yield functools.partial(_enter, holder.pid)
    finally:
        holder.kill()
        holder.join()


def listener_in(enter: Callable[[], None]) -> socket.socket:
    """Give a socket that listens in a private network, for a server in this process."""
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_send_listener, args=(enter, theirs), daemon=True)
    process.start()
    listener = socket.socket(fileno=reduction.recv_handle(ours))
    process.join()
    return listener


def _send_listener(enter: Callable[[], None], pipe: Any) -> None:
    enter()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reduction.send_handle(pipe, listener.fileno(), None)


def tf_config(rank: int, count: int) -> dict[str, str]:
    workers = [f"127.0.0.1:{2222 + number}" for number in range(count)]
    return {
        "TF_CONFIG": json.dumps(
            {"cluster": {"worker": workers}, "task": {"type": "worker", "index": rank}}
        )
    }


def _call(name: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _hold(pipe: Any) -> None:
    try:
        user, group = os.geteuid(), os.getegid()
        _call("unshare", _NEW_NETWORK | (_NEW_USER if user else 0))
        for name, line in (
            (
                ("setgroups", "deny"),
                ("uid_map", f"{user} {user} 1"),
                ("gid_map", f"{group} {group} 1"),
            )
            if user
            else ()
        ):
            Path("/proc/self", name).write_text(line)
        with socket.socket() as control:
            fcntl.ioctl(
                control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING)
            )
    except (OSError, AttributeError) as error:
        pipe.send(str(error))
        return
    pipe.send(None)
    signal.pause()


def _enter(holder: int) -> None:
    for kind in ["user"] * bool(os.geteuid()) + ["net"]:
        with Path(f"/proc/{holder}/ns/{kind}").open() as file:
            _call("setns", file.fileno(), 0)
