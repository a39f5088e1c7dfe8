"""An S3 server on loopback, moto's, that can be slow, fail, or lose its replies."""

import contextlib
import io
import json
import logging
import socket
import threading
import urllib.parse
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

SECRET = "dummy-secret-0123456789"


def environment(port: int) -> dict[str, str]:
    """Give every client a loopback endpoint and dummy credentials, so none looks for real ones."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


class Request(NamedTuple):
    method: str
    key: str  # with the bucket's name in front
    environ: dict[str, Any]


class Fault(NamedTuple):
    """The status to answer with, and whether the request takes effect all the same."""

    status: int = 503
    takes_effect: bool = False
    code: str = "SlowDown"


class Server:
    """Answers in threads of this process, while it is `running`. All servers share their buckets.

    Attributes:
        requests: All that have come.
        interfere: Sees each request first, and may wait, change it, or give a `Fault`.
    """

    def __init__(self, listener: socket.socket | None = None) -> None:
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._lock = create_backend_app("s3"), threading.Lock()
        descriptor = listener.fileno() if listener else None
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True, fd=descriptor)
        self.port = self._server.port
        self.environment = environment(self.port)
        self.requests: list[Request] = []
        self.interfere: Callable[[Request], Fault | None] = lambda _: None

    @contextlib.contextmanager
    def running(self) -> Iterator["Server"]:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield self
        finally:
            self._server.shutdown()

    def _answer(self, environ: dict[str, Any], start_response: Callable) -> list[bytes]:
        from werkzeug.test import run_wsgi_app

        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        key = urllib.parse.unquote(environ["RAW_URI"].partition("?")[0]).lstrip("/")
        request = Request(environ["REQUEST_METHOD"], key, environ)
        self.requests.append(request)
        fault = self.interfere(request)
        if not fault or fault.takes_effect:
            with self._lock:  # moto checks a condition and writes in two steps
                content, status, headers = run_wsgi_app(self._moto, environ, buffered=True)
            if not fault:
                start_response(status, headers.to_wsgi_list())
                return list(content)
        start_response(f"{fault.status} Fault", [("Content-Type", "application/xml")])
        # As S3 does, it quotes the request's credentials.
        quoted = environ.get("HTTP_AUTHORIZATION", "")
        return [f"<Error><Code>{fault.code}</Code><Signed>{quoted}</Signed></Error>".encode()]


class Client:
    """A new bucket, as an ordinary tool sees it. `variables` say where the server is."""

    def __init__(self, variables: dict[str, str]) -> None:
        import boto3

        self._s3 = boto3.session.Session().client(
            "s3",
            endpoint_url=variables["AWS_ENDPOINT_URL"],
            aws_access_key_id=variables["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=variables["AWS_SECRET_ACCESS_KEY"],
            region_name=variables["AWS_REGION"],
        )
        self.name = f"bucket-{uuid.uuid4().hex[:12]}"
        self._s3.create_bucket(Bucket=self.name)

    def url(self, key: str = "run") -> str:
        return f"s3://{self.name}/{key}"

    def objects(self, prefix: str = "") -> list[str]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [found["Key"] for page in pages for found in page.get("Contents", ())]

    def get(self, key: str) -> bytes:
        return self._s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def put(self, key: str, content: bytes) -> None:
        self._s3.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key: str) -> None:
        self._s3.delete_object(Bucket=self.name, Key=key)

    def copy_in(self, folder: Path, prefix: str = "run") -> None:
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def copy_out(self, folder: Path, prefix: str = "run") -> Path:
        for key in self.objects(f"{prefix}/"):
            path = Path(folder, key.removeprefix(f"{prefix}/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.write_bytes(self.get(key))
        return Path(folder)

    def files(self, prefix: str = "run") -> dict[str, list[str]]:
        """Give the keys of each file's parts, by the documented layout and without the launcher."""
        listed = json.loads(self.get(f"{prefix}/launcher-index.json"))["files"] or {}
        return {
            name: [f"{prefix}/{key}-{part}" for part in range(len(digests))] or [f"{prefix}/{key}"]
            for name, (key, _, digests) in listed.items()
        }

    def as_folder(self, folder: Path, prefix: str = "run") -> Path:
        """Write the run's files, as the index names them now."""
        for name, keys in self.files(prefix).items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(b"".join(map(self.get, keys)))
        return Path(folder)
