"""Processes that load batches into shared memory, so that the training process keeps its GIL.

The workers are forked, so they inherit the examples and nothing is pickled. A task is a few
numbers in a pipe that all of them read. They report only whether a task went well: whatever did
not, the caller loads again by itself, and so meets the real error at the right step.
"""

import collections
import contextlib
import math
import mmap
import os
import queue
import select
import signal
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from launcher.core import signals
from launcher.core.arrays import Array
from launcher.core.errors import Failure
from launcher.dataflows.examples import Example
from launcher.dataflows.fetching import WhileWaiting, wait_for

Load = Callable[[int, int], tuple[Example, bool]]  # (index, position) -> example, was it replaced
Wanted = tuple[Array, Array]  # the indices and the stream positions of a batch's examples
Loaded = tuple[
    list[Array], Array
]  # a batch's columns, and the rows that stand in for unreadable ones

_TASK = struct.Struct("III")  # slot, first row, end row
_REPORT = struct.Struct("II")  # slot, and whether the rows are filled
_ROWS_A_TASK = 16
_MOST_TASKS = 128  # of a batch, so that all that are under way fit into the pipes
_MOST_LENT = 4  # batches that the caller may hold before the next ones are copied out
_POLL_SECONDS = 0.5


class _SharedBatch:
    """The memory of one batch. It is anonymous, so a container's small /dev/shm is no limit."""

    def __init__(self, rows: int, like: Example) -> None:
        self.memory = [mmap.mmap(-1, max(rows * value.nbytes, 1)) for value in like]
        table = np.frombuffer(mmap.mmap(-1, 3 * 8 * rows), np.int64).reshape(3, rows)
        self.wanted, self.was_replaced = table[:2], table[2]
        self.like, self.tasks_left, self.has_failed = like, 0, False

    def columns(self, rows: int) -> list[Array]:
        """Return new arrays over the memory. Each is the `base` of all its views."""
        return [
            np.ndarray((rows, *value.shape), value.dtype, memory)
            for value, memory in zip(self.like, self.memory)
        ]


class WorkerPool:
    """Forks `count` workers, which live until `close` or until the calling thread ends.

    Args:
        load: Loads one example.
        like: An example whose shapes and dtypes all others have.
        most_rows: The largest batch that will be asked for.
        count: The number of processes.
    """

    def __init__(self, load: Load, like: Example, most_rows: int, count: int) -> None:
        self._load, self._most_rows = load, most_rows
        self._ahead = max(3, math.ceil(3 * count / len(_row_ranges(most_rows))))
        self._slots = [_SharedBatch(most_rows, like) for _ in range(self._ahead + _MOST_LENT)]
        self._free = list(range(len(self._slots)))
        self._pending: collections.deque[tuple[int, Wanted]] = collections.deque()
        self._lent_columns: dict[int, list[weakref.ref]] = {}  # by slot
        task_reader, self._tasks = os.pipe()
        self._reports, report_writer = os.pipe()
        self.pids: list[int] = []
        try:
            for _ in range(count):
                self.pids.append(signals.fork(lambda: self._work(task_reader, report_writer)))
        except OSError as error:
            self.close()
            raise Failure(
                f"The loader's workers cannot start ({error.strerror}). Lower "
                "trainer.num_parallel, or set trainer.worker_processes=false."
            ) from error
        finally:
            os.close(task_reader)
            os.close(report_writer)

    def batches(
        self, wanted: Iterator[Wanted], while_waiting: WhileWaiting
    ) -> Iterator[tuple[Wanted, Loaded | None]]:
        """Yield each of the endless `wanted` with its batch, or with None if the workers failed.

        It takes over from any earlier call.
        """
        while self._pending:
            self._free.append(self._finished(while_waiting)[0])
        while True:
            self._take_back()
            while len(self._pending) < self._ahead:
                self._submit(next(wanted))
            number, batch = self._finished(while_waiting)
            yield batch, self._lend(number, len(batch[0]))

    def close(self) -> None:
        """End the workers. They hold nothing that could be lost."""
        while self.pids:
            pid = self.pids.pop()
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        os.close(self._tasks)
        os.close(self._reports)

    # The training process

    def _submit(self, batch: Wanted) -> None:
        number, rows = self._free.pop(), len(batch[0])
        slot, ranges = self._slots[number], _row_ranges(rows)
        slot.wanted[:, :rows] = batch
        slot.tasks_left, slot.has_failed = len(ranges), False
        self._pending.append((number, batch))
        # It is under PIPE_BUF, so the write is atomic, and a worker never reads half a task.
        with contextlib.suppress(BrokenPipeError):  # all are dead, which the wait will report
            os.write(self._tasks, b"".join(_TASK.pack(number, *rows) for rows in ranges))

    def _finished(self, while_waiting: WhileWaiting) -> tuple[int, Wanted]:
        """Wait for the oldest pending batch."""
        oldest, poll = self._slots[self._pending[0][0]], select.poll()
        poll.register(self._reports, select.POLLIN)
        started = time.monotonic()
        self._check_alive()
        while oldest.tasks_left:
            has_news = poll.poll(1000 * _POLL_SECONDS)
            reports = os.read(self._reports, 512 * _REPORT.size) if has_news else b""
            if not reports:
                self._check_alive()
                while_waiting(time.monotonic() - started)
            for number, is_filled in _REPORT.iter_unpack(reports):
                slot = self._slots[number]
                slot.tasks_left -= 1
                slot.has_failed |= not is_filled
        return self._pending.popleft()

    def _check_alive(self) -> None:
        for pid in self.pids:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self.pids.remove(pid)
                code = os.waitstatus_to_exitcode(status)
                how = f"of {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
                raise WorkerDied(
                    f"A loader worker has died {how}. The same command resumes. If memory ran "
                    "out, lower trainer.num_parallel; if a file crashes the decoder, check-data "
                    "finds it."
                )

    def _lend(self, number: int, rows: int) -> Loaded | None:
        """Return a slot's batch. The slot is used again only when no view of it is left."""
        slot = self._slots[number]
        columns, replaced = slot.columns(rows), np.flatnonzero(slot.was_replaced[:rows])
        if not slot.has_failed and len(self._lent_columns) < _MOST_LENT:
            self._lent_columns[number] = list(map(weakref.ref, columns))
            return columns, replaced
        self._free.append(number)
        return None if slot.has_failed else ([column.copy() for column in columns], replaced)

    def _take_back(self) -> None:
        for number, columns in list(self._lent_columns.items()):
            if all(column() is None for column in columns):
                del self._lent_columns[number]
                self._free.append(number)

    # A worker

    def _work(self, tasks: int, reports: int) -> None:
        os.close(self._tasks)
        _reopen_files()
        parent, columns = os.getppid(), [slot.columns(self._most_rows) for slot in self._slots]
        while os.getppid() == parent and (task := os.read(tasks, _TASK.size)):
            number, start, end = _TASK.unpack(task)
            is_filled = False
            with contextlib.suppress(BaseException):
                is_filled = self._fill(self._slots[number], columns[number], start, end)
            os.write(reports, _REPORT.pack(number, is_filled))

    def _fill(self, slot: _SharedBatch, columns: Sequence[Array], start: int, end: int) -> bool:
        for row, (index, position) in enumerate(slot.wanted[:, start:end].T.tolist(), start):
            example, slot.was_replaced[row] = self._load(index, position)
            for column, value in zip(columns, map(np.asarray, example), strict=True):
                if (value.shape, value.dtype) != (column.shape[1:], column.dtype):
                    return False
                column[row] = value
        return True


class WorkerDied(Failure):
    """A worker process has ended. It is found between two steps."""


def _row_ranges(rows: int) -> list[tuple[int, int]]:
    size = max(_ROWS_A_TASK, math.ceil(rows / _MOST_TASKS))
    return [(start, min(start + size, rows)) for start in range(0, rows, size)]


def _reopen_files() -> None:
    """Give this process its own offset in each open file, and no part in the run folder's lock."""
    for link in list(Path("/proc/self/fd").iterdir()):
        descriptor = int(link.name)
        if descriptor > 2 and link.is_file():
            with contextlib.suppress(OSError):
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor)
                os.close(own)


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
