"""Dividing the machine among a sweep's trials, running them, and ranking their scores."""

import dataclasses
import os
import signal
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

from launcher.compat.startup import start_tensorflow
from launcher.core import signals
from launcher.core.console import log
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.core.paths import Place, below
from launcher.distributed import nvidia
from launcher.reporting.summary import Summary, summarise
from launcher.sweep.search_space import Trial


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one trial at a time gets."""

    gpus: tuple[str, ...]  # entries of CUDA_VISIBLE_DEVICES
    cpus: tuple[int, ...]  # that it may run on
    threads: int | None  # None if it has the whole machine

    def flags(self) -> list[str]:
        """Give the arguments of `run` for this slot. The user's --set comes later, and wins."""
        flags = [f"--gpus={','.join(map(str, range(len(self.gpus))))}"] if self.gpus else []
        if self.threads:
            flags.append(f"--set=trainer.num_threads={self.threads}")
        return flags

    def environment(self) -> dict[str, str]:
        """Give the variable that hides all other GPUs from a trial."""
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


def divide_machine(gpu_ids: tuple[int, ...] | None, parallel: int | None) -> list[Slot]:
    """Give `parallel` slots or, by default, one for each of the GPUs that --gpus allows."""
    start_tensorflow()
    from launcher.config.trainer import TrainerSettings
    from launcher.distributed.devices import choose_gpus

    numbers, _ = choose_gpus(TrainerSettings(num_gpus=0 if gpu_ids == () else None), gpu_ids)
    visible = nvidia.visible_devices()
    gpus = tuple(visible[number] if visible else str(number) for number in numbers)
    count = parallel or len(gpus) or 1
    if len(gpus) % count:
        raise InputError(
            f"--parallel {count} cannot share {len(gpus)} GPUs evenly. Change it, or --gpus."
        )
    cpus = tuple(sorted(os.sched_getaffinity(0)))
    threads = max(usable_cpus() // count, 1) if count > 1 else None

    def part(items: tuple, index: int) -> tuple:
        return items[index * len(items) // count : (index + 1) * len(items) // count]

    return [Slot(part(gpus, index), part(cpus, index) or cpus, threads) for index in range(count)]


def run_trials(
    command: list[str], waiting: list[Trial], slots: list[Slot], root: Place, logs: Path
) -> int:
    """Run `command` for each waiting trial, one in each slot at a time. Return how many failed."""
    running: dict[int, tuple[Trial, subprocess.Popen]] = {}
    failed = 0
    try:
        while waiting or running:
            signals.check()
            for slot in range(len(slots)):
                if slot in running and running[slot][1].poll() is not None:
                    trial, process = running.pop(slot)
                    if process.returncode:
                        failed += 1
                        outcome = f"ended with status {process.returncode}"
                        log.info("%s: %s; see %s", trial.name, outcome, _log_file(logs, trial))
                    else:
                        log.info("%s: finished", trial.name)
                if slot not in running and waiting and not signals.received():
                    trial = waiting.pop(0)
                    running[slot] = trial, _start(command, trial, slots[slot], root, logs)
            time.sleep(0.05)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.wait()
    return failed


def _log_file(logs: Path, trial: Trial) -> Path:
    return logs / f"{trial.name}.log"


def _start(
    command: list[str], trial: Trial, slot: Slot, root: Place, logs: Path
) -> subprocess.Popen:
    log.info("%s: starting", trial.name)
    command = [*command, f"--dir={below(root, trial.name)}", *slot.flags()]
    command += [f"--set={assignment}" for assignment in trial.assignments]

    def enter_slot() -> None:
        signals.when_orphaned(signal.SIGTERM)  # the trial then saves and stops
        os.sched_setaffinity(0, slot.cpus)

    with _log_file(logs, trial).open("ab") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | slot.environment(),
            preexec_fn=enter_slot,
        )


def rank_trials(planned: list[Trial], root: Place, mode: str) -> list[dict[str, Any]]:
    """Rank the swept values by their finished trials' best score, averaged over seeds and folds."""
    groups: dict[tuple, dict[Trial, Summary]] = {}
    for trial in planned:
        groups.setdefault(trial.compared, {})[trial] = summarise(below(root, trial.name))
    rows = []
    for values, runs in groups.items():
        finished = {trial: run for trial, run in runs.items() if run.state == "finished"}
        done = {trial: run.status.best for trial, run in finished.items() if run.status.best}
        scores = [best.value for best in done.values()]
        folds = {"folds": len({trial.values for trial in done})}
        mode = next((run.manifest.best.mode for run in runs.values() if run.manifest), mode)
        rows.append(
            {
                **dict(values),
                "metric": next((best.stat for best in done.values()), None),
                "mean": statistics.fmean(scores) if scores else None,
                "std": statistics.stdev(scores) if len(scores) > 1 else None,
                "seeds": len({trial.seed for trial in done}),
                **(folds if planned[0].compared != planned[0].values else {}),
                "failed": len(runs) - len(finished),
            }
        )
    sign = -1 if mode == "max" else 1
    rows.sort(key=lambda row: (row["mean"] is None, sign * (row["mean"] or 0)))
    return [
        {"rank": None if row["mean"] is None else rank} | row for rank, row in enumerate(rows, 1)
    ]
