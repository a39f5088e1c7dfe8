"""The `hovernet-patches` format: one .npy file holds an image, its instances and their types."""

from collections.abc import Iterator

from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.sources.file_index import index_files
from launcher.dataflows.datasets.sources.mask_sources import Patches
from launcher.dataflows.datasets.splits import DatasetSplits, Subset
from launcher.dataflows.examples import MASK


def detect(location: Location) -> bool:
    """Return whether the location is one split, with a .npy file at any depth."""
    return not location.mask_split_folders and any(_patch_names(location))


def open_splits(location: Location) -> DatasetSplits:
    """Index the location's .npy files."""
    patches = Patches(index_files(location.path, _patch_names(location)))
    return DatasetSplits(".npy patches", Subset.whole(patches, None), None)


def _patch_names(location: Location) -> Iterator[str]:
    files = walk.images_below(location.path, also=".npy")
    return (name for name, _ in files if name.lower().endswith(".npy"))


FORMAT = DatasetFormat(
    name="hovernet-patches",
    target=MASK,
    expects="HoVer-Net's .npy patches",
    detect=detect,
    open=open_splits,
    clues=r"\.npy$",
)
