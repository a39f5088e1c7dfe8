"""What a run in a bucket costs, and data in one, with a delay added to each request."""

import argparse
import collections
import contextlib
import io
import itertools
import json
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.measuring import LAUNCHER, interleaved, ratio, run_chosen, sets, usage
from launcher.assembly.request import Request
from launcher.checkpoint.places import store_at
from launcher.checkpoint.records import CheckpointState
from launcher.config.schema import DatasetSettings
from launcher.core.environment import usable_cpus
from launcher.core.threads import in_parallel
from launcher.dataflows.augmentation import Colour, RandomResizedCrop
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL
from launcher.dataflows.images import CentreCrop, ImageExamples
from launcher.dataflows.stream import BatchStream
from tests.harness.bare import built_trainer
from tests.harness.buckets import Client, Server
from tests.harness.layouts import put, put_parquet, put_tar

_RUN_DELAY, _DATA_DELAY = 0.1, 0.05  # seconds
_RESNET_50 = [
    "model.depth=50",
    "model.num_labels=1000",
    "model.image_shape=[32,32]",
    "trainer.batch_size=2",
    "trainer.max_to_keep=1",
]


def _serve(connection: Connection, seconds: float) -> None:
    with Server().running() as server:

        def delay(_: object) -> None:
            server.requests.clear()  # they hold their bodies
            time.sleep(seconds)

        server.interfere = delay
        connection.send(server.environment)
        connection.recv()


@contextlib.contextmanager
def slow_bucket(seconds: float = _RUN_DELAY) -> Iterator[Client]:
    """Yield a bucket on a server in another process, which shares this machine's cores."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, seconds), daemon=True)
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


def _write_data(photos: Path, folder: Path, count: int) -> None:
    """The same JPEG files in class folders and in shards of 64. No two have the same pixels."""
    files, shards = sorted(photos.glob("*/*")), collections.defaultdict(list)
    for number in range(count + 8):
        split, label = "train" if number < count else "val", number % 8
        image = Image.open(files[number % len(files)]).convert("RGB")
        cut = image.crop((number // len(files), 0, *image.size))
        cut.save(file := io.BytesIO(), "JPEG", quality=95)
        put(folder / f"files/{split}/{label}/{number}.jpg", file.getvalue())
        members = [(f"{number}.jpg", file.getvalue()), (f"{number}.cls", b"%d" % label)]
        shards[f"{split}-{number % count // 64:03d}.tar"] += members
    for name, members in shards.items():
        put_tar(folder / "shards" / name, members)


@contextlib.contextmanager
def _data(arguments: argparse.Namespace, folder: Path, count: int) -> Iterator[Client]:
    os.environ["LAUNCHER_CACHE"] = str(folder / "cache")
    _write_data(arguments.photos, folder / "data", count)
    with slow_bucket(_DATA_DELAY) as bucket:
        files = [path for path in (folder / "data").rglob("*") if path.is_file()]
        keys = {str(path.relative_to(folder / "data")): path for path in files}
        list(in_parallel(lambda key: bucket.put(key, keys[key].read_bytes()), keys, 8))
        yield bucket


def first_epoch(arguments: argparse.Namespace, folder: Path) -> None:
    """ResNet-18's first epoch with an empty cache, as on a machine that takes a run over."""
    keys = sets("model.depth=18", "model.image_shape=[224,224]", "trainer.batch_size=32")
    command = [*LAUNCHER, "run", "resnet", *keys, *sets("trainer.max_epochs=1")]

    def measure_for(name: str, data: Any) -> Any:
        begun = [*command, "--data", str(data), "--dir", str(folder / name)]
        with subprocess.Popen(begun, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            next(line for line in process.stderr if line.startswith("trainer:"))
            process.terminate()
            process.stderr.read()

        def speed() -> float:
            for each in ("cache", "run"):
                shutil.rmtree(folder / each, ignore_errors=True)
            usage(*command, "--data", data, "--dir", shutil.copytree(folder / name, folder / "run"))
            return json.loads((folder / "run/stats.json").read_text())[0]["images_per_second"]

        return speed

    with _data(arguments, folder, 960) as bucket:
        for kind in ("files", "shards"):
            places = {"local": folder / "data" / kind, "bucket": bucket.url(kind)}
            measures = {name: measure_for(f"{kind}-{name}", data) for name, data in places.items()}
            found = interleaved(measures, arguments.rounds)
            print(
                f"{kind}: {statistics.median(found['local']):.1f} images/s from the disk; ", end=""
            )
            print(f"the bucket over that: {ratio(found['bucket'], found['local'])}", flush=True)


def loader(arguments: argparse.Namespace, folder: Path) -> None:
    """One pass of crops and flips in worker processes. Also six copies as Parquet, from a disk."""
    count, shape = 2560, (224, 224, 3)

    def measure_for(data: Any, is_cold: bool = False) -> Any:
        dataset = DatasetSettings(path=data, prevent_leaks=False, train_val_split=0)
        split = load_dataset(dataset, LABEL, Purpose.TRAIN).train
        assert split
        examples = ImageExamples(
            split, CentreCrop(shape), RandomResizedCrop(shape, 0.08, True, Colour())
        )

        def speed() -> float:
            stream = BatchStream(examples, 64, 0, usable_cpus())
            if is_cold:
                shutil.rmtree(folder / "cache", ignore_errors=True)
            stream.pool, started = stream.fork_pool(64), time.perf_counter()
            with contextlib.closing(stream.pool):
                sum(1 for _ in itertools.islice(stream, count // 64))
                return count / (time.perf_counter() - started)

        return speed

    with _data(arguments, folder, count) as bucket:
        files = sorted((folder / "data/files/train").glob("*/*"))
        columns = {
            "image": [x.read_bytes() for x in files],
            "label": [x.parent.name for x in files],
        }
        for shard in range(6):
            put_parquet(folder / f"parquet/train-{shard}.parquet", columns, row_group_size=100)
        del columns
        for kind in ("files", "shards", "parquet"):
            local = measure_for(folder / "data" / kind.replace("parquet", "files"))
            other = folder / "parquet" if kind == "parquet" else bucket.url(kind)
            for state in ("cold", "warm"):
                measures = {"local": local, "other": measure_for(other, state == "cold")}
                found = interleaved(measures, arguments.rounds)
                speed, share = (
                    statistics.median(found["other"]),
                    ratio(found["other"], found["local"]),
                )
                print(
                    f"{kind}, {state}: {speed:.0f} images/s; over the local speed: {share}",
                    flush=True,
                )


def resumed_bytes(arguments: argparse.Namespace, folder: Path) -> None:
    """What a new machine fetches to take five more steps of a run."""
    keys = sets("model.depth=8", "model.image_shape=[8,8]", "trainer.batch_size=8")
    keys += sets("trainer.steps_per_epoch=5", "trainer.eval_every_epochs=1000")
    _write_data(arguments.photos, folder / "data", 2000)
    with Server().running() as server:
        os.environ.update(server.environment, LAUNCHER_CACHE=str(folder / "cache"))
        (bucket := Client(server.environment)).copy_in(folder / "data", "data")
        for kind, epochs in itertools.product(("files", "shards"), (2, 20, 200)):
            command = [*LAUNCHER, "run", "resnet", "--data", bucket.url(f"data/{kind}"), *keys]
            usage(*command, "--dir", folder / kind, *sets(f"trainer.max_epochs={epochs}"))
            shutil.rmtree(folder / "cache")
            server.requests.clear()
            usage(*command, "--dir", folder / kind, *sets(f"trainer.max_epochs={epochs + 1}"))
            spans = (
                re.findall(r"\d+", x.environ.get("HTTP_RANGE", "0-0")) for x in server.requests
            )
            size = sum(int(last) - int(first) + 1 for first, last in spans)
            whole = sum(x.stat().st_size for x in (folder / "data" / kind).rglob("*.*"))
            print(
                f"{kind}, from step {5 * epochs}: {size / 1e6:.0f} of {whole / 1e6:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--photos", type=Path, help="for data: JPEG files in class folders")
    run_chosen([checkpoint_stall, signal_to_exit, first_epoch, loader, resumed_bytes], parser)
