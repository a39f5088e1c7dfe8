"""The commit and the state of the git repository that a run is started from."""

import os
import subprocess
from pathlib import Path
from typing import Any

_TIMEOUT_SECONDS = 5


def git_state(folder: Path) -> dict[str, Any] | None:
    """Return `commit`, `branch` and `dirty`, or None if git finds no commit around `folder`.

    `dirty` is whether a tracked file differs from the commit. It is None if the repository's own
    config defines a filter: git would run that program to compare files, and the folder may be a
    download.
    """
    if not (head := _git(folder, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")):
        return None
    commit, branch = head.splitlines()
    keys = _git(folder, "config", "--list", "--show-scope", "--name-only")
    changed = None
    if keys and not any(f"{scope}\tfilter." in keys for scope in ("local", "worktree")):
        changed = _git(folder, "status", "--porcelain", "-uno", "--ignore-submodules")
    return {
        "commit": commit,
        "branch": None if branch == "HEAD" else branch,
        "dirty": None if changed is None else bool(changed),
    }


def _git(folder: Path, *arguments: str) -> str | None:
    """Return git's output, or None if it fails. It runs no hook, and uses no network."""
    try:
        return subprocess.check_output(
            ["git", "-C", folder, "--no-optional-locks", "-c", "core.fsmonitor=", *arguments],
            env=os.environ | {"GIT_ALLOW_PROTOCOL": "none"},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
