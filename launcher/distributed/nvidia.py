"""What NVIDIA's driver and libraries say of this machine. It needs no TensorFlow."""

import contextlib
import ctypes
import importlib.metadata
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import pynvml

_OLDEST_FOR_NEW_CUDNN = (7, 5)  # the compute capability that cuDNN needs from 9.11 on
# From here on, TensorFlow's wheel has most kernels only as PTX, which the driver must compile.
_FIRST_WITHOUT_KERNELS = (9, 0)
_FIRST_BLACKWELL, _RTX_50 = (10, 0), (12, 0)


class GPU(NamedTuple):
    """One GPU as the driver knows it."""

    uuid: str
    name: str
    bus_id: str
    driver: str


def installed_gpus() -> list[GPU]:
    """Return the GPUs that the driver shows, whatever CUDA_VISIBLE_DEVICES says."""
    with contextlib.suppress(pynvml.NVMLError), _driver():
        version = pynvml.nvmlSystemGetDriverVersion()
        return [
            GPU(
                pynvml.nvmlDeviceGetUUID(gpu),
                pynvml.nvmlDeviceGetName(gpu),
                pynvml.nvmlDeviceGetPciInfo(gpu).busId,
                version,
            )
            for gpu in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        ]
    return []


def usage(uuid: str) -> tuple[float, float] | None:
    """Return a GPU's utilisation in percent and its used memory in MiB, if the driver says."""
    with contextlib.suppress(pynvml.NVMLError), _driver():
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        used = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used
        return pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu, used / 2**20
    return None


def visible_devices() -> list[str] | None:
    """Return the entries of CUDA_VISIBLE_DEVICES up to the first invalid one, or None if unset."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return None
    entries = []
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-.+", entry):
            break
        entries.append(entry)
    return entries


def offered_gpus() -> int:
    """Count the GPUs that the driver shows and that CUDA_VISIBLE_DEVICES does not hide."""
    visible = visible_devices()
    if visible == []:
        return 0
    installed = len(installed_gpus())
    return installed if visible is None else min(installed, len(visible))


def identify(descriptions: list[str]) -> tuple[GPU, ...]:
    """Return the GPU for each of TensorFlow's device descriptions.

    CUDA counts the fastest GPU first and the driver counts by slot, so this goes by PCI address.
    The UUID is empty if the driver does not answer.
    """
    installed = {_address(gpu.bus_id): gpu for gpu in installed_gpus()}
    found = []
    for description in descriptions:
        fields = dict(re.findall(r"(name|pci bus id): ([^,]*)", description))
        bus_id = fields.get("pci bus id", "")
        found.append(installed.get(_address(bus_id), GPU("", fields.get("name", ""), bus_id, "")))
    return tuple(found)


def library_versions() -> dict[str, str]:
    """Return the versions of cuDNN and NCCL: those of the cuda extra, or else the system's."""
    versions = {"cudnn": "unknown", "nccl": "unknown"}
    for name in versions:
        try:
            versions[name] = importlib.metadata.version(f"nvidia-{name}-cu12")
        except importlib.metadata.PackageNotFoundError:
            with contextlib.suppress(OSError):
                versions[name] = _system_version(name)
    return versions


def generation_warning(name: str, capability: tuple[int, int], cudnn: str) -> str | None:
    """Say what a GPU of this compute capability will meet under this cuDNN, and the cure."""
    cudnn_version = tuple(map(int, re.findall(r"[0-9]+", cudnn)[:2]))
    if capability < _OLDEST_FOR_NEW_CUDNN and cudnn_version >= (9, 11):
        return (
            f"cuDNN {cudnn} does not support the {name}, so convolutions will fail. Install the "
            "last that does: pip install 'nvidia-cudnn-cu12<9.11'"
        )
    if capability < _FIRST_WITHOUT_KERNELS:
        return None
    doubt = ""
    if capability == _RTX_50:
        doubt = " TensorFlow 2.22 is the first to have a fix for this GPU, so run `doctor` first."
    elif capability >= _FIRST_BLACKWELL:
        doubt = (
            " TensorFlow 2.22 generates too old a PTX version for this GPU. If `doctor` shows an "
            "LLVM or PTX error, build TensorFlow with CUDA 12.9 or later."
        )
    return (
        f"TensorFlow lacks compiled kernels for the {name}, so a first start compiles them, which "
        "can take half an hour. To keep them, set CUDA_CACHE_MAXSIZE=4294967296 and "
        "CUDA_CACHE_PATH to a lasting folder. On several hosts, raise "
        f"trainer.cluster_timeout_seconds for that start.{doubt}"
    )


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _address(bus_id: str) -> str:
    """CUDA writes 0000:3b:00.0 where NVML writes 00000000:3B:00.0."""
    return bus_id.lower()[-len("0000:3b:00.0") :]


def _system_version(name: str) -> str:
    number = ctypes.c_int()
    if name == "cudnn":
        number.value = ctypes.CDLL("libcudnn.so.9").cudnnGetVersion()
    else:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(number))
    return f"{number.value // 10000}.{number.value // 100 % 100}.{number.value % 100}"
