"""Instance masks and keypoints: their metrics, predictions and exports."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import launcher
from launcher.models.pose import _is_upright, _Search
from launcher.models.regions import Grid, SharedMaps
from tests.harness import box_layouts
from tests.harness import object_layouts as layouts
from tests.models.test_detection import computed
from tests.support import assert_close, tiny_config

PHOTOS, SIGMAS = box_layouts.photos(counts=(48, 12, 4)), [0.1, 0.2, 0.15]
KINDS = {"instances": ("segm", "mask_"), "pose": ("keypoints", "keypoint_")}
both = pytest.mark.parametrize("name", KINDS)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """Gives a folder with COCO data of triangles, of which one is a crowd, and a run on it."""
    folders = {}

    def learn(name):
        if name not in folders:
            folder = folders[name] = tmp_path_factory.mktemp(name)
            layouts.coco(folder / "data", PHOTOS, name == "pose")
            (file,) = folder.glob("data/annotations/*val2017.json")
            file.write_text(file.read_text().replace('"iscrowd": 0', '"iscrowd": 1', 1))
            model = {"num_hiddens": 8, "stem_stride": 2, "min_stride": 4, "pyramid_channels": 16}
            model |= {"learning_rate": 0.005, "min_score": 0.02, "score_threshold": 0.2}
            config = tiny_config(
                name,
                dataset={"path": str(folder / "data"), "flip": "horizontal"},
                model=model | ({"keypoint_sigmas": SIGMAS} if name == "pose" else {}),
                trainer={"steps_per_epoch": 300, "max_epochs": 1},
            )
            launcher.run(name, config=config, dir=folder / "run")
        return folders[name]

    return learn


@pytest.mark.slow
@both
def test_predicts_results_score_in_pycocotools_what_eval_reports(name, learned, cli):
    folder, (kind, prefix) = learned(name), KINDS[name]
    scores = json.loads(cli("eval", folder / "run", "--json", "--sheet", "sheet.png").out)
    assert 0.05 < scores[f"{prefix}map"] < scores[f"{prefix}map50"]
    assert scores[f"{prefix}map_low"] < scores[f"{prefix}map"] < scores[f"{prefix}map_high"]
    cli("predict", folder / "run", folder / "data/val2017", "--out", "out")
    truth = COCO(next(folder.glob("data/annotations/*val2017.json")))
    for own_kind, own_prefix in (("bbox", ""), (kind, prefix)):
        evaluation = COCOeval(truth, truth.loadRes("out/coco-results.json"), own_kind)
        evaluation.params.kpt_oks_sigmas = np.array(SIGMAS)
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
        names = ["map", "map50", "map75", *(f"ap/{each}" for each in box_layouts.CLASSES)]
        theirs = [*evaluation.stats[:3], *evaluation.eval["precision"][..., 0, -1].mean((0, 1))]
        assert [scores[own_prefix + each] for each in names] == pytest.approx(theirs, abs=1e-9)

    results = json.loads(Path("out/coco-results.json").read_text())
    sure = [found for found in results if found["score"] >= 0.2]
    rows = list(csv.DictReader(Path("out/detections.csv").read_text().splitlines()))
    assert len(rows) == len(sure) > 0
    for row, found in zip(rows, sure):
        if name == "pose":
            assert float(row["nose_y"]) == pytest.approx(found["keypoints"][4], abs=0.01)
        else:
            assert int(row["area"]) == coco_mask.area(found["segmentation"])
    cli("predict", folder / "run", folder / "data/val2017", "--out", "out")  # over its own files


@pytest.mark.slow
@both
def test_the_onnx_export_gives_the_checkpoints_outputs_and_its_score(name, learned, cli):
    run = learned(name) / "run"
    flags = ["--format", "onnx", "--out", "x.onnx", "--data", learned(name) / "data"]
    lines = cli("export", run, *flags).out.splitlines()
    score = f"{launcher.evaluate(run)[KINDS[name][1] + 'map']:.4f}"
    assert [line.split()[3] for line in lines[-2:]] == [score, score]
    files = [layouts.save(photo, "images") for photo in PHOTOS[1:8]]
    images = np.stack([np.asarray(Image.open(file).resize((32, 32))) for file in files])
    wanted = launcher.load(run)(images)
    own = wanted["keypoints" if name == "pose" else "masks"]
    assert own[wanted["classes"] >= 0].any()
    assert not own[wanted["classes"] < 0].any()
    found = onnxruntime.InferenceSession("x.onnx").run(list(wanted), {"image": images})
    assert_close(dict(zip(wanted, found)), wanted, 1e-3)


@pytest.mark.slow
@both
@pytest.mark.parametrize("write", layouts.LAYOUTS[1:3])
def test_the_same_data_in_another_format_scores_alike(name, write, learned):
    """The keypoints are in another order, and so are labelme's classes."""
    run, key = learned(name) / "run", KINDS[name][1] + "map"
    layouts.cvat(Path("reference"), PHOTOS, name == "pose")
    write(Path("other"), PHOTOS, name == "pose")
    scores = [launcher.evaluate(run, data=data)[key] for data in ("reference", "other")]
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0] > 0.05


def test_other_data_is_matched_by_the_keypoints_names(trained, cli):
    def evaluated(names, order):
        box, points = [2, 2, 60, 60], np.array([[30, 5, 2], [50, 30, 2], [30, 50, 2], [5, 30, 2]])
        entry = {"id": 1, "image_id": 1, "category_id": 1, "bbox": box}
        tree = {
            "images": [
                {"id": 1, "file_name": box_layouts.Photo("", 0, 64, 64, []).save("data").name}
            ],
            "categories": [{"id": 1, "name": "disc", "keypoints": names}],
            "annotations": [entry | {"keypoints": points[order].ravel().tolist()}],
        }
        Path("data/val.json").write_text(json.dumps(tree))
        model = open_for_evaluation(str(trained("pose")), Request(data="data"), None)[0].model
        return model.truth(0)[0].keypoints[0].tolist() == points.tolist()

    from launcher.assembly.request import Request
    from launcher.inference.trained import open_for_evaluation

    assert evaluated(["left", "top", "bottom", "right"], [3, 0, 2, 1])
    assert evaluated(["1", "2", "3", "4"], [0, 1, 2, 3])
    with pytest.raises(launcher.InputError, match=r"model.keypoint_names lacks:\n  tail"):
        evaluated(["left", "top", "tail", "right"], [3, 0, 2, 1])


@pytest.mark.parametrize(
    ("key", "problem"),
    [
        ("model.keypoint_sigmas=[0.1,0.2]", "has 2 values, for 4 keypoints"),
        ("dataset.flip_idx=[0,1,1,3]", "should have each of 0 to 3 once"),
        ('model.skeleton=[["top","tail"]]', "there is no keypoint tail"),
    ],
)
def test_keys_that_do_not_fit_the_keypoints_are_refused(key, problem, cli):
    assert problem in cli("run", "pose", "--dir", "run", "--set", key, status=2).err


def test_sampling_a_ramp_gives_the_places_of_the_grid():
    ramp = np.float32(np.add.outer(np.arange(6) * 100, np.arange(8)) * 4 + 202)[None, None]

    def build():
        rows, columns = SharedMaps(tf.constant(ramp), 4).samplers(
            Grid.over(tf.constant([3.0, 5, 23, 9]), 2)
        )
        return tf.matmul(rows @ ramp[0, 0], columns, transpose_b=True)

    np.testing.assert_allclose(computed(build), [[608, 618], [808, 818]])


def test_a_guess_picks_its_own_objects_peak_from_the_shared_heatmap():
    y, x = np.mgrid[:40, :40] * 2 + 1.0
    peaks = np.array([[25.3, 30.8], [52.6, 41.1]])
    heatmap = np.log(sum(np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b in peaks) + 1e-9)

    def build():
        boxes = tf.constant([[[15.0, 15, 65, 65]] * 2])
        search = _Search(SharedMaps(tf.constant(np.float32(heatmap[None, None])), 2), boxes)
        guesses = tf.constant(np.float32(np.add(peaks, [[3, -2], [-3, 2]]))[None, :, None])
        return search.mean(tf.exp(search.log_shares(guesses)))[0]

    np.testing.assert_allclose(computed(build)[0, :, 0], peaks, atol=0.3)


def test_objects_are_turned_all_ways_only_if_the_data_has_them_so():
    rng = np.random.default_rng(0)

    def animals(degrees):
        """A head, a tail and a foot, which face left or right."""
        places = np.array([1, -1, 1j]) + rng.normal(0, 0.1, (200, 3))
        places = np.where(rng.random((200, 1)) < 0.5, places, -places.conj())
        places = places * np.exp(1j * np.radians(rng.uniform(-degrees, degrees, (200, 1))))
        return np.dstack([places.real, places.imag, np.full(places.shape, 2)])

    assert _is_upright(animals(30))
    assert not _is_upright(animals(180))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segmentation", "hovernet"])
def test_models_of_masks_train_on_polygons_and_match_other_datas_classes_by_name(name, cli):
    layouts.coco(Path("data"), PHOTOS)
    layouts.labelme(Path("other"), PHOTOS)
    launcher.run(name, config=tiny_config(name, dataset={"path": "data"}), dir="run")
    own = launcher.evaluate("run")
    assert any(key.endswith("/émeu") for key in own)
    text = Path("data/annotations/instances_val2017.json")
    text.write_text(
        text.read_text()
        .replace('"id": 2, "name"', '"id": 99, "name"')
        .replace('"category_id": 2,', '"category_id": 99,')
    )
    Path("data/annotations/instances_train2017.json").unlink()
    for data in ("other", "data"):
        assert launcher.evaluate("run", data=data) == pytest.approx(own, nan_ok=True)


@pytest.mark.slow
@both
def test_an_edited_mask_or_keypoint_is_noticed(name, cli):
    layouts.labelme(Path("data"), PHOTOS[:8], name == "pose")
    config = tiny_config(name, dataset={"path": "data"}, trainer={"max_epochs": 1})
    launcher.run(name, config=config, dir="run")
    file = Path(f"data/train/{PHOTOS[1].stem}.json")
    tree = json.loads(file.read_text())
    tree["shapes"][0]["points"][1 - (name == "pose")][0] -= 1  # which leaves the box as it is
    file.write_text(json.dumps(tree))
    with pytest.raises(launcher.InputError, match=PHOTOS[1].stem):
        launcher.run(name, config=config, dir="run", set=["trainer.max_epochs=2"])
