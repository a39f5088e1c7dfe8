"""The versions, the CPUs, the GPUs and the file systems of this machine."""

import dataclasses
import fcntl
import importlib.metadata
import mmap
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import launcher
from launcher.core.environment import cache_folder, usable_cpus
from launcher.core.files import sync
from launcher.distributed import nvidia

_PACKAGES = (
    *("tensorflow", "tf-keras", "tensorpack", "numpy", "pillow", "opencv-python-headless"),
    *("tf2onnx", "onnxruntime"),
)
_ANOTHER_DIR = "Keep runs on another file system, with --dir."


@dataclasses.dataclass(frozen=True)
class Check:
    """What was checked, how it went, what was found and, unless all is well, what to do."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    cure: str = ""

    def lines(self) -> list[str]:
        """Return the check as the terminal shows it."""
        first, *rest = self.detail.splitlines() or [""]
        rest += [f"Cure: {self.cure}"] if self.cure else []
        return [f"{self.status:<8}{self.name}: {first}", *(" " * 8 + line for line in rest)]


def versions() -> dict[str, str | None]:
    """Return the versions of the system and the libraries. None is a package that is missing."""
    found: dict[str, str | None] = {
        "launcher": launcher.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    for name in _PACKAGES:
        found[name] = next((it.version for it in importlib.metadata.distributions(name=name)), None)
    if gpus := nvidia.installed_gpus():
        found |= {"driver": gpus[0].driver, **nvidia.library_versions()}
    return found


def cpus() -> dict[str, Any]:
    """Return the CPU's model, and how many of the machine's CPUs this process may use."""
    model = re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "model": model[1] if model else platform.machine(),
        "usable": usable_cpus(),
        "installed": os.cpu_count(),
        "memory_gb": round(memory / 1e9, 1),
    }


def probe_gpus(gpu_ids: tuple[int, ...] | None) -> dict[str, Any]:
    """Return the GPUs that a run would use, and the warnings about them. This starts CUDA."""
    import tensorflow as tf

    from launcher.config.trainer import TrainerSettings
    from launcher.distributed.devices import choose_gpus, gpu_warnings, missing_gpus_warning

    numbers, _ = choose_gpus(TrainerSettings(num_gpus=0 if gpu_ids == () else None), gpu_ids)
    physical, offered = tf.config.list_physical_devices("GPU"), nvidia.offered_gpus()
    gpus = []
    for number in numbers:
        details = tf.config.experimental.get_device_details(physical[number])
        capability = ".".join(map(str, details.get("compute_capability", ())))
        gpus.append(
            {"number": number, "name": details.get("device_name"), "compute_capability": capability}
        )
    is_short = gpu_ids != () and offered > len(physical)
    return {
        "gpus": gpus,
        "missing": missing_gpus_warning(len(physical), offered) if is_short else "",
        "warnings": gpu_warnings(numbers) if numbers else [],
    }


def file_system(folder: Path) -> dict[str, Any]:
    """Return the type of the file system that holds `folder`, and its free space."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text("latin-1").splitlines()]
    path = folder.resolve()
    kinds = {
        len(place): kind
        for _, place, kind, *_ in mounts
        if path.is_relative_to(place.replace("\\040", " "))
    }
    return {
        "path": str(path),
        "type": kinds[max(kinds)] if kinds else "unknown",
        "free_gb": round(shutil.disk_usage(folder).free / 1e9, 1),
    }


def file_system_checks(scratch: Path) -> Iterator[Check]:
    """Try in the empty folder `scratch` what a run folder needs, and then the cache."""
    yield _tried("syncing", lambda: _sync(scratch), _ANOTHER_DIR)
    yield _tried("renaming a folder", lambda: _rename(scratch), _ANOTHER_DIR)
    cure = f"Mount it with locks (flock on Lustre, no nolock on NFS). Or: {_ANOTHER_DIR}"
    yield _tried("locking", lambda: _lock(scratch), cure)
    cure = f"Runs work, but each save is written twice. {_ANOTHER_DIR}"
    yield _tried("hard links", lambda: os.link(scratch / "file", scratch / "link"), cure, True)
    cure = "Starts are slower, and dataset.cache fails. Set LAUNCHER_CACHE to another folder."
    yield _tried("cache", _map_in_cache, cure, True, f"{cache_folder()} can be written and mapped")


def _tried(
    name: str, act: Callable[[], None], cure: str, is_optional: bool = False, detail: str = "works"
) -> Check:
    try:
        act()
    except OSError as error:
        return Check(name, "warning" if is_optional else "failed", str(error), cure)
    return Check(name, "ok", detail)


def _sync(scratch: Path) -> None:
    (scratch / "file").write_bytes(b"x")
    sync(scratch / "file")
    sync(scratch)


def _rename(scratch: Path) -> None:
    (scratch / "before").mkdir()
    (scratch / "before/file").write_bytes(b"x")
    (scratch / "before").rename(scratch / "after")
    (scratch / "after/file").replace(scratch / "file")


def _lock(scratch: Path) -> None:
    with (scratch / "lock").open("w") as first, (scratch / "lock").open("w") as second:
        fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
    raise OSError("two holders got the same lock")


def _map_in_cache() -> None:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder(), buffering=0) as file:
        file.write(b"x")
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).close()
