"""Training, killing, resuming and exporting a small model, each in a fresh process."""

import importlib.util
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from launcher import api
from launcher.assembly.request import Request
from launcher.checkpoint.checkpoints import read_stored
from launcher.core import console, signals
from launcher.core.console import log
from launcher.core.errors import Failure, Stopped
from launcher.doctor.machine import Check

_PROBE_MODEL = "launcher.doctor.probe_model:ProbeModel"
_EPOCH_STEPS, _SAVE_EVERY, _KILLED_AT = 10, 3, 17
_COMPILING_SECONDS = 3600
_REPORT = "Report it with this output."
_CURES = {
    "simple": "On a GPU, check that the driver supports CUDA 12, and that no other job fills it.",
    "replicated": "Run again with NCCL_DEBUG=WARN. NCCL_P2P_DISABLE=1 cures many hangs, and a "
    "container needs a larger /dev/shm. --trainer parameter-server with --set "
    "trainer.sync_batch_norm=false trains without NCCL.",
    "parameter-server": "Use --trainer replicated.",
}

TIMEOUT_SECONDS = 300
# The doctor examines one host, even inside a job of several.
_CLUSTER_VARIABLES = ("TF_CONFIG", "SLURM_STEP_NUM_TASKS", "LAUNCHER_WEBHOOK_URL")
_SHOWN_LINES = 12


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
    devices = f"{towers} {'GPU' if gpus else 'CPU device'}{'s' if towers > 1 else ''}"
    detail = f"on {devices}, killed at step {_KILLED_AT}, resumed from {resumed_at}: bit-identical"
    return Check(name, "ok", detail)


def _train(
    folder: Path, settings: dict[str, Any], gpus: tuple[int, ...], kill_step: int
) -> tuple[int, dict[str, Any]]:
    """Return the step that this start began at, and the last variables' digests and the scores."""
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


class Ended(NamedTuple):
    """How a call ended."""

    status: int | None  # negative for a signal, and None after the timeout
    value: Any
    output: str

    def last_words(self) -> str:
        """Return the status, and the end of what the process printed."""
        if self.status is None:
            how = "It hung."
        elif self.status < 0:
            how = f"It died of {signal.Signals(-self.status).name}."
        else:
            how = f"It ended with status {self.status}."
        return "\n".join([how, *self.output.strip().splitlines()[-_SHOWN_LINES:]])


def call(function: Callable[..., Any], *arguments: Any, timeout: int = TIMEOUT_SECONDS) -> Ended:
    """Run `function(*arguments)` in a process that has TensorFlow imported but not started."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["launcher.doctor.preload"])
    variables = {
        name: value for name, value in os.environ.items() if name not in _CLUSTER_VARIABLES
    }
    reader, writer = context.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile() as output, reader:
        child = (function, arguments, variables, Path(output.name), writer)
        process = context.Process(target=_child, args=child)
        try:
            with writer:
                process.start()
        except (EOFError, OSError):
            signals.check()
            return Ended(1, None, "Importing TensorFlow crashes, as on a CPU without AVX.")
        try:
            for _ in range(timeout * 10):
                signals.check()
                process.join(0.1)
                if process.exitcode is not None:
                    break
            status = process.exitcode
        finally:
            process.kill()
            process.join()
        signals.check()
        value = reader.recv() if status == 0 else None
        return Ended(status, value, output.read().decode(errors="replace"))


def _child(
    function: Callable[..., Any],
    arguments: tuple,
    env: dict[str, str],
    output: Path,
    result: Connection,
) -> None:
    signals.when_orphaned(signal.SIGKILL)
    os.environ.clear()
    # A crash in native code would take a captured log with it.
    os.environ.update(env, LAUNCHER_VERBOSE="1")
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    try:
        with console.captured():
            result.send(function(*arguments))
    except Failure as failure:
        log.error("%s", failure)
        os._exit(failure.exit_status)
