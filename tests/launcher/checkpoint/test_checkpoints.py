import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from launcher.checkpoint.checkpoints import Checkpoints, read_stored
from launcher.checkpoint.folder import RunFolder
from launcher.checkpoint.records import (
    FORMAT,
    Best,
    CheckpointState,
    Manifest,
    Provenance,
    Snapshot,
    Status,
    TrainState,
)
from launcher.checkpoint.repair import newest_after_repair
from tests.harness.forked import CONTEXT

FILE_OPERATIONS = {
    "open",
    "os.rename",
    "os.link",
    "os.remove",
    "os.mkdir",
    "os.rmdir",
    "shutil.copyfile",
}


def commit(folder, step, version):
    best = Best(name="min-x", stat="x", global_step=step, value=version, epoch_num=1)
    manifest = Manifest(
        launcher_format=FORMAT,
        run_id="id",
        experiment="vae",
        data={"train": "", "train_examples": 1, "val": None, "val_examples": None},
        class_names=[],
        best={"metric": "x", "mode": "min"},
        starts=[],
    )
    run, config = RunFolder(folder), {"trainer": {"optimizer": "adam"}}
    if not run.is_run():
        run.write("manifest.json", manifest.stored())
        run.write("config.json", config)
    state = CheckpointState(
        cursor=TrainState(global_step=step),
        version=version,
        best=best,
        history={"rows": [{"version": version}]},
        made_under=Provenance.of(manifest, config),
    )
    files = dict.fromkeys(["stats.json", "images/a.png"], b'[{"version": %d}]' % version)
    files["status.json"] = json.dumps(Status().at(state).stored()).encode()
    snapshot = Snapshot({"w": np.full(5, version, np.float32)}, state)
    Checkpoints(folder).commit(snapshot, files, "min-x", keep=1)


def commit_and_die(folder, step, operation):
    count = itertools.count()

    def hook(event, _):
        if event in FILE_OPERATIONS and next(count) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    commit(folder, step, 2)
    os._exit(0)


@pytest.mark.slow
@pytest.mark.cases(extended=["over the same step"])
@pytest.mark.parametrize("step", [10, 20], ids=["over the same step", "of a new step"])
def test_a_kill_at_each_file_operation_of_a_save_leaves_all_of_it_or_none(step, tmp_path):
    Path("first").mkdir()
    commit(Path("first"), 10, 1)
    seen = []
    for operation in itertools.count():
        folder = shutil.copytree("first", tmp_path / str(operation))
        process = CONTEXT.Process(target=commit_and_die, args=(folder, step, operation))
        process.start()
        process.join()
        # Before anything is repaired.
        readers_version = read_stored(folder / "min-x")[1]["version"]
        claimed_version = RunFolder(folder).status().best.value
        arrays, state = newest_after_repair(RunFolder(folder))
        best = read_stored(folder / "min-x")[0]
        files = [
            json.loads((folder / name).read_bytes())[0]["version"]
            for name in ("stats.json", "images/a.png")
        ]
        assert {readers_version, claimed_version, arrays["w"][0], best["w"][0], *files} == {
            state.version
        }
        assert f'"model-{state.step}"' in (folder / "checkpoint").read_text().splitlines()[0]
        assert not (folder / "damaged").exists()
        seen.append(state.version)
        if process.exitcode == 0:
            break
    assert seen == sorted(seen)
    assert min(seen.count(1), seen.count(2)) > 10


def test_saving_works_on_a_file_system_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    commit(tmp_path, 3, 7)
    assert newest_after_repair(RunFolder(tmp_path))[0]["w"].tolist() == [7] * 5


def test_a_folder_from_a_newer_release_is_refused(cli):
    Path("run").mkdir()
    RunFolder(Path("run")).write("manifest.json", {"launcher_format": FORMAT + 1})
    assert "Upgrade" in cli("run", "vqvae", "--dir", "run", status=2).err
