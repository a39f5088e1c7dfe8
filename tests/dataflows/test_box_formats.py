"""Reading boxes from Pascal VOC's XML, COCO's JSON and YOLO's text files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from launcher.config.schema import BoxDataset
from launcher.core.errors import InputError
from launcher.dataflows.datasets.box_formats.annotations import NO_MASK
from launcher.dataflows.datasets.load import load_dataset
from launcher.dataflows.datasets.opening import guess_target
from launcher.dataflows.datasets.splits import Purpose
from launcher.dataflows.examples import BOXES, CROWD, DIFFICULT
from tests.harness import box_layouts as layouts
from tests.harness.box_layouts import CLASSES, Photo
from tests.harness.layouts import put
from tests.support import class_folders, picture, save_image

DATA, PHOTOS = Path("data"), layouts.photos()


def opened(path=DATA, purpose=Purpose.TRAIN, **keys):
    return load_dataset(BoxDataset(path=Path(path).absolute(), **keys), BOXES, purpose)


def boxes_of(data, split):
    """Rows of (class, left, top, right, bottom), by the image's stem."""
    subset, found = data.by_name[split], {}
    for row in subset.rows:
        boxes, labels, *_ = subset.image_source.objects(row)
        names = [data.class_names[label] for label in labels]
        rows = [(name, *box) for name, box in zip(names, boxes.round(3).tolist())]
        found[Path(subset.image_source.name(row)).stem] = rows
    return found


def written(split, photos=PHOTOS):
    return {
        photo.stem: [(CLASSES[label], *corners) for label, *corners in photo.boxes]
        for photo in layouts.of_split(photos, split)
    }


def findings(cli, *flags):
    return json.loads(cli("check-data", DATA, "--json", *flags).out)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


@pytest.mark.parametrize("write", layouts.LAYOUTS, ids=lambda write: write.__name__)
def test_one_data_set_gives_the_same_boxes_in_every_layout(write, cli):
    write(DATA, PHOTOS)
    data = opened()
    assert (data.format, data.unused) == (layouts.LAYOUTS[write], {})
    assert data.class_names == tuple(CLASSES)
    for split in ("train", "val", "test"):
        assert boxes_of(data, split) == written(split)
    assert boxes_of(opened(purpose=Purpose.EVAL_EXTERNAL), "val") == written("val")
    assert boxes_of(opened(purpose=Purpose.TEST), "val") == written("test")
    found = findings(cli)
    assert list(found["box_faults"]) == [NO_MASK] * (write is layouts.yolo_roboflow)
    assert found["boxes"]["train"]["images_with_no_object"] == 2
    labels = [box[0] for photo in layouts.of_split(PHOTOS, "val") for box in photo.boxes]
    assert [found["classes"][name]["val"] for name in CLASSES] == list(map(labels.count, range(3)))


@pytest.mark.parametrize(
    ("write", "path"),
    [
        (layouts.coco, "annotations/instances_val2017.json"),
        (layouts.coco_roboflow, "valid"),
        (layouts.voc_roboflow, "valid"),
        (layouts.yolo, "data.yaml"),
        (layouts.yolo, "images/val"),
        (layouts.yolo_roboflow, "valid"),
    ],
)
def test_a_file_or_one_splits_folder_can_be_evaluated(write, path):
    write(DATA, PHOTOS)
    assert boxes_of(opened(DATA / path, Purpose.EVAL_EXTERNAL), "val") == written("val")


@pytest.mark.parametrize("write", [layouts.coco_roboflow, layouts.voc_roboflow, layouts.yolo])
def test_splits_may_use_the_same_file_names(write):
    photos = [
        PHOTOS[1],
        PHOTOS[2]._replace(split="val", number=1),
        PHOTOS[3]._replace(split="test", number=1),
    ]
    write(DATA, photos)
    data = opened()
    for photo in photos:
        assert boxes_of(data, photo.split) == written(photo.split, photos)
        assert data.by_name[photo.split].image(0).shape[:2] == (photo.height, photo.width)


@pytest.mark.parametrize("write", [layouts.coco_roboflow, layouts.voc_roboflow])
def test_a_missing_image_is_not_replaced_by_another_splits_of_that_name(write):
    write(DATA, PHOTOS)
    (DATA / "valid/photo 007.png").rename(DATA / "train/photo 007.png")
    with pytest.raises(InputError, match=r"missing.*\n.*photo 007"):
        opened()


def test_a_yolo_set_needs_its_test_images_but_for_evaluation_no_training_images():
    layouts.yolo_cvat(DATA, PHOTOS)
    shutil.rmtree(DATA / "images/Test")
    with pytest.raises(InputError, match="Test.txt: 3 of its images are missing.*accept_missing"):
        opened()
    assert list(opened(accept_missing=True).by_name) == ["train", "val"]
    shutil.rmtree(DATA / "images/Train")
    assert boxes_of(opened(purpose=Purpose.EVAL_EXTERNAL, accept_missing=True), "val") == written(
        "val"
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dataset.yaml", "title: pets"),
        ("metadata.json", '{"categories": [{"id": 1}]}'),
        ("instances.json", json.dumps(layouts.coco_tree(PHOTOS))),
        ("train/cat/0.xml", layouts.xml(PHOTOS[1])),
    ],
    ids=lambda text: text[:12],
)
def test_only_annotations_beat_class_folders_in_the_guess_and_masks_beat_those(name, content, cli):
    put(class_folders(DATA) / name, content)
    has_boxes = name in ("instances.json", "train/cat/0.xml")
    flags = ["--set=dataset.format=folders"] * has_boxes
    assert findings(cli, *flags)["format"] == "folders"
    assert (guess_target(BoxDataset(path=DATA)) is BOXES) == has_boxes
    for number in range(2):
        save_image(f"masked/images/{number}.png", picture(number))
        save_image(f"masked/labels/{number}.png", np.eye(12, dtype=np.uint8))
    put(Path("masked", Path(name).name), content)
    assert json.loads(cli("check-data", "masked", "--json").out)["format"] == "images-and-masks"


def test_without_splits_a_part_is_held_out_and_groups_stay_together():
    for photo in PHOTOS:
        put(photo.save(DATA).with_suffix(".xml"), layouts.xml(photo))
    rows = [f"{photo.stem}.png,{photo.number // 4}" for photo in PHOTOS]
    put(DATA / "patients.csv", "\n".join(["file,patient", *rows]))
    data = opened(group_column="patient", train_val_split=0.5)
    train, val = (
        {int(stem[-3:]) // 4 for stem in boxes_of(data, name)} for name in ("train", "val")
    )
    assert (len(train), len(val), train & val) == (2, 2, set())


def test_difficult_objects_and_crowds_are_marked():
    photo = PHOTOS[2]
    put(
        photo.save("voc").with_suffix(".xml"), layouts.xml(photo, inside="<difficult>1</difficult>")
    )
    tree = layouts.coco_tree([photo])
    tree["annotations"][1]["iscrowd"] = 1
    put(photo.save("coco").with_name("result.json"), json.dumps(tree))
    kinds = [opened(path).train.image_source.objects(0).kinds.tolist() for path in ("voc", "coco")]
    assert kinds == [[DIFFICULT, DIFFICULT], [0, CROWD]]


@pytest.mark.parametrize(
    ("write", "places"),
    [
        (layouts.voc, ["photo 001.xml, line 5", "photo 001.xml, line 7", "photo 001.xml, line 9"]),
        (layouts.coco, [f"train2017.json, annotations, id {number}" for number in (2, 3, 4)]),
        (layouts.yolo, [f"photo 001.txt, line {number}" for number in (2, 3, 4)]),
    ],
)
def test_boxes_of_no_area_or_outside_are_counted_and_named(write, places, cli):
    boxes = [(0, 2, 2, 9, 9), (1, 5, 5, 5, 9), (1, 50, 5, 60, 9), (2, 30, 5, 50, 9)]
    write(DATA, [Photo("train", 1, 40, 20, boxes), *PHOTOS[6:]])
    assert boxes_of(opened(), "train") == {
        "photo 001": [(CLASSES[0], 2, 2, 9, 9), (CLASSES[2], 30, 5, 50, 9)]
    }
    faults = findings(cli)["box_faults"]
    for (fault, found), words, place in zip(
        faults.items(), ("no area", "outside", "stick out"), places, strict=True
    ):
        assert words in fault
        assert [text[-len(place) :] for text in found] == [place]
    assert (
        "1 boxes of no area"
        in cli("run", "detection", "--data", DATA, "--set=model.num_labels=1", status=2).err
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn", ["upright", "stored"])
def test_boxes_fit_their_objects_in_every_exif_orientation(orientation, drawn):
    stored = np.zeros((20, 30), np.uint8)
    stored[2:7, 4:15] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(DATA / "a.png", stored, exif=exif)
    shown = ImageOps.exif_transpose(Image.open(path))
    seen = shown if drawn == "upright" else Image.fromarray(stored)
    put(DATA / "a.xml", layouts.xml(Photo("", 0, *seen.size, [(0, *seen.getbbox())])))
    # Where width and height are swapped, the annotation's own size tells how it was drawn.
    key = drawn if orientation in (2, 3, 4) else "auto"
    assert boxes_of(opened(box_orientation=key), "train") == {"a": [(CLASSES[0], *shown.getbbox())]}
    if key != "auto":
        with pytest.raises(InputError, match="a.png, have an EXIF.*dataset.box_orientation"):
            opened()


def test_boxes_follow_an_image_that_was_resized_after_it_was_annotated(cli):
    save_image(DATA / "a.png", picture(size=(20, 30)))
    put(DATA / "a.xml", layouts.xml(Photo("", 0, 60, 40, [(0, 10, 4, 60, 20)])))
    assert boxes_of(opened(), "train") == {"a": [(CLASSES[0], 5, 2, 30, 10)]}
    assert "is 30x20, not 60x40" in str(findings(cli)["box_faults"])


def test_an_image_with_no_text_file_has_no_object_and_is_named(cli):
    layouts.yolo(DATA, PHOTOS)
    (DATA / "labels/train/photo 000.txt").unlink()
    assert boxes_of(opened(), "train") == written("train")
    ((named,),) = findings(cli)["box_faults"].values()
    assert named.endswith("photo 000.png")


def test_an_image_with_no_xml_file_is_named_as_unused(cli):
    layouts.voc_roboflow(DATA, PHOTOS)
    (DATA / "train/photo 002.xml").unlink()
    assert "photo 002.png, have no XML file" in cli("check-data", DATA).err


XML, JSON = "Annotations/photo 002.xml", "annotations/instances_train2017.json"
TEXT, ENTITY = "labels/train/photo 001.txt", "<!DOCTYPE a [<!ENTITY e %s>]>\n<annotation>&e;"


@pytest.mark.parametrize(
    ("write", "file", "old", "new", "shown"),
    [
        (layouts.voc, XML, "</object>", "", "002.xml, line 7: is not valid XML"),
        (layouts.voc, XML, "<ymin>", "<ymin>x", "002.xml, line 3: 'x"),
        (layouts.voc, XML, "<object>", "<object/><object>", "002.xml, line 3: an <object> needs"),
        (layouts.voc, XML, "<annotation>", ENTITY % '"text"', "line 1: has the XML entity e"),
        (layouts.voc, XML, "<annotation>", ENTITY % 'SYSTEM "x.txt"', "has the XML entity e"),
        (layouts.voc, "ImageSets/Main/val.txt", "006", "999", "missing.*\n  photo 999"),
        (layouts.coco, JSON, '"annotations":', "\n,", "train2017.json, line 2: is not valid JSON"),
        (layouts.coco, JSON, '"bbox": [0,', '"bbox": [NaN,', "annotations, id 1: 'nan' is not a"),
        (layouts.coco, JSON, '"bbox": [0,', '"bbox": [', "annotations, id 1: its bbox should"),
        (layouts.coco, JSON, '"bbox"', '"box"', "annotations, id 1: has no 'bbox'"),
        (layouts.coco, JSON, '"category_id": 2', '"category_id": 3', "no category has the id 3"),
        (layouts.coco, JSON, '"image_id": 499', '"image_id": 1', "id 1: no image has the id 1"),
        (layouts.coco, JSON, '"id": 499', '"id": 498', "images, id 498: another image"),
        (layouts.coco, JSON, "photo 001", "gone", "missing.*\n  gone.png"),
        (layouts.coco, JSON, '"no"', '"cat & dog"', "two categories are called cat & dog"),
        (
            layouts.yolo,
            TEXT,
            "\n1 ",
            "\n3 ",
            "001.txt, line 2: the class is 3, but should be 0 to 2",
        ),
        (layouts.yolo, TEXT, "\n1 0.500000", "\n1", "001.txt, line 2: should be a class"),
        (layouts.yolo, TEXT, "0.500000", "inf", "001.txt, line 1: 'inf' is not a coordinate"),
        (layouts.yolo, "data.yaml", "names:", "names: [", "data.yaml, line 7: is not valid YAML"),
        (layouts.yolo, "data.yaml", "  1:", "  5:", "names should list the classes"),
        (layouts.yolo, "data.yaml", "names:", "nc: 4\nnames:", "nc is 4, but there are 3"),
        (
            layouts.yolo,
            "data.yaml",
            "images/train",
            "gone/train",
            "train is gone/train, which does",
        ),
    ],
)
def test_a_broken_file_is_named_with_its_line_or_id(write, file, old, new, shown):
    write(DATA, PHOTOS)
    edit(DATA / file, old, new)
    with pytest.raises(InputError, match=shown):
        opened()


def test_data_without_boxes_is_refused_with_what_was_found():
    with pytest.raises(InputError, match=r"(?s)holds no images with boxes.*train/"):
        opened(class_folders(DATA))


def test_check_data_takes_the_masks_of_voc_unless_the_experiment_has_boxes(cli):
    layouts.voc(DATA, PHOTOS)
    for photo in PHOTOS:
        mask = np.eye(photo.height, photo.width, dtype=np.uint8)
        save_image(DATA / f"SegmentationClass/{photo.stem}.png", mask)
    assert "boxes" not in findings(cli)
    assert findings(cli, "--experiment", "detection")["boxes"]["val"]["boxes"] == 6
    assert opened().val.image(0).shape[2] == 3


def test_the_sheet_has_boxes_in_the_colours_of_the_legend(cli):
    from launcher.callbacks.pictures import coloured

    layouts.coco(DATA, PHOTOS)
    cli("check-data", DATA, "--sheet", "sheet.png")
    sheet = np.asarray(Image.open("sheet.png").convert("RGB"))
    above_legend = sheet[: -len(sheet) // 10]
    for colour in coloured(np.arange(1, 4)):
        assert (above_legend == colour).all(axis=2).sum() > 200


@pytest.mark.slow
def test_bccd_has_its_official_splits_and_two_boxes_of_no_area(public_data):
    data = opened(public_data / "bccd")
    assert (len(data.train), len(data.val), data.unused) == (205, 87, {})
    assert data.class_names == ("Platelets", "RBC", "WBC")
    assert boxes_of(data, "val")["BloodImage_00338"][0] == ("RBC", 452, 80, 555, 182)
    faults = [
        place
        for split in data.splits
        for each in split.image_source.faults.values()
        for place in each
    ]
    assert [Path(place).name[:16] for place in faults] == ["BloodImage_00343", "BloodImage_00338"]
