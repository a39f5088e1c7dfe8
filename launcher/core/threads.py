"""An ordered map in threads, which takes its items only as it needs them."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from launcher.core.environment import usable_cpus

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(work: Callable[[T], R], items: Iterable[T], threads: int = 0) -> Iterator[R]:
    """Yield `work` of each item, in order. By default there is a thread for each CPU."""
    threads = threads or usable_cpus()
    pool, pending = ThreadPoolExecutor(threads), collections.deque[Future]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
