"""The secret by which a run's hosts know each other, and the TLS identity that follows from it."""

import contextlib
import datetime
import hashlib
import os
import secrets
import ssl
import tempfile
from pathlib import Path
from typing import NamedTuple

from launcher.core.environment import state_folder
from launcher.core.errors import InputError

VARIABLE = "LAUNCHER_CLUSTER_SECRET"
MAKE_ONE = "import secrets; print(secrets.token_hex(32))"
CURE = (
    f"Make a secret with this line, and set {VARIABLE} to it on every host:\n"
    f"  python3 -c '{MAKE_ONE}'"
)

_SHORTEST = 32  # Anyone can fetch the public key, and try guesses against it.


class Identity(NamedTuple):
    """TLS settings that show one certificate, and accept no other."""

    server: ssl.SSLContext
    client: ssl.SSLContext


def cluster_secret() -> bytes:
    """Return the secret in the environment, or else the one in the user's home folder."""
    source, secret = VARIABLE, os.fsencode(os.environ.get(VARIABLE, ""))
    if not secret:
        source = str(path := state_folder() / "cluster-secret")
        try:
            secret = _read_or_create(path)
        except OSError as error:
            raise InputError(f"{path} cannot be used ({error.strerror}). {CURE}") from error
    if len(secret := secret.strip()) < _SHORTEST:
        raise InputError(f"{source} has fewer than {_SHORTEST} characters. {CURE}")
    return secret


def identity(secret: bytes) -> Identity:
    """Derive a self-signed certificate and its key, which are equal on all hosts."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    seed = hashlib.scrypt(secret, salt=b"launcher cluster", n=2**14, r=8, p=1, dklen=32)
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name.from_rfc4514_string("CN=launcher")
    always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, None)
    pem = serialization.Encoding.PEM
    public = certificate.public_bytes(pem)
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    found = Identity(*map(ssl.SSLContext, (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)))
    # `ssl` reads keys from files only. This one is in memory.
    with os.fdopen(os.memfd_create("identity"), "wb", buffering=0) as file:
        file.write(private + public)
        for context in found:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=public.decode())
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return found


def _read_or_create(path: Path) -> bytes:
    """Of hosts that share the home folder and start at once, the first to link its file wins."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise InputError(f"{path} is open to other users. Delete it, and a new one will be made.")
    return path.read_bytes()
