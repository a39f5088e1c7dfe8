"""The best score that a run claims is what `eval RUN` gives, whatever has happened to the run."""

import json
import re
import shutil
from pathlib import Path

import pytest

import launcher
from tests.harness.compare_runs import differences
from tests.support import (
    class_folders,
    flip_a_bit,
    sets,
    stats,
    tiny_config,
    toy,
    unpack_released,
    variables,
    write_config,
)
from tests.toys import GAN

EDITABLE = """
from tests.toys import Linear
class Mine(Linear):
    def network(self, x):
        return 1 * super().network(x)
"""


@pytest.fixture
def status(cli):
    return lambda run="run": json.loads(cli("status", run, "--json").out)[0]


@pytest.mark.slow
def test_weights_from_before_a_change_are_evaluated_under_their_own_config(cli, status):
    config = write_config(tiny_config("resnet", trainer={"max_epochs": 1, "steps_per_epoch": 12}))
    command = ["run", "resnet", "--dir", "run", "--config", config]
    cli(*command)
    first = launcher.evaluate("run")
    cli(
        *command, *sets("trainer.max_epochs=2", "model.pixel_mean=[30, -30, 30]"), "--allow-changes"
    )
    assert status()["best_epoch"] == 2
    assert launcher.evaluate("run/model-12") == first
    assert launcher.evaluate("run/model-24")["loss"] == pytest.approx(
        stats("run", "validation_loss")[1]
    )
    assert (
        "before model.pixel_mean changed"
        in cli("export", "run/model-12", "--format=npz", "--out=best.npz").err
    )
    assert launcher.evaluate("resnet", load="best.npz") == first


@pytest.mark.slow
def test_a_score_outlasts_a_change_of_the_augmentation_or_of_a_regulariser(cli, stop_after, status):
    command = ["run", "resnet", "--dir", "run", "--config", write_config(tiny_config("resnet"))]
    stop_after(6, 7)
    cli(*command, status=143)
    cli(*command, *sets("dataset.flip=false", "model.mixup=0"), "--allow-changes", status=143)
    assert status()["best_epoch"] == 1


@pytest.mark.slow
def test_an_earlier_checkpoint_follows_the_data_to_its_new_place(cli):
    command = ["run", "vqvae", "--dir", "run", "--config", write_config(tiny_config("vqvae"))]
    cli(*command, "--data", class_folders("data"))
    Path("data").rename("moved")
    cli(*command, "--data", "moved", *sets("trainer.max_epochs=3"))
    assert launcher.evaluate("run/model-5")["loss"] == pytest.approx(
        stats("run", "validation_loss")[0]
    )


@pytest.mark.slow
def test_a_score_of_other_code_is_withdrawn_as_the_start_begins(cli, status, stop_after):
    Path("a.py").write_text(EDITABLE)
    cli("run", "a.py:Mine", "--dir", "run")
    old = variables("run/min-validation_loss")
    Path("a.py").write_text(EDITABLE.replace("1 *", "-30 *"))
    command = ["run", "a.py:Mine", "--dir", "run", *sets("trainer.max_epochs=3"), "--allow-changes"]
    stop_after(9)
    cli(*command, status=143)
    assert status()["best_value"] is None
    assert "model-9" in cli("eval", "run").err
    (aside,) = Path("run/superseded").glob("*/min-validation_loss.index")
    assert (variables(aside.with_suffix(""))["linear/W"] == old["linear/W"]).all()
    cli(*command)
    losses = stats("run", "validation_loss")
    assert losses[2] > losses[1]
    assert status()["best_value"] == losses[2] == pytest.approx(launcher.evaluate("run")["loss"])


@pytest.mark.slow
def test_a_new_teacher_is_not_forgotten_when_its_first_start_saves_nothing(cli):
    for seed in (1, 2):
        cli(*toy("Linear", f"trainer.seed={seed}", dir=f"teacher{seed}"))
    cli(*toy("Linear", "trainer.distillation.teacher=teacher1"))
    change = ("trainer.distillation.teacher=teacher2", "trainer.max_epochs=3")
    cli(*toy("Linear", *change, "model.bad_step=9"), "--allow-changes", status=1)
    cli(*toy("Linear", *change), "--allow-changes")
    assert (
        variables("run")["upstream/teacher/linear/W"] == variables("teacher2")["linear/W"]
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("keep", [2, 5], ids=["its original is dropped", "its original is kept"])
def test_a_rollback_brings_back_the_best_of_the_steps_that_remain(keep, cli, status):
    recipe = ("model.scores=[0.4, 0.6, 0.7, 0.2]", f"trainer.max_to_keep={keep}")
    cli(*toy("Scripted", *recipe, "trainer.max_epochs=4"))
    shutil.copytree("run", "undisturbed")
    flip_a_bit("run/model-4.index")
    assert (
        "best validation_score is 0.4, from epoch 1"
        in cli(*toy("Scripted", *recipe, "trainer.max_epochs=3")).err
    )
    record = status()
    assert [record[key] for key in ("epochs", "max_epochs", "global_step", "best_epoch")] == [
        3,
        3,
        3,
        1,
    ]
    assert launcher.evaluate("run")["score"] == record["best_value"] == pytest.approx(0.4)
    assert variables("run/min-validation_score")["steps"] == 1
    cli(*toy("Scripted", *recipe, "trainer.max_epochs=4"))
    assert differences(Path("run"), Path("undisturbed")) == []


def test_a_rollback_takes_the_later_pictures_even_if_the_start_is_then_refused(cli, status):
    cli(*toy("Bumpy"))
    flip_a_bit("run/model-8.index")
    cli(*toy("Bumpy", "trainer.seed=1"), status=2)
    assert (status()["state"], status()["epochs"], status()["best_epoch"]) == ("stopped", 1, 1)
    assert [path.name for path in Path("run").glob("images*/*")] == ["epoch-0001-grey.png"]
    assert not Path("run/images.zip").exists()


@pytest.mark.slow
def test_eval_takes_the_original_of_a_damaged_best_copy(cli):
    cli(
        *toy(
            "Scripted",
            "model.scores=[0.4, 0.6, 0.7]",
            "trainer.max_epochs=3",
            "trainer.max_to_keep=1",
        )
    )
    flip_a_bit("run/min-validation_score.index")
    assert launcher.evaluate("run")["score"] == pytest.approx(0.4)


def test_a_best_score_whose_weights_are_all_lost_is_no_longer_claimed(cli, status):
    command = toy("Scripted", "model.scores=[0.4, 0.6]", "trainer.max_epochs=2")
    cli(*command)
    for name in ("min-validation_score", "model-1"):
        flip_a_bit(f"run/{name}.index")
    assert "name another, such as run/model-2" in cli("eval", "run", status=2).err
    assert "No good copy" in cli(*command).err
    assert status()["best_value"] is None


@pytest.mark.cases(slow=["stats.json"])
@pytest.mark.parametrize("name", ["status.json", "stats.json"])
def test_a_lost_status_or_stats_file_is_written_again(name, cli, status):
    command = toy("Scripted", "model.scores=[0.4, 0.6]", "trainer.max_epochs=2")
    cli(*command)
    before = status(), stats("run")
    Path("run", name).unlink()
    assert launcher.evaluate("run")["score"] == pytest.approx(0.4)
    cli(*command)
    assert (status(), stats("run")) == before


def test_a_run_that_release_0_1_0_changed_is_evaluated_under_each_checkpoints_config(cli, status):
    unpack_released()
    run, claimed = "faulty/changed", stats("faulty/changed", "validation_neg_elbo")[1]
    assert launcher.evaluate(run)["neg_elbo"] == pytest.approx(claimed, rel=1e-4)
    change = sets("model.noise_std=0.01", "trainer.max_to_keep=9")
    cli("run", "vae", "--dir", run, "--config", f"{run}/config.json", *change, "--allow-changes")
    assert launcher.evaluate(run)["neg_elbo"] == pytest.approx(status(run)["best_value"], rel=1e-4)
    assert status(run)["best_value"] == stats(run, "validation_neg_elbo")[2] > claimed


def test_a_run_that_release_0_1_0_rolled_back_gets_the_best_that_it_claims(cli, status):
    unpack_released()
    cli("config", "own_models.py:Regressor")  # which makes it trusted
    run = "faulty/rolled-back"
    assert (status(run)["best_epoch"], variables(f"{run}/min-validation_error")["global_step"]) == (
        2,
        12,
    )
    assert launcher.evaluate(run)["error"] == pytest.approx(status(run)["best_value"], rel=1e-4)
    cli(
        "run",
        "own_models.py:Regressor",
        "--dir",
        run,
        "--config",
        f"{run}/config.json",
        *sets("trainer.max_epochs=2"),
    )
    assert variables(f"{run}/min-validation_error")["global_step"] == 8


@pytest.mark.slow
def test_a_change_that_release_0_1_0_evaluated_under_is_not_undone(cli, status):
    unpack_released()
    run, manifest = "runs/vae", Path("runs/vae/manifest.json")
    content = json.loads(manifest.read_text())
    # As if the only start had resumed, with a change, just before the first evaluation.
    change = "model.loss_func: was mse, is now sigmoid_ce"
    content["starts"][0] |= {"global_step": 4, "changes": [change]}
    manifest.write_text(json.dumps(content))
    assert launcher.evaluate(run)["neg_elbo"] == pytest.approx(status(run)["best_value"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "still_counts"),
    [("model.gain=100", False), ("model.learning_rate=9", True), ("trainer.seed=1", True)],
)
def test_a_score_outlasts_only_a_change_that_cannot_alter_it(key, still_counts, cli, status):
    cli(*toy("Linear"))
    cli(*toy("Linear", key, "model.learning_rate=9", "trainer.max_epochs=3"), "--allow-changes")
    *earlier, last = stats("run", "validation_loss")
    assert last > max(earlier)
    assert status()["best_value"] == (min(earlier) if still_counts else last)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "scores", "best"),
    [("Tied", [0.9, 0.2, 0.5, 0.3], 2), ("Tied", [2, 1, 1, 3], 3), ("Maximised", [1, 2, 2, 1], 3)],
)
def test_a_tie_goes_to_the_lower_loss_and_then_to_the_later_step(model, scores, best, cli, status):
    for epochs in (2, 4):  # a restart must not forget the best checkpoint's loss
        cli(*toy(model, f"model.scores={scores}", f"trainer.max_epochs={epochs}"))
    assert status()["best_epoch"] == best
    (copy,) = Path("run").glob("m??-validation_*.index")
    assert variables(copy.with_suffix(""))["global_step"] == best


def test_an_adversarial_run_without_fid_stands_for_its_newest_checkpoint(cli, status):
    model = {"adversarial_weight": 0.5, "adversarial_start": 5, "discriminator_hiddens": 4}
    command = ["run", "vqvae", "--config", write_config(tiny_config("vqvae", model=model))]
    assert "eval uses the newest" in cli(*command, "--dir", "run").err
    assert "weights: run/model-10\n" in cli("eval", "run").err
    assert status()["best_value"] is None
    assert "model.fid" in cli(*command, *sets("trainer.early_stopping.patience=1"), status=2).err


@pytest.mark.parametrize("declared", [{}, {"best_metric": "loss"}])
def test_the_sum_of_a_gans_losses_selects_a_checkpoint_only_if_the_model_says_so(declared, status):
    launcher.run(type("Mine", (GAN,), declared), dir="run")
    lowest = min(stats("run", "validation_loss"))
    assert status()["best_value"] == (lowest if declared else None)


@pytest.mark.cases(
    slow=[
        "None-config.json",
        '{"launcher_fo-manifest.json',
        '{"launcher_fo-config.json',
        "{}-manifest.json",
        "{}-config.json",
    ]
)
@pytest.mark.parametrize("name", ["manifest.json", "config.json"])
@pytest.mark.parametrize("content", [None, '{"launcher_fo', "{}"])
def test_a_run_outlives_the_loss_of_its_manifest_or_its_config(name, content, cli, status):
    cli(*toy("Linear", "trainer.max_epochs=3", dir="undisturbed"))
    cli(*toy("Linear"))
    before, path = (status(), launcher.evaluate("run")), Path("run", name)
    whole = path.read_text()
    path.unlink()
    if content:
        path.write_text(content)
    assert (status(), launcher.evaluate("run")) == before
    cli(*toy("Linear"))
    assert path.read_text() == whole
    cli(*toy("Linear", "trainer.max_epochs=3"))
    assert differences(Path("run"), Path("undisturbed")) == []


def test_a_run_without_a_copy_of_its_damaged_manifest_is_told_how_to_get_its_weights(cli):
    expected = unpack_released()["vae"]["stats"]
    Path("runs/vae/manifest.json").write_text("{")
    for command in (["run", "vae"], ["eval", "runs/vae"]):
        cure = re.search("(--load .*) and, to train", cli(*command, status=2).err)[1]
    assert cure == "--load runs/vae/model-6 --config runs/vae/config.json"
    scores = json.loads(cli("eval", "vae", *cure.split(), "--json").out)
    assert scores["neg_elbo"] == pytest.approx(expected[1]["validation_neg_elbo"], rel=0.05)
