"""Waiting for a user's loading code, which may never return, without going deaf to signals."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

# Is called now and then with the seconds waited so far, and may raise to give up.
WhileWaiting = Callable[[float], None]

_LOOK_SECONDS = 0.2


def wait_for(futures: list[Future], while_waiting: WhileWaiting) -> None:
    """Return when all of `futures` are done."""
    started = time.monotonic()
    while wait(futures, _LOOK_SECONDS).not_done:
        while_waiting(time.monotonic() - started)


class LoaderThread:
    """Runs one function at a time, always in the same thread, which does not delay an exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue = queue.SimpleQueue()
        threading.Thread(target=_work, args=[self._jobs], name="loader", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def call(self, function: Callable[[], Any], while_waiting: WhileWaiting) -> Any:
        """Return what `function` returns, or raise what it raises."""
        future: Future = Future()
        self._jobs.put((function, future))
        wait_for([future], while_waiting)
        return future.result()


def _work(jobs: queue.SimpleQueue) -> None:
    while job := jobs.get():
        try:
            job[1].set_result(job[0]())
        except BaseException as error:
            job[1].set_exception(error)
        del job  # It holds the thread's owner.
