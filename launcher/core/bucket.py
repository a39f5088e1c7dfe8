"""Requests to an object store, with retries, and with errors that hold no credentials.

Credentials are found as the cloud's own tools find them, in a form that refreshes.
"""

import functools
import itertools
import math
import operator
import os
import posixpath
import random
import re
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Self

from launcher.core.console import log
from launcher.core.environment import BucketUrl
from launcher.core.errors import Failure, InputError
from launcher.core.extras import missing_extra, require_extra

_AWS_DEFAULT_ENDPOINT = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS).*")

Version = dict[str, str]  # an object's ETag and, where the store has one, its generation

_LEAST_ATTEMPTS = 3
_LARGEST_SINGLE_UPLOAD = 1 << 24  # of a file
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_MOST_SLOWNESS = 16  # times LAUNCHER_OUTAGE_SECONDS, for one part of a file
# Any other 404 comes from a gateway, and says nothing about the object.
_MISSING_CODES = {"NoSuchKey", "BlobNotFound"}
_PASSING = {404, 408, 409, 429}  # and all 5xx but 501
_LOGIN_SERVICE_IS_AWAY = re.compile(r"(?i)connect|time[d ]*out|transport|\b(429|50[0-9])\b")


class _Cloud(NamedTuple):
    """One kind of URL.

    Attributes:
        own_variables: With one of these set, obstore takes its credentials from the environment.
        login: Otherwise, this returns the store's options.
        advice: What to check if the store refuses.
    """

    own_variables: str
    login: Callable[[], dict[str, Any]]
    advice: str


def login_options(scheme: str) -> dict[str, Any]:
    """Return the arguments with which obstore finds the user's credentials."""
    if any(re.fullmatch(_CLOUDS[scheme].own_variables, k) for k, v in os.environ.items() if v):
        return {}
    return _logged_in(scheme, frozenset(os.environ.items()))


def forget_logins() -> None:
    """Have the next `login_options` read the user's files again, which a tool may have renewed."""
    _logged_in.cache_clear()


def login_advice(scheme: str) -> str:
    """Return a sentence on where the credentials and the endpoint come from."""
    return f"Check {_CLOUDS[scheme].advice}."


def without_secrets(error: Exception) -> str:
    """Return an error's first line without its URLs, which may be signed, or any key's value."""
    text = re.sub(r" ?https?://\S+| in [0-9.]+.?s\b", "", str(error).partition("\n")[0])
    for name, value in os.environ.items():
        if len(value) > 3 and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "...")
    return text[:300]


@functools.cache
def _logged_in(scheme: str, _environment: frozenset) -> dict[str, Any]:
    return _CLOUDS[scheme].login()


def _aws() -> dict[str, Any]:
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    # By default, one lost packet makes a machine's role count as absent.
    os.environ.setdefault("AWS_METADATA_SERVICE_NUM_ATTEMPTS", "3")
    session = boto3.Session(region_name=os.environ.get("AWS_REGION") or None)
    if not session.get_credentials():
        raise LookupError("no credentials were found")
    # boto3 renews credentials ten minutes before they expire, so obstore must ask more often.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=1))
    endpoint = session.client("s3").meta.endpoint_url  # A profile may name another server.
    is_default = _AWS_DEFAULT_ENDPOINT.fullmatch(endpoint)
    return {"credential_provider": provider} | ({} if is_default else {"endpoint": endpoint})


def _google() -> dict[str, Any]:
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    found, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    return {"credential_provider": GoogleCredentialProvider(found)}


def _azure() -> dict[str, Any]:
    from obstore.auth.azure import AzureCredentialProvider

    return {"credential_provider": AzureCredentialProvider()}


_CLOUDS = {
    "s3": _Cloud(
        r"AWS_(ACCESS_KEY_ID|SKIP_SIGNATURE)",
        _aws,
        "AWS_PROFILE and `aws sso login`, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; and "
        "AWS_REGION and AWS_ENDPOINT_URL",
    ),
    "gs": _Cloud(
        r"GOOGLE_(SERVICE_ACCOUNT.*|BEARER_TOKEN|SKIP_SIGNATURE)",
        _google,
        "`gcloud auth application-default login`, or GOOGLE_APPLICATION_CREDENTIALS",
    ),
    "az": _Cloud(
        r"AZURE_(STORAGE_.*(KEY|TOKEN|CLIENT_ID|EMULATOR)|SKIP_SIGNATURE|USE_AZURE_CLI)",
        _azure,
        "AZURE_STORAGE_ACCOUNT_NAME, and `az login` or AZURE_STORAGE_ACCOUNT_KEY",
    ),
}


class Listed(NamedTuple):
    """An object in a listing."""

    size: int
    etag: str


class Outage(Failure):
    """The store has not answered for LAUNCHER_OUTAGE_SECONDS."""


class Refusal(InputError):
    """The store, or the service that logs in to it, does not allow a request."""


class Conflict(Exception):
    """The condition of a write did not hold, or an earlier attempt at it may have landed."""


def seconds_from(variable: str, default: float) -> float:
    """Return the positive number in an environment variable."""
    text = os.environ.get(variable) or str(default)
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) < math.inf:
        raise InputError(f"{variable} is {text!r}. Make it a number of seconds above 0.")
    return float(text)


class Bucket:
    """The objects under `url`. Keys are relative to it.

    Every method raises `InputError` if the store refuses, and `Outage` if it stays away.
    """

    def __init__(self, url: BucketUrl) -> None:
        require_extra("cloud", "obstore", url)
        self.url = url
        self._scheme, _, rest = url.partition("://")
        self._name, _, prefix = rest.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._patience = seconds_from("LAUNCHER_OUTAGE_SECONDS", 60)
        self._answered_at = 0.0
        self._slowness, self._slow_until = 1, 0.0  # the factor of a large request's timeout
        self._stores: dict[float, Any] = {}  # by their timeout

    def get(self, key: str, span: tuple[int, int] | None = None, etag: str = "") -> bytes | None:
        """Return an object, or its bytes from `span[0]` up to `span[1]`. None if it is missing.

        Raises:
            Conflict: The object does not have the `etag` that is given.
        """
        options = {name: given for name, given in (("range", span), ("if_match", etag)) if given}
        return self._request(
            lambda store: bytes(store.get(self._prefix + key, options=options).bytes()),
            may_be_missing=True,
        )

    def get_with_version(self, key: str) -> tuple[bytes, Version] | None:
        """Return a small object, and the version that `put_if` takes. None if it is missing."""

        def get(store: Any) -> tuple[bytes, Version]:
            result = store.get(self._prefix + key)
            version = _version(result.meta)
            return bytes(result.bytes()), version

        return self._request(get, is_small=True, may_be_missing=True)

    def find(self, key: str) -> Listed | None:
        """Return an object's size and ETag, or None if it is missing or empty."""
        return self._request(
            lambda store: _listed(store.get(self._prefix + key, options={"range": (0, 1)}).meta),
            may_be_missing=True,
        )

    def put(self, key: str, content: bytes | Path) -> None:
        """Write an object, and return once the store has shown that it holds it."""
        size = content.stat().st_size if isinstance(content, Path) else len(content)

        def put(store: Any) -> None:
            in_parts = isinstance(content, Path) and size > _LARGEST_SINGLE_UPLOAD
            store.put(self._prefix + key, content, use_multipart=in_parts)
            # The answer to a HEAD request would not name an error.
            stored = store.get(self._prefix + key, options={"range": (0, 1)} if size else None)
            if stored.meta["size"] != size:
                raise OSError("an upload was acknowledged, but not stored whole")

        self._request(put)

    def put_if(self, key: str, content: bytes, version: Version | None) -> Version:
        """Write an object if it still has `version` or, for None, if it does not exist.

        Raises:
            Conflict: It did not. If a reply was lost, the object may hold `content` all the same.
        """
        mode: Any = version or "create"
        found = self._request(
            lambda store: store.put(self._prefix + key, content, mode=mode),
            is_small=True,
            may_be_missing=bool(version),
        )
        if found is None:  # the object is gone
            raise Conflict
        return _version(found)

    def listing(self, folder: str, is_deep: bool) -> tuple[dict[str, Listed], list[str]]:
        """Return the objects below `folder`, or else its own and its folders, relative to it."""
        place = (self._prefix + folder).rstrip("/")
        if is_deep:
            found = self._request(
                lambda store: store.list(place or None, chunk_size=1000).collect()
            )
            folders = []
        else:
            level = self._request(lambda store: store.list_with_delimiter(place or None))
            found, folders = level["objects"], level["common_prefixes"]
        start = len(place) + bool(place)
        objects = {each["path"][start:]: _listed(each) for each in found if each["path"] != place}
        return objects, [path[start:] for path in folders]

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Return the size of every object below `folder`, by key."""
        found = _sizes(self.listing(folder, is_deep=True)[0])
        return {posixpath.join(folder, key): size for key, size in found.items()}

    def top_level(self) -> tuple[dict[str, int], list[str]]:
        """Return the sizes of the objects directly under the URL, and the names of its folders."""
        objects, folders = self.listing("", is_deep=False)
        return _sizes(objects), folders

    def delete(self, keys: Sequence[str]) -> None:
        """Remove objects, of which some may be gone already."""
        paths = [self._prefix + key for key in keys]
        # Except on S3, a list of keys ends at the first that is missing.
        for some in [paths] if self._scheme == "s3" and paths else paths:
            self._request(operator.methodcaller("delete", some), may_be_missing=True)

    def _store(self, timeout: float) -> Any:
        from obstore.store import from_url

        if store := self._stores.get(timeout):
            return store
        # Its own retries leave out a write that times out, and cannot be told about lost replies.
        retries: Any = {"max_retries": 0}
        # Plain HTTP is used only where the user's endpoint asks for it.
        options: Any = {"allow_http": True, "timeout": timedelta(seconds=timeout)}
        root, login = f"{self._scheme}://{self._name}", login_options(self._scheme)
        store = from_url(root, client_options=options, retry_config=retries, **login)
        return self._stores.setdefault(timeout, store)

    def _request(
        self, send: Callable[[Any], Any], is_small: bool = False, may_be_missing: bool = False
    ) -> Any:
        """Return what `send` returns for obstore's store. Retry what may pass.

        Args:
            send: Makes the request.
            is_small: Whether an attempt that hangs should soon be given up.
            may_be_missing: Whether to return None if the store says that it has no such object.
        """
        # A store that has never answered is more likely a wrong endpoint than an outage.
        patience = self._patience if self._answered_at else self._patience / 4
        deadline = time.monotonic() + patience
        for attempt in itertools.count(1):
            started, store = time.monotonic(), None
            slowness = self._slowness if started < self._slow_until else 1
            timeout = self._patience * (1 / 6 if is_small else slowness)
            try:
                result = send(store := self._store(timeout))
                self._answered_at = time.monotonic()
                if self._answered_at - started > self._patience:
                    self._allow(slowness)
                return result
            except ModuleNotFoundError as error:
                raise missing_extra("cloud", str(error.name), self.url) from None
            except Exception as error:  # Each cloud's login library has its own kinds.
                fault = _Fault.of(error, was_sent=store is not None)
            # Raised out here, so that the library's error, with its signed URL, is not attached.
            if fault.is_conflict:
                raise Conflict
            if may_be_missing and fault.is_missing:
                self._answered_at = time.monotonic()
                return None
            self._raise_if_final(fault)
            if fault.needs_login:
                forget_logins()
                self._stores.clear()
            is_slow_link = False
            if not is_small and time.monotonic() - started >= timeout and slowness < _MOST_SLOWNESS:
                self._allow(2 * slowness)
                is_slow_link = self._answered_at > started
            if attempt >= _LEAST_ATTEMPTS and time.monotonic() > deadline and not is_slow_link:
                is_unknown = fault.needs_login or not self._answered_at
                cure = f" {login_advice(self._scheme)}" if is_unknown else ""
                lack = "valid login" if fault.needs_login else "answer"
                raise Outage(f"{self.url}: no {lack} for {patience:g} s ({fault.reason}).{cure}")
            log.debug("%s: %s. Trying again.", self.url, fault.reason)
            pause = min(_FIRST_PAUSE * 2 ** min(attempt, 20), _LONGEST_PAUSE, patience / 4)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        raise AssertionError

    def _allow(self, slowness: int) -> None:
        """Give large requests a longer timeout, until none has needed it for a while."""
        self._slowness = slowness
        self._slow_until = time.monotonic() + 2 * _MOST_SLOWNESS * self._patience

    def _raise_if_final(self, fault: "_Fault") -> None:
        advice = login_advice(self._scheme)
        if fault.code in ("NoSuchBucket", "ContainerNotFound"):
            raise Refusal(f"{self.url}: there is no bucket {self._name}. Create it first.")
        if fault.reason.startswith("Encountered object with invalid path"):
            key = re.search(r'Path (".*?") ?[:c]', fault.reason)
            raise InputError(
                f"{self.url}: the key {ascii(key[1])[1:-1] if key else 'of an object'} has `.`, "
                "`..`, `//` or a control character, so it is no file's path. Rename or delete it."
            )
        if fault.status == 501 or "not yet implemented" in fault.reason:
            raise without_conditional_writes(self.url)
        if fault.needs_login:
            # A login that has worked may yet be renewed.
            if not (self._answered_at or _LOGIN_SERVICE_IS_AWAY.search(fault.reason)):
                raise Refusal(f"{self.url}: cannot log in ({fault.reason}). {advice}")
        elif not fault.may_pass:
            raise Refusal(
                f"{self.url}: the store refuses ({fault.reason}). {advice} A run needs the rights "
                "to list, read, write and delete there; data, to list and read."
            )


class _Fault(NamedTuple):
    """What a failed request means. obstore has the HTTP status and the code only as text."""

    status: int
    code: str
    reason: str
    needs_login: bool
    is_ours: bool  # obstore refused the request itself

    @classmethod
    def of(cls, error: Exception, was_sent: bool) -> Self:
        from obstore.exceptions import UnauthenticatedError

        text = str(error)
        status = int(found[1]) if (found := re.search(r"status code: ([0-9]{3})", text)) else 0
        code = found[1] if (found := re.search(r"<Code>([\w.]{1,64})</Code>", text)) else ""
        if re.search(r"Bulk delete request failed.*\(code: 404\)", text):  # Azure's, for one key
            status, code = 404, "BlobNotFound"
        if "redirect without LOCATION" in text:  # S3's answer for a bucket in another region
            status, code = 301, "PermanentRedirect"
        reason = f"{status} {code}".strip() if status else without_secrets(error)
        reason = reason.rpartition("credential provider: ")[2]
        needs_login = isinstance(error, UnauthenticatedError) or code == "ExpiredToken"
        is_ours = isinstance(error, ValueError | TypeError | NotImplementedError)
        return cls(status, code, reason, needs_login or not was_sent, is_ours)

    @property
    def is_conflict(self) -> bool:
        return self.status in (304, 412) or self.code == "BlobAlreadyExists"

    @property
    def is_missing(self) -> bool:
        return self.code in _MISSING_CODES or self.status == 416

    @property
    def may_pass(self) -> bool:
        if not self.status:
            return not self.is_ours
        return self.status in _PASSING or self.status >= 500 or self.code == "RequestTimeout"


def without_conditional_writes(url: str) -> InputError:
    return InputError(
        f"{url}: the server does not honour conditional writes (If-Match and If-None-Match), which "
        "keep two launches apart. Upgrade it, or use a --dir on a disk."
    )


def _sizes(objects: dict[str, Listed]) -> dict[str, int]:
    # Tools mark a folder with an empty object, and no file of a run is empty.
    return {key: size for key, (size, _) in objects.items() if size}


def _listed(meta: Any) -> Listed:
    return Listed(meta["size"], meta["e_tag"] or "")


def _version(meta: Any) -> Version:
    return {name: meta[name] for name in ("e_tag", "version") if meta.get(name)}
