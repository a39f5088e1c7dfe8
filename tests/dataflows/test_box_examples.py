"""Boxes move with their image."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from launcher.dataflows.augmentation import Colour
from launcher.dataflows.boxes import AugmentedBoxExamples, BoxExamples, Letterbox, RandomView
from launcher.dataflows.datasets.sources.box_sources import BoxSource
from launcher.dataflows.datasets.splits import ArraySource, Subset
from launcher.dataflows.examples import BOXES, CROWD, DIFFICULT, PLAIN, Objects, window_warp

sizes = st.tuples(st.integers(24, 72), st.integers(24, 72))


@st.composite
def scenes(draw):
    """A split of one image, with up to three white rectangles, each in the band of its class."""
    height, width = draw(sizes)
    image, boxes = np.zeros((height, width, 3), np.uint8), []
    for label in range(draw(st.integers(0, 3))):
        left, top = draw(st.integers(0, width - 12)), draw(st.integers(0, height - 12))
        right, bottom = draw(st.integers(left + 12, width)), draw(st.integers(top + 12, height))
        image[top:bottom, left:right, label] = 255
        boxes.append([left, top, right, bottom])
    labels = np.arange(len(boxes), dtype=np.int32)
    objects = Objects(np.reshape(boxes, (-1, 4)).astype(float), labels, labels * 0)
    return Subset.whole(BoxSource.of(ArraySource(image[None]), [(height, width)], [objects]), None)


def assert_boxes_enclose_their_objects(image, boxes, labels):
    """Every pixel of an object is in one of its boxes, and no box is larger than its object.

    Resampling blurs an edge, and is half way through that where the box ends. So the bounds are
    0.75 pixels, and at a corner a quarter of the brightness.
    """
    y, x = np.indices(image.shape[:2]) + 0.5
    for label in range(3):
        near, within = np.zeros((2, *y.shape), bool)
        for (left, top, right, bottom), margin in itertools.product(
            boxes[labels == label], (0.25, -0.75)
        ):
            covered = near if margin > 0 else within
            covered |= (
                (x > left - margin)
                & (x < right + margin)
                & (y > top - margin)
                & (y < bottom + margin)
            )
        assert (image[..., label][~near] < 128).all()
        assert (image[..., label][within] > 128).all()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(scenes(), sizes)
def test_boxes_enclose_their_objects_in_the_letterbox(split, size):
    image, boxes, labels, _, frame = BoxExamples(split, 3, Letterbox(size)).load(0, None)
    assert image.shape == (*size, 3)
    assert len(boxes) == split.image_source.counts[0]
    assert frame[0].tolist() == list(split.image(0).shape[:2])
    assert_boxes_enclose_their_objects(image, boxes, labels)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    scenes(),
    sizes,
    st.sampled_from([(1, 1), (0.5, 0.9), (1.1, 1.6)]),
    st.sampled_from(["none", "horizontal", "both"]),
    st.sampled_from([0, 0.02]),
    st.integers(0, 1000),
)
def test_boxes_enclose_their_objects_after_scaling_cropping_and_flipping(
    split, size, scale, flip, jitter, seed
):
    letterbox = Letterbox(size)
    view = RandomView(letterbox, scale, flip)
    examples = AugmentedBoxExamples(split, 3, letterbox, view, Colour(jitter))
    image, boxes, labels, *_ = examples.load(0, np.random.default_rng(seed))
    assert image.shape == (*size, 3)
    assert len(boxes) == max(split.image_source.counts[0], 1)
    assert ((boxes >= 0) & (boxes <= size[::-1] * 2))[labels >= 0].all()
    assert_boxes_enclose_their_objects(image, boxes, labels)


def test_a_crop_drops_what_is_outside_and_makes_a_sliver_difficult():
    boxes = np.array(
        [[0, 0, 4, 4], [12, 0, 16, 4], [8, 0, 14, 4], [1, 0, 11, 4], [1, 0, 11, 4]], float
    )
    kinds = np.int32([PLAIN, PLAIN, PLAIN, PLAIN, CROWD])
    warp = window_warp((0, 10, 10, 10), (20, 20), flipped=True)
    moved = BOXES.follow([boxes, np.arange(5), kinds], warp)
    assert moved.boxes.tolist() == [[8, 0, 16, 8], [12, 0, 20, 8], [18, 0, 20, 8], [18, 0, 20, 8]]
    assert moved.labels.tolist() == [1, 2, 3, 4]
    assert moved.kinds.tolist() == [PLAIN, PLAIN, DIFFICULT, CROWD]


def test_a_batch_pads_with_minus_one_and_has_a_row_even_with_no_object():
    assert BOXES.batch([np.int32([3]), np.int32([1, 2])]).tolist() == [[3, -1], [1, 2]]
    assert BOXES.batch([np.zeros((0, 4))]).tolist() == [[[-1] * 4]]
