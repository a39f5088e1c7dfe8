"""Fetching what a reader will need next, many requests at a time."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from launcher.core import signals
from launcher.core.bucket import Outage
from launcher.core.objects import OBJECTS, REQUESTS, Fetch

# Is called now and then with the seconds waited so far, and may raise to give up.
WhileWaiting = Callable[[float], None]

_LOOK_SECONDS = 0.2
_EXAMPLES_AHEAD, _BYTES_AHEAD = 8 * REQUESTS, 1 << 30

T = TypeVar("T")


def fetched_ahead(
    items: Iterable[T],
    fetches: Callable[[T], Iterable[Fetch]],
    examples_each: int = 1,
    while_waiting: WhileWaiting = lambda _: signals.check(),
) -> Iterator[T]:
    """Yield each item once its fetches are done, while those of the next items are under way.

    Only an outage is raised here. Any other fault is met again by whatever reads the item.
    """
    pool, remaining = ThreadPoolExecutor(REQUESTS, "fetch"), iter(items)
    pending: collections.deque[tuple[T, int, list[Future]]] = collections.deque()
    most_items, size_ahead = max(_EXAMPLES_AHEAD // examples_each, 2), 0
    try:
        while True:
            for item in remaining:
                work = list(fetches(item))
                size = sum(each.size for each in work)
                pending.append((item, size, [pool.submit(each.run) for each in work]))
                size_ahead += size
                # What is fetched must not push out of the cache what is needed sooner.
                is_full = size_ahead and size_ahead > min(_BYTES_AHEAD, OBJECTS.cache.limit / 4)
                if is_full or len(pending) > most_items:
                    break
            if not pending:
                return
            item, size, futures = pending.popleft()
            size_ahead -= size
            for future in futures:
                wait_for([future], while_waiting)
                if isinstance(error := future.exception(), Outage):
                    raise error
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def wait_for(futures: list[Future], while_waiting: WhileWaiting) -> None:
    """Return when all of `futures` are done."""
    started = time.monotonic()
    while wait(futures, _LOOK_SECONDS).not_done:
        while_waiting(time.monotonic() - started)
