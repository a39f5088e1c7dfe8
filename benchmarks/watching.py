"""What it costs to watch a run and to keep its history, and how fresh the view is."""

import argparse
import contextlib
import functools
import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import launcher
from benchmarks.measuring import LAUNCHER, interleaved, ratio, run_chosen, sets
from launcher.core import console

_TOY = f"{Path(__file__).parents[1]}/tests/toys.py:Bumpy"


def logging(arguments: argparse.Namespace, folder: Path) -> None:
    """Runs of the VQ-VAE with step curves and without, and the time that they spend logging.

    The machine's noise is larger than the difference in speed, so the work is also timed alone.
    """
    with console.captured():
        from launcher.callbacks.history import History
        from launcher.callbacks.progress import StepCurves

    keys = ["trainer.steps_per_epoch=50", "trainer.max_epochs=4", "trainer.eval_every_epochs=9"]
    shares = []

    def speed(every: int) -> float:
        own = [*keys, "dataset.limit_val=32", f"trainer.log_every_steps={every}"]
        with (
            console.quietly(),
            _timed(StepCurves, "_trigger_step") as reading,
            _timed(History, "_trigger_step") as writing,
        ):
            rows = launcher.run("vqvae", set=own, dir=folder, force=True)
        if every:
            shares.append(sum(reading + writing) / sum(row["train_seconds"] for row in rows))
        return statistics.median(row["images_per_second"] for row in rows[1:])

    measures = {str(every): functools.partial(speed, every) for every in (50, 0)}
    found = interleaved(measures, arguments.rounds)
    print(f"Speed with step curves, over that without: {ratio(found['50'], found['0'])}")
    print(f"  share of the time that goes to logging: {statistics.median(shares):.2%}")


def long_epoch(arguments: argparse.Namespace, folder: Path) -> None:
    """What TensorBoard's reader and `status` see one minute into an epoch of 100,000 steps."""
    with console.captured():
        import tensorflow  # noqa: F401 (which the reader would load while the clock runs)
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def points() -> list[Any]:
        return EventAccumulator(str(folder), {"tensors": 0}).Reload().Tensors("step/loss")

    command = [*LAUNCHER, "run", "vqvae", "--dir", folder, *sets("trainer.steps_per_epoch=100000")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            time.sleep(60)
            (shown,) = json.loads(subprocess.check_output([*LAUNCHER, "status", folder, "--json"]))
            point, now = points()[-1], time.time()
            while (later := points())[-1].step <= shown["global_step"]:
                time.sleep(1)
        finally:
            process.terminate()
    steps, times = zip(*((found.step, found.wall_time) for found in later))
    reached = np.interp(shown["global_step"], steps, times)
    print(f"TensorBoard's last point, of step {point.step}, is {now - point.wall_time:.1f} s old.")
    print(f"status gives step {shown['global_step']}, which is {now - reached:.1f} s old.")


def long_history(arguments: argparse.Namespace, folder: Path) -> None:
    """Extend toy runs of 50 and of 5,000 epochs, each of one step, an evaluation and a picture.

    So short an epoch hides little of the last save's writing, and training waits for that too.
    """
    with console.captured():
        from launcher.callbacks.savers import ModelSaver

    def train(run: Path, epochs: int) -> None:
        keys = ["trainer.steps_per_epoch=1", f"trainer.max_epochs={epochs}"]
        with console.quietly():
            launcher.run(_TOY, set=keys, dir=run)

    def wait_for_a_save(epochs: int) -> float:
        shutil.rmtree(folder / "copy", ignore_errors=True)
        shutil.copytree(folder / str(epochs), folder / "copy")
        subprocess.run(["sync"], check=True)
        with _timed(ModelSaver, "save") as waits:
            train(folder / "copy", epochs + 50)
        return statistics.fmean(waits)

    for epochs in (50, 5000):
        train(folder / str(epochs), epochs)
    measures = {str(epochs): functools.partial(wait_for_a_save, epochs) for epochs in (50, 5000)}
    found = interleaved(measures, arguments.rounds)
    print(f"Training waits {1000 * statistics.median(found['5000']):.1f} ms for a save")
    print(f"  at epoch 5,000 over epoch 50: {ratio(found['5000'], found['50'])}")
    files = [path for path in (folder / "5000").rglob("*") if path.is_file()]
    print(f"  files beside the pictures: {sum(path.suffix != '.png' for path in files)}")


@contextlib.contextmanager
def _timed(owner: type, name: str) -> Iterator[list[float]]:
    """Yield a list that gets the seconds of each call of a method."""
    seconds, method = [], getattr(owner, name)

    def timed(instance: object) -> None:
        started = time.perf_counter()
        method(instance)
        seconds.append(time.perf_counter() - started)

    with mock.patch.object(owner, name, timed):
        yield seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    run_chosen([logging, long_epoch, long_history], parser)
