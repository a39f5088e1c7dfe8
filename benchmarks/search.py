"""Compares successive halving with training every trial of the same random search to its end."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = Path(__file__).parents[1] / "configs/resnet-search.json"


def search(seed: int, trials: int, parallel: int, *flags: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "launcher", "sweep", "resnet", f"--config={CONFIG}"]
        command += [f"--trials={trials}", f"--random-seed={seed}", f"--parallel={parallel}"]
        command += [f"--dir={folder}", "--json", *flags]
        started = time.perf_counter()
        winner = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]
        seconds = time.perf_counter() - started
        statuses = [json.loads(path.read_text()) for path in Path(folder).glob("*/status.json")]
        epochs = [json.loads(path.read_text()) for path in Path(folder).glob("*/stats.json")]
    working = sum(row[key] for rows in epochs for row in rows for key in row if "_seconds" in key)
    return {
        "accuracy": round(100 * (1 - winner["mean"]), 2),
        "test_accuracy": round(100 * (1 - winner["test"]), 2),
        "steps": sum(status["global_step"] for status in statuses),
        "seconds": round(seconds),
        "share_in_epochs": round(working / parallel / seconds, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--trials", type=int, default=27)
    parser.add_argument("--parallel", type=int, default=2)
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for flags in ([], ["--halving=3"]):
            print(
                seed, flags, search(seed, arguments.trials, arguments.parallel, *flags), flush=True
            )
