"""The ImageNet config on a stand-in of ILSVRC12's size and layout: each stage's time and memory.

The files are links to a few photos, and the network is tiny.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.measuring import LAUNCHER, sets
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.names import PROGRESS
from launcher.dataflows.datasets.wnids import all_wnids

_TRAIN, _VAL, _BATCH = 1_281_167, 50_000, 256
_CONFIG = Path(__file__).parents[1] / "configs/resnet-imagenet.json"
_TINY = sets("model.depth=8", "model.resnet_width=4", "model.image_shape=[32,32,3]")


def stand_in(photos: Path, folder: Path) -> Path:
    """Make class folders to train on, and a flat folder of other photos with Caffe's val.txt."""
    files = [shutil.copy(file, folder / file.name) for file in sorted(photos.glob("*/*"))]
    train, val = (
        itertools.cycle(files[len(files) // 5 :]),
        itertools.cycle(files[: len(files) // 5]),
    )
    data = folder / "ilsvrc12"
    for wnid, numbers in zip(all_wnids(), np.array_split(np.arange(_TRAIN), 1000)):
        (data / "train" / wnid).mkdir(parents=True)
        for number in numbers.tolist():
            os.link(next(train), f"{data}/train/{wnid}/{wnid}_{number}.JPEG")
    (data / "val").mkdir()
    names = [f"ILSVRC2012_val_{number + 1:08d}.JPEG" for number in range(_VAL)]
    for name in names:
        os.link(next(val), data / "val" / name)
    (data / "val.txt").write_text("".join(f"{x} {at % 1000}\n" for at, x in enumerate(names)))
    time.sleep(2.1)  # a folder that has only just changed is not cached
    return data


@contextlib.contextmanager
def stages(*command: Any) -> Iterator[Callable[..., None]]:
    """Start a command, and kill it at the end. The function measures it until a condition holds."""
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, process_group=0)

    def stage(name: str, is_over: Callable[[], object] = lambda: process.poll() == 0) -> None:
        started, most = time.perf_counter(), 0
        while not is_over():
            if process.poll() is not None and not is_over():
                raise RuntimeError(f"{name}: exit status {process.returncode}")
            with contextlib.suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                most = max(most, sum(member.memory_full_info().pss for member in members))
            time.sleep(1)
        print(f"{name}: {time.perf_counter() - started:.0f} s, {most >> 20:,} MB", flush=True)

    try:
        yield stage
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def measure(data: Path, run: RunFolder, steps: int) -> None:
    def step() -> int:
        return run.read(PROGRESS, {}).get("global_step", 0)

    command = [*LAUNCHER, "run", "resnet", "--config", _CONFIG, "--data", data, "--dir", run.path]
    command += [*_TINY, *sets(f"trainer.steps_per_epoch={steps}")]
    with stages(*command) as stage:
        stage("The first start, to its first step", step)
        stage("Training, to the first checkpoint", lambda: run.status().global_step)
    killed_at = run.read(PROGRESS, {})["time"]
    with stages(*command) as stage:
        stage(
            "Resuming after SIGKILL, to the first step",
            lambda: step() and run.read(PROGRESS, {}).get("time", 0) > killed_at,
        )
        stage(f"Training, from step {step()} to {steps}", lambda: step() >= steps)
        stage("Validation, to the next epoch's first step", lambda: step() > steps)
    with stages(*LAUNCHER, "eval", run.path) as stage:
        stage(f"eval of {_VAL:,} images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="class folders of JPEG files")
    parser.add_argument("--steps", type=int, default=_TRAIN // _BATCH, help="of an epoch")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LAUNCHER_CACHE"] = f"{scratch}/cache"
        data = stand_in(arguments.photos, Path(scratch))
        measure(data, RunFolder(Path(scratch, "run")), arguments.steps)
