import os
import signal

import pytest

from launcher.core import signals
from launcher.inference import journal


@pytest.fixture
def cli(cli):
    """Catches stop signals, as the program does."""
    return signals.handled(may_exit=False)(cli)


@pytest.fixture
def stop_at_part(monkeypatch):
    """Saves after each step, and has this process get a real SIGTERM after this part, once."""
    parts, put = set(), journal.put

    def signalling_put(path, content):
        put(path, content)
        if path.suffix == ".npz" and int(path.stem) in parts:
            parts.remove(int(path.stem))
            os.kill(os.getpid(), signal.SIGTERM)

    def stop(part):
        parts.add(part)
        monkeypatch.setattr(journal, "SAVE_SECONDS", 0)

    monkeypatch.setattr(journal, "put", signalling_put)
    return stop
