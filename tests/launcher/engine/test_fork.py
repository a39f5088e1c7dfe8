import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import launcher
from tests.harness.compare_runs import differences, results
from tests.support import (
    TOYS,
    contents,
    curves,
    kill_at,
    sets,
    stats,
    stream_order,
    tiny_config,
    toy,
    unpack_released,
    variables,
    write_config,
)
from tests.toys import W0, known_gradient

EVERY_STEP = ["trainer.checkpoint_every_steps=1", "trainer.log_every_steps=1"]
EVERY_STEP += ["trainer.max_to_keep=20", "trainer.max_epochs=3"]


def fork(name, source, *assignments, dir="fork"):
    return [*toy(name, *assignments, dir=dir), "--fork", source]


def pictures(run):
    return {path.name: path.read_bytes() for path in Path(run, "images").iterdir()}


@pytest.mark.cases(slow=["model-3", "model-4", "model-10"])
@pytest.mark.parametrize("checkpoint", ["model-3", "model-4", "model-10", "min-validation_loss"])
def test_a_fork_with_no_change_ends_as_its_parent_did(checkpoint, cli):
    cli(*toy("Bumpy", *EVERY_STEP, "model.learning_rate=0.1", "trainer.seed=3"))
    before = contents("run")
    cli(*fork("Bumpy", f"run/{checkpoint}"))
    assert contents("run") == before
    assert differences(Path("fork"), Path("run")) == []
    assert curves("fork") == curves("run")
    assert pictures("fork") == pictures("run")


@pytest.mark.slow
def test_a_fork_of_a_vqvae_from_mid_epoch_ends_as_its_parent_did(cli):
    config = write_config(tiny_config("vqvae", trainer={"checkpoint_every_steps": 7}))
    cli("run", "vqvae", "--config", config, "--dir", "run")
    launcher.run("vqvae", fork="run/model-7", dir="fork")
    assert differences(Path("fork"), Path("run")) == []
    assert pictures("fork") == pictures("run")


@pytest.mark.slow
def test_a_fork_takes_another_rate_and_resumes_without_its_parent(cli, spawn, stop_after):
    momentum = ["trainer.optimizer=momentum", "trainer.momentum=0.5", "model.learning_rate=0.1"]
    stop_after(6)
    cli(*toy("Poisoned", *momentum, "trainer.max_epochs=3"), status=128 + signal.SIGTERM)
    first_row = stats("run")[0]
    command = fork("Poisoned", "run", "model.learning_rate=0.02")
    kill_at(7, spawn, *command)
    shutil.rmtree("run")
    cli(*command)

    w, velocity = W0, 0
    for step, rows in enumerate(stream_order(64, 96).reshape(-1, 8)):
        velocity = 0.5 * velocity + known_gradient(w, rows)
        w = w - (0.1 if step < 6 else 0.02) * velocity
    np.testing.assert_allclose(variables("fork")["w"], w, rtol=1e-5)
    assert stats("fork")[0] == first_row
    assert "finished" in cli(*toy("Poisoned", "model.learning_rate=0.02", dir="fork")).err


def test_status_and_the_report_show_the_lineage(cli):
    cli(*toy("Linear"))
    cli(*fork("Linear", "run/model-4", dir="child"))
    cli(*fork("Linear", "child", "trainer.max_epochs=3", dir="grandchild"))
    (record,) = json.loads(cli("status", "grandchild", "--json").out)
    parent, child = (str(Path(name).resolve()) for name in ("run", "child"))
    assert record["lineage"] == [
        {"run": parent, "global_step": 4},
        {"run": child, "global_step": 8},
    ]
    assert (record["forked_from"], record["forked_at_step"]) == (child, 8)
    assert "run@4" in cli("status", ".").out
    cli("report", "grandchild", "--out", "report.html")
    page = Path("report.html").read_text()
    assert parent in page
    assert child in page


@pytest.mark.slow
def test_the_report_does_not_count_a_fork_as_a_restart(cli):
    cli(*toy("Linear"))
    for restarts, epochs in enumerate((2, 3)):
        cli(*fork("Linear", "run/model-4", f"trainer.max_epochs={epochs}"))
        cli("report", "fork", "--out", "report.html")
        assert f"<td>{epochs}/{epochs}</td><td>{restarts}</td>" in Path("report.html").read_text()


@pytest.mark.slow
def test_a_fork_goes_into_a_bucket_and_out_of_one(cli, bucket):
    cli(*toy("Bumpy", *EVERY_STEP, "trainer.max_epochs=2"))
    cli(*fork("Bumpy", "run/model-5", dir=bucket.url()))
    cli(*fork("Bumpy", f"{bucket.url()}/model-7"))
    for run in (bucket.as_folder(Path("copy")), Path("fork")):
        assert differences(run, Path("run")) == []
        assert curves(run) == curves("run")
        assert pictures(run) == pictures("run")


def test_a_fork_of_a_released_run_ends_as_that_run_does(cli):
    started = unpack_released()["vae"]
    before = contents("runs/vae")
    launcher.run("vae", fork="runs/vae", dir="fork")
    assert contents("runs/vae") == before
    launcher.run("vae", config=started["config"], data=started["data"], dir="runs/vae")
    assert differences(Path("fork"), Path("runs/vae")) == []
    assert curves("fork") == curves("runs/vae")


def test_a_fork_from_mid_epoch_can_roll_back_to_before_its_own_start(cli):
    cli(*toy("Poisoned", *EVERY_STEP, "trainer.on_non_finite=rollback"))
    cli(*fork("Poisoned", "run/model-6", "model.bad_step=7"))
    cli(
        *toy("Poisoned", *EVERY_STEP, "trainer.on_non_finite=rollback", "model.bad_step=7", dir="b")
    )
    assert results(Path("fork")) == results(Path("b"))
    np.testing.assert_equal(variables("fork"), variables("b"))


@pytest.mark.cases(slow=["model.num_layers=2-model.num_layers"])
@pytest.mark.parametrize(
    ("change", "named"),
    [("model.num_hiddens=16", "model.num_hiddens"), ("model.num_layers=2", "model.num_layers")],
)
def test_a_change_that_the_weights_cannot_take_is_refused(change, named, cli, trained):
    command = ["run", "vqvae", "--fork", trained("vqvae"), "--dir", "fork"]
    assert named in cli(*command, *sets(change, "trainer.max_epochs=3"), status=2).err
    assert not Path("fork").exists()


def test_a_fork_that_makes_no_sense_is_refused_and_changes_nothing(cli):
    cli(*toy("Linear"))
    cli(*toy("Linear", "trainer.seed=1", dir="other"))
    before = contents(".")
    for command, message in [
        (fork("Linear", "missing"), "neither a run nor a checkpoint"),
        (fork("Linear", "run/model-5"), "model-8, model-4"),
        (fork("Known", "run"), f"is a run of {TOYS}:Linear"),
        (fork("Linear", "run", dir="other"), "was not forked from run"),
        ([*fork("Linear", "run", dir="run"), "--force"], "own folder"),
        ([*fork("Linear", "run"), "--load", "other"], "--load"),
    ]:
        assert message in cli(*command, status=2).err
    assert contents(".") == before
    cli(*fork("Linear", "run/model-4", dir="other"), "--force")
    assert differences(Path("other"), Path("run")) == []
