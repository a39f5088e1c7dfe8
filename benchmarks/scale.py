"""Time and memory as data, images and runs grow."""

import argparse
import io
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import (
    LAUNCHER,
    interleaved,
    linked_photos,
    ratio,
    run_chosen,
    sets,
    usage,
)

_OPEN = """
import sys
from launcher.dataflows.datasets.load import RunData, load_dataset
from launcher.dataflows.examples import LABEL
from launcher.config.schema import DatasetSettings
from launcher.dataflows.datasets.splits import Purpose
dataset = DatasetSettings(path=sys.argv[1], train_val_split=0.04)
data = load_dataset(dataset, LABEL, Purpose.TRAIN, run=RunData(is_fake=True))
assert sum(map(len, data.splits)) == int(sys.argv[2]) and data.train.fingerprint()
"""
_ONE_STEP = sets(
    "trainer.steps_per_epoch=1",
    "trainer.max_epochs=1",
    "dataset.limit_val=2",
    "trainer.num_examples_to_generate=0",
)


def tiny_files(folder: Path, count: int) -> Path:
    """Hard links to a few small images, in classes of 1,280."""
    for number in range(count):
        if number % 1280 == 0:
            (first := folder / f"n{number:08d}/n{number:08d}_0.JPEG").parent.mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(first)
        else:
            os.link(first, f"{first.parent}/{first.parent.name}_{number}.JPEG")
    time.sleep(2.1)  # a folder that has only just changed is not cached
    return folder


def index(_: argparse.Namespace, folder: Path) -> None:
    os.environ["LAUNCHER_CACHE"] = str(folder / "cache")
    for count in (10_000, 100_000, 1_281_167):
        data = tiny_files(folder / str(count), count)
        first, again = (usage(sys.executable, "-c", _OPEN, data, count) for _ in range(2))
        print(
            f"{count:,} files: indexed in {first.seconds:.1f} s and {first.megabytes:.0f} MB, ",
            end="",
        )
        print(f"reopened in {again.seconds:.1f} s and {again.megabytes:.0f} MB")


def record(_: argparse.Namespace, folder: Path) -> None:
    """A run on as many files as ImageNet has, which are named like its own and all differ."""
    os.environ["LAUNCHER_CACHE"] = str(folder / "cache")
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
    rng = np.random.default_rng(0)
    for label, count in enumerate(map(len, np.array_split(range(1_281_167), 1000))):
        (own := folder / f"data/n{label:08d}").mkdir(parents=True)
        for number in rng.choice(100_000, count, replace=False).tolist():
            content = file.getvalue() + rng.bytes(8 + number % 3000)
            (own / f"{own.name}_{number}.JPEG").write_bytes(content)
    time.sleep(2.1)
    command = [*LAUNCHER, "run", "resnet", "--data", folder / "data", "--dir", folder / "run"]
    command += [*_ONE_STEP, *sets("model.depth=8")]
    first, again = usage(*command), usage(*command, *sets("trainer.max_epochs=2"))
    (listed,) = (folder / "run").glob("examples-*.npz")
    print(f"The list has {listed.stat().st_size / 1e6:.1f} MB. ", end="")
    print(f"A run of one step takes {first.seconds:.0f} s, and resumed {again.seconds:.0f} s.")


def checksums(arguments: argparse.Namespace, folder: Path) -> None:
    """The speed of loading with each file checked against the run's list, over that without."""
    from launcher.config.schema import DatasetSettings
    from launcher.dataflows.augmentation import Colour, RandomResizedCrop
    from launcher.dataflows.datasets.load import RunData, load_dataset
    from launcher.dataflows.datasets.splits import Purpose
    from launcher.dataflows.examples import LABEL

    dataset = DatasetSettings(path=linked_photos(arguments.photos, folder, 200), train_val_split=0)
    crop = RandomResizedCrop((224, 224, 3), 0.08, True, Colour())

    def measure(is_checked: bool) -> Callable[[], float]:
        run = RunData(is_fake=not is_checked)
        train = load_dataset(dataset, LABEL, Purpose.TRAIN, run=run).splits[0]

        def speed() -> float:
            rng, started = np.random.default_rng(0), time.perf_counter()
            for index in range(len(train)):
                crop(train, index, rng)
            return len(train) / (time.perf_counter() - started)

        speed()
        return speed

    speeds = interleaved({"checked": measure(True), "plain": measure(False)}, 25)
    print(f"Loading with checksums, over without: {ratio(speeds['checked'], speeds['plain'])}")


def evaluation(arguments: argparse.Namespace, folder: Path) -> None:
    for count in (200, 2000):
        data = linked_photos(arguments.photos, folder / str(count), count)
        found = usage(
            *LAUNCHER,
            "eval",
            "resnet",
            "--load",
            "hf:timm/resnet18.a1_in1k",
            "--data",
            data,
            *sets("trainer.eval_batch_size=16"),
        )
        print(f"Evaluating ResNet-18 on {count:,} images: {found.megabytes:.0f} MB")


def towers(arguments: argparse.Namespace, _: Path) -> None:
    command = [*LAUNCHER, "eval", "resnet", "--load", "hf:timm/resnet50.a1_in1k"]
    for count in (1, 4):
        settings = sets("trainer.eval_batch_size=8", f"trainer.cpu_towers={count}")
        found = usage(*command, "--data", arguments.photos, *settings)
        print(f"Evaluating ResNet-50 at batch 8 on {count} towers: {found.megabytes:.0f} MB")


def recompute(_: argparse.Namespace, folder: Path) -> None:
    resnet = sets(
        "model.depth=50",
        "model.image_shape=[224,224]",
        "trainer.batch_size=32",
        "trainer.steps_per_epoch=1",
        "trainer.max_epochs=1",
    )
    kept, dropped = (
        usage(
            *LAUNCHER, "run", "resnet", "--fake", *resnet, *sets(f"trainer.recompute={on}")
        ).megabytes
        for on in (False, True)
    )
    print(
        f"ResNet-50 at batch 32: {kept:.0f} MB; with recomputation {dropped:.0f} MB, "
        f"{1 - dropped / kept:.0%} less"
    )


def large_image(arguments: argparse.Namespace, folder: Path) -> None:
    """A mosaic of one picture with a period that no tile shares, so a seam would break the mask's
    period.
    """
    picture = np.array(Image.open(arguments.picture).convert("RGB"))[:160, :160]
    Image.fromarray(np.tile(picture, (32, 32, 1))[:5000, :5000]).save(
        folder / "large.png", compress_level=1
    )
    found = usage(*LAUNCHER, "predict", arguments.run, folder / "large.png", "--out", folder)
    inner = np.array(Image.open(folder / "large-mask.png"))[480:4480, 480:4480] > 0
    broken = (inner != np.tile(inner[:160, :160], (25, 25))).sum()
    print(f"5,000 x 5,000 pixels: {found.seconds:.0f} s and {found.megabytes:.0f} MB; ", end="")
    print(
        f"{inner.mean():.0%} foreground, and {broken} of {inner.size:,} inner pixels break the "
        "period"
    )


def slide(arguments: argparse.Namespace, folder: Path) -> None:
    """A slide of 40,000 x 40,000 pixels, 3% of it nuclei; a small one against its whole image."""
    import tifffile
    from scipy import ndimage

    files = sorted(arguments.picture.parent.iterdir())
    nuclei = [np.array(Image.open(file).convert("RGB")) for file in files]

    def tiles(count: int, share: float) -> Iterator[np.ndarray]:
        for number, (y, x) in enumerate(np.ndindex(count, count)):
            is_tissue = np.pi * np.hypot(y / count - 0.5, x / count - 0.5) ** 2 < share
            yield nuclei[number % len(nuclei)] * is_tissue

    for name, side, share in (("small", 3000, 0.6), ("large", 40_000, 0.03)):
        tifffile.imwrite(
            path := folder / f"{name}.tif",
            tiles(-(-side // 256), share),
            shape=(side, side, 3),
            dtype=np.uint8,
            tile=(256, 256),
            compression="jpeg",
        )
        used = usage(*LAUNCHER, "predict", arguments.run, path, "--level=0", "--out", folder)
        count = len((folder / f"{name}-objects.geojson").read_bytes().splitlines()) - 2
        print(f"{side:,} a side: {used.seconds:.0f} s, {used.megabytes:.0f} MB, {count:,} objects")
    usage(*LAUNCHER, "predict", arguments.run, folder / "small.tif", "--out", folder)
    masks = (
        tifffile.imread(folder / "small-mask.tif"),
        np.array(Image.open(folder / "small-mask.png")),
    )
    tiled, whole = (
        {np.array(at).tobytes() for at in ndimage.value_indices(mask, ignore_value=0).values()}
        for mask in masks
    )
    print(
        f"{len(tiled & whole):,} objects are the same to the pixel, and {len(tiled ^ whole)} differ"
    )


def masks(_: argparse.Namespace, folder: Path) -> None:
    """Evaluate 640 x 640 images with 100 true and 100 detected masks each, of 80 classes.

    The long evaluation has a narrow ResNet, to save time. The short one shows the usual one's cost.
    """
    rng, data = np.random.default_rng(0), folder / "data"
    data.mkdir()
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for split, count in (("train", 8), ("val", 5000)):
        images, objects = [], []
        for number in range(count):
            images.append({"id": number, "file_name": f"{split}{number}.jpg"})
            coarse = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
            coarse.resize((640, 640)).save(data / images[-1]["file_name"])
            for label in rng.integers(80, size=100).tolist():
                radii = rng.uniform(5, 80) * rng.uniform(0.7, 1, (24, 1))
                points = rng.uniform(80, 560, 2) + radii * np.c_[np.cos(angles), np.sin(angles)]
                outline = [points.round(2).ravel().tolist()]
                objects.append({"image_id": number, "category_id": label, "segmentation": outline})
        classes = [{"id": label, "name": f"c{label}"} for label in range(80)]
        tree = {"images": images, "annotations": objects, "categories": classes}
        (data / f"{split}.json").write_text(json.dumps(tree))
    del tree, objects
    keys = sets("model.image_shape=[640,640]", "model.min_score=0", "trainer.batch_size=8")
    narrow = sets("model.resnet_width=4", "model.pyramid_channels=8", "model.head_layers=0")
    for name, network, count in (("ResNet-18", [], 40), ("a narrow ResNet", narrow, 5000)):
        run = folder / str(count)
        usage(
            *LAUNCHER, "run", "instances", "--data", data, "--dir", run, *_ONE_STEP, *keys, *network
        )
        used = usage(*LAUNCHER, "eval", run, *sets(f"dataset.limit_val={count}"))
        print(f"{count:,} images with {name}: {used.seconds:.0f} s and {used.megabytes:.0f} MB")


def status(_: argparse.Namespace, folder: Path) -> None:
    usage(
        *LAUNCHER,
        "run",
        "vae",
        "--dir",
        folder / "0",
        *_ONE_STEP,
        *sets("trainer.max_epochs=90", "trainer.eval_every_epochs=30"),
    )
    for number in range(1, 200):
        shutil.copytree(folder / "0", folder / str(number), copy_function=os.link)
    seconds = statistics.median(usage(*LAUNCHER, "status", folder).seconds for _ in range(5))
    print(f"status of 200 runs of 90 epochs: {seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--photos",
        type=Path,
        help="for checksums, evaluation and towers: ImageNet's JPEG files in wnid folders",
    )
    parser.add_argument(
        "--run", type=Path, help="for large_image and slide: a trained segmentation or hovernet run"
    )
    parser.add_argument(
        "--picture", type=Path, help="for large_image and slide: one of the nuclei's images"
    )
    run_chosen(
        [
            index,
            record,
            checksums,
            evaluation,
            towers,
            recompute,
            large_image,
            slide,
            masks,
            status,
        ],
        parser,
    )
