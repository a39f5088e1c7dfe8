"""Data that could be read in two ways is read in the right one, or refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from launcher import InputError
from launcher.config.schema import DatasetSettings, MaskDataset
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.opening import has_masks, open_dataset
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import LABEL, MASK
from launcher.dataflows.formats.masks import decode_mask
from tests.support import (
    class_folders,
    picture,
    save_image,
    sets,
    tiny_config,
    variables,
    write_config,
)

TWO_SQUARES = np.zeros((16, 16), np.uint8)
TWO_SQUARES[1:6, 1:6] = TWO_SQUARES[9:15, 9:15] = 255


def opened(path, purpose=Purpose.TRAIN):
    return load_dataset(DatasetSettings(path=path, train_val_split=0.25), LABEL, purpose)


def with_masks(mask, folders=("data/images", "data/masks")):
    for number in range(4):
        save_image(f"{folders[0]}/{number}.png", picture(number, mask.shape))
        save_image(f"{folders[1]}/{number}.png", mask)


def test_a_table_beside_folders_that_are_not_its_classes_is_never_passed_over():
    class_folders("data", ("site1", "site2"), 2, [""])
    rows = [(f"site{part}/{number}.png", part, number) for part in (1, 2) for number in (0, 1)]
    Path("data/a.csv").write_text(
        "file,label\n" + "".join(f"{file},{part}\n" for file, part, _ in rows)
    )
    assert opened("data").class_names == ("site1", "site2")
    Path("data/a.csv").write_text(
        "file,label\n" + "".join(f"{file},{number}\n" for file, _, number in rows)
    )
    with pytest.raises(InputError, match="a.csv: gives other classes"):
        opened("data")


@pytest.mark.parametrize("padding", range(3))
def test_a_long_table_is_found_wherever_its_characters_fall(padding):
    for name in "ab":
        save_image(f"data/{name}.png")
    text = f"file,label,note\na.png,x,{'.' * padding}{'猫' * 30_000}\nb.png,y,\n"
    Path("data/labels.csv").write_text(text, encoding="utf-8-sig")
    assert opened("data").class_names == ("x", "y")


def test_training_set_and_test_set_are_splits_and_a_wrapper_is_no_class(cli):
    assert opened(class_folders("a", splits=["training_set", "test_set"])).class_names == (
        "cat",
        "dog",
    )
    assert opened(class_folders("b", splits=["download/pets"])).class_names == ("cat", "dog")
    lone = class_folders("c", ["pets"], splits=[""])
    assert "only the class pets" in cli("run", "resnet", "--data", lone, status=2).err


def test_validation_that_shares_no_class_with_training_is_refused():
    class_folders(class_folders("data", splits=["train"]), ("Cats", "Dogs"), splits=["val"])
    with pytest.raises(InputError, match="none of the training classes"):
        opened("data")


def test_an_unlabelled_test_folder_gives_way_to_held_out_images():
    save_image(class_folders("data", splits=["train"]) / "test/0.png")
    assert (
        opened("data").val.labels.tolist()
        == opened("data", Purpose.VALIDATE).val.labels.tolist()
        == [0, 1, 1]
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
def test_images_of_zeros_and_ones_are_black_and_white(dtype):
    np.savez("data.npz", images=np.array([TWO_SQUARES > 0], dtype))
    assert np.array_equal(opened("data.npz").train.image(0)[..., 0], TWO_SQUARES)


def test_a_stray_npy_does_not_make_images_masks():
    np.save(save_image("data/0.png").with_name("mean.npy"), np.zeros(3))
    assert not has_masks(Path("data"))


def test_splits_inside_the_images_and_masks_folders_are_kept():
    with_masks(TWO_SQUARES, ("images/training", "annotations/training"))
    with_masks(TWO_SQUARES[:8], ("images/validation", "annotations/validation"))
    assert [split.image(3).shape[0] for split in open_dataset(Path(), MASK).splits] == [16, 8]


def test_a_turned_tiff_with_a_plain_mask_is_refused():
    exif = Image.Exif()
    exif[0x0112] = 3
    save_image("images/a.tif", picture(0, (16, 16)), exif=exif)
    save_image("masks/a.png", TWO_SQUARES)
    with pytest.raises(InputError, match="dataset.mask_orientation"):
        open_dataset(Path(), MASK).train.image_source.annotation(0)
    train = open_dataset(Path(), MASK, MaskDataset(mask_orientation="stored")).train
    assert np.array_equal(train.image(0), picture(0, (16, 16))[::-1, ::-1])
    assert np.array_equal(train.image_source.annotation(0).values, TWO_SQUARES[::-1, ::-1])


def test_shades_of_grey_are_refused_as_labels_and_read_by_a_colour_table(cli):
    with_masks(np.uint8([[0, 128, 255] * 4] * 12))
    assert "dataset.colours" in cli("run", "segmentation", "--data=data", status=2).err
    greys = [(value,) * 3 for value in (0, 128, 255)]
    assert decode_mask(Path("data/masks/0.png").read_bytes(), "0.png", greys).values[
        0, :3
    ].tolist() == [0, 1, 2]


def test_the_pieces_of_a_binary_mask_are_instances():
    from launcher.assembly.loading import build_model, configure
    from launcher.models.base.context import Context
    from launcher.models.hovernet import HoVerNet

    with_masks(TWO_SQUARES)
    config = configure(HoVerNet, [{"dataset": {"path": "data"}}])
    model = build_model(HoVerNet, config, Context(), Purpose.TRAIN)
    assert np.bincount(model.dataflow(False).load(0, None)[1].ravel()).tolist() == [195, 25, 36]


@pytest.mark.slow
def test_a_triplet_embedding_is_evaluated_on_classes_that_it_has_not_seen(cli, trained):
    for number in range(6):
        save_image(f"data/{'ab'[number % 2]}/{number}.png", picture(number, (32, 32)))
    assert (
        json.loads(cli("eval", trained("embedding/triplet"), "--data=data", "--json").out)["count"]
        == 6
    )


def test_a_grey_classifier_becomes_an_encoder(cli):
    grey = tiny_config(
        "resnet", model={"image_shape": [8, 8, 1]}, trainer={"max_epochs": 1, "steps_per_epoch": 1}
    )
    cli("run", "resnet", "--config", write_config(grey), "--dir", "grey")
    short = sets(
        "trainer.max_epochs=1",
        "trainer.steps_per_epoch=1",
        "trainer.freeze=^conv0",
        "dataset.limit_val=1",
    )
    cli("run", "segmentation", "--load", "grey", "--dir", "run", *short)
    assert variables("run")["conv0/W"].sum(2) == pytest.approx(
        variables("grey")["conv0/W"].sum(2), abs=1e-6
    )
