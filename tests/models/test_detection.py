"""The detector: its metric, suppression, losses, predictions and exports."""

import csv
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import precision_recall_curve

import launcher
from launcher.callbacks.metrics.boxes import AveragePrecision
from launcher.config.schema import BoxDataset
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import BOXES, CROWD, DIFFICULT, PLAIN
from launcher.distributed.devices import Devices
from launcher.inference.export.formats import FORMATS
from launcher.inference.export.graph import Served
from launcher.models.detectors.pyramid import Cells, assign
from launcher.models.layers.detection import suppress
from tests.harness import box_layouts as layouts
from tests.support import (
    assert_close,
    eagerly,
    sets,
    stats,
    tiny_config,
    variables,
    write_config,
)

PHOTOS = layouts.photos(counts=(48, 12, 4))


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A run that has learned to find rectangles in images of many sizes, beside its COCO data."""
    folder = tmp_path_factory.mktemp("learned")
    layouts.coco(folder / "data", PHOTOS)
    config = tiny_config(
        "detection",
        dataset={"path": str(folder / "data"), "flip": "horizontal"},
        model={"num_hiddens": 8, "stem_stride": 2, "min_stride": 4, "pyramid_channels": 16}
        | {"learning_rate": 0.005, "min_score": 0.02, "score_threshold": 0.2},
        trainer={"steps_per_epoch": 400, "max_epochs": 1},
    )
    launcher.run("detection", config=config, dir=folder / "run")
    return folder


def computed(build):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(build())


def scored(*arguments, **options):
    return measured(*arguments, **options).scores()


def measured(truths, detections, names=("a", "b"), limit=None):
    """Each image's truth is rows of (box, label, kind), and its detections (box, label, score)."""
    metric = AveragePrecision(names, limit)
    true, found = (
        BOXES.batch([np.array(rows, float).reshape(-1, 6) for rows in images])
        for images in (truths, detections)
    )
    kinds = (true[..., 5] == kind for kind in (CROWD, DIFFICULT))
    metric.measure(
        found[..., :4], found[..., 5], found[..., 4], true[..., :4], true[..., 4], *kinds
    )
    return metric


def test_the_confusion_matrix_and_the_counts_of_a_worked_image():
    at = [(100 * place, 0, 100 * place + 50, 50) for place in range(5)]
    truth = [(*at[0], 0, PLAIN), (*at[1], 0, PLAIN), (*at[2], 1, PLAIN), (*at[3], 1, DIFFICULT)]
    found = [
        (*at[1], 1, 0.9),
        (*at[3], 1, 0.9),
        (*at[4], 0, 0.8),
        (*at[0], 0, 0.7),
        (*at[4], 1, 0.1),
    ]
    metric = measured([truth, []], [found, []])
    scores = metric.scores()
    assert scores["f1_threshold"] == pytest.approx((0.7 + 0.1) / 2)
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx([1 / 3] * 3)
    assert metric.confusion().tolist() == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]
    counts = [metric.example_values()[name].tolist() for name in ("hits", "false_alarms", "misses")]
    assert counts == [[1, 0], [2, 0], [2, 0]]


def test_cocos_sample_detections_score_what_cocos_own_evaluation_gives(public_data):
    file = public_data / "coco-eval/instances_val2014_100.json"
    Path("instances.json").write_bytes(file.read_bytes())
    for image in json.loads(file.read_text())["images"]:
        Image.new("1", (image["width"], image["height"])).save(image["file_name"], "PNG")
    data = load_dataset(
        BoxDataset(path=Path("instances.json").absolute()), BOXES, Purpose.EVAL_EXTERNAL
    )
    source = data.val.image_source
    labels = {source.ids[0].categories[name]: label for label, name in enumerate(data.class_names)}
    detections = {ids.image: [] for ids in source.ids}
    results = file.with_name("instances_val2014_fakebbox100_results.json")
    for found in json.loads(results.read_text()):
        x, y, width, height = found["bbox"]
        row = [x, y, x + width, y + height, labels[found["category_id"]], found["score"]]
        detections[found["image_id"]].append(row)
    truths = [np.column_stack(source.objects(row)[:3]) for row in range(100)]
    scores = scored(truths, detections.values(), data.class_names)
    assert (scores["map"], scores["map50"]) == pytest.approx((0.504581, 0.696973), abs=5e-7)


def test_a_crowd_takes_what_lies_in_it_and_a_difficult_object_all_that_fit_it():
    far, inner = [50, 50, 60, 60], [[0, 0, 5, 5, 0, 0.9], [5, 5, 9, 9, 0, 0.8]]
    hit = [*far, 0, 0.5]

    def ap(kind, detections):
        return scored([[[0, 0, 10, 10, 0, kind], [*far, 0, PLAIN]]], [[*detections, hit]])["map"]

    assert ap(CROWD, inner) == ap(DIFFICULT, []) == pytest.approx(1)
    assert ap(DIFFICULT, inner) == pytest.approx(1 / 3)
    assert ap(DIFFICULT, [[0, 0, 10, 10, 0, 0.9]] * 2) == pytest.approx(1)


def test_images_with_no_object_or_no_detection_count():
    box = [0, 0, 10, 10, 1]
    scores = scored([[[*box, PLAIN]]], [[]])
    assert scores.pop("f1_threshold") == 0.4
    assert set(scores.values()) == {0}
    assert {"map", "map50", "map75", "ap/b", "precision"} <= scores.keys()
    assert "ap/a" not in scores
    assert scored([[], [[*box, PLAIN]]], [[[*box, 0.9]], [[*box, 0.8]]])["ap/b"] == pytest.approx(
        0.5
    )


def test_equal_scores_rank_by_the_images_ids_as_in_pycocotools():
    box = [0, 0, 10, 10, 0]
    metric = measured([[], [[*box, PLAIN]]], [[[*box, 0.9]]] * 2)
    assert metric.scores()["map"] == pytest.approx(0.5)
    metric.image_ids = [10, 9]
    assert metric.scores()["map"] == pytest.approx(1)


CELLS, IOU = 60, 0.5


def suppression(boxes, logits, count=40):
    return suppress(boxes, logits, count, 8, IOU, 0.3)


def greedy(boxes, logits, count=40):
    """The boxes and classes that TensorFlow's own op keeps of one image, class by class."""
    kept = []
    for label, column in enumerate(logits.T):
        scores = np.where(column >= np.log(0.3 / 0.7), column, -np.inf)
        cells = tf.image.non_max_suppression(boxes, scores, count, IOU, -1e9).numpy()
        kept += [(-column[cell], cell, label) for cell in cells]
    return [[*boxes[cell], label] for _, cell, label in sorted(kept)[:count]]


def assert_greedy(found, boxes, logits):
    for image, wanted in enumerate(eagerly(lambda: list(map(greedy, boxes, logits)))):
        rows = np.column_stack([found["boxes"][image], found["classes"][image]]).tolist()
        assert rows == wanted + [[0, 0, 0, 0, -1]] * (40 - len(wanted))
        assert not found["scores"][image, len(wanted) :].any()


def crowd(seed, spread, levels):
    """Whole numbers give ties of scores and overlaps of just 0.5. The last image is one chain."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, spread, (3, CELLS, 2)) * rng.choice([1, 0.37])
    boxes = np.dstack([corners, corners + rng.integers(0, 12, corners.shape)])
    logits = rng.integers(-levels, levels, (3, CELLS, 2)) * 3 / levels - rng.choice([0, 0, 9])
    boxes[2] = np.arange(CELLS)[:, None] * [2, 0, 2, 0] + [0, 0, 10, 10]
    logits[2, :, 0] = np.linspace(3, 1, CELLS)
    return np.float32(boxes), np.float32(logits)


@pytest.fixture(scope="module")
def suppression_graph():
    with tf.Graph().as_default() as graph:
        sizes = {"cell_boxes": 4, "logits": 2}
        inputs = [tf.compat.v1.placeholder(tf.float32, [None, CELLS, sizes[n]], n) for n in sizes]
        outputs = [tf.identity(x, name).op.name for name, x in suppression(*inputs).items()]
    return Served(graph.as_graph_def(), list(sizes), outputs, {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["frozen", "onnx", "tflite"])
def test_suppression_equals_tensorflows_in_every_runtime(kind, suppression_graph):
    FORMATS[kind].write(suppression_graph, Path("model"))
    network = FORMATS[kind].open(suppression_graph, Path("model"), Devices(threads=1))

    @given(st.integers(0, 10**6), st.integers(1, 60), st.sampled_from([1, 4, 10**6]))
    def check(seed, spread, levels):
        inputs = crowd(seed, spread, levels)
        assert_greedy(network(*inputs), *inputs)

    check()


def test_a_tiny_object_gets_cells_and_a_crowd_is_no_background_of_its_class():
    centres = np.float32([[4, 4], [12, 4], [36, 4], [44, 4]])
    boxes = np.float32([[[9, 1, 11, 3], [32, 0, 48, 8], [-1] * 4]])

    def build():
        predicted = tf.constant(np.hstack([centres - 4, centres + 4])[None])
        cells = Cells(tf.zeros([1, 4, 2]), predicted, centres, np.full(4, 8, np.float32))
        return assign(
            cells, tf.constant(boxes), tf.constant([[0, 1, -1]]), tf.constant([[PLAIN, CROWD, -1]])
        )

    targets = computed(build)
    np.testing.assert_allclose(targets.scores[0], [[0, 0], [4 / 64, 0], [0, 0], [0, 0]], atol=1e-9)
    np.testing.assert_allclose(targets.box_weights[0], [0, 1, 0, 0], atol=1e-9)
    assert targets.counts[0].tolist() == [[1, 1], [1, 1], [1, 0], [1, 0]]
    weighted = computed(lambda: build().weighted((3, 5), tf.constant([[0, 1, -1]])))
    np.testing.assert_allclose(weighted.box_weights[0], [0, 3, 0, 0], atol=1e-9)
    assert weighted.counts[0].tolist() == [[3, 5], [3, 5], [3, 0], [3, 0]]


@pytest.mark.slow
def test_towers_and_accumulation_do_not_change_the_recipe():
    """The images have from no object to six, so no part of a batch has its share of them."""
    layouts.voc(Path("data"), PHOTOS[:16])
    recipe = {"optimizer": "momentum", "freeze": ["/bn/"], "max_epochs": 1, "steps_per_epoch": 2}
    config = tiny_config(
        "detection",
        dataset={"path": "data", "train_val_split": 0, "accept_missing": True},
        model={"learning_rate": 0.1},
        trainer=recipe | {"num_examples_to_generate": 0},
    )
    launcher.run("detection", config=config, dir="whole")
    parts = ["trainer.cpu_towers=2", "trainer.accumulation_steps=2"]
    launcher.run("detection", config=config, dir="parts", set=parts)
    assert stats("parts", "loss") == pytest.approx(stats("whole", "loss"), rel=1e-5)
    assert_close(variables("parts"), variables("whole"))


def test_predicts_results_score_in_pycocotools_what_eval_reports(learned, cli):
    scores = json.loads(cli("eval", learned / "run", "--json").out)
    assert scores["map50"] > 0.15  # so that what follows does not compare zeros
    cli("predict", learned / "run", learned / "data/val2017", "--out", "out")
    truth = COCO(learned / "data/annotations/instances_val2017.json")
    truth.dataset["info"] = {}
    evaluation = COCOeval(truth, truth.loadRes("out/coco-results.json"), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    assert [scores[name] for name in ("map", "map50", "map75")] == pytest.approx(
        evaluation.stats[:3], abs=1e-9
    )
    sizes = ("small", "medium", "large")
    names = [*(f"map_{size}" for size in sizes), "ar", *(f"ar_{size}" for size in sizes)]
    theirs = evaluation.stats[[3, 4, 5, 8, 9, 10, 11]]
    assert [scores.get(name, -1) for name in names] == pytest.approx(theirs, abs=1e-9)

    images = [found for found in evaluation.evalImgs if found and found["aRng"] == [0, 1e10]]
    confidence = np.concatenate([found["dtScores"] for found in images])
    is_hit = np.concatenate([found["dtMatches"][0] > 0 for found in images])
    objects = sum(len(found["gtIds"]) for found in images)
    hits, shown = is_hit[confidence >= 0.2].sum(), (confidence >= 0.2).sum()
    assert [scores["precision"], scores["recall"]] == pytest.approx([hits / shown, hits / objects])
    precision, recall, thresholds = precision_recall_curve(is_hit, confidence)
    recall = recall * is_hit.sum() / objects
    best = thresholds[np.nanargmax(2 * precision * recall / (precision + recall + 1e-12))]
    assert (confidence >= scores["f1_threshold"]).sum() == (confidence >= best).sum()

    results = json.loads(Path("out/coco-results.json").read_text())
    sure = [found for found in results if found["score"] >= 0.2]
    rows = list(csv.DictReader(Path("out/detections.csv").read_text().splitlines()))
    assert len(results) > len(rows) == len(sure) > 0
    for row, found in zip(rows, sure):
        assert row["class"] == truth.cats[found["category_id"]]["name"]
        assert float(row["right"]) == pytest.approx(found["bbox"][0] + found["bbox"][2], abs=0.01)
    for photo in layouts.of_split(PHOTOS, "val"):
        assert Image.open(f"out/{photo.stem}-overlay.png").size == (photo.width, photo.height)


def test_results_for_other_files_have_the_datas_category_ids_and_the_files_numbers(learned, cli):
    files = [photo.save("new") for photo in PHOTOS[1:4]]
    cli("predict", learned / "run", *files, "--out", "out")
    results = json.loads(Path("out/coco-results.json").read_text())
    assert {found["image_id"] for found in results} == {1, 2, 3}
    assert {found["category_id"] for found in results} == set(layouts.CATEGORY_IDS)


def test_other_data_is_matched_by_class_names_in_any_format(learned, cli, monkeypatch):
    own = launcher.evaluate(learned / "run")
    swapped = [
        photo._replace(boxes=[(2 - label, *box) for label, *box in photo.boxes]) for photo in PHOTOS
    ]
    monkeypatch.setattr(layouts, "CLASSES", layouts.CLASSES[::-1])
    layouts.yolo(Path("other"), swapped)
    for photo in PHOTOS:
        photo.save(f"other/images/{photo.split}")
    assert json.loads(
        cli("eval", learned / "run", "--data", "other", "--json").out
    ) == pytest.approx(own)
    Path("other/data.yaml").write_text("val: images/val\nnames: [no, yak, émeu]")
    assert "does not know:\n  yak" in cli("eval", learned / "run", "--data", "other", status=2).err


@pytest.mark.slow
def test_the_onnx_export_gives_the_checkpoints_boxes_and_its_map(learned, cli):
    flags = ["--format", "onnx", "--out", "x.onnx", "--data", learned / "data"]
    lines = cli("export", learned / "run", *flags).out.splitlines()
    score = f"{stats(learned / 'run', 'validation_map')[0]:.4f}"
    assert [line.split()[3] for line in lines[-2:]] == [score, score]
    files = [photo.save("images") for photo in PHOTOS[1:8]]
    images = np.stack([np.asarray(Image.open(file).resize((32, 32))) for file in files])
    wanted = launcher.load(learned / "run")(images)
    assert (wanted["classes"] >= 0).sum() > 10
    found = onnxruntime.InferenceSession("x.onnx").run(list(wanted), {"image": images})
    assert_close(dict(zip(wanted, found)), wanted, 1e-4)


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
@pytest.mark.cases(extended=["onnx"], slow=["tflite"])
def test_int8_keeps_the_map_and_leaves_the_boxes_in_float(kind, learned, cli):
    # The 48 training photos are scored: among the other 12, one swap of ranks costs 0.07 of map.
    other = {"train": "val", "val": "train", "test": "train"}
    layouts.coco(Path("data"), [photo._replace(split=other[photo.split]) for photo in PHOTOS])
    flags = ["--int8", "--int8-tolerance=1", "--data=data", "--out=x", "--format", kind]
    lines = cli("export", learned / "run", *flags).out.splitlines()
    before, after = (float(line.split()[3]) for line in lines[-3:-1])
    assert after == pytest.approx(before, abs=0.05) and before > 0.1
    assert not any("output error" in line or "%" in line for line in lines)
    images = np.stack([np.asarray(Image.open(each.save(".")).resize((32, 32))) for each in PHOTOS])
    served = Served(None, ["image"], ["boxes", "classes"], {})
    found = FORMATS[kind].open(served, Path("x"), Devices())(images)
    boxes = found["boxes"]
    assert len(np.unique(boxes)) > 256
    for own, labels in zip(boxes, found["classes"]):  # Suppression has left no duplicate.
        sized = np.hstack([own[:, :2], own[:, 2:] - own[:, :2]]).astype(float)
        overlaps = np.triu(mask.iou(sized, sized, [0] * len(own)), 1)
        assert (overlaps[(labels[:, None] == labels) & (labels >= 0)] < 0.601).all()


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
@pytest.mark.cases(extended=["onnx"], slow=["tflite"])
def test_a_quantization_aware_detector_exports_with_its_own_ranges(kind, trained, cli):
    flags = ["--int8", "--int8-tolerance=1", "--out=x", "--format", kind]
    assert "ranges that it learned" in cli("export", trained("detection/int8"), *flags).out


def test_other_orders_of_the_classes_keep_the_score_of_load(learned, monkeypatch):
    order = [2, 0, 1]
    monkeypatch.setattr(layouts, "CATEGORY_IDS", [layouts.CATEGORY_IDS[at] for at in order])
    layouts.coco(Path("data"), PHOTOS)
    config = {"trainer": {"max_epochs": 1, "steps_per_epoch": 1, "freeze": ["/bn/"]}}
    config["model"] = {"learning_rate": 1e-12, "max_detections": 10}
    (row,) = launcher.run("detection", config=config, data="data", dir="run", load=learned / "run")
    assert launcher.load("run").class_names == ("no", "émeu", "cat & dog")
    assert row["validation_map"] == pytest.approx(stats(learned / "run", "validation_map")[0])


@pytest.mark.slow
def test_a_data_set_of_detections_reads_back_as_they_were_found(learned, cli):
    files = [photo.save("photos") for photo in PHOTOS[1:8]]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(files[0]).rotate(90, expand=True).save("photos/turned.jpg", exif=exif)
    for _ in range(2):  # The second time replaces the first's files.
        cli("predict", learned / "run", "photos", "--format=coco", "--out=labelled")
    coco = COCO("labelled/annotations/instances_default.json")
    assert coco.dataset["info"]["labelled_by"]["weights"].startswith(str(learned / "run"))
    assert Path("labelled/images", files[0].name).is_file()
    assert Image.open("labelled/images/turned.png").size == Image.open(files[0]).size
    cli("predict", learned / "run", "photos")
    assert len(coco.anns) == len(Path("predictions/detections.csv").read_text().splitlines()) - 1

    result = cli("eval", learned / "run", "--data=labelled", "--json")
    assert "model-labelled" in result.err and json.loads(result.out)["f1"] == 1
    cli("run", "detection", "--data=labelled", "--data", learned / "data", "--dry-run")


@pytest.mark.slow
def test_a_student_learns_from_its_teacher_alone(learned, cli):
    """Its own labels are all in one corner, and it sees the images larger than the teacher does."""
    wrong = [each._replace(boxes=[(at, 0, 0, 3, 3) for at in range(3)]) for each in PHOTOS]
    layouts.coco(Path("data"), wrong)
    for file in (learned / "data").rglob("*.png"):
        Path("data", file.relative_to(learned / "data")).write_bytes(file.read_bytes())
    config = json.loads((learned / "run/config.json").read_text())
    config["trainer"] |= {"distillation": {"teacher": str(learned / "run"), "weight": 1}}
    config["model"]["image_shape"] = [48, 48]
    launcher.run("detection", config=config, data="data", dir="run")
    (teachers,) = stats(learned / "run", "validation_map50")
    assert launcher.evaluate("run", data=learned / "data")["map50"] > 0.6 * teachers > 0.1

    teacher = f"--set=trainer.distillation.teacher={learned / 'run'}"
    assert "lacks these classes" in cli("run", "detection", teacher, status=2).err


def grid_of_objects(folder, side):
    boxes = [(0, 4 * x, 4 * y, 4 * x + 3, 4 * y + 3) for x, y in np.ndindex(side, side)]
    splits = enumerate(["train", "val"])
    layouts.voc(Path(folder), [layouts.Photo(split, at, 64, 64, boxes) for at, split in splits])
    return folder


@pytest.mark.slow
def test_the_limit_on_detections_follows_the_data_and_a_run_keeps_its_own(cli):
    model = {"image_shape": [64, 64]}
    config = tiny_config("detection", model=model, trainer={"steps_per_epoch": 1, "max_epochs": 1})
    del config["model"]["max_detections"]
    sparse, crowded = grid_of_objects("sparse", 10), grid_of_objects("crowded", 12)
    launcher.run("detection", config=config, data=crowded, dir="run")
    assert launcher.load("run")(np.zeros((1, 64, 64, 3), np.uint8))["boxes"].shape == (1, 288, 4)
    assert launcher.evaluate("run")["map_limit"].startswith("288 detections")
    assert "100 detections, as in COCO" in launcher.evaluate("run", data=sparse)["map_limit"]

    launcher.run(
        "detection", config=config, data=crowded, dir="cut", set=["model.max_detections=100"]
    )
    launcher.run("detection", config=config, data=crowded, dir="cut")  # as after an upgrade
    assert launcher.evaluate("cut")["map_limit"].endswith("for up to 144 objects")
    more = grid_of_objects("more", 13)
    assert launcher.evaluate("cut", data=more)["map_limit"].startswith("338 detections")


@pytest.mark.slow
def test_a_perfect_detector_of_300_objects_scores_1_unless_cocos_limit_cuts_it():
    boxes = [[5 * number, 0, 5 * number + 4, 4, 0] for number in range(300)]
    truth, found = [[*box, PLAIN] for box in boxes], [[*box, 0.9] for box in boxes]
    assert scored([truth], [found])["map"] == pytest.approx(1)
    assert scored([truth], [found], limit=100)["map"] == pytest.approx(34 / 101)


def one_step(frozen, **dataset):
    trainer = {"max_epochs": 1, "steps_per_epoch": 1, "freeze": [frozen]}
    return {"dataset": dataset, "model": {"image_shape": [16, 16]}, "trainer": trainer}


@pytest.mark.slow
def test_load_takes_a_classifier_as_the_backbone(trained):
    source = trained("resnet") / "model-10"
    launcher.run("detection", config=one_step("^conv0/", limit_val=2), dir="run", load=source)
    assert (variables("run")["conv0/W"] == variables(source)["conv0/W"]).all()


def test_load_takes_a_detector_for_new_classes_and_the_cache_may_reduce_the_images(learned):
    boxes = [(1, 2, 2, 20, 20)]
    photos = [layouts.Photo(split, at, 30, 30, boxes) for at, split in enumerate(["train", "val"])]
    layouts.voc(Path("data"), photos)
    for file in Path("data").rglob("*"):
        os.utime(file, (0, 0))  # so that the cache need not wait for them to settle
    config = one_step("^encoder/", path="data", cache=16)
    launcher.run("detection", config=config, dir="run", load=learned / "run")
    name = "encoder/level0/conv0/W"
    assert (variables("run")[name] == variables(learned / "run")[name]).all()
    assert [key for key in launcher.evaluate("run") if key.startswith("ap/")] == ["ap/no"]


@pytest.mark.extended
def test_a_detector_survives_20_kills_bit_for_bit(survives_kills):
    layouts.coco(Path("data"), PHOTOS)
    config = write_config(tiny_config("detection", dataset={"path": "data"}))
    keys = ["steps_per_epoch=41", "max_epochs=14", "checkpoint_every_steps=7", "cpu_towers=2"]
    command = ["run", "detection", "--config", config, *sets(*(f"trainer.{key}" for key in keys))]
    survives_kills(command, 20)
