"""Choosing the trainer."""

from typing import NamedTuple

from launcher.config.trainer import TrainerSettings
from launcher.distributed.devices import Devices
from launcher.engine.trainers.base import ResumableTrainer
from launcher.engine.trainers.parameter_server import ParameterServerTrainer
from launcher.engine.trainers.replicated import ReplicatedTrainer
from launcher.engine.trainers.simple import SimpleTrainer

TRAINERS: dict[str, type[ResumableTrainer]] = {
    "simple": SimpleTrainer,
    "replicated": ReplicatedTrainer,
    "parameter-server": ParameterServerTrainer,
}


class TrainerChoice(NamedTuple):
    name: str
    reason: str  # for the run's header

    @property
    def trainer_class(self) -> type[ResumableTrainer]:
        return TRAINERS[self.name]


def choose_trainer(settings: TrainerSettings, devices: Devices, hosts: int) -> TrainerChoice:
    """Give the trainer that trainer.type names or, for auto, the one that suits the devices."""
    count = len(devices.names)
    found = f"{count} {'GPU' if devices.gpus else 'CPU tower'}{'s' if count > 1 else ''}"
    if devices.gpus and devices.available_gpus > count:
        found = f"{count} of {devices.available_gpus} GPUs"
    if hosts > 1:
        found += f" on each of {hosts} hosts"
    if not devices.gpus:
        found += f", {devices.threads} threads"
        if devices.available_gpus:
            found += f", 0 of {devices.available_gpus} GPUs"
    if settings.type != "auto":
        return TrainerChoice(settings.type, f"as asked; {found}")
    return TrainerChoice("simple" if count * hosts == 1 else "replicated", f"auto: {found}")
