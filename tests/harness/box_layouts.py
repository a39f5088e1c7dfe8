"""Writes one data set with boxes in each tool's layout."""

import json
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape

import numpy as np
import yaml

from tests.harness.layouts import put
from tests.support import save_image

CLASSES = ["cat & dog", "no", "émeu"]
CATEGORY_IDS = [2, 7, 90]
ROBOFLOW = {"train": "train", "val": "valid", "test": "test"}


class Photo(NamedTuple):
    split: str
    number: int
    width: int
    height: int
    boxes: list  # of (label, left, top, right, bottom), whose corners count from 0

    @property
    def stem(self):
        return f"photo {self.number:03d}"

    def save(self, folder):
        """Each object is a rectangle in the colour channel of its class."""
        pixels = np.full((self.height, self.width, 3), self.number, np.uint8)
        for label, left, top, right, bottom in self.boxes:
            pixels[top:bottom, left:right, label] = 255
        return save_image(Path(folder, f"{self.stem}.png"), pixels)


def photos(seed=0, counts=(6, 4, 3)):
    """Every fourth has no object, and the second has one of each class that fills it."""
    rng, found = np.random.default_rng(seed), []
    for number, split in enumerate(np.repeat(list(ROBOFLOW), counts).tolist()):
        width, height = rng.integers(24, 70, 2).tolist()
        boxes = [(label, 0, 0, width, height) for label in range(3) if number == 1]
        for _ in range(number % 4):
            left, top = rng.integers(0, [width - 8, height - 8]).tolist()
            right, bottom = rng.integers([left + 6, top + 6], [width + 1, height + 1]).tolist()
            boxes.append((int(rng.integers(3)), left, top, right, bottom))
        found.append(Photo(split, number, width, height, boxes))
    return found


def of_split(photos, split):
    return [photo for photo in photos if photo.split == split]


def xml(photo, roboflow=False, inside=""):
    objects = "".join(
        f"<object><name>{escape(CLASSES[label])}</name>{inside}\n"
        "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
        f"<bndbox><xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right + roboflow}</xmax>"
        f"<ymax>{bottom + roboflow}</ymax></bndbox></object>\n"
        for label, left, top, right, bottom in photo.boxes
    )
    return (
        "<annotation><filename>renamed since.jpg</filename>\n"
        f"<source><database>{'roboflow.com' if roboflow else 'Unknown'}</database></source>"
        f"<size><width>{photo.width}</width><height>{photo.height}</height></size>\n"
        f"{objects}</annotation>"
    )


def coco_tree(photos, prefix=""):
    boxes = [(photo, *box) for photo in photos for box in photo.boxes]
    return {
        "images": [
            {"id": 500 - photo.number, "file_name": f"{prefix}{photo.stem}.png"}
            | {"width": photo.width, "height": photo.height}
            for photo in photos[::-1]
        ],
        "annotations": [
            {"id": number, "image_id": 500 - photo.number, "category_id": CATEGORY_IDS[label]}
            | {"bbox": [x, y, right - x, bottom - y], "iscrowd": 0}
            | {"area": (right - x) * (bottom - y)}
            for number, (photo, label, x, y, right, bottom) in enumerate(boxes, 1)
        ],
        "categories": [
            {"id": key, "name": name, "supercategory": "animals"}
            for key, name in zip(CATEGORY_IDS[::-1], CLASSES[::-1])
        ],
    }


def yolo_text(photo, polygons=False):
    lines = []
    for label, *corners in photo.boxes:
        left, top, right, bottom = np.divide(corners, [photo.width, photo.height] * 2)
        values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        if polygons:
            values = [left, top, right, (top + bottom) / 2, left, bottom]
        lines.append(" ".join([str(label), *(f"{value:.6f}" for value in values)]))
    return "\n".join(lines)


def voc(root, photos):
    for photo in photos:
        photo.save(root / "JPEGImages")
        put(root / f"Annotations/{photo.stem}.xml", xml(photo))
    for split in ROBOFLOW:
        stems = [photo.stem for photo in of_split(photos, split)]
        put(root / f"ImageSets/Main/{split}.txt", "\n".join(stems))
        put(root / f"ImageSets/Main/cat_{split}.txt", "\n".join(f"{stem} -1" for stem in stems))


def voc_devkit(root, photos):
    for year, part in (("2007", photos[::2]), ("2012", photos[1::2])):
        voc(root / f"VOCdevkit/VOC{year}", part)


def voc_roboflow(root, photos):
    for photo in photos:
        put(photo.save(root / ROBOFLOW[photo.split]).with_suffix(".xml"), xml(photo, True))


def voc_in_split_folders(root, photos):
    for photo in photos:
        photo.save(root / "images" / photo.split)
        put(root / f"annotations/{photo.split}/{photo.stem}.xml", xml(photo))


def coco(root, photos):
    for split in ROBOFLOW:
        own = of_split(photos, split)
        for photo in own:
            photo.save(root / f"{split}2017")
        put(root / f"annotations/instances_{split}2017.json", json.dumps(coco_tree(own)))


def coco_roboflow(root, photos):
    for split, folder in ROBOFLOW.items():
        own = of_split(photos, split)
        for photo in own:
            photo.save(root / folder)
        tree = coco_tree(own)
        tree["categories"].append({"id": 0, "name": "animals", "supercategory": "none"})
        put(root / folder / "_annotations.coco.json", json.dumps(tree))


def coco_from_windows(root, photos):
    for photo in photos:
        photo.save(root / "images")
    for split in ROBOFLOW:
        tree = coco_tree(of_split(photos, split), prefix="C:\\data\\images\\")
        put(root / f"{split}.json", json.dumps(tree).encode("utf-8-sig"))


def yolo(root, photos):
    for photo in photos:
        photo.save(root / "images" / photo.split)
        put(root / f"labels/{photo.split}/{photo.stem}.txt", yolo_text(photo))
    splits = "".join(f"{split}: images/{split}\n" for split in ROBOFLOW)
    numbered = "".join(f"  {label}: {name}\n" for label, name in enumerate(CLASSES))
    put(root / "data.yaml", f"path: ../datasets/gone\n{splits}names:\n{numbered}download: exit()")


def yolo_roboflow(root, photos):
    for photo in photos:
        folder = root / ROBOFLOW[photo.split]
        photo.save(folder / "images")
        put(folder / f"labels/{photo.stem}.txt", yolo_text(photo, polygons=photo.number % 2))
    splits = {split: f"../{folder}/images" for split, folder in ROBOFLOW.items()}
    put(root / "data.yaml", yaml.safe_dump(splits | {"nc": 3, "names": CLASSES}))


def yolo_with_lists(root, photos):
    for photo in photos:
        photo.save(root / "images")
        put(root / f"labels/{photo.stem}.txt", yolo_text(photo))
    for split in ROBOFLOW:
        lines = [f"/content/set/images/{photo.stem}.png" for photo in of_split(photos, split)]
        put(root / f"{split}.txt", "\r\n".join(lines))
    put(
        root / "animals.yaml",
        yaml.safe_dump({key: f"{key}.txt" for key in ROBOFLOW} | {"names": CLASSES}),
    )


def yolo_labelimg(root, photos):
    for photo in photos:
        put(photo.save(root / photo.split).with_suffix(".txt"), yolo_text(photo))
    put(root / "classes.txt", "\n".join(CLASSES) + "\n")


def voc_nested_with_lists(root, photos):
    for photo in photos:
        photo.save(root / "images")
        put(root / f"annotations/xmls/{photo.stem}.xml", xml(photo))
    _lists(root, photos, "{}")


def voc_flat_with_lists(root, photos):
    for photo in photos:
        put(photo.save(root).with_suffix(".xml"), xml(photo))
    _lists(root, photos, "{}.png", splits=("val", "test"))


def yolo_cvat(root, photos):
    keys = {"train": "Train", "val": "Validation", "test": "Test"}
    for split, key in keys.items():
        own = of_split(photos, split)
        for photo in own:
            photo.save(root / "images" / key)
            put(root / f"labels/{key}/{photo.stem}.txt", yolo_text(photo))
        put(root / f"{key}.txt", "\n".join(f"data/images/{key}/{each.stem}.png" for each in own))
    lists = {key: f"{key}.txt" for key in keys.values()}
    put(
        root / "data.yaml", yaml.safe_dump(lists | {"path": ".", "names": dict(enumerate(CLASSES))})
    )


def yolo_darknet(root, photos):
    for photo in photos:
        photo.save(root / "JPEGImages")
        put(root / f"labels/{photo.stem}.txt", yolo_text(photo))
    put(root / "obj.names", "\n".join(CLASSES))
    _lists(root, photos, "data/JPEGImages/{}.png")


def voc_in_class_folders(root, photos):
    for photo in photos:
        folder = root / photo.split / f"kind {photo.number % 5}"
        put(photo.save(folder).with_suffix(".xml"), xml(photo))


def yolo_in_class_folders(root, photos):
    for photo in photos:
        folder = root / photo.split / f"kind {photo.number % 5}"
        put(photo.save(folder).with_suffix(".txt"), yolo_text(photo))
    put(root / "classes.txt", "\n".join(CLASSES))


def coco_in_class_folders(root, photos):
    for photo in photos:
        folder = photo.save(root / photo.split / f"kind {photo.number}").parent
        put(folder / "boxes.json", json.dumps(coco_tree([photo])))


def _lists(root, photos, pattern, splits=ROBOFLOW):
    for split in splits:
        lines = (pattern.format(photo.stem) for photo in of_split(photos, split))
        put(root / f"{split}.txt", "\n".join(lines))


LAYOUTS = {
    voc_in_class_folders: "pascal-voc",
    yolo_in_class_folders: "yolo",
    coco_in_class_folders: "coco",
    **dict.fromkeys((voc_nested_with_lists, voc_flat_with_lists), "pascal-voc"),
    **dict.fromkeys((yolo_cvat, yolo_darknet), "yolo"),
    **dict.fromkeys((voc, voc_devkit, voc_roboflow, voc_in_split_folders), "pascal-voc"),
    **dict.fromkeys((coco, coco_roboflow, coco_from_windows), "coco"),
    **dict.fromkeys((yolo, yolo_roboflow, yolo_with_lists, yolo_labelimg), "yolo"),
}
