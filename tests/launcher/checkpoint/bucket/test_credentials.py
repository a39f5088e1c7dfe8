"""Credentials from the files of each cloud's tools. Each client has only loopback."""

import datetime
import hashlib
import http.server
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.harness.loopback import listener_in

READ_TWICE = """
import sys, time
from launcher.core.bucket import Bucket
client = Bucket(sys.argv[1])
assert client.get("key") == b"x"
time.sleep(1.1)  # obstore asks for credentials at most so often
assert client.get("key") == b"x"
"""


class Cloud(http.server.BaseHTTPRequestHandler):
    """Issues numbered tokens that are about to expire, and holds an object of one byte."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, content, token = 200, "x", self.headers.get("Authorization", "")
        if self.path.startswith("/federation/credentials"):
            assert self.headers["x-amz-sso_bearer_token"] == "dummy-login"
            keys = {"accessKeyId": f"token{next(self.server.numbers)}", "secretAccessKey": "dummy"}
            keys |= {"sessionToken": "dummy", "expiration": int(time.time() + 120) * 1000}
            content = json.dumps({"roleCredentials": keys})
        elif self.path == "/token":
            issued = f"token{next(self.server.numbers)}"
            content = json.dumps({"access_token": issued, "expires_in": 60})
        elif self.path == "/role":
            status = 503
        elif self.server.is_expired(token):
            self.server.on_expiry()
            status, content = 400, "<Error><Code>ExpiredToken</Code></Error>"
        else:
            self.server.seen.append(token)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", '"0"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("x-goog-generation", "1")
        self.end_headers()
        self.wfile.write(content.encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud(enter, tmp_path):
    """`cloud.read(url, **env)` returns the credentials with which two requests came."""
    with listener_in(enter) as listener:
        server = http.server.HTTPServer(("", 0), Cloud, bind_and_activate=False)
        server.socket.close()
        server.socket, server.seen, server.numbers = listener, [], itertools.count(1)
        server.is_expired = lambda _: False
        server.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        usual = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin"}
        usual |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        usual |= {"AZURE_TOKEN_CREDENTIALS": "AzureCliCredential", "LAUNCHER_OUTAGE_SECONDS": "6"}

        def read(url, **env):
            command = [sys.executable, "-c", READ_TWICE, url]
            done = subprocess.run(
                command, env=usual | env, preexec_fn=enter, capture_output=True, text=True
            )
            if done.returncode:
                raise RuntimeError(done.stderr)
            return server.seen

        server.read = read
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def assert_renewed(seen):
    first, second = (int(re.search(r"token([0-9]+)", header)[1]) for header in seen)
    assert first < second


def sso_profile(cloud, hours_left):
    start = f"{cloud.url}/start"
    write(
        ".aws/config",
        f"[profile work]\nregion = eu-north-1\nendpoint_url = {cloud.url}\nsso_region = us-east-1\n"
        f"sso_start_url = {start}\nsso_account_id = 1\nsso_role_name = trainer\n",
    )
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours_left)
    login = {"accessToken": "dummy-login", "expiresAt": end.isoformat()}
    write(f".aws/sso/cache/{hashlib.sha1(start.encode()).hexdigest()}.json", json.dumps(login))


@pytest.mark.slow
def test_an_sso_profile_gives_the_keys_the_region_and_the_endpoint_and_is_renewed(cloud):
    sso_profile(cloud, 1)
    seen = cloud.read("s3://bucket/run", AWS_PROFILE="work", AWS_ENDPOINT_URL_SSO=cloud.url)
    assert_renewed(seen)
    assert "/eu-north-1/s3/" in seen[0]


@pytest.mark.slow
def test_keys_that_a_tool_has_renewed_in_their_file_are_read_again(cloud):
    def keys(name):
        write(".aws/credentials", f"[default]\naws_access_key_id={name}\naws_secret_access_key=x\n")

    keys("token1")
    cloud.is_expired = lambda header: cloud.seen and "token1" in header
    cloud.on_expiry = lambda: keys("token2")
    assert_renewed(cloud.read("s3://bucket/run", AWS_ENDPOINT_URL=cloud.url))


@pytest.mark.slow
def test_googles_application_default_credentials_are_renewed(cloud):
    login = {"type": "external_account_authorized_user", "token_url": f"{cloud.url}/token"}
    login |= dict.fromkeys(("refresh_token", "client_id", "client_secret"), "dummy")
    write(".config/gcloud/application_default_credentials.json", json.dumps(login))
    assert_renewed(cloud.read("gs://bucket/run", GOOGLE_BASE_URL=cloud.url))


def azure_variables(cloud):
    return {"AZURE_STORAGE_ACCOUNT_NAME": "dummy", "AZURE_STORAGE_ENDPOINT": cloud.url}


@pytest.mark.slow
def test_azures_login_is_renewed(cloud):
    answer = r"{\"accessToken\": \"token$(date +%s%N)\", \"expires_on\": $(($(date +%s) + 60))}"
    write("az", f'#!/bin/sh\necho "{answer}"\n')
    Path("az").chmod(0o755)
    assert_renewed(cloud.read("az://bucket/run", **azure_variables(cloud)))


@pytest.mark.parametrize(
    ("url", "profile", "cure"),
    [
        ("s3://bucket/run", {}, "no credentials were found.*aws sso login"),
        ("s3://bucket/run", {"AWS_PROFILE": "work"}, "expired.*aws sso login"),
        ("s3://bucket/run", {"AWS_PROFILE": "wrok"}, "wrok.*AWS_PROFILE"),
        ("gs://bucket/run", {}, "gcloud auth application-default login"),
        ("az://bucket/run", {}, "az login"),
    ],
)
def test_a_missing_or_expired_login_is_refused_with_its_cure(url, profile, cure, cloud):
    sso_profile(cloud, -1)
    env = dict.fromkeys(("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL"), cloud.url)
    with pytest.raises(RuntimeError, match=f"Refusal.*cannot log in.*{cure}"):
        cloud.read(url, **env, **azure_variables(cloud), **profile)


@pytest.mark.slow
def test_a_login_service_that_is_away_is_an_outage_and_no_bad_input(cloud):
    env = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{cloud.url}/role", "AWS_ENDPOINT_URL": cloud.url}
    with pytest.raises(RuntimeError, match="Outage.*no valid login.*503"):
        cloud.read("s3://bucket/run", **env)
