"""What a stop, a save and a restart cost."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import LAUNCHER, interleaved, ratio, run_chosen, sets, usage
from launcher.assembly.request import Request
from launcher.checkpoint.checkpoints import Checkpoints, read_stored
from launcher.checkpoint.folder import RunFolder
from tests.harness.bare import bare_step

_ENDLESS = sets("trainer.steps_per_epoch=100000000", "trainer.checkpoint_every_steps=1")


@contextlib.contextmanager
def until_a_step_is_saved(folder: Path) -> Iterator[subprocess.Popen]:
    """Start the VQ-VAE, and yield when its first step has been taken and is on the disk."""

    def saved() -> int:
        return RunFolder(folder).read("status.json", {}).get("global_step", 0)

    before = max([0, *Checkpoints(folder).steps()])
    with subprocess.Popen(
        [*LAUNCHER, "run", "vqvae", "--dir", folder, *_ENDLESS], stderr=subprocess.DEVNULL
    ) as process:
        try:
            while saved() <= before and process.poll() is None:
                time.sleep(0.01)
            yield process
        finally:
            process.terminate()
    if process.returncode != 143:
        raise RuntimeError(f"The run in {folder} ended with status {process.returncode}.")


def seconds_to_a_step(folder: Path) -> float:
    started = time.perf_counter()
    with until_a_step_is_saved(folder):
        return time.perf_counter() - started


def run_at_step(folder: Path, step: int) -> Path:
    """A real run, whose cursor is then moved to `step`."""
    seconds_to_a_step(folder)
    checkpoints = Checkpoints(folder)
    arrays, state = read_stored(folder / f"model-{checkpoints.steps()[0]}")
    state["cursor"] |= {"global_step": step, "step_in_epoch": step, "examples": 32 * step}
    checkpoints.commit(
        arrays, state, {"status.json": json.dumps({"global_step": step}).encode()}, None, keep=1
    )
    return folder


def first_step(arguments: argparse.Namespace, folder: Path) -> None:
    early, late = run_at_step(folder / "early", 10), run_at_step(folder / "late", 1_000_000)
    measures = {
        "early": lambda: seconds_to_a_step(early),
        "late": lambda: seconds_to_a_step(late),
        "import": lambda: usage(sys.executable, "-c", "import os, tensorflow; os._exit(0)").seconds,
    }
    found = interleaved(measures, arguments.rounds)
    print(f"Launch to the first step, on resume: {statistics.median(found['early']):.1f} s")
    print(f"  over importing TensorFlow: {ratio(found['early'], found['import'])}")
    print(f"  at step 1,000,000 over step 10: {ratio(found['late'], found['early'])}")


def signal_to_exit(arguments: argparse.Namespace, folder: Path) -> None:
    seconds = []
    for _ in range(arguments.rounds):
        with until_a_step_is_saved(folder):
            started = time.perf_counter()
        seconds.append(time.perf_counter() - started)
    print(f"SIGTERM to exit: {statistics.median(seconds):.2f} s (at most {max(seconds):.2f})")


def checkpoint_stall(arguments: argparse.Namespace, folder: Path) -> None:
    """How long the training thread is held up by the save of a ResNet-50 and its momentum."""
    request = Request(
        set=[
            "model.depth=50",
            "model.num_labels=1000",
            "model.image_shape=[32,32]",
            "trainer.batch_size=2",
        ]
    )
    with bare_step("resnet", request) as (step, trainer), trainer.sess.as_default():
        import tensorpack

        stock = tensorpack.ModelSaver(checkpoint_dir=str(folder))
        stock.setup_graph(trainer)
        saver = next(
            found for found in trainer.callbacks if isinstance(found, tensorpack.ModelSaver)
        )

        def stalled(save: object) -> float:
            step()
            trainer.train_state.finish_step(2)
            started = time.perf_counter()
            save()
            seconds = time.perf_counter() - started
            saver.wait()
            return seconds

        measures = {
            "ours": lambda: stalled(saver.save),
            "stock": lambda: stalled(stock.trigger),
        }
        interleaved(measures, 1)
        found = interleaved(measures, arguments.rounds)
    print(
        "A ResNet-50 checkpoint stalls training for "
        f"{1000 * statistics.median(found['ours']):.0f} ms"
    )
    print(f"  over the stock ModelSaver's: {ratio(found['ours'], found['stock'])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    run_chosen([first_step, signal_to_exit, checkpoint_stall], parser)
