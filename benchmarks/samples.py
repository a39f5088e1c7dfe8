"""Scores the samples of runs: their classes by a classifier, their distance and their time."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import launcher


def score(run: Path, classifier: Path, guidance: float, count: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        out, started = Path(folder, "samples.npz"), time.perf_counter()
        flags = [f"--guidance={guidance}", f"--count={count}", f"--out={out}"]
        command = [sys.executable, "-m", "launcher", "sample", run, *flags]
        subprocess.run(command, check=True, capture_output=True)
        seconds, samples = time.perf_counter() - started, dict(np.load(out))
    guesses = launcher.load(classifier)(samples["images"])["logits"].argmax(1)
    keys = ["model.fid=true", f"model.fid_guidance={guidance}", f"dataset.limit_val={count}"]
    found = {"seconds": round(seconds), "right_class": np.mean(guesses == samples["labels"])}
    return found | launcher.evaluate(run, set=keys)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifier", type=Path, help="a run on the same data")
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--guidance", type=float, nargs="+", default=[1, 2])
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    for run in arguments.runs:
        for guidance in arguments.guidance:
            print(run, guidance, score(run, arguments.classifier, guidance, arguments.count))
