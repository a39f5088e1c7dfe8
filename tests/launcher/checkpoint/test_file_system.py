"""File systems that lack what a run needs. Their system calls fail as a mount's would."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from launcher.checkpoint.folder import mounted_bucket
from tests.support import contents, toy


def failing(function, when, number):
    def call(target, *rest):
        if when(target):
            raise OSError(number, os.strerror(number))
        return function(target, *rest)

    return call


LACKS = {
    "lock a file with flock": (fcntl, "flock", lambda _: True, errno.ENOSYS),
    "rename a folder": (os, "rename", os.path.isdir, errno.EOPNOTSUPP),
    "sync a folder": (os, "fsync", os.path.isdir, errno.EINVAL),
    "rename a file over another": (os, "replace", os.path.isfile, errno.ENOSYS),
}


@pytest.mark.cases(slow=["lock a file with flock", "rename a folder", "rename a file over another"])
@pytest.mark.parametrize("ability", LACKS)
def test_a_lack_is_refused_before_the_first_step_of_a_new_or_an_old_run(ability, cli, monkeypatch):
    cli(*toy("Linear", dir="old"))
    before, (module, name, when, number) = contents("old"), LACKS[ability]
    with monkeypatch.context() as patches:
        patches.setattr(module, name, failing(getattr(module, name), when, number))
        for run in ("new", "old"):
            error = cli(*toy("Linear", "trainer.max_epochs=3", dir=run), status=2).err
            assert f"cannot {ability} ({os.strerror(number)})" in error
            assert "s3://" in error
        cli("eval", "old")
    assert contents("old") == before
    cli(*toy("Linear", dir="new"))


def test_without_flock_status_does_not_call_a_live_run_killed(cli, spawn, monkeypatch):
    process = spawn(*toy("Gated"))
    process.wait_until(Path("waiting").exists)
    monkeypatch.setattr(fcntl, "flock", failing(fcntl.flock, lambda _: True, errno.ENOSYS))
    assert "running (or killed: no flock" in cli("status", "run").out


def test_a_mounted_bucket_is_recognised_by_its_nearest_mount():
    Path("mounts").write_text(
        "/dev/sda / ext4 rw 0 0\n"
        "data /mnt/my\\040bucket fuse.gcsfuse rw 0 0\n"
        "tmpfs /mnt/my\\040bucket/scratch tmpfs rw 0 0\n"
        "mountpoint-s3 /s3 fuse rw 0 0\n"
    )
    places = ("/mnt/my bucket/run", "/mnt/my bucket/scratch/run", "/s3/run", "/s3fs/run")
    found = [mounted_bucket(Path(place), Path("mounts")) for place in places]
    assert found == ["gcsfuse", None, "mountpoint-s3", None]
