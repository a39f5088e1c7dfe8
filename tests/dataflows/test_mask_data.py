from pathlib import Path

import numpy as np
import pytest
import scipy.io
from PIL import Image

from launcher import InputError
from launcher.callbacks.metrics.masks import instance_scores
from launcher.config.schema import MaskDataset
from launcher.core.arrays import generator
from launcher.dataflows.augmentation import Colour
from launcher.dataflows.datasets.opening import has_masks, open_dataset
from launcher.dataflows.examples import MASK
from launcher.dataflows.formats.masks import decode_mask
from launcher.dataflows.masks import (
    RandomWarp,
    contour_classes,
    from_contours,
    from_offsets,
    offset_maps,
)
from tests.support import picture, save_image

INSTANCES = np.zeros((12, 12), np.uint8)
INSTANCES[1:11, 1:6], INSTANCES[1:11, 6:11] = 1, 2


def read(path, colours=()):
    return decode_mask(Path(path).read_bytes(), str(path), colours).values.tolist()


def with_palette(values):
    image = Image.fromarray(np.uint8(values)).convert("P")
    image.putpalette(picture(0, (16, 16)).tobytes())
    return image


def test_mask_values_are_read_unchanged():
    assert read(save_image("palette.png", with_palette([[0, 1, 15, 255]]))) == [[0, 1, 15, 255]]
    for name in ("deep.png", "deep.tif"):
        assert read(save_image(name, np.uint16([[0, 1, 300]]))) == [[0, 1, 300]]
    assert read(save_image("bits.png", np.array([[False, True]]))) == [[0, 1]]
    assert read(save_image("grey-as-rgb.png", np.uint8([[[3] * 3, [7] * 3]]))) == [[3, 7]]
    colours = save_image("colours.png", np.uint8([[[9, 0, 0], [0, 0, 9]]]))
    assert read(colours, [(0, 0, 9), (1, 1, 1), (9, 0, 0)]) == [[2, 0]]
    with pytest.raises(InputError, match=r"colours.png: has the colour \[9, 0, 0\]"):
        read(colours, [(0, 0, 9)])


def voc():
    for stem in "abc":
        save_image(f"VOCdevkit/VOC2012/JPEGImages/{stem}.jpg", picture(0), format="PNG")
    Path("VOCdevkit/VOC2012/ImageSets/Segmentation").mkdir(parents=True)
    for split, stem in (("train", "a"), ("val", "b")):
        save_image(
            f"VOCdevkit/VOC2012/SegmentationObject/{stem}.png",
            with_palette(np.where(INSTANCES, INSTANCES, 255)),
        )
        Path(f"VOCdevkit/VOC2012/ImageSets/Segmentation/{split}.txt").write_text(f"{stem}\r\n")


def science_bowl():
    save_image("train/a1/images/a1.png", picture(0))
    for number in (1, 2):
        save_image(f"train/a1/masks/{number}.png", np.uint8(255) * (number == INSTANCES))


def mat_files():
    save_image("Train/Images/a.png", picture(0))
    Path("Train/Labels").mkdir()
    scipy.io.savemat(
        "Train/Labels/a.mat",
        {"inst_map": INSTANCES.astype(float), "type_map": 3.0 * (INSTANCES > 0)},
    )


def npy_patches():
    Path("train").mkdir()
    np.save("train/a.npy", np.dstack([picture(0), INSTANCES, 3 * (INSTANCES > 0)]).astype(np.int32))


@pytest.mark.parametrize(
    ("make", "types"), [(voc, None), (science_bowl, None), (mat_files, 3), (npy_patches, 3)]
)
def test_every_layout_gives_the_same_image_and_instances(make, types):
    make()
    assert has_masks(Path())
    train = open_dataset(Path(), MASK, instances=True).train
    annotation = train.image_source.annotation(0)
    assert (len(train), train.image(0).tolist(), annotation.values.tolist()) == (
        1,
        picture(0).tolist(),
        np.where(INSTANCES, INSTANCES, train.image_source.void or 0).tolist(),
    )
    assert (annotation.types if types is None else annotation.types.max()) == types


def test_an_image_with_an_orientation_and_its_mask_are_aligned_or_refused():
    def mask(orientation):
        return (
            open_dataset(Path(), MASK, MaskDataset(mask_orientation=orientation))
            .train.image_source.annotation(0)
            .values
        )

    exif = Image.Exif()
    exif[0x0112] = 3
    save_image("images/a.jpg", exif=exif)
    save_image("masks/a.png", INSTANCES)
    with pytest.raises(InputError, match="dataset.mask_orientation"):
        mask("auto")
    assert np.array_equal(mask("upright"), INSTANCES)
    assert np.array_equal(mask("stored"), INSTANCES[::-1, ::-1])
    save_image("masks/a.png", INSTANCES, exif=exif)
    assert np.array_equal(mask("auto"), INSTANCES[::-1, ::-1])


@pytest.mark.parametrize("reflect", [False, True])
def test_augmentation_moves_image_and_mask_together_and_invents_no_label(reflect):
    rows, columns = np.mgrid[:40, :60]
    image = np.dstack([4 * rows, 4 * columns, 0 * rows]).astype(np.uint8)
    warp = RandomWarp((32, 48), (0.5, 2), 180, "both", Colour(), reflect)
    for seed in range(20):
        moved, geometry = warp(image, generator(seed))
        (mask,) = MASK.follow([100_000 * rows + 7 * columns], geometry)
        y, x = np.divmod(mask, 100_000)
        assert not (x[mask >= 0] % 7).any()
        assert reflect <= (mask.min() >= 0)
        inner = (y > 0) & (y < 39) & (x > 0) & (x < 7 * 59)
        # Half a pixel, and rounding.
        assert np.abs(moved[..., :2] / 4 - np.dstack([y, x // 7]))[inner].max() <= 0.75


def test_each_side_of_an_instance_has_offsets_up_to_one():
    maps = offset_maps(np.array([[0, 4, 4, 4, 4, 0], [0, 4, 0, 0, 0, 0]]))
    assert maps[0, :, 0].tolist() == [0, -1, 0, 0.5, 1, 0]
    assert maps[:, 1, 1].tolist() == [0, 1]


def test_touching_instances_come_back_from_their_offsets_and_from_their_contours():
    assert (
        instance_scores(INSTANCES, from_offsets(INSTANCES > 0, offset_maps(INSTANCES), 0.1, 4))[
            "pq"
        ]
        > 0.99
    )
    assert instance_scores(INSTANCES, from_contours(contour_classes(INSTANCES, 1), 4))["pq"] > 0.99


@pytest.mark.slow
def test_true_offsets_recover_real_nuclei(public_data):
    masks = [np.array(read(path)) for path in sorted((public_data / "nuclei/val/masks").iterdir())]
    assert (
        np.mean(
            [
                instance_scores(mask, from_offsets(mask > 0, offset_maps(mask), 0.1, 10))["pq"]
                for mask in masks
            ]
        )
        >= 0.95
    )
