import itertools
import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import tensorpack

import launcher
from launcher.callbacks.trackers.process import Feed
from launcher.checkpoint.records import FORMAT
from tests.harness.compare_runs import TIMINGS, differences
from tests.harness.trackers import SECRET, MLflow, wandb_records, wandb_values
from tests.support import (
    contents,
    curves,
    save_image,
    saved_step,
    sets,
    stats,
    toy,
    unpack_released,
    with_kills,
)
from tests.toys import Linear

_experiments = itertools.count()
TO_MLFLOW = ("trainer.trackers=mlflow", "trainer.log_every_steps=2")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with MLflow(tmp_path_factory.mktemp("mlflow")).running() as running:
        yield running


@pytest.fixture
def mlflow(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"test-{next(_experiments)}")
    yield server
    server.fault = None


def tracked(mlflow, name):
    return mlflow.runs(os.environ["MLFLOW_EXPERIMENT_NAME"])[name]


def tracked_curves(mlflow, name):
    found = mlflow.curves(tracked(mlflow, name))
    return {key: points for key, points in found.items() if not key.endswith(TIMINGS)}


def assert_like_tensorboard(found, run):
    for tag, points in curves(run).items():
        assert [(step, np.float32(value)) for step, value in found[tag]] == points, tag


def assert_no_secret(*texts):
    written = [*contents(".").values(), *map(str.encode, texts)]
    assert not [text for text in written if SECRET.encode() in text]


@pytest.mark.slow
@with_kills
def test_after_kills_tensorboard_and_mlflow_have_each_step_once(kills, mlflow, cli, spawn):
    keys = ["trainer.steps_per_epoch=101", "trainer.max_epochs=12", "model.learning_rate=0.01"]
    keys += ["trainer.checkpoint_every_steps=23", *TO_MLFLOW]
    cli(*toy("Bumpy", *keys, dir="undisturbed"))
    rng = random.Random(0)

    def last_step_sent():
        runs = mlflow.runs(os.environ["MLFLOW_EXPERIMENT_NAME"])
        tags = runs["run"]["data"]["tags"] if "run" in runs else []
        return max([int(tag["value"]) for tag in tags if tag["key"].endswith("last_step")] or [0])

    for number in range(kills):
        target, sent = saved_step("run") + rng.randrange(1, 30), last_step_sent()
        Path("hold").write_text(str(target + rng.randrange(23, 45)))
        process = spawn(*toy("Bumpy", *keys))
        process.wait_until(lambda target=target: saved_step("run") >= target)
        if number % 4 == 3:  # otherwise the kill comes before the tracker's library is loaded
            process.wait_until(lambda sent=sent: last_step_sent() > sent)
        os.kill(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    Path("hold").unlink()
    cli(*toy("Bumpy", *keys))

    assert differences(Path("run"), Path("undisturbed")) == []
    assert curves("run") == curves("undisturbed")
    assert [step for step, _ in curves("run")["step/loss"]] == list(range(2, 1213, 2))
    assert tracked_curves(mlflow, "run") == tracked_curves(mlflow, "undisturbed")
    assert_like_tensorboard(tracked_curves(mlflow, "run"), "run")
    pictures = {path.name: path.read_bytes() for path in Path("run/images").iterdir()}
    assert mlflow.pictures(tracked(mlflow, "run")) == pictures
    assert len(pictures) == 12


@pytest.mark.slow
def test_mlflow_gets_the_config_and_scores_and_follows_an_extension_and_a_fork(mlflow, cli):
    cli(*toy("Linear", *TO_MLFLOW))
    cli(*toy("Linear", *TO_MLFLOW, "trainer.max_epochs=3"))
    run = tracked(mlflow, "run")
    params, tags, last = (
        {item["key"]: item["value"] for item in run["data"][kind]}
        for kind in ("params", "tags", "metrics")
    )
    assert (params["model.learning_rate"], params["trainer.max_epochs"]) == ("0.05", "2")
    assert (tags["now.trainer.max_epochs"], run["info"]["status"]) == ("3", "FINISHED")
    losses = stats("run", "validation_loss")
    assert (last["best_validation_loss"], last["best_epoch"]) == (min(losses), 3)
    assert tracked_curves(mlflow, "run")["validation_loss"] == list(zip((4, 8, 12), losses))

    cli(*toy("Linear", "trainer.max_epochs=4", dir="fork"), "--fork", "run")
    assert tracked_curves(mlflow, "fork")["loss"] == list(
        zip((4, 8, 12, 16), stats("fork", "loss"))
    )
    assert len(tracked_curves(mlflow, "run")["loss"]) == 3


@pytest.mark.cases(slow=["resumed"])
@pytest.mark.parametrize("epochs", [1, 2], ids=["finished", "resumed"])
def test_a_tracker_added_to_a_run_of_format_1_gets_its_rows_and_pictures(epochs, mlflow):
    started, run = unpack_released()["vqvae"], Path("runs/vqvae")
    assert list(run.glob("images/*.png"))
    keys = ["trainer.trackers=mlflow", f"trainer.max_epochs={epochs}"]
    launcher.run("vqvae", config=started["config"], data=started["data"], dir=run, set=keys)
    assert json.loads((run / "manifest.json").read_text())["launcher_format"] == (
        1 if epochs == 1 else FORMAT
    )
    expected = list(zip(stats(run, "global_step"), stats(run, "loss")))
    assert tracked_curves(mlflow, str(run))["loss"] == expected
    pictures = {path.name: path.read_bytes() for path in run.glob("images/*.png")}
    assert mlflow.pictures(tracked(mlflow, str(run))) == pictures


@pytest.mark.slow
def test_mlflow_keeps_apart_names_that_differ_in_signs_that_it_refuses(mlflow):
    names = ["ap/<5mm", "ap/>5mm", "ap/_5mm", "ap/..", "ap/.", "x" * 300 + "a", "x" * 300 + "b"]

    def log(callback):
        for value, name in enumerate(names, 100):
            callback.trainer.monitors.put_scalar(name, value)

    model = type(
        "Mine", (Linear,), {"callbacks": lambda _: [tensorpack.CallbackFactory(trigger=log)]}
    )
    launcher.run(model, dir="run", set=[*TO_MLFLOW, "trainer.max_epochs=1"])
    last = {item["key"]: item["value"] for item in tracked(mlflow, "run")["data"]["metrics"]}
    assert set(range(100, 107)) <= set(last.values())
    assert last["ap/_5mm"] == 102


@pytest.mark.slow
def test_training_goes_on_through_an_outage_and_mlflow_catches_up(mlflow, spawn):
    mlflow.fault = "down"
    Path("hold").write_text("11")
    process = spawn(*toy("Bumpy", *TO_MLFLOW, "trainer.max_epochs=4"))
    process.wait_until(lambda: "mlflow is not getting the run" in process.output)
    process.wait_until(lambda: saved_step("run") == 8)
    mlflow.fault = None
    process.wait_until(lambda: "mlflow has caught up" in process.output)
    mlflow.fault = "down"
    Path("hold").unlink()
    assert process.wait() == 0
    assert "does not have all of the run" in process.output
    assert len(tracked_curves(mlflow, "run")["loss"]) == 2
    assert_no_secret()

    mlflow.fault = None
    assert spawn(*toy("Bumpy", *TO_MLFLOW, "trainer.max_epochs=4")).wait() == 0
    assert_like_tensorboard(tracked_curves(mlflow, "run"), "run")


def test_a_run_ends_although_its_tracker_never_answers(mlflow, cli, monkeypatch):
    mlflow.fault = "silent"
    monkeypatch.setattr("launcher.engine.outcome._PATIENCE_SECONDS", 2)
    assert "does not have all of the run" in cli(*toy("Linear", *TO_MLFLOW)).err
    assert stats("run", "global_step") == [4, 8]


def test_mlflow_never_sees_the_steps_that_a_rollback_withdraws(mlflow, bucket, spawn):
    keys = ["trainer.on_non_finite=rollback", "trainer.checkpoint_every_steps=1", *TO_MLFLOW]
    keys += ["trainer.steps_per_epoch=10", "model.bad_step=17"]
    Path("hold").write_text("16")
    process = spawn(*toy("Bumpy", *keys, dir=(url := bucket.url("run"))))

    def has_the_first_epoch():
        try:
            return "loss" in tracked_curves(mlflow, url)
        except (OSError, KeyError):
            return False

    process.wait_until(lambda: Path("holding").exists() and has_the_first_epoch())
    Path("hold").unlink()
    assert process.wait() == 0
    rates = tracked_curves(mlflow, url)["step/learning_rate"]
    assert rates == [(step, 0.7) for step in range(2, 21, 2)]  # and never the 0.35 in between
    pictures = mlflow.pictures(tracked(mlflow, url)).values()
    assert [content[:4] for content in pictures] == [b"\x89PNG"] * 2


@pytest.mark.slow
def test_wandb_offline_ends_with_one_folder_that_has_each_step_once(cli, spawn):
    command = toy("Bumpy", "trainer.trackers=[wandb]", "trainer.log_every_steps=3")
    command += sets("trainer.max_epochs=3")
    Path("hold").write_text("7")
    process = spawn(*command)
    process.wait_until(lambda: list(Path().glob("wandb/offline-run-*/files/media/images/*")))
    process.kill()
    Path("hold").unlink()
    messages = cli(*command).err

    (path,) = Path().glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    rows = [wandb_values(record.history.item) for record in records if record.HasField("history")]
    assert [row["_step"] for row in rows] == [3, 4, 6, 8, 9, 12]
    found = {tag: [(row["_step"], row[tag]) for row in rows if tag in row] for tag in rows[-1]}
    assert_like_tensorboard(found, "run")
    assert len(list(path.parent.glob("files/media/images/grey_*"))) == 3
    config = wandb_values(item for record in records for item in record.config.update)
    assert config["trainer"] == json.loads(Path("run/config.json").read_text())["trainer"]
    summary = wandb_values(item for record in records for item in record.summary.update)
    assert summary["best_validation_loss"] == min(stats("run", "validation_loss"))
    assert "warning" not in messages
    assert_no_secret(messages)


def test_wandb_catches_up_after_an_error_in_sending():
    point = {"step": 1, "time": 0, "values": {"loss": 0.5}, "pictures": {"grey": "late.png"}}

    def follow(_):
        points = iter([point])  # whose picture is missing at the first attempt
        if next(attempts):
            save_image("late.png")
        return lambda: points

    attempts = itertools.count()
    feed = Feed("wandb", {"id": "abc", "name": "run", "experiment": "toy", "config": {}}, follow)
    deadline = time.monotonic() + 60
    while not Path("late.png").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    feed.end("finished", {})
    feed.wait(30, deadline)
    (path,) = Path().glob("wandb/offline-run-*/*.wandb")
    rows = [wandb_values(r.history.item) for r in wandb_records(path) if r.HasField("history")]
    assert [row["loss"] for row in rows] == [0.5]


def test_a_tracker_without_its_address_or_of_an_unknown_name_is_refused(cli, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert "MLFLOW_TRACKING_URI" in cli(*toy("Linear", *TO_MLFLOW), status=2).err
    assert "'mlflow' or 'wandb'" in cli(*toy("Linear", "trainer.trackers=neptune"), status=2).err
    assert not Path("run").exists()
