"""The built-in data sets, which `dataset.name` chooses."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np

from launcher.core.arrays import Array
from launcher.core.console import log
from launcher.core.environment import cache_folder
from launcher.core.errors import InputError, listing, suggestion
from launcher.dataflows.datasets.label_formats.cifar10 import open_cifar10
from launcher.dataflows.datasets.label_formats.idx import open_idx
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.sources.conversions import objects_of
from launcher.dataflows.datasets.sources.mask_sources import SyntheticShapes
from launcher.dataflows.datasets.splits import ArraySource, DatasetSplits, Subset
from launcher.dataflows.examples import Boxes
from launcher.dataflows.formats.images import decode
from launcher.dataflows.instance_masks import Window
from launcher.dataflows.keypoints import VISIBLE, Skeleton

_PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)
_PATCH, _TILE, _STRIDE = 32, 64, 8

_DIRECTIONS = ("top", "right", "bottom", "left")
_CORNERS = Skeleton(_DIRECTIONS, tuple(zip(_DIRECTIONS, _DIRECTIONS[1:] + _DIRECTIONS[:1])))

_IDX_FILES = tuple(
    f"{split}-{kind}-ubyte.gz"
    for split in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
)
_MNIST_SUMS = (
    "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "md5:9fb629c4189551a2d022fa330f9573f3",
    "md5:ec29112dd5afa0611ce80d1b7f02629c",
)
_FASHION_SUMS = (
    "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "md5:25c81989df183df01b3e8a0aad5dffbe",
    "md5:bef4ecab320f06d8554ea6380940ec79",
    "md5:bb300cfdad3c16e7a12a480ee83cd310",
)
_FASHION_CLASSES = (
    "top",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
)
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def open_builtin(name: str) -> DatasetSplits:
    """Return the built-in images with this name, downloading them if need be."""
    if name.lower() not in BUILTIN:
        raise InputError(
            f"dataset.name: there is no data set {name}. {suggestion(name, BUILTIN)} For files, "
            "use --data."
        )
    return dataclasses.replace(BUILTIN[name.lower()](), layout=name.lower())


def synthetic_shapes() -> DatasetSplits:
    """Return `synthetic`, the built-in data set with masks."""
    train, val = (
        Subset.whole(SyntheticShapes("train", 512), None),
        Subset.whole(SyntheticShapes("val", 32), None),
    )
    return DatasetSplits("synthetic shapes", train, val, SyntheticShapes.CLASSES)


def synthetic_objects(target: Boxes) -> DatasetSplits:
    """Return `synthetic` with each shape's box, and its mask or its corners if they are wanted."""

    def with_objects(split: Subset) -> Subset:
        shapes, size = split.image_source, (SyntheticShapes.SIDE, SyntheticShapes.SIDE)
        assert isinstance(shapes, SyntheticShapes)
        each = [objects_of(*shapes.annotation(row)[:2]) for row in range(len(shapes))]
        source = BoxSource.of(shapes, [size] * len(each), each)
        objects = source.everything
        assert objects.masks is not None
        if target.has_keypoints:
            corners = np.array([_corners(*mask.pixels(size)) for mask in objects.masks])
            objects = objects._replace(keypoints=corners, stated_areas=np.zeros(len(corners)))
            source.skeleton = _CORNERS
        source.everything = objects if target.has_masks else objects._replace(masks=None)
        return Subset.whole(source, None)

    data = synthetic_shapes()
    return dataclasses.replace(data.map(with_objects), class_names=data.class_names[1:])


def _corners(window: Window, inside: Array) -> Array:
    """Return the points of a mask that lie furthest up, right, down and left."""
    y, x = np.nonzero(inside)
    points = np.column_stack([x + window[1].start + 0.5, y + window[0].start + 0.5])
    ends = (y == y.min(), x == x.max(), y == y.max(), x == x.min())
    return np.array([[*points[end].mean(axis=0), VISIBLE] for end in ends])


def download(name: str, address: str, checksums: dict[str, str]) -> list[Path]:
    """Return the files in the cache, downloading those that are missing or fail their checksum."""
    import pooch

    pooch.get_logger().disabled = True
    folder = cache_folder() / name
    try:
        for file, checksum in checksums.items():
            if not (folder / file).exists():
                log.info("Downloading %s%s", address, file)
            pooch.retrieve(
                address + file, checksum, file, folder, downloader=pooch.HTTPDownloader(timeout=30)
            )
    except (OSError, ValueError) as error:
        cause = "a checksum is wrong" if isinstance(error, ValueError) else type(error).__name__
        raise InputError(
            f"dataset.name: {name} could not be downloaded ({cause}). Put these files into "
            f"{folder}, or give their folder with "
            f"--data:{listing([address + file for file in checksums])}"
        ) from error
    return [folder / file for file in checksums]


@functools.cache
def _photos() -> DatasetSplits:
    """Cut scikit-image's photographs into patches.

    Each patch lies inside one tile, and a tile serves only one split.
    """
    package = importlib.util.find_spec("skimage")
    assert package and package.origin
    found: dict[bool, list] = {False: [], True: []}
    for label, file in enumerate(_PHOTOGRAPHS):
        photo = decode((Path(package.origin).parent / "data" / file).read_bytes(), file)[:512, :640]
        for row, column in np.ndindex(photo.shape[0] // _TILE, photo.shape[1] // _TILE):
            held_out = (row + 2 * column) % 5 == 0
            starts = range(0, _TILE - _PATCH + 1, _STRIDE * 2 if held_out else _STRIDE)
            for top, left in (
                (row * _TILE + y, column * _TILE + x) for y in starts for x in starts
            ):
                patch = photo[top : top + _PATCH, left : left + _PATCH]
                found[held_out].append((patch, label, f"{Path(file).stem}/{top}-{left}"))
    train, val = (
        Subset.whole(ArraySource(np.stack(patches), names), np.array(labels))
        for patches, labels, names in (zip(*found[held_out]) for held_out in (False, True))
    )
    return DatasetSplits("photos", train, val, tuple(Path(file).stem for file in _PHOTOGRAPHS))


def _mnist() -> DatasetSplits:
    files = download(
        "mnist",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        dict(zip(_IDX_FILES, _MNIST_SUMS)),
    )
    return open_idx(files[::2])


def _fashion_mnist() -> DatasetSplits:
    files = [DEBIAN_FASHION_MNIST / file for file in _IDX_FILES]
    if not all(file.is_file() for file in files):
        address = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
        files = download("fashion-mnist", address, dict(zip(_IDX_FILES, _FASHION_SUMS)))
    return open_idx(files[::2]).relabelled(_FASHION_CLASSES)


def _cifar10() -> DatasetSplits:
    checksums = {
        "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
    }
    return open_cifar10(download("cifar10", "https://www.cs.toronto.edu/~kriz/", checksums)[0])


BUILTIN: dict[str, Callable[[], DatasetSplits]] = {
    "photos": _photos,
    "fashion-mnist": _fashion_mnist,
    "mnist": _mnist,
    "cifar10": _cifar10,
}
