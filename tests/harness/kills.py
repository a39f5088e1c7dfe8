"""Stop runs at seeded random moments, half of them with SIGKILL, and compare each with an
undisturbed run.
"""

import collections
import functools
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.harness.buckets import Client
from tests.harness.compare_runs import differences
from tests.harness.forked import Forked

TRAINERS = {"simple": 1, "replicated": 2, "parameter-server": 2}
CONFIG = {
    "dataset": {"limit_train": 200, "limit_val": 150},
    "model": {
        "num_hiddens": 16,
        "num_residual_hiddens": 8,
        "embedding_dim": 8,
        "num_embeddings": 32,
    },
    "trainer": {
        "batch_size": 16,
        "steps_per_epoch": 30,
        "max_epochs": 4,
        "checkpoint_every_steps": 4,
        "num_threads": 2,
        "num_examples_to_generate": 2,
        "schedule": {"type": "step", "milestones": [2]},
    },
}


def harass(
    trainer: str, stops: int, seed: int, folder: Path, bucket: Client | None = None
) -> tuple[collections.Counter, list[str]]:
    """How often each signal stopped an unfinished run, and all that differed from the undisturbed
    one.

    With `bucket`, the disturbed runs are kept there, and each start has a new, empty working
    folder, cache and temporary folder.
    """
    rng, counts, problems = (
        random.Random(f"{seed} {trainer}"),
        collections.Counter[str](),
        list[str](),
    )
    (folder / "config.json").write_text(json.dumps(CONFIG))

    def start(name: str) -> Forked:
        flags = [
            "--trainer",
            trainer,
            "--set",
            f"trainer.cpu_towers={TRAINERS[trainer]}",
            "--dir",
            bucket.url(name) if bucket and name != trainer else folder / name,
        ]
        command = ["run", "vqvae", "--config", folder / "config.json", *flags]
        if not bucket:
            return Forked(command, folder / "output")
        machine = tempfile.mkdtemp(dir=folder, prefix="machine-")
        places = dict.fromkeys(("LAUNCHER_CACHE", "TMPDIR"), machine)
        return Forked(command, folder / "output", places, functools.partial(_move_to, machine))

    process, started = start(trainer), time.monotonic()
    process.wait_until(lambda: "epoch 2/" in process.output)
    window = time.monotonic() - started  # start-up and two epochs, with their evaluations and saves
    if bucket:
        window += float(os.environ["LAUNCHER_LEASE_SECONDS"])
    if process.wait():
        raise RuntimeError(process.output)
    while counts.total() < stops:
        name, status = f"{trainer}-{counts.total()}-{rng.randrange(10**6)}", None
        while status != 0:
            process, number = start(name), None
            if counts.total() < stops:
                time.sleep(rng.uniform(0, window))
                gentle = rng.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
                number = gentle if counts.total() % 2 else signal.SIGKILL
                if process.poll() is None:
                    os.killpg(process.pid, number)
            if status := process.wait():
                if number is None or status not in (128 + number, -number):
                    raise RuntimeError(
                        f"{name}: status {status} after {number!r}\n{process.output}"
                    )
                counts[number.name] += 1
        if bucket:
            bucket.as_folder(folder / name, name)
        problems += [
            f"{name}: {difference}" for difference in differences(folder / trainer, folder / name)
        ]
    return counts, problems


def _move_to(folder: str) -> None:
    os.chdir(folder)
    tempfile.tempdir = None  # so that TMPDIR is read again
