"""MLflow's real server on loopback, and a reader of W&B's offline files."""

import contextlib
import json
import os
import select
import signal
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

SECRET = "dummy-tracker-secret-0123456789abcdefghi"
# No client may look for a real service, or report on itself.
ENVIRONMENT = {
    "MLFLOW_TRACKING_URI": "http://127.0.0.1:1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "DO_NOT_TRACK": "true",
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": "http://127.0.0.1:1",
    "WANDB_API_KEY": SECRET,
    "WANDB_ERROR_REPORTING": "false",
}
_BLOCK_BYTES = 1 << 15


class MLflow:
    """The server, behind a relay at `uri` that can fail.

    Attributes:
        fault: None, "down" to drop every connection, or "silent" to never answer.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.fault = folder, None
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._pass_on)
        self._relay.daemon_threads = True
        self.uri = f"http://user:{SECRET}@127.0.0.1:{self._relay.server_address[1]}"

    @contextlib.contextmanager
    def running(self):
        flags = ["--host=127.0.0.1", f"--port={self._port}", "--workers=1"]
        with (self.folder / "server.log").open("wb") as output:
            server = subprocess.Popen(
                [sys.executable, "-m", "mlflow", "server", *flags],
                cwd=self.folder,
                env=os.environ | ENVIRONMENT,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        try:
            while not self._is_up():
                assert server.poll() is None, (self.folder / "server.log").read_text()
                time.sleep(0.1)
            threading.Thread(target=self._relay.serve_forever, args=(0.05,), daemon=True).start()
            yield self
            self._relay.shutdown()
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()

    def runs(self, experiment):
        """Give the runs by name. No two may have the same."""
        found = self._ask("experiments/get-by-name", experiment_name=experiment)["experiment"]
        runs = self._ask("runs/search", {"experiment_ids": [found["experiment_id"]]}).get(
            "runs", []
        )
        by_name = {run["info"]["run_name"]: run for run in runs}
        assert len(by_name) == len(runs)
        return by_name

    def curves(self, run):
        """Give each metric's (step, value) pairs, with any that are there twice."""
        found = {}
        for key in (metric["key"] for metric in run["data"].get("metrics", [])):
            query = {"run_id": run["info"]["run_id"], "metric_key": key, "max_results": 25000}
            points = self._ask("metrics/get-history", **query)["metrics"]
            found[key] = sorted((int(point.get("step", 0)), point["value"]) for point in points)
        return found

    def pictures(self, run):
        paths = self.folder.glob(f"mlartifacts/*/{run['info']['run_id']}/artifacts/images/*")
        return {path.name: path.read_bytes() for path in paths}

    def _ask(self, path, body=None, **query):
        url = f"http://127.0.0.1:{self._port}/api/2.0/mlflow/{path}?{urllib.parse.urlencode(query)}"
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as reply:
            return json.load(reply)

    def _is_up(self):
        with contextlib.suppress(OSError):
            return self._ask("experiments/search", max_results=1)
        return False

    def _pass_on(self, client, *_):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as server,
        ):
            while self.fault != "down":
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if not self.fault:
                        (server if source is client else client).sendall(data)


def wandb_records(path: Path):
    """Yield the records of a .wandb file, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := _BLOCK_BYTES - position % _BLOCK_BYTES) < 7:
            position += left
            continue
        length, kind = struct.unpack_from("<4xHB", content, position)
        record += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(record)
            record = b""


def wandb_values(items):
    return {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}
