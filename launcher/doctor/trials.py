"""Training, killing, resuming and exporting a small model on the devices that were found."""

import importlib.util
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher import api
from launcher.assembly.request import Request
from launcher.checkpoint.checkpoints import read_stored
from launcher.core.console import log
from launcher.core.errors import Stopped
from launcher.doctor.machine import Check
from launcher.doctor.processes import TIMEOUT_SECONDS, call

_PROBE_MODEL = "launcher.doctor.probe_model:ProbeModel"
_EPOCH_STEPS, _SAVE_EVERY, _KILLED_AT = 10, 3, 17
_COMPILING_SECONDS = 3600
_REPORT = "Report it with this output."
_CURES = {
    "simple": "On a GPU, check that the driver supports CUDA 12, and that no other job fills it.",
    "replicated": "Run again with NCCL_DEBUG=WARN. NCCL_P2P_DISABLE=1 cures many hangs, and a "
    "container needs a larger /dev/shm. --trainer parameter-server sums gradients without NCCL.",
    "parameter-server": "Use --trainer replicated.",
}


def training_checks(
    scratch: Path, gpus: tuple[int, ...], compiles: bool = False
) -> Iterator[Check]:
    """Yield a check for each trainer, and one for each export format that is installed.

    `compiles` says that TensorFlow must first compile kernels for these GPUs.
    """
    timeout = _COMPILING_SECONDS if compiles else TIMEOUT_SECONDS
    for trainer in _CURES:
        try:
            yield _resume_check(
                scratch, trainer, gpus[:1] if trainer == "simple" else gpus, timeout
            )
        except Stopped:
            log.info("That was in the %s trainer's check. If it hung: %s", trainer, _CURES[trainer])
            raise
    has_onnx = all(map(importlib.util.find_spec, ("tf2onnx", "onnxruntime")))
    for kind in ("frozen", "onnx") if has_onnx else ("frozen",):
        ended = call(_export, scratch / "simple", kind, gpus[:1])
        if ended.status == 0:
            yield Check(f"{kind} export", "ok", ended.value)
        else:
            cure = f"Fix the simple trainer first if it failed. Otherwise: {_REPORT}"
            yield Check(f"{kind} export", "failed", ended.last_words(), cure)


def _resume_check(scratch: Path, trainer: str, gpus: tuple[int, ...], timeout: int) -> Check:
    name, towers = f"{trainer} trainer", len(gpus) or (1 if trainer == "simple" else 2)
    settings = {
        "type": trainer,
        "cpu_towers": None if gpus else towers,
        "batch_size": 8 * towers,
        "steps_per_epoch": _EPOCH_STEPS,
        "max_epochs": 3,
        "checkpoint_every_steps": _SAVE_EVERY,
        "sync_batch_norm": trainer == "replicated",
        "optimizer": "momentum" if trainer == "replicated" else "adam",  # for smaller checkpoints
        "worker_processes": True,
        "num_parallel": 2,
    }
    undisturbed, killed = scratch / trainer, scratch / f"{trainer}-killed"
    results = []
    for stage, folder, kill_step in (
        ("Training", undisturbed, 0),
        ("Training until the kill", killed, _KILLED_AT),
        ("Resuming", killed, 0),
    ):
        ended = call(_train, folder, settings, gpus, kill_step, timeout=timeout)
        if ended.status != (-signal.SIGKILL if kill_step else 0):
            return Check(name, "failed", f"{stage} failed. {ended.last_words()}", _CURES[trainer])
        results.append(ended.value)
    (_, wanted), _, (resumed_at, got) = results
    if not resumed_at:
        cure = "Keep runs on another file system, with --dir."
        return Check(name, "failed", "The killed run started again from step 0.", cure)
    if different := sorted(key for key in wanted | got if wanted.get(key) != got.get(key)):
        return Check(
            name,
            "failed",
            f"{len(different)} of {len(wanted)} values differ after a kill: {different[0]}, ...",
            "Unset variables that change kernels, such as TF_XLA_FLAGS and NVIDIA_TF32_OVERRIDE. "
            f"On several GPUs, try NCCL_ALGO=Ring. Otherwise: {_REPORT}",
        )
    devices = f"{towers} {'GPU' if gpus else 'CPU tower'}{'s' if towers > 1 else ''}"
    detail = f"on {devices}, killed at step {_KILLED_AT}, resumed from {resumed_at}: bit-identical"
    return Check(name, "ok", detail)


def _train(
    folder: Path, settings: dict[str, Any], gpus: tuple[int, ...], kill_step: int
) -> tuple[int, dict[str, Any]]:
    """Give the step that this start began at, and the last variables' digests and the scores."""
    from launcher.checkpoint.checkpoints import Checkpoints
    from launcher.checkpoint.folder import RunFolder
    from launcher.checkpoint.names import MANIFEST
    from launcher.core.arrays import digest
    from launcher.doctor.probe_model import KILL_STEP

    os.environ[KILL_STEP] = str(kill_step)
    rows = api.run(_PROBE_MODEL, config={"trainer": settings}, dir=folder, gpus=gpus or None)
    arrays, _ = read_stored(folder / f"model-{max(Checkpoints(folder).steps())}")
    values: dict[str, Any] = {name: digest(array) for name, array in arrays.items()}
    values |= {name: [row[name] for row in rows] for name in ("loss", "validation_loss")}
    return RunFolder(folder).read(MANIFEST, {})["starts"][-1]["global_step"], values


def _export(run: Path, kind: str, gpus: tuple[int, ...]) -> str:
    from launcher.inference.export.command import export_model
    from launcher.inference.trained import open_trained

    out = run.with_name(f"export.{kind}")
    (line,) = export_model(open_trained(str(run), Request(gpus=gpus)), kind, out, benchmark=False)
    return line.removeprefix(f"{out}: ").partition(". ")[0]
