"""Dividing one machine among the trials of a sweep that run at once."""

import dataclasses
import os

from launcher.compat.startup import start_tensorflow
from launcher.core.environment import usable_cpus
from launcher.core.errors import InputError
from launcher.distributed import nvidia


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
