"""Interleaved rounds, and the time and memory of one process."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

LAUNCHER = [sys.executable, "-m", "launcher"]
_OURS_ONLY = ("TF_ENABLE_ONEDNN_OPTS", "TF_USE_LEGACY_KERAS")  # importing launcher sets these


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def interleaved(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each round takes every measure once, in an order that turns round each time."""
    values: dict[str, list[float]] = {name: [] for name in measures}
    for number in range(rounds):
        for name in reversed(list(measures)) if number % 2 else measures:
            values[name].append(measures[name]())
    return values


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def usage(*command: Any) -> Usage:
    """Of a command that must succeed."""
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    assert process.stderr
    messages = process.stderr.read()
    _, status, resources = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(messages.decode())
    return Usage(time.perf_counter() - started, resources.ru_maxrss / 1024)


def peers_environment(bfloat16: bool) -> dict[str, str]:
    """The environment of a contestant's process."""
    env = {name: value for name, value in os.environ.items() if name not in _OURS_ONLY}
    return env | {"BENCHMARK_BFLOAT16": "1" if bfloat16 else ""}


def sets(*assignments: str) -> list[str]:
    return [f"--set={assignment}" for assignment in assignments]


def linked_photos(photos: Path, folder: Path, count: int) -> Path:
    """`count` images in class folders, as links to those in `photos`."""
    files = sorted(photos.absolute().glob("*/*"))
    for number in range(count):
        file = files[number % len(files)]
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / file.parent.name / f"{number}{file.suffix}").symlink_to(file)
    return folder


def run_chosen(benchmarks: Sequence[Callable[[Any, Path], None]], parser: Any) -> None:
    """Run those that the command line names, or all, each in a scratch folder."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join(by_name)} (default: all)"
    )
    arguments = parser.parse_args()
    for name in arguments.names or by_name:
        with tempfile.TemporaryDirectory() as folder:
            by_name[name](arguments, Path(folder))
        sys.stdout.flush()
