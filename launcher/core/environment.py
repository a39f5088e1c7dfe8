"""What the process may use, and the variables that TensorFlow reads once, as it is imported."""

import math
import os
import sys
import warnings
from pathlib import Path

from launcher.core.paths import local_path

_BEFORE_TENSORFLOW = {
    "TF_USE_LEGACY_KERAS": "1",  # tensorpack's layers fail under Keras 3
    # Off by default on AMD processors, where it is several times faster too.
    "TF_ENABLE_ONEDNN_OPTS": "1",
}


def prepare() -> None:
    """Set TensorFlow's start-up variables, except those that the user has set."""
    missing = {name: value for name, value in _BEFORE_TENSORFLOW.items() if name not in os.environ}
    if missing and "tensorflow" in sys.modules:
        settings = " ".join(f"{name}={value}" for name, value in missing.items())
        warnings.warn(f"Import launcher before tensorflow, or set {settings}.", stacklevel=3)
    os.environ.update(missing)


def usable_cpus(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the CPUs in the process's affinity mask, up to its container's quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    own = [line[4:] for line in _words(Path("/proc/self/cgroup")) if line.startswith("0::/")]
    group = Path(own[0] if own else ".")
    quotas = [_words(cgroup_root / folder / "cpu.max") for folder in (group, *group.parents)]
    quotas.append(
        _words(cgroup_root / "cpu/cpu.cfs_quota_us") + _words(cgroup_root / "cpu/cpu.cfs_period_us")
    )
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return max(count, 1)


def launcher_command() -> list[str]:
    """Return the command line of another launcher, which imports from where this one does."""
    searches_here = any(Path(folder).absolute() == Path.cwd() for folder in sys.path)
    return [sys.executable, *([] if searches_here else ["-P"]), "-m", "launcher"]


def cache_folder() -> Path:
    """Give the folder for downloads and indexes. Everything in it can be made again."""
    if chosen := os.environ.get("LAUNCHER_CACHE"):
        return local_path(chosen, "LAUNCHER_CACHE")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "launcher"


def state_folder() -> Path:
    """Return the folder for what only this user may write: secrets, and the code they trust."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "launcher"


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
