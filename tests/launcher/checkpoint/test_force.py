"""Starting over deletes only what the run wrote, and only when the new run has taken a step."""

import functools
import itertools
import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

import launcher
from tests.harness.compare_runs import differences
from tests.support import (
    class_folders,
    contents,
    die_at_file_operation,
    flip_a_bit,
    tiny_config,
    toy,
    users_files,
    write_config,
)


def names(folder):
    found = (path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))
    return sorted(re.sub(r"tfevents\.[0-9]{10}", "tfevents.TIME", name) for name in found)


@pytest.mark.slow
def test_force_keeps_a_users_files_and_none_of_the_old_runs(cli):
    old = toy(
        "Bumpy", "trainer.max_epochs=6", "trainer.max_to_keep=2", "trainer.profile_steps=[1, 2]"
    )
    cli(*old)
    flip_a_bit("run/model-24.index")
    cli(*old)
    cli(*toy("Bumpy", "trainer.seed=1", dir="fresh"))
    mine = users_files("run")
    users_files("fresh")
    for suffix in (".index", ".data-00000-of-00001", ".state.json"):
        for run in ("run", "fresh"):
            shutil.copy(
                f"run/min-validation_loss{suffix}", f"{run}/min-validation_loss-kept{suffix}"
            )
    cli(*toy("Bumpy", "trainer.seed=1"), "--force")
    assert mine.items() <= contents("run").items()
    assert names("run") == names("fresh")
    assert differences(Path("run"), Path("fresh")) == []
    assert zipfile.ZipFile("run/images.zip").namelist() == [
        f"images/epoch-000{n}-grey.png" for n in (1, 2)
    ]


@pytest.mark.slow
def test_force_keeps_data_that_lies_in_the_runs_folder_of_pictures(cli):
    command = ["run", "vqvae", "--dir", "run", "--config", write_config(tiny_config("vqvae"))]
    cli(*command)
    before = contents(class_folders("run/images") / "train")
    cli(*command, "--data", "run/images", "--force")
    assert contents("run/images/train") == before


def test_restarting_a_run_without_a_checkpoint_keeps_a_users_files(cli):
    cli(*toy("Bumpy", "model.bad_step=2"), status=1)
    mine = users_files("run")
    Path("run/images.zip").write_bytes(b"my archive")
    assert "images.zip is not the run's own" in cli(*toy("Bumpy")).err
    assert (mine | {"run/images.zip": b"my archive"}).items() <= contents("run").items()


@pytest.mark.cases(slow=["from nothing"])
@pytest.mark.parametrize(
    "load", [[], ["--load", "run"]], ids=["from nothing", "from its own weights"]
)
def test_the_old_run_is_whole_if_the_new_one_fails_in_its_first_step(load, cli):
    cli(*toy("Bumpy"))
    before = contents("run")
    assert "nan at step 1" in cli(*toy("Bumpy", "model.bad_step=1"), "--force", *load, status=1).err
    assert contents("run") == before


def test_a_kill_at_any_point_of_starting_over_from_its_own_weights_leaves_those_weights(cli, spawn):
    cli(*toy("Linear", "trainer.max_epochs=1", dir="old"))
    score, seen = launcher.evaluate("old")["loss"], set()
    for operation in itertools.count(0, 3):
        run = shutil.copytree("old", f"run{operation}")
        command = [*toy("Linear", "model.bad_step=2", dir=run), "--force", "--load", run]
        ended = spawn(*command, first=functools.partial(die_at_file_operation, operation)).wait()
        record = json.loads(cli("status", run, "--json").out)[0]
        seen.add((record["global_step"], record["best_value"]))
        assert launcher.evaluate(run)["loss"] == score
        if ended == 1:
            break
    assert seen == {(4, score), (0, None)}


@pytest.mark.cases(slow=["missing"])
@pytest.mark.parametrize("status", [None, "null"], ids=["missing", "not an object"])
def test_a_run_that_lost_its_status_still_tells_its_pictures_from_a_users(status, cli):
    cli(*toy("Bumpy", "trainer.max_epochs=3"))
    mine = users_files("run")
    Path("run/status.json").write_text(status) if status else Path("run/status.json").unlink()
    cli("status", "run")
    cli(*toy("Bumpy", "trainer.max_epochs=3"))
    assert not Path("run/superseded").exists()
    cli(*toy("Bumpy"), "--force")
    assert mine.items() <= contents("run").items()
    assert not Path("run/images/epoch-0003-grey.png").exists()
