"""What tensorpack's parallel DataFlows need to give exact passes, to fail, and to end."""

import collections
import contextlib
import functools
import multiprocessing
import pickle
import queue
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from launcher.core.errors import Failure, InputError

if TYPE_CHECKING:
    from launcher.compat.dataflow_seeds import FlowSeeds

_POLL_SECONDS = 0.2


def length(flow: Any) -> int | None:
    """Return the number of datapoints in a pass, if the DataFlow says."""
    try:
        return len(flow)
    except (NotImplementedError, TypeError):
        return None


def make_passes_exact(flow: Any) -> None:
    """Make each pass of a DataFlow that has not been started hold each datapoint once.

    A runner, each of whose workers goes through all of the data, and a local shuffle mix one pass
    with the next. They are left out. Batches keep their remainder.
    """
    from tensorpack import dataflow

    runners = (dataflow.MultiProcessRunner, dataflow.MultiProcessRunnerZMQ)
    for part in _parts(flow):
        is_endless = isinstance(part, dataflow.RepeatedData) and part.num == -1
        if isinstance(part, dataflow.MultiProcessMapAndBatchData) or (
            is_endless and length(flow) is None
        ):
            raise InputError(
                f"The validation DataFlow never ends, because of its {type(part).__name__}. Leave "
                "that out, or use MultiProcessMapData and BatchData."
            )
        if isinstance(part, (*runners, dataflow.MultiThreadRunner, dataflow.LocallyShuffleData)):
            _leave_out(part)
        elif isinstance(part, dataflow.BatchDataByShape):
            part.batch_size = 1
        elif isinstance(part, dataflow.BatchData):
            part.remainder = True
        elif isinstance(part, dataflow.FixedSizeData):
            part._keep = False


def make_repeatable(flow: Any) -> str | None:
    """Make a DataFlow that has not been started follow its seeds, or name the part that cannot.

    Several workers that each run a copy race for their turns, and a map's threads for its random
    numbers. A runner with a single worker is left out.
    """
    from tensorpack import dataflow

    runners = (dataflow.MultiProcessRunner, dataflow.MultiProcessRunnerZMQ)
    racing = (dataflow.MultiThreadMapData, dataflow.MultiProcessMapAndBatchData)
    single = []
    for part in _parts(flow):
        if isinstance(part, (*runners, dataflow.MultiThreadRunner)):
            single.append(part)
            if (part.num_proc if isinstance(part, runners) else part.num_thread) > 1:
                return type(part).__name__
        elif isinstance(part, (*racing, dataflow.DataFromQueue)):
            return type(part).__name__
    for part in single:
        _leave_out(part)
    return None


def start(flow: Any, seeds: "FlowSeeds | None") -> None:
    """Call `reset_state`, with each parallel map made to give whole passes in their order.

    With `seeds`, a map's processes draw for each datapoint from a seed of its own.
    """
    from tensorpack import dataflow

    for part in _parts(flow):
        is_map = isinstance(part, dataflow.MultiThreadMapData | dataflow.MultiProcessMapData)
        if is_map and "_fill_buffer" not in vars(part):
            has_threads = isinstance(part, dataflow.MultiThreadMapData)
            own = None if has_threads else seeds
            part.map_func = functools.partial(_mapped, part.map_func, own, has_threads)
            part._fill_buffer = lambda: None
            if not has_threads:
                part._create_worker = functools.partial(_queue_worker, part, part._create_worker)
            part.get_data_strict = functools.partial(_mapped_pass, part, own)
            part.get_data_non_strict = part.get_data_strict
        elif type(part) is dataflow.JoinData:  # Its own order is that of a set.
            part.reset_state = functools.partial(_reset_each, part.df_lists)
    flow.reset_state()


def worker_watch(flow: Any) -> Callable[[], None]:
    """Return a function that raises `Failure` if a worker of the started DataFlow has ended."""
    return functools.partial(_check_workers, list(_parts(flow)))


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


def _leave_out(part: Any) -> None:
    from tensorpack import dataflow

    if isinstance(part, dataflow.MultiThreadRunner):
        part.ds = part.threads[0].df
    part.__class__ = dataflow.ProxyDataFlow


def _queue_worker(flow: Any, create: Callable[..., Any], name: bytes, *socket: Any) -> Any:
    """Create a worker of a process map that talks through queues, as a thread map's do.

    ZeroMQ can abort or hang the process that sends to a worker as it dies.
    """
    if name == b"0":
        flow._in_queue, flow._out_queue = multiprocessing.Queue(), multiprocessing.Queue()
        flow._in_queue.cancel_join_thread()
    worker = create(name, *socket)
    worker.run = functools.partial(_serve, flow.map_func, flow._in_queue, flow._out_queue)
    return worker


def _serve(function: Callable[[Any], Any], tasks: Any, results: Any) -> None:
    results.cancel_join_thread()
    while True:
        # A queue would only print the error of a result that cannot be pickled.
        results.put(pickle.dumps(function(pickle.loads(tasks.get()))))


def _reset_each(flows: list[Any]) -> None:
    for flow in dict.fromkeys(flows):
        flow.reset_state()


def _check_workers(parts: list[Any]) -> None:
    from tensorpack import dataflow

    for part in parts:
        threads = part.threads if isinstance(part, dataflow.MultiThreadRunner) else ()
        ends = ["" for thread in threads if thread.ident and not thread.is_alive()]
        processes = _processes(part)
        ends += [
            f" with status {found.exitcode}" for found in processes if found.exitcode is not None
        ]
        if ends:
            for process in processes:  # A runner's worker could not exit before those of its map.
                process.kill()
            raise Failure(
                f"A worker of the DataFlow's {type(part).__name__} has died{ends[0]}. Mend the "
                "error that it printed, or give the job more memory, and start it again."
            )


def _processes(part: Any) -> list[multiprocessing.Process]:
    """Return the workers that this process has started for one part of a DataFlow."""
    if not any(
        kind.__module__.startswith("tensorpack.dataflow.par") for kind in type(part).__mro__
    ):
        return []
    return [
        found for found in getattr(part, "procs", None) or getattr(part, "_procs", ()) if found.pid
    ]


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


def _mapped_pass(flow: Any, seeds: "FlowSeeds | None") -> Iterator[Any]:
    """Yield one pass of a parallel map in its order, and leave nothing in its buffer."""
    while flow._buffer_occupancy:  # of a pass that its reader did not finish
        _received(flow)
    done: dict[int, Any] = {}
    waiting: collections.deque[int] = collections.deque()

    def oldest() -> list[Any]:
        number = waiting.popleft()
        while number not in done:
            done.update([_received(flow)])
        if isinstance(result := done.pop(number), Exception):
            raise result
        return [] if result is None else [result]

    for number, datapoint in enumerate(flow.ds):
        _send(flow, (number, seeds and seeds.next_label(), datapoint))
        waiting.append(number)
        if len(waiting) > flow._buffer_size:
            yield from oldest()
    while waiting:
        yield from oldest()


def _send(flow: Any, task: tuple) -> None:
    flow._in_queue.put(pickle.dumps(task) if _processes(flow) else task)
    flow._buffer_occupancy += 1


def _received(flow: Any) -> tuple[int, Any]:
    while True:
        with contextlib.suppress(queue.Empty):
            result = flow._out_queue.get(timeout=_POLL_SECONDS)
            flow._buffer_occupancy -= 1
            return pickle.loads(result) if _processes(flow) else result
        _check_workers([flow])


def _mapped(
    function: Callable[[Any], Any], seeds: "FlowSeeds | None", in_a_thread: bool, task: tuple
) -> tuple[int, Any]:
    number, label, datapoint = task
    if seeds:
        seeds.seed_now(*label)
    try:
        return number, function(datapoint)
    except Exception as error:
        if not in_a_thread:  # A process prints it and dies, which is noticed.
            raise
        return number, error
