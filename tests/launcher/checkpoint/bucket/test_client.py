"""Single requests, against stores and gateways that answer as real ones do."""

import http.server
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import launcher
from launcher.core.bucket import Bucket, Conflict
from tests.harness.buckets import Fault

REQUESTS = {
    "get": (lambda client: client.get("old"), b"old"),
    "get a version": (lambda client: client.get_with_version("old")[0], b"old"),
    "put": (lambda client: client.put("new", b"new") or client.get("new"), b"new"),
    "create": (lambda client: bool(client.put_if("new", b"new", None)), True),
    "list": (lambda client: client.sizes(), {"old": 3}),
    "top level": (lambda client: client.top_level(), ({"old": 3}, [])),
    "delete": (lambda client: client.delete(["old"]) or client.sizes(), {}),
}


def first(count, fault):
    numbers = itertools.count()
    return lambda _: fault if next(numbers) < count else None


@pytest.mark.parametrize("request_name", REQUESTS)
@pytest.mark.parametrize(
    "fault", [Fault(404, code=""), Fault(409, code="OperationAborted")], ids=str
)
def test_a_gateways_404_and_a_409_are_retried_and_never_taken_for_an_answer(
    fault, request_name, bucket, s3, monkeypatch
):
    send, expected = REQUESTS[request_name]
    bucket.put("run/old", b"old")
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "0.6")
    s3.interfere = lambda _: fault
    with pytest.raises(launcher.Failure, match=f"no answer.*{fault.status}"):
        send(Bucket(bucket.url()))
    s3.interfere = first(2, fault)
    assert send(Bucket(bucket.url())) == expected


def test_only_the_stores_own_word_makes_an_object_missing(bucket, s3):
    client = Bucket(bucket.url())
    assert client.get("none") is None
    with pytest.raises(Conflict):
        client.put_if("none", b"a", {"e_tag": '"0"'})
    s3.interfere = first(1, Fault(404, code="NoSuchKey"))
    client.put("empty", b"")
    assert bucket.get("run/empty") == b""


def test_an_upload_that_was_stored_in_part_is_sent_again(bucket, s3):
    def lose_the_end(request):
        s3.interfere = lambda _: None
        request.environ["CONTENT_LENGTH"] = "2"

    s3.interfere = lose_the_end
    Bucket(bucket.url()).put("new", b"whole")
    assert bucket.get("run/new") == b"whole"


def test_parts_land_over_a_link_that_is_far_too_slow_for_the_timeout(bucket, s3, monkeypatch):
    monkeypatch.setenv("LAUNCHER_OUTAGE_SECONDS", "0.3")
    client, is_done = Bucket(bucket.url()), threading.Event()
    s3.interfere = lambda request: time.sleep(1.5) if request.method == "PUT" else None

    def beat():
        while not is_done.wait(0.05):
            client.get("index")

    with ThreadPoolExecutor(1) as thread:
        thread.submit(beat)
        try:
            client.put("first", b"1")
            s3.requests.clear()
            client.put("second", b"2")
        finally:
            is_done.set()
    assert [request.method for request in s3.requests].count("PUT") == 1


def test_a_deletion_on_gcs_goes_on_past_keys_that_are_gone(bucket, s3, monkeypatch):
    for name, value in {
        "BASE_URL": s3.environment["AWS_ENDPOINT_URL"],
        "BEARER_TOKEN": "dummy",
    }.items():
        monkeypatch.setenv(f"GOOGLE_{name}", value)
    left, keys = {f"run/{number}" for number in range(1, 40, 2)}, map(str, range(40))

    def delete_as_gcs_does(request):
        if (key := request.key.partition("/")[2]) not in left:
            return Fault(404, code="NoSuchKey")
        left.remove(key)
        return Fault(200)

    s3.interfere = delete_as_gcs_does
    Bucket(f"gs://{bucket.name}/run").delete(list(keys))
    assert left == set()


def test_a_deletion_on_azure_goes_on_past_keys_that_are_gone(monkeypatch):
    batches = []

    class Azure(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            batches.append(self.rfile.read(int(self.headers["Content-Length"])))
            lines = ["--batch", "Content-Type: application/http", "Content-ID: 0", ""]
            lines += [
                "HTTP/1.1 404 The specified blob does not exist.",
                "x-ms-error-code: BlobNotFound",
            ]
            reply = "\r\n".join([*lines, "", "--batch--", ""]).encode()
            self.send_response_only(202)
            self.send_header("Content-Type", "multipart/mixed; boundary=batch")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    with http.server.HTTPServer(("127.0.0.1", 0), Azure) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "ACCOUNT_NAME": "dummy",
            "ACCOUNT_KEY": "ZHVtbXk=",
        }.items():
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
        Bucket("az://bucket/run").delete(["first", "second"])
        server.shutdown()
    assert [b"second" in batch for batch in batches] == [False, True]
