"""A run knows its examples: it notices edits, keeps its own list, and moves none across."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

from launcher import InputError
from launcher.config.schema import BoxDataset, DatasetSettings, MaskDataset
from launcher.dataflows.datasets import record
from launcher.dataflows.datasets.load import OtherData, RunData, load_dataset
from launcher.dataflows.datasets.sources.decoded_cache import cached
from launcher.dataflows.datasets.splits import EditedFile, Purpose
from launcher.dataflows.examples import BOXES, LABEL, MASK
from tests.harness import box_layouts
from tests.harness.layouts import put, put_parquet, put_tar
from tests.support import picture, save_image, sets, stats


def add(numbers, folder="data"):
    """Write images of one size in bytes, whose class follows from their number."""
    for number in numbers:
        save_image(f"{folder}/{('cat', 'dog')[number % 2]}/{number}.bmp", picture(number))


def opened(before=None, accept=False, purpose=Purpose.TRAIN, target=LABEL, **keys):
    settings = {LABEL: DatasetSettings, MASK: MaskDataset, BOXES: BoxDataset}[target]
    dataset = settings(**{"path": Path("data").absolute(), "train_val_split": 0.25} | keys)
    known = before and record.DataRecord.read(before.record.to_bytes(), before.record.digest)
    return load_dataset(dataset, target, purpose, run=RunData(known, bool(before), accept))


def names(data):
    return {key: list(map(split.name, range(len(split)))) for key, split in data.by_name.items()}


def summary(data):
    splits = [(split.fingerprint(), split.labels.tolist()) for split in data.splits]
    return names(data), data.class_names, splits


def test_new_files_and_classes_change_nothing_until_they_are_taken_in():
    add(range(20))
    first = opened()
    add(range(20, 60))
    save_image("data/ant/0.bmp", picture(99))
    assert summary(opened(first)) == summary(first)
    assert opened(first, purpose=Purpose.VALIDATE).val.fingerprint() == first.val.fingerprint()
    grown = opened(first, accept=True)
    assert grown.changes[0].startswith("new files (41): ant/0.bmp")
    assert len(grown.train) + len(grown.val) == 61
    for side, before in names(first).items():
        assert set(before) < set(names(grown)[side])
    assert opened(grown, accept=True).record.digest == grown.record.digest


def test_an_example_keeps_its_side_when_it_is_renamed_copied_or_moved():
    add(range(20), "data/train")
    first = opened()
    trained, held = (names(first)[side] for side in ("train", "val"))
    for number, name in enumerate(held):
        Path("data/train", name).rename(Path("data/train", name).with_name(f"new {number}.bmp"))
    for name in trained:
        shutil.copy(Path("data/train", name), Path("data/train", f"{name} copy.bmp"))
    second = opened(first, accept=True)
    assert sorted(Path(name).stem for name in names(second)["val"]) == [
        f"new {n}" for n in range(5)
    ]
    assert second.val.fingerprint() == first.val.fingerprint()
    add([30, 31], "data/test")
    for name in (trained[0], f"{trained[0]} copy.bmp"):
        Path("data/train", name).rename(Path("data/test", name))
    third = opened(second, accept=True)
    assert names(opened(third, accept=True))["test"] == ["cat/30.bmp", "dog/31.bmp"]
    with pytest.raises(InputError, match="dataset.train_val_split: .* that it has trained on"):
        opened(third, accept=True, train_val_split=0.6)


def test_a_new_copy_of_a_trained_image_is_not_scored():
    add(range(8), "data/train")
    add(range(8, 12), "data/val")
    first = opened()
    save_image("data/val/cat/again.png", picture(0))
    assert names(opened(first, accept=True)) == names(first)
    add(range(20, 40), "other")
    with pytest.raises(OtherData):
        opened(first, True, Purpose.VALIDATE, path="other", prevent_leaks=False)


def test_a_later_test_split_with_trained_images_is_refused():
    add(range(8), "data/train")
    first = opened(train_val_split=0)
    add(range(6, 10), "data/test")
    with pytest.raises(InputError, match="has 2 of these 4 images in its training split"):
        opened(first, purpose=Purpose.TEST, train_val_split=0)


def folders(edited):
    add(range(8))
    save_image("data/dog/3.bmp", picture(3 + 50 * edited))


def tar(edited):
    folders(edited)
    files = sorted(Path("data").rglob("*.bmp"))
    members = [(str(file.relative_to("data")), file.read_bytes()) for file in files]
    shutil.rmtree("data")
    put_tar("data/all.tar", members)


def parquet(edited):
    files = (save_image("a.bmp", picture(n + 50 * (edited and n == 3))) for n in range(8))
    images = [{"bytes": file.read_bytes()} for file in files]
    put_parquet("data/train.parquet", {"image": images, "label": [0, 1] * 4})


def stacks(edited):
    Path("data").mkdir(exist_ok=True)
    for n in range(4):
        pixels = picture(n, (3, 5), 6)
        pixels[1] += edited and n == 3
        tifffile.imwrite(f"data/{n}.tif", pixels, imagej=True, metadata={"axes": "ZYX"})


def masks(edited):
    for n in range(8):
        save_image(f"data/images/{n}.png", picture(n))
        save_image(f"data/masks/{n}.tif", np.eye(12, k=edited and n == 3, dtype=np.uint8))


def patches(edited):
    Path("data").mkdir(exist_ok=True)
    for n in range(8):
        np.save(f"data/{n}.npy", np.dstack([picture(n), np.eye(12, k=edited and n == 3)]))


@pytest.mark.parametrize(
    ("write", "target", "named"),
    [
        (folders, LABEL, "dog/3.bmp"),
        (tar, LABEL, "dog/3.bmp"),
        (parquet, LABEL, "train.parquet#3"),
        (stacks, LABEL, "3.tif#1"),
        (masks, MASK, "masks/3.tif"),
        (patches, MASK, "3.npy"),
    ],
)
def test_an_edit_that_keeps_the_size_is_named_when_it_is_loaded(write, target, named, monkeypatch):
    write(edited=False)
    first = opened(target=target, train_val_split=0)
    write(edited=True)
    changes = opened(first, target=target, train_val_split=0).changes
    assert len(changes) == 1 and changes[0].startswith("edited files (1)") and named in changes[0]
    monkeypatch.setattr(record, "_SAMPLED", 1)  # as in a large set, whose sample misses the file
    train, faults = opened(first, target=target, train_val_split=0).train, []
    for index, row in enumerate(train.rows):
        try:
            train.image(index)
            target is MASK and train.image_source.annotation(row)
        except EditedFile as error:
            faults.append(str(error))
    assert [named in fault for fault in faults] == [True]


def test_edited_labels_boxes_and_arrays_are_named_at_the_start():
    box_layouts.yolo(Path("data"), box_layouts.photos())
    first = opened(target=BOXES)
    put("data/labels/val/photo 007.txt", "0 0.5 0.5 0.2 0.2")
    assert "the target of" in (change := opened(first, target=BOXES).changes[0])
    assert change.endswith("val/photo 007.png")
    images, labels = picture(0, (300, 4), 4), np.arange(300) % 2
    np.savez("set.npz", images=images, labels=labels)
    first = opened(path="set.npz")
    images[101] += 1
    labels[202] = 1
    np.savez("set.npz", images=images, labels=labels)
    named = opened(first, path="set.npz").changes[0]
    assert "image 101" in named and "the target of image 202" in named


def test_a_cache_of_decoded_images_hides_no_edit(monkeypatch):
    monkeypatch.setattr(record, "_SAMPLED", 1)
    monkeypatch.setattr("launcher.dataflows.datasets.sources.file_index._SETTLED_SECONDS", 0)
    folders(edited=False)
    first = opened(train_val_split=0)
    folders(edited=True)
    cached(opened(train_val_split=0).train, True).image_source.fill()  # by a new run
    with pytest.raises(EditedFile, match="dog/3.bmp"):
        cached(opened(first, train_val_split=0).train, True).image_source.fill()


def test_a_resume_reads_only_a_sample(monkeypatch):
    add(range(40))
    first, read = opened(), []
    monkeypatch.setattr(record, "_SAMPLED", 3)
    sys.addaudithook(
        lambda event, values: event == "open" and len(read) < 99 and read.append(values[0])
    )
    opened(first)
    assert len([path for path in read if str(path).endswith(".bmp")]) == 6


def test_the_commands_hold_a_run_to_its_list(cli):
    add(range(16))
    run = ["run", "resnet", "--data=data", "--dir=run"]
    run += sets("model.depth=8", "dataset.train_val_split=0.25", "trainer.batch_size=4")
    run += sets("trainer.num_examples_to_generate=0", "trainer.max_epochs=1")
    cli(*run)
    (listed,) = Path("run").glob("examples-*.npz")
    add(range(16, 24))
    assert "leaves out 8 new ones" in cli(*run).err
    shutil.move("data", "moved")
    scores = json.loads(cli("eval", "run", "--data=moved", "--json").out)
    assert (scores["count"], scores["loss"]) == (4, pytest.approx(*stats("run", "validation_loss")))
    add(range(16), "other/val")
    assert "has 12 of these 16 images in its training" in cli("eval", "run", "--data=other").err
    shutil.move("moved", "data")
    for number in range(0, 16, 2):
        save_image(f"data/cat/{number}.bmp", picture(100 + number))
    assert "edited files (8): " in cli(*run, status=2).err
    assert "edited files (2): " in cli("eval", "run", status=2).err
    listed.write_bytes(b"damaged")
    assert "is damaged" in cli(*run, status=2).err
    assert "may have trained on" in cli(*run, "--allow-changes", status=2).err
