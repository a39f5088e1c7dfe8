"""What tensorpack's parallel DataFlows need to give exact passes, to fail, and to end."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

from launcher.core.console import log
from launcher.core.errors import InputError


def length(flow: Any) -> int | None:
    """Give the number of datapoints in a pass, if the DataFlow says."""
    try:
        return len(flow)
    except (NotImplementedError, TypeError):
        return None


def make_passes_exact(flow: Any) -> None:
    """Make each pass of a DataFlow that has not been started hold each datapoint once.

    A parallel map mixes one pass with the next and never ends, unless it is strict. So do a runner,
    each of whose workers goes through all of the data, and a local shuffle. Those are left out.
    """
    from tensorpack import dataflow

    runners = (dataflow.MultiProcessRunner, dataflow.MultiProcessRunnerZMQ)
    mixing = (*runners, dataflow.LocallyShuffleData)
    for part in _parts(flow):
        name = type(part).__name__
        is_endless = isinstance(part, dataflow.RepeatedData) and part.num == -1
        if isinstance(part, dataflow.MultiProcessMapAndBatchData) or (
            is_endless and length(flow) is None
        ):
            raise InputError(
                f"The validation DataFlow never ends, because of its {name}. Leave that out, or "
                "use MultiProcessMapData and BatchData."
            )
        if isinstance(part, dataflow.MultiThreadMapData | dataflow.MultiProcessMapData):
            part._fill_buffer = lambda: None
            part.get_data_strict = part.get_data_non_strict = functools.partial(_mapped_pass, part)
        elif isinstance(part, dataflow.MultiThreadRunner):
            part.ds, part.__class__ = part.threads[0].df, dataflow.ProxyDataFlow
        elif isinstance(part, mixing):
            part.__class__ = dataflow.ProxyDataFlow
        elif isinstance(part, dataflow.BatchData) and not part.remainder:
            _warn_of_left_over((length(part.ds) or 0) % part.batch_size)


def start(flow: Any) -> None:
    """Call `reset_state`. An error in a thread's map is raised, and not waited for."""
    from tensorpack import dataflow

    for part in _parts(flow):
        if isinstance(part, dataflow.MultiThreadMapData) and "_recv" not in vars(part):
            part.map_func = functools.partial(_result_or_error, part.map_func)
            part._recv = functools.partial(_raising, part._recv)
    flow.reset_state()


def stop_threads(flow: Any) -> None:
    """End the threads of a DataFlow's maps, for each of which its `__del__` would wait."""
    from tensorpack import dataflow

    for part in _parts(flow):
        for thread in part._threads if isinstance(part, dataflow.MultiThreadMapData) else ():
            thread.stop()
            part._in_queue.put(None)


@contextlib.contextmanager
def ending_workers() -> Iterator[None]:
    """End, after the block, the processes that DataFlows have started in it. It imports nothing."""
    before = set(multiprocessing.active_children())
    try:
        yield
    finally:
        for process in set(multiprocessing.active_children()) - before:
            if type(process).__module__.startswith("tensorpack.dataflow"):
                process.kill()
                process.join()


def _warn_of_left_over(count: int) -> None:
    if count:
        log.warning("BatchData leaves out %d validation examples. Give it remainder=True.", count)


def _parts(flow: Any) -> Iterator[Any]:
    """Yield a DataFlow, and all that it reads from."""
    from tensorpack import dataflow

    seen, waiting = set(), [flow]
    while waiting:
        if id(part := waiting.pop()) not in seen and isinstance(part, dataflow.DataFlow):
            seen.add(id(part))
            yield part
            waiting += [getattr(part, "ds", None), *getattr(part, "df_lists", ())]
            if isinstance(part, dataflow.MultiThreadRunner):
                waiting += [thread.df for thread in part.threads]


def _mapped_pass(flow: Any) -> Iterator[Any]:
    """Yield one pass of a parallel map, and leave nothing in its buffer."""
    for _ in range(flow._buffer_occupancy):  # of a pass that its reader did not finish
        flow._recv()
    flow._buffer_occupancy = 0
    for datapoint in flow.ds:
        flow._send(datapoint)
        if flow._buffer_occupancy < flow._buffer_size:
            flow._buffer_occupancy += 1
        elif (result := flow._recv()) is not None:
            yield result
    while flow._buffer_occupancy:
        flow._buffer_occupancy -= 1
        if (result := flow._recv()) is not None:
            yield result


def _result_or_error(function: Callable[[Any], Any], datapoint: Any) -> Any:
    try:
        return function(datapoint)
    except Exception as error:
        return error


def _raising(receive: Callable[[], Any]) -> Any:
    if isinstance(result := receive(), Exception):
        raise result
    return result
