import functools
import json
import os
import resource
import select
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from launcher.models import registry
from tests.harness.command_kills import COMMANDS, harass_command
from tests.harness.compare_runs import differences
from tests.harness.kill_scenarios import EVERY_RECIPE, SCENARIOS
from tests.harness.kills import Tally, check_resume, harass
from tests.support import (
    assert_close,
    class_folders,
    contents,
    flip_a_bit,
    logged_steps,
    sets,
    stats,
    tiny_config,
    toy,
    use_terminal,
    variables,
    write_config,
)

LONG = ("trainer.steps_per_epoch=400", "trainer.max_epochs=3")
ENDLESS = toy("Linear", "trainer.steps_per_epoch=100000000", "trainer.checkpoint_every_seconds=0.3")


def same(first="run", second="undisturbed"):
    return differences(Path(first), Path(second)) == []


def status(run="run"):
    return json.loads(Path(run, "status.json").read_text())


@pytest.mark.parametrize(("saved", "problems"), [(1000, 0), (1, 1), (1200, 1)])
def test_the_harness_notices_a_start_from_another_step_than_was_saved(saved, problems):
    tally = Tally()
    check_resume("34 parameters, in run\nresuming at step 1,000, in epoch 5\nepoch 5", saved, tally)
    assert (len(tally.problems), tally.resumed_at) == (problems, {1000})


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_runs_killed_at_random_moments_end_bit_identical(name, tmp_path):
    tally = harass(name, 4, 0, tmp_path)
    assert (tally.stops["SIGKILL"], tally.stops.total(), tally.problems) == (2, 4, [])
    assert tally.in_training


@pytest.mark.extended
@pytest.mark.parametrize("name", COMMANDS)
def test_commands_killed_at_random_moments_write_the_same_bytes(name, tmp_path):
    tally = harass_command(name, 4, 0, tmp_path)
    assert (tally.stops["SIGKILL"], tally.stops.total(), tally.problems) == (2, 4, [])


def test_the_kill_harness_has_every_experiment():
    covered = {scenario.experiment.split("/")[0] for scenario in SCENARIOS.values()}
    assert covered >= set(registry.BUILTIN)


@pytest.mark.slow
@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU],
)
def test_a_signal_to_the_group_saves_the_very_step_and_leaves_no_process(number, spawn):
    process = spawn(*ENDLESS, first=functools.partial(signal.signal, number, signal.SIG_DFL))
    process.wait_until(Path("run/checkpoint").exists)
    os.killpg(process.pid, number)
    assert process.wait() == 128 + number
    assert f"Saved step {variables('run')['global_step']}." in process.output
    assert (status()["state"], status()["reason"]) == ("stopped", f"stopped by {number.name}")
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


@pytest.mark.slow
def test_a_hangup_that_is_ignored_as_under_nohup_stays_ignored(spawn):
    process = spawn(*ENDLESS, first=functools.partial(signal.signal, signal.SIGHUP, signal.SIG_IGN))
    process.wait_until(Path("run/checkpoint").exists)
    os.kill(process.pid, signal.SIGHUP)
    for _ in range(2):
        step = status()["global_step"]
        process.wait_until(lambda step=step: status()["global_step"] > step)
    os.kill(process.pid, signal.SIGTERM)
    assert process.wait() == 143


def test_a_run_whose_terminal_is_closed_saves(spawn):
    terminal, inside = os.openpty()
    process = spawn(*ENDLESS, first=functools.partial(use_terminal, os.ttyname(inside)))
    shown = b""
    while not Path("run/checkpoint").exists():
        assert process.poll() is None, shown.decode()
        if select.select([terminal], [], [], 0.05)[0]:
            shown += os.read(terminal, 4096)
    os.close(inside)
    os.close(terminal)
    assert process.wait() == 128 + signal.SIGHUP
    assert (status()["state"], status()["reason"]) == ("stopped", "stopped by SIGHUP")
    assert f"Saved step {variables('run')['global_step']}." in Path("run/log.log").read_text()


@pytest.mark.slow
def test_a_second_ctrl_c_leaves_even_from_inside_tensorflow(spawn):
    process = spawn(*toy("Stuck"))
    process.wait_until(Path("stepped").exists)
    time.sleep(0.3)
    for _ in range(2):
        assert process.poll() is None
        os.kill(process.pid, signal.SIGINT)
        time.sleep(0.3)
    assert process.wait() == 130


@pytest.mark.slow
def test_a_signal_during_evaluation_neither_skips_nor_doubles_it(cli, monkeypatch):
    cli(*toy("Linear", dir="undisturbed"))
    with monkeypatch.context() as patch:
        patch.setenv("TOY_ACT", "signal in evaluation")
        cli(*toy("Linear"), status=143)
    assert variables("run")["global_step"] == 4
    assert not Path("run/stats.json").exists()
    cli(*toy("Linear"))
    assert same()
    assert logged_steps("run", "validation_loss") == [4, 8]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scores", "best_file", "best_step"),
    [
        ("Scripted", "[0.5, 0.3, 0.4]", "min", 2),
        ("Scripted", "[nan, 0.5, 0.4]", "min", 3),
        ("Maximised", "[nan, 0.5, 0.4]", "max", 2),
    ],
)
def test_the_best_score_outlasts_a_restart_and_is_never_nan(
    name, scores, best_file, best_step, cli
):
    for epochs in (2, 3):
        cli(
            *toy(
                name,
                f"model.scores={scores}",
                f"trainer.max_epochs={epochs}",
                "trainer.max_to_keep=1",
            )
        )
    assert variables(f"run/{best_file}-validation_score")["steps"] == best_step
    assert [path.name for path in Path("run").glob("model-*.index")] == ["model-3.index"]


@pytest.mark.slow
@pytest.mark.parametrize("step", [7, 8, 9])
def test_resuming_around_a_drop_gives_the_undisturbed_rates(step, cli, stop_after):
    recipe = ("trainer.max_epochs=3", "trainer.schedule={type: step, milestones: [2]}")
    cli(*toy("Linear", *recipe, dir="undisturbed"))
    stop_after(step)
    cli(*toy("Linear", *recipe), status=143)
    cli(*toy("Linear", *recipe))
    assert stats("run", "learning_rate") == [0.05, 0.05, 0.005]
    assert same()


@pytest.mark.slow
def test_a_run_resumed_on_two_towers_sees_the_same_examples_in_the_same_order(cli, stop_after):
    cli(*toy("Linear", "trainer.max_epochs=3", dir="undisturbed"))
    stop_after(3)
    cli(*toy("Linear", "trainer.max_epochs=3"), status=143)
    assert "replicated" in cli(*toy("Linear", "trainer.max_epochs=3", "trainer.cpu_towers=2")).err
    assert stats("run", "order") == pytest.approx(stats("undisturbed", "order"), abs=1e-6)
    assert_close(variables("run"), variables("undisturbed"))


@pytest.mark.slow
@pytest.mark.parametrize("part", [".index", ".data-00000-of-00001", ".state.json"])
@pytest.mark.parametrize(
    "damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, path.stat().st_size - 9)]
)
def test_a_damaged_newest_checkpoint_is_set_aside_and_the_previous_one_used(damage, part, cli):
    cli(*toy("Linear"))
    shutil.copytree("run", "undisturbed")
    damage(Path(f"run/model-8{part}"))
    assert "model-8 is damaged" in cli(*toy("Linear")).err
    assert list(Path("run/damaged").glob("model-8-*/model-8.*"))
    assert same()
    assert logged_steps("run", "loss") == [4, 8]


@pytest.mark.slow
def test_a_newest_checkpoint_that_is_wholly_gone_is_noticed(cli):
    cli(*toy("Linear"))
    for path in Path("run").glob("model-8.*"):
        path.unlink()
    assert "resuming at step 4" in cli(*toy("Linear")).err


def test_with_no_readable_checkpoint_the_run_stops_and_deletes_nothing(cli):
    cli(*toy("Linear"))
    for path in Path("run").glob("model-*.data*"):
        flip_a_bit(path)
    before = contents("run")
    assert "no readable checkpoint" in cli(*toy("Linear", "trainer.max_epochs=3"), status=1).err
    assert contents("run") == before


@pytest.mark.slow
def test_a_damaged_best_checkpoint_is_restored_from_its_twin(cli):
    cli(*toy("Linear"))
    shutil.copytree("run", "undisturbed")
    flip_a_bit(Path("run/min-validation_loss.data-00000-of-00001"))
    assert "restored from model-8" in cli(*toy("Linear")).err
    assert same()


def test_a_write_that_the_system_refuses_fails_the_run_and_leaves_checkpoints_whole(cli, spawn):
    command = [
        "run",
        "vqvae",
        "--dir",
        "run",
        "--config",
        write_config(tiny_config("vqvae", model={"num_hiddens": 64})),
    ]
    cli(*command, *sets("trainer.max_epochs=1"))
    before = {
        name: content
        for name, content in contents("run").items()
        if "model-" in name or "min-" in name
    }
    process = spawn(
        *command,
        first=functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert process.wait() == 1
    assert "Step 10 could not be saved" in process.output
    assert "Finished" not in process.output
    assert {
        name: content
        for name, content in contents("run").items()
        if "model-" in name or "min-" in name
    } == before
    assert status()["state"] == "failed"
    assert "resuming at step 5" in cli(*command).err


def test_a_loss_that_is_not_finite_stops_the_run_with_its_step(cli):
    assert (
        "nan at step 6"
        in cli(*toy("Linear", "model.bad_step=6", "trainer.checkpoint_every_steps=1"), status=1).err
    )
    assert variables("run")["global_step"] == 5


def test_weights_that_overflow_under_a_finite_loss_are_not_saved(cli):
    recipe = (
        "model.learning_rate=1e38",
        "model.gain=1e3",
        "trainer.optimizer=momentum",
        "trainer.steps_per_epoch=1",
    )
    assert (
        "not finite at step 1" in cli(*toy("Linear", *recipe, "trainer.max_epochs=1"), status=1).err
    )
    assert not list(Path("run").glob("model-*"))


@pytest.mark.parametrize("act", ["raise", "exit"])
def test_a_loader_that_fails_or_dies_ends_the_run_with_the_examples_name(act, cli, monkeypatch):
    monkeypatch.setenv("TOY_ACT", act)
    result = cli(*toy("Linear"), status=1)
    assert "row-6.dat" in result.err
    assert "Finished" not in result.err
    assert status()["state"] == "failed"


def test_an_unreadable_image_stops_the_run_by_name_or_is_replaced_and_counted(cli):
    data = class_folders("data")
    (data / "train/dog/3.png").write_bytes((data / "train/dog/3.png").read_bytes()[:90])
    config = tiny_config(
        "vqvae", trainer={"batch_size": 4, "steps_per_epoch": 3, "num_examples_to_generate": 12}
    )
    command = ["run", "vqvae", "--data", data, "--config", write_config(config)]
    assert "dog/3.png" in cli(*command, status=2).err
    for run, workers in (("run", 0), ("undisturbed", 3)):
        cli(
            *command,
            "--dir",
            run,
            *sets("dataset.on_unreadable=replace", f"trainer.num_parallel={workers}"),
        )
    assert stats("run", "replaced_images") == [1, 1]
    assert same()


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ("trainer.phases=[{epochs: 1}, {epochs: 1, batch_size: 16}]",),
        ("trainer.accumulation_steps=2", "trainer.cpu_towers=2"),
        ("trainer.type=parameter-server", "trainer.cpu_towers=2"),
    ],
)
def test_prefetching_to_the_device_changes_no_bit(more, cli, stop_after):
    cli(*toy("Normalised", *more, dir="undisturbed"))
    stop_after(3)
    for status in (143, 0):
        cli(*toy("Normalised", *more, "trainer.prefetch_to_device=true"), status=status)
    assert same()


def test_prefetching_to_the_device_takes_every_step_before_an_unreadable_image(cli):
    data = class_folders("data")
    (data / "train/dog/3.png").write_bytes(b"junk")
    config = write_config(tiny_config("vqvae", trainer={"batch_size": 1, "steps_per_epoch": 12}))
    for run, on in (("undisturbed", False), ("run", True)):
        flags = ["--dir", run, *sets(f"trainer.prefetch_to_device={on}")]
        assert (
            "dog/3.png"
            in cli("run", "vqvae", "--data", data, "--config", config, *flags, status=2).err
        )
    assert variables("run")["global_step"] > 0
    np.testing.assert_equal(variables("run"), variables("undisturbed"))


@pytest.mark.slow
def test_under_prefetching_a_callback_sees_the_steps_own_input_and_can_take_no_batch(cli, spawn):
    cli(*toy("Peeking", "trainer.prefetch_to_device=true"))
    np.testing.assert_array_equal(*np.load("peeked.npy"))
    process = spawn(
        *toy(
            "Peeking",
            "trainer.prefetch_to_device=true",
            "model.gain=2",
            "trainer.max_epochs=1",
            dir="b",
        )
    )
    assert process.wait() == 1
    assert "must feed a value" in process.output


def test_a_live_run_refuses_a_second_launch_and_a_killed_one_does_not(cli, spawn):
    process = spawn(*toy("Linear", *LONG, "trainer.max_epochs=100000"))
    process.wait_until(Path("run/checkpoint").exists)
    os.kill(process.pid, signal.SIGSTOP)
    for extra in ([], ["--force"]):
        assert "another process" in cli(*toy("Linear", *LONG), *extra, status=2).err
    assert json.loads(cli("status", "run", "--json").out)[0]["state"] == "running"
    assert json.loads(cli("eval", "run", "--json").out)["count"] == 13
    process.kill()
    assert json.loads(cli("status", "run", "--json").out)[0]["reason"] == "killed"
    assert "Finished" in cli(*toy("Linear", *LONG)).err


@pytest.mark.slow
def test_a_finished_run_does_nothing_and_more_epochs_extend_it_even_after_a_move(cli):
    cli(*toy("Linear", "trainer.max_epochs=4", dir="undisturbed"))
    cli(*toy("Linear", dir="old [é] *place"))
    before = contents("old [é] *place")
    assert "is finished" in cli(*toy("Linear", dir="old [é] *place")).err
    assert contents("old [é] *place") == before
    Path("old [é] *place").rename("run")
    cli(
        "run",
        json.loads(Path("run/manifest.json").read_text())["experiment"],
        "--dir",
        "run",
        "--config",
        "run/config.json",
        *sets("trainer.max_epochs=4"),
    )
    assert same()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("trainer.seed=1", "trainer.seed: was 0, is now 1"),
        ("trainer.batch_size=4", "was 8, is now 4"),
        ("trainer.optimizer=rmsprop", "was adam"),
        (None, "train data"),
    ],
)
def test_a_change_that_alters_the_result_is_refused_unless_it_is_allowed(
    change, shown, cli, monkeypatch
):
    cli(*toy("Linear"))
    before = contents("run")
    if not change:
        monkeypatch.setenv("TOY_DATA", "other")
    command = toy("Linear", "trainer.max_epochs=3", *filter(None, [change]))
    message = cli(*command, status=2).err
    assert shown in message
    assert "--allow-changes" in message
    assert contents("run") == before
    assert "resuming at step 8" in cli(*command, "--allow-changes").err
    assert "is finished" in cli(*command).err


@pytest.mark.slow
def test_the_runs_own_checkpoint_wins_over_load(cli, stop_after):
    cli(*toy("Linear", "trainer.seed=5", dir="source"))
    cli(*toy("Linear", dir="undisturbed"), "--load", "source")
    stop_after(2)
    cli(*toy("Linear"), "--load", "source", status=143)
    shutil.rmtree("source")
    cli(*toy("Linear"), "--load", "source")
    assert same()


@pytest.mark.slow
def test_a_run_with_every_recipe_killed_within_and_between_phases_ends_bit_identical(
    cli, spawn, stop_after
):
    recipe = (*EVERY_RECIPE, "trainer.checkpoint_every_steps=1")
    cli(*toy("Normalised", *recipe, dir="undisturbed"))
    assert stats("undisturbed", "epoch_num") == [1, 2, 3, 4, 5]
    stop_after(3, 8, 14)
    for _ in range(2):
        cli(*toy("Normalised", *recipe), status=143)
    process = spawn(*toy("Normalised", *recipe))
    process.wait_until(lambda: status()["epochs"] >= 2)
    process.kill()  # while it builds the second phase's graph
    if status()["global_step"] < 14:
        cli(*toy("Normalised", *recipe), status=143)
    cli(*toy("Normalised", *recipe))
    assert same()
    assert not np.array_equal(variables("run")["average/linear/W"], variables("run")["linear/W"])
