"""A run records the git commit and state of the user's project."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from launcher.core.git import git_state
from tests.support import sets

MODEL = "from tests.toys import Linear\nclass Mine(Linear):\n    pass\n"


def git(*arguments):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", "-C", "project", *author, *arguments], text=True).strip()


@pytest.fixture
def commit():
    Path("project").mkdir()
    Path("project/mine.py").write_text(MODEL)
    Path("project/notes.txt").write_text("first")
    git("init", "--initial-branch=trunk")
    git("add", ".")
    git("commit", "--message=First")
    return git("log", "--format=%H")


def test_each_start_records_the_repository_of_the_models_file(commit, cli):
    Path("project/untracked.txt").write_text("does not count")
    cli("run", "project/mine.py:Mine", *sets("trainer.max_epochs=1"))
    Path("project/notes.txt").write_text("second")
    git("checkout", "--detach")
    cli("run", "project/mine.py:Mine", *sets("trainer.max_epochs=2"))
    starts = json.loads(Path("runs/Mine/manifest.json").read_text())["starts"]
    assert [start["git"] for start in starts] == [
        {"commit": commit, "branch": "trunk", "dirty": False},
        {"commit": commit, "branch": None, "dirty": True},
    ]


def test_there_is_no_state_without_a_commit_or_without_git(commit, monkeypatch):
    git("init", "../empty")
    assert git_state(Path("empty")) is None
    monkeypatch.setenv("PATH", "")
    assert git_state(Path("project")) is None


@pytest.mark.parametrize(("key", "dirty"), [("core.fsmonitor", False), ("filter.own.clean", None)])
def test_a_repositorys_config_runs_no_program(key, dirty, commit):
    marker = Path("ran").absolute()
    git("config", key, f"touch {marker}; false")
    Path("project/.gitattributes").write_text("* filter=own")
    os.utime("project/notes.txt", (1, 1))  # so that git must compare the content
    assert git_state(Path("project")) == {"commit": commit, "branch": "trunk", "dirty": dirty}
    assert not marker.exists()
    git("status")
    assert marker.exists()
