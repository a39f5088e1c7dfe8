"""Finding a cloud's credentials as its own tools do, in a form that refreshes."""

import functools
import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

_AWS_DEFAULT_ENDPOINT = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS).*")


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


def store_options(scheme: str) -> dict[str, Any]:
    """Return the arguments with which obstore finds the user's credentials."""
    if any(re.fullmatch(_CLOUDS[scheme].own_variables, k) for k, v in os.environ.items() if v):
        return {}
    return _logged_in(scheme, frozenset(os.environ.items()))


def forget() -> None:
    """Have the next `store_options` read the user's files again, which a tool may have renewed."""
    _logged_in.cache_clear()


def advice(scheme: str) -> str:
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
