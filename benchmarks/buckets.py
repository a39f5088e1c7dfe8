"""What a save and a stop cost for a ResNet-50 in a bucket, with 100 ms added to each request."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.measuring import LAUNCHER, interleaved, ratio, run_chosen, sets
from launcher.assembly.request import Request
from launcher.checkpoint.places import store_at
from launcher.checkpoint.records import CheckpointState
from tests.harness.bare import built_trainer
from tests.harness.buckets import Client, Server

_DELAY_SECONDS = 0.1
_RESNET_50 = [
    "model.depth=50",
    "model.num_labels=1000",
    "model.image_shape=[32,32]",
    "trainer.batch_size=2",
    "trainer.max_to_keep=1",
]


def _serve(connection: Connection) -> None:
    with Server().running() as server:

        def delay(_: object) -> None:
            server.requests.clear()  # they hold their bodies
            time.sleep(_DELAY_SECONDS)

        server.interfere = delay
        connection.send(server.environment)
        connection.recv()


@contextlib.contextmanager
def slow_bucket() -> Iterator[Client]:
    """Yield a bucket on a server in another process, which shares this machine's cores."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    variables = ours.recv()
    os.environ.update(variables)
    try:
        yield Client(variables)
    finally:
        process.kill()


def checkpoint_stall(arguments: argparse.Namespace, folder: Path) -> None:
    """How long the training thread is held up by a save, and how long that takes to land."""
    import tensorpack

    with slow_bucket() as bucket, contextlib.ExitStack() as stack:
        landings: dict[str, list[float]] = {"local": [], "bucket": []}

        def measure_for(name: str, place: Any) -> Any:
            built = built_trainer("resnet", Request(set=_RESNET_50), store=store_at(place))
            config, trainer = stack.enter_context(built)
            trainer.restore(config, CheckpointState())
            config.data.reset_state()
            saver = next(c for c in trainer.callbacks if isinstance(c, tensorpack.ModelSaver))

            def stalled() -> float:
                trainer.run_step()
                started = time.perf_counter()
                saver.save()
                seconds = time.perf_counter() - started
                saver.wait()
                landings[name].append(time.perf_counter() - started)
                return seconds

            return stalled

        places = {"local": folder / "run", "bucket": bucket.url()}
        measures = {name: measure_for(name, place) for name, place in places.items()}
        interleaved(measures, 1)
        found = interleaved(measures, arguments.rounds)
    for name in places:
        stall, landing = (statistics.median(times[name]) for times in (found, landings))
        print(f"{name}: stalls training for {1000 * stall:.0f} ms, and lands in {landing:.1f} s")
    print(f"  the bucket's stall over the local one: {ratio(found['bucket'], found['local'])}")


def signal_to_exit(arguments: argparse.Namespace, folder: Path) -> None:
    keys = sets(*_RESNET_50, "trainer.steps_per_epoch=100000000")
    seconds = []
    with slow_bucket() as bucket:
        for _ in range(arguments.rounds):
            command = [*LAUNCHER, "run", "resnet", "--dir", bucket.url(), *keys]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                assert process.stderr
                next(line for line in process.stderr if line.startswith("trainer:"))
                time.sleep(5)
                started = time.perf_counter()
                process.terminate()
                output = process.stderr.read()
            if process.returncode != 143 or "Saved step" not in output:
                raise RuntimeError(output)
            seconds.append(time.perf_counter() - started)
    print(f"SIGTERM to exit: {statistics.median(seconds):.1f} s (at most {max(seconds):.1f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    run_chosen([checkpoint_stall, signal_to_exit], parser)
