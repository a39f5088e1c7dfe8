"""--data A --data B."""

import json
from pathlib import Path

import numpy as np
import pytest

import launcher
from launcher.config.schema import BoxDataset, DatasetSettings, MaskDataset
from launcher.core.errors import InputError
from launcher.dataflows.boxes import box_source
from launcher.dataflows.datasets.load import RunData, load_dataset
from launcher.dataflows.datasets.splits import EditedFile, Purpose
from launcher.dataflows.examples import BOXES, LABEL, MASK
from tests.harness import box_layouts as layouts
from tests.harness.compare_runs import differences
from tests.support import class_folders, flip_a_bit, picture, save_image, tiny_config, write_config


def joined(target, *paths, purpose=Purpose.TRAIN):
    settings = {LABEL: DatasetSettings, MASK: MaskDataset, BOXES: BoxDataset}[target]
    return load_dataset(settings(path=paths[0], more_paths=paths[1:]), target, purpose)


def table(root, rows):
    for seed, (file, _) in enumerate(rows):
        save_image(Path(root, file), picture(100 + seed))
    Path(root, "labels.csv").write_text("file,label\n" + "".join(f"{a},{b}\n" for a, b in rows))
    return Path(root)


def test_classes_are_joined_by_name_and_published_validation_stays():
    first = class_folders("a", ["cat", "dog"], count=2)
    second = table("b", [("0.png", "dog"), ("1.png", "ant"), ("2.png", "ant")])
    data = joined(LABEL, first, second)
    assert data.class_names == ("cat", "dog", "ant")
    assert data.train.labels.tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert (data.train.image(5) == picture(101)).all()
    assert data.val.labels.tolist() == [0, 0, 1, 1]
    assert len(joined(LABEL, first, second, purpose=Purpose.EVAL_EXTERNAL).val) == 4 + 3

    flip_a_bit("b/1.png")
    with pytest.raises(EditedFile, match=r"b/1\.png"):
        data.train.image(5)


def test_a_copy_of_a_validation_image_in_the_other_set_does_not_train():
    first, second = class_folders("a", count=2), table("b", [("0.png", "dog"), ("1.png", "cat")])
    Path("b/0.png").write_bytes(Path("a/val/dog/0.png").read_bytes())
    train = joined(LABEL, first, second).train
    assert [train.name(at) for at in range(4, len(train))] == ["1.png"]


def test_boxes_of_two_formats_are_joined(monkeypatch):
    ours, theirs = layouts.photos(), [x._replace(number=x.number + 20) for x in layouts.photos(1)]
    layouts.coco(Path("a"), ours)
    names, other = layouts.CLASSES, ["émeu", "yak", "no"]
    monkeypatch.setattr(layouts, "CLASSES", other)
    layouts.voc(Path("b"), theirs)
    data = joined(BOXES, Path("a"), Path("b"))
    assert data.class_names == (*names, "yak")
    wanted = [(x, own) for photos, own in ((ours, names), (theirs, other)) for x in photos[:6]]
    assert len(data.train) == len(wanted)
    for at, (photo, own) in enumerate(wanted):
        objects = box_source(data.train).objects(data.train.rows[at])
        found = [
            (data.class_names[x], *box) for x, box in zip(objects.labels, objects.boxes.tolist())
        ]
        assert found == [(own[label], *box) for label, *box in photo.boxes]
        assert data.train.image(at).shape[:2] == (photo.height, photo.width)


def masks(root, values, names=(), seed=0):
    for at, split in enumerate(["train", "val"]):
        save_image(f"{root}/{split}/images/0.png", picture(seed + at, (16, 16)))
        save_image(f"{root}/{split}/masks/0.png", np.resize(np.uint8(values), (16, 16)))
    if names:
        Path(root, "class_names.txt").write_text("\n".join(names))
    return Path(root)


def test_backgrounds_are_one_class_and_a_changed_name_is_an_edit():
    sets = masks("a", [0, 1], ["background", "cat"]), masks("b", [0, 1], ["_background_", "dog"], 2)
    data = joined(MASK, *sets)
    assert data.class_names == ("background", "cat", "dog")
    Path("b/class_names.txt").write_text("_background_\ncat")
    dataset = MaskDataset(path=sets[0], more_paths=sets[1:])
    again = load_dataset(dataset, MASK, Purpose.TRAIN, run=RunData(data.record, is_started=True))
    assert "b/train/masks/0.png" in again.changes[0]


def test_arrays_need_one_scale_and_groups_must_be_in_each_set():
    for name, highest in (("a", 4000), ("b", 1000)):
        pixels = np.random.default_rng(0).integers(0, highest, (10, 8, 8), np.uint16)
        np.savez(name, x=pixels, y=np.arange(10) % 2)
    with pytest.raises(InputError, match=r"(?s)dataset\.bit_depth.*12 bits.*10 bits"):
        joined(LABEL, Path("a.npz"), Path("b.npz"))

    first = table("c", [("0.png", "cat,x"), ("1.png", "dog,y")])
    Path("c/labels.csv").write_text("file,label,person\n0.png,cat,x\n1.png,dog,y")
    dataset = DatasetSettings(path=first, more_paths=(class_folders("d"),), group_column="person")
    with pytest.raises(InputError, match=r"no table of \S*d has the column person"):
        load_dataset(dataset, LABEL, Purpose.TRAIN)


def test_masks_are_relabelled_by_name():
    first = masks("a", [0, 1, 2, 255], ["sky", "road", "car"])
    sets = masks("b", [0, 1, 2], ["car", "bus", "sky"], 2), masks("c", [0, 255], ["sky", "bus"], 4)
    data = joined(MASK, first, *sets)
    assert data.class_names == ("sky", "road", "car", "bus")
    found = [data.val.image_source.annotation(row).values[0, :4].tolist() for row in range(3)]
    assert found == [[0, 1, 2, 255], [2, 3, 0, 2], [0, 3, 0, 3]]


@pytest.mark.slow
def test_a_run_on_joined_masks_scores_each_set_by_its_own_names():
    sets = [masks("a", [0, 1], ["sky", "road"]), masks("b", [0, 1, 1], ["car", "sky"], 2)]
    config = tiny_config("segmentation", trainer={"max_epochs": 1, "batch_size": 2})
    launcher.run("segmentation", config=config, data=sets, dir="run")
    same = masks("same", [2, 0, 0], ["sky", "road", "car"], 2)
    assert launcher.evaluate("run", data="b") == launcher.evaluate("run", data=same)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda: masks("b", [0, 1, 2], ["x", "y", "z"]), "whether their classes have names"),
        (lambda: masks("b", [0, 255]), "b: only 0 and 255"),
        (lambda: Path("b/../a"), "twice"),
        (lambda: "mnist", "cannot be joined"),
    ],
)
def test_data_that_may_mean_different_things_is_refused(second, message, cli):
    Path("b").mkdir()
    flags = ["--data", masks("a", [0, 1, 2]), "--data", second()]
    assert message in cli("run", "segmentation", *flags, status=2).err


def test_a_run_on_joined_data_resumes_bit_for_bit_and_evaluates(cli, stop_after):
    class_folders("a", splits=["train"])
    table("b", [(f"{at}.png", "ant") for at in range(9)])
    command = ["run", "resnet", "--config", write_config(tiny_config("resnet")), "--data=a"]
    cli(*command, "--data=b", "--dir=whole")
    stop_after(3)
    cli(*command, "--data=b", "--dir=run", status=143)
    cli(*command, "--dir=run", status=2)
    cli(*command, "--data=b", "--dir=run")
    assert differences(Path("whole"), Path("run")) == []
    assert json.loads(cli("eval", "run", "--json").out)["count"] == 2
    each = [json.loads(cli("eval", "run", "--json", f"--data={x}").out)["count"] for x in "ab"]
    assert each == [1, 1]  # only those that were held out
    assert "ant" in cli("check-data", "a", "--data=b").out
