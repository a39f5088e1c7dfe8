"""Several labels an image, and numbers as targets."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import launcher
from launcher import InputError
from launcher.callbacks.metrics.labels import average_precision
from launcher.config.schema import DatasetSettings
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL
from tests.harness.layouts import put, put_table
from tests.support import picture, save_image, sets

CONFIG = {
    "model": {"depth": 8, "mixup": 0.2},
    "dataset": {"train_val_split": 0.25, "augmentation": "none"},
    "trainer": {"batch_size": 8, "max_epochs": 2, "steps_per_epoch": 20, "eval_batch_size": 5},
}


def targets(table, name="labels.csv", **keys):
    for stem in "abc":
        save_image(f"data/{stem}.png")
    put(f"data/{name}", table)
    data = load_dataset(
        DatasetSettings(path="data", train_val_split=0, **keys), LABEL, Purpose.TRAIN
    )
    return data.task, data.class_names, data.train.labels.tolist()


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        ("file,y,x\na,1,1\nb,1,0\nc,0,0", {}),
        ("file,tags\na,\"['x', 'y']\"\nb,['y']\nc,[]", {}),
        ("file,labels\na,y x\nb,y\nc,", {"task": "multi-label"}),
        ("file,labels\na,x|y\nb,y\nc,", {"task": "multi-label"}),
        ("file,label\na,x\nb,y\na,y\nc,", {"task": "multi-label"}),
        ("file,x,age,y\na,1,3,1\nb,0,4,1\nc,0,5,0", {"label_column": ["x", "y"]}),
    ],
)
def test_several_labels_as_tables_write_them(table, keys):
    assert targets(table, **keys) == ("multi-label", ("x", "y"), [[1, 1], [0, 1], [0, 0]])


@pytest.mark.parametrize(
    ("table", "keys", "expected"),
    [
        ("file,age\na,1.5\nb,-2\nc,3e1", {}, [[1.5], [-2], [30]]),
        ("file;age\na;1,5\nb;-2\nc;30", {}, [[1.5], [-2], [30]]),
        ("file,age\na,1\nb,2\nc,30", {"task": "regression"}, [[1], [2], [30]]),
        (
            "file,x,age\na,0,1\nb,4,2\nc,1,3",
            {"label_column": ["age", "x"]},
            [[1, 0], [2, 4], [3, 1]],
        ),
    ],
)
def test_numbers_as_tables_write_them(table, keys, expected):
    task, names, found = targets(table, **keys)
    assert (task, names[0], found) == ("regression", "age", expected)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("file;y\na;1,234\nb;2\nc;3", "decimals or thousands"),
        ("file,y\na,1\nb,inf\nc,2", "'inf' is not a plain"),
    ],
)
def test_doubtful_numbers_are_refused(table, expected):
    with pytest.raises(InputError, match=expected):
        targets(table, task="regression")


def test_one_odd_cell_does_not_turn_numbers_into_classes():
    assert targets("file,y\na,1.5\nb,\u22122\nc,3")[2] == [[1.5], [-2], [3]]
    with pytest.raises(InputError, match="'3 kg' is not a plain number"):
        targets("file,y\na,1.5\nb,3 kg\nc,3")


def test_cells_with_several_labels_get_their_task_or_a_question():
    assert targets("file,label\na,hot dog\nb,dog\nc,cat")[0] == "single-label"
    several = ("multi-label", ("cat", "dog"), [[1, 1], [0, 1], [1, 0]])
    assert targets("file,label\na,cat;dog\nb,dog\nc,cat") == several
    for table in ("a,cat dog\nb,dog\nc,cat", "a,cat|ox\nb,dog\nc,dog"):
        with pytest.raises(InputError, match="may hold several labels.*dataset.task"):
            targets(f"file,label\n{table}")


def test_average_precision_is_scikit_learns_with_ties():
    rng = np.random.default_rng(0)
    truth, scores = rng.random(200) < 0.3, rng.integers(0, 9, 200).astype(np.float32)
    assert average_precision(truth, scores) == pytest.approx(
        metrics.average_precision_score(truth, scores)
    )


def colours(cells):
    """Write 48 images of one colour each, and a table with `cells` of that colour."""
    found = np.random.default_rng(0).integers(0, 230, (48, 3))
    for number, colour in enumerate(found):
        save_image(f"data/{number}.png", np.uint8(colour + picture(number, (8, 8)) // 10))
    rows = [(number, *cells(colour)) for number, colour in enumerate(found)]
    put_table("data/labels.csv", [("id", "red", "green", "blue"), *rows])


def evaluated(cli, column):
    scores = json.loads(cli("eval", "run", "--json", "--predictions=rows.csv").out)
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    truth, found = (np.array([json.loads(row[name]) for row in rows]) for name in ("label", column))
    return scores, truth, found


def test_multi_label_learns_resumes_and_scores_as_scikit_learn_does(cli, resumes_exactly):
    colours(lambda colour: (colour > 115).astype(int))
    resumes_exactly("resnet", 7, config=CONFIG, data="data")
    scores, truth, found = evaluated(cli, "probabilities")
    assert scores["map"] == pytest.approx(metrics.average_precision_score(truth, found))
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth, found > 0.5, average="macro"))
    assert scores["f1_micro"] == pytest.approx(
        metrics.f1_score(truth, found > 0.5, average="micro")
    )
    assert scores["map"] > 0.9
    assert json.loads(Path("run/manifest.json").read_text())["best"] == {
        "metric": "map",
        "mode": "max",
    }
    save_image("red.png", np.full((8, 8, 3), (240, 0, 0), np.uint8))
    assert "red.png: red\n" in cli("predict", "run", "red.png").out


def test_regression_learns_and_scores_in_the_datas_units(cli):
    colours(lambda colour: 5000 + 10 * colour)
    launcher.run(
        "resnet",
        config=CONFIG,
        data="data",
        dir="run",
        set=["dataset.task=regression"],
    )
    scores, truth, found = evaluated(cli, "values")
    assert scores["mae"] == pytest.approx(abs(truth - found).mean(), rel=1e-4)
    assert scores["rmse/green"] == pytest.approx(
        np.sqrt(np.square(truth - found)[:, 1].mean()), rel=1e-4
    )
    assert scores["rmse"] < 0.6 * truth.std()
    assert launcher.load("run")(np.zeros((1, 8, 8, 3), np.uint8))["values"].max() < 6000


def test_a_model_of_one_class_an_image_refuses_such_data(cli, trained):
    colours(lambda colour: (colour > 115).astype(int))
    assert "is multi-label data" in cli("eval", trained("resnet"), "--data=data", status=2).err
    dry_run = ("--data=data", "--dry-run", *sets("trainer.batch_size=2"))
    assert "does not use the data's multi-label targets" in cli("run", "vae", *dry_run).err
