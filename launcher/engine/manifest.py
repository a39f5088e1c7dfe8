"""What a start writes about itself into manifest.json."""

import importlib.metadata
import os
import platform
import sys
import time
import uuid
from typing import Any

import launcher
from launcher.checkpoint import provenance
from launcher.checkpoint.folder import FORMAT, progress_of
from launcher.checkpoint.resume_state import ResumeState
from launcher.config.resolve import keys_of_the_machine, training_only_keys
from launcher.distributed import nvidia
from launcher.engine.job import Job
from launcher.engine.trainers.choice import TrainerChoice
from launcher.models.base.experiment import TEACHER_KEY
from launcher.models.base.source import file_fingerprints, source_fingerprint

_LIBRARIES = ("tensorflow", "tensorpack", "numpy", "pillow", "opencv-python-headless")


def new_manifest(
    job: Job, trainer: TrainerChoice, previous: ResumeState, changes: list[str]
) -> dict[str, Any]:
    """Give the manifest as it will be once this start has begun."""
    model = job.model
    start: dict[str, Any] = {
        "time": time.time(),
        "global_step": progress_of(previous.state)["global_step"],
        "command": sys.argv,
        "changes": changes,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    if model.devices.gpus:
        start["gpu_uuids"] = [gpu.uuid for gpu in model.devices.hardware]
    upstream = {role: frozen.pretrained for role, frozen in model.upstream.items()}
    dependencies = {role: upstream[role].fingerprint() for role in model.dependencies()}
    earlier = provenance.left_by_0_1_0(previous.manifest, previous.config)
    has_same_dependencies = set(job.swapped) <= {TEACHER_KEY}
    if earlier and provenance.FROM_0_1_0 not in previous.manifest and has_same_dependencies:
        earlier["dependencies"] = dependencies  # which that release did not record
    return {
        "launcher_format": FORMAT,
        "run_id": previous.run_id or uuid.uuid4().hex,
        "experiment": job.name,
        "source": source_fingerprint(type(model), previous.manifest.get("source")),
        "source_files": file_fingerprints(type(model)),
        "data": job.fingerprint(),
        "class_names": model.class_names,
        "best": {"metric": model.best_metric, "mode": model.best_mode},
        "implied": job.config_from_weights,
        "upstream": {role: pretrained.about() for role, pretrained in upstream.items()},
        "dependencies": dependencies,
        "free": keys_of_the_machine(model.config),
        "training_only": training_only_keys(model.config),
        provenance.FROM_0_1_0: earlier,
        "starts": [*previous.manifest.get("starts", []), start | rounding_conditions(job, trainer)],
    }


def rounding_conditions(job: Job, trainer: TrainerChoice) -> dict[str, Any]:
    """Give the library versions, the hardware and the batch's layout, which decide the rounding."""
    versions = {"launcher": launcher.__version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        installed = importlib.metadata.distributions(name=name)
        versions[name] = next((found.version for found in installed), "unknown")
    devices = job.model.devices
    kind = "GPU" if devices.gpus else "CPU"
    layout = f"{trainer.name}, {job.hosts.count} x {len(devices.names)} {kind}"
    if job.settings.accumulation_steps != 1:
        layout += f", {job.settings.accumulation_steps} rounds"
    conditions = {"versions": versions, "threads": devices.threads, "trainer": layout}
    if devices.gpus:
        versions |= nvidia.library_versions()
        versions["driver"] = next((gpu.driver for gpu in devices.hardware), "") or "unknown"
        conditions |= {"gpus": [gpu.name for gpu in devices.hardware], "tf32": job.settings.tf32}
        conditions["nccl_algo"] = os.environ.get("NCCL_ALGO")
    else:
        conditions["fast_cpu_kernels"] = job.settings.fast_cpu_kernels
    return conditions
