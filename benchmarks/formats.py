"""How the time to open each layout grows with the data, and what reading one example costs."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import interleaved, ratio
from launcher.dataflows.datasets.load import RunData, load_dataset
from launcher.dataflows.examples import LABEL, MASK
from tests.harness import layouts

_SIZES = (10_000, 100_000)


def measure(path: Path, has_masks: bool) -> dict[str, float]:
    """Open the data, without checksums, and read the last training example and the first."""
    import pyarrow.parquet  # noqa: F401  (imports are not part of the time)

    from launcher.config.schema import DatasetSettings, MaskDataset
    from launcher.dataflows.datasets.splits import Purpose

    dataset = (MaskDataset if has_masks else DatasetSettings)(path=path)
    started = time.perf_counter()
    data = (
        load_dataset(dataset, MASK, Purpose.TRAIN, run=RunData(is_fake=True))
        if has_masks
        else load_dataset(dataset, LABEL, Purpose.TRAIN, run=RunData(is_fake=True))
    )
    found = {"seconds": time.perf_counter() - started, "count": sum(map(len, data.splits))}
    data.train.image(len(data.train) // 3)  # loads the decoder
    for name, index in (("last", len(data.train) - 2), ("first", 1)):
        before = _bytes_read()
        data.train.image(index)
        found[name] = _bytes_read() - before
    return found


def _bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def _in_a_new_process(path: Path, has_masks: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:  # so that no index is reused
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            f"--measure={path}",
            *["--masks"] * has_masks,
        ]
        environment = os.environ | {"LAUNCHER_CACHE": cache}
        return json.loads(subprocess.check_output(command, env=environment))


def compare(write: object, has_masks: bool, folder: Path, rounds: int) -> str:
    """Write a layout in both sizes, and return a line about it."""
    last: dict[str, float] = {}
    for size in _SIZES:
        examples = [
            layouts.Example(number, "train" if number % 10 else "val", f"c{number // 10 % 10}")
            for number in range(size)
        ]
        write(folder / str(size), examples, layouts.Style())
    os.sync()

    def seconds(size: int) -> float:
        found = _in_a_new_process(folder / str(size), has_masks)
        assert found["count"] == size
        last.update(found if size == _SIZES[1] else {})
        return found["seconds"]

    small, large = interleaved(
        {size: lambda size=size: seconds(size) for size in _SIZES}, rounds
    ).values()
    shutil.rmtree(folder)
    return (
        f"{statistics.median(small):.2f} and {statistics.median(large):.2f} s, ratio "
        f"{ratio(large, small)}; the first example reads {last['first']:,} bytes, the last "
        f"{last['last']:,}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LAYOUT", help="of tests/harness/layouts.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--masks", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, arguments.masks)))
        return
    for has_masks, writers in ((False, layouts.WITH_LABELS), (True, layouts.WITH_MASKS)):
        for write, name in writers.items():
            if write.__name__ in arguments.names or not arguments.names:
                with tempfile.TemporaryDirectory() as folder:
                    line = compare(write, has_masks, Path(folder, "data"), arguments.rounds)
                print(f"{write.__name__} ({name}{', masks' * has_masks}): {line}", flush=True)


if __name__ == "__main__":
    main()
