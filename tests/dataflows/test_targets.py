"""Augmentation gives the right pixels, and targets follow it into a batch."""

import numpy as np
import pytest

from launcher import Examples
from launcher.dataflows.augmentation import Colour, RandomResizedCrop, RandomShift
from launcher.dataflows.datasets.splits import ArraySource, Subset
from launcher.dataflows.examples import LABEL, MASK, Warp
from launcher.dataflows.images import CentreCrop
from launcher.dataflows.stream import BatchStream, in_order
from tests.support import picture


def split_of(image):
    return Subset.whole(ArraySource(image[None]), None)


@pytest.mark.parametrize("seed", range(8))
def test_a_shift_pads_with_black_crops_and_mirrors(seed):
    image, draws = picture(0, (6, 9)), np.random.default_rng(seed)
    top, left = draws.integers(0, 5, 2)
    expected = np.pad(image, ((2, 2), (2, 2), (0, 0)))[top : top + 6, left : left + 9]
    if draws.random() < 0.5:
        expected = expected[:, ::-1]
    shift = RandomShift(CentreCrop((6, 9, 3)), 2, True, Colour())
    assert np.array_equal(shift(split_of(image), 0, np.random.default_rng(seed))[0], expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("seed", range(4))
def test_colour_is_saturation_contrast_brightness_and_lighting_in_turn(seed, channels):
    image, draws = picture(1, (16, 16))[..., :channels].copy(), np.random.default_rng(seed)
    brightness, contrast, saturation = draws.uniform(0.6, 1.4, 3)
    first, second, third = draws.normal(0, 0.5, 3)
    light = 255 * (
        first * 0.2175 * np.array([-0.5675, -0.5808, -0.5836])
        + second * 0.0188 * np.array([0.7192, -0.0045, -0.6948])
        + third * 0.0045 * np.array([0.4009, -0.8140, 0.4203])
    )
    if channels == 3:
        grey = (image @ [0.299, 0.587, 0.114])[..., None]
        mean = grey[::4, ::4].mean()
    else:
        grey, mean, light = image.astype(float), image.mean(), light.mean()
    saturated = grey + saturation * (image - grey)
    expected = (brightness * (mean + contrast * (saturated - mean)) + light).clip(0, 255)
    assert np.abs(Colour(0.4, 0.5)(image, np.random.default_rng(seed)) - expected).max() <= 1


def test_a_mask_follows_a_warp_and_a_label_stays():
    mask, matrix = np.array([[1, 2, 3], [4, 5, 6]]), ((1, 0, 1), (0, 1, 0))
    assert MASK.follow([mask], Warp(matrix, (2, 3)))[0].tolist() == [[2, 3, -1], [5, 6, -1]]
    assert MASK.follow([mask], Warp(matrix, (2, 3), True))[0].tolist() == [[2, 3, 2], [5, 6, 5]]
    labels = LABEL.batch(LABEL.follow([np.int32(7)], Warp(matrix, (2, 3))))
    assert (labels.tolist(), labels.dtype) == ([7], np.int32)


@pytest.mark.parametrize(
    "augment",
    [
        RandomShift(CentreCrop((20, 20, 3), 0.8), 2, True, Colour()),
        RandomResizedCrop((24, 24, 3), 0.3, True, Colour()),
    ],
)
def test_a_classifiers_augmentation_says_where_each_pixel_came_from(augment):
    rows, columns = np.mgrid[:40, :60]
    image = np.dstack([4 * rows, 4 * columns, 0 * rows + 255]).astype(np.uint8)
    for seed in range(10):
        moved, warp = augment(split_of(image), 0, np.random.default_rng(seed))
        origins = np.dstack(MASK.follow([rows, columns], warp))
        assert np.abs(moved[..., :2] / 4 - origins)[moved[..., 2] > 0].max() <= 0.8


class Padded:
    def batch(self, values):
        return np.stack([np.pad(value, (0, 3 - len(value))) for value in values])


class Ragged(Examples):
    target_type = Padded()

    def __len__(self):
        return 3

    def load(self, index, rng):
        return np.zeros((2, 2, 1)), np.ones(index + 1, int)


def test_a_new_target_type_batches_values_of_different_lengths():
    expected = [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert [batch[1].tolist() for _, batch in in_order(Ragged(), range(3), 3, 0)] == [expected]
    assert sorted(next(iter(BatchStream(Ragged(), 3, 0)))[1].tolist()) == expected
