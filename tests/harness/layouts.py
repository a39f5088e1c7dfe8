"""Writes one data set in each published layout, for the tests and for the benchmark."""

import csv
import functools
import io
import json
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

SIDE = 4
CITYSCAPES_IDS = np.uint8([7, 8, 11])  # of the train ids 0, 1 and 2
TRIMAP_VALUES = np.uint8([2, 1, 3])  # of background, pet and border


class Example(NamedTuple):
    """Its number is written into its pixels, and decides its mask."""

    number: int
    split: str
    label: str

    @property
    def name(self):
        return f"{self.number:06d}.png"

    @property
    def pixels(self):
        return np.full((SIDE, SIDE, 3), (self.number % 256, self.number // 256 % 256, 7), np.uint8)

    @property
    def png(self):
        return _png(self.pixels.tobytes(), 3)

    @property
    def mask(self):
        return np.roll(np.arange(SIDE * SIDE, dtype=np.uint8) // 6, self.number).reshape(SIDE, SIDE)

    def mask_png(self, values=None):
        return _png((self.mask if values is None else values[self.mask]).tobytes(), 1)


class Style(NamedTuple):
    """How a publisher spells things."""

    splits: dict = {"train": "train", "val": "val", "test": "test"}
    separator: str = ","
    case: object = str


@functools.lru_cache(maxsize=1 << 16)
def _png(pixels, channels):
    file, array = io.BytesIO(), np.frombuffer(pixels, np.uint8).reshape(SIDE, SIDE, channels)
    Image.fromarray(array.squeeze()).save(file, "PNG")
    return file.getvalue()


def put(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_table(path, rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return put(path, text.getvalue())


def put_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def put_parquet(path, columns, features=None, **options):
    import pyarrow
    import pyarrow.parquet

    about = {"huggingface": json.dumps({"info": {"features": features or {}}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=about), path, **options)


def _by_split(examples, style):
    """Yield each split's spelling with its examples."""
    for split in dict.fromkeys(each.split for each in examples):
        yield style.splits[split], [each for each in examples if each.split == split]


def _classes(examples):
    return sorted({each.label for each in examples})


def _shards(examples, count=2):
    size = -(-len(examples) // count)
    return enumerate(examples[start : start + size] for start in range(0, len(examples), size))


def _files(root, examples, style, pattern, masks=None, values=None):
    for each in examples:
        fields = {"split": style.splits[each.split], "label": each.label, "stem": each.name[:-4]}
        put(root / pattern.format(**fields), each.png)
        if masks:
            put(root / masks.format(**fields), each.mask_png(values))


# Labels


def class_folders(root, examples, style):
    _files(root, examples, style, "{split}/{label}/{stem}.png")


def doubled_folders(root, examples, style):
    _files(root, examples, style, "download/seg_{split}/seg_{split}/{label}/{stem}.png")


def splits_in_classes(root, examples, style):
    _files(root, examples, style, "{label}/{split}/{stem}.png")


def folders_with_lists(root, examples, style):
    _files(root, examples, style, "images/{label}/{stem}.png")
    for split, found in _by_split(examples, style):
        put(root / f"meta/{split}.txt", "".join(f"{e.label}/{e.name[:-4]}\n" for e in found))


def split_column(root, examples, style):
    _files(root, examples, style, "images/{stem}.png")
    rows = [(style.splits[each.split], each.label, each.name[:-4]) for each in examples]
    titles = map(style.case, ("usage", "breed", "image_id"))
    put_table(root / "labels.csv", [titles, *rows], style.separator)


def table_for_each_split(root, examples, style):
    _files(root, examples, style, "{split}/{stem}.png")
    for split, found in _by_split(examples, style):
        rows = [(f"/mnt/theirs/{split}/{each.name}", each.label) for each in found]
        put_table(
            root / f"{split}.csv", [map(style.case, ("photo", "class")), *rows], style.separator
        )


def one_hot_table(root, examples, style):
    for each in examples:
        put(root / f"part_{each.number % 2}/{each.name}", each.png)
    classes = _classes(examples)[::-1]
    rows = [
        (e.name, style.splits[e.split], *(int(e.label == c) for c in classes)) for e in examples
    ]
    titles = [style.case("image"), style.case("split"), *classes]
    put_table(root / "truth.csv", [titles, *rows], style.separator)


def lists(root, examples, style):
    _files(root, examples, style, "img/{stem}.png")
    classes = _classes(examples)
    put(root / "classes.txt", "\n".join(classes))
    for split, found in _by_split(examples, style):
        lines = (f"img/{e.name}{style.separator}{classes.index(e.label)}\n" for e in found)
        put(root / f"{split}.txt", "".join(lines))


def hf_imagefolder(root, examples, style):
    _files(root, examples, style, "{split}/{stem}.png")
    for split, found in _by_split(examples, style):
        lines = (json.dumps({"file_name": each.name, "label": each.label}) for each in found)
        put(root / split / "metadata.jsonl", "\n".join(lines))


def roboflow(root, examples, style):
    _files(root, examples, style, "{split}/{stem}.png")
    put(root / "README.roboflow.txt", "Exported")
    for split, found in _by_split(examples, style):
        classes = _classes(found)
        rows = [(e.name, *(f" {int(e.label == c)}" for c in classes)) for e in found]
        put_table(root / split / "_classes.csv", [["filename", *classes], *rows])


def parquet(root, examples, style):
    classes = _classes(examples)
    for split, found in _by_split(examples, style):
        for number, shard in _shards(found):
            columns = {
                "image": [{"bytes": each.png, "path": None} for each in shard],
                "label": [classes.index(each.label) for each in shard],
            }
            path = root / f"data/{split}-{number:05d}-of-00002.parquet"
            put_parquet(path, columns, {"label": {"names": classes}}, row_group_size=100)


def webdataset(root, examples, style):
    for split, found in _by_split(examples, style):
        for number, shard in _shards(found):
            pairs = (((e.name, e.png), (f"{e.name[:-4]}.cls", e.label.encode())) for e in shard)
            put_tar(root / f"set-{split}-{number:06d}.tar", (m for pair in pairs for m in pair))


def put_tfrecords(path, records):
    """Each record is a file's bytes, its label from 1, and the name of its class."""
    import tensorflow as tf

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for content, label, name in records:
            record = tf.train.Example()
            features = record.features.feature
            features["image/encoded"].bytes_list.value.append(content)
            features["image/class/label"].int64_list.value.append(label)
            features["image/class/text"].bytes_list.value.append(name.encode())
            writer.write(record.SerializeToString())


def tfrecords(root, examples, style):
    for split, own in _by_split(examples, style):
        records = [(x.png, _classes(examples).index(x.label) + 1, x.label) for x in own]
        put_tfrecords(root / f"{split}-00000-of-00001", records)


def splits_in_a_tar(root, examples, style):
    names = (f"set/{style.splits[each.split]}/{each.label}/{each.name}" for each in examples)
    put_tar(root / "set.tar", zip(names, (each.png for each in examples)))


def table_in_a_tar(root, examples, style):
    rows = [
        ("file", "label", "split"),
        *((e.name, e.label, style.splits[e.split]) for e in examples),
    ]
    table = "".join(style.separator.join(row) + "\n" for row in rows).encode()
    put_tar(
        root / "set.tar", [("set/all.csv", table), *((f"set/i/{e.name}", e.png) for e in examples)]
    )


def npz(root, examples, style):
    arrays = {}
    for split, found in _by_split(examples, style):
        arrays[f"x_{split}"] = [each.pixels for each in found]
        arrays[f"y_{split}"] = [each.label for each in found]
    root.mkdir(parents=True, exist_ok=True)
    np.savez(root / "set.npz", **arrays)


def tiny_imagenet(root, examples, style):
    train, val = ([each for each in examples if each.split == split] for split in ("train", "val"))
    _files(root, train, style, "{split}/{label}/images/{stem}.png")
    _files(root, val, style, "{split}/images/{stem}.png")
    lines = (f"{each.name}\t{each.label}\t0\t0\t3\t3\n" for each in val)
    put(root / style.splits["val"] / "val_annotations.txt", "".join(lines))


def cub(root, examples, style):
    _files(root, examples, style, "images/{label}/{stem}.png")
    put(root / "images.txt", "".join(f"{e.number} {e.label}/{e.name}\n" for e in examples))
    lines = (f"{each.number} {int(each.split == 'train')}\n" for each in examples)
    put(root / "train_test_split.txt", "".join(lines))


def oxford_pets(root, examples, style):
    names = ("images/{label}_{stem}.png", "annotations/trimaps/{label}_{stem}.png")
    _files(root, examples, style, *names, TRIMAP_VALUES)
    for name, split in (("trainval", "train"), ("test", "val")):
        lines = (f"{e.label}_{e.name[:-4]} 1 2 3\n" for e in examples if e.split == split)
        put(root / f"annotations/{name}.txt", "".join(lines))


# Masks


def pairs_in_splits(root, examples, style):
    folders = [f"{{split}}/{style.case(name)}/{{stem}}.png" for name in ("images", "masks")]
    _files(root, examples, style, *folders)


def splits_in_pairs(root, examples, style):
    _files(root, examples, style, "img_dir/{split}/{stem}.png", "ann_dir/{split}/{stem}_L.png")


def segnet(root, examples, style):
    _files(
        root,
        examples,
        style,
        "{split}/{stem}.png",
        "{split}_" + style.case("annot") + "/{stem}.png",
    )


def suffixes_with_lists(root, examples, style):
    _files(root, examples, style, "{stem}.png", "{stem}_" + style.case("mask") + ".png")
    for split, found in _by_split(examples, style):
        put(root / f"{split}.txt", "".join(f"{each.name[:-4]}\n" for each in found))


def roboflow_masks(root, examples, style):
    _files(root, examples, style, "{split}/{stem}_jpg.rf.1.png", "{split}/{stem}_jpg.rf.1_mask.png")
    for split, _ in _by_split(examples, style):
        put(root / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, a\n2, b\n")


def pascal_voc(root, examples, style):
    _files(root, examples, style, "JPEGImages/{stem}.png", "SegmentationClass/{stem}.png")
    for split, found in _by_split(examples, style):
        put(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(e.name[:-4] for e in found))


def cityscapes(root, examples, style):
    images = "leftImg8bit/{split}/{label}/{stem}_leftImg8bit.png"
    masks = "gtFine/{split}/{label}/{stem}_gtFine_labelIds.png"
    _files(root, examples, style, images, masks, CITYSCAPES_IDS)


def parquet_masks(root, examples, style):
    for split, found in _by_split(examples, style):
        columns = {
            "pixel_values": [{"bytes": each.png, "path": None} for each in found],
            "label": [{"bytes": each.mask_png(), "path": None} for each in found],
        }
        put_parquet(root / f"{split}.parquet", columns, row_group_size=100)


def stacked_arrays(root, examples, style):
    for split, found in _by_split(examples, style):
        (root / split).mkdir(parents=True)
        np.save(root / split / "images.npy", [each.pixels.astype(float) for each in found])
        np.save(root / split / "masks.npy", [each.mask for each in found])


# Each writer with the format that should read it.
WITH_LABELS = {
    class_folders: "folders",
    doubled_folders: "folders",
    splits_in_classes: "folders",
    folders_with_lists: "folders",
    split_column: "table",
    table_for_each_split: "table",
    one_hot_table: "table",
    lists: "lists",
    hf_imagefolder: "hf-imagefolder",
    roboflow: "roboflow",
    parquet: "parquet",
    webdataset: "webdataset",
    tfrecords: "tfrecord",
    splits_in_a_tar: "tar",
    table_in_a_tar: "tar",
    npz: "npz",
    tiny_imagenet: "tiny-imagenet",
    cub: "cub",
    oxford_pets: "oxford-pets",
}
WITH_MASKS = {
    pairs_in_splits: "images-and-masks",
    splits_in_pairs: "images-and-masks",
    segnet: "images-and-masks",
    suffixes_with_lists: "images-and-masks",
    roboflow_masks: "roboflow",
    pascal_voc: "pascal-voc",
    cityscapes: "cityscapes",
    oxford_pets: "oxford-pets",
    parquet_masks: "parquet",
    stacked_arrays: "pannuke",
}
WITHOUT_TEST_SPLIT = (tiny_imagenet, cub, oxford_pets)
