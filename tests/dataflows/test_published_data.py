"""Classes, splits and tables as data sets publish them, and what is said about the rest."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from launcher import InputError
from launcher.config.schema import DatasetSettings
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL
from tests.harness.layouts import Example, put, put_parquet, put_tar
from tests.support import picture, save_image, sets


def files(*names):
    """Write images that are numbered from 0."""
    for number, name in enumerate(names):
        put(f"data/{name}", Example(number, "", "").png)


def opened(purpose=Purpose.TRAIN, **keys):
    return load_dataset(
        DatasetSettings(**{"path": "data", "train_val_split": 0, "watch_test": True} | keys),
        LABEL,
        purpose,
    )


def found(**keys):
    """Return each split's images by their number, with their class."""
    data = opened(**keys)
    names = data.class_names + data.test_only_classes
    return {
        name: {
            int(split.image(at)[0, 0, 0]): None if split.labels is None else names[split.labels[at]]
            for at in range(len(split))
        }
        for name, split in data.by_name.items()
    }


def unused(**keys):
    return {str(Path(path).relative_to(Path("data").absolute())) for path in opened(**keys).unused}


def test_folders_named_by_whole_numbers_are_indices_but_years_are_names():
    files("002/a.png", "010/a.png", "001/a.png")
    assert opened().train.labels.tolist() == [1, 2, 10]
    assert opened(Purpose.EVAL_EXTERNAL).relabelled(["10", "02", "1"]).val.labels.tolist() == [
        2,
        1,
        0,
    ]
    Path("data/010").rename("data/2010")
    assert opened().class_names == ("001", "002", "2010")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cats_train", "cats_test", "dogs_train", "dogs_test"], ["train", "val", "train", "val"]),
        (["train.X1/cats", "val.X/cats", "train.X2/dogs", "val.X/dogs"], ["train", "val"] * 2),
        (["batch_1/cats", "batch_2/cats", "batch_1/dogs", "batch_2/dogs"], ["train"] * 4),
        (
            ["train/images/cats", "eval/cats", "train/images/dogs", "val/dogs"],
            ["train", "test", "train", "val"],
        ),
    ],
)
def test_the_folder_of_a_split_or_a_part_is_never_a_class(names, expected):
    files(*(f"{name}/a.png" for name in names))
    rows = {
        number: (split, label) for split, each in found().items() for number, label in each.items()
    }
    assert [rows[number] for number in range(4)] == list(zip(expected, ["cats"] * 2 + ["dogs"] * 2))


@pytest.mark.parametrize(
    "classes", [("bullet_train", "test_tube"), ("invalid", "valid"), ("dev", "ops")]
)
def test_a_class_may_sound_like_a_split(classes):
    files(*(f"{name}/a.png" for name in classes))
    assert found() == {"train": dict(enumerate(classes))}


def test_folds_with_their_own_splits_are_not_merged():
    files(*(f"fold{n}/{split}/cat/a.png" for n in (1, 2) for split in ("train", "val")))
    with pytest.raises(InputError, match="several folds"):
        opened()


@pytest.mark.parametrize(
    "tables",
    [
        {"a.csv": "img,kind,is_train\na,x,yes\nb,y,1\nc,x,0\n"},
        {
            "a.tsv": "id\tsrc\tclass\tset\n1\tC:\\i\\a.png\tx\ttrain\n"
            "2\tb.png\ty\ttrain\n3\tc.png\tx\tdev"
        },
        {
            "a.csv": "image,choice\n/up/1/0a1b2c3d-a.png,x\n/f/?d=i/b.png,y\nhttp://h/c.png,x",
            "val.txt": "c",
        },
        {
            "labels.txt": "a.png x\nb.png y\nc.png x",
            "eval_partition.txt": "a.png 0\nb.png 0\nc.png 1",
        },
        {"all.csv": "TRAIN,gs://b/a.png,x\nTRAIN,gs://b/b.png,y\nVALIDATION,gs://b/c.png,x"},
        {"train.lst": "0\tx\ti/a.png\n1\ty\ti/b.png", "val.lst": "2\tx\ti/c.png"},
        {"a.csv": "id,y\na,x\nb,y\nc,x", "splits.json": '{"train": ["a", "b"], "dev": ["c"]}'},
        {"a.csv": "id,y\na,x\nb,y\nc,x", "splits/v1/val.list": "c.png"},
        {"trainval.txt": "a x\nb y\nc x", "val.txt": "c x"},
        {"Training_set.csv": "file,y\na,x\nb,y", "Testing_set.csv": "file,y\nc,x"},
    ],
)
def test_tables_and_lists_give_their_labels_and_splits(tables):
    files("i/a.png", "i/b.png", "i/c.png")
    for name, text in tables.items():
        put(f"data/{name}", text)
    assert found() == {"train": {0: "x", 1: "y"}, "val": {2: "x"}}
    assert not unused()
    put("data/rows.csv", "file,label,top1\nc.png,0,1")  # an earlier eval --predictions
    assert found()["train"] == {0: "x", 1: "y"}


def test_stanford_dogs_lists_are_honoured():
    files("Images/x/a.png", "Images/y/b.png", "Images/x/c.png")
    put("data/Annotation/x/a", "<annotation/>")
    for split, listed in (("train", ["x/a.png", "y/b.png"]), ("test", ["x/c.png"])):
        scipy.io.savemat(f"data/{split}_list.mat", {"file_list": np.array(listed, object)[:, None]})
    assert found() == {"train": {0: "x", 1: "y"}, "val": {2: "x"}}


def test_a_list_may_name_folders():
    files("p1/a.png", "p1/b.png", "p2/a.png")
    put("data/a.csv", "file,label\np1/a,x\np1/b,y\np2/a,x")
    put("data/val.txt", "p2")
    assert found(format="table") == {"train": {0: "x", 1: "y"}, "val": {2: "x"}}


@pytest.mark.parametrize("test", ["image,site\nc,0", "image,label\nc,-1", "image,site,label\nc,0,"])
def test_a_test_table_without_labels_is_no_validation(test):
    files("train/a.png", "train/b.png", "test/c.png", "train/d.png")
    put("data/train.csv", "image,site,label\na,0,0\nb,1,1")
    put("data/test.csv", test)
    assert found() == {"train": {0: "0", 1: "1"}}
    assert "train/d.png" in unused()


def test_a_header_without_a_title_for_the_files_shifts_no_column():
    files("a.png", "b.png")
    put("data/attributes.txt", "2\nBald Male Young \na.png -1  1 -1\nb.png  1 -1 -1\n")
    assert found(label_column="Male") == {"train": {0: "1", 1: "-1"}}


def test_classes_that_seem_to_lie_one_level_deeper_need_the_key(cli):
    files("p1/cat/a.png", "p1/dog/a.png", "p2/cat/a.png")
    assert "dataset.class_folders" in cli("check-data", "data", status=2).err
    assert found(class_folders="outer") == {"train": {0: "p1", 1: "p1", 2: "p2"}}
    halves = found(class_folders="inner", folds=2).values()
    assert sorted(halves, key=len) == [{2: "cat"}, {0: "cat", 1: "dog"}]


def test_splits_inside_a_webdataset_shard_are_honoured():
    labels = {"train/0": '{"cls": "x"}', "train/1": '{"cls": "y", "split": "test"}', "val/2": '"x"'}
    members = [(f"{key}.json", text.encode()) for key, text in labels.items()]
    members += [(f"{key}.png", Example(int(key[-1]), "", "").png) for key in labels]
    put_tar("data/0.tar", members)
    assert found() == {"train": {0: "x"}, "val": {2: "x"}, "test": {1: "y"}}


def test_an_image_in_two_splits_is_not_trained_on(cli):
    files("x/a.png", "x/b.png", "y/c.png")
    put("data/split.csv", "file,split\na,train\nb,train\nc,train\nb,val")
    assert found() == {"train": {0: "x", 2: "y"}, "val": {1: "x"}}
    assert "listed in two splits" in cli("check-data", "data").err


def test_a_list_that_fits_several_images_is_refused():
    files("x/a.png", "y/a.png")
    put("data/val.txt", "a.png")
    with pytest.raises(InputError, match="val.txt: these match several images"):
        opened()


def test_a_missing_file_is_not_taken_from_another_folder():
    files("i/a.png", "j/b.png")
    put("data/a.csv", "file,label\ni/a.png,x\ni/b.png,y")
    with pytest.raises(InputError, match="line 3: i/b.png"):
        opened(format="table")


def test_a_flat_validation_folder_is_labelled_by_ones_own_list():
    files("train/cat/a.png", "train/dog/b.png", "val/a.png")
    put("data/val.txt", "a.png 1\n")
    assert found() == {"train": {0: "cat", 1: "dog"}, "val": {2: "dog"}}
    given = opened(Purpose.EVAL_EXTERNAL, path="data/val")
    assert (given.class_names, given.val.labels.tolist()) == (("0", "1"), [1])


def test_an_ambiguous_table_is_named_and_a_key_settles_it(cli):
    files("images_001/a.png", "images_002/b.png")
    put("data/meta.csv", "image_id,dx,sex,split\na,nv,f,train\nb,mel,m,train")
    error = cli("run", "resnet", "--data", "data", status=2).err
    assert "meta.csv: set dataset.label_column to its column of labels: dx, sex" in error
    assert found(label_column="DX") == {"train": {0: "nv", 1: "mel"}}


def test_what_is_not_read_is_named(cli):
    files("train/x/a.png", "train/y/b.png", "val/x/c.png", "test/d.png", "extra/e.png")
    put("data/sample_submission.csv", "id,label\nd,x")
    put("data/scores.csv", b"file,\0")
    put("data/README.txt", "Read me")
    put("data/x.json", '{"trainer": {}}')
    assert unused() == {"test", "extra", "sample_submission.csv", "scores.csv"}
    assert len(json.loads(cli("check-data", "data", "--json").out)["unused"]) == 4


def test_masks_beside_images_are_no_examples():
    files("a.png", "a_mask.png", "gas_mask.png")
    assert found() == {"train": {0: None, 2: None}}


def test_an_unknown_layout_says_what_was_found_and_what_is_nearest(cli):
    files("leftImg8bit/train/a.png")
    error = cli("run", "segmentation", "--data", "data", status=2).err
    for part in ("leftImg8bit/train/: a.png", "nearest format is cityscapes", "dataset.format"):
        assert part in error


def test_parquet_keeps_its_class_order_and_leaves_out_an_unlabelled_test_split():
    images = [{"bytes": Example(number, "", "").png, "path": "a"} for number in range(4)]
    features = {"kind": {"names": ["z", "a"]}}
    columns = {"image": images, "kind": [1, 0, 0, 1], "patient": list("ppqq")}
    put_parquet("data/train-0.parquet", columns, features, row_group_size=3)
    put_parquet("data/test-0.parquet", columns | {"kind": [-1] * 4}, features)
    assert (opened().class_names, unused()) == (("z", "a"), {"test-0.parquet"})
    halves = found(folds=2, group_column="patient").values()
    assert sorted(map(sorted, halves)) == [[0, 1], [2, 3]]
    put("data/train-1.parquet", b"PAR1")
    with pytest.raises(InputError, match="train-1.parquet: cannot be read"):
        opened()


def test_webdataset_keys_may_repeat_between_shards_and_labels_may_be_in_json():
    for number, label in enumerate("xy"):
        members = [
            ("0.json", json.dumps({"label": label}).encode()),
            ("0.png", Example(number, "", "").png),
        ]
        put_tar(f"data/train/{number:05d}.tar", members)
    assert found() == {"train": {0: "x", 1: "y"}}


def test_emnist_is_upright_and_has_26_letters():
    stored = np.uint8([[1, 2, 3], [4, 5, 6]])
    put(
        "data/emnist-letters-train-images-idx3-ubyte",
        struct.pack(">4I", 2051, 1, 2, 3) + stored.tobytes(),
    )
    put("data/emnist-letters-train-labels-idx1-ubyte", struct.pack(">2I", 2049, 1) + bytes([26]))
    data = opened()
    assert np.array_equal(data.train.image(0)[..., 0], stored.T)
    assert (len(data.class_names), data.class_names[data.train.labels[0]]) == (26, "z")


def test_check_data_measures_the_training_pixels_and_draws_a_sheet(cli):
    images = [picture(0, (5, 9)), picture(1, (12, 12)), np.full((3, 3), 9, np.uint8)]
    for number, image in enumerate(images):
        save_image(f"data/train/{'$a_b$' if number else 'c'}/{number}.png", image)
    save_image("data/val/c/0.png", np.full((4, 4, 3), (255, 0, 255), np.uint8))
    report = json.loads(cli("check-data", "data", "--json", "--sheet", "sheet.png").out)
    pixels = (
        np.concatenate([*(each.reshape(-1, 3) for each in images[:2]), np.full((9, 3), 9)]) / 255
    )
    assert report["pixel_mean"] == pytest.approx(pixels.mean(0))
    assert report["pixel_std"] == pytest.approx(pixels.std(0))
    assert (np.asarray(Image.open("sheet.png"))[..., :3] == (255, 0, 255)).all(2).sum() > 10_000
    assert "left alone" in cli("check-data", "data", "--sheet", "data/val/c/0.png", status=2).err


def test_numbered_classes_keep_the_order_that_a_run_has_stored():
    files(*(f"{label}/{number}.png" for label in (2, 10) for number in range(4)))
    data = load_dataset(DatasetSettings(path="data"), LABEL, Purpose.TRAIN, class_order=["10", "2"])
    assert data.class_names == ("10", "2")
    for split in data.splits:
        folders = [split.name(index).partition("/")[0] for index in range(len(split))]
        assert split.labels.tolist() == [int(folder == "2") for folder in folders]


@pytest.mark.slow
def test_num_labels_may_count_only_the_numbered_folders_that_there_are(cli):
    files(*(f"{label}/{number}.png" for label in (1, 2, 10) for number in range(2)))
    keys = sets("model.num_labels=3", "model.depth=8", "trainer.batch_size=2")
    lines = cli("run", "resnet", "--data=data", "--dry-run", *keys)
    assert "classes (3): 1, 2, 10" in lines.err + lines.out
