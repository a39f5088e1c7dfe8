"""The time and the size of `report` at its limits: python -m benchmarks.report RUN

It copies RUN, a finished run, into a sweep of 100 long runs, and into one run of 1,000 classes.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_EPOCHS, _STEPS_AN_EPOCH = 100, 500


def copy(source: Path, target: Path, seed: int, classes: int) -> None:
    """Copy a run without its weights, and give it a long history of noise."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.data-*", "events.*"))
    rng, last = random.Random(seed), json.loads((source / "stats.json").read_text())[-1]
    names = [name for name in last if "/" not in name]
    names += [
        f"validation_{x}/class {n}" for x in ("precision", "recall", "f1") for n in range(classes)
    ]
    rows = [
        {name: rng.random() for name in names}
        | {"epoch_num": n, "global_step": n * _STEPS_AN_EPOCH}
        for n in range(1, _EPOCHS + 1)
    ]
    (target / "stats.json").write_text(json.dumps(rows))
    curves = ("loss", "learning_rate", "gradient_norm", "images_per_second")
    entries = (
        {"step": step, "time": 0, "values": {name: rng.random() for name in curves}}
        for step in range(50, _EPOCHS * _STEPS_AN_EPOCH + 1, 50)
    )
    history = "".join(json.dumps(entry) + "\n" for entry in entries)
    (target / "launcher-history-0001.jsonl").write_text(history)
    config = json.loads((source / "config.json").read_text())
    config["model"]["learning_rate"] = 10 ** rng.uniform(-5, -1)
    (target / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    for runs, classes in ((100, 10), (1, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(runs):
                copy(Path(sys.argv[1]), Path(folder, "runs", str(number)), number, classes)
            page, started = Path(folder, "report.html"), time.perf_counter()
            command = [
                sys.executable,
                "-m",
                "launcher",
                "report",
                f"{folder}/runs",
                f"--out={page}",
            ]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds, size = time.perf_counter() - started, page.stat().st_size / 1e6
            print(f"{runs} runs of {classes:,} classes: {seconds:.1f} s, {size:.1f} MB")
