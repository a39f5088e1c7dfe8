import http.server
import json
import threading

import pytest

from tests.support import contents, toy


@pytest.fixture
def receiver(monkeypatch):
    """A real server on loopback that gives the answers in `statuses` in turn, then the last one;
    None never answers.
    """
    messages, statuses, release = [], [200], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.headers["Content-Type"] == "application/json"
            messages.append(
                json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            )
            if not (status := statuses.pop(0) if len(statuses) > 1 else statuses[0]):
                release.wait()
                return
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setenv("LAUNCHER_WEBHOOK_URL", f"http://127.0.0.1:{server.server_port}/SECRET")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield messages, statuses
    release.set()
    server.shutdown()
    server.server_close()


def test_preemption_statistics_finish_and_failure_are_sent(receiver, cli, stop_after):
    command = toy(
        "Linear",
        "trainer.notifications={every_epochs: 2, stats: learning_rate}",
        "model.bad_step=10",
        dir="<!here>",
    )
    stop_after(2)
    cli(*command, status=143)
    cli(*command)
    cli(*command, "--set", "trainer.max_epochs=3", status=1)
    starts = [
        "preempted at step 2",
        "epoch 2: learning_rate 0.05",
        "finished after 2 epochs",
        "failed at step 9",
    ]
    cli(*command, "--data", "not-mounted", "--set", "trainer.seed=1", status=2)
    starts.append("failed: ")
    assert len(receiver[0]) == len(starts)
    for message, start in zip(receiver[0], starts):
        assert message.startswith(f"Linear in &lt;!here&gt;: {start}")


@pytest.mark.cases(slow=["statuses0-2"])
@pytest.mark.parametrize(
    ("statuses", "posts"), [([429, 200], 2), ([500], 3), ([404], 1), ([None], 1)]
)
def test_a_receiver_that_fails_or_hangs_never_fails_the_run_or_leaks_the_address(
    statuses, posts, receiver, cli
):
    receiver[1][:] = statuses
    result = cli(*toy("Linear"))
    assert len(receiver[0]) == posts
    assert "SECRET" not in result.err
    assert not any(b"SECRET" in content for content in contents("run").values())
