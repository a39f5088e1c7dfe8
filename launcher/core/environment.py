"""The process's environment: its variables, CPUs and folders, and the paths that users give."""

import math
import os
import re
import sys
import warnings
from pathlib import Path
from typing import NewType

from launcher.core.errors import InputError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, because `Path` drops the second
_BUCKET_URL = re.compile(r"(s3|gs|az)://([^/]*)(.*)", re.IGNORECASE | re.DOTALL)

BucketUrl = NewType("BucketUrl", str)  # SCHEME://BUCKET or SCHEME://BUCKET/KEY, with no escapes
Place = Path | BucketUrl  # where a run or a file of weights may be
HubName = NewType("HubName", str)  # hf:OWNER/NAME
WeightsSource = Place | HubName  # all that --load takes

_BEFORE_TENSORFLOW = {
    "TF_USE_LEGACY_KERAS": "1",  # tensorpack's layers fail under Keras 3
    # Off by default on AMD processors, where it is several times faster too.
    "TF_ENABLE_ONEDNN_OPTS": "1",
}


def is_url(place: str | Path) -> bool:
    """Return whether `place` begins with a scheme, as `s3://bucket` does."""
    return bool(_URL.match(str(place)))


def local_path(place: str | Path, flag: str) -> Path:
    """Return `place` as a path.

    A URL is refused in the name of `flag`, because it would become a folder such as `s3:`.
    """
    if is_url(place):
        raise InputError(f"{flag} {_shown(place)}: is a URL. Give a path on a local disk.")
    return Path(os.path.expanduser(place))  # noqa: PTH111  (Path raises for a file called ~draft.png)


def place_of(given: str | Path, flag: str) -> Place:
    """Return a local path, or the URL of a place in a bucket. Errors name `flag`."""
    if not is_url(given):
        return local_path(given, flag)
    if not (match := _BUCKET_URL.fullmatch(str(given))):
        raise InputError(
            f"{flag} {_shown(given)}: is a URL, but begins with none of s3://, gs:// and az://. "
            "Give one of those as text, or a local path."
        )
    scheme, bucket, key = match.groups()
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or re.search(
        r"\?.*(sig|signature)=", key, re.I
    ):
        raise InputError(
            f"{flag}: write the URL as {scheme}://BUCKET/PATH. Credentials and the endpoint come "
            "from the environment."
        )
    parts = [part for part in key.split("/") if part]
    if {".", ".."} & set(parts) or not key.isprintable():
        raise InputError(f"{flag} {given!r}: a URL cannot hold `.`, `..` or control characters.")
    return BucketUrl("/".join([f"{scheme.lower()}://{bucket}", *parts]))


def below(place: Place, name: str) -> Place:
    """Return the place called `name` inside a folder, or under a URL."""
    return place / name if isinstance(place, Path) else BucketUrl(f"{place}/{name}")


def _shown(url: str | Path) -> str:
    """Return a URL without the parts that may hold a secret."""
    return re.sub(r"(?<=/)[^/@]*@|\?.*", "", str(url))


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
    """Return the folder for downloads and indexes. Everything in it can be made again."""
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
