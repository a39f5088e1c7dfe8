"""`dataset.format` overrules the guess."""

import json
from pathlib import Path

import numpy as np
import pytest

from launcher import InputError
from launcher.config.schema import DatasetSettings, MaskDataset
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL, MASK
from tests.support import class_folders, picture, save_image, sets


def images(name, path="data"):
    return load_dataset(DatasetSettings(path=path, format=name), LABEL, Purpose.TRAIN)


def masks(name):
    return load_dataset(MaskDataset(path="data", format=name), MASK, Purpose.TRAIN, instances=True)


def test_the_named_format_chooses_among_data_in_one_folder():
    class_folders("data", ("a", "b"), 2, [""])
    Path("data/labels.csv").write_text("file,label\na/0.png,x\na/1.png,y\nb/0.png,y\n")
    np.savez("data/set.npz", images=picture(0), labels=np.arange(12) % 3)
    with pytest.raises(InputError, match="set dataset.format"):
        images(None)
    assert images("folders").class_names == ("a", "b")
    assert images("Table").class_names == ("x", "y")
    assert images("npz").class_names == ("0", "1", "2")


def test_classes_called_image_and_mask_are_classes_if_the_format_says_so(cli):
    class_folders("data", ("image", "mask"), 2, [""])
    assert images("folders").class_names == ("image", "mask")
    found = json.loads(cli("check-data", "data", "--json", *sets("dataset.format=folders")).out)
    assert list(found["classes"]) == ["image", "mask"]


def test_splits_may_differ_in_format_unless_one_is_named():
    save_image("data/val/images/a.png")
    save_image("data/val/masks/a.png", np.zeros((12, 12), np.uint8))
    Path("data/train").mkdir()
    np.save("data/train/b.npy", np.ones((12, 12, 4), np.int32))
    assert [split.name(0) for split in masks(None).splits] == ["b.npy", "a.png"]
    with pytest.raises(InputError, match="val does not fit the format hovernet-patches"):
        masks("hovernet-patches")
    np.save("data/val/c.npy", np.zeros((12, 12, 4), np.int32))
    assert [split.name(0) for split in masks("hovernet-patches").splits] == ["b.npy", "c.npy"]


@pytest.mark.parametrize(
    ("name", "path", "expected"),
    [
        ("foldres", "data", "there is no format foldres. Did you mean folders"),
        ("pascal-voc", "data", "pascal-voc gives masks"),
        ("folders", None, "built-in data has no format"),
        *(
            (name, "data", f"data does not fit the format {name}, which expects")
            for name in ("cifar10", "table", "idx", "tfrecord", "tar", "npz")
        ),
    ],
)
def test_a_format_that_cannot_be_honoured_is_refused(name, path, expected):
    class_folders("data", count=1)
    with pytest.raises(InputError, match=f"dataset.format: .*{expected}"):
        images(name, path)
