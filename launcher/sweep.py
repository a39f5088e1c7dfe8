"""A sweep: its trials, the share of the machine that each runs on, and their ranking."""

import dataclasses
import itertools
import math
import os
import random
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from launcher.compat.startup import start_tensorflow
from launcher.core import signals
from launcher.core.arrays import digest
from launcher.core.console import log
from launcher.core.environment import Place, below, usable_cpus
from launcher.core.errors import InputError
from launcher.distributed import nvidia
from launcher.reporting.summary import Summary, summarise

SEED, FOLD = "trainer.seed", "dataset.fold"

_MAX_TRIALS = 10_000
_MAX_NAME_LENGTH = 100
_DISTRIBUTION = re.compile(r"(uniform|loguniform|int|choice)\((.*)\)")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    values: tuple[tuple[str, str], ...]  # keys and values as for --set, without the seed
    seed: str | None

    @property
    def compared(self) -> tuple[tuple[str, str], ...]:
        """The values that the ranking compares. It averages over seeds and folds."""
        return tuple(pair for pair in self.values if pair[0] != FOLD)

    @property
    def assignments(self) -> list[str]:
        """The trial's values and its seed, each as KEY=VALUE for --set."""
        assignments = [f"{key}={value}" for key, value in self.values]
        if self.seed is not None:
            assignments.append(f"{SEED}={self.seed}")
        return assignments

    @property
    def name(self) -> str:
        """The trial's folder name. It depends only on the values, so a wider sweep reuses it."""
        readable = ",".join(re.sub(r"^[^=]*\.", "", text) for text in self.assignments)
        safe = re.sub(r"[^\w.,=+-]+", "_", readable, flags=re.ASCII)[:_MAX_NAME_LENGTH]
        if safe == readable and safe == safe.lower():
            return safe
        return f"{safe}-{digest(*self.assignments)[:8]}"


def trials(
    grid: Sequence[str], drawn: Sequence[str], count: int | None, seed: int, seeds: str | None
) -> list[Trial]:
    """Return a trial for each combination of grid point, random draw and seed, without repeats.

    Args:
        grid: The values of --grid, each KEY=A,B.
        drawn: The values of --random, each KEY=DISTRIBUTION.
        count: The number of random draws.
        seed: The seed of those draws.
        seeds: The comma-separated values of trainer.seed, or None to leave it as configured.
    """
    if bool(drawn) != bool(count):
        raise InputError("--random and --trials go together. Give both, or neither.")
    grid_pairs = [_pair(text, "--grid") for text in grid]
    random_pairs = [_pair(text, "--random") for text in drawn]
    axes = [(key, _items(text, f"--grid {key}")) for key, text in grid_pairs]
    samplers = [(key, _sampler(key, text, seed)) for key, text in random_pairs]
    keys = [key for key, _ in (*axes, *samplers)]
    if seeds is not None:
        keys.append(SEED)
    if not keys:
        raise InputError("A sweep needs --grid, --random or --seeds, or dataset.folds.")
    repeated = [key for key in keys if keys.count(key) > 1]
    if repeated:
        raise InputError(f"{repeated[0]} is swept twice. Keep one.")
    all_seeds: Sequence[str | None] = (
        _items(seeds, "--seeds") if seeds is not None else dict(axes).get(SEED) or [None]
    )
    points = [[(key, value) for value in values] for key, values in axes if key != SEED]
    if math.prod(map(len, points)) * (count or 1) * len(all_seeds) > _MAX_TRIALS:
        raise InputError(
            f"The sweep has more than {_MAX_TRIALS:,} trials. Narrow --grid, --trials or --seeds."
        )
    draws = [tuple((key, sample()) for key, sample in samplers) for _ in range(count or 1)]
    combinations = (
        Trial(point + draw, trial_seed)
        for draw in draws
        for point in itertools.product(*points)
        for trial_seed in all_seeds
    )
    return list(dict.fromkeys(combinations))


def _pair(text: str, flag: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"{flag} {text}: write it as KEY=VALUES, such as model.depth=18,50.")
    return key, value


def _items(text: str, where: str) -> list[str]:
    """Split `text` at the commas outside brackets and quotes."""
    items, depth = [""], 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text):
        depth += (token in "[{") - (token in "]}")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    if not all(item.strip() for item in items):
        raise InputError(f"{where}: has an empty value. Separate the values with single commas.")
    return [item.strip() for item in items]


def _sampler(key: str, text: str, seed: int) -> Callable[[], str]:
    """Return a function that draws the key's next value from the distribution in `text`.

    Each key has its own generator. Only random() is used, which every Python version repeats.
    """
    rng, match = random.Random(f"{seed} {key}"), _DISTRIBUTION.fullmatch(text)
    try:
        if not match:
            raise ValueError
        kind, items = match[1], _items(match[2], f"--random {key}")
        if kind == "choice":
            return lambda: items[int(rng.random() * len(items))]
        low, high = map(int if kind == "int" else float, items)
        if not -math.inf < low <= high < math.inf:
            raise ValueError
        if kind == "int":
            return lambda: str(low + int(rng.random() * (high - low + 1)))
        to_scale, from_scale = (math.log, math.exp) if kind == "loguniform" else (float, float)
        start, length = to_scale(low), to_scale(high) - to_scale(low)
        return lambda: f"{from_scale(start + length * rng.random()):.4g}"
    except ValueError:
        raise InputError(
            f"--random {key}={text}: should be uniform(LOW,HIGH), loguniform(LOW,HIGH) above 0, "
            "int(LOW,HIGH) or choice(A,B,...)."
        ) from None


@dataclasses.dataclass(frozen=True)
class Slot:
    """What one trial at a time gets."""

    gpus: tuple[str, ...]  # entries of CUDA_VISIBLE_DEVICES
    cpus: tuple[int, ...]  # that it may run on
    threads: int | None  # None if it has the whole machine

    def flags(self) -> list[str]:
        """Return the arguments of `run` for this slot. The user's --set comes later, and wins."""
        flags = [f"--gpus={','.join(map(str, range(len(self.gpus))))}"] if self.gpus else []
        if self.threads:
            flags.append(f"--set=trainer.num_threads={self.threads}")
        return flags

    def environment(self) -> dict[str, str]:
        """Return the variable that hides all other GPUs from a trial."""
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


def divide_machine(gpu_ids: tuple[int, ...] | None, parallel: int | None) -> list[Slot]:
    """Return `parallel` slots or, by default, one for each of the GPUs that --gpus allows."""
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
