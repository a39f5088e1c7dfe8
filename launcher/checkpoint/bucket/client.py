"""Requests to an object store, with retries, and with errors that hold no credentials."""

import importlib.util
import itertools
import math
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from launcher.core.console import log
from launcher.core.errors import Failure, InputError
from launcher.core.paths import BucketUrl

Result = TypeVar("Result")
Version = dict[str, str]  # an object's ETag and, where the store has one, its generation

_LEAST_ATTEMPTS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PASSING = {408, 409, 429}  # and all 5xx but 501
_PASSING_CODES = {"RequestTimeout", "OperationAborted"}  # S3 sends these as 400
_VARIABLES = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS).*")


class Outage(Failure):
    """The store has not answered for LAUNCHER_OUTAGE_SECONDS."""


class Conflict(Exception):
    """The condition of a write did not hold, or an earlier attempt at it may have landed."""


def seconds_from(variable: str, default: float) -> float:
    """Give the positive number in an environment variable."""
    text = os.environ.get(variable) or str(default)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) < math.inf:
        raise InputError(f"{variable} is {text!r}. Make it a number of seconds above 0.")
    return float(text)


class Bucket:
    """The objects under `url`. Keys are relative to it.

    Every method raises `InputError` if the store refuses, and `Outage` if it stays away.
    """

    def __init__(self, url: BucketUrl) -> None:
        if not importlib.util.find_spec("obstore"):
            raise InputError(f"{url}: needs obstore. Install it: pip install 'launcher[cloud]'.")
        self.url = url
        self._scheme, _, rest = url.partition("://")
        self._name, _, prefix = rest.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._patience = seconds_from("LAUNCHER_OUTAGE_SECONDS", 60)
        self._has_answered = False
        # A small request that hangs is soon tried again; one with a file's part needs its time.
        self._quick, self._slow = map(self._connect, (self._patience / 6, self._patience))

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        """Give an object, or its bytes from `span[0]` up to `span[1]`. None if it is missing."""
        options = {"range": span} if span else None
        found = self._request(lambda: self._slow.get(self._prefix + key, options=options).bytes())
        return None if found is None else bytes(found)

    def get_with_version(self, key: str) -> tuple[bytes, Version] | None:
        """Give a small object, and the version that `put_if` takes. None if it is missing."""

        def get() -> tuple[bytes, Version]:
            result = self._quick.get(self._prefix + key)
            version = _version(result.meta)
            return bytes(result.bytes()), version

        return self._request(get)

    def put(self, key: str, content: bytes) -> None:
        """Write an object, in one request."""
        self._request(lambda: self._slow.put(self._prefix + key, content, use_multipart=False))

    def put_if(self, key: str, content: bytes, version: Version | None) -> Version:
        """Write an object if it still has `version` or, for None, if it does not exist.

        Raises:
            Conflict: It did not. If a reply was lost, the object may hold `content` all the same.
        """
        mode: Any = version or "create"
        found = self._request(lambda: self._quick.put(self._prefix + key, content, mode=mode))
        if found is None:  # the object is gone
            raise Conflict
        return _version(found)

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Give the size of every object below `folder`, by key."""
        place = (self._prefix + folder).rstrip("/") or None
        return self._relative(
            self._request(lambda: self._slow.list(place, chunk_size=1000).collect())
        )

    def top_level(self) -> tuple[dict[str, int], list[str]]:
        """Give the sizes of the objects directly under the URL, and the names of its folders."""
        place = self._prefix.rstrip("/") or None
        found = self._request(lambda: self._slow.list_with_delimiter(place)) or {}
        folders = [path.removeprefix(self._prefix) for path in found.get("common_prefixes", ())]
        return self._relative(found.get("objects")), folders

    def delete(self, keys: Sequence[str]) -> None:
        """Remove objects, of which some may be gone already."""
        if keys:
            self._request(lambda: self._slow.delete([self._prefix + key for key in keys]))

    def _relative(self, listed: Sequence[Any] | None) -> dict[str, int]:
        sizes = {found["path"]: found["size"] for found in listed or ()}
        # Tools mark a folder with an empty object, and no file of a run is empty.
        return {key.removeprefix(self._prefix): size for key, size in sizes.items() if size}

    def _connect(self, timeout: float) -> Any:
        from obstore.store import from_url

        # Its own retries leave out a write that times out, and cannot be told about lost replies.
        retries: Any = {"max_retries": 0}
        # Plain HTTP is used only where the user's endpoint asks for it.
        options: Any = {"allow_http": True, "timeout": timedelta(seconds=timeout)}
        try:
            root = f"{self._scheme}://{self._name}"
            return from_url(root, client_options=options, retry_config=retries)
        except Exception as error:
            raise InputError(
                f"{self.url}: {_without_secrets(error)}. Check {_VARIABLES[self._scheme]}."
            ) from None

    def _request(self, send: Callable[[], Result]) -> Result | None:
        """Give what `send` gives, or None for a missing object. Retry what may pass."""
        from obstore import exceptions

        # A store that has never answered is more likely a wrong endpoint than an outage.
        patience = self._patience if self._has_answered else self._patience / 4
        deadline = time.monotonic() + patience
        for attempt in itertools.count(1):
            try:
                result = send()
                self._has_answered = True
                return result
            except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
                status, code = _status_and_code(error)
                reason = f"{status} {code}".strip() if status else _without_secrets(error)
                is_local = isinstance(error, ValueError | NotImplementedError)
                is_conflict = isinstance(error, exceptions.PreconditionError) or status == 412
                is_conflict |= isinstance(error, exceptions.AlreadyExistsError)
            # Raised out here, so that the library's error, with its signed URL, is not attached.
            if code in ("NoSuchBucket", "ContainerNotFound"):
                raise InputError(f"{self.url}: there is no bucket {self._name}. Create it first.")
            if is_conflict:
                raise Conflict
            if status in (404, 416):
                self._has_answered = True
                return None
            if is_local or (status and not _may_pass(status, code)):
                raise self._refusal(status, reason)
            if attempt >= _LEAST_ATTEMPTS and time.monotonic() > deadline:
                cure = "" if self._has_answered else f" Check {_VARIABLES[self._scheme]}."
                raise Outage(f"{self.url}: no answer for {patience:g} s ({reason}).{cure}")
            log.debug("%s: %s. Trying again.", self.url, reason)
            pause = min(_FIRST_PAUSE * 2 ** min(attempt, 20), _LONGEST_PAUSE, patience / 4)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        raise AssertionError

    def _refusal(self, status: int | None, reason: str) -> InputError:
        if status == 501 or "not yet implemented" in reason:
            return without_conditional_writes(self.url)
        return InputError(
            f"{self.url}: the store refuses ({reason}). Check {_VARIABLES[self._scheme]}, and the "
            "rights to list, read, write and delete there."
        )


def without_conditional_writes(url: str) -> InputError:
    return InputError(
        f"{url}: the server does not honour conditional writes (If-Match and If-None-Match), which "
        "keep two launches apart. Upgrade it, or use a --dir on a disk."
    )


def _version(meta: Any) -> Version:
    return {name: meta[name] for name in ("e_tag", "version") if meta.get(name)}


def _may_pass(status: int, code: str) -> bool:
    return status in _PASSING or code in _PASSING_CODES or (status >= 500 and status != 501)


def _status_and_code(error: Exception) -> tuple[int | None, str]:
    """Give the HTTP status and the server's name for the error. obstore has them only as text."""
    if "redirect without LOCATION" in str(error):  # S3's answer for a bucket in another region
        return 301, "PermanentRedirect"
    status = re.search(r"non-2xx status code: ([0-9]{3})", str(error))
    code = re.search(r"<Code>([\w.]{1,64})</Code>", str(error))
    return status and int(status[1]), code[1] if code else ""


def _without_secrets(error: Exception) -> str:
    """Give an error's first line without its URLs, which may be signed, or any key's value."""
    text = re.sub(r" ?https?://\S+| in [0-9.]+.?s\b", "", str(error).partition("\n")[0])
    for name, value in os.environ.items():
        if len(value) > 3 and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "...")
    return text[:300]
