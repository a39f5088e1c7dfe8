"""What the data says wins over what lies nearby, and ordinary downloads open as they are."""

import io
import json
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from launcher import InputError
from launcher.config.schema import BoxDataset, DatasetSettings, MaskDataset
from launcher.core import limits
from launcher.dataflows.box_results import Detections, coco_results
from launcher.dataflows.datasets import probe, wnids
from launcher.dataflows.datasets.load import load_dataset, whole_dataset
from launcher.dataflows.datasets.opening import guess_target
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import BOXES, DIFFICULT, LABEL, MASK, PLAIN
from launcher.dataflows.formats.samples import Decoding
from tests.dataflows.test_box_formats import boxes_of, edit, written
from tests.harness import box_layouts as layouts
from tests.harness.box_layouts import CLASSES, Photo
from tests.harness.layouts import Example, put, put_parquet, put_table
from tests.support import class_folders, picture, save_image

DATA, PHOTOS = Path("data"), layouts.photos()


def opened(target=BOXES, path=DATA, **keys):
    kind = {LABEL: DatasetSettings, MASK: MaskDataset, BOXES: BoxDataset}[target]
    return whole_dataset(kind(path=Path(path).absolute(), **keys), target)


def sizes(*arguments, **keys):
    return [len(split) for split in opened(*arguments, **keys).by_name.values()]


# Boxes


@st.composite
def photos(draw):
    found = []
    for number, split in enumerate(["train", "train", "val", "val", "test", "test"]):
        width, height = draw(st.integers(8, 50)), draw(st.integers(8, 50))
        boxes = [(label, 0, 0, width, height) for label in range(3) if number % 2]
        for _ in range(draw(st.integers(0, 3))):
            left, top = draw(st.integers(0, width - 2)), draw(st.integers(0, height - 2))
            ends = draw(st.integers(left + 2, width)), draw(st.integers(top + 2, height))
            boxes.append((draw(st.integers(0, 2)), left, top, *ends))
        found.append(Photo(split, number, width, height, boxes))
    return found


@settings(max_examples=12)
@given(photos())
def test_random_boxes_read_the_same_in_every_format_and_layout(drawn):
    for write in layouts.LAYOUTS:
        write(root := Path(tempfile.mkdtemp(dir="."), "data"), drawn)
        data = opened(path=root)
        for split in ("train", "val", "test"):
            assert boxes_of(data, split) == written(split, drawn), write.__name__


def test_yolos_paths_are_used_as_written_and_never_replaced_by_a_neighbour():
    layouts.yolo(DATA, PHOTOS)
    layouts.yolo(other := Path("other").absolute(), layouts.photos(1, (5, 2, 1)))

    def read(text):
        put(DATA / "data.yaml", f"{text}\nnc: 3")
        return sizes()

    both = f"train: [images/train, {other}/images/train]"
    assert read(f"{both}\nval: {other}/images/val") == [11, 2]
    assert read(f"path: {other}\ntrain: images/train\nval: images/val") == [5, 2]
    assert read("train: /gone/set/images/train\nval: /gone/set/images/val") == [6, 4]
    shutil.rmtree(other / "images/val")
    for val in ("images/vall", f"{other}/images/val"):
        with pytest.raises(InputError, match="val is .* does not exist.*dataset.accept_missing"):
            read(f"train: images/train\nval: {val}\ntest: images/test")
    with pytest.raises(InputError, match="/gone/b/images/train, which does not exist"):
        read("train: [/gone/a/images/train, /gone/b/images/train]")
    put("data.yaml", "path: /gone/data\ntrain: images/train\nnc: 3")
    assert sizes(path="data.yaml") == [6]


def test_a_split_whose_labels_match_no_image_is_refused():
    layouts.yolo(DATA, PHOTOS)
    for file in list((DATA / "labels/val").iterdir()):
        file.rename(file.with_name(f"upload-{file.name}"))
    with pytest.raises(InputError, match="labels/val match no image"):
        opened()
    shutil.rmtree(DATA / "labels/val")
    with pytest.raises(InputError, match="val has no annotated image"):
        opened()
    assert sizes(accept_missing=True) == [6, 3]


def test_a_missing_image_is_not_taken_from_a_folder_of_another_name():
    for photo in PHOTOS:
        photo.save(DATA / "north")
    put(DATA / "boxes.json", json.dumps(layouts.coco_tree(PHOTOS, "south/")))
    put_table(DATA / "labels.csv", [("file", "label"), (f"south/{PHOTOS[0].stem}.png", "a")])
    for target in (BOXES, LABEL):
        with pytest.raises(InputError, match="(?s)missing.*south/photo"):
            opened(target)


def test_a_missing_validation_image_is_not_taken_from_training():
    class_folders(DATA, ["images"], count=3)
    save_image(DATA / "train/images/7.png")
    rows = [("0.png", "a", "train"), ("1.png", "b", "train"), ("7.png", "a", "val")]
    put_table(DATA / "labels.csv", [("file", "label", "split"), *rows])
    with pytest.raises(InputError, match="(?s)missing.*line 4: 7.png"):
        opened(LABEL)


@pytest.mark.parametrize(
    ("line", "stated", "expected"),
    [
        (".5 .5 .2 .2  .45 .45 .55 .45 .5 .5 .46 .56 .54 .56", "task: detect", (40, 40, 60, 60)),
        (".7 .5 .2 .2  .65 .55 .75 .45 .62 .42 .78 .58", "", (60, 40, 80, 60)),
        (".5 .5 .2 .2  .45 .45 2", "", (40, 40, 60, 60)),
        (".5 .5 .6 .5 .6 .6 .5 .6", "", (50, 50, 60, 60)),
        (".5 .5 .6 .5 .6 .6 .5 .6", "task: detect", (50, 50, 60, 60)),
        (".5 .5 .2 .2 .9 17", "", None),
    ],
)
def test_a_long_line_is_settled_by_the_data_or_refused(line, stated, expected):
    Photo("", 0, 100, 100, []).save(DATA)
    put(DATA / "photo 000.txt", f"0 {line}")
    put(DATA / "data.yaml", f"names: [cat]\n{stated}")
    if expected:
        assert boxes_of(opened(), "train") == {"photo 000": [("cat", *expected)]}
    else:
        with pytest.raises(InputError, match="line 1: may be a polygon.*kpt_shape"):
            opened()


def test_each_file_is_read_with_its_own_classes_ids_and_encoding():
    layouts.yolo_labelimg(DATA, PHOTOS)
    put(DATA / "val/classes.txt", "\n".join(CLASSES[::-1]))
    swapped = [p._replace(boxes=[(2 - label, *box) for label, *box in p.boxes]) for p in PHOTOS]
    assert boxes_of(opened(), "val") == written("val", swapped)

    layouts.coco_roboflow(Path("coco"), PHOTOS)
    file = Path("coco/test/_annotations.coco.json")
    tree = json.loads(file.read_text()) | {"annotations": []}
    put(file, json.dumps(tree | {"categories": [{"id": 1, "name": CLASSES[0]}]}))
    files = ["coco/test/photo 010.png", "coco/valid/photo 006.png"]
    found = [Detections(np.ones((1, 4)), np.ones(1), np.zeros(1, int)).results((9, 9))] * 2
    results = coco_results(files, found, CLASSES, BoxDataset(path="coco"), BOXES)
    assert [(each["image_id"], each["category_id"]) for each in results] == [(490, 1), (494, 2)]

    for photo, encoding in zip(PHOTOS[2:], ("utf-8", "GB2312", "Shift_JIS")):
        text = layouts.xml(photo._replace(boxes=[(1, 0, 0, 9, 9)])).replace(">no<", ">\u732b<")
        declared = f'<?xml version="1.0" encoding="{encoding}"?>{text}'
        put(photo.save("voc").with_suffix(".xml"), declared.encode(encoding))
    assert opened(path="voc").class_names == ("\u732b",)


def test_boxes_that_are_backwards_ignored_fractional_or_under_a_pixel():
    photo = Photo("", 0, 40, 30, [(0, 4, 6, 20, 16)])
    photo.save(DATA)
    tree = layouts.coco_tree([photo])

    def read(**changes):
        put(DATA / "a.json", json.dumps(tree | {"annotations": [tree["annotations"][0] | changes]}))
        boxes, _, kinds, *_ = opened().train.image_source.objects(0)
        return *boxes[0], *kinds

    assert read(bbox=[20, 16, -16, -10]) == (4, 6, 20, 16, PLAIN)
    assert read(ignore=1) == (4, 6, 20, 16, DIFFICULT)
    with pytest.raises(InputError, match="smaller than a pixel"):
        read(bbox=[0.1, 0.2, 0.4, 0.3])
    put(file := photo.save("voc").with_suffix(".xml"), layouts.xml(photo))
    edit(file, "<xmin>5<", "<xmin>20<")
    edit(file, "<xmax>20<", "<xmax>5<")
    assert boxes_of(opened(path="voc"), "train") == written("", [photo])
    edit(file, "<ymin>7<", "<ymin>6.5<")
    assert boxes_of(opened(path="voc"), "train") == {photo.stem: [(CLASSES[0], 5, 6.5, 20, 16)]}


def test_lvis_keypoints_files_and_yolo_without_names_open():
    layouts.coco(DATA, PHOTOS)
    for file in list(DATA.glob("annotations/*")):
        file.rename(file.with_name(file.name.replace("instances", "person_keypoints")))
    assert sizes() == [6, 4, 3]
    shutil.rmtree(DATA / "annotations")
    for split, some in (("train", PHOTOS[:4]), ("val", PHOTOS[4:10])):
        tree = layouts.coco_tree(some)
        for image, photo in zip(tree["images"], some[::-1]):
            image["coco_url"] = f"http://example.invalid/{photo.split}2017/{image.pop('file_name')}"
        put(DATA / f"lvis_v1_{split}.json", json.dumps(tree))
    assert sizes() == [4, 6]
    layouts.yolo(Path("bare"), PHOTOS)
    Path("bare/data.yaml").unlink()
    assert opened(path="bare").class_names == ("0", "1", "2")


def test_annotations_beat_a_guess_of_class_folders():
    for photo in PHOTOS:
        photo.save(DATA / "JPEGImages")
        photo.save(DATA / "Visualization")
    put(DATA / "annotations.json", json.dumps(layouts.coco_tree(PHOTOS, "JPEGImages/")))
    assert guess_target(DatasetSettings(path=DATA)) is BOXES
    with pytest.raises(InputError, match="holds images with boxes"):
        opened(LABEL)


# Labels


def labelled(title, cells, **keys):
    files = [put(f"data/{at}.png", Example(at, "", "").png).name for at in range(len(cells))]
    put_table("data/labels.csv", [("file", title), *zip(files, cells)])
    data = opened(LABEL, "data/labels.csv", **keys)
    labels = data.train.labels.tolist()
    return [data.class_names[at] for at in labels] if data.task == "single-label" else labels


def test_missing_labels_are_no_classes():
    assert labelled("label", ["cat", "NA", "dog", "n/a", "", "-1"]) == ["cat", "dog"]
    assert labelled("label", ["0", "-1.0", "1"]) == ["0", "1"]
    assert labelled("label", ["1", "-1"]) == ["1", "-1"]
    assert labelled("y", ["-1", "NaN", "-2.5"]) == [[-1], [-2.5]]
    assert labelled("label", ["EU", "NA"], missing_labels=[]) == ["EU", "NA"]


def test_many_whole_numbers_need_a_task_unless_they_are_plainly_classes():
    for title, cells in (("age", range(12)), ("label", range(20, 32))):
        with pytest.raises(InputError, match="12 different whole numbers.*dataset.task"):
            labelled(title, cells)
    assert len(labelled("label", range(12))) == len(labelled("breed_id", range(20, 32))) == 12


def test_imagenets_english_names_are_its_classes_and_other_tfrecords_keep_theirs():
    english = {"label": {"names": list(wnids.english_names(wnids.all_wnids()))}}
    images = [{"bytes": Example(number, "", "").png} for number in range(2)]
    put_parquet(
        "data/train-00000-of-00002.parquet", {"image": images, "label": [517, 134]}, english
    )
    with pytest.raises(InputError, match="only 1 of 2 such shards"):
        opened(LABEL)
    data = opened(LABEL, accept_missing=True)  # Both of these classes are called crane.
    assert (data.class_names, data.train.labels.tolist()) == (wnids.all_wnids(), [517, 134])
    with tf.io.TFRecordWriter("flowers.tfrecord") as writer:
        for label, name in enumerate((b"daisy", b"rose"), 1):
            features = (example := tf.train.Example()).features.feature
            features["image/encoded"].bytes_list.value.append(Example(label, "", "").png)
            features["image/class/label"].int64_list.value.append(label)
            features["image/class/text"].bytes_list.value.append(name)
            writer.write(example.SerializeToString())
    assert opened(LABEL, "flowers.tfrecord").class_names == ("daisy", "rose")


@pytest.mark.parametrize("purpose", [Purpose.TRAIN, Purpose.VALIDATE, Purpose.EVAL_TRAIN])
def test_only_the_published_validation_split_is_compared_with_ilsvrc12s(purpose, caplog):
    for number, split in enumerate(["train"] * 5 + ["val"] * 2):
        save_image(f"data/{split}/{wnids.all_wnids()[number % 2]}/{number}.png", picture(number))
    load_dataset(DatasetSettings(path=DATA.absolute(), limit_val=1), LABEL, purpose)
    load_dataset(DatasetSettings(path=DATA.absolute()), LABEL, purpose)
    found = [message for message in caplog.messages if "ILSVRC12 has" in message]
    assert found == ["Found 2 validation images; ILSVRC12 has 50,000."] * 2


def test_ids_match_with_and_without_leading_zeros():
    for number in (7, 12):
        save_image(f"data/images/{number:03d}.png", picture(number))
        save_image(f"data/masks/{number}.png", np.full((12, 12), number, np.uint8))
    source = opened(MASK).train.image_source
    assert [source.annotation(row).values[0, 0] for row in range(2)] == [7, 12]
    shutil.rmtree("data/masks")
    put_table("data/labels.csv", [("id", "label"), (12, "b"), (7, "a")])
    assert opened(LABEL, "data/labels.csv").train.labels.tolist() == [0, 1]


# Archives


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_unpacked_into_the_cache(kind):
    class_folders("pets/download")
    layouts.yolo(Path("boxes/set"), PHOTOS)
    assert sizes(LABEL, shutil.make_archive("pets", kind, "pets")) == [12, 12]
    assert sizes(BOXES, shutil.make_archive("boxes", kind, "boxes")) == [6, 4, 3]


def test_an_archive_writes_nothing_outside_its_folder_or_past_the_limit(monkeypatch, tmp_path):
    monkeypatch.setenv("LAUNCHER_CACHE", str(tmp_path / "cache"))
    with tarfile.open("link.tgz", "w:gz") as archive:
        link = tarfile.TarInfo("out")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.add(save_image("a.png"), "out/b.png")
    assert sizes(LABEL, "link.tgz") == [1]
    with zipfile.ZipFile("up.zip", "w") as archive:
        archive.writestr("../../../b.png", bytes(2000))
    with pytest.raises(InputError, match="lies outside it"):
        opened(LABEL, "up.zip")
    assert not Path("b.png").exists()
    monkeypatch.setattr(limits, "ARCHIVE_BYTES", 1000)
    with pytest.raises(InputError, match="more than the limit"):
        opened(LABEL, "up.zip")
    with pytest.raises(InputError, match="cut.zip: cannot be unpacked"):
        opened(LABEL, put("cut.zip", Path("up.zip").read_bytes()[:99]))


# Masks and pixels

SQUARE = np.pad(np.ones((13, 10), np.uint8), ((6, 13), (9, 13)))


def mask_of(name, content, **keys):
    save_image("data/images/1.png", picture(0, SQUARE.shape))
    put(f"data/masks/{name}", content)
    data = opened(MASK, **keys)
    return data.train.image_source.annotation(0).values, data.class_names


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def test_jpeg_masks_of_two_values_and_npy_masks_open():
    jpeg = saved(lambda file: Image.fromarray(SQUARE * 255).convert("RGB").save(file, "JPEG"))
    assert np.array_equal(mask_of("1.jpg", jpeg)[0], SQUARE * 255)
    Path("data/masks/1.jpg").unlink()
    npy = saved(lambda file: np.save(file, SQUARE[..., None] * 3.0))
    put("data/class_names.txt", "_background_\r\na\r\nb\r\nc\r\n")
    values, names = mask_of("1.npy", npy)
    assert np.array_equal(values, SQUARE * 3) and names == ("_background_", "a", "b", "c")


def test_labelmap_gives_the_colours_and_the_names():
    put(
        "data/labelmap.txt", "# label:color_rgb:parts:actions\nsky:0,0,0::\nox:1,2,3::\ncat:9,5,3::"
    )
    colours = Image.fromarray(SQUARE[..., None] * np.uint8([9, 5, 3]))
    values, names = mask_of("1.png", saved(lambda file: colours.save(file, "PNG")))
    assert np.array_equal(values, SQUARE * 2) and names == ("sky", "ox", "cat")
    put("data/labelmap.txt", "sky:0,0,0::\ncat:9;5;3::")
    assert "RED,GREEN,BLUE" in str(opened(MASK).unused)


def test_a_1_bit_tiff_that_shows_0_as_white_needs_the_key_unless_tifffile_wrote_it():
    own = saved(lambda file: tifffile.imwrite(file, SQUARE > 0))
    assert np.array_equal(mask_of("1.tif", own)[0] > 0, SQUARE)
    other = saved(lambda file: tifffile.imwrite(file, SQUARE == 0, software="other", metadata=None))
    with pytest.raises(InputError, match="shows 0 as white.*dataset.mask_values"):
        mask_of("1.tif", other)
    assert np.array_equal(mask_of("1.tif", other, mask_values="grey")[0] > 0, SQUARE)


def test_the_bit_depth_follows_every_file_but_no_hot_pixel(monkeypatch):
    monkeypatch.setattr(probe, "_DECODED", 2)
    for number, level in enumerate((900, 4000, 900)):
        pixels = np.full((8, 8), level, np.uint16)
        pixels[3, 3] = 65535
        save_image(f"data/{number}.png", pixels)
    assert probe.probe_images(opened(LABEL).splits, Decoding(), in_full=True).bit_depth == 12
