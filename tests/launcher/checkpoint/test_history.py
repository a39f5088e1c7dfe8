"""What a run has logged is bounded, shows each step once, and outlasts damage."""

import json
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import launcher
from launcher.checkpoint.records import FORMAT
from launcher.checkpoint.store import LocalStore
from tests.harness.compare_runs import differences, results
from tests.support import curves, flip_a_bit, kill_at, sets, stats, toy, unpack_released


def history(run):
    paths = sorted(Path(run).glob("launcher-history-*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_more_epochs_leave_no_more_files_and_no_larger_checkpoint(cli):
    def measured(epochs):
        cli(*toy("Linear", "trainer.steps_per_epoch=1", f"trainer.max_epochs={epochs}"))
        state = Path(f"run/model-{epochs}.state.json")
        return sum(path.is_file() for path in Path("run").glob("*")), state.stat().st_size

    (few_files, small_state), (files, state) = measured(12), measured(60)
    assert files == few_files
    assert state < small_state + 100  # its numbers have more digits
    assert stats("run", "epoch_num") == list(range(1, 61))


def use_small_segments(set_attribute=setattr):
    set_attribute(LocalStore.__init__, "__defaults__", (800,))


@pytest.mark.slow
def test_full_segments_are_followed_by_others_and_withdrawn_whole(cli, spawn, monkeypatch):
    keys = ["trainer.log_every_steps=1", "trainer.steps_per_epoch=12"]
    cli(*toy("Bumpy", *keys, dir="undisturbed"))
    kill_at(23, spawn, *toy("Bumpy", *keys), first=use_small_segments)
    use_small_segments(monkeypatch.setattr)
    cli(*toy("Bumpy", *keys))
    assert len(list(Path("run").glob("launcher-history-*"))) > 4
    assert len(list(Path("run").glob("events.*"))) > 4
    assert curves("run") == curves("undisturbed")
    assert [entry["step"] for entry in history("run") if "values" in entry] == list(range(1, 25))


@pytest.mark.slow
def test_a_tensorboard_that_watches_through_a_kill_shows_each_step_once(cli, spawn):
    command = toy("Bumpy", "trainer.log_every_steps=1", "trainer.steps_per_epoch=10")
    kill_at(17, spawn, *command)
    watcher = EventAccumulator("run", {"tensors": 0})

    def shown():
        return [event.step for event in watcher.Reload().Tensors("step/loss")]

    assert shown()[:16] == list(range(1, 17))
    kill_at(14, spawn, *command)
    assert shown() in (list(range(1, 14)), list(range(1, 15)))
    cli(*command)
    assert shown() == list(range(1, 21))


@pytest.mark.slow
def test_a_run_of_format_1_keeps_its_rows_and_events(cli):
    started = unpack_released()["vae"]
    run = Path("runs/vae")
    rows, old_events = stats(run), {path: path.read_bytes() for path in run.glob("events.*")}
    assert rows
    assert old_events
    launcher.run("vae", config=started["config"], data=started["data"], dir=run)
    assert json.loads((run / "manifest.json").read_text())["launcher_format"] == FORMAT
    assert stats(run)[: len(rows)] == rows
    assert [entry["row"] for entry in history(run) if "row" in entry] == stats(run)
    assert {path: path.read_bytes() for path in old_events} == old_events
    assert [step for step, _ in curves(run)["loss"]] == stats(run, "global_step")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-30])


def edit_a_figure(path):
    path.write_text(json.dumps([row | {"loss": 0.0} for row in json.loads(path.read_text())]))


@pytest.mark.cases(
    slow=[
        "launcher-history-*-unlink",
        "launcher-history-*-flip_a_bit",
        "events.*-unlink",
        "events.*-cut_short",
        "stats.json-edit_a_figure",
    ]
)
@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("launcher-history-*", Path.unlink),
        ("launcher-history-*", cut_short),
        ("launcher-history-*", flip_a_bit),
        ("events.*", Path.unlink),
        ("events.*", cut_short),
        ("stats.json", edit_a_figure),
    ],
)
def test_damage_to_one_copy_of_the_history_loses_no_row(pattern, damage, cli, stop_after):
    command = toy("Linear", "trainer.max_epochs=3", "trainer.log_every_steps=1")
    cli(*command, "--dir", "undisturbed")
    stop_after(9)
    cli(*command, status=128 + signal.SIGTERM)
    (path,) = Path("run").glob(pattern)
    damage(path)
    cli(*command)
    assert differences(Path("run"), Path("undisturbed")) == []
    assert curves("run")["step/loss"][-3:] == curves("undisturbed")["step/loss"][-3:]
    cli("report", "run", "--out", "report.html")


def test_the_loss_of_both_copies_is_named_and_the_run_goes_on(cli):
    cli(*toy("Linear", "trainer.max_epochs=3", dir="undisturbed"))
    cli(*toy("Linear"))
    for path in (Path("run/stats.json"), *Path("run").glob("launcher-history-*")):
        path.unlink()
    assert "both damaged" in cli(*toy("Linear"), *sets("trainer.max_epochs=3")).err
    assert results(Path("run")) == results(Path("undisturbed"))[2:]


@pytest.mark.slow
def test_a_users_own_history_file_is_left_alone(cli):
    cli(*toy("Linear"))
    Path("run/history-2024.jsonl").write_text("{}\n")
    cli(*toy("Linear", "trainer.max_epochs=3"))
    assert Path("run/history-2024.jsonl").read_text() == "{}\n"
