"""Palettes, alpha, labels from 1, and the masks of published data sets."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from launcher import InputError
from launcher.assembly.loading import build_model, configure
from launcher.dataflows.datasets.splits import Purpose
from launcher.models.base.context import Context
from launcher.models.hovernet import HoVerNet
from launcher.models.segmentation import Segmentation
from tests.support import save_image

IMAGE = np.zeros((1, 3, 3), np.uint8)
BLACK, WHITE, RED, BLUE = (0, 0, 0), (255, 255, 255), (200, 0, 0), (0, 0, 200)


def model_of(experiment=Segmentation, **dataset):
    config = configure(experiment, [{"dataset": {"path": "data", "train_val_split": 0} | dataset}])
    return build_model(experiment, config, Context(), Purpose.TRAIN)


def write(*masks, suffix="png"):
    for number, mask in enumerate(masks):
        save_image(f"data/images/{number}.png", IMAGE)
        save_image(f"data/masks/{number}.{suffix}", mask)


def labels(**dataset):
    model = model_of(**dataset)
    train = model.data.train
    return [model.read_masks(train.image_source, row)[0][0].tolist() for row in train.rows]


def paletted(indices, *colours):
    image = Image.fromarray(np.uint8([indices])).convert("P")
    image.putpalette(np.uint8(colours).tobytes())
    return image


def test_white_is_the_foreground_whatever_its_index():
    write(paletted([0, 1, 1], WHITE, BLACK), paletted([0, 0, 0], BLACK), paletted([0, 0, 0], WHITE))
    assert labels() == [[1, 0, 0], [0, 0, 0], [1, 1, 1]]
    assert model_of().config.dataset.mask_values == "grey"


def test_a_gif_that_packs_its_greys_keeps_their_labels():
    write(np.uint8([[0, 2, 2]]), np.uint8([[0, 1, 2]]), np.uint8([[1, 1, 1]]), suffix="gif")
    assert labels() == [[0, 2, 2], [0, 1, 2], [1, 1, 1]]


def test_colours_that_move_between_indices_are_the_labels_and_the_run_records_them():
    write(paletted([0, 1, 2], RED, BLACK, BLUE), paletted([0, 0, 1], BLACK, RED))
    assert labels() == [[2, 0, 1], [0, 0, 2]]
    assert model_of().config.dataset.colours == (BLACK, BLUE, RED)


def test_palettes_that_merely_differ_are_named_and_either_key_settles_them():
    write(paletted([0, 1, 1], BLACK, RED), paletted([0, 0, 1], BLACK, BLUE))
    with pytest.raises(InputError, match=r"index 1 is .*\d.png, but .*\d.png.*dataset.colours"):
        labels()
    assert labels(mask_values="index") == [[0, 1, 1], [0, 0, 1]]
    assert labels(colours=[BLACK, RED, BLUE]) == [[0, 1, 1], [0, 0, 2]]


@pytest.mark.parametrize(("first", "expected"), [(RED, [0, 1, 1]), (WHITE, [1, 0, 0])])
def test_one_palette_for_all_leaves_the_indices_unless_white_would_be_background(first, expected):
    write(paletted([0, 1, 1], first, BLACK))
    assert labels() == [expected]


def test_a_tiff_of_booleans_is_not_inverted():
    write(np.uint8([[0, 0, 0]]), suffix="tif")
    tifffile.imwrite("data/masks/0.tif", np.array([[True, False, False]]))
    assert labels() == [[1, 0, 0]]


def test_the_field_of_view_is_not_taken_for_the_truth():
    for folder in ("training/images", "training/mask", "test/images", "test/mask"):
        save_image(f"data/{folder}/1.png", np.uint8([[255] * 3]))
    save_image("data/training/1st_manual/1_manual1.gif", np.uint8([[0, 255, 0]]))
    assert (labels(), model_of().data.val) == ([[0, 1, 0]], None)


@pytest.mark.parametrize(
    ("colour", "alphas", "expected"),
    [
        (RED, [[0, 255, 200], [255] * 3, [0] * 3], [[0, 1, 1], [1, 1, 1], [0, 0, 0]]),
        (WHITE, [[0, 100, 40]], [[0, 1, 0]]),
        ((0,), [[0, 1, 2]], [[0, 1, 2]]),
    ],
)
def test_a_mask_in_the_alpha_channel_is_used(colour, alphas, expected):
    write(*(np.uint8([[(*colour, alpha) for alpha in row]]) for row in alphas))
    assert labels() == expected


def test_opaque_alpha_is_no_mask():
    write(np.uint8([[(value,) * 3 + (255,) for value in (0, 1, 2)]]))
    assert labels() == [[0, 1, 2]]


def test_labels_that_start_at_1_make_no_empty_class():
    write(np.uint8([[1, 2, 255]]), np.uint8([[3, 3, 1]]))
    assert labels() == [[0, 1, -1], [2, 2, 0]]
    assert model_of().class_names == ("1", "2", "3")
    assert labels(first_label=0) == [[1, 2, -1], [3, 3, 1]]
    assert model_of(class_names=list("abcd")).config.dataset.first_label is None


def test_masks_of_one_value_are_refused(cli):
    write(*[np.uint8([[4, 4, 4]])] * 4)
    dry_run = ("run", "segmentation", "--set=dataset.train_val_split=0")
    assert "Every mask holds only 4" in cli(*dry_run, "--data", "data", status=2).err
    assert "Every mask holds only 4" in cli("check-data", "data", status=2).err


def test_pannukes_channels_become_instances_with_types_and_its_folds_are_kept():
    for fold in (1, 2, 3):
        masks = np.zeros((fold, 1, 4, 6))
        masks[..., 0, 0], masks[..., 1, 0], masks[..., 2, 4], masks[..., 3, 5] = 40, 7, 7, 1
        for name, array in (("images", np.full((fold, 1, 4, 3), 50.0 * fold)), ("masks", masks)):
            Path(f"data/Fold {fold}/{name}/fold{fold}").mkdir(parents=True)
            np.save(f"data/Fold {fold}/{name}/fold{fold}/{name}.npy", array)
    model = model_of(HoVerNet, fold=1)
    train, val = model.data.splits
    assert [train.image(index)[0, 0, 0] for index in range(4)] == [50, 150, 150, 150]
    instances, types, _ = val.image_source.annotation(val.rows[0])
    assert (len(val), instances.tolist(), types.tolist()) == (2, [[2, 1, 3, 0]], [[1, 1, 5, 0]])
    assert model.class_names[5] == "epithelial"


def test_cityscapes_has_19_classes_and_its_test_split_is_no_validation():
    for split, ids in (("train", [26, 7, 4]), ("test", [1, 3, 0])):
        save_image(f"data/leftImg8bit/{split}/ulm/ulm_1_leftImg8bit.png", IMAGE)
        save_image(f"data/gtFine/{split}/ulm/ulm_1_gtFine_labelIds.png", np.uint8([ids]))
        save_image(f"data/gtFine/{split}/ulm/ulm_1_gtFine_color.png", IMAGE)
    model = model_of()
    assert (labels(), len(model.class_names), model.class_names[13]) == ([[13, 0, -1]], 19, "car")
    assert model.data.val is None
    assert [Path(path).name for path in model.data.unused] == ["test"]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("train_images/{}.jpg", "train_masks/{}_mask.gif"),
        ("imagesTr/c_{}_0000.png", "labelsTr/c_{}.png"),
        ("x_train/{}.png", "y_train/{}.png"),
        ("images/train/{}.png", "masks/{}.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("case{0}/{0}.tif", "case{0}/{0}_masks.tif"),
        ("Images/image_{}.png", "GT/mask_{}.png"),
        ("training/images/{}_training.tif", "training/1st_manual/{}_manual1.gif"),
        ("Task1-2_Training_Input/I_{}.jpg", "Task1_Training_GroundTruth/I_{}_segmentation.png"),
    ],
)
def test_images_and_masks_are_paired_under_their_usual_names(image, mask):
    for number in range(3):
        save_image(f"data/{image.format(number)}", IMAGE)
        save_image(f"data/{mask.format(number)}", np.uint8([np.arange(3) == number]) * 255)
    assert labels() == np.eye(3).tolist()


def test_masks_of_0_and_65535_are_background_and_foreground():
    write(np.uint16([[0, 65535, 0]]))
    assert labels() == [[0, 1, 0]]
