"""Paths that the user gives."""

import os
import re
from pathlib import Path
from typing import NewType

from launcher.core.errors import InputError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, because `Path` drops the second
_BUCKET_URL = re.compile(r"(s3|gs|az)://([^/]*)(.*)", re.IGNORECASE | re.DOTALL)

BucketUrl = NewType("BucketUrl", str)  # SCHEME://BUCKET or SCHEME://BUCKET/KEY, with no escapes
Place = Path | BucketUrl  # where a run or a file of weights may be
HubName = NewType("HubName", str)  # hf:OWNER/NAME
WeightsSource = Place | HubName  # all that --load takes


def is_url(place: str | Path) -> bool:
    """Tell whether `place` begins with a scheme, as `s3://bucket` does."""
    return bool(_URL.match(str(place)))


def local_path(place: str | Path, flag: str) -> Path:
    """Give `place` as a path.

    A URL is refused in the name of `flag`, because it would become a folder such as `s3:`.
    """
    if is_url(place):
        cure = "Mount the bucket, or copy the data to" if flag == "--data" else "Give a path on"
        raise InputError(f"{flag} {_shown(place)}: is a URL. {cure} a local disk.")
    return Path(os.path.expanduser(place))  # noqa: PTH111  (Path raises for a file called ~draft.png)


def place_of(given: str | Path, flag: str) -> Place:
    """Give a local path, or the URL of a place in a bucket. Errors name `flag`."""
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
    """Give the place called `name` inside a folder, or under a URL."""
    return place / name if isinstance(place, Path) else BucketUrl(f"{place}/{name}")


def _shown(url: str | Path) -> str:
    """Give a URL without the parts that may hold a secret."""
    return re.sub(r"(?<=/)[^/@]*@|\?.*", "", str(url))
