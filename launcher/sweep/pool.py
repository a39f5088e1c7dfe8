"""The slots in which a sweep's trials run: shares of this machine, or of a Slurm job's nodes."""

import collections
import contextlib
import json
import os
import select
import signal
import subprocess
from pathlib import Path

from launcher.config.trainer import TrainerSettings
from launcher.core.environment import launcher_command, usable_cpus
from launcher.core.errors import Failure, InputError
from launcher.distributed.devices import choose_gpus
from launcher.sweep.node import Job, share

Slot = tuple[int, int]  # a node's number, and the slot's on that node

_MOST_DEATHS = 4  # of a node's process, with no command ending in between


class Pool:
    """Runs launcher commands, one in each slot at a time.

    Args:
        gpu_ids: Those of --gpus. Every node is taken to have this machine's GPUs.
        parallel: The slots of each node. By default, one for each GPU.
        logs: The folder for the commands' output.
    """

    def __init__(self, gpu_ids: tuple[int, ...] | None, parallel: int | None, logs: Path) -> None:
        settings = TrainerSettings(num_gpus=0 if gpu_ids == () else None)
        self._gpus, self._logs = list(choose_gpus(settings, gpu_ids)[0]), logs
        self._per_node = parallel or len(self._gpus) or 1
        self.gpus_per_slot, rest = divmod(len(self._gpus), self._per_node)
        if rest:
            raise InputError(
                f"--parallel {parallel} cannot share {len(self._gpus)} GPUs evenly. Change it, or "
                "--gpus."
            )
        is_batch_job = "SLURMD_NODENAME" in os.environ and "SLURM_STEP_ID" not in os.environ
        self._nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) if is_batch_job else 1
        self.slots = [(node, slot) for slot in range(self._per_node) for node in range(self._nodes)]
        self._processes: dict[int, subprocess.Popen] = {}
        self._busy: set[Slot] = set()
        self._deaths: collections.Counter[int] = collections.Counter()

    def close(self) -> None:
        """Stop the commands, and wait until they have saved."""
        for process in self._processes.values():
            assert process.stdin
            process.stdin.close()
        for node in list(self._processes):
            self._forget(node)

    def flags(self) -> list[str]:
        """Return the flags that fit `run` or `eval` into a slot. A later --set wins over them."""
        flags = []
        if self.gpus_per_slot:
            flags.append(f"--gpus={','.join(map(str, range(self.gpus_per_slot)))}")
        if self._per_node > 1:
            flags.append(f"--set=trainer.num_threads={max(usable_cpus() // self._per_node, 1)}")
        return flags

    def free(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self._busy]

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def start(self, slot: Slot, arguments: list[str], name: str) -> None:
        node, index = slot
        if node not in self._processes:
            self._processes[node] = self._start_node(node)
        gpus = share(self._gpus, index, self._per_node)
        job = Job(arguments, str(self.log(name).absolute()), index, self._per_node, gpus)
        self._busy.add(slot)
        pipe = self._processes[node].stdin
        assert pipe
        with contextlib.suppress(BrokenPipeError):  # `wait` will find it dead
            pipe.write(json.dumps(job).encode() + b"\n")

    def wait(self, seconds: float) -> dict[Slot, int]:
        """Return the exit status of the commands that end in time. A node's end kills its own."""
        nodes = {
            process.stdout: node for node, process in self._processes.items() if process.stdout
        }
        ended: dict[Slot, int] = {}
        for pipe in select.select(list(nodes), [], [], seconds)[0]:
            node = nodes[pipe]
            if not (line := pipe.readline()):
                ended |= {slot: -signal.SIGKILL.value for slot in self._busy if slot[0] == node}
                self._forget(node)
                self._deaths[node] += 1
                if self._deaths[node] == _MOST_DEATHS:
                    log = self.log(f"node-{node}")
                    raise Failure(f"The process that runs the trials keeps ending. See {log}.")
            elif line.startswith(b"["):  # and not what a site's scripts print
                index, status = json.loads(line)
                ended[node, index], self._deaths[node] = status, 0
        self._busy -= set(ended)
        return ended

    def _start_node(self, node: int) -> subprocess.Popen:
        command = [*launcher_command()[:-1], "launcher.sweep.node"]
        if self._nodes > 1:
            one_task = ["--nodes=1", "--ntasks=1", f"--relative={node}", "--whole"]
            command = ["srun", *one_task, *command]
        with self.log(f"node-{node}").open("ab") as errors:
            pipe = subprocess.PIPE
            return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=errors)

    def _forget(self, node: int) -> None:
        with self._processes.pop(node):  # This closes the pipes, and waits.
            pass
