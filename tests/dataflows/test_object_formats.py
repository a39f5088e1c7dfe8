"""Reading instance masks and keypoints, and masks as polygons or the other way round."""

import base64
import io
import itertools
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from launcher.core.errors import InputError
from launcher.dataflows.datasets.load import RunData, load_dataset
from launcher.dataflows.datasets.sources.box_sources import with_classes, with_keypoints
from launcher.dataflows.datasets.sources.conversions import with_painted_classes
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import (
    BOXES,
    CROWD,
    DIFFICULT,
    IGNORED,
    INSTANCES,
    KEYPOINTS,
    MASK,
    PLAIN,
)
from launcher.dataflows.keypoints import Skeleton, coco_sigmas
from launcher.models.instances import InstanceDataset
from tests.harness import box_layouts
from tests.harness import object_layouts as layouts
from tests.harness.box_layouts import CLASSES, Photo
from tests.harness.layouts import put
from tests.support import picture, save_image

DATA, PHOTOS = Path("data"), box_layouts.photos()
BLANK, SQUARE = Photo("train", 0, 30, 20, []), [2, 2, 12, 2, 12, 12, 2, 12]


def opened(target=INSTANCES, path=DATA, **keys):
    dataset = InstanceDataset(path=Path(path).absolute(), train_val_split=0, **keys)
    return load_dataset(dataset, target, Purpose.TRAIN, instances=target is MASK)


def pixels_of(mask, size):
    whole, (window, inside) = np.zeros(size, bool), mask.pixels(size)
    whole[window] = inside
    return whole


def masks_of(source, row=0):
    return [pixels_of(mask, source.size(row)) for mask in source.objects(row).masks]


def filled(size, *windows):
    pixels = np.zeros(size, bool)
    for window in windows:
        pixels[window] = True
    return pixels


def coco_file(*entries, category=None, size=(20, 30)):
    """One image of 30x20 pixels, which claims to have `size`."""
    tree = {
        "images": [{"id": 1, "file_name": "a.png", "height": size[0], "width": size[1]}],
        "categories": [{"id": 1, "name": "thing"} | (category or {})],
        "annotations": [
            {"id": at, "image_id": 1, "category_id": 1, "bbox": [2, 2, 10, 10]} | entry
            for at, entry in enumerate(entries, 1)
        ],
    }
    save_image(DATA / "a.png", picture(size=(20, 30)))
    put(DATA / "train.json", json.dumps(tree))


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
@pytest.mark.parametrize("write", layouts.LAYOUTS)
def test_one_data_set_gives_the_same_masks_and_keypoints_in_every_format(write, seed):
    photos = box_layouts.photos(seed)
    for target in (INSTANCES, KEYPOINTS):
        shutil.rmtree(DATA, ignore_errors=True)
        write(DATA, photos, target.has_keypoints)
        data = opened(target)
        assert (data.format, data.unused) == (write.__name__, {})
        for split, subset in data.by_name.items():
            source = subset.image_source
            assert not source.faults
            for row, photo in zip(subset.rows, box_layouts.of_split(photos, split), strict=True):
                own, size = source.objects(row), (photo.height, photo.width)
                assert [data.class_names[label] for label in own.labels] == [
                    CLASSES[box[0]] for box in photo.boxes
                ]
                for at, box in enumerate(photo.boxes):
                    if target is KEYPOINTS:
                        assert list(source.skeleton.names) == layouts.KEYPOINTS
                        np.testing.assert_allclose(
                            own.keypoints[at], layouts.keypoints(box), atol=1e-5
                        )
                        np.testing.assert_allclose(own.boxes[at], box[1:], atol=1e-5)
                    else:
                        (wanted,) = coco_mask.frPyObjects([layouts.triangle(box).ravel()], *size)
                        assert own.masks[at].rle(size) == wanted


@pytest.mark.parametrize("write", layouts.LAYOUTS)
def test_each_format_also_gives_boxes_and_check_data_counts_all(write, cli):
    write(DATA, PHOTOS, True)
    boxes = [box for photo in box_layouts.of_split(PHOTOS, "train") for box in photo.boxes]
    found = opened(BOXES).train.image_source.everything
    np.testing.assert_allclose(found.boxes, np.array(boxes)[:, 1:], atol=1e-5)
    assert found.masks is found.keypoints is None
    counts = json.loads(cli("check-data", DATA, "--json").out)["boxes"]["train"]
    assert counts["keypoints"] == sum(3 - (box[0] == 1) for box in boxes)
    assert counts.get("masks") == (len(boxes) if write is layouts.coco else None)


def test_cocos_own_polygons_and_crowds_give_pycocotools_masks(public_data):
    file = public_data / "coco-eval/instances_val2014_100.json"
    truth = COCO(put(DATA / "instances.json", file.read_bytes()) or DATA / "instances.json")
    for image in truth.imgs.values():
        Image.new("1", (image["width"], image["height"])).save(DATA / image["file_name"], "PNG")
    source, kinds = opened(prevent_leaks=False).train.image_source, set()
    for row, ids in enumerate(source.ids):
        for mask, entry in zip(source.objects(row).masks, truth.imgToAnns[ids.image], strict=True):
            assert mask.rle(source.size(row)) == truth.annToRLE(entry)
            kinds.add("crowd" if entry["iscrowd"] else min(len(entry["segmentation"]), 2))
    assert kinds == {1, 2, "crowd"}


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([0.02, 0.5, 0.98, 1]))
def test_both_kinds_of_rle_give_their_pixels_back(seed, density):
    pixels = np.random.default_rng(seed).random((20, 30)) < density
    pixels[3, 4] = True
    compressed = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    changes = np.flatnonzero(np.diff(pixels.T.ravel(), prepend=False))
    counts = (compressed["counts"].decode(), np.diff(changes, prepend=0, append=600).tolist())
    coco_file(*({"segmentation": {"size": [20, 30], "counts": each}} for each in counts))
    source = opened().train.image_source
    assert np.array_equal(masks_of(source), [pixels, pixels])
    assert [mask.rle((20, 30)) for mask in source.objects(0).masks] == [compressed] * 2


@pytest.mark.parametrize(
    ("segmentation", "problem"),
    [
        ([[1, 2, 3, 4, 5]], "polygon should be numbers, 2 for each point"),
        ([[1, 2, 3, 4, 5, "x"]], "polygon should be numbers"),
        ([[1, 2, 3, 4, 5, None]], "polygon should be finite"),
        ([[1, 2, 3, 4, 5, 1e11]], "that far outside the image"),
        ({"size": [20, 30], "counts": [5, 5]}, "does not add up to 30x20"),
        ({"size": [20, 30], "counts": [700, -100]}, "does not add up"),
        ({"size": [20, 30], "counts": "oooo"}, "does not add up"),
        ({"size": [20, 30], "counts": "é"}, "does not add up"),
        ({"size": [30, 20], "counts": [5, 595]}, "its RLE is 20x30, and its image 30x20"),
        ({"counts": [600]}, "has no 'size'"),
        (7, "is not as the format has it"),
    ],
)
def test_a_broken_mask_is_named_and_does_not_trouble_the_detector(segmentation, problem, cli):
    coco_file({"segmentation": [SQUARE]}, {"segmentation": segmentation})
    error = cli("check-data", DATA, status=2).err
    assert "train.json, annotations, id 2: " in error
    assert problem in error
    assert len(opened(BOXES).train.image_source.objects(0).labels) == 2


def test_an_object_with_no_usable_mask_is_named_and_counts_for_nothing():
    parts = [SQUARE, [1, 1, 2, 2]]
    coco_file({"segmentation": parts, "bbox": []}, {"segmentation": []}, {"segmentation": SQUARE})
    source = opened().train.image_source
    assert source.objects(0).kinds.tolist() == [PLAIN, DIFFICULT, PLAIN]
    assert source.objects(0).boxes.tolist() == [[2, 2, 12, 12]] * 3
    places = {fault.split()[0]: place.split(", ")[-1] for fault, (place,) in source.faults.items()}
    assert places == {"lines,": "id 1", "objects": "id 2"}


def test_a_size_that_is_only_claimed_takes_no_memory():
    size = (200_000_000, 300_000_000)
    half = size[0] * size[1] // 2
    rle = {"size": size, "counts": [half, half]}
    coco_file({"segmentation": rle, "bbox": [1.5e8, 0, 1.5e8, 2e8]}, size=size)
    tracemalloc.start()
    (found,) = masks_of(opened().train.image_source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, filled((20, 30), np.s_[:, 15:]))
    assert peak < 50e6


@pytest.mark.parametrize("orientation", range(1, 9))
def test_masks_and_keypoints_turn_with_an_exif_orientation(orientation):
    stored = np.uint8(filled((20, 30), np.s_[2:12, 2:12]))
    stored[3, 5] = 2
    coco_file({"segmentation": [SQUARE], "keypoints": [5.5, 3.5, 2]})
    exif = Image.Exif()
    exif[0x0112] = orientation
    upright = np.asarray(
        ImageOps.exif_transpose(Image.open(save_image(DATA / "a.png", stored, exif=exif)))
    )
    (mask,) = masks_of(opened(box_orientation="stored").train.image_source)
    assert np.array_equal(mask, upright > 0)
    x, y, _ = (
        opened(KEYPOINTS, box_orientation="stored").train.image_source.objects(0).keypoints[0, 0]
    )
    assert upright[int(y), int(x)] == 2


def test_cocos_two_files_serve_their_own_tasks():
    layouts.coco(DATA, PHOTOS)
    with pytest.raises(InputError, match="its objects have no keypoints. Use detection"):
        opened(KEYPOINTS)
    layouts.coco(DATA, PHOTOS, with_keypoints=True)
    for target, left in ((INSTANCES, "person"), (KEYPOINTS, "instances")):
        assert {Path(file).name.split("_")[0] for file in opened(target).unused} == {left}
    skeleton = opened(KEYPOINTS).train.image_source.skeleton
    assert skeleton.edges == (("left_foot", "nose"), ("nose", "right_foot"))


def test_keypoints_keep_their_visibility_and_a_wrong_count_is_named():
    names = {"keypoints": ["a", "b", "c"]}
    coco_file({"keypoints": [3, 4, 1, None, None, 0, 5, 6, 2]}, {}, category=names)
    found = opened(KEYPOINTS).train.image_source.objects(0).keypoints
    assert found.tolist() == [[[3, 4, 1], [0, 0, 0], [5, 6, 2]], [[0, 0, 0]] * 3]
    coco_file({"keypoints": [3, 4, 1]}, category=names)
    with pytest.raises(InputError, match="id 1: has 1 keypoints, and its category 3"):
        opened(KEYPOINTS)


def test_yolos_poses_may_lack_visibility_and_give_their_flips():
    BLANK.save(DATA / "images")
    put(DATA / f"labels/{BLANK.stem}.txt", "0 .5 .5 .5 .5 .1 .2 0 0 -1 -1")
    put(DATA / "data.yaml", "train: images\nnames: [a]\nkpt_shape: [3, 2]\nflip_idx: [2, 1, 0]")
    source = opened(KEYPOINTS).train.image_source
    assert source.objects(0).keypoints.tolist() == [[[3, 4, 2], [0, 0, 0], [0, 0, 0]]]
    assert source.skeleton.flip_idx() == (2, 1, 0)
    for keys, problem in [
        ("kpt_shape: [3, 3]", "line 1: should have 9 numbers after its box"),
        ("kpt_shape: 3", "kpt_shape should be"),
        ("kpt_shape: [3, 2]\nflip_idx: [1, 1, 0]", "flip_idx should have each of 0 to 2 once"),
        ("task: detect", "data.yaml needs kpt_shape"),
    ]:
        put(DATA / "data.yaml", f"train: images\nnames: [a]\n{keys}")
        with pytest.raises(InputError, match=problem):
            opened(KEYPOINTS)


@pytest.mark.parametrize(
    ("names", "flip_idx"),
    [
        ("nose left_eye right_eye", (0, 2, 1)),
        ("leg_left_1 leg_right_2 leg_right_1 leg_left_2", (2, 3, 0, 1)),
        ("LEye REye Lip", (1, 0, 2)),
        ("earL tail earR", (2, 1, 0)),
        ("leftear rightear l-paw r-paw", (1, 0, 3, 2)),
        ("0 1 2", ()),
        ("head tail", ()),
        ("left_eye right_eye left_ear", ()),
        ("left_eye right_eye FL_paw FR_paw", ()),
    ],
)
def test_left_and_right_are_paired_by_their_names_or_else_not_at_all(names, flip_idx):
    assert Skeleton(tuple(names.split())).flip_idx() == flip_idx


def test_cocos_sigmas_are_for_cocos_keypoints_alone():
    from pycocotools.cocoeval import Params

    theirs = Params("keypoints").kpt_oks_sigmas
    parts = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
    names = ["nose", *(f"{side}_{part}" for part in parts for side in ("left", "right"))]
    assert coco_sigmas(names[::-1]) == pytest.approx(theirs[::-1])
    assert coco_sigmas(list(map(str, range(17)))) == pytest.approx(theirs)
    assert coco_sigmas(["tail", *names[1:]]) == ()


def test_labelmes_shapes_become_the_masks_that_labelme_draws():
    file, shape = io.BytesIO(), layouts.shape
    Image.fromarray(np.uint8([[0, 1, 1], [0, 0, 1]])).save(file, "PNG")
    brushed = shape("a", "mask", [[20, 5], [22, 6]], 4) | {
        "mask": base64.b64encode(file.getvalue()).decode()
    }
    shapes = [
        shape("a", "polygon", np.reshape(SQUARE, (4, 2)), 4),
        brushed,
        shape("_background_", "rectangle", [[4, 4], [6, 6]]),
        shape("b", "rectangle", [[9, 8], [4, 3]]),
        shape("b", "circle", [[15, 10], [15, 17]]) | {"difficult": True},
        shape("b", "line", [[0, 0], [5, 5]]),
        shape("__ignore__", "polygon", np.reshape(SQUARE, (4, 2))),
    ]
    layouts.labelme_file(BLANK, DATA, shapes)
    data = opened()
    joined, rectangle, circle, _ = masks_of(source := data.train.image_source)
    assert data.class_names == ("a", "b")
    assert not joined[4:6, 4:6].any()
    joined[4:6, 4:6] = True
    assert source.objects(0).kinds.tolist() == [PLAIN] * 2 + [DIFFICULT] * 2
    assert np.array_equal(
        joined, filled((20, 30), np.s_[2:12, 2:12], np.s_[5, 21:23], np.s_[6, 22])
    )
    assert np.array_equal(rectangle, filled((20, 30), np.s_[3:8, 4:9]))
    assert np.array_equal(circle, np.hypot(*(np.indices((20, 30)) - [[[9.5]], [[14.5]]])) < 6.95)
    assert [place[-7:] for (place,) in source.faults.values()] == ["shape 6"]


def test_a_point_of_no_group_goes_to_the_only_box_that_holds_it_or_is_refused():
    shape = layouts.shape
    shapes = [shape("a", "rectangle", box) for box in ([[0, 0], [20, 9]], [[10, 0], [30, 9]])]
    layouts.labelme_file(BLANK, DATA, [*shapes, shape("eye", "point", [[25, 5]])])
    found = opened(KEYPOINTS).train.image_source.objects(0).keypoints
    assert found.tolist() == [[[0, 0, 0]], [[25, 5, 2]]]
    layouts.labelme_file(BLANK, DATA, [*shapes, shape("eye", "point", [[15, 5]])])
    with pytest.raises(InputError, match="shape 3: it is unclear which object"):
        opened(KEYPOINTS)
    assert len(opened(BOXES).train.image_source.objects(0).labels) == 2


def test_cvats_shapes_become_the_masks_that_cvat_draws():
    inside = """<mask label="no" rle="1, 2, 2, 1" left="20" top="5" width="3" height="2"/>
        <box label="no" xtl="10" ytl="8" xbr="20" ybr="12" rotation="90"/>
        <ellipse label="no" cx="15" cy="10" rx="9" ry="2" rotation="45"/>
        <tag label="day"/><polyline label="no" points="1,1;2,2"/>"""
    layouts.cvat_file(DATA, [(BLANK, inside)])
    data = opened()
    brushed, turned, ellipse = masks_of(data.train.image_source)
    assert data.class_names == ("no",)
    assert np.array_equal(brushed, filled((20, 30), np.s_[5, 21:23], np.s_[6, 22]))
    assert np.array_equal(turned, filled((20, 30), np.s_[5:15, 13:17]))
    assert (ellipse[14, 19], ellipse[14, 10]) == (True, False)  # clockwise, with y downwards
    layouts.cvat_file(DATA, [(BLANK, inside.replace("2, 1", "2, 9"))])
    with pytest.raises(InputError, match=r"annotations.xml, line 4: its RLE does not add up"):
        opened()
    put(DATA / "annotations.xml", "<annotations><version>1.1</version><track/></annotations>")
    with pytest.raises(InputError, match="Export it as CVAT for images"):
        opened()


def test_polygons_are_painted_as_masks_the_small_over_the_large_and_crowds_are_no_instance():
    small, crowd = [4, 4, 6, 4, 6, 6, 4, 6], {"size": [20, 30], "counts": [200, 100, 300]}
    coco_file(
        {"segmentation": [small], "bbox": [4, 4, 2, 2]},
        {"segmentation": [SQUARE]},
        {"segmentation": crowd, "bbox": [10, 0, 5, 20], "iscrowd": 1},
        {"segmentation": [], "bbox": [20, 0, 5, 5]},
    )
    assert opened().train.image_source.objects(0).kinds[2] == CROWD
    wanted = np.zeros((20, 30), int)
    wanted[:, 10:15] = wanted[:5, 20:25] = IGNORED
    wanted[2:12, 2:12], wanted[4:6, 4:6] = 2, 1
    for keys in ({}, {"format": "coco"}):
        data = opened(MASK, **keys)
        instances, types, _ = data.train.image_source.annotation(0)
        assert data.class_names == ("background", "thing")
        assert np.array_equal(instances, wanted)
        assert np.array_equal(types[:, :20], wanted[:, :20] != 0)
        assert (types[:5, 20:25] == IGNORED).all()


@pytest.mark.parametrize("layout", ["ids", "binary", "file for each", "patches", "voc"])
def test_masks_of_instances_give_objects(layout):
    ids = np.zeros((20, 30), np.uint8)
    ids[2:6, 3:9], ids[10:18, 20:22], ids[17, 22] = 7, 9, 9
    image = picture(size=(20, 30))
    if layout == "patches":
        DATA.mkdir()
        np.save(DATA / "a.npy", np.dstack([image, ids, ids // 3]))
    elif layout == "file for each":
        for name, number in itertools.product("ab", (7, 9)):
            save_image(DATA / f"{name}/images/{name}.png", image)
            save_image(DATA / f"{name}/masks/{number}.png", np.uint8(ids == number) * 255)
    elif layout == "voc":
        box_layouts.voc(DATA, [BLANK._replace(boxes=[(0, 3, 2, 9, 6)])])
        save_image(DATA / f"SegmentationObject/{BLANK.stem}.png", np.where(ids, ids, 255))
        put(DATA / "ImageSets/Segmentation/train.txt", BLANK.stem)
    else:
        save_image(DATA / "images/a.png", image)
        save_image(DATA / "masks/a.png", ids if layout == "ids" else np.uint8(ids > 0) * 255)
    data = opened(accept_missing=True)
    source = data.train.image_source
    assert np.array_equal(masks_of(source), [ids == 7, ids == 9])
    assert source.objects(0).boxes.tolist() == [[3, 2, 9, 6], [20, 10, 23, 18]]
    names = [data.class_names[label] for label in source.objects(0).labels]
    assert names == (["2", "3"] if layout == "patches" else ["object"] * 2)


def evaluated(target, **more):
    dataset = InstanceDataset(path=DATA.absolute())
    return load_dataset(dataset, target, Purpose.VALIDATE, **more)


def test_numbered_keypoints_keep_their_numbers_in_whichever_order_they_were_drawn():
    for photo, order in ((BLANK, "123"), (BLANK._replace(split="val", number=1), "312")):
        points = [layouts.shape(name, "point", [[5 * int(name), 3 * int(name)]]) for name in order]
        layouts.labelme_file(photo, DATA / photo.split, points)
    for names in ("123", "012", "abc"):
        source = with_keypoints(evaluated(KEYPOINTS), tuple(names)).val.image_source
        assert source.objects(0).keypoints[0, :, 0].tolist() == [5, 10, 15]
    with pytest.raises(InputError, match="has no image with a box"):
        opened(BOXES)


@pytest.mark.parametrize("target", [MASK, INSTANCES])
@pytest.mark.parametrize("new", ["ant", "zebra"])
def test_a_class_that_came_after_the_run_changes_none_of_its_examples(target, new):
    """Validation has only a rectangle, which is a mask because training has a polygon."""
    polygon = layouts.shape("cat", "polygon", np.reshape(SQUARE, (4, 2)))
    layouts.labelme_file(BLANK, DATA / "train", [polygon])
    rectangle = layouts.shape("cat", "rectangle", [[2, 2], [12, 12]])
    layouts.labelme_file(BLANK._replace(number=1), DATA / "val", [rectangle])
    first = load_dataset(InstanceDataset(path=DATA.absolute()), target, Purpose.TRAIN)
    layouts.labelme_file(BLANK._replace(number=2), DATA / "val", [rectangle | {"label": new}])
    data = evaluated(target, run=RunData(first.record, is_started=True))
    relabel = with_painted_classes if target is MASK else with_classes
    val = relabel(data, first.class_names).val
    assert (len(val), data.class_names) == (1, first.class_names)
    if target is MASK:
        assert val.image_source.annotation(0).types.sum() == 100
    else:
        assert val.image_source.objects(0).labels.tolist() == [0]


def test_all_of_cvats_task_folders_are_read_and_a_skeleton_joins_the_box_around_it():
    inside = """<box label="no" xtl="2" ytl="2" xbr="20" ybr="12"/><skeleton label="no">
        <points label="eye" occluded="1" points="5,6"/></skeleton>"""
    for number in range(6):
        layouts.cvat_file(DATA / f"task_{number}", [(BLANK._replace(number=number), inside)])
    objects = opened(KEYPOINTS).train.image_source.everything
    assert objects.keypoints.tolist() == [[[5, 6, 1]]] * 6
    assert objects.boxes.tolist() == [[2, 2, 20, 12]] * 6


def test_masks_of_classes_are_not_taken_for_instances():
    save_image(DATA / "images/a.png", picture(size=(20, 30)))
    save_image(DATA / "masks/a.png", np.tile(np.uint8([0, 1, 2]), (20, 10)))
    with pytest.raises(InputError, match="seem to hold classes.*dataset.format=images-and-masks"):
        opened()
    assert len(masks_of(opened(format="images-and-masks").train.image_source)) == 2


def test_a_resumed_run_on_painted_masks_notices_an_edit_to_any_polygon(monkeypatch):
    monkeypatch.setattr("launcher.dataflows.datasets.record._SAMPLED", 1)  # the first image
    dataset = InstanceDataset(path=DATA.absolute(), train_val_split=0)

    def draw(number, corner):
        polygon = layouts.shape("cat", "polygon", [[2, 2], [12, 2], [corner, 12]])
        layouts.labelme_file(BLANK._replace(number=number), DATA, [polygon])

    for number in range(3):
        draw(number, 5)
    run = RunData(load_dataset(dataset, MASK, Purpose.TRAIN).record, is_started=True)
    assert load_dataset(dataset, MASK, Purpose.TRAIN, run=run).changes == ()
    draw(1, 6)
    (change,) = load_dataset(dataset, MASK, Purpose.TRAIN, run=run).changes
    assert "edited files (1): the annotation of" in change
