"""Masks and keypoints move with their image."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from launcher.dataflows.augmentation import Colour
from launcher.dataflows.boxes import AugmentedBoxExamples, BoxExamples, Letterbox, RandomView
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.splits import ArraySource, Subset
from launcher.dataflows.examples import INSTANCES, KEYPOINTS, Objects, Warp, mask_column
from launcher.dataflows.instance_masks import Polygons, Probabilities, Runs, Union, corners_of
from tests.dataflows.test_object_formats import pixels_of

SIZE = (48, 60)
# An L, which no flip or turn leaves as it is, and a spot in each of its ends.
ARMS = [[10, 8, 24, 40], [24, 26, 50, 40]]
SPOTS = np.array([[[17.0, 15, 2], [43, 33, 1], [0, 0, 0]]])


def the_scene(form):
    image = np.zeros((*SIZE, 3), np.uint8)
    for left, top, right, bottom in ARMS:
        image[top:bottom, left:right, 2] = 255
    for band, (x, y, _) in enumerate(SPOTS[0, :2].astype(int)):
        image[y - 4 : y + 4, x - 4 : x + 4, band] = 255
    parts = tuple(map(corners_of, ARMS))
    mask = {
        "polygons": Polygons(parts),
        "runs": Runs.of_pixels(image[8:40, 10:50, 2] > 0, 10, 8),
        "union": Union((Polygons(parts[:1]), Runs.of_pixels(np.ones((14, 26), bool), 24, 26))),
        "probabilities": Probabilities(np.float32(image[..., 2] > 0)),
    }[form]
    one = np.zeros(1, np.int32)
    return image, Objects(
        np.array([[10.0, 8, 50, 40]]), one, one, mask_column([mask]), SPOTS, one * 0.0
    )


def assert_on_their_pixels(image, objects, is_mirrored=None):
    """A mask may differ from its object only in the pixels along its edge."""
    drawn = image[..., 2] > 127
    found = sum((pixels_of(mask, drawn.shape) for mask in objects.masks), drawn * 0) > 0
    around = np.ones((3, 3))
    edge = ndimage.binary_dilation(found, around) & ~ndimage.binary_erosion(found, around)
    assert not ((found != drawn) & ~edge)[1:-1, 1:-1].any()
    assert abs(found.sum() - drawn.sum()) <= 0.25 * edge.sum() + 4
    for box, points in zip(objects.boxes, objects.keypoints):
        assert not points[2].any()
        for x, y, visibility in points[points[:, 2] > 0]:
            row, column = np.minimum([y, x], np.array(drawn.shape) - 1).astype(int)
            assert image[row, column, int(2 - visibility)] > 127
            assert ((box[:2] <= (x, y)) & (box[2:] >= (x, y))).all()
        if is_mirrored is not None and points[0, 2]:
            assert points[0, 2] == (1 if is_mirrored else 2)


forms = st.sampled_from(["polygons", "runs", "union", "probabilities"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(forms, st.integers(0, 10**6), st.booleans())
def test_masks_and_keypoints_stay_on_their_pixels_under_any_warp(form, seed, is_mirrored):
    rng, (image, objects) = np.random.default_rng(seed), the_scene(form)
    turn = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]
    linear = turn @ [[rng.uniform(0.5, 1.4), rng.uniform(-0.3, 0.3)], [0, rng.uniform(0.5, 1.4)]]
    linear[:, 0] *= -1 if is_mirrored else 1
    matrix = np.column_stack([linear, rng.uniform(10, 40, 2) - linear @ [32, 28]])
    view = cv2.warpAffine(image, matrix, (64, 56), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    moved = KEYPOINTS.follow(objects, Warp(tuple(map(tuple, matrix)), (56, 64)), (1, 0, 2))
    assert_on_their_pixels(view, moved, is_mirrored)


def examples(form, size, *view, flip_idx=()):
    image, objects = the_scene(form)
    split = Subset.whole(BoxSource.of(ArraySource(image[None]), [SIZE], [objects]), None)
    letterbox = Letterbox(size)
    if not view:
        return BoxExamples(split, 3, letterbox)
    view = RandomView(letterbox, *view, may_mirror=bool(flip_idx))
    return AugmentedBoxExamples(split, 3, letterbox, view, Colour(), flip_idx)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    forms,
    st.tuples(st.integers(40, 96), st.integers(40, 96)),
    st.sampled_from([0, 180]),
    st.integers(0, 10**6),
)
def test_they_stay_there_in_the_letterbox_and_in_trainings_views(form, size, degrees, seed):
    assert_on_their_pixels(*examples(form, size).scene(0, None)[:2], is_mirrored=False)
    augmented = examples(form, size, (0.8, 1.6), "both", degrees, flip_idx=(1, 0, 2))
    assert_on_their_pixels(*augmented.scene(0, np.random.default_rng(seed))[:2])


@pytest.mark.parametrize("seed", range(6))
def test_trainings_grids_show_what_lies_in_each_box(seed):
    augmented = examples("polygons", (96, 96), (0.8, 1.2), "both", 0)
    image, boxes, labels, _, _, grids, _ = augmented.load(0, np.random.default_rng(seed))
    assert (labels >= 0).any()
    for (left, top, right, bottom), grid in zip(boxes[labels >= 0], grids):
        shares = (np.arange(28) + 0.5) / 28
        rows, columns = np.int32([top + shares * (bottom - top), left + shares * (right - left)])
        assert ((image[rows][:, columns, 2] > 127) == grid).mean() > 0.9


def test_without_left_and_right_an_image_is_turned_but_never_mirrored():
    def sides(flip_idx):
        augmented = examples("runs", (80, 80), (0.7, 0.7), "both", 0, flip_idx=flip_idx)
        for seed in range(16):
            image, _, _ = augmented.scene(0, np.random.default_rng(seed))
            a, b, c = (np.argwhere(image[..., band] > 200).mean(axis=0) for band in range(3))
            yield np.sign(np.linalg.det([a - c, b - c]))

    assert len(set(sides(()))) == 1
    assert len(set(sides((1, 0, 2)))) == 2


def test_a_keypoint_outside_the_view_loses_its_label():
    moved = INSTANCES.follow(the_scene("runs")[1], Warp(((1, 0, 20), (0, 1, 0)), SIZE))
    assert moved.keypoints.tolist() == [[[0, 0, 0], [23, 33, 1], [0, 0, 0]]]
