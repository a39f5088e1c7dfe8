"""Turning the signals that would kill a run into an orderly stop."""

import contextlib
import ctypes
import gc
import math
import multiprocessing.util
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from launcher.core import crashes
from launcher.core.errors import Stopped

_ALWAYS_TAKEN = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
# Not if ignored, as under nohup, or handled.
_TAKEN_IF_FATAL = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
STOPS = (*_ALWAYS_TAKEN, *_TAKEN_IF_FATAL)
# `timeout` and other wrappers signal the process and then its group, which is one Ctrl-C.
_ECHO_SECONDS = 0.1
_ORPHAN_SECONDS = 0.05  # for which a worker may outlive a killed run, and hold its folder's lock
_PR_SET_PDEATHSIG = 1

_received = 0
_deferring = False
_replaced: dict[signal.Signals, Any] = {}  # the handlers that `handled` will put back
_is_forked_from_a_run = False


def received() -> int:
    """Return the number of the signal that asked for a stop, or 0."""
    return _received


def check() -> None:
    """Raise `Stopped` if a signal has come."""
    if _received:
        raise Stopped(_received)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Mark the time in which there is progress to save, so that a signal must wait for `check`."""
    global _deferring
    _deferring = True
    try:
        yield
    finally:
        _deferring = False


@contextlib.contextmanager
def handled(may_exit: bool) -> Iterator[None]:
    """Catch the stop signals.

    With `may_exit`, the process leaves at once on a second Ctrl-C, and on any stop signal outside
    `deferred`. A thread does that, because Python runs no handler while the main thread is inside
    TensorFlow.
    """
    global _received
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGTERM) is _note
    ):
        yield
        return
    _received = 0
    taken = (
        *_ALWAYS_TAKEN,
        *(number for number in _TAKEN_IF_FATAL if signal.getsignal(number) == signal.SIG_DFL),
    )
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    watcher = threading.Thread(
        target=_watch, args=(reader, taken, may_exit), name="signals", daemon=True
    )
    watcher.start()
    previous_descriptor = signal.set_wakeup_fd(writer)
    _replaced.update({number: signal.signal(number, _note) for number in taken})
    try:
        yield
    finally:
        _put_handlers_back()
        signal.set_wakeup_fd(previous_descriptor)
        os.write(writer, b"\0")
        watcher.join()
        os.close(writer)
        os.close(reader)
        _received = 0


def when_orphaned(number: int) -> None:
    """Have Linux send this process the signal `number` when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))


def fork(work: Callable[[], object]) -> int:
    """Do `work` in a child process that dies with this thread, and return the child's id.

    The child ignores the stop signals, which a whole job gets, since the run needs it to save.
    """
    parent, before = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
            if child := os.fork():
                return child
        try:
            gc.freeze()  # a collection would copy the parent's pages, and run its finalisers
            when_orphaned(signal.SIGKILL)
            if os.getppid() == parent:
                work()
        finally:
            os._exit(1)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _note(number: int, _frame: object = None) -> None:
    global _received
    _received = _received or number


def _watch(reader: int, taken: tuple[int, ...], may_exit: bool) -> None:
    first_interrupt = math.inf
    while number := os.read(reader, 1)[0]:
        if number in taken:
            _note(number)
            if number == signal.SIGINT:
                first_interrupt = min(first_interrupt, time.monotonic())
            is_second = (
                number == signal.SIGINT and time.monotonic() - first_interrupt > _ECHO_SECONDS
            )
            if may_exit and (is_second or not _deferring):
                crashes.say_goodbye()
                os._exit(128 + number)


def _put_handlers_back() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _after_fork() -> None:
    """Keep a signal to the child from counting as one to the run, whose pipe it has inherited."""
    global _is_forked_from_a_run
    if _replaced:
        _is_forked_from_a_run = True
        signal.set_wakeup_fd(-1)
        _put_handlers_back()


def _become_a_worker(_: object) -> None:
    """Make a child of `multiprocessing`, such as a DataFlow's, heed only its parent's signals.

    A signal to the whole job must not end it, because the run needs its data until it has saved.
    """
    if _is_forked_from_a_run and (parent := multiprocessing.parent_process()):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
        threading.Thread(target=_follow, args=(parent.pid,), name="signals", daemon=True).start()


def _follow(parent: int) -> None:
    """Let through the signals that `parent` sends, and die when it has."""
    while os.getppid() == parent:
        found = signal.sigtimedwait(STOPS, _ORPHAN_SECONDS)
        if found and found.si_pid == parent:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [found.si_signo])
            signal.raise_signal(found.si_signo)
            signal.pthread_sigmask(signal.SIG_BLOCK, [found.si_signo])
    os.kill(os.getpid(), signal.SIGKILL)


os.register_at_fork(after_in_child=_after_fork)
multiprocessing.util.register_after_fork(_follow, _become_a_worker)
