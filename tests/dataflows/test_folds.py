"""The test split, eval --split, and cross-validation."""

import json
import statistics
from pathlib import Path

import numpy as np
import pytest

from launcher import InputError
from launcher.config.schema import DatasetSettings
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL
from tests.harness.layouts import put_table
from tests.support import class_folders, picture, save_image, sets, stats

TINY = sets("model.depth=8", "trainer.batch_size=2", "trainer.max_epochs=1")
TINY += sets("trainer.steps_per_epoch=1")


def opened(purpose=Purpose.TRAIN, **keys):
    return load_dataset(DatasetSettings(path="data", **keys), LABEL, purpose)


def names(split):
    return {split.name(index) for index in range(len(split))}


def patients(title="patient"):
    """Write 24 images of 8 patients, who have 1 to 5 each."""
    class_folders("data", count=12, splits=[""])
    files = [f"{label}/{number}.png" for number in range(12) for label in ("cat", "dog")]
    of_file = dict(zip(files, np.repeat(range(8), [1, 5, 2, 4, 3, 3, 5, 1]).tolist()))
    put_table("data/about.csv", [("file", title), *of_file.items()])
    return of_file


def test_folds_cover_the_training_split_once_and_alike_in_each_class():
    class_folders("data", count=6)
    folds = [opened(folds=3, fold=fold) for fold in range(3)]
    assert sorted(name for data in folds for name in names(data.val)) == sorted(
        names(opened().train)
    )
    for data in folds:
        assert np.bincount(data.val.labels).tolist() == [2, 2]
        assert len(names(data.train) - names(data.val)) == len(data.train) == 8
        assert data.test.fingerprint() == opened().val.fingerprint()
    assert names(opened(Purpose.VALIDATE, folds=3, fold=1).val) == names(folds[1].val)


@pytest.mark.parametrize(
    "keys", [{"train_val_split": 0.25}, *({"folds": 3, "fold": n} for n in range(3))]
)
def test_a_patient_is_on_one_side(keys):
    of_file, data = patients(), opened(group_column="Patient", **keys)
    train, val = ({of_file[name] for name in names(split)} for split in data.splits)
    assert (train & val, train | val) == (set(), set(range(8)))
    assert len(val) >= 2


def test_a_column_of_folds_is_honoured():
    of_file = patients("kfold")
    assert {of_file[name] for name in names(opened(fold=3).val)} == {3}
    assert len(opened(fold=3).train) == 20


def test_published_folds_that_divide_a_patient_are_refused():
    of_file = patients()

    def sides(column, **keys):
        put_table(
            "data/about.csv", [("file", "case", "fold"), *zip(of_file, of_file.values(), column)]
        )
        data = opened(group_column="case", **keys)
        return [{of_file[name] for name in names(split)} for split in data.splits]

    assert sides([patient % 2 for patient in of_file.values()]) == [{1, 3, 5, 7}, {0, 2, 4, 6}]
    with pytest.raises(InputError, match=r"group_column: .* several of the data's folds"):
        sides([0, 1] * 12)
    train, val = sides([0, 1] * 12, folds=3)
    assert (train & val, train | val) == (set(), set(range(8)))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"group_column": "donor"}, "no table .* has the column donor"),
        ({"group_column": "patient", "folds": 9}, "only 8 groups"),
        ({"fold": 1}, "Set dataset.folds too"),
        ({"split_column": "usage"}, "has the column usage"),
    ],
)
def test_folds_that_cannot_be_honoured_are_refused(keys, expected):
    patients()
    with pytest.raises(InputError, match=expected):
        opened(**keys)


def test_the_test_split_stays_apart_and_eval_picks_a_split(cli):
    for count, split in enumerate(("Valid", "Test", "Train"), 1):
        for number in range(2 * count):
            name = f"data/{split}/{('cat', 'dog')[number % 2]}/{number}.png"
            save_image(name, picture(10 * count + number))
    lines = cli("run", "resnet", "--data=data", "--dir=run", *TINY).err
    assert "(format folders); 6 training and 2 validation examples; 4 test examples" in lines
    assert "classes (2): cat, dog" in lines

    def count(split):
        return json.loads(cli("eval", "run", "--json", "--split", split).out)["count"]

    assert [count(split) for split in ("train", "validation", "test")] == [6, 2, 4]
    assert "should be train, val or test" in cli("eval", "run", "--split=all", status=2).err
    Path("data/Valid").rename("elsewhere")
    assert count("test") == 4
    assert "missing files (2): cat/0.png, dog/1.png" in cli("eval", "run", status=2).err
    assert (
        "has no test split" in cli("eval", "run", "--split=test", "--data=elsewhere", status=2).err
    )


@pytest.mark.slow
def test_a_sweep_gives_the_mean_and_the_deviation_over_the_folds(cli):
    class_folders("data", count=3, splits=[""])
    sweep = ("sweep", "vae", "--data=data", "--dir=sweep", "--json", "--parallel=2", *TINY[1:])
    (row,) = json.loads(cli(*sweep, *sets("dataset.folds=2", "model.num_hiddens=4")).out)
    scores = [stats(f"sweep/fold={fold}", row["metric"])[0] for fold in range(2)]
    assert (row["folds"], row["seeds"], len(set(scores))) == (2, 1, 2)
    assert (row["mean"], row["std"]) == (statistics.fmean(scores), statistics.stdev(scores))
