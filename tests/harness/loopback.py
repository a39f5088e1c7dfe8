"""Networks that a test makes for itself, so that no cluster or client reaches a real one."""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing import reduction
from pathlib import Path
from typing import Any

from tests.harness.forked import CONTEXT

_NEW_NETWORK, _NEW_USER, _NEW_MOUNTS = 0x40000000, 0x10000000, 0x20000
_BIND, _RECURSIVE, _PRIVATE, _SET_DUMPABLE = 0x1000, 0x4000, 0x40000, 4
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


@contextlib.contextmanager
def connected_networks(count: int) -> Iterator[list[Callable[[], None]]]:
    """Yields private networks at 10.0.0.1, 10.0.0.2, ... on one switch. It needs root and `ip`."""

    def ip(enter: Callable[[], None], *lines: str) -> None:
        batch = "\n".join(lines)
        subprocess.run(["ip", "-batch", "-"], input=batch, text=True, preexec_fn=enter, check=True)

    with contextlib.ExitStack() as stack:
        switch, *networks = (stack.enter_context(private_network()) for _ in range(count + 1))
        ip(switch, "link add switch up type bridge")
        for number, enter in enumerate(networks, 1):
            cable = f"link add port{number} type veth peer name eth0 netns {enter.args[0]}"
            ip(switch, cable, f"link set port{number} master switch up")
            ip(enter, f"address add 10.0.0.{number}/24 dev eth0", "link set eth0 up")
        yield networks


def become(user: int, enter: Callable[[], None]) -> None:
    """Take a newly forked process of root into a network, as an ordinary user.

    Python and the working folder may lie below a folder that only root can enter. The process gets
    mounts of its own, in which such a folder holds nothing else.
    """
    enter()
    _call("unshare", _NEW_MOUNTS)
    _call("mount", None, b"/", None, _RECURSIVE | _PRIVATE, None)
    here = Path.cwd()
    needed = [Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[2], here]
    for path, descriptor in [(path, os.open(path, os.O_PATH)) for path in needed]:
        for parent in reversed(path.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                _call("mount", b"tmpfs", bytes(parent), b"tmpfs", 0, None)
        path.mkdir(parents=True, exist_ok=True)
        source = f"/proc/self/fd/{descriptor}".encode()
        _call("mount", source, bytes(path), None, _BIND | _RECURSIVE, None)
    os.chdir(here)
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    _call("prctl", _SET_DUMPABLE, 1)  # as it would be after an exec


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


def _call(name: str, *arguments: Any) -> None:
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
