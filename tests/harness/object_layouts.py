"""Writes one data set with polygons and keypoints in each tool's layout.

Each box of a `Photo` holds a triangle that points up, and its corners are the keypoints.
"""

import json
from pathlib import Path
from xml.sax.saxutils import quoteattr

import numpy as np
import yaml
from PIL import Image, ImageDraw

from tests.harness.box_layouts import CATEGORY_IDS, CLASSES, ROBOFLOW, coco_tree, of_split
from tests.harness.layouts import put
from tests.support import save_image

KEYPOINTS = ["left_foot", "nose", "right_foot"]


def triangle(box):
    _, left, top, right, bottom = box
    # No edge runs through the points at which pycocotools rounds, so digits may be lost.
    return np.array([[left, bottom], [(left + right) / 2, top], [right, bottom]]) * 0.99 + 0.237


def keypoints(box):
    """The nose of the second class is not labelled."""
    rows = np.insert(triangle(box), 2, 2, axis=1)
    rows[1] *= box[0] != 1
    return rows


def save(photo, folder):
    bands = [Image.new("L", (photo.width, photo.height), photo.number) for _ in CLASSES]
    for box in photo.boxes:
        ImageDraw.Draw(bands[box[0]]).polygon((triangle(box) - 0.5).ravel().tolist(), 255)
    return save_image(Path(folder, f"{photo.stem}.png"), np.dstack(bands))


def coco(root, photos, with_keypoints=False):
    for split in ROBOFLOW:
        own = of_split(photos, split)
        for photo in own:
            save(photo, root / f"{split}2017")
        tree, task = coco_tree(own), "person_keypoints" if with_keypoints else "instances"
        for entry, box in zip(tree["annotations"], (box for each in own for box in each.boxes)):
            assert entry["category_id"] == CATEGORY_IDS[box[0]]
            entry["segmentation"] = [triangle(box).ravel().tolist()]
            if with_keypoints:
                entry["keypoints"] = keypoints(box).ravel().tolist()
                entry["num_keypoints"] = 3 - (box[0] == 1)
                entry["area"] /= 2
        for category in tree["categories"] if with_keypoints else ():
            category |= {"keypoints": KEYPOINTS, "skeleton": [[1, 2], [2, 3]]}
        put(root / f"annotations/{task}_{split}2017.json", json.dumps(tree))


def yolo(root, photos, with_keypoints=False):
    for photo in photos:
        save(photo, root / "images" / photo.split)
        lines, size = [], np.array([photo.width, photo.height])
        for box in photo.boxes:
            values = (triangle(box) / size).ravel()
            if with_keypoints:
                start, end = np.reshape(box[1:], (2, 2)) / size
                values = [*(start + end) / 2, *(end - start), *(keypoints(box) / [*size, 1]).flat]
            lines.append(" ".join([str(box[0]), *(f"{value:.9f}" for value in values)]))
        put(root / f"labels/{photo.split}/{photo.stem}.txt", "\n".join(lines))
    settings = {split: f"images/{split}" for split in ROBOFLOW} | {"names": CLASSES}
    if with_keypoints:
        settings |= {"kpt_shape": [3, 3], "kpt_names": dict.fromkeys(range(3), KEYPOINTS)}
    put(root / "data.yaml", json.dumps(yaml.safe_load(yaml.safe_dump(settings))))


def shape(label, kind, points, group=None):
    points = np.asarray(points).tolist()
    return {"label": label, "points": points, "group_id": group, "shape_type": kind, "flags": {}}


def labelme_file(photo, folder, shapes):
    tree = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": f"{photo.stem}.png"}
    tree |= {"imageData": None, "imageHeight": photo.height, "imageWidth": photo.width}
    put(save(photo, folder).with_suffix(".json"), json.dumps(tree, indent=2))


def labelme(root, photos, with_keypoints=False):
    for photo in photos:
        shapes = []
        for group, box in enumerate(photo.boxes):
            if not with_keypoints:
                shapes.append(shape(CLASSES[box[0]], "polygon", triangle(box)))
                continue
            points = zip(KEYPOINTS, keypoints(box))
            shapes += [shape(name, "point", [at[:2]], group) for name, at in points if at[2]][::-1]
            shapes.append(shape(CLASSES[box[0]], "rectangle", np.reshape(box[1:], (2, 2)), group))
        labelme_file(photo, root / photo.split, shapes)


def cvat_file(root, images):
    """`images` has the XML of each photo's shapes."""
    labels = "".join(f"<label><name>{quoteattr(name)[1:-1]}</name></label>" for name in CLASSES)
    parts = [f"<annotations>\n<version>1.1</version><meta><project><labels>{labels}</labels>"]
    parts.append("</project></meta>")
    for photo, inside in images:
        subset = {"train": "Train", "val": "Validation", "test": "Test"}[photo.split]
        save(photo, root / "images" / subset)
        parts.append(
            f'<image id="{photo.number}" name="{photo.stem}.png" subset="{subset}" '
            f'width="{photo.width}" height="{photo.height}">{inside}</image>'
        )
    put(root / "annotations.xml", "\n".join([*parts, "</annotations>"]))


def cvat(root, photos, with_keypoints=False):
    def drawn(group, box):
        own = f'label={quoteattr(CLASSES[box[0]])} group_id="{group}"'
        if not with_keypoints:
            return f'<polygon {own} points="{";".join(f"{x},{y}" for x, y in triangle(box))}"/>'
        points = "".join(
            f'<points label="{name}" outside="{int(not v)}" points="{x or 5},{y}"/>'
            for name, (x, y, v) in zip(KEYPOINTS, keypoints(box))
        )
        corners = 'xtl="{}" ytl="{}" xbr="{}" ybr="{}"'.format(*box[1:])
        return f"<box {own} {corners}/><skeleton {own}>{points}</skeleton>"

    cvat_file(root, [(p, "".join(map(drawn, range(1, 99), p.boxes))) for p in photos])


LAYOUTS = (coco, yolo, labelme, cvat)
