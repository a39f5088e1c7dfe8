"""The `cifar10` format: the binary version of CIFAR-10, as an archive or unpacked."""

import tarfile
import zlib
from pathlib import Path

import numpy as np

from launcher.core.errors import InputError
from launcher.dataflows.datasets import walk
from launcher.dataflows.datasets.format import DatasetFormat, Location
from launcher.dataflows.datasets.label_formats.arrays import from_arrays
from launcher.dataflows.datasets.splits import DatasetSplits
from launcher.dataflows.examples import LABEL

_CLASSES = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_RECORD_BYTES = 1 + 3 * 32 * 32
_OTHER_FORMATS = (".npz", ".csv", ".tsv", ".txt")


def detect(location: Location) -> bool:
    """Return whether the location is, or holds, CIFAR-10's archive or its unpacked files."""
    return _find(location) is not None


def open_splits(location: Location) -> DatasetSplits:
    """Read the location's CIFAR-10 files into memory."""
    path = _find(location) or location.path
    location.ledger.use(path)
    return open_cifar10(path)


def open_cifar10(path: Path) -> DatasetSplits:
    """Read the archive, without unpacking it, or the folder of batch files."""
    try:
        files = _read_files(path)
        batches = [
            np.frombuffer(files[name], np.uint8).reshape(-1, _RECORD_BYTES) for name in _FILES
        ]
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zlib.error) as error:
        raise InputError(
            f"{path}: is not the whole binary version of CIFAR-10 ({error}). Download it again."
        ) from error
    train, test = (
        (records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0])
        for records in (np.concatenate(batches[:5]), batches[5])
    )
    data = from_arrays("CIFAR-10 binary files", str(path), {"train": train, "test": test})
    return data.relabelled(_CLASSES)


def _find(location: Location) -> Path | None:
    path, name = location.path, location.path.name.lower()
    if not path.is_dir():
        is_archive = name.startswith("cifar-10-binary") and not name.endswith(_OTHER_FORMATS)
        return path if is_archive else None
    for folder in (path, path / "cifar-10-batches-bin"):
        if (folder / "test_batch.bin").is_file():
            return folder
    return walk.named(location.files, ("cifar-10-binary.tar.gz",))


def _read_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in _FILES}
    files = {}
    with path.open("rb") as packed, tarfile.open(fileobj=packed) as archive:
        for member in archive:
            name = Path(member.name).name
            if name in _FILES and (file := archive.extractfile(member)):
                files[name] = file.read(10_001 * _RECORD_BYTES)
    return files


FORMAT = DatasetFormat(
    name="cifar10",
    target=LABEL,
    expects="cifar-10-binary.tar.gz, or the folder with its .bin files",
    detect=detect,
    open=open_splits,
    clues="cifar|^(data|test)_batch",
)
