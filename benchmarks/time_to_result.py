"""The wall time from the default command to the final score of a plain PyTorch script.

Both times include start-up and evaluation. Round n gives both the seed n.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.contestants.work import PUBLISHED_RESNET
from benchmarks.measuring import LAUNCHER, peers_environment, ratio, sets
from launcher.checkpoint.folder import RunFolder


class Task(NamedTuple):
    experiment: str
    metric: str
    sign: int = 1  # -1 where less is better
    keys: tuple[str, ...] = ()


TASKS = {
    "flowers": Task("classifier", "top1_error", -1),
    "camvid": Task("segmentation", "miou", keys=("model.ignore_label=11",)),
    "bccd": Task("detection", "map"),
    "facades": Task("instances", "mask_map"),
}


def script(name: str, seed: int, arguments: argparse.Namespace) -> tuple[float, float]:
    """Return its seconds and its score."""
    command = [arguments.peers_python, "-m", "benchmarks.contestants.plain_scripts", name]
    started = time.perf_counter()
    printed = subprocess.check_output(
        [*command, arguments.data / name, str(seed)], env=peers_environment(arguments.bfloat16)
    )
    return time.perf_counter() - started, float(printed)


def launcher(name: str, seed: int, arguments: argparse.Namespace, goal: float) -> float:
    """Return the seconds until an evaluation reaches the goal, or infinity if none does."""
    task = TASKS[name]
    key = f"validation_{task.metric}"
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder, "run"))
        command = [*LAUNCHER, "run", task.experiment, "--load", f"hf:timm/{PUBLISHED_RESNET}"]
        command += ["--data", arguments.data / name, "--dir", run.path]
        command += sets(*task.keys, f"trainer.seed={seed}")
        started, is_reached, is_over = time.perf_counter(), False, False
        with subprocess.Popen(command, env=os.environ | {"LAUNCHER_CACHE": folder}) as process:
            while not (is_reached or is_over):
                time.sleep(0.5)
                is_over, rows = process.poll() is not None, run.read("stats.json", [])
                scores = [row[key] for row in rows if key in row]
                is_reached = any(task.sign * (score - goal) > -1e-6 for score in scores)
            seconds = time.perf_counter() - started
            process.terminate()
    training, evaluation = (sum(x[f"{y}_seconds"] for x in rows) for y in ("train", "evaluation"))
    spent = f"{seconds:.0f} s ({training:.0f} to train, {evaluation:.0f} to evaluate)"
    print(f"  launcher: {spent};", *(f"{score:.3f}" for score in scores), flush=True)
    return seconds if is_reached else float("inf")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TASKS, help=f"of {', '.join(TASKS)}")
    parser.add_argument("--data", type=Path, required=True, help="holds a folder of each name")
    parser.add_argument("--peers-python", default=".venv-peers/bin/python")
    parser.add_argument("--bfloat16", action="store_true", help="give the scripts autocast")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.names:
        ours, theirs = [], []
        for seed in range(arguments.rounds):
            seconds, score = script(name, seed, arguments)
            print(f"{name}, seed {seed}\n  script: {seconds:.0f} s; {score:.3f}", flush=True)
            theirs.append(seconds)
            ours.append(launcher(name, seed, arguments, score))
        print(f"{name}: launcher / script: {ratio(ours, theirs)}", flush=True)
