"""The process that runs a sweep's commands on one machine.

It imports TensorFlow once, and forks for each command. So a trial starts at once, and still has
its own threads, GPUs and crashes. Each line of its input is a `Job` as JSON, and each line of its
output is the slot and the exit status of one. When the input ends, it stops its jobs.
"""

import importlib
import json
import os
import runpy
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import NamedTuple, NoReturn

from launcher.compat.startup import start_tensorflow
from launcher.core import signals
from launcher.distributed import nvidia

_POLL_SECONDS = 0.02


class Job(NamedTuple):
    """A launcher command, for one of the `slots` into which each machine is divided."""

    arguments: list[str]
    log: str
    slot: int
    slots: int
    gpus: list[int]  # the slot's, among those that the machine shows


def serve() -> None:
    # The sweep decides when to stop, and needs this process until its trials have saved.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPS)
    replies, jobs = os.dup(1), os.fdopen(0, "rb", buffering=0, closefd=False)
    os.dup2(2, 1)
    start_tensorflow()
    for module in ("launcher.cli.main", "launcher.engine.train"):
        importlib.import_module(module)
    running: dict[int, int] = {}  # slots, by process id
    try:
        while True:
            if select.select([jobs], [], [], _POLL_SECONDS)[0]:
                if not (line := jobs.readline()):
                    return
                job, parent = Job(*json.loads(line)), os.getpid()
                running[os.fork() or _run(job, parent, replies)] = job.slot
            for child in list(running):
                has_ended, status = os.waitpid(child, os.WNOHANG)
                if has_ended:
                    reply = [running.pop(child), os.waitstatus_to_exitcode(status)]
                    os.write(replies, json.dumps(reply).encode() + b"\n")
    finally:
        for child in running:
            os.kill(child, signal.SIGTERM)
        for child in running:
            os.waitpid(child, 0)


def _run(job: Job, parent: int, replies: int) -> NoReturn:
    """Become `python -m launcher` with the job's arguments."""
    try:
        signals.when_orphaned(signal.SIGTERM)  # the trial then saves and stops
        os.close(replies)
        Path(job.log).parent.mkdir(parents=True, exist_ok=True)
        log = os.open(job.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        visible, cpus = nvidia.visible_devices(), sorted(os.sched_getaffinity(0))
        gpus = (visible[number] if visible else str(number) for number in job.gpus)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        os.sched_setaffinity(0, share(cpus, job.slot, job.slots) or cpus)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOPS)
        if os.getppid() == parent:
            sys.argv[1:] = job.arguments
            runpy.run_module("launcher", run_name="__main__", alter_sys=True)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def share(items: list[int], slot: int, slots: int) -> list[int]:
    return items[slot * len(items) // slots : (slot + 1) * len(items) // slots]


if __name__ == "__main__":
    serve()
    os._exit(0)
