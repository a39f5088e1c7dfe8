"""The processes that train one run together: who they are, and how they divide a batch."""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from launcher.core import signals
from launcher.core.arrays import Array, Weights
from launcher.core.errors import InputError


class Hosts:
    """The hosts of a run, where there is only one. `Cluster` overrides every method."""

    rank = 0
    count = 1
    target = ""  # of a TensorFlow session
    device_prefix = ""

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    def configure(self, config: Any) -> None:
        """Adapt the `ConfigProto` of a session on `target`."""

    def run_options(self) -> Any:
        """Return the `RunOptions` of a `session.run` that waits for the other hosts."""

    def collective_timeout(self) -> AbstractContextManager[None]:
        """Mark work that waits for the other hosts, and so must fail in time if one is gone."""
        return nullcontext()

    def propagate_errors(self) -> AbstractContextManager[None]:
        """Mark work of each host alone.

        If it fails on one host, it fails on all, with that host's message.
        """
        return nullcontext()

    def at_own_pace(self, work: Callable[[Callable[[], None]], None]) -> None:
        """Do work of each host alone, as under `propagate_errors`, with no limit on its time.

        `work` gets a function to call now and then, which raises if it should stop.
        """
        work(signals.check)

    def gather(self, arrays: Weights) -> list[Weights]:
        """Return what each host passed, by rank. All hosts must call it at the same point."""
        return [arrays]

    def broadcast(self, arrays: Weights) -> Weights:
        """Return what the chief passed. All hosts must call it at the same point."""
        return self.gather(arrays if self.is_chief else {})[0]

    def gather_json(self, value: Any) -> list[Any]:
        """Do as `gather` does, for JSON values."""
        parts = self.gather({"json": np.frombuffer(json.dumps(value).encode(), np.uint8)})
        return [json.loads(part["json"].tobytes()) for part in parts]


@dataclasses.dataclass(frozen=True)
class Membership:
    """This process's rank among `count` hosts."""

    rank: int = 0
    count: int = 1
    addresses: tuple[str, ...] = ()  # empty under Slurm, where TensorFlow's resolver finds them


def membership() -> Membership:
    """Read TF_CONFIG, or else the tasks of a Slurm job step. A chief comes before the workers."""
    if text := os.environ.get("TF_CONFIG", "").strip():
        return _from_tf_config(text)
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return Membership(int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"]))
    return Membership()


def task_share(gpus: int) -> range:
    """Return this task's part of the `gpus` that it sees, if Slurm runs several on its node."""
    tasks = _tasks_on_this_node()
    if tasks == 1 or not gpus or _is_bound(gpus):
        return range(gpus)
    if gpus % tasks:
        raise InputError(
            f"{tasks} Slurm tasks cannot share this node's {gpus} GPUs evenly. Use "
            "--ntasks-per-node=1: one task uses all of them."
        )
    first = int(os.environ["SLURM_LOCALID"]) * gpus // tasks
    return range(first, first + gpus // tasks)


def _tasks_on_this_node() -> int:
    """Read the step's layout, where 2(x3),1 is two tasks on three nodes and one on the fourth."""
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in layout for _ in range(int(nodes or 1))]
    return counts[int(os.environ.get("SLURM_NODEID", 0))] if counts else 1


def _is_bound(gpus: int) -> bool:
    """Return whether Slurm, or a wrapper around the command, has given this task its own GPUs."""
    names = ("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURMD_TRES_BIND")
    binding = " ".join(os.environ.get(name, "") for name in names)
    by_slurm = "none" not in binding and bool(
        os.environ.get("SLURM_GPUS_PER_TASK")
        or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        or re.search("single|per_task|map|mask", binding)
    )
    # Slurm counts the node's GPUs only if it manages them.
    return by_slurm or gpus < int(os.environ.get("SLURM_GPUS_ON_NODE", 2))


def _from_tf_config(text: str) -> Membership:
    try:
        config = json.loads(text)
        if not (cluster := config.get("cluster")):
            return Membership()
        if others := set(cluster) - {"chief", "worker"}:
            raise ValueError(
                f"it has a {others.pop()} job, but all hosts here are a chief or workers"
            )
        tasks = [
            (job, index)
            for job in ("chief", "worker")
            for index in range(len(cluster.get(job, [])))
        ]
        addresses = tuple(cluster[job][index] for job, index in tasks)
        if len(set(addresses)) < len(addresses) or not all(
            0 < int(address.rpartition(":")[2]) < 65536 for address in addresses
        ):
            raise ValueError("its addresses should be different, and each host:port")
        if (own := (config["task"]["type"], int(config["task"]["index"]))) not in tasks:
            raise ValueError(f"its task, {own[0]} {own[1]}, is not in its cluster")
        return Membership(tasks.index(own), len(tasks), addresses)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        example = (
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        )
        raise InputError(
            f"TF_CONFIG cannot be used ({error}). It should be like {example}."
        ) from error


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """Cuts the total batch into micro-steps, those by host, and a host's share by tower."""

    batch_size: int
    accumulation_steps: int = 1
    hosts: int = 1
    rank: int = 0
    towers: int = 1  # of one host

    @property
    def microbatch_size(self) -> int:
        return self.batch_size // (self.accumulation_steps * self.hosts * self.towers)

    def batch_indices(self) -> Array:
        """Return the indices in the total batch that this host loads."""
        return (
            np.arange(self.batch_size)
            .reshape(self.accumulation_steps, self.hosts, -1)[:, self.rank]
            .ravel()
        )
