import json
from pathlib import Path

import numpy as np
import pytest

from launcher.cli.main import parser
from launcher.cli.sweep import space_of
from launcher.sweep.space import SpaceFlags
from tests.support import TOYS, picture, save_image


def trials(space):
    return [trial for draw in space.random_draws() for trial in space.trials(draw)]


def read(*flags):
    return space_of(parser().parse_args(["sweep", *flags]))


def test_random_trials_repeat_with_their_seed_and_more_of_them_keep_the_first():
    def draw(count, seed):
        drawn = ["model.learning_rate=loguniform(1e-5,1e-1)", "model.depth=choice(18,50)"]
        return trials(SpaceFlags(["model.image_shape=[8,8],[9,9]"], drawn, count, seed).read())

    assert draw(3, 0) == draw(200, 0)[:6] != draw(3, 1)
    assert len({trial.name for trial in draw(3, 0)}) == 6
    rates = [float(dict(trial.values)["model.learning_rate"]) for trial in draw(200, 0)]
    assert np.median(np.log10(rates)) == pytest.approx(-3, abs=0.4)


def test_a_space_in_a_file_is_that_of_the_same_flags_and_a_flag_replaces_its_key():
    Path("x.yaml").write_text(
        "sweep:\n"
        "  model:\n"
        "    depth: [18, 50]\n"
        "    learning_rate: loguniform(0.01, 1)\n"
        "  trainer.optimizer: [adam, momentum]\n"
        "  trainer.seed: [0, 1]\n"
    )
    common = ["--trials=2", "--grid=model.depth=34"]
    flags = ["--grid=trainer.optimizer=adam,momentum", "--seeds=0,1"]
    flags += ["--random=model.learning_rate=loguniform(0.01,1)"]
    assert trials(read("resnet", "--config=x.yaml", *common)) == trials(
        read("resnet", *common, *flags)
    )


def test_a_files_lists_sections_nulls_and_paths_reach_the_trial_as_in_any_config(cli):
    values = {
        "dataset.path": "my photos, 2024",
        "model.image_shape": [8, 9],
        "trainer.clip_norm": None,
        "trainer.freeze": ["conv0/*", "010"],
        "trainer.schedule": {"type": "cosine", "warmup": 0.5},
    }
    direct = {}
    for key, value in values.items():
        direct.setdefault(key.split(".")[0], {})[key.split(".")[1]] = value
    Path("sub").mkdir()
    Path("sub/direct.json").write_text(json.dumps(direct))
    Path("sub/x.json").write_text(json.dumps({"sweep": {k: [v] for k, v in values.items()}}))
    (trial,) = trials(read("resnet", "--config=sub/x.json"))
    sets = [f"--set={assignment}" for assignment in trial.assignments]
    swept = cli("config", "resnet", "--config=sub/x.json", *sets).out
    assert swept == cli("config", "resnet", "--config=sub/direct.json").out


RATE = "--random=model.learning_rate=loguniform(0.01,0.1) --trials=9"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "needs --grid"),
        ("--random=model.gain=loguniform(0,1) --trials=2", "above 0"),
        ("--random=model.gain=uniform(0,1)", "--trials"),
        ("--set=sweep.model.gain=3", "model.gain=3: should be uniform"),
        ("--set=sweep.model.gain=[]", "is empty"),
        ("--set=sweep=3", "should be a section"),
        ("--grid=model.gian=1,2", "Did you mean model.gain"),
        ("--grid=model.gain=1,2 --sampler=tpe", "Give --random"),
        ("--random=trainer.batch_size=int(0,500) --trials=9 --sampler=tpe", "batch_size=0"),
        ("--random=trainer.optimizer=choice(adam,momentum,x) --trials=1 --sampler=tpe", "'x'"),
        ("--grid=trainer.freeze=offset,nothing", "nothing matches no variable"),
        (f"{RATE} --halving=3", "at least 3 evaluations"),
        (f"{RATE} --halving=1", "at least 2"),
        (f"{RATE} --halving=2 --grid=trainer.max_epochs=2,4", "after the same epochs"),
        ("--seeds=0,1,2 --halving=2", "values to compare"),
    ],
)
def test_a_bad_search_is_refused_before_anything_is_written(flags, cause, cli):
    assert cause in cli("sweep", f"{TOYS}:Linear", *flags.split(), status=2).err
    assert not list(Path().iterdir())


def test_test_scores_steer_no_search(cli):
    for split in ("train", "test"):
        for index in range(8):
            save_image(
                f"data/{split}/{index % 2}/{index}.png", picture(index + 8 * (split == "test"))
            )
    flags = ["--data=data", "--set=dataset.watch_test=true", "--set=trainer.batch_size=2"]
    error = cli("sweep", "vae", *flags, *RATE.split(), "--halving=2", status=2).err
    assert "dataset.watch_test=false" in error


def test_trials_with_different_best_metrics_are_refused(cli):
    Path("mine.py").write_text(
        "from tests.toys import Linear\n"
        "class Mine(Linear):\n"
        "    best_metric = property(lambda self: 'loss' if self.settings.pull else 'logits')\n"
    )
    error = cli("sweep", "mine.py:Mine", "--grid=model.pull=0,1", status=2).err
    assert "min logits and min loss" in error
