"""What it costs to watch a run and to keep its history, and how fresh the view is."""

import argparse
import functools
import json
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any
from unittest import mock

import launcher
from benchmarks.measuring import LAUNCHER, interleaved, ratio, run_chosen, sets
from launcher.core import console

_SMALL_VQVAE = [
    "model.num_hiddens=8",
    "model.num_embeddings=16",
    "model.image_shape=[16,16]",
    "dataset.limit_train=64",
    "dataset.limit_val=4",
    "trainer.batch_size=4",
]


def logging(arguments: argparse.Namespace, folder: Path) -> None:
    """Runs of the VQ-VAE with step curves at the default interval, at every step, and with none."""
    keys = ["trainer.steps_per_epoch=100", "trainer.max_epochs=4", "trainer.eval_every_epochs=9"]

    def speed(every: int) -> float:
        own = [*keys, "dataset.limit_val=32", f"trainer.log_every_steps={every}"]
        with console.quietly():
            rows = launcher.run("vqvae", set=own, data="fashion-mnist", dir=folder, force=True)
        return statistics.median(row["images_per_second"] for row in rows[1:])

    measures = {str(every): functools.partial(speed, every) for every in (50, 0, 1)}
    found = interleaved(measures, arguments.rounds)
    print(f"Speed with step curves, over that without: {ratio(found['50'], found['0'])}")
    print(f"  with a point at every step: {ratio(found['1'], found['0'])}")


def long_epoch(arguments: argparse.Namespace, folder: Path) -> None:
    """What TensorBoard's reader and `status` see one minute into an epoch of 100,000 steps."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def last_point() -> Any:
        return EventAccumulator(str(folder)).Reload().Tensors("step/loss")[-1]

    command = [*LAUNCHER, "run", "vqvae", "--dir", folder, *sets("trainer.steps_per_epoch=100000")]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            time.sleep(60)
            (shown,) = json.loads(subprocess.check_output([*LAUNCHER, "status", folder, "--json"]))
            now, point = time.time(), last_point()
            while (later := last_point()).step <= shown["global_step"]:
                time.sleep(1)
        finally:
            process.terminate()
    seconds_a_step = 32 / shown["images_per_second"]
    reached = later.wall_time - (later.step - shown["global_step"]) * seconds_a_step
    print(f"TensorBoard's last point, of step {point.step}, is {now - point.wall_time:.1f} s old.")
    print(f"status gives step {shown['global_step']}, which is {now - reached:.1f} s old.")


def long_history(arguments: argparse.Namespace, folder: Path) -> None:
    """Extend runs of 50 and of 5,000 epochs, each of one step with an evaluation and a picture.

    So short an epoch hides little of the last save's writing, and training waits for that too.
    """
    with console.captured():
        from launcher.callbacks.savers import ModelSaver

    def train(run: Path, epochs: int) -> None:
        keys = ["trainer.steps_per_epoch=1", f"trainer.max_epochs={epochs}"]
        with console.quietly():
            launcher.run("vqvae", set=[*_SMALL_VQVAE, *keys], dir=run)

    def wait_for_a_save(epochs: int) -> float:
        waits, save = [], ModelSaver.save

        def timed(saver: ModelSaver) -> None:
            started = time.perf_counter()
            save(saver)
            waits.append(time.perf_counter() - started)

        shutil.rmtree(folder / "copy", ignore_errors=True)
        shutil.copytree(folder / str(epochs), folder / "copy")
        subprocess.run(["sync"], check=True)
        with mock.patch.object(ModelSaver, "save", timed):
            train(folder / "copy", epochs + 30)
        return statistics.median(waits)

    for epochs in (50, 5000):
        train(folder / str(epochs), epochs)
    measures = {str(epochs): functools.partial(wait_for_a_save, epochs) for epochs in (50, 5000)}
    found = interleaved(measures, arguments.rounds)
    print(f"Training waits {1000 * statistics.median(found['5000']):.1f} ms for a save")
    print(f"  at epoch 5,000 over epoch 50: {ratio(found['5000'], found['50'])}")
    files = [path for path in (folder / "5000").rglob("*") if path.is_file()]
    print(f"  files beside the pictures: {sum(path.suffix != '.png' for path in files)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    run_chosen([logging, long_epoch, long_history], parser)
