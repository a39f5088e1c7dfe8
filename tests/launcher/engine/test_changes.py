"""What may differ between two starts of a run, and what a model's own callbacks and optimiser may
do.
"""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.harness.compare_runs import differences
from tests.support import class_folders, sets, stats, tiny_config, toy, variables, write_config

EDITED = """
from tests.toys import Linear
GAIN, UNUSED = 1, 1
OTHER = 1
def scaled(x):
    return GAIN * x
class Mine(Linear):
    def network(self, x):
        return scaled(super().network(x))
"""


@pytest.mark.slow
def test_an_edit_of_the_models_code_is_refused_and_a_comment_or_a_move_is_not(cli):
    Path("a.py").write_text(EDITED)
    cli("run", "a.py:Mine")
    Path("b.py").write_text(EDITED.replace("OTHER = 1", "OTHER = 2  # new"))
    cli("run", "b.py:Mine", *sets("trainer.max_epochs=3"))
    Path("b.py").write_text(EDITED.replace("= 1, 1", "= 20, 1"))
    assert "the code of" in cli("run", "b.py:Mine", *sets("trainer.max_epochs=4"), status=2).err


def test_another_teacher_is_refused_and_the_same_one_elsewhere_is_not(cli):
    def student(teacher, epochs):
        return toy(
            "Linear", f"trainer.distillation.teacher={teacher}", f"trainer.max_epochs={epochs}"
        )

    for seed in (1, 2):
        cli(*toy("Linear", f"trainer.seed={seed}", dir=f"teacher{seed}"))
    cli(*student("teacher1", 1))
    Path("teacher1").rename("moved")
    cli(*student("moved", 2))
    assert (
        "trainer.distillation.teacher names has changed"
        in cli(*student("teacher2", 3), status=2).err
    )
    cli(*student("teacher2", 3), "--allow-changes")
    assert (
        variables("run")["upstream/teacher/linear/W"] == variables("teacher2")["linear/W"]
    ).all()


def test_scores_on_other_validation_data_do_not_compete(cli, monkeypatch):
    recipe = ("model.scores=[0.1, 0.5]", "trainer.early_stopping.patience=1")
    cli(*toy("Scripted", *recipe, "trainer.max_epochs=1"))
    monkeypatch.setenv("TOY_DATA", "other")
    assert (
        "Stopping early"
        not in cli(*toy("Scripted", *recipe, "trainer.max_epochs=2"), "--allow-changes").err
    )
    assert variables("run/min-validation_score")["steps"] == 2


@pytest.mark.slow
def test_a_new_optimiser_starts_fresh_even_if_its_first_start_saved_nothing(cli):
    cli(*toy("Linear"))
    shutil.copytree("run", "undisturbed")
    change = ("trainer.max_epochs=3", "trainer.optimizer=rmsprop")
    cli(*toy("Linear", *change, "model.bad_step=9"), "--allow-changes", status=1)
    for run in ("run", "undisturbed"):
        cli(*toy("Linear", *change, dir=run), "--allow-changes")
    assert variables("run")["optimizer/updates"] == 4
    assert differences(Path("run"), Path("undisturbed")) == []


def test_a_rate_that_a_stock_callback_has_set_outlasts_a_restart(cli, stop_after):
    cli(*toy("StockSchedule", "trainer.max_epochs=3", dir="undisturbed"))
    stop_after(10)
    cli(*toy("StockSchedule", "trainer.max_epochs=3"), status=143)
    cli(*toy("StockSchedule", "trainer.max_epochs=3"))
    assert variables("run")["learning_rate"] == pytest.approx(0.002)
    assert differences(Path("run"), Path("undisturbed")) == []
    assert (
        "both set"
        in cli(*toy("StockSchedule", "trainer.schedule.type=cosine", dir="other"), status=2).err
    )


@pytest.mark.slow
def test_a_models_own_optimiser_is_made_anew_for_each_phase(cli):
    cli(*toy("Adopted", "trainer.phases=[{epochs: 1, freeze: conv}, {epochs: 1}]"))
    assert stats("run", "epoch_num") == [1, 2]


def test_a_best_metric_that_no_evaluation_gives_ends_the_run_with_its_steps_saved(cli):
    assert "gave no validation_los," in cli(*toy("Misnamed"), status=2).err
    assert Path("run/model-4.index").exists()


def test_a_dry_run_builds_every_phase_and_fake_needs_no_validation(cli):
    phases = "trainer.phases=[{epochs: 1}, {epochs: 1, freeze: '.'}]"
    assert "no variable that may change" in cli(*toy("Linear", phases), "--dry-run", status=2).err
    cli(*toy("Linear", "trainer.early_stopping.patience=1"), "--fake")


@pytest.mark.slow
def test_one_ctrl_c_that_arrives_twice_still_saves(spawn):
    process = spawn(*toy("Gated"))
    process.wait_until(Path("waiting").exists)
    os.kill(process.pid, signal.SIGINT)
    time.sleep(0.002)
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(0.3)
    Path("open").touch()
    assert process.wait() == 130
    assert variables("run")["global_step"] == 1


@pytest.mark.slow
def test_moved_data_and_an_exported_npz_are_still_evaluated_on_the_held_out_images(cli):
    data = class_folders("data", count=20, splits=[""])
    cli(
        "run",
        "vqvae",
        "--data",
        data,
        "--config",
        write_config(tiny_config("vqvae")),
        "--dir",
        "run",
    )
    cli("export", "run", "--format", "npz", "--out", "model.npz")
    assert json.loads(cli("eval", "vqvae", "--load", "model.npz", "--json").out)["count"] == 4
    data.rename("moved")
    for limit, count in (("null", 4), (3, 3)):
        assert (
            json.loads(
                cli(
                    "eval", "run", "--data=moved", "--json", *sets(f"dataset.limit_val={limit}")
                ).out
            )["count"]
            == count
        )
