"""What `eval` and training show of a model's mistakes."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn import metrics
from tensorpack import FullyConnected

import launcher
from launcher.callbacks.metrics.masks import Confusion
from launcher.callbacks.pictures import sample_grid
from launcher.inference import mistakes
from tests.support import ROOT, class_folders, stats, tiny_config, toy

PLANTED = f"{ROOT}/tests/planted.py:Planted"


@pytest.fixture
def captions(monkeypatch):
    """The lines below each cell of the latest sheet."""
    seen, draw = [], mistakes.captioned_grid

    def recording(cells, *rest):
        seen[:] = [cell.caption.split("\n") for cell in cells]
        return draw(cells, *rest)

    monkeypatch.setattr(mistakes, "captioned_grid", recording)
    return seen


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_the_table_and_the_sheet_of_four_classes(cli, captions):
    classes = ("ant", "bee", "cat", "dog")
    config = tiny_config("resnet", dataset={"path": str(class_folders("data", classes))})
    Path("config.json").write_text(json.dumps(config))
    err = cli("run", "resnet", "--config=config.json", "--dir=run").err
    assert "top5" not in err
    assert "_low" not in err
    best = json.loads(Path("run/status.json").read_text())["best"]["epoch_num"]
    in_training = captions[:]
    assert Path(f"run/images/epoch-{best:04d}-mistakes.png").exists()

    scores = json.loads(cli("eval", "run", "--json", "--predictions=rows.csv", "--sheet=s.png").out)
    rows = rows_of("rows.csv")
    assert scores["top1_error_low"] < scores["top1_error"] < scores["top1_error_high"]
    assert f"interval is {scores['top1_error_low']:.3g} to" in err
    assert {row["top5"] for row in rows} == {""}
    for row in rows:
        assert Path(row["path"]).is_file()
        assert row["label_name"] == Path(row["path"]).parent.name == classes[int(row["label"])]
        assert row["top1_name"] == classes[int(row["top1"])]
        assert float(row["loss"]) == pytest.approx(-np.log(float(row["label_probability"])), 1e-4)
    assert np.mean([float(row["loss"]) for row in rows]) == pytest.approx(scores["loss"])

    rows.sort(key=lambda row: -float(row["loss"]))
    assert len(captions) == len(rows) == 23
    for row, (name, _, truth, prediction) in zip(rows, captions):
        assert row["path"].endswith(name)
        assert truth == f"true: {row['label_name']}"
        assert prediction.startswith(f"predicted: {row['top1_name']} (")
    assert in_training == captions[:2]
    assert Image.open("s.png").width > 1000


@pytest.mark.parametrize(
    ("name", "figure", "is_ascending"),
    [
        ("segmentation", "miou", True),
        ("hovernet", "pq", True),
        ("vqvae", "loss", False),
        ("vae", "neg_elbo", False),
    ],
)
def test_the_sheet_begins_with_the_worst_example(
    name, figure, is_ascending, trained, cli, captions
):
    cli("eval", trained(name), "--sheet=sheet.png", "--predictions=rows.csv")
    values = sorted((float(row[figure]) for row in rows_of("rows.csv")), reverse=not is_ascending)
    shown = [float(lines[1].split()[-1]) for lines in captions]
    assert shown == pytest.approx(values[: len(shown)], rel=0.01)
    assert list(Path(trained(name), "images").glob("*-mistakes.png"))


def test_a_model_that_has_only_its_batchs_loss_gets_a_sheet_and_no_false_interval(cli, captions):
    cli("run", PLANTED, "--dir=run")
    assert "validation_loss_low" not in stats("run")[-1]
    scores = json.loads(cli("eval", "run", "--sheet=sheet.png", "--json").out)
    losses = [float(lines[1].split()[-1]) for lines in captions]
    assert len(set(losses)) > 8
    assert np.mean(losses) == pytest.approx(scores["loss"], rel=0.01)
    assert all(re.fullmatch(r"predicted: \w+ \(0\.\d+\)", lines[3]) for lines in captions)


class Parity(launcher.Examples):
    def __len__(self):
        return 16

    def load(self, index, rng):
        return np.full((8, 8, 3), 255 * (index % 2), np.uint8), index % 2, "ab"[index % 2]


class OneLogit(launcher.Experiment):
    defaults = {"model": {"learning_rate": 0.05}, "trainer": {"batch_size": 8, "max_epochs": 8}}

    def inputs(self):
        specs = ([None, 8, 8, 3], tf.uint8), ([None], tf.int32), ([None], tf.string)
        return [tf.TensorSpec(*spec, name) for spec, name in zip(specs, ("image", "label", "text"))]

    def dataflow(self, training):
        return Parity()

    def build_graph(self, images, labels, texts):
        logits = FullyConnected("linear", tf.cast(images, tf.float32) / 255 - 0.5, 1)
        loss = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits[:, 0])
        launcher.current_tower().report(logits=logits, loss=loss, loss_high=loss * 0 + 77)
        return tf.reduce_mean(loss)

    def metrics(self):
        return [launcher.Mean("loss_high", "loss")]


def test_one_logit_is_read_as_a_sigmoid_and_a_users_metric_keeps_its_name(captions):
    assert launcher.run(OneLogit, dir="run")[-1]["validation_loss_high"] == 77
    assert {(lines[2], lines[3][:12]) for lines in captions} == {
        (f"true: {label}", f"predicted: {label}") for label in (0, 1)
    }


def test_a_picture_that_fails_ends_no_run(capfd):
    class Undrawable(OneLogit):
        def outputs(self, names, *inputs):
            assert names is not None
            return super().outputs(names, *inputs)

    assert len(launcher.run(Undrawable, dir="run")) == 8
    assert capfd.readouterr().err.count("mistakes cannot be drawn") == 1


def test_what_cannot_be_drawn_is_refused(cli):
    cli(*toy("Linear"))
    assert "not a batch of images" in cli("eval", "run", "--sheet=sheet.png", status=2).err
    assert "should end in .png" in cli("eval", "run", "--sheet=sheet.jpg", status=2).err


def test_a_detector_keeps_the_threshold_of_its_best_checkpoint(trained, cli):
    run = trained("detection")
    best = json.loads((run / "status.json").read_text())["best"]["epoch_num"]
    row = stats(run)[best - 1]
    threshold = row["validation_f1_threshold"]
    assert threshold != 0.4
    scores = launcher.evaluate(run, predictions="rows.csv", sheet="sheet.png")
    assert scores["f1"] == pytest.approx(row["validation_f1"])
    hits, misses = (sum(int(x[key]) for x in rows_of("rows.csv")) for key in ("hits", "misses"))
    assert hits / (hits + misses) == pytest.approx(scores["recall"])
    assert launcher.evaluate(run, set=["model.score_threshold=0.99"])["recall"] == 0

    cli("export", run, "--format=frozen", "--out=model.pb")
    description = json.loads(Path("model.pb.json").read_text())
    assert description["score_threshold"] == threshold
    assert description["output_order"] == ["boxes", "scores", "classes", "count"]
    assert "-1" in description["outputs"]["classes"]["meaning"]
    assert description["preparation"]["input_size"] == [32, 32]
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    found = launcher.load(run)(image[None])
    assert found["count"] == (found["scores"] >= threshold).sum()
    Image.fromarray(image).save("image.png")
    cli("predict", run, "image.png", "--out=out")
    assert len(rows_of("out/detections.csv")) == found["count"]
    drawn = {path.stem[11:] for path in (run / "images").glob(f"epoch-{best:04d}-*")}
    assert drawn == {"confusion", "mistakes", "precision-recall", "truth-prediction"}


@pytest.mark.parametrize("count", [2, 4])
def test_sensitivity_and_specificity_equal_scikit_learns(count):
    truth, prediction = np.random.default_rng(0).integers(count, size=(2, 5, 9, 9))
    truth[:, 0] = -1
    metric = Confusion("abcd"[:count])
    metric.measure(truth, prediction)
    scores, pair = metric.scores(), (truth[truth >= 0], prediction[truth >= 0])
    np.testing.assert_array_equal(metric.sums["confusion"], metrics.confusion_matrix(*pair))
    wanted = {
        "sensitivity": metrics.recall_score(*pair, average=None),
        "specificity": [metrics.recall_score(*(x != c for x in pair)) for c in range(count)],
    }
    for name, each in wanted.items():
        assert [scores[f"{name}/{label}"] for label in "abcd"[:count]] == pytest.approx(each)
        assert scores[name] == pytest.approx(each[1] if count == 2 else np.mean(each))


def test_samples_stand_in_a_named_row_for_each_class():
    labels = np.array([0, 2, 0, 2, 0])
    images = np.broadcast_to(
        (50 + 50 * labels[:, None, None, None]).astype(np.uint8), (5, 64, 64, 1)
    )
    picture = sample_grid(images, labels, ["cat", "dog", "a very long\nname"])
    assert len(picture) == 2 * 66 + 2
    titles, grid = picture[:, :-200], picture[:, -200:, 0]
    assert grid[[34, 100], 34::66].tolist() == [[50, 50, 50], [150, 150, 255]]
    assert 0 < (titles[:67] < 128).sum() < (titles[67:] < 128).sum()
    assert sample_grid(images[:4], np.zeros(4, int), ["cat"]).shape[:2] == (134, 134)
