"""By default, nothing that validates or tests is trained on, and no test score decides anything."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from launcher import InputError
from launcher.config.schema import BoxDataset, DatasetSettings
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import BOXES, LABEL
from tests.harness import box_layouts
from tests.harness.layouts import Example, put, put_parquet, put_table, put_tar
from tests.support import class_folders, save_image, sets

# Image n shows patient n // 5, whose class is that number's parity.
IMAGES = [Example(number, "", "ab"[number // 5 % 2]) for number in range(50)]


def numbers(**keys):
    dataset = DatasetSettings(**{"path": "data", "train_val_split": 0.3} | keys)
    splits = load_dataset(dataset, LABEL, Purpose.TRAIN).by_name.items()
    return {key: [int(each.image(at)[0, 0, 0]) for at in range(len(each))] for key, each in splits}


def table():
    rows = [(put(f"data/{e.name}", e.png).name, e.label, e.number // 5, 1) for e in IMAGES]
    put_table("data/labels.csv", [("file", "label", "Patient ID", "study"), *rows])


def table_beside_folders():
    for each in IMAGES:
        put(f"data/{each.label}/{each.name}", each.png)
    rows = [(e.name, f"v{e.number // 5}", e.label) for e in IMAGES]
    put_table("data/about.csv", [("image", "video", "subject"), *rows])


def parquet():
    columns = {"image": [{"bytes": e.png} for e in IMAGES], "label": [e.label for e in IMAGES]}
    put_parquet("data/train.parquet", columns | {"slide": [e.number // 5 for e in IMAGES]})


def webdataset():
    records = (json.dumps({"label": e.label, "case_id": e.number // 5}).encode() for e in IMAGES)
    members = [[(e.name, e.png), (f"{e.name[:-4]}.json", text)] for e, text in zip(IMAGES, records)]
    put_tar("data/000.tar", [member for pair in members for member in pair])


def npz():
    Path("data").mkdir()
    arrays = {"images": [e.pixels for e in IMAGES], "labels": [e.label for e in IMAGES]}
    np.savez("data/set.npz", **arrays, subject=np.arange(50) // 5)


def roboflow():
    for e in IMAGES:
        put(f"data/train/{e.label}/{e.number // 10}_jpg.rf.{e.number:032x}.png", e.png)


def copies():
    for e in IMAGES:
        first = IMAGES[e.number // 5 * 5]
        save_image(f"data/{e.label}/{e.number}.{('png', 'bmp')[e.number % 2]}", first.pixels)


@pytest.mark.parametrize("keys", [{}, {"folds": 3}])
@pytest.mark.parametrize(
    "write", [table, table_beside_folders, parquet, webdataset, npz, roboflow, copies]
)
def test_a_patient_and_the_copies_of_an_image_stay_on_one_side(write, keys):
    write()
    for prevent_leaks in (True, False):
        found = numbers(prevent_leaks=prevent_leaks, **keys)
        train, val = ({number // 5 for number in found[side]} for side in ("train", "val"))
        assert train.isdisjoint(val) == prevent_leaks
        assert len(found["train"]) + len(found["val"]) == 50


def test_copies_and_named_groups_of_published_splits_are_not_trained_on():
    rows = [("file", "patient")]
    for split, some in (("train", IMAGES[:20]), ("val", IMAGES[19:22]), ("test", IMAGES[:1])):
        for at, e in enumerate(some):  # Names repeat in the splits.
            rows.append(
                (
                    put(f"data/{split}/{'ab'[at % 2]}/{at}.png", e.png).relative_to("data"),
                    e.number // 5,
                )
            )
    put_table("data/patients.csv", rows)
    assert sorted(numbers()["train"]) == list(range(1, 19))
    assert sorted(numbers(group_column="patient")["train"]) == list(range(5, 15))
    assert len(numbers(prevent_leaks=False)["train"]) == 20
    shutil.copytree("data/train", "data/val", dirs_exist_ok=True)
    with pytest.raises(InputError, match="All training images.*dataset.prevent_leaks"):
        numbers()


def test_an_image_with_boxes_that_two_splits_list_only_validates():
    photos = box_layouts.photos()
    box_layouts.yolo_with_lists(Path("data"), photos)
    put("data/train.txt", "\n".join(f"./images/{photo.stem}.png" for photo in photos))
    data = load_dataset(BoxDataset(path=Path("data").absolute()), BOXES, Purpose.TRAIN)
    assert [len(split) for split in data.by_name.values()] == [6, 4, 3]


@pytest.mark.parametrize(
    "splits",
    [
        {"split": ["train"] * 30 + ["valid"] * 15 + ["TEST"] * 5},
        {"train_idx": np.arange(35), "val_idx": np.arange(30, 45), "test_idx": np.arange(45, 50)},
        {"val_mask": (np.arange(50) >= 30) & (np.arange(50) < 45), "is_test": np.arange(50) >= 45},
    ],
)
def test_the_splits_in_an_npz_are_honoured(splits):
    np.savez("set.npz", x=[e.pixels for e in IMAGES], y=np.arange(50) % 2, **splits)
    wanted = {"train": range(30), "val": range(30, 45), "test": range(45, 50)}
    assert numbers(path="set.npz") == {key: list(each) for key, each in wanted.items()}


def test_a_test_split_with_one_label_throughout_is_kept_apart_but_not_scored():
    for e in IMAGES:
        put(f"data/train/{e.label}/{e.name}", e.png)
        e.number < 3 and put(f"data/test/a/{e.name}", e.png)
    assert numbers(train_val_split=0) == {
        "train": [e.number for e in sorted(IMAGES[3:], key=lambda e: e.label)],
        "test": [0, 1, 2],
    }
    with pytest.raises(InputError, match="Every test image has the label a"):
        load_dataset(DatasetSettings(path="data"), LABEL, Purpose.TEST)


def test_a_test_split_neither_validates_nor_if_it_is_watched_chooses_a_checkpoint(cli):
    class_folders("data", count=5, splits=("train", "test"))
    assert [len(each) for each in numbers().values()] == [7, 3, 10]
    run = ["run", "resnet", "--data=data", "--dir=run"]
    run += sets("model.depth=8", "dataset.watch_test=true", "trainer.num_examples_to_generate=0")
    assert (
        "by its test split" in cli(*run, *sets("trainer.early_stopping.patience=1"), status=2).err
    )
    assert "10 training and 10 validation" in cli(*run, *sets("trainer.max_epochs=2")).err
    assert "weights: run/model-2\n" in cli("eval", "run").err
